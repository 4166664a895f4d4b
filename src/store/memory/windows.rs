//! Rate-limit windows in memory. A caller's windows share a shard, so one lock decides them all.

use hashbrown::HashTable;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::{ByteCap, SHARDS, shard_of, shards};
use crate::clock::Time;
use crate::quota::{Standing, Window};
use crate::store::{Charge, Standings};

pub(super) struct Windows {
    shards: Box<[Mutex<Shard>]>,
    pub(super) budget: ByteCap,
    time: Time,
    /// The Unix time at which the store's own time, which never steps, was zero.
    epoch: u64,
}

#[derive(Default)]
struct Shard {
    table: HashTable<Entry>,
    overflows: Vec<Overflow>,
}

struct Entry {
    id: (u64, u64),
    window: Window,
}

/// The newcomers to one limit who found the store full. Each window counts several of them
/// together, which can refuse one early but never admits one too often.
struct Overflow {
    limit: u64,
    windows: Box<[Window]>,
}

impl Overflow {
    fn window(&mut self, id: (u64, u64)) -> &mut Window {
        &mut self.windows[(id.0 % self.windows.len() as u64) as usize]
    }
}

#[derive(Clone, Copy)]
struct Moment {
    steady: u64,
    wall: u64,
}

impl Moment {
    #[inline(always)]
    fn of(self, charge: &Charge) -> u64 {
        if charge.quota.period().is_some() { self.wall } else { self.steady }
    }
}

fn unix_micros(time: &Time) -> u64 {
    time.unix().as_micros() as u64
}

impl Windows {
    pub(super) fn new(max_bytes: usize, time: Time) -> Self {
        let (budget, epoch) = (ByteCap::new("max_limit_bytes", max_bytes), unix_micros(&time));
        Self { shards: shards(), budget, time, epoch: epoch.saturating_sub(1) }
    }

    /// Only a calendar follows the wall clock when that is set or the machine sleeps.
    #[inline(always)]
    fn moment(&self, charges: &[Charge], elapsed: u64) -> Moment {
        let is_dated = charges.iter().any(|charge| charge.quota.period().is_some());
        Moment {
            steady: self.epoch + elapsed,
            wall: if is_dated { unix_micros(&self.time) } else { 0 },
        }
    }

    #[inline(always)]
    pub(super) fn charge_one(&self, charge: &Charge, elapsed: u64) -> Standing {
        let now = self.moment(std::slice::from_ref(charge), elapsed);
        self.apply(&mut self.shards[shard_of(charge.caller)].lock(), charge, true, now)
    }

    pub(super) fn charge(&self, charges: &[Charge], elapsed: u64) -> Standings {
        if let [only] = charges {
            return SmallVec::from([self.charge_one(only, elapsed)]);
        }
        let now = self.moment(charges, elapsed);
        let Some(home) = charges.first().map(|first| shard_of(first.caller)) else {
            return Standings::new();
        };
        if charges.iter().all(|charge| shard_of(charge.caller) == home) {
            return self.decide(&mut [self.shards[home].lock()], |_| 0, charges, now);
        }
        // Locking in order rules out a deadlock.
        let mut places: SmallVec<usize, 4> =
            charges.iter().map(|charge| shard_of(charge.caller)).collect();
        places.sort_unstable();
        places.dedup();
        let mut locked: SmallVec<MutexGuard<'_, Shard>, 4> =
            places.iter().map(|place| self.shards[*place].lock()).collect();
        let place =
            |charge: &Charge| places.partition_point(|place| *place < shard_of(charge.caller));
        self.decide(&mut locked, place, charges, now)
    }

    /// `place` says which of the `locked` shards a charge belongs to.
    #[inline]
    fn decide(
        &self,
        locked: &mut [MutexGuard<'_, Shard>],
        place: impl Fn(&Charge) -> usize,
        charges: &[Charge],
        now: Moment,
    ) -> Standings {
        let admitted = charges.iter().all(|charge| {
            self.with(&mut locked[place(charge)], charge, |window, _| {
                window.admits(&charge.quota, charge.action, now.of(charge))
            })
        });
        let mut standings = Standings::new();
        for charge in charges {
            standings.push(self.apply(&mut locked[place(charge)], charge, admitted, now));
        }
        standings
    }

    #[inline(always)]
    fn apply(&self, shard: &mut Shard, charge: &Charge, admitted: bool, now: Moment) -> Standing {
        self.with(
            shard,
            charge,
            #[inline(always)]
            |window, may_grow| {
                window.apply_within(
                    &charge.quota,
                    charge.action,
                    admitted,
                    now.of(charge),
                    may_grow,
                )
            },
        )
    }

    /// Callers' own windows may fill three quarters of the cap. The rest is for overflows.
    #[inline]
    fn has_room(&self, bytes: usize) -> bool {
        self.budget.used() + bytes <= self.budget.max / 4 * 3
    }

    #[inline(always)]
    fn with<T>(
        &self,
        shard: &mut Shard,
        charge: &Charge,
        act: impl FnOnce(&mut Window, bool) -> T,
    ) -> T {
        let (low, high) = charge.caller.halves();
        let id = (low ^ charge.window().wrapping_mul(0x9e37_79b9_7f4a_7c15), high);
        let (window, is_own) = match shard.table.find_mut(id.0, |entry| entry.id == id) {
            Some(entry) => (&mut entry.window, true),
            None => self.admit(shard, id, charge.window()),
        };
        let before = window.heap_size();
        let result = act(window, is_own && self.has_room(before));
        self.budget.resize(before, window.heap_size());
        result
    }

    /// Finds a newcomer a window, and says whether it is the newcomer's own.
    #[inline(never)]
    fn admit<'a>(
        &self,
        shard: &'a mut Shard,
        id: (u64, u64),
        limit: u64,
    ) -> (&'a mut Window, bool) {
        let Shard { table, overflows } = shard;
        let overflow = overflows.iter().position(|overflow| overflow.limit == limit);
        let before = table.allocation_size();
        if table.len() < table.capacity() || self.has_room(before.max(256)) {
            // It may have been counted in an overflow, and takes that count along.
            let window =
                overflow.map(|overflow| overflows[overflow].window(id).clone()).unwrap_or_default();
            table.reserve(1, |entry| entry.id.0);
            self.budget.resize(before, table.allocation_size());
            let entry = table.insert_unique(id.0, Entry { id, window }, |entry| entry.id.0);
            return (&mut entry.into_mut().window, true);
        }
        let overflow = overflow.unwrap_or_else(|| {
            // Each overflow gets half of what is left of this shard's quarter.
            let taken: usize =
                overflows.iter().map(|overflow| size_of_val(&*overflow.windows)).sum();
            let len =
                (self.budget.max / 4 / SHARDS).saturating_sub(taken) / 2 / size_of::<Window>();
            let windows: Box<[Window]> = vec![Window::default(); len.max(1)].into();
            self.budget.resize(0, size_of_val(&*windows));
            overflows.push(Overflow { limit, windows });
            overflows.len() - 1
        });
        (overflows[overflow].window(id), false)
    }

    /// Drops one shard's expired windows, and returns how many entries it visited.
    pub(super) fn sweep(&self, shard: usize, elapsed: u64) -> usize {
        // A window does not say which clock it follows, so it has to be over by both.
        let now = unix_micros(&self.time).min(self.epoch + elapsed);
        let Shard { table, overflows } = &mut *self.shards[shard].lock();
        let (mut visited, mut before) = (table.len(), table.allocation_size());
        table.retain(|entry| {
            let is_live = entry.window.expires() > now;
            before += if is_live { 0 } else { entry.window.heap_size() };
            is_live
        });
        if table.len() <= table.capacity() / 4 {
            table.shrink_to(table.len() * 2, |entry| entry.id.0);
        }
        overflows.retain(|overflow| {
            let is_live = overflow.windows.iter().any(|window| window.expires() > now);
            visited += overflow.windows.len();
            before += if is_live { 0 } else { size_of_val(&*overflow.windows) };
            is_live
        });
        self.budget.resize(before, table.allocation_size());
        visited
    }
}
