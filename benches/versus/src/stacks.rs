//! A rate limit, a timeout and idempotency keys together, on an axum router.

use axum::Router;
use axum::body::Body;
use http::{Request, StatusCode};
use tower::ServiceBuilder;
use tower_governor::GovernorLayer;
use tower_http::timeout::TimeoutLayer;
use tower_steady::{Caller, Limit, ServerStack};

use crate::limits::{TWO_HEADERS, TextKey, VAST, governor};
use crate::timing::{Side, renewed, side};
use crate::traffic::{get, payload, post, router};
use crate::{Workload, keys, timeouts};

const fn row(name: &'static str, sides: fn() -> [Side; 3]) -> Workload {
    let peer = "tower_governor + tower-http + idempotent";
    Workload { name, peer, warm_up: 10_000, batch: 10_000, sides }
}

pub const WORKLOADS: &[Workload] = &[
    row("stack-get", || APPS.map(|app| side(app(), |_| get(0), 200))),
    row("stack-first", || {
        APPS.map(|app| {
            let body = payload(1024);
            renewed(app, move |number| -> Request<Body> { post(0, number, &body) }, 201)
        })
    }),
    row("stack-replay", || {
        APPS.map(|app| {
            let body = payload(1024);
            side(app(), move |_| -> Request<Body> { post(0, 0, &body) }, 201)
        })
    }),
];

/// The bare router, the peers' and ours. `with_state` builds each route once, as `axum::serve` does.
pub const APPS: [fn() -> Router; 3] = [
    || router().with_state(()),
    || {
        let layers = ServiceBuilder::new()
            .layer(GovernorLayer::new(governor(TextKey, VAST)))
            .layer(TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, timeouts::LIMIT))
            .layer(keys::peer());
        router().layer(layers).with_state(())
    },
    || {
        let stack = ServerStack::builder(Caller::header("x-api-key"))
            .limit(Limit::new("api", VAST))
            .rate_limit(|limits| limits.headers(TWO_HEADERS));
        router().layer(stack.build().unwrap()).with_state(())
    },
];
