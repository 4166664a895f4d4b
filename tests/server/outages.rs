//! A store that fails, hangs or loses a reply.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake};

use axum::Router;
use tower_steady::rate_limit::Outage;
use tower_steady::*;

use crate::support::*;

fn limited(outage: Outage) -> (Rig, Remote, Router) {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let stack = rig.stack().store(store.clone()).limit(Limit::new("api", Quota::per_hour(10)));
    let app = rig.app(stack.rate_limit(|limits| limits.outage(outage)));
    (rig, store, app)
}

#[tokio::test(start_paused = true)]
async fn a_hanging_store_delays_one_request_and_is_returned_to_unaided() {
    let (rig, store, app) = limited(Outage::default());
    assert_eq!(admitted(&app, 4, |_| call("GET /")).await, 4);
    store.set(Fault::Hangs);
    let first = call("GET /").start(&app);
    rig.pass(secs(1)).await;
    assert_eq!(first.await.unwrap().remaining(), 5);
    store.log.lock().clear();
    assert_eq!(admitted(&app, 3, |_| call("GET /")).await, 3);
    assert_eq!(store.log.lock().len(), 0);

    // It is told of those three, but not of the one that may have reached it.
    store.set(Fault::None);
    for _ in 0..3 {
        rig.pass(secs(1)).await;
    }
    assert_eq!(call("GET /").to(&app).await.remaining(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_nothing_left_stays_refused_until_its_window_has_passed() {
    let (rig, store, app) = limited(Outage::default());
    assert_eq!(admitted(&app, 10, |_| call("GET /")).await, 10);
    store.set(Fault::Refuses);
    rig.pass(secs(3599)).await;
    assert_eq!(admitted(&app, 20, |_| call("GET /")).await, 0);
    rig.pass(secs(1)).await;
    assert_eq!(admitted(&app, 20, |_| call("GET /")).await, 10);
}

#[tokio::test(start_paused = true)]
async fn an_outage_can_open_or_close_the_gate() {
    for (outage, gist) in [(Outage::Open, "200 0"), (Outage::Closed, "503 store_unavailable")] {
        let (_, store, app) = limited(outage);
        store.set(Fault::Refuses);
        for _ in 0..20 {
            let reply = call("GET /").script("200").to(&app).await;
            assert_eq!((reply.gist().as_str(), reply.header("x-ratelimit-limit")), (gist, None));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_reply_is_lost_runs_nothing_and_locks_nobody_out() {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let app = rig.app(rig.stack().store(store.clone()));
    store.set(Fault::LosesOneReply);
    let first = keyed("effect").start(&app);
    rig.pass(secs(1)).await;
    assert_eq!(first.await.unwrap().gist(), "503 store_unavailable");
    assert_eq!(keyed("effect").to(&app).await.gist(), "200 1 created");
}

#[tokio::test(start_paused = true)]
async fn a_result_that_could_not_be_saved_is_saved_when_the_store_is_back() {
    for outage in [20, 400] {
        let rig = Rig::default();
        let store = Remote::new(&rig);
        let app = rig.app(rig.stack().store(store.clone()));
        let first = keyed("effect 1s").start(&app);
        idle().await;
        store.set(Fault::Refuses);
        rig.pass(secs(outage)).await;
        assert_eq!(first.await.unwrap().gist(), "200 1 created");
        store.set(Fault::None);
        rig.pass(secs(5)).await;
        let other_server = rig.app(rig.stack().store(store));
        assert_eq!(keyed("effect").to(&other_server).await.gist(), "200 1 replayed");
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_partly_down_is_not_returned_to_until_that_part_is_back() {
    let (rig, store, app) = limited(Outage::default());
    *store.lost.lock() = Some(store.digest(&[b"\0lost"]));
    assert_eq!(call("GET /").from("lost").to(&app).await.status, 200);
    for _ in 0..30 {
        call("GET /").to(&app).await;
        rig.pass(secs(1)).await;
    }
    assert_eq!((rig.effects(), store.log.lock().len()), (11, 0));
    *store.lost.lock() = None;
    rig.pass(secs(1)).await;
    store.log.lock().clear();
    assert_eq!((call("GET /").to(&app).await.status, store.log.lock().len()), (429, 1));
}

#[tokio::test]
async fn a_late_refund_takes_back_its_own_reserve_and_nobody_elses_units() {
    // With the longer outage, the reserve has left the window before the store hears of the refund.
    for (outage, used) in [(secs(10), 1 + 6), (secs(70), 6)] {
        let rig = Rig::default();
        let (store, tokens) = (Remote::new(&rig), Limit::new("tokens", Quota::per_minute(100)));
        let limits = || RateLimitLayer::server(caller()).clock(rig.clock.clone());
        let ours = limits().limit(tokens.clone().metered()).store(store.clone()).build().unwrap();
        let theirs = limits().limit(tokens.clone()).store(store.another_way()).build().unwrap();
        let failing = store.clone();
        let app = Router::new().fallback(async move |request: axum::extract::Request| {
            let charges = request.extensions().get::<Charges>().unwrap();
            charges.reserve("tokens", 20).await.unwrap();
            charges.record("tokens", 1).unwrap();
            failing.set(Fault::Unreachable);
        });
        let app = app.layer(ours);
        assert_eq!(call("GET /").to(&app).await.status, 200);
        rig.pass(outage).await;

        let meter = theirs.meter(&tokens, "me.1").unwrap();
        meter.spend(6).await.unwrap();
        store.set(Fault::None);
        rig.pass(secs(2)).await;
        assert_eq!(meter.read().await.unwrap().used, used, "{outage:?}");
    }
}

#[tokio::test]
async fn a_shutdown_tells_the_store_what_was_counted_without_it_or_gives_up() {
    for (is_back, used) in [(true, 3), (false, 0)] {
        let rig = Rig::default();
        let (store, api) = (Remote::new(&rig), Limit::new("api", Quota::per_hour(100)));
        let stack = |store| rig.stack().limit(api.clone()).store(store).build().unwrap();
        let (steady, later) = (stack(store.clone()), stack(store.another_way()));
        store.set(Fault::Unreachable);
        assert_eq!(admitted(&rig.handler().layer(steady.clone()), 3, |_| call("GET /")).await, 3);
        if is_back {
            store.set(Fault::None);
        }
        let draining = tokio::spawn(async move { steady.drain().await });
        if !is_back {
            rig.pass(secs(9)).await;
            assert!(!draining.is_finished());
            rig.pass(secs(2)).await;
        }
        draining.await.unwrap();
        let meter = later.rate_limit().meter(&api, "me.1").unwrap();
        assert_eq!(meter.read().await.unwrap().used, used);
    }
}

/// The usage of a caller who had used 2,000, once the store has failed to answer a reserve of 1,000
/// for a request that delivers 10.
async fn after_an_unanswered_reserve(fault: Fault, outage: Outage) -> (u16, u64) {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let tokens = Limit::new("tokens", Quota::per(10_000, Period::MONTH)).metered().outage(outage);
    let steady = rig.stack().limit(tokens.clone()).store(store.clone()).build().unwrap();
    let meter = steady.rate_limit().meter(&tokens, "me.1").unwrap();
    meter.spend(2_000).await.unwrap();
    let failing = store.clone();
    let app = Router::new().fallback(async move |request: axum::extract::Request| {
        let charges = request.extensions().get::<Charges>().unwrap();
        failing.set(fault);
        charges.reserve("tokens", 1_000).await.map_err(http::Response::<axum::body::Body>::from)?;
        charges.record("tokens", 10).unwrap();
        Ok::<_, http::Response<_>>(())
    });
    let reply = call("GET /").start(&app.layer(steady));
    rig.pass(secs(7)).await;
    store.set(Fault::None);
    rig.pass(secs(120)).await;
    (reply.await.unwrap().status, meter.read().await.unwrap().used)
}

#[tokio::test]
async fn a_reserve_that_is_answered_late_or_never_sent_is_settled_exactly() {
    for fault in [Fault::Paused, Fault::Unreachable] {
        assert_eq!(after_an_unanswered_reserve(fault, Outage::Local).await, (200, 2_010));
        assert_eq!(after_an_unanswered_reserve(fault, Outage::Closed).await, (503, 2_000));
    }
}

#[tokio::test]
async fn a_reserve_that_is_never_answered_takes_nothing_from_earlier_usage() {
    for (fault, used) in
        [(Fault::Hangs, 2_000), (Fault::Refuses, 2_000), (Fault::LosesOneReply, 3_000)]
    {
        assert_eq!(after_an_unanswered_reserve(fault, Outage::Local).await, (200, used));
    }
}

#[tokio::test]
async fn permits_come_back_once_the_store_does() {
    // The store fails as the request ends, or grants the permit when nobody waits for that any more.
    for (fault, after) in [(Fault::Unreachable, secs(1)), (Fault::Paused, secs(0))] {
        let rig = Rig::default();
        let (store, one) = (Remote::new(&rig), Limit::in_flight("running", 1));
        let app = rig.app(rig.stack().limit(one.clone()).store(store.clone()));
        let other = rig.app(rig.stack().limit(one).store(store.another_way()));
        let reply = call("GET /").script("2s").start(&app);
        if !after.is_zero() {
            rig.pass(after).await;
        }
        store.set(fault);
        rig.pass(secs(4)).await;
        assert_eq!(reply.await.unwrap().status, 200);
        store.set(Fault::None);
        rig.pass(secs(1)).await;
        assert_eq!(call("GET /").to(&other).await.status, 200);
    }
}

#[tokio::test]
async fn a_shutdown_waits_for_the_permit_of_a_request_whose_caller_has_left() {
    let rig = Rig::default();
    let (store, one) = (Remote::new(&rig), Limit::in_flight("running", 1));
    let steady = rig.stack().limit(one).store(store.clone()).build().unwrap();
    let running = call("GET /").script("20s").start(&rig.handler().layer(steady.clone()));
    idle().await;
    store.set(Fault::Paused);
    running.abort();
    let draining = tokio::spawn(async move { steady.drain().await });
    rig.pass(millis(500)).await;
    assert!(!draining.is_finished());
    store.set(Fault::None);
    draining.await.unwrap();
}

/// On another thread, a shutdown may end at the very moment at which it is woken.
#[tokio::test(start_paused = true)]
async fn a_shutdown_is_not_woken_between_an_abandoned_claim_and_its_release() {
    struct Witness(Remote, OnceLock<Vec<String>>);
    impl Wake for Witness {
        fn wake(self: Arc<Self>) {
            self.1.get_or_init(|| self.0.log.lock().clone());
        }
    }
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let steady = rig.stack().store(store.clone()).build().unwrap();
    store.set(Fault::Paused);
    let claiming = keyed("effect").start(&rig.handler().layer(steady.clone()));
    idle().await;
    claiming.abort();
    idle().await;
    let witness = Arc::new(Witness(store.clone(), OnceLock::new()));
    let (waker, mut draining) = (witness.clone().into(), Box::pin(steady.drain()));
    assert!(draining.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    store.set(Fault::None);
    idle().await;
    draining.await;
    assert!(witness.1.get().unwrap().last().unwrap().contains("Release"));
    assert_eq!(rig.effects(), 0);
}
