use std::error::Error;
use std::fmt;
use std::sync::Arc;

use crate::config::BoxError;

/// A store could not carry out an operation. Cheap to clone, so that a batch can share one.
#[derive(Clone, Debug)]
pub struct StoreError(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Full,
    Failed(Arc<dyn Error + Send + Sync>),
}

impl StoreError {
    /// The operation failed, and may or may not have taken effect.
    pub fn new(source: impl Into<BoxError>) -> Self {
        Self(Kind::Failed(source.into().into()))
    }

    /// There is no room for a new record, and nothing was written.
    pub fn full() -> Self {
        Self(Kind::Full)
    }

    /// Whether this is [`full`](Self::full).
    pub fn is_full(&self) -> bool {
        matches!(self.0, Kind::Full)
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Full => f.write_str("the store, or this caller's share of it, is full"),
            Kind::Failed(source) => write!(f, "the store failed: {source}"),
        }
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.0 {
            Kind::Full => None,
            Kind::Failed(source) => Some(&**source),
        }
    }
}
