//! Requests a second with 64 in flight, in interleaved rounds of the peer, ours and any floor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use http::Request;
use tokio::task::JoinSet;
use tower_steady::rate_limit::Outage;
use tower_steady::store::{PostgresStore, RedisStore, SqliteStore};
use tower_steady::{Caller, Limit, Quota, RateLimitLayer, Store};
use versus::limits::TWO_HEADERS;
use versus::table::{Table, hundredths, whole};
use versus::timing::{is_wanted, median, send};

use crate::app::{self, CALLERS, keyed};
use crate::servers::{Server, busy_seconds, pin, pool, redis_url};
use crate::{floors, peers};

pub const IN_FLIGHT: usize = 64;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(600);
/// Each round first runs this long untimed. It is also the sliding window, which is then full, so
/// that an entry leaves for each that comes.
const LEAD_IN: Duration = Duration::from_millis(250);
/// Never reached.
const UNITS: u64 = 1_000_000;

pub type Requests = fn(u64) -> Request<Body>;

const FIRST: Requests = |number| app::post(number % CALLERS, number);
const REPLAY: Requests = |number| app::post(number % CALLERS, number % CALLERS);
const GET: Requests = |number| app::get(number % CALLERS);

pub async fn report(table: &mut Table) {
    pin("0");
    for (name, requests) in [("redis-key-first", FIRST), ("redis-key-replay", REPLAY)] {
        if is_wanted(name) {
            let [theirs, ours, bare] = [(); 3].map(|()| Server::redis());
            let floor = floors::redis(redis_url(bare.port)).await;
            let peer = peers::idempotent(redis_url(theirs.port)).await;
            let store = RedisStore::connect(redis_url(ours.port)).await.unwrap();
            row(table, name, "idempotent", &[peer, keyed(store), floor], requests).await;
        }
    }
    if let name = "redis-limit-steady"
        && is_wanted(name)
    {
        let [theirs, ours] = [Server::redis(), Server::redis()];
        let peer = peers::sorted_set(redis_url(theirs.port), UNITS, LEAD_IN).await;
        let store = RedisStore::connect(redis_url(ours.port)).await.unwrap();
        let ours = limited(store, Quota::new(UNITS, LEAD_IN));
        row(table, name, "a sorted-set script", &[peer, ours], GET).await;
    }
    if let name = "postgres-key-first"
        && is_wanted(name)
    {
        let server = Server::postgres();
        let peer = peers::postgres_keys(pool(server.port).await).await;
        let store = PostgresStore::connect(pool(server.port).await).await.unwrap();
        row(table, name, "two statements", &[peer, keyed(store)], FIRST).await;
    }
    if let name = "postgres-limit"
        && is_wanted(name)
    {
        let server = Server::postgres();
        let peer = peers::upsert(pool(server.port).await, UNITS).await;
        let store = PostgresStore::connect(pool(server.port).await).await.unwrap();
        let ours = limited(store, Quota::per_minute(UNITS).fixed());
        row(table, name, "one upsert", &[peer, ours], GET).await;
    }
    if let name = "sqlite-key-first"
        && is_wanted(name)
    {
        // sqlx runs each connection in a thread, which it starts from this one.
        pin("1");
        let folder = tempfile::tempdir().unwrap();
        let peer = peers::sqlite_keys(folder.path().join("peer.db")).await;
        let store = SqliteStore::open(folder.path().join("steady.db")).await.unwrap();
        let floor = floors::sqlite(folder.path().join("floor.db")).await;
        pin("0");
        row(table, name, "two statements", &[peer, keyed(store), floor], FIRST).await;
    }
}

/// A request that the store did not count fails the run, instead of passing on the local fallback.
fn limited(store: impl Store, quota: Quota) -> Router {
    let layer = RateLimitLayer::server(Caller::header("x-api-key")).store(store);
    let layer = layer.limit(Limit::new("api", quota)).headers(TWO_HEADERS).outage(Outage::Closed);
    app::ready(app::router().layer(layer.build().unwrap()))
}

/// `sides` are the peer, ours, and perhaps a floor.
async fn row(table: &mut Table, name: &str, peer: &str, sides: &[Router], requests: Requests) {
    let mut rounds = vec![Vec::new(); sides.len()];
    // Each round begins with another side.
    for side in
        (0..ROUNDS).flat_map(|round| (round..round + sides.len()).map(|it| it % sides.len()))
    {
        run(&sides[side], requests, IN_FLIGHT, LEAD_IN).await;
        let (before, start) = (busy_seconds(), Instant::now());
        let count = run(&sides[side], requests, IN_FLIGHT, ROUND).await as f64;
        let (after, rate) = (busy_seconds(), count / start.elapsed().as_secs_f64());
        let [app, store] = [0, 1].map(|core| (after[core] - before[core]) * 1e6 / count);
        rounds[side].push([rate, app, store]);
    }
    let medians =
        |rounds: &Vec<[f64; 3]>| [0, 1, 2].map(|at| median(rounds.iter().map(|it| it[at])));
    let (theirs, ours, floor) =
        (medians(&rounds[0]), medians(&rounds[1]), rounds.get(2).map(medians));
    table.row(&[
        ("workload", name.into()),
        ("peer_per_s", whole(theirs[0])),
        ("our_per_s", whole(ours[0])),
        ("ratio", hundredths(ours[0] / theirs[0])),
        ("floor_ratio", floor.map(|floor| hundredths(floor[0] / theirs[0])).into()),
        // What a request takes of each core.
        ("peer_app_us", hundredths(theirs[1])),
        ("peer_store_us", hundredths(theirs[2])),
        ("our_app_us", hundredths(ours[1])),
        ("our_store_us", hundredths(ours[2])),
        ("floor_app_us", floor.map(|floor| hundredths(floor[1])).into()),
        ("floor_store_us", floor.map(|floor| hundredths(floor[2])).into()),
        ("peer", peer.into()),
    ]);
}

/// A number that no request has had.
pub fn next_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Keeps requests in flight for `time`, and returns how many were answered, each with 200.
pub async fn run(router: &Router, requests: Requests, in_flight: usize, time: Duration) -> u64 {
    let (end, count) = (Instant::now() + time, Arc::new(AtomicU64::new(0)));
    let client = |_| {
        let (mut router, count) = (router.clone(), count.clone());
        async move {
            while Instant::now() < end {
                assert_eq!(send(&mut router, requests(next_number())).await, 200);
                count.fetch_add(1, Relaxed);
            }
        }
    };
    (0..in_flight).map(client).collect::<JoinSet<()>>().join_all().await;
    count.load(Relaxed)
}
