//! The layers in the right order.

#[cfg(feature = "client")]
mod adapter;
#[cfg(feature = "client")]
pub mod client;
#[cfg(feature = "reqwest")]
mod reqwest;
#[cfg(feature = "server")]
pub mod server;
#[cfg(all(feature = "client", feature = "tonic"))]
mod tonic;

#[cfg(feature = "client")]
pub use self::adapter::Adapted;
#[cfg(all(feature = "client", feature = "tonic"))]
pub use self::tonic::GrpcChannel;
