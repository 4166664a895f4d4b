//! Idempotency keys: honoured on a server, sent by a client.

#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "server")]
pub mod server;

crate::side::two_sided_layer! {
    /// Makes a request safe to repeat.
    ///
    /// On a server it runs a keyed request once and replays the response. On a client it puts a key on
    /// each call, once for all attempts.
    /// Clones share their state.
    IdempotencyLayer
}
