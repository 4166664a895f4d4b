use std::time::{Duration, Instant};

use http::HeaderMap;

use crate::clock::Time;
use crate::head::Head;
use crate::wire::{advice, grpc};
use crate::work::Work;

/// When the whole call must be over. It rides on the request, so that no inner layer begins a wait
/// that would outlast it.
#[derive(Clone)]
pub(crate) struct Due {
    time: Time,
    at: Instant,
}

impl Due {
    pub(crate) fn after(time: &Time, limit: Duration) -> Self {
        Self { time: time.clone(), at: time.after(limit) }
    }

    /// The earliest of an outer layer's deadline, the request's `grpc-timeout`, and the deadline of
    /// the handler that is making the call.
    pub(crate) fn of(request: &Head<'_>, time: &Time) -> Option<Self> {
        let outer = request.extensions.get::<Self>().map(Self::left);
        let limits = [outer, grpc::timeout(request.headers), Work::current().time_to_live()];
        limits.into_iter().flatten().min().map(|limit| Self::after(time, limit))
    }

    pub(crate) fn at(&self) -> Instant {
        self.at
    }

    pub(crate) fn left(&self) -> Duration {
        self.at.saturating_duration_since(self.time.now())
    }

    /// Brings a `grpc-timeout` up to date after a wait.
    pub(crate) fn refresh(&self, headers: &mut HeaderMap) {
        if let Some(timeout) = headers.get_mut(grpc::TIMEOUT) {
            *timeout = advice::grpc_timeout(self.left());
        }
    }
}
