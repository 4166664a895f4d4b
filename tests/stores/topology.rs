//! Redis Cluster and Sentinel.

use redis::sentinel::{SentinelClient, SentinelServerType};
use tower_steady::Store;
use tower_steady::store::{Action, Change, Charge, Claim, Key, Progress, RedisStore, conformance};

use crate::servers::{Redis, free_port};
use crate::{act, charge, claim, eventually, saved};

/// Leaves a count of one and a finished record, both in one slot.
async fn use_once(store: &RedisStore, charge: Charge) -> Claim {
    assert_eq!(act(store, charge, Action::Take(1)).await.remaining, 99);
    let claim = Claim { key: Key { caller: charge.caller, ..claim().key }, ..claim() };
    assert_eq!(store.claim(&claim).await.unwrap(), None);
    assert!(store.update(&claim, &Change::Finish(saved(10))).await.unwrap());
    claim
}

async fn expect_kept(store: &RedisStore, charge: Charge, claim: Claim) {
    assert_eq!(act(store, charge, Action::Take(1)).await.remaining, 98);
    let record = store.claim(&Claim { token: 0, ..claim }).await.unwrap();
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
    let probe = [Charge { limit: 99, action: Action::Spend(1), ..beside }];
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

    let charges = ["a", "}x{", ""]
        .map(|name| Charge { caller: store.digest(&[name.as_bytes()]), ..charge() });
    for charge in charges {
        use_once(&store, charge).await;
    }
    let all = Vec::from_iter(charges.iter().flat_map(|it| [*it, Charge { limit: 2, ..*it }]));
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

#[tokio::test]
async fn sentinel_leads_to_the_new_primary() {
    let mut primary = Redis::start("repl-diskless-sync-delay 0").await;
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
    let (store, charge) =
        (RedisStore::sentinel(client.unwrap()).connect().await.unwrap(), charge());
    let claim = use_once(&store, charge).await;

    await_copy(&primary, &replica).await;
    primary.kill();
    await_recovery(&store, charge).await;
    expect_kept(&store, charge, claim).await;
}
