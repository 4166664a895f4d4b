//! How the layers' work is chained, and how a chain becomes a tower service.

use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;
use tower::util::BoxCloneService;

use super::{Call, CallError, Failed, Judged, Transport, send_over};
use crate::body::{Body, HttpBody};
use crate::destination::unique_id;
use crate::heap::{BoxFuture, pinned};
use crate::ready::Deferred;

pub(crate) type CallFuture = BoxFuture<Result<Response<Body>, CallError>>;

/// A way to send more requests after a call has returned.
pub(crate) type Detached = BoxCloneService<Request<Body>, Response<Body>, CallError>;

/// One layer's part in a call.
pub(crate) trait Step: Clone + Send + Sync + 'static {
    /// Whether a request may wait here. If not, the inner service's readiness is the layer's own.
    const MAY_WAIT: bool;

    /// Whether these are all the steps, so that no layer further in needs to be told anything.
    const IS_STACK: bool = false;

    fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> impl Future<Output = Result<(), CallError>> + Send;
}

/// All that comes after a step. It ends in a transport.
pub(crate) trait Next: Send {
    type Error: Judged;

    fn send(&mut self, call: &mut Call) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Gives back what the transport has reserved, because the call is about to wait.
    fn release(&mut self) {}

    /// `None` if the transport is only borrowed.
    fn detach(&self) -> Option<Detached> {
        None
    }
}

/// A step, and what comes after it.
pub(crate) struct Chain<'a, T, N>(pub(crate) &'a T, pub(crate) &'a mut N);

impl<T: Step, N: Next<Error = CallError>> Next for Chain<'_, T, N> {
    type Error = CallError;

    fn send(&mut self, call: &mut Call) -> impl Future<Output = Result<(), CallError>> + Send {
        self.0.run(call, self.1)
    }

    fn release(&mut self) {
        self.1.release();
    }

    fn detach(&self) -> Option<Detached> {
        Some(Detached::new(StepService::new(self.0.clone(), self.1.detach()?)))
    }
}

/// A step around a tower service. Every client service of this crate is one of these.
pub(crate) struct StepService<T, S> {
    pub(crate) step: T,
    pub(crate) inner: Deferred<S>,
    transport: u64,
    /// The transport may add a credential, so that requests which show none are its own.
    is_opaque: bool,
}

impl<T: Clone, S: Clone> Clone for StepService<T, S> {
    fn clone(&self) -> Self {
        Self { step: self.step.clone(), inner: self.inner.clone(), ..*self }
    }
}

impl<T, S> StepService<T, S> {
    pub(crate) fn new(step: T, inner: S) -> Self {
        Self { step, inner: Deferred::new(inner), transport: unique_id(), is_opaque: false }
    }

    /// For a transport that is known by the number `transport`, and may add a credential.
    pub(crate) fn opaque(step: T, inner: S, transport: u64) -> Self {
        Self { step, inner: Deferred::new(inner), transport, is_opaque: true }
    }
}

impl<T: Step, S: Transport> StepService<T, S> {
    /// Makes a call that has reserved nothing.
    pub(crate) fn send(&self, request: Request<impl HttpBody>) -> CallFuture {
        self.start(self.inner.clone(), request)
    }

    fn start(&self, inner: Deferred<S>, request: Request<impl HttpBody>) -> CallFuture {
        let (step, mut call) = (self.step.clone(), Call::new(request));
        // The transport of a request that names no host knows where it goes.
        if call.context.transport == 0 && (self.is_opaque || call.head.uri.authority().is_none()) {
            call.context.transport = self.transport;
        }
        let mut last = Wrapped { service: inner, is_in_stack: T::IS_STACK };
        pinned(|| async move {
            step.run(&mut call, &mut last)
                .await
                .map_err(|error| error.with_report(&call.report))?;
            if !T::IS_STACK
                && let Some(pacing) = call.pacing.take_if(|it| it.is_after_failure)
            {
                call.response.extensions_mut().insert(pacing);
            }
            Ok(call.into_response())
        })
    }
}

impl<T: Step, S: Transport, B: HttpBody> Service<Request<B>> for StepService<T, S> {
    type Response = Response<Body>;
    type Error = CallError;
    type Future = CallFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        let poll =
            if T::MAY_WAIT { self.inner.poll_ready(cx) } else { self.inner.poll_until_ready(cx) };
        poll.map_err(CallError::unready)
    }

    fn call(&mut self, request: Request<B>) -> CallFuture {
        let inner = self.inner.take();
        self.start(inner, request)
    }
}

/// The service that a layer wraps.
struct Wrapped<S> {
    service: Deferred<S>,
    is_in_stack: bool,
}

impl<S: Transport> Next for Wrapped<S> {
    type Error = CallError;

    fn send(&mut self, call: &mut Call) -> impl Future<Output = Result<(), CallError>> + Send {
        send_over(&mut self.service, call, !self.is_in_stack, Failed::into_call_error)
    }

    fn release(&mut self) {
        self.service.release();
    }

    fn detach(&self) -> Option<Detached> {
        Some(Detached::new(StepService {
            step: PassOn,
            inner: self.service.clone(),
            transport: 0,
            is_opaque: false,
        }))
    }
}

/// The step that does nothing.
#[derive(Clone)]
struct PassOn;

impl Step for PassOn {
    const MAY_WAIT: bool = false;

    fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> impl Future<Output = Result<(), CallError>> + Send {
        next.send(call)
    }
}
