//! The stored formats. The files in `v1/` and `v2/` never change: what a release has written
//! must stay readable. They also pin the digests of callers and keys, the hash of a limit's name,
//! the fingerprint, and the bytes of a window and of a response.

use std::fmt::Write;

use tower_steady::store::{Action, Charge};
use tower_steady::{Limit, Quota, Reason, Store};

use crate::app::{App, stack};
use crate::sequences::Timed;
use crate::servers::{Folder, Postgres, Redis};
use crate::{act, charge, sqlite};

const REDIS: &str = include_str!("v1/redis.txt");
const POSTGRES: &str = include_str!("v1/postgres.sql");
const POSTGRES_SCHEMA: &str = include_str!("v1/postgres-schema.sql");
const REDIS_2: &str = include_str!("v2/redis.txt");
const SQLITE: &str = include_str!("v2/sqlite.sql");

fn app(timed: &Timed, name: &str, quota: Quota) -> App {
    App::new(stack(timed.store.clone()).limit(Limit::new(name, quota)))
}

const LIMITS: [(&str, Quota); 3] = [
    ("sliding", Quota::per_minute(7)),
    ("fixed", Quota::per_minute(7).fixed()),
    ("smooth", Quota::per_minute(7).smooth(7)),
];

/// Two requests in each limit, and one record.
async fn write(timed: &mut Timed) {
    for _ in 0..2 {
        timed.advance(1_000_001).await;
        for (name, quota) in LIMITS {
            assert_eq!(
                app(timed, name, quota).post("/same?b=2&a=1", "ada", "k1").await.status,
                200
            );
        }
    }
}

async fn read(timed: &mut Timed) {
    timed.advance(3_000_000).await;
    for (name, quota) in LIMITS {
        let app = app(timed, name, quota);
        let reply = app.post("/same?b=2&a=1", "ada", "k1").await;
        assert_eq!((reply.status, reply.body.unwrap(), app.runs()), (200, "hello".into(), 0));
        assert_eq!(reply.headers["x-answer"], "42");
        assert_eq!(reply.headers["x-ratelimit-remaining"], "4", "{name}");
    }
}

async fn expect_an_error_and_no_run(timed: &Timed, damage: &str) {
    let app = App::new(stack(timed.store.clone()));
    let reply = app.post("/same?b=2&a=1", "ada", "k1").await;
    assert_eq!((reply.reason, app.runs()), (Some(Reason::StoreUnavailable), 0), "{damage}");
}

/// `damaged` shares a batch with another caller's request.
async fn expect_one_failure(timed: &Timed, damaged: Charge) {
    let requests = [damaged, damaged, damaged, charge()].map(|it| timed.store.charge(&[it]));
    let verdicts = futures_util::future::join_all(requests).await;
    assert_eq!(Vec::from_iter(verdicts.iter().map(Result::is_ok)), [false, false, false, true]);
}

/// The commands that would make the same keys, with strings in hexadecimal and the token zeroed.
pub async fn dump(redis: &Redis) -> String {
    let hex =
        |bytes: Vec<u8>| bytes.iter().fold("0x".to_owned(), |text, it| text + &format!("{it:02x}"));
    let (mut keys, mut text) = (redis.ask::<Vec<String>>("KEYS steady:*").await, String::new());
    keys.sort();
    for key in keys {
        if key.contains(":w:") {
            for entry in redis.ask::<Vec<Vec<u8>>>(&format!("LRANGE {key} 0 -1")).await {
                writeln!(text, "RPUSH {key} {}", hex(entry)).unwrap();
            }
        } else {
            let mut value: Vec<u8> = redis.ask(&format!("GET {key}")).await;
            if key.contains(":r:") {
                value[2..10].fill(0);
            }
            writeln!(text, "SET {key} {}", hex(value)).unwrap();
        }
    }
    text
}

pub async fn load(redis: &Redis, commands: &str) {
    let bytes = |word: &str| match word.strip_prefix("0x") {
        Some(hex) => Vec::from_iter(
            (0..hex.len() / 2).map(|at| u8::from_str_radix(&hex[at * 2..][..2], 16).unwrap()),
        ),
        None => word.into(),
    };
    for line in commands.lines() {
        let words: Vec<Vec<u8>> = line.split(' ').map(bytes).collect();
        redis.send::<()>(redis::Cmd::new().arg(words)).await.unwrap();
    }
}

#[tokio::test]
async fn redis_reads_both_versions_and_refuses_what_it_cannot_read() {
    let redis = Redis::start("").await;
    write(&mut Timed::redis(&redis).await).await;
    let written = dump(&redis).await;
    assert!(written == REDIS_2, "it wrote:\n{written}");

    redis.tell("FLUSHALL").await;
    load(&redis, REDIS_2).await;
    let mut timed = Timed::redis(&redis).await;
    read(&mut timed).await;
    let record = REDIS_2.lines().find(|line| line.starts_with("SET")).unwrap();
    for damage in [
        record.replace("0x0202", "0x0302"),
        record.replace("0x0202", "0x0203"),
        record[..180].into(),
        record[..140].into(),
    ] {
        load(&redis, &damage).await;
        expect_an_error_and_no_run(&timed, &damage).await;
    }

    redis.tell("FLUSHALL").await;
    load(&redis, REDIS).await;
    let mut timed = Timed::redis(&redis).await;
    read(&mut timed).await;

    let key = &redis.ask::<Vec<String>>("KEYS *:r:*").await[0];
    for damage in [
        REDIS.replace("state 0x01", "state 0x02"),
        REDIS.replace("head 0x01", "head 0x02"),
        format!("{REDIS}HSET {key} state 0x0103"),
        format!("{REDIS}HDEL {key} state"),
        format!("{REDIS}HDEL {key} body"),
        format!("SET {key} text"),
    ] {
        load(&redis, &damage).await;
        expect_an_error_and_no_run(&timed, &damage).await;
    }

    let damaged = changed!(charge(), limit = 0xbad);
    act(&timed.store, damaged, Action::Take(1)).await;
    let key = &redis.ask::<Vec<String>>("KEYS *0000bad").await[0];
    for damage in [format!("LSET {key} 0 0x03{}", "00".repeat(48)), format!("SET {key} text")] {
        load(&redis, &damage).await;
        expect_one_failure(&timed, damaged).await;
    }
}

#[tokio::test]
async fn postgres_writes_and_reads_version_1_and_refuses_what_it_cannot_read() {
    let postgres = Postgres::start().await;
    write(&mut Timed::postgres(&postgres).await).await;
    let dump = "SET timezone = 'UTC'; UPDATE tower_steady_records SET token = 0;
        SELECT format('INSERT INTO tower_steady_windows VALUES (%L, %L, %L);', id, state, expires)
        FROM tower_steady_windows ORDER BY id;
        SELECT format('INSERT INTO tower_steady_records VALUES (%L, %L, %L, %L, %L, %L, %L, %L, %L, %L, %L);',
            caller, id, version, phase, token, fingerprint, lease_ends, expires, size, head, body)
        FROM tower_steady_records";
    let written = postgres.ask(dump).await.join("\n") + "\n";
    assert!(written == POSTGRES, "it wrote:\n{written}");

    let drop_all = "DROP SCHEMA public CASCADE; CREATE SCHEMA public";
    postgres.ask(&format!("{drop_all}; {POSTGRES_SCHEMA} {POSTGRES}")).await;
    let mut timed = Timed::postgres(&postgres).await;
    read(&mut timed).await;
    assert_eq!(
        postgres.ask("SELECT part || ' ' || bytes FROM tower_steady_shares").await,
        ["0 587"]
    );

    let restore =
        format!("DELETE FROM tower_steady_windows; DELETE FROM tower_steady_records; {POSTGRES}");

    for damage in
        ["version = 2", "phase = 'other'", "fingerprint = 'short'", "body = NULL", r"head = '\x02'"]
    {
        postgres.ask(&format!("{restore} UPDATE tower_steady_records SET {damage}")).await;
        expect_an_error_and_no_run(&timed, damage).await;
    }

    let damaged = charge();
    act(&timed.store, damaged, Action::Take(1)).await;
    postgres.ask("UPDATE tower_steady_windows SET state = set_byte(state, 0, 3)").await;
    expect_one_failure(&timed, damaged).await;
}

#[tokio::test]
async fn sqlite_writes_and_reads_its_format_and_refuses_what_it_cannot_read() {
    let folder = Folder::new();
    write(&mut Timed::sqlite(&folder).await).await;
    let [records, windows] = ["steady.db", "steady.db-limits"].map(|name| folder.path(name));
    let dump =
        "SELECT format('INSERT INTO tower_steady_records VALUES (%s, x''%s'', %d, %d, %s, %s);',
        quote(key), hex(substr(state, 1, 2)) || hex(zeroblob(8)) || hex(substr(state, 11)),
        expires, size, quote(head), quote(body)) FROM tower_steady_records";
    let mut written = sqlite::ask(&records, dump).await;
    let dump = "SELECT format('INSERT INTO tower_steady_windows VALUES (%s, %d, %s);',
        quote(id), expires, quote(state)) FROM tower_steady_windows ORDER BY id";
    written.extend(sqlite::ask(&windows, dump).await);
    assert!(written == Vec::from_iter(SQLITE.lines()), "it wrote:\n{}", written.join("\n"));

    let (record, counts) = SQLITE.split_once('\n').unwrap();
    let restore = format!("DELETE FROM tower_steady_records; {record}");
    sqlite::ask(&records, &restore).await;
    sqlite::ask(&windows, &format!("DELETE FROM tower_steady_windows; {counts}")).await;
    let mut timed = Timed::sqlite(&folder).await;
    read(&mut timed).await;

    for damage in ["state = x'02'", "state = zeroblob(42)", "body = NULL", "head = x'02'"] {
        sqlite::ask(&records, &format!("{restore} UPDATE tower_steady_records SET {damage}")).await;
        expect_an_error_and_no_run(&timed, damage).await;
    }

    let damaged = charge();
    act(&timed.store, damaged, Action::Take(1)).await;
    sqlite::ask(&windows, "UPDATE tower_steady_windows SET state = x'03'").await;
    expect_one_failure(&timed, damaged).await;
    act(&timed.store, damaged, Action::Reset).await;
    assert_eq!(act(&timed.store, damaged, Action::Take(1)).await.remaining, 99);
}

#[tokio::test]
async fn a_damaged_window_takes_only_its_caller_off_the_store() {
    let redis = Redis::start("").await;
    let timed = Timed::redis(&redis).await;
    let [one, other] = [0, 1].map(|_| app(&timed, "api", Quota::per_hour(2)));
    one.get("damaged").await;
    let key = &redis.ask::<Vec<String>>("KEYS *:w:*").await[0];
    redis.tell(&format!("SET {key} text")).await;
    assert_eq!([one.get("damaged").await.status, one.get("damaged").await.status], [200, 429]);
    let statuses = [other.get("whole").await, other.get("whole").await, one.get("whole").await];
    assert_eq!(statuses.map(|reply| reply.status), [200, 200, 429]);
}
