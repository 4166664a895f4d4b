//! gRPC's rules for retries and deadlines.

use http::Request;
use http_body::Frame;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt};
use tower_steady::ClientStackBuilder;
use tower_steady::{Body, RetryLayer, Route, Stop};

use crate::support::*;

fn call(method: &str, metadata: &str) -> Request<Body> {
    ask(&format!("POST /bank.Ledger/{method}\ncontent-type: application/grpc\n{metadata}"))
}

fn answer(lines: &str) -> Reply {
    reply(200, &format!("content-type: application/grpc\n{lines}"))
}

fn stack(rig: &Rig) -> ClientStackBuilder {
    rig.stack().keys("/bank.Ledger/Charge").retry(|retry| retry.repeatable("/bank.Ledger/Balance"))
}

fn unavailable() -> Result<Frame<bytes::Bytes>, tower::BoxError> {
    Ok(Frame::trailers(headers("grpc-status: 14")))
}

#[tokio::test(start_paused = true)]
async fn the_status_code_and_the_method_decide() {
    const RUNNING: &str = "grpc-status: 10\ngrpc-message: idempotency_in_progress: it is running";
    for (method, lines, attempts, stop) in [
        ("Balance", "grpc-status: 14", 2, None),
        ("Charge", "grpc-status: 14", 2, None),
        ("Other", "grpc-status: 14", 1, Some(Stop::NotRepeatable)),
        ("Balance", "grpc-status: 13", 1, None),
        ("Balance", "grpc-status: 8", 1, None),
        ("Balance", "grpc-status: 8\ngrpc-retry-pushback-ms: 5", 2, None),
        ("Balance", "grpc-status: 3\ngrpc-retry-pushback-ms: 5", 1, None),
        ("Balance", "grpc-status: 14\ngrpc-retry-pushback-ms: -1", 1, Some(Stop::Server)),
        ("Charge", RUNNING, 2, None),
        ("Balance", RUNNING, 1, None),
        ("Charge", "grpc-status: 10", 1, None),
    ] {
        let rig = Rig::new();
        let outcome =
            rig.run(rig.then_ok([answer(lines)]).behind(stack(&rig)).send(call(method, ""))).await;
        assert_eq!(
            (report(&outcome).attempts(), report(&outcome).stop()),
            (attempts, stop),
            "{method} {lines}"
        );
    }
    let rig = Rig::new();
    let client =
        rig.then_ok([answer("grpc-status: 13"), answer("grpc-status: 14")]).behind(stack(&rig));
    let request = with(call("Balance", ""), exact().grpc_codes([tonic::Code::Internal]));
    assert_eq!(report(&rig.run(client.send(request)).await).attempts(), 2);
}

#[tokio::test(start_paused = true)]
async fn pushback_is_exact_and_restarts_the_backoff_and_attempts_are_numbered() {
    let rig = Rig::new();
    let pushback = answer("grpc-status: 8\ngrpc-retry-pushback-ms: 250");
    let server = rig.then_ok([answer("grpc-status: 14"), pushback, answer("grpc-status: 14")]);
    rig.run(server.behind(stack(&rig)).send(call("Balance", ""))).await.unwrap();
    assert_eq!(server.times(), [0, 1_000, 1_250, 2_250]);
    assert_eq!(server.header("grpc-previous-rpc-attempts"), ["", "1", "2", "3"]);
    assert_eq!(server.header("grpc-timeout"), [""; 4], "a stream without a deadline gets none");
}

#[tokio::test(start_paused = true)]
async fn the_wait_in_a_retry_info_is_obeyed_and_a_damaged_one_is_none() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use tonic_types::{ErrorDetails, StatusExt};

    let mut details = ErrorDetails::with_quota_failure_violation("project", "too many");
    details.set_retry_info(Some(millis(7_250)));
    let status =
        tonic::Status::with_error_details(tonic::Code::ResourceExhausted, "slow down", details);
    let bytes = status.details();
    for length in (0..60).chain([bytes.len()]) {
        let rig = Rig::new();
        let encoded = BASE64_STANDARD.encode(&bytes[..length]);
        let server =
            rig.then_ok([answer(&format!("grpc-status: 8\ngrpc-status-details-bin: {encoded}"))]);
        rig.run(server.behind(stack(&rig)).send(call("Balance", ""))).await.unwrap();
        assert_eq!(server.times(), [0, 7_250][..if length == bytes.len() { 2 } else { 1 }]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replayed_status_is_final_in_the_headers_and_in_the_trailers() {
    const REPLAY: &str = "idempotency-status: replayed";
    for replay in [
        answer(&format!("{REPLAY}\ngrpc-status: 14")),
        answer(REPLAY).body(streamed([unavailable()])),
    ] {
        let rig = Rig::new();
        let outcome =
            rig.run(rig.then_ok([replay]).behind(stack(&rig)).send(call("Charge", ""))).await;
        assert_eq!((report(&outcome).attempts(), report(&outcome).stop()), (1, Some(Stop::Replay)));
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_sends_what_is_left_of_the_timeout() {
    let rig = Rig::new();
    let refusal = || answer("grpc-status: 14\ngrpc-retry-pushback-ms: 400");
    let server = rig.then_ok([refusal()]);
    rig.run(server.behind(stack(&rig)).send(call("Balance", "grpc-timeout: 1S"))).await.unwrap();
    assert_eq!(server.header("grpc-timeout"), ["1000000u", "600000u"]);

    let server = rig.then_ok([refusal(), refusal(), refusal()]);
    let alone = RetryLayer::client()
        .seed(1)
        .repeatable(Route::any())
        .clock(rig.clock.clone())
        .build()
        .unwrap();
    rig.run(alone.layer(server.wire.clone()).oneshot(call("Balance", "grpc-timeout: 1S")))
        .await
        .unwrap();
    assert_eq!(server.header("grpc-timeout"), ["1000000u", "600000u", "200000u"]);
}

#[tokio::test(start_paused = true)]
async fn a_status_in_trailers_is_retried_unless_a_message_came_first() {
    let rig = Rig::new();
    let server = rig.then_ok([
        answer("").body(streamed([unavailable()])),
        answer("").body(streamed([data("message"), unavailable()])),
    ]);
    let response = rig.run(server.behind(stack(&rig)).send(call("Balance", ""))).await.unwrap();
    let body = response.collect().await.unwrap();
    assert_eq!((server.count(), body.trailers()), (2, Some(&headers("grpc-status: 14"))));
    assert_eq!(body.to_bytes(), "message");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_starts_quietly_is_committed_and_goes_on() {
    let (rig, (sender, quiet)) = (Rig::new(), open());
    let client = rig.then_ok([answer("").body(quiet)]).behind(stack(&rig));
    let response = rig.run(client.send(call("Balance", ""))).await.unwrap();
    sender.send(data("event")).unwrap();
    drop(sender);
    assert_eq!((rig.now(), text(response).await), (millis(100), "event".into()));
}

#[cfg(feature = "tonic")]
#[tokio::test]
async fn on_a_channel_a_timeout_and_a_dead_server_are_proper_statuses() {
    use tonic::Code;
    use tower_steady::CallError;

    let hanging = serve(axum::Router::new().fallback(std::future::pending::<()>)).await;
    let (_socket, dead) = deaf();
    for (url, timeout, code, attempts) in
        [(hanging, 50, Code::DeadlineExceeded, 1), (dead, 60_000, Code::Unavailable, 4)]
    {
        let channel = tonic::transport::Endpoint::try_from(url).unwrap().connect_lazy();
        let mut client = tonic::client::Grpc::new(quick().build().unwrap().grpc(channel));
        for _ in 0..3 {
            let mut request = tonic::Request::new(());
            request.set_timeout(millis(timeout));
            let (path, codec) = (
                "/bank.Ledger/Charge".parse().unwrap(),
                tonic_prost::ProstCodec::<(), ()>::default(),
            );
            let status = client.unary(request, path, codec).await.unwrap_err();
            assert_eq!(
                (status.code(), CallError::find(&status).unwrap().report().attempts()),
                (code, attempts)
            );
        }
    }
}
