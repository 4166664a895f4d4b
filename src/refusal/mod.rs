//! Why a request was turned away.

mod linger;
mod render;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};

pub use self::render::Renderer;
pub(crate) use self::render::{Rendering, Responder};
use crate::quota::Quota;
use crate::wire::{self, grpc};

/// Why a layer answered in the handler's place. It also rides on that response as an extension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    reason: Reason,
    pub(crate) status: StatusCode,
    pub(crate) detail: &'static str,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) limit: Option<Arc<str>>,
    /// That limit's quota, and the units left of it.
    pub(crate) quota: Option<(Quota, u64)>,
    /// What was granted on top of that quota.
    pub(crate) granted: u64,
    /// The `WWW-Authenticate` of a 401.
    pub(crate) challenge: Option<Box<HeaderValue>>,
}

macro_rules! reasons {
    ($($name:ident = $code:literal, $status:ident, $grpc:ident, $detail:literal;)+) => {
        /// The kind of a [`Refusal`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = concat!("`", $code, "`: ", $detail)] $name,)+
        }

        impl Reason {
            #[cfg(feature = "policy")]
            pub(crate) const ALL: &[Self] = &[$(Self::$name),+];

            /// The stable name that callers see, such as `rate_limit_exceeded`.
            pub fn code(self) -> &'static str {
                match self { $(Self::$name => $code,)+ }
            }

            fn defaults(self) -> (StatusCode, u8, &'static str) {
                match self { $(Self::$name => (StatusCode::$status, grpc::$grpc, $detail),)+ }
            }
        }
    };
}

reasons! {
    RateLimited = "rate_limit_exceeded", TOO_MANY_REQUESTS, RESOURCE_EXHAUSTED,
        "The rate limit is used up.";
    CostTooHigh = "cost_exceeds_limit", TOO_MANY_REQUESTS, RESOURCE_EXHAUSTED,
        "The request costs more than the whole limit, so waiting will not help.";
    PlanUnavailable = "plan_unavailable", SERVICE_UNAVAILABLE, UNAVAILABLE,
        "The server cannot find the caller's plan, and nothing was run.";
    NotMetered = "limit_not_metered", INTERNAL_SERVER_ERROR, INTERNAL,
        "The handler charges a limit that is not set up for that on this route. The limit needs `.metered()`, or a caller that is `named_by_handler`.";
    CallerAmbiguous = "caller_ambiguous", INTERNAL_SERVER_ERROR, INTERNAL,
        "The name could be more than one caller, or none. Say which with `Caller::named`.";
    Unidentified = "caller_unidentified", UNAUTHORIZED, UNAUTHENTICATED,
        "The request does not say who is calling.";
    PeerAddressMissing = "peer_address_missing", INTERNAL_SERVER_ERROR, INTERNAL,
        "The server passes on no peer address. With axum, enable the `axum` feature of tower-steady and serve `into_make_service_with_connect_info::<SocketAddr>()`; with tonic, enable `tonic`; with hyper, insert the `SocketAddr` as a request extension.";
    KeyMissing = "idempotency_key_missing", BAD_REQUEST, INVALID_ARGUMENT,
        "This request needs an idempotency key.";
    KeyMalformed = "idempotency_key_malformed", BAD_REQUEST, INVALID_ARGUMENT,
        "The idempotency key is not in the form that this server accepts.";
    KeyScopeUnstable = "idempotency_scope_unstable", INTERNAL_SERVER_ERROR, INTERNAL,
        "The server scopes idempotency keys by a token that is renewed, so a retry could run twice. Nothing was run. It must scope them by the account that the token names: `key_scope(Caller::extension::<Account>())`.";
    KeyReused = "idempotency_key_reused", UNPROCESSABLE_ENTITY, INVALID_ARGUMENT,
        "This idempotency key was used for a different request.";
    InProgress = "idempotency_in_progress", CONFLICT, ABORTED,
        "The first request with this idempotency key is still running.";
    OutcomeUnknown = "idempotency_outcome_unknown", CONFLICT, FAILED_PRECONDITION,
        "The first request with this idempotency key was cut off and may have taken effect. It will not run again.";
    ResponseNotStored = "idempotency_response_not_stored", CONFLICT, FAILED_PRECONDITION,
        "The first request with this idempotency key finished, but its response was not kept. It will not run again.";
    StreamingCall = "idempotency_streaming_call", BAD_REQUEST, INVALID_ARGUMENT,
        "A call that keeps its request stream open cannot have an idempotency key.";
    BodyTooLarge = "request_body_too_large", PAYLOAD_TOO_LARGE, RESOURCE_EXHAUSTED,
        "The body is too large for a request with an idempotency key.";
    BodyUnreadable = "request_body_unreadable", BAD_REQUEST, UNAVAILABLE,
        "The request body broke off, and nothing was run.";
    StoreUnavailable = "store_unavailable", SERVICE_UNAVAILABLE, UNAVAILABLE,
        "The server cannot read its store, and nothing was run.";
    StoreFull = "store_full", SERVICE_UNAVAILABLE, UNAVAILABLE,
        "There is no room for another idempotency key, and nothing was run.";
    Overloaded = "overloaded", SERVICE_UNAVAILABLE, UNAVAILABLE,
        "The server has too much to do, and nothing was run.";
    Timeout = "timeout", REQUEST_TIMEOUT, DEADLINE_EXCEEDED,
        "The request took too long and was cancelled before it had any effect.";
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        let (status, _, detail) = reason.defaults();
        let is_passing = matches!(
            reason,
            Reason::InProgress
                | Reason::PlanUnavailable
                | Reason::StoreUnavailable
                | Reason::Overloaded
        );
        Self {
            reason,
            status,
            detail,
            retry_after: is_passing.then_some(Duration::from_secs(1)),
            limit: None,
            quota: None,
            granted: 0,
            challenge: None,
        }
    }
}

impl From<Reason> for Box<Refusal> {
    fn from(reason: Reason) -> Self {
        Self::new(reason.into())
    }
}

impl Refusal {
    /// A handler was cut off with no commit point to say how far it came.
    pub(crate) fn cut_off(status: StatusCode) -> Self {
        let detail = "The request took too long and was cancelled. Its outcome is unknown.";
        Self { status, detail, ..Reason::Timeout.into() }
    }

    /// What kind of refusal this is.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// A sentence for the caller. It holds nothing from the request.
    pub fn detail(&self) -> &'static str {
        self.detail
    }

    /// The number in `Retry-After`: whole seconds, rounded up.
    pub fn retry_after_secs(&self) -> Option<u64> {
        self.retry_after.map(wire::seconds_up)
    }

    /// The name of the limit that refused.
    pub fn limit(&self) -> Option<&str> {
        self.limit.as_deref()
    }

    /// The caller's quota in the limit that refused, without any grant.
    pub fn quota(&self) -> Option<Quota> {
        self.quota.map(|(quota, _)| quota)
    }

    /// The units that the caller has left in the limit that refused.
    pub fn remaining(&self) -> Option<u64> {
        self.quota.map(|(_, remaining)| remaining)
    }

    /// A response with this refusal's status and your JSON as its body.
    pub fn json(&self, body: impl fmt::Display) -> Response<Bytes> {
        self.response(
            const { HeaderValue::from_static("application/json") },
            body.to_string().into(),
        )
    }

    /// The default response: `application/problem+json` (RFC 9457) with a top-level `code`.
    pub fn problem(&self) -> Response<Bytes> {
        let body = wire::scratch(|json| {
            // Only the detail and the limit's name are text that may need escapes.
            let text = |json: &mut BytesMut, name: &str, text: &str| {
                json.extend_from_slice(name.as_bytes());
                serde_json::to_writer(json.writer(), text).expect("the buffer grows");
            };
            let title = self.status.canonical_reason().unwrap_or("");
            let (status, code) = (self.status.as_str(), self.reason.code());
            for part in [r#"{"title":""#, title, r#"","status":"#, status, r#","code":""#, code] {
                json.extend_from_slice(part.as_bytes());
            }
            text(json, r#"","detail":"#, self.detail);
            if let Some(limit) = self.limit() {
                text(json, r#","limit":"#, limit);
            }
            if let Some((quota, remaining)) = self.quota {
                wire::put_number(
                    json,
                    r#","quota":"#,
                    quota.capacity().saturating_add(self.granted),
                );
                wire::put_number(json, r#","remaining":"#, remaining);
            }
            if let Some(seconds) = self.retry_after_secs() {
                wire::put_number(json, r#","retry_after":"#, seconds);
            }
            json.extend_from_slice(b"}");
        });
        self.response(const { HeaderValue::from_static("application/problem+json") }, body)
    }

    #[inline]
    fn response(&self, content_type: HeaderValue, body: Bytes) -> Response<Bytes> {
        let mut response = Response::new(body);
        *response.status_mut() = self.status;
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }

    /// Whether sending the same request again cannot help, though its status may suggest it.
    fn is_final(&self) -> bool {
        matches!(
            self.reason,
            Reason::CostTooHigh
                | Reason::BodyTooLarge
                | Reason::OutcomeUnknown
                | Reason::ResponseNotStored
                | Reason::PeerAddressMissing
                | Reason::KeyScopeUnstable
                | Reason::NotMetered
        )
    }

    /// Writes this as gRPC trailers, or as the headers of a trailers-only response.
    pub(crate) fn write_grpc(&self, headers: &mut http::HeaderMap) {
        grpc::write_status(headers, self.reason.defaults().1, &self.to_string(), self.retry_after);
        if self.is_final() {
            headers.insert(grpc::PUSHBACK, HeaderValue::from_static("-1"));
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason.code(), self.detail)
    }
}

impl std::error::Error for Refusal {}
