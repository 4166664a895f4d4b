//! A small server on a store, called without a socket.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{OriginalUri, Path};
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderValue, Request, Response};
use tokio::sync::Semaphore;
use tower::ServiceExt;
use tower::util::MapRequestLayer;
use tower_steady::stack::server::ServerStackBuilder;
use tower_steady::{Caller, Reason, Refusal, ServerStack, Store};

#[derive(Clone)]
pub struct App {
    router: Router,
    runs: Arc<AtomicUsize>,
    /// `/held` answers once it has a permit.
    pub gate: Arc<Semaphore>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    /// `None` if it broke off.
    pub body: Option<Bytes>,
    pub reason: Option<Reason>,
}

/// Patient, so that a busy machine is no outage.
pub fn stack(store: impl Store) -> ServerStackBuilder {
    ServerStack::builder(Caller::header("x-api-key"))
        .store(store)
        .store_timeout(Duration::from_secs(20))
}

impl App {
    pub fn new(stack: ServerStackBuilder) -> Self {
        let (runs, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(0)));
        let state = (runs.clone(), gate.clone());
        let handler = async move |Path(what): Path<String>| {
            state.0.fetch_add(1, SeqCst);
            let unique = crate::unique().to_string();
            match &*what {
                "held" => state.1.acquire().await.map(|_| unique).unwrap().into_response(),
                "same" => ([("x-answer", "42")], "hello").into_response(),
                "large" => vec![1u8; 100_000].into_response(),
                "huge" => vec![1u8; 15 << 20].into_response(),
                "held-large" => {
                    state.1.acquire().await.map(|_| vec![1u8; 100_000]).unwrap().into_response()
                }
                "panic" => panic!("the handler panics on purpose"),
                "broken" => {
                    Body::from_stream(stream::iter([Ok(unique), Err("broken")])).into_response()
                }
                "rich" => Response::builder()
                    .status(201)
                    .header("location", "/things/1")
                    .header("link", "</a>")
                    .header("link", "</b>")
                    .header("set-cookie", "session=1")
                    .body(Body::from_stream(stream::iter(
                        (0..=255).map(|byte| Ok::<_, Infallible>(vec![byte; 3])),
                    )))
                    .unwrap(),
                _ => unique.into_response(),
            }
        };
        let router = Router::new().route("/{what}", axum::routing::any(handler));
        // The fixtures hold `/same` as a build without the feature `axum` stores it, with no mark of its path.
        let unmarked = MapRequestLayer::new(|mut request: Request<Body>| {
            if request.uri().path() == "/same" {
                request.extensions_mut().remove::<OriginalUri>();
            }
            request
        });
        Self { router: router.layer((unmarked, stack.build().unwrap())), runs, gate }
    }

    pub fn runs(&self) -> usize {
        self.runs.load(SeqCst)
    }

    pub async fn get(&self, caller: &str) -> Reply {
        send(&self.router, request("GET", "/plain", caller.as_bytes(), "")).await
    }

    pub async fn post(&self, path: &str, caller: impl AsRef<[u8]>, key: &str) -> Reply {
        send(&self.router, request("POST", path, caller.as_ref(), key)).await
    }
}

pub fn request(method: &str, path: &str, caller: &[u8], key: &str) -> Request<Body> {
    let mut request = Request::builder().method(method).uri(path);
    if !key.is_empty() {
        request = request.header("idempotency-key", key);
    }
    request
        .header("x-api-key", HeaderValue::from_bytes(caller).unwrap())
        .body(Body::empty())
        .unwrap()
}

pub async fn send(router: &Router, request: Request<Body>) -> Reply {
    let (parts, body) = router.clone().oneshot(request).await.unwrap().into_parts();
    Reply {
        status: parts.status.as_u16(),
        headers: parts.headers,
        body: axum::body::to_bytes(body, usize::MAX).await.ok(),
        reason: parts.extensions.get::<Refusal>().map(Refusal::reason),
    }
}
