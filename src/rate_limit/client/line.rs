//! Queues of waiting calls. Only the first of each looks at the quota, so a crowd costs no more for
//! each of its calls than a single one does.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Instant;

use parking_lot::Mutex;

/// Lines by name. One exists only while somebody is in it.
pub(super) struct Lines {
    state: Mutex<State>,
    capacity: usize,
}

#[derive(Default)]
struct State {
    lines: HashMap<u64, Line>,
    waiting: usize,
    joined: u64,
}

#[derive(Default)]
struct Line {
    waiters: BTreeMap<u64, Option<Waker>>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// Nobody in the line goes before this.
    closed_until: Option<Instant>,
}

/// Why a call cannot wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    Full,
    /// The line is closed until this time, which is past the call's deadline.
    TooLate(Instant),
}

/// A call's relation to one line. Dropping it leaves the line, and wakes the next.
pub(super) struct Turn<'a> {
    lines: &'a Lines,
    name: u64,
    due: Option<Instant>,
    number: Option<u64>,
}

impl Lines {
    pub(super) fn new(capacity: usize) -> Self {
        Self { state: Mutex::default(), capacity }
    }

    pub(super) fn turn(&self, name: u64, due: Option<Instant>) -> Turn<'_> {
        Turn { lines: self, name, due, number: None }
    }
}

impl Turn<'_> {
    pub(super) fn has_joined(&self) -> bool {
        self.number.is_some()
    }

    /// Whether nobody is ahead.
    pub(super) fn is_first(&self) -> bool {
        let state = self.lines.state.lock();
        state
            .lines
            .get(&self.name)
            .is_none_or(|line| line.waiters.keys().next() == self.number.as_ref())
    }

    /// Joins the line if need be, and waits until nobody is ahead.
    pub(super) async fn queue(&mut self) -> Result<(), Rejection> {
        let number = self.join()?;
        poll_fn(|cx| {
            let mut state = self.lines.state.lock();
            let line = state.lines.entry(self.name).or_default();
            if line.waiters.keys().next() == Some(&number) {
                return Poll::Ready(Ok(()));
            }
            self.fits(line.closed_until)?;
            let _stale = line.waiters.insert(number, Some(cx.waker().clone()));
            drop(state);
            Poll::Pending
        })
        .await
    }

    fn join(&mut self) -> Result<u64, Rejection> {
        if let Some(number) = self.number {
            return Ok(number);
        }
        let State { lines, waiting, joined } = &mut *self.lines.state.lock();
        if *waiting >= self.lines.capacity {
            return Err(Rejection::Full);
        }
        (*waiting, *joined) = (*waiting + 1, *joined + 1);
        let line = lines.entry(self.name).or_default();
        line.waiters.insert(*joined, None);
        line.deadlines.extend(self.due.map(|due| (due, *joined)));
        Ok(*self.number.insert(*joined))
    }

    fn fits(&self, closed_until: Option<Instant>) -> Result<(), Rejection> {
        match self.due.zip(closed_until) {
            Some((due, until)) if due <= until => Err(Rejection::TooLate(until)),
            _ => Ok(()),
        }
    }

    /// Says that nobody goes before `until`, and turns away those who cannot wait so long.
    pub(super) fn close(&self, until: Instant) -> Result<(), Rejection> {
        let mut late = Vec::new();
        if let Some(line) = self.lines.state.lock().lines.get_mut(&self.name) {
            line.closed_until = Some(until);
            let numbers = line.deadlines.range(..=(until, u64::MAX)).map(|(_, number)| number);
            late.extend(numbers.filter_map(|number| line.waiters.get_mut(number)?.take()));
        }
        late.into_iter().for_each(Waker::wake);
        self.fits(Some(until))
    }

    pub(super) fn leave(&mut self) {
        let Some(number) = self.number.take() else { return };
        let mut state = self.lines.state.lock();
        state.waiting -= 1;
        let Some(line) = state.lines.get_mut(&self.name) else { return };
        let _own = line.waiters.remove(&number);
        if let Some(due) = self.due {
            line.deadlines.remove(&(due, number));
        }
        let next = match line.waiters.first_entry() {
            Some(mut next) if *next.key() > number => next.get_mut().take(),
            Some(_) => None,
            None => state.lines.remove(&self.name).and(None),
        };
        drop(state);
        next.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}
