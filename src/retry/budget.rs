//! Keeps retries to a share of the calls, so that an outage is not multiplied.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

/// How many retries a destination may get.
///
/// It starts with a reserve. A retry takes one from it; each call gives a share back, and each
/// second gives one back, so a lone caller gets all its retries. The default is 20% and 50.
///
/// ```
/// use tower_steady::RetryLayer;
/// use tower_steady::retry::Budget;
///
/// let retry = RetryLayer::client().budget(Budget::new(10, 100)).build()?;
/// # Ok::<(), tower_steady::ConfigError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    percent: u32,
    reserve: u32,
}

impl Budget {
    /// Retries for `percent` of the calls, beyond a `reserve`. The reserve is never less than the
    /// policy's `max_retries`.
    pub const fn new(percent: u32, reserve: u32) -> Self {
        Self { percent, reserve }
    }

    /// Holds no retry back.
    pub const fn unlimited() -> Self {
        Self::new(u32::MAX, u32::MAX)
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(20, 50)
    }
}

/// The most destinations in debt that are told apart. Any further ones share one budget.
const MAX_DEBTORS: usize = 4096;

/// Debts are in thousandths of a retry, so one is repaid each millisecond.
const RETRY: u64 = 1000;

/// Remembers only the destinations whose reserve is not full, so healthy calls take no lock.
pub(super) struct Ledger {
    budget: Budget,
    has_debts: AtomicBool,
    debts: Mutex<Debts>,
}

struct Debts {
    /// When time alone will have repaid each, in milliseconds since `start`.
    repaid: HashMap<Vec<u8>, u64>,
    start: Instant,
    next_sweep: u64,
}

impl Ledger {
    pub(super) fn new(budget: Budget, start: Instant) -> Self {
        let debts = Mutex::new(Debts { repaid: HashMap::new(), start, next_sweep: 0 });
        Self { budget, has_debts: AtomicBool::new(false), debts }
    }

    #[inline]
    pub(super) fn has_debts(&self) -> bool {
        self.has_debts.load(Relaxed)
    }

    /// Credits one call.
    pub(super) fn deposit(&self, destination: &[u8], now: Instant) {
        let share = u64::from(self.budget.percent) * RETRY / 100;
        self.change(destination, now, |debt| Some(debt.saturating_sub(share)));
    }

    /// Takes one retry, if there is one.
    pub(super) fn withdraw(&self, destination: &[u8], least_reserve: u32, now: Instant) -> bool {
        let most = u64::from(self.budget.reserve.max(least_reserve)) * RETRY;
        self.change(destination, now, |debt| Some(debt + RETRY).filter(|debt| *debt <= most))
    }

    fn change(&self, destination: &[u8], now: Instant, to: impl Fn(u64) -> Option<u64>) -> bool {
        let Debts { repaid, start, next_sweep } = &mut *self.debts.lock();
        let now = now.saturating_duration_since(*start).as_millis() as u64;
        if now >= *next_sweep {
            repaid.retain(|_, repaid| *repaid > now);
            *next_sweep = now + 1000;
        }
        let has_place = repaid.len() < MAX_DEBTORS || repaid.contains_key(destination);
        let destination = if has_place { destination } else { &[] };
        let debt = to(repaid.get(destination).map_or(0, |repaid| repaid.saturating_sub(now)));
        match debt {
            Some(0) => drop(repaid.remove(destination)),
            Some(debt) => drop(repaid.insert(destination.into(), now + debt)),
            None => {}
        }
        self.has_debts.store(!repaid.is_empty(), Relaxed);
        debt.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn debtors_are_bounded_and_forgotten_once_repaid() {
        let start = Instant::now();
        let ledger = Ledger::new(Budget::default(), start);
        let granted =
            (0..10_000u32).filter(|n| ledger.withdraw(&n.to_be_bytes(), 3, start)).count();
        assert_eq!(granted, MAX_DEBTORS + 50);
        assert_eq!(ledger.debts.lock().repaid.len(), MAX_DEBTORS + 1);
        ledger.deposit(b"any", start + Duration::from_mins(1));
        assert!(!ledger.has_debts());
    }
}
