use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::Fingerprint;
use crate::config::{ConfigError, header_name};
use crate::debug::opaque_debug;
use crate::heap::BoxFuture;
use crate::refusal::{Reason, Refusal};
use crate::wire::{self, grpc};
use crate::work::Event;

pub(super) type Rewrite =
    dyn Fn(Response<Bytes>, Parts) -> BoxFuture<Response<Bytes>> + Send + Sync;

/// How the idempotency keys of one route behave.
///
/// ```
/// use http::StatusCode;
/// use tower_steady::{KeyPolicy, Reason};
///
/// let reads = KeyPolicy::optional().binds(|status| status.is_success()).wait_for_first();
/// let writes = KeyPolicy::required().status(Reason::KeyMissing, StatusCode::PRECONDITION_REQUIRED);
/// ```
#[derive(Clone)]
#[must_use]
pub struct KeyPolicy {
    pub(crate) is_required: bool,
    pub(crate) ignores_malformed: bool,
    pub(crate) waits: bool,
    pub(crate) header: Result<HeaderName, ConfigError>,
    pub(crate) grammar: Option<Arc<dyn Fn(&str) -> bool + Send + Sync>>,
    /// The grammar as a regular expression, and what is wrong with that.
    pub(crate) pattern: Option<Arc<str>>,
    problem: Option<ConfigError>,
    /// A few words on the rewriting, for the limits page.
    #[cfg_attr(not(feature = "policy"), expect(dead_code))]
    pub(crate) replay_description: Option<Arc<str>>,
    binds: Option<Arc<dyn Fn(StatusCode) -> bool + Send + Sync>>,
    statuses: Vec<(Reason, StatusCode)>,
    pub(crate) ttl: Duration,
    pub(crate) marker: Marker,
    pub(super) fingerprint: Fingerprint,
    pub(super) on_replay: Option<Arc<Rewrite>>,
    pub(super) max_request_bytes: Option<u64>,
    pub(super) max_response_bytes: usize,
}

opaque_debug!(KeyPolicy);

/// The header that tells a replay from a first response.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Marker {
    /// `created` on the first response and `replayed` on each repeat.
    Status(HeaderName),
    /// `true` on each repeat, as in `Idempotent-Replayed: true`.
    Flag(HeaderName),
}

const MAX_KEY_LEN: usize = 255;

impl KeyPolicy {
    /// A request without a key runs as usual.
    pub fn optional() -> Self {
        Self {
            is_required: false,
            ignores_malformed: false,
            waits: false,
            header: Ok(wire::IDEMPOTENCY_KEY),
            grammar: None,
            pattern: None,
            problem: None,
            replay_description: None,
            binds: None,
            statuses: Vec::new(),
            ttl: Duration::from_hours(24),
            marker: Marker::Status(wire::IDEMPOTENCY_STATUS),
            fingerprint: Fingerprint::exact(),
            on_replay: None,
            max_request_bytes: None,
            max_response_bytes: 16 << 20,
        }
    }

    /// A request without a key is refused with 400.
    pub fn required() -> Self {
        Self { is_required: true, ..Self::optional() }
    }

    /// The header that carries the key: `Idempotency-Key`.
    pub fn header(self, name: impl AsRef<str>) -> Self {
        Self { header: header_name("header", name.as_ref()), ..self }
    }

    /// Narrows which keys are well formed. Any key has 1 to 255 printable ASCII characters, and may
    /// come in quotes, which are no part of it.
    pub fn grammar(self, is_valid: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        let twice =
            self.pattern.is_some().then(|| ConfigError::new("grammar", "would undo `pattern`"));
        Self { grammar: Some(Arc::new(is_valid)), problem: self.problem.or(twice), ..self }
    }

    /// A [`grammar`](Self::grammar) as a regular expression that the whole key must match. Unlike a
    /// function, it can be shown on the limits page and in an OpenAPI document.
    #[cfg(feature = "policy")]
    pub fn pattern(mut self, pattern: &str) -> Self {
        let whole = regex_lite::Regex::new(pattern)
            .and_then(|_| regex_lite::Regex::new(&format!("^(?:{pattern})$")));
        match whole {
            _ if self.grammar.is_some() => {
                self.problem = Some(ConfigError::new("pattern", "would undo another grammar"))
            }
            Ok(whole) => self = self.grammar(move |key| whole.is_match(key)),
            Err(error) => self.problem = Some(ConfigError::new("pattern", error)),
        }
        Self { pattern: Some(pattern.into()), ..self }
    }

    /// Treats a malformed key as none, instead of refusing it with 400. Its retries then run again.
    pub fn ignore_malformed(self) -> Self {
        Self { ignores_malformed: true, ..self }
    }

    /// Which statuses are stored and replayed; any other frees the key. A gRPC status is judged by its
    /// HTTP equivalent.
    ///
    /// By default all are stored but those that say the request was not taken up: 307, 308, 401, 403,
    /// 404, 405, 415, 429, a 503 with `Retry-After`, and gRPC's `UNIMPLEMENTED`.
    ///
    /// A handler that has called [`Work::commit`](crate::Work::commit) binds its key regardless.
    pub fn binds(self, binds: impl Fn(StatusCode) -> bool + Send + Sync + 'static) -> Self {
        Self { binds: Some(Arc::new(binds)), ..self }
    }

    /// Answers one kind of refusal with another status.
    pub fn status(mut self, reason: Reason, status: StatusCode) -> Self {
        self.statuses.push((reason, status));
        self
    }

    /// Makes a duplicate wait for the first request and replay it, instead of refusing it with 409.
    pub fn wait_for_first(self) -> Self {
        Self { waits: true, ..self }
    }

    /// How long a key holds once its request is done: 24 hours.
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// How a replay is marked: `Idempotency-Status`.
    pub fn marker(self, marker: Marker) -> Self {
        Self { marker, ..self }
    }

    /// What makes two requests the same: [`Fingerprint::exact`].
    pub fn fingerprint(self, fingerprint: Fingerprint) -> Self {
        Self { fingerprint, ..self }
    }

    /// Rewrites each replay, given the repeated request: to show a cost of zero, say, or today's
    /// balance. The layer corrects `Content-Length`.
    pub fn on_replay<F>(
        self,
        rewrite: impl Fn(Response<Bytes>, Parts) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<Bytes>> + Send + 'static,
    {
        Self {
            on_replay: Some(Arc::new(move |response, request| {
                Box::pin(rewrite(response, request))
            })),
            ..self
        }
    }

    /// The largest body of a keyed request: 1 GiB. A larger one is refused with 413.
    ///
    /// With [`Fingerprint::json`] or [`from_fn`](Fingerprint::from_fn), which need the whole body in
    /// memory, it is 16 MiB.
    pub fn max_request_bytes(self, max_request_bytes: usize) -> Self {
        Self { max_request_bytes: Some(max_request_bytes as u64), ..self }
    }

    #[inline]
    pub(crate) fn request_limit(&self) -> u64 {
        let usual = if self.fingerprint.needs_whole_body() { 16 << 20 } else { 1 << 30 };
        self.max_request_bytes.unwrap_or(usual)
    }

    /// The largest response body that is stored: 16 MiB. A larger one reaches the first caller
    /// whole, and a repeat gets 409.
    pub fn max_response_bytes(self, max_response_bytes: usize) -> Self {
        Self { max_response_bytes, ..self }
    }

    pub(crate) fn check(self) -> Result<Arc<Self>, ConfigError> {
        self.header.clone()?;
        self.problem.clone().map_or(Ok(()), Err)?;
        ConfigError::unless_positive("ttl", self.ttl)?;
        if let Some((_, status)) = self.statuses.iter().find(|(_, status)| status.as_u16() < 400) {
            return Err(ConfigError::new(
                "status",
                format_args!("a refusal cannot be a {}", status.as_u16()),
            ));
        }
        let is_foreign = |reason| {
            use Reason::*;
            matches!(reason, RateLimited | CostTooHigh | PeerAddressMissing | Timeout)
        };
        if let Some((reason, _)) = self.statuses.iter().find(|(reason, _)| is_foreign(*reason)) {
            let problem =
                format_args!("{reason:?} is not about keys; a `Renderer` can change any status");
            return Err(ConfigError::new("status", problem));
        }
        Ok(Arc::new(self))
    }

    /// How a request ends that has this response. `code` is its gRPC status, and `advice` the headers
    /// or trailers that go with that.
    #[inline]
    pub(crate) fn ending(&self, status: StatusCode, code: Option<u8>, advice: &HeaderMap) -> Event {
        let status = code.map_or(status, grpc::http_status);
        let is_stored = match (&self.binds, status.as_u16()) {
            (Some(binds), _) => binds(status),
            (None, 307 | 308 | 401 | 403 | 404 | 405 | 415 | 429) => false,
            (None, 501) => code.is_none(),
            (None, 503) => {
                let pushback =
                    advice.get(grpc::PUSHBACK).filter(|ms| !ms.as_bytes().starts_with(b"-"));
                !advice.contains_key(RETRY_AFTER) && pushback.is_none()
            }
            (None, _) => true,
        };
        if is_stored { Event::Respond } else { Event::Decline }
    }

    /// The request's key, if it has one that counts.
    #[inline]
    pub(crate) fn key<'a>(&self, headers: &'a HeaderMap) -> Result<Option<Cow<'a, [u8]>>, Reason> {
        let Ok(header) = &self.header else { return Err(Reason::KeyMalformed) };
        let mut keys = headers.get_all(header).into_iter().map(|value| parse_key(value.as_bytes()));
        let is_valid = |key: &[u8]| {
            self.grammar.as_deref().is_none_or(|is_valid| str::from_utf8(key).is_ok_and(is_valid))
        };
        match keys.next() {
            Some(Some(key)) if is_valid(&key) && keys.all(|other| other.as_ref() == Some(&key)) => {
                Ok(Some(key))
            }
            Some(_) if !self.ignores_malformed => Err(Reason::KeyMalformed),
            _ if self.is_required => Err(Reason::KeyMissing),
            _ => Ok(None),
        }
    }

    pub(crate) fn refusal(&self, refusal: impl Into<Refusal>) -> Refusal {
        let mut refusal = refusal.into();
        if let Some((_, status)) =
            self.statuses.iter().rfind(|(reason, _)| *reason == refusal.reason())
        {
            refusal.status = *status;
        }
        refusal
    }

    #[inline]
    pub(super) fn mark(&self, headers: &mut HeaderMap, is_replay: bool) {
        let (name, value) = match (&self.marker, is_replay) {
            (Marker::Status(name), false) => (name, const { HeaderValue::from_static("created") }),
            (Marker::Status(name), true) => (name, const { HeaderValue::from_static("replayed") }),
            (Marker::Flag(name), true) => (name, const { HeaderValue::from_static("true") }),
            (Marker::Flag(_), false) => return,
        };
        // A map that is full to its limit is left as it is.
        let _ = headers.try_insert(name, value);
    }
}

/// The draft asks for a quoted structured string, and most clients send the key bare.
pub(super) fn parse_key(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    let value = value.trim_ascii();
    let key = match value {
        [b'"', rest @ ..] => Cow::Owned(unquote(rest)?),
        bare => Cow::Borrowed(bare),
    };
    let is_printable = key.iter().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    (is_printable && (1..=MAX_KEY_LEN).contains(&key.len())).then_some(key)
}

/// Reads a string (RFC 9651 §4.2.5) from after its first quote. Parameters may follow, and mean nothing.
fn unquote(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut text = Vec::with_capacity(rest.len());
    loop {
        let byte;
        (byte, rest) = match rest {
            [b'"'] | [b'"', b';', ..] => return Some(text),
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] => (*byte, rest),
            [] | [b'"' | b'\\', ..] => return None,
            [byte, rest @ ..] => (*byte, rest),
        };
        text.push(byte);
    }
}
