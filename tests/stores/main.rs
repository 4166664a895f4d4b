//! The stores against real servers, which each test starts for itself. `tests/run` installs them.

#[macro_use]
#[path = "../common/changed.rs"]
mod changed;

mod app;
mod everywhere;
mod formats;
mod metering;
mod outages;
mod payments;
mod postgres;
mod pressure;
mod proxy;
mod redis;
mod sequences;
mod servers;
mod sqlite;
mod topology;
mod windows;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tower_steady::store::{Action, Charge, Claim, Id, Key, Saved, Standing};
use tower_steady::{Quota, Store};

const HOUR: Duration = Duration::from_hours(1);

/// Waits until `is_true` holds, for far longer than it should need.
async fn eventually(what: &str, mut is_true: impl AsyncFnMut() -> bool) {
    let give_up = Instant::now() + Duration::from_secs(60);
    while !is_true().await {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Starts logging, and returns a way to read all that any test has logged.
fn logged() -> impl Fn() -> String {
    struct Log;
    static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    impl std::io::Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            TEXT.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    // For the whole process, as other threads would otherwise cache that nobody listens.
    _ = tracing_subscriber::fmt().with_writer(|| Log).try_init();
    tracing::callsite::rebuild_interest_cache();
    || String::from_utf8_lossy(&TEXT.lock().unwrap()).into_owned()
}

/// A number that no other call returns. Its bits are spread, as a digest's are.
fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn new_id() -> Id {
    Id(u128::from(unique()) << 64 | u128::from(unique()))
}

/// A new caller's request, against 100 an hour.
fn charge() -> Charge {
    Charge::new(new_id(), 1, Quota::per_hour(100), Action::Take(1))
}

async fn act(store: &impl Store, charge: Charge, action: Action) -> Standing {
    store.charge(&[changed!(charge, action = action)]).await.unwrap()[0]
}

/// A new caller's claim.
fn claim() -> Claim {
    Claim::new(Key { caller: new_id(), id: new_id() }, new_id(), unique(), HOUR, HOUR)
}

fn saved(size: usize) -> Option<Saved> {
    Some(Saved { head: b"\x01\0\xc8\0\0\0\0"[..].into(), body: vec![7; size].into() })
}
