//! The least that a batched key can cost: one write before the handler and one after it.
//!
//! A floor has no fingerprint, owner, lease, share, timeout or fair queue, and stores no headers.

use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use bytes::Bytes;
use sqlx::{AssertSqlSafe, Executor};
use tokio::sync::{Mutex, mpsc, oneshot};
use twox_hash::XxHash3_128;
use versus::traffic::{API_KEY, IDEMPOTENCY_KEY};

use crate::app::{ready, router};
use crate::peers::sqlite_pool;
use crate::rows::IN_FLIGHT;

/// A key, and its response. An empty one claims the key.
type Write = ([u8; 32], Bytes);

/// `send` answers a claim with the response that it found, if any.
fn batched<F>(send: impl Fn(Vec<Write>) -> F + Clone + Send + 'static) -> Router
where
    F: Future<Output = Vec<Option<Bytes>>> + Send,
{
    let (queue, waiting) = mpsc::unbounded_channel::<(Write, oneshot::Sender<_>)>();
    let shared = Arc::new((Mutex::new(waiting), Mutex::new(())));
    for _ in 0..2 {
        let (shared, send, mut batch) = (shared.clone(), send.clone(), Vec::new());
        tokio::spawn(async move {
            let (waiting, answering) = &*shared;
            while waiting.lock().await.recv_many(&mut batch, IN_FLIGHT / 2).await > 0 {
                let (writes, replies): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let found = send(writes).await;
                // This keeps the two batches out of step, so that both cores have work.
                let _answering = answering.lock().await;
                for (reply, found) in replies.into_iter().zip(found) {
                    _ = reply.send(found);
                }
                tokio::task::yield_now().await;
            }
        });
    }
    let once = move |request: Request, next: Next| {
        let (queue, mut key) = (queue.clone(), [0; 32]);
        for (half, name) in key.chunks_mut(16).zip([API_KEY, IDEMPOTENCY_KEY]) {
            let hash = XxHash3_128::oneshot(request.headers()[name].as_bytes());
            half.copy_from_slice(&hash.to_be_bytes());
        }
        let write = move |response| {
            let (reply, answer) = oneshot::channel();
            queue.send(((key, response), reply)).unwrap();
            answer
        };
        async move {
            if let Some(found) = write(Bytes::new()).await.unwrap() {
                return Response::new(Body::from(found));
            }
            let (head, body) = next.run(request).await.into_parts();
            let body = to_bytes(body, usize::MAX).await.unwrap();
            write(body.clone()).await.unwrap();
            Response::from_parts(head, Body::from(body))
        }
    };
    ready(router().layer(from_fn(once)))
}

/// In a script, as a result may be written only by the key's owner.
pub async fn redis(url: String) -> Router {
    const SCRIPT: &str = "local call, found = redis.call, {}
        for i, key in ipairs(KEYS) do
          if ARGV[i] == '' then
            found[i] = call('SET', key, '', 'NX', 'GET', 'PX', '30000')
          else
            found[i] = call('SET', key, ARGV[i], 'PX', '86400000') and false
          end
        end
        return found";
    let client = redis::Client::open(url).unwrap();
    let mut connection = client.get_multiplexed_async_connection().await.unwrap();
    let hash = redis::Script::new(SCRIPT).load_async(&mut connection).await.unwrap();
    batched(move |writes| {
        let (mut connection, mut command) = (connection.clone(), redis::cmd("EVALSHA"));
        command.arg(&hash).arg(writes.len());
        writes.iter().for_each(|(key, _)| _ = command.arg(&key[..]));
        writes.iter().for_each(|(_, response)| _ = command.arg(&response[..]));
        async move {
            let found: Vec<Option<Vec<u8>>> = command.query_async(&mut connection).await.unwrap();
            found.into_iter().map(|it| it.map(Bytes::from)).collect()
        }
    })
}

/// A batch is one statement, which reads nothing. The log is synced while the next is written.
pub async fn sqlite(path: PathBuf) -> Router {
    let log = path.with_extension("db-wal");
    let pool = sqlite_pool(path).await;
    let table = "PRAGMA wal_autocheckpoint = 8000; PRAGMA synchronous = NORMAL;
        CREATE TABLE keys (key BLOB UNIQUE, expires INTEGER, body BLOB);
        CREATE INDEX keys_expires ON keys (expires)";
    pool.execute(table).await.unwrap();
    let log = Arc::new(std::fs::File::open(log).unwrap());
    batched(move |writes| {
        let log = log.clone();
        let (pool, rows) = (pool.clone(), vec!["(?, unixepoch() + 86400, ?)"; writes.len()]);
        let upsert = format!(
            "INSERT INTO keys VALUES {} ON CONFLICT DO UPDATE SET body = excluded.body",
            rows.join(",")
        );
        async move {
            let upsert = writes.iter().fold(sqlx::query(AssertSqlSafe(upsert)), |upsert, write| {
                upsert.bind(&write.0[..]).bind(&write.1[..])
            });
            upsert.execute(&pool).await.unwrap();
            tokio::task::spawn_blocking(move || log.sync_data()).await.unwrap().unwrap();
            vec![None; writes.len()]
        }
    })
}
