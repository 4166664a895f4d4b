//! How long a request gets, and what its caller is told when that is over.

use std::time::Duration;

use http::{HeaderMap, HeaderName, Method, StatusCode};

use crate::config::ConfigError;
use crate::refusal::{Reason, Refusal};
use crate::timeout::BodyTimeout;
use crate::wire::grpc;

/// How long the requests of one route may take. A plain `Duration` converts into one.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::TimeoutPolicy;
/// use tower_steady::timeout::BodyTimeout;
///
/// let documents = TimeoutPolicy::slow()
///     .upstream(Duration::from_secs(30))
///     .response_body(BodyTimeout::new().idle(Duration::from_secs(10)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct TimeoutPolicy {
    pub(super) limit: Duration,
    upstream: Option<Duration>,
    pub(super) request_body: BodyTimeout,
    pub(super) response_body: BodyTimeout,
}

impl TimeoutPolicy {
    /// Allows `limit` until the response's head, the wait for the inner service included.
    pub const fn new(limit: Duration) -> Self {
        Self {
            limit,
            upstream: None,
            request_body: BodyTimeout::new(),
            response_body: BodyTimeout::new(),
        }
    }

    /// Allows 120 s.
    pub const fn slow() -> Self {
        Self::new(Duration::from_secs(120))
    }

    /// For a route that waits on another service: answers 504, with this `Retry-After`.
    pub const fn upstream(self, retry_after: Duration) -> Self {
        Self { upstream: Some(retry_after), ..self }
    }

    /// Limits the request's body, which the handler then sees fail.
    pub const fn request_body(self, request_body: BodyTimeout) -> Self {
        Self { request_body, ..self }
    }

    /// Limits the response's body.
    pub const fn response_body(self, response_body: BodyTimeout) -> Self {
        Self { response_body, ..self }
    }

    pub(super) fn check(self) -> Result<Self, ConfigError> {
        ConfigError::unless_positive("timeout", self.limit)?;
        self.request_body.check("request_body")?;
        self.response_body.check("response_body")?;
        Ok(self)
    }

    #[inline]
    pub(super) fn excuse(&self, method: &Method) -> Excuse {
        let retry_after_ms =
            self.upstream.map(|wait| wait.as_millis().try_into().unwrap_or(u32::MAX));
        Excuse { retry_after_ms, is_repeatable: method.is_idempotent() }
    }
}

/// 30 s.
impl Default for TimeoutPolicy {
    fn default() -> Self {
        Self::new(Duration::from_secs(30))
    }
}

impl From<Duration> for TimeoutPolicy {
    fn from(limit: Duration) -> Self {
        Self::new(limit)
    }
}

/// What is known of a request that timed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    NoEffect,
    /// Its key will tell.
    UnderKey,
    Unknown,
}

/// What a timeout's refusal needs to know of the policy and the request.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Excuse {
    retry_after_ms: Option<u32>,
    is_repeatable: bool,
}

impl Excuse {
    pub(super) fn refusal(self, outcome: Outcome) -> Refusal {
        let mut refusal = Refusal::from(Reason::Timeout);
        match outcome {
            Outcome::NoEffect => {}
            Outcome::UnderKey => {
                refusal.detail = "The request took too long. Repeat it with the same idempotency key to get its result."
            }
            Outcome::Unknown if self.is_repeatable => {
                refusal = Refusal::cut_off(StatusCode::REQUEST_TIMEOUT)
            }
            Outcome::Unknown => refusal = Refusal::cut_off(StatusCode::GATEWAY_TIMEOUT),
        }
        if let Some(wait) = self.retry_after_ms {
            refusal.status = StatusCode::GATEWAY_TIMEOUT;
            refusal.retry_after = Some(Duration::from_millis(wait.into()));
        }
        refusal
    }
}

/// The caller's `grpc-timeout`, a little short: tonic enforces it too, outside our layers, and
/// would answer `CANCELLED` if its timer came first.
pub(super) fn grpc_deadline(headers: &HeaderMap, since_call: Duration) -> Option<Duration> {
    let asked = grpc::timeout(headers)?;
    Some(asked.saturating_sub(since_call + (asked / 10).min(Duration::from_millis(20))))
}

pub(super) fn header_deadline(headers: &HeaderMap, name: &HeaderName) -> Option<Duration> {
    let seconds = headers.get(name)?.to_str().ok()?.trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|asked| !asked.is_zero())
}
