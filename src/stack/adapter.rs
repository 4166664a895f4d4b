//! The client stack around the service of an SDK, such as octocrab's or kube's.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::sync::Mutex;
use tower::{Service, ServiceExt, service_fn};
use tower_layer::{Layer, layer_fn};

use super::client::{ClientStack, Steps};
use crate::body::{Body, HttpBody};
use crate::call::{CallError, CallFuture, StepService};
use crate::debug::opaque_debug;
use crate::destination;
use crate::heap::BoxError;

/// A service inside [`ClientStack::adapter`]. It is always ready.
pub struct Adapted<S> {
    steps: Arc<Steps>,
    service: Arc<Mutex<S>>,
    id: u64,
}

opaque_debug!(Adapted<S>);

impl ClientStack {
    /// The stack as a layer for any service whose request bodies can be made from `Bytes`. Give it to
    /// an SDK's `with_layer`.
    ///
    /// Each request's body is read into memory before it is sent. What the service does with it cannot
    /// be seen, so a failed connection does not prove that a request was never sent.
    ///
    /// ```
    /// use http_body_util::Full;
    /// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
    /// use tower::Layer;
    ///
    /// let service = Client::builder(TokioExecutor::new()).build_http::<Full<bytes::Bytes>>();
    /// let client = tower_steady::ClientStack::builder().build()?.adapter().layer(service);
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn adapter<S>(&self) -> impl Layer<S, Service = Adapted<S>> + Clone + use<S> {
        let steps = self.steps.clone();
        layer_fn(move |service| Adapted {
            steps: steps.clone(),
            service: Arc::new(Mutex::new(service)),
            id: destination::unique_id(),
        })
    }
}

impl<S> Clone for Adapted<S> {
    fn clone(&self) -> Self {
        Self { steps: self.steps.clone(), service: self.service.clone(), id: self.id }
    }
}

impl<S, B, R> Service<Request<B>> for Adapted<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send>
        + Send
        + 'static,
    B: HttpBody + From<Bytes>,
    R: HttpBody,
{
    type Response = Response<Body>;
    type Error = CallError;
    type Future = CallFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> CallFuture {
        let service = self.service.clone();
        let transport = service_fn(move |request: Request<Body>| {
            let service = service.clone();
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, B::from(body.collect().await?.to_bytes()));
                let sending = service.lock().await.ready().await.map_err(Into::into)?.call(request);
                sending.await.map_err(Into::<BoxError>::into)
            }
        });
        let client = StepService::opaque(self.steps.clone(), transport, self.id);
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.map_err(CallError::unready)?.to_bytes();
            let sending = client.send(Request::from_parts(head, Body::from(body)));
            sending.await
        })
    }
}
