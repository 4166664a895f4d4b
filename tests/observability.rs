//! What the layers tell a log and a metrics recorder.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::any;
use http::Request;
use metrics_util::debugging::DebuggingRecorder;
use parking_lot::Mutex;
use tower::ServiceExt;
use tower_steady::store::*;
use tower_steady::*;
use tracing::Instrument;

const SECRET: &str = "SECRET123";

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.lock().write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A store that never answers.
struct Silent;

impl Store for Silent {
    fn charge(&self, _: &[Charge]) -> StoreFuture<Standings> {
        StoreFuture::boxed(std::future::pending())
    }

    fn claim(&self, _: &Claim) -> StoreFuture<Option<Record>> {
        StoreFuture::boxed(std::future::pending())
    }

    fn update(&self, _: &Claim, _: &Change) -> StoreFuture<bool> {
        StoreFuture::boxed(std::future::pending())
    }

    fn inspect(&self, _: &Key) -> StoreFuture<Option<Record>> {
        StoreFuture::boxed(std::future::pending())
    }

    fn forget(&self, _: &Key) -> StoreFuture<bool> {
        StoreFuture::boxed(std::future::pending())
    }
}

fn request(path: &str, key: &str) -> Request<Body> {
    let request =
        Request::post(format!("http://api.test{path}?token={SECRET}")).header("x-api-key", SECRET);
    request.header("idempotency-key", format!("{SECRET}{key}")).body(SECRET.into()).unwrap()
}

fn stack() -> stack::server::ServerStackBuilder {
    ServerStack::builder(Caller::header("x-api-key"))
        .store(tower_steady::store::MemoryStore::new())
        .limit(Limit::new("api", Quota::per_hour(20)))
        .limit(Limit::new("trial", Quota::per_hour(1)).shadow())
}

fn app(stack: ServerStack) -> Router {
    let slow = async || {
        tokio::time::sleep(Duration::from_secs(31)).await;
        tracing::info!("the handler is done");
    };
    let panic = async || -> () { std::panic::resume_unwind(Box::new(())) };
    Router::new()
        .route("/slow", any(slow))
        .route("/panic", any(panic))
        .fallback(async || SECRET)
        .layer(stack)
}

// One test, because tracing caches which events anybody listens to for the whole process.
#[tokio::test(start_paused = true)]
async fn every_event_is_reported_without_a_secret_or_a_flood() {
    let (log, recorder) = (Log::default(), DebuggingRecorder::new());
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(move || writer.clone())
        .init();
    let _recording = metrics::set_default_local_recorder(&recorder);

    let steady = stack().build().unwrap();
    let (healthy, orphaned) = (app(steady.clone()), app(stack().store(Silent).build().unwrap()));
    for (path, key) in [
        ("/", "a"),
        ("/", "a"),
        ("/other", "a"),
        ("/slow", "b"),
        ("/slow", "b"),
        ("/panic", "c"),
        ("/panic", "c"),
    ] {
        let _ = tokio::spawn(
            healthy.clone().oneshot(request(path, key)).instrument(tracing::info_span!("request")),
        )
        .await;
    }
    steady.drain().await;
    for number in 0..1000 {
        healthy.clone().oneshot(request("/", &number.to_string())).await.unwrap();
        orphaned.clone().oneshot(request("/", "a")).await.unwrap();
        Work::current().commit().await.unwrap_err();
    }

    let hurried = CallTimeout::new().attempt(Duration::from_secs(1));
    let client = ClientStack::builder()
        .retry(|retry| retry.seed(1))
        .limit(Limit::new("own", Quota::per_minute(2)))
        .timeout(|timeouts| timeouts.policy(hurried));
    let client = client.build().unwrap().wrap(app(stack().build().unwrap()));
    let mut never_answered = request("/slow", "d");
    *never_answered.method_mut() = http::Method::PUT;
    let error = client.send(never_answered).await.unwrap_err();

    let metrics = recorder.snapshotter().snapshot().into_vec();
    let series = metrics.iter().map(|(key, ..)| {
        let labels =
            key.key().labels().map(|label| format!(" {}", label.value())).collect::<String>();
        format!("{}{labels}", key.key().name().strip_prefix("tower_steady_").unwrap())
            .trim()
            .to_owned()
    });
    let series: BTreeSet<String> = series.collect();
    for expected in [
        "refusals_total rate_limit_exceeded api",
        "refusals_total idempotency_key_reused",
        "refusals_total idempotency_in_progress",
        "refusals_total idempotency_outcome_unknown",
        "refusals_total timeout",
        "admitted_total api",
        "shadow_refusals_total trial",
        "replays_total",
        "detached_total",
        "store_seconds charge",
        "store_errors_total claim",
        "fallbacks_total",
        "store_fullness_ratio max_record_bytes",
        "retries_total transport",
        "retries_stopped_total retries",
        "client_timeouts_total attempt",
        "paced_seconds",
    ] {
        assert!(series.contains(expected), "{expected} is not among {series:#?}");
    }

    let log = String::from_utf8(log.0.lock().clone()).unwrap();
    let loud = log.lines().filter(|line| !line.contains("DEBUG") && !line.contains("TRACE"));
    assert!((3..12).contains(&loud.count()), "{log}");
    assert!(
        log.lines().any(|line| line.contains("request:") && line.contains("the handler is done")),
        "detached work keeps its span"
    );
    assert!(log.lines().any(|line| line.contains("WARN") && line.contains("`commit` failed")));
    let head = request("/", "");
    let said = format!(
        "{log} {series:?} {steady:?} {:?} {client:?} {error} {:?}",
        stack(),
        Head::from(&head)
    );
    assert!(!said.contains(SECRET));
}
