//! Idempotency records in PostgreSQL. Every function here runs inside a transaction.
//!
//! Times come from `clock_timestamp()`: `now()` would stand still while a statement waits for a lock.

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{PgConnection, Postgres, Row};

use super::database::query;
use crate::store::remote::{OVERHEAD, micros, unreadable};
use crate::store::{Change, Claim, Id, Key, Progress, Record, Saved, StoreError};

const VERSION: i16 = 1;

/// A statement on the live record of a claim, with `$1` to `$5` bound.
macro_rules! owned {
    ($claim:expr, $statement:literal, $condition:literal) => {
        by_claim(
            concat!(
                $statement,
                " WHERE caller = $1 AND id = $2 AND token = $3 AND version = 1",
                " AND expires > clock_timestamp() AND ",
                $condition
            ),
            $claim,
        )
    };
}

fn by_key<'a>(sql: &'static str, key: &Key) -> Query<'a, Postgres, PgArguments> {
    query(sql).bind(key.caller.0.to_be_bytes()).bind(key.id.0.to_be_bytes())
}

fn by_claim<'a>(sql: &'static str, claim: &Claim) -> Query<'a, Postgres, PgArguments> {
    let interval = |duration| sqlx::postgres::types::PgInterval {
        microseconds: micros(duration),
        ..Default::default()
    };
    by_key(sql, &claim.key)
        .bind(claim.token as i64)
        .bind(interval(claim.lease))
        .bind(interval(claim.ttl))
}

/// Returns the token and the record. It takes no lock, so it never waits for a handler's transaction.
pub(super) async fn read(
    connection: &mut PgConnection,
    key: &Key,
) -> sqlx::Result<Option<(u64, Record)>> {
    let select =
        "SELECT version, phase, lease_ends > clock_timestamp(), token, fingerprint, head, body
        FROM tower_steady_records WHERE caller = $1 AND id = $2 AND expires > clock_timestamp()";
    let row = by_key(select, key).fetch_optional(connection).await?;
    row.map(|row| record(&row).ok_or_else(|| sqlx::Error::Decode(unreadable("record").into())))
        .transpose()
}

fn record(row: &PgRow) -> Option<(u64, Record)> {
    let part = |column| row.try_get::<Option<Vec<u8>>, _>(column).ok();
    let progress = match (row.try_get(0).ok()?, row.try_get(1).ok()?, part(5)?, part(6)?) {
        (VERSION, "leased", None, None) => Progress::Running,
        (VERSION, "committed", None, None) if row.try_get(2).ok()? => Progress::Running,
        (VERSION, "committed", None, None) => Progress::Unknown,
        (VERSION, "done", None, None) => Progress::Done(None),
        (VERSION, "done", Some(head), Some(body)) => {
            Progress::Done(Some(Saved { head: head.into(), body: body.into() }))
        }
        _ => return None,
    };
    let fingerprint = Id(u128::from_be_bytes(row.try_get(4).ok()?));
    Some((row.try_get::<i64, _>(3).ok()? as u64, Record { fingerprint, progress }))
}

/// The inner error is that of a share that is used up.
pub(super) async fn claim(
    connection: &mut PgConnection,
    claim: &Claim,
    max_caller_bytes: u64,
) -> sqlx::Result<Result<Option<Record>, StoreError>> {
    // Expired rows are in the share until they are swept. A caller who is over it has those
    // among the next to go taken off.
    let insert = "WITH share AS (
            SELECT coalesce(sum(bytes), 0) + $8 - $9 AS excess FROM tower_steady_shares WHERE caller = $1
        ), room AS (
            SELECT CASE WHEN excess <= 0 THEN true ELSE excess <= (
                SELECT coalesce(sum(size), 0) FROM (
                    SELECT caller, size FROM tower_steady_records
                    WHERE expires <= (SELECT clock_timestamp()) ORDER BY expires LIMIT 500
                ) AS expired WHERE caller = $1
            ) END AS fits FROM share
        ), taken AS (
            INSERT INTO tower_steady_records AS old
            SELECT $1, $2, 1, CASE WHEN $7 THEN 'committed' ELSE 'leased' END, $3, $6, ends,
                CASE WHEN $7 THEN ends + $5 ELSE ends END, $8
            FROM room, (SELECT clock_timestamp() + $4 AS ends) AS lease WHERE fits
            ON CONFLICT (caller, id) DO UPDATE
            SET (version, phase, token, fingerprint, lease_ends, expires, size, head, body) = (
                excluded.version, excluded.phase, excluded.token, excluded.fingerprint,
                excluded.lease_ends, excluded.expires, excluded.size, NULL, NULL)
            WHERE old.expires <= clock_timestamp()
            RETURNING 1
        )
        SELECT fits, EXISTS (SELECT FROM taken) FROM room";
    let mut fits = true;
    // A rival's row is not in the snapshot of the statement that lost to it, so it is read anew.
    // Losing locks that row, so the loop goes on only if the row expires at that very moment.
    loop {
        if let Some((token, record)) = read(connection, &claim.key).await? {
            let is_repeat = token == claim.token && record.progress == Progress::Running;
            return Ok(Ok((!is_repeat).then_some(record)));
        } else if !fits {
            return Ok(Err(StoreError::full()));
        }
        let insert =
            by_claim(insert, claim).bind(claim.fingerprint.0.to_be_bytes()).bind(claim.committed);
        let insert = insert.bind(i64::from(OVERHEAD)).bind(max_caller_bytes.min(1 << 62) as i64);
        let outcome = insert.fetch_one(&mut *connection).await?;
        if outcome.try_get(1)? {
            return Ok(Ok(None));
        }
        fits = outcome.try_get(0)?;
    }
}

pub(super) async fn update(
    connection: &mut PgConnection,
    claim: &Claim,
    change: &Change,
) -> sqlx::Result<bool> {
    let hold = |lease, commits: bool| {
        owned!(
            &Claim { lease, ..*claim },
            "UPDATE tower_steady_records SET
                phase = CASE WHEN $6 THEN 'committed' ELSE phase END,
                lease_ends = clock_timestamp() + $4,
                expires = clock_timestamp() + CASE WHEN $6 OR phase = 'committed' THEN $4 + $5 ELSE $4 END",
            "phase <> 'done'"
        )
        .bind(commits)
    };
    let statement = match change {
        Change::Renew => hold(claim.lease, false),
        Change::Commit => hold(claim.lease, true),
        Change::Abandon => hold(Default::default(), false),
        Change::Release => owned!(claim, "DELETE FROM tower_steady_records", "phase <> 'done'"),
        Change::Finish(saved) => {
            finish(connection, claim, saved.as_ref()).await?;
            // Also for a record that the handler's own transaction has finished.
            owned!(
                claim,
                "UPDATE tower_steady_records SET size = $6 + coalesce(length(head) + length(body), 0)",
                "phase = 'done'"
            )
            .bind(i64::from(OVERHEAD))
        }
    };
    Ok(statement.execute(connection).await?.rows_affected() > 0)
}

pub(super) enum Finished {
    No,
    Yes,
    /// So far as a savepoint goes, whose release is no commit.
    InSavepoint,
}

/// Marks a record done, unless it is already or the claim has lost it.
///
/// The caller's share is left alone, so that a handler's transaction locks this one row only.
pub(super) async fn finish(
    connection: &mut PgConnection,
    claim: &Claim,
    saved: Option<&Saved>,
) -> sqlx::Result<Finished> {
    // A row written under a savepoint carries an id other than the transaction's.
    let finish = owned!(
        claim,
        "UPDATE tower_steady_records
        SET phase = 'done', head = $6, body = $7, expires = clock_timestamp() + $5",
        "phase <> 'done' RETURNING xmin::text::bigint = txid_current() % 4294967296"
    );
    let (head, body) = saved.map(|saved| (&saved.head[..], &saved.body[..])).unzip();
    Ok(match finish.bind(head).bind(body).fetch_optional(connection).await? {
        None => Finished::No,
        Some(row) if row.try_get(0)? => Finished::Yes,
        Some(_) => Finished::InSavepoint,
    })
}

pub(super) async fn forget(connection: &mut PgConnection, key: &Key) -> sqlx::Result<bool> {
    let delete = "DELETE FROM tower_steady_records
        WHERE caller = $1 AND id = $2 AND expires > clock_timestamp()";
    Ok(by_key(delete, key).execute(connection).await?.rows_affected() > 0)
}
