//! An ordinary application: 20 routes, 2,000 callers with eight headers each, and a handler that waits
//! once and answers 900 bytes. Every layer has its defaults.

use std::net::SocketAddr;
use std::sync::LazyLock;

use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::{Router, routing};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};
use tower::ServiceBuilder;
use tower_governor::GovernorLayer;
use tower_governor::key_extractor::PeerIpKeyExtractor;
use tower_http::timeout::TimeoutLayer;
use tower_steady::store::MemoryStore;
use tower_steady::{Caller, Limit, Quota, RateLimitLayer, ServerStack};

use crate::limits::{TextKey, governor};
use crate::timing::{Side, renewed, side};
use crate::traffic::{API_KEY, IDEMPOTENCY_KEY, json, pause, payload, token};
use crate::{Workload, floors, keys, timeouts};

const ROUTES: u64 = 20;
const CALLERS: u64 = 2_000;
/// No caller reaches it in the rounds of one run.
const QUOTA: Quota = Quota::per_minute(600);

const fn row(name: &'static str, peer: &'static str, sides: fn() -> [Side; 3]) -> Workload {
    Workload { name, peer, warm_up: 10_000, batch: 10_000, sides }
}

const THREE: &str = "tower_governor + tower-http + idempotent";

pub const WORKLOADS: &[Workload] = &[
    row("address-limit", "tower_governor", || {
        let ours = RateLimitLayer::server(Caller::address()).limit(Limit::new("api", QUOTA));
        let peer = GovernorLayer::new(governor(PeerIpKeyExtractor, QUOTA));
        [app(), app().layer(peer), app().layer(ours.build().unwrap())].map(gets)
    }),
    row("app-get", THREE, || STACKS.map(|stack| gets(stack(app())))),
    row("app-post", THREE, || STACKS.map(posts)),
];

/// The floor of one of these workloads.
pub fn floor(workload: &str) -> Option<Side> {
    match workload {
        "address-limit" => Some(gets(floors::by_address(app(), QUOTA))),
        "app-get" => Some(gets(floors::limited_by_default(app(), QUOTA))),
        "app-post" => Some(posts(|app| floors::keyed(app, QUOTA))),
        _ => None,
    }
}

const STACKS: [fn(Router) -> Router; 3] = [
    |app| app,
    |app| {
        let layers = ServiceBuilder::new()
            .layer(GovernorLayer::new(governor(TextKey, QUOTA)))
            .layer(TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, timeouts::LIMIT))
            .layer(keys::peer());
        app.layer(layers)
    },
    |app| {
        let stack = ServerStack::builder(Caller::header("x-api-key")).store(MemoryStore::new());
        app.layer(stack.limit(Limit::new("api", QUOTA)).build().unwrap())
    },
];

fn app() -> Router {
    let read = async || {
        pause().await;
        json(StatusCode::OK, Body::from(vec![b'x'; 900]))
    };
    let write = async move |_: Bytes| read().await;
    let add =
        |app: Router, n| app.route(&format!("/things{n}/{{id}}"), routing::get(read).post(write));
    (0..ROUTES).fold(Router::new(), add)
}

// `with_state` builds each route once, as `axum::serve` does.
fn gets(app: Router) -> Side {
    side(app.with_state(()), request, 200)
}

fn posts(stack: fn(Router) -> Router) -> Side {
    let body = payload(300);
    let post = move |number| {
        let mut request = request(number).map(|_| Body::from(body.clone()));
        *request.method_mut() = Method::POST;
        request.headers_mut().insert(IDEMPOTENCY_KEY, token(number));
        request
    };
    renewed(move || stack(app()).with_state(()), post, 200)
}

fn request(number: u64) -> Request<Body> {
    static URIS: LazyLock<Vec<Uri>> =
        LazyLock::new(|| (0..ROUTES).map(|n| format!("/things{n}/17").parse().unwrap()).collect());
    static HEADERS: LazyLock<HeaderMap> = LazyLock::new(|| {
        let header =
            |(name, value): (&str, _)| (name.parse().unwrap(), HeaderValue::from_static(value));
        HeaderMap::from_iter(
            [
                ("host", "api.example"),
                ("accept", "*/*"),
                ("accept-encoding", "gzip"),
                ("content-type", "application/json"),
                ("user-agent", "sdk/1.0"),
                ("x-request-id", "0f8fad5b-d9cb-469f-a165-70867728950e"),
                ("x-tenant", "acme"),
            ]
            .map(header),
        )
    });
    let (mut request, caller) = (Request::new(Body::empty()), number % CALLERS);
    *request.uri_mut() = URIS[(number / 7 % ROUTES) as usize].clone();
    *request.headers_mut() = HEADERS.clone();
    request.headers_mut().insert(API_KEY, token(caller));
    let address = SocketAddr::from(([10, 0, (caller >> 8) as u8, caller as u8], 40_000));
    request.extensions_mut().insert(ConnectInfo(address));
    request
}
