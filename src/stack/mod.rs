//! The layers in the right order.

pub mod client;
#[cfg(feature = "reqwest")]
mod reqwest;
pub mod server;
#[cfg(feature = "tonic")]
mod tonic;

#[cfg(feature = "tonic")]
pub use self::tonic::GrpcChannel;
