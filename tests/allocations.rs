//! What the hot paths allocate, and what the memory store really holds.

#[path = "../benches/common/timing.rs"]
#[expect(dead_code)]
mod timing;
#[path = "../benches/common/traffic.rs"]
#[expect(dead_code)]
mod traffic;

use std::time::Duration;

use allocation_counter::{AllocationInfo, measure};
use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use tower::{Layer, service_fn};
use tower_steady::rate_limit::server::{self, LimitHeaders, When};
use tower_steady::store::MemoryStore;
use tower_steady::{
    Body, Caller, ClientStack, IdempotencyLayer, Limit, ManualClock, Quota, RateLimitLayer,
    RetryLayer, RetryPolicy, ServerStack, TimeoutLayer,
};

use self::timing::{Target, send};
use self::traffic::{Prompt, create, get, hesitant, outgoing, payload, post};

const REQUESTS: u64 = 3_000;

/// Sends the requests with these `numbers`, each of which must be answered with `status`.
fn cost<B>(
    service: &mut impl Target<B>,
    numbers: std::ops::Range<u64>,
    request: impl Fn(u64) -> Request<B>,
    status: u16,
) -> AllocationInfo {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let mut all = std::pin::pin!(async {
        for number in numbers {
            assert_eq!(send(service, request(number)).await, status);
        }
    });
    // The runtime makes its own waker on first use.
    runtime.block_on(tokio::task::yield_now());
    measure(|| runtime.block_on(all.as_mut()))
}

/// The allocations of [`REQUESTS`] requests, once as many have warmed the service up.
fn count<B>(mut service: impl Target<B>, request: impl Fn(u64) -> Request<B>, status: u16) -> u64 {
    cost(&mut service, 0..REQUESTS, &request, status);
    cost(&mut service, REQUESTS..2 * REQUESTS, &request, status).count_total
}

fn caller() -> Caller {
    Caller::header("x-api-key")
}

fn limits(quota: Quota, clock: &ManualClock) -> server::RateLimitBuilder {
    RateLimitLayer::server(caller()).limit(Limit::new("api", quota)).clock(clock.clone())
}

/// One caller's requests, `pause` apart.
fn every(pause: Duration, clock: &ManualClock) -> impl Fn(u64) -> Request<axum::body::Body> {
    move |_| {
        clock.advance(pause);
        get(0)
    }
}

#[test]
fn an_allowed_request_allocates_nothing_in_the_rate_limit() {
    let (clock, usual) = (ManualClock::new(), Quota::per_minute(600));
    let request = every(Duration::from_millis(200), &clock);
    let bare = count(Prompt, &request, 200);
    let ietf = LimitHeaders::none().ietf(When::Always);
    for builder in [
        limits(usual, &clock),
        limits(Quota::per_hour(9_000).fixed(), &clock),
        // Slower than the requests, or the caller would be forgotten between them.
        limits(Quota::per_minute(290).smooth(1_000), &clock),
        limits(Quota::per_minute(1_000_000), &clock),
        limits(usual, &clock).headers(ietf),
        limits(usual, &clock).headers(LimitHeaders::none().per_limit(When::Always)),
        // The test's requests span less than the hour for which the plan is remembered.
        limits(usual, &clock)
            .store(MemoryStore::builder().clock(clock.clone()).build().unwrap())
            .limit(Limit::by_plan("month"))
            .remember_plans(Duration::from_hours(1))
            .plans(async |_| {
                let quota = Quota::per(1 << 40, tower_steady::Period::MONTH.in_zone("Asia/Tokyo")?);
                Ok::<_, tower_steady::ConfigError>(
                    tower_steady::Plan::new("pro").quota("month", quota),
                )
            }),
        limits(usual, &clock)
            .limit(Limit::new("total", usual).per(Caller::everyone()))
            .route("GET /orders", [Limit::new("orders", usual)]),
    ] {
        assert_eq!(count(builder.build().unwrap().layer(Prompt), &request, 200), bare);
    }
}

#[test]
fn a_timeout_allocates_nothing_even_when_it_arms_its_timer() {
    let layer = TimeoutLayer::server().build().unwrap();
    assert_eq!(count(layer.layer(Prompt), get, 200), count(Prompt, get, 200));
    let pending = service_fn(hesitant);
    assert_eq!(count(layer.layer(service_fn(hesitant)), get, 200), count(pending, get, 200));
}

#[test]
fn a_get_allocates_nothing_in_the_server_stack() {
    let clock = ManualClock::new();
    let request = every(Duration::from_millis(200), &clock);
    let stack = ServerStack::builder(caller())
        .store(tower_steady::store::MemoryStore::builder().clock(clock.clone()).build().unwrap())
        .limit(Limit::new("api", Quota::per_minute(600)));
    let service = stack.clock(clock.clone()).build().unwrap().layer(Prompt);
    assert_eq!(count(service, &request, 200), count(Prompt, &request, 200));
}

#[cfg(feature = "axum")]
#[test]
fn axum_gets_the_body_of_a_request_with_no_key_back_as_it_was() {
    let app = || axum::Router::new().fallback(async || ());
    let stack = ServerStack::builder(caller()).store(MemoryStore::new()).build().unwrap();
    let request = |_| get(0).map(|_| axum::body::Body::from("a body"));
    let any_layer =
        count(app().layer(tower::layer::layer_fn(|it| it)).with_state(()), request, 200);
    // axum boxes the response's body, whose type is ours.
    assert_eq!(count(app().layer(stack).with_state(()), request, 200), any_layer + REQUESTS);
}

#[test]
fn a_refusal_allocates_only_for_its_extension() {
    let service = limits(Quota::per_minute(0), &ManualClock::new()).build().unwrap().layer(Prompt);
    let for_labels = u64::from(cfg!(feature = "metrics"));
    let added = count(service, |_| get(0), 429) - count(Prompt, get, 200);
    assert_eq!(added, (3 + for_labels) * REQUESTS);
}

#[test]
fn a_first_attempt_allocates_for_its_call_its_future_and_its_headers() {
    let body = payload(1024);
    let request = |number| outgoing(number, &body);
    let (stack, retry) = (ClientStack::builder().build().unwrap(), RetryLayer::client().build());
    let (retry, bare) = (retry.unwrap(), count(Prompt, request, 200));
    assert_eq!(count(retry.layer(Prompt), request, 200) - bare, 3 * REQUESTS);
    // Each request has a new credential, and forgetting old ones allocates now and then.
    let added = count(stack.layer(Prompt), request, 200) - bare;
    assert!(added <= 3 * REQUESTS + 20, "{added} for {REQUESTS} calls");
    // Two more watch whether a transport that can fail has sent the request.
    let fallible = tower::ServiceExt::<Request<Body>>::map_err(Prompt, tower::BoxError::from);
    assert_eq!(count(retry.layer(fallible), request, 200) - bare, 5 * REQUESTS);
}

/// The bytes that each of many calls holds, once the first has been told to wait for a minute.
fn while_waiting<F: Future + Unpin>(call: impl Fn() -> F) -> i64 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(call());
    let (_entered, mut calls) = (runtime.enter(), Vec::with_capacity(1_000));
    let held = measure(|| {
        for _ in 0..1_000 {
            let mut call = call();
            assert!(futures_util::FutureExt::now_or_never(&mut call).is_none());
            calls.push(call);
        }
    });
    held.bytes_current / 1_000
}

#[test]
fn a_waiting_call_takes_at_most_2_kib() {
    let refusal = |_| {
        let response = http::Response::builder().status(429).header("retry-after", "60");
        std::future::ready(response.body(Body::empty()))
    };
    let stack = ClientStack::builder().retry(|it| it.policy(RetryPolicy::new().max_retries(0)));
    let limited = stack.clone().limit(Limit::new("api", Quota::per_minute(600)));
    for stack in [stack, limited] {
        let client = stack.build().unwrap().wrap(service_fn(refusal));
        let request = || Request::get(http::Uri::from_static("http://api/")).body(Body::empty());
        let bytes = while_waiting(|| client.send(request().unwrap()));
        assert!(bytes <= 2048, "{bytes} bytes a call");
    }
}

#[cfg(feature = "reqwest")]
#[test]
fn a_waiting_call_through_reqwest_takes_at_most_2_kib() {
    use reqwest_middleware::{ClientBuilder, Next};

    struct Refuse;

    #[async_trait::async_trait]
    impl reqwest_middleware::Middleware for Refuse {
        async fn handle(
            &self,
            _: reqwest::Request,
            _: &mut http::Extensions,
            _: Next<'_>,
        ) -> reqwest_middleware::Result<reqwest::Response> {
            let response = http::Response::builder().status(429).header("retry-after", "60");
            Ok(response.body("").unwrap().into())
        }
    }

    let stack = ClientStack::builder().retry(|it| it.policy(RetryPolicy::new().max_retries(0)));
    let client = ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap());
    let client = client.with(stack.build().unwrap()).with(Refuse).build();
    let send = || client.get("http://127.0.0.1/").send();
    let bytes = while_waiting(|| Box::pin(send())) - size_of_val(&send()) as i64;
    assert!(bytes <= 2048, "{bytes} bytes a call, besides reqwest's own future");
}

#[test]
fn a_keyed_request_allocates_a_few_times() {
    let body = payload(1024);
    let bare = count(service_fn(create), |_| post::<Full<Bytes>>(0, 0, &body), 201);
    // Three of a first request's are for the extension that hands `Work` to the handler.
    for (step, most) in [(1, 9), (0, 2)] {
        let service = IdempotencyLayer::server(caller())
            .store(tower_steady::store::MemoryStore::new())
            .build()
            .unwrap()
            .layer(service_fn(create));
        let count = count(service, |number| post::<Full<Bytes>>(0, number * step, &body), 201);
        assert!(count - bare <= most * REQUESTS, "{} a request", (count - bare) / REQUESTS);
    }
}

#[test]
fn a_window_takes_a_few_bytes_for_each_request() {
    for (callers, requests, most) in [(50_000, 1, 64), (50_000, 4, 144), (200, 600, 3 * 1024)] {
        let clock = ManualClock::new();
        let mut service = limits(Quota::per_minute(600), &clock).build().unwrap().layer(Prompt);
        let request = |number| {
            clock.advance(Duration::from_secs(59) / (callers * requests) as u32);
            get(number % callers)
        };
        let bytes = cost(&mut service, 0..requests * callers, request, 200).bytes_current as u64;
        assert!(bytes <= most * callers, "{} bytes for {requests} requests", bytes / callers);
    }
}

#[test]
fn a_limit_of_a_million_takes_kilobytes() {
    let clock = ManualClock::new();
    let mut service = limits(Quota::per_minute(1_000_000), &clock).build().unwrap().layer(Prompt);
    let info = cost(&mut service, 0..50_000, every(Duration::from_millis(2), &clock), 200);
    assert!(info.bytes_current < 80 * 1024, "{info:?}");
}

#[test]
fn a_stored_response_takes_at_most_320_bytes_beyond_its_body() {
    const RECORDS: u64 = 20_000;
    let body = payload(1024);
    let mut service = IdempotencyLayer::server(caller())
        .store(tower_steady::store::MemoryStore::new())
        .build()
        .unwrap()
        .layer(service_fn(create));
    let info = cost(&mut service, 0..RECORDS, |key| post::<Full<Bytes>>(0, key, &body), 201);
    assert!(info.bytes_current <= (1024 + 320) * RECORDS as i64, "{info:?}");
}

#[test]
fn one_off_callers_stay_under_the_cap_and_give_their_memory_back() {
    const CAP: usize = 2 << 20;
    let clock = ManualClock::new();
    let store = MemoryStore::builder().clock(clock.clone()).max_limit_bytes(CAP).build().unwrap();
    let builder = limits(Quota::per_minute(600), &clock).store(store);
    let mut service = builder.build().unwrap().layer(Prompt);
    let flood = cost(&mut service, 0..150_000, get, 200);
    assert!((CAP as u64 / 2..CAP as u64).contains(&flood.bytes_max), "{flood:?}");

    clock.advance(Duration::from_mins(2));
    let kept = flood.bytes_current + cost(&mut service, 0..500, |_| get(0), 200).bytes_current;
    assert!(kept < CAP as i64 / 10, "{kept} bytes are still held");
}
