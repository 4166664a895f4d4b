//! Work that outlives its connection.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::sync::Notify;
use tracing::{Instrument, Span};

use super::Stage;
use crate::config::BoxFuture;

/// The tasks that a layer has started, counted so that they can be capped and awaited.
#[derive(Clone, Debug, Default)]
pub(crate) struct Background(Arc<Tasks>);

#[derive(Debug, Default)]
struct Tasks {
    running: AtomicUsize,
    idle: Notify,
}

struct Running(Background);

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.0.running.fetch_sub(1, SeqCst) == 1 {
            self.0.0.idle.notify_waiters();
        }
    }
}

impl Background {
    pub(crate) const MAX_TASKS: usize = 10_000;
    pub(crate) const MAX_RUN_TIME: Duration = Duration::from_mins(10);

    /// Without a runtime, as when one shuts down, the work is dropped as it would be in a crash.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        self.0.running.fetch_add(1, SeqCst);
        let running = Running(self.clone());
        runtime.spawn(async move {
            let _running = running;
            work.await;
        });
    }

    pub(crate) fn len(&self) -> usize {
        self.0.running.load(SeqCst)
    }

    pub(crate) async fn drain(&self) {
        loop {
            let idle = pin!(self.0.idle.notified());
            if self.len() == 0 {
                return;
            }
            idle.await;
        }
    }
}

/// A future that is polled in place, and moves to a task if it is dropped while its stage must go on.
pub(crate) struct Durable<T: 'static> {
    work: Option<BoxFuture<T>>,
    stage: Stage,
    background: Background,
    span: Span,
}

impl<T> Durable<T> {
    pub(crate) fn new(work: BoxFuture<T>, stage: Stage, background: Background) -> Self {
        Self { work: Some(work), stage, background, span: Span::current() }
    }

    pub(crate) fn stage(&self) -> &Stage {
        &self.stage
    }
}

impl<T> Future for Durable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out meanwhile, so that work that panics is not started again by `drop`.
        let mut work = self.work.take().expect("polled after completion");
        let poll = work.as_mut().poll(cx);
        if poll.is_pending() {
            self.work = Some(work);
        }
        poll
    }
}

impl<T> Drop for Durable<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take().filter(|_| self.stage.detach()) {
            self.background.spawn(async { drop(work.await) }.instrument(self.span.clone()));
        }
    }
}
