//! What is counted, and what is refused.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tower::ServiceExt;
use tower_steady::store::{Action, Charge, Id};
use tower_steady::*;

use crate::support::*;

fn api(quota: Quota) -> Limit {
    Limit::new("api", quota)
}

fn shapes(units: u64, window: Duration) -> [Quota; 3] {
    let quota = Quota::new(units, window);
    [quota, quota.fixed(), quota.smooth(units)]
}

fn costed(limit: Limit) -> Limit {
    limit.cost(|request| {
        request.headers.get("cost").map_or(1, |cost| cost.to_str().unwrap().parse().unwrap())
    })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_hundred_at_one_instant_admit_exactly_the_limit() {
    for quota in shapes(10, secs(60)) {
        let rig = Rig::default();
        let app = rig.app(
            rig.stack()
                .limit(api(quota))
                .limit(Limit::new("all", Quota::per_minute(15)).per(Caller::everyone())),
        );
        assert_eq!(admitted(&app, 100, |_| call("GET /")).await, 10);
        assert_eq!(admitted(&app, 100, |n| call("GET /").from(n.to_string())).await, 5);
    }
}

#[tokio::test(start_paused = true)]
async fn a_sliding_window_does_not_open_at_the_minute() {
    let rig = Rig::default();
    let app = rig.app(rig.stack().limit(api(Quota::per_minute(10))));
    rig.pass(secs(59)).await;
    assert_eq!(admitted(&app, 10, |_| call("GET /")).await, 10);
    rig.pass(secs(2)).await;
    assert_eq!(call("GET /").to(&app).await.gist(), "429 rate_limit_exceeded");
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_is_steadily_over_keeps_getting_the_limit() {
    let rig = Rig::default();
    let app = rig.app(rig.stack().limit(api(Quota::per_minute(10))));
    for _ in 0..120 {
        call("GET /").to(&app).await;
        rig.pass(secs(5)).await;
    }
    assert_eq!(rig.effects(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_window_of_a_second_or_a_year_admits_its_quota_each_time() {
    for window in [secs(1), secs(365 * 86_400)] {
        for quota in shapes(5, window) {
            let rig = Rig::default();
            let app = rig.app(rig.stack().limit(api(quota)));
            for _ in 0..3 {
                assert_eq!(admitted(&app, 8, |_| call("GET /")).await, 5);
                rig.pass(window).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cost_above_the_limit_is_refused_with_no_promise() {
    for quota in shapes(10, secs(60)) {
        let rig = Rig::default();
        let app = rig.app(rig.stack().limit(costed(api(quota))));
        let reply = call("GET /").header("cost", "100").to(&app).await;
        assert_eq!(reply.gist(), "429 cost_exceeds_limit");
        assert_eq!(
            ["retry-after", "x-ratelimit-reset", "x-should-retry"].map(|name| reply.header(name)),
            [None, None, Some("false")]
        );
        assert_eq!(call("GET /").header("cost", "10").to(&app).await.remaining(), 0);
        assert_eq!(call("GET /").header("cost", "0").to(&app).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_of_one_admits_one_and_of_zero_none() {
    for (units, quota) in
        shapes(1, secs(60)).map(|quota| (1, quota)).into_iter().chain([(0, Quota::per_minute(0))])
    {
        let rig = Rig::default();
        assert_eq!(
            admitted(&rig.app(rig.stack().limit(api(quota))), 5, |_| call("GET /")).await,
            units
        );
    }
}

#[tokio::test(start_paused = true)]
async fn limits_count_apart_unless_they_share_a_name() {
    let rig = Rig::default();
    let store = rig.memory().build().unwrap();
    let app = |name| {
        rig.app(rig.stack().store(store.clone()).limit(Limit::new(name, Quota::per_minute(3))))
    };
    let mut counts = Vec::new();
    for name in ["a", "b", "a"] {
        counts.push(admitted(&app(name), 5, |_| call("GET /")).await);
    }
    assert_eq!(counts, [3, 3, 0]);
}

#[tokio::test(start_paused = true)]
async fn paths_of_one_pattern_share_its_limit() {
    let rig = Rig::default();
    let app = rig.app(
        rig.stack()
            .rate_limit(|limits| limits.route("GET /users/{id}", [api(Quota::per_minute(3))])),
    );
    let spellings =
        ["GET /users/1", "GET /users/2", "HEAD /users/3", "GET /users/4/", "GET //users/%35?x"];
    assert_eq!(admitted(&app, 5, |n| call(spellings[n])).await, 3);
    assert_eq!(call("GET /other").to(&app).await.header("x-ratelimit-limit"), None);
}

#[tokio::test(start_paused = true)]
async fn limits_on_one_request_pass_or_fail_together() {
    let rig = Rig::default();
    let stack = rig.stack().limit(api(Quota::per_minute(10)));
    let app = rig.app(stack.rate_limit(|limits| {
        limits.route("/export", [Limit::new("exports", Quota::per_minute(2))])
    }));
    assert_eq!(admitted(&app, 9, |_| call("GET /export")).await, 2);
    assert_eq!(call("GET /export").to(&app).await.json()["limit"], "exports");
    assert_eq!(call("GET /").to(&app).await.remaining(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_quota_changes_while_running_and_keeps_its_count() {
    let (rig, units) = (Rig::default(), Arc::new(AtomicU64::new(10)));
    let current = units.clone();
    let app = rig.app(rig.stack().limit(
        api(Quota::per_minute(10)).plan(move |_| Some(Quota::per_minute(current.load(SeqCst)))),
    ));
    admitted(&app, 8, |_| call("GET /")).await;
    units.store(5, SeqCst);
    let refused = call("GET /").to(&app).await;
    assert_eq!((refused.status, refused.remaining()), (429, 0));
    units.store(20, SeqCst);
    assert_eq!(admitted(&app, 20, |_| call("GET /")).await, 12);
}

#[tokio::test(start_paused = true)]
async fn a_cost_is_settled_after_the_response() {
    let rig = Rig::default();
    let tokens = api(Quota::per_minute(1000))
        .cost(|_| 300)
        .settle(|response| Some(response.status.as_u16().into()));
    let app = rig.app(rig.stack().limit(tokens));
    let mut left = Vec::new();
    for script in ["200", "499", "599", "200"] {
        let reply = call("GET /").script(script).to(&app).await;
        left.push((reply.status, reply.remaining()));
    }
    assert_eq!(left, [(200, 800), (499, 301), (599, 0), (429, 0)]);
}

fn failures(quota: Quota) -> Limit {
    api(quota).settle(|response| Some(u64::from(response.status == 401)))
}

#[tokio::test(start_paused = true)]
async fn only_failed_logins_count_and_concurrent_guesses_cannot_slip_through() {
    let rig = Rig::default();
    let app = rig.app(rig.stack().limit(failures(Quota::per_hour(3))));
    for _ in 0..10 {
        assert_eq!(call("POST /").to(&app).await.remaining(), 3);
    }
    let (guesses, ()) =
        tokio::join!(admitted(&app, 10, |_| call("POST /").script("1s 401")), rig.pass(secs(1)));
    assert_eq!((guesses, call("POST /").to(&app).await.status), (3, 429));
}

#[tokio::test(start_paused = true)]
async fn a_refund_never_crosses_into_the_next_window() {
    for quota in shapes(2, secs(10)) {
        let rig = Rig::default();
        let app = rig.app(rig.stack().limit(failures(quota)));
        let slow = call("POST /").script("11s").start(&app);
        rig.pass(millis(10_500)).await;
        assert_eq!(admitted(&app, 5, |_| call("POST /").script("401")).await, 2);
        rig.pass(millis(500)).await;
        assert_eq!((slow.await.unwrap().status, call("POST /").to(&app).await.status), (200, 429));
    }
}

#[tokio::test(start_paused = true)]
async fn a_place_in_flight_comes_back_after_an_answer_a_timeout_or_a_hang_up() {
    let rig = Rig::default();
    let app = rig.app(rig.stack().store(Remote::new(&rig)).limit(Limit::in_flight("slow", 3)));
    let running = ["10s", "100s", "100s"].map(|script| call("GET /").script(script).start(&app));
    idle().await;
    let refused = call("GET /").to(&app).await;
    assert_eq!(
        (refused.status, refused.number("retry-after"), refused.header("x-ratelimit-limit")),
        (429, 1, None)
    );
    assert_eq!(call("GET /").from("other").to(&app).await.status, 200);
    running[2].abort();
    rig.pass(secs(30)).await;
    for polls in 0..8 {
        let mut request = Box::pin(app.clone().oneshot(call("GET /").script("1s").0));
        for _ in 0..polls {
            let _ = futures_util::FutureExt::now_or_never(&mut request);
            tokio::task::yield_now().await;
        }
        drop(request);
        idle().await;
    }
    let (count, ()) =
        tokio::join!(admitted(&app, 5, |_| call("GET /").script("1s")), rig.pass(secs(1)));
    assert_eq!(count, 3);
}

#[tokio::test(start_paused = true)]
async fn a_streamed_response_keeps_its_place_in_flight() {
    let (_feed, body) = stream();
    let layer =
        RateLimitLayer::server(caller()).limit(Limit::in_flight("slow", 1)).build().unwrap();
    let meter = layer.meter("slow", "me.1").unwrap();
    let response =
        once(http::Response::new(body)).layer(layer).oneshot(call("GET /").0).await.unwrap();
    assert_eq!(meter.read().await.unwrap().remaining, 0);
    drop(response);
    assert_eq!(meter.read().await.unwrap().remaining, 1);
}

#[tokio::test(start_paused = true)]
async fn a_shadow_limit_refuses_nothing_and_shows_nothing() {
    let rig = Rig::default();
    let trial = Limit::new("trial", Quota::per_minute(2)).shadow();
    let unknowable = Limit::new("visitors", Quota::per_minute(2)).per(Caller::address()).shadow();
    let stack = rig
        .stack()
        .limit(trial.clone())
        .limit(unknowable)
        .limit(api(Quota::per_minute(9)))
        .build()
        .unwrap();
    let app = rig.handler().layer(stack.clone());
    assert_eq!(admitted(&app, 5, |_| call("GET /")).await, 5);
    assert_eq!(call("GET /").to(&app).await.remaining(), 3);
    assert_eq!(
        stack.rate_limit().meter(&trial, "me.1").unwrap().read().await.unwrap().remaining,
        0
    );
}

#[tokio::test(start_paused = true)]
async fn a_meter_reads_spends_and_resets_what_requests_count() {
    let rig = Rig::default();
    let (by_key, by_address) = (
        api(Quota::per_minute(10)),
        Limit::new("visitors", Quota::per_minute(50)).per(Caller::address()),
    );
    let stack = rig.stack().limit(by_key.clone()).limit(by_address.clone()).build().unwrap();
    let (app, meter) =
        (rig.handler().layer(stack.clone()), stack.rate_limit().meter(&by_key, "me.1").unwrap());
    let request = || call("GET /").peer("[2001:db8::1]:80");
    request().to(&app).await;
    assert_eq!(
        stack
            .rate_limit()
            .meter(&by_address, "2001:db8::2")
            .unwrap()
            .read()
            .await
            .unwrap()
            .remaining,
        49
    );
    assert_eq!(meter.take(4).await.unwrap().remaining, 5);
    assert_eq!(meter.take(6).await.unwrap().wait, secs(60));
    meter.spend(100).await.unwrap();
    assert_eq!(request().to(&app).await.status, 429);
    meter.reset().await.unwrap();
    assert_eq!(request().to(&app).await.remaining(), 9);
}

#[tokio::test(start_paused = true)]
async fn a_preflight_is_not_counted_but_a_request_disguised_as_one_is() {
    let preflight = || {
        call("OPTIONS /")
            .header("origin", "https://app.example")
            .header("access-control-request-method", "POST")
    };
    let rig = Rig::default();
    let stack = || rig.stack().limit(api(Quota::per_minute(1)).per(Caller::everyone()));
    assert_eq!(admitted(&rig.app(stack()), 5, |_| preflight().anonymous()).await, 5);
    assert_eq!(admitted(&rig.app(stack()), 5, |_| preflight()).await, 1);
    assert_eq!(admitted(&rig.app(stack()), 5, |_| preflight().anonymous().body("x")).await, 1);
    assert_eq!(
        admitted(&rig.app(stack().rate_limit(|limits| limits.count_preflights())), 5, |_| {
            preflight().anonymous()
        })
        .await,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn a_million_one_off_callers_stay_under_the_cap_and_reset_nobody() {
    const CAP: usize = 16 << 20;
    let rig = Rig::default();
    let store = rig.memory().max_limit_bytes(CAP).build().unwrap();
    let app = rig.app(rig.stack().store(store.clone()).limit(api(Quota::per_minute(60))));
    assert_eq!(admitted(&app, 60, |_| call("GET /")).await, 60);
    let (mut rng, mut passed) = (fastrand::Rng::with_seed(1), 0);
    let mut one_off = async || {
        let charge = Charge::new(Id(rng.u128(..)), 7, Quota::per_minute(60), Action::Take(1));
        store.charge(&[charge]).await.unwrap()[0].fits
    };
    for _ in 0..1_000_000 {
        passed += usize::from(one_off().await);
    }
    assert_eq!(passed, 1_000_000);
    assert!((CAP / 2..=CAP).contains(&store.used_bytes()), "{}", store.used_bytes());
    assert_eq!(call("GET /").to(&app).await.status, 429);
    assert_eq!(admitted(&app, 100, |_| call("GET /").from("newcomer")).await, 60);

    rig.pass(secs(71)).await;
    admitted(&app, 1000, |_| call("GET /")).await;
    assert!(store.used_bytes() < 4096, "{}", store.used_bytes());
}

#[test]
fn a_wrong_set_up_names_its_setting() {
    let stack = || ServerStack::builder(caller()).store(tower_steady::store::MemoryStore::new());
    let minute = Quota::per_minute(1);
    let many = (0..33).map(|n| Limit::new(n.to_string(), minute));
    for (builder, message) in [
        (stack().limit(api(Quota::new(5, Duration::ZERO))), "limit \"api\": the window"),
        (stack().limit(api(Quota::new(5, Duration::MAX))), "limit \"api\": the window"),
        (stack().limit(api(minute.smooth(0))), "limit \"api\": the burst"),
        (stack().limit(api(Quota::per_day(1).smooth(1 << 31))), "limit \"api\": the burst"),
        (stack().limit(Limit::new("a\"b", minute)), "limit \"a\\\"b\": a name"),
        (stack().limit(api(minute)).limit(api(minute)), "limit \"api\": applies twice"),
        (stack().limit(Limit::in_flight("slow", 1).metered()), "limit \"slow\": a permit"),
        (stack().limit(api(minute).shadow().count_refusals()), "limit \"api\": a shadow"),
        (stack().limit(api(minute).plan(|_| None).plan(|_| None)), "limit \"api\": has more"),
        (stack().limit(api(Quota::per(1, Period::month_from(32)))), "limit \"api\": a month"),
        (stack().limit(api(Quota::per_day(u64::MAX))), "limit \"api\": a quota has"),
        (stack().limit(api(minute).per(caller().prefix(24, 48))), "prefix: is for"),
        (stack().limit(api(minute).per(Caller::address().prefix(33, 48))), "prefix: has"),
        (stack().limit(Limit::in_flight("slow", 1).count_refusals()), "limit \"slow\": a refused"),
        (
            stack().rate_limit(|limits| limits.route("/a", many)),
            "limit \"32\": a request can have at most 32",
        ),
        (
            stack().rate_limit(|limits| {
                limits.route("/a", [api(minute)]).route("/b", [api(minute.fixed())])
            }),
            "limit \"api\": has two",
        ),
        (
            stack().limit(api(minute).per(Caller::address_behind(Proxies::ranges(["10.0.0/8"])))),
            "proxies: \"10.0.0/8\"",
        ),
        (ServerStack::builder(Caller::header("x api key")).ignore_keys(), "caller: \"x api key\""),
        (stack().handler_commits("/users/:id"), "route \"/users/:id\""),
        (stack().store_timeout(Duration::ZERO), "store_timeout"),
        (stack().max_detached(0), "max_detached"),
        (stack().max_run_time(Duration::ZERO), "max_run_time"),
        (stack().timeout(|timeouts| timeouts.policy(Duration::ZERO)), "timeout"),
        (stack().timeout(|timeouts| timeouts.deadline_header("")), "deadline_header"),
        (stack().idempotency(|keys| keys.lease(Duration::ZERO)), "lease"),
        (stack().idempotency(|keys| keys.policy(KeyPolicy::optional().ttl(Duration::ZERO))), "ttl"),
        (stack().idempotency(|keys| keys.policy(KeyPolicy::optional().header("a b"))), "header"),
        (
            stack().idempotency(|keys| {
                keys.policy(KeyPolicy::optional().status(Reason::KeyReused, http::StatusCode::OK))
            }),
            "status",
        ),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
    assert!(
        Rig::default()
            .memory()
            .max_limit_bytes(1)
            .build()
            .unwrap_err()
            .to_string()
            .starts_with("max_limit_bytes")
    );
}

#[tokio::test(start_paused = true)]
async fn a_response_that_was_read_to_its_end_frees_its_place_though_it_is_kept() {
    let limit = Limit::in_flight("slow", 1);
    let layer = RateLimitLayer::server(caller()).limit(limit.clone()).build().unwrap();
    let meter = layer.meter(&limit, "me.1").unwrap();
    let app = once(http::Response::new("done".into())).layer(layer);
    let mut body = app.oneshot(call("GET /").0).await.unwrap().into_body();
    assert_eq!(meter.read().await.unwrap().remaining, 0);
    while http_body_util::BodyExt::frame(&mut body).await.is_some() {}
    assert_eq!(meter.read().await.unwrap().remaining, 1);
}
