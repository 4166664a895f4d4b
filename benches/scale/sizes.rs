//! Routes, limits, bodies, waiters and expiry, with no network but the store's.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, yield_now};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::rate_limit::Outage;
use tower_steady::store::MemoryStore;
use tower_steady::{
    Caller, ClientStack, IdempotencyLayer, KeyPolicy, Limit, ManualClock, Quota, RateLimitLayer,
    ServerStack,
};

use crate::servers::Postgres;
use crate::timing::{Target, is_wanted, send};
use crate::traffic::{Prompt, create, get, json, payload, post};
use crate::{Shared, fresh, grow, mean};

pub const VAST: Quota = Quota::per_minute(1_000_000_000);
const BODIES: [u64; 3] = [100, 100 << 10, 10 << 20];

pub fn caller() -> Caller {
    Caller::header("x-api-key")
}

pub async fn in_process() {
    let paths = |nth| format!("GET /things{nth}/{{id}}");
    grow("routes-build", "routes", &[1, 1_000, 10_000], async |routes| {
        mean(async || drop(routed(routes, paths))).await
    })
    .await;
    grow("routes-by-path", "routes", &[1, 1_000], async |routes| {
        each_get(routed(routes, paths), &format!("/things{}/17", routes - 1)).await
    })
    .await;
    grow("routes-by-query", "routes", &[1, 1_000], async |routes| {
        let service = routed(routes, |nth| format!("/search?feature=f{nth}"));
        each_get(service, &format!("/search?q=acme&feature=f{}", routes - 1)).await
    })
    .await;
    grow("path-length", "segments", &[10, 10_000], async |segments| {
        each_get(routed(1_000, paths), &"/%61".repeat(segments as usize)).await
    })
    .await;
    grow("retry-recording", "bytes", &BODIES, async |size| {
        let mut client = ClientStack::builder().build().unwrap().layer(service_fn(create));
        let body = payload(size as usize);
        mean(async || assert_eq!(send(&mut client, get(0).map(|_| pieces(&body))).await, 201)).await
    })
    .await;
    grow("paced-waiters", "waiters", &[1_000, 10_000], paced_waiters).await;
    grow("expiry", "records", &[10_000, 1_000_000], expiry).await;
}

pub async fn on_store(name: &str, store: &Shared) {
    let keys = || {
        IdempotencyLayer::server(caller())
            .store(store.clone())
            .store_timeout(Duration::from_secs(30))
    };
    grow(&format!("limits-{name}"), "limits", &[1, 10], async |limits| {
        let builder = RateLimitLayer::server(caller()).store(store.clone()).outage(Outage::Closed);
        let limits = (0..limits).map(|nth| Limit::new(format!("limit-{nth}"), VAST));
        let mut service = limits
            .fold(builder, |builder, limit| builder.limit(limit))
            .build()
            .unwrap()
            .layer(Prompt);
        let caller = fresh();
        mean(async || assert_eq!(send(&mut service, get(caller)).await, 200)).await
    })
    .await;
    for (what, step) in [("first", 1), ("replay", 0)] {
        grow(&format!("key-{what}-{name}"), "bytes", &BODIES, async |size| {
            let mut service = keys().build().unwrap().layer(service_fn(create));
            let (caller, body) = (fresh(), payload(size as usize));
            let request = || -> Request<Full<Bytes>> { post(caller, fresh() * step, &body) };
            mean(async || assert_eq!(send(&mut service, request()).await, 201)).await
        })
        .await;
    }
    grow(&format!("key-streamed-{name}"), "bytes", &BODIES, async |size| {
        let (caller, body) = (fresh(), payload(size as usize));
        let request = || post::<Body>(caller, fresh(), &body).map(|_| pieces(&body));
        let reply = body.clone();
        let handler = service_fn(move |_| {
            std::future::ready(Ok::<_, Infallible>(json(StatusCode::CREATED, pieces(&reply))))
        });
        let mut service = keys().build().unwrap().layer(handler);
        mean(async || assert_eq!(send(&mut service, request()).await, 201)).await
    })
    .await;
    grow(&format!("duplicates-{name}"), "waiters", &[100, 10_000], async |waiters| {
        let builder = keys().policy(KeyPolicy::optional().wait_for_first()).max_waiters(10_000);
        duplicates(builder.build().unwrap(), waiters).await
    })
    .await;
}

/// A body of unknown length, in frames of 1 KiB.
pub fn pieces(data: &Bytes) -> Body {
    let (data, starts) = (data.clone(), (0..data.len()).step_by(1024));
    let piece = move |at: usize| Ok::<_, Infallible>(data.slice(at..data.len().min(at + 1024)));
    Body::from_stream(futures_util::stream::iter(starts.map(piece)))
}

/// A stack in which all three layers have each of the routes.
fn routed(routes: u64, pattern: fn(u64) -> String) -> impl Target<Body> {
    let add = |stack: tower_steady::stack::server::ServerStackBuilder, nth| {
        let limit = Limit::new(format!("limit-{nth}"), VAST);
        stack
            .rate_limit(|limits| limits.route(pattern(nth), [limit]))
            .timeout(|timeouts| timeouts.route(pattern(nth), Duration::from_secs(5)))
            .idempotency(|keys| keys.route(pattern(nth), KeyPolicy::optional()))
    };
    (0..routes)
        .fold(ServerStack::builder(caller()).store(tower_steady::store::MemoryStore::new()), add)
        .build()
        .unwrap()
        .layer(Prompt)
}

async fn each_get(mut service: impl Target<Body>, uri: &str) -> Duration {
    let uri: Uri = uri.parse().unwrap();
    mean(async || {
        let mut request = get(0);
        request.uri_mut().clone_from(&uri);
        assert_eq!(send(&mut service, request).await, 200);
    })
    .await
}

/// The processor's time for calls that all arrive at once and may go at ten a second.
async fn paced_waiters(waiters: u64) -> Duration {
    let stack = ClientStack::builder().limit(Limit::new("api", Quota::per_second(10)));
    let (client, start) = (stack.build().unwrap().layer(Prompt), Instant::now());
    tokio::time::pause();
    let calls: JoinSet<_> = (0..waiters).map(|_| client.clone().oneshot(get(0))).collect();
    assert!(calls.join_all().await.iter().all(Result::is_ok));
    tokio::time::resume();
    start.elapsed()
}

/// One request runs, and the rest queue behind it until it is let go.
async fn duplicates(layer: IdempotencyLayer, waiters: u64) -> Duration {
    let (gate, caller, body) = (Arc::new(Semaphore::new(0)), fresh(), payload(100));
    let held = gate.clone();
    let service = layer.layer(service_fn(move |request| {
        let held = held.clone();
        async move {
            held.acquire().await.unwrap().forget();
            create(request).await
        }
    }));
    let start = Instant::now();
    let call = |_| service.clone().oneshot(post::<Full<Bytes>>(caller, 0, &body));
    let calls: JoinSet<_> = (0..=waiters).map(call).collect();
    for _ in 0..=waiters {
        yield_now().await;
    }
    // A second run would wait for ever.
    gate.add_permits(1);
    for response in calls.join_all().await {
        let response = response.unwrap();
        assert_eq!(response.status(), 201);
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes().len(), body.len());
    }
    start.elapsed()
}

/// The time that the requests after a mass expiry spend, until all its memory is back.
async fn expiry(records: u64) -> Duration {
    let (clock, body) = (ManualClock::new(), payload(100));
    let store = MemoryStore::builder().clock(clock.clone()).build().unwrap();
    let layer = IdempotencyLayer::server(caller()).store(store.clone()).build().unwrap();
    let mut service = layer.layer(service_fn(create));
    for number in 0..records {
        assert_eq!(
            send(&mut service, post::<Full<Bytes>>(number % 1000, number, &body)).await,
            201
        );
    }
    clock.advance(Duration::from_hours(25));
    let start = Instant::now();
    while store.used_bytes() > 0 {
        layer.inspect("nobody", "nothing").await.unwrap();
    }
    start.elapsed()
}

/// A first keyed request while PostgreSQL has this many expired rows to sweep.
pub async fn expired_rows(postgres: &Postgres, store: &Shared) {
    let name = "expired-rows-postgres";
    let layer = IdempotencyLayer::server(caller()).store(store.clone()).build().unwrap();
    let (mut service, body) = (layer.layer(service_fn(create)), payload(100));
    for rows in [1, 1_000_000].into_iter().filter(|_| is_wanted(name)) {
        // As a replica it skips the trigger, which would take a minute.
        let fill = format!(
            "SET session_replication_role = replica;
             INSERT INTO tower_steady_records
             SELECT decode(md5((n % 1000)::text), 'hex'), uuid_send(gen_random_uuid()),
                    1, 'done', 0, '', now(), now(), 0
             FROM generate_series(1, {rows}) AS n"
        );
        postgres.ask(&fill).await;
        grow(name, "rows", &[rows], async |_| {
            let request = || post::<Full<Bytes>>(0, fresh(), &body);
            mean(async || assert_eq!(send(&mut service, request()).await, 201)).await
        })
        .await;
    }
}
