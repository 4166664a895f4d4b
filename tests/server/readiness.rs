//! An inner service that is not ready, or that fails instead of becoming so.

use std::task::{Context, Poll};

use axum::Router;
use axum::body::Body;
use http::{Request, Response};
use tower::{Layer, Service, ServiceExt};
use tower_steady::*;

use crate::support::*;

/// Pending for its first `waits` polls, and then ready, or broken until the rig's first effect.
#[derive(Clone)]
struct Slow {
    handler: Router,
    waits: usize,
    broken: Option<Rig>,
}

impl<B: HttpBody> Service<Request<B>> for Slow {
    type Response = Response<Body>;
    type Error = &'static str;
    type Future = futures_util::future::BoxFuture<'static, Result<Response<Body>, &'static str>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
        if self.waits > 0 {
            self.waits -= 1;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let is_broken = self.broken.as_ref().is_some_and(|rig| rig.effects() == 0);
        Poll::Ready(if is_broken { Err("broken") } else { Ok(()) })
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        assert_eq!(self.waits, 0, "called before it was ready");
        let response = self.handler.clone().oneshot(request);
        Box::pin(async { Ok(response.await.unwrap()) })
    }
}

fn limits(rig: &Rig) -> RateLimitLayer {
    let builder = RateLimitLayer::server(caller()).limit(Limit::new("api", Quota::per_hour(5)));
    builder.clock(rig.clock.clone()).build().unwrap()
}

fn timeouts(rig: &Rig) -> TimeoutLayer {
    TimeoutLayer::server().clock(rig.clock.clone()).handler_commits("/marked").build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_service_that_fails_instead_of_becoming_ready_keeps_its_error_and_frees_the_key() {
    for waits in [0, 2] {
        let rig = Rig::default();
        let inner = Slow { handler: rig.handler(), waits, broken: Some(rig.clone()) };
        let keys = IdempotencyLayer::server(caller())
            .store(tower_steady::store::MemoryStore::new())
            .build()
            .unwrap()
            .layer(inner.clone());
        let errors = [
            limits(&rig).layer(inner.clone()).oneshot(call("GET /").0).await.err(),
            timeouts(&rig).layer(inner.clone()).oneshot(call("GET /").0).await.err(),
            timeouts(&rig).layer(inner).oneshot(call("GET /marked").0).await.err(),
            keys.clone().oneshot(call("GET /").0).await.err(),
            keys.clone().oneshot(keyed("effect").0).await.err(),
        ];
        assert_eq!(errors, [Some("broken"); 5]);
        rig.effect();
        assert_eq!(keyed("effect").to(&keys).await.gist(), "200 2 created");
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_waited_for_readiness_reports_the_quota() {
    let rig = Rig::default();
    let service = limits(&rig).layer(Slow { handler: rig.handler(), waits: 2, broken: None });
    let reply = call("GET /").to(&service).await;
    assert_eq!((reply.gist().as_str(), reply.remaining()), ("200 1", 4));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_waited_for_readiness_has_its_timeout_and_its_commit_point() {
    let rig = Rig::default();
    let service = timeouts(&rig).layer(Slow { handler: rig.handler(), waits: 2, broken: None });
    for (line, script, gist) in [
        ("GET /", "40s effect", "408 timeout"),
        ("GET /marked", "40s commit effect", "408 timeout"),
        ("GET /marked", "commit 40s effect", "200 1"),
    ] {
        let reply = call(line).script(script).start(&service);
        rig.pass(secs(40)).await;
        assert_eq!(reply.await.unwrap().gist(), gist);
    }
}
