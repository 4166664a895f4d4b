//! What a paid API relies on, through the whole stack and on every store.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, UNIX_EPOCH};

use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use tower::ServiceExt;
use tower_steady::stack::server::ServerStackBuilder;
use tower_steady::store::Standing;
use tower_steady::*;

use crate::app::{Reply, request, send};
use crate::eventually;
use crate::sequences::{START, Timed};
use crate::servers::{Folder, Postgres, Redis};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_hours(24);

/// A store and a clock for the layers that move together. It is just after the start of 2100.
struct World {
    timed: Timed,
    clock: ManualClock,
}

#[derive(Clone)]
struct Used(u64);

struct Api {
    steady: ServerStack,
    router: Router,
    runs: Arc<AtomicUsize>,
    /// A handler's `wait` takes a permit.
    gate: Arc<Semaphore>,
}

impl World {
    async fn pass(&mut self, time: Duration) {
        self.timed.advance(time.as_micros() as i64).await;
        self.clock.advance(time);
    }

    fn stack(&self) -> ServerStackBuilder {
        let stack = crate::app::stack(self.timed.store.clone()).clock(self.clock.clone());
        stack.store_timeout(1000 * DAY).timeout(|timeouts| timeouts.policy(1000 * DAY))
    }

    fn api(&self, limits: impl IntoIterator<Item = Limit>) -> Api {
        Api::new(limits.into_iter().fold(self.stack(), ServerStackBuilder::limit))
    }
}

impl Api {
    /// The handler does what the steps of its path say, as in `/reserve=50,stream=20`.
    fn new(stack: ServerStackBuilder) -> Self {
        let (runs, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(0)));
        let state = (runs.clone(), gate.clone());
        let handler = async move |Path(steps): Path<String>, request: Parts| {
            state.0.fetch_add(1, SeqCst);
            let charges = || request.extensions.get::<Charges>().unwrap().clone();
            let mut response = ().into_response();
            for step in steps.split(',') {
                let (verb, text) = step.split_once('=').unwrap_or((step, "0"));
                let number = || text.parse().unwrap();
                match verb {
                    "wait" => state.1.acquire().await.unwrap().forget(),
                    "used" => _ = response.extensions_mut().insert(Used(number())),
                    "wrong" => *response.status_mut() = StatusCode::UNAUTHORIZED,
                    "user" => _ = charges().take_for("logins", text, 1).await?,
                    "reserve" => _ = charges().reserve("tokens", number()).await?,
                    "stream" => {
                        let charges = charges();
                        *response.body_mut() =
                            Body::from_stream(stream::iter(0..number()).map(move |_| {
                                charges.record("tokens", 1).unwrap();
                                Ok::<_, Infallible>("x")
                            }));
                    }
                    _ => {}
                }
            }
            Ok::<Response, Refusal>(response)
        };
        let steady = stack.build().unwrap();
        let router = Router::new().route("/{steps}", axum::routing::any(handler));
        Self { router: router.layer(steady.clone()), steady, runs, gate }
    }

    fn request(&self, steps: &str, key: &str) -> Request<Body> {
        request("POST", &format!("/{steps}"), b"me", key)
    }

    async fn post(&self, steps: &str, key: &str) -> Reply {
        send(&self.router, self.request(steps, key)).await
    }

    async fn status(&self, steps: &str) -> u16 {
        self.post(steps, "").await.status
    }

    async fn read(&self, limit: &str) -> Standing {
        self.steady.rate_limit().meter(limit, "me").unwrap().read().await.unwrap()
    }

    /// Starts a request, and returns once its handler runs. Aborting the task is a hang-up.
    async fn start(&self, steps: &str, key: &str) -> tokio::task::JoinHandle<impl Sized + use<>> {
        let (runs, call) =
            (self.runs.load(SeqCst), self.router.clone().oneshot(self.request(steps, key)));
        let task = tokio::spawn(call);
        eventually("the handler runs", async || self.runs.load(SeqCst) > runs).await;
        task
    }
}

fn number(reply: &Reply, header: &str) -> u64 {
    reply.headers[header].to_str().unwrap().parse().unwrap()
}

fn settled(name: &str, quota: Quota, estimate: u64) -> Limit {
    let limit = Limit::new(name, quota).cost(move |_| estimate);
    limit.settle(|response| Some(response.extensions.get::<Used>()?.0))
}

async fn a_month_ends_on_the_billing_day(world: &mut World) {
    let month = Period::month_from(31).in_zone("America/New_York").unwrap();
    let api = world.api([Limit::new("month", Quota::per(6 << 32, month)).cost(|_| 3 << 32)]);
    // Midnight on 31 January and 28 February at -05, and on 31 March at -04.
    for end in [4_105_054_800, 4_107_474_000, 4_110_148_800] {
        assert_eq!([api.status("a").await, api.status("a").await], [200; 2]);
        let refused = api.post("a", "").await;
        assert_eq!((refused.status, number(&refused, "x-ratelimit-reset")), (429, end));
        world.pass(SECOND * (number(&refused, "retry-after") as u32 - 1)).await;
        assert_eq!(api.status("a").await, 429);
        world.pass(SECOND).await;
    }
}

async fn reading_or_a_refused_take_refills_no_plan(world: &mut World) {
    let limit = Limit::new("planned", Quota::per_second(3)).plan(|_| Some(Quota::new(5, 30 * DAY)));
    let api = world.api([limit]);
    for _ in 0..5 {
        assert_eq!(api.status("a").await, 200);
    }
    let meter = api.steady.rate_limit().meter("planned", "me").unwrap();
    meter.read().await.unwrap();
    meter.spend(0).await.unwrap();
    assert!(!meter.take(1).await.unwrap().fits);
    api.steady.rate_limit().usage("me").await.unwrap();
    world.pass(2 * SECOND).await;
    meter.read().await.unwrap();
    assert_eq!(api.status("a").await, 429);
}

async fn a_permit_lasts_as_long_as_work_whose_caller_has_left(world: &mut World) {
    let api = world.api([Limit::in_flight("jobs", 1)]);
    let first = api.start("wait", "job").await;
    first.abort();
    _ = first.await;
    for turn in 0..20 {
        assert_eq!(api.post("wait", &format!("job-{turn}")).await.status, 429);
    }
    api.gate.add_permits(1);
    eventually("the permit is back", async || api.read("jobs").await.used == 0).await;
    assert_eq!(api.runs.load(SeqCst), 1);
}

async fn a_permit_is_renewed_until_its_server_dies(world: &mut World) {
    // This server's own clock will stop, as if it had died.
    let own_clock = ManualClock::new();
    let limit = Limit::in_flight("leased", 1);
    let dying = Api::new(world.stack().clock(own_clock.clone()).limit(limit.clone()));
    let (other, _running) = (world.api([limit]), dying.start("wait", "").await);
    for _ in 0..8 {
        eventually("a renewal is due", async || {
            own_clock.next_wake().is_some_and(|it| it < 10 * SECOND)
        })
        .await;
        world.pass(10 * SECOND).await;
        own_clock.advance(10 * SECOND);
        eventually("it is renewed", async || other.read("leased").await.refill == 30 * SECOND)
            .await;
        assert_eq!((other.status("a").await, other.read("leased").await.used), (429, 1));
    }
    world.pass(30 * SECOND).await;
    assert_eq!(other.status("a").await, 200);
}

async fn a_debt_refuses_a_request_that_costs_nothing_beforehand(world: &mut World) {
    let api = world.api([settled("debt", Quota::per_minute(1000), 0)]);
    assert_eq!([api.status("used=5000").await, api.status("used=5000").await], [200, 429]);
    world.pass(60 * SECOND).await;
    assert_eq!(api.status("used=1").await, 200);
}

async fn a_replay_and_a_request_that_never_ran_cost_only_a_request(world: &mut World) {
    let hour = Quota::per_hour(10_000);
    let limits = [
        settled("estimated", hour, 500),
        Limit::new("items", hour).cost(|_| 7),
        Limit::new("calls", hour),
    ];
    let api = world.api(limits);
    // The first, its replay, another request under its key, and a malformed key.
    for (steps, key, status) in [
        ("used=20", "paid", 200),
        ("used=20", "paid", 200),
        ("used=9", "paid", 422),
        ("a", "\"", 400),
    ] {
        assert_eq!(api.post(steps, key).await.status, status);
    }
    let usage = api.steady.rate_limit().usage("me").await.unwrap();
    let used = Vec::from_iter(usage.limits().map(|(name, _, standing)| (name, standing.used)));
    assert_eq!(used, [("calls", 4), ("estimated", 20), ("items", 7)]);
}

async fn a_response_that_nobody_waited_for_is_settled_too(world: &mut World) {
    for (name, estimate) in [("under", 0), ("over", 500)] {
        let api = world.api([settled(name, Quota::per_hour(10_000), estimate)]);
        let lost = api.start("wait,used=20", name).await;
        lost.abort();
        _ = lost.await;
        api.gate.add_permits(1);
        api.steady.drain().await;
        assert_eq!(api.post("wait,used=20", name).await.headers["idempotency-status"], "replayed");
        assert_eq!(api.read(name).await.used, 20);
    }
}

async fn a_paid_result_can_be_fetched_once_the_quota_is_gone(world: &mut World) {
    let (last, pace) = (Quota::per(1, Period::MONTH), Quota::per_minute(3));
    let api =
        world.api([Limit::new("last", last), Limit::new("pace", pace), Limit::in_flight("one", 1)]);
    let first = api.start("wait", "lost").await;
    first.abort();
    _ = first.await;
    assert_eq!(api.post("wait", "lost").await.reason, Some(Reason::InProgress));
    api.gate.add_permits(1);
    api.steady.drain().await;
    // Neither a new key nor another request under the old one gets through, or counts.
    for (steps, key) in [("a", "new"), ("b", "lost"), ("a", "")] {
        let refused = api.post(steps, key).await;
        assert!(refused.status == 429 && number(&refused, "retry-after") > 60);
    }
    api.steady.drain().await;
    eventually("the refusals are refunded", async || api.read("pace").await.used == 1).await;
    for _ in 0..2 {
        assert_eq!(api.post("wait", "lost").await.status, 200);
    }
    assert_eq!(number(&api.post("wait", "lost").await, "retry-after"), 60);
    world.pass(60 * SECOND).await;
    let replay = api.post("wait", "lost").await;
    assert!(
        replay.headers.get("idempotency-status").is_some_and(|it| it == "replayed"),
        "{replay:?}"
    );
    assert_eq!((replay.headers.get("retry-after"), api.runs.load(SeqCst)), (None, 1));
}

async fn a_stream_pays_for_what_it_delivered(world: &mut World) {
    let api = world.api([Limit::new("tokens", Quota::per(1000, Period::MONTH)).metered()]);
    let reply = api.post("reserve=500,stream=20", "").await;
    assert_eq!(
        (number(&reply, "x-ratelimit-remaining"), api.read("tokens").await.used),
        (1000, 20)
    );

    let mut body = api
        .router
        .clone()
        .oneshot(api.request("reserve=900,stream=900", ""))
        .await
        .unwrap()
        .into_body();
    assert_eq!(api.status("reserve=100").await, 429);
    for _ in 0..5 {
        body.frame().await;
    }
    drop(body);
    api.steady.drain().await;
    assert_eq!(api.read("tokens").await.used, 25);

    for _ in 0..2 {
        assert_eq!(api.post("reserve=10,stream=2000", "stream").await.body.unwrap().len(), 2000);
        assert_eq!(api.read("tokens").await.used, 2025);
    }
    assert_eq!(api.status("a").await, 429);
}

async fn five_failures_lock_a_user_out_for_longer_each_time(world: &mut World) {
    let quarter = Duration::from_mins(15);
    let logins =
        Limit::new("logins", Quota::new(5, quarter).doubling_lockout(quarter, 3 * quarter))
            .per(Caller::named_by_handler())
            .settle(|response| Some(u64::from(response.status == 401)));
    let api = world.api([logins]);
    for lockout in [900, 1800, 2700, 2700] {
        for failure in 0..5 {
            world.pass(Duration::from_mins(3)).await;
            assert_eq!(
                [api.status("user=ada").await, api.status("user=ada,wrong").await],
                [200, 401],
                "{failure}"
            );
        }
        let refused = api.post("user=ada", "").await;
        assert_eq!((refused.status, number(&refused, "retry-after")), (429, lockout));
        assert_eq!(api.status("user=bob").await, 200);
        world.pass(SECOND * (lockout as u32 - 1)).await;
        assert_eq!(api.status("user=ada").await, 429);
    }
    api.steady.rate_limit().meter("logins", "ada").unwrap().reset().await.unwrap();
    assert_eq!(api.status("user=ada").await, 200);
}

async fn an_operator_reaches_a_caller_who_is_known_by_the_alternative(world: &mut World) {
    let account = Caller::from_fn(|request| {
        request.headers.get("x-api-key")?.to_str().ok().map(String::from)
    });
    let either = Caller::bearer().or(account.clone());
    let stack = world.stack().key_scope(either.clone());
    let api = Api::new(stack.limit(Limit::new("either", Quota::per_hour(10)).per(either)));
    let (limits, keys) = (api.steady.rate_limit(), api.steady.idempotency());
    let meter = limits.meter("either", "me").unwrap();
    assert!(meter.grant(1).await.is_err(), "nothing says yet which caller this is");
    api.post("a", "operator").await;
    assert_eq!(
        (meter.read().await.unwrap().used, meter.grant(5).await.unwrap().remaining),
        (1, 14)
    );
    assert!(keys.forget("me", "operator").await.unwrap());

    let mut impostor = api.request("a", "");
    impostor.headers_mut().insert("authorization", "Bearer me".parse().unwrap());
    send(&api.router, impostor).await;
    assert!(meter.reset().await.is_err());
    limits.meter("either", account.named("me")).unwrap().refund(1).await.unwrap();
    let bearer = limits.meter("either", Caller::bearer().named("me")).unwrap();
    assert_eq!(bearer.read().await.unwrap().used, 1);
    assert!(limits.meter("neither", "me").is_err());
    assert!(limits.meter(Limit::new("neither", Quota::per_hour(10)), "me").is_err());
}

async fn check(timed: Timed) {
    let world = &mut World { timed, clock: ManualClock::new() };
    world.clock.set_wall(UNIX_EPOCH + Duration::from_micros(START));
    a_month_ends_on_the_billing_day(world).await;
    reading_or_a_refused_take_refills_no_plan(world).await;
    a_permit_lasts_as_long_as_work_whose_caller_has_left(world).await;
    a_permit_is_renewed_until_its_server_dies(world).await;
    a_debt_refuses_a_request_that_costs_nothing_beforehand(world).await;
    a_replay_and_a_request_that_never_ran_cost_only_a_request(world).await;
    a_response_that_nobody_waited_for_is_settled_too(world).await;
    a_paid_result_can_be_fetched_once_the_quota_is_gone(world).await;
    a_stream_pays_for_what_it_delivered(world).await;
    five_failures_lock_a_user_out_for_longer_each_time(world).await;
    an_operator_reaches_a_caller_who_is_known_by_the_alternative(world).await;
}

#[tokio::test]
async fn memory_meters_a_paid_api() {
    check(Timed::memory()).await;
}

#[tokio::test]
async fn sqlite_meters_a_paid_api() {
    let folder = Folder::new();
    check(Timed::sqlite(&folder).await).await;
}

#[tokio::test]
async fn redis_meters_a_paid_api() {
    let redis = Redis::start("").await;
    check(Timed::redis(&redis).await).await;
}

#[tokio::test]
async fn postgres_meters_a_paid_api() {
    let postgres = Postgres::start().await;
    check(Timed::postgres(&postgres).await).await;
}
