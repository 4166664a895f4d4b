//! The store in SQLite.

mod file;
mod records;
mod windows;

use std::path::{Path, PathBuf};

use http::Response;
use sqlx::pool::PoolConnection;
use sqlx::{Executor, Sqlite, SqliteConnection, Transaction};

use self::file::{File, Writer, failed, is_locked};
use super::batch::{
    Answer, Answers, Backend, Batcher, DEFAULT_SHARE, Decision, Download, Placement, RecordAnswer,
    RecordOp, Traffic, forward_store,
};
use super::share::Share;
use super::sql::{self, Sweeper};
use super::{Change, Claim, Saved, Standings, StoreError};
use crate::clock::{Clock, Time};
use crate::debug::opaque_debug;
use crate::work::CommitError;

/// A store in a file, for servers on one machine. It needs no database server.
///
/// Records survive a crash and a power cut, and several processes can have the file open at once,
/// as during a rolling deploy. A handler can [`commit`](Self::commit) its response together with its
/// effects. Expired rows are deleted while the store is in use, and the file then shrinks.
///
/// Rate limits go in a second file, whose name ends in `-limits`, so that they never wait for a
/// record or a handler. Both must be on a local disk. Clones share the connections.
///
/// ```no_run
/// use tower_steady::store::SqliteStore;
///
/// # async fn open() -> Result<(), Box<dyn std::error::Error>> {
/// let store = SqliteStore::open("steady.db").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqliteStore(Batcher<Files>);

/// Sets up a [`SqliteStore`].
#[derive(Debug)]
#[must_use]
pub struct SqliteStoreBuilder {
    path: PathBuf,
    max_caller_bytes: u64,
    time: Time,
}

opaque_debug!(SqliteStore);
forward_store!(SqliteStore);

impl SqliteStoreBuilder {
    /// The records that one caller may hold before its new keys are refused: 4 GiB.
    pub fn max_caller_bytes(self, max_caller_bytes: u64) -> Self {
        Self { max_caller_bytes, ..self }
    }

    /// The store's clock, of which it reads the wall time.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: Time::new(clock), ..self }
    }

    /// Opens the files, and creates them and their tables unless they exist.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, or a file cannot be written or is no SQLite database.
    pub async fn open(self) -> Result<SqliteStore, StoreError> {
        let share = Share::new(self.max_caller_bytes).map_err(StoreError::unsent)?;
        // To SQLite, some relative names stand for a database that ends with its connection.
        let path = std::path::absolute(self.path).map_err(StoreError::unsent)?;
        let mut limits = path.clone().into_os_string();
        limits.push("-limits");
        let (records, windows) = (include_str!("records.sql"), include_str!("windows.sql"));
        Ok(SqliteStore(Batcher::new(Files {
            records: File::open(&path, records).await?,
            windows: File::open(limits.as_ref(), windows).await?,
            share,
            time: self.time,
            sweeper: Sweeper::new(),
        })))
    }
}

impl SqliteStore {
    /// Opens the store at `path` with the defaults, and creates it unless it exists.
    ///
    /// The file may be your application's own database.
    ///
    /// # Errors
    ///
    /// As for [`SqliteStoreBuilder::open`].
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        Self::builder(path).open().await
    }

    /// Starts from the defaults.
    pub fn builder(path: impl AsRef<Path>) -> SqliteStoreBuilder {
        let path = path.as_ref().to_owned();
        SqliteStoreBuilder { path, max_caller_bytes: DEFAULT_SHARE, time: Time::default() }
    }

    /// Begins a transaction on the store's file, for your own tables.
    ///
    /// SQLite has one writer at a time, so new keys wait until the transaction ends: keep it short.
    /// End it with [`commit`](Self::commit). [`Work::commit`](crate::Work::commit) needs a write of
    /// its own, and fails while its request has a transaction open.
    ///
    /// # Errors
    ///
    /// If another writer keeps the lock for five seconds.
    pub async fn begin(&self) -> sqlx::Result<Transaction<'static, Sqlite>> {
        self.0.backend().records.lend().await
    }

    /// Commits a handler's transaction together with the response that its key will replay.
    ///
    /// After any crash, either both exist or neither does, so the outcome is never unknown. This is
    /// the request's commit point, in place of [`Work::commit`](crate::Work::commit): name the route
    /// in `handler_commits`. A request without a key commits just the transaction.
    ///
    /// ```
    /// use http::{Response, StatusCode};
    /// use tower_steady::store::SqliteStore;
    ///
    /// async fn pay(store: SqliteStore) -> Result<Response<String>, Box<dyn std::error::Error>> {
    ///     let mut transaction = store.begin().await?;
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
        mut transaction: Transaction<'static, Sqlite>,
        response: &Response<impl AsRef<[u8]>>,
    ) -> Result<(), CommitError> {
        sql::commit(response, |claim, saved| async move {
            // Some errors make SQLite roll back, and the record would then be written on its own.
            if transaction.execute("BEGIN").await.is_ok() {
                return Err(StoreError::unsent("SQLite had rolled the transaction back"));
            }
            if let Some(claim) = claim {
                let (files, finish) =
                    (self.0.backend(), [RecordOp::Update(claim, Change::Finish(saved))]);
                let answers = records::apply(&mut transaction, &finish, &files.share, files.now());
                let answer = answers.await.map_err(failed)?.pop().transpose()?;
                if !matches!(answer, Some(RecordAnswer::Changed(true))) {
                    return Ok(false);
                }
            }
            transaction.commit().await.map(|()| true).map_err(failed)
        })
        .await
    }
}

struct Files {
    records: File,
    windows: File,
    share: Share,
    time: Time,
    sweeper: Sweeper,
}

enum Connection {
    Locked(Writer),
    Unlocked(PoolConnection<Sqlite>),
}

impl Connection {
    fn get(&mut self) -> &mut SqliteConnection {
        match self {
            Self::Locked(writer) => writer,
            Self::Unlocked(connection) => connection,
        }
    }

    async fn commit<T>(self, answers: sqlx::Result<Vec<Answer<T>>>) -> Answers<T> {
        let answers = answers.map_err(failed)?;
        if let Self::Locked(writer) = self {
            writer.commit().await.map_err(failed)?;
        }
        Ok(answers)
    }
}

impl Files {
    fn now(&self) -> u64 {
        self.time.unix().as_micros() as u64
    }

    /// Commits a batch of records, but does not sync it.
    async fn write(&self, mut connection: Connection, batch: &[RecordOp]) -> Answers<RecordAnswer> {
        let mut done = 0;
        if let Some(write) = records::usual(batch, &self.share, self.now()) {
            done = match write.execute(connection.get()).await {
                Ok(result) => result.rows_affected() as usize,
                Err(error) if is_locked(&error) => 0,
                Err(error) => return Err(failed(error)),
            };
        }
        if done == batch.len() {
            return Ok(batch.iter().map(|_| Ok(RecordAnswer::Changed(true))).collect());
        }
        drop(connection);
        let rest = async {
            let mut connection =
                Connection::Locked(self.records.begin().await.map_err(StoreError::unsent)?);
            let answers = records::apply(connection.get(), batch, &self.share, self.now()).await;
            connection.commit(answers).await
        };
        rest.await.map_err(|error| if done > 0 { StoreError::new(error) } else { error })
    }

    fn sweep(&self) -> impl Future<Output = Answer<()>> + use<> {
        let (records, windows, now) = (self.records.clone(), self.windows.clone(), self.now());
        async move {
            windows.sweep(|| windows::delete_expired(now)).await.map_err(failed)?;
            records.sweep(|| records::delete_expired(now)).await.map_err(failed)
        }
    }
}

impl Backend for Files {
    type Connection = Connection;

    async fn allow_commit(&self, claim: &Claim) -> Answer<()> {
        const FIX: &str = "SQLite has one writer, and this request's own transaction has it; end that \
            with `SqliteStore::commit`, or call `Work::commit` before `SqliteStore::begin`";
        if self.records.is_lent_to(claim).await { Err(StoreError::unsent(FIX)) } else { Ok(()) }
    }

    async fn connect(&self, route: Placement) -> Answer<Connection> {
        self.sweeper.start_if_due(|| self.sweep());
        let connection = match route.traffic {
            Traffic::Limits => self.windows.begin().await.map(Connection::Locked),
            Traffic::Records | Traffic::Uploads => {
                self.records.writer().await.map(Connection::Unlocked)
            }
            Traffic::Downloads => self.records.reader().await.map(Connection::Unlocked),
        };
        connection.map_err(StoreError::unsent)
    }

    async fn decide(&self, mut connection: Connection, batch: &[Decision]) -> Answers<Standings> {
        let answers = windows::decide(connection.get(), batch, self.now()).await;
        let answers = connection.commit(answers).await?;
        self.windows.sync().await.map(|()| answers)
    }

    async fn apply(&self, connection: Connection, batch: &[RecordOp]) -> Answers<RecordAnswer> {
        let answers = self.write(connection, batch).await?;
        self.records.sync().await.map(|()| answers)
    }

    async fn download(&self, mut connection: Connection, batch: &[Download]) -> Answers<Saved> {
        let mut answers = Vec::new();
        for download in batch {
            answers.push(records::download(connection.get(), download).await.map_err(failed)?);
        }
        Ok(answers)
    }
}
