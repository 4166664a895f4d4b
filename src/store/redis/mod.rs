//! The store in Redis or Valkey.

mod node;
mod records;
mod sentinel;
mod servers;
mod slots;
mod windows;

use std::collections::BTreeMap;

use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::IntoConnectionInfo;
use redis::sentinel::SentinelClient;

use self::node::Address;
use self::records::Reading;
use self::sentinel::Sentinel;
use self::servers::Servers;
use super::batch::{
    Answer, Answers, Backend, Batcher, DEFAULT_SHARE, Decision, Download, Placement, RecordAnswer,
    RecordOp, Traffic,
};
use super::share::Share;
use super::{
    Change, Charge, Claim, Id, Key, Record, Saved, Standings, Store, StoreError, StoreFuture,
};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::observe::Warning;

/// A store in Redis or Valkey: one server, a primary watched by Sentinel, or a cluster.
///
/// Operations that wait at the same moment share a call of a script, which runs on the server's
/// clock and counts nothing twice. After a restart or a failover the store
/// reconnects by itself. Records are as durable as the server's persistence and replication.
///
/// Clones share the connections. For `rediss://`, turn on one of the redis crate's TLS features.
///
/// ```no_run
/// use tower_steady::store::RedisStore;
///
/// # async fn open() -> Result<(), Box<dyn std::error::Error>> {
/// let store = RedisStore::connect("redis://:password@127.0.0.1:6379").await?;
///
/// let cluster = RedisStore::builder("redis://127.0.0.1:7000")
///     .node("redis://127.0.0.1:7001")
///     .prefix("shop:")
///     .connect()
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore(Batcher<Keyspace>);

struct Keyspace {
    servers: Servers,
    prefix: String,
    share: Share,
    is_share_default: bool,
    trusts_policy: bool,
    reading: Mutex<Option<Reading>>,
    filling: Warning,
}

/// Sets up a [`RedisStore`].
#[must_use]
pub struct RedisStoreBuilder {
    seeds: Vec<redis::RedisResult<Address>>,
    prefix: String,
    max_caller_bytes: Option<u64>,
    is_limits_only: bool,
    trusts_policy: bool,
}

opaque_debug!(RedisStore, RedisStoreBuilder);

/// The hash tag of a caller's keys, which picks their cluster slot. With few enough of them,
/// different callers still share batches.
type Tag = u8;
const TAGS: usize = 256;

fn tag(caller: Id) -> Tag {
    caller.0.to_be_bytes()[0]
}

/// As `{:032x}` gives it, without the cost of formatting three of them for each operation.
fn hex(id: Id) -> [u8; 32] {
    std::array::from_fn(|at| b"0123456789abcdef"[(id.0 >> (124 - 4 * at)) as usize & 15])
}

impl Keyspace {
    /// Replaces `key` with what all of a caller's keys begin with. No version is part of it: a
    /// record of another version must be found, and refused.
    fn start_key(&self, caller: Id, key: &mut Vec<u8>) {
        key.clear();
        let digits = hex(caller);
        for part in [self.prefix.as_bytes(), b"{", &digits[..2], b"}", &digits[2..], b":"] {
            key.extend_from_slice(part);
        }
    }
}

impl RedisStore {
    /// Connects to a server, or to any node of a cluster, with the defaults.
    ///
    /// # Errors
    ///
    /// As for [`RedisStoreBuilder::connect`].
    pub async fn connect(server: impl IntoConnectionInfo) -> Result<Self, StoreError> {
        Self::builder(server).connect().await
    }

    /// Starts from a server, or from any node of a cluster: a URL, or a [`redis::ConnectionInfo`].
    pub fn builder(server: impl IntoConnectionInfo) -> RedisStoreBuilder {
        RedisStoreBuilder::new(Vec::new()).node(server)
    }

    /// Starts from the primary that `sentinel` names. It follows a failover, planned or not.
    ///
    /// The client is the redis crate's, so add `redis = "1"` to your dependencies.
    ///
    /// ```no_run
    /// use redis::sentinel::{SentinelClient, SentinelServerType::Master};
    /// use tower_steady::store::RedisStore;
    ///
    /// # async fn open() -> Result<(), Box<dyn std::error::Error>> {
    /// let sentinels = vec!["redis://127.0.0.1:26379", "redis://127.0.0.1:26380"];
    /// let sentinel = SentinelClient::build(sentinels, String::from("main"), None, Master)?;
    /// let store = RedisStore::sentinel(sentinel).connect().await?;
    /// # Ok(()) }
    /// ```
    pub fn sentinel(sentinel: SentinelClient) -> RedisStoreBuilder {
        RedisStoreBuilder::new(vec![Ok(Address::Sentinel(Sentinel::new(sentinel)))])
    }
}

impl RedisStoreBuilder {
    fn new(seeds: Vec<redis::RedisResult<Address>>) -> Self {
        Self {
            seeds,
            prefix: "steady:".into(),
            max_caller_bytes: None,
            is_limits_only: false,
            trusts_policy: false,
        }
    }

    /// Another node of the same cluster, in case the first is down at the start.
    pub fn node(mut self, node: impl IntoConnectionInfo) -> Self {
        self.seeds.push(node.into_connection_info().map(|info| Address::Fixed(info.into())));
        self
    }

    /// What every key begins with: `steady:`. Applications that share a server need one each.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// The records that one caller may hold before its new keys are refused: a quarter of the
    /// server's `maxmemory`, or 4 GiB if it has none.
    pub fn max_caller_bytes(self, max_caller_bytes: u64) -> Self {
        Self { max_caller_bytes: Some(max_caller_bytes), ..self }
    }

    /// Connects even to a server that evicts keys, for rate limits alone. An evicted count starts
    /// again from nothing. New idempotency keys are still refused there.
    pub fn limits_only(self) -> Self {
        Self { is_limits_only: true, ..self }
    }

    /// Keeps idempotency keys on a server that does not say whether it evicts them, as some hosted
    /// ones do not. Turn eviction off there first. A server that says it evicts is still refused.
    pub fn assume_no_eviction(self) -> Self {
        Self { trusts_policy: true, ..self }
    }

    /// Connects.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, no server answers, or the server's `maxmemory-policy` is not
    /// known to be `noeviction`.
    pub async fn connect(self) -> Result<RedisStore, StoreError> {
        let Self { seeds, prefix, max_caller_bytes, is_limits_only, trusts_policy } = self;
        let wrong = |setting, problem| Err(StoreError::unsent(ConfigError::new(setting, problem)));
        let share =
            Share::new(max_caller_bytes.unwrap_or(DEFAULT_SHARE)).map_err(StoreError::unsent)?;
        if prefix.contains(['{', '}']) {
            return wrong("prefix", "must not hold a brace, which would pick the cluster slot");
        }
        let seeds = seeds.into_iter().collect::<Result<Vec<_>, _>>().map_err(StoreError::unsent)?;
        let has_nodes = seeds.len() > 1;
        let servers = Servers::new(seeds);
        if !servers.discover(&prefix).await? && has_nodes {
            return wrong("node", "is for a cluster, and this server is not part of one");
        }
        let (is_share_default, (reading, filling)) =
            (max_caller_bytes.is_none(), Default::default());
        let keyspace =
            Keyspace { servers, prefix, share, is_share_default, trusts_policy, reading, filling };
        if !is_limits_only {
            keyspace.check().await?;
        }
        Ok(RedisStore(Batcher::new(keyspace)))
    }
}

impl Keyspace {
    /// Sends a batch as one call, or on a sharded server as one for each slot, all at once.
    async fn by_slot<'a, O: Sync, T, F>(
        &self,
        batch: &'a [O],
        caller: impl Fn(&O) -> Id,
        send: impl Fn(Tag, Vec<&'a O>) -> F,
    ) -> Answers<T>
    where
        F: Future<Output = Answers<T>>,
    {
        if !self.servers.is_sharded() {
            match send(0, batch.iter().collect()).await {
                // It has only now turned out to be.
                Err(error) if error.is_unsent() && self.servers.is_sharded() => {}
                answers => return answers,
            }
        }
        let mut slots = BTreeMap::<Tag, Vec<usize>>::new();
        for (place, operation) in batch.iter().enumerate() {
            slots.entry(tag(caller(operation))).or_default().push(place);
        }
        let calls = slots
            .iter()
            .map(|(tag, places)| send(*tag, places.iter().map(|at| &batch[*at]).collect()));
        let mut answers = Vec::with_capacity(batch.len());
        for (result, places) in
            join_all(Vec::from_iter(calls)).await.into_iter().zip(slots.into_values())
        {
            match result {
                Ok(part) if part.len() == places.len() => {
                    answers.extend(places.into_iter().zip(part))
                }
                Ok(_) => {
                    return Err(StoreError::new(
                        "Redis answered for the wrong number of operations",
                    ));
                }
                Err(error) => answers.extend(places.into_iter().map(|at| (at, Err(error.clone())))),
            }
        }
        answers.sort_unstable_by_key(|(place, _)| *place);
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }
}

impl Backend for Keyspace {
    /// Which server a command goes to is settled when it is sent.
    type Connection = Traffic;

    fn shard(&self, caller: Id) -> usize {
        self.servers.place(tag(caller))
    }

    async fn connect(&self, Placement { traffic, shard }: Placement) -> Answer<Traffic> {
        self.servers.prepare(shard, traffic).await.map(|()| traffic)
    }

    async fn decide(&self, _: Traffic, batch: &[Decision]) -> Answers<Standings> {
        let send = |tag, part: Vec<_>| async move { windows::decide(self, tag, &part).await };
        self.by_slot(batch, |decision| decision.charges[0].caller, send).await
    }

    async fn apply(&self, traffic: Traffic, batch: &[RecordOp]) -> Answers<RecordAnswer> {
        let send = |tag, part: Vec<_>| async move { self.apply_in_slot(tag, traffic, &part).await };
        self.by_slot(batch, |operation| operation.key().caller, send).await
    }

    async fn download(&self, _: Traffic, batch: &[Download]) -> Answers<Saved> {
        Ok(join_all(Vec::from_iter(batch.iter().map(|download| self.fetch(download)))).await)
    }
}

impl Store for RedisStore {
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        let is_apart = |pair: &[Charge]| tag(pair[0].caller) != tag(pair[1].caller);
        if self.0.backend().servers.is_sharded() && charges.windows(2).any(is_apart) {
            return slots::charge(self.0.clone(), charges);
        }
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
