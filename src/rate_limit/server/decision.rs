//! What becomes of a request on arrival: it goes on, is refused, or waits.

use std::slice;
use std::sync::Arc;
use std::time::Instant;

use http::{Request, Response};

use super::headers::PendingHeaders;
use super::tally::Tally;
use super::waiting::{Waiting, spares_replays};
use super::{ChargeList, Rule, Server};
use crate::body::{Body, HttpBody};
use crate::head::Head;
use crate::ready::Deferred;
use crate::refusal::Refusal;
use crate::route::Match;
use crate::store::{Charge, Standings, Store, StoreFuture};
use crate::work::{Arrival, Handler};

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
        // Most routes have one limit, for which the compiler can drop every list and loop.
        if let (Some(memory), Some(charge), [limit]) = (&self.memory, &rule.only, &rule.limits[..])
            && let Ok(caller) = self.caller.identify(request, |name| memory.digest(name))
        {
            let (charges, now) = (&[Charge { caller, ..*charge }], self.counter.shared.time.now());
            let standings = &[memory.charge_one(&charges[0], now)];
            let tally = Tally { limits: slice::from_ref(limit), charges, standings };
            return self.conclude(rule, tally, now, || is_keyed(request), headers);
        }
        self.count_all(rule, request, is_keyed, headers)
    }

    #[inline(never)]
    fn count_all(
        self: &Arc<Self>,
        rule: &Arc<Rule>,
        request: &Head<'_>,
        is_keyed: &dyn Fn(&Head<'_>) -> bool,
        headers: &mut PendingHeaders,
    ) -> Result<Arrival, Detour> {
        let wait = |charges, started| Err(self.wait(rule, charges, started, is_keyed(request)));
        let plan = if rule.needs_plan { self.known_plan(request) } else { None };
        if rule.awaits_quota || (rule.needs_plan && plan.is_none() && self.plans.look_up.is_some())
        {
            return wait(None, None);
        }
        let mut charges = ChargeList::new();
        self.charges(&rule.limits, request, plan.as_ref(), &mut charges).map_err(Detour::Refuse)?;
        if rule.needs_bill(&charges) {
            return wait(Some(charges), None);
        }
        let now = self.counter.shared.time.now();
        let (counted, started);
        let standings = if let Some(memory) = &self.memory {
            counted = memory.charge_at(&charges, now);
            &counted
        } else {
            started = self.counter.start(&charges);
            let Some(standings) = started.peek() else { return wait(Some(charges), Some(started)) };
            standings
        };
        let tally = Tally { limits: &rule.limits, charges: &charges, standings };
        self.conclude(rule, tally, now, || is_keyed(request), headers)
    }

    /// Acts on an answer that the store had ready.
    #[inline(always)]
    fn conclude(
        self: &Arc<Self>,
        rule: &Arc<Rule>,
        tally: Tally<'_>,
        now: Instant,
        is_keyed: impl FnOnce() -> bool,
        headers: &mut PendingHeaders,
    ) -> Result<Arrival, Detour> {
        let refusal = tally.refusal();
        if refusal.is_some() && tally.objectors().any(spares_replays) && is_keyed() {
            let started = StoreFuture::ready(Ok(tally.standings.into()));
            return Err(self.wait(rule, Some(tally.charges.into()), Some(started), true));
        }
        let time = &self.counter.shared.time;
        self.headers.report(rule, tally, refusal.as_ref(), (time, now), headers);
        refusal.map_or(Ok(()), |refusal| Err(Detour::Refuse(refusal)))?;
        rule.note_admission();
        Ok(Arrival { time: Some(now), caller: tally.caller(), refusal: None })
    }

    fn wait(
        self: &Arc<Self>,
        rule: &Arc<Rule>,
        charges: Option<ChargeList>,
        started: Option<StoreFuture<Standings>>,
        is_keyed: bool,
    ) -> Detour {
        let (server, rule) = (self.clone(), rule.clone());
        Detour::Wait(Box::new(Waiting { server, rule, charges, started, is_keyed }))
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
        next: impl FnOnce(&mut Deferred<S>, Request<B>, Arrival) -> Next + Send + 'static,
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
