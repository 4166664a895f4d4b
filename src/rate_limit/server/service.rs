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
        let kind = match server.decide(head, || request.body().is_end_stream(), &mut report) {
            Decision::Admit => {
                Kind::Admitted { future: ready::call(&mut self.inner, request), report }
            }
            Decision::Refuse(refusal) => return server.refuse(head, refusal, report),
            Decision::Wait(count) => {
                let inner = ready::take(&mut self.inner);
                Kind::Waiting { future: Box::pin(serve(server.clone(), count, inner, request)) }
            }
        };
        ResponseFuture { kind }
    }
}

enum Decision {
    Admit,
    Refuse(Refusal),
    Wait(Box<Count>),
}

/// A request that cannot be decided at once.
struct Count {
    rule: Arc<Rule>,
    charges: Charges,
    started: Option<StoreFuture<Standings>>,
}

impl Server {
    /// Counts the request if that needs no waiting, and fills in `report`.
    #[inline]
    fn decide(
        &self,
        request: Head<'_>,
        is_empty: impl FnOnce() -> bool,
        report: &mut Report,
    ) -> Decision {
        // A browser's preflight has no body and no credential. One that has is a request in disguise.
        let is_preflight = request.method == Method::OPTIONS
            && request.headers.contains_key(ORIGIN)
            && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
            && !request.headers.contains_key(CONTENT_TYPE)
            && is_empty()
            && !self.caller.is_named(request);
        if is_preflight && !self.counts_preflights {
            return Decision::Admit;
        }
        match self.rules.find(request).filter(|rule| !rule.limits.is_empty()) {
            Some(rule) => self.count(rule, request, report),
            None => Decision::Admit,
        }
    }

    #[inline]
    fn count(&self, rule: &Arc<Rule>, request: Head<'_>, report: &mut Report) -> Decision {
        let mut charges = Charges::new();
        if let Err(refusal) = self.charges(rule, request, &mut charges) {
            return Decision::Refuse(refusal);
        }
        if rule.is_involved {
            return Decision::Wait(Box::new(Count { rule: rule.clone(), charges, started: None }));
        }
        let started = self.counter.start(&charges);
        let Some(standings) = started.peek() else {
            let started = Some(started);
            return Decision::Wait(Box::new(Count { rule: rule.clone(), charges, started }));
        };
        let tally = Tally { limits: &rule.limits, charges: &charges, standings };
        let refusal = tally.refusal();
        self.headers.report(tally, refusal.as_ref(), &self.counter.shared.time, report);
        refusal.map_or(Decision::Admit, Decision::Refuse)
    }

    #[inline]
    fn charges(
        &self,
        rule: &Rule,
        request: Head<'_>,
        charges: &mut Charges,
    ) -> Result<(), Refusal> {
        let mut usual = None;
        for limit in &rule.limits {
            let caller = match (&limit.caller, usual) {
                (None, Some(caller)) => caller,
                (own, _) => {
                    let mut name = Name::new();
                    match own.as_ref().unwrap_or(&self.caller).identify(request, &mut name) {
                        Ok(()) => self.counter.shared.store.digest(&name),
                        Err(_) if limit.is_shadow() => {
                            charges.push(limit.charge(Id([0; 16]), limit.quota, Action::Shadow(0)));
                            continue;
                        }
                        Err(refusal) => return Err(refusal),
                    }
                }
            };
            usual = if limit.caller.is_none() { Some(caller) } else { usual };
            charges.push(limit.charge(caller, limit.quota_now(request), limit.action(request)));
        }
        Ok(())
    }

    fn report(&self, tally: Tally<'_>, refusal: Option<&Refusal>) -> Report {
        let mut report = Report::default();
        self.headers.report(tally, refusal, &self.counter.shared.time, &mut report);
        report
    }

    #[inline(never)]
    fn refuse<F: Future, B, E>(
        &self,
        request: Head<'_>,
        refusal: Refusal,
        report: Report,
    ) -> ResponseFuture<F, Result<Response<Body<B>>, E>> {
        let finish = move |mut response: Response<Bytes>| {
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
    count: Box<Count>,
    inner: S,
    request: Request<B>,
) -> Result<Response<Body<ResBody>>, S::Error>
where
    S: Inner<Request<B>, Response = Response<ResBody>>,
    ResBody: HttpBody,
{
    let Count { rule, mut charges, started } = *count;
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
