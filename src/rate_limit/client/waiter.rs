//! A call that must wait, or that has declared limits to ask.

use std::future::poll_fn;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::pin::{Pin, pin};
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::Client;
use super::declared::{Held, Unit};
use super::service::Target;
use super::wait_queue::{Place, Rejection};
use crate::call::{Call, CallError, Kind, Next, Report, Stop};
use crate::clock::until;
use crate::destination::{Block, Blocked, Lane, Permit};
use crate::head::Head;
use crate::heap::boxed;
use crate::observe;
use crate::rate_limit::limit::Limit;

/// It waits in the queue of its lane. Only the first of a lane goes on to the queue of whatever it
/// shares with other lanes, so lanes take turns there, and one that is held stalls no other.
struct Waiter<'a> {
    side: &'a Client,
    target: &'a Target<'a>,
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

/// What lets an attempt go: its permit, and what it holds in the declared limits.
type Admitted = (Permit, Option<Box<Held>>);

impl Target<'_> {
    /// Waits until the attempt may go.
    pub(super) async fn wait(
        &self,
        call: &mut Call,
        limits: &[Limit],
        next: &mut impl Next,
    ) -> Result<Admitted, CallError> {
        let time = self.side.time();
        call.find_deadline(time, true);
        let units =
            held_back(next, &mut call.report, pin!(self.side.units(limits, call.head.view())))
                .await;
        if let Some(admitted) = self.take_at_once(call, &units) {
            call.report.set_held(false);
            return Ok(admitted);
        }
        let started = time.now();
        let mut waiter = Waiter::new(call, self, units);
        let admitted = held_back(next, &mut call.report, pin!(waiter.admit())).await;
        if waiter.in_lane.has_joined() {
            let waited = time.now() - started;
            observe::time!("paced", waited);
            call.report.add_paced(waited);
        }
        call.report.set_held(admitted.is_err());
        admitted.inspect_err(|error| {
            observe::count!("throttled");
            if let Kind::Throttled(_) = error.kind() {
                call.report.set_stop(Stop::Deadline);
            }
        })
    }

    /// Takes `units` and a permit, if the store answers at once and no call is waiting.
    fn take_at_once(&self, call: &Call, units: &[Unit]) -> Option<Admitted> {
        let Client { declared, lane_queues, has_own_store, .. } = self.side;
        if units.is_empty() || !has_own_store || !lane_queues.is_empty() {
            return None;
        }
        let held = pin!(declared.take(units)).now_or_never()?.ok()?.ok()?;
        let Some(permit) = self.go_at_once(call) else {
            held.into_iter().for_each(Held::cancel);
            return None;
        };
        Some((permit, held.map(Box::new)))
    }
}

impl Client {
    async fn units(&self, limits: &[Limit], request: Head<'_>) -> Vec<Unit> {
        let mut units = Vec::with_capacity(limits.len());
        for limit in limits.iter().filter(|limit| !limit.is_shadow()) {
            let quota = limit.client_quota(&request, self.time(), self.store_timeout).await;
            let caller = self.counted_as(&request, limit.caller.as_ref());
            units.push(Unit::new(limit, caller, quota, limit.first_cost(&request)));
        }
        units
    }
}

/// Awaits `future`. A call that has to wait holds nothing of its transport's, and is not yet sent.
fn held_back<F: Future>(
    next: &mut impl Next,
    report: &mut Report,
    mut future: Pin<&mut F>,
) -> impl Future<Output = F::Output> {
    poll_fn(move |cx| {
        let poll = future.as_mut().poll(cx);
        if poll.is_pending() {
            next.release();
            report.set_held(true);
        }
        poll
    })
}

impl<'a> Waiter<'a> {
    fn new(call: &Call, target: &'a Target<'_>, units: Vec<Unit>) -> Self {
        let (side, lane) = (target.side, target.side.lane(call, target.partitioning));
        let (lane, answered) = target.with_account(|account, now| {
            account.waiting += 1;
            (account.enrol(lane, now), account.answered())
        });
        let deadline = call.context.deadline.as_ref().map(|it| side.time().after(it.left()));
        let priority = call.head.extensions.get().copied().unwrap_or_default();
        let counts: Vec<_> =
            units.iter().map(|unit| (unit.charge.caller, unit.charge.limit)).collect();
        let (whose, shared) = ((target.destination.id, target.account), &side.shared_queues);
        Self {
            in_lane: side.lane_queues.place(queue_name((whose, lane, &counts)), priority, deadline),
            in_account: shared.place(queue_name(whose), priority, deadline),
            in_limits: shared.place(queue_name(&counts), priority, deadline),
            side,
            target,
            lane,
            units,
            answered,
        }
    }

    async fn admit(&mut self) -> Result<Admitted, CallError> {
        let (time, deadline) = (self.side.time(), self.in_lane.deadline);
        let mut trying = pin!(async {
            loop {
                if !self.in_lane.is_first() {
                    // A more urgent call may have passed it, and other lanes must not wait for that.
                    self.in_account.leave();
                    self.in_limits.leave();
                    self.in_lane.wait().await.map_err(|rejection| self.error(rejection))?;
                }
                // Boxed, because few of the waiting calls are the first in their lane.
                if let Some(admitted) = Box::into_pin(boxed(|| self.try_to_go())).await? {
                    return Ok(admitted);
                }
            }
        });
        let Some(deadline) = deadline else { return trying.await };
        let admitted = Box::pin(until(trying.as_mut(), move || time.sleep_until(deadline))).await;
        admitted.unwrap_or_else(|| Err(CallError::new(Kind::Throttled(None), None)))
    }

    /// Goes if it can. If not, it waits for a change and returns `None`.
    async fn try_to_go(&mut self) -> Result<Option<Admitted>, CallError> {
        let (side, lane, answered) = (self.side, self.lane, self.answered.clone());
        // Made before looking, so that no change in between is missed.
        let (answered, freed) = (answered.notified(), side.declared.freed(&self.units).notified());
        let behind = Block::Answer(side.time().now());
        let obstacle = match self
            .target
            .with_account(|account, now| account.check(lane, side.max_wait, now))
        {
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
                        .target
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
        self.side.declared.take(&self.units).await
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
        self.target.with_account(|account, _| account.waiting -= 1);
    }
}
