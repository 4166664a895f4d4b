//! Quotas that the user declared, counted in a store.
//!
//! A server counts a request when it arrives, which is some time between our sending it and its
//! answer. So a unit is taken before sending, and moved to the present until the answer has come.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use http::response;
use smallvec::SmallVec;
use tokio::sync::Notify;

use crate::body::Body;
use crate::call::{CallError, Kind};
use crate::destination::Block;
use crate::heap::pinned;
use crate::quota::{Action, Algorithm, Quota};
use crate::rate_limit::counter::{Counter, Outage};
use crate::rate_limit::holding;
use crate::rate_limit::ledger::Book;
use crate::rate_limit::limit::{Limit, Settle};
use crate::store::{Charge, Id, Standings, StoreFuture};

/// How often to look for units that another process may have given back.
const POLL_EVERY: Duration = Duration::from_millis(250);

type Charges = SmallVec<Charge, 3>;
type Taken = Result<Result<Option<Held>, Block>, CallError>;

pub(super) struct Declared {
    pub(super) counter: Arc<Counter>,
    max_transit: Duration,
    /// Many, so that one caller's freed unit does not wake the waiters of all the others.
    freed: Box<[Notify]>,
}

/// What one request costs in one limit.
#[derive(Clone)]
pub(super) struct Unit {
    pub(super) charge: Charge,
    settle: Option<Settle>,
    is_permit: bool,
    outage: Option<Outage>,
    cost: u64,
    stamp: u64,
}

impl Unit {
    pub(super) fn new(limit: &Limit, caller: Id, quota: Quota, cost: u64) -> Self {
        let is_permit = quota.is_in_flight();
        let quota = match quota.algorithm() {
            // We cannot know where a fixed window begins. What fits every span fits that one.
            Algorithm::Sliding | Algorithm::Fixed => Quota::new(quota.units(), quota.window()),
            // Half of the burst is kept for requests that bunch up on their way.
            Algorithm::Smooth { burst } => quota.with_burst(burst.div_ceil(2).max(cost.min(burst))),
            // A client does not renew its permits, so they get a long lease.
            Algorithm::InFlight => Quota::new(quota.units(), Duration::from_mins(10)),
            Algorithm::Calendar(_) | Algorithm::Lockout { .. } => quota,
        };
        let charge = limit.charge(caller, quota, Action::Take(cost));
        Self {
            charge,
            settle: limit.settle.clone(),
            is_permit,
            outage: limit.outage,
            cost,
            stamp: 0,
        }
    }

    fn is_place(&self) -> bool {
        self.is_permit
    }

    /// Whether it may be given back before its window ends.
    fn is_returnable(&self) -> bool {
        self.is_permit || self.settle.is_some()
    }

    fn is_window(&self) -> bool {
        !self.is_place() && self.charge.quota.algorithm() == Algorithm::Sliding
    }

    fn with(&self, action: Action) -> Charge {
        Charge { action, ..self.charge }
    }
}

impl Declared {
    pub(super) fn new(counter: Arc<Counter>, max_transit: Duration) -> Arc<Self> {
        Arc::new(Self { counter, max_transit, freed: (0..1024).map(|_| Notify::new()).collect() })
    }

    /// Signals that the first of `units` that can be given back early may have been.
    pub(super) fn freed(&self, units: &[Unit]) -> &Notify {
        let first = units.iter().find(|unit| unit.is_returnable());
        let caller = first.map_or(0, |unit| unit.charge.caller.halves().0 as usize);
        &self.freed[caller % self.freed.len()]
    }

    /// Takes all of `units` or none.
    pub(super) async fn take(self: &Arc<Self>, units: &[Unit]) -> Taken {
        let charges: Charges = units.iter().map(|unit| unit.charge).collect();
        let started = self.counter.start(&charges);
        if started.peek().is_some() || !units.iter().any(Unit::is_place) {
            return self.finish(started, &charges, units).await;
        }
        // Only the store's answer can name the place to give back, so it must outlive the call.
        let (declared, units) = (self.clone(), units.to_vec());
        let task = tokio::spawn(async move { declared.finish(started, &charges, &units).await });
        task.await.map_err(|error| CallError::new(Kind::Store, Some(error.into())))?
    }

    async fn finish(
        self: &Arc<Self>,
        started: StoreFuture<Standings>,
        charges: &[Charge],
        units: &[Unit],
    ) -> Taken {
        let outage = |place: usize| units[place].outage.unwrap_or(self.counter.outage);
        let (standings, book) = match self.counter.finish_each(started, charges, outage).await {
            Ok(counted) => counted,
            Err(_) if (0..units.len()).all(|it| outage(it) == Outage::Open) => return Ok(Ok(None)),
            Err(error) => return Err(CallError::new(Kind::Store, Some(error.into()))),
        };
        let counted = units.iter().zip(&standings);
        let refused = || counted.clone().filter(|(_, standing)| !standing.fits);
        let Some(longest) = refused().map(|(_, standing)| standing.wait).max() else {
            let units =
                counted.map(|(unit, standing)| Unit { stamp: standing.stamp, ..unit.clone() });
            let account = Account { declared: self.clone(), book, units: units.collect() };
            return Ok(Ok(Some(Held { account: Some(account), has_arrived: false })));
        };
        if longest == Duration::MAX {
            return Err(CallError::new(Kind::CostTooHigh, None));
        }
        let time = &self.counter.shared.time;
        let certain =
            refused().filter(|(unit, _)| !unit.is_returnable()).map(|(_, standing)| standing.wait);
        Ok(Err(match certain.max() {
            Some(wait) => Block::Until(time.after(wait.max(Duration::from_micros(1)))),
            None => Block::Answer(time.after(longest.min(POLL_EVERY))),
        }))
    }
}

struct Account {
    declared: Arc<Declared>,
    book: Book,
    units: Vec<Unit>,
}

impl Account {
    /// Counts anew each unit for which `cost` names a cost.
    async fn recount(&mut self, cost: impl Fn(&Unit) -> Option<u64>) {
        let mut spent = Charges::new();
        let mut refunded = Charges::new();
        let mut places = SmallVec::<_, 3>::new();
        let mut frees = false;
        for (place, unit) in self.units.iter_mut().enumerate() {
            let Some(cost) = cost(unit) else { continue };
            // A smooth quota has no moment at which a unit leaves, so only the difference counts.
            let kept = if unit.is_window() { 0 } else { cost.min(unit.cost) };
            if cost > kept {
                spent.push(unit.with(Action::Spend(cost - kept)));
                places.push(place);
            }
            if unit.cost > kept {
                refunded
                    .push(unit.with(Action::Refund { cost: unit.cost - kept, stamp: unit.stamp }));
            }
            frees |= cost < unit.cost;
            unit.cost = cost;
        }
        // In this order, so that whatever happens in between, too much is counted and not too little.
        let counter = &self.declared.counter;
        if !spent.is_empty()
            && let Ok(standings) = counter.amend(&self.book, &spent).await
        {
            places
                .iter()
                .zip(standings)
                .for_each(|(place, new)| self.units[*place].stamp = new.stamp);
        } else {
            let is_moved = |charge: &Charge| spent.iter().any(|new| new.limit == charge.limit);
            refunded.retain(|charge| !is_moved(charge));
        }
        if !refunded.is_empty() {
            let _ = counter.amend(&self.book, &refunded).await;
        }
        if frees {
            self.units.chunks(1).for_each(|unit| self.declared.freed(unit).notify_waiters());
        }
    }

    /// Recounts in the background if the store takes time, so that no response waits for it.
    fn close(mut self, cost: impl Fn(&Unit) -> Option<u64> + Send + 'static) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let mut work = pinned(|| async move { self.recount(cost).await });
        if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            runtime.spawn(work);
        }
    }
}

/// The units of a request that is being sent. Dropping it counts the request as having arrived now,
/// and frees its places in flight.
pub(super) struct Held {
    account: Option<Account>,
    has_arrived: bool,
}

impl Held {
    /// Gives everything back: the request is not going after all.
    pub(super) fn cancel(mut self) {
        self.account.take().into_iter().for_each(|account| account.close(|_| Some(0)));
    }

    /// Keeps the units from leaving their windows while the request may still be on its way.
    pub(super) async fn follow(&mut self) {
        let Some(account) = &mut self.account else { return };
        let (time, mut left) =
            (account.declared.counter.shared.time.clone(), account.declared.max_transit);
        let windows = account.units.iter().filter(|unit| unit.is_window());
        let step = windows.map(|unit| unit.charge.quota.window() / 2).min();
        while let Some(step) = step.map(|step| step.min(left)).filter(|step| !step.is_zero()) {
            time.sleep(step).await;
            left -= step;
            Box::pin(account.recount(|unit| unit.is_window().then_some(unit.cost))).await;
        }
        self.has_arrived = true;
    }

    /// Settles the cost, and returns the places in flight, if any, for the response's body to hold.
    pub(super) fn answered(mut self, response: &response::Parts) -> Option<Self> {
        let account = self.account.as_mut()?;
        let places = account.units.extract_if(.., |unit| unit.is_place()).collect();
        let others = std::mem::replace(&mut account.units, places);
        let costs = others.iter().filter_map(|unit| {
            let settled = unit.settle.as_ref().and_then(|settle| settle(response));
            let settled = settled.filter(|cost| *cost != unit.cost);
            let cost = settled.or((unit.is_window() && !self.has_arrived).then_some(unit.cost))?;
            Some((unit.charge.limit, cost))
        });
        let costs: SmallVec<_, 3> = costs.collect();
        Account { declared: account.declared.clone(), book: account.book.clone(), units: others }
            .close(move |unit| {
                costs.iter().find(|(limit, _)| *limit == unit.charge.limit).map(|(_, cost)| *cost)
            });
        (!account.units.is_empty()).then_some(self)
    }

    /// Keeps the places until `body` ends, fails or is dropped.
    pub(super) fn until_end_of(self, body: Body) -> Body {
        holding::hold(self, body)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Some(account) = self.account.take().filter(|account| !account.units.is_empty()) else {
            return;
        };
        let is_moving = !self.has_arrived && !account.declared.max_transit.is_zero();
        account.close(move |unit| match () {
            () if unit.is_place() => Some(0),
            () => (unit.is_window() && is_moving).then_some(unit.cost),
        });
    }
}
