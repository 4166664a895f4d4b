//! Readiness. Our services always report ready and ask the inner one only once a request is going
//! to reach it, so a refusal, a replay or a wait holds no permit, and a deadline covers the asking.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use pin_project_lite::pin_project;
use tower::{Service, ServiceExt};

use crate::config::BoxFuture;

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

/// Calls `service` as soon as it is ready. One that is ready now is neither cloned nor boxed.
// Always inlined, since each call that is left copies the request and the future once more.
#[inline(always)]
pub(crate) fn call<S: Inner<R>, R: Send + 'static>(service: &mut S, request: R) -> Call<S::Future> {
    match now(service) {
        Poll::Ready(Ok(())) => Call::Called { future: service.call(request) },
        Poll::Ready(Err(error)) => Call::Boxed { future: Box::pin(async { Err(error) }) },
        Poll::Pending => Call::Boxed { future: later(service, request) },
    }
}

#[cold]
fn later<S: Inner<R>, R: Send + 'static>(
    service: &mut S,
    request: R,
) -> BoxFuture<Result<S::Response, S::Error>> {
    Box::pin(take(service).oneshot(request))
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

pin_project! {
    #[project = CallProjection]
    pub(crate) enum Call<F: Future> {
        Called { #[pin] future: F },
        Boxed { future: BoxFuture<F::Output> },
    }
}

impl<F: Future> Future for Call<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        match self.project() {
            CallProjection::Called { future } => future.poll(cx),
            CallProjection::Boxed { future } => future.as_mut().poll(cx),
        }
    }
}
