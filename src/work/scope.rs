//! The request that this thread is polling. Unlike a request extension it needs no allocation, and
//! it reaches the clients that a handler calls.

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Stage;
use crate::clock::{FOREVER, Sleep, Time};

#[derive(Clone, Default)]
pub(crate) struct Scope {
    pub(crate) deadline: Option<Deadline>,
    pub(crate) stage: Option<Stage>,
    /// An idempotency layer outside this scope is running the request for its key.
    pub(crate) is_under_key: bool,
}

/// Starts when first asked for, so that a response that is ready at once reads no clock.
#[derive(Clone)]
pub(crate) struct Deadline {
    pub(crate) time: Time,
    due: Due,
}

#[derive(Clone, Copy)]
enum Due {
    /// Nanoseconds after it is first asked for.
    After(u64),
    At(Instant),
}

impl Deadline {
    #[inline]
    pub(crate) fn new(time: Time, limit: Duration) -> Self {
        Self { time, due: Due::After(limit.min(FOREVER).as_nanos() as u64) }
    }

    #[inline]
    pub(crate) fn due(&mut self) -> Instant {
        let due = match self.due {
            Due::After(limit) => self.time.now() + Duration::from_nanos(limit),
            Due::At(due) => return due,
        };
        self.due = Due::At(due);
        due
    }

    #[inline]
    pub(crate) fn sleep(&mut self) -> Sleep {
        let due = self.due();
        self.time.sleep_until(due)
    }

    pub(crate) fn time_left(&mut self) -> Duration {
        self.due().saturating_duration_since(self.time.now())
    }
}

thread_local! {
    // Empty between requests, so it needs no destructor, which every access would check for.
    static CURRENT: RefCell<ManuallyDrop<Scope>> = const {
        RefCell::new(ManuallyDrop::new(Scope { deadline: None, stage: None, is_under_key: false }))
    };
}

/// Keeps a scope current until it is dropped, which must be within the same poll.
pub(crate) struct Entered<'a>(&'a mut Scope);

impl Drop for Entered<'_> {
    #[inline]
    fn drop(&mut self) {
        Scope::with_current(|current| mem::swap(current, self.0));
    }
}

impl Scope {
    #[inline]
    pub(crate) fn with_current<T>(read: impl FnOnce(&mut Self) -> T) -> T {
        CURRENT.with_borrow_mut(|current| read(current))
    }

    /// Makes this the current scope.
    #[inline]
    pub(crate) fn enter(&mut self) -> Entered<'_> {
        Self::with_current(|current| {
            if current.is_request() {
                self.inherit(current);
            }
            mem::swap(current, self);
        });
        Entered(self)
    }

    /// Polls `future` with this as the current scope.
    #[inline(always)]
    pub(crate) fn poll<F: Future + ?Sized>(
        &mut self,
        future: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<F::Output> {
        let _entered = self.enter();
        future.poll(cx)
    }

    /// False of the scope that a thread has between requests.
    #[inline]
    pub(crate) fn is_request(&self) -> bool {
        self.deadline.is_some() || self.stage.is_some()
    }

    fn inherit(&mut self, outer: &mut Self) {
        self.is_under_key |= outer.is_under_key;
        if self.stage.is_none() {
            self.stage.clone_from(&outer.stage);
        }
        if let Some(outer) = &mut outer.deadline
            && self.deadline.as_mut().is_none_or(|own| outer.due() < own.due())
        {
            // Started first, or the copy would start later than the original.
            outer.due();
            self.deadline = Some(outer.clone());
        }
    }
}
