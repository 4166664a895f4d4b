use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;

use super::headers::PendingHeaders;
use super::tally::Tally;
use super::waiting::{Waiting, spares_replays};
use super::{ChargeList, Rule, Server};
use crate::body::{Body, HttpBody};
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::ready::{Deferred, Inner};
use crate::refusal::{Refusal, Responder};
use crate::route::Match;
use crate::work::{Arrival, Handler, ResponseFuture, Scope};

/// The service that a server's [`RateLimitLayer`](crate::RateLimitLayer) makes.
///
/// A refusal does not need the inner service, so this one is ready unless that one has failed.
pub struct RateLimit<S> {
    pub(super) inner: Deferred<S>,
    pub(super) server: Arc<Server>,
}

opaque_debug!(RateLimit<S>);

impl<S: Clone> Clone for RateLimit<S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), server: self.server.clone() }
    }
}

impl<S, B, ResBody> Service<Request<B>> for RateLimit<S>
where
    S: Inner<Request<B>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Result<Self::Response, S::Error>, (), PendingHeaders>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let [route] = self.server.rules.index.find(&Head::from(&request));
        let mut headers = PendingHeaders::default();
        match self.server.decide(route, &request, |_| false, &mut headers) {
            Ok(_) => pass(&mut self.inner, request, headers),
            Err(detour) => {
                let next = |inner: &mut _, request, _| pass(inner, request, Default::default());
                ResponseFuture::bare(
                    self.server.divert(detour, &mut self.inner, request, next),
                    headers,
                )
            }
        }
    }
}

/// Hands an admitted request to the handler.
#[inline(always)]
fn pass<S, B, ResBody>(
    inner: &mut Deferred<S>,
    mut request: Request<B>,
    headers: PendingHeaders,
) -> <RateLimit<S> as Service<Request<B>>>::Future
where
    S: Inner<Request<B>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    let scope = Scope::of(&mut request);
    let handler = match inner.if_ready() {
        Some(service) => Handler::Plain { future: scope.enter(|| service.call(request)) },
        None => Handler::later(inner, request),
    };
    ResponseFuture { handler, scope: Some(scope), timer: (), headers }
}

/// Why a request does not go straight on.
pub(crate) enum Detour {
    Refuse(Refusal),
    Wait(Box<Waiting>),
}

impl Server {
    /// Counts `request`, which has matched `route`, if that needs no waiting, and fills in `headers`.
    /// `is_keyed` says whether a layer further in may have a stored response for it.
    #[inline(always)]
    pub(crate) fn decide<B: HttpBody>(
        self: &Arc<Self>,
        route: Match,
        request: &Request<B>,
        is_keyed: impl Fn(&Head<'_>) -> bool,
        headers: &mut PendingHeaders,
    ) -> Result<Arrival, Detour> {
        let head = &Head::from(request);
        match self.rules.get(route).filter(|rule| !rule.limits.is_empty()) {
            Some(_) if self.spares(head) && request.body().is_end_stream() => {
                Ok(Arrival::default())
            }
            Some(rule) => self.count_now(rule, head, &is_keyed, headers),
            None => Ok(Arrival::default()),
        }
    }

    fn count_now(
        self: &Arc<Self>,
        rule: &Arc<Rule>,
        request: &Head<'_>,
        is_keyed: &dyn Fn(&Head<'_>) -> bool,
        headers: &mut PendingHeaders,
    ) -> Result<Arrival, Detour> {
        let wait = |charges, started| {
            let (server, rule, is_keyed) = (self.clone(), rule.clone(), is_keyed(request));
            Err(Detour::Wait(Box::new(Waiting { server, rule, charges, started, is_keyed })))
        };
        let plan = if rule.needs_plan { self.known_plan(request) } else { None };
        if rule.awaits_quota || (rule.needs_plan && plan.is_none() && self.plans.look_up.is_some())
        {
            return wait(None, None);
        }
        let mut charges = ChargeList::new();
        let caller = self.charges(&rule.limits, request, plan.as_ref(), &mut charges);
        let caller = caller.map_err(Detour::Refuse)?;
        if rule.needs_bill(&charges) {
            return wait(Some(charges), None);
        }
        let time = &self.counter.shared.time;
        let now = time.now();
        let started = match &self.memory {
            Some(memory) => memory.charge_at(&charges, now),
            None => self.counter.start(&charges),
        };
        let Some(standings) = started.peek() else { return wait(Some(charges), Some(started)) };
        let tally = Tally { limits: &rule.limits, charges: &charges, standings };
        let refusal = tally.refusal();
        if refusal.is_some() && tally.objectors().any(spares_replays) && is_keyed(request) {
            return wait(Some(charges), Some(started));
        }
        self.headers.report(rule, tally, refusal.as_ref(), (time, now), headers);
        match refusal {
            Some(refusal) => Err(Detour::Refuse(refusal)),
            None => {
                rule.note_admission();
                Ok(Arrival { time: Some(now), caller })
            }
        }
    }

    /// Refuses `request`, or has it wait and then starts it through `next`.
    ///
    /// A keyed request that is refused may go to `next` too, with its refusal. It must then get a
    /// stored response or that refusal, and never reach the handler.
    #[inline(never)]
    pub(crate) fn divert<S, B, F, Next, ResBody, E>(
        &self,
        detour: Detour,
        inner: &mut Deferred<S>,
        request: Request<B>,
        next: impl FnOnce(&mut Deferred<S>, Request<B>, Option<Box<(Refusal, Responder)>>) -> Next
        + Send
        + 'static,
    ) -> Handler<F, Next::Output>
    where
        S: Clone + Send + 'static,
        B: HttpBody,
        Next: Future<Output = Result<Response<Body<ResBody>>, E>> + Send + 'static,
        ResBody: HttpBody,
        E: Send + 'static,
    {
        match detour {
            Detour::Refuse(refusal) => {
                inner.release();
                let responder = self.renderer.responder(&Head::from(&request));
                Handler::Refused { answer: responder.turn_away(refusal, request) }
            }
            Detour::Wait(waiting) => {
                Handler::Boxed { future: Box::pin(waiting.serve(inner.take(), request, next)) }
            }
        }
    }

    pub(super) fn headers_for(
        &self,
        rule: &Arc<Rule>,
        tally: Tally<'_>,
        refusal: Option<&Refusal>,
    ) -> PendingHeaders {
        let (mut headers, time) = (PendingHeaders::default(), &self.counter.shared.time);
        self.headers.report(rule, tally, refusal, (time, time.now()), &mut headers);
        headers
    }
}
