//! The requests and the handlers that the benchmarks share.

use std::convert::Infallible;
use std::future::{Ready, poll_fn, ready};
use std::task::{Context, Poll};

use axum::body::Body;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::Full;
use tower::Service;

pub const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// 32 characters that look random, and differ for each `number`.
pub fn token(number: u64) -> HeaderValue {
    let bits = (u128::from(number) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let letters: [u8; 32] = std::array::from_fn(|at| b'a' + (bits >> (4 * at)) as u8 % 16);
    HeaderValue::from_bytes(&letters).unwrap()
}

pub fn get(caller: u64) -> Request<Body> {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = Uri::from_static("/orders");
    request.headers_mut().insert(API_KEY, token(caller));
    request
}

pub fn post<B: From<Bytes>>(caller: u64, key: u64, body: &Bytes) -> Request<B> {
    let mut request = get(caller).map(|_| body.clone().into());
    *request.method_mut() = Method::POST;
    request.headers_mut().insert(CONTENT_TYPE, JSON);
    request.headers_mut().insert(IDEMPOTENCY_KEY, token(key));
    request
}

/// What a client sends: eight headers, each made for this request.
pub fn outgoing(number: u64, body: &Bytes) -> Request<Full<Bytes>> {
    const NAMES: [HeaderName; 8] = [
        HeaderName::from_static("accept"),
        HeaderName::from_static("accept-language"),
        HeaderName::from_static("authorization"),
        HeaderName::from_static("content-type"),
        HeaderName::from_static("traceparent"),
        HeaderName::from_static("user-agent"),
        HeaderName::from_static("x-request-id"),
        HeaderName::from_static("x-tenant"),
    ];
    let mut request = Request::new(Full::new(body.clone()));
    *request.method_mut() = Method::PUT;
    *request.uri_mut() = Uri::from_static("http://127.0.0.1/orders/17");
    let value = token(number);
    for name in NAMES {
        request.headers_mut().insert(name, HeaderValue::from_bytes(value.as_bytes()).unwrap());
    }
    request
}

pub fn payload(size: usize) -> Bytes {
    (0..size).map(|at| b'a' + (at % 23) as u8).collect()
}

pub fn json<B>(status: StatusCode, body: B) -> Response<B> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, JSON);
    response
}

/// Answers 200 at once.
#[derive(Clone, Copy)]
pub struct Prompt;

impl<B> Service<Request<B>> for Prompt {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        std::hint::black_box(&request);
        ready(Ok(json(StatusCode::OK, Body::empty())))
    }
}

/// Is pending once, as a handler that asks a database is.
pub fn pause() -> impl Future<Output = ()> {
    let mut has_waited = false;
    poll_fn(move |cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}

/// Answers 200 after a [`pause`].
pub async fn hesitant<B>(request: Request<B>) -> Result<Response<Body>, Infallible> {
    pause().await;
    Prompt.call(request).await
}

/// Reads the request's body, and answers 201 with a new one of the same size.
pub async fn create<B>(request: Request<B>) -> Result<Response<Full<Bytes>>, Infallible>
where
    B: http_body::Body<Data = Bytes>,
{
    let (mut body, mut size) = (std::pin::pin!(request.into_body()), 0);
    while let Some(Ok(frame)) = poll_fn(|cx| body.as_mut().poll_frame(cx)).await {
        size += frame.data_ref().map_or(0, Bytes::len);
    }
    Ok(json(StatusCode::CREATED, vec![b'x'; size].into()))
}

/// `GET /orders` and `POST /orders`.
pub fn router() -> axum::Router {
    let list = || async { json(StatusCode::OK, Body::from("[]")) };
    axum::Router::new().route("/orders", axum::routing::get(list).post(create::<Body>))
}
