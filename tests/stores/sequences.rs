//! The same seeded sequences give the same answers on every store, to the microsecond.
//!
//! The stores have no way to be told the time, so it is changed around them: a proxy edits the line
//! of each Redis script that reads the clock, and PostgreSQL finds another `clock_timestamp` first.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tower_steady::store::{
    Action, Change, Charge, Claim, Id, Key, MemoryStore, PostgresStore, RedisStore, SqliteStore,
    Standing,
};
use tower_steady::{ManualClock, Period, Quota, Store};

use crate::proxy::Proxy;
use crate::servers::{Folder, Postgres, Redis, pool};
use crate::{act, charge, saved};

/// In the year 2100, where nothing expires by the real clock, and with all 16 digits in use.
pub const START: u64 = 4_102_444_801_234_567;

enum Hands {
    Manual(ManualClock),
    Redis(redis::aio::MultiplexedConnection),
    Postgres(sqlx::PgPool),
}

/// A store whose clock is set by hand.
pub struct Timed {
    pub store: Arc<dyn Store>,
    hands: Hands,
    elapsed: i64,
}

impl Timed {
    pub fn memory() -> Self {
        let clock = ManualClock::new();
        clock.set_wall(std::time::UNIX_EPOCH + Duration::from_micros(START));
        let store = Arc::new(MemoryStore::builder().clock(clock.clone()).build().unwrap());
        Self { store, hands: Hands::Manual(clock), elapsed: 0 }
    }

    pub async fn sqlite(folder: &Folder) -> Self {
        let clock = ManualClock::new();
        clock.set_wall(std::time::UNIX_EPOCH + Duration::from_micros(START));
        let store = SqliteStore::builder(folder.path("steady.db")).clock(clock.clone()).open();
        Self { store: Arc::new(store.await.unwrap()), hands: Hands::Manual(clock), elapsed: 0 }
    }

    pub async fn redis(redis: &Redis) -> Self {
        redis.tell(&format!("SET now {START}")).await;
        let proxy = Proxy::to(redis.port).await;
        proxy.rewrite("time[1] * 1000000 + time[2]", "0 + call('GET', 'now')");
        let store = RedisStore::connect(("127.0.0.1", proxy.port)).await.unwrap();
        let hands = Hands::Redis(redis.connection().await.unwrap());
        Self { store: Arc::new(store), hands, elapsed: 0 }
    }

    pub async fn postgres(postgres: &Postgres) -> Self {
        let clock = format!(
            "CREATE SEQUENCE now START {START};
            CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql
            AS $$ SELECT timestamptz 'epoch' + last_value * interval '1 microsecond' FROM now $$;
            ALTER ROLE postgres SET search_path = public, pg_catalog"
        );
        postgres.ask(&clock).await;
        let pool = pool(postgres.port).await;
        let store = Arc::new(PostgresStore::connect(pool.clone()).await.unwrap());
        Self { store, hands: Hands::Postgres(pool), elapsed: 0 }
    }

    pub async fn advance(&mut self, micros: i64) {
        self.elapsed += micros;
        let now = START as i64 + self.elapsed;
        match &mut self.hands {
            _ if micros == 0 => {}
            Hands::Manual(clock) => clock.advance(Duration::from_micros(micros as u64)),
            Hands::Redis(it) => redis::cmd("SET").arg("now").arg(now).exec_async(it).await.unwrap(),
            Hands::Postgres(pool) => {
                sqlx::query("SELECT setval('now', $1)").bind(now).execute(&*pool).await.unwrap();
            }
        }
    }

    pub async fn charge(&self, charges: &[Charge]) -> Vec<Standing> {
        self.store.charge(charges).await.unwrap().to_vec()
    }
}

/// Asserts that the stores agree, and returns their answer.
async fn agree<T: PartialEq + std::fmt::Debug>(
    stores: &mut [Timed],
    pause: u64,
    context: impl std::fmt::Debug,
    ask: impl AsyncFn(&Timed) -> T,
) -> T {
    let answers = stores.iter_mut().map(async |store| {
        store.advance(pause as i64).await;
        ask(store).await
    });
    let mut answers = futures_util::future::join_all(answers).await;
    assert!(answers.iter().all(|answer| *answer == answers[0]), "{context:?}: {answers:#?}");
    answers.remove(0)
}

fn id(rng: &mut Rng) -> Id {
    Id(rng.u128(..))
}

fn quota(rng: &mut Rng, limit: u64, window: u64) -> Quota {
    let quota = Quota::new(rng.u64(..25), Duration::from_micros(rng.u64(window / 2..=window)));
    let lockout = Duration::from_micros(rng.u64(window / 2..=window));
    let period = *rng.choice(&[Period::HOUR, Period::DAY, Period::week_from(6)]).unwrap();
    match limit % 5 {
        0 => quota,
        1 => quota.fixed(),
        2 => quota.smooth(rng.u64(1..25)),
        3 => Quota::per(quota.units(), period.in_zone("Asia/Kolkata").unwrap()),
        _ => Quota::new(rng.u64(..6), quota.window())
            .doubling_lockout(lockout, lockout * rng.u32(1..6)),
    }
}

async fn windows(stores: &mut [Timed], seed: u64, changes_quotas: bool) {
    let rng = &mut Rng::with_seed(seed);
    let window = [2_000, 1_000_000, 60_000_000, 86_400_000_000][seed as usize % 4];
    let callers = [id(rng), id(rng)];
    let mut limits = Vec::from_iter((0..6).map(|limit| {
        let (caller, quota) = (callers[limit as usize / 3], quota(rng, limit, window));
        (Charge::new(caller, limit, quota, Action::Reset), Vec::new())
    }));
    let mut wait = 0u64;
    for step in 0..150 {
        let pauses =
            [0, 1, wait, wait.saturating_sub(1), rng.u64(..window / 10), rng.u64(..window)];
        let pause = if rng.u8(..3) > 0 { rng.u64(..window / 50) } else { pauses[rng.usize(..6)] };
        rng.shuffle(&mut limits);
        let chosen = &mut limits[..rng.usize(1..=6).min(rng.usize(1..=6))];
        for (charge, stamps) in &mut *chosen {
            if rng.u8(..15) == 0 && changes_quotas {
                charge.quota = quota(rng, charge.limit, window);
            }
            let cost = if rng.u8(..3) == 0 { rng.u64(..9) } else { 1 };
            let stamp = *rng.choice(stamps.iter().rev().take(6)).unwrap_or(&0);
            charge.action = match rng.u8(..70) {
                0 => Action::Reset,
                1..8 => Action::TakeAlways(cost),
                8..14 => Action::Shadow(cost),
                14..20 => Action::Spend(cost),
                20..32 => Action::Refund { cost, stamp },
                32..35 => Action::Renew { cost, stamp },
                35..38 => Action::Check(cost),
                38..40 => Action::Forgive(cost),
                40 => Action::Grant(cost),
                _ => Action::Take(cost),
            };
        }
        let charges = Vec::from_iter(chosen.iter().map(|(charge, _)| *charge));
        let standings =
            agree(stores, pause, (seed, step, &charges), async |it| it.charge(&charges).await)
                .await;
        wait = standings[0].reset.as_micros() as u64;
        for ((_, stamps), standing) in chosen.iter_mut().zip(standings) {
            stamps.extend(Some(standing.stamp).filter(|stamp| *stamp != 0));
        }
    }
}

async fn records(stores: &mut [Timed], seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let key = Key { caller: id(rng), id: id(rng) };
    let (lease, ttl) = (Duration::from_hours(3), Duration::from_hours(5));
    let claims = [true, false].map(|committed| {
        changed!(Claim::new(key, id(rng), rng.u64(..), lease, ttl), committed = committed)
    });
    for step in 0..400 {
        let (claim, pause, choice) =
            (claims[rng.usize(..2)], rng.u64(..3) * 1_800_000_000, rng.usize(..20));
        let changes = [
            Change::Renew,
            Change::Commit,
            Change::Abandon,
            Change::Release,
            Change::Finish(None),
            Change::Finish(saved(step * 150)),
        ];
        agree(stores, pause, (seed, step, choice), async |Timed { store, .. }| match choice {
            0 => (store.forget(&key).await.unwrap(), None),
            1..4 => (false, store.inspect(&key).await.unwrap()),
            4..8 => (false, store.claim(&claim).await.unwrap()),
            _ => (store.update(&claim, &changes[choice % 6]).await.unwrap(), None),
        })
        .await;
    }
}

#[tokio::test]
async fn all_four_stores_give_the_same_answers() {
    let (redis, postgres) = (Redis::start("").await, Postgres::start().await);
    let folder = Folder::new();
    let (sqlite, redis) = (Timed::sqlite(&folder).await, Timed::redis(&redis).await);
    let mut stores = [Timed::memory(), sqlite, redis, Timed::postgres(&postgres).await];
    for seed in 0..8 {
        windows(&mut stores, seed, true).await;
    }
    for seed in 0..3 {
        records(&mut stores, seed).await;
    }
}

#[tokio::test]
async fn a_success_lifts_its_lockout_after_an_old_failure_has_left() {
    let (redis, postgres) = (Redis::start("").await, Postgres::start().await);
    let folder = Folder::new();
    let (sqlite, redis) = (Timed::sqlite(&folder).await, Timed::redis(&redis).await);
    let mut stores = [Timed::memory(), sqlite, redis, Timed::postgres(&postgres).await];
    // In Redis these are logs of one part, of two, and of more.
    for units in [3, 20, 32, 33, 34, 65, 66, 79, 110] {
        let quota = Quota::per_minute(units).lockout(Duration::from_hours(1));
        let charge = changed!(charge(), quota = quota);
        let mut step = async |pause, action| {
            agree(&mut stores, pause, units, async |it| act(&it.store, charge, action).await).await
        };
        step(0, Action::Take(1)).await;
        for failure in 2..units {
            step(if failure == 2 { 30_000_000 } else { 1000 }, Action::Take(1)).await;
        }
        // The first failure has left by now.
        step(31_000_000, Action::Take(1)).await;
        let stamp = step(1, Action::Take(1)).await.stamp;
        assert!(step(0, Action::Check(1)).await.wait == Duration::from_hours(1));
        let lifted = step(0, Action::Refund { cost: 1, stamp }).await;
        assert_eq!((lifted.used, lifted.remaining), (units - 1, 1));
    }
}

/// The scripts do their own arithmetic, so they get more seeds. In a cluster the two callers of a
/// request are in different slots.
#[tokio::test]
async fn redis_decides_as_memory_does_even_across_slots() {
    let (redis, cluster) = (Redis::start("").await, Redis::cluster(1).await);
    let mut stores = [Timed::memory(), Timed::redis(&redis).await];
    for seed in 100..130 {
        windows(&mut stores, seed, true).await;
    }
    let mut stores = [Timed::memory(), Timed::redis(&cluster[0]).await];
    for seed in 200..208 {
        // A charge that is taken back has already fitted its window to a changed quota.
        windows(&mut stores, seed, false).await;
    }
}

#[tokio::test]
async fn a_long_log_turns_coarse_in_redis_as_in_memory() {
    let redis = Redis::start("").await;
    let mut stores = [Timed::memory(), Timed::redis(&redis).await];
    let (rng, mut stamps, mut charge) = (&mut Rng::with_seed(1), vec![0], charge());
    for step in 0..4000 {
        charge.quota = Quota::new(2500, Duration::from_secs(if step < 3800 { 60 } else { 20 }));
        charge.action = match rng.u8(..10) {
            0 => Action::Refund { cost: rng.u64(1..4), stamp: stamps[rng.usize(..stamps.len())] },
            1 => Action::Take(rng.u64(..400)),
            2 if step % 50 == 0 => Action::Forgive(rng.u64(..200)),
            _ => Action::TakeAlways(rng.u64(1..4)),
        };
        let pause = rng.u64(..50_000);
        stamps.push(
            agree(&mut stores, pause, step, async |it| it.charge(&[charge]).await).await[0].stamp,
        );
        if step == 2400 {
            let key = &redis.ask::<Vec<String>>("KEYS steady:*").await[0];
            assert!(redis.ask::<u32>(&format!("MEMORY USAGE {key} SAMPLES 0")).await < 20_000);
        }
    }
}

/// The script has a short way for a lone sliding limit, and cuts a log into parts.
#[tokio::test]
async fn a_steady_caller_and_its_refunds_are_exact_and_small_in_redis() {
    let redis = Redis::start("").await;
    let mut stores = [Timed::memory(), Timed::redis(&redis).await];
    let (rng, mut held) = (&mut Rng::with_seed(2), Vec::new());
    let mut charge = changed!(charge(), quota = Quota::per_minute(600));
    for step in 0..3500 {
        charge.action = match step < 1500 || held.is_empty() || rng.u8(..4) == 0 {
            true => Action::Take(1),
            // Runs of neighbours, so that whole parts empty.
            false => {
                Action::Refund { cost: 1, stamp: held.remove((step / 100 * 577) % held.len()) }
            }
        };
        let pause = if step < 1500 { rng.u64(50_000..150_000) } else { rng.u64(..3_000) };
        let answer = agree(&mut stores, pause, step, async |it| it.charge(&[charge]).await).await;
        held.extend(Some(answer[0].stamp).filter(|stamp| step > 900 && *stamp != 0));
        if step < 1500 && step % 100 == 99 {
            let key = &redis.ask::<Vec<String>>("KEYS steady:*").await[0];
            let size = redis.ask::<u32>(&format!("MEMORY USAGE {key} SAMPLES 0")).await;
            assert!(size <= 6 * 1024, "{size}");
        }
    }
}

#[tokio::test]
async fn a_store_whose_clock_steps_back_refills_nothing() {
    let (redis, postgres) = (Redis::start("").await, Postgres::start().await);
    for mut timed in [Timed::redis(&redis).await, Timed::postgres(&postgres).await] {
        let minute = Quota::per_minute(10);
        for quota in [minute, minute.fixed(), minute.smooth(10)] {
            let charge = changed!(charge(), quota = quota);
            for _ in 0..2 {
                timed.advance(1000).await;
                assert!(act(&timed.store, charge, Action::Take(5)).await.fits);
            }
            timed.advance(-30_000_000).await;
            let refused = act(&timed.store, charge, Action::Take(1)).await;
            assert!(!refused.fits && refused.wait <= Duration::from_secs(91), "{refused:?}");
            timed.advance(refused.wait.as_micros() as i64).await;
            assert!(act(&timed.store, charge, Action::Take(1)).await.fits);
        }
    }
}
