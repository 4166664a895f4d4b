//! What each layer adds to a bare service, and what its unavoidable parts cost.
//!
//! `cargo bench --bench layers [NAME]`. It builds with tokio's `test-util`, which slows the clock a
//! little, so the comparisons with peers are in `benches/versus`.

#[path = "common/timing.rs"]
mod timing;
#[path = "common/traffic.rs"]
mod traffic;

use std::hint::black_box;
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response};
use http_body_util::Full;
use tower::util::{MapRequest, MapResponse};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::rate_limit::server::{LimitHeaders, When};
use tower_steady::store::MemoryStore;
use tower_steady::{
    Body as Wrapped, Caller, ClientStack, IdempotencyLayer, Limit, Quota, RateLimitLayer,
    RetryLayer, ServerStack, Store, TimeoutLayer,
};
use twox_hash::XxHash3_128;

use self::timing::{Side, Target, in_task, is_wanted, median, overhead, renewed, rounds, side};
use self::traffic::{API_KEY, Prompt, create, get, hesitant, outgoing, payload, post, router};

const VAST: Quota = Quota::per_minute(1_000_000_000);

fn main() {
    println!("{:<28}{:>10}{:>10}", "", "bare ns", "added ns");
    in_task(async {
        server().await;
        client().await;
        floors().await;
    });
}

async fn row(name: &str, mut sides: [Side; 2]) {
    if is_wanted(name) {
        let times = rounds(&mut sides, 31, 5_000).await;
        let (bare, added) = (median(times[0].iter().copied()), overhead(&times[1], &times[0]));
        println!("{name:<28}{bare:>10.0}{added:>10.0}");
    }
}

fn caller() -> Caller {
    Caller::header("x-api-key")
}

fn one_caller(service: impl Target<Body>, status: u16) -> [Side; 2] {
    [side(Prompt, |_| get(0), 200), side(service, |_| get(0), status)]
}

async fn server() {
    let limited = |quota, headers| {
        let builder = RateLimitLayer::server(caller()).limit(Limit::new("api", quota));
        builder.headers(headers).build().unwrap().layer(Prompt)
    };
    let (usual, none) = (LimitHeaders::default(), LimitHeaders::none());
    for (name, quota, headers, status) in [
        ("limit-sliding", VAST, usual, 200),
        ("limit-fixed", VAST.fixed(), usual, 200),
        ("limit-smooth", VAST.smooth(1_000_000), usual, 200),
        ("limit-no-headers", VAST, none, 200),
        ("limit-ietf-fields", VAST, none.ietf(When::Always), 200),
        ("limit-refused", Quota::per_minute(0), usual, 429),
    ] {
        row(name, one_caller(limited(quota, headers), status)).await;
    }

    let timeout = TimeoutLayer::server().build().unwrap();
    row("timeout-ready", one_caller(timeout.layer(Prompt), 200)).await;
    let pending = side(timeout.layer(service_fn(hesitant)), get, 200);
    row("timeout-pending", [side(service_fn(hesitant), get, 200), pending]).await;

    let keys = || IdempotencyLayer::server(caller()).build().unwrap();
    row("key-absent", one_caller(keys().layer(Prompt), 200)).await;
    for (name, step) in [("key-first", 1), ("key-replay", 0)] {
        let body = payload(1024);
        let request = move |number| -> Request<Full<Bytes>> { post(0, number * step, &body) };
        let keyed = renewed(move || keys().layer(service_fn(create)), request.clone(), 201);
        row(name, [side(service_fn(create), request, 201), keyed]).await;
    }

    row("retry-server", one_caller(RetryLayer::server().build().unwrap().layer(Prompt), 200)).await;
    let stack = ServerStack::builder(caller()).limit(Limit::new("api", VAST)).build().unwrap();
    let apps = [router(), router().layer(stack)];
    row("server-stack", apps.map(|app| side(app.with_state::<()>(()), |_| get(0), 200))).await;
}

async fn client() {
    fn call(service: impl Target<Full<Bytes>>) -> [Side; 2] {
        let body = payload(1024);
        let request = move |number| outgoing(number, &body);
        [side(Prompt, request.clone(), 200), side(service, request, 200)]
    }
    let paced = RateLimitLayer::client().caller(Caller::everyone());
    let declared = paced.clone().limit(Limit::new("api", VAST));
    let stack = ClientStack::builder().rate_limit(|pacing| pacing.caller(Caller::everyone()));
    row("client-retry", call(RetryLayer::client().build().unwrap().layer(Prompt))).await;
    row("client-timeout", call(TimeoutLayer::client().build().unwrap().layer(Prompt))).await;
    let keys = IdempotencyLayer::client().keys("PUT").build().unwrap();
    row("client-key", call(keys.layer(Prompt))).await;
    row("client-pacing", call(paced.build().unwrap().layer(Prompt))).await;
    row("client-pacing-declared", call(declared.build().unwrap().layer(Prompt))).await;
    row("client-stack", call(stack.build().unwrap().layer(Prompt))).await;
}

/// One piece of a layer's work, with nothing around it.
async fn floors() {
    fn before(work: impl Fn(&Request<Body>) + Send + 'static) -> [Side; 2] {
        one_caller(MapRequest::new(Prompt, move |request| (work(&request), request).1), 200)
    }
    fn after(work: impl Fn(&mut Response<Body>) + Clone + Send + 'static) -> [Side; 2] {
        one_caller(
            MapResponse::new(Prompt, move |mut response| (work(&mut response), response).1),
            200,
        )
    }
    let (store, large) = (MemoryStore::new(), payload(64 * 1024));
    row("floor-clock", before(|_| _ = black_box(Instant::now()))).await;
    let digest = move |request: &Request<Body>| {
        black_box(store.digest(&[request.headers()[API_KEY].as_bytes()]));
    };
    row("floor-caller-digest", before(digest)).await;
    row("floor-hash-64k", before(move |_| _ = black_box(XxHash3_128::oneshot(&large)))).await;
    let headers = |response: &mut Response<Body>| {
        const NAMES: [HeaderName; 2] = [
            HeaderName::from_static("x-ratelimit-limit"),
            HeaderName::from_static("x-ratelimit-remaining"),
        ];
        for name in NAMES {
            response.headers_mut().insert(name, const { HeaderValue::from_static("600") });
        }
    };
    row("floor-two-headers", after(headers)).await;
    row("floor-extension", after(|response| _ = response.extensions_mut().insert(1u64))).await;
    let wrapping = MapRequest::new(Prompt, |request: Request<Body>| request.map(Wrapped::new));
    let wrapping =
        MapResponse::new(wrapping, |response: Response<Body>| response.map(Wrapped::new));
    row("floor-wrapped-bodies", one_caller(wrapping, 200)).await;
    let timed = service_fn(|request: Request<Body>| async {
        tokio::time::timeout(Duration::from_secs(30), service_fn(hesitant).oneshot(request))
            .await
            .unwrap()
    });
    row("floor-timer", [side(service_fn(hesitant), get, 200), side(timed, get, 200)]).await;
}
