use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_server_stream_flows_message_by_message_with_or_without_a_key() {
    let rig = Rig::new();
    let site = rig.serve(rig.stack());
    let mut client = site.steady(rig.client_stack().retry(|retry| retry.repeatable(LEDGER)));
    let script = "effect send hold effect send";
    for (request, first) in [(call(script), 1), (keyed(script), 3)] {
        let mut reply = soon(client.history(request)).await;
        assert_eq!(next(reply.as_mut().unwrap().get_mut()).await.unwrap(), Some(first));
        rig.release();
        assert_eq!(drain(reply).await, (vec![first + 1], Code::Ok));
    }
    assert_eq!(drain(client.history(keyed(script)).await).await, (vec![3, 4], Code::Ok));
    assert_eq!(rig.runs(), 2);
}

#[tokio::test]
async fn a_client_stream_reaches_its_handler_while_it_is_open() {
    let rig = Rig::new();
    let site = rig.serve(rig.stack());
    let mut client = site.steady(rig.client_stack().retry(|retry| retry.repeatable(LEDGER)));
    let (sender, request) = open_stream();
    let send = async {
        sender.send(1).unwrap();
        until(|| rig.runs() == 1).await;
        sender.send(2).unwrap();
        drop(sender);
    };
    assert_eq!(cents(tokio::join!(soon(client.deposit(request)), send).0), 3);
}

#[tokio::test]
async fn a_bidirectional_call_takes_turns_through_both_stacks() {
    let rig = Rig::new();
    let site = rig.serve(rig.stack());
    let mut client = site.steady(rig.client_stack().retry(|retry| retry.repeatable(LEDGER)));
    let (sender, request) = open_stream();
    let mut replies = soon(client.exchange(request)).await.unwrap().into_inner();
    for turn in 1..=3 {
        sender.send(turn).unwrap();
        assert_eq!(next(&mut replies).await.unwrap(), Some(turn));
    }
    drop(sender);
    assert_eq!(next(&mut replies).await.unwrap(), None);
}

#[tokio::test]
async fn a_keyed_request_stream_that_ends_is_replayed() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    for _ in 0..2 {
        assert_eq!(cents(client.deposit(amounts(1..=1000).key("up")).await), 500_500);
        let echo = client.exchange(amounts([1, 2]).key("both")).await;
        assert_eq!(drain(echo).await, (vec![1, 2], Code::Ok));
    }
    assert_eq!(rig.runs(), 2);
}

#[tokio::test]
async fn a_keyed_request_stream_that_waits_for_an_answer_is_refused() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    let (_sender, request) = open_stream();
    let reply = waiting(&rig.server_clock, [secs(2)], client.exchange(request.key("k"))).await;
    assert_eq!(refusal(reply), "InvalidArgument idempotency_streaming_call");
    assert_eq!(rig.runs(), 0);
    assert_eq!(drain(client.exchange(amounts([1]).key("k")).await).await, (vec![1], Code::Ok));
}

#[tokio::test]
async fn a_method_that_is_exempt_from_keys_streams_though_it_has_one() {
    let rig = Rig::new();
    let stack = rig.stack().idempotency(|keys| keys.exempt("/bank.Ledger/Exchange"));
    let mut client = rig.serve(stack).steady(rig.client_stack().keys(LEDGER));
    let (sender, request) = open_stream();
    let mut replies = soon(client.exchange(request)).await.unwrap().into_inner();
    sender.send(1).unwrap();
    assert_eq!(next(&mut replies).await.unwrap(), Some(1));
}

#[tokio::test]
async fn a_keyed_stream_whose_caller_leaves_is_stored_whole() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    let script = "effect send hold effect send";
    drop(client.history(keyed(script)).await.unwrap());
    assert_eq!(code(client.history(keyed(script)).await), Code::Aborted);
    rig.release();
    until(|| rig.effects() == 2).await;
    assert_eq!(drain(client.history(keyed(script)).await).await, (vec![1, 2], Code::Ok));
}

#[tokio::test]
async fn a_keyed_request_stream_that_is_cancelled_halfway_runs_nothing() {
    let rig = Rig::new();
    let site = rig.serve(rig.stack());
    let socket = tokio::net::TcpStream::connect(site.0).await.unwrap();
    let (mut connection, driver) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(driver);
    let request = http::Request::post(site.url("/bank.Ledger/Deposit"))
        .header("content-type", "application/grpc")
        .header("idempotency-key", "k");
    let (_reply, mut upload) = connection.send_request(request.body(()).unwrap(), false).unwrap();
    upload.send_data(framed(1).into(), false).unwrap();
    until(|| rig.server_clock.next_wake() == Some(secs(2))).await;
    upload.send_reset(h2::Reason::CANCEL);
    until(|| rig.server_clock.next_wake().is_none()).await;
    assert_eq!(rig.runs(), 0);
    assert_eq!(cents(site.plain().deposit(amounts([1, 2]).key("k")).await), 3);
}
