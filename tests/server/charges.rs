//! What a handler takes, reserves and records, and how that is settled.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, stream};
use http::request::Parts;
use tower::ServiceExt;
use tower_steady::rate_limit::Outage;
use tower_steady::rate_limit::server::{LimitHeaders, When};
use tower_steady::stack::server::ServerStackBuilder;
use tower_steady::*;

use crate::support::*;

/// Does what the words of the `script` header say, and adds what it has to pay for to `owed`.
fn serve(rig: &Rig, stack: ServerStackBuilder, owed: &Arc<AtomicU64>) -> (ServerStack, Router) {
    let state = (rig.clone(), owed.clone());
    let handler = async move |request: Parts| {
        let charges = request.extensions.get::<Charges>().unwrap().clone();
        let (rig, owed) = state.clone();
        let deliver = Arc::new({
            let charges = charges.clone();
            move |units| {
                owed.fetch_add(units, SeqCst);
                charges.record("tokens", units).unwrap();
            }
        });
        let mut body = Body::empty();
        for word in request.headers["script"].to_str().unwrap().split(' ') {
            let (verb, units) = word.split_once('=').unwrap();
            let (units, deliver, rig) = (units.parse().unwrap(), deliver.clone(), rig.clone());
            match verb {
                "sleep" => rig.sleep(millis(units)).await,
                "record" => deliver(units),
                "settle" => charges.settle().await,
                "reserve" => _ = charges.reserve("tokens", units).await?,
                "spawn" => drop(tokio::spawn(async move {
                    rig.sleep(millis(50)).await;
                    deliver(units);
                })),
                "stream" => {
                    body = Body::from_stream(stream::iter(0..units).then(move |_| {
                        let (rig, deliver) = (rig.clone(), deliver.clone());
                        async move {
                            rig.sleep(millis(10)).await;
                            deliver(1);
                            Ok::<_, Infallible>("x")
                        }
                    }));
                }
                limit => _ = charges.take(limit, units).await?,
            }
        }
        Ok::<_, Response>(body)
    };
    let steady = stack.build().unwrap();
    (steady.clone(), Router::new().fallback(handler).layer(steady))
}

fn tokens(quota: Quota) -> Limit {
    Limit::new("tokens", quota).metered()
}

/// Requests overlap, repeat their keys, and hang up at any point.
#[tokio::test(start_paused = true)]
async fn usage_equals_what_was_delivered() {
    for seed in 0..120 {
        let (rig, rng, owed) =
            (Rig::default(), &mut fastrand::Rng::with_seed(seed), Arc::default());
        let hour = Quota::per_hour(rng.u64(50..600));
        let quota = [hour, hour.fixed(), Quota::per(hour.units(), Period::DAY)][seed as usize % 3];
        let stack = if seed % 4 == 0 { rig.stack() } else { rig.stack().store(Remote::new(&rig)) };
        let (steady, app) =
            serve(&rig, stack.limit(tokens(quota)).limit(Limit::in_flight("streams", 4)), &owed);
        let mut running = Vec::new();
        for _ in 0..25 {
            let verbs = ["reserve", "reserve", "record", "sleep", "settle", "spawn", "stream"];
            let words = (0..rng.usize(1..5))
                .map(|_| format!("{}={}", rng.choice(verbs).unwrap(), rng.u64(..20)));
            let request = call("POST /").script(&Vec::from_iter(words).join(" "));
            let request = if rng.bool() { request.key(rng.u8(..6).to_string()) } else { request };
            if rng.u8(..3) == 0 {
                let mut call = Box::pin(app.clone().oneshot(request.0));
                for _ in 0..rng.u8(..12) {
                    if (&mut call).now_or_never().is_some() {
                        break;
                    }
                    tokio::task::yield_now().await;
                }
            } else {
                running.push(request.start(&app));
            }
            rig.pass(millis(rng.u64(..40))).await;
            running.get(rng.usize(..40)).inspect(|task| task.abort());
        }
        rig.pass(secs(2)).await;
        steady.drain().await;
        let usage = steady.rate_limit().usage("me.1").await.unwrap();
        let used = Vec::from_iter(usage.limits().map(|(.., standing)| standing.used));
        assert_eq!(used, [0, owed.load(SeqCst)], "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_replay_that_is_abandoned_halfway_costs_nothing() {
    let rig = Rig::default();
    let stack =
        rig.stack().store(Remote::new(&rig)).limit(tokens(Quota::per_hour(9000)).cost(|_| 500));
    let (steady, app) = serve(&rig, stack, &Arc::default());
    keyed("record=20").to(&app).await;
    for polls in 0..12 {
        let mut call = Box::pin(app.clone().oneshot(keyed("record=20").0));
        for _ in 0..polls {
            if (&mut call).now_or_never().is_some() {
                break;
            }
            tokio::task::yield_now().await;
        }
        drop(call);
        idle().await;
        let usage = steady.rate_limit().usage("me.1").await.unwrap();
        assert_eq!(usage.standing("tokens").unwrap().used, 20, "after {polls} polls");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_in_the_handler_looks_like_the_layers_own_and_frees_its_key() {
    let rig = Rig::default();
    let render = |refusal: &Refusal| {
        refusal.json(format_args!(
            "{:?}",
            (refusal.limit(), refusal.quota().map(|it| it.units()), refusal.remaining())
        ))
    };
    let stack = rig.stack().renderer(Renderer::new(render)).limit(tokens(Quota::per_minute(100)));
    let (_, app) = serve(&rig, stack, &Arc::default());
    assert_eq!(call("POST /").script("tokens=30 tokens=40").to(&app).await.remaining(), 30);
    let refused = keyed("reserve=31").to(&app).await;
    assert_eq!(refused.body, r#"(Some("tokens"), Some(100), Some(30))"#);
    assert_eq!((refused.status, refused.number("retry-after"), refused.remaining()), (429, 60, 30));
    rig.pass(secs(60)).await;
    assert_eq!(keyed("reserve=31").to(&app).await.remaining(), 100);
    assert_eq!(call("POST /").script("tokns=1").to(&app).await.gist(), "500 limit_not_metered");
}

#[tokio::test(start_paused = true)]
async fn each_limit_has_headers_of_its_own() {
    let rig = Rig::default();
    let limits = [
        Limit::new("Requests", Quota::per_minute(60)),
        Limit::new("trial", Quota::per_minute(1)).shadow(),
        tokens(Quota::per(5 << 32, Period::DAY)),
        Limit::in_flight("gpu:streams", 2),
    ];
    let headers = LimitHeaders::none().per_limit(When::Always);
    let (steady, app) = serve(
        &rig,
        rig.stack().rate_limit(|it| it.route("/", limits).headers(headers)),
        &Arc::default(),
    );
    rig.pass(millis(500)).await;
    let reply = call("GET /").script("reserve=90 record=16").to(&app).await;
    let sent = || reply.headers.iter().filter(|(name, _)| name.as_str().starts_with("x-ratelimit"));
    assert!(sent().all(|(name, _)| steady.rate_limit().header_names().contains(name)));
    assert_eq!(
        Vec::from_iter(sent().map(|(name, value)| format!(
            "{}: {}",
            &name.as_str()[12..],
            value.to_str().unwrap()
        ))),
        [
            "limit-requests: 60",
            "remaining-requests: 59",
            "reset-requests: 1m",
            "limit-tokens: 21474836480",
            "remaining-tokens: 21474836464",
            "reset-tokens: 15h59m59.5s",
            "limit-gpu-streams: 2",
            "remaining-gpu-streams: 1",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn each_limit_has_its_own_outage_policy() {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let limit = |name, outage| Limit::new(name, Quota::per_minute(1)).outage(outage);
    let roomy = Limit::new("roomy", Quota::per_minute(3));
    let app = rig.app(rig.stack().store(store.clone()).rate_limit(|limits| {
        limits
            .route("/closed", [limit("closed", Outage::Closed), roomy.clone()])
            .route("/open", [limit("open", Outage::Open)])
            .route("/mixed", [limit("open", Outage::Open), roomy])
    }));
    store.set(Fault::Refuses);
    assert_eq!(call("GET /closed").to(&app).await.gist(), "503 store_unavailable");
    assert_eq!(admitted(&app, 5, |_| call("GET /open")).await, 5);
    assert_eq!(admitted(&app, 5, |_| call("GET /mixed")).await, 3);
}

fn monthly(rig: &Rig) -> (Router, rate_limit::server::Meter) {
    let limit = tokens(Quota::per(100, Period::MONTH));
    let (steady, app) = serve(rig, rig.stack().limit(limit.clone()), &Arc::default());
    (app, steady.rate_limit().meter(limit, "me.1").unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_streams_headers_leave_out_its_own_unused_reserve() {
    let rig = Rig::default();
    let (app, meter) = monthly(&rig);
    let streaming = call("GET /").script("reserve=100 record=2 stream=3").start(&app);
    idle().await;
    assert_eq!(meter.read().await.unwrap().remaining, 0);
    rig.pass(secs(5)).await;
    assert_eq!(streaming.await.unwrap().remaining(), 98);
    assert_eq!(meter.read().await.unwrap().remaining, 95);
}

#[tokio::test(start_paused = true)]
async fn paying_as_it_goes_keeps_the_reserve() {
    for (recorded, midway) in [(1, 80), (90, 90)] {
        let rig = Rig::default();
        let (app, meter) = monthly(&rig);
        let script = format!("reserve=80 record={recorded} settle=0 sleep=1000");
        let session = call("GET /").script(&script).start(&app);
        idle().await;
        assert_eq!(meter.read().await.unwrap().used, midway);
        rig.pass(secs(2)).await;
        session.await.unwrap();
        assert_eq!(meter.read().await.unwrap().used, recorded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_counts_a_grant_in_its_quota_and_says_that_units_are_left() {
    let (app, meter) = monthly(&Rig::default());
    meter.grant(50).await.unwrap();
    meter.spend(90).await.unwrap();
    let refused = call("GET /").script("reserve=70").to(&app).await;
    let body = refused.json();
    assert_eq!((refused.number("x-ratelimit-limit"), refused.remaining()), (150, 60));
    assert_eq!((body["quota"].as_u64(), body["remaining"].as_u64()), (Some(150), Some(60)));
    assert_eq!(body["detail"], "The request costs more than is left of the rate limit.");
}
