//! Rate-limit windows in PostgreSQL. A batch locks its rows, applies `Window`, and writes back.
//!
//! Each of the two steps is one message of several statements, which works behind any pooler. Such a
//! message takes no parameters, so bytes go as Base64, and nothing else but numbers is put into it.
//!
//! The answer is known after the first step. It is given as soon as the second is on its way, unless
//! that has to reach the disk. The locks keep everybody else from reading the rows until it arrives.

use core::fmt::NumBuffer;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use futures_util::FutureExt;
use sqlx::{AssertSqlSafe, Executor, Row};
use tokio::sync::Mutex;

use super::database::{AWAIT_DISK, BEGIN, Connection, Database, Exchange, LIMIT_IDLING};
use crate::quota::Window;
use crate::store::batch::{Answer, Answers, Decision};
use crate::store::sql::Windows;
use crate::store::{Standings, StoreError};

/// Writes windows back behind their answers, one batch at a time.
#[derive(Default)]
pub(super) struct Writer {
    /// Whether the last write failed. Answers then wait until one succeeds, as a database that takes
    /// no writes would otherwise admit everything.
    has_failed: Arc<Mutex<bool>>,
}

impl Writer {
    pub(super) async fn decide(
        &self,
        database: Arc<Database>,
        connection: Connection,
        batch: &[Decision],
    ) -> Answers<Standings> {
        let locked = database.start(connection, 0, &batch).await;
        let ((answers, write), connection) = locked.map_err(StoreError::without_effect)?;
        if is_durable(batch) {
            return database.end(connection, write).await.map(|()| answers);
        }
        let mut has_failed = self.has_failed.clone().lock_owned().await;
        let must_wait = *has_failed;
        let mut writing = Box::pin(async move {
            let written = database.end(connection, write).await;
            *has_failed = written.is_err();
            written
        });
        if must_wait {
            writing.await?;
        } else if let Some(written) = writing.as_mut().now_or_never() {
            written?;
        } else {
            tokio::spawn(writing.map(|written| {
                if let Err(error) = written {
                    tracing::warn!(target: "tower_steady", %error, "a batch of admitted requests may not have been counted");
                }
            }));
        }
        Ok(answers)
    }
}

/// A crash may take the last moment from a short quota, which saves waiting for the disk.
fn is_durable(batch: &[Decision]) -> bool {
    let mut charges = batch.iter().flat_map(|decision| &decision.charges);
    charges.any(|it| it.quota.longest_wait() > Duration::from_hours(1))
}

/// Gives the answers, and the statements that write the windows back and commit.
impl Exchange for &[Decision] {
    type Output = (Vec<Answer<Standings>>, String);

    async fn run(&self, on: &mut Connection) -> sqlx::Result<Self::Output> {
        let mut windows = Windows::of(self);
        let ids = BASE64.encode(Vec::from_iter(windows.ids().flatten().copied()));
        let empty = BASE64.encode(Window::default().to_bytes());
        let durability = match is_durable(self) {
            true => AWAIT_DISK,
            false => "set_config('synchronous_commit', 'off', true)",
        };
        // The time is read after the locks are won.
        let lock = format!(
            "{BEGIN}; SELECT encode(state, 'base64')
            FROM tower_steady_lock_windows(decode('{ids}', 'base64'), decode('{empty}', 'base64')) state;
            SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint, {LIMIT_IDLING}, {durability}"
        );
        let mut rows = on.raw.fetch_all(AssertSqlSafe(lock)).await?;
        let now = rows.pop().ok_or(sqlx::Error::RowNotFound)?.try_get::<i64, _>(0)? as u64;
        let mut states = Vec::with_capacity(rows.len());
        for row in &rows {
            let lines: String = row.try_get::<&str, _>(0)?.split('\n').collect();
            states.push(BASE64.decode(lines).map_err(|error| sqlx::Error::Decode(error.into()))?);
        }
        states.iter().enumerate().for_each(|(place, state)| windows.load(place, state));

        let (answers, changed) = windows.decide(self, now);
        let (mut changes, mut starts) = (Vec::new(), Vec::new());
        for row in &changed {
            starts.push(changes.len() as u64 + 1);
            changes.extend_from_slice(&row.id);
            changes.extend_from_slice(&row.state);
        }
        let write = format!(
            "SELECT tower_steady_write_windows(decode('{}', 'base64'), '{}', '{}', '{}'); COMMIT",
            BASE64.encode(changes),
            array(starts.into_iter()),
            array(changed.iter().map(|row| row.state.len() as u64)),
            array(changed.iter().map(|row| row.expires / 60_000_000)),
        );
        Ok((answers, write))
    }
}

fn array(numbers: impl Iterator<Item = u64>) -> String {
    let list =
        numbers.fold(String::new(), |list, it| list + "," + it.format_into(&mut NumBuffer::new()));
    format!("{{{}}}", list.trim_start_matches(','))
}
