//! What the layers of a stack work out once between them, and when they must not.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use axum::Router;
use tower_steady::*;

use crate::support::*;

fn api() -> Limit {
    Limit::new("api", Quota::per_minute(600))
}

#[derive(Clone, Default)]
struct Counting(ManualClock, Arc<AtomicUsize>);

impl Clock for Counting {
    fn now(&self) -> Instant {
        self.1.fetch_add(1, SeqCst);
        self.0.now()
    }

    fn wall(&self) -> SystemTime {
        self.0.wall()
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        self.0.sleep_until(deadline)
    }
}

#[tokio::test]
async fn the_limit_the_store_and_the_timeout_share_one_reading_of_the_clock() {
    let (rig, clock) = (Rig::default(), Counting::default());
    let app =
        rig.app(ServerStack::builder(caller()).ignore_keys().limit(api()).clock(clock.clone()));
    let before = clock.1.load(SeqCst);
    let waiting = call("GET /").script("5s").start(&app);
    idle().await;
    assert_eq!(clock.1.load(SeqCst) - before, 1);
    clock.0.advance(secs(30));
    assert_eq!(waiting.await.unwrap().status, 408);
}

#[tokio::test]
async fn a_timeout_with_a_clock_of_its_own_reads_that() {
    let (rig, own) = (Rig::default(), ManualClock::new());
    rig.clock.advance(secs(3600));
    let app = rig.app(rig.stack().limit(api()).timeout(|it| it.clock(own.clone())));
    let waiting = call("GET /").script("5s").start(&app);
    idle().await;
    own.advance(secs(30));
    idle().await;
    assert!(waiting.is_finished());
    assert_eq!(waiting.await.unwrap().status, 408);
}

#[tokio::test]
async fn time_that_a_handler_takes_before_it_first_waits_counts() {
    let clock = ManualClock::new();
    let timeout = TimeoutLayer::server().clock(clock.clone()).build().unwrap();
    let app = Router::new().fallback(async move || {
        clock.advance(secs(10));
        format!("{:?}", Work::current().time_left())
    });
    assert_eq!(call("GET /").to(&app.layer(timeout)).await.body, "Some(20s)");
}

#[tokio::test]
async fn the_reset_follows_the_wall_clock_between_its_readings() {
    let app = Rig::default().app(ServerStack::builder(caller()).ignore_keys().limit(api()));
    let unix = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    for caller in 0..100 {
        let before = unix();
        let reset =
            call("GET /").from(caller.to_string()).to(&app).await.number("x-ratelimit-reset");
        assert!((before + 60..=unix() + 61).contains(&reset), "{reset} after {before}");
    }
}

#[tokio::test]
async fn a_key_is_found_by_its_scope_whichever_layer_took_the_digest() {
    let rig = Rig::default();
    let tenant = || Caller::header("x-tenant");
    let stack = || rig.stack().limit(api());
    for (stack, owner) in [
        (stack(), "me.1"),
        (stack().store(Remote::new(&rig)), "me.1"),
        (stack().idempotency(|keys| keys.store(rig.store())), "me.1"),
        (rig.stack().limit(api().per(tenant())), "me.1"),
        (stack().key_scope(tenant()), "acme"),
    ] {
        let stack = stack.build().unwrap();
        let app = rig.handler().layer(stack.clone());
        assert_eq!(call("POST /").key("k").header("x-tenant", "acme").to(&app).await.status, 200);
        let state = stack.idempotency().inspect(owner, "k").await.unwrap();
        assert_ne!(state, idempotency::server::KeyState::Free, "{owner}");
    }
}

#[tokio::test]
async fn two_functions_are_two_callers() {
    let rig = Rig::default();
    let stack = ServerStack::builder(Caller::from_fn(|_| Some("tenant"))).store(rig.store());
    let user = Caller::from_fn(|request| Some(request.headers.get("x-api-key")?.len()));
    let app = rig.app(stack.limit(api()).key_scope(user));
    for user in ["a", "bb"] {
        call("POST /").key("k").from(user).to(&app).await;
    }
    assert_eq!(rig.effects(), 2);
}
