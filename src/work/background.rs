//! Work that outlives its connection.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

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
