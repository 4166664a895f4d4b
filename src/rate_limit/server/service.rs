use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tower::Service;

use super::{PendingHeaders, Server};
use crate::body::{Body, HttpBody};
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::rate_limit::RateLimitLayer;
use crate::ready::{Deferred, Inner};
use crate::work::{Handler, ResponseFuture, Scope};

/// The service that a server's [`RateLimitLayer`] makes.
///
/// A refusal does not need the inner service, so this one is ready unless that one has failed.
pub struct RateLimit<S> {
    pub(super) inner: Deferred<S>,
    pub(super) server: Arc<Server>,
}

opaque_debug!(RateLimit<S>);

impl<S: Clone> Clone for RateLimit<S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), server: self.server.clone() }
    }
}

impl<S, B, ResBody> Service<Request<B>> for RateLimit<S>
where
    S: Inner<Request<B>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Result<Self::Response, S::Error>, (), RateLimitLayer>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let [route] = self.server.rules.index.find(&Head::from(&request));
        let mut headers = PendingHeaders::default();
        match self.server.decide(route, &request, |_| false, &mut headers) {
            Ok(_) => pass(&mut self.inner, request, headers),
            Err(detour) => {
                let next = |inner: &mut _, request, _| pass(inner, request, Default::default());
                ResponseFuture::bare(
                    self.server.divert(detour, &mut self.inner, request, next),
                    headers,
                )
            }
        }
    }
}

/// Hands an admitted request to the handler.
#[inline(always)]
fn pass<S, B, ResBody>(
    inner: &mut Deferred<S>,
    mut request: Request<B>,
    headers: PendingHeaders,
) -> <RateLimit<S> as Service<Request<B>>>::Future
where
    S: Inner<Request<B>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    let scope = Scope::of(&mut request);
    let handler = match inner.if_ready() {
        Some(service) => Handler::Plain { future: scope.enter(|| service.call(request)) },
        None => Handler::later(inner, request),
    };
    ResponseFuture { handler, scope: Some(scope), timer: (), headers }
}
