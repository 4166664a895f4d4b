//! The store inside the process.

mod records;
mod windows;

use std::hash::Hasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use siphasher::sip128::{Hasher128, SipHasher13};

use self::records::Records;
use self::windows::Windows;
use super::share::{Share, WARN_FROM};
use super::{Change, Charge, Claim, Id, Key, Record, Standing, Standings, Store, StoreFuture};
use crate::clock::{Clock, Time};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::observe::{self, Warning};

const MIB: usize = 1 << 20;

/// Enough tables that growing or sweeping one does not stall a request, and few enough that their
/// locks stay in the processor's cache.
const SHARDS: usize = 128;
/// Microseconds between the sweeps of two neighbouring shards: a full round takes ten seconds.
const SWEEP_STEP: u64 = 10_000_000 / SHARDS as u64;
/// The entries that one operation may visit while sweeps are behind.
const SWEEP_BATCH: usize = 1024;
/// The records that one operation may free. Each costs one microsecond, and up to eight while the
/// allocator joins the last of many.
const SWEEP_RECORDS: usize = 32;
/// How often a claim sweeps before it is refused, as its room may be taken by expired records.
const CLAIM_SWEEPS: usize = 8;

/// A store for tests and for short rate limits. It holds until the process ends, and is shared by
/// its clones.
///
/// Expired entries are swept a little at a time by the requests that follow; it runs no task.
///
/// ```
/// use tower_steady::store::MemoryStore;
///
/// let store = MemoryStore::builder().max_record_bytes(4 << 30).build()?;
/// # Ok::<(), tower_steady::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct MemoryStore(Arc<Shared>);

struct Shared {
    time: Time,
    origin: Instant,
    hasher: SipHasher13,
    windows: Windows,
    records: Records,
    next_sweep: AtomicU64,
    next_shard: Mutex<usize>,
}

/// Sets the caps and the clock of a [`MemoryStore`].
#[derive(Debug)]
#[must_use]
pub struct MemoryStoreBuilder {
    time: Time,
    max_limit_bytes: usize,
    max_record_bytes: usize,
    max_caller_bytes: Option<usize>,
}

opaque_debug!(MemoryStore);

impl MemoryStoreBuilder {
    /// The store's clock. Give it the same one as the layers.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: Time::new(clock), ..self }
    }

    /// The memory for rate limits: 256 MiB, about 3.6 million callers.
    ///
    /// When it is full, known callers keep their counts, and newcomers are counted in small groups.
    pub fn max_limit_bytes(self, max_limit_bytes: usize) -> Self {
        Self { max_limit_bytes, ..self }
    }

    /// The memory for idempotency records: 1 GiB.
    ///
    /// New keys are refused from seven eighths of it, which leaves room for running requests.
    pub fn max_record_bytes(self, max_record_bytes: usize) -> Self {
        Self { max_record_bytes, ..self }
    }

    /// The records that one caller may hold before its new keys are refused: a quarter of all.
    pub fn max_caller_bytes(self, max_caller_bytes: usize) -> Self {
        Self { max_caller_bytes: Some(max_caller_bytes), ..self }
    }

    /// Builds the store.
    ///
    /// # Errors
    ///
    /// If a cap is too small to hold anything.
    pub fn build(self) -> Result<MemoryStore, ConfigError> {
        for (setting, bytes, least) in [
            ("max_limit_bytes", self.max_limit_bytes, MIB),
            ("max_record_bytes", self.max_record_bytes, 4096),
        ] {
            if bytes < least {
                return Err(ConfigError::new(setting, format_args!("must be at least {least}")));
            }
        }
        let share = Share::new(self.max_caller_bytes.unwrap_or(self.max_record_bytes / 4) as u64)?;
        Ok(MemoryStore(Arc::new(Shared {
            origin: self.time.now(),
            time: self.time.clone(),
            hasher: SipHasher13::new_with_key(uuid::Uuid::new_v4().as_bytes()),
            windows: Windows::new(self.max_limit_bytes, self.time),
            records: Records::new(self.max_record_bytes, share),
            next_sweep: AtomicU64::new(0),
            next_shard: Mutex::new(0),
        })))
    }
}

impl MemoryStore {
    /// A store with the default caps, on the system's clock.
    pub fn new() -> Self {
        Self::on(Time::default())
    }

    /// Starts from the defaults.
    pub fn builder() -> MemoryStoreBuilder {
        MemoryStoreBuilder {
            time: Time::default(),
            max_limit_bytes: 256 * MIB,
            max_record_bytes: 1024 * MIB,
            max_caller_bytes: None,
        }
    }

    pub(crate) fn on(time: Time) -> Self {
        MemoryStoreBuilder { time, ..Self::builder() }.build().expect("the defaults are valid")
    }

    /// The bytes that count against the two caps, together.
    pub fn used_bytes(&self) -> usize {
        self.0.windows.budget.used() + self.0.records.budget.used()
    }

    pub(super) fn time(&self) -> &Time {
        &self.0.time
    }

    /// [`Store::charge`], for a layer that has just read the store's clock.
    #[inline]
    pub(crate) fn charge_at(&self, charges: &[Charge], now: Instant) -> Standings {
        self.0.windows.charge(charges, self.tick_at(now))
    }

    /// The same for one charge.
    #[inline(always)]
    pub(crate) fn charge_one(&self, charge: &Charge, now: Instant) -> Standing {
        self.0.windows.charge_one(charge, self.tick_at(now))
    }

    #[inline]
    fn tick(&self) -> u64 {
        self.tick_at(self.0.time.now())
    }

    /// The time in microseconds, after sweeping what is due. Never zero, which is no stamp.
    #[inline]
    fn tick_at(&self, now: Instant) -> u64 {
        let elapsed = now.saturating_duration_since(self.0.origin);
        let now = 1 + elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros());
        if now >= self.0.next_sweep.load(Relaxed) {
            self.0.sweep(now);
        }
        now
    }
}

impl Shared {
    #[cold]
    fn sweep(&self, now: u64) {
        let Some(mut shard) = self.next_shard.try_lock() else { return };
        let mut due =
            self.next_sweep.load(Relaxed).max(now.saturating_sub(SWEEP_STEP * SHARDS as u64));
        let (mut visited, mut allowance) = (0, SWEEP_RECORDS);
        while due <= now && visited < SWEEP_BATCH {
            visited += self.records.sweep(*shard, now, &mut allowance);
            if allowance == 0 {
                // The next operation goes on with this shard.
                break;
            }
            visited += self.windows.sweep(*shard, now);
            *shard = (*shard + 1) % SHARDS;
            due += SWEEP_STEP;
        }
        self.next_sweep.store(due, Relaxed);
        let fullness = |budget: &ByteCap| budget.fullness(&self.time);
        observe::fullness(fullness(&self.windows.budget), fullness(&self.records.budget));
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl Store for MemoryStore {
    /// SipHash under a random key, which no other process needs to know.
    #[inline]
    fn digest(&self, parts: &[&[u8]]) -> Id {
        let mut hasher = self.0.hasher;
        parts.iter().for_each(|part| hasher.write(part));
        Id(hasher.finish128().into())
    }

    #[inline]
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        StoreFuture::ready(Ok(self.charge_at(charges, self.0.time.now())))
    }

    fn claim(&self, claim: &Claim) -> StoreFuture<Option<Record>> {
        let attempt = || self.0.records.claim(claim, self.tick());
        let found = (0..CLAIM_SWEEPS).find_map(|_| attempt());
        StoreFuture::ready(
            found.ok_or_else(|| self.0.records.refusal(claim.key.caller, self.tick())),
        )
    }

    fn update(&self, claim: &Claim, change: &Change) -> StoreFuture<bool> {
        StoreFuture::ready(Ok(self.0.records.update(claim, change, self.tick())))
    }

    fn inspect(&self, key: &Key) -> StoreFuture<Option<Record>> {
        StoreFuture::ready(Ok(self.0.records.inspect(key, self.tick())))
    }

    fn forget(&self, key: &Key) -> StoreFuture<bool> {
        StoreFuture::ready(Ok(self.0.records.forget(key, self.tick())))
    }
}

/// The shard of a digest. Its table hashes by the other half.
#[inline]
fn shard_of(id: Id) -> usize {
    id.halves().1 as usize % SHARDS
}

fn shards<T: Default>() -> Box<[Mutex<T>]> {
    (0..SHARDS).map(|_| Mutex::default()).collect()
}

/// The bytes that one part of the store holds.
struct ByteCap {
    setting: &'static str,
    used: AtomicUsize,
    max: usize,
    filling: Warning,
}

impl ByteCap {
    fn new(setting: &'static str, max: usize) -> Self {
        Self { setting, used: AtomicUsize::new(0), max, filling: Warning::default() }
    }

    #[inline]
    fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    #[inline]
    fn resize(&self, before: usize, after: usize) {
        if before != after {
            self.used.fetch_add(after.wrapping_sub(before), Relaxed);
        }
    }

    /// The fraction in use. Warns if that is getting large.
    fn fullness(&self, time: &Time) -> f64 {
        let ratio = self.used() as f64 / self.max as f64;
        if ratio >= WARN_FROM {
            let message = format_args!(
                "the memory store holds {:.0}% of its `{}`",
                ratio * 100.0,
                self.setting
            );
            self.filling.raise(time, message);
        }
        ratio
    }
}
