//! PostgreSQL's tables, settings and poolers.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use futures_util::future::join_all;
use http::Response;
use sqlx::{Executor, PgPool};
use tokio::sync::Semaphore;
use tower_steady::store::{Action, Change, Key, PostgresStore, Progress, StoreError, conformance};
use tower_steady::{Quota, Store, Work};

use crate::app::{request, send, stack};
use crate::proxy::Proxy;
use crate::servers::{Postgres, pool, postgres_url};
use crate::{act, charge, claim, eventually, new_id, saved};

#[tokio::test(flavor = "multi_thread")]
async fn sixteen_servers_create_the_tables_at_once() {
    let postgres = Postgres::start().await;
    let pools = join_all((0..16).map(|_| pool(postgres.port))).await;
    let charge = charge();
    for (store, left) in
        join_all(pools.into_iter().map(PostgresStore::connect)).await.iter().zip((0..100).rev())
    {
        assert_eq!(act(store.as_ref().unwrap(), charge, Action::Take(1)).await.remaining, left);
    }
}

#[tokio::test]
async fn tables_made_beforehand_need_no_right_to_create() {
    let postgres = Postgres::start().await;
    postgres.ask("CREATE ROLE shop LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC").await;
    let url = postgres_url(postgres.port).replace("postgres@", "shop:hunter2@");
    let pool = PgPool::connect(&url).await.unwrap();
    let error = PostgresStore::connect(pool.clone()).await.unwrap_err();
    assert!(error.to_string().contains("permission denied"), "{error}");

    postgres.ask(PostgresStore::SCHEMA).await;
    postgres
        .ask("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO shop")
        .await;
    let store = PostgresStore::connect(pool).await.unwrap();
    assert_eq!(store.claim(&claim()).await.unwrap(), None);
    assert!(act(&store, charge(), Action::Take(1)).await.fits);
    assert!(!format!("{store:?} {error:?}").contains("hunter2"));
}

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms_behind_pgbouncer_whatever_the_default_isolation() {
    let postgres = Postgres::start().await;
    postgres.ask("ALTER ROLE postgres SET default_transaction_isolation = serializable").await;
    let (port, _bouncer) = postgres.bouncer().await;
    conformance::check(PostgresStore::open(&postgres_url(port)).await.unwrap()).await;
}

#[tokio::test]
async fn expired_rows_are_swept_in_bounded_batches() {
    let postgres = Postgres::start().await;
    let store = postgres.store().await;
    let expired = "
        INSERT INTO tower_steady_windows SELECT int4send(n), '', 'epoch' FROM generate_series(1, 1200) n;
        INSERT INTO tower_steady_records SELECT int4send(n % 7), int4send(n), 1, 'done', 0, '', 'epoch', 'epoch', 512
        FROM generate_series(1, 2200) n;
        INSERT INTO tower_steady_records SELECT '', int4send(n), 1, 'done', 0, '', 'epoch', '1960-01-01', 16 << 20
        FROM generate_series(1, 6) n;
        CREATE TABLE deleted (by bigint);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO deleted VALUES (txid_current()); RETURN NULL; END';
        CREATE TRIGGER note AFTER DELETE ON tower_steady_records FOR EACH ROW EXECUTE FUNCTION note()";
    postgres.ask(expired).await;
    let live = claim();
    store.claim(&live).await.unwrap();
    store.update(&live, &Change::Finish(None)).await.unwrap();
    act(&store, charge(), Action::Take(1)).await;

    let rows = "SELECT count(*) FROM tower_steady_windows UNION ALL
        SELECT count(*) FROM tower_steady_records UNION ALL SELECT count(*) FROM tower_steady_shares";
    eventually("only the live rows are left", async || postgres.ask(rows).await == ["1"; 3]).await;
    let batches = postgres.ask("SELECT count(*) FROM deleted GROUP BY by ORDER BY by").await;
    assert_eq!(batches, ["2", "2", "2", "500", "500", "500", "500", "200"]);
}

#[tokio::test]
async fn handlers_that_hold_the_whole_pool_can_pass_their_commit_points() {
    let postgres = Postgres::start().await;
    let store = postgres.store().await;
    let (pool, all_held) = (store.pool().clone(), Arc::new(Semaphore::new(0)));
    let handler = async move || {
        let transaction = pool.begin().await.unwrap();
        if pool.size() == 10 && pool.num_idle() == 0 {
            all_held.close();
        }
        all_held.acquire().await.unwrap_err();
        Work::current().commit().await.unwrap();
        transaction.commit().await.unwrap();
    };
    let steady = stack(store).handler_commits("POST /").build().unwrap();
    let router = Router::new().route("/", post(handler)).layer(steady);
    let requests = (0..16).map(|key| send(&router, request("POST", "/", b"me", &key.to_string())));
    assert!(join_all(requests).await.iter().all(|reply| reply.status == 200));
}

#[tokio::test]
async fn a_crash_takes_no_key_or_long_quota_even_if_commits_do_not_wait_for_the_disk() {
    let mut postgres = Postgres::start().await;
    for setting in ["synchronous_commit = off", "wal_writer_delay = '10s'"] {
        postgres.ask(&format!("ALTER SYSTEM SET {setting}")).await;
    }
    postgres.restart().await;
    let (store, finished) = (postgres.store().await, claim());
    store.claim(&finished).await.unwrap();
    store.update(&finished, &Change::Finish(None)).await.unwrap();
    postgres.restart().await;
    assert_eq!(store.inspect(&finished.key).await.unwrap().unwrap().progress, Progress::Done(None));

    let daily = changed!(charge(), quota = Quota::per_day(10));
    act(&store, daily, Action::Take(1)).await;
    postgres.restart().await;
    assert_eq!(act(&store, daily, Action::Take(1)).await.remaining, 8);
}

async fn in_schema(postgres: &Postgres, schema: &str) -> Result<PostgresStore, StoreError> {
    postgres.ask(&format!("CREATE SCHEMA IF NOT EXISTS {schema}")).await;
    let url = format!("{}&options=-csearch_path%3D{schema},public", postgres_url(postgres.port));
    PostgresStore::open(&url).await
}

#[tokio::test]
async fn applications_with_a_schema_each_share_nothing() {
    let postgres = Postgres::start().await;
    postgres.ask(include_str!("v1/postgres-schema.sql")).await;
    let unclear = in_schema(&postgres, "blog").await.unwrap_err().to_string();
    assert!(unclear.contains("`public`") && unclear.contains("search_path"), "{unclear}");

    let (first, second) = (postgres.store().await, in_schema(&postgres, "blog").await.unwrap());
    let (one, charge) = (claim(), charge());
    for (store, token) in [(&first, 1), (&second, 2)] {
        let claim = changed!(one, token = token);
        assert_eq!(store.claim(&claim).await.unwrap(), None);
        assert!(store.update(&claim, &Change::Finish(None)).await.unwrap());
        assert_eq!(act(store, charge, Action::Take(1)).await.remaining, 99);
    }
    postgres.ask("DELETE FROM blog.tower_steady_records").await;
    let shares = "SELECT count(*) FROM public.tower_steady_shares
        UNION ALL SELECT count(*) FROM blog.tower_steady_shares";
    assert_eq!(postgres.ask(shares).await, ["1", "0"]);
}

#[tokio::test]
async fn records_that_an_operator_removes_leave_their_share() {
    let postgres = Postgres::start().await;
    let store = PostgresStore::builder(pool(postgres.port).await).max_caller_bytes(1024);
    let (store, claim) = (store.connect().await.unwrap(), claim());
    let sibling = changed!(claim, key = Key { id: new_id(), ..claim.key });
    for removal in ["TRUNCATE", "DELETE FROM", "TRUNCATE"] {
        assert_eq!(store.claim(&claim).await.unwrap(), None);
        store.update(&claim, &Change::Finish(saved(1024))).await.unwrap();
        assert!(store.claim(&sibling).await.unwrap_err().is_full());
        postgres.ask(&format!("{removal} tower_steady_records")).await;
    }
}

#[tokio::test]
async fn a_serializable_handler_may_outlast_its_renewals() {
    let postgres = Arc::new(Postgres::start().await);
    postgres.ask("CREATE TABLE sales (id serial)").await;
    let store = postgres.store().await;
    let steady = stack(store.clone()).handler_commits("POST /");
    let steady = steady.idempotency(|keys| keys.lease(Duration::from_secs(3))).build().unwrap();
    let database = postgres.clone();
    let handler = async move || {
        let mut sale = store.pool().begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap();
        sale.execute("INSERT INTO sales DEFAULT VALUES").await.unwrap();
        let outlasted =
            "SELECT id FROM tower_steady_records JOIN tower_steady_leases USING (caller, id)
            WHERE expires < now()";
        while database.ask(outlasted).await.is_empty() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        let response = Response::new("sold".to_owned());
        store.commit(sale, &response).await.unwrap();
        response
    };
    let router = Router::new().route("/", post(handler)).layer(steady);
    for _ in 0..2 {
        assert_eq!(send(&router, request("POST", "/", b"me", "k")).await.body.unwrap(), "sold");
    }
    assert_eq!(postgres.ask("SELECT count(*) FROM sales").await, ["1"]);
}

#[tokio::test]
async fn a_lone_key_takes_two_round_trips() {
    let postgres = Postgres::start().await;
    let proxy = Proxy::to(postgres.port).await;
    let store = PostgresStore::connect(pool(proxy.port).await).await.unwrap();
    // The first few also prepare their statements, and set off a sweep.
    eventually("a claim and its result are two messages", async || {
        let (claim, before) = (claim(), proxy.requests());
        store.claim(&claim).await.unwrap();
        store.update(&claim, &Change::Finish(saved(100))).await.unwrap();
        proxy.requests() - before == 2
    })
    .await;
}

#[tokio::test]
async fn a_lone_limit_is_answered_after_one_round_trip_and_read_only_once_it_is_written() {
    let postgres = Postgres::start().await;
    let (store, other, charge) = (postgres.store().await, postgres.store().await, charge());
    // The write cannot end for as long as this lock is held.
    let gate = "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
        CREATE TRIGGER gate AFTER UPDATE ON tower_steady_windows FOR EACH ROW EXECUTE FUNCTION gate()";
    postgres.ask(gate).await;
    let mut closed = store.pool().begin().await.unwrap();
    closed.execute("SELECT pg_advisory_xact_lock(1)").await.unwrap();
    assert_eq!(act(&store, charge, Action::Take(1)).await.remaining, 99);

    let (next, ()) = tokio::join!(act(&other, charge, Action::Take(1)), async {
        let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted";
        eventually("both wait", async || postgres.ask(waiting).await == ["2"]).await;
        closed.commit().await.unwrap();
    });
    assert_eq!(next.remaining, 98);
}

#[tokio::test]
async fn once_a_count_cannot_be_written_no_more_is_admitted_on_trust() {
    let postgres = Postgres::start().await;
    let (store, charge) = (postgres.store().await, charge());
    postgres
        .ask("ALTER TABLE tower_steady_windows ADD CONSTRAINT jam CHECK (expires = 'epoch')")
        .await;
    _ = store.charge(&[charge]).await;
    for _ in 0..3 {
        assert!(store.charge(&[charge]).await.is_err());
    }
    postgres.ask("ALTER TABLE tower_steady_windows DROP CONSTRAINT jam").await;
    assert_eq!(act(&store, charge, Action::Take(1)).await.remaining, 99);
}
