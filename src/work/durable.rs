//! Requests that a hang-up must not always cancel: keyed ones, and those on a marked route.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Extensions, Response, StatusCode, response};
use tracing::{Instrument, Span};

use super::{Background, Deadline, Event, Reaction, Scope, Tracker, Unfinished};
use crate::body::Body;
use crate::clock::{Time, until};
use crate::heap::BoxFuture;
use crate::refusal::{Refusal, Responder};

/// How far work may outlive its caller.
pub(crate) struct Supervisor {
    pub(crate) background: Background,
    pub(crate) time: Time,
    pub(crate) max_detached: usize,
    pub(crate) max_run_time: Duration,
}

/// What a layer further out keeps for as long as a request's work goes on, such as a permit.
#[derive(Clone)]
pub(crate) struct Held(Arc<(Box<dyn Guard>, Option<Held>)>);

pub(crate) trait Guard: Send + Sync + 'static {
    /// Learns whether the request is on its way to the handler, or is waiting for its key.
    fn set_running(&self, is_running: bool);

    /// Sees the handler's response, which may come after whoever waited for it has left.
    fn see(&self, response: &response::Parts);
}

impl Held {
    /// Tells every guard of the request with these `extensions`.
    pub(crate) fn set_running(extensions: &Extensions, is_running: bool) {
        Self::guards(extensions.get()).for_each(|guard| guard.set_running(is_running));
    }

    /// Shows every guard the handler's `response`.
    pub(crate) fn show<B>(held: Option<&Self>, response: Response<B>) -> Response<B> {
        let (parts, body) = response.into_parts();
        Self::guards(held).for_each(|guard| guard.see(&parts));
        Response::from_parts(parts, body)
    }

    fn guards(held: Option<&Self>) -> impl Iterator<Item = &dyn Guard> {
        std::iter::successors(held, |held| held.0.1.as_ref()).map(|held| &*held.0.0)
    }
}

/// Keeps `guard` until the request's work is over, even if that is after a hang-up or a timeout.
///
/// Only work that can outlive its response's future is covered, so keep a clone in that future too.
pub(crate) fn hold(extensions: &mut Extensions, guard: impl Guard) {
    let outer = extensions.remove::<Held>();
    extensions.insert(Held(Arc::new((Box::new(guard), outer))));
}

impl Supervisor {
    pub(crate) fn admit(&self, request: &Tracker) -> Result<(), Refusal> {
        self.background.admit(request, self.max_detached, &self.time)
    }

    /// When a handler that no timeout can stop is cancelled after all. A timeout that was set longer
    /// is not cut short, and comes first when the two are equal.
    pub(crate) fn run_limit(&self, timeout: Option<&Deadline>) -> Deadline {
        match timeout {
            Some(timeout) => timeout.outlasting(self.max_run_time),
            None => Deadline::after(&self.time, self.max_run_time),
        }
    }

    /// Runs a request on a marked route.
    pub(crate) fn marked<B: 'static, E: 'static>(
        &self,
        scope: Scope,
        tracker: Arc<Tracker>,
        held: Option<Held>,
        responder: Responder,
        response: impl Future<Output = Result<Response<Body<B>>, E>> + Send + 'static,
    ) -> Durable<Result<Response<Body<B>>, E>> {
        let (limit, cut, guards) =
            (self.run_limit(scope.deadline()), tracker.clone(), held.clone());
        let limited = async move {
            let mut response = Box::pin(response);
            if let Some(outcome) = until(&mut response, || limit.passed()).await {
                return outcome.map(|response| Held::show(guards.as_ref(), response));
            }
            cut.on(Event::Fail);
            drop(response);
            cut.wait_until(|tracker| tracker.key_count() == 0).await;
            Ok(responder.refuse(Refusal::cut_off(StatusCode::GATEWAY_TIMEOUT)).await)
        };
        self.durable(scope, tracker, held, Box::pin(limited))
    }

    pub(crate) fn durable<T>(
        &self,
        scope: Scope,
        tracker: Arc<Tracker>,
        held: Option<Held>,
        future: BoxFuture<T>,
    ) -> Durable<T> {
        let (background, _unfinished) = (self.background.clone(), self.background.begin());
        Durable { future: Some(future), scope, tracker, held, span: None, background, _unfinished }
    }
}

/// A future that is polled in place, and moves to a task if it is dropped while it must go on.
pub(crate) struct Durable<T: 'static> {
    future: Option<BoxFuture<T>>,
    scope: Scope,
    pub(crate) tracker: Arc<Tracker>,
    held: Option<Held>,
    span: Option<Span>,
    background: Background,
    // A server may report that it has shut down just before it drops its last request.
    _unfinished: Unfinished,
}

impl<T> Future for Durable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out meanwhile, so that work that panics is not started again by `drop`.
        let mut future = self.future.take().expect("polled after completion");
        let poll = future.as_mut().poll(cx);
        if poll.is_pending() {
            self.future = Some(future);
            self.span.get_or_insert_with(Span::current);
        }
        poll
    }
}

impl<T> Drop for Durable<T> {
    fn drop(&mut self) {
        let Some(mut future) = self.future.take() else { return };
        if self.tracker.on(Event::HangUp) == Reaction::Stop {
            return;
        }
        crate::observe::count!("detached");
        let (scope, held) = (std::mem::take(&mut self.scope), self.held.take());
        let task = poll_fn(move |cx| {
            let _held = &held;
            scope.enter(|| future.as_mut().poll(cx).map(drop))
        });
        let span = self.span.take().unwrap_or_else(Span::none);
        self.background.run_on(&self.tracker, task.instrument(span));
    }
}
