//! The one service that the client stack and the lone client layers make.

use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;

use super::{CallError, CallFuture, Step, StepService, Transport};
use crate::body::{Body, HttpBody};
use crate::debug::opaque_debug;
use crate::side::Client;

/// Names the step that a [`ClientService`] runs.
pub(crate) trait Runs {
    type Step: Step;
}

/// A transport inside a [`ClientStack`](crate::ClientStack). It takes any body. It is ready unless the
/// transport has failed.
///
/// Inside a layer alone, `L` is that layer, as in `ClientService<S, TimeoutLayer<Client>>`. A timeout
/// and a key layer are ready when their transport is.
#[expect(private_bounds)]
pub struct ClientService<S, L: Runs = Client>(StepService<L::Step, S>);

#[expect(private_bounds)]
impl<S, L: Runs> ClientService<S, L> {
    pub(crate) fn new(step: L::Step, transport: S) -> Self {
        Self(StepService::new(step, transport))
    }

    /// Makes one call. Unlike [`Service::call`], it needs no `&mut`.
    pub fn send(&self, request: Request<impl HttpBody>) -> <Self as Service<Request<Body>>>::Future
    where
        S: Transport,
    {
        self.0.send(request)
    }
}

impl<S: Transport, L: Runs, B: HttpBody> Service<Request<B>> for ClientService<S, L> {
    type Response = Response<Body>;
    type Error = CallError;
    type Future = CallFuture;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        Service::<Request<B>>::poll_ready(&mut self.0, cx)
    }

    fn call(&mut self, request: Request<B>) -> CallFuture {
        self.0.call(request)
    }
}

impl<S: Clone, L: Runs> Clone for ClientService<S, L> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

opaque_debug!(ClientService<S, L: Runs>);
