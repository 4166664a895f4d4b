//! The time limits of one request.

use std::time::Duration;

use http::Response;

use super::Server;
use super::policy::{Excuse, TimeoutPolicy, grpc_deadline, header_deadline};
use crate::body::{Body, HttpBody};
use crate::clock::Time;
use crate::head::Head;
use crate::refusal::Responder;
use crate::timeout::BodyTimeout;
use crate::wire::grpc::Dialect;
use crate::work::{Deadline, Scope};

#[derive(Default)]
pub(super) struct Watch {
    /// False on an exempt route, whose scope may still take on the deadline of an outer timeout.
    pub(super) is_armed: bool,
    pub(super) scope: Scope,
    pub(super) responder: Responder,
    pub(super) excuse: Excuse,
    pub(super) body: Option<Box<BodyLimit>>,
}

pub(super) struct BodyLimit {
    time: Time,
    timeout: BodyTimeout,
    grpc: Option<Dialect>,
    /// A gRPC caller's deadline covers the whole stream.
    pub(super) stream: Option<Deadline>,
}

impl Watch {
    #[inline(always)]
    pub(super) fn new(
        server: &Server,
        policy: Option<&TimeoutPolicy>,
        request: &Head<'_>,
        since_call: Duration,
    ) -> Self {
        let Some(policy) = policy else { return Self::default() };
        let (time, responder) = (&server.time, server.renderer.responder(request));
        let grpc = if let Responder::Grpc(dialect) = responder { Some(dialect) } else { None };
        let stream = grpc.and_then(|_| grpc_deadline(request.headers, since_call));
        let asked =
            stream.or_else(|| header_deadline(request.headers, server.deadline_header.as_ref()?));
        let body = (stream.is_some() || policy.response_body != BodyTimeout::new())
            .then(|| BodyLimit::new(time, policy.response_body, grpc, stream));
        let limit = asked.map_or(policy.limit, |asked| asked.min(policy.limit));
        // tonic's timer for the same `grpc-timeout` starts with the call, so ours cannot wait.
        let deadline = if stream.is_some() {
            Deadline::started(time, limit)
        } else {
            Deadline::new(time, limit)
        };
        let scope = Scope { deadline: Some(deadline), ..Scope::default() };
        Self { is_armed: true, scope, responder, excuse: policy.excuse(request.method), body }
    }
}

impl BodyLimit {
    fn new(
        time: &Time,
        timeout: BodyTimeout,
        grpc: Option<Dialect>,
        stream: Option<Duration>,
    ) -> Box<Self> {
        let stream = stream.map(|limit| Deadline::started(time, limit));
        Box::new(Self { time: time.clone(), timeout, grpc, stream })
    }

    pub(super) fn apply<B: HttpBody>(self, response: Response<B>) -> Response<Body<B>> {
        let timeout = self
            .stream
            .as_ref()
            .map_or(self.timeout, |stream| self.timeout.within(stream.time_left()));
        // A gRPC-Web response need not be in the request's encoding.
        let grpc = self.grpc.and_then(|_| Dialect::of(response.headers()));
        response.map(|body| timeout.apply(body, &self.time, grpc))
    }
}
