//! Tracing events and metrics. Labels come from the set-up or from a fixed list, never from a request.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::Time;

/// Counts `tower_steady_<name>_total` and emits a debug event.
macro_rules! count {
    ($name:literal $(, $label:ident = $value:expr)* $(,)?) => {{
        tracing::debug!(target: "tower_steady", $($label = &*$value,)* $name);
        #[cfg(feature = "metrics")]
        metrics::counter!(concat!("tower_steady_", $name, "_total") $(, stringify!($label) => $value)*).increment(1);
    }};
}
pub(crate) use count;

/// Records `tower_steady_<name>_seconds` and emits a trace event.
macro_rules! time {
    ($name:literal, $duration:expr $(, $label:ident = $value:expr)* $(,)?) => {{
        let seconds = $duration.as_secs_f64();
        tracing::trace!(target: "tower_steady", seconds, $($label = &*$value,)* $name);
        #[cfg(feature = "metrics")]
        metrics::histogram!(concat!("tower_steady_", $name, "_seconds") $(, stringify!($label) => $value)*).record(seconds);
    }};
}
pub(crate) use time;

/// Reports which fractions of the memory store's two caps are in use. Literal labels need no allocation.
#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
pub(crate) fn fullness(limits: f64, records: f64) {
    #[cfg(feature = "metrics")]
    {
        metrics::gauge!("tower_steady_store_fullness_ratio", "part" => "max_limit_bytes")
            .set(limits);
        metrics::gauge!("tower_steady_store_fullness_ratio", "part" => "max_record_bytes")
            .set(records);
    }
}

/// A warning that requests can provoke, and that is therefore logged at most once a minute.
#[derive(Debug, Default)]
pub(crate) struct Warning {
    minute: AtomicU64,
}

impl Warning {
    pub(crate) fn raise(&self, time: &Time, message: impl Display) {
        let minute = time.unix().as_secs() / Duration::from_mins(1).as_secs();
        if self.minute.load(Relaxed) != minute && self.minute.swap(minute, Relaxed) != minute {
            tracing::warn!(target: "tower_steady", "{message}");
        }
    }
}
