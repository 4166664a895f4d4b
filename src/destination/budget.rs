//! Keeps retries to a share of the calls, so that an outage is not multiplied.

use std::time::{Duration, Instant};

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

/// How long time alone takes to repay one retry.
const RETRY: Duration = Duration::from_secs(1);

/// What a destination has taken from its reserve.
#[derive(Debug, Default)]
pub(crate) struct Debt {
    /// When time alone will have repaid it.
    repaid_at: Option<Instant>,
}

impl Debt {
    /// Whether a deposit would change nothing.
    pub(super) fn is_settled(&self) -> bool {
        self.repaid_at.is_none()
    }

    pub(super) fn is_owed(&self, now: Instant) -> bool {
        self.repaid_at.is_some_and(|at| at > now)
    }

    fn owed(&self, now: Instant) -> Duration {
        self.repaid_at.map_or(Duration::ZERO, |at| at.saturating_duration_since(now))
    }

    /// Credits one call. Without a debt it does not read the clock.
    #[inline]
    pub(crate) fn deposit(&mut self, budget: Budget, now: impl FnOnce() -> Instant) {
        if self.repaid_at.is_some() {
            let now = now();
            let owed = self.owed(now).saturating_sub(RETRY * budget.percent / 100);
            self.repaid_at = (!owed.is_zero()).then(|| now + owed);
        }
    }

    /// Takes one retry, if there is one.
    pub(crate) fn withdraw(&mut self, budget: Budget, least_reserve: u32, now: Instant) -> bool {
        let owed = self.owed(now) + RETRY;
        let fits = owed <= RETRY * budget.reserve.max(least_reserve);
        if fits {
            self.repaid_at = Some(now + owed);
        }
        fits
    }
}
