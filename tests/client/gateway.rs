//! The retry layer on a server.

use std::io::ErrorKind;

use axum::Router;
use axum::extract::Request;
use tower::{Layer, ServiceExt};
use tower_steady::{Body, RetryLayer, TimeoutLayer};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn on_axum_a_forwarded_key_counts_only_where_the_upstream_honours_it() {
    for (request, attempts) in [
        ("GET /mail", 2),
        ("POST /orders\nidempotency-key: k", 2),
        ("POST /orders", 1),
        ("POST /mail\nidempotency-key: k", 1),
        ("GET /bank.Ledger/Charge\ncontent-type: application/grpc", 1),
    ] {
        let rig = Rig::new();
        let upstream = rig.then_ok([reply(503, "")]);
        let wire = upstream.wire.clone();
        let forward =
            async move |request: Request| wire.oneshot(request.map(Body::new)).await.unwrap();
        let retry = RetryLayer::server()
            .seed(1)
            .keys("POST /orders")
            .clock(rig.clock.clone())
            .build()
            .unwrap();
        let app = Router::new().fallback(forward).layer(retry);
        rig.run(app.oneshot(ask(request).map(|_| streamed([data("a"), data("b")])))).await.unwrap();
        assert_eq!(upstream.count(), attempts, "{request}");
        assert!(upstream.seen().iter().all(|seen| seen.body == "ab"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_inner_error_is_judged_and_returned_as_it_is() {
    let rig = Rig::new();
    let upstream = rig.then_ok([fault(ErrorKind::ConnectionRefused), fault(ErrorKind::BrokenPipe)]);
    let retry = RetryLayer::server().seed(1).clock(rig.clock.clone()).build().unwrap();
    let error =
        rig.run(retry.layer(upstream.wire.clone()).oneshot(ask("POST /"))).await.unwrap_err();
    assert_eq!(
        (upstream.count(), error.downcast::<std::io::Error>().unwrap().kind()),
        (2, ErrorKind::BrokenPipe)
    );
}

#[tokio::test(start_paused = true)]
async fn no_wait_outlasts_the_servers_timeout() {
    let rig = Rig::new();
    let upstream = rig.then_ok([reply(503, "retry-after: 45")]);
    let retry = RetryLayer::server().seed(1).clock(rig.clock.clone()).build().unwrap();
    let timeout = TimeoutLayer::server().clock(rig.clock.clone()).build().unwrap();
    let response =
        rig.run(timeout.layer(retry.layer(upstream.wire.clone())).oneshot(ask("GET /"))).await;
    assert_eq!((response.unwrap().status().as_u16(), rig.now()), (503, secs(0)));
}

#[tokio::test(start_paused = true)]
async fn a_caller_gets_no_fresh_budget_by_naming_another_host() {
    let rig = Rig::new();
    let upstream = rig.mock(|_, _| reply(503, ""));
    let gateway = RetryLayer::server()
        .seed(1)
        .clock(rig.clock.clone())
        .build()
        .unwrap()
        .layer(upstream.wire.clone());
    rig.all(
        (0..1_000).map(|n| gateway.clone().oneshot(ask(&format!("GET http://h{n}.localhost/")))),
    )
    .await;
    assert!(upstream.count() < 1_265, "{}", upstream.count());
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_last_attempt_alone_was_unsent_is_not_repeated_under_a_new_key() {
    let rig = Rig::new();
    let refused = (0..3).map(|_| fault(ErrorKind::ConnectionRefused));
    let upstream = rig.then_ok([fault(ErrorKind::ConnectionReset)].into_iter().chain(refused));
    let client = upstream.behind(rig.stack().keys("POST /charges"));
    let gateway =
        RetryLayer::server().seed(1).clock(rig.clock.clone()).build().unwrap().layer(client);
    let outcome = rig.run(gateway.oneshot(ask("POST /charges"))).await;
    let mut keys = upstream.header("idempotency-key");
    keys.dedup();
    assert_eq!(keys.len(), 1, "{keys:?}");
    let error = outcome.unwrap_err();
    assert!(!error.is_never_sent() && !error.to_string().contains("did not reach"), "{error}");
}
