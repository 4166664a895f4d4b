//! Idempotency records in SQLite. A batch reads its rows under the file's write lock, applies
//! [`RecordState`] to them, and writes back those that changed. The usual batch, of new keys and
//! their results, is first tried as one statement that reads nothing back.

use std::collections::HashMap;

use bytes::Bytes;
use sqlx::query::Query;
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{Row as _, Sqlite, SqliteConnection};

use super::file::with_rows;
use crate::store::batch::{Answer, Download, LARGE, RecordAnswer, RecordOp, Stored};
use crate::store::share::{Share, WARN_FROM};
use crate::store::sql::{SWEEP_BYTES, SWEEP_ROWS, full_until, vanished};
use crate::store::{Change, Id, Key, RecordState, Saved, StoreError};

/// What a record costs besides its response, as counted against its caller's share.
const OVERHEAD: u64 = 512;

/// A row for each key, in order. `column2` is the size up to which a response is read with it.
const READ: &str = "SELECT coalesce(bytes, 0), state, size,
        iif(size <= column2, head, NULL), iif(size <= column2, body, NULL)
    FROM {rows} LEFT JOIN tower_steady_records ON key = column1
    LEFT JOIN tower_steady_shares ON caller = substr(column1, 1, 16) WHERE column1 NOTNULL";

const WRITE: &str = "INSERT INTO tower_steady_records SELECT * FROM {rows} WHERE column1 NOTNULL
    ON CONFLICT DO UPDATE SET (state, expires, size, head, body) =
        (excluded.state, excluded.expires, excluded.size, excluded.head, excluded.body)";

/// Like `WRITE`, for claims (of size 0) whose key has no row, and for results whose row is live,
/// unfinished and of the same token and fingerprint. It leaves out callers who hold `most` or more.
const WRITE_USUAL: &str = "WITH given (now, most) AS (VALUES (?, ?))
    INSERT INTO tower_steady_records SELECT * FROM {rows} WHERE column1 NOTNULL
        AND (column4 = 0 OR EXISTS (SELECT 1 FROM tower_steady_records WHERE key = column1))
        AND coalesce((SELECT bytes FROM tower_steady_shares WHERE caller = substr(column1, 1, 16)), 0)
            < (SELECT most FROM given)
    ON CONFLICT DO UPDATE SET (state, expires, size, head, body) =
        (excluded.state, excluded.expires, excluded.size, excluded.head, excluded.body)
    WHERE excluded.size > 0 AND expires > (SELECT now FROM given) AND state >= x'0200' AND state < x'0202'
        AND substr(state, 3, 24) = substr(excluded.state, 3, 24)";

/// The caller's first among the next records to expire, or else the last of those.
const NEXT_EXPIRY: &str =
    "SELECT coalesce(min(expires) FILTER (WHERE substr(key, 1, 16) = ?), max(expires), 0)
    FROM (SELECT key, expires FROM tower_steady_records WHERE size > 0 ORDER BY expires LIMIT 500)";

fn row_key(key: &Key) -> Vec<u8> {
    [key.caller.0.to_be_bytes(), key.id.0.to_be_bytes()].concat()
}

#[derive(Default)]
struct Row {
    state: Option<RecordState>,
    /// What it counts against its caller's share: nothing while its request runs.
    size: u64,
    response: Option<Saved>,
    is_damaged: bool,
    is_changed: bool,
}

impl Row {
    fn read(row: &SqliteRow) -> sqlx::Result<Self> {
        let Some(state) = row.try_get::<Option<&[u8]>, _>(1)? else { return Ok(Self::default()) };
        let (state, size) =
            (RecordState::from_bytes(state), row.try_get::<i64, _>(2)?.max(0) as u64);
        let response = response(row, 3)?;
        let read = response.as_ref().map_or(0, Saved::size) as u64;
        let is_whole = size <= OVERHEAD + read || size > OVERHEAD + LARGE as u64;
        Ok(Self {
            is_damaged: state.is_none() || !is_whole,
            state,
            size,
            response,
            is_changed: false,
        })
    }

    fn stored(&self) -> Stored {
        match &self.response {
            None if self.size > OVERHEAD => Stored::Large((self.size - OVERHEAD) as usize),
            response => Stored::Inline(response.clone()),
        }
    }

    /// `used` is what the row's caller holds.
    fn set(
        &mut self,
        state: Option<RecordState>,
        response: Option<&Saved>,
        used: &mut u64,
        now: u64,
    ) {
        let has_ended = state.is_some_and(|it| it.is_live(now) && !it.is_running(now));
        let size = if has_ended { OVERHEAD + response.map_or(0, Saved::size) as u64 } else { 0 };
        *used = (*used + size).saturating_sub(self.size);
        *self =
            Self { state, size, response: response.cloned(), is_damaged: false, is_changed: true };
    }

    fn apply(
        &mut self,
        operation: &RecordOp,
        share: &Share,
        used: &mut u64,
        now: u64,
    ) -> Answer<RecordAnswer> {
        let live = self.state.filter(|state| state.is_live(now));
        let is_changed = match (operation, live) {
            (RecordOp::Forget(_), _) if self.is_damaged || live.is_some() => {
                self.set(None, None, used, now);
                true
            }
            _ if self.is_damaged => return Err(StoreError::damaged("record")),
            (RecordOp::Claim(claim), None) => {
                share.watch(claim.key.caller, *used);
                if used.saturating_sub(self.size) >= share.max {
                    return Err(StoreError::full());
                }
                self.set(Some(RecordState::new(claim, now)), None, used, now);
                true
            }
            (_, None) => false,
            (RecordOp::Update(claim, change), Some(state)) => {
                let next = state.update(claim, change, now);
                if next.is_some() && !state.is_done() {
                    let response =
                        operation.response().filter(|_| *used <= share.max_with_running());
                    self.set(next, response, used, now);
                }
                next.is_some()
            }
            (_, Some(state)) => return Ok(operation.found(&state, self.stored(), now)),
        };
        Ok(RecordAnswer::Changed(is_changed))
    }
}

/// The response in two columns from `first`.
fn response(row: &SqliteRow, first: usize) -> sqlx::Result<Option<Saved>> {
    let part =
        |column| row.try_get::<Option<&[u8]>, _>(column).map(|it| it.map(Bytes::copy_from_slice));
    Ok(part(first)?.zip(part(first + 1)?).map(|(head, body)| Saved { head, body }))
}

type Statement<'a> = Query<'a, Sqlite, SqliteArguments>;

fn bind_row<'a>(write: Statement<'a>, key: &Key, row: &Row) -> Statement<'a> {
    // A forgotten record is left empty and expired, for the sweep to delete.
    let state = row.state.unwrap_or(RecordState::EXPIRED);
    let (head, body) = row.response.as_ref().map(|it| (&it.head[..], &it.body[..])).unzip();
    let write = write.bind(row_key(key)).bind(state.to_bytes().to_vec());
    write.bind(state.expires() as i64).bind(row.size as i64).bind(head).bind(body)
}

/// The statement for a batch of only claims and results. If it changes a row for each, all of them
/// have succeeded. Otherwise the batch must be [`apply`]d, which repeats nothing that is done.
pub(super) fn usual(batch: &[RecordOp], share: &Share, now: u64) -> Option<Statement<'static>> {
    let (mut rows, mut added) = (Vec::with_capacity(batch.len()), 0);
    for operation in batch {
        let state = match operation {
            RecordOp::Claim(claim) => {
                Some(RecordState::new(claim, now)).filter(|it| it.is_running(now))?
            }
            RecordOp::Update(claim, finish @ Change::Finish(_)) => RecordState::new(claim, now)
                .update(claim, finish, now)
                .filter(|it| it.is_live(now))?,
            _ => return None,
        };
        rows.push_mut(Row::default()).set(Some(state), operation.response(), &mut added, now);
    }
    // Below this, no share needs a warning or a refusal.
    let most = (share.max as f64 * WARN_FROM) as i64 - added as i64;
    let write = with_rows(WRITE_USUAL, 6, batch.len()).bind(now as i64).bind(most);
    Some(batch.iter().zip(&rows).fold(write, |write, (it, row)| bind_row(write, it.key(), row)))
}

pub(super) async fn apply(
    connection: &mut SqliteConnection,
    batch: &[RecordOp],
    share: &Share,
    now: u64,
) -> sqlx::Result<Vec<Answer<RecordAnswer>>> {
    let read = batch.iter().fold(with_rows(READ, 2, batch.len()), |read, operation| {
        read.bind(row_key(operation.key())).bind(OVERHEAD as i64 + LARGE as i64)
    });
    let (mut rows, mut shares) = (HashMap::with_capacity(batch.len()), HashMap::new());
    let mut answers = Vec::with_capacity(batch.len());
    for (operation, stored) in batch.iter().zip(read.fetch_all(&mut *connection).await?) {
        let key = *operation.key();
        let used = shares.entry(key.caller).or_insert(stored.try_get::<i64, _>(0)?.max(0) as u64);
        let row = rows.entry(key).or_insert(Row::read(&stored)?);
        answers.push(row.apply(operation, share, used, now));
    }

    rows.retain(|_, row| row.is_changed);
    if !rows.is_empty() {
        let write = with_rows(WRITE, 6, rows.len());
        let write = rows.iter().fold(write, |write, (key, row)| bind_row(write, key, row));
        write.execute(&mut *connection).await?;
    }

    let mut refusals = HashMap::<Id, StoreError>::new();
    for (operation, answer) in batch.iter().zip(&mut answers) {
        let (caller, Err(error)) = (operation.key().caller, answer) else { continue };
        if let (true, Some(refusal)) = (error.is_full(), refusals.get(&caller)) {
            *error = refusal.clone();
        } else if error.is_full() {
            let next = sqlx::query_scalar(NEXT_EXPIRY).bind(caller.0.to_be_bytes().to_vec());
            let expires: i64 = next.fetch_one(&mut *connection).await?;
            *error = full_until(expires.max(0) as u64, now);
            refusals.insert(caller, error.clone());
        }
    }
    Ok(answers)
}

pub(super) async fn download(
    connection: &mut SqliteConnection,
    download: &Download,
) -> sqlx::Result<Answer<Saved>> {
    let read = sqlx::query("SELECT state, head, body FROM tower_steady_records WHERE key = ?");
    let Some(row) = read.bind(row_key(&download.key)).fetch_optional(connection).await? else {
        return Ok(Err(vanished()));
    };
    let is_same =
        RecordState::from_bytes(row.try_get(0)?).is_some_and(|it| it.token == download.token);
    Ok(response(&row, 1)?.filter(|_| is_same).ok_or_else(vanished))
}

pub(super) fn delete_expired(now: u64) -> Statement<'static> {
    let delete = "DELETE FROM tower_steady_records WHERE rowid IN (
        SELECT row FROM (
            SELECT row, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before FROM (
                SELECT rowid AS row, size FROM tower_steady_records
                WHERE expires <= ? ORDER BY expires LIMIT ?))
        WHERE before < ?)";
    sqlx::query(delete).bind(now as i64).bind(SWEEP_ROWS).bind(SWEEP_BYTES)
}
