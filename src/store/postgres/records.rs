//! Idempotency records in PostgreSQL: the other side of `tower_steady_apply` in `schema.sql`.

use std::collections::HashMap;

use bytes::Bytes;
use sqlx::postgres::types::PgInterval;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Executor, PgConnection, Postgres, Row};

use super::database::{AWAIT_DISK, BEGIN, Connection, Exchange, LIMIT_IDLING};
use crate::store::batch::{Answer, Download, LARGE, RecordAnswer, RecordOp, Stored};
use crate::store::record::{Phase, micros};
use crate::store::share::Share;
use crate::store::sql::{SWEEP_BYTES, SWEEP_ROWS, full_until, vanished};
use crate::store::{Change, Claim, Id, Key, RecordState, Saved, StoreError};

type Statement<'a> = Query<'a, Postgres, PgArguments>;

fn interval(duration: std::time::Duration) -> PgInterval {
    PgInterval { microseconds: micros(duration) as i64, ..Default::default() }
}

fn by_key<'a>(sql: &'static str, key: &Key) -> Statement<'a> {
    sqlx::query(sql).bind(key.caller.0.to_be_bytes()).bind(key.id.0.to_be_bytes())
}

/// Runs a statement as a transaction of its own: in one round trip, unless there is a pooler.
async fn fetch(on: &mut Connection, statement: Statement<'_>) -> sqlx::Result<Vec<PgRow>> {
    if on.keeps_statements {
        return statement.fetch_all(&mut on.raw).await;
    }
    // The time that a large response takes to arrive counts as idle.
    on.raw
        .execute(AssertSqlSafe(format!(
            "{BEGIN}; SET LOCAL idle_in_transaction_session_timeout = '1min'"
        )))
        .await?;
    let rows = statement.persistent(false).fetch_all(&mut on.raw).await?;
    on.raw.execute("COMMIT").await?;
    Ok(rows)
}

pub(super) struct Batch<'a> {
    pub(super) operations: Vec<&'a RecordOp>,
    pub(super) share: &'a Share,
}

impl Batch<'_> {
    fn column<'a, T>(&'a self, cell: impl Fn(&'a RecordOp) -> T) -> Vec<T> {
        self.operations.iter().map(|operation| cell(operation)).collect()
    }

    fn statement(&self) -> Statement<'_> {
        let name = |operation: &RecordOp| match operation {
            RecordOp::Claim(_) => "claim",
            RecordOp::Update(_, Change::Renew) => "renew",
            RecordOp::Update(_, Change::Commit) => "commit",
            RecordOp::Update(_, Change::Finish(_)) => "finish",
            RecordOp::Update(_, Change::Abandon) => "abandon",
            RecordOp::Update(_, Change::Release) => "release",
            RecordOp::Inspect(_) => "inspect",
            RecordOp::Forget(_) => "forget",
        };
        let first_phase = |operation: &RecordOp| match operation {
            RecordOp::Claim(claim) => Some(if claim.committed { "committed" } else { "leased" }),
            _ => None,
        };
        sqlx::query("SELECT * FROM tower_steady_apply($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)")
            .bind(self.column(name))
            .bind(self.column(|it| it.key().caller.0.to_be_bytes()))
            .bind(self.column(|it| it.key().id.0.to_be_bytes()))
            .bind(self.column(|it| it.claim().map(|claim| claim.token as i64)))
            .bind(self.column(|it| it.claim().map(|claim| claim.fingerprint.0.to_be_bytes())))
            .bind(self.column(first_phase))
            .bind(self.column(|it| it.claim().map(|claim| interval(claim.lease))))
            .bind(self.column(|it| it.claim().map(|claim| interval(claim.ttl))))
            .bind(self.column(|it| it.response().map(|saved| &saved.head[..])))
            .bind(self.column(|it| it.response().map(|saved| &saved.body[..])))
            .bind(self.share.max as i64)
            .bind(self.share.max_with_running() as i64)
            .bind(LARGE as i32)
    }
}

/// Each answer is `None` for a claim that neither took its key nor found a record.
impl Exchange for Batch<'_> {
    type Output = Vec<Option<Answer<RecordAnswer>>>;

    async fn run(&self, on: &mut Connection) -> sqlx::Result<Self::Output> {
        let mut answers = self.column(|operation| {
            (!matches!(operation, RecordOp::Claim(_))).then_some(Ok(RecordAnswer::Changed(false)))
        });
        for row in fetch(on, self.statement()).await? {
            let place = (row.try_get::<i64, _>(0)? - 1) as usize;
            let operation = self.operations.get(place).ok_or(sqlx::Error::RowNotFound)?;
            answers[place] = Some(match row.try_get::<Option<i64>, _>(1)? {
                Some(used) => {
                    self.share.watch(operation.key().caller, used.max(0) as u64);
                    Ok(RecordAnswer::Changed(true))
                }
                None => found(operation, &row).ok_or_else(|| StoreError::damaged("record")),
            });
        }
        Ok(answers)
    }
}

/// Reads a live record, whose times are counted from now.
fn found(operation: &RecordOp, row: &PgRow) -> Option<RecordAnswer> {
    let part = |column| row.try_get::<Option<&[u8]>, _>(column).ok();
    let phase = match (row.try_get::<i16, _>(2).ok()?, row.try_get(3).ok()?) {
        (1, "leased") => Phase::Leased,
        (1, "committed") => Phase::Committed,
        (1, "done") => Phase::Done,
        _ => return None,
    };
    let stored = match (phase, row.try_get::<Option<i32>, _>(7).ok()?, part(8)?, part(9)?) {
        (_, None, None, None) => Stored::Inline(None),
        (Phase::Done, _, Some(head), Some(body)) => Stored::Inline(Some(saved(head, body))),
        (Phase::Done, Some(size), _, None) => Stored::Large(size as usize),
        _ => return None,
    };
    let state = RecordState {
        phase,
        token: row.try_get::<i64, _>(4).ok()? as u64,
        fingerprint: Id(u128::from_be_bytes(row.try_get(5).ok()?)),
        lease_ends: row.try_get::<i64, _>(6).ok()?.max(0) as u64,
        expires: u64::MAX,
    };
    Some(operation.found(&state, stored, 0))
}

fn saved(head: &[u8], body: &[u8]) -> Saved {
    Saved { head: Bytes::copy_from_slice(head), body: Bytes::copy_from_slice(body) }
}

/// Asks which of these callers' shares are full, and until when.
pub(super) struct FullShares<'a>(pub(super) Vec<[u8; 16]>, pub(super) &'a Share);

impl Exchange for FullShares<'_> {
    type Output = HashMap<Id, StoreError>;

    async fn run(&self, on: &mut Connection) -> sqlx::Result<Self::Output> {
        // The caller's first among the next records to expire, or else the last of those.
        let full = "WITH next AS (
                SELECT caller, expires FROM tower_steady_records WHERE size > 0 ORDER BY expires LIMIT 500
            )
            SELECT caller, (extract(epoch FROM coalesce(
                (SELECT min(expires) FROM next WHERE next.caller = share.caller),
                (SELECT max(expires) FROM next), now()) - clock_timestamp()) * 1000000)::bigint
            FROM tower_steady_shares share WHERE caller = ANY ($1) AND bytes >= $2";
        let rows = fetch(on, sqlx::query(full).bind(&self.0).bind(self.1.max as i64)).await?;
        let refusal = |row: &PgRow| {
            let caller = Id(u128::from_be_bytes(row.try_get(0)?));
            self.1.warn(caller, 1.0);
            Ok((caller, full_until(row.try_get::<i64, _>(1)?.max(0) as u64, 0)))
        };
        rows.iter().map(refusal).collect()
    }
}

impl Exchange for &[Download] {
    type Output = Vec<Answer<Saved>>;

    async fn run(&self, on: &mut Connection) -> sqlx::Result<Self::Output> {
        let read = "SELECT head, body FROM tower_steady_records
            WHERE caller = $1 AND id = $2 AND token = $3 AND head NOTNULL AND body NOTNULL";
        let mut answers = Vec::new();
        for Download { key, token, .. } in *self {
            answers.push(match fetch(on, by_key(read, key).bind(*token as i64)).await?.first() {
                Some(row) => Ok(saved(row.try_get(0)?, row.try_get(1)?)),
                None => Err(vanished()),
            });
        }
        Ok(answers)
    }
}

/// Deletes some expired rows, and answers whether there may be more.
pub(super) struct Sweep;

impl Exchange for Sweep {
    type Output = bool;

    async fn run(&self, on: &mut Connection) -> sqlx::Result<bool> {
        let sweep = format!(
            "{BEGIN}; SET LOCAL synchronous_commit = off;
            SELECT tower_steady_sweep({SWEEP_ROWS}, {SWEEP_BYTES}); COMMIT"
        );
        let rows = on.raw.fetch_all(AssertSqlSafe(sweep)).await?;
        rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)
    }
}

/// Marks a record done in a handler's transaction. False if it is done already, or was lost.
///
/// The caller's share is left alone, so that the transaction locks this one row only. Renewals may
/// not be in its snapshot, so a lapsed lease counts for as long as nobody has taken the key.
pub(super) async fn finish(
    transaction: &mut PgConnection,
    claim: &Claim,
    saved: Option<&Saved>,
) -> sqlx::Result<bool> {
    // A row written under a savepoint carries an id other than the transaction's.
    let finish = format!(
        "UPDATE tower_steady_records
        SET phase = 'done', head = $4, body = $5, expires = clock_timestamp() + $6
        WHERE caller = $1 AND id = $2 AND token = $3 AND version = 1 AND phase <> 'done'
        RETURNING xmin::text::bigint = txid_current() % 4294967296, {LIMIT_IDLING}, {AWAIT_DISK}"
    );
    let (head, body) = saved.map(|saved| (&saved.head[..], &saved.body[..])).unzip();
    let Key { caller, id } = claim.key;
    let finish = sqlx::query(AssertSqlSafe(finish)).persistent(false);
    let finish =
        finish.bind(caller.0.to_be_bytes()).bind(id.0.to_be_bytes()).bind(claim.token as i64);
    match finish.bind(head).bind(body).bind(interval(claim.ttl)).fetch_optional(transaction).await?
    {
        Some(row) if !row.try_get::<bool, _>(0)? => Err(sqlx::Error::InvalidArgument(
            "`commit` needs the outermost transaction, not a savepoint".into(),
        )),
        row => Ok(row.is_some()),
    }
}
