//! One key for each call.

use std::io::ErrorKind;

use tower::{Layer, ServiceExt};
use tower_steady::{Body, IdempotencyLayer, Report, Route};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn each_call_to_a_named_route_has_one_fresh_key_for_all_its_attempts() {
    let rig = Rig::new();
    let server = rig.then_ok([reply(503, ""), fault(ErrorKind::ConnectionReset)]);
    let client = server.behind(rig.stack().keys(["POST /orders", "GET /paid"]));
    let first = rig.run(client.send(ask("POST /orders"))).await;
    for request in ["GET /paid", "POST /orders\nidempotency-key: mine", "POST /other"] {
        rig.run(client.send(ask(request))).await.unwrap();
    }
    let keys = server.header("idempotency-key");
    assert_eq!(report(&first).key().unwrap(), keys[0]);
    assert!(keys[0] == keys[1] && keys[1] == keys[2] && keys[2] != keys[3]);
    assert!(keys[..4].iter().all(|key| uuid::Uuid::parse_str(key).is_ok()));
    assert_eq!(keys[4..], ["mine", ""]);
}

#[tokio::test(start_paused = true)]
async fn the_key_of_a_failed_call_continues_it_later() {
    let rig = Rig::new();
    let broken = (0..4).map(|_| fault(ErrorKind::ConnectionReset));
    let server = rig.then_ok(broken.chain([reply(201, "idempotency-status: replayed")]));
    let client = server.behind(rig.stack().keys(Route::any()));
    let error = rig.run(client.send(ask("POST /"))).await.unwrap_err();
    let mut again = ask("POST /");
    again.headers_mut().insert("idempotency-key", error.report().key().unwrap());
    assert!(report(&rig.run(client.send(again)).await).is_replay());
    assert!(server.header("idempotency-key").windows(2).all(|pair| pair[0] == pair[1]));
}

#[tokio::test(start_paused = true)]
async fn a_key_in_a_header_of_another_name_also_makes_a_post_repeatable() {
    let rig = Rig::new();
    let server = rig.then_ok([reply(503, "")]);
    let client = server
        .behind(rig.stack().keys(Route::any()).idempotency(|keys| keys.header("X-Request-Key")));
    assert_eq!(status(&rig.run(client.send(ask("POST /"))).await), 200);
    assert_eq!(
        (server.header("x-request-key")[1].len(), &*server.header("idempotency-key")[1]),
        (36, "")
    );
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_retried_only_if_it_names_a_key_in_progress_and_stays_readable() {
    let late = format!("{}idempotency_in_progress", " ".repeat(4_096));
    for (body, whole, expected) in [
        (streamed([data(r#"{"error":"idempotency_in"#), data(r#"_progress"}"#)]), "", 200),
        (streamed([data("idempotency_"), data("conflict")]), "idempotency_conflict", 409),
        (Body::from(late.clone()), &late, 409),
        (Body::empty(), "", 409),
    ] {
        let rig = Rig::new();
        let client =
            rig.then_ok([reply(409, "").body(body)]).behind(rig.stack().keys(Route::any()));
        let outcome = rig.run(client.send(ask("POST /"))).await;
        assert_eq!(status(&outcome), expected);
        assert_eq!(text(outcome.unwrap()).await, whole);
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_whose_body_stalls_is_returned() {
    let (rig, (sender, body)) = (Rig::new(), open());
    sender.send(data("first")).unwrap();
    let client = rig.then_ok([reply(409, "").body(body)]).behind(rig.stack().keys(Route::any()));
    let response = rig.run(client.send(ask("POST /"))).await.unwrap();
    sender.send(data(", last")).unwrap();
    drop(sender);
    assert_eq!((text(response).await, rig.now()), ("first, last".into(), secs(5)));
}

#[tokio::test(start_paused = true)]
async fn the_layer_works_alone() {
    let server = Rig::new().then_ok([]);
    let layer = IdempotencyLayer::client().keys("POST").exempt("/free").build().unwrap();
    for (request, has_key) in [("POST /", true), ("POST /free", false), ("GET /", false)] {
        let response = layer.layer(server.wire.clone()).oneshot(ask(request)).await.unwrap();
        assert_eq!(Report::of(&response).key().is_some(), has_key);
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyed_call_outwaits_its_first_attempt_in_any_wording_but_not_for_ever() {
    for body in [
        r#"{"code":"idempotency_in_progress"}"#,
        r#"{"title":"A request is outstanding for this Idempotency-Key"}"#,
        r#"{"error":{"code":"idempotency_key_in_use"}}"#,
        r#"{"error":{"message":"There is currently another in-progress request using this key"}}"#,
    ] {
        for (lines, runs_for, expected, most) in
            [("retry-after: 1", 60, 200, 66), ("", 60, 200, 66), ("", 9_999, 409, 140)]
        {
            let rig = Rig::new();
            let clock = rig.clone();
            let server = rig.mock(move |n, _| match n {
                0 => fault(ErrorKind::ConnectionReset),
                _ if clock.now() < secs(runs_for) => reply(409, lines).body(body),
                _ => reply(200, ""),
            });
            let outcome =
                rig.run(server.behind(rig.stack().keys("POST")).send(ask("POST /"))).await;
            assert!(
                status(&outcome) == expected && rig.now() < secs(most),
                "{body} {:?}",
                rig.now()
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn questions_after_a_key_in_use_grow_further_apart() {
    let rig = Rig::new();
    let in_use = |_| reply(409, "retry-after: 1").body(r#"{"code":"idempotency_in_progress"}"#);
    let server = rig.then_ok((0..6).map(in_use));
    let stack = rig.stack().keys(Route::any()).retry(|retry| retry.policy(exact()));
    assert_eq!(status(&rig.run(server.behind(stack).send(ask("POST /"))).await), 200);
    assert_eq!(server.times(), [0, 1_000, 3_000, 7_000, 12_000, 17_000, 22_000]);
}
