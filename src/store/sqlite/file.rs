//! One database file, and the connection through which this process writes to it.
//!
//! A batch is committed without waiting for the disk, and is answered once [`File::sync`] has synced
//! the write-ahead log. So the next batch is written meanwhile. A handler's transaction syncs itself.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::query::Query;
use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, Executor, Row, Sqlite, SqlitePool, Transaction};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::store::batch::PATIENCE;
use crate::store::{Claim, StoreError};
use crate::work::Work;

/// Holds the file's write lock. Dropping it rolls back.
pub(super) type Writer = Transaction<'static, Sqlite>;

const BEGIN: &str = "BEGIN IMMEDIATE";

/// The most pages that one transaction gives back to the file system.
const VACUUM: &str = "PRAGMA incremental_vacuum(1024)";

/// A transaction that has ended gives its connection back in a task. This is ample for that to start.
const RETURN_TIME: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) struct File {
    /// SQLite has one writer at a time. With one connection, those in this process queue in order.
    writer: SqlitePool,
    /// For large responses, whose readers need no lock.
    readers: SqlitePool,
    log: Arc<Path>,
    /// The request whose handler has the writer.
    borrower: watch::Sender<Option<Work>>,
}

pub(super) fn failed(error: sqlx::Error) -> StoreError {
    const FULL: i32 = 13;
    if primary_code(&error) == Some(FULL) { StoreError::full() } else { StoreError::new(error) }
}

/// Whether another process has the write lock.
pub(super) fn is_locked(error: &sqlx::Error) -> bool {
    const BUSY: i32 = 5;
    primary_code(error) == Some(BUSY)
}

fn primary_code(error: &sqlx::Error) -> Option<i32> {
    Some(error.as_database_error()?.code()?.parse::<i32>().ok()? & 0xff)
}

/// Tries again for as long as another process has the lock. SQLite's own handler soon tries only
/// every 100 ms, and would seldom find a gap between that process's batches.
async fn insist<T, F>(mut attempt: impl FnMut() -> F) -> sqlx::Result<T>
where
    F: Future<Output = sqlx::Result<T>>,
{
    let give_up = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(error) if is_locked(&error) && Instant::now() < give_up => {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            result => return result,
        }
    }
}

/// A statement whose `{rows}` stand for a table of `count` rows of `width` parameters.
///
/// The table is padded to a power of two, so that few statements need preparing. Parameters that
/// are not bound are null, and the statement must leave those rows out.
pub(super) fn with_rows<'a>(
    sql: &str,
    width: usize,
    count: usize,
) -> Query<'a, Sqlite, SqliteArguments> {
    let row = format!("({}?),", "?,".repeat(width - 1));
    let rows = format!("(VALUES {})", row.repeat(count.next_power_of_two()).trim_end_matches(','));
    sqlx::query(AssertSqlSafe(sql.replace("{rows}", &rows)))
}

/// The most rows in one statement, which keeps it within SQLite's limit on parameters.
pub(super) const MAX_ROWS: usize = 128;

impl File {
    pub(super) async fn open(path: &Path, schema: &'static str) -> Result<Self, StoreError> {
        create_private(path).map_err(|error| {
            StoreError::unsent(format!("cannot create {}: {error}", path.display()))
        })?;
        let options = SqliteConnectOptions::new()
            .filename(path)
            // It still syncs a new log with its folder, and both files around a checkpoint.
            .synchronous(SqliteSynchronous::Normal)
            // Without this, macOS leaves what was synced in the drive's cache.
            .pragma("fullfsync", "ON")
            .pragma("journal_size_limit", (64 << 20).to_string())
            .pragma("wal_autocheckpoint", "8000")
            // A commit that has split a page looks through the whole cache, so a larger one is slower.
            .pragma("cache_size", "-4096")
            .pragma("temp_store", "MEMORY")
            .row_buffer_size(2 * MAX_ROWS);
        let pool = |connections| {
            let pool =
                SqlitePoolOptions::new().max_connections(connections).acquire_timeout(PATIENCE);
            pool.test_before_acquire(false).max_lifetime(None)
        };
        let borrower = watch::Sender::new(None);
        let returned = borrower.clone();
        let writer = pool(1).after_release(move |connection, _| {
            let was_lent = returned.send_replace(None).is_some();
            Box::pin(async move {
                if was_lent {
                    connection.execute("PRAGMA synchronous = NORMAL").await?;
                }
                Ok(true)
            })
        });
        let writer = writer.connect_lazy_with(options.clone().busy_timeout(Duration::ZERO));
        let log = set_up(&writer, schema).await.map_err(|error| {
            StoreError::unsent(format!("cannot open {}: {error}", path.display()))
        })?;
        Ok(Self { writer, readers: pool(1).connect_lazy_with(options), log, borrower })
    }

    /// Waits until all that has been committed, by any process, is on the disk.
    pub(super) async fn sync(&self) -> Result<(), StoreError> {
        let log = self.log.clone();
        // SQLite holds no lock on this file, which closing it would drop.
        let sync = move || std::fs::File::options().write(true).open(log)?.sync_data();
        tokio::task::spawn_blocking(sync).await.map_err(StoreError::new)?.map_err(StoreError::new)
    }

    /// Waits for the write lock.
    pub(super) async fn begin(&self) -> sqlx::Result<Writer> {
        insist(|| self.writer.begin_with(BEGIN)).await
    }

    /// The connection that writes, without the lock. Each statement takes that, or fails at once.
    pub(super) async fn writer(&self) -> sqlx::Result<PoolConnection<Sqlite>> {
        self.writer.acquire().await
    }

    /// Like [`begin`](Self::begin), for the handler that is running.
    pub(super) async fn lend(&self) -> sqlx::Result<Writer> {
        let begin = || AssertSqlSafe(format!("PRAGMA synchronous = FULL; {BEGIN}"));
        let writer = insist(|| self.writer.begin_with(begin())).await?;
        self.borrower.send_replace(Some(Work::current()));
        Ok(writer)
    }

    /// Whether the request that made `claim` has a transaction open.
    pub(super) async fn is_lent_to(&self, claim: &Claim) -> bool {
        let mut borrower = self.borrower.subscribe();
        let is_free = borrower.wait_for(|work| !work.as_ref().is_some_and(|it| it.holds(claim)));
        timeout(RETURN_TIME, is_free).await.is_err()
    }

    pub(super) async fn reader(&self) -> sqlx::Result<PoolConnection<Sqlite>> {
        self.readers.acquire().await
    }

    /// Runs `delete` until it finds nothing, and then shrinks the file. Others write in between.
    pub(super) async fn sweep(
        &self,
        delete: impl Fn() -> Query<'static, Sqlite, SqliteArguments>,
    ) -> sqlx::Result<()> {
        loop {
            let mut writer = self.begin().await?;
            // A step of the vacuum is a row. A file that was made without it has none.
            let is_over = delete().execute(&mut *writer).await?.rows_affected() == 0
                && (!has_much_free_space(&mut writer).await?
                    || writer.fetch_all(VACUUM).await?.is_empty());
            writer.commit().await?;
            if is_over {
                break;
            }
            // A gap in which another process can get the lock.
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        // The file shrinks only when the log is copied into it. This gives up if the file is in use.
        self.writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").await.map(drop)
    }
}

/// Returns the path of the write-ahead log.
async fn set_up(pool: &SqlitePool, schema: &'static str) -> sqlx::Result<Arc<Path>> {
    // The first takes effect only in a new file, and only before the second.
    let modes = "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL";
    let mode: String = insist(|| pool.fetch_all(modes)).await?[0].try_get(0)?;
    if mode != "wal" {
        return Err(sqlx::Error::Configuration("its file system has no write-ahead log".into()));
    }
    let mut writer = insist(|| pool.begin_with(BEGIN)).await?;
    writer.execute(schema).await?;
    let log = "SELECT file || '-wal' FROM pragma_database_list WHERE name = 'main'";
    let log: String = writer.fetch_one(log).await?.try_get(0)?;
    writer.commit().await?;
    Ok(Path::new(&log).into())
}

/// Under steady use new rows take the pages of expired ones, and moving them would be wasted work.
async fn has_much_free_space(writer: &mut Writer) -> sqlx::Result<bool> {
    let free =
        "SELECT freelist_count > page_count / 16 FROM pragma_freelist_count, pragma_page_count";
    writer.fetch_one(free).await?.try_get(0)
}

/// Responses are stored as they are, so a new file is for its owner alone. SQLite gives its log the
/// same permissions.
fn create_private(path: &Path) -> std::io::Result<()> {
    let mut options = std::fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    // An existing file must not be opened: closing it would drop this process's locks on it.
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
