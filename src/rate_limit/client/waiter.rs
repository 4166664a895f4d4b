//! A call that must wait, or that has declared limits to ask.

use std::future::poll_fn;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::Client;
use super::declared::{Held, Unit, Units};
use super::service::InFlight;
use super::wait_queue::{Place, Rejection};
use crate::call::{Call, CallError, Kind, Next, Stop};
use crate::clock::until;
use crate::destination::{Account, Block, Blocked, Destination, Lane, Permit};
use crate::head::Head;
use crate::observe;
use crate::rate_limit::limit::Limit;

/// It waits in the queue of its lane. Only the first of a lane goes on to the queue of whatever it
/// shares with other lanes, so lanes take turns there, and one that is held stalls no other.
struct Waiter<'a> {
    side: &'a Client,
    destination: &'a Destination,
    account: u64,
    lane: Lane,
    units: Vec<Unit>,
    answered: Arc<Notify>,
    in_lane: Place<'a>,
    /// For the account's pause and pace.
    in_account: Place<'a>,
    /// For its declared limits.
    in_limits: Place<'a>,
}

/// What stands in a waiter's way.
enum Obstacle {
    Lane(Block),
    Account(Block),
    Limits(Block),
}

fn queue_name(parts: impl Hash) -> u64 {
    // The parts are secret hashes already.
    BuildHasherDefault::<DefaultHasher>::default().hash_one(parts)
}

impl Client {
    /// Waits until `attempt` has its permit, and returns what it holds in the declared `limits`.
    pub(super) async fn wait(
        &self,
        call: &mut Call,
        attempt: &mut InFlight<'_>,
        limits: &[Limit],
        next: &mut impl Next,
    ) -> Result<Option<Box<Held>>, CallError> {
        let (time, started) = (self.time(), self.time().now());
        call.find_deadline(time, true);
        call.report.set_held(true);
        let deadline = call.context.deadline.as_ref().map(|deadline| time.after(deadline.left()));
        let units = match limits {
            [] => Vec::new(),
            _ => releasing(next, Box::pin(self.units(limits, call.request()))).await,
        };
        let mut waiter = Waiter::new(call, attempt, units, deadline);
        let admitted = releasing(next, pin!(waiter.admit(deadline))).await;
        if waiter.in_lane.has_joined() {
            let waited = time.now() - started;
            observe::time!("paced", waited);
            call.report.add_paced(waited);
        }
        drop(waiter);
        let (permit, held) = admitted.inspect_err(|error| {
            observe::count!("throttled");
            if let Kind::Throttled(_) = error.kind() {
                call.report.set_stop(Stop::Deadline);
            }
        })?;
        attempt.permit = Some(permit);
        call.report.set_held(false);
        Ok(held)
    }

    async fn units(&self, limits: &[Limit], request: Head<'_>) -> Vec<Unit> {
        let mut units = Vec::new();
        for limit in limits.iter().filter(|limit| !limit.is_shadow()) {
            let quota = limit.client_quota(&request, self.time(), self.store_timeout).await;
            let caller = self.counted_as(&request, limit.caller.as_ref());
            units.push(Unit::new(limit, caller, quota, limit.first_cost(&request)));
        }
        units
    }
}

/// Awaits `future`. A call that has to wait holds nothing of its transport's.
fn releasing<F: Future + Unpin>(
    next: &mut impl Next,
    mut future: F,
) -> impl Future<Output = F::Output> {
    poll_fn(move |cx| {
        let poll = std::pin::Pin::new(&mut future).poll(cx);
        if poll.is_pending() {
            next.release();
        }
        poll
    })
}

impl<'a> Waiter<'a> {
    fn new(
        call: &Call,
        attempt: &'a InFlight<'_>,
        units: Vec<Unit>,
        deadline: Option<Instant>,
    ) -> Self {
        let (side, destination, account) = (attempt.side, &*attempt.destination, attempt.account);
        let (lane, now) = (side.lane(call, attempt.partitioning), side.time().now());
        let (lane, answered) = {
            let mut state = destination.lock();
            let account = state.account(account, now);
            account.waiting += 1;
            (account.enrol(lane, now), account.answered())
        };
        let priority = call.head.extensions.get().copied().unwrap_or_default();
        let counts: Vec<_> =
            units.iter().map(|unit| (unit.charge.caller, unit.charge.limit)).collect();
        let (whose, shared) = ((destination.id, account), &side.shared_queues);
        Self {
            in_lane: side.lane_queues.place(queue_name((whose, lane, &counts)), priority, deadline),
            in_account: shared.place(queue_name(whose), priority, deadline),
            in_limits: shared.place(queue_name(&counts), priority, deadline),
            side,
            destination,
            account,
            lane,
            units,
            answered,
        }
    }

    fn with_account<T>(&self, act: impl FnOnce(&mut Account, Instant) -> T) -> T {
        let now = self.side.time().now();
        act(self.destination.lock().account(self.account, now), now)
    }

    async fn admit(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<(Permit, Option<Box<Held>>), CallError> {
        let time = self.side.time();
        let mut trying = pin!(async {
            loop {
                if !self.in_lane.is_first() {
                    // A more urgent call may have passed it, and other lanes must not wait for that.
                    self.in_account.leave();
                    self.in_limits.leave();
                    self.in_lane.wait().await.map_err(|rejection| self.error(rejection))?;
                }
                // Boxed, because few of the waiting calls are the first in their lane.
                if let Some(admitted) = Box::pin(self.try_to_go()).await? {
                    return Ok(admitted);
                }
            }
        });
        let Some(deadline) = deadline else { return trying.await };
        let admitted = Box::pin(until(trying.as_mut(), move || time.sleep_until(deadline))).await;
        admitted.unwrap_or_else(|| Err(CallError::new(Kind::Throttled(None), None)))
    }

    /// Goes if it can. If not, it waits for a change and returns `None`.
    async fn try_to_go(&mut self) -> Result<Option<(Permit, Option<Box<Held>>)>, CallError> {
        let (side, lane, answered) = (self.side, self.lane, self.answered.clone());
        // Made before looking, so that no change in between is missed.
        let (answered, freed) = (answered.notified(), side.declared.freed(&self.units).notified());
        let behind = Block::Answer(side.time().now());
        let obstacle =
            match self.with_account(|account, now| account.check(lane, side.max_wait, now)) {
                Err(Blocked::Lane(block)) => Obstacle::Lane(block),
                Err(Blocked::Account(block)) => Obstacle::Account(block),
                Ok(()) if !self.in_account.is_first() => Obstacle::Account(behind),
                Ok(()) if !self.units.is_empty() && !self.in_limits.is_first() => {
                    Obstacle::Limits(behind)
                }
                Ok(()) => match self.take_units().await? {
                    Err(block) => Obstacle::Limits(block),
                    Ok(held) => {
                        let permit = self
                            .with_account(|account, now| account.admit(lane, side.max_wait, now));
                        let Some(permit) = permit else {
                            held.into_iter().for_each(Held::cancel);
                            return Ok(None);
                        };
                        return Ok(Some((permit, held.map(Box::new))));
                    }
                },
            };
        let waited = self.wait_out(obstacle, answered, freed).await;
        waited.map(|()| None).map_err(|rejection| self.error(rejection))
    }

    async fn take_units(&self) -> Result<Result<Option<Held>, Block>, CallError> {
        if self.units.is_empty() {
            return Ok(Ok(None));
        }
        self.side.declared.take(&Units::from(&self.units[..])).await
    }

    async fn wait_out(
        &mut self,
        obstacle: Obstacle,
        answered: Notified<'_>,
        freed: Notified<'_>,
    ) -> Result<(), Rejection> {
        let time = self.side.time();
        let (block, shared, changed) = match obstacle {
            Obstacle::Lane(block) => {
                self.in_account.leave();
                self.in_limits.leave();
                (block, None, answered)
            }
            Obstacle::Account(block) => {
                self.in_limits.leave();
                (block, Some(&mut self.in_account), answered)
            }
            Obstacle::Limits(block) => {
                self.in_account.leave();
                (block, Some(&mut self.in_limits), freed)
            }
        };
        self.in_lane.join()?;
        let closed_until = if let Block::Until(until) = block { Some(until) } else { None };
        closed_until.map_or(Ok(()), |until| self.in_lane.close(until))?;
        if let Some(shared) = shared {
            shared.wait().await?;
            closed_until.map_or(Ok(()), |until| shared.close(until))?;
        }
        match block {
            Block::Until(at) | Block::Answer(at) if at <= time.now() => {}
            Block::Until(at) => time.sleep_until(at).await,
            Block::Answer(at) => drop(until(changed, || time.sleep_until(at)).await),
        }
        Ok(())
    }

    fn error(&self, rejection: Rejection) -> CallError {
        let kind = match rejection {
            Rejection::Full => Kind::QueueFull,
            Rejection::TooLate(until) => {
                Kind::Throttled(Some(until.saturating_duration_since(self.side.time().now())))
            }
        };
        CallError::new(kind, None)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.with_account(|account, _| account.waiting -= 1);
    }
}
