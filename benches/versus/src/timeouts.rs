//! A timeout of 30 s that never fires.

use std::time::Duration;

use tower::{Layer, service_fn};
use tower_steady::TimeoutLayer;

use crate::Workload;
use crate::timing::{Side, side};
use crate::traffic::{Prompt, get, hesitant};

pub const LIMIT: Duration = Duration::from_secs(30);

const fn row(name: &'static str, sides: fn() -> [Side; 3]) -> Workload {
    Workload { name, peer: "tower", warm_up: 20_000, batch: 20_000, sides }
}

pub const WORKLOADS: &[Workload] = &[
    row("timeout-ready", || {
        [
            side(Prompt, get, 200),
            side(tower::timeout::Timeout::new(Prompt, LIMIT), get, 200),
            side(TimeoutLayer::server().build().unwrap().layer(Prompt), get, 200),
        ]
    }),
    row("timeout-pending", || {
        [
            side(service_fn(hesitant), get, 200),
            side(tower::timeout::Timeout::new(service_fn(hesitant), LIMIT), get, 200),
            side(TimeoutLayer::server().build().unwrap().layer(service_fn(hesitant)), get, 200),
        ]
    }),
];
