//! Idempotency records in Redis: the other side of `records.lua`.
//!
//! A large response never passes through a script, which would hold up the server. It is sent to a
//! key of its own with `SET`, which the script then renames, and is read with `GET`.

use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use hashbrown::HashTable;
use redis::{Cmd, Value};
use tokio::time::Instant;

use super::servers::{Script, Target};
use super::{Keyspace, Tag, hex, tag};
use crate::clock::Time;
use crate::config::ConfigError;
use crate::store::batch::{
    Answer, Answers, Download, LARGE, MAX_BATCH, RecordAnswer, RecordOp, Stored, Traffic,
};
use crate::store::record::micros;
use crate::store::share::WARN_FROM;
use crate::store::ticket::TRANSFER_TIME;
use crate::store::{Change, Id, Key, RecordState, Saved, StoreError};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("records.lua")));

const STATE_SIZE: usize = 42;
const INLINE: u8 = 1;
const APART: u8 = 2;

/// What the script says of the server.
struct Status {
    now: u64,
    percent_full: i64,
    max_share: i64,
    policy: String,
}

/// A server that was found not to evict, and to be far from full.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    place: usize,
    taken: Instant,
    max_share: i64,
}

/// For this long batches go by a [`Reading`]. `INFO` takes as long as several requests do.
const READING_LASTS: Duration = Duration::from_millis(10);

impl Keyspace {
    /// Fails if the server may evict keys, and warns if a restart would lose them.
    pub(super) async fn check(&self) -> Result<(), StoreError> {
        let Status { policy, .. } = self.run(0, Traffic::Records, &[], &[], None).await?.0;
        if policy != "noeviction" {
            return Err(evicts(&policy));
        }
        let target = Target { tag: 0, traffic: Traffic::Records, bytes: 0 };
        let info = self.servers.send(target, redis::cmd("INFO").arg("persistence")).await;
        let info = info.ok().and_then(|info| redis::from_redis_value::<String>(info).ok());
        if info.is_some_and(|info| info.contains("aof_enabled:0")) {
            tracing::warn!(
                target: "tower_steady",
                "if Redis restarts it forgets the idempotency keys since its last snapshot, and their \
                 requests can run again; set `appendonly yes`"
            );
        }
        Ok(())
    }

    /// `kind` is `r` for a record, `b` for its large response, and `u` for one on its way there.
    fn write_key(&self, kind: u8, key: &Key, name: &mut Vec<u8>) {
        self.start_key(key.caller, name);
        name.extend([kind, b':']);
        name.extend(hex(key.id));
    }

    fn staging_key(&self, key: &Key, token: u64) -> Vec<u8> {
        let mut name = Vec::new();
        self.write_key(b'u', key, &mut name);
        _ = write!(name, ":{token:016x}");
        name
    }

    /// All of `batch` must be for the server and the slot of `tag`.
    pub(super) async fn apply_in_slot(
        &self,
        tag: Tag,
        traffic: Traffic,
        batch: &[&RecordOp],
    ) -> Answers<RecordAnswer> {
        let mut staged = vec![0; batch.len()];
        for (operation, size) in batch.iter().zip(&mut staged) {
            if let (Some(claim), Some(saved)) = (operation.claim(), operation.response())
                && saved.size() > LARGE
            {
                *size = Box::pin(self.upload(&claim.key, claim.token, saved)).await?;
            }
        }
        let (place, taken) = (self.servers.place(tag), Instant::now());
        let reading = self.reading.lock().filter(|last| {
            traffic == Traffic::Records && last.place == place && taken < last.taken + READING_LASTS
        });
        let (status, replies) = self.run(tag, traffic, batch, &staged, reading).await?;
        if status.percent_full as f64 >= WARN_FROM * 100.0 {
            let message = "Redis holds over 60% of its `maxmemory`, and refuses new keys from 87%";
            self.filling.raise(&Time::default(), message);
            *self.reading.lock() = None;
        } else if reading.is_none() && status.policy == "noeviction" {
            *self.reading.lock() = Some(Reading { place, taken, max_share: status.max_share });
        }
        Ok(batch
            .iter()
            .zip(replies)
            .map(|(operation, it)| self.outcome(operation, it, &status))
            .collect())
    }

    /// Returns the response's size, or zero if the server has no room for it.
    async fn upload(&self, key: &Key, token: u64, saved: &Saved) -> Answer<u32> {
        let target =
            Target { tag: tag(key.caller), traffic: Traffic::Uploads, bytes: saved.size() };
        let head_len = (saved.head.len() as u32).to_be_bytes();
        let mut set = redis::cmd("SET");
        set.arg(self.staging_key(key, token));
        set.arg([&token.to_be_bytes()[..], &head_len, &saved.head, &saved.body].concat());
        set.arg("EX").arg(TRANSFER_TIME.as_secs());
        match self.servers.send(target, &set).await {
            Ok(_) => Ok(saved.size() as u32),
            Err(error) if error.is_full() => Ok(0),
            Err(error) => Err(error),
        }
    }

    pub(super) async fn fetch(&self, download: &Download) -> Answer<Saved> {
        let Download { key, token, size, .. } = download;
        let target = Target { tag: tag(key.caller), traffic: Traffic::Downloads, bytes: *size };
        let (mut name, token) = (Vec::new(), token.to_be_bytes());
        self.write_key(b'b', key, &mut name);
        let saved = match self.servers.send(target, redis::cmd("GET").arg(&name)).await? {
            Value::BulkString(value) if value.starts_with(&token) => {
                split(Bytes::from(value).slice(8..))
            }
            _ => {
                // Version 1 kept it in the record's hash.
                self.write_key(b'r', key, &mut name);
                let mut read = redis::cmd("HMGET");
                let fields = self
                    .servers
                    .send(target, read.arg(&name).arg(&["state", "head", "body"]))
                    .await?;
                let fields: Option<[Vec<u8>; 3]> =
                    redis::from_redis_value::<Vec<Option<Vec<u8>>>>(fields).ok().and_then(
                        |fields| fields.into_iter().collect::<Option<Vec<_>>>()?.try_into().ok(),
                    );
                let fields = fields.filter(|[state, ..]| state.get(2..10) == Some(&token));
                fields.map(|[_, head, body]| Saved { head: head.into(), body: body.into() })
            }
        };
        saved.ok_or_else(|| StoreError::damaged("response"))
    }

    /// `staged` has the size of each large response that has been uploaded, and otherwise zero.
    async fn run(
        &self,
        tag: Tag,
        traffic: Traffic,
        batch: &[&RecordOp],
        staged: &[u32],
        reading: Option<Reading>,
    ) -> Result<(Status, impl Iterator<Item = Value> + use<>), StoreError> {
        let (keys, key_numbers) =
            distinct(batch.iter().map(|operation| *operation.key()), |key| key.id);
        let (callers, caller_numbers) =
            distinct(batch.iter().map(|it| it.key().caller), |caller| *caller);
        let mut packed = Vec::with_capacity(12 + batch.len() * 47);
        packed.extend([batch.len(), keys.len(), callers.len()].map(|count| count as u8));
        let (max_share, trust) = match reading {
            Some(reading) => (reading.max_share as f64, 2),
            None if self.is_share_default => (-(self.share.max as f64), self.trusts_policy.into()),
            None => (self.share.max as f64, self.trusts_policy.into()),
        };
        packed.put_f64(max_share);
        packed.put_u8(trust);
        let mut apart = Vec::new();
        for (at, (operation, size)) in batch.iter().zip(staged).enumerate() {
            packed.extend([key_numbers[at], caller_numbers[at]]);
            pack(operation, *size, &mut packed);
            if let (Some(claim), 1..) = (operation.claim(), size) {
                apart.push(self.staging_key(&claim.key, claim.token));
            }
            if *size > 0 || matches!(operation, RecordOp::Forget(_)) {
                self.write_key(b'b', operation.key(), apart.push_mut(Vec::new()));
            }
        }
        // Some servers demand a key, to know where to run the script.
        if batch.is_empty() {
            self.start_key(Id(0), apart.push_mut(Vec::new()));
        }
        let arguments = |command: &mut Cmd| {
            let mut scratch = Vec::new();
            command.arg(keys.len() + callers.len() + apart.len());
            for key in &keys {
                self.write_key(b'r', key, &mut scratch);
                command.arg(&scratch[..]);
            }
            for caller in &callers {
                self.start_key(*caller, &mut scratch);
                scratch.extend_from_slice(b"used");
                command.arg(&scratch[..]);
            }
            command.arg(&apart).arg(&packed[..]);
            for (operation, size) in batch.iter().zip(staged) {
                let (RecordOp::Update(_, Change::Finish(saved)), 0) = (operation, size) else {
                    continue;
                };
                scratch.clear();
                scratch.put_bytes(0, STATE_SIZE);
                if let Some(saved) = saved.as_ref().filter(|saved| saved.size() <= LARGE) {
                    scratch.put_u8(INLINE);
                    scratch.put_u32(saved.head.len() as u32);
                    scratch.put_slice(&saved.head);
                    scratch.put_slice(&saved.body);
                }
                command.arg(&scratch[..]);
            }
        };
        let target = Target { tag, traffic, bytes: 0 };
        let reply = self.servers.run(target, &SCRIPT, arguments).await?;
        let mut replies = reply.into_sequence().unwrap_or_default().into_iter();
        let status = redis::from_redis_value(replies.next().unwrap_or(Value::Nil));
        let (now, percent_full, max_share, policy) = status.map_err(StoreError::new)?;
        Ok((Status { now, percent_full, max_share, policy }, replies))
    }

    fn outcome(&self, operation: &RecordOp, reply: Value, status: &Status) -> Answer<RecordAnswer> {
        let damaged = || StoreError::damaged("record");
        let caller = operation.key().caller;
        match reply {
            Value::Int(held) => {
                if held > 0 && held as f64 >= status.max_share as f64 * WARN_FROM {
                    self.share.warn(caller, held as f64 / status.max_share as f64);
                }
                Ok(RecordAnswer::Changed(held >= 0))
            }
            Value::BulkString(value) => {
                let (state, stored) = read(value.into()).ok_or_else(damaged)?;
                Ok(operation.found(&state, stored, status.now))
            }
            Value::Array(words) => Err(match &words[..] {
                [Value::BulkString(word), Value::Int(0)] if word == b"full" => StoreError::full(),
                [Value::BulkString(word), Value::Int(wait)] if word == b"full" => {
                    self.share.warn(caller, 1.0);
                    StoreError::full_for(Duration::from_micros(wait.unsigned_abs()))
                }
                [Value::BulkString(word)] if word == b"evicts" => evicts(&status.policy),
                [Value::BulkString(word)] if word == b"unstaged" => {
                    StoreError::unsent("Redis lost a response before it was stored")
                }
                _ => damaged(),
            }),
            _ => Err(damaged()),
        }
    }
}

/// The items that differ, and for each item its number among those, from 1.
fn distinct<T: PartialEq>(
    items: impl ExactSizeIterator<Item = T>,
    digest: impl Fn(&T) -> Id,
) -> (Vec<T>, Vec<u8>) {
    const { assert!(MAX_BATCH <= u8::MAX as usize) };
    let (mut kept, mut places) =
        (Vec::with_capacity(items.len()), HashTable::with_capacity(items.len()));
    let hash = |item: &T| digest(item).halves().0;
    let numbers = items.map(|item| {
        let place =
            places.entry(hash(&item), |at: &usize| kept[*at] == item, |at| hash(&kept[*at]));
        let place = *place.or_insert(kept.len()).get();
        kept.extend((place == kept.len()).then_some(item));
        place as u8 + 1
    });
    let numbers = numbers.collect();
    (kept, numbers)
}

fn pack(operation: &RecordOp, staged: u32, packed: &mut Vec<u8>) {
    packed.put_u8(match operation {
        RecordOp::Claim(claim) => claim.committed.into(),
        RecordOp::Inspect(_) => 2,
        RecordOp::Forget(_) => 3,
        RecordOp::Update(_, Change::Renew) => 4,
        RecordOp::Update(_, Change::Commit) => 5,
        RecordOp::Update(_, Change::Abandon) => 6,
        RecordOp::Update(_, Change::Release) => 7,
        RecordOp::Update(_, Change::Finish(_)) => 8,
    });
    match operation.claim() {
        Some(claim) => {
            packed.put_u64(claim.token);
            packed.put_u128(claim.fingerprint.0);
            packed.put_f64(micros(claim.lease) as f64);
            packed.put_f64(micros(claim.ttl) as f64);
        }
        None => packed.put_bytes(0, 40),
    }
    packed.put_u32(staged);
}

fn read(mut value: Bytes) -> Option<(RecordState, Stored)> {
    let state = RecordState::from_bytes(value.get(..STATE_SIZE)?)?;
    value.advance(STATE_SIZE);
    let stored = match value.try_get_u8().ok() {
        None => Stored::Inline(None),
        Some(INLINE) => Stored::Inline(Some(split(value)?)),
        Some(APART) => Stored::Large(value.try_get_u32().ok()? as usize),
        Some(_) => return None,
    };
    Some((state, stored))
}

/// Reads the length of a head, the head and the body.
fn split(mut value: Bytes) -> Option<Saved> {
    let head_len = value.try_get_u32().ok()? as usize;
    (head_len <= value.len()).then(|| Saved { head: value.split_to(head_len), body: value })
}

fn evicts(policy: &str) -> StoreError {
    let problem = match policy {
        "" => "the server does not say whether it evicts keys, and an evicted idempotency record \
               would let its request run again; see to it that it does not and build the store with \
               `assume_no_eviction`, or build it with `limits_only`"
            .to_owned(),
        _ => format!(
            "with `{}` Redis may evict an idempotency record, and its request would run again; set \
             it to `noeviction`, or build the store with `limits_only`",
            policy.escape_default()
        ),
    };
    StoreError::unsent(ConfigError::new("maxmemory-policy", problem))
}
