use std::future::{Ready, ready};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Either;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Request, Response, StatusCode};

use super::Refusal;
use crate::body::{Body, HttpBody};
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::heap::BoxFuture;
use crate::observe;
use crate::wire::{self, grpc::Dialect};

/// Turns a [`Refusal`] into your API's own error body.
///
/// The layer adds `Retry-After` and the limit headers afterwards. A gRPC request always gets a
/// gRPC status instead.
///
/// ```
/// use serde_json::json;
/// use tower_steady::Renderer;
///
/// let renderer = Renderer::new(|refusal| {
///     refusal.json(json!({ "error": refusal.reason().code(), "message": refusal.detail() }))
/// });
/// ```
#[derive(Clone, Default)]
pub struct Renderer(Kind);

#[derive(Clone, Default)]
enum Kind {
    #[default]
    Problem,
    Plain(Arc<PlainFn>),
    WithRequest(Arc<RequestFn>),
}

type PlainFn = dyn Fn(&Refusal) -> Response<Bytes> + Send + Sync;
type RequestFn = dyn Fn(Refusal, Parts) -> BoxFuture<Response<Bytes>> + Send + Sync;

opaque_debug!(Renderer);

impl Renderer {
    /// Renders from the refusal alone.
    pub fn new(render: impl Fn(&Refusal) -> Response<Bytes> + Send + Sync + 'static) -> Self {
        Self(Kind::Plain(Arc::new(render)))
    }

    /// Renders asynchronously, seeing the request too.
    ///
    /// A timeout comes after the handler has taken the request, so the layers copy the head of
    /// every request for this.
    pub fn with_request<F>(render: impl Fn(Refusal, Parts) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<Bytes>> + Send + 'static,
    {
        Self(Kind::WithRequest(Arc::new(move |refusal, request| {
            Box::pin(render(refusal, request))
        })))
    }

    /// Keeps what it takes to refuse `request` later.
    #[inline(always)]
    pub(crate) fn responder(&self, request: &Head<'_>) -> Responder {
        match (Dialect::of(request.headers), &self.0) {
            (Some(dialect), _) => Responder::Grpc(dialect),
            (None, Kind::Problem) => Responder::Problem,
            (None, Kind::Plain(render)) => Responder::Plain(render.clone()),
            (None, Kind::WithRequest(render)) => {
                Responder::WithRequest(Box::new((render.clone(), request.cloned_parts())))
            }
        }
    }
}

/// The way to refuse one request.
#[derive(Clone, Default)]
pub(crate) enum Responder {
    #[default]
    Problem,
    Grpc(Dialect),
    Plain(Arc<PlainFn>),
    WithRequest(Box<(Arc<RequestFn>, Parts)>),
}

/// A refusal's response. Only [`Renderer::with_request`] makes it wait.
pub(crate) type Rendering = Either<Ready<Response<Bytes>>, BoxFuture<Response<Bytes>>>;

impl Responder {
    #[inline]
    pub(crate) fn is_grpc(&self) -> bool {
        matches!(self, Self::Grpc(_))
    }

    #[inline]
    pub(crate) fn render(self, refusal: Refusal) -> Rendering {
        observe::count!(
            "refusals",
            code = refusal.reason.code(),
            limit = refusal.limit.clone().unwrap_or_default()
        );
        self.response(refusal)
    }

    /// Like [`render`](Self::render), without counting it.
    pub(crate) fn response(self, refusal: Refusal) -> Rendering {
        let response = match self {
            Self::Problem => refusal.problem(),
            Self::Plain(render) => render(&refusal),
            Self::WithRequest(context) => {
                return Either::Right(Box::pin(async move {
                    advised((context.0)(refusal.clone(), context.1).await, refusal)
                }));
            }
            // Trailers-only, because a client retries nothing after it has seen headers (gRFC A6).
            Self::Grpc(dialect) => {
                let mut response = Response::new(Bytes::new());
                response.headers_mut().insert(CONTENT_TYPE, dialect.content_type());
                refusal.write_grpc(response.headers_mut());
                response.extensions_mut().insert(refusal);
                return Either::Left(ready(response));
            }
        };
        Either::Left(ready(advised(response, refusal)))
    }

    pub(crate) async fn refuse<B>(self, refusal: Refusal) -> Response<Body<B>> {
        self.render(refusal).await.map(Body::full)
    }

    /// Refuses a request whose body has not been read.
    #[inline]
    pub(crate) fn turn_away<B: HttpBody>(self, refusal: Refusal, request: Request<B>) -> Rendering {
        super::linger::discard(request);
        self.render(refusal)
    }
}

/// The default response, with `Retry-After` and the refusal as an extension.
impl<B: From<Bytes>> From<Refusal> for Response<B> {
    fn from(refusal: Refusal) -> Self {
        advised(refusal.problem(), refusal).map(B::from)
    }
}

/// The status that a layer would answer with.
#[cfg(feature = "tonic")]
impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        let mut headers = http::HeaderMap::new();
        refusal.write_grpc(&mut headers);
        Self::from_header_map(&headers).unwrap_or_else(|| Self::internal(refusal.detail()))
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refusal {
    fn into_response(self) -> axum::response::Response {
        self.into()
    }
}

/// Adds what no renderer may leave out.
#[inline]
fn advised(mut response: Response<Bytes>, refusal: Refusal) -> Response<Bytes> {
    let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    let headers = response.headers_mut();
    if let Some(seconds) = refusal.retry_after_secs() {
        headers.entry(RETRY_AFTER).or_insert_with(|| wire::number(seconds));
    }
    if refusal.is_final() {
        headers.insert(wire::SHOULD_RETRY, HeaderValue::from_static("false"));
    }
    // Every 401 must name a way to authenticate (RFC 9110 §15.5.2).
    if is_unauthorized {
        let challenge = refusal.challenge.as_deref().cloned();
        headers
            .entry(WWW_AUTHENTICATE)
            .or_insert(challenge.unwrap_or(HeaderValue::from_static("Bearer")));
    }
    response.extensions_mut().insert(refusal);
    response
}
