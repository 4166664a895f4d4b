use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{ACCESS_CONTROL_REQUEST_METHOD, CONTENT_TYPE, ORIGIN};
use http::{Method, Request, Response};
use pin_project_lite::pin_project;
use smallvec::SmallVec;
use tower::{Service, ServiceExt};

use super::headers::Report;
use super::settle::{self, Counted};
use super::verdict::Tally;
use super::{Rule, Server};
use crate::body::{Body, HttpBody};
use crate::caller::Name;
use crate::config::{BoxFuture, opaque_debug};
use crate::head::Head;
use crate::rate_limit::Outage;
use crate::rate_limit::limit::Plan;
use crate::ready::{self, Call, Inner};
use crate::refusal::{Reason, Refusal};
use crate::store::{Action, Charge, Id, Standings, StoreFuture};

pub(super) type Charges = SmallVec<[Charge; 3]>;

/// The service that a server's [`RateLimitLayer`](crate::RateLimitLayer) makes.
#[derive(Clone)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) server: Arc<Server>,
}

opaque_debug!(RateLimit<S>);

impl<S, B, ResBody> Service<Request<B>> for RateLimit<S>
where
    S: Inner<Request<B>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (server, head) = (&self.server, Head::from(&request));
        let mut report = Report::default();
        if let Some(rule) = server.rule(head, request.body()) {
            let mut charges = Charges::new();
            if let Err(refusal) = server.charges(rule, head, &mut charges) {
                return server.refuse(head, refusal, report);
            }
            let mut started = (!rule.is_involved).then(|| server.counter.start(&charges));
            match started.as_mut().and_then(StoreFuture::now) {
                Some(Ok(standings)) => {
                    let tally =
                        Tally { limits: &rule.limits, charges: &charges, standings: &standings };
                    let refusal = tally.refusal();
                    report = server.report(tally, refusal.as_ref());
                    if let Some(refusal) = refusal {
                        return server.refuse(head, refusal, report);
                    }
                }
                failed => {
                    let started = failed.map(StoreFuture::ready).or(started);
                    let future = Box::pin(serve(
                        server.clone(),
                        rule.clone(),
                        charges,
                        started,
                        ready::take(&mut self.inner),
                        request,
                    ));
                    return ResponseFuture { kind: Kind::Waiting { future } };
                }
            }
        }
        ResponseFuture {
            kind: Kind::Admitted { future: ready::call(&mut self.inner, request), report },
        }
    }
}

impl Server {
    #[inline]
    fn rule(&self, request: Head<'_>, body: &impl HttpBody) -> Option<&Arc<Rule>> {
        // A browser's preflight has no body and no credential. One that has is a request in disguise.
        let is_preflight = request.method == Method::OPTIONS
            && request.headers.contains_key(ORIGIN)
            && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
            && !request.headers.contains_key(CONTENT_TYPE)
            && body.is_end_stream()
            && !self.caller.is_named(request);
        if is_preflight && !self.counts_preflights {
            return None;
        }
        self.rules.find(request).filter(|rule| !rule.limits.is_empty())
    }

    #[inline]
    fn charges(
        &self,
        rule: &Rule,
        request: Head<'_>,
        charges: &mut Charges,
    ) -> Result<(), Refusal> {
        let (mut name, mut usual) = (Name::new(), None);
        for limit in &rule.limits {
            let caller = match (&limit.caller, usual) {
                (None, Some(caller)) => Ok(caller),
                (own, _) => {
                    let named = own.as_ref().unwrap_or(&self.caller).identify(request, &mut name);
                    named.map(|()| self.counter.shared.store.digest(&name))
                }
            };
            charges.push(match caller {
                Ok(caller) => {
                    usual = if limit.caller.is_none() { Some(caller) } else { usual };
                    limit.charge(caller, limit.quota_now(request), limit.action(request))
                }
                Err(_) if limit.is_shadow() => {
                    limit.charge(Id([0; 16]), limit.quota, Action::Shadow(0))
                }
                Err(refusal) => return Err(refusal),
            });
        }
        Ok(())
    }

    #[inline]
    fn report(&self, tally: Tally<'_>, refusal: Option<&Refusal>) -> Report {
        self.headers.report(tally, refusal, &self.counter.shared.time)
    }

    fn refuse<F: Future, B, E>(
        &self,
        request: Head<'_>,
        refusal: Refusal,
        mut report: Report,
    ) -> ResponseFuture<F, Result<Response<Body<B>>, E>> {
        let mut finish = move |mut response: Response<Bytes>| {
            report.write(response.headers_mut());
            response
        };
        let kind = match self.renderer.responder(request).now(refusal) {
            Ok(response) => Kind::Refused { response: Some(finish(response)) },
            Err(rendering) => Kind::Waiting {
                future: Box::pin(async move { Ok(finish(rendering.await).map(Body::full)) }),
            },
        };
        ResponseFuture { kind }
    }
}

/// The whole of a request that has to wait for a plan or a store, or that has a cost to settle.
async fn serve<S, B, ResBody>(
    server: Arc<Server>,
    rule: Arc<Rule>,
    mut charges: Charges,
    started: Option<StoreFuture<Standings>>,
    inner: S,
    request: Request<B>,
) -> Result<Response<Body<ResBody>>, S::Error>
where
    S: Inner<Request<B>, Response = Response<ResBody>>,
    ResBody: HttpBody,
{
    for (limit, charge) in rule.limits.iter().zip(&mut charges) {
        if let Some(Plan::Later(plan)) = &limit.plan {
            let look_up = plan(Head::from(&request));
            let shared = &server.counter.shared;
            charge.quota =
                limit.quota_from(shared.time.timeout(shared.timeout, look_up).await.flatten());
        }
    }
    let (refusal, mut report, counted) =
        match settle::count(&server.counter, &rule, charges, started).await {
            Some(counted) => {
                let refusal = counted.tally().refusal();
                let report = server.report(counted.tally(), refusal.as_ref());
                (refusal, report, Some(counted))
            }
            None => (
                (server.counter.outage == Outage::Closed).then(|| Reason::StoreUnavailable.into()),
                Report::default(),
                None,
            ),
        };
    let mut response = if let Some(refusal) = refusal {
        let responder = server.renderer.responder(Head::from(&request));
        responder.refuse(refusal).await
    } else {
        let (parts, body) = inner.oneshot(request).await?.into_parts();
        let mut counted = counted;
        if let Some(counted) = &mut counted
            && counted.settle(&parts).await
        {
            report = server.report(counted.tally(), None);
        }
        Response::from_parts(parts, Counted::hold(counted, body))
    };
    report.write(response.headers_mut());
    Ok(response)
}

pin_project! {
    /// The future of [`RateLimit`]. Dropping it refunds nothing, but frees a place in flight.
    pub struct ResponseFuture<F: Future, T> {
        #[pin]
        kind: Kind<F, T>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<F: Future, T> {
        Admitted { #[pin] future: Call<F>, report: Report },
        Refused { response: Option<Response<Bytes>> },
        Waiting { future: BoxFuture<T> },
    }
}

impl<F: Future, T> std::fmt::Debug for ResponseFuture<F, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future
    for ResponseFuture<F, Result<Response<Body<B>>, E>>
{
    type Output = Result<Response<Body<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().kind.project() {
            KindProjection::Admitted { future, report } => {
                let mut response = ready!(future.poll(cx))?;
                report.write(response.headers_mut());
                Poll::Ready(Ok(response.map(Body::inner)))
            }
            KindProjection::Refused { response } => {
                Poll::Ready(Ok(response.take().expect("polled after completion").map(Body::full)))
            }
            KindProjection::Waiting { future } => future.as_mut().poll(cx),
        }
    }
}
