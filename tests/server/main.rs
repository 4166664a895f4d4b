//! The server side, through the public API, on a manual clock.

mod callers;
mod commit_point;
mod edges;
mod getqr;
mod handelsregister;
mod keys;
mod limit_headers;
mod limits;
mod mounting;
mod outages;
mod readiness;
mod replays;
mod support;
mod timeouts;

#[path = "../../examples/common/demo.rs"]
mod demo;
