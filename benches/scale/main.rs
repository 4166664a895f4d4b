//! Each feature small and large, to show that nothing grows faster than its work.
//!
//! `cargo bench --all-features --bench scale [NAME]`. It starts private Redis and PostgreSQL
//! servers, so `redis-server` and `initdb` must be on the path.
#![expect(dead_code, reason = "the shared modules serve other programs too")]

#[path = "../../examples/grpc/bank/mod.rs"]
mod bank;
mod features;
mod loopback;
#[path = "../../tests/stores/servers.rs"]
mod servers;
mod sizes;
#[path = "../common/timing.rs"]
mod timing;
#[path = "../common/traffic.rs"]
mod traffic;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tower_steady::Store;
use tower_steady::store::{MemoryStore, SqliteStore};

use self::servers::{Postgres, Redis};

type Shared = Arc<dyn Store>;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    sizes::in_process().await;
    features::in_process().await;
    let (redis, postgres) = (Redis::start("").await, Postgres::start().await);
    let memory = MemoryStore::builder().max_record_bytes(4 << 30).build().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let stores: [(&str, Shared); 4] = [
        ("memory", Arc::new(memory)),
        ("redis", Arc::new(redis.store().await)),
        ("postgres", Arc::new(postgres.store().await)),
        ("sqlite", Arc::new(SqliteStore::open(folder.path().join("bench.db")).await.unwrap())),
    ];
    for (name, store) in &stores {
        sizes::on_store(name, store).await;
        features::on_store(name, store).await;
    }
    for (name, store) in &stores {
        loopback::on_store(name, store).await;
    }
    loopback::bare().await;
    sizes::expired_rows(&postgres, &stores[2].1).await;
}

/// Prints the time that `work` takes at each size, in all and for each unit of that size.
async fn grow(name: &str, unit: &str, sizes: &[u64], mut work: impl AsyncFnMut(u64) -> Duration) {
    if !timing::is_wanted(name) {
        return;
    }
    for &size in sizes {
        let mut times = [Duration::ZERO; 3];
        for time in &mut times {
            *time = work(size).await;
        }
        times.sort();
        let each = times[1].as_nanos() as f64 / size as f64;
        println!("{name:<28}{size:>9} {unit:<11}{:>10.2?}{each:>12.2} ns each", times[1]);
    }
}

/// The mean time of `work`, repeated for a twentieth of a second after one run to warm up.
async fn mean(mut work: impl AsyncFnMut()) -> Duration {
    work().await;
    let (start, mut runs) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(50) {
        work().await;
        runs += 1;
    }
    start.elapsed() / runs
}

/// A number that no earlier request has had, for a key or a caller.
fn fresh() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// For the servers, as they start.
async fn eventually(what: &str, mut is_true: impl AsyncFnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(60);
    while !is_true().await {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
