//! Transactions on the user's pool, and the upkeep of the tables.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::postgres::PgArguments;
use sqlx::query::Query;
use sqlx::{Connection, Executor, PgConnection, PgPool, Postgres, Row};
use tokio::time::{Instant, timeout};

use crate::store::StoreError;
use crate::store::remote::{PATIENCE, Wanted};

pub(super) const SCHEMA: &str = include_str!("schema.sql");

const SWEEP_EVERY: Duration = Duration::from_secs(10);
/// The most rows of each table that one transaction deletes.
const SWEEP_BATCH: i64 = 500;
/// It also stops after this many bytes of records. A batch that outlasted the statement timeout
/// would be tried again for ever.
const SWEEP_BYTES: i64 = 32 << 20;

/// The statements rely on seeing what others have committed, whatever the pool's default is. The
/// timeouts free the locks of a process that has frozen.
macro_rules! begin {
    ($more:literal) => {
        concat!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = '5s'; ",
            "SET LOCAL idle_in_transaction_session_timeout = '5s'",
            $more
        )
    };
}

/// What a crash of the database may take from a transaction that has just committed.
#[derive(Clone, Copy)]
pub(super) enum Durability {
    /// Nothing.
    Full,
    /// All of it. In return the commit does not wait for the disk.
    Relaxed,
}

/// An unnamed statement, as a pooler in transaction mode needs. It is parsed and run in two
/// exchanges, which reach the same server connection only inside a transaction.
pub(super) fn query<'a>(sql: &'static str) -> Query<'a, Postgres, PgArguments> {
    sqlx::query(sql).persistent(false)
}

pub(super) fn failed(error: sqlx::Error) -> StoreError {
    const DISK_FULL: &str = "53100";
    match error.as_database_error().and_then(|error| error.code()) {
        Some(code) if code == DISK_FULL => StoreError::full(),
        _ => StoreError::new(error),
    }
}

#[derive(Clone)]
pub(super) struct Database {
    pool: PgPool,
    next_sweep: Arc<Mutex<Instant>>,
}

impl Database {
    pub(super) fn new(pool: PgPool) -> Self {
        Self { pool, next_sweep: Mutex::new(Instant::now()).into() }
    }

    /// Runs `work` in a transaction, and a sweep beside it if one is due.
    pub(super) async fn run<T>(
        &self,
        durability: Durability,
        waiter: &impl Wanted,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T, StoreError> {
        self.sweep_if_due();
        self.transact(durability, waiter, work).await
    }

    async fn transact<T>(
        &self,
        durability: Durability,
        waiter: &impl Wanted,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T, StoreError> {
        let silent = || StoreError::new(format!("no answer from PostgreSQL within {PATIENCE:?}"));
        let acquired = timeout(PATIENCE, self.pool.acquire()).await.map_err(|_| silent())?;
        let mut connection = acquired.map_err(failed)?;
        waiter.check()?;
        let begin = match durability {
            Durability::Full => begin!(""),
            Durability::Relaxed => begin!("; SET LOCAL synchronous_commit = off"),
        };
        let transaction = async {
            let mut transaction = connection.begin_with(begin).await.map_err(failed)?;
            let result = work(&mut transaction).await.map_err(failed)?;
            transaction.commit().await.map_err(failed)?;
            Ok(result)
        };
        timeout(PATIENCE, transaction).await.unwrap_or_else(|_| {
            // The pool would wait for this connection for as long as it hangs.
            connection.close_on_drop();
            Err(silent())
        })
    }

    /// Creates the tables unless they exist, in which case it needs no right to.
    pub(super) async fn migrate(&self) -> Result<(), StoreError> {
        // Unlike the store's own wait, the pool's names the cause of a failure to connect.
        drop(self.pool.acquire().await.map_err(failed)?);
        self.transact(Durability::Full, &(), async |connection| {
            // Two `CREATE TABLE`s at once fail, even with `IF NOT EXISTS`.
            connection.execute("SELECT pg_advisory_xact_lock(hashtext('tower_steady'), 1)").await?;
            let exists = "SELECT FROM pg_class
                WHERE relname = 'tower_steady_records' AND pg_table_is_visible(oid)";
            if connection.fetch_optional(exists).await?.is_none() {
                connection.execute(SCHEMA).await?;
            }
            Ok(())
        })
        .await
    }

    fn sweep_if_due(&self) {
        let (mut due, now) = (self.next_sweep.lock(), Instant::now());
        if now < *due {
            return;
        }
        *due = now + SWEEP_EVERY;
        let database = self.clone();
        tokio::spawn(async move {
            loop {
                match database.transact(Durability::Relaxed, &(), sweep).await {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => {
                        break tracing::warn!(target: "tower_steady", %error, "a sweep failed");
                    }
                }
            }
        });
    }
}

/// Deletes a batch of expired rows, and returns whether there may be more.
///
/// Only one server sweeps at a time: two could deadlock on the callers' shares.
async fn sweep(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let lock = "SELECT pg_try_advisory_xact_lock(
        hashtext('tower_steady'), 'tower_steady_records'::regclass::oid::integer)";
    if !connection.fetch_one(lock).await?.try_get::<bool, _>(0)? {
        return Ok(false);
    }
    let delete = query(
        "WITH windows AS (
            DELETE FROM tower_steady_windows WHERE id = ANY (ARRAY(
                SELECT id FROM tower_steady_windows WHERE expires <= (SELECT clock_timestamp())
                ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED))
            RETURNING 1
        ), expired AS (
            SELECT caller, id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before FROM (
                SELECT caller, id, size FROM tower_steady_records
                WHERE expires <= (SELECT clock_timestamp())
                ORDER BY expires LIMIT $1 FOR UPDATE SKIP LOCKED) AS oldest
        ), records AS (
            DELETE FROM tower_steady_records
            WHERE (caller, id) IN (SELECT caller, id FROM expired WHERE before < $2)
            RETURNING size
        )
        SELECT (SELECT count(*) = $1 FROM windows) OR count(*) = $1 OR coalesce(sum(size), 0) >= $2
        FROM records",
    );
    delete.bind(SWEEP_BATCH).bind(SWEEP_BYTES).fetch_one(connection).await?.try_get(0)
}
