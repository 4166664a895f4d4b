use std::any::Any;
use std::borrow::BorrowMut;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::ticket::Ticket;
use super::{MemoryStore, Store, StoreError};
use crate::clock::{FOREVER, Sleep, Time};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::heap::BoxFuture;
use crate::observe::{self, Warning};

/// The result of a store operation: ready at once, with no allocation, or a boxed future.
#[must_use = "a store operation may do nothing unless it is awaited"]
pub struct StoreFuture<T>(State<T>);

enum State<T> {
    Ready(Option<Result<T, StoreError>>),
    Boxed(BoxFuture<Result<T, StoreError>>, Option<Arc<Ticket>>),
}

opaque_debug!(StoreFuture<T>, Bounded);

impl<T> StoreFuture<T> {
    /// An operation that has already happened.
    #[inline]
    pub fn ready(result: Result<T, StoreError>) -> Self {
        Self(State::Ready(Some(result)))
    }

    /// An operation that takes time.
    pub fn boxed(future: impl Future<Output = Result<T, StoreError>> + Send + 'static) -> Self {
        Self(State::Boxed(Box::pin(future), None))
    }

    /// An operation that waits in a queue, with this ticket, once it is first polled.
    #[cfg(any(feature = "postgres", feature = "redis", feature = "sqlite"))]
    pub(super) fn queued<F>(start: impl FnOnce(Arc<Ticket>) -> F) -> Self
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let ticket = Arc::new(Ticket::new());
        Self(State::Boxed(Box::pin(start(ticket.clone())), Some(ticket)))
    }

    fn ticket(&self) -> Option<&Ticket> {
        if let State::Boxed(_, ticket) = &self.0 { ticket.as_deref() } else { None }
    }

    /// Takes the result if the operation has already happened.
    #[inline]
    pub(crate) fn now(&mut self) -> Option<Result<T, StoreError>> {
        match &mut self.0 {
            State::Ready(result) => result.take(),
            State::Boxed(..) => None,
        }
    }

    /// Whether the operation's answer has yet to come.
    pub(crate) fn is_pending(&self) -> bool {
        matches!(self.0, State::Boxed(..))
    }

    /// Looks at the value if the operation has already succeeded.
    #[inline]
    pub(crate) fn peek(&self) -> Option<&T> {
        if let State::Ready(Some(Ok(value))) = &self.0 { Some(value) } else { None }
    }
}

impl<T> Unpin for StoreFuture<T> {}

impl<T> Future for StoreFuture<T> {
    type Output = Result<T, StoreError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.0 {
            State::Ready(result) => Poll::Ready(result.take().expect("polled after completion")),
            State::Boxed(future, _) => future.as_mut().poll(cx),
        }
    }
}

/// A store as a layer uses it: no operation is awaited for longer than the timeout, unless it moves
/// a large response.
#[derive(Clone)]
pub(crate) struct Bounded {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) time: Time,
    pub(crate) timeout: Duration,
    failure: Arc<Warning>,
}

#[derive(Default)]
struct Waiting {
    since: Option<Instant>,
    /// Boxed, so that a request on the memory store does not carry room for a timer.
    limit: Option<(Duration, Pin<Box<Sleep>>)>,
}

impl Bounded {
    pub(crate) const TIMEOUT: Duration = Duration::from_secs(1);

    /// Without a `store`, a new one in memory, on the same clock.
    pub(crate) fn new(
        store: Option<Arc<dyn Store>>,
        time: Time,
        timeout: Duration,
    ) -> Result<Self, ConfigError> {
        ConfigError::unless_positive("store_timeout", timeout)?;
        let store = store.unwrap_or_else(|| Arc::new(MemoryStore::on(time.clone())));
        Ok(Self { store, time, timeout, failure: Arc::default() })
    }

    /// The store, if it is a [`MemoryStore`] on the layer's clock.
    pub(crate) fn in_memory(&self) -> Option<MemoryStore> {
        let store = (&*self.store as &dyn Any).downcast_ref::<MemoryStore>();
        store.filter(|store| store.time().is(&self.time)).cloned()
    }

    /// Awaits `operation`, which metrics call `name`. One that is lent and times out may still be
    /// [pending](StoreFuture::is_pending) afterwards.
    // An `async fn` would hold the operation three times over.
    #[inline]
    pub(crate) fn run<T>(
        &self,
        name: &'static str,
        mut operation: impl BorrowMut<StoreFuture<T>>,
    ) -> impl Future<Output = Result<T, StoreError>> {
        let mut waiting = Waiting::default();
        poll_fn(move |cx| {
            let operation = operation.borrow_mut();
            let result = match operation.now() {
                Some(result) => result,
                None => ready!(self.poll_slow(name, operation, &mut waiting, cx)),
            };
            if let Err(error) = &result {
                observe::count!("store_errors", operation = name);
                self.failure.raise(&self.time, error);
            }
            Poll::Ready(result)
        })
    }

    fn poll_slow<T>(
        &self,
        name: &'static str,
        operation: &mut StoreFuture<T>,
        waiting: &mut Waiting,
        cx: &mut Context<'_>,
    ) -> Poll<Result<T, StoreError>> {
        let started = *waiting.since.get_or_insert_with(|| {
            operation.ticket().inspect(|ticket| ticket.set_timeout(self.timeout));
            self.time.now()
        });
        let poll = Pin::new(&mut *operation).poll(cx);
        let is_answered = poll.is_ready();
        let result = match poll {
            Poll::Ready(result) => result,
            Poll::Pending => {
                let timeout = operation.ticket().map_or(self.timeout, Ticket::timeout);
                waiting.limit.take_if(|(armed_for, _)| *armed_for != timeout);
                let end = started + timeout.min(FOREVER);
                let start = || (timeout, Box::pin(self.time.sleep_until(end)));
                ready!(waiting.limit.get_or_insert_with(start).1.as_mut().poll(cx));
                let problem = format!("no answer within {timeout:?}");
                let is_unsent = operation.ticket().is_some_and(Ticket::withdraw);
                Err(if is_unsent { StoreError::unsent(problem) } else { StoreError::new(problem) })
            }
        };
        if is_answered || result.as_ref().is_err_and(StoreError::is_unsent) {
            operation.0 = State::Ready(None);
        }
        observe::time!("store", self.time.now() - started, operation = name);
        Poll::Ready(result)
    }
}
