//! Idempotency records in Redis: the other side of `records.lua`.

use std::io::Write;
use std::sync::LazyLock;

use redis::Cmd;

use super::servers::Script;
use super::{Keyspace, tag};
use crate::clock::Time;
use crate::config::ConfigError;
use crate::store::remote::{OVERHEAD, Wanted, micros, unreadable};
use crate::store::{Change, Claim, Id, Key, Progress, Record, Saved, StoreError};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("records.lua")));

/// A word, and what goes with it.
type Reply = Vec<Vec<u8>>;

impl Keyspace {
    /// Fails if the server may evict keys.
    pub(super) async fn check(&self) -> Result<(), StoreError> {
        let key = Key { caller: Id(0), id: Id(0) };
        self.run("check", &key, |_| {}, &()).await.map(drop)
    }

    pub(super) async fn claim(
        &self,
        claim: &Claim,
        waiter: &impl Wanted,
    ) -> Result<Option<Record>, StoreError> {
        let arguments = |command: &mut Cmd| {
            owner(claim, command)
                .arg(&claim.fingerprint.0.to_be_bytes())
                .arg(u8::from(claim.committed));
            command.arg(OVERHEAD).arg(self.max_caller_bytes);
        };
        record(self.run("claim", &claim.key, arguments, waiter).await?)
    }

    pub(super) async fn update(
        &self,
        claim: &Claim,
        change: &Change,
        waiter: &impl Wanted,
    ) -> Result<bool, StoreError> {
        let operation = match change {
            Change::Renew => "renew",
            Change::Commit => "commit",
            Change::Finish(_) => "finish",
            Change::Abandon => "abandon",
            Change::Release => "release",
        };
        let arguments = |command: &mut Cmd| {
            owner(claim, command);
            if let Change::Finish(Some(saved)) = change {
                command.arg(&saved.head[..]).arg(&saved.body[..]);
            }
        };
        Ok(self.run(operation, &claim.key, arguments, waiter).await? == [b"yes"])
    }

    pub(super) async fn inspect(
        &self,
        key: &Key,
        waiter: &impl Wanted,
    ) -> Result<Option<Record>, StoreError> {
        record(self.run("inspect", key, |_| {}, waiter).await?)
    }

    pub(super) async fn forget(&self, key: &Key, waiter: &impl Wanted) -> Result<bool, StoreError> {
        Ok(self.run("forget", key, |_| {}, waiter).await? == [b"yes"])
    }

    async fn run(
        &self,
        operation: &str,
        key: &Key,
        more: impl Fn(&mut Cmd),
        waiter: &impl Wanted,
    ) -> Result<Reply, StoreError> {
        let mut record = Vec::new();
        self.start_key(key.caller, &mut record);
        let share = [&record[..], b"share"].concat();
        _ = write!(record, "r:{:032x}", key.id.0);
        let arguments = |command: &mut Cmd| {
            more(
                command.arg(2).arg(&record).arg(&share).arg(operation).arg(&key.id.0.to_be_bytes()),
            )
        };
        let reply: Reply = self.servers.run(tag(key.caller), &SCRIPT, arguments, waiter).await?;
        match &reply[..] {
            [word] if word == b"filling" => {
                let message =
                    "Redis holds over 60% of its `maxmemory`, and refuses new keys from 87%";
                self.filling.raise(&Time::default(), message);
                Ok(vec![b"free".into()])
            }
            [word] if word == b"full" => Err(StoreError::full()),
            [word] if word == b"unreadable" => Err(unreadable("record")),
            [word, policy] if word == b"evicts" => Err(StoreError::new(ConfigError::new(
                "maxmemory-policy",
                format_args!(
                    "with `{}` Redis may evict an idempotency record, and its request would run \
                     again; set it to `noeviction`, or build the store with `limits_only`",
                    policy.escape_ascii()
                ),
            ))),
            _ => Ok(reply),
        }
    }
}

fn owner<'a>(claim: &Claim, command: &'a mut Cmd) -> &'a mut Cmd {
    command.arg(&claim.token.to_be_bytes()[..]).arg(micros(claim.lease)).arg(micros(claim.ttl))
}

fn record(reply: Reply) -> Result<Option<Record>, StoreError> {
    let mut parts = reply.into_iter();
    let (word, fingerprint) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let response = parts.next().zip(parts.next());
    let progress = match &word[..] {
        b"free" => return Ok(None),
        b"running" => Progress::Running,
        b"unknown" => Progress::Unknown,
        b"done" => Progress::Done(
            response.map(|(head, body)| Saved { head: head.into(), body: body.into() }),
        ),
        _ => return Err(unreadable("record")),
    };
    let fingerprint =
        Id(u128::from_be_bytes(fingerprint.try_into().map_err(|_| unreadable("record"))?));
    Ok(Some(Record { fingerprint, progress }))
}
