//! Window arithmetic. Nothing here reads a clock: time is an argument, in microseconds.

mod few;
mod log;
mod smooth;
mod window;

use std::time::Duration;

pub use window::{Action, Standing, Window};

/// So many units in so much time, and the algorithm that counts them.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::Quota;
///
/// let exact = Quota::per_minute(600);
/// let monthly = Quota::new(10_000, Duration::from_hours(24 * 30)).fixed();
/// let smooth = Quota::per_second(10).smooth(50);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    units: u32,
    algorithm: Algorithm,
    /// Microseconds.
    window: u64,
    /// Nanoseconds between two units of a smooth quota, rounded up so that it never runs fast.
    interval: u64,
}

/// How a [`Quota`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// No span of the window's length admits more than the quota.
    Sliding,
    /// The count starts again one window after the request that opened it.
    Fixed,
    /// Units come back one by one at the quota's rate (GCRA).
    Smooth {
        /// How many may be spent at once.
        burst: u32,
    },
}

/// The longest window, and the longest that a smooth quota may take to refill.
const LONGEST: Duration = Duration::from_hours(24 * 366 * 10);

impl Quota {
    /// `units` in any span of length `window`: an exact sliding window.
    ///
    /// Zero units refuse everything. The window must lie between 1 ms and ten years.
    pub const fn new(units: u32, window: Duration) -> Self {
        let micros = window.as_micros();
        let window = if micros > u64::MAX as u128 { u64::MAX } else { micros as u64 };
        let interval =
            window.saturating_mul(1000).div_ceil(if units > 0 { units as u64 } else { 1 });
        let interval = if interval > 0 { interval } else { 1 };
        Self { units, algorithm: Algorithm::Sliding, window, interval }
    }

    /// `units` in any second.
    pub const fn per_second(units: u32) -> Self {
        Self::new(units, Duration::from_secs(1))
    }

    /// `units` in any minute.
    pub const fn per_minute(units: u32) -> Self {
        Self::new(units, Duration::from_mins(1))
    }

    /// `units` in any hour.
    pub const fn per_hour(units: u32) -> Self {
        Self::new(units, Duration::from_hours(1))
    }

    /// `units` in any 24 hours.
    pub const fn per_day(units: u32) -> Self {
        Self::new(units, Duration::from_hours(24))
    }

    /// Counts in a fixed window that opens with its first request.
    #[must_use]
    pub const fn fixed(self) -> Self {
        Self { algorithm: Algorithm::Fixed, ..self }
    }

    /// Gives units back at an even rate, and lets a rested caller spend `burst` at once.
    #[must_use]
    pub const fn smooth(self, burst: u32) -> Self {
        Self { algorithm: Algorithm::Smooth { burst }, ..self }
    }

    /// The units in one window.
    pub const fn units(&self) -> u32 {
        self.units
    }

    /// The window's length.
    pub const fn window(&self) -> Duration {
        Duration::from_micros(self.window)
    }

    /// The algorithm.
    pub const fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The most that can be spent at one instant.
    #[inline]
    pub const fn capacity(&self) -> u32 {
        match self.algorithm {
            Algorithm::Smooth { burst } if self.units > 0 => burst,
            _ => self.units,
        }
    }

    #[inline]
    pub(crate) fn interval(&self) -> u64 {
        self.interval
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if !(Duration::from_millis(1)..=LONGEST).contains(&self.window()) {
            return Err("the window must lie between 1 ms and ten years");
        }
        match self.algorithm {
            Algorithm::Smooth { burst: 0 } => Err("the burst must be at least 1"),
            Algorithm::Smooth { burst }
                if Duration::from_nanos(self.interval()).saturating_mul(burst) > LONGEST * 2 =>
            {
                Err("the burst would take decades to refill")
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
