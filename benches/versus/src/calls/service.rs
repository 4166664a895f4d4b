//! Through a tower service, as hyper's client is one.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::retry::Retry;
use tower::timeout::Timeout;
use tower::{BoxError, Service, ServiceExt, service_fn};
use tower_steady::{ClientStack, ClientStackBuilder, Limit, Quota};

use super::floor::Accounts;
use super::{Shape, TIMEOUT, limiter};
use crate::retries::Attempts;
use crate::timing::{Side, side};
use crate::traffic::pause;

pub(super) fn sides(shape: Shape) -> [Side; 3] {
    let limit = shape.has_limit.then(|| Limit::new("api", Quota::per_second(1_000_000_000)));
    let stack = limit.into_iter().fold(ClientStack::builder(), ClientStackBuilder::limit);
    let stack = stack.build().unwrap();
    [
        side(network(shape), shape.requests(), 200),
        side(peers(network(shape)), shape.requests(), 200),
        side(stack.wrap(network(shape)), shape.requests(), 200),
    ]
}

/// A service that can be cloned and sent, with futures that can be too.
pub(super) trait Client<B, R>:
    Service<Request<B>, Response = Response<R>, Error = BoxError, Future: Send> + Clone + Send + 'static
{
}

impl<B, R, S> Client<B, R> for S where
    S: Service<Request<B>, Response = Response<R>, Error = BoxError, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// Waits once, and answers. Like hyper's client it boxes its future, and its body is a stream.
fn network<B: Send + 'static>(shape: Shape) -> impl Client<B, axum::body::Body> {
    let respond = shape.responses();
    service_fn(move |request: Request<B>| {
        let respond = respond.clone();
        Box::pin(async move {
            pause().await;
            drop(request);
            Ok(respond().map(axum::body::Body::from))
        })
    })
}

/// tower's retry, a keyed governor, and tower's timeout.
pub(super) fn peers<R: Send>(inner: impl Client<Full<Bytes>, R>) -> impl Client<Full<Bytes>, R> {
    let (limiter, timed) = (Arc::new(limiter()), Timeout::new(inner, TIMEOUT));
    let paced = service_fn(move |request: Request<Full<Bytes>>| {
        let (limiter, timed) = (limiter.clone(), timed.clone());
        async move {
            limiter.until_key_ready(&request.uri().host().unwrap_or_default().to_owned()).await;
            timed.oneshot(request).await
        }
    });
    Retry::new(Attempts(3), paced)
}

/// Keeps the request for a retry, counts it in its account, times the attempt, and reads the short
/// body so that a break in it could be retried.
pub(super) fn floor(shape: Shape) -> Side {
    let (accounts, network) = (Arc::new(Accounts::default()), network(shape));
    let send = service_fn(move |request: Request<Full<Bytes>>| {
        let (accounts, mut network) = (accounts.clone(), network.clone());
        async move {
            let (uri, _body) = (request.uri().clone(), request.body().clone());
            let attempt = accounts.send(uri.authority().unwrap().as_str(), request.headers());
            let sending = tokio::time::timeout_at(attempt.deadline(), network.call(request));
            let (head, mut body) = sending.await??.into_parts();
            accounts.land(attempt, &head.headers);
            let data = body.frame().await.unwrap()?.into_data().unwrap();
            Ok::<_, BoxError>(Response::from_parts(head, Full::new(data)))
        }
    });
    side(send, shape.requests(), 200)
}
