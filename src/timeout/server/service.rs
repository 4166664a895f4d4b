use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use http::{Request, Response};
use tower::Service;

use super::limits::Limits;
use super::{Server, TimeoutPolicy, Timer};
use crate::body::{Body, HttpBody};
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::timeout::TimeoutLayer;
use crate::wire;
use crate::work::{Event, Handler, ResponseFuture, Scope, Watcher};

/// The service that a server's [`TimeoutLayer`] makes. It is ready when the
/// inner service is.
#[derive(Clone)]
pub struct Timeout<S> {
    pub(super) inner: S,
    pub(super) server: Arc<Server>,
}

opaque_debug!(Timeout<S>);

impl<S, B, ResBody> Service<Request<B>> for Timeout<S>
where
    S: Service<Request<Body<B>>, Response = Response<ResBody>>,
    S::Future: Send + 'static,
    S::Error: 'static,
    B: HttpBody,
    ResBody: HttpBody,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Result<Self::Response, S::Error>, TimeoutLayer, ()>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (server, head) = (&self.server, &Head::from(&request));
        let (policy, is_marked) = (server.policies.find(head), server.marked.find(head).is_some());
        let may_have_key =
            !head.method.is_safe() || head.headers.contains_key(wire::IDEMPOTENCY_KEY);
        let request = request.map(Body::inner);
        server.serve(
            (policy, is_marked, None),
            request,
            (),
            #[inline(always)]
            |scope, mut request| {
                // An idempotency layer further in must tell this timeout what has become of the key.
                if may_have_key {
                    scope.track(&Head::from(&request));
                }
                scope.attach(request.extensions_mut());
                Handler::Plain { future: scope.enter(|| self.inner.call(request)) }
            },
        )
    }
}

type Answered<B, E> = Result<Response<Body<B>>, E>;

impl Server {
    /// Starts `request` through `next`, under `policy`. Its time runs from when it `arrived`, if
    /// the clock has been read for that.
    #[inline(always)]
    pub(crate) fn serve<B, F, ResBody, E, H: Watcher>(
        &self,
        (policy, is_marked, arrived): (Option<&TimeoutPolicy>, bool, Option<Instant>),
        mut request: Request<Body<B>>,
        headers: H::Watch,
        next: impl FnOnce(&mut Scope, Request<Body<B>>) -> Handler<F, Answered<ResBody, E>>,
    ) -> ResponseFuture<F, Answered<ResBody, E>, TimeoutLayer, H>
    where
        F: Future<Output = Result<Response<ResBody>, E>> + Send + 'static,
        B: HttpBody,
        ResBody: HttpBody,
    {
        let mut scope = Scope::of(&mut request);
        scope.expect_inner();
        let limits = match policy {
            Some(policy) => Limits::start(self, policy, arrived, &mut scope, &mut request),
            None => Limits::default(),
        };
        if is_marked {
            let tracker = scope.track(&Head::from(&request));
            tracker.on(Event::Mark);
            // Under a key, the idempotency layer further out keeps the handler going.
            if tracker.key_count() == 0 {
                return ResponseFuture::bare(self.marked(scope, limits, request, next), headers);
            }
        }
        let handler = next(&mut scope, request);
        ResponseFuture { handler, scope: Some(scope), timer: Timer::new(limits), headers }
    }

    /// Starts a request that a hang-up must not cancel once it has committed.
    #[inline(never)]
    fn marked<B, F, ResBody, E>(
        &self,
        mut scope: Scope,
        limits: Limits,
        request: Request<Body<B>>,
        next: impl FnOnce(&mut Scope, Request<Body<B>>) -> Handler<F, Answered<ResBody, E>>,
    ) -> Handler<F, Answered<ResBody, E>>
    where
        F: Future<Output = Result<Response<ResBody>, E>> + Send + 'static,
        B: HttpBody,
        ResBody: HttpBody,
    {
        let head = &Head::from(&request);
        let (tracker, responder) = (scope.track(head), self.renderer.responder(head));
        if let Err(refusal) = self.supervisor.admit(&tracker) {
            return Handler::Refused { answer: responder.turn_away(refusal, request) };
        }
        let (shared, held) = (scope.share(), request.extensions().get().cloned());
        let handler = next(&mut scope, request);
        let timed: ResponseFuture<_, _, TimeoutLayer, ()> =
            ResponseFuture { handler, scope: Some(scope), timer: Timer::new(limits), headers: () };
        Handler::Durable { future: self.supervisor.marked(shared, tracker, held, responder, timed) }
    }
}
