//! Through reqwest's middleware.

use async_trait::async_trait;
use bytes::Bytes;
use governor::DefaultKeyedRateLimiter;
use http::{Extensions, Request, Response};
use http_body_util::{BodyExt, Full};
use reqwest::{ResponseBuilderExt, Url};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next, Result};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use tower::service_fn;
use tower_steady::ClientStack;

use super::floor::Accounts;
use super::{Shape, TIMEOUT, limiter};
use crate::timing::{Side, side};
use crate::traffic::pause;

pub(super) fn sides(shape: Shape) -> [Side; 3] {
    let backoff = ExponentialBackoff::builder().build_with_max_retries(3);
    let retry = RetryTransientMiddleware::new_with_policy(backoff);
    [
        caller(client(), shape),
        caller(client().with(retry).with(LimitAndTimeout(limiter())), shape),
        caller(client().with(ClientStack::builder().build().unwrap()), shape),
    ]
}

pub(super) fn floor(shape: Shape) -> Side {
    caller(client().with(Floor::default()), shape)
}

fn client() -> ClientBuilder {
    ClientBuilder::new(reqwest::Client::builder().no_proxy().build().unwrap())
}

fn caller(client: ClientBuilder, shape: Shape) -> Side {
    let client = client.with(Answer(shape.responses())).build();
    let url = |origin| format!("http://127.0.0.1:{}/orders/17", 80 + origin).parse().unwrap();
    let (urls, mut sent): (Vec<Url>, _) = ((0..shape.origins).map(url).collect(), 0);
    let send = service_fn(move |request: Request<Full<Bytes>>| {
        sent += 1;
        let ((head, body), url) = (request.into_parts(), urls[sent % urls.len()].clone());
        let request = client.request(head.method, url).headers(head.headers);
        let sending = request.body(body.into_inner().unwrap()).send();
        async { sending.await.map(Response::from) }
    });
    side(send, shape.requests(), 200)
}

struct LimitAndTimeout(DefaultKeyedRateLimiter<String>);

#[async_trait]
impl Middleware for LimitAndTimeout {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<reqwest::Response> {
        self.0.until_key_ready(&request.url().host_str().unwrap().to_owned()).await;
        let sending = tokio::time::timeout(TIMEOUT, next.run(request, extensions));
        sending.await.map_err(Error::middleware)?
    }
}

/// Keeps the request for a retry, counts it in its account, times the attempt, reads the short body
/// so that a break in it could be retried, and leaves a report in the response.
#[derive(Default)]
struct Floor(Accounts);

#[async_trait]
impl Middleware for Floor {
    async fn handle(
        &self,
        mut request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<reqwest::Response> {
        let headers = std::mem::take(request.headers_mut());
        let attempt = self.0.send(request.url().authority(), &headers);
        let mut copy = request.try_clone().unwrap();
        *copy.headers_mut() = headers;
        let sending = tokio::time::timeout_at(attempt.deadline(), next.run(copy, extensions));
        let response = sending.await.map_err(Error::middleware)??;
        self.0.land(attempt, response.headers());
        let mut rebuilt = Response::builder().url(response.url().clone()).extension(1u32);
        let (mut head, mut body) = Response::from(response).into_parts();
        head.extensions = std::mem::take(rebuilt.extensions_mut().unwrap());
        let data = body.frame().await.unwrap()?.into_data().unwrap();
        Ok(Response::from_parts(head, data).into())
    }
}

/// Stands in for the network: it waits once, and answers.
struct Answer<F>(F);

#[async_trait]
impl<F: Fn() -> Response<Bytes> + Send + Sync + 'static> Middleware for Answer<F> {
    async fn handle(
        &self,
        _: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> Result<reqwest::Response> {
        pause().await;
        Ok(self.0().into())
    }
}
