use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;

use super::Server;
use super::policy::{Excuse, Outcome, TimeoutPolicy, grpc_deadline, header_deadline};
use crate::body::{Body, HttpBody};
use crate::clock::{Sleep, Time, poll_lazily};
use crate::config::BoxFuture;
use crate::head::Head;
use crate::ready::{self, Call, Inner};
use crate::refusal::Responder;
use crate::timeout::BodyTimeout;
use crate::wire::grpc::Dialect;
use crate::work::{Deadline, Durable, Expiry, Scope, Stage};

pin_project! {
    /// The future of [`Timeout`](super::Timeout).
    ///
    /// Dropping it cancels the handler, unless that has committed or holds a key.
    pub struct ResponseFuture<F: Future, T: 'static> {
        #[pin]
        kind: Kind<F, T>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<F: Future, T: 'static> {
        Timed { #[pin] future: Timed<F> },
        Durable { future: Durable<T> },
    }
}

impl<F: Future, T> std::fmt::Debug for ResponseFuture<F, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<F: Future, T> ResponseFuture<F, T> {
    #[inline]
    pub(super) fn timed(future: Timed<F>) -> Self {
        Self { kind: Kind::Timed { future } }
    }

    pub(super) fn durable(future: Durable<T>) -> Self {
        Self { kind: Kind::Durable { future } }
    }
}

impl<F, B, E> Future for ResponseFuture<F, Result<Response<Body<B>>, E>>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
{
    type Output = Result<Response<Body<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().kind.project() {
            KindProjection::Timed { future } => future.poll(cx),
            KindProjection::Durable { future } => Pin::new(future).poll(cx),
        }
    }
}

pin_project! {
    pub(super) struct Timed<F: Future> {
        #[pin]
        inner: Option<Call<F>>,
        #[pin]
        sleep: Option<Sleep>,
        scope: Scope,
        phase: Phase,
        responder: Responder,
        excuse: Excuse,
        body: Option<Box<BodyLimit>>,
    }
}

enum Phase {
    Armed,
    Disarmed,
    /// An idempotency layer inside is freeing the key, so that a prompt retry finds it free.
    Freeing,
    Rendering(BoxFuture<Response<Bytes>>),
}

struct BodyLimit {
    time: Time,
    timeout: BodyTimeout,
    grpc: Option<Dialect>,
    /// A gRPC caller's deadline covers the whole stream.
    stream: Option<Deadline>,
}

impl<F: Future> Timed<F> {
    #[inline(always)]
    pub(super) fn start<S, B>(
        server: &Server,
        policy: Option<&TimeoutPolicy>,
        since_call: Duration,
        inner: &mut S,
        mut request: Request<Body<B>>,
    ) -> Self
    where
        S: Inner<Request<Body<B>>, Future = F>,
        B: HttpBody,
    {
        let (mut scope, mut responder, mut excuse, mut body): (Scope, _, _, _) = Default::default();
        if let Some(policy) = policy {
            let (time, head) = (&server.time, Head::from(&request));
            (responder, excuse) = (server.renderer.responder(head), policy.excuse(head.method));
            let grpc = if let Responder::Grpc(dialect) = responder { Some(dialect) } else { None };
            let stream = grpc.and_then(|_| grpc_deadline(head.headers, since_call));
            let asked =
                stream.or_else(|| header_deadline(head.headers, server.deadline_header.as_ref()?));
            if stream.is_some() || policy.response_body != BodyTimeout::new() {
                body = Some(BodyLimit::new(time, policy.response_body, grpc, stream));
            }
            let limit = asked.map_or(policy.limit, |asked| asked.min(policy.limit));
            let deadline = scope.deadline.insert(Deadline::new(time.clone(), limit));
            // tonic's timer for the same `grpc-timeout` starts with the call, so ours cannot wait.
            if stream.is_some() {
                deadline.due();
            }
            if policy.request_body.is_limit_for(request.body()) {
                let body = request.body_mut();
                *body = policy.request_body.limit(mem::take(body), time, None);
            }
        }
        let entered = scope.enter();
        let inner = Some(ready::call(inner, request));
        drop(entered);
        let phase = if policy.is_some() { Phase::Armed } else { Phase::Disarmed };
        Self { inner, sleep: None, scope, phase, responder, excuse, body }
    }
}

impl<F, B, E> Future for Timed<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
{
    type Output = Result<Response<Body<B>>, E>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.as_mut().project();
        let (Phase::Armed | Phase::Disarmed, Some(inner)) = (&this.phase, this.inner.as_pin_mut())
        else {
            return self.poll_expired(cx).map(|response| Ok(response.map(Body::full)));
        };
        // The handler goes first, so that a response that is ready never becomes a timeout.
        if let Poll::Ready(outcome) = this.scope.poll(inner, cx) {
            return Poll::Ready(outcome.map(|response| match this.body.take() {
                None => response.map(Body::inner),
                Some(limit) => limit.apply(response),
            }));
        }
        let (Phase::Armed, Some(deadline)) = (&this.phase, &mut this.scope.deadline) else {
            return Poll::Pending;
        };
        // tonic's timer may have woken us, and would fire before one that we set only now.
        let races_tonic = this.body.as_ref().is_some_and(|limit| limit.stream.is_some());
        if !(races_tonic && deadline.time_left().is_zero()) {
            ready!(poll_lazily(this.sleep, cx, || deadline.sleep()));
        }
        self.poll_expired(cx).map(|response| Ok(response.map(Body::full)))
    }
}

impl<F: Future> Timed<F> {
    #[cold]
    fn poll_expired(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Response<Bytes>> {
        let mut this = self.project();
        let (stage, is_under_key) = (this.scope.stage.clone(), this.scope.is_under_key);
        let outcome = match (&mut *this.phase, stage.as_ref().map(|stage| (stage, stage.expire())))
        {
            (Phase::Rendering(rendering), _) => return rendering.as_mut().poll(cx),
            (_, None) => Outcome::Unknown,
            (_, Some((_, Expiry::Disarmed))) => {
                *this.phase = Phase::Disarmed;
                return Poll::Pending;
            }
            (_, Some((stage, Expiry::RunsOn))) if is_under_key => {
                stage.answer(mem::take(this.responder), this.excuse.refusal(Outcome::UnderKey));
                *this.phase = Phase::Disarmed;
                return Poll::Pending;
            }
            (_, Some((_, Expiry::RunsOn))) => Outcome::UnderKey,
            (_, Some((stage, Expiry::Cancelled))) if stage.may_be_repeat() => Outcome::UnderKey,
            (_, Some((_, Expiry::Cancelled))) => Outcome::NoEffect,
        };
        if !is_under_key
            && stage.as_ref().is_some_and(|stage| stage.is_cancelled() && stage.is_holding())
        {
            *this.phase = Phase::Freeing;
            let is_freed = this
                .inner
                .as_mut()
                .as_pin_mut()
                .is_none_or(|inner| this.scope.poll(inner, cx).is_ready());
            if !is_freed && stage.as_ref().is_some_and(Stage::is_holding) {
                return Poll::Pending;
            }
        }
        this.inner.set(None);
        match mem::take(this.responder).now(this.excuse.refusal(outcome)) {
            Ok(response) => Poll::Ready(response),
            Err(mut rendering) => {
                if let Some(stage) = stage.filter(|_| is_under_key) {
                    stage.start_rendering();
                }
                let poll = rendering.as_mut().poll(cx);
                *this.phase = Phase::Rendering(rendering);
                poll
            }
        }
    }
}

impl BodyLimit {
    fn new(
        time: &Time,
        timeout: BodyTimeout,
        grpc: Option<Dialect>,
        stream: Option<Duration>,
    ) -> Box<Self> {
        let mut stream = stream.map(|limit| Deadline::new(time.clone(), limit));
        stream.as_mut().map(Deadline::due);
        Box::new(Self { time: time.clone(), timeout, grpc, stream })
    }

    fn apply<B: HttpBody>(mut self, response: Response<B>) -> Response<Body<B>> {
        let timeout = self
            .stream
            .as_mut()
            .map_or(self.timeout, |stream| self.timeout.within(stream.time_left()));
        // A gRPC-Web response need not be in the request's encoding.
        let grpc = self.grpc.and_then(|_| Dialect::of(response.headers()));
        response.map(|body| timeout.apply(body, &self.time, grpc))
    }
}
