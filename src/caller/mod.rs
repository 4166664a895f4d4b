//! Who a request comes from.

mod address;
#[cfg(feature = "policy")]
mod description;
mod name;

use std::fmt::Display;
use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;

use http::HeaderName;
use http::header::AUTHORIZATION;
use smallvec::SmallVec;

use self::address::Prefix;
pub use self::address::Proxies;
pub use self::name::CallerName;
pub(crate) use self::name::{handler_name, split, text};
use crate::config::{ConfigError, header_name};
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::refusal::{Reason, Refusal};

/// How to tell whose request this is: for counting it, and for scoping its idempotency key.
///
/// A request that names no caller is refused with 401, never pooled with others. Stores receive
/// only a digest of the name.
///
/// A header or token is taken at its word, so whoever invents a new one gets a new quota.
/// Authenticate before the layer, or name the caller by what your authentication found.
///
/// ```
/// use tower_steady::{Caller, Proxies};
///
/// # #[derive(Clone)] struct User { id: u64 }
/// let key = Caller::header("x-api-key").or(Caller::bearer());
/// let user = Caller::from_fn(|request| request.extensions.get::<User>().map(|user| user.id));
/// let visitor = Caller::address_behind(Proxies::ranges(["10.0.0.0/8"]));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Caller(Result<Vec<Source>, ConfigError>);

#[derive(Clone)]
enum Source {
    Header(HeaderName),
    Bearer,
    /// With a few words for the limits page.
    Custom(
        Arc<dyn Fn(Head<'_>, &mut Text) -> Option<()> + Send + Sync>,
        #[cfg_attr(not(feature = "policy"), expect(dead_code))] Option<Arc<str>>,
    ),
    Address(Option<Proxies>, Prefix),
    Handler,
    Everyone,
}

/// A caller's name, after a byte for its kind, so that no header can pose as an account or address.
pub(crate) type Name<'a> = [&'a [u8]; 2];

/// Room for a name that is not in the request as it stands.
type Text = SmallVec<u8, 128>;

const CREDENTIAL: u8 = 0;
const CUSTOM: u8 = 1;
const ADDRESS: u8 = 2;
const EVERYONE: u8 = 3;

opaque_debug!(Caller);

impl Caller {
    /// The value of a header, such as an API key.
    pub fn header(name: impl AsRef<str>) -> Self {
        Self(header_name("caller", name.as_ref()).map(|name| vec![Source::Header(name)]))
    }

    /// The token in `Authorization: Bearer`.
    pub fn bearer() -> Self {
        Self(Ok(vec![Source::Bearer]))
    }

    /// The text of the `T` that your authentication put in the request's extensions.
    pub fn extension<T: Display + Send + Sync + 'static>() -> Self {
        Self::custom(|request, name| write!(name, "{}", request.extensions.get::<T>()?).ok())
    }

    /// The text of whatever `name` returns.
    pub fn from_fn<T: Display>(
        name: impl Fn(Head<'_>) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        Self::custom(move |request, text| write!(text, "{}", name(request)?).ok())
    }

    fn custom(write: impl Fn(Head<'_>, &mut Text) -> Option<()> + Send + Sync + 'static) -> Self {
        Self(Ok(vec![Source::Custom(Arc::new(write), None)]))
    }

    /// The peer's IP address, with each IPv6 /64 as one caller. Forwarding headers are ignored.
    ///
    /// It is read from axum's `ConnectInfo<SocketAddr>` (feature `axum`), tonic's connection
    /// (feature `tonic`), or a `SocketAddr` extension that you insert on a bare hyper server.
    pub fn address() -> Self {
        Self(Ok(vec![Source::Address(None, Prefix::USUAL)]))
    }

    /// The address that trusted proxies report.
    pub fn address_behind(proxies: Proxies) -> Self {
        Self(proxies.check().map(|()| vec![Source::Address(Some(proxies), Prefix::USUAL)]))
    }

    /// How many leading bits of an address are one caller: by default all 32 of IPv4, and 64 of
    /// IPv6. Many providers give one customer a /56 or a /48.
    pub fn prefix(self, ipv4_bits: u8, ipv6_bits: u8) -> Self {
        Self(self.0.and_then(|mut sources| {
            let (chosen, mut is_used) = (Prefix::new(ipv4_bits, ipv6_bits)?, false);
            for source in &mut sources {
                if let Source::Address(_, prefix) = source {
                    (*prefix, is_used) = (chosen, true);
                }
            }
            let unused = || ConfigError::new("prefix", "is for a caller that goes by address");
            is_used.then_some(sources).ok_or_else(unused)
        }))
    }

    /// The client's whole address as this caller finds it, for an allow-list or a handler. `None` if
    /// the caller does not go by address, or the server passes on none.
    ///
    /// ```
    /// use tower_steady::{Caller, Proxies, RateLimitLayer, Route};
    ///
    /// let visitor = Caller::address_behind(Proxies::ranges(["10.0.0.0/8"]).header("cf-connecting-ip"));
    /// let office: ipnet::IpNet = "203.0.113.0/24".parse()?;
    /// let limits = RateLimitLayer::server(visitor.clone()).exempt(Route::any().when(move |request| {
    ///     visitor.address_of(request).is_some_and(|address| office.contains(&address))
    /// }));
    /// # Ok::<(), ipnet::AddrParseError>(())
    /// ```
    pub fn address_of<'a>(&self, request: impl Into<Head<'a>>) -> Option<IpAddr> {
        let request = &request.into();
        self.sources().iter().find_map(|source| match source {
            Source::Address(proxies, _) => address::client(request, proxies.as_ref()),
            _ => None,
        })
    }

    /// Whoever the handler names in [`Charges::take_for`](crate::Charges::take_for), such as the user
    /// in a login form. It is for [`Limit::per`](crate::Limit::per), and nothing is counted until then.
    pub fn named_by_handler() -> Self {
        Self(Ok(vec![Source::Handler]))
    }

    /// One caller for all requests.
    pub fn everyone() -> Self {
        Self(Ok(vec![Source::Everyone]))
    }

    /// Falls back to `other` for a request that this does not identify.
    pub fn or(self, other: Self) -> Self {
        if self.is_named_by_handler() || other.is_named_by_handler() {
            return Self(Err(ConfigError::new("caller", "`named_by_handler` has no alternative")));
        }
        Self(self.0.and_then(|first| Ok([first, other.0?].concat())))
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        self.0.as_ref().map(|_| ()).map_err(Clone::clone)
    }

    fn sources(&self) -> &[Source] {
        self.0.as_deref().unwrap_or_default()
    }

    /// Hands the name of the request's caller to `read`.
    #[inline(always)]
    pub(crate) fn identify<T>(
        &self,
        request: &Head<'_>,
        read: impl FnOnce(&Name<'_>) -> T,
    ) -> Result<T, Reason> {
        let (mut text, mut reason) = (Text::new(), Reason::Unidentified);
        for source in self.sources() {
            reason = Reason::Unidentified;
            let name = match source {
                Source::Header(header) => {
                    request.headers.get(header).and_then(|value| credential(value.as_bytes()))
                }
                Source::Bearer => bearer(request).and_then(credential),
                Source::Custom(write, _) => {
                    text.clear();
                    write(*request, &mut text).map(|()| &text[..])
                }
                Source::Address(proxies, prefix) => {
                    let Some(address) = address::client(request, proxies.as_ref()) else {
                        reason = Reason::PeerAddressMissing;
                        continue;
                    };
                    let (octets, len) = prefix.name(address);
                    return Ok(read(&[&[ADDRESS], &octets[..len]]));
                }
                Source::Handler => None,
                Source::Everyone => Some(&[][..]),
            };
            if let Some(name) = name {
                return Ok(read(&[&[source.kind()], name]));
            }
        }
        Err(reason)
    }

    /// Like [`identify`](Self::identify), for the scope of a key, which must be the same on a retry.
    #[inline(always)]
    pub(crate) fn identify_lasting<T>(
        &self,
        request: &Head<'_>,
        read: impl FnOnce(&Name<'_>) -> T,
    ) -> Result<T, Reason> {
        self.identify(request, |name| match name {
            [[CREDENTIAL], credential] if is_signed_token(credential) => {
                Err(Reason::KeyScopeUnstable)
            }
            _ => Ok(read(name)),
        })?
    }

    /// Checks that this can be the scope of idempotency keys.
    pub(crate) fn check_lasting(&self) -> Result<(), ConfigError> {
        self.check()?;
        if self.sources().iter().any(|source| source.kind() == ADDRESS) {
            return Err(ConfigError::new(
                "key_scope",
                "a retry may come from another address, and many callers may share one; scope keys by a credential or an account, as in `.key_scope(Caller::header(\"x-api-key\"))`",
            ));
        }
        Ok(())
    }

    /// Whether this tries the same sources as `earlier`, before any others. Functions count as equal.
    pub(crate) fn extends(&self, earlier: &Self) -> bool {
        let is_same = |(new, old): (&Source, &Source)| match (new, old) {
            (Source::Header(new), Source::Header(old)) => new == old,
            _ => std::mem::discriminant(new) == std::mem::discriminant(old),
        };
        let (new, old) = (self.sources(), earlier.sources());
        new.len() >= old.len() && new.iter().zip(old).all(is_same)
    }

    /// Whether this and `other` give every request the same name.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let is_same = |pair: (&Source, &Source)| match pair {
            (Source::Custom(one, _), Source::Custom(other, _)) => Arc::ptr_eq(one, other),
            (one, _) => one.kind() != ADDRESS,
        };
        self.extends(other)
            && other.extends(self)
            && self.sources().iter().zip(other.sources()).all(is_same)
    }

    /// The refusal for a request whose caller could not be told, with the way to name one.
    pub(crate) fn refusal(&self, reason: Reason) -> Refusal {
        let challenges = self.sources().iter().filter_map(|source| match source {
            Source::Header(name) if name != AUTHORIZATION => {
                Some(format!("ApiKey header=\"{name}\""))
            }
            Source::Header(_) | Source::Bearer => Some("Bearer".into()),
            _ => None,
        });
        let challenges = challenges.collect::<Vec<_>>().join(", ");
        let mut refusal = Refusal::from(reason);
        refusal.challenge =
            challenges.parse().ok().filter(|_| !challenges.is_empty()).map(Box::new);
        refusal
    }

    /// Whether the request carries a credential or was authenticated.
    pub(crate) fn is_named(&self, request: &Head<'_>) -> bool {
        self.identify(request, |[kind, _]| matches!(kind, [CREDENTIAL | CUSTOM])) == Ok(true)
    }

    /// Whether the request names a caller that is not everyone.
    pub(crate) fn singles_out(&self, request: &Head<'_>) -> bool {
        self.identify(request, |[kind, _]| *kind != [EVERYONE]) == Ok(true)
    }

    #[inline]
    pub(crate) fn is_named_by_handler(&self) -> bool {
        matches!(self.sources(), [Source::Handler])
    }
}

impl Source {
    #[inline]
    fn kind(&self) -> u8 {
        match self {
            Self::Header(_) | Self::Bearer => CREDENTIAL,
            Self::Custom(..) | Self::Handler => CUSTOM,
            Self::Address(..) => ADDRESS,
            Self::Everyone => EVERYONE,
        }
    }
}

#[inline]
fn credential(text: &[u8]) -> Option<&[u8]> {
    Some(text.trim_ascii()).filter(|text| !text.is_empty())
}

/// Whether `credential` holds a JWT (RFC 7519) or a PASETO, which expire and are issued anew.
fn is_signed_token(credential: &[u8]) -> bool {
    // A JWT begins with `{"`, or `{` and white space, in base64url.
    const STARTS: [&[u8]; 4] = [b"eyJ", b"eyA", b"ewo", b"ew0"];
    let is_token = |word: &[u8]| {
        let is_paseto = matches!(word, [b'v', b'1'..=b'4', rest @ ..] if rest.starts_with(b".public.") || rest.starts_with(b".local."));
        let dots = word.iter().filter(|byte| **byte == b'.').count();
        is_paseto || (dots >= 2 && STARTS.iter().any(|start| word.starts_with(start)))
    };
    credential.contains(&b'.') && credential.split(|byte| b" \t=;,\"".contains(byte)).any(is_token)
}

/// The scheme is case-insensitive (RFC 9110 §11.1).
fn bearer<'a>(request: &Head<'a>) -> Option<&'a [u8]> {
    let (scheme, token) =
        request.headers.get(AUTHORIZATION)?.as_bytes().trim_ascii().split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
}
