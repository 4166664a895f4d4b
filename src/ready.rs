//! Readiness. Our services always report ready and ask the inner one only once a request is going
//! to reach it, so a refusal, a replay or a wait holds no permit, and a deadline covers the asking.

use std::mem;
use std::task::{Context, Poll, Waker};

use tower::Service;

/// Asks once whether `service` can be called now. On `Pending`, [`take`] it and wait.
#[inline]
pub(crate) fn now<S: Service<R>, R>(service: &mut S) -> Poll<Result<(), S::Error>> {
    service.poll_ready(&mut Context::from_waker(Waker::noop()))
}

/// Moves `service` out, with its place in any queue, and leaves a clone behind.
pub(crate) fn take<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    mem::replace(service, clone)
}
