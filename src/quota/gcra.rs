//! Whether a cost fits in a smooth quota, decided by governor.
//!
//! Governor runs on a clock that stands at zero, where a debt is its "theoretical arrival time".

use std::num::NonZeroU32;
use std::time::Duration;

use governor::RateLimiter;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;

use super::smooth::MAX_DEBT;

/// Whether `cost` fits on top of `debt`.
#[inline]
pub(super) fn fits(debt: u64, interval: u64, burst: u64, cost: u64) -> bool {
    let quota = governor::Quota::with_period(Duration::from_nanos(interval));
    let narrow = |number| u32::try_from(number).ok().and_then(NonZeroU32::new);
    let (Some(quota), Some(burst), Some(cost)) = (quota, narrow(burst), narrow(cost)) else {
        return false;
    };
    // Governor multiplies without checking.
    if cost > burst
        || interval.checked_mul(burst.get().into()).is_none_or(|refill| refill > MAX_DEBT)
    {
        return false;
    }
    let limiter: RateLimiter<_, _, _, NoOpMiddleware<Nanos>> =
        RateLimiter::new(quota.allow_burst(burst), Stateless, Zero);
    matches!(limiter.check_key_n(&debt, cost), Ok(Ok(())))
}

struct Zero;

impl governor::clock::Clock for Zero {
    type Instant = Nanos;

    #[inline]
    fn now(&self) -> Nanos {
        Nanos::from(0)
    }
}

/// The key is the state. Nothing is written, as several limits are asked before any is charged.
struct Stateless;

impl governor::state::StateStore for Stateless {
    type Key = u64;

    #[inline]
    fn measure_and_replace<T, F, E>(&self, debt: &u64, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        decide(Some(Nanos::from(*debt))).map(|(outcome, _)| outcome)
    }
}
