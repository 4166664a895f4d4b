//! Redis Cluster, Sentinel, and servers that are sharded behind one endpoint.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use redis::sentinel::{SentinelClient, SentinelServerType};
use tower_steady::Store;
use tower_steady::store::{
    Action, Change, Charge, Claim, Id, Key, Progress, RedisStore, conformance,
};

use crate::proxy::Proxy;
use crate::servers::{Folder, Redis, free_port};
use crate::{act, charge, claim, eventually, saved};

/// Leaves a count of one and a finished record, both in one slot.
async fn use_once(store: &RedisStore, charge: Charge) -> Claim {
    assert_eq!(act(store, charge, Action::Take(1)).await.remaining, 99);
    let claim = changed!(claim(), key = Key { caller: charge.caller, ..claim().key });
    assert_eq!(store.claim(&claim).await.unwrap(), None);
    assert!(store.update(&claim, &Change::Finish(saved(10))).await.unwrap());
    claim
}

async fn expect_kept(store: &RedisStore, charge: Charge, claim: Claim) {
    assert_eq!(act(store, charge, Action::Take(1)).await.remaining, 98);
    let record = store.claim(&changed!(claim, token = 0)).await.unwrap();
    assert_eq!(record.unwrap().progress, Progress::Done(saved(10)));
}

async fn await_copy(primary: &Redis, replica: &Redis) {
    replica.until("INFO replication", "master_link_status:up").await;
    let offset = async |node: &Redis| {
        let info: redis::InfoDict = node.ask("INFO replication").await;
        info.get::<u64>("master_repl_offset").unwrap()
    };
    let written = offset(primary).await;
    eventually("the replica has caught up", async || offset(replica).await >= written).await;
}

async fn await_recovery(store: &RedisStore, beside: Charge) {
    let probe = [changed!(beside, limit = 99, action = Action::Spend(1))];
    eventually("the store finds the new primary", async || store.charge(&probe).await.is_ok())
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_conforms_whatever_its_callers_are_called() {
    let nodes = Redis::cluster(3).await;
    let down = format!("redis://127.0.0.1:{}", free_port());
    let builder = || RedisStore::builder(&*down).node(nodes[1].url());
    let store = builder().connect().await.unwrap();
    conformance::check(store.clone()).await;
    let small = builder().max_caller_bytes(conformance::SHARE as u64).connect();
    conformance::check_share(small.await.unwrap()).await;

    let charges =
        ["a", "}x{", ""].map(|name| changed!(charge(), caller = store.digest(&[name.as_bytes()])));
    for charge in charges {
        use_once(&store, charge).await;
    }
    let all = Vec::from_iter(charges.iter().flat_map(|it| [*it, changed!(*it, limit = 2)]));
    let left = store.charge(&all).await.unwrap().into_iter().map(|it| it.remaining);
    assert_eq!(Vec::from_iter(left), [98, 99, 98, 99, 98, 99]);
    for node in &nodes {
        assert!(node.ask::<u32>("DBSIZE").await > 0);
        assert!(!node.ask::<String>("INFO errorstats").await.contains("CROSSSLOT"));
    }
}

#[tokio::test]
async fn a_cluster_is_followed_through_a_migration_and_a_failover() {
    let mut nodes = Redis::cluster(3).await;
    let replica = Redis::cluster_node().await;
    let (from, to) = (
        nodes[1].ask::<String>("CLUSTER MYID").await,
        nodes[0].ask::<String>("CLUSTER MYID").await,
    );
    replica.meet(&nodes).await;
    replica.until("CLUSTER INFO", "cluster_state:ok").await;
    replica.tell(&format!("CLUSTER REPLICATE {to}")).await;
    for node in &nodes {
        node.until("CLUSTER NODES", "slave").await;
    }

    // A caller on the second node, reached through the first, which later dies.
    let store = nodes[0].store().await;
    let (charge, slot) = loop {
        let charge = charge();
        let slot: u32 =
            replica.ask(&format!("CLUSTER KEYSLOT {:02x}", charge.caller.0 >> 120)).await;
        if (5500..10900).contains(&slot) {
            break (charge, slot);
        }
    };
    let claim = use_once(&store, charge).await;

    nodes[0].tell(&format!("CLUSTER SETSLOT {slot} IMPORTING {from}")).await;
    nodes[1].tell(&format!("CLUSTER SETSLOT {slot} MIGRATING {to}")).await;
    let keys = nodes[1].ask::<Vec<String>>("KEYS *").await.join(" ");
    nodes[1].tell(&format!("MIGRATE 127.0.0.1 {}  0 20000 KEYS {keys}", nodes[0].port)).await;
    assert_eq!(act(&store, charge, Action::Spend(0)).await.remaining, 99);
    assert!(store.inspect(&claim.key).await.unwrap().is_some());
    for node in &nodes {
        node.tell(&format!("CLUSTER SETSLOT {slot} NODE {to}")).await;
    }
    assert_eq!(act(&store, charge, Action::Spend(0)).await.remaining, 99);

    replica.until("CLUSTER NODES", &format!("0-5460 {slot}")).await;
    await_copy(&nodes[0], &replica).await;
    nodes[0].kill();
    replica.tell("CLUSTER FAILOVER TAKEOVER").await;
    await_recovery(&store, charge).await;
    expect_kept(&store, charge, claim).await;
}

/// A primary, its replica, the Sentinel that watches them, and a store on that.
async fn watched() -> ([Redis; 3], RedisStore) {
    let primary = Redis::start("repl-diskless-sync-delay 0").await;
    let replica = Redis::start(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    await_copy(&primary, &replica).await;
    let settings = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 2000\n\
         sentinel failover-timeout main 5000",
        primary.port
    );
    let sentinel = Redis::start_with(&settings, vec!["--sentinel"]).await;
    sentinel.until("INFO sentinel", "slaves=1").await;
    let sentinels = vec![format!("redis://127.0.0.1:{}", free_port()), sentinel.url()];
    let client = SentinelClient::build(sentinels, "main", None, SentinelServerType::Master);
    ([primary, replica, sentinel], RedisStore::sentinel(client.unwrap()).connect().await.unwrap())
}

#[tokio::test]
async fn sentinel_leads_to_the_new_primary() {
    let (([mut primary, replica, _sentinel], store), charge) = (watched().await, charge());
    let claim = use_once(&store, charge).await;

    await_copy(&primary, &replica).await;
    primary.kill();
    await_recovery(&store, charge).await;
    expect_kept(&store, charge, claim).await;
}

#[tokio::test]
async fn a_planned_failover_loses_only_what_was_on_its_way_to_the_replica() {
    let ([_primary, replica, sentinel], store) = watched().await;
    let (is_over, mut taken) = (Cell::new(false), Vec::new());
    let load = async {
        while !is_over.get() {
            let claim = claim();
            taken.extend(store.claim(&claim).await.is_ok().then_some(claim.key));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let failover = async {
        eventually("keys are copied", async || replica.ask::<u32>("DBSIZE").await > 20).await;
        let order = redis::cmd("SENTINEL").arg("FAILOVER").arg("main").clone();
        eventually("Sentinel agrees", async || sentinel.send::<()>(&order).await.is_ok()).await;
        sentinel.until("INFO sentinel", &format!(":{},", replica.port)).await;
        let before: u32 = replica.ask("DBSIZE").await;
        eventually("the store has moved", async || {
            replica.ask::<u32>("DBSIZE").await > before + 20
        })
        .await;
        is_over.set(true);
    };
    tokio::join!(load, failover);
    let promoted = replica.store().await;
    let records = join_all(taken.iter().map(|key| promoted.inspect(key))).await;
    let lost = records.into_iter().filter(|record| record.as_ref().unwrap().is_none()).count();
    assert!(lost <= 2, "{lost} of {} keys were lost", taken.len());
}

/// A cluster of one node, behind a proxy that keeps it from saying so.
#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_is_sharded_without_saying_so_conforms() {
    let nodes = Redis::cluster(1).await;
    let proxy = Proxy::to(nodes[0].port).await;
    proxy.rewrite("cluster", "clients");
    conformance::check(RedisStore::connect(("127.0.0.1", proxy.port)).await.unwrap()).await;
}

#[tokio::test]
async fn a_server_that_is_sharded_later_fails_no_request() {
    let (plain, sharded) = (Redis::start("").await, Redis::cluster(1).await);
    let proxy = Proxy::to(plain.port).await;
    let store = RedisStore::connect(("127.0.0.1", proxy.port)).await.unwrap();
    proxy.redirect(sharded[0].port);
    plain.tell("CLIENT KILL TYPE normal").await;
    eventually("the store has moved", async || store.inspect(&claim().key).await.is_ok()).await;
    let (charges, claims) =
        ((0..20).map(|_| store.charge(&[charge()])), (0..20).map(|_| store.claim(&claim())));
    let (charges, claims) = tokio::join!(join_all(charges), join_all(claims));
    assert!(charges.iter().all(Result::is_ok) && claims.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_tls_cluster_may_redirect_to_addresses_that_its_certificate_does_not_name() {
    let (folder, mut ports) = (Folder::new(), Vec::new());
    let (cert, key) = folder.certificate("DNS:localhost");
    let nodes = Redis::cluster_with(2, || {
        let port = ports.push_mut(free_port());
        format!(
            "tls-port {port}\ntls-cert-file {cert:?}\ntls-key-file {key:?}\ntls-auth-clients no\n\
             cluster-announce-port {port}"
        )
    });
    let nodes = nodes.await;
    let trusted = redis::TlsCertificates { client_tls: None, root_cert: std::fs::read(cert).ok() };
    let client = redis::Client::build_with_tls(format!("rediss://localhost:{}", ports[0]), trusted);
    let store = RedisStore::connect(client.unwrap().get_connection_info().clone()).await.unwrap();
    for caller in 0..16 {
        use_once(&store, changed!(charge(), caller = Id(caller << 120))).await;
    }
    assert!(nodes[1].ask::<u32>("DBSIZE").await > 0);
}

/// Two nodes, and a charge for a caller on each.
async fn two_shards() -> (Vec<Redis>, RedisStore, [Charge; 2]) {
    let nodes = Redis::cluster(2).await;
    let mut charges = [None; 2];
    while charges.contains(&None) {
        let charge = charge();
        let slot: usize =
            nodes[0].ask(&format!("CLUSTER KEYSLOT {:02x}", charge.caller.0 >> 120)).await;
        charges[slot / 8192] = Some(charge);
    }
    let store = nodes[0].store().await;
    (nodes, store, charges.map(Option::unwrap))
}

#[tokio::test]
async fn a_request_that_cannot_reach_its_second_shard_is_not_counted_on_the_first() {
    let (mut nodes, store, charges) = two_shards().await;
    nodes[1].kill();
    assert!(store.charge(&charges).await.unwrap_err().is_unsent());
    assert_eq!(act(&store, charges[0], Action::Spend(0)).await.used, 0);
}

#[tokio::test]
async fn a_request_that_is_dropped_between_two_shards_still_gets_its_refund() {
    let (nodes, store, charges) = two_shards().await;
    act(&store, charges[1], Action::Take(100)).await;
    let has_used = async |units| {
        let used = async || act(&store, charges[0], Action::Spend(0)).await.used == units;
        eventually(&format!("the first shard counts {units}"), used).await;
    };
    nodes[1].tell("CLIENT PAUSE 60000 WRITE").await;
    tokio::select! {
        answer = store.charge(&charges) => panic!("a paused shard answered: {answer:?}"),
        () = has_used(1) => {}
    }
    nodes[1].tell("CLIENT UNPAUSE").await;
    has_used(0).await;
}
