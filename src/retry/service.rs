//! The retry layer as a tower service, on either side.

use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;
use tower_layer::Layer;

use super::{Retrier, RetryLayer};
use crate::body::{Body, HttpBody};
use crate::call::{self, Call, CallError, CallFuture, Failed, Next, StepService, Transport};
use crate::debug::opaque_debug;
use crate::heap::{BoxFuture, pinned};
use crate::ready::{Deferred, Inner};
use crate::side::{Client, Server};

/// The service that retries.
pub struct Retry<S, Side>(StepService<Arc<Retrier>, S>, PhantomData<Side>);

opaque_debug!(Retry<S, Side>);

impl<S: Clone, Side> Clone for Retry<S, Side> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<S, Side> Layer<S> for RetryLayer<Side> {
    type Service = Retry<S, Side>;

    fn layer(&self, inner: S) -> Self::Service {
        Retry(StepService::new(self.retrier.clone(), inner), PhantomData)
    }
}

impl<S: Transport, B: HttpBody> Service<Request<B>> for Retry<S, Client> {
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

impl<S, B, R> Service<Request<B>> for Retry<S, Server>
where
    S: Inner<Request<Body>, Response = Response<R>>,
    B: HttpBody,
    R: HttpBody,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = BoxFuture<Result<Response<Body>, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (retrier, mut upstream) = (self.0.step.clone(), Upstream(self.0.inner.take()));
        let mut call = Call::new(request);
        pinned(|| async move {
            retrier
                .attempts(&mut call, &mut upstream, None)
                .await
                .map_err(|failed| failed.error)?;
            Ok(call.into_response())
        })
    }
}

/// The inner service of a gateway, whose errors keep their type.
struct Upstream<S>(Deferred<S>);

impl<S, R> Next for Upstream<S>
where
    S: Inner<Request<Body>, Response = Response<R>>,
    R: HttpBody,
{
    type Error = Failed<S::Error>;

    fn send(&mut self, call: &mut Call) -> impl Future<Output = Result<(), Self::Error>> + Send {
        call::send_over(&mut self.0, call, true, |failed| failed)
    }
}
