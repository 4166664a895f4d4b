//! PostgreSQL's tables and poolers.

use futures_util::future::join_all;
use sqlx::PgPool;
use tower_steady::Store;
use tower_steady::store::{Action, PostgresStore, conformance};

use crate::servers::{Postgres, pool, postgres_url};
use crate::{act, charge, claim, eventually};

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
    conformance::check(PostgresStore::connect(pool(port).await).await.unwrap()).await;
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
    store.claim(&claim()).await.unwrap();
    act(&store, charge(), Action::Take(1)).await;

    let rows = "SELECT count(*) FROM tower_steady_windows UNION ALL
        SELECT count(*) FROM tower_steady_records UNION ALL SELECT count(*) FROM tower_steady_shares";
    eventually("only the live rows are left", async || postgres.ask(rows).await == ["1"; 3]).await;
    let batches = postgres.ask("SELECT count(*) FROM deleted GROUP BY by ORDER BY by").await;
    assert_eq!(batches, ["2", "2", "2", "500", "500", "500", "500", "200"]);
}
