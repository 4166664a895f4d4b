//! What one would write by hand, or take from another crate.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use idempotent::store::valkey::ValkeyStore;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Executor, PgPool, SqlitePool};
use twox_hash::XxHash3_128;
use versus::limits::text_key;
use versus::traffic::{API_KEY, IDEMPOTENCY_KEY};

use crate::app::{ready, router};

pub async fn idempotent(url: String) -> Router {
    let store = ValkeyStore::with_url(url).try_build().await.unwrap();
    let layer = idempotent::middleware::IdempotencyLayer::new(store);
    ready(router().layer(layer.scope(|request| text_key(&request.headers))))
}

fn report(mut response: Response, units: u64, left: u64) -> Response {
    response.headers_mut().insert("x-ratelimit-limit", units.into());
    response.headers_mut().insert("x-ratelimit-remaining", left.into());
    response
}

pub async fn sorted_set(url: String, units: u64, window: Duration) -> Router {
    let (connection, hash) = versus::redis::sorted_set(url).await;
    let limit = move |request: Request, next: Next| {
        let (mut connection, mut command) = (connection.clone(), redis::cmd("EVALSHA"));
        command.arg(&*hash).arg(1).arg(request.headers()[API_KEY].as_bytes());
        command.arg(window.as_micros() as u64).arg(units).arg(fastrand::u64(..));
        async move {
            let (fits, left): (bool, u64) = command.query_async(&mut connection).await.unwrap();
            assert!(fits);
            report(next.run(request).await, units, left)
        }
    };
    ready(router().layer(from_fn(limit)))
}

/// A fixed window of a minute.
pub async fn upsert(pool: PgPool, units: u64) -> Router {
    let table = "CREATE TABLE counts (caller bytea PRIMARY KEY, used bigint, ends timestamptz)";
    pool.execute(table).await.unwrap();
    let upsert = "INSERT INTO counts AS old VALUES ($1, 1, now() + '1 minute') ON CONFLICT (caller)
        DO UPDATE SET used = CASE WHEN old.ends > now() THEN old.used + 1 ELSE 1 END,
            ends = CASE WHEN old.ends > now() THEN old.ends ELSE excluded.ends END
        RETURNING used";
    let pool = Arc::new(pool);
    let limit = move |request: Request, next: Next| {
        let (pool, caller) = (pool.clone(), request.headers()[API_KEY].clone());
        async move {
            let count = sqlx::query_scalar(upsert).bind(caller.as_bytes());
            let used: i64 = count.fetch_one(&*pool).await.unwrap();
            report(next.run(request).await, units, units - used as u64)
        }
    };
    ready(router().layer(from_fn(limit)))
}

/// An `INSERT` before the handler and an `UPDATE` after it, on a pool of either kind.
macro_rules! two_statements {
    ($pool:expr) => {{
        let pool = $pool;
        let table = "CREATE TABLE keys (
                caller bytea, key bytea, fingerprint bytea, expires bigint, status integer, body bytea,
                PRIMARY KEY (caller, key));
            CREATE INDEX keys_expires ON keys (expires)";
        pool.execute(table).await.unwrap();
        let once = move |request: Request, next: Next| {
            let pool = pool.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = to_bytes(body, usize::MAX).await.unwrap();
                let [caller, key] = [API_KEY, IDEMPOTENCY_KEY].map(|it| head.headers[it].clone());
                let expires = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 + 86_400;
                let claim = "INSERT INTO keys VALUES ($1, $2, $3, $4, NULL, NULL) ON CONFLICT DO NOTHING";
                let claim = sqlx::query(claim).bind(caller.as_bytes()).bind(key.as_bytes());
                let claim = claim.bind(XxHash3_128::oneshot(&body).to_be_bytes().to_vec()).bind(expires);
                assert_eq!(claim.execute(&pool).await.unwrap().rows_affected(), 1);

                let (head, body) = next.run(Request::from_parts(head, body.into())).await.into_parts();
                let body = to_bytes(body, usize::MAX).await.unwrap();
                let finish = "UPDATE keys SET status = $3, body = $4 WHERE caller = $1 AND key = $2";
                let finish = sqlx::query(finish).bind(caller.as_bytes()).bind(key.as_bytes());
                let finish = finish.bind(i32::from(head.status.as_u16())).bind(&body[..]);
                assert_eq!(finish.execute(&pool).await.unwrap().rows_affected(), 1);
                Response::from_parts(head, Body::from(body))
            }
        };
        ready(router().layer(from_fn(once)))
    }};
}

pub async fn postgres_keys(pool: PgPool) -> Router {
    two_statements!(pool)
}

/// One connection, so that no writer sleeps while it waits for the lock.
pub async fn sqlite_pool(path: std::path::PathBuf) -> SqlitePool {
    let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
    let options = options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full);
    let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
    pool.connect_with(options).await.unwrap()
}

pub async fn sqlite_keys(path: std::path::PathBuf) -> Router {
    two_statements!(sqlite_pool(path).await)
}
