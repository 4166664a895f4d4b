//! Floors: services that do only the core of a layer's job, on our memory store and tokio's timer.
//!
//! They have no routes, options, errors or waiting, and write constants where a layer has to write
//! numbers. That of the keys stores no headers, and survives no hang-up.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::routing::Route;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Either, Full};
use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep};
use tower::layer::layer_fn;
use tower::util::{MapFuture, MapRequest, MapResponse};
use tower::{Service, service_fn};
use tower_steady::store::{
    Action, Change, Charge, Claim, Id, Key, MemoryStore, Progress, Record, Saved,
};
use tower_steady::{Quota, Store};
use twox_hash::XxHash3_128;

use crate::limits::{NESTED, USUAL, VAST, from_one_address, in_turn};
use crate::stacks::hesitant_router;
use crate::timeouts::LIMIT;
use crate::timing::{Side, renewed, side};
use crate::traffic::{
    API_KEY, IDEMPOTENCY_KEY, Prompt, create, get, hesitant, json, outgoing, payload, post, router,
};

/// The floor of the workload with this name, on the requests that the other sides get.
pub fn of(workload: &str) -> Option<Side> {
    let body = payload(if workload.ends_with("64k") { 64 * 1024 } else { 1024 });
    Some(match workload {
        "limit-hot" | "limit-array-key" => side(limit([VAST], Prompt), in_turn::<1>, 200),
        "limit-10k" => side(limit([USUAL], Prompt), in_turn::<10_000>, 200),
        "limit-1m" => side(limit([USUAL], Prompt), in_turn::<1_000_000>, 200),
        "limit-gcra" => side(limit([USUAL.smooth(600)], Prompt), in_turn::<10_000>, 200),
        "limit-nested" => side(limit(NESTED, Prompt), in_turn::<1>, 200),
        "limit-refused" => side(counts(refusal()), in_turn::<1>, 429),
        "limit-refused-plain" => side(refusal(), in_turn::<1>, 429),
        "limit-address" => side(decide([VAST], address, Prompt), from_one_address, 200),
        "limit-three-headers" => side(reset(limit([VAST], Prompt)), in_turn::<1>, 200),
        "timeout-ready" => side(timeout(Prompt), get, 200),
        "timeout-pending" => side(timeout(service_fn(hesitant)), get, 200),
        "retry-first-try" => side(retry(), move |number| outgoing(number, &body), 200),
        "key-first-1k" | "key-first-64k" => {
            renewed(|| keys(service_fn(create)), move |key| post::<Full<Bytes>>(0, key, &body), 201)
        }
        "key-replay-1k" | "key-replay-64k" => {
            side(keys(service_fn(create)), move |_| post::<Full<Bytes>>(0, 0, &body), 201)
        }
        "stack-get" => side(limited(router(), VAST), |_| get(0), 200),
        "stack-first" => {
            renewed(|| keyed(router(), VAST), move |key| post::<Body>(0, key, &body), 201)
        }
        "stack-replay" => side(keyed(router(), VAST), move |_| post::<Body>(0, 0, &body), 201),
        "stack-get-pending" => side(limited(hesitant_router(), VAST), |_| get(0), 200),
        "stack-first-pending" => {
            renewed(|| keyed(hesitant_router(), VAST), move |key| post::<Body>(0, key, &body), 201)
        }
        _ => return crate::apps::floor(workload).or_else(|| crate::calls::floor(workload)),
    })
}

/// Lets `look` see each request.
#[derive(Clone)]
struct Before<S, F> {
    inner: S,
    look: F,
}

impl<B, S: Service<Request<B>>, F: FnMut(&Request<B>)> Service<Request<B>> for Before<S, F> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> S::Future {
        (self.look)(&request);
        self.inner.call(request)
    }
}

trait Floor<B, R>:
    Service<Request<B>, Response = Response<R>, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<B, R, S> Floor<B, R> for S where
    S: Service<Request<B>, Response = Response<R>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

macro_rules! insert {
    ($response:ident, $name:literal, $value:literal) => {
        $response.headers_mut().insert(
            const { HeaderName::from_static($name) },
            const { HeaderValue::from_static($value) },
        )
    };
}

fn caller<B>(store: &MemoryStore, request: &Request<B>) -> Id {
    store.digest(&[request.headers()[API_KEY].as_bytes()])
}

fn address(store: &MemoryStore, request: &Request<Body>) -> Id {
    let ConnectInfo(SocketAddr::V4(peer)) = request.extensions().get().unwrap() else { panic!() };
    store.digest(&[&peer.ip().octets()])
}

/// The caller's digest, and the memory store's decision.
fn decide<R, const N: usize>(
    quotas: [Quota; N],
    caller: impl Fn(&MemoryStore, &Request<Body>) -> Id + Clone + Send + Sync + 'static,
    inner: impl Floor<Body, R>,
) -> impl Floor<Body, R> {
    let store = MemoryStore::new();
    let look = move |request: &Request<Body>| {
        let (caller, action) = (caller(&store, request), Action::Take(1));
        let charges: [Charge; N] =
            std::array::from_fn(|at| Charge::new(caller, at as u64, quotas[at], action));
        black_box(&store.charge(&charges));
    };
    Before { inner, look }
}

/// The two headers that the peers send.
fn counts<R>(inner: impl Floor<Body, R>) -> impl Floor<Body, R> {
    MapResponse::new(inner, |mut response: Response<R>| {
        insert!(response, "x-ratelimit-limit", "600");
        insert!(response, "x-ratelimit-remaining", "599");
        response
    })
}

/// The third header that we send by default.
fn reset<R>(inner: impl Floor<Body, R>) -> impl Floor<Body, R> {
    MapResponse::new(inner, |mut response: Response<R>| {
        insert!(response, "x-ratelimit-reset", "1800000060");
        response
    })
}

fn limit<R, const N: usize>(quotas: [Quota; N], inner: impl Floor<Body, R>) -> impl Floor<Body, R> {
    counts(decide(quotas, caller, inner))
}

/// A decision, `Retry-After` and the extension that says why. Its body is empty.
fn refusal() -> impl Floor<Body, Body> {
    let refuse = MapResponse::new(Prompt, |mut response: Response<Body>| {
        *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        response.headers_mut().insert(RETRY_AFTER, const { HeaderValue::from_static("60") });
        response.extensions_mut().insert(Duration::from_mins(1));
        response
    });
    decide([Quota::per_minute(1)], caller, refuse)
}

/// The time of arrival, a look for gRPC, bodies that have room for our own, and a tokio timer once the
/// handler waits.
fn timeout<R>(inner: impl Floor<Own<Body>, R>) -> impl Floor<Body, Own<R>> {
    let look = |request: &Request<Body>| _ = black_box(request.headers().get(CONTENT_TYPE));
    let inner = MapRequest::new(inner, |request: Request<Body>| request.map(Either::Left));
    MapFuture::new(Before { inner, look }, |future| Timed {
        future,
        due: Instant::now() + LIMIT,
        sleep: None,
    })
}

type Own<B> = Either<B, Full<Bytes>>;

pin_project! {
    struct Timed<F> {
        #[pin]
        future: F,
        due: Instant,
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl<R, F: Future<Output = Result<Response<R>, Infallible>>> Future for Timed<F> {
    type Output = Result<Response<Own<R>>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Poll::Ready(outcome) = this.future.poll(cx) {
            return Poll::Ready(outcome.map(|response| response.map(Either::Left)));
        }
        if this.sleep.is_none() {
            this.sleep.set(Some(tokio::time::sleep_until(*this.due)));
        }
        this.sleep.as_pin_mut().unwrap().poll(cx).map(|()| panic!("the timer fired"))
    }
}

/// A copy of the request in one allocation, and a look for gRPC in the response.
fn retry() -> impl Floor<Full<Bytes>, Body> {
    let look = |request: &Request<Full<Bytes>>| {
        let mut headers = Vec::with_capacity(512);
        for (name, value) in request.headers() {
            headers.extend_from_slice(name.as_str().as_bytes());
            headers.extend_from_slice(value.as_bytes());
        }
        black_box(&(headers, request.uri().clone(), request.body().clone()));
    };
    MapResponse::new(Before { inner: Prompt, look }, |response: Response<Body>| {
        black_box(response.headers().get(CONTENT_TYPE));
        response
    })
}

/// Two digests, a hash of the body, the memory store's claim and update, and the marker.
fn keys<B, R>(inner: impl Floor<Full<Bytes>, R>) -> impl Floor<B, Full<Bytes>>
where
    B: http_body::Body<Data = Bytes, Error: std::fmt::Debug> + Send + Unpin + 'static,
    R: http_body::Body<Data = Bytes, Error: std::fmt::Debug> + Send + Unpin + 'static,
{
    let store = MemoryStore::new();
    service_fn(move |mut request: Request<B>| {
        let (store, mut inner) = (store.clone(), inner.clone());
        async move {
            let body = request.body_mut().frame().await.unwrap().unwrap().into_data().unwrap();
            let caller = caller(&store, &request);
            let id = store
                .digest(&[&caller.0.to_be_bytes(), request.headers()[IDEMPOTENCY_KEY].as_bytes()]);
            let claim = Claim::new(
                Key { caller, id },
                Id(XxHash3_128::oneshot(&body)),
                1,
                LIMIT,
                Duration::from_hours(24),
            );
            if let Some(Record { progress: Progress::Done(Some(saved)), .. }) =
                store.claim(&claim).await.unwrap()
            {
                let mut response = json(StatusCode::CREATED, Full::new(saved.body));
                insert!(response, "idempotency-status", "replayed");
                return Ok(response);
            }
            let mut response = inner.call(request.map(|_| Full::new(body))).await?;
            let body = response.body_mut().frame().await.unwrap().unwrap().into_data().unwrap();
            let saved = Saved { head: Bytes::new(), body: body.clone() };
            store.update(&claim, &Change::Finish(Some(saved))).await.unwrap();
            insert!(response, "idempotency-status", "created");
            Ok(response.map(|_| Full::new(body)))
        }
    })
}

/// The floor of a limit by address with our default headers, as a layer in axum.
pub fn by_address(router: Router, quota: Quota) -> Router {
    let layer = layer_fn(move |route: Route| reset(counts(decide([quota], address, route))));
    router.layer(layer).with_state(())
}

/// The floors of the rate limit and the timeout, as one layer in axum.
pub fn limited(router: Router, quota: Quota) -> Router {
    router.layer(layer_fn(move |route: Route| limit([quota], timeout(route)))).with_state(())
}

/// The same around that of the keys. Every request must have a key.
pub fn keyed(router: Router, quota: Quota) -> Router {
    router.layer(layer_fn(move |route: Route| limit([quota], timeout(keys(route))))).with_state(())
}

/// [`limited`], with our default headers.
pub fn limited_by_default(router: Router, quota: Quota) -> Router {
    router.layer(layer_fn(move |route: Route| reset(limit([quota], timeout(route))))).with_state(())
}
