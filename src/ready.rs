//! Readiness. Our services always report ready and ask the inner one only once a request is going
//! to reach it, so a refusal, a replay or a wait holds no permit, and a deadline covers the asking.

use std::mem;
use std::task::{Context, Poll, Waker};

use tower::{Service, ServiceExt};

use crate::config::BoxFuture;

/// Asks once whether `service` can be called now. If so, it needs no clone and no box.
#[inline]
pub(crate) fn now<S: Service<R>, R>(service: &mut S) -> Poll<Result<(), S::Error>> {
    service.poll_ready(&mut Context::from_waker(Waker::noop()))
}

/// Moves `service` out, with its place in any queue, and leaves a clone behind.
pub(crate) fn take<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    mem::replace(service, clone)
}

/// Fails with the error that [`now`] gave, if any, and otherwise calls `service` once it is ready.
#[cold]
pub(crate) fn later<S: Inner<R>, R: Send + 'static>(
    service: &mut S,
    answer: Poll<Result<(), S::Error>>,
    request: R,
) -> BoxFuture<Result<S::Response, S::Error>> {
    match answer {
        Poll::Ready(Err(error)) => Box::pin(async { Err(error) }),
        _ => Box::pin(take(service).oneshot(request)),
    }
}

/// A service that a layer can wrap: one that can be cloned, and moved to another task with its
/// future and its error. Every axum router, tonic service and hyper client is one.
pub trait Inner<R>:
    Service<R, Future: Send + 'static, Error: Send + 'static> + Clone + Send + 'static
{
}

impl<S, R> Inner<R> for S where
    S: Service<R, Future: Send + 'static, Error: Send + 'static> + Clone + Send + 'static
{
}
