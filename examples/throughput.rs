//! Measures what a store can take. It leaves rows or keys behind for a minute, so give it a server
//! of its own.
//!
//! ```text
//! cargo run --release --all-features --example throughput -- redis://127.0.0.1:6379
//! ```

#[path = "common/store.rs"]
mod store;

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tower_steady::store::{Action, Change, Charge, Claim, Key, Saved, StoreError};
use tower_steady::{Quota, Store};

type Shared = Arc<dyn Store>;

const MINUTE: Duration = Duration::from_mins(1);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args().nth(1).ok_or("give the URL of a store")?;
    let store = store::open(&url).await?;
    measure("decisions, one at a time", 1, &store, |store| decide(store, 10_000)).await?;
    measure("decisions, 10,000 callers", 256, &store, |store| decide(store, 10_000)).await?;
    measure("decisions, one caller", 256, &store, |store| decide(store, 1)).await?;
    measure("keyed requests, one at a time", 1, &store, run_once).await?;
    measure("keyed requests, 10,000 callers", 32, &store, run_once).await?;
    Ok(())
}

/// Prints the median of three rounds of a second.
async fn measure<F>(
    name: &str,
    at_once: usize,
    store: &Shared,
    request: fn(Shared) -> F,
) -> Result<(), StoreError>
where
    F: Future<Output = Result<(), StoreError>> + Send + 'static,
{
    let mut rates = [0.0; 3];
    for rate in &mut rates {
        let started = Instant::now();
        let tasks = (0..at_once).map(|_| store.clone()).map(|store| async move {
            let mut count = 0.0;
            while started.elapsed() < Duration::from_secs(1) {
                request(store.clone()).await?;
                count += 1.0;
            }
            Ok(count)
        });
        let counts = tasks.collect::<JoinSet<_>>().join_all().await;
        let total: Result<f64, StoreError> = counts.into_iter().sum();
        *rate = total? / started.elapsed().as_secs_f64();
    }
    rates.sort_by(f64::total_cmp);
    println!("{name}: {:.0} a second", rates[1]);
    Ok(())
}

/// One request in a sliding window that admits them all.
async fn decide(store: Shared, callers: u32) -> Result<(), StoreError> {
    let caller = store.digest(&[&fastrand::u32(..callers).to_be_bytes()]);
    let (limit, quota) = (callers.into(), Quota::new(u32::MAX.into(), MINUTE));
    store.charge(&[Charge::new(caller, limit, quota, Action::Take(1))]).await.map(drop)
}

/// Claims a new key and stores a response of 1 KiB.
async fn run_once(store: Shared) -> Result<(), StoreError> {
    let token = fastrand::u64(..);
    let id = store.digest(&[&token.to_be_bytes()]);
    let key = Key { caller: store.digest(&[&(token % 10_000).to_be_bytes()]), id };
    let claim = Claim::new(key, id, token, MINUTE, MINUTE);
    store.claim(&claim).await?;
    let saved = Saved { head: vec![1; 24].into(), body: vec![0; 1000].into() };
    store.update(&claim, &Change::Finish(Some(saved))).await.map(drop)
}
