//! A store that hangs, dies or loses a reply, and the layers on it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tower_steady::store::{Action, PostgresStore, RedisStore};
use tower_steady::{Limit, Quota, Reason, Store};

use crate::app::{App, stack};
use crate::proxy::{Lose, Proxy};
use crate::servers::{Postgres, Redis, pool};
use crate::{act, charge, claim, eventually};

enum Server {
    Redis(Redis),
    Postgres(Postgres),
}

struct Rig {
    server: Server,
    proxy: Proxy,
    store: Arc<dyn Store>,
    /// What a client sends up to the moment when each takes effect: a charge, a claim, a finish.
    marks: [&'static [&'static str]; 3],
}

impl Rig {
    async fn redis() -> Self {
        let redis = Redis::start("appendonly yes\nappendfsync always").await;
        let proxy = Proxy::to(redis.port).await;
        let store = Arc::new(RedisStore::connect(("127.0.0.1", proxy.port)).await.unwrap());
        Self {
            server: Server::Redis(redis),
            proxy,
            store,
            marks: [&[":w:"], &[":r:"], &[":r:", ":r:"]],
        }
    }

    async fn postgres() -> Self {
        let postgres = Postgres::start().await;
        let proxy = Proxy::to(postgres.port).await;
        let store = Arc::new(PostgresStore::connect(pool(proxy.port).await).await.unwrap());
        let marks: [&[_]; 3] = [&["write_windows"], &["claim"], &["finish"]];
        Self { server: Server::Postgres(postgres), proxy, store, marks }
    }

    fn app(&self, store_timeout: Duration) -> App {
        let limit = Limit::new("api", Quota::per_hour(10));
        App::new(stack(self.store.clone()).store_timeout(store_timeout).limit(limit))
    }

    fn kill(&mut self) {
        match &mut self.server {
            Server::Redis(redis) => redis.kill(),
            Server::Postgres(postgres) => postgres.kill(),
        }
    }

    async fn restart(&mut self) {
        match &mut self.server {
            Server::Redis(redis) => redis.restart().await,
            Server::Postgres(postgres) => postgres.restart().await,
        }
    }

    /// Uses up a new caller's quota through another server, and waits until `app` knows.
    async fn expect_shared_limits(&self, app: &App) {
        eventually("the limits are back on the store", async || {
            let (caller, other) = (crate::unique().to_string(), self.app(Duration::from_secs(1)));
            for _ in 0..10 {
                other.get(&caller).await;
            }
            app.get(&caller).await.status == 429
        })
        .await;
    }
}

macro_rules! on_both {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn on_redis() {
                super::$test(super::Rig::redis().await).await;
            }

            #[tokio::test]
            async fn on_postgres() {
                super::$test(super::Rig::postgres().await).await;
            }
        }
    )+};
}

on_both!(a_hang_costs_one_wait, a_killed_store_comes_back, a_lost_reply_counts_once);

async fn a_hang_costs_one_wait(rig: Rig) {
    let app = rig.app(Duration::from_secs(1));
    rig.expect_shared_limits(&app).await;
    rig.proxy.silence(true);
    assert_eq!(app.get("me").await.status, 200);
    let statuses =
        Vec::from_iter((0..10).map(|_| app.get("me").now_or_never().expect("it waited").status));
    assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 200, 200, 200, 429]);
    let (runs, keyed) = (app.runs(), app.post("/plain", "other", "k").await);
    assert_eq!(
        (keyed.status, keyed.reason, app.runs()),
        (503, Some(Reason::StoreUnavailable), runs)
    );

    // The connections that hung stay silent for good.
    rig.proxy.silence(false);
    rig.expect_shared_limits(&app).await;
    let app = App::new(stack(rig.store.clone()));
    eventually("the key runs", async || app.post("/plain", "other", "k").await.status == 200).await;
}

async fn a_killed_store_comes_back(mut rig: Rig) {
    let (limited, app) = (rig.app(Duration::from_secs(1)), App::new(stack(rig.store.clone())));
    let before = app.post("/plain", "me", "before").await;

    // This result arrives while the store is down, and is saved once it is back.
    let during = {
        let app = App::new(stack(rig.store.clone()).store_timeout(Duration::from_secs(2)));
        let (reply, ()) = tokio::join!(app.post("/held", "me", "during"), async {
            eventually("the handler runs", async || app.runs() == 1).await;
            rig.kill();
            app.gate.add_permits(1);
        });
        reply
    };
    assert_eq!(during.status, 200);
    assert_eq!(
        limited.post("/plain", "me", "refused").await.reason,
        Some(Reason::StoreUnavailable)
    );
    assert_eq!(limited.get("me").await.status, 200);

    rig.restart().await;
    rig.expect_shared_limits(&limited).await;
    assert_eq!(app.post("/plain", "me", "before").await.body, before.body);
    let is_saved = async || app.post("/held", "me", "during").await.body == during.body;
    eventually("the result is saved", is_saved).await;
    assert_eq!((app.post("/plain", "me", "refused").await.status, app.runs()), (200, 2));
}

async fn a_lost_reply_counts_once(rig: Rig) {
    let ([on_charge, on_claim, on_finish], claim) = (rig.marks, claim());
    // PostgreSQL answers for a shorter quota before its write is confirmed.
    let charge = changed!(charge(), quota = Quota::per_day(100));
    act(&rig.store, charge, Action::Take(1)).await;
    rig.proxy.cut(Lose::Reply, on_charge);
    assert!(rig.store.charge(&[charge]).await.is_err());
    assert_eq!(act(&rig.store, charge, Action::Spend(0)).await.remaining, 98);

    rig.proxy.cut(Lose::Reply, on_claim);
    assert!(rig.store.claim(&claim).await.is_err());
    assert!(rig.store.inspect(&claim.key).await.unwrap().is_some());
    assert_eq!(rig.store.claim(&claim).await.unwrap(), None);

    // With a lease this long, only a release can free the key in time.
    let app = App::new(stack(rig.store.clone()).idempotency(|keys| keys.lease(crate::HOUR)));
    rig.proxy.cut(Lose::Reply, on_claim);
    assert_eq!((app.post("/plain", "me", "1").await.status, app.runs()), (503, 0));
    eventually("the retry runs", async || app.post("/plain", "me", "1").await.status == 200).await;

    rig.proxy.cut(Lose::Reply, on_finish);
    let first = app.post("/plain", "me", "2").await;
    assert!(rig.proxy.has_cut());
    assert_eq!((app.post("/plain", "me", "2").await.body, app.runs()), (first.body, 2));
}
