use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::heap::BoxError;

/// A store could not carry out an operation. Cheap to clone, so that a batch can share one.
#[derive(Clone, Debug)]
pub struct StoreError(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Full(Option<Duration>),
    Busy,
    Unsent(Arc<dyn Error + Send + Sync>),
    Damaged(&'static str),
    Failed(Arc<dyn Error + Send + Sync>),
}

impl StoreError {
    /// The operation failed, and may or may not have taken effect.
    pub fn new(source: impl Into<BoxError>) -> Self {
        Self(Kind::Failed(source.into().into()))
    }

    /// The operation failed before it reached the store, as when no connection could be made.
    pub fn unsent(source: impl Into<BoxError>) -> Self {
        Self(Kind::Unsent(source.into().into()))
    }

    /// There is no room for a new record, and nothing was written.
    pub fn full() -> Self {
        Self(Kind::Full(None))
    }

    /// Like [`full`](Self::full), from a store that knows when a record will expire to make room.
    pub fn full_for(wait: Duration) -> Self {
        Self(Kind::Full(Some(wait)))
    }

    /// The store works, but has more to do than it can serve in time. The operation was not sent.
    pub fn busy() -> Self {
        Self(Kind::Busy)
    }

    /// The store works, but cannot read the stored `what` (such as "window") that this operation
    /// needs. Nothing was written.
    pub fn damaged(what: &'static str) -> Self {
        Self(Kind::Damaged(what))
    }

    /// This error, of an operation whose earlier steps have taken effect.
    #[cfg(feature = "redis")]
    pub(super) fn in_part(self) -> Self {
        if let Kind::Unsent(source) = self.0 { Self(Kind::Failed(source)) } else { self }
    }

    /// This error, of a step that changes nothing by itself.
    #[cfg(feature = "postgres")]
    pub(super) fn without_effect(self) -> Self {
        if let Kind::Failed(source) = self.0 { Self(Kind::Unsent(source)) } else { self }
    }

    /// Whether this is [`full`](Self::full) or [`full_for`](Self::full_for).
    pub fn is_full(&self) -> bool {
        matches!(self.0, Kind::Full(_))
    }

    /// Whether the operation certainly had no effect: true of all but [`new`](Self::new).
    pub fn is_unsent(&self) -> bool {
        !matches!(self.0, Kind::Failed(_))
    }

    /// Whether the store itself may be down, rather than full, busy or damaged in one place.
    pub fn is_outage(&self) -> bool {
        matches!(self.0, Kind::Failed(_) | Kind::Unsent(_))
    }

    pub(crate) fn is_damaged(&self) -> bool {
        matches!(self.0, Kind::Damaged(_))
    }

    /// How long until the operation could succeed, if the store knows.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Kind::Full(wait) = self.0 { wait } else { None }
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Full(_) => f.write_str("the store, or this caller's share of it, is full"),
            Kind::Busy => f.write_str("the store has more to do than it can serve in time"),
            Kind::Damaged(what) => write!(f, "a stored {what} is damaged, or of a newer version"),
            Kind::Unsent(source) | Kind::Failed(source) => write!(f, "the store failed: {source}"),
        }
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.0 {
            Kind::Unsent(source) | Kind::Failed(source) => Some(&**source),
            Kind::Full(_) | Kind::Busy | Kind::Damaged(_) => None,
        }
    }
}
