//! The store in PostgreSQL.

mod database;
mod records;
mod windows;

use std::sync::Arc;

use http::Response;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection as _, Executor, PgPool, Postgres, Transaction};

use self::database::{Connection, Database, failed};
use self::records::{Batch, FullShares, Sweep};
use super::batch::{
    Answer, Answers, Backend, Batcher, DEFAULT_SHARE, Decision, Download, Placement, RecordAnswer,
    RecordOp, forward_store,
};
use super::share::Share;
use super::sql::{self, Sweeper};
use super::{Saved, Standings, StoreError};
use crate::debug::opaque_debug;
use crate::work::CommitError;

/// A store in PostgreSQL. It works behind PgBouncer in transaction mode.
///
/// Records survive any crash, and a handler can [`commit`](Self::commit) its response together with
/// its effects. Expired rows are swept in small batches while the store is in use. The tables are in
/// the first schema of the `search_path`.
///
/// The store opens up to ten connections of its own as it needs them, and its clones share them.
///
/// ```no_run
/// use tower_steady::store::PostgresStore;
///
/// # async fn open() -> Result<(), Box<dyn std::error::Error>> {
/// let store = PostgresStore::open("postgres://shop@127.0.0.1/shop").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PostgresStore(Batcher<Tables>);

/// Sets up a [`PostgresStore`].
#[must_use]
pub struct PostgresStoreBuilder {
    pool: PgPool,
    max_caller_bytes: u64,
}

opaque_debug!(PostgresStore, PostgresStoreBuilder);
forward_store!(PostgresStore);

impl PostgresStoreBuilder {
    /// The records that one caller may hold before its new keys are refused: 4 GiB.
    pub fn max_caller_bytes(self, max_caller_bytes: u64) -> Self {
        Self { max_caller_bytes, ..self }
    }

    /// Creates or upgrades the tables if need be. Any number of servers can do so at once.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, the database does not answer, or the tables cannot be set up.
    pub async fn connect(self) -> Result<PostgresStore, StoreError> {
        let share = Share::new(self.max_caller_bytes).map_err(StoreError::unsent)?;
        let database = Arc::new(Database::new(self.pool));
        database.migrate().await?;
        let (windows, sweeper) = (windows::Writer::default(), Sweeper::new());
        Ok(PostgresStore(Batcher::new(Tables { database, windows, share, sweeper })))
    }
}

impl PostgresStore {
    /// The SQL that creates or upgrades the tables, for those who run their own migrations.
    pub const SCHEMA: &str = database::SCHEMA;

    /// Connects to a URL, with the defaults and a new [`pool`](Self::pool) for your handlers.
    ///
    /// That pool also works behind PgBouncer with its default settings, which one from
    /// `PgPool::connect` does not.
    ///
    /// # Errors
    ///
    /// As for [`PostgresStoreBuilder::connect`].
    pub async fn open(url: &str) -> Result<Self, StoreError> {
        let pool = async {
            // PgBouncer refuses this start-up parameter. Floats are exact without it since version 12.
            let mut options = url.parse::<PgConnectOptions>()?.extra_float_digits(None);
            let mut connection = options.connect().await?;
            if !database::is_direct(&mut connection).await? {
                options = options.statement_cache_capacity(0);
            }
            connection.close().await?;
            Ok::<_, sqlx::Error>(PgPoolOptions::new().connect_lazy_with(options))
        };
        Self::connect(pool.await.map_err(StoreError::unsent)?).await
    }

    /// Connects as your own pool does, with the defaults.
    ///
    /// # Errors
    ///
    /// As for [`PostgresStoreBuilder::connect`].
    pub async fn connect(pool: PgPool) -> Result<Self, StoreError> {
        Self::builder(pool).connect().await
    }

    /// Starts from the defaults.
    pub fn builder(pool: PgPool) -> PostgresStoreBuilder {
        PostgresStoreBuilder { pool, max_caller_bytes: DEFAULT_SHARE }
    }

    /// The pool for your own queries. The store takes no connection from it.
    pub fn pool(&self) -> &PgPool {
        &self.0.backend().database.pool
    }

    /// Commits a handler's transaction together with the response that its key will replay.
    ///
    /// After any crash, either both exist or neither does, so the outcome is never unknown. This is
    /// the request's commit point, in place of [`Work::commit`](crate::Work::commit): name the route in
    /// `handler_commits`. A request without a key commits just the transaction.
    ///
    /// ```
    /// use http::{Response, StatusCode};
    /// use tower_steady::store::PostgresStore;
    ///
    /// async fn pay(store: PostgresStore) -> Result<Response<String>, Box<dyn std::error::Error>> {
    ///     let mut transaction = store.pool().begin().await?;
    ///     sqlx::query("INSERT INTO payments (cents) VALUES (500)").execute(&mut *transaction).await?;
    ///     let response = Response::builder().status(StatusCode::CREATED).body("paid".to_owned())?;
    ///     store.commit(transaction, &response).await?;
    ///     Ok(response)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Answer with a status that the client retries, such as 503. That answer is never stored.
    ///
    /// After [`CommitError::Store`], or if this future is dropped, the transaction may have
    /// committed: the retry is then a replay, and otherwise a fresh run. After any other error it
    /// was rolled back.
    pub async fn commit(
        &self,
        mut transaction: Transaction<'_, Postgres>,
        response: &Response<impl AsRef<[u8]>>,
    ) -> Result<(), CommitError> {
        sql::commit(response, |claim, saved| async move {
            let is_held = match &claim {
                Some(claim) => records::finish(&mut transaction, claim, saved.as_ref()).await,
                // `COMMIT` would roll back without a word if an earlier statement has failed.
                None => transaction.execute("SELECT").await.map(|_| true),
            };
            if !is_held.map_err(failed)? {
                return Ok(false);
            }
            transaction.commit().await.map(|()| true).map_err(failed)
        })
        .await
    }
}

struct Tables {
    database: Arc<Database>,
    windows: windows::Writer,
    share: Share,
    sweeper: Sweeper,
}

impl Tables {
    /// Answers the claims that neither took their key nor found a record. Either their caller's
    /// share is full, or the record in their way went at that very moment, and they can try again.
    async fn resolve(&self, claims: Vec<&RecordOp>) -> Answers<RecordAnswer> {
        let Self { database, share, .. } = self;
        let callers = claims.iter().map(|claim| claim.key().caller.0.to_be_bytes()).collect();
        let full =
            database.run(database.connection().await?, 0, &FullShares(callers, share)).await?;
        let refusal = |claim: &RecordOp| full.get(&claim.key().caller).cloned();
        let operations = Vec::from_iter(claims.iter().copied().filter(|it| refusal(it).is_none()));
        let mut again = Vec::new().into_iter();
        if !operations.is_empty() {
            let batch = Batch { operations, share };
            again = database.run(database.connection().await?, 0, &batch).await?.into_iter();
        }
        let answers =
            claims.iter().map(|claim| refusal(claim).map(Err).or_else(|| again.next()?));
        Ok(answers.map(|answer| answer.unwrap_or_else(|| Err(StoreError::busy()))).collect())
    }
}

impl Backend for Tables {
    type Connection = Connection;

    async fn connect(&self, _: Placement) -> Answer<Connection> {
        self.sweeper.start_if_due(|| {
            let database = self.database.clone();
            async move {
                while database.run(database.connection().await?, 0, &Sweep).await? {}
                Ok(())
            }
        });
        self.database.connection().await
    }

    async fn decide(&self, connection: Connection, batch: &[Decision]) -> Answers<Standings> {
        self.windows.decide(self.database.clone(), connection, batch).await
    }

    async fn apply(&self, connection: Connection, batch: &[RecordOp]) -> Answers<RecordAnswer> {
        let bytes = batch.iter().filter_map(RecordOp::response).map(Saved::size).sum();
        let all = Batch { operations: batch.iter().collect(), share: &self.share };
        let answers = self.database.run(connection, bytes, &all).await?;
        let open =
            Vec::from_iter(batch.iter().zip(&answers).filter(|it| it.1.is_none()).map(|it| it.0));
        let resolved =
            if open.is_empty() { Ok(Vec::new()) } else { Box::pin(self.resolve(open)).await };
        let mut resolved = resolved.map(Vec::into_iter);
        let mut next =
            || resolved.as_mut().map_err(|it| it.clone())?.next().ok_or_else(StoreError::busy)?;
        Ok(answers.into_iter().map(|answer| answer.unwrap_or_else(&mut next)).collect())
    }

    async fn download(&self, connection: Connection, batch: &[Download]) -> Answers<Saved> {
        self.database.run(connection, batch.iter().map(|it| it.size).sum(), &batch).await
    }
}
