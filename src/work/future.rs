//! The future of every server layer, and of the stack.
//!
//! Layers that each wrapped the next one's future would copy it, and the response, once each. Here
//! they only add a [`Watch`] beside the one handler.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::TryFutureExt;
use http::{Request, Response};
use pin_project_lite::pin_project;

use super::{Durable, Scope};
use crate::body::{Body, HttpBody};
use crate::debug::opaque_debug;
use crate::heap::BoxFuture;
use crate::ready::{Deferred, Inner};
use crate::refusal::Rendering;

/// What a layer does while the handler runs, and to its response. The default value does nothing.
pub(crate) trait Watch: Default {
    /// Called while the handler is pending. An answer takes the handler's place.
    #[inline]
    fn poll_answer(self: Pin<&mut Self>, _: &Scope, _: &mut Context<'_>) -> Poll<Rendering> {
        Poll::Pending
    }

    #[inline]
    fn on_response<B: HttpBody>(&self, _: &mut Response<Body<B>>) {}
}

impl Watch for () {}

/// Stands for its [`Watch`] in the type of a [`ResponseFuture`]: a layer, or `()` for none.
pub(crate) trait Watcher {
    type Watch: Watch;
}

impl Watcher for () {
    type Watch = ();
}

pin_project! {
    /// The future of a server's layer, or of its stack.
    ///
    /// Dropping it cancels the handler. One that has committed, or has started for a key, goes on in
    /// a task instead. The request is settled, and its permits are freed, once its work is over.
    #[allow(private_bounds)]
    pub struct ResponseFuture<F, T: 'static, Timeout: Watcher, Limit: Watcher> {
        #[pin]
        pub(crate) handler: Handler<F, T>,
        // `None` if the handler is not the request's own code, or brings its own.
        pub(crate) scope: Option<Scope>,
        #[pin]
        pub(crate) timer: Timeout::Watch,
        pub(crate) headers: Limit::Watch,
    }
}

opaque_debug!(ResponseFuture<F, T, Timeout: Watcher, Limit: Watcher>);

pin_project! {
    /// Where the response comes from. `F` is the inner service's future, and `T` our own output.
    #[project = HandlerProjection]
    pub(crate) enum Handler<F, T: 'static> {
        Plain { #[pin] future: F },
        Durable { future: Durable<T> },
        Boxed { future: BoxFuture<T> },
        Refused { answer: Rendering },
    }
}

/// What a layer makes of the outcome of the service `S`, whose responses have the body `B`.
pub(crate) type Served<S, R, B> = Result<Response<Body<B>>, <S as tower::Service<R>>::Error>;

impl<F, B: 'static, E: 'static> Handler<F, Result<Response<Body<B>>, E>> {
    /// Calls `inner` once it is ready.
    #[cold]
    pub(crate) fn later<S, R: Send + 'static>(inner: &mut Deferred<S>, request: Request<R>) -> Self
    where
        S: Inner<Request<R>, Response = Response<B>, Error = E>,
    {
        let future = inner.call_later(request).map_ok(|response| response.map(Body::inner));
        Self::Boxed { future: Box::pin(future) }
    }
}

#[allow(private_bounds)]
impl<F, T, Timeout: Watcher, Limit: Watcher> ResponseFuture<F, T, Timeout, Limit> {
    /// A request that needs no more than `headers` from the layers.
    #[inline]
    pub(crate) fn bare(handler: Handler<F, T>, headers: Limit::Watch) -> Self {
        Self { handler, scope: None, timer: Default::default(), headers }
    }
}

impl<F, B, E> Future for Handler<F, Result<Response<Body<B>>, E>>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<Body<B>>, E>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            let durable = match self.as_mut().project() {
                HandlerProjection::Plain { future } => {
                    return future.poll(cx).map_ok(|response| response.map(Body::inner));
                }
                HandlerProjection::Boxed { future } => return future.as_mut().poll(cx),
                HandlerProjection::Refused { answer } => {
                    return Pin::new(answer).poll(cx).map(|it| Ok(it.map(Body::full)));
                }
                HandlerProjection::Durable { future } => future,
            };
            if let Poll::Ready(outcome) = Pin::new(&mut *durable).poll(cx) {
                return Poll::Ready(outcome);
            }
            // A timeout further in may have fired. Replacing the future moves the handler to a task.
            let answer = ready!(durable.tracker.poll_early_answer(cx));
            self.set(Self::Refused { answer: Rendering::Right(answer) });
        }
    }
}

impl<F, B, E, Timeout, Limit> Future
    for ResponseFuture<F, Result<Response<Body<B>>, E>, Timeout, Limit>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody,
    Timeout: Watcher,
    Limit: Watcher,
{
    type Output = Result<Response<Body<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            // The handler goes first, so that a response that is ready never becomes a timeout.
            let mut poll = Scope::enter_any(this.scope.as_ref(), || this.handler.as_mut().poll(cx));
            match (&mut poll, &*this.scope) {
                (Poll::Ready(Ok(response)), scope) => {
                    if let Some(scope) = scope {
                        scope.pass_on_secrecy(response.extensions_mut());
                        this.timer.on_response(response);
                    }
                    this.headers.on_response(response);
                }
                (Poll::Pending, Some(scope)) => {
                    let answer = ready!(this.timer.as_mut().poll_answer(scope, cx));
                    this.handler.set(Handler::Refused { answer });
                    *this.scope = None;
                    continue;
                }
                _ => {}
            }
            return poll;
        }
    }
}
