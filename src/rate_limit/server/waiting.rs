//! A request that has to wait for a plan or a store, or that leaves something to settle.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};

use super::bill::{Bill, Occasion};
use super::charges::{Charges, to_the_end};
use super::headers::PendingHeaders;
use super::tally::{Count, Row};
use super::{ChargeList, Rule, Server};
use crate::body::{Body, HttpBody};
use crate::head::Head;
use crate::rate_limit::holding;
use crate::ready::Deferred;
use crate::refusal::{Refusal, Responder};
use crate::store::{Action, Charge, Standings, StoreFuture};
use crate::work::{self, Arrival, Replayed};

/// A limit with a window up to this long holds for replays too. Waiting it out loses no result.
const SHORT_WINDOW: Duration = Duration::from_mins(1);

/// How far a request has come.
pub(crate) struct Waiting {
    pub(super) server: Arc<Server>,
    pub(super) rule: Arc<Rule>,
    /// `None` if they need a look-up.
    pub(super) charges: Option<ChargeList>,
    pub(super) started: Option<StoreFuture<Standings>>,
    /// Whether a layer further in can look for a stored response to it.
    pub(super) is_keyed: bool,
}

/// A request that has been counted, though perhaps refused.
struct Counted {
    count: Count,
    charges: Option<Charges>,
    refusal: Option<Refusal>,
    /// It was refused, but may still fetch a response that it has paid for.
    may_replay: bool,
}

impl Waiting {
    pub(super) async fn serve<S: Clone, B: HttpBody, F, ResBody: HttpBody, E>(
        mut self: Box<Self>,
        mut inner: Deferred<S>,
        request: Request<B>,
        next: impl FnOnce(&mut Deferred<S>, Request<B>, Arrival) -> F,
    ) -> F::Output
    where
        F: Future<Output = Result<Response<Body<ResBody>>, E>>,
    {
        let (parts, body) = request.into_parts();
        let counted = inner.idle(pin!(self.count(&Head::from(&parts)))).await;
        let (mut request, Self { server, rule, .. }) = (Request::from_parts(parts, body), &*self);
        let responder = |request: &Request<B>| server.renderer.responder(&Head::from(request));
        let Counted { count, charges, refusal, may_replay } = match counted {
            Ok(counted) => counted,
            Err(refusal) => {
                drop(inner);
                return Ok(responder(&request).turn_away(refusal, request).await.map(Body::full));
            }
        };
        let mut headers = server.headers_for(rule, count.tally(rule), refusal.as_ref());
        let mut arrival = Arrival { caller: count.tally(rule).caller(), ..Arrival::default() };
        let mut response = match (refusal, charges) {
            (Some(refusal), charges) if !may_replay || charges.is_none() => {
                drop((inner, charges));
                responder(&request).turn_away(refusal, request).await.map(Body::full)
            }
            (_, None) => {
                rule.note_admission();
                next(&mut inner, request, arrival).await?
            }
            (refusal, Some(charges)) => {
                let for_handler = rule.is_metered.then(|| responder(&request));
                work::hold(request.extensions_mut(), charges.clone());
                if refusal.is_none() {
                    rule.note_admission();
                    if rule.is_metered {
                        request.extensions_mut().insert(charges.clone());
                    }
                    charges.bill().set_running(true);
                }
                arrival.refusal = refusal.map(|refusal| Box::new((refusal, responder(&request))));
                let response = next(&mut inner, request, arrival).await?;
                if may_replay && response.extensions().get::<Replayed>().is_none() {
                    charges.bill().cancel();
                    response
                } else {
                    let closed = close(charges, response, for_handler).await;
                    headers = closed.1;
                    closed.0
                }
            }
        };
        headers.write(response.headers_mut());
        Ok(response)
    }

    async fn count(&mut self, request: &Head<'_>) -> Result<Counted, Refusal> {
        let charges = match self.charges.take() {
            Some(charges) => charges,
            None => self.server.look_up_charges(&self.rule.limits, request).await?.0,
        };
        let needs_bill = self.rule.needs_bill(&charges);
        let (count, charges) = self.take(charges, needs_bill).await?;
        let refusal = count.tally(&self.rule).refusal();
        let counted = Counted { count, charges, refusal, may_replay: false };
        if self.is_keyed && counted.count.tally(&self.rule).objectors().any(spares_replays) {
            return Ok(Box::pin(self.count_as_replay(counted)).await);
        }
        Ok(counted)
    }

    /// Counts a `refused` request in the limits that hold for a replay too.
    async fn count_as_replay(&mut self, refused: Counted) -> Counted {
        let mut charges = refused.count.charges.clone();
        for (row, Charge { action, .. }) in refused.count.tally(&self.rule).rows().zip(&mut charges)
        {
            *action = match *action {
                _ if spares_replays(row) || row.is_in_flight() => Action::Spend(0),
                // It counts refusals, and has counted this one.
                Action::TakeAlways(cost) if !row.standing.fits => Action::Check(cost),
                Action::TakeAlways(_) => Action::Spend(0),
                action => action,
            };
        }
        let Ok((count, charges)) = self.take(charges, true).await else { return refused };
        let wait = refused.refusal.as_ref().and_then(|refusal| refusal.retry_after);
        match count.tally(&self.rule).refusal() {
            None => Counted { charges, may_replay: true, ..refused },
            // A caller who is told to wait for a month would give its result up.
            refusal if wait.is_none_or(|wait| wait > SHORT_WINDOW) => {
                Counted { count, refusal, ..refused }
            }
            Some(_) => refused,
        }
    }

    async fn take(
        &mut self,
        charges: ChargeList,
        needs_bill: bool,
    ) -> Result<(Count, Option<Charges>), Refusal> {
        let (server, rule, started) = (self.server.clone(), self.rule.clone(), self.started.take());
        let counting = async move {
            let upfront = &charges[..rule.upfront];
            let (standings, book) = server.count(&rule.limits, upfront, started).await?;
            let count = Count { charges, standings, book };
            let charges = needs_bill.then(|| Charges::new(Bill::new(server, rule, &count)));
            Ok((count, charges))
        };
        if needs_bill { to_the_end(counting).await } else { counting.await }
    }
}

/// Whether a caller who has used this limit up can still fetch a stored response.
pub(super) fn spares_replays(row: Row<'_>) -> bool {
    !row.is_in_flight() && (row.limit.has_price() || row.charge.quota.longest_wait() > SHORT_WINDOW)
}

/// Settles what `response` decides, and leaves the rest to the end of its body.
async fn close<B: HttpBody>(
    charges: Charges,
    response: Response<Body<B>>,
    responder: Option<Responder>,
) -> (Response<Body<B>>, PendingHeaders) {
    let (bill, (parts, body)) = (charges.bill().clone(), response.into_parts());
    bill.read(&parts);
    let given = parts.extensions.get::<Refusal>().filter(|refusal| bill.gave(refusal)).cloned();
    let mut response = Response::from_parts(parts, body);
    if let (Some(refusal), Some(responder)) = (&given, responder) {
        response = responder.refuse(refusal.clone()).await;
    }
    let is_over = charges.is_last();
    charges.settle_lines(if is_over { Occasion::End } else { Occasion::Response }).await;
    let headers = bill.tally(|tally| bill.server.headers_for(&bill.rule, tally, given.as_ref()));
    if http_body::Body::is_end_stream(response.body()) || (is_over && !bill.has_permits()) {
        charges.close().await;
        return (response, headers);
    }
    (response.map(|body| holding::end_with(charges.close(), body)), headers)
}
