//! Timeouts, hang-ups, panics and crashes around the commit point, with the layers in both orders.

use axum::Router;
use futures_util::FutureExt;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tower::ServiceExt;
use tower_steady::idempotency::server::KeyState;
use tower_steady::*;

use crate::support::*;

struct Layers {
    rig: Rig,
    store: Remote,
    app: Router,
    keys: IdempotencyLayer,
}

/// Only `/marked` is marked, and only the outer layer is told.
fn both_orders() -> [Layers; 2] {
    [true, false].map(|is_timeout_outside| {
        let rig = Rig::default();
        let store = Remote::new(&rig);
        let timeout = TimeoutLayer::server().clock(rig.clock.clone());
        let keys = rig.keys().store(store.clone());
        let (timeout, keys) = if is_timeout_outside {
            (timeout.handler_commits("/marked"), keys)
        } else {
            (timeout, keys.handler_commits("/marked"))
        };
        let (timeout, keys) = (timeout.build().unwrap(), keys.build().unwrap());
        let app = match is_timeout_outside {
            true => rig.handler().layer(keys.clone()).layer(timeout),
            false => rig.handler().layer(timeout).layer(keys.clone()),
        };
        Layers { rig, store, app, keys }
    })
}

fn marked(script: &str) -> Call {
    call("POST /marked").script(script)
}

#[tokio::test(start_paused = true)]
async fn a_late_keyed_handler_runs_on_and_its_retry_finds_the_result() {
    for Layers { rig, app, .. } in both_orders() {
        let first = keyed("100s effect").start(&app);
        rig.pass(secs(30)).await;
        assert_eq!(first.await.unwrap().gist(), "408 timeout");
        assert_eq!(keyed("effect").to(&app).await.gist(), "409 idempotency_in_progress");
        rig.pass(secs(70)).await;
        assert_eq!(keyed("effect").to(&app).await.gist(), "200 1 replayed");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_before_the_commit_point_cancels_and_has_freed_the_key_by_its_answer() {
    for Layers { rig, app, .. } in both_orders() {
        let retry = async {
            assert_eq!(marked("31s commit effect").key("k").to(&app).await.gist(), "408 timeout");
            marked("commit effect").key("k").to(&app).await
        };
        let (retry, ()) = tokio::join!(retry, rig.pass(secs(60)));
        assert_eq!((retry.gist().as_str(), rig.effects()), ("200 1 created", 1));
    }
}

#[tokio::test(start_paused = true)]
async fn the_commit_point_disarms_the_timeout_with_or_without_a_key() {
    for Layers { rig, app, .. } in both_orders() {
        let replies = [
            marked("29s commit 100s effect").key("k").start(&app),
            marked("29s commit 100s effect").start(&app),
        ];
        rig.pass(secs(129)).await;
        for reply in replies {
            assert_eq!(reply.await.unwrap().status, 200);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_cancels_only_what_has_neither_a_key_nor_committed() {
    let cases: [(fn() -> Call, usize); 5] = [
        (|| call("POST /").script("2s effect"), 0),
        (|| marked("2s commit effect"), 0),
        (|| marked("commit 2s effect"), 1),
        (|| marked("2s commit effect").key("k"), 1),
        (|| keyed("2s effect"), 1),
    ];
    for (request, effects) in cases {
        for Layers { rig, app, .. } in both_orders() {
            let running = request().start(&app);
            rig.pass(secs(1)).await;
            running.abort();
            rig.pass(secs(1)).await;
            assert_eq!(rig.effects(), effects);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_future_dropped_at_any_wait_leaves_the_key_free_or_replayable() {
    for path in ["POST /", "POST /marked"] {
        let script = if path == "POST /" { "1s effect 1s" } else { "1s commit effect 1s" };
        let mut seen = Vec::new();
        for polls in 0..24 {
            for Layers { rig, app, keys, .. } in both_orders() {
                let (feed, body) = stream();
                let (mut feed, mut request) = (
                    Some(feed),
                    Box::pin(app.clone().oneshot(call(path).key("k").script(script).body(body).0)),
                );
                let mut is_done = false;
                for poll in 0..polls {
                    is_done = is_done || (&mut request).now_or_never().is_some();
                    feed.take_if(|_| poll == 1);
                    rig.clock.advance(millis(400));
                }
                drop(request);
                rig.pass(secs(5)).await;
                let state = keys.inspect("me.1", "k").await.unwrap();
                assert!(
                    matches!(
                        (state, rig.effects()),
                        (KeyState::Free, 0) | (KeyState::Replayable, 1)
                    ),
                    "{path}, {polls} polls: {state:?}"
                );
                let again = call(path).key("k").script(script).start(&app);
                rig.pass(secs(5)).await;
                assert_eq!((again.await.unwrap().body, rig.effects()), ("1".into(), 1));
                seen.push((state, is_done));
            }
        }
        seen.dedup();
        assert_eq!(
            seen,
            [(KeyState::Free, false), (KeyState::Replayable, false), (KeyState::Replayable, true)]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_settles_the_key_at_once() {
    for (request, state) in [
        (("POST /", "effect panic"), KeyState::Unknown),
        (("POST /marked", "commit panic"), KeyState::Unknown),
        (("POST /marked", "panic"), KeyState::Free),
    ] {
        for Layers { app, keys, .. } in both_orders() {
            assert!(
                call(request.0)
                    .key("k")
                    .script(request.1)
                    .start(&app)
                    .await
                    .unwrap_err()
                    .is_panic()
            );
            idle().await;
            assert_eq!(keys.inspect("me.1", "k").await.unwrap(), state);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_whose_lease_lapsed_is_refused_and_leaves_the_new_owner_alone() {
    for ending in ["commit effect", "200", "nothing"] {
        let rig = Rig::default();
        let store = Remote::new(&rig);
        let server = || {
            rig.app(
                rig.stack()
                    .store(store.clone())
                    .handler_commits("/marked")
                    .timeout(|timeouts| timeouts.policy(secs(120))),
            )
        };
        let stale = marked(&format!("50s {ending}")).key("k").start(&server());
        idle().await;
        store.set(Fault::Refuses);
        rig.pass(secs(35)).await;
        store.set(Fault::None);
        let racers: Vec<_> =
            (0..50).map(|_| marked("20s commit effect").key("k").start(&server())).collect();
        rig.pass(secs(20)).await;
        assert_eq!(stale.await.unwrap().body.is_empty(), ending.starts_with("commit"));
        let winners = futures_util::future::join_all(racers)
            .await
            .into_iter()
            .filter(|reply| reply.as_ref().unwrap().status == 200);
        assert_eq!((winners.count(), rig.effects()), (1, 1));
        assert_eq!(marked("").key("k").to(&server()).await.gist(), "200 1 replayed");
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_falls_silent_after_the_commit_point_leaves_an_unknown_outcome() {
    for Layers { rig, store, app, .. } in both_orders() {
        let _first = marked("commit effect 500s").key("k").start(&app);
        idle().await;
        store.set(Fault::Hangs);
        rig.pass(secs(35)).await;
        store.set(Fault::None);
        assert_eq!(
            marked("commit effect").key("k").to(&app).await.gist(),
            "409 idempotency_outcome_unknown"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_the_store_cannot_confirm_stops_the_handler_and_frees_the_key() {
    for Layers { rig, store, app, .. } in both_orders() {
        let first = marked("1s commit effect").key("k").start(&app);
        idle().await;
        store.set(Fault::LosesOneReply);
        rig.pass(secs(2)).await;
        assert_eq!(first.await.unwrap().status, 502);
        assert_eq!(marked("commit effect").key("k").to(&app).await.gist(), "200 1 created");
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_fails_after_the_timeout_and_on_a_route_that_is_not_marked() {
    let rig = Rig::default();
    let (sender, mut works) = unbounded_channel();
    let handler = Router::new().fallback(async move || {
        sender.send(Work::current()).unwrap();
        std::future::pending::<()>().await;
    });
    let app = handler.layer(rig.stack().handler_commits("/marked").build().unwrap());
    let _requests = [marked("").start(&app), keyed("").start(&app), call("GET /").start(&app)];
    rig.pass(secs(30)).await;
    assert!(matches!(works.recv().await.unwrap().commit().await, Err(CommitError::Cancelled)));
    for work in [works.recv().await.unwrap(), works.recv().await.unwrap()] {
        assert!(work.commit().await.unwrap_err().to_string().contains("handler_commits"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_committed_handler_binds_its_key_whatever_its_status() {
    let rig = Rig::default();
    let app = rig.app(rig.stack().handler_commits("/marked"));
    marked("commit effect 429").key("k").to(&app).await;
    assert_eq!(marked("commit effect").key("k").to(&app).await.gist(), "429 1 replayed");
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_never_ends_is_cut_off_after_ten_minutes() {
    for Layers { rig, app, .. } in both_orders() {
        let replies = [
            marked("commit 601s effect").key("k").start(&app),
            marked("commit 601s effect").start(&app),
        ];
        rig.pass(secs(599)).await;
        assert!(!replies.iter().any(|reply| reply.is_finished()));
        rig.pass(secs(5)).await;
        for reply in replies {
            assert_eq!(reply.await.unwrap().gist(), "504 timeout");
        }
        assert_eq!(
            (marked("").key("k").to(&app).await.gist().as_str(), rig.effects()),
            ("409 idempotency_outcome_unknown", 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_longer_than_the_run_time_is_not_cut_short() {
    let rig = Rig::default();
    let app = rig.app(
        rig.stack().handler_commits("/marked").timeout(|timeouts| timeouts.policy(secs(3600))),
    );
    let replies = [keyed("900s").start(&app), marked("900s").key("other").start(&app)];
    rig.pass(secs(900)).await;
    for reply in replies {
        assert_eq!(reply.await.unwrap().status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn detached_work_is_capped_and_can_be_awaited_at_shutdown() {
    let rig = Rig::default();
    let stack = rig.stack().handler_commits("/marked").max_detached(2).build().unwrap();
    let app = rig.handler().layer(stack.clone());
    let running = [keyed("10s effect").start(&app), marked("commit 20s effect").start(&app)];
    idle().await;
    running.iter().for_each(|request| request.abort());
    idle().await;
    for request in [call("POST /").key("new"), marked("commit effect")] {
        assert_eq!(request.to(&app).await.gist(), "503 overloaded");
    }
    let drained = tokio::spawn(async move { stack.drain().await });
    rig.pass(secs(19)).await;
    assert!(!drained.is_finished());
    rig.pass(secs(1)).await;
    drained.await.unwrap();
    assert_eq!(
        (keyed("effect").to(&app).await.gist().as_str(), rig.effects()),
        ("200 1 replayed", 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_commit_takes_back_that_nothing_happened_but_not_that_the_response_is_secret() {
    for (script, repeat) in [
        ("nothing commit effect", "200 1 replayed"),
        ("commit nothing commit effect", "200 1 replayed"),
        ("secret nothing commit effect", "409 idempotency_response_not_stored"),
        ("commit nothing secret", "200 1 created"),
    ] {
        for Layers { app, .. } in both_orders() {
            marked(script).key("k").to(&app).await;
            assert_eq!(marked("commit effect").key("k").to(&app).await.gist(), repeat, "{script}");
        }
    }
}

/// A marked route whose handler hands its `Work` out, and then follows its script.
fn handing_out_work(rig: &Rig, store: &Remote) -> (Router, UnboundedReceiver<Work>) {
    let (sender, works) = unbounded_channel();
    let hand_out = axum::middleware::map_request(move |request: axum::extract::Request| {
        sender.send(Work::current()).unwrap();
        std::future::ready(request)
    });
    let stack = rig.stack().store(store.clone()).handler_commits("/marked").build().unwrap();
    (rig.handler().layer(hand_out).layer(stack), works)
}

#[tokio::test(start_paused = true)]
async fn a_task_that_outlives_its_handler_can_commit_only_if_the_key_is_bound() {
    for (script, fault, is_bound) in [
        ("1s 202", Fault::None, true),
        ("1s 202", Fault::Refuses, false),
        ("1s 429", Fault::None, false),
        ("1s panic", Fault::None, false),
        ("1s nothing", Fault::None, false),
        ("commit 1s nothing", Fault::None, false),
    ] {
        let rig = Rig::default();
        let store = Remote::new(&rig);
        let (app, mut works) = handing_out_work(&rig, &store);
        let _request = marked(script).key("k").start(&app);
        idle().await;
        store.set(fault);
        rig.pass(secs(2)).await;
        assert_eq!(works.recv().await.unwrap().commit().await.is_ok(), is_bound, "{script}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_is_under_way_when_the_key_is_freed_fails() {
    let rig = Rig::default();
    let (app, mut works) = handing_out_work(&rig, &Remote::new(&rig));
    let request = marked("500ms 429").key("k").start(&app);
    let work = works.recv().await.unwrap();
    // Two polls take the commit to the store, but do not bring the answer back.
    let mut commit = Box::pin(work.commit());
    assert!((0..2).all(|_| (&mut commit).now_or_never().is_none()));
    rig.pass(millis(500)).await;
    assert_eq!(request.await.unwrap().status, 429);
    assert!(matches!(commit.await, Err(CommitError::Cancelled)));
    assert_eq!(marked("commit effect").key("k").to(&app).await.gist(), "200 1 created");
}

#[tokio::test(start_paused = true)]
async fn a_repeat_that_times_out_before_the_store_answers_is_not_told_that_nothing_happened() {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let stack = rig.stack().store(store.clone()).handler_commits("/marked");
    let app = rig.app(stack.timeout(|timeouts| timeouts.policy(millis(500))));
    for request in [|| keyed("effect"), || marked("commit effect").key("other")] {
        assert_eq!(request().to(&app).await.status, 200);
        store.set(Fault::LosesOneReply);
        let (repeat, ()) = tokio::join!(request().to(&app), rig.pass(secs(2)));
        assert_eq!(repeat.gist(), "408 timeout");
        assert!(repeat.json()["detail"].as_str().unwrap().contains("same idempotency key"));
    }
}

#[tokio::test(start_paused = true)]
async fn renewals_keep_their_pace_from_the_handler_to_its_body() {
    let rig = Rig::default();
    let (store, (_feed, body)) = (Remote::new(&rig), stream());
    let slow = axum::middleware::map_response({
        let rig = rig.clone();
        move |response: axum::response::Response| {
            let rig = rig.clone();
            async move {
                rig.sleep(secs(9)).await;
                response
            }
        }
    });
    let stack = rig.stack().store(store.clone()).build().unwrap();
    let _request = keyed("").start(&once(http::Response::new(body)).layer(slow).layer(stack));
    for renewals in 1..=3 {
        rig.pass(secs(10)).await;
        assert_eq!(store.log.lock().iter().filter(|is| is.contains("Renew")).count(), renewals);
    }
}

#[tokio::test(start_paused = true)]
async fn a_marked_route_that_a_handler_calls_in_process_cannot_free_that_handlers_key() {
    for inner in ["100s commit", "nothing"] {
        let rig = Rig::default();
        let (own, called) = (rig.clone(), rig.app(rig.stack().handler_commits("/marked")));
        let handler = Router::new().fallback(async move || {
            own.effect();
            called.oneshot(marked(inner).0).await.unwrap();
        });
        let app = handler.layer(rig.stack().build().unwrap());
        let _first = keyed("").start(&app);
        rig.pass(secs(200)).await;
        let (repeat, ()) = tokio::join!(keyed("").to(&app), rig.pass(secs(200)));
        assert_eq!((repeat.header("idempotency-status"), rig.effects()), (Some("replayed"), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_secret_stays_out_of_the_store_when_only_an_inner_layer_marks_the_route() {
    let rig = Rig::default();
    let inner =
        TimeoutLayer::server().clock(rig.clock.clone()).handler_commits("/").build().unwrap();
    let app = rig.handler().layer(inner).layer(rig.stack().build().unwrap());
    assert_eq!(keyed("commit effect secret").to(&app).await.gist(), "200 1 created");
    assert_eq!(keyed("effect").to(&app).await.gist(), "409 idempotency_response_not_stored");
}
