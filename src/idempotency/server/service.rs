use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Method, Request, Response};
use tower::Service;

use super::run::Keyed;
use super::{KeyPolicy, Server};
use crate::body::{Body, HttpBody};
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::ready::{Deferred, Inner};
use crate::refusal::{Reason, Refusal, Responder};
use crate::route::Match;
use crate::store::{Id, Key};
use crate::work::{Arrival, Event, Handler, ResponseFuture, Scope, Served};

/// The service that a server's [`IdempotencyLayer`](crate::IdempotencyLayer) makes.
///
/// A replay does not need the inner service, so this one is ready unless that one has failed.
pub struct Idempotency<S> {
    pub(super) inner: Deferred<S>,
    pub(super) server: Arc<Server>,
}

opaque_debug!(Idempotency<S>);

impl<S: Clone> Clone for Idempotency<S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), server: self.server.clone() }
    }
}

/// What serves a request on `S`, whose responses have the body `B`.
type Started<S, B> = Handler<<S as Service<Request<Body>>>::Future, Served<S, Request<Body>, B>>;

impl<S, B, ResBody> Service<Request<B>> for Idempotency<S>
where
    S: Inner<Request<Body>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Result<Self::Response, S::Error>, (), ()>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (server, head) = (&self.server, &Head::from(&request));
        let ([route], is_marked) =
            (server.routes.index.find(head), server.marked.find(head).is_some());
        let mut request = request.map(Body::inner);
        let (mut scope, inner) = (Scope::of(&mut request), &mut self.inner);
        let handler =
            server.serve(route, is_marked, Arrival::default(), &mut scope, inner, request);
        ResponseFuture { handler, scope: Some(scope), timer: (), headers: () }
    }
}

/// Hands `request` to the handler, with no key to hold.
#[inline(always)]
fn pass<S, B, ResBody>(
    scope: &Scope,
    inner: &mut Deferred<S>,
    mut request: Request<Body<B>>,
) -> Started<S, ResBody>
where
    S: Inner<Request<Body>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    scope.attach(request.extensions_mut());
    let Some(service) = inner.if_ready() else {
        return Handler::later(inner, request.map(Body::erase));
    };
    // axum's route would box our body, but takes its own as it is. It runs nothing until it is polled.
    #[cfg(feature = "axum")]
    if let Some(route) = (service as &mut dyn std::any::Any).downcast_mut::<axum::routing::Route>()
    {
        let future: &mut dyn std::any::Any = &mut Some(route.call(request.map(Body::into_axum)));
        let future = future.downcast_mut().and_then(Option::take);
        return Handler::Plain { future: future.expect("a route has one future for all bodies") };
    }
    Handler::Plain { future: scope.enter(|| service.call(request.map(Body::erase))) }
}

impl Server {
    /// Starts `request`, which has matched `route`.
    #[inline(always)]
    pub(crate) fn serve<S, B, ResBody>(
        self: &Arc<Self>,
        route: Match,
        is_marked: bool,
        arrival: Arrival,
        scope: &mut Scope,
        inner: &mut Deferred<S>,
        request: Request<Body<B>>,
    ) -> Started<S, ResBody>
    where
        S: Inner<Request<Body>, Response = Response<ResBody>>,
        B: HttpBody,
        ResBody: HttpBody,
    {
        let key = match self.policy_for(route, request.method()) {
            Some(policy) => self.find_key(policy, arrival.caller, &Head::from(&request)),
            None => Ok(None),
        };
        match (key, arrival.refusal) {
            (Ok(None), None) if !is_marked => pass(scope, inner, request),
            (key, refusal) => self.track(key, is_marked, refusal, scope, inner, request),
        }
    }

    /// Starts a request that has a key or a commit point, or is refused.
    #[inline(never)]
    fn track<S, B, ResBody>(
        self: &Arc<Self>,
        key: Found<'_>,
        is_marked: bool,
        refusal: Option<Box<(Refusal, Responder)>>,
        scope: &mut Scope,
        inner: &mut Deferred<S>,
        request: Request<Body<B>>,
    ) -> Started<S, ResBody>
    where
        S: Inner<Request<Body>, Response = Response<ResBody>>,
        B: HttpBody,
        ResBody: HttpBody,
    {
        let head = &Head::from(&request);
        let (refusal, responder) = refusal.map(|it| (Box::new(it.0), it.1)).unzip();
        let key = match (key, &refusal) {
            (Ok(None) | Err(_), Some(refusal)) => Err(refusal.clone()),
            (key, _) => key,
        };
        let (tracker, responder) =
            (scope.track(head), responder.unwrap_or_else(|| self.renderer.responder(head)));
        let admitted = key.and_then(|key| match (self.supervisor.admit(&tracker), &key) {
            (Err(refusal), Some((policy, _))) => Err(policy.refusal(refusal).into()),
            (admitted, _) => Ok(admitted.map(|()| key)?),
        });
        if is_marked {
            tracker.on(Event::Mark);
        }
        // Under a key, the idempotency layer further out keeps the handler going.
        let (is_under_key, held) = (tracker.key_count() > 0, head.extensions.get().cloned());
        let future = match admitted {
            Err(refusal) => {
                inner.release();
                tracker.nothing_happened();
                return Handler::Refused { answer: responder.turn_away(*refusal, request) };
            }
            Ok(None) if is_under_key => return pass(scope, inner, request),
            Ok(None) => {
                let handler = pass(scope, inner, request);
                self.supervisor.marked(scope.share(), tracker, held, responder, handler)
            }
            Ok(Some((policy, key))) => {
                let (server, policy, shared) = (self.clone(), policy.clone(), scope.share());
                let keyed = Keyed {
                    server,
                    policy,
                    key,
                    scope: shared,
                    tracker: tracker.clone(),
                    responder,
                    refusal,
                };
                let future = keyed.serve(inner.take(), request.map(Body::erase));
                if is_under_key {
                    return Handler::Boxed { future };
                }
                self.supervisor.durable(scope.share(), tracker, held, future)
            }
        };
        Handler::Durable { future }
    }

    /// Whether `request` has a key that a response could be stored under.
    pub(crate) fn has_key(&self, route: Match, request: &Head<'_>) -> bool {
        matches!(
            self.policy_for(route, request.method).map(|it| it.key(request.headers)),
            Some(Ok(Some(_)))
        )
    }

    #[inline]
    pub(crate) fn policy_for(&self, route: Match, method: &Method) -> Option<&Arc<KeyPolicy>> {
        match (self.routes.get(route), method) {
            (Some(Some(policy)), method) if method != Method::OPTIONS => Some(policy),
            (Some(None), &Method::POST | &Method::PATCH) => Some(&self.policy),
            _ => None,
        }
    }

    fn find_key<'a>(
        &self,
        policy: &'a Arc<KeyPolicy>,
        caller: Option<Id>,
        request: &Head<'_>,
    ) -> Found<'a> {
        let Some(key) = policy.key(request.headers).map_err(|reason| policy.refusal(reason))?
        else {
            return Ok(None);
        };
        let digest = |name: &[&[u8]; 2]| caller.unwrap_or_else(|| self.keys.caller(name));
        match self.scope.identify_lasting(request, digest) {
            Ok(caller) => Ok(Some((policy, self.keys.key(caller, &key)))),
            Err(reason) => {
                if reason == Reason::KeyScopeUnstable {
                    self.keys.warn(Refusal::from(reason).detail());
                }
                Err(policy.refusal(self.scope.refusal(reason)).into())
            }
        }
    }
}

/// A request's key and its policy, if it has one.
type Found<'a> = Result<Option<(&'a Arc<KeyPolicy>, Key)>, Box<Refusal>>;
