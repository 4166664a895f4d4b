//! How much memory and disk the bodies of keyed requests and responses may take together.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::files::Files;
use crate::store::Id;

/// One caller gets this fraction of each total.
pub(super) const SHARES: u64 = 4;

/// The totals, and what is in use of them.
pub(super) struct BodySpace {
    /// For bodies that wait for a caller or a handler.
    pub(super) memory: Arc<Pool>,
    pub(super) disk: Arc<Pool>,
    /// KiB for bodies that are read back from disk whole, which takes no longer than a store does.
    /// It is kept apart so that no stalled upload can keep a response from being stored.
    loading: Arc<Semaphore>,
    loading_total: u32,
    /// Turns to take a frame of a large upload from its connection.
    pub(super) intake: Semaphore,
    pub(super) files: Arc<Files>,
}

pub(super) struct Pool {
    total: u64,
    used: Mutex<Used>,
}

#[derive(Default)]
struct Used {
    total: u64,
    by_caller: HashMap<Id, u64>,
}

/// Bytes of a [`Pool`], given back when this is dropped.
pub(super) struct Reservation {
    pool: Arc<Pool>,
    caller: Id,
    bytes: u64,
}

impl BodySpace {
    pub(super) fn new(memory: u64, disk: u64, directory: Option<PathBuf>) -> Self {
        let pool = |total| Arc::new(Pool { total, used: Mutex::default() });
        let loading_total = (memory / 4 / 1024).clamp(1, 1 << 28) as u32;
        Self {
            memory: pool(memory - memory / 4),
            disk: pool(disk),
            loading: Arc::new(Semaphore::new(loading_total as usize)),
            loading_total,
            intake: Semaphore::new(8),
            files: Files::new(directory),
        }
    }

    /// Waits for room to load a body. One that is larger than all the room goes alone.
    pub(super) async fn room_to_load(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        let permits = bytes.div_ceil(1024).min(self.loading_total.into()) as u32;
        self.loading.clone().acquire_many_owned(permits).await.ok()
    }
}

impl Pool {
    pub(super) fn share(&self) -> u64 {
        self.total / SHARES
    }

    /// Makes `reservation` hold `bytes`. False, with no change, if `caller` or all together have no room.
    pub(super) fn reserve(
        self: &Arc<Self>,
        reservation: &mut Option<Reservation>,
        caller: Id,
        bytes: u64,
    ) -> bool {
        let more = bytes.saturating_sub(reservation.as_ref().map_or(0, |held| held.bytes));
        if more == 0 {
            return true;
        }
        let mut used = self.used.lock();
        let own = used.by_caller.get(&caller).map_or(more, |own| own + more);
        if own > self.share() || used.total + more > self.total {
            return false;
        }
        used.total += more;
        used.by_caller.insert(caller, own);
        reservation
            .get_or_insert_with(|| Reservation { pool: self.clone(), caller, bytes })
            .bytes = bytes;
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut used = self.pool.used.lock();
        used.total -= self.bytes;
        match used.by_caller.get_mut(&self.caller) {
            Some(own) if *own > self.bytes => *own -= self.bytes,
            _ => _ = used.by_caller.remove(&self.caller),
        }
    }
}
