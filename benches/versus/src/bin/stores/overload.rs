//! A minute of new keys at twice the capacity of a store that is 5 ms away.
//!
//! Capacity is the best second with enough requests in flight to fill every batch. The flood comes
//! from 100 callers and does not wait for answers. It grows if any second of it serves more than
//! that capacity. One more caller asks for three quarters of an even part of what the last
//! second served.
//! `FLOOD_SECONDS` shortens the minute.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tower_steady::store::{PostgresStore, RedisStore, SqliteStore};
use versus::table::{Table, hundredths, whole};
use versus::timing::{is_wanted, send};

use crate::app::{self, RUNS, keyed};
use crate::rows::{Requests, next_number, run};
use crate::servers::{Server, pin, pool, redis_url};

const LATENCY: Duration = Duration::from_millis(5);
const SECOND: Duration = Duration::from_secs(1);
const FLOODERS: u64 = 100;
const FLOOD: Requests = |number| app::post(number % FLOODERS, number);

pub async fn report(table: &mut Table) {
    pin("0");
    if is_wanted("redis") {
        let server = Server::redis();
        let store = RedisStore::connect(redis_url(far_from(server.port))).await.unwrap();
        let mut direct = redis::Client::open(redis_url(server.port)).unwrap();
        let keys = async move || redis::cmd("DBSIZE").query::<u64>(&mut direct).unwrap();
        // Each caller also has a key for its share.
        row(table, "redis", keyed(store), keys, FLOODERS + 1).await;
    }
    let count = "SELECT count(*) FROM tower_steady_records WHERE expires > ";
    if is_wanted("postgres") {
        let server = Server::postgres();
        let store = PostgresStore::connect(pool(far_from(server.port)).await).await.unwrap();
        let (direct, count) =
            (pool(server.port).await, sqlx::AssertSqlSafe(format!("{count}now()")));
        let keys = async move || sqlx::query_scalar::<_, i64>(count).fetch_one(&direct).await;
        row(table, "postgres", keyed(store), async || keys().await.unwrap() as u64, 0).await;
    }
    // No distance, as it is a file.
    if is_wanted("sqlite") {
        pin("1");
        let folder = tempfile::tempdir().unwrap();
        let store = SqliteStore::open(folder.path().join("steady.db")).await.unwrap();
        pin("0");
        let (app, count) =
            (keyed(store.clone()), sqlx::AssertSqlSafe(format!("{count}unixepoch() * 1e6")));
        let keys = async move || {
            let mut transaction = store.begin().await.unwrap();
            sqlx::query_scalar(count).fetch_one(&mut *transaction).await.unwrap()
        };
        row(table, "sqlite", app, keys, 0).await;
    }
}

#[derive(Default)]
struct Tally {
    served: AtomicU64,
    refused: AtomicU64,
    served_micros: AtomicU64,
    refused_micros: AtomicU64,
}

impl Tally {
    async fn send(self: Arc<Self>, mut router: Router, request: http::Request<axum::body::Body>) {
        let start = Instant::now();
        let (count, micros) = match send(&mut router, request).await {
            200 => (&self.served, &self.served_micros),
            503 => (&self.refused, &self.refused_micros),
            other => panic!("a request was answered with {other}"),
        };
        count.fetch_add(1, Relaxed);
        micros.fetch_add(start.elapsed().as_micros() as u64, Relaxed);
    }
}

async fn capacity(router: &Router) -> f64 {
    let mut best = 0.0f64;
    for _ in 0..4 {
        let start = Instant::now();
        best =
            best.max(run(router, FLOOD, 1024, SECOND).await as f64 / start.elapsed().as_secs_f64());
    }
    best
}

/// `keys` counts what the store holds, of which `other_keys` are no records.
async fn row(
    table: &mut Table,
    name: &str,
    router: Router,
    keys: impl AsyncFnOnce() -> u64,
    other_keys: u64,
) {
    RUNS.store(0, Relaxed);
    let flood_time = SECOND * std::env::var("FLOOD_SECONDS").map_or(60, |it| it.parse().unwrap());
    let before = capacity(&router).await;

    let (flood, other) = (Arc::new(Tally::default()), Arc::new(Tally::default()));
    let served = || (flood.served.load(Relaxed) + other.served.load(Relaxed)) as f64;
    let (start, mut tasks, mut sent, mut others_due) = (Instant::now(), JoinSet::new(), 0.0, 0.0);
    let (mut best, mut latest, mut second, mut since) = (before, before, (start, 0.0), start);
    let mut worst = before;
    while let elapsed = start.elapsed()
        && elapsed < flood_time
    {
        if second.0.elapsed() >= SECOND {
            latest = (served() - second.1) / second.0.elapsed().as_secs_f64();
            (best, worst) = (best.max(latest), worst.min(latest));
            second = (Instant::now(), served());
        }
        let step = std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64();
        // After a rise it makes up for the seconds before, at no more than half its rate again.
        let due = (elapsed.as_secs_f64() * best * 2.0).min(sent + step * best * 3.0);
        others_due += step * latest / (FLOODERS + 1) as f64 * 0.75;
        while sent < due {
            tasks.spawn(flood.clone().send(router.clone(), FLOOD(next_number())));
            sent += 1.0;
        }
        while others_due >= 1.0 {
            tasks.spawn(other.clone().send(router.clone(), app::post(FLOODERS, next_number())));
            others_due -= 1.0;
        }
        while let Some(result) = tasks.try_join_next() {
            result.unwrap();
        }
        sleep(Duration::from_millis(1)).await;
    }
    let [offered, goodput] = [sent, served()].map(|count| count / flood_time.as_secs_f64());
    tasks.join_all().await;
    // A store with a million more records may be slower.
    let after = capacity(&router).await;

    let mean_ms = |micros: &AtomicU64, count: &AtomicU64| {
        hundredths(micros.load(Relaxed) as f64 / count.load(Relaxed).max(1) as f64 / 1000.0)
    };
    table.row(&[
        ("store", name.into()),
        ("capacity_before", whole(before)),
        ("capacity_after", whole(after)),
        ("best_second", whole(best)),
        ("worst_second", whole(worst)),
        ("offered", whole(offered)),
        ("times_capacity", hundredths(offered / before.max(after))),
        ("goodput", whole(goodput)),
        ("of_capacity", hundredths(goodput / before.max(after))),
        ("served_ms", mean_ms(&flood.served_micros, &flood.served)),
        ("refused_ms", mean_ms(&flood.refused_micros, &flood.refused)),
        (
            "held_but_never_ran",
            ((keys().await - other_keys) as i64 - RUNS.load(Relaxed) as i64).into(),
        ),
        ("other_served", other.served.load(Relaxed).into()),
        ("other_refused", other.refused.load(Relaxed).into()),
        ("other_ms", mean_ms(&other.served_micros, &other.served)),
    ]);
}

/// Returns a port from which each byte reaches `server` after [`LATENCY`].
fn far_from(server: u16) -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    listener.set_nonblocking(true).unwrap();
    std::thread::spawn(move || {
        versus::timing::in_task(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, server));
            }
        })
    });
    port
}

async fn relay(client: TcpStream, server: u16) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", server)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.into_split(), server.into_split());
    let (wire, mut on_the_way) = mpsc::unbounded_channel();
    tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
    tokio::spawn(async move {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(len @ 1..) = from_client.read(&mut buffer).await {
            _ = wire.send((Instant::now() + LATENCY, buffer[..len].to_vec()));
        }
    });
    while let Some((arrives, bytes)) = on_the_way.recv().await {
        sleep_until(arrives).await;
        to_server.write_all(&bytes).await?;
    }
    Ok(())
}
