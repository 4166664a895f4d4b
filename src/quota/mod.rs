//! Window arithmetic. Nothing here reads a clock: time is an argument, in microseconds.

mod action;
mod frame;
#[cfg(feature = "smooth")]
mod gcra;
mod log;
mod period;
mod smooth;

mod stored;
mod window;

use std::time::Duration;

pub use self::action::{Action, Standing};
pub use self::period::Period;
pub use self::window::Window;

/// So many units in so much time, and the algorithm that counts them.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::{Period, Quota};
///
/// let exact = Quota::per_minute(600);
/// let smooth = Quota::per_second(10).smooth(50);
/// let monthly = Quota::per(20_000_000_000, Period::MONTH);
/// let logins = Quota::new(5, Duration::from_mins(15)).lockout(Duration::from_mins(15));
/// let at_once = Quota::in_flight(4);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    units: u64,
    /// Microseconds.
    window: u64,
    shape: Shape,
}

/// An [`Algorithm`] with its times as integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Shape {
    Sliding,
    Fixed,
    /// `interval` is the nanoseconds between two units, rounded up so that it never runs fast.
    Smooth {
        burst: u64,
        interval: u64,
    },
    Calendar(Period),
    Lockout {
        first: u64,
        longest: u64,
    },
    InFlight,
}

/// How a [`Quota`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// No span of the window's length admits more than the quota.
    Sliding,
    /// The count starts again one window after the request that opened it.
    Fixed,
    /// Units come back one by one at the quota's rate (GCRA).
    Smooth {
        /// How many may be spent at once.
        burst: u64,
    },
    /// The count starts again with each period of the calendar.
    Calendar(Period),
    /// A sliding window that, once full, refuses everything for a set time and then starts again.
    Lockout {
        /// How long the first lockout lasts. Each further one lasts twice as long.
        first: Duration,
        /// Where the doubling stops.
        longest: Duration,
    },
    /// Each unit is a permit that a running request holds. The window is the permit's lease.
    InFlight,
}

const SECOND: u64 = 1_000_000;

/// The longest window, and the longest that a smooth quota may take to refill.
const LONGEST: Duration = Duration::from_hours(24 * 366 * 10);

const fn micros(duration: Duration) -> u64 {
    let micros = duration.as_micros();
    if micros > u64::MAX as u128 { u64::MAX } else { micros as u64 }
}

impl Quota {
    /// The largest quota: the 15 digits that a number in a structured header may have (RFC 9651).
    pub const MAX_UNITS: u64 = 999_999_999_999_999;

    /// `units` in any span of length `window`: an exact sliding window.
    ///
    /// Zero units refuse everything. The window must lie between 1 ms and ten years.
    pub const fn new(units: u64, window: Duration) -> Self {
        Self { units, window: micros(window), shape: Shape::Sliding }
    }

    /// `units` in any second.
    pub const fn per_second(units: u64) -> Self {
        Self::new(units, Duration::from_secs(1))
    }

    /// `units` in any minute.
    pub const fn per_minute(units: u64) -> Self {
        Self::new(units, Duration::from_mins(1))
    }

    /// `units` in any hour.
    pub const fn per_hour(units: u64) -> Self {
        Self::new(units, Duration::from_hours(1))
    }

    /// `units` in any 24 hours.
    pub const fn per_day(units: u64) -> Self {
        Self::new(units, Duration::from_hours(24))
    }

    /// `units` in each `period` of the calendar, by the store's clock.
    pub const fn per(units: u64, period: Period) -> Self {
        Self { shape: Shape::Calendar(period), ..Self::new(units, period.nominal()) }
    }

    /// At most `requests` at once, each for as long as its work and its response go on.
    ///
    /// A server renews its permits while it lives. Those of one that died are free within 30 s.
    pub const fn in_flight(requests: u64) -> Self {
        Self { shape: Shape::InFlight, ..Self::new(requests, Duration::from_secs(30)) }
    }

    /// Counts in a fixed window that opens with its first request.
    #[must_use]
    pub const fn fixed(self) -> Self {
        self.reshape(Shape::Fixed)
    }

    /// Gives units back at an even rate, and lets a rested caller spend `burst` at once.
    #[cfg(feature = "smooth")]
    #[must_use]
    pub const fn smooth(self, burst: u64) -> Self {
        self.with_burst(burst)
    }

    pub(crate) const fn with_burst(self, burst: u64) -> Self {
        let interval =
            self.window.saturating_mul(1000).div_ceil(if self.units > 0 { self.units } else { 1 });
        self.reshape(Shape::Smooth { burst, interval: if interval > 0 { interval } else { 1 } })
    }

    /// Refuses a caller who has used the quota up for the whole of `time`, and then starts again.
    #[must_use]
    pub const fn lockout(self, time: Duration) -> Self {
        self.doubling_lockout(time, time)
    }

    /// Like [`lockout`](Self::lockout), but each one lasts twice as long as the one before, up to
    /// `longest`. A caller who is not locked out again within `longest` is back at `first`.
    #[must_use]
    pub const fn doubling_lockout(self, first: Duration, longest: Duration) -> Self {
        self.reshape(Shape::Lockout { first: micros(first), longest: micros(longest) })
    }

    /// A period or a permit has no window of the user's to count in another way. Such a quota
    /// loses its window here, and so fails its check.
    const fn reshape(self, shape: Shape) -> Self {
        match self.shape {
            Shape::Calendar(_) | Shape::InFlight => Self { window: 0, ..self },
            _ => Self { shape, ..self },
        }
    }

    /// The units in one window.
    pub const fn units(&self) -> u64 {
        self.units
    }

    /// The window's length. For a calendar period it is the usual one, with 30 days to a month.
    pub const fn window(&self) -> Duration {
        Duration::from_micros(self.window)
    }

    /// The algorithm.
    #[inline]
    pub const fn algorithm(&self) -> Algorithm {
        match self.shape {
            Shape::Sliding => Algorithm::Sliding,
            Shape::Fixed => Algorithm::Fixed,
            Shape::Smooth { burst, .. } => Algorithm::Smooth { burst },
            Shape::Calendar(period) => Algorithm::Calendar(period),
            Shape::Lockout { first, longest } => Algorithm::Lockout {
                first: Duration::from_micros(first),
                longest: Duration::from_micros(longest),
            },
            Shape::InFlight => Algorithm::InFlight,
        }
    }

    /// The most that can be spent at one instant.
    #[inline]
    pub const fn capacity(&self) -> u64 {
        match self.shape {
            Shape::Smooth { burst, .. } if self.units > 0 => burst,
            _ => self.units,
        }
    }

    /// The nanoseconds between two units, if the quota is smooth.
    #[inline]
    pub(crate) fn interval(&self) -> Option<u64> {
        if let Shape::Smooth { interval, .. } = self.shape { Some(interval) } else { None }
    }

    #[inline]
    pub(crate) fn period(&self) -> Option<&Period> {
        if let Shape::Calendar(period) = &self.shape { Some(period) } else { None }
    }

    #[inline]
    pub(crate) fn is_in_flight(&self) -> bool {
        matches!(self.shape, Shape::InFlight)
    }

    /// The longest that a caller may have to wait, or be remembered.
    pub(crate) fn longest_wait(&self) -> Duration {
        let lockout = if let Shape::Lockout { longest, .. } = self.shape { longest } else { 0 };
        Duration::from_micros(self.window.max(lockout))
    }

    /// The end of a calendar period if the Unix time `moment` is within a minute of one, and
    /// otherwise `moment`. It takes out the latency and the skew in a time that a store has told.
    #[inline]
    pub(crate) fn align(&self, moment: Duration) -> Duration {
        const MINUTE: Duration = Duration::from_mins(1);
        let end = |period: &Period| period.around(micros(moment.saturating_sub(MINUTE))).end;
        let end = self.period().map(end).map(Duration::from_micros);
        end.filter(|end| end.abs_diff(moment) <= MINUTE).unwrap_or(moment)
    }

    /// Tells apart the windows that one limit has for different algorithms. Stores keep this.
    #[inline]
    pub(crate) fn family(&self) -> u64 {
        match self.shape {
            Shape::Sliding | Shape::InFlight => 0,
            Shape::Fixed => 1,
            Shape::Smooth { .. } => 2,
            Shape::Calendar(_) => 3,
            Shape::Lockout { .. } => 4,
        }
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let is_in_range = |time| (1000..=micros(LONGEST)).contains(&time);
        match self.shape {
            _ if self.units > Self::MAX_UNITS => Err("a quota has at most 15 digits"),
            Shape::Calendar(_) | Shape::InFlight if self.window == 0 => {
                Err("`fixed`, `smooth` and `lockout` do not apply to a period or to `in_flight`")
            }
            _ if !is_in_range(self.window) => Err("the window must lie between 1 ms and ten years"),
            Shape::Smooth { burst: 0, .. } => Err("the burst must be at least 1"),
            Shape::Smooth { burst, .. } if burst > u32::MAX.into() => {
                Err("the burst must be below 2^32")
            }
            Shape::Smooth { burst, interval }
                if interval.saturating_mul(burst) > micros(LONGEST) * 2000 =>
            {
                Err("the burst would take decades to refill")
            }
            Shape::Calendar(period) => period.check(),
            Shape::Lockout { first, longest } if !is_in_range(first) || !is_in_range(longest) => {
                Err("a lockout must last between 1 ms and ten years")
            }
            Shape::Lockout { first, longest } if longest < first => {
                Err("the longest lockout is shorter than the first")
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
