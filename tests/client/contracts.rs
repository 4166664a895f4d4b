//! A hundred workers against each example server for ten minutes, over a network of varying speed.

#[path = "../../examples/getqr"]
mod getqr {
    pub mod api;
    use crate::demo;
}

#[path = "../../examples/handelsregister"]
mod handelsregister {
    pub mod api;
    pub mod policy;
    use super::overrides;
    use crate::demo;
}

#[path = "../../examples/common/overrides.rs"]
mod overrides;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use http::{Request, header};
use parking_lot::Mutex;
use tower::{ServiceExt, service_fn};
use tower_steady::ClientStackBuilder;
use tower_steady::policy::{Code, PolicyFile};
use tower_steady::store::MemoryStore;
use tower_steady::{Body, Caller, Limit, ManualClock, Quota, Route, ServerStack};

use crate::declared::Remote;
use crate::demo::Demo;
use crate::support::*;

const QR_FILE: &str = include_str!("../../examples/getqr/policy.toml");
const COMPANY_FILE: &str = include_str!("../../examples/handelsregister/policy.toml");

/// A server whose wall clock is an hour and a fraction ahead of its clients'.
struct World {
    rig: Rig,
    wire: Wire,
    /// When each request arrived, and the status that it got.
    log: Arc<Mutex<Vec<(Duration, u16)>>>,
    effects: Arc<Mutex<usize>>,
}

#[derive(Clone)]
struct Ahead(ManualClock);

fn store_on(clock: &Ahead) -> MemoryStore {
    MemoryStore::builder().clock(clock.clone()).build().unwrap()
}

impl tower_steady::Clock for Ahead {
    fn now(&self) -> std::time::Instant {
        self.0.now()
    }

    fn wall(&self) -> SystemTime {
        self.0.wall() + millis(3_600_437)
    }

    fn sleep_until(
        &self,
        at: std::time::Instant,
    ) -> std::pin::Pin<Box<dyn Future<Output = ()> + Send>> {
        self.0.sleep_until(at)
    }
}

impl World {
    fn new(app: impl FnOnce(Ahead, Demo) -> Router) -> Self {
        use tower_steady::Clock;
        let (rig, log, effects) =
            (Rig::new(), Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(0)));
        let (clock, counter) = (Ahead(rig.clock.clone()), effects.clone());
        let demo = Demo {
            clock: Arc::new(clock.clone()),
            effect: Arc::new(move |_, _| *counter.lock() += 1),
        };
        let shared = (rig.clone(), log.clone(), app(clock.clone(), demo).with_state(()), clock);
        let rng = Arc::new(Mutex::new(fastrand::Rng::with_seed(11)));
        let wire = service_fn(move |mut request: Request<Body>| {
            let (rig, log, app, clock): (Rig, _, Router, _) = shared.clone();
            let [there, back] = [(); 2].map(|()| millis(rng.lock().u64(2..150)));
            request.extensions_mut().clear();
            let exchange = tokio::spawn(async move {
                rig.sleep(there).await;
                let arrived = rig.now();
                let Ok(mut response) = app.oneshot(request).await;
                response
                    .headers_mut()
                    .insert(header::DATE, httpdate::fmt_http_date(clock.wall()).parse().unwrap());
                log.lock().push((arrived, response.status().as_u16()));
                rig.sleep(back).await;
                response.map(Body::new)
            });
            async { Ok(exchange.await?) }
        });
        Self { rig, wire: Wire::new(wire), log, effects }
    }

    fn company() -> Self {
        Self::new(|clock, demo| {
            use handelsregister::{api, policy::policy};
            let ledger = api::Ledger::default();
            api::app(
                policy(&Default::default(), &ledger)
                    .unwrap()
                    .store(store_on(&clock))
                    .clock(clock)
                    .build()
                    .unwrap(),
                ledger,
                demo,
            )
        })
    }

    fn qr() -> Self {
        Self::new(|clock, demo| {
            getqr::api::app(
                QR_FILE
                    .parse::<PolicyFile>()
                    .unwrap()
                    .server(&Code::new())
                    .unwrap()
                    .store(store_on(&clock))
                    .clock(clock)
                    .build()
                    .unwrap(),
                demo,
            )
        })
    }

    /// Shares the workers among `stacks` and `requests`. `quota` is what one minute allows in all,
    /// and `refusals` is how many 429s are allowed in the first minute, and in each later one.
    async fn work(
        self,
        stacks: Vec<ClientStackBuilder>,
        requests: &[&str],
        quota: usize,
        refusals: [usize; 2],
    ) {
        let clients: Vec<_> = stacks
            .into_iter()
            .map(|stack| stack.build().unwrap().wrap(self.wire.clone()))
            .collect();
        for n in 0..100 {
            let client = clients[n % clients.len()].clone();
            let request = requests[n % requests.len()].replacen(' ', " /api/v1/", 1);
            tokio::spawn(async move {
                for id in 0..usize::MAX {
                    let request = request
                        .replace("{id}", &id.to_string())
                        .replace("{word}", &word(id * 100 + n))
                        + "\nauthorization: Bearer qr_acme.1";
                    client.send(ask(&request)).await.unwrap();
                }
            });
        }
        self.rig.run(self.rig.sleep(secs(600))).await;
        let (mut admitted, mut refused) = (0, [0; 11]);
        for (arrived, status) in self.log.lock().iter() {
            refused[arrived.as_secs() as usize / 60] += usize::from(*status == 429);
            admitted += usize::from(*status != 429);
        }
        println!(
            "{requests:?}: {admitted} of {} admitted, 429s by minute {:?}",
            quota * 10,
            &refused[..10]
        );
        let percent = if refusals == [0, 0] { 99 } else { 95 };
        assert!(admitted * 100 >= quota * 10 * percent, "only {admitted} were admitted");
        assert!(
            refused[0] <= refusals[0] && refused[1..].iter().all(|count| *count <= refusals[1]),
            "{refused:?}"
        );
    }
}

fn client_for(file: &str, rig: &Rig) -> ClientStackBuilder {
    let policy = file.parse::<PolicyFile>().unwrap().policy().unwrap();
    policy.client("/api/v1", None).unwrap().retry(|retry| retry.seed(1)).clock(rig.clock.clone())
}

fn company_client(rig: &Rig) -> ClientStackBuilder {
    client_for(COMPANY_FILE, rig)
}

fn qr_client(rig: &Rig) -> ClientStackBuilder {
    client_for(QR_FILE, rig)
}

const ORGANIZATION: &str = "GET fetch-organization";
const COMPANY: [&str; 4] =
    [ORGANIZATION, "GET fetch-person", "GET signals", "GET search-organizations"];
const QR: [&str; 3] = ["GET qrs", "POST qrs", "GET qrs/{id}/image"];

#[tokio::test(start_paused = true)]
async fn declared_fixed_windows_are_used_in_full_with_no_429() {
    let all = [&COMPANY[..], &["GET fetch-document?async=true"]].concat();
    for (requests, quota) in [
        (&[ORGANIZATION][..], 60),
        (&all, 180),
        (&["GET fetch-person\nx-demo-delay-ms: 20000"], 60),
        (&["GET fetch-document?async=true"], 5),
        (&["GET account/credits"], 30),
        (&["POST account/monitors"], 10),
        (&["POST account/webhook-endpoints/{id}/test"], 6),
    ] {
        let world = World::company();
        let stack = company_client(&world.rig);
        world.work(vec![stack], requests, quota, [0, 0]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_declared_sliding_window_is_used_in_full_with_no_429() {
    let world = World::qr();
    let stack = qr_client(&world.rig);
    world.work(vec![stack], &QR, 600, [0, 0]).await;
}

#[tokio::test(start_paused = true)]
async fn a_fleet_on_one_store_shares_one_quota() {
    for (world, client, request, quota) in [
        (World::qr(), qr_client as fn(&Rig) -> ClientStackBuilder, QR[0], 600),
        (World::company(), company_client, ORGANIZATION, 60),
    ] {
        let store =
            Arc::new(MemoryStore::builder().clock(world.rig.clock.clone()).build().unwrap());
        let fleet = (0..4)
            .map(|_| client(&world.rig).store(Remote(Some(store.clone()), world.rig.clone())))
            .collect();
        world.work(fleet, &[request], quota, [0, 0]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn learned_fixed_windows_cost_one_429_each() {
    for (requests, windows) in
        [(&COMPANY[..1], 1), (&COMPANY[2..], 1), (&COMPANY[..2], 2), (&COMPANY, 3)]
    {
        let world = World::company();
        let stack = world.rig.stack();
        world.work(vec![stack], requests, 60 * windows, [100, windows]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_learned_sliding_window_with_a_reset_costs_no_429() {
    for requests in [&QR[..1], &QR, &["GET qrs/{word}/image"]] {
        let world = World::qr();
        let stack = world.rig.stack();
        world.work(vec![stack], requests, 600, [0, 0]).await;
    }
}

#[tokio::test(start_paused = true)]
async fn two_equal_limits_under_the_default_headers_are_told_apart() {
    let world = World::new(|clock, _| {
        let limit = |name| [Limit::new(name, Quota::per_minute(200))];
        let stack = ServerStack::builder(Caller::bearer()).ignore_keys().rate_limit(|limits| {
            limits.route("/api/v1/a", limit("a")).route("/api/v1/b", limit("b"))
        });
        Router::new().fallback(async || ()).layer(stack.clock(clock).build().unwrap())
    });
    let stack = world.rig.stack();
    world.work(vec![stack], &["GET a", "GET b"], 400, [0, 0]).await;
}

#[tokio::test(start_paused = true)]
async fn a_paid_request_whose_answer_is_lost_is_replayed_and_charged_once() {
    for (world, request) in
        [(World::company(), "GET /api/v1/fetch-person"), (World::qr(), "POST /api/v1/qrs")]
    {
        let impatient = tower_steady::CallTimeout::new().attempt(secs(3));
        let client = world.rig.stack().keys(Route::any()).build().unwrap().wrap(world.wire.clone());
        let request =
            ask(&format!("{request}\nauthorization: Bearer qr_acme.1\nx-demo-delay-ms: 5000"));
        let outcome = world.rig.run(client.send(with(request, impatient))).await;
        assert!(
            status(&outcome) / 100 == 2
                && report(&outcome).is_replay()
                && report(&outcome).attempts() > 1
        );
        assert_eq!(*world.effects.lock(), 1);
    }
}
