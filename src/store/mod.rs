//! Where counts and records live: the [`Store`] trait and its implementations.
//!
//! Applications only choose a store. The other types here are for writing one.

#[cfg(any(feature = "postgres", feature = "redis", feature = "sqlite"))]
mod batch;
#[cfg(feature = "conformance")]
pub mod conformance;
mod error;
mod future;
mod memory;
#[cfg(feature = "postgres")]
mod postgres;
mod record;
#[cfg(feature = "redis")]
mod redis;
mod share;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
mod sqlite;
mod ticket;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

pub use self::error::StoreError;
pub(crate) use self::future::Bounded;
pub use self::future::StoreFuture;
pub use self::memory::{MemoryStore, MemoryStoreBuilder};
#[cfg(feature = "postgres")]
pub use self::postgres::{PostgresStore, PostgresStoreBuilder};
pub use self::record::RecordState;
#[cfg(feature = "redis")]
pub use self::redis::{RedisStore, RedisStoreBuilder};
#[cfg(feature = "sqlite")]
pub use self::sqlite::{SqliteStore, SqliteStoreBuilder};
use crate::quota::Quota;
pub use crate::quota::{Action, Standing, Window};
pub use crate::wire::saved::Saved;

/// Keeps the counts of rate limits and the records of idempotency keys.
///
/// Each method is one atomic operation, on the store's own clock. The layers bound how long they
/// wait, so a returned future may be dropped at any point. An implementation must never repeat an
/// operation that may already have taken effect. [`Window`] and [`RecordState`] hold the rules, so
/// that a store need only load them, apply them and write them back.
pub trait Store: Any + Send + Sync {
    /// Names a caller or a key, given as `parts` that are read end to end, without revealing it.
    ///
    /// Equal input gives an equal result on every server that shares the store, and nobody must be
    /// able to find two inputs with one result. The default is the first half of SHA-256.
    fn digest(&self, parts: &[&[u8]]) -> Id {
        let hash = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
        Id((&hash[..]).get_u128())
    }

    /// Applies each charge to its [`Window`], and returns their standings in the same order.
    ///
    /// The request is admitted if every window [admits](Window::admits) its action; then each is
    /// [applied](Window::apply) with that verdict. No two charges name the same window.
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings>;

    /// Takes a free key and returns `None`, or returns the record that holds it.
    ///
    /// A key is free if it has no record, if its record has expired, or if its lease lapsed before
    /// it was committed. Repeating a claim that still holds its lease returns `None` again. A new
    /// record that the store or the caller's share has no room for is [`StoreError::full`].
    fn claim(&self, claim: &Claim) -> StoreFuture<Option<Record>>;

    /// Changes the record that `claim` made. Returns `false`, and changes nothing, if the key is
    /// free or has another token.
    ///
    /// A finished record never changes: `Finish` returns `true` again, and the others `false`.
    fn update(&self, claim: &Claim, change: &Change) -> StoreFuture<bool>;

    /// Returns a key's record, or `None` if it is free.
    fn inspect(&self, key: &Key) -> StoreFuture<Option<Record>>;

    /// Frees a key whatever its state, and returns whether it had a record.
    fn forget(&self, key: &Key) -> StoreFuture<bool>;
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn digest(&self, parts: &[&[u8]]) -> Id {
        (**self).digest(parts)
    }

    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        (**self).charge(charges)
    }

    fn claim(&self, claim: &Claim) -> StoreFuture<Option<Record>> {
        (**self).claim(claim)
    }

    fn update(&self, claim: &Claim, change: &Change) -> StoreFuture<bool> {
        (**self).update(claim, change)
    }

    fn inspect(&self, key: &Key) -> StoreFuture<Option<Record>> {
        (**self).inspect(key)
    }

    fn forget(&self, key: &Key) -> StoreFuture<bool> {
        (**self).forget(key)
    }
}

/// A 128-bit digest. Where a store keeps bytes, they are big-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u128);

impl Id {
    #[inline]
    pub(crate) fn halves(self) -> (u64, u64) {
        (self.0 as u64, (self.0 >> 64) as u64)
    }
}

/// One [`Standing`] for each [`Charge`]. Build it with `collect`.
pub type Standings = SmallVec<Standing, 3>;

/// An action on one caller's window in one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Charge {
    /// Whose window.
    pub caller: Id,
    /// A hash of the limit's name.
    pub limit: u64,
    /// The quota in force, which may differ from one charge to the next.
    pub quota: Quota,
    /// What to do.
    pub action: Action,
}

impl Charge {
    /// A charge such as the layers make, to test a store with.
    pub const fn new(caller: Id, limit: u64, quota: Quota, action: Action) -> Self {
        Self { caller, limit, quota, action }
    }

    /// Tells this window from the caller's others. Each algorithm of a limit has its own.
    #[inline]
    pub fn window(&self) -> u64 {
        self.limit.wrapping_add(self.quota.family())
    }
}

/// One caller's idempotency key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// Whose share of the store it uses.
    pub caller: Id,
    /// A digest of the caller and the key together.
    pub id: Id,
}

/// One attempt to own a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Claim {
    /// The key.
    pub key: Key,
    /// A hash of the request.
    pub fingerprint: Id,
    /// Random, and new for each attempt, so that an earlier owner's updates are refused.
    pub token: u64,
    /// Whether the record starts out committed.
    pub committed: bool,
    /// How long the key is held without a renewal.
    pub lease: Duration,
    /// How long a record lives once it is finished, or once its lease has lapsed after the commit.
    pub ttl: Duration,
}

impl Claim {
    /// A claim that starts out committed, to test a store with.
    pub const fn new(
        key: Key,
        fingerprint: Id,
        token: u64,
        lease: Duration,
        ttl: Duration,
    ) -> Self {
        Self { key, fingerprint, token, committed: true, lease, ttl }
    }
}

/// A change that a key's owner makes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// Starts the lease again.
    Renew,
    /// Marks the record committed, and starts the lease again.
    Commit,
    /// Marks the record done. A store with no room for the response keeps `None` instead, as it does
    /// for a caller who is well past its share.
    Finish(Option<Saved>),
    /// Lets the lease lapse now, as a crash would later.
    Abandon,
    /// Frees the key, committed or not.
    Release,
}

/// What a store knows of a key that is not free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The fingerprint of the request that claimed it.
    pub fingerprint: Id,
    /// How far that request came.
    pub progress: Progress,
}

/// How far the request that claimed a key came.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Its lease holds.
    Running,
    /// Its lease lapsed after the commit point.
    Unknown,
    /// It finished, with this response if one could be kept.
    Done(Option<Saved>),
}
