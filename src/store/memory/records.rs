//! Idempotency records in memory. A record's shard is locked before its caller's share, never after.

use std::time::Duration;

use bytes::Bytes;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use parking_lot::Mutex;

use super::{ByteCap, shard_of, shards};
use crate::heap::boxed;
use crate::store::share::Share;
use crate::store::{Change, Claim, Id, Key, Record, RecordState, Saved, StoreError};

/// What a record costs besides its response: the row, its table slots and allocator headers.
const OVERHEAD: usize = 256;

/// The records that a refusal looks through, to say when there will be room.
const SAMPLE: usize = 4096;

pub(super) struct Records {
    rows: Box<[Mutex<HashTable<Slot>>]>,
    shares: Box<[Mutex<HashTable<(Id, usize)>>]>,
    share: Share,
    pub(super) budget: ByteCap,
}

/// The hash and the expiry stay in the table, so that growing and sweeping follow no pointer.
struct Slot {
    hash: u64,
    expires: u64,
    row: Box<Row>,
}

struct Row {
    key: Key,
    state: RecordState,
    response: Option<Kept>,
}

/// A response in one allocation of its own, so that it pins no larger buffer that it was cut from.
struct Kept {
    bytes: Bytes,
    head_len: usize,
    /// A body that is too large to copy.
    apart: Option<Bytes>,
}

impl Kept {
    const MAX_COPIED: usize = 16 * 1024;

    fn new(Saved { head, body }: &Saved) -> Self {
        let apart = (body.len() > Self::MAX_COPIED).then(|| body.clone());
        let bytes = [&head[..], if apart.is_some() { &[] } else { body }].concat().into();
        Self { bytes, head_len: head.len(), apart }
    }

    fn saved(&self) -> Saved {
        let mut rest = self.bytes.clone();
        Saved { head: rest.split_to(self.head_len), body: self.apart.clone().unwrap_or(rest) }
    }

    fn size(&self) -> usize {
        self.bytes.len() + self.apart.as_ref().map_or(0, Bytes::len)
    }
}

impl Slot {
    fn record(&self, now: u64) -> Record {
        self.row.state.record(self.row.response.as_ref().map(Kept::saved), now)
    }

    fn size(&self) -> usize {
        OVERHEAD + self.row.response.as_ref().map_or(0, Kept::size)
    }
}

impl Records {
    pub(super) fn new(max_bytes: usize, share: Share) -> Self {
        let budget = ByteCap::new("max_record_bytes", max_bytes);
        Self { rows: shards(), shares: shards(), share, budget }
    }

    /// `None` if there is no room.
    pub(super) fn claim(&self, claim: &Claim, now: u64) -> Option<Option<Record>> {
        let key = claim.key;
        let mut table = self.rows[shard_of(key.id)].lock();
        if let Some(slot) = self.live(&mut table, &key, now) {
            return Some((!slot.row.state.is_held_by(claim, now)).then(|| slot.record(now)));
        }
        let has_room = |used| {
            self.share.watch(key.caller, used);
            used + OVERHEAD as u64 <= self.share.max
        };
        if self.is_full() || !self.account(key.caller, 0, OVERHEAD, has_room) {
            return None;
        }
        let row = boxed(|| Row { key, state: RecordState::new(claim, now), response: None });
        let slot = Slot { hash: key.id.halves().0, expires: row.state.expires(), row };
        table.insert_unique(slot.hash, slot, |slot| slot.hash);
        Some(None)
    }

    /// The last eighth is for the responses of requests that are running.
    fn is_full(&self) -> bool {
        self.budget.used() + OVERHEAD > self.budget.max / 8 * 7
    }

    /// The refusal of a caller's new key, with the first expiry among a sample of the records that
    /// are in its way.
    #[cold]
    pub(super) fn refusal(&self, caller: Id, now: u64) -> StoreError {
        let (is_full, mut seen, mut first) = (self.is_full(), 0, None);
        for table in self.rows.iter().map(Mutex::lock) {
            let in_the_way = table.iter().filter(|slot| is_full || slot.row.key.caller == caller);
            first = in_the_way.map(|slot| slot.expires).chain(first).min();
            seen += table.len();
            if seen >= SAMPLE {
                break;
            }
        }
        let wait = first.map(|first| Duration::from_micros(first.saturating_sub(now)));
        wait.map_or_else(StoreError::full, StoreError::full_for)
    }

    pub(super) fn update(&self, claim: &Claim, change: &Change, now: u64) -> bool {
        // Copied before the lock is taken.
        let kept =
            if let Change::Finish(Some(saved)) = change { Some(Kept::new(saved)) } else { None };
        let mut table = self.rows[shard_of(claim.key.id)].lock();
        let Some(slot) = self.live(&mut table, &claim.key, now) else { return false };
        let Some(next) = slot.row.state.update(claim, change, now) else { return false };
        if !slot.row.state.is_done() {
            slot.row.response = kept.filter(|kept| {
                let has_room = |used| used <= self.share.max_with_running();
                self.budget.used() + kept.size() <= self.budget.max
                    && self.account(claim.key.caller, 0, kept.size(), has_room)
            });
        }
        (slot.row.state, slot.expires) = (next, next.expires());
        if !next.is_live(now) {
            self.live(&mut table, &claim.key, now);
        }
        true
    }

    pub(super) fn inspect(&self, key: &Key, now: u64) -> Option<Record> {
        self.live(&mut self.rows[shard_of(key.id)].lock(), key, now).map(|slot| slot.record(now))
    }

    pub(super) fn forget(&self, key: &Key, now: u64) -> bool {
        let mut table = self.rows[shard_of(key.id)].lock();
        let existed = self.live(&mut table, key, now).is_some();
        self.live(&mut table, key, u64::MAX);
        existed
    }

    /// The key's slot, unless it has expired by `now`, in which case it is removed.
    fn live<'a>(
        &self,
        table: &'a mut HashTable<Slot>,
        key: &Key,
        now: u64,
    ) -> Option<&'a mut Slot> {
        let found = table.find_entry(key.id.halves().0, |slot| slot.row.key == *key).ok()?;
        if found.get().expires > now {
            return Some(found.into_mut());
        }
        let (slot, _) = found.remove();
        self.account(key.caller, slot.size(), 0, |_| true);
        None
    }

    /// Notes a change of size, unless the bytes that the caller holds leave no room for it.
    fn account(
        &self,
        caller: Id,
        before: usize,
        after: usize,
        has_room: impl FnOnce(u64) -> bool,
    ) -> bool {
        let mut shares = self.shares[shard_of(caller)].lock();
        match shares.entry(caller.halves().0, |(id, _)| *id == caller, |(id, _)| id.halves().0) {
            Entry::Vacant(vacant) => _ = vacant.insert((caller, after)),
            Entry::Occupied(share) if !has_room(share.get().1 as u64) => return false,
            Entry::Occupied(share) if share.get().1 + after == before => _ = share.remove(),
            Entry::Occupied(mut share) => share.get_mut().1 = share.get().1 + after - before,
        }
        self.budget.resize(before, after);
        true
    }

    /// Drops one shard's expired records, as far as `allowance` goes, and takes them off it. Returns
    /// how many it visited.
    pub(super) fn sweep(&self, shard: usize, now: u64, allowance: &mut usize) -> usize {
        let mut table = self.rows[shard].lock();
        let visited = table.len();
        for slot in table.extract_if(|slot| slot.expires <= now).take(*allowance) {
            self.account(slot.row.key.caller, slot.size(), 0, |_| true);
            *allowance -= 1;
        }
        if table.len() <= table.capacity() / 4 {
            table.shrink_to_fit(|slot| slot.hash);
        }
        let mut shares = self.shares[shard].lock();
        if shares.len() <= shares.capacity() / 4 {
            shares.shrink_to_fit(|(id, _)| id.halves().0);
        }
        visited
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_response_comes_back_whole_and_pins_only_a_large_body() {
        for size in [0, 1, Kept::MAX_COPIED, Kept::MAX_COPIED + 1] {
            let buffer: Bytes = (0..2 * Kept::MAX_COPIED).map(|at| at as u8).collect();
            let saved = Saved { head: buffer.slice(..9), body: buffer.slice(20..20 + size) };
            let kept = Kept::new(&saved);
            assert_eq!((kept.saved(), kept.size()), (saved.clone(), saved.size()));
            drop(saved);
            assert_eq!(buffer.is_unique(), size <= Kept::MAX_COPIED);
        }
    }

    #[test]
    fn expired_records_and_their_callers_leave_no_memory_behind() {
        let (records, second) =
            (Records::new(1 << 20, Share::new(1 << 20).unwrap()), Duration::from_secs(1));
        for n in 0..1000u128 {
            let id = Id(n);
            let key = Key { caller: id, id };
            let claim = Claim {
                key,
                fingerprint: id,
                token: 1,
                committed: false,
                lease: second,
                ttl: second,
            };
            assert_eq!(records.claim(&claim, 0).unwrap(), None);
        }
        // Twice, as a caller's share may lie in an earlier shard than its record.
        for shard in (0..2).flat_map(|_| 0..records.rows.len()) {
            records.sweep(shard, 1_000_000, &mut 1000);
        }
        assert!(records.rows.iter().all(|rows| rows.lock().capacity() == 0));
        assert!(records.shares.iter().all(|shares| shares.lock().capacity() == 0));
    }
}
