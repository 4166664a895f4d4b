//! One Redis server and its settings.

use futures_util::future::join_all;
use tower_steady::store::{Action, Change, Key, Progress, RedisStore};
use tower_steady::{Quota, Store};

use crate::proxy::Proxy;
use crate::sequences::Timed;
use crate::servers::{Folder, Redis, free_port};
use crate::{act, charge, claim, eventually, logged, new_id, saved};

/// How many commands of this name the server has run, in scripts too.
async fn calls(redis: &Redis, command: &str) -> u32 {
    let stats: String = redis.ask("INFO commandstats").await;
    let count = stats.split(&format!("cmdstat_{command}:calls=")).nth(1);
    count.map_or(0, |rest| rest.split(',').next().unwrap().parse().unwrap())
}

#[tokio::test]
async fn concurrent_decisions_share_calls_and_stay_exact() {
    let redis = Redis::start("").await;
    let (store, everyone) = (redis.store().await, changed!(charge(), action = Action::Take(3)));
    let own = [charge(), charge()];
    let requests = (0..1000).map(|turn| store.charge(&[own[turn % 2], everyone]));
    let admitted = join_all(requests).await.into_iter().map(Result::unwrap).filter(|it| it[1].fits);
    let mut left = Vec::from_iter(admitted.map(|it| it[1].remaining));
    left.sort_unstable();
    assert_eq!(left, Vec::from_iter((1..100).step_by(3)));
    assert!(calls(&redis, "time").await < 20 && calls(&redis, "lindex").await < 100);
    let own = store.charge(&own.map(|it| changed!(it, action = Action::Spend(0)))).await.unwrap();
    assert_eq!(own[0].remaining + own[1].remaining, 200 - 33);
}

#[tokio::test]
async fn a_decision_reads_no_more_of_a_long_log_than_of_a_short_one() {
    let redis = Redis::start("").await;
    let mut timed = Timed::redis(&redis).await;
    let hammering = changed!(charge(), quota = Quota::per_hour(20));
    let mut reads = Vec::new();
    for _ in 0..10 {
        redis.tell("CONFIG RESETSTAT").await;
        for _ in 0..100 {
            timed.advance(1000).await;
            act(&timed.store, hammering, Action::TakeAlways(1)).await;
        }
        reads.push(calls(&redis, "lindex").await);
    }
    assert!(reads.iter().all(|reads| *reads <= 300), "{reads:?}");
}

#[tokio::test]
async fn a_flush_of_scripts_or_an_idle_hang_up_fails_nothing() {
    let redis = Redis::start("").await;
    let (store, charge) = (redis.store().await, charge());
    for (trouble, left) in [("PING", 99), ("SCRIPT FLUSH", 98), ("CLIENT KILL TYPE normal", 97)] {
        redis.tell(trouble).await;
        // Time for the hang-up to arrive.
        redis.tell("PING").await;
        assert_eq!(act(&store, charge, Action::Take(1)).await.remaining, left);
        assert_eq!(store.claim(&claim()).await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_server_that_is_read_only_or_out_of_memory_for_a_while_is_used_again() {
    let (redis, primary) =
        (Redis::start("").await, Redis::start("repl-diskless-sync-delay 600").await);
    let (store, charge, running) = (redis.store().await, charge(), claim());
    store.claim(&running).await.unwrap();

    redis.tell(&format!("REPLICAOF 127.0.0.1 {}", primary.port)).await;
    assert!(store.charge(&[charge]).await.is_err() && store.claim(&claim()).await.is_err());
    redis.tell("REPLICAOF NO ONE").await;
    assert_eq!(act(&store, charge, Action::Take(1)).await.remaining, 99);

    redis.tell("CONFIG SET maxmemory 1").await;
    assert!(store.charge(&[charge]).await.is_err());
    assert!(store.claim(&claim()).await.unwrap_err().is_full());
    for change in [Change::Renew, Change::Finish(saved(10))] {
        assert!(store.update(&running, &change).await.unwrap());
    }
    assert_eq!(store.inspect(&running.key).await.unwrap().unwrap().progress, Progress::Done(None));
    redis.tell("CONFIG SET maxmemory 0").await;
    assert_eq!(act(&store, charge, Action::Take(1)).await.remaining, 98);
    assert_eq!(store.claim(&claim()).await.unwrap(), None);
}

#[tokio::test]
async fn by_default_one_caller_gets_a_quarter_of_the_memory() {
    let redis = Redis::start("maxmemory 16mb").await;
    let (store, caller, mut held) = (redis.store().await, new_id(), 0);
    let next = || changed!(claim(), key = Key { caller, id: new_id() });
    while let claim = next()
        && store.claim(&claim).await.is_ok()
    {
        store.update(&claim, &Change::Finish(saved(1 << 20))).await.unwrap();
        held += 1;
    }
    assert_eq!((held, store.claim(&claim()).await.unwrap()), (4, None));
}

#[tokio::test]
async fn a_server_that_is_filling_up_is_warned_of_before_it_refuses() {
    let (redis, log) = (Redis::start("maxmemory 16mb").await, logged());
    let store = redis.store().await;
    while !log().contains("60% of its `maxmemory`") {
        let claim = claim();
        assert_eq!(store.claim(&claim).await.unwrap(), None);
        store.update(&claim, &Change::Finish(saved(1 << 18))).await.unwrap();
    }
    assert_eq!(store.claim(&claim()).await.unwrap(), None);
}

#[tokio::test]
async fn a_server_that_evicts_is_refused_for_keys() {
    let settings = "maxmemory-policy volatile-lru\nrename-command CONFIG HIDDEN";
    let redis = Redis::start(settings).await;
    let error = RedisStore::connect(redis.url()).await.unwrap_err().to_string();
    assert!(["maxmemory-policy", "volatile-lru", "noeviction"].iter().all(|it| error.contains(it)));

    let store = RedisStore::builder(redis.url()).limits_only().connect().await.unwrap();
    assert!(act(&store, charge(), Action::Take(1)).await.fits);
    assert_eq!(store.claim(&claim()).await.unwrap_err().to_string(), error);
    redis.tell("HIDDEN SET maxmemory-policy noeviction").await;
    assert_eq!(store.claim(&claim()).await.unwrap(), None);
    redis.tell("HIDDEN SET maxmemory-policy allkeys-lru").await;
    eventually("the change is noticed", async || store.claim(&claim()).await.is_err()).await;
}

#[tokio::test]
async fn keys_go_when_their_time_is_up() {
    let redis = Redis::start("").await;
    let (store, brief) = (redis.store().await, std::time::Duration::from_millis(200));
    let quota = Quota::new(5, brief);
    for quota in [quota, quota.fixed(), quota.smooth(5)] {
        act(&store, changed!(charge(), quota = quota), Action::Take(1)).await;
    }
    store.claim(&changed!(claim(), lease = brief, ttl = brief)).await.unwrap();
    eventually("Redis is empty", async || redis.ask::<Vec<String>>("KEYS *").await.is_empty())
        .await;
}

#[tokio::test]
async fn prefixes_keep_applications_apart_and_wrong_settings_are_named() {
    let (redis, charge) = (Redis::start("").await, charge());
    let builder = || RedisStore::builder(redis.url());
    for prefix in ["shop:", "blog:"] {
        let store = builder().prefix(prefix).connect().await.unwrap();
        assert_eq!(act(&store, charge, Action::Take(1)).await.remaining, 99);
        assert_eq!(redis.ask::<Vec<String>>(&format!("KEYS {prefix}*")).await.len(), 1);
    }
    for (setting, builder) in [
        ("prefix", builder().prefix("{}")),
        ("max_caller_bytes", builder().max_caller_bytes(0)),
        ("node", builder().node(redis.url())),
    ] {
        assert!(builder.connect().await.unwrap_err().to_string().contains(setting));
    }
}

#[tokio::test]
async fn a_password_is_used_and_never_shown() {
    let redis = Redis::start("requirepass hunter2").await;
    let url = |password, port| format!("redis://:{password}@127.0.0.1:{port}");
    let builder = RedisStore::builder(url("hunter2", redis.port));
    let mut shown = format!("{builder:?}");
    let store = builder.connect().await.unwrap();
    assert!(act(&store, charge(), Action::Take(1)).await.fits);
    shown += &format!("{store:?}");
    let malformed =
        [url("hunter2", redis.port) + "/x", url("hunter2", redis.port).replace("redis", "reds")];
    for url in [url("hunter3", redis.port), url("hunter2", free_port()), redis.url()]
        .iter()
        .chain(&malformed)
    {
        let error = RedisStore::connect(&**url).await.unwrap_err();
        shown += &format!("{error} {error:?}");
    }
    assert!(!shown.contains("hunter"), "{shown}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_user_with_the_documented_rights_can_do_everything() {
    let rights = "+@read +@write +@scripting +@connection +time +info";
    let redis = Redis::start(&format!("user shop on >secret ~steady:* {rights}")).await;
    let url = redis.url().replace("//", "//shop:secret@") + "/2";
    tower_steady::store::conformance::check(RedisStore::connect(url).await.unwrap()).await;
}

#[tokio::test]
async fn tls_works_with_a_trusted_certificate_only() {
    let (folder, port) = (Folder::new(), free_port());
    let (cert, key) = folder.certificate("IP:127.0.0.1");
    let settings = format!(
        "tls-port {port}\ntls-cert-file {cert:?}\ntls-key-file {key:?}\ntls-auth-clients no"
    );
    let (_redis, url) = (Redis::start(&settings).await, format!("rediss://127.0.0.1:{port}"));

    assert!(RedisStore::connect(&*url).await.is_err());
    let trusted = redis::TlsCertificates { client_tls: None, root_cert: std::fs::read(cert).ok() };
    let client = redis::Client::build_with_tls(url, trusted).unwrap();
    let store = RedisStore::connect(client.get_connection_info().clone()).await.unwrap();
    assert_eq!(act(&store, charge(), Action::Take(1)).await.remaining, 99);
    assert_eq!(store.claim(&claim()).await.unwrap(), None);
}

#[tokio::test]
async fn a_server_that_hides_its_eviction_policy_is_not_trusted_unasked() {
    let (without_info, redis) =
        (Redis::start("rename-command INFO \"\"").await, Redis::start("").await);
    let without_policy = Proxy::to(redis.port).await;
    without_policy.rewrite("'INFO', 'memory'", "'INFO', 'cpu'");
    for port in [without_info.port, without_policy.port] {
        let builder = || RedisStore::builder(("127.0.0.1", port));
        let error = builder().connect().await.unwrap_err().to_string();
        assert!(error.contains("assume_no_eviction"), "{error}");
        let store = builder().limits_only().connect().await.unwrap();
        assert!(store.claim(&claim()).await.is_err());
        let (store, claim) = (builder().assume_no_eviction().connect().await.unwrap(), claim());
        assert_eq!(store.claim(&claim).await.unwrap(), None);
        assert!(store.update(&claim, &Change::Finish(saved(10))).await.unwrap());
    }
    let evicting = Redis::start("maxmemory-policy allkeys-lru").await;
    assert!(RedisStore::builder(evicting.url()).assume_no_eviction().connect().await.is_err());
}

#[tokio::test]
async fn a_lone_request_takes_one_round_trip_for_its_limits_and_two_for_a_new_key() {
    let redis = Redis::start("").await;
    let proxy = Proxy::to(redis.port).await;
    let store = RedisStore::connect(("127.0.0.1", proxy.port)).await.unwrap();
    let limits = || [charge(), changed!(charge(), quota = Quota::per_day(9).fixed())];
    // The first of each also opens a connection or sends a script.
    store.charge(&limits()).await.unwrap();
    store.claim(&claim()).await.unwrap();
    let (claim, sent) = (claim(), proxy.requests());
    store.charge(&limits()).await.unwrap();
    assert_eq!(proxy.requests() - sent, 1);
    store.claim(&claim).await.unwrap();
    store.update(&claim, &Change::Finish(saved(900))).await.unwrap();
    assert_eq!(proxy.requests() - sent, 3);
}

#[tokio::test]
async fn a_server_that_a_restart_would_empty_of_keys_is_warned_of() {
    let (redis, log) = (Redis::start("").await, logged());
    redis.store().await;
    assert!(log().contains("`appendonly yes`"));
}
