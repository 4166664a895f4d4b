use std::time::Duration;

use tokio::net::TcpSocket;
use tonic::Code;
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tower_steady::{CallError, CallTimeout, GrpcChannel, Limit, Quota, Report, Stop};

use crate::support::*;

type Client = LedgerClient<GrpcChannel<Channel>>;

/// A client for which every method is safe to repeat, and a server with none of the layers.
fn repeating(rig: &Rig) -> Client {
    rig.serve_bare().steady(rig.client_stack().retry(|retry| retry.repeatable(LEDGER)))
}

/// Makes a call that waits for exactly `waits`. Returns its code, its attempts and why they ended.
async fn course<const N: usize>(
    rig: &Rig,
    client: &mut Client,
    request: tonic::Request<Amount>,
    waits: [Duration; N],
) -> (Code, u32, Option<Stop>) {
    let report = Report::new();
    let reply = waiting(&rig.client_clock, waits, client.balance(request.reporting(&report))).await;
    (code(reply), report.attempts(), report.stop())
}

#[tokio::test]
async fn unavailable_is_retried_and_each_retry_counts_the_attempts_before_it() {
    let rig = Rig::new();
    let (mut client, waits) = (repeating(&rig), [secs(1), secs(2), secs(4)]);
    let reply = waiting(&rig.client_clock, waits, client.balance(call("14|14|14|effect"))).await;
    assert_eq!(reply.as_ref().unwrap().extensions().get::<Report>().unwrap().attempts(), 4);
    assert_eq!(cents(reply), 1);
    assert_eq!(rig.seen("grpc-previous-rpc-attempts"), ["", "1", "2", "3"]);
}

#[tokio::test]
async fn the_last_status_is_returned_as_the_server_sent_it() {
    let rig = Rig::new();
    let (mut client, waits) = (repeating(&rig), [secs(1), secs(2), secs(4)]);
    let status = waiting(&rig.client_clock, waits, client.balance(call("14"))).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, "né"));
    assert_receipt(status.metadata());
    assert_eq!(rig.runs(), 4);
}

#[tokio::test]
async fn other_codes_are_retried_only_if_they_are_listed() {
    let rig = Rig::new();
    let mut client = repeating(&rig);
    for number in (1..=16).filter(|number| *number != 14) {
        let ending = course(&rig, &mut client, call(&number.to_string()), []).await;
        assert_eq!(ending, (Code::from_i32(number), 1, None));
    }
    assert_eq!(course(&rig, &mut client, call("13/5"), []).await, (Code::Internal, 1, None));

    let policy = exact().grpc_codes([Code::Internal]);
    let stack = rig.client_stack().retry(|retry| retry.policy(policy).repeatable(LEDGER));
    let ending = course(&rig, &mut rig.serve_bare().steady(stack), call("13|14"), [secs(1)]).await;
    assert_eq!(ending, (Code::Unavailable, 2, None));
}

#[tokio::test]
async fn pushback_is_waited_out_exactly_and_starts_the_backoff_again() {
    let rig = Rig::new();
    let waits = [secs(1), millis(370), secs(1)];
    let ending = course(&rig, &mut repeating(&rig), call("14|8/370|14|effect"), waits).await;
    assert_eq!(ending, (Code::Ok, 4, None));
}

#[tokio::test]
async fn pushback_that_is_negative_or_unreadable_stops_the_retries() {
    let rig = Rig::new();
    let mut client = repeating(&rig);
    for (script, code) in [
        ("14/-1", Code::Unavailable),
        ("14/soon", Code::Unavailable),
        ("8/-1", Code::ResourceExhausted),
    ] {
        assert_eq!(
            course(&rig, &mut client, call(script), []).await,
            (code, 1, Some(Stop::Server))
        );
    }
}

#[tokio::test]
async fn each_attempt_is_sent_the_time_that_is_left() {
    let rig = Rig::new();
    // Around hyper's client, which starts no timer of its own on real time.
    let steady = rig.client_stack().retry(|retry| retry.repeatable(LEDGER)).build().unwrap();
    let origin = rig.serve_bare().url("").parse().unwrap();
    let mut client = LedgerClient::with_origin(steady.grpc(http2()), origin);
    let hurried = client.balance(call("8/400|effect").timeout("90S"));
    assert_eq!(cents(waiting(&rig.client_clock, [millis(400)], hurried).await), 1);
    assert_eq!(rig.seen("grpc-timeout"), ["90000000u", "89600000u"]);
}

#[tokio::test]
async fn a_wait_that_would_outlast_the_deadline_is_not_begun() {
    let rig = Rig::new();
    let mut client = repeating(&rig);
    let ending = course(&rig, &mut client, call("8/4000|effect").timeout("90S"), [secs(4)]).await;
    assert_eq!(ending, (Code::Ok, 2, None));
    let ending = course(&rig, &mut client, call("14/91000").timeout("90S"), []).await;
    assert_eq!(ending, (Code::Unavailable, 1, Some(Stop::Deadline)));
}

#[tokio::test]
async fn unavailable_in_the_trailers_alone_is_retried() {
    let rig = Rig::new();
    let mut client = repeating(&rig);
    let reply = waiting(&rig.client_clock, [secs(1)], client.history(call("14|effect send"))).await;
    assert_eq!(drain(reply).await, (vec![1], Code::Ok));
}

#[tokio::test]
async fn a_call_is_committed_by_its_first_message() {
    let rig = Rig::new();
    let reply = soon(repeating(&rig).history(call("effect send 14"))).await;
    assert_eq!(drain(reply).await, (vec![1], Code::Unavailable));
    assert_eq!(rig.runs(), 1);
}

#[tokio::test]
async fn a_stream_that_starts_quietly_is_handed_over_and_committed() {
    let rig = Rig::new();
    let mut client = repeating(&rig);
    let reply = waiting(&rig.client_clock, [millis(100)], client.history(call("hold 14"))).await;
    rig.release();
    assert_eq!(drain(reply).await, (vec![], Code::Unavailable));
    assert_eq!(rig.runs(), 1);
}

#[tokio::test]
async fn a_request_stream_is_sent_again_until_it_outgrows_the_recording() {
    let rig = Rig::new();
    let policy = exact().max_request_bytes(1024);
    let stack = rig.client_stack().retry(|retry| retry.policy(policy).repeatable(LEDGER));
    let (mut client, report) = (rig.serve_bare().steady(stack), Report::new());
    let small = client.deposit(amounts(1..=10).with("script", "14|effect"));
    assert_eq!(cents(waiting(&rig.client_clock, [secs(1)], small).await), 55);

    let large = amounts(1..=1000).with("script", "14|effect").reporting(&report);
    assert_eq!(code(soon(client.deposit(large)).await), Code::Unavailable);
    assert_eq!((report.attempts(), report.stop()), (1, Some(Stop::Body)));
}

#[tokio::test]
async fn a_bidirectional_call_that_is_refused_goes_on_where_it_stood() {
    let rig = Rig::new();
    let (mut client, (sender, request)) = (repeating(&rig), open_stream());
    sender.send(1).unwrap();
    let call = client.exchange(request.with("script", "14|effect"));
    let mut replies = waiting(&rig.client_clock, [secs(1)], call).await.unwrap().into_inner();
    assert_eq!(next(&mut replies).await.unwrap(), Some(1));
    sender.send(2).unwrap();
    assert_eq!(next(&mut replies).await.unwrap(), Some(2));
}

#[tokio::test]
async fn a_method_is_repeated_only_if_it_is_named_as_safe_or_has_a_key() {
    let rig = Rig::new();
    let site = rig.serve_bare();
    let mut client = site.steady(rig.client_stack().retry(|retry| retry.repeatable(HISTORY)));
    let ending = course(&rig, &mut client, call("14|effect"), []).await;
    assert_eq!(ending, (Code::Unavailable, 1, Some(Stop::NotRepeatable)));

    let mut client = site.steady(rig.client_stack().keys(BALANCE));
    assert_eq!(course(&rig, &mut client, call("14|effect"), [secs(1)]).await, (Code::Ok, 2, None));
    let keys = rig.seen("idempotency-key");
    assert!(keys[0].is_empty() && !keys[1].is_empty() && keys[1] == keys[2], "{keys:?}");
}

#[tokio::test]
async fn a_keyed_call_whose_attempt_times_out_ends_with_the_result_of_its_one_run() {
    let rig = Rig::new();
    let policy = CallTimeout::new().attempt(secs(5));
    let stack = rig.client_stack().keys(CHARGE).timeout(|limits| limits.policy(policy));
    let (mut client, report) = (rig.serve(rig.stack()).steady(stack), Report::new());
    let clock = &rig.client_clock;
    let script = async {
        until(|| rig.runs() == 1).await;
        waiting(clock, [secs(5), secs(1)], async {}).await;
        // The second attempt finds the first still running.
        until(|| clock.next_wake() == Some(secs(1))).await;
        rig.release();
        until(|| rig.effects() == 1).await;
        clock.advance(secs(1));
    };
    let call = soon(client.charge(call("hold effect").reporting(&report)));
    assert_eq!(cents(tokio::join!(call, script).0), 1);
    assert_eq!((report.attempts(), report.is_replay(), rig.runs()), (3, true, 1));
}

#[tokio::test]
async fn a_replayed_error_is_not_retried() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).steady(rig.client_stack().keys(BALANCE));
    let ending = course(&rig, &mut client, call("14|effect"), [secs(1)]).await;
    assert_eq!(ending, (Code::Unavailable, 2, Some(Stop::Replay)));
    assert_eq!(rig.runs(), 1);
}

#[tokio::test]
async fn a_keyed_call_runs_again_if_its_handler_said_that_nothing_happened() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).steady(rig.client_stack().keys(BALANCE));
    let ending = course(&rig, &mut client, call("nothing 14|effect"), [secs(1)]).await;
    assert_eq!((ending, rig.effects()), ((Code::Ok, 2, None), 1));
}

#[tokio::test]
async fn a_client_waits_for_the_quota_that_the_server_reports() {
    let rig = Rig::new();
    let clock = &rig.server_clock;
    let site = rig.serve(rig.stack().limit(Limit::new("api", Quota::per_minute(1))));
    site.plain().balance(call("")).await.unwrap();
    let stack = rig.client_stack().clock(clock.clone()).retry(|retry| retry.repeatable(BALANCE));
    let reply = waiting(clock, [secs(60)], site.steady(stack).balance(call("effect"))).await;
    assert_eq!(cents(reply), 1);
    assert_eq!(rig.seen("grpc-previous-rpc-attempts"), ["", "1"]);
}

#[tokio::test]
async fn a_call_that_pacing_turns_away_is_resource_exhausted() {
    let rig = Rig::new();
    let stack = rig.client_stack().limit(Limit::new("api", Quota::per_minute(1)));
    let mut client = rig.serve_bare().steady(stack);
    client.balance(call("")).await.unwrap();
    let status = soon(client.balance(call("").timeout("59S"))).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(CallError::find(&status).unwrap().is_never_sent());
}

/// Holds a port on which nothing listens yet.
fn down() -> (Site, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (Site(socket.local_addr().unwrap()), socket)
}

#[tokio::test]
async fn a_server_that_stays_down_is_unavailable() {
    let (rig, (site, _socket)) = (Rig::new(), down());
    let (mut client, waits) = (site.steady(rig.client_stack()), [secs(1), secs(2), secs(4)]);
    let status = waiting(&rig.client_clock, waits, client.charge(call(""))).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    let error = CallError::find(&status).unwrap();
    assert!(error.is_never_sent());
    assert_eq!(error.report().attempts(), 4);
}

#[tokio::test]
async fn any_method_is_retried_until_the_server_is_up() {
    let (rig, (site, socket)) = (Rig::new(), down());
    let mut client = site.steady(rig.client_stack());
    let start = async {
        until(|| rig.client_clock.next_wake() == Some(secs(1))).await;
        let incoming = TcpIncoming::from(socket.listen(16).unwrap());
        tokio::spawn(Server::builder().add_service(rig.service()).serve_with_incoming(incoming));
        rig.client_clock.advance(secs(1));
    };
    assert_eq!(cents(tokio::join!(soon(client.charge(call("effect"))), start).0), 1);
}

#[tokio::test]
async fn a_stream_that_the_server_resets_is_repeated_only_if_that_is_safe() {
    let rig = Rig::new();
    let site = rig.serve_bare();
    let expected = code(site.plain().balance(call("panic")).await);
    let ending = course(&rig, &mut site.steady(rig.client_stack()), call("panic|"), []).await;
    assert_eq!(ending, (expected, 1, Some(Stop::NotRepeatable)));
    let ending = course(&rig, &mut repeating(&rig), call("panic|"), [secs(1)]).await;
    assert_eq!(ending, (Code::Ok, 2, None));
}

#[tokio::test]
async fn a_message_that_is_too_large_to_send_fails_as_it_does_without_the_stack() {
    let rig = Rig::new();
    let large = Amount { cents: i64::MAX };
    let expected = code(rig.serve_bare().plain().max_encoding_message_size(1).balance(large).await);
    assert_ne!(expected, Code::Ok);
    let reply = soon(repeating(&rig).max_encoding_message_size(1).balance(large)).await;
    assert_eq!(code(reply), expected);
}
