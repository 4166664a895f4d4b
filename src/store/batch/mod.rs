//! The batcher: turns a [`Backend`] that takes many operations in one exchange into a [`Store`].
//!
//! Limits, records and large responses each have a queue and connections of their own, so that none
//! waits behind another. So has each shard of a backend.

mod lane;
mod operations;
mod queue;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use self::lane::Lane;
pub(super) use self::operations::{Decision, Download, LARGE, RecordAnswer, RecordOp, Stored};
#[cfg(feature = "redis")]
pub(super) use self::queue::MAX_BATCH;
use self::queue::Operation;
use super::ticket::Ticket;
use super::{
    Change, Charge, Claim, Id, Key, Progress, Record, Saved, Standings, Store, StoreError,
    StoreFuture,
};

/// How long a store may stay silent before its connection is given up.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// How long a store may take over responses of `bytes`: a second more for each MiB.
#[cfg(any(feature = "postgres", feature = "redis"))]
pub(super) fn transfer_time(bytes: usize) -> Duration {
    PATIENCE + Duration::from_micros(bytes as u64)
}

/// Holds a day of 600 requests a minute with responses of 4 KiB.
pub(super) const DEFAULT_SHARE: u64 = 4 << 30;

/// Beyond this many, shards share their queues.
const MAX_SHARDS: usize = 64;

pub(super) type Answer<T> = Result<T, StoreError>;

/// An answer for each operation of a batch, in order, or one error for all.
pub(super) type Answers<T> = Result<Vec<Answer<T>>, StoreError>;

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Traffic {
    Limits,
    Records,
    Uploads,
    Downloads,
}

#[derive(Clone, Copy)]
pub(super) struct Placement {
    #[cfg_attr(not(any(feature = "redis", feature = "sqlite")), expect(dead_code))]
    pub(super) traffic: Traffic,
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(super) shard: usize,
}

/// A store outside this process. No method may hang for good, or repeat what may have taken effect.
pub(super) trait Backend: Send + Sync + 'static {
    type Connection: Send;

    /// The server that holds a caller's data, so that one which hangs does not hold up the others.
    fn shard(&self, _caller: Id) -> usize {
        0
    }

    /// Fails a commit point that the backend could only record after its own handler has gone on.
    fn allow_commit(&self, _claim: &Claim) -> impl Future<Output = Answer<()>> + Send {
        async { Ok(()) }
    }

    /// Gets ready to send one batch. Its errors are [unsent](StoreError::is_unsent).
    fn connect(&self, route: Placement) -> impl Future<Output = Answer<Self::Connection>> + Send;

    fn decide(
        &self,
        connection: Self::Connection,
        batch: &[Decision],
    ) -> impl Future<Output = Answers<Standings>> + Send;

    /// No two operations of a batch belong to one claim.
    fn apply(
        &self,
        connection: Self::Connection,
        batch: &[RecordOp],
    ) -> impl Future<Output = Answers<RecordAnswer>> + Send;

    fn download(
        &self,
        connection: Self::Connection,
        batch: &[Download],
    ) -> impl Future<Output = Answers<Saved>> + Send;
}

pub(super) struct Batcher<B>(Arc<Shared<B>>);

struct Shared<B> {
    backend: Arc<B>,
    shards: [OnceLock<Lanes<B>>; MAX_SHARDS],
    /// Replays of one large response at the same time share one copy of it.
    downloads: Mutex<HashMap<Download, Weak<OnceCell<Answer<Saved>>>>>,
}

struct Lanes<B> {
    limits: Arc<Lane<B, Decision>>,
    records: Arc<Lane<B, RecordOp>>,
    uploads: Arc<Lane<B, RecordOp>>,
    downloads: Arc<Lane<B, Download>>,
}

impl<B> Clone for Batcher<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<B: Backend> Batcher<B> {
    pub(super) fn new(backend: B) -> Self {
        let shards = std::array::from_fn(|_| OnceLock::new());
        Self(Arc::new(Shared { backend: backend.into(), shards, downloads: Mutex::default() }))
    }

    pub(super) fn backend(&self) -> &B {
        &self.0.backend
    }

    fn lanes(&self, caller: Id) -> &Lanes<B> {
        let (backend, shard) = (&self.0.backend, self.0.backend.shard(caller) % MAX_SHARDS);
        let route = |traffic| Placement { traffic, shard };
        self.0.shards[shard].get_or_init(|| Lanes {
            limits: Lane::new(backend, route(Traffic::Limits)),
            records: Lane::new(backend, route(Traffic::Records)),
            uploads: Lane::new(backend, route(Traffic::Uploads)),
            downloads: Lane::new(backend, route(Traffic::Downloads)),
        })
    }

    /// The decision must have a charge, and all of its callers must be on one shard.
    pub(super) fn decide(
        &self,
        decision: Decision,
        ticket: Arc<Ticket>,
    ) -> impl Future<Output = Answer<Standings>> + use<B> {
        let lane = self.lanes(decision.charges[0].caller).limits.clone();
        async move { lane.submit(decision, ticket).await }
    }

    fn change(&self, operation: RecordOp) -> StoreFuture<bool> {
        let (lanes, is_large) = (self.lanes(operation.key().caller), operation.bytes() > LARGE);
        let lane = if is_large { &lanes.uploads } else { &lanes.records }.clone();
        StoreFuture::queued(|ticket| async move {
            if is_large {
                ticket.start_transfer();
            } else if let RecordOp::Update(claim, Change::Commit) = &operation {
                lane.backend.allow_commit(claim).await?;
            }
            Ok(matches!(lane.submit(operation, ticket).await?, RecordAnswer::Changed(true)))
        })
    }

    fn find(&self, operation: RecordOp) -> StoreFuture<Option<Record>> {
        let batcher = self.clone();
        StoreFuture::queued(|ticket| async move {
            let lane = &batcher.lanes(operation.key().caller).records;
            match lane.submit(operation, ticket.clone()).await? {
                RecordAnswer::Changed(_) => Ok(None),
                RecordAnswer::Found(record) => Ok(Some(record)),
                RecordAnswer::Large(download) => {
                    ticket.start_transfer();
                    let progress = Progress::Done(Some(Box::pin(batcher.fetch(download)).await?));
                    Ok(Some(Record { fingerprint: download.fingerprint, progress }))
                }
            }
        })
    }

    async fn fetch(&self, download: Download) -> Answer<Saved> {
        let shared = {
            let mut downloads = self.0.downloads.lock();
            if downloads.len() == downloads.capacity() {
                downloads.retain(|_, shared| shared.strong_count() > 0);
            }
            let shared = downloads.get(&download).and_then(Weak::upgrade).unwrap_or_default();
            downloads.insert(download, Arc::downgrade(&shared));
            shared
        };
        let lane = &self.lanes(download.key.caller).downloads;
        shared.get_or_init(|| lane.submit(download, Arc::new(Ticket::new()))).await.clone()
    }
}

impl<B: Backend> Store for Batcher<B> {
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        if charges.is_empty() {
            return StoreFuture::ready(Ok(Standings::new()));
        }
        let decision = Decision { charges: charges.into(), is_refused: false };
        StoreFuture::queued(|ticket| self.decide(decision, ticket))
    }

    fn claim(&self, claim: &Claim) -> StoreFuture<Option<Record>> {
        self.find(RecordOp::Claim(*claim))
    }

    fn update(&self, claim: &Claim, change: &Change) -> StoreFuture<bool> {
        self.change(RecordOp::Update(*claim, change.clone()))
    }

    fn inspect(&self, key: &Key) -> StoreFuture<Option<Record>> {
        self.find(RecordOp::Inspect(*key))
    }

    fn forget(&self, key: &Key) -> StoreFuture<bool> {
        self.change(RecordOp::Forget(*key))
    }
}

/// Implements [`Store`] for a public type whose only field is a store.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
macro_rules! forward_store {
    ($type:ty) => {
        const _: () = {
            use $crate::store::{
                Change, Charge, Claim, Key, Record, Standings, Store, StoreFuture,
            };

            impl Store for $type {
                fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
                    self.0.charge(charges)
                }

                fn claim(&self, claim: &Claim) -> StoreFuture<Option<Record>> {
                    self.0.claim(claim)
                }

                fn update(&self, claim: &Claim, change: &Change) -> StoreFuture<bool> {
                    self.0.update(claim, change)
                }

                fn inspect(&self, key: &Key) -> StoreFuture<Option<Record>> {
                    self.0.inspect(key)
                }

                fn forget(&self, key: &Key) -> StoreFuture<bool> {
                    self.0.forget(key)
                }
            }
        };
    };
}
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(super) use forward_store;
