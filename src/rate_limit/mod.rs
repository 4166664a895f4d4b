//! So many requests in so much time: refused on a server, paced on a client.

#[cfg(feature = "client")]
pub mod client;
mod counter;
mod fallback;
mod holding;
mod ledger;
mod limit;
mod plan;
#[cfg(feature = "server")]
pub mod server;

pub use self::counter::Outage;
pub use self::limit::Limit;
pub use self::plan::Plan;

crate::side::two_sided_layer! {
    /// Holds requests to their quotas.
    ///
    /// On a server it refuses with 429 and reports the quota. On a client it waits.
    /// Clones share their state.
    RateLimitLayer
}
