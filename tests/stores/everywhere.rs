//! What holds on every store: the conformance suite, and the layers of two servers on one store.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use tower_steady::store::conformance::{self, SHARE};
use tower_steady::store::{MemoryStore, PostgresStore, RedisStore, SqliteStore};
use tower_steady::{KeyPolicy, Limit, ManualClock, Quota, Reason, Store};

use crate::app::{App, stack};
use crate::eventually;
use crate::servers::{Folder, Postgres, Redis, pool};

/// Two handles on one store, whose callers have a share of `SHARE` bytes.
type Pair = [Arc<dyn Store>; 2];

const SECRET: &str = "SECRET123";

#[tokio::test(flavor = "multi_thread")]
async fn memory_conforms_and_serves_the_layers() {
    conformance::check(MemoryStore::new()).await;
    let small = MemoryStore::builder().max_caller_bytes(SHARE).build().unwrap();
    serves([Arc::new(small.clone()), Arc::new(small)]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_conforms_and_serves_the_layers() {
    let redis = Redis::start("rdbcompression no").await;
    conformance::check(redis.store().await).await;
    let small = || RedisStore::builder(redis.url()).max_caller_bytes(SHARE as u64).connect();
    serves([Arc::new(small().await.unwrap()), Arc::new(small().await.unwrap())]).await;

    let keys: Vec<String> = redis.ask("KEYS *").await;
    assert!(keys.len() > 100);
    for key in keys {
        assert_ne!(redis.ask::<i64>(&format!("PTTL {key}")).await, -1, "{key} has no TTL");
        let value: Option<Vec<u8>> = redis.ask(&format!("DUMP {key}")).await;
        let value = String::from_utf8_lossy(value.as_deref().unwrap_or_default()).into_owned();
        assert!(key.starts_with("steady:") && !key.contains(SECRET) && !value.contains(SECRET));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_conforms_and_serves_the_layers() {
    let postgres = Postgres::start().await;
    conformance::check(postgres.store().await).await;
    let small = async || {
        let builder = PostgresStore::builder(pool(postgres.port).await);
        Arc::new(builder.max_caller_bytes(SHARE as u64).connect().await.unwrap())
    };
    serves([small().await, small().await]).await;

    let rows = "SELECT it::text FROM tower_steady_records it
        UNION ALL SELECT it::text FROM tower_steady_windows it";
    let hex: String = SECRET.bytes().map(|byte| format!("{byte:02x}")).collect();
    let rows = postgres.ask(rows).await;
    assert!(
        rows.len() > 100 && rows.iter().all(|row| !row.contains(SECRET) && !row.contains(&hex))
    );
    let drift =
        "SELECT (SELECT sum(size) FROM tower_steady_records) - sum(bytes) FROM tower_steady_shares";
    assert_eq!(postgres.ask(drift).await, ["0"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_conforms_and_serves_the_layers() {
    let folder = Folder::new();
    let path = folder.path("steady.db");
    conformance::check(SqliteStore::open(&path).await.unwrap()).await;
    let small = || SqliteStore::builder(&path).max_caller_bytes(SHARE as u64).open();
    let store = small().await.unwrap();
    serves([Arc::new(store.clone()), Arc::new(small().await.unwrap())]).await;

    let drift =
        "SELECT (SELECT sum(size) FROM tower_steady_records) - sum(bytes) FROM tower_steady_shares";
    let drift = sqlx::query_scalar(drift).fetch_one(&mut *store.begin().await.unwrap()).await;
    assert_eq!(drift.ok(), Some(0i64));
    for name in ["steady.db", "steady.db-wal", "steady.db-limits", "steady.db-limits-wal"] {
        let bytes = std::fs::read(folder.path(name)).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(SECRET));
    }
}

async fn serves(pair: Pair) {
    tokio::join!(
        conformance::check_share(pair[0].clone()),
        racing_duplicates_run_once(&pair),
        a_handler_keeps_its_key_for_three_leases(&pair),
        a_caller_who_fills_its_share_blocks_nobody_else(&pair),
        a_result_that_cannot_be_stored_never_runs_again(&pair),
        callers_of_any_name_see_only_their_own(&pair),
        a_replay_is_exact_but_for_cookies(&pair),
        servers_whose_clocks_differ_share_one_limit(&pair),
    );
}

fn apps(pair: &Pair) -> [App; 2] {
    pair.clone().map(stack).map(App::new)
}

async fn racing_duplicates_run_once(pair: &Pair) {
    let apps = apps(pair);
    let replies = join_all((0..50).map(|turn| apps[turn % 2].post("/plain", "racer", "k"))).await;
    assert_eq!(apps[0].runs() + apps[1].runs(), 1);
    let result = apps[0].post("/plain", "racer", "k").await.body;
    assert!(replies.iter().all(|it| it.body == result || it.reason == Some(Reason::InProgress)));
}

async fn a_handler_keeps_its_key_for_three_leases(pair: &Pair) {
    const LEASE: Duration = Duration::from_secs(2);
    // On a marked route, a lapse would free the key.
    let [one, other] = pair.clone().map(|store| {
        App::new(stack(store).handler_commits("POST /held").idempotency(|keys| keys.lease(LEASE)))
    });
    let (first, ()) = tokio::join!(one.post("/held", "slow", "k"), async {
        eventually("the handler runs", async || one.runs() == 1).await;
        tokio::time::sleep(LEASE * 3).await;
        assert_eq!(other.post("/held", "slow", "k").await.reason, Some(Reason::InProgress));
        one.gate.add_permits(1);
    });
    assert_eq!((other.post("/held", "slow", "k").await.body, other.runs()), (first.body, 0));
}

async fn a_caller_who_fills_its_share_blocks_nobody_else(pair: &Pair) {
    let [one, other] = apps(pair);
    let first = one.post("/large", "greedy", "1").await;
    let refused = other.post("/large", "greedy", "2").await;
    assert_eq!((refused.status, refused.reason), (503, Some(Reason::StoreFull)));
    assert_eq!((other.post("/large", "greedy", "1").await.body, other.runs()), (first.body, 0));
    assert_eq!(other.post("/large", "modest", "2").await.status, 200);
}

async fn a_result_that_cannot_be_stored_never_runs_again(pair: &Pair) {
    let [one, other] = pair.clone().map(|store| {
        let policy = KeyPolicy::optional().max_response_bytes(2000);
        // With a lease this long, only the panic can settle its key in time.
        App::new(stack(store).idempotency(|keys| keys.policy(policy).lease(crate::HOUR)))
    });
    assert_eq!(one.post("/large", "unlucky", "1").await.body.unwrap().len(), 100_000);
    assert_eq!(other.post("/large", "unlucky", "1").await.reason, Some(Reason::ResponseNotStored));
    assert_eq!(one.post("/broken", "unlucky", "2").await.body, None);
    assert_eq!(other.post("/broken", "unlucky", "2").await.reason, Some(Reason::ResponseNotStored));
    assert!(tokio::spawn(async move { one.post("/panic", "unlucky", "3").await }).await.is_err());
    eventually("the panic has settled its key", async || {
        other.post("/panic", "unlucky", "3").await.reason == Some(Reason::OutcomeUnknown)
    })
    .await;
    assert_eq!(other.runs(), 0);
}

async fn callers_of_any_name_see_only_their_own(pair: &Pair) {
    let limit = Limit::new("names", Quota::per_hour(2));
    let [one, other] = pair.clone().map(|store| App::new(stack(store).limit(limit.clone())));
    let long = |last| [vec![b'x'; 10 * 1024], vec![last]].concat();
    let callers: [&[u8]; 6] =
        [SECRET.as_bytes(), b"}x{", b"\xff", b"\xfe", &long(b'1'), &long(b'2')];
    for caller in callers {
        let (first, again) =
            (one.post("/plain", caller, SECRET).await, other.post("/plain", caller, SECRET));
        assert_eq!((first.status, again.await.body), (200, first.body));
        assert_eq!(one.post("/plain", caller, "another").await.status, 429);
    }
    assert_eq!((one.runs(), other.runs()), (callers.len(), 0));
}

async fn a_replay_is_exact_but_for_cookies(pair: &Pair) {
    let [one, other] = apps(pair);
    let (first, again) =
        (one.post("/rich", "exact", "k").await, other.post("/rich", "exact", "k").await);
    assert_eq!(
        (again.status, &again.body, first.body.as_ref().unwrap().len()),
        (201, &first.body, 768)
    );
    assert_eq!(again.headers["location"], "/things/1");
    assert_eq!(Vec::from_iter(again.headers.get_all("link")), ["</a>", "</b>"]);
    assert!(first.headers.contains_key("set-cookie") && !again.headers.contains_key("set-cookie"));
}

async fn servers_whose_clocks_differ_share_one_limit(pair: &Pair) {
    let clocks = [ManualClock::new(), ManualClock::new()];
    clocks[1].advance(Duration::from_secs(30));
    let limit = Limit::new("skewed", Quota::per_minute(10));
    let apps = [0, 1]
        .map(|at| App::new(stack(pair[at].clone()).clock(clocks[at].clone()).limit(limit.clone())));
    let replies = join_all((0..100).map(|turn| apps[turn % 2].get("skewed"))).await;
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 10);
    clocks[0].set_wall(SystemTime::UNIX_EPOCH);
    clocks[1].advance(Duration::from_hours(1));
    assert_eq!(
        (apps[0].get("skewed").await.status, apps[1].get("skewed").await.status),
        (429, 429)
    );
}
