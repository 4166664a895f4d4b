//! The state of a smooth quota (GCRA): a debt, which is the nanoseconds until every spent unit is back.

#[cfg(feature = "smooth")]
pub(super) use super::gcra::fits;

/// Overdrafts stop here, well short of overflow.
pub(super) const MAX_DEBT: u64 = 1 << 61;

/// A debt that is paid at `due`, in which a unit weighs `interval`. Both are nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Debt {
    pub(super) due: u64,
    pub(super) interval: u64,
}

impl Debt {
    #[inline]
    pub(super) fn new(nanos: u64, interval: u64, now: u64) -> Self {
        Self { due: now.saturating_mul(1000).saturating_add(nanos.min(MAX_DEBT)), interval }
    }

    #[inline]
    pub(super) fn expires(self) -> u64 {
        self.due.div_ceil(1000)
    }

    #[inline]
    fn nanos(self, now: u64) -> u64 {
        self.due.saturating_sub(now.saturating_mul(1000)).min(MAX_DEBT)
    }

    #[inline]
    pub(super) fn used(self, now: u64) -> u64 {
        self.nanos(now).div_ceil(self.interval)
    }

    /// The debt for the same units under a quota with this `interval`.
    #[inline]
    pub(super) fn nanos_at(self, interval: u64, now: u64) -> u64 {
        match interval == self.interval {
            true => self.nanos(now),
            false => self.used(now).saturating_mul(interval).min(MAX_DEBT),
        }
    }

    /// Takes off `units` that were counted at `stamp`, less what time has given back since.
    pub(super) fn refund(self, units: u64, stamp: u64, now: u64) -> Self {
        let paid = now.saturating_sub(stamp).saturating_mul(1000);
        let unpaid = units.saturating_mul(self.interval).saturating_sub(paid);
        Self::new(self.nanos(now).saturating_sub(unpaid), self.interval, now)
    }

    /// The microseconds until no more than `units` are owed.
    #[inline]
    pub(super) fn until_down_to(self, units: u64, now: u64) -> u64 {
        self.nanos(now).saturating_sub(units.saturating_mul(self.interval)).div_ceil(1000)
    }
}

#[cfg(not(feature = "smooth"))]
pub(super) fn fits(_debt: u64, _interval: u64, _burst: u64, _cost: u64) -> bool {
    unreachable!("no quota is smooth without the feature")
}
