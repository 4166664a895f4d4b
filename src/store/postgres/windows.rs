//! Rate-limit windows in PostgreSQL. A batch locks its rows, applies [`Window`], and writes back.

use std::collections::BTreeMap;

use sqlx::{PgConnection, Row};

use super::database::{Database, Durability, query};
use crate::quota::Window;
use crate::store::remote::{Decide, Job, Verdict, unreadable};
use crate::store::{Charge, StoreError};

type RowId = [u8; 24];

fn row_id(charge: &Charge) -> RowId {
    let mut id = [0; 24];
    id[..16].copy_from_slice(&charge.caller.0.to_be_bytes());
    id[16..].copy_from_slice(&charge.window().to_be_bytes());
    id
}

impl Decide for Database {
    type Request = Vec<Charge>;

    async fn decide(&self, jobs: &[Job<Vec<Charge>>]) -> Result<Vec<Verdict>, StoreError> {
        self.run(Durability::Relaxed, &jobs, async |connection| decide(connection, jobs).await)
            .await
    }
}

async fn decide(
    connection: &mut PgConnection,
    jobs: &[Job<Vec<Charge>>],
) -> sqlx::Result<Vec<Verdict>> {
    let ids: Vec<RowId> = jobs.iter().flat_map(|job| &job.request).map(row_id).collect();
    // Locking in order rules out a deadlock. The time is read after each lock is won.
    let lock = query(
        "INSERT INTO tower_steady_windows AS old
        SELECT DISTINCT id, $2, timestamptz 'epoch' FROM unnest($1) AS id ORDER BY id
        ON CONFLICT (id) DO UPDATE SET expires = old.expires
        RETURNING id, state, (extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
    );
    let rows =
        lock.bind(ids).bind(Window::default().to_bytes()).fetch_all(&mut *connection).await?;
    let (mut windows, mut now) = (BTreeMap::new(), 0);
    for row in &rows {
        now = now.max(row.try_get::<i64, _>(2)? as u64);
        let stored: &[u8] = row.try_get(1)?;
        if let Some(window) = Window::from_bytes(stored) {
            windows.insert(row.try_get::<RowId, _>(0)?, (window, stored));
        }
    }

    let verdicts = jobs.iter().map(|job| apply(&mut windows, &job.request, now)).collect();

    let (mut ids, mut states, mut minutes) = (Vec::new(), Vec::new(), Vec::new());
    for (id, (window, stored)) in windows {
        let state = window.to_bytes();
        if state != stored {
            ids.push(id);
            states.push(state);
            minutes.push(window.expires().div_ceil(60_000_000) as i64);
        }
    }
    if !ids.is_empty() {
        let write = query(
            "UPDATE tower_steady_windows AS old SET state = new.state, expires = to_timestamp(minute * 60)
            FROM unnest($1, $2, $3) AS new (id, state, minute) WHERE old.id = new.id AND old.id = ANY ($1)",
        );
        write.bind(ids).bind(states).bind(minutes).execute(connection).await?;
    }
    Ok(verdicts)
}

/// A window that could not be read is missing from `windows`, and fails only its own requests.
fn apply(windows: &mut BTreeMap<RowId, (Window, &[u8])>, charges: &[Charge], now: u64) -> Verdict {
    let mut admitted = true;
    for charge in charges {
        let (window, _) = windows.get_mut(&row_id(charge)).ok_or_else(|| unreadable("window"))?;
        admitted &= window.admits(&charge.quota, charge.action, now);
    }
    let standings = charges.iter().filter_map(|charge| {
        let (window, _) = windows.get_mut(&row_id(charge))?;
        Some(window.apply(&charge.quota, charge.action, admitted, now))
    });
    Ok(standings.collect())
}
