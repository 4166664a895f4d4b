//! Trying again, where that is safe and has a chance: in a client, or in a gateway.

mod attempts;
mod builder;
mod judge;
mod policy;
mod replicas;
mod resume;
mod service;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;
use std::sync::Arc;

pub(crate) use self::attempts::Retrier;
pub use self::builder::RetryBuilder;
pub use self::judge::{Outcome, Verdict};
pub use self::policy::RetryPolicy;
pub use self::service::Retry;
pub use crate::destination::Budget;

/// Retries a request that failed, if it is safe to repeat.
///
/// A request is safe to repeat if its method is idempotent, if it has an idempotency key, if its
/// route is named as [`repeatable`](RetryBuilder::repeatable), or if it provably was never processed.
/// [`RetryPolicy`] has the defaults. Clones share their budgets.
pub struct RetryLayer<Side> {
    pub(crate) retrier: Arc<Retrier>,
    side: PhantomData<Side>,
}

crate::debug::opaque_debug!(RetryLayer<Side>);

impl<Side> Clone for RetryLayer<Side> {
    fn clone(&self) -> Self {
        Self { retrier: self.retrier.clone(), side: PhantomData }
    }
}
