//! Queues of waiting calls. Only the first of each looks at the quota, so a crowd costs no more for
//! each of its calls than a single one does.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use super::Priority;

/// Queues by name. One exists only while somebody is in it.
pub(super) struct WaitQueues {
    state: Mutex<State>,
    capacity: usize,
}

#[derive(Default)]
struct State {
    queues: HashMap<u64, Queue>,
    waiting: usize,
    joined: u64,
}

#[derive(Default)]
struct Queue {
    waiters: BTreeMap<Rank, Option<Waker>>,
    deadlines: BTreeSet<(Instant, Rank)>,
    /// Nobody in the queue goes before this.
    closed_until: Option<Instant>,
}

/// Lower goes first: by priority, and then by arrival.
pub(super) type Rank = (Reverse<Priority>, u64);

/// Why a call cannot wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    Full,
    /// The queue is closed until this time, which is past the call's deadline.
    TooLate(Instant),
}

/// A call's relation to one queue. Dropping it leaves the queue, and wakes the next.
pub(super) struct Place<'a> {
    queues: &'a WaitQueues,
    name: u64,
    priority: Priority,
    pub(super) deadline: Option<Instant>,
    rank: Option<Rank>,
}

impl WaitQueues {
    pub(super) fn new(capacity: usize) -> Self {
        Self { state: Mutex::default(), capacity }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().waiting == 0
    }

    pub(super) fn place(
        &self,
        name: u64,
        priority: Priority,
        deadline: Option<Instant>,
    ) -> Place<'_> {
        Place { queues: self, name, priority, deadline, rank: None }
    }
}

impl Place<'_> {
    pub(super) fn has_joined(&self) -> bool {
        self.rank.is_some()
    }

    /// Whether nobody is ahead.
    pub(super) fn is_first(&self) -> bool {
        let state = self.queues.state.lock();
        state
            .queues
            .get(&self.name)
            .and_then(|queue| queue.waiters.keys().next())
            .is_none_or(|first| *first >= self.rank.unwrap_or((Reverse(self.priority), u64::MAX)))
    }

    /// Joins the queue if need be, and waits until nobody is ahead.
    pub(super) async fn wait(&mut self) -> Result<(), Rejection> {
        let rank = self.join()?;
        poll_fn(|cx| {
            let mut state = self.queues.state.lock();
            let queue = state.queues.entry(self.name).or_default();
            if queue.waiters.keys().next() == Some(&rank) {
                return Poll::Ready(Ok(()));
            }
            self.fits(queue.closed_until)?;
            let _stale = queue.waiters.insert(rank, Some(cx.waker().clone()));
            drop(state);
            Poll::Pending
        })
        .await
    }

    /// Joins the queue, unless it has done so.
    pub(super) fn join(&mut self) -> Result<Rank, Rejection> {
        if let Some(rank) = self.rank {
            return Ok(rank);
        }
        let State { queues, waiting, joined } = &mut *self.queues.state.lock();
        if *waiting >= self.queues.capacity {
            return Err(Rejection::Full);
        }
        (*waiting, *joined) = (*waiting + 1, *joined + 1);
        let queue = queues.entry(self.name).or_default();
        let rank = (Reverse(self.priority), *joined);
        queue.waiters.insert(rank, None);
        queue.deadlines.extend(self.deadline.map(|deadline| (deadline, rank)));
        Ok(*self.rank.insert(rank))
    }

    fn fits(&self, closed_until: Option<Instant>) -> Result<(), Rejection> {
        match self.deadline.zip(closed_until) {
            Some((deadline, until)) if deadline <= until => Err(Rejection::TooLate(until)),
            _ => Ok(()),
        }
    }

    /// Says that nobody goes before `until`, and turns away those who cannot wait so long.
    pub(super) fn close(&self, until: Instant) -> Result<(), Rejection> {
        let mut late = Vec::new();
        if let Some(queue) = self.queues.state.lock().queues.get_mut(&self.name) {
            queue.closed_until = Some(until);
            let ranks = queue
                .deadlines
                .range(..=(until, (Reverse(Priority::Low), u64::MAX)))
                .map(|(_, rank)| rank);
            late.extend(ranks.filter_map(|rank| queue.waiters.get_mut(rank)?.take()));
        }
        late.into_iter().for_each(Waker::wake);
        self.fits(Some(until))
    }

    pub(super) fn leave(&mut self) {
        let Some(rank) = self.rank.take() else { return };
        let mut state = self.queues.state.lock();
        state.waiting -= 1;
        let Some(queue) = state.queues.get_mut(&self.name) else { return };
        let _own = queue.waiters.remove(&rank);
        if let Some(deadline) = self.deadline {
            queue.deadlines.remove(&(deadline, rank));
        }
        let next = match queue.waiters.first_entry() {
            Some(mut next) if *next.key() > rank => next.get_mut().take(),
            Some(_) => None,
            None => state.queues.remove(&self.name).and(None),
        };
        drop(state);
        next.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}
