//! Deadlines: answered with 408 or 504 on a server, with an error on a client.

mod body;
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "server")]
pub mod server;

pub use self::body::{BodyTimedOut, BodyTimeout};

crate::side::two_sided_layer! {
    /// Ends requests that take too long.
    ///
    /// On a server it answers 408 or 504. On a client it ends an attempt, or the whole call, with an
    /// error.
    /// Clones share their state.
    TimeoutLayer
}
