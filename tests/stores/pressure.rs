//! Bursts, freezes, full shares and large responses, on each store outside the process.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sqlx::Executor;
use tokio::sync::Barrier;
use tower_steady::rate_limit::Outage;
use tower_steady::store::{Action, Change, Key, PostgresStore, RedisStore, SqliteStore};
use tower_steady::{Limit, Quota, Reason, Store, Work};

use crate::app::{App, request, send, stack};
use crate::proxy::Proxy;
use crate::servers::{Folder, Postgres, Redis, pool};
use crate::{HOUR, act, charge, claim, eventually, logged, new_id, saved, sqlite};

const SECOND: Duration = Duration::from_secs(1);

struct Rig {
    store: Arc<dyn Store>,
    /// `None` for SQLite.
    proxy: Option<Proxy>,
    server: Box<dyn Any>,
}

#[derive(Clone, Copy)]
enum Kind {
    Sqlite,
    Redis,
    Postgres,
}

impl Kind {
    async fn open(self, share: u64) -> Rig {
        match self {
            Self::Sqlite => {
                let folder = Folder::new();
                let store = SqliteStore::builder(folder.path("steady.db")).max_caller_bytes(share);
                Rig {
                    store: Arc::new(store.open().await.unwrap()),
                    proxy: None,
                    server: Box::new(folder),
                }
            }
            Self::Redis => {
                let redis = Redis::start("").await;
                let proxy = Proxy::to(redis.port).await;
                let store = RedisStore::builder(("127.0.0.1", proxy.port)).max_caller_bytes(share);
                let store = Arc::new(store.connect().await.unwrap());
                Rig { store, proxy: Some(proxy), server: Box::new(redis) }
            }
            Self::Postgres => {
                let postgres = Postgres::start().await;
                let proxy = Proxy::to(postgres.port).await;
                let store = PostgresStore::builder(pool(proxy.port).await).max_caller_bytes(share);
                let store = Arc::new(store.connect().await.unwrap());
                Rig { store, proxy: Some(proxy), server: Box::new(postgres) }
            }
        }
    }
}

impl Rig {
    /// Nothing reaches the store until `during` is over.
    async fn frozen<T>(&self, during: impl Future<Output = T>) -> T {
        let mut locks = Vec::new();
        if let Some(folder) = self.server.downcast_ref::<Folder>() {
            for name in ["steady.db", "steady.db-limits"] {
                let lock = locks.push_mut(sqlite::connect(&folder.path(name)).await);
                lock.execute("BEGIN IMMEDIATE").await.unwrap();
            }
        }
        self.proxy.iter().for_each(|proxy| proxy.freeze(true));
        let output = during.await;
        self.proxy.iter().for_each(|proxy| proxy.freeze(false));
        output
    }

    fn slow_down(&self, latency: Duration, per_byte: Duration) {
        self.proxy.iter().for_each(|proxy| proxy.slow_down(latency, per_byte));
    }

    /// Sends each key until it is answered with 200, and so none may be unknown.
    async fn expect_all_to_run(&self, caller: &str, keys: &[String]) -> usize {
        let app = App::new(stack(self.store.clone()));
        let send = async |key: &String| {
            eventually("the key runs", async || app.post("/plain", caller, key).await.status == 200)
                .await
        };
        join_all(keys.iter().map(send)).await;
        app.runs()
    }
}

macro_rules! on_each {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn on_sqlite() {
                super::$test(super::Kind::Sqlite).await;
            }

            #[tokio::test]
            async fn on_redis() {
                super::$test(super::Kind::Redis).await;
            }

            #[tokio::test]
            async fn on_postgres() {
                super::$test(super::Kind::Postgres).await;
            }
        }
    )+};
}

on_each!(
    a_burst_leaves_no_key_unknown_and_lets_others_through,
    keys_that_were_refused_during_a_freeze_can_be_sent_again,
    a_stalling_store_hands_out_no_new_quota,
    requests_at_once_stop_near_their_callers_share,
    a_share_warns_and_then_says_when_to_come_back,
    large_responses_arrive_and_delay_no_limit,
    more_handlers_than_connections_pass_their_commit_points_at_once,
);

async fn a_burst_leaves_no_key_unknown_and_lets_others_through(kind: Kind) {
    let rig = kind.open(1 << 30).await;
    rig.slow_down(Duration::from_millis(40), Duration::ZERO);
    let (hasty, patient) =
        (stack(rig.store.clone()).store_timeout(SECOND), stack(rig.store.clone()));
    let (hasty, patient) = (App::new(hasty), App::new(patient));
    let keys = Vec::from_iter((0..2000).map(|key| key.to_string()));
    let burst = join_all(keys.iter().map(|key| hasty.post("/plain", "flood", key)));
    let (replies, other) = tokio::join!(burst, patient.post("/plain", "other", "k"));
    assert_eq!(other.status, 200);
    assert!(
        replies.iter().all(|it| it.status == 200 || it.reason == Some(Reason::StoreUnavailable))
    );
    rig.slow_down(Duration::ZERO, Duration::ZERO);
    assert_eq!(rig.expect_all_to_run("flood", &keys).await + hasty.runs(), keys.len());
}

async fn keys_that_were_refused_during_a_freeze_can_be_sent_again(kind: Kind) {
    let rig = kind.open(1 << 30).await;
    let stack = stack(rig.store.clone()).store_timeout(SECOND);
    let app = App::new(stack.idempotency(|keys| keys.lease(SECOND)));
    rig.expect_all_to_run("me", &["first".into()]).await;
    let keys = Vec::from_iter((0..40).map(|key| key.to_string()));
    rig.frozen(async {
        let replies = join_all(keys.iter().map(|key| app.post("/plain", "me", key))).await;
        assert!(replies.iter().all(|reply| reply.status == 503));
        // Longer than the lease, and than the store waits for an answer.
        tokio::time::sleep(SECOND * 6).await;
    })
    .await;
    assert_eq!((rig.expect_all_to_run("me", &keys).await, app.runs()), (keys.len(), 0));
}

async fn a_stalling_store_hands_out_no_new_quota(kind: Kind) {
    let rig = kind.open(1 << 30).await;
    let limit = Limit::new("api", Quota::per_hour(40));
    let app = App::new(stack(rig.store.clone()).store_timeout(SECOND).limit(limit.clone()));
    let send = async |count| {
        for _ in 0..count {
            app.get("me").await;
        }
    };
    for _ in 0..5 {
        send(4).await;
        rig.frozen(send(8)).await;
        tokio::time::sleep(SECOND).await;
    }
    // A request that timed out may be counted by both the store and this server.
    assert!((35..=40).contains(&app.runs()), "{} were admitted", app.runs());

    let other_server = App::new(stack(rig.store.clone()).limit(limit));
    for _ in 0..6 {
        app.get("somebody else").await;
        other_server.get("me").await;
        tokio::time::sleep(SECOND / 4).await;
    }
    assert!(other_server.runs() <= 5, "another server admitted {}", other_server.runs());
}

async fn requests_at_once_stop_near_their_callers_share(kind: Kind) {
    let rig = kind.open(1_000_000).await;
    let (app, keys) =
        (App::new(stack(rig.store.clone())), Vec::from_iter((0..64).map(|it| it.to_string())));
    let all = || join_all(keys.iter().map(|key| app.post("/held-large", "greedy", key)));
    let (first, ()) = tokio::join!(all(), async {
        eventually("all of them run", async || app.runs() == 64).await;
        app.gate.add_permits(64);
    });
    assert!(first.iter().all(|reply| reply.status == 200));
    // Two batches of about a MiB can be on their way when it fills.
    let kept = all().await.iter().filter(|reply| reply.status == 200).count();
    assert!((10..=34).contains(&kept) && app.runs() == 64, "it kept {kept}");
    assert_eq!(app.post("/plain", "modest", "k").await.status, 200);
}

async fn a_share_warns_and_then_says_when_to_come_back(kind: Kind) {
    let (rig, caller, log) = (kind.open(100_000).await, new_id(), logged());
    let next = || changed!(claim(), key = Key { caller, id: new_id() });
    while !log().contains(&format!("{:032x} holds", caller.0)) {
        let claim = next();
        assert_eq!(rig.store.claim(&claim).await.unwrap(), None);
        rig.store.update(&claim, &Change::Finish(saved(5000))).await.unwrap();
    }
    assert_eq!(rig.store.claim(&next()).await.unwrap(), None);

    let app = App::new(stack(rig.store.clone()));
    assert_eq!(app.post("/large", "greedy", "1").await.status, 200);
    let refused = app.post("/large", "greedy", "2").await;
    let wait =
        Duration::from_secs(refused.headers["retry-after"].to_str().unwrap().parse().unwrap());
    assert!(refused.status == 503 && (HOUR * 23..HOUR * 25).contains(&wait), "{refused:?}");
}

async fn large_responses_arrive_and_delay_no_limit(kind: Kind) {
    let rig = kind.open(1 << 30).await;
    let limit = Limit::new("api", Quota::per_hour(1000));
    let patient = stack(rig.store.clone()).limit(limit).rate_limit(|it| it.outage(Outage::Closed));
    let app = App::new(patient.idempotency(|keys| keys.store_timeout(SECOND)));
    eventually("it is stored", async || app.post("/huge", "me", "k").await.status == 200).await;

    // 50 Mbit/s: the response takes well over the timeout.
    rig.slow_down(Duration::ZERO, Duration::from_nanos(160));
    let replay = async || {
        let is_whole = async || app.post("/huge", "me", "k").await.body.unwrap().len() == 15 << 20;
        eventually("it is replayed", is_whole).await;
    };
    let mut decisions = 0;
    let limits = async {
        loop {
            act(&rig.store, charge(), Action::Take(1)).await;
            decisions += 1;
        }
    };
    tokio::select! {
        _ = join_all((0..40).map(|_| replay())) => {}
        () = limits => {}
    }
    assert!(app.runs() == 1 && (decisions > 10 || rig.proxy.is_none()), "{decisions} decisions");
}

async fn more_handlers_than_connections_pass_their_commit_points_at_once(kind: Kind) {
    let (rig, all) = (kind.open(1 << 30).await, Arc::new(Barrier::new(16)));
    let handler = async move || {
        all.wait().await;
        Work::current().commit().await.unwrap();
        all.wait().await;
    };
    let steady = stack(rig.store.clone()).handler_commits("POST /").build().unwrap();
    let router = axum::Router::new().route("/", axum::routing::post(handler)).layer(steady);
    let requests = (0..16).map(|key| send(&router, request("POST", "/", b"me", &key.to_string())));
    assert!(join_all(requests).await.iter().all(|reply| reply.status == 200));
}

#[tokio::test]
async fn the_default_share_holds_a_day_of_600_requests_a_minute() {
    let folder = Folder::new();
    let app = App::new(stack(SqliteStore::open(folder.path("steady.db")).await.unwrap()));
    app.post("/plain", "me", "1").await;
    // Each of them with 4 KiB more than this one.
    let day = "UPDATE tower_steady_shares SET bytes = (bytes + 4096) * 600 * 60 * 24 RETURNING 1";
    assert_eq!(sqlite::ask(&folder.path("steady.db"), day).await.len(), 1);
    assert_eq!(app.post("/plain", "me", "2").await.status, 200);
}
