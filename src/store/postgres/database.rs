//! The store's own connections to PostgreSQL, and the set-up of its schema.
//!
//! They are made like those of the user's pool but are no part of it, so handlers that hold the
//! whole pool cannot keep the store waiting.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Connection as _, Executor, PgConnection, PgPool, Row};
use tokio::time::{Instant, timeout};

use crate::store::StoreError;
use crate::store::batch::{PATIENCE, transfer_time};

pub(super) const SCHEMA: &str = include_str!("schema.sql");

/// A connection that has not been needed for this long is closed.
const MAX_IDLE: Duration = Duration::from_mins(1);

/// The statements rely on seeing what others have committed, whatever the pool's default is.
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";

/// Frees the locks of a transaction whose process has frozen.
pub(super) const LIMIT_IDLING: &str =
    "set_config('idle_in_transaction_session_timeout', '5s', true)";

/// Has the transaction's commit wait for the disk, even if the database's setting is not to.
pub(super) const AWAIT_DISK: &str = "CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END";

fn code(error: &sqlx::Error) -> Option<String> {
    error.as_database_error()?.code().map(String::from)
}

pub(super) fn failed(error: sqlx::Error) -> StoreError {
    const DISK_FULL: &str = "53100";
    if code(&error).is_some_and(|code| code == DISK_FULL) {
        return StoreError::full();
    }
    StoreError::new(error)
}

async fn within<T>(
    time: Duration,
    query: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    timeout(time, query).await.map_err(std::io::Error::from)?
}

/// Whether the server is this connection's alone, rather than lent by a pooler for each transaction.
/// Only then do the settings that sqlx starts a connection with reach it as the client's own.
pub(super) async fn is_direct(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let ask = "SELECT source = 'client' FROM pg_settings WHERE name = 'DateStyle'";
    connection.fetch_one(ask).await?.try_get(0)
}

pub(super) struct Connection {
    pub(super) raw: PgConnection,
    /// Whether a statement can be prepared once, and be its own transaction. Otherwise it is
    /// parsed and run in two exchanges, which reach the same server only inside a transaction.
    pub(super) keeps_statements: bool,
    idle_since: Instant,
}

pub(super) struct Database {
    pub(super) pool: PgPool,
    /// Runs the pool's `after_connect` on each new connection, which is then taken from it.
    source: PgPool,
    idle: Mutex<Vec<Connection>>,
}

impl Database {
    pub(super) fn new(pool: PgPool) -> Self {
        let options: PgPoolOptions = pool.options().clone().min_connections(0).max_connections(16);
        let source = options.connect_lazy_with((*pool.connect_options()).clone());
        Self { pool, source, idle: Mutex::default() }
    }

    pub(super) async fn connection(&self) -> Result<Connection, StoreError> {
        let idle = {
            let mut idle = self.idle.lock();
            idle.retain(|connection| connection.idle_since.elapsed() < MAX_IDLE);
            idle.pop()
        };
        match idle {
            Some(connection) => Ok(connection),
            None => match timeout(PATIENCE, Box::pin(self.connect())).await {
                Ok(connected) => connected.map_err(StoreError::unsent),
                Err(_) => Err(StoreError::unsent("no connection to PostgreSQL within 5 s")),
            },
        }
    }

    async fn connect(&self) -> sqlx::Result<Connection> {
        // The user may have changed them, as for a password that is rotated.
        self.source.set_connect_options((*self.pool.connect_options()).clone());
        let mut raw = self.source.acquire().await?.detach();
        let mut keeps_statements = false;
        if is_direct(&mut raw).await? {
            let set = "SELECT set_config('default_transaction_isolation', $1, false)";
            sqlx::query(set).bind("read committed").execute(&mut raw).await?;
            keeps_statements = raw.cached_statements_size() > 0;
        }
        Ok(Connection { raw, keeps_statements, idle_since: Instant::now() })
    }

    /// Runs `exchange`, which moves responses of `bytes` in all, and keeps the connection if it succeeds.
    pub(super) async fn run<T>(
        &self,
        connection: Connection,
        bytes: usize,
        exchange: &impl Exchange<Output = T>,
    ) -> Result<T, StoreError> {
        let (output, connection) = self.start(connection, bytes, exchange).await?;
        self.keep(connection);
        Ok(output)
    }

    /// Like [`run`](Self::run), for an exchange that leaves its transaction open.
    ///
    /// It is run again only if it cannot have taken effect: after a deadlock, or if it failed without
    /// waiting, because the server had hung up while the connection was idle.
    pub(super) async fn start<T>(
        &self,
        mut connection: Connection,
        bytes: usize,
        exchange: &impl Exchange<Output = T>,
    ) -> Result<(T, Connection), StoreError> {
        const DEADLOCK: &str = "40P01";
        let (patience, mut repeats) = (transfer_time(bytes), 0..2);
        loop {
            let mut has_waited = false;
            let result = {
                let mut running = pin!(within(patience, exchange.run(&mut connection)));
                poll_fn(|cx| {
                    let poll = running.as_mut().poll(cx);
                    has_waited |= matches!(poll, Poll::Pending);
                    poll
                })
                .await
            };
            let error = match result {
                Ok(output) => return Ok((output, connection)),
                Err(error) => error,
            };
            // Whatever ended this one has probably ended the others.
            drop((connection, std::mem::take(&mut *self.idle.lock())));
            let is_undone = !has_waited || code(&error).is_some_and(|code| code == DEADLOCK);
            if !is_undone || repeats.next().is_none() {
                return Err(failed(error));
            }
            connection = self.connection().await?;
        }
    }

    /// Ends the transaction that [`start`](Self::start) left open, with `statements`.
    pub(super) async fn end(
        &self,
        mut connection: Connection,
        statements: String,
    ) -> Result<(), StoreError> {
        within(PATIENCE, connection.raw.execute(AssertSqlSafe(statements)))
            .await
            .map_err(failed)?;
        self.keep(connection);
        Ok(())
    }

    fn keep(&self, connection: Connection) {
        self.idle.lock().push(Connection { idle_since: Instant::now(), ..connection });
    }

    /// Applies the schema unless it is there, in which case it needs no right to.
    pub(super) async fn migrate(&self) -> Result<(), StoreError> {
        // Without the store's own bound, the pool's error names the cause of a failure to connect.
        let mut connection = self.connect().await.map_err(StoreError::unsent)?;
        let migration = async {
            let mut transaction = connection.raw.begin_with(BEGIN).await?;
            // Two `CREATE TABLE`s at once fail, even with `IF NOT EXISTS`.
            transaction
                .execute("SELECT pg_advisory_xact_lock(hashtext('tower_steady'), 1)")
                .await?;
            let found = transaction.fetch_one(FIND_SCHEMA).await?;
            if let Some(other) = found.try_get::<Option<String>, _>(1)? {
                return Err(sqlx::Error::Configuration(
                    format!(
                        "tables of version 1 are in the schema `{other}`, which is not the first of \
                         the `search_path`; put it first if they are this application's, and \
                         otherwise apply `PostgresStore::SCHEMA` in this application's schema"
                    )
                    .into(),
                ));
            } else if !found.try_get::<bool, _>(0)? {
                transaction.execute("SET LOCAL lock_timeout = '5s'").await?;
                transaction.execute(SCHEMA).await?;
            }
            transaction.commit().await
        };
        migration.await.map_err(|error| match code(&error).as_deref() {
            Some("42501") => StoreError::unsent(format!(
                "{error}; have the schema's owner apply `PostgresStore::SCHEMA`"
            )),
            _ => StoreError::unsent(error),
        })?;
        self.keep(connection);
        Ok(())
    }
}

/// Whether the current schema is up to date, and which other schema has tables that version 1 would
/// have used. Taking those could share another application's keys, and leaving them could lose ours.
const FIND_SCHEMA: &str = "
    WITH current AS (SELECT pronamespace FROM pg_proc WHERE proname = 'tower_steady_apply')
    SELECT EXISTS (
        SELECT FROM current JOIN pg_namespace ON oid = pronamespace WHERE nspname = current_schema()
    ), (
        SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = 'tower_steady_records' AND pg_table_is_visible(pg_class.oid)
            AND nspname <> current_schema() AND relnamespace NOT IN (TABLE current)
    )";

/// A transaction or its beginning, which can be run again if it was rolled back.
pub(super) trait Exchange: Sync {
    type Output;

    fn run(&self, on: &mut Connection) -> impl Future<Output = sqlx::Result<Self::Output>> + Send;
}
