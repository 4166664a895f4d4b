//! What a server counts for itself while its store cannot: it goes on from the store's last answer
//! for each caller, and notes what the store has yet to be told.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::clock::Time;
use crate::observe::Warning;
use crate::quota::{Action, Algorithm, Quota, Standing};
use crate::store::{Charge, Id, MemoryStore, Standings, Store, StoreError};

const SHARDS: usize = 64;
/// The most windows whose last standing is remembered, in about 100 MiB, and the most that are owed.
const MAX_WINDOWS: usize = 14 << 16;

/// A caller, and the name of one of its windows.
type WindowId = (Id, u64);

pub(super) struct Fallback {
    time: Time,
    windows: MemoryStore,
    known: Box<[Mutex<HashMap<WindowId, Known>>]>,
    /// By window and stamp. In order, so that the same events always tell the store in the same way.
    owed: Mutex<BTreeMap<(WindowId, u64), Owed>>,
    losses: AtomicU64,
    warning: Warning,
}

/// A store's last answer for a window that was not empty.
struct Known {
    used: u64,
    granted: u64,
    answered: Instant,
    /// When the oldest unit and the last are given back, in milliseconds from the answer.
    reset_millis: u64,
    refill_millis: u64,
    /// Whether the local window goes on from this answer already.
    is_resumed: bool,
}

/// The units that were counted here and not in the store. Negative if more were refunded.
#[derive(Clone, Copy)]
pub(super) struct Owed {
    charge: Charge,
    units: i128,
    /// For a refund of what the store has counted: its stamp. Otherwise zero.
    stamp: u64,
}

fn window_id(charge: &Charge) -> WindowId {
    (charge.caller, charge.window())
}

impl Known {
    fn left(&self, millis: u64, now: Instant) -> Duration {
        Duration::from_millis(millis).saturating_sub(now - self.answered)
    }

    /// What gives an empty window this standing. No unit leaves it sooner than it would the store.
    fn replay(&self, quota: Quota, now: Instant) -> Vec<(Quota, Action)> {
        let (reset, refill) =
            (self.left(self.reset_millis, now), self.left(self.refill_millis, now));
        let lasting = |time| Quota::new(quota.units(), time);
        let mut steps = match quota.algorithm() {
            _ if refill.is_zero() => return Vec::new(),
            Algorithm::Sliding => vec![
                (lasting(reset), Action::Spend(self.used.min((!reset.is_zero()).into()))),
                (lasting(refill), Action::Spend(self.used.saturating_sub(1))),
            ],
            Algorithm::Fixed => vec![(lasting(refill).fixed(), Action::Spend(self.used))],
            Algorithm::Smooth { .. } => {
                let left = (u128::from(self.used) * refill.as_millis())
                    .div_ceil(self.refill_millis.into());
                vec![(quota, Action::Spend(left as u64))]
            }
            _ => vec![(quota, Action::Spend(self.used))],
        };
        steps.extend((self.granted > 0).then_some((quota, Action::Grant(self.granted))));
        steps
    }
}

impl Fallback {
    pub(super) fn new(time: Time) -> Self {
        let known = (0..SHARDS).map(|_| Mutex::default()).collect();
        let (owed, losses, warning) = Default::default();
        Self { windows: MemoryStore::on(time.clone()), time, known, owed, losses, warning }
    }

    fn shard(&self, charge: &Charge) -> &Mutex<HashMap<WindowId, Known>> {
        &self.known[charge.caller.0 as usize % SHARDS]
    }

    /// Notes what the store has answered to charges that were `asked` then.
    pub(super) fn remember(&self, charges: &[Charge], standings: &[Standing], asked: Instant) {
        let answered = self.time.now();
        let millis = |time: Duration| time.as_micros().div_ceil(1000).min(u64::MAX.into()) as u64;
        for (charge, Standing { used, granted, reset, refill, .. }) in charges.iter().zip(standings)
        {
            let mut known = self.shard(charge).lock();
            let gives_back =
                matches!(charge.action, Action::Refund { .. } | Action::Forgive(_) | Action::Reset);
            match known.get(&window_id(charge)) {
                // Of two answers that were on their way together, the later one has counted more.
                Some(last) if last.answered >= asked && last.used > *used && !gives_back => {
                    continue;
                }
                None if known.len() == known.capacity() => Self::make_room(&mut known, answered),
                _ => {}
            }
            // A grant lasts at least for a window, even if nothing has been counted in it.
            let refill = if *used == 0 && *granted > 0 { charge.quota.window() } else { *refill };
            let (reset_millis, refill_millis) = (millis(*reset), millis(refill));
            let (used, granted) = (*used, *granted);
            let last =
                Known { used, granted, answered, reset_millis, refill_millis, is_resumed: false };
            known.insert(window_id(charge), last);
        }
    }

    /// Drops what has expired. At the cap it also drops the half who have used least.
    fn make_room(known: &mut HashMap<WindowId, Known>, now: Instant) {
        known.retain(|_, it| !it.left(it.refill_millis, now).is_zero());
        let half = MAX_WINDOWS / SHARDS / 2;
        if known.len() > half {
            let mut by_use = Vec::from_iter(known.iter().map(|(id, it)| (it.used, *id)));
            let excess = by_use.len() - half;
            by_use.select_nth_unstable(excess).0.iter().for_each(|(_, id)| _ = known.remove(id));
        }
        // Room for as many again, so that this is seldom done.
        known.shrink_to(known.len() * 2);
        known.reserve(known.len());
    }

    /// Counts locally, and hands `note` what the store would have to be told of that.
    pub(super) fn charge(
        &self,
        charges: &[Charge],
        mut note: impl FnMut(Owed),
    ) -> Result<Standings, StoreError> {
        charges.iter().for_each(|charge| self.resume(charge));
        let standings = self.apply(charges)?;
        for (charge, standing) in charges.iter().zip(&standings) {
            let units = match charge.action {
                // A permit is given back where it was taken.
                _ if charge.quota.algorithm() == Algorithm::InFlight => continue,
                Action::Refund { cost, .. } | Action::Forgive(cost) => -i128::from(cost),
                _ if standing.stamp == 0 => continue,
                action => action.cost().into(),
            };
            note(Owed { charge: *charge, units, stamp: 0 });
        }
        Ok(standings)
    }

    fn apply(&self, charges: &[Charge]) -> Result<Standings, StoreError> {
        self.windows.charge(charges).now().expect("the memory store answers at once")
    }

    /// Sets the local window to the store's last answer, unless it has gone on from that already.
    fn resume(&self, charge: &Charge) {
        let mut known = self.shard(charge).lock();
        let Some(last) = known.get_mut(&window_id(charge)).filter(|it| !it.is_resumed) else {
            return;
        };
        last.is_resumed = true;
        let owed = self.owed.lock().get(&(window_id(charge), 0)).and_then(Owed::action);
        let steps = [(charge.quota, Action::Reset)].into_iter();
        let steps = steps.chain(last.replay(charge.quota, self.time.now()));
        for (quota, action) in steps.chain(owed.map(|action| (charge.quota, action))) {
            _ = self.apply(&[Charge { quota, action, ..*charge }]);
        }
    }

    pub(super) fn owe(&self, more: Owed) {
        let (mut owed, id) = (self.owed.lock(), (window_id(&more.charge), more.stamp));
        if owed.len() < MAX_WINDOWS || owed.contains_key(&id) {
            let sum = owed.entry(id).or_insert(Owed { units: 0, ..more });
            *sum = Owed { units: sum.units + more.units, ..more };
        } else {
            self.note_loss();
        }
    }

    /// Something that was owed may never reach the store.
    pub(super) fn note_loss(&self) {
        self.losses.fetch_add(1, SeqCst);
        self.warning
            .raise(&self.time, "the store may lack some of what was counted during its outage");
    }

    /// How often that has happened.
    pub(super) fn losses(&self) -> u64 {
        self.losses.load(SeqCst)
    }

    pub(super) fn owes(&self) -> bool {
        !self.owed.lock().is_empty()
    }

    /// Takes all that is owed. What cannot be told after all is to be [`owe`](Self::owe)d again.
    pub(super) fn take_owed(&self) -> impl Iterator<Item = Owed> + use<> {
        std::mem::take(&mut *self.owed.lock()).into_values()
    }

    /// The charge that tells the store, without the units that have left their window since.
    pub(super) fn settlement(&self, owed: Owed) -> Option<Charge> {
        let read = Charge { action: Action::Spend(0), ..owed.charge };
        let used = self.apply(&[read]).ok()?.first()?.used;
        let action = Owed { units: owed.units.min(used.into()), ..owed }.action()?;
        Some(Charge { action, ..read })
    }
}

impl Owed {
    /// A refund of what the store has counted. It goes with its stamp, so that it takes no other
    /// request's units if its own have left the window by then, or were lost in a failover.
    pub(super) fn refund(charge: &Charge, cost: u64, stamp: u64) -> Option<Self> {
        (stamp > 0).then_some(Self { charge: *charge, units: -i128::from(cost), stamp })
    }

    /// The refund of all that `charge` has counted in the store.
    pub(super) fn undoing(charge: &Charge, standing: &Standing) -> Option<Self> {
        Self::refund(charge, charge.action.cost(), standing.stamp)
    }

    /// Whether it takes off whichever units were counted last.
    pub(super) fn is_forgiveness(&self) -> bool {
        self.units < 0 && self.stamp == 0
    }

    fn action(&self) -> Option<Action> {
        let units = self.units.unsigned_abs().min(Quota::MAX_UNITS.into()) as u64;
        (units > 0).then_some(match self.stamp {
            _ if self.units > 0 => Action::Spend(units),
            0 => Action::Forgive(units),
            stamp => Action::Refund { cost: units, stamp },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ManualClock, Period};

    const SECOND: Duration = Duration::from_secs(1);

    /// Whatever the store last saw, and however long ago, a lone server that takes over admits no
    /// more than the store would have. Unless the window slides, it admits just as much.
    #[test]
    fn it_goes_on_from_the_last_answer() {
        let minute = Quota::per_minute(20);
        for seed in 0..400 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let quota = [minute, minute.fixed(), minute.smooth(20), Quota::per(20, Period::HOUR)];
            let (quota, clock) = (quota[seed as usize % 4], ManualClock::new());
            let time = Time::new(clock.clone());
            let (store, fallback) = (MemoryStore::on(time.clone()), Fallback::new(time));
            let charge = |action| [Charge { caller: Id(1), limit: 1, quota, action }];
            let ask = |action| store.charge(&charge(action)).now().unwrap().unwrap();
            for _ in 0..rng.usize(1..40) {
                clock.advance(SECOND * rng.u32(..4));
                fallback.remember(
                    &charge(Action::Take(1)),
                    &ask(Action::Take(1)),
                    fallback.time.now(),
                );
            }
            clock.advance(SECOND * rng.u32(..70));
            let left = fallback.charge(&charge(Action::Spend(0)), |it| fallback.owe(it)).unwrap()
                [0]
            .remaining;
            let truth = ask(Action::Spend(0))[0].remaining;
            let slack = [20, 0, 1, 0][seed as usize % 4];
            assert!(left <= truth && truth <= left + slack, "seed {seed}: {left} for {truth}");
        }
    }

    #[test]
    fn the_store_is_owed_what_is_still_in_the_window() {
        let clock = ManualClock::new();
        let fallback = Fallback::new(Time::new(clock.clone()));
        let act = |action| {
            let charge = Charge { caller: Id(1), limit: 1, quota: Quota::per_minute(9), action };
            fallback.charge(&[charge], |it| fallback.owe(it)).unwrap()[0].stamp
        };
        let settle = || fallback.settlement(fallback.take_owed().next().unwrap()).unwrap().action;
        act(Action::Take(5));
        clock.advance(SECOND * 61);
        let stamp = act(Action::Take(4));
        act(Action::Take(6));
        assert_eq!(settle(), Action::Spend(4));
        act(Action::Refund { cost: 3, stamp });
        assert_eq!((settle(), fallback.owes()), (Action::Forgive(3), false));
    }

    #[test]
    fn a_flood_of_callers_does_not_push_out_one_who_has_used_more() {
        let fallback = Fallback::new(Time::new(ManualClock::new()));
        let (quota, action) = (Quota::per_minute(9), Action::Take(1));
        let charge = |caller: usize| {
            [Charge { caller: Id((caller * SHARDS) as u128), limit: 1, quota, action }]
        };
        let standing =
            |used| [Standing { used, reset: SECOND, refill: SECOND, ..Standing::default() }];
        fallback.remember(&charge(0), &standing(9), fallback.time.now());
        (1..50_000).for_each(|caller| {
            fallback.remember(&charge(caller), &standing(1), fallback.time.now())
        });
        assert!(fallback.known[0].lock().len() <= MAX_WINDOWS / SHARDS);
        assert!(!fallback.charge(&charge(0), |it| fallback.owe(it)).unwrap()[0].fits);
    }
}
