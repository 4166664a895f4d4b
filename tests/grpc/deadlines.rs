use tonic::Code;
use tonic::transport::Channel;
use tower_steady::timeout::BodyTimeout;
use tower_steady::{CallError, CallTimeout, Caller, ClientStack, ServerStack, TimeoutPolicy};

use crate::support::*;

/// tonic's timers run on real time, so a race with them needs the same.
fn in_real_time() -> tower_steady::stack::server::ServerStackBuilder {
    ServerStack::builder(Caller::everyone()).store(tower_steady::store::MemoryStore::new())
}

/// Makes `call` with ever longer timeouts, until one leaves its handler the time to have an effect.
async fn time_out_after_an_effect(rig: &Rig, mut call: impl AsyncFnMut(&str)) {
    let mut timeout = 100;
    while rig.effects() == 0 {
        soon(call(&format!("{timeout}m"))).await;
        timeout *= 2;
    }
}

#[tokio::test]
async fn the_servers_own_timeout_is_deadline_exceeded() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack().timeout(|limits| limits.policy(secs(5)))).plain();
    for request in [call("hold"), call("hold").timeout("1H"), call("hold").timeout("soon")] {
        let reply = waiting(&rig.server_clock, [secs(5)], client.balance(request)).await;
        assert_eq!(refusal(reply), "DeadlineExceeded timeout");
    }
    let (_sender, upload) = open_stream();
    let reply = waiting(&rig.server_clock, [secs(5)], client.deposit(upload)).await;
    assert_eq!(refusal(reply), "DeadlineExceeded timeout");
}

#[tokio::test]
async fn a_timeout_on_an_upstream_route_has_pushback() {
    let rig = Rig::new();
    let upstream = TimeoutPolicy::default().upstream(secs(7));
    let mut client = rig.serve(rig.stack().timeout(|limits| limits.policy(upstream))).plain();
    let reply = waiting(&rig.server_clock, [secs(30)], client.balance(call("hold"))).await;
    assert_eq!(refusal(reply), "DeadlineExceeded timeout 7000");
}

#[tokio::test]
async fn a_handler_reads_the_shorter_of_the_two_timeouts() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    assert_eq!(cents(client.balance(call("left")).await), 30_000);
    assert_eq!(cents(client.balance(call("left").timeout("1M")).await), 30_000);
    assert_eq!(cents(client.balance(call("left").timeout("29S")).await), 28_980);
    assert_eq!(cents(client.charge(keyed("left").timeout("29S")).await), 28_980);
}

#[tokio::test]
async fn the_server_answers_a_grpc_timeout_before_tonic_cancels_the_call() {
    let rig = Rig::new();
    let mut bare = rig.serve_bare().patient();
    assert_eq!(code(bare.balance(call("hold").timeout("50m")).await), Code::Cancelled);

    let mut client = rig.serve(in_real_time().handler_commits(CHARGE)).patient();
    for timeout in ["50m", "1m", "1n"] {
        for key in [None, Some(timeout)] {
            let request = || key.into_iter().fold(call("hold").timeout(timeout), RequestExt::key);
            assert_eq!(refusal(client.charge(request()).await), "DeadlineExceeded timeout");
            assert_eq!(refusal(client.balance(request()).await), "DeadlineExceeded timeout");
        }
    }
}

#[tokio::test]
async fn a_grpc_timeout_counts_the_time_before_a_handler_first_waits() {
    let rig = Rig::new();
    let mut client = rig.serve(in_real_time()).patient();
    let reply = client.exchange(amounts([]).with("script", "compute hold").timeout("150m")).await;
    assert_eq!(refusal(reply), "DeadlineExceeded timeout");
}

#[tokio::test]
async fn a_keyed_call_outlives_its_deadline_and_its_repeat_gets_the_result() {
    let rig = Rig::new();
    let mut client = rig.serve(in_real_time()).patient();
    time_out_after_an_effect(&rig, async |timeout| {
        let reply = client.charge(keyed("effect hold effect").timeout(timeout)).await;
        assert_eq!(code(reply), Code::DeadlineExceeded);
    })
    .await;
    rig.release();
    until(|| rig.effects() == 2).await;
    assert_eq!(cents(client.charge(keyed("")).await), 2);
}

#[tokio::test]
async fn a_handler_that_has_committed_survives_tonics_timer() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack().handler_commits(CHARGE)).patient();
    time_out_after_an_effect(&rig, async |timeout| {
        client.charge(call("commit effect hold effect").timeout(timeout)).await.unwrap_err();
    })
    .await;
    rig.release();
    until(|| rig.effects() == 2).await;
}

#[tokio::test]
async fn a_grpc_timeout_covers_the_whole_stream_on_the_server() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    let (sender, talk) = open_stream();
    sender.send(0).unwrap();
    let streams = [
        client.history(call("send hold").timeout("1H")).await,
        client.history(keyed("send hold").timeout("1H")).await,
        client.exchange(talk.timeout("1H")).await,
    ];
    let mut streams = streams.map(|reply| reply.unwrap().into_inner());
    for stream in &mut streams {
        assert_eq!(next(stream).await.unwrap(), Some(0));
    }
    rig.server_clock.advance(secs(3600));
    for stream in &mut streams {
        assert_eq!(refusal(next(stream).await), "DeadlineExceeded timeout");
    }
}

#[tokio::test]
async fn a_stream_has_no_limit_until_its_route_gives_it_one() {
    let rig = Rig::new();
    let idle = TimeoutPolicy::default().response_body(BodyTimeout::new().idle(secs(10)));
    let mut client = rig.serve(rig.stack().timeout(|limits| limits.route(HISTORY, idle))).plain();
    let (sender, talk) = open_stream();
    let mut replies = client.exchange(talk).await.unwrap().into_inner();
    rig.server_clock.advance(secs(86_400));
    sender.send(1).unwrap();
    assert_eq!(next(&mut replies).await.unwrap(), Some(1));

    let history = drain(client.history(call("send hold")).await);
    let history = waiting(&rig.server_clock, [secs(10)], history).await;
    assert_eq!(history, (vec![0], Code::DeadlineExceeded));
}

#[tokio::test]
async fn the_clients_deadline_is_deadline_exceeded_where_tonic_says_cancelled() {
    let rig = Rig::new();
    let site = rig.serve_bare();
    assert_eq!(code(site.plain().balance(call("hold").timeout("30m")).await), Code::Cancelled);

    let within = |policy| ClientStack::builder().timeout(|limits| limits.policy(policy));
    let hurried = Channel::from_shared(site.url("")).unwrap().timeout(millis(30)).connect_lazy();
    for (mut client, request) in [
        (site.steady(ClientStack::builder()), call("hold").timeout("30m")),
        (site.steady(within(CallTimeout::new().deadline(millis(30)))), call("hold")),
        (site.steady(within(CallTimeout::new().attempt(millis(30)))), call("hold")),
        (LedgerClient::new(ClientStack::builder().build().unwrap().grpc(hurried)), call("hold")),
    ] {
        let status = soon(client.balance(request)).await.unwrap_err();
        assert_eq!(status.code(), Code::DeadlineExceeded, "{status:?}");
        assert!(CallError::find(&status).unwrap().is_timeout(), "{status:?}");
    }
}

#[tokio::test]
async fn the_clients_deadline_is_sent_and_covers_the_whole_stream() {
    let rig = Rig::new();
    let policy = CallTimeout::new().deadline(secs(60));
    let mut client = rig.serve_bare().steady(rig.client_stack().timeout(|all| all.policy(policy)));
    let history = drain(client.history(call("send hold")).await);
    let history = waiting(&rig.client_clock, [secs(60)], history).await;
    assert_eq!(history, (vec![0], Code::DeadlineExceeded));
    assert_eq!(rig.seen("grpc-timeout"), ["60000000u"]);
}

#[tokio::test]
async fn a_deadline_in_the_middle_of_a_message_is_deadline_exceeded_too() {
    let rig = Rig::new();
    // One empty message, and two bytes of a longer one.
    let site = Site::stalling_after(b"\0\0\0\0\0\0\0\0\0\x09ab");
    let reply = site.steady(rig.client_stack()).history(call("").timeout("1H")).await;
    let mut stream = reply.unwrap().into_inner();
    assert_eq!(next(&mut stream).await.unwrap(), Some(0));
    rig.client_clock.advance(secs(3600));
    assert_eq!(code(next(&mut stream).await), Code::DeadlineExceeded);
}

#[tokio::test]
async fn a_handler_passes_its_deadline_on_to_the_calls_that_it_makes() {
    let rig = Rig::new();
    let client = rig.serve_bare().steady(rig.client_stack());
    let front = axum::Router::new()
        .fallback(async move || cents(client.clone().balance(call("effect")).await).to_string())
        .layer(rig.stack().build().unwrap());
    assert_eq!(Site::axum(front).raw("/").await.0.body(), "1");
    assert_eq!(rig.seen("grpc-timeout"), ["30000000u"]);
}

#[tokio::test]
async fn a_timeout_of_tonics_server_is_deadline_exceeded() {
    let rig = Rig::new();
    let site = rig.serve_bare_with(tonic::transport::Server::builder().timeout(millis(30)));
    assert_eq!(code(site.plain().balance(call("hold")).await), Code::Cancelled);
    let mut client = site.steady(rig.client_stack());
    assert_eq!(code(client.balance(call("hold")).await), Code::DeadlineExceeded);
}

#[tokio::test]
async fn a_stream_that_the_server_cancels_is_deadline_exceeded_once_the_deadline_has_passed() {
    for (is_reset, is_late) in [(false, false), (false, true), (true, false), (true, true)] {
        let channel = tower::service_fn(move |_| async move {
            let cancelled = [("grpc-status".parse().unwrap(), 1.into())];
            let end = match is_reset {
                true => Err(h2::Error::from(h2::Reason::CANCEL)),
                false => Ok(http_body::Frame::trailers(cancelled.into_iter().collect())),
            };
            let frames = futures_util::stream::iter([
                Ok(http_body::Frame::data(bytes::Bytes::from(framed(0)))),
                end,
            ]);
            let response = http::Response::builder().header("content-type", "application/grpc");
            response.body(http_body_util::StreamBody::new(frames))
        });
        let rig = Rig::new();
        let mut client = LedgerClient::new(rig.client_stack().build().unwrap().grpc(channel));
        let mut stream = client.history(call("").timeout("1H")).await.unwrap().into_inner();
        assert_eq!(next(&mut stream).await.unwrap(), Some(0));
        rig.client_clock.advance(secs(3599 + u64::from(is_late)));
        let expected = if is_late { Code::DeadlineExceeded } else { Code::Cancelled };
        assert_eq!(code(next(&mut stream).await), expected, "{is_reset} {is_late}");
    }
}
