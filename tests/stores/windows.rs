//! Windows as they are stored: their forms, their size, and what damage to one does.

use std::fmt::Write;
use std::time::Duration;

use fastrand::Rng;
use tower_steady::rate_limit::Outage;
use tower_steady::store::{Action, Charge, Id, Window};
use tower_steady::{Limit, Period, Quota};

use crate::app::{App, stack};
use crate::formats::{dump, load};
use crate::sequences::{START, Timed};
use crate::servers::{Postgres, Redis};
use crate::{HOUR, act, charge};

const REDIS: &str = include_str!("v2/redis-windows.txt");
const BYTES: &str = include_str!("v2/windows.txt");

/// A long log, a month with a grant, a lockout, and a long fixed window.
fn kinds() -> [Charge; 4] {
    let quotas = [
        Quota::per_hour(1 << 40),
        Quota::per(1 << 40, Period::MONTH),
        Quota::per_hour(70).doubling_lockout(HOUR, 4 * HOUR),
        Quota::per_day(1 << 40).fixed(),
    ];
    quotas.map(|quota| Charge::new(Id(1), 16, quota, Action::Reset))
}

/// The actions of the fixtures, a second apart.
fn history(kind: usize) -> impl Iterator<Item = Action> {
    let cost = move |step| if kind != 2 && step % 9 == 0 { 5 << 32 } else { 1 };
    let grant = (kind == 1).then_some(Action::Grant(7));
    (0..100).map(move |step| Action::Spend(cost(step))).chain(grant)
}

fn played(kind: usize) -> Window {
    let mut window = Window::default();
    for (second, action) in history(kind).enumerate() {
        window.apply(&kinds()[kind].quota, action, true, START + second as u64 * 1_000_000);
    }
    window
}

const LATER: u64 = 200_000_000;

#[test]
fn each_kind_of_window_keeps_its_bytes() {
    let hex =
        |bytes: Vec<u8>| bytes.iter().fold(String::new(), |text, it| text + &format!("{it:02x}"));
    let written: String = (0..4).map(|kind| hex(played(kind).to_bytes()) + "\n").collect();
    assert!(written == BYTES, "it wrote:\n{written}");
    for (kind, line) in BYTES.lines().enumerate() {
        let byte = |at| u8::from_str_radix(&line[at * 2..][..2], 16).unwrap();
        let read = Window::from_bytes(&Vec::from_iter((0..line.len() / 2).map(byte))).unwrap();
        let take =
            |mut it: Window| it.apply(&kinds()[kind].quota, Action::Take(1), true, START + LATER);
        assert_eq!(take(read), take(played(kind)));
    }
}

#[tokio::test]
async fn each_kind_of_window_keeps_its_form_in_redis() {
    let redis = Redis::start("").await;
    for (kind, charge) in kinds().into_iter().enumerate() {
        let mut timed = Timed::redis(&redis).await;
        for action in history(kind) {
            act(&timed.store, charge, action).await;
            timed.advance(1_000_000).await;
        }
    }
    let written = dump(&redis).await;
    assert!(written == REDIS, "it wrote:\n{written}");

    redis.tell("FLUSHALL").await;
    load(&redis, REDIS).await;
    let mut timed = Timed::redis(&redis).await;
    timed.advance(LATER as i64).await;
    for (kind, charge) in kinds().into_iter().enumerate() {
        let expected = played(kind).apply(&charge.quota, Action::Take(1), true, START + LATER);
        assert_eq!(act(&timed.store, charge, Action::Take(1)).await, expected);
    }
}

#[tokio::test]
async fn a_long_log_of_version_1_opens_whole_in_redis() {
    let (redis, charge) =
        (Redis::start("").await, changed!(charge(), quota = Quota::per_minute(600)));
    let mut timed = Timed::redis(&redis).await;
    act(&timed.store, charge, Action::Take(1)).await;
    let key = &redis.ask::<Vec<String>>("KEYS steady:*").await[0];
    // One hit every 100 ms, each followed by the sums of the list up to it.
    let mut commands = format!("DEL {key}\n");
    for length in 1..=600 {
        let numbers = [START + length * 100_000, 1, length, START + 100_000];
        let numbers: String = numbers.map(|it| format!("{:016x}", (it as f64).to_bits())).concat();
        writeln!(commands, "RPUSH {key} 0x01{numbers}{length:08x}{:024x}", 0).unwrap();
    }
    load(&redis, &commands).await;
    assert_eq!(act(&timed.store, charge, Action::Take(250)).await.wait, Duration::from_secs(25));
    for left in 1..=600 {
        timed.advance(100_000).await;
        assert_eq!(act(&timed.store, charge, Action::Spend(0)).await.remaining, left);
    }
}

#[tokio::test]
async fn no_damage_to_a_window_in_redis_reaches_another_caller() {
    let (redis, rng) = (Redis::start("").await, &mut Rng::with_seed(1));
    let mut timed = Timed::redis(&redis).await;
    let others = include_str!("v1/redis.txt").lines().filter(|line| line.contains(":w:"));
    let others = Vec::from_iter(others.map(|line| line.rsplit(' ').next().unwrap()));
    let smooth = changed!(kinds()[0], quota = Quota::per_hour(9).smooth(9));
    act(&timed.store, smooth, Action::Take(1)).await;
    let sound = dump(&redis).await + REDIS;
    timed.advance(3_650_000_000).await;
    let mut refused = 0;
    for round in 0..150 {
        let mut lines = Vec::from_iter(sound.lines().map(String::from));
        for line in &mut lines {
            let start = line.rfind("0x").unwrap() + 2;
            let at = start + 2 * rng.usize(..(line.len() - start) / 2).min(rng.usize(..60));
            match rng.u8(..6) {
                0 => line.truncate(at),
                1 => line.replace_range(start - 2.., rng.choice(&others).unwrap()),
                2..5 => line.replace_range(at..at + 2, &format!("{:02x}", rng.u8(..))),
                _ => {}
            }
        }
        let keys: Vec<String> = redis.ask("KEYS steady:*").await;
        lines.insert(0, format!("DEL {}", keys.join(" ")));
        load(&redis, &lines.join("\n")).await;
        let actions =
            [Action::Take(1 << 39), Action::Forgive(50), Action::Spend(1), Action::Grant(1)];
        for damaged in kinds().into_iter().chain([smooth]) {
            let requests = [changed!(damaged, action = actions[round % 4]), charge()];
            let verdicts =
                futures_util::future::join_all(requests.map(|it| timed.store.charge(&[it]))).await;
            assert!(
                verdicts[0].as_ref().err().is_none_or(|it| !it.is_outage()),
                "{round}: {verdicts:?}"
            );
            assert_eq!(verdicts[1].as_ref().unwrap()[0].remaining, 99);
            refused += usize::from(verdicts[0].is_err());
            assert_eq!(act(&timed.store, damaged, Action::Reset).await.used, 0);
        }
    }
    assert!(refused > 50, "{refused}");
}

#[tokio::test]
async fn a_damaged_window_leaves_the_limiter_on_its_store() {
    let (redis, postgres) = (Redis::start("").await, Postgres::start().await);
    for (timed, is_redis) in
        [(Timed::redis(&redis).await, true), (Timed::postgres(&postgres).await, false)]
    {
        let limit = Limit::new("api", Quota::per_minute(9)).outage(Outage::Closed);
        let app = App::new(stack(timed.store).limit(limit));
        app.get("unlucky").await;
        if is_redis {
            redis
                .tell(&format!(
                    "LSET {} 0 junk",
                    redis.ask::<Vec<String>>("KEYS steady:*").await[0]
                ))
                .await;
        } else {
            postgres.ask("UPDATE tower_steady_windows SET state = 'junk'").await;
        }
        for _ in 0..3 {
            assert_eq!(
                [app.get("unlucky").await.status, app.get("other").await.status],
                [503, 200]
            );
        }
    }
}

#[tokio::test]
async fn a_request_in_a_full_window_adds_under_a_kilobyte_to_the_postgres_log() {
    const CALLERS: u128 = 20;
    let (postgres, rng) = (Postgres::start().await, &mut Rng::with_seed(1));
    let (mut timed, quota) = (Timed::postgres(&postgres).await, Quota::per_minute(620));
    let charges =
        Vec::from_iter((0..CALLERS).map(|it| changed!(charge(), caller = Id(it), quota = quota)));
    let position = async || -> f64 {
        postgres.ask("SELECT (pg_current_wal_insert_lsn() - '0/0')::text").await[0].parse().unwrap()
    };
    for _ in 0..620 {
        timed.advance(rng.i64(50_000..150_000)).await;
        timed.charge(&charges).await;
    }
    let start = position().await;
    for _ in 0..80 {
        timed.advance(rng.i64(50_000..150_000)).await;
        for charge in &charges {
            assert!(timed.charge(&[*charge]).await[0].used > 570);
        }
    }
    let bytes = (position().await - start) / (80.0 * CALLERS as f64);
    assert!(bytes < 1000.0, "{bytes}");
}
