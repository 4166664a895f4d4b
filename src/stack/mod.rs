//! The layers in the right order.

pub mod server;
