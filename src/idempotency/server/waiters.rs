//! Duplicates that wait for the first request. They stand in line, and only the foremost asks the
//! store, so ten thousand of them cost it no more than one while they wait.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::store::{Id, Key};

pub(super) struct Waiters {
    max_per_caller: usize,
    /// Lets a request that nobody waits for finish without the lock.
    total: AtomicUsize,
    callers: Mutex<HashMap<Id, Queue>>,
}

#[derive(Default)]
struct Queue {
    waiters: usize,
    lines: HashMap<Id, Arc<Line>>,
}

#[derive(Default)]
pub(super) struct Line {
    pub(super) front: tokio::sync::Mutex<()>,
    pub(super) settled: Notify,
}

/// A place in line, given up when dropped.
pub(super) struct Place<'a> {
    waiters: &'a Waiters,
    key: Key,
    line: Option<Arc<Line>>,
}

impl Waiters {
    pub(super) fn new(max_per_caller: usize) -> Self {
        Self { max_per_caller, total: AtomicUsize::new(0), callers: Mutex::default() }
    }

    /// `None` if the caller has too many waiting.
    pub(super) fn join(&self, key: Key) -> Option<Place<'_>> {
        let mut callers = self.callers.lock();
        if callers.get(&key.caller).map_or(0, |queue| queue.waiters) >= self.max_per_caller {
            return None;
        }
        let queue = callers.entry(key.caller).or_default();
        queue.waiters += 1;
        self.total.fetch_add(1, SeqCst);
        Some(Place {
            waiters: self,
            key,
            line: Some(queue.lines.entry(key.id).or_default().clone()),
        })
    }

    #[inline]
    pub(super) fn wake(&self, key: &Key) {
        if self.total.load(SeqCst) > 0
            && let Some(line) =
                self.callers.lock().get(&key.caller).and_then(|queue| queue.lines.get(&key.id))
        {
            line.settled.notify_one();
        }
    }
}

impl Place<'_> {
    pub(super) fn line(&self) -> &Line {
        self.line.as_ref().expect("only `drop` takes the line")
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut callers = self.waiters.callers.lock();
        // Dropped under the lock, so that the count below is exact.
        self.line = None;
        self.waiters.total.fetch_sub(1, SeqCst);
        let Some(queue) = callers.get_mut(&self.key.caller) else { return };
        queue.waiters -= 1;
        if queue.waiters == 0 {
            callers.remove(&self.key.caller);
        } else if queue.lines.get(&self.key.id).is_some_and(|line| Arc::strong_count(line) == 1) {
            queue.lines.remove(&self.key.id);
        }
    }
}
