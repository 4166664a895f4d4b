//! Whose quotas a request counts in.

use std::borrow::Cow;
use std::collections::HashMap;

use http::header::AUTHORIZATION;
use http::{HeaderName, Method, Uri};
use serde_json::value::RawValue;

use super::Client;
use crate::call::Call;
use crate::caller::{Caller, Name};
use crate::destination::{self, Lane};
use crate::head::Head;
use crate::store::Id;
use crate::wire::allowance::Partitioning;

/// The headers that tell one credential from another, unless the user names a [`Caller`].
static CREDENTIALS: [HeaderName; 3] =
    [AUTHORIZATION, HeaderName::from_static("x-api-key"), HeaderName::from_static("api-key")];

/// Vendors' own names for the same thing end like this.
const VENDOR_CREDENTIALS: [&str; 5] =
    ["-api-key", "-subscription-key", "-access-token", "-auth-token", "private-token"];

const QUERY_CREDENTIALS: [&[u8]; 3] = [b"api_key", b"apikey", b"access_token"];

/// The credential of a request that has none of the usual ones, or nothing.
fn other_credential<'a>(request: &Head<'a>) -> Cow<'a, [u8]> {
    let is_header = |name: &str| VENDOR_CREDENTIALS.iter().any(|end| name.ends_with(end));
    let is_parameter =
        |name: &[u8]| QUERY_CREDENTIALS.iter().any(|it| name.eq_ignore_ascii_case(it));
    match request.headers.iter().find(|(name, _)| is_header(name.as_str())) {
        Some((_, value)) if !value.is_empty() => value.as_bytes().into(),
        _ => request.query().find(|(name, _)| is_parameter(name)).unwrap_or_default().1,
    }
}

/// A request's credentials, each kind in its place.
fn credentials<'a>(request: &Head<'a>) -> [Cow<'a, [u8]>; 3] {
    let mut found: [Cow<'_, [u8]>; 3] = Default::default();
    for name in request.headers.keys() {
        if let Some(place) = CREDENTIALS.iter().position(|it| it == name) {
            found[place] = request.headers[name].as_bytes().into();
        }
    }
    if found.iter().all(|it| it.is_empty()) {
        found[2] = other_credential(request);
    }
    found
}

fn segments(uri: &Uri) -> impl Iterator<Item = &[u8]> {
    uri.path().as_bytes().split(|byte| *byte == b'/')
}

fn is_identifier(segment: &[u8]) -> bool {
    let digits = segment.iter().filter(|byte| byte.is_ascii_digit()).count();
    digits > 0 && (digits == segment.len() || (digits > 2 && segment.len() > 5))
}

/// The `model` at the top of a JSON object.
fn model(body: &[u8]) -> Option<&[u8]> {
    let fields: HashMap<&str, &RawValue> = serde_json::from_slice(body).ok()?;
    Some(fields.get("model")?.get().as_bytes())
}

impl Client {
    /// The key of a request's account at its destination.
    pub(super) fn account(&self, call: &Call) -> u64 {
        let (request, key) =
            (&call.request(), |within, text: &[u8]| self.destinations.key(within, text));
        let named =
            |caller: &Caller| caller.identify(request, |[kind, name]| key(key(0, kind), name)).ok();
        self.caller.as_ref().and_then(named).unwrap_or_else(|| {
            let found = credentials(request);
            let shown = (0..).zip(&found).filter(|(_, value)| !value.is_empty());
            let account = shown.map(|(kind, value)| key(kind, value)).reduce(u64::wrapping_add);
            // A transport may add a credential of its own, which cannot be seen from here.
            account.unwrap_or_else(|| key(call.context.transport, &[]))
        })
    }

    /// The method and path, less the segments that look like identifiers.
    pub(super) fn endpoint(&self, method: &Method, uri: &Uri) -> u64 {
        let add = |within: u64, segment| match is_identifier(segment) {
            true => within.rotate_left(1),
            false => self.destinations.key(within, segment),
        };
        segments(uri).skip(1).fold(self.destinations.key(0, method.as_str().as_bytes()), add)
    }

    pub(super) fn lane(&self, call: &Call, partitioning: Option<Partitioning>) -> Lane {
        let name = match partitioning {
            Some(Partitioning::Model) => call.body.bytes().and_then(|body| model(body)),
            Some(Partitioning::Resource) => segments(&call.head.uri).find(|is| is_identifier(is)),
            None => None,
        };
        let partition = name.map_or(0, |name| self.destinations.key(0, name));
        Lane { partition, endpoint: self.endpoint(&call.head.method, &call.head.uri) }
    }

    /// Whose count a declared limit uses, given the limit's own `caller`. All processes on a store
    /// must agree on it.
    pub(super) fn counted_as(&self, request: &Head<'_>, caller: Option<&Caller>) -> Id {
        let named = |caller: &Caller, kind: &[u8]| {
            caller.identify(request, |name| self.digest(kind, name)).ok()
        };
        let origin = destination::origin(request.uri);
        let own = caller.or(self.caller.as_ref()).and_then(|caller| named(caller, b"\n"));
        own.or_else(|| named(self.caller.as_ref()?, &origin)).unwrap_or_else(|| {
            let [first, second, third] = credentials(request);
            self.digest(&origin, &[&[], &[&[][..], &first, &second, &third].join(&b'\n')])
        })
    }

    /// The prefix keeps a client's counts apart from those of a server on the same store.
    fn digest(&self, kind: &[u8], [first, second]: &Name<'_>) -> Id {
        self.declared.counter.shared.store.digest(&[b"\xffclient ", kind, first, second])
    }
}
