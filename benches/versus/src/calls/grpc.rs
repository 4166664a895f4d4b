//! A unary call that may be repeated, through what stands for a tonic channel.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method, Request, Uri};
use http_body_util::{BodyExt, Full};
use tonic::body::Body;
use tower::{ServiceExt, service_fn};
use tower_steady::ClientStack;

use super::ONE_TOKEN;
use super::service::{Client, peers};
use crate::timing::{Side, side};
use crate::traffic::pause;

const METHOD: &str = "/bank.Ledger/Balance";
const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

pub(super) fn sides() -> [Side; 3] {
    let peers = peers(channel().map_request(|it: Request<Full<Bytes>>| it.map(Body::new)));
    // tower's retry needs a body that it can clone.
    let collecting = service_fn(move |request: Request<Body>| {
        let peers = peers.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = Full::new(body.collect().await?.to_bytes());
            peers.oneshot(Request::from_parts(head, body)).await
        }
    });
    let stack = ClientStack::builder().retry(|retry| retry.repeatable(METHOD)).build().unwrap();
    [
        side(channel(), requests(), 200),
        side(collecting, requests(), 200),
        side(stack.grpc(channel()), requests(), 200),
    ]
}

/// As a generated client's, they name no host, and their bodies have no length.
fn requests() -> impl Fn(u64) -> Request<Body> + Send + 'static {
    let requests = ONE_TOKEN.requests();
    move |number| {
        let mut request = requests(number).map(|body| Body::new(body.map_frame(|frame| frame)));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static(METHOD));
        request.headers_mut().insert(CONTENT_TYPE, GRPC);
        request
    }
}

/// Reads the request, waits once, and answers with a message and trailers.
fn channel() -> impl Client<Body, Body> {
    let respond = ONE_TOKEN.responses();
    service_fn(move |mut request: Request<Body>| {
        let respond = respond.clone();
        Box::pin(async move {
            while request.body_mut().frame().await.transpose()?.is_some() {}
            pause().await;
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", HeaderValue::from_static("0"));
            let trailers = std::future::ready(Some(Ok(trailers)));
            let mut response =
                respond().map(|data| Body::new(Full::new(data).with_trailers(trailers)));
            response.headers_mut().insert(CONTENT_TYPE, GRPC);
            Ok(response)
        })
    })
}
