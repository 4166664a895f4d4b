//! Both stacks with tonic's generated server and client, over loopback.

mod deadlines;
mod keys;
mod limits;
mod mounting;
mod retries;
mod streams;
mod support;
mod web;

#[path = "../../examples/grpc/bank/mod.rs"]
mod bank;
