//! What the first caller receives, and what a repeat does.

use axum::Router;
use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt};
use tower_steady::*;

use crate::support::*;

fn serving(rig: &Rig, policy: KeyPolicy, response: Response<Body>) -> Router {
    once(response).layer(
        rig.stack()
            .store(Remote::new(rig))
            .idempotency(|keys| keys.policy(policy))
            .build()
            .unwrap(),
    )
}

async fn first_body(app: &Router) -> Body {
    app.clone().oneshot(keyed("").0).await.unwrap().into_body()
}

async fn next_data(body: &mut Body) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

fn trailers(name: &'static str, value: &str) -> HeaderMap {
    [(name.parse().unwrap(), value.parse().unwrap())].into_iter().collect()
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_exact_less_cookies_and_hop_by_hop_headers() {
    let (feed, body) = stream();
    for frame in [
        data(&b"\x00\xff"[..]),
        data(""),
        data(&b"\r\n\x80"[..]),
        Ok(Frame::trailers(trailers("checksum", "7"))),
    ] {
        feed.send(frame).unwrap();
    }
    let kept =
        [("location", "/things/1"), ("link", "<a>"), ("link", "<b>"), ("x-name", "caf\u{e9}")];
    let dropped = [
        ("set-cookie", "session=1"),
        ("connection", "close, X-Hop"),
        ("x-hop", "1"),
        ("x-ratelimit-remaining", "3"),
    ];
    let response = kept
        .iter()
        .chain(&dropped)
        .fold(Response::builder().status(201), |response, (name, value)| {
            response.header(*name, value.as_bytes())
        });
    let app = serving(&Rig::default(), KeyPolicy::optional(), response.body(body).unwrap());
    let (mut first, mut again) = (keyed("").to(&app).await, keyed("").to(&app).await);
    assert_eq!(
        (first.status, &first.body[..], &first.trailers),
        (201, &b"\x00\xff\r\n\x80"[..], &Some(trailers("checksum", "7")))
    );
    assert_eq!(
        (again.status, &again.body, &again.trailers),
        (first.status, &first.body, &first.trailers)
    );
    for (name, _) in dropped {
        first.headers.remove(name).unwrap();
    }
    assert_eq!(first.headers.remove("idempotency-status").unwrap(), "created");
    assert_eq!(again.headers.remove("idempotency-status").unwrap(), "replayed");
    assert_eq!((again.headers.len(), &again.headers), (kept.len(), &first.headers));
}

#[tokio::test(start_paused = true)]
async fn a_stream_arrives_as_it_is_produced_and_is_stored_though_the_caller_leaves() {
    let (rig, (feed, body)) = (Rig::default(), stream());
    let app = serving(&rig, KeyPolicy::optional(), Response::new(body));
    let mut body = first_body(&app).await;
    for piece in ["one ", "two "] {
        rig.pass(secs(50)).await;
        feed.send(data(piece)).unwrap();
        assert_eq!(next_data(&mut body).await, piece);
        assert_eq!(keyed("").to(&app).await.gist(), "409 idempotency_in_progress");
    }
    drop(body);
    feed.send(data("three")).unwrap();
    drop(feed);
    idle().await;
    assert_eq!(keyed("").to(&app).await.gist(), "200 one two three replayed");
}

#[tokio::test(start_paused = true)]
async fn the_last_declared_byte_is_held_back_until_the_replay_exists() {
    let (feed, body) = stream();
    let app = serving(
        &Rig::default(),
        KeyPolicy::optional(),
        Response::builder().header("content-length", 2).body(body).unwrap(),
    );
    let mut body = first_body(&app).await;
    feed.send(data("a")).unwrap();
    feed.send(data("b")).unwrap();
    drop(feed);
    assert_eq!([next_data(&mut body).await, next_data(&mut body).await], ["a", "b"]);
    assert_eq!(keyed("").to(&app).await.gist(), "200 ab replayed");
}

#[tokio::test(start_paused = true)]
async fn a_response_past_the_cap_is_delivered_whole_and_never_runs_again() {
    for (len, piece) in [(1000, 1000), (1000, 7), (1001, 1001), (1001, 7), (5000, 600), (1001, 0)] {
        let whole: Bytes = (0..len).map(|n| n as u8).collect();
        let (feed, mut body) = stream();
        match piece {
            0 => body = whole.clone().into(),
            _ => whole.chunks(piece).for_each(|chunk| feed.send(data(chunk.to_vec())).unwrap()),
        }
        drop(feed);
        let app = serving(
            &Rig::default(),
            KeyPolicy::optional().max_response_bytes(1000),
            Response::new(body),
        );
        assert_eq!(keyed("").to(&app).await.body, whole);
        let again = keyed("").to(&app).await;
        if len <= 1000 {
            assert_eq!(again.body, whole);
        } else {
            assert_eq!(again.gist(), "409 idempotency_response_not_stored");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_halfway_is_delivered_that_far_and_never_replayed() {
    for fails_at_once in [true, false] {
        let (feed, body) = stream();
        let app = serving(&Rig::default(), KeyPolicy::optional(), Response::new(body));
        feed.send(data("half")).unwrap();
        if fails_at_once {
            feed.send(Err("broken".into())).unwrap();
        }
        let mut body = first_body(&app).await;
        assert_eq!(next_data(&mut body).await, "half");
        let _ = feed.send(Err("broken".into()));
        assert_eq!(body.frame().await.unwrap().unwrap_err().to_string(), "broken");
        assert_eq!(keyed("").to(&app).await.gist(), "409 idempotency_response_not_stored");
    }
}

#[tokio::test(start_paused = true)]
async fn an_inner_error_passes_through_and_settles_the_key() {
    let service = Rig::default()
        .stack()
        .build()
        .unwrap()
        .layer(tower::service_fn(async |_| Err::<Response<Body>, _>("failed")));
    assert_eq!(service.clone().oneshot(keyed("").0).await.unwrap_err(), "failed");
    let again = keyed("").to(&service).await;
    assert_eq!(
        (again.gist().as_str(), again.header("x-should-retry")),
        ("409 idempotency_outcome_unknown", Some("false"))
    );
}

#[tokio::test(start_paused = true)]
async fn an_endless_event_stream_outlives_the_recording() {
    let (rig, (feed, body)) = (Rig::default(), stream());
    let app = serving(
        &rig,
        KeyPolicy::optional(),
        Response::builder().header("content-type", "text/event-stream").body(body).unwrap(),
    );
    let mut body = first_body(&app).await;
    for _ in 0..12 {
        rig.pass(secs(60)).await;
        feed.send(data("data: tick\n\n")).unwrap();
        assert_eq!(next_data(&mut body).await, "data: tick\n\n");
    }
    assert_eq!(keyed("").to(&app).await.gist(), "409 idempotency_response_not_stored");
}

#[tokio::test(start_paused = true)]
async fn a_rewritten_replay_has_the_right_length() {
    let policy = KeyPolicy::optional().on_replay(
        async |response: Response<Bytes>, request: http::request::Parts| {
            response.map(|body| [&body, request.headers["script"].as_bytes()].concat().into())
        },
    );
    let app = serving(
        &Rig::default(),
        policy,
        Response::builder().header("content-length", 4).body("cost".into()).unwrap(),
    );
    assert_eq!(keyed("").to(&app).await.gist(), "200 cost created");
    for (suffix, length) in [("=0", 6), ("=free", 9)] {
        let again = keyed(suffix).to(&app).await;
        assert_eq!(
            (again.gist(), again.number("content-length")),
            (format!("200 cost{suffix} replayed"), length)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_failure_in_the_trailers_is_not_taken_for_a_success() {
    let (feed, body) = stream();
    feed.send(Ok(Frame::trailers(trailers("grpc-status", "14")))).unwrap();
    let stack = Rig::default()
        .stack()
        .idempotency(|keys| keys.policy(KeyPolicy::optional().binds(|status| status.is_success())))
        .build()
        .unwrap();
    assert_eq!(
        keyed("").to(&once(Response::new(body)).layer(stack.clone())).await.trailers,
        Some(trailers("grpc-status", "14"))
    );
    assert_eq!(
        stack.idempotency().inspect("me.1", "k").await.unwrap(),
        idempotency::server::KeyState::Free
    );
}
