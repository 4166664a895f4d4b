//! The sliding window: when each counted unit leaves.

use std::collections::VecDeque;

/// A log is exact up to this many entries. Past it, an entry also takes the hits of the next
/// 1/1024 of the window and they leave with it: late, never early. So it stays near 2,048 entries.
const EXACT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hit {
    pub(super) leaves: u64,
    pub(super) units: u64,
}

/// Hits in the order in which they leave.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Log {
    hits: VecDeque<Hit>,
    used: u64,
}

impl Log {
    pub(super) fn used(&self) -> u64 {
        self.used
    }

    pub(super) fn hits(&self) -> &VecDeque<Hit> {
        &self.hits
    }

    pub(super) fn heap_size(&self) -> usize {
        size_of::<Self>() + self.hits.capacity() * size_of::<Hit>()
    }

    #[inline]
    pub(super) fn expire(&mut self, now: u64, window: u64) {
        while let Some(hit) = self.hits.pop_front_if(|hit| hit.leaves <= now) {
            self.used = self.used.saturating_sub(hit.units);
        }
        // The window was shortened, or the clock stepped back.
        let latest = now + window + window / EXACT as u64;
        if self.hits.back().is_some_and(|hit| hit.leaves > latest) {
            let mut units = 0u64;
            while let Some(hit) = self.hits.pop_back_if(|hit| hit.leaves >= latest) {
                units = units.saturating_add(hit.units);
            }
            self.hits.push_back(Hit { leaves: latest, units });
        }
        // A lone entry behaves the same in a log as outside one, which is how it is stored.
        if self.hits.len() == 1 {
            self.hits[0].leaves = self.hits[0].leaves.min(now + window);
        }
    }

    /// Counts `units` and returns when they leave. Without room to grow, they join the newest entry.
    #[inline]
    pub(super) fn add(&mut self, units: u64, now: u64, window: u64, may_grow: bool) -> u64 {
        let leaves = now + window;
        let (len, stuck) = (self.hits.len(), !may_grow && self.hits.len() == self.hits.capacity());
        self.used = self.used.saturating_add(units);
        if let Some(newest) = self.hits.back_mut().filter(|newest| newest.leaves >= leaves || stuck)
        {
            *newest = Hit {
                leaves: newest.leaves.max(leaves),
                units: newest.units.saturating_add(units),
            };
            return newest.leaves;
        }
        let leaves = if len < EXACT { leaves } else { leaves + window / EXACT as u64 };
        self.hits.push_back(Hit { leaves, units });
        leaves
    }

    pub(super) fn refund(&mut self, units: u64, leaves: u64) {
        let Ok(place) = self.hits.binary_search_by_key(&leaves, |hit| hit.leaves) else { return };
        let units = units.min(self.hits[place].units);
        self.hits[place].units -= units;
        self.used = self.used.saturating_sub(units);
        if self.hits[place].units == 0 {
            self.hits.remove(place);
        }
    }

    /// When at least `units` will have left.
    #[inline]
    pub(super) fn freed(&self, units: u64) -> Option<u64> {
        let mut gone = 0u64;
        let enough = self.hits.iter().find(|hit| {
            gone = gone.saturating_add(hit.units);
            gone >= units
        });
        enough.map(|hit| hit.leaves)
    }
}

impl FromIterator<Hit> for Log {
    fn from_iter<I: IntoIterator<Item = Hit>>(hits: I) -> Self {
        let hits: VecDeque<Hit> = hits.into_iter().collect();
        let used = hits.iter().fold(0u64, |used, hit| used.saturating_add(hit.units));
        Self { hits, used }
    }
}
