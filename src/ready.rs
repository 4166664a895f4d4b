//! Readiness. Our services always report ready and ask the inner one only once a request is going
//! to reach it, so a refusal, a replay or a wait holds no permit, and a deadline covers the asking.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::Either;
use tower::util::Oneshot;
use tower::{Service, ServiceExt};

use crate::heap::BoxFuture;

/// Moves `service` out, with its place in any queue, and leaves a clone behind.
pub(crate) fn take<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    mem::replace(service, clone)
}

/// An inner service whose readiness is not waited for in `poll_ready`.
///
/// A layer that may refuse, replay or delay a request learns only in `call` whether the inner service
/// is needed. Waiting for it earlier would queue a 429 behind busy handlers. Its failure is passed on
/// at once, and whatever it has reserved is given back unless the request goes straight to it.
pub(crate) struct Deferred<S> {
    service: S,
    readiness: Readiness,
    /// Under load shedding a request never queues, so one that has a permit keeps it.
    sheds_load: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Readiness {
    NotAsked,
    /// It may hold a position in a queue.
    Busy,
    /// It may hold a permit.
    Ready,
}

impl<S> Deferred<S> {
    pub(crate) fn new(service: S) -> Self {
        Self { service, readiness: Readiness::NotAsked, sheds_load: false }
    }
}

impl<S: Clone> Deferred<S> {
    /// Never pending.
    #[inline]
    pub(crate) fn poll_ready<R>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>>
    where
        S: Service<R>,
    {
        let is_ready = self.service.poll_ready(cx)?.is_ready();
        self.sheds_load = false;
        self.readiness = if is_ready { Readiness::Ready } else { Readiness::Busy };
        Poll::Ready(Ok(()))
    }

    /// The service's own answer, for a layer in which no request waits.
    pub(crate) fn poll_until_ready<R>(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>>
    where
        S: Service<R>,
    {
        std::task::ready!(self.poll_ready(cx))?;
        if self.readiness == Readiness::Ready { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Has the next request keep its permit, so that it never queues. False if the service has no room for it.
    pub(crate) fn reserve(&mut self) -> bool {
        self.sheds_load = true;
        self.readiness != Readiness::Busy
    }

    /// Calls the service: now if it is ready, and otherwise once it is.
    #[inline]
    pub(crate) fn call<R: Send + 'static>(&mut self, request: R) -> Called<S, R>
    where
        S: Inner<R>,
    {
        match self.if_ready() {
            Some(service) => Either::Left(service.call(request)),
            None => Either::Right(Box::pin(self.call_later(request))),
        }
    }

    /// The service, for one call, if it can take that now.
    #[inline(always)]
    pub(crate) fn if_ready(&mut self) -> Option<&mut S> {
        (self.readiness == Readiness::Ready).then(|| {
            self.readiness = Readiness::NotAsked;
            &mut self.service
        })
    }

    pub(crate) fn call_later<R>(&mut self, request: R) -> Oneshot<S, R>
    where
        S: Service<R>,
    {
        self.take().service.oneshot(request)
    }

    /// Waits until the service can be called at once.
    pub(crate) async fn ready<R>(&mut self) -> Result<(), S::Error>
    where
        S: Service<R>,
    {
        if self.readiness != Readiness::Ready {
            self.service.ready().await?;
            self.readiness = Readiness::Ready;
        }
        Ok(())
    }

    /// Moves the service out, with all that it has reserved, and leaves a clone behind.
    pub(crate) fn take(&mut self) -> Self {
        take(self)
    }

    /// Gives back what the service has reserved. tower has no way to do so but to drop it.
    pub(crate) fn release(&mut self) {
        if self.readiness != Readiness::NotAsked {
            self.take();
        }
    }

    /// Awaits `future`, and gives the reservation back if that takes any waiting.
    pub(crate) fn idle<F: Future>(
        &mut self,
        mut future: Pin<&mut F>,
    ) -> impl Future<Output = F::Output> {
        poll_fn(move |cx| {
            let poll = future.as_mut().poll(cx);
            if poll.is_pending() && !self.sheds_load {
                self.release();
            }
            poll
        })
    }
}

/// A clone has reserved nothing.
impl<S: Clone> Clone for Deferred<S> {
    fn clone(&self) -> Self {
        Self::new(self.service.clone())
    }
}

/// The future of [`Deferred::call`].
pub(crate) type Called<S, R> = Either<
    <S as Service<R>>::Future,
    BoxFuture<Result<<S as Service<R>>::Response, <S as Service<R>>::Error>>,
>;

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
