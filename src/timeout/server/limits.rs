//! The time limits of one request, and what its caller is told when they are over.

use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderName, Request, Response, StatusCode};

use super::{Server, TimeoutPolicy};
use crate::body::{Body, HttpBody};
use crate::clock::Time;
use crate::refusal::{Reason, Refusal, Responder};
use crate::timeout::BodyTimeout;
use crate::upload::UploadTime;
use crate::wire::grpc::{self, Dialect};
use crate::work::{Consequence, Deadline, Scope};

#[derive(Default)]
pub(super) struct Limits {
    /// False on an exempt route, and once the timeout has fired.
    pub(super) is_armed: bool,
    /// How many idempotency layers further out hold a key for this request.
    pub(super) keys_outside: usize,
    pub(super) responder: Responder,
    is_repeatable: bool,
    unusual: Option<Box<Unusual>>,
}

/// What few requests have, kept out of every other's future.
struct Unusual {
    time: Time,
    policy: TimeoutPolicy,
    /// A gRPC caller's deadline covers the whole stream.
    stream: Option<Deadline>,
}

impl Limits {
    /// Gives `scope` its deadline, and limits the request's body.
    #[inline(always)]
    pub(super) fn start<B: HttpBody>(
        server: &Server,
        policy: &TimeoutPolicy,
        arrived: Option<Instant>,
        scope: &mut Scope,
        request: &mut Request<Body<B>>,
    ) -> Self {
        let (time, responder) = (&server.time, server.renderer.responder(&(&*request).into()));
        let stream = responder.is_grpc().then(|| grpc_deadline(request.headers())).flatten();
        let asked =
            stream.or_else(|| header_deadline(request.headers(), server.deadline_header.as_ref()?));
        let asked = asked.unwrap_or(Duration::MAX);
        let arrived = arrived.unwrap_or_else(|| time.now());
        let mut deadline = Deadline::new(time, arrived, policy.limit.min(asked));

        let body = request.body_mut();
        if policy.request_body.is_limit_for(body) {
            *body = policy.request_body.limit(std::mem::take(body), time, None);
        }
        if let Some(upload) = UploadTime::measure(body, policy.limit, time) {
            deadline.excuse(upload, asked);
        }
        scope.limit(deadline);

        let is_unusual = stream.is_some()
            || policy.upstream.is_some()
            || policy.response_body != BodyTimeout::new();
        Self {
            is_armed: true,
            keys_outside: scope.tracker().map_or(0, |tracker| tracker.key_count()),
            responder,
            is_repeatable: request.method().is_idempotent(),
            unusual: is_unusual.then(|| {
                let stream = stream.map(|limit| Deadline::new(time, arrived, limit));
                Box::new(Unusual { time: time.clone(), policy: *policy, stream })
            }),
        }
    }

    #[inline]
    pub(super) fn races_tonic(&self) -> bool {
        self.unusual.as_ref().is_some_and(|unusual| unusual.stream.is_some())
    }

    /// Starts the limits on the response's body.
    #[inline]
    pub(super) fn on_body<B: HttpBody>(&self, response: &mut Response<Body<B>>) {
        let Some(Unusual { time, policy, stream }) = self.unusual.as_deref() else { return };
        let timeout = stream
            .as_ref()
            .map_or(policy.response_body, |stream| policy.response_body.within(stream.time_left()));
        if timeout.is_limit_for(response.body()) {
            // A gRPC-Web response need not be in the request's encoding.
            let grpc = Dialect::of(response.headers()).filter(|_| self.responder.is_grpc());
            *response.body_mut() = timeout.limit(std::mem::take(response.body_mut()), time, grpc);
        }
    }

    pub(super) fn refusal(&self, outcome: Consequence) -> Refusal {
        let mut refusal = Refusal::from(Reason::Timeout);
        match outcome {
            Consequence::NoEffect => {}
            Consequence::AskAgain => {
                refusal.detail = "The request took too long. Repeat it with the same idempotency key to get its result."
            }
            Consequence::Unknown if self.is_repeatable => {
                refusal = Refusal::cut_off(StatusCode::REQUEST_TIMEOUT)
            }
            Consequence::Unknown => refusal = Refusal::cut_off(StatusCode::GATEWAY_TIMEOUT),
        }
        if let Some(wait) = self.unusual.as_ref().and_then(|unusual| unusual.policy.upstream) {
            (refusal.status, refusal.retry_after) = (StatusCode::GATEWAY_TIMEOUT, Some(wait));
        }
        refusal
    }
}

/// The caller's `grpc-timeout`, a little short: tonic enforces it too, outside our layers, and
/// would answer `CANCELLED` if its timer came first.
fn grpc_deadline(headers: &HeaderMap) -> Option<Duration> {
    let asked = grpc::timeout(headers)?;
    Some(asked - (asked / 10).min(Duration::from_millis(20)))
}

fn header_deadline(headers: &HeaderMap, name: &HeaderName) -> Option<Duration> {
    let seconds = headers.get(name)?.to_str().ok()?.trim().parse().ok()?;
    Duration::try_from_secs_f64(seconds).ok().filter(|asked| !asked.is_zero())
}
