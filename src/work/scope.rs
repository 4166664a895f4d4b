//! The request that this thread is polling. Unlike a request extension it needs no allocation, and
//! it reaches the clients that a handler calls.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use scoped_tls::scoped_thread_local;

use super::Stage;
use crate::clock::{Sleep, Time};

scoped_thread_local!(static CURRENT: Scope);

#[derive(Default)]
pub(crate) struct Scope {
    pub(crate) deadline: Option<Deadline>,
    /// A layer further in may lend one.
    pub(crate) stage: RefCell<Option<Stage>>,
    /// An idempotency layer outside this scope is running the request for its key.
    pub(crate) is_under_key: bool,
}

/// Starts when first asked for, so that a response that is ready at once reads no clock.
#[derive(Clone)]
pub(crate) struct Deadline {
    pub(crate) time: Time,
    due: Cell<Due>,
}

#[derive(Clone, Copy)]
enum Due {
    After(Duration),
    At(Instant),
}

impl Deadline {
    #[inline]
    pub(crate) fn new(time: &Time, limit: Duration) -> Self {
        Self { time: time.clone(), due: Cell::new(Due::After(limit)) }
    }

    #[inline]
    pub(crate) fn started(time: &Time, limit: Duration) -> Self {
        Self { time: time.clone(), due: Cell::new(Due::At(time.after(limit))) }
    }

    #[inline]
    pub(crate) fn due(&self) -> Instant {
        let due = match self.due.get() {
            Due::After(limit) => self.time.after(limit),
            Due::At(due) => return due,
        };
        self.due.set(Due::At(due));
        due
    }

    #[inline]
    pub(crate) fn sleep(&self) -> Sleep {
        self.time.sleep_until(self.due())
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.due().saturating_duration_since(self.time.now())
    }
}

impl Scope {
    /// `None` outside any request.
    #[inline]
    pub(crate) fn with_current<T>(read: impl FnOnce(&Self) -> T) -> Option<T> {
        CURRENT.is_set().then(|| CURRENT.with(read))
    }

    /// Runs `work` with this as the current scope.
    #[inline(always)]
    pub(crate) fn run<T>(&mut self, work: impl FnOnce() -> T) -> T {
        Self::with_current(|outer| self.inherit(outer));
        CURRENT.set(self, work)
    }

    #[inline]
    pub(crate) fn stage(&self) -> Option<Stage> {
        self.stage.borrow().clone()
    }

    fn inherit(&mut self, outer: &Self) {
        self.is_under_key |= outer.is_under_key;
        if self.stage.get_mut().is_none() {
            *self.stage.get_mut() = outer.stage();
        }
        if let Some(outer) = &outer.deadline
            && self.deadline.as_ref().is_none_or(|own| outer.due() < own.due())
        {
            // Started first, or the copy would start later than the original.
            outer.due();
            self.deadline = Some(outer.clone());
        }
    }
}
