use std::time::Duration;

use bytes::{Buf, BufMut};

use super::few::Few;
use super::log::{Hit, Log};
use super::smooth::{self, MAX_DEBT};
use super::{Algorithm, Quota};

/// What to do to one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Refuse the request unless this cost fits; count it if the request is admitted.
    Take(u32),
    /// Like `Take`, but count it even if the request is refused.
    TakeAlways(u32),
    /// Like `Take`, but never refuse: count it if it fits and the request is admitted.
    Shadow(u32),
    /// Count it, past the quota if need be. A cost of zero only reads.
    Spend(u32),
    /// Give back what an earlier action counted, unless that has left the window.
    Refund {
        /// How much.
        cost: u32,
        /// The earlier action's [`Standing::stamp`].
        stamp: u64,
    },
    /// Forget everything counted.
    Reset,
}

impl Action {
    /// The cost that must fit for the request to be admitted.
    #[inline]
    pub fn demand(self) -> u32 {
        match self {
            Self::Take(cost) | Self::TakeAlways(cost) => cost,
            _ => 0,
        }
    }
}

/// Where one caller stands in one limit, after an [`Action`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// Whether the cost fitted. Always true of an action that cannot refuse or shadow.
    pub fits: bool,
    /// The units left.
    pub remaining: u32,
    /// The time until the oldest counted unit is given back; zero if none is counted.
    pub reset: Duration,
    /// If the request was refused, or this cost did not fit: the time until it would fit, or
    /// `Duration::MAX` if it never can. Otherwise zero.
    pub wait: Duration,
    /// Names what was just counted, for a refund; zero if nothing was.
    pub stamp: u64,
}

/// What one caller has used of one limit: the arithmetic that a store keeps and applies.
///
/// Times are microseconds from any origin. Each window serves one [`Algorithm`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Window(State);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Empty,
    /// Units that leave together: a fixed window, or a sliding one with a single entry.
    One(Hit),
    Few(Few),
    Many(Box<Log>),
    /// The debt is paid `early` nanoseconds before `due`. A unit weighs `interval` nanoseconds.
    Smooth {
        due: u64,
        early: u16,
        interval: u64,
    },
}

const VERSION: u8 = 1;

impl Window {
    /// Whether `action` lets the request through. Counts nothing.
    #[inline]
    pub fn admits(&mut self, quota: &Quota, action: Action, now: u64) -> bool {
        self.advance(quota, now);
        self.fits(quota, action.demand(), now)
    }

    /// Carries out `action`. `admitted` says whether every window of the request
    /// [`admits`](Self::admits) it.
    pub fn apply(&mut self, quota: &Quota, action: Action, admitted: bool, now: u64) -> Standing {
        self.apply_within(quota, action, admitted, now, true)
    }

    /// Without `may_grow`, no memory is taken, and units may leave later than they should.
    #[inline(always)]
    pub(crate) fn apply_within(
        &mut self,
        quota: &Quota,
        action: Action,
        admitted: bool,
        now: u64,
        may_grow: bool,
    ) -> Standing {
        self.advance(quota, now);
        let asked = if let Action::Shadow(cost) = action { cost } else { action.demand() };
        let fits = self.fits(quota, asked, now);
        let admitted = admitted && fits;
        let stamp = match action {
            Action::Take(_) | Action::Shadow(_) if !admitted => 0,
            Action::Take(cost)
            | Action::TakeAlways(cost)
            | Action::Shadow(cost)
            | Action::Spend(cost) => self.add(quota, cost.into(), now, may_grow),
            Action::Refund { cost, stamp } => {
                self.refund(cost.into(), stamp, now);
                0
            }
            Action::Reset => {
                self.0 = State::Empty;
                0
            }
        };
        let (used, capacity) = (self.used(now), u64::from(quota.capacity()));
        let wait = match u64::from(asked) {
            asked if admitted || asked == 0 => Duration::ZERO,
            asked if asked > capacity => Duration::MAX,
            asked => {
                self.until_freed(used.saturating_add(asked).saturating_sub(capacity), used, now)
            }
        };
        let remaining = capacity.saturating_sub(used) as u32;
        Standing { fits, remaining, reset: self.until_freed(used.min(1), used, now), wait, stamp }
    }

    /// From this time on the window is as good as new, and can be deleted.
    #[inline]
    pub fn expires(&self) -> u64 {
        match &self.0 {
            State::Empty => 0,
            State::One(hit) => hit.leaves,
            State::Few(few) => few.newest().unwrap_or(0),
            State::Many(log) => log.hits().back().map_or(0, |hit| hit.leaves),
            State::Smooth { due, .. } => *due,
        }
    }

    #[inline]
    pub(crate) fn heap_size(&self) -> usize {
        if let State::Many(log) = &self.0 { log.heap_size() } else { 0 }
    }

    /// Drops what has left, and fits the rest to a quota that may have changed.
    #[inline(always)]
    fn advance(&mut self, quota: &Quota, now: u64) {
        match &mut self.0 {
            State::Empty => {}
            State::Few(few) if few.newest() <= Some(now + quota.window) => few.expire(now),
            // The window was shortened, or the clock stepped back.
            &mut State::Few(few) => self.shorten(few, now, quota.window),
            State::Many(log) => log.expire(now, quota.window),
            State::One(Hit { leaves, .. }) | State::Smooth { due: leaves, .. }
                if *leaves <= now =>
            {
                self.0 = State::Empty
            }
            State::One(hit) => hit.leaves = hit.leaves.min(now + quota.window),
            State::Smooth { interval, .. } if *interval != quota.interval() => {
                self.owe(self.used(now).saturating_mul(quota.interval()), quota.interval(), now);
            }
            State::Smooth { .. } => {}
        }
    }

    #[cold]
    fn shorten(&mut self, few: Few, now: u64, window: u64) {
        let mut log: Box<Log> = Box::new(few.hits().collect());
        log.expire(now, window);
        self.0 = State::Many(log);
    }

    #[inline(always)]
    fn fits(&self, quota: &Quota, cost: u32, now: u64) -> bool {
        match quota.algorithm {
            _ if cost == 0 => true,
            Algorithm::Smooth { .. } => {
                smooth::fits(self.debt(now), quota.interval(), quota.capacity(), cost)
            }
            _ => self.used(now).saturating_add(cost.into()) <= quota.units.into(),
        }
    }

    #[inline]
    fn used(&self, now: u64) -> u64 {
        match &self.0 {
            State::Empty => 0,
            State::One(hit) => hit.units,
            State::Few(few) => few.len() as u64,
            State::Many(log) => log.used(),
            State::Smooth { interval, .. } => self.debt(now).div_ceil(*interval),
        }
    }

    #[inline]
    fn debt(&self, now: u64) -> u64 {
        let State::Smooth { due, early, .. } = self.0 else { return 0 };
        due.saturating_sub(now).saturating_mul(1000).saturating_sub(early.into()).min(MAX_DEBT)
    }

    #[inline]
    fn owe(&mut self, debt: u64, interval: u64, now: u64) {
        let debt = debt.min(MAX_DEBT);
        let micros = debt.div_ceil(1000);
        self.0 =
            State::Smooth { due: now + micros, early: (micros * 1000 - debt) as u16, interval };
    }

    #[inline]
    fn add(&mut self, quota: &Quota, units: u64, now: u64, may_grow: bool) -> u64 {
        let leaves = now + quota.window;
        match (&mut self.0, quota.algorithm) {
            _ if units == 0 => 0,
            (_, Algorithm::Smooth { .. }) => {
                let interval = quota.interval();
                self.owe(
                    self.debt(now).saturating_add(units.saturating_mul(interval)),
                    interval,
                    now,
                );
                now
            }
            (State::Many(log), _) => log.add(units, now, quota.window, may_grow),
            (State::One(hit), Algorithm::Sliding) if may_grow && hit.leaves < leaves => {
                let hits = [*hit, Hit { leaves, units }];
                let few = hits.into_iter().try_fold(Few::default(), Few::with);
                self.0 =
                    few.map_or_else(|| State::Many(Box::new(Log::from_iter(hits))), State::Few);
                leaves
            }
            (&mut State::Few(few), _) => {
                match few.with(Hit { leaves, units }).filter(|_| few.newest() < Some(leaves)) {
                    Some(few) => self.0 = State::Few(few),
                    None => return self.outgrow(few, units, now, quota.window, may_grow),
                }
                leaves
            }
            (State::One(hit), algorithm) => {
                hit.units = hit.units.saturating_add(units);
                if algorithm == Algorithm::Sliding {
                    hit.leaves = leaves;
                }
                hit.leaves
            }
            (State::Empty | State::Smooth { .. }, _) => {
                self.0 = State::One(Hit { leaves, units });
                leaves
            }
        }
    }

    /// Adds what `few` has no room for. If no log may be made either, all leave together.
    fn outgrow(&mut self, few: Few, units: u64, now: u64, window: u64, may_grow: bool) -> u64 {
        if !may_grow {
            let leaves = few.newest().unwrap_or(0).max(now + window);
            self.0 = State::One(Hit { leaves, units: units + few.len() as u64 });
            return leaves;
        }
        let mut log: Box<Log> = Box::new(few.hits().collect());
        let leaves = log.add(units, now, window, true);
        self.0 = State::Many(log);
        leaves
    }

    fn refund(&mut self, units: u64, stamp: u64, now: u64) {
        match &mut self.0 {
            State::One(hit) if hit.leaves == stamp && hit.units <= units => self.0 = State::Empty,
            State::One(hit) if hit.leaves == stamp => hit.units -= units,
            State::Few(few) => few.refund(units, stamp),
            State::Many(log) => log.refund(units, stamp),
            &mut State::Smooth { interval, .. } if stamp != 0 => {
                // Time has given part of it back already.
                let unpaid = units
                    .saturating_mul(interval)
                    .saturating_sub(now.saturating_sub(stamp).saturating_mul(1000));
                self.owe(self.debt(now).saturating_sub(unpaid), interval, now);
            }
            _ => {}
        }
    }

    /// The time until `units` of the `used` ones have been given back.
    #[inline(always)]
    fn until_freed(&self, units: u64, used: u64, now: u64) -> Duration {
        Duration::from_micros(match &self.0 {
            _ if units == 0 => 0,
            State::Empty => 0,
            State::One(hit) => hit.leaves.saturating_sub(now),
            State::Few(few) => few.leaves(units as usize - 1).unwrap_or(now).saturating_sub(now),
            State::Many(log) => log.freed(units).unwrap_or(now).saturating_sub(now),
            State::Smooth { interval, .. } => self
                .debt(now)
                .saturating_sub(used.saturating_sub(units).saturating_mul(*interval))
                .div_ceil(1000),
        })
    }

    /// The stored form: a version byte, a kind byte, and big-endian numbers.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION, u8::from(matches!(self.0, State::Smooth { .. }))];
        let mut put = |numbers: &[u64]| numbers.iter().for_each(|number| bytes.put_u64(*number));
        match &self.0 {
            State::Empty => {}
            State::One(hit) => put(&[hit.leaves, hit.units]),
            State::Few(few) => few.hits().for_each(|hit| put(&[hit.leaves, hit.units])),
            State::Many(log) => log.hits().iter().for_each(|hit| put(&[hit.leaves, hit.units])),
            State::Smooth { due, early, interval } => put(&[*due, (*early).into(), *interval]),
        }
        bytes
    }

    /// Reads [`to_bytes`](Self::to_bytes); `None` if damaged or of an unknown version.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[VERSION, kind], mut rest) = bytes.split_first_chunk()? else { return None };
        let hit = |mut pair: &[u8]| Hit { leaves: pair.get_u64(), units: pair.get_u64() };
        Some(Self(match (kind, rest.len()) {
            (0, 0) => State::Empty,
            (0, 16) => State::One(hit(rest)),
            (0, len) if len % 16 == 0 && rest.chunks(16).is_sorted_by_key(|it| hit(it).leaves) => {
                State::Many(Box::new(rest.chunks(16).map(hit).collect()))
            }
            (1, 24) => State::Smooth {
                due: rest.get_u64(),
                early: u16::try_from(rest.get_u64()).ok().filter(|early| *early < 1000)?,
                interval: Some(rest.get_u64()).filter(|interval| *interval > 0)?,
            },
            _ => return None,
        }))
    }
}
