//! The exact bounds of decisions that the other tests pass through only in the middle.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::Router;
use futures_util::FutureExt;
use tower_steady::store::*;
use tower_steady::*;

use crate::support::*;

/// What the memory store charges for a record, besides its response.
const RECORD: usize = 256;

fn claim(caller: u8, key: u8) -> Claim {
    // These ids all meet in one table, under one hash.
    let id = |number: u8| Id(u128::from(number) << 120);
    changed!(
        Claim::new(Key { caller: id(caller), id: id(key) }, Id(0), 1, secs(30), secs(100)),
        committed = false
    )
}

fn finish(size: usize) -> Change {
    Change::Finish(Some(Saved { head: "h".into(), body: vec![0; size - 1].into() }))
}

async fn progress(store: &MemoryStore, claim: &Claim) -> Option<Progress> {
    store.inspect(&claim.key).await.unwrap().map(|record| record.progress)
}

#[tokio::test]
async fn a_callers_share_is_exact_and_comes_back_with_each_record() {
    let rig = Rig::default();
    let store = rig.memory().max_caller_bytes(5 * RECORD).build().unwrap();
    let fits = async |caller, key| store.claim(&claim(caller, key)).await.is_ok();
    for _ in 0..2 {
        assert!(fits(1, 1).await && fits(1, 2).await);
        assert!(store.update(&claim(1, 1), &finish(2 * RECORD)).await.unwrap());
        assert!(fits(1, 3).await && !fits(1, 4).await && fits(2, 5).await);
        // A request that is already running may take its caller past the share.
        assert!(store.update(&claim(1, 2), &finish(7)).await.unwrap());
        assert_eq!(store.used_bytes(), 6 * RECORD + 7);

        assert!(store.update(&claim(1, 3), &Change::Release).await.unwrap());
        assert_eq!(store.used_bytes(), 5 * RECORD + 7);
        assert!(!fits(1, 4).await);
        assert!(store.forget(&claim(1, 2).key).await.unwrap());
        assert!(!store.forget(&claim(1, 2).key).await.unwrap());
        assert!(fits(1, 4).await && fits(1, 6).await && !fits(1, 7).await);

        // Any later request sweeps what has expired.
        rig.clock.advance(secs(100));
        assert_eq!(progress(&store, &claim(9, 9)).await, None);
        assert_eq!(store.used_bytes(), 0);
    }
}

#[tokio::test]
async fn the_last_eighth_of_the_store_is_kept_for_responses() {
    let rig = Rig::default();
    let store = rig.memory().max_record_bytes(16 * RECORD).build().unwrap();
    for n in 0..15 {
        assert_eq!(store.claim(&claim(n, n)).await.is_ok(), n < 14);
    }
    for (n, size, is_kept) in [(0, 2 * RECORD + 1, false), (1, 2 * RECORD, true), (2, 1, false)] {
        assert!(store.update(&claim(n, n), &finish(size)).await.unwrap());
        let Some(Progress::Done(saved)) = progress(&store, &claim(n, n)).await else { panic!() };
        assert_eq!(saved.is_some(), is_kept);
    }
}

#[tokio::test]
async fn a_lease_and_a_record_end_on_the_microsecond() {
    let (rig, tick) = (Rig::default(), std::time::Duration::from_micros(1));
    let store = rig.memory().build().unwrap();
    let (open, committed) = (claim(1, 1), changed!(claim(1, 2), committed = true));
    for claim in [&open, &committed] {
        assert_eq!(store.claim(claim).await.unwrap(), None);
        // A claim whose answer was lost may be sent again.
        assert_eq!(store.claim(claim).await.unwrap(), None);
    }
    for (passed, expected) in [
        (secs(30) - tick, [Some(Progress::Running), Some(Progress::Running)]),
        (tick, [None, Some(Progress::Unknown)]),
        (secs(100) - tick, [None, Some(Progress::Unknown)]),
        (tick, [None, None]),
    ] {
        rig.clock.advance(passed);
        assert_eq!([progress(&store, &open).await, progress(&store, &committed).await], expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyed_call_inside_a_keyed_handler_settles_only_its_own_key() {
    let rig = Rig::default();
    let inner = rig.app(rig.stack());
    let handler = Router::new().fallback(async move || {
        let response = tower::ServiceExt::oneshot(inner, keyed("effect nothing").0).await;
        Reply::read(response.unwrap()).await.body
    });
    let app = handler.layer(rig.stack().build().unwrap());
    assert_eq!(keyed("").to(&app).await.gist(), "200 1 created");
    assert_eq!(keyed("").to(&app).await.gist(), "200 1 replayed");
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_frees_a_key_waits_for_the_store_but_not_for_ever() {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let stack = rig.stack().store(store.clone()).timeout(|timeout| timeout.policy(secs(5)));
    let reply = keyed("100s commit effect").start(&rig.app(stack.handler_commits("/")));
    rig.pass(secs(4)).await;
    store.set(Fault::Hangs);
    rig.pass(millis(1_500)).await;
    assert!(!reply.is_finished());
    rig.pass(secs(5)).await;
    assert!(reply.is_finished());
    assert_eq!(reply.await.unwrap().status, 408);
}

#[tokio::test(start_paused = true)]
async fn a_second_commit_needs_no_store_and_cannot_fail() {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let app = rig.app(rig.stack().store(store.clone()).handler_commits("/"));
    let reply = keyed("commit 1s commit effect 1s").start(&app);
    idle().await;
    store.set(Fault::Refuses);
    rig.pass(secs(1)).await;
    store.set(Fault::None);
    rig.pass(secs(1)).await;
    assert_eq!(reply.await.unwrap().gist(), "200 1 created");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_duplicate_whose_caller_left_never_takes_the_key_over() {
    let rig = Rig::default();
    let policy = KeyPolicy::optional().wait_for_first();
    let app = rig.app(rig.stack().idempotency(|keys| keys.policy(policy)));
    let first = keyed("10s nothing 503").start(&app);
    idle().await;
    let duplicate = keyed("effect").start(&app);
    rig.pass(secs(1)).await;
    duplicate.abort();
    rig.pass(secs(20)).await;
    assert_eq!((first.await.unwrap().status, rig.effects()), (503, 0));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_runs_on_without_its_caller_has_no_deadline() {
    let rig = Rig::default();
    let (sleeper, (report, mut reports)) = (rig.clone(), tokio::sync::mpsc::unbounded_channel());
    let handler = Router::new().fallback(async move || {
        sleeper.sleep(secs(2)).await;
        report.send(Work::current().time_left()).unwrap();
    });
    let reply = keyed("").start(&handler.layer(rig.stack().build().unwrap()));
    idle().await;
    reply.abort();
    rig.pass(secs(2)).await;
    assert_eq!(reports.try_recv(), Ok(None));
}

#[tokio::test(start_paused = true)]
async fn the_headers_describe_the_tightest_limit_wherever_it_was_declared() {
    for units in [[3, 9], [9, 3]] {
        let rig = Rig::default();
        let [first, second] = units.map(|n| Limit::new(n.to_string(), Quota::per_minute(n)));
        let reply = call("GET /").to(&rig.app(rig.stack().limit(first).limit(second))).await;
        assert_eq!((reply.number("x-ratelimit-limit"), reply.remaining()), (3, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_policy_can_refuse_with_400_and_compare_json() {
    let rig = Rig::default();
    let policy = KeyPolicy::optional()
        .fingerprint(idempotency::server::Fingerprint::json())
        .status(Reason::KeyReused, http::StatusCode::BAD_REQUEST);
    let app = rig.app(rig.stack().idempotency(|keys| keys.policy(policy)));
    for (body, status) in [("[1]", 200), ("[ 1 ]", 200), ("[2]", 400)] {
        assert_eq!(keyed("effect").body(body).to(&app).await.status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_whose_caller_leaves_while_the_store_answers_stops_waiting() {
    for is_in_line in [false, true] {
        let rig = Rig::default();
        let (store, policy) = (Remote::new(&rig), KeyPolicy::optional().wait_for_first());
        let app = rig.app(rig.stack().store(store.clone()).idempotency(|keys| keys.policy(policy)));
        let first = keyed("1s nothing 503").start(&app);
        idle().await;
        let mut duplicate = Box::pin(tower::ServiceExt::oneshot(app, keyed("effect").0));
        if is_in_line {
            tokio::time::timeout(millis(1), &mut duplicate).await.unwrap_err();
            rig.clock.advance(millis(500));
        }
        store.log.lock().clear();
        assert!(duplicate.now_or_never().is_none());
        assert_eq!(store.log.lock().len(), 1, "a claim is on its way");
        rig.pass(secs(5)).await;
        assert_eq!((first.await.unwrap().status, rig.effects()), (503, 0), "{is_in_line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_inside_the_keys_answers_through_a_renderer_that_takes_time() {
    let rig = Rig::default();
    let renderer = Renderer::with_request(async |refusal, _| {
        tokio::task::yield_now().await;
        refusal.json(serde_json::json!("ours"))
    });
    let keys = rig.keys().handler_commits("/");
    let timeout = TimeoutLayer::server().clock(rig.clock.clone()).policy(secs(5));
    let app = rig.handler().layer(timeout.renderer(renderer).build().unwrap());
    let app = app.layer(keys.build().unwrap());
    let reply = keyed("100s commit effect").start(&app);
    rig.pass(secs(5)).await;
    let reply = reply.await.unwrap();
    assert_eq!((reply.status, &reply.body[..]), (408, &b"\"ours\""[..]));
    assert_eq!(keyed("commit effect").to(&app).await.gist(), "200 1 created");
}

#[cfg(feature = "metrics")]
#[tokio::test(start_paused = true)]
async fn only_a_shadow_limit_that_is_used_up_reports_a_shadow_refusal() {
    use metrics_util::debugging::{DebugValue, DebuggingRecorder};

    let (rig, recorder) = (Rig::default(), DebuggingRecorder::new());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let limit = |name, units| Limit::new(name, Quota::per_minute(units));
    let stack = rig.stack().limit(limit("tight", 1).shadow()).limit(limit("loose", 9).shadow());
    let app = rig.app(stack.limit(limit("api", 2)));
    assert_eq!(admitted(&app, 3, |_| call("GET /")).await, 2);
    let series = recorder.snapshotter().snapshot().into_vec();
    let reported: Vec<_> = series
        .iter()
        .filter(|(key, ..)| key.key().name() == "tower_steady_shadow_refusals_total")
        .map(|(key, .., count)| (key.key().labels().next().unwrap().value(), count))
        .collect();
    assert_eq!(reported, [("tight", &DebugValue::Counter(2))]);
}

#[tokio::test]
async fn a_claim_sweeps_harder_before_it_is_refused_for_room_that_has_expired() {
    let rig = Rig::default();
    let store = rig.memory().max_caller_bytes(4 * RECORD).build().unwrap();
    let in_shard = |shard: u128, caller, number| {
        changed!(claim(0, 0), key = Key { caller: Id(caller), id: Id(shard << 64 | number) })
    };
    // The sweep meets two hundred records of others before it comes to this caller's four.
    let others = (1..=200).map(|number| in_shard(1, number, number));
    for claim in others.chain((0..4).map(|number| in_shard(2, 0, number))) {
        assert_eq!(store.claim(&claim).await.unwrap(), None);
    }
    assert!(store.claim(&in_shard(3, 0, 0)).await.unwrap_err().is_full());
    rig.clock.advance(secs(100));
    assert_eq!(store.claim(&in_shard(3, 0, 0)).await.unwrap(), None);
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_cut_off_on_time_while_its_renewal_hangs() {
    let rig = Rig::default();
    let store = Remote::new(&rig);
    let keys = rig.keys().store(store.clone());
    let keys = keys.store_timeout(secs(60)).max_run_time(secs(15)).build().unwrap();
    let reply = keyed("20s effect").start(&rig.handler().layer(keys));
    rig.pass(secs(1)).await;
    store.set(Fault::LosesOneReply);
    rig.pass(secs(13)).await;
    assert!(!reply.is_finished());
    rig.pass(secs(1)).await;
    assert_eq!(reply.now_or_never().unwrap().unwrap().gist(), "504 timeout");
}

/// Waits once, and then claims to have ended though it has an error to give.
struct BrokenOff(bool);

impl http_body::Body for BrokenOff {
    type Data = bytes::Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<http_body::Frame<Self::Data>, Self::Error>>> {
        cx.waker().wake_by_ref();
        let has_waited = std::mem::replace(&mut self.0, true);
        if has_waited { Poll::Ready(Some(Err("reset"))) } else { Poll::Pending }
    }

    fn is_end_stream(&self) -> bool {
        self.0
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_breaks_off_while_it_is_awaited_is_never_taken_for_whole() {
    let rig = Rig::default();
    let request = keyed("effect").body(axum::body::Body::new(BrokenOff(false)));
    assert_eq!(request.to(&rig.app(rig.stack())).await.gist(), "400 request_body_unreadable");
}

#[tokio::test(start_paused = true)]
async fn only_a_pause_between_grpc_messages_marks_an_open_stream() {
    let rig = Rig::default();
    let (feed, body) = stream();
    let request = keyed("effect").header("content-type", "application/grpc").body(body);
    let reply = request.start(&rig.app(rig.stack()));
    let (whole, begun, rest) = (&b"\0\0\0\0\x01a"[..], &b"\0\0\0\0\x02a"[..], &b"b"[..]);
    for (piece, pause) in [(whole, 1_500), (whole, 1_500), (begun, 10_000), (rest, 1_500)] {
        feed.send(data(piece)).unwrap();
        rig.pass(millis(pause)).await;
    }
    drop(feed);
    assert_eq!(reply.await.unwrap().gist(), "200 1 created");
}
