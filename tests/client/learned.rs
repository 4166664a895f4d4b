//! Pacing by what the server reports.

use std::time::{Duration, SystemTime};

use tower::{Layer, ServiceExt};
use tower_steady::{CallTimeout, Caller, RateLimitLayer, Report};

use crate::support::*;

const DATE: &str = "date: Fri, 15 Jan 2027 08:00:00 GMT";

/// When a second request is sent, after a first got `answer` with the client's clock off by `skew`.
async fn next_request(answer: Reply, skew: i64) -> u128 {
    let rig = Rig::new();
    rig.clock.set_wall(SystemTime::UNIX_EPOCH + secs(1_800_000_000u64.saturating_add_signed(skew)));
    let server = rig.then_ok([answer]);
    let client = RateLimitLayer::client()
        .clock(rig.clock.clone())
        .build()
        .unwrap()
        .layer(server.wire.clone());
    rig.run(client.clone().oneshot(ask("GET /"))).await.unwrap();
    let response = rig.run(client.oneshot(ask("GET /"))).await.unwrap();
    assert_eq!(Report::of(&response).paced(), rig.now());
    server.times()[1]
}

#[tokio::test(start_paused = true)]
async fn a_reset_in_any_form_gives_the_same_wait_whatever_the_clients_clock_says() {
    for lines in [
        "x-ratelimit-remaining: 0\nx-ratelimit-reset: 25",
        "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1800000025",
        "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1800000025000",
        "x-ratelimit-remaining: 0.0\nx-ratelimit-reset: 2027-01-15T08:00:25Z",
        "x-ratelimit-remaining-requests: 9\nx-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 25s",
        "ratelimit: \"api\";r=0;t=25",
        "ratelimit: second;a=3;w=1, minute;a=0;w=25",
    ] {
        for skew in [0, -3_600, 3_600] {
            assert_eq!(
                next_request(reply(200, &format!("{DATE}\n{lines}")), skew).await,
                25_000,
                "{lines}"
            );
        }
    }
    let undated = "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1800000025000\nretry-after: 25";
    for skew in [0, -3_600, 3_600] {
        assert_eq!(next_request(reply(200, undated), skew).await, 25_000);
    }
}

#[tokio::test(start_paused = true)]
async fn the_date_of_a_replay_is_not_taken_for_the_servers_time() {
    let lines = "date: Fri, 15 Jan 2027 07:00:00 GMT\nidempotency-status: replayed\n\
        x-ratelimit-remaining: 0\nx-ratelimit-reset: 1800000006";
    assert_eq!(next_request(reply(200, lines), 0).await, 6_000);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_others_have_emptied_is_not_waited_for_until_it_is_full() {
    for (kind, size, wait) in [("requests", 50, 1_200), ("tokens", 60_000, 5_999)] {
        let lines = format!(
            "x-ratelimit-limit-{kind}: {size}\nx-ratelimit-remaining-{kind}: 0\nx-ratelimit-reset-{kind}: 1m0s"
        );
        assert!(next_request(reply(200, &lines), 0).await.abs_diff(wait) <= 1, "{kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_wait_for_one_endpoint_holds_no_other() {
    for wait in ["86400", "90", "Sat, 16 Jan 2027 08:00:00 GMT"] {
        let rig = Rig::new();
        let server = rig.then_ok([reply(429, &format!("retry-after: {wait}"))]);
        let client = server.behind(rig.pacer());
        for line in ["POST /exports", "GET /me", "POST /exports"] {
            rig.run(client.send(ask(line))).await.unwrap();
        }
        assert_eq!(server.times(), [0, 0, if wait == "90" { 90_000 } else { 120_000 }]);
    }
}

#[tokio::test(start_paused = true)]
async fn credentials_in_a_vendors_header_and_transports_that_hide_their_origin_count_apart() {
    for [first, second] in [
        ["GET /\nx-goog-api-key: a", "GET /\nx-goog-api-key: b"],
        ["GET /\nprivate-token: a", "GET /\nprivate-token: b"],
        ["GET /?api_key=a", "GET /?api_key=b"],
        ["OPTIONS *"; 2],
    ] {
        let rig = Rig::new();
        let (server, stack) =
            (rig.then_ok([reply(429, "retry-after: 30")]), rig.pacer().build().unwrap());
        let clients = [(); 2].map(|()| stack.wrap(server.wire.clone()));
        for (client, request) in [(0, first), (1, second), (0, first)] {
            rig.run(clients[client].send(ask(request))).await.unwrap();
        }
        assert_eq!(server.times(), [0, 0, 30_000], "{first}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_refusal_or_an_empty_quota_holds_the_next_request() {
    const ROOMY: &str = "x-ratelimit-remaining: 500\nx-ratelimit-reset: 1800000030";
    for (status, lines, wait) in [
        (403, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1800000030".into(), 30_000),
        (403, format!("{ROOMY}\nretry-after: 60"), 60_000),
        (429, String::new(), 0),
        (200, "grpc-status: 8\ngrpc-retry-pushback-ms: 700".into(), 700),
        (403, format!("{ROOMY}\nretry-after: 30"), 0),
        (200, format!("{ROOMY}\nretry-after: 30"), 0),
        (429, "x-should-retry: false".into(), 0),
        (429, "retry-after: 30\nidempotent-replayed: true".into(), 0),
        (200, "x-beta-ratelimit-remaining: 0\nx-beta-ratelimit-reset: 2027-01-15T09:00Z".into(), 0),
        (200, "beta-ratelimit: \"global\";r=0;t=3000".into(), 0),
        (200, "age: 5\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 30".into(), 0),
        (200, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 99999999999999999999".into(), 120_000),
    ] {
        assert_eq!(next_request(reply(status, &lines), 0).await, wait, "{status} {lines}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_429_pauses_every_caller_and_they_return_in_order_and_gradually() {
    let rig = Rig::new();
    let server = rig.mock(|n, _| {
        if n == 0 { reply(429, "retry-after: 5") } else { reply(200, "").after(millis(100)) }
    });
    let client = server.behind(rig.pacer());
    rig.run(client.send(ask("GET /other"))).await.unwrap();
    rig.all((0..15).map(|n| client.send(ask(&format!("GET /items/{n}\nx-n: {n}"))))).await;
    assert_eq!(
        server.times()[1..],
        [[5_000; 1].as_slice(), &[5_100; 2], &[5_200; 4], &[5_300; 8]].concat()
    );
    assert_eq!(server.header("x-n")[1..], (0..15).map(|n| n.to_string()).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn requests_in_flight_count_as_spent_and_then_one_probe_goes_at_a_time() {
    let rig = Rig::new();
    let server = rig.mock(|n, _| {
        reply(200, &format!("x-ratelimit-remaining: {}", 3usize.saturating_sub(n))).after(secs(1))
    });
    let client = server.behind(rig.pacer());
    rig.run(client.send(ask("GET /"))).await.unwrap();
    rig.all((0..6).map(|_| client.send(ask("GET /")))).await;
    assert_eq!(server.times(), [0, 1_000, 1_000, 1_000, 2_000, 3_000, 4_000]);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_is_dropped_or_finds_no_headers_blocks_nobody_for_long() {
    let rig = Rig::new();
    let slow = || reply(200, "").after(secs(100));
    let server = rig.then_ok([
        reply(200, "x-ratelimit-remaining: 0"),
        slow(),
        slow(),
        reply(200, ""),
        slow(),
        slow(),
    ]);
    let client = server.behind(rig.pacer());
    rig.run(client.send(ask("GET /"))).await.unwrap();
    let impatient = with(ask("GET /"), CallTimeout::new().attempt(secs(3)));
    rig.all(
        [impatient]
            .into_iter()
            .chain((0..4).map(|_| ask("GET /")))
            .map(|request| client.send(request)),
    )
    .await;
    assert_eq!(server.times(), [0, 0, 3_000, 13_000, 13_000, 13_000]);
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_quota_stalls_no_other_endpoint_origin_or_credential() {
    let empty = "x-ratelimit-limit: 60\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 50";
    for (request, everyone, wait) in [
        ("GET /users/2\nx-api-key: a", false, 50_000),
        ("GET /orders\nx-api-key: a", false, 0),
        ("GET /users/1\nx-api-key: b", false, 0),
        ("GET /users/1\nx-api-key: b", true, 50_000),
        ("GET http://other.localhost/users/1\nx-api-key: a", true, 0),
    ] {
        let rig = Rig::new();
        let server = rig.then_ok([reply(429, empty)]);
        let stack = rig
            .pacer()
            .rate_limit(|limits| if everyone { limits.caller(Caller::everyone()) } else { limits });
        let client = server.behind(stack);
        rig.run(client.send(ask("GET /users/1\nx-api-key: a"))).await.unwrap();
        rig.run(client.send(ask(request))).await.unwrap();
        assert_eq!(server.times()[1], wait, "{request}");
    }
}

#[tokio::test(start_paused = true)]
async fn endpoints_that_name_one_quota_wait_together_and_a_global_refusal_stops_all() {
    let named = |name: &str, left: u32| {
        format!(
            "x-ratelimit-bucket: {name}\nx-ratelimit-remaining: {left}\nx-ratelimit-reset-after: 20.5"
        )
    };
    let rig = Rig::new();
    let global =
        reply(429, &format!("{}\nx-ratelimit-global: true\nretry-after: 9", named("b", 0)));
    let server = rig.then_ok([
        reply(200, &named("a", 1)),
        reply(200, &named("a", 0)),
        reply(200, &named("b", 1)),
        reply(200, ""),
        global,
    ]);
    let client = server.behind(rig.pacer());
    for line in ["GET /first", "GET /second", "GET /third", "GET /first", "GET /third", "GET /new"]
    {
        rig.run(client.send(ask(line))).await.unwrap();
    }
    assert_eq!(server.times(), [0, 0, 0, 20_500, 20_500, 29_500]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_cannot_end_before_the_deadline_fails_as_soon_as_that_is_known() {
    let rig = Rig::new();
    let server = rig.then_ok([
        reply(200, "x-ratelimit-remaining: 0"),
        reply(429, "retry-after: 30").after(secs(1)),
    ]);
    let client = server.behind(rig.pacer());
    rig.run(client.send(ask("GET /"))).await.unwrap();
    let timed = |deadline| {
        let (rig, call) = (
            rig.clone(),
            client.send(with(ask("GET /"), CallTimeout::new().deadline(secs(deadline)))),
        );
        async move { (call.await, rig.now().as_secs()) }
    };
    let outcomes = rig.all([60, 60, 10, 60].map(timed)).await;
    let ends: Vec<_> = outcomes.iter().map(|(outcome, at)| (status(outcome), *at)).collect();
    assert_eq!(ends, [(429, 1), (200, 31), (0, 1), (200, 31)]);
    let error = outcomes[2].0.as_ref().unwrap_err();
    assert!(error.is_throttled() && error.is_never_sent() && !error.is_timeout());
    assert_eq!((error.retry_after(), error.report().attempts()), (Some(secs(30)), 0));
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_and_a_dropped_waiter_gives_up_its_place() {
    let rig = Rig::new();
    let server = rig.then_ok([reply(429, "retry-after: 5")]);
    let client = server.behind(rig.pacer().rate_limit(|limits| limits.max_waiters(2)));
    rig.run(client.send(ask("GET /"))).await.unwrap();
    let [first, second] = [(); 2].map(|()| tokio::spawn(client.send(ask("GET /"))));
    idle().await;
    assert!(client.send(ask("GET /")).await.unwrap_err().to_string().contains("max_waiters"));
    first.abort();
    idle().await;
    let third = rig.run(client.send(ask("GET /"))).await;
    assert_eq!((status(&second.await.unwrap()), status(&third), server.count()), (200, 200, 3));
}

#[tokio::test(start_paused = true)]
async fn each_of_ten_thousand_waiters_is_polled_only_a_few_times() {
    let rig = Rig::new();
    let server = rig.mock(|n, _| {
        reply(200, &format!("x-ratelimit-remaining: {}\nx-ratelimit-reset: 1", 99 - n % 100))
            .after(millis(10))
    });
    let client = server.behind(rig.pacer());
    rig.run(client.send(ask("GET /"))).await.unwrap();
    let counted = |n| {
        let request = with(
            ask(&format!("GET /{}", word(n))),
            CallTimeout::new().deadline(Duration::from_hours(1)),
        );
        let (mut call, mut polls) = (client.send(request), 0);
        std::future::poll_fn(move |cx| {
            polls += 1;
            call.as_mut().poll(cx).map(|outcome| (status(&outcome), polls))
        })
    };
    let outcomes = rig.all((0..10_000).map(counted)).await;
    assert!(outcomes.iter().all(|(status, _)| *status == 200));
    let polls = outcomes.iter().map(|(_, polls)| polls).sum::<usize>();
    assert!(polls < 60_000, "{polls}");
}

#[test]
fn debug_output_holds_no_credential() {
    let rig = Rig::new();
    let client = rig.then_ok([fault(std::io::ErrorKind::BrokenPipe)]).behind(rig.pacer());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let error =
        runtime.block_on(client.send(ask("GET /?key=SECRET\nx-api-key: SECRET"))).unwrap_err();
    assert!(!format!("{client:?} {error:?} {error}").contains("SECRET"));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_costs_more_than_is_left_holds_no_cheaper_one() {
    let refusal = |reset| {
        reply(
            429,
            &format!("retry-after: 500000\nx-ratelimit-remaining: 40\nx-ratelimit-reset: {reset}"),
        )
    };
    assert_eq!(next_request(refusal(500_000), 0).await, 0);
    // A wait that the reported quota does not explain is another limit's.
    assert_eq!(next_request(refusal(30), 0).await, 120_000);
}
