//! The server side, through the public API, on a manual clock.

#[macro_use]
#[path = "../common/changed.rs"]
mod changed;

mod addresses;
mod bodies;
mod callers;
mod charges;
mod commit_point;
mod edges;
#[cfg(feature = "policy")]
mod getqr;
#[cfg(feature = "policy")]
mod handelsregister;
mod keys;
mod limit_headers;
mod limits;
mod load;
mod mounting;
mod nesting;
mod outages;
mod plans;
mod readiness;
mod replays;
mod set_up;
mod sharing;
mod support;
mod timeouts;
mod unbound;

#[cfg(feature = "policy")]
#[path = "../../examples/common/demo.rs"]
mod demo;
