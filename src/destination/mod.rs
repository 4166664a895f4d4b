//! One record for each server that a client calls: its health, its retry budget, and each account's
//! quotas and pace.
//!
//! Everything here takes the time as an argument and returns a decision. The layers do the waiting.

mod account;
mod bucket;
mod budget;
mod health;
mod pace;
mod recent;
mod remaining;
#[cfg(test)]
mod tests;
mod windows;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use http::Uri;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use twox_hash::XxHash3_128;

pub(crate) use self::account::{Account, Answer, Blocked, Lane, Permit};
pub use self::budget::Budget;
pub(crate) use self::budget::Debt;
pub(crate) use self::health::{Contact, Health};
pub(crate) use self::pace::Throttle;
use self::recent::{Recent, Use};
use crate::clock::Time;
use crate::wire::allowance::Partitioning;

/// Why a call cannot go yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Block {
    /// Nothing can let it go earlier.
    Until(Instant),
    /// An answer to another call may let it go; at this time, look again anyway.
    Answer(Instant),
}

/// The records of all the servers that a stack or a layer has called lately.
pub(crate) struct Destinations {
    records: Mutex<Recent<Arc<Destination>>>,
    /// Secret, so that nobody can choose names that collide.
    seed: u64,
    /// Each destination that has lately failed, or is in debt, holds a clone.
    trouble: Arc<()>,
}

/// What is known of one origin.
pub(crate) struct Destination {
    /// Unique in this process.
    pub(crate) id: u64,
    /// The scheme, host and port; empty if requests name none.
    pub(crate) origin: String,
    /// What the server counts apart, once a response has shown that.
    pub(crate) partitioning: OnceLock<Partitioning>,
    state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) health: Health,
    pub(crate) debt: Debt,
    trouble: Option<Arc<()>>,
    accounts: Recent<Account>,
}

/// What pacing tells the retry layer about an attempt.
#[derive(Clone)]
pub(crate) struct Pacing {
    pub(crate) destination: Arc<Destination>,
    pub(crate) account: u64,
    pub(crate) answered_at: Instant,
    pub(crate) max_wait: Duration,
    pub(crate) is_after_failure: bool,
    /// Set if the attempt was refused, and pacing has taken it on to keep that from recurring.
    pub(crate) throttle: Option<Throttle>,
}

/// What a client has learned about one origin and credential, and how many calls are under way.
///
/// [`ClientStack::destinations`](crate::ClientStack::destinations) has an example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DestinationStatus {
    /// Such as `https://api.example:443`. Empty where requests name no host, as on a tonic channel.
    pub origin: String,
    /// The size of the tightest quota in the latest response that reported one.
    pub limit: Option<u64>,
    /// What was left of that quota.
    pub remaining: Option<u64>,
    /// The calls a second that are let through, if the server's refusals have shown a limit.
    pub rate: Option<f64>,
    /// How many calls are let through at once, if the server's refusals have shown such a limit.
    pub max_in_flight: Option<u32>,
    /// Attempts that have been sent, and have no response yet.
    pub in_flight: u32,
    /// Calls that are waiting for their turn.
    pub waiting: usize,
    /// The origin has stopped answering, so calls fail at once.
    pub is_down: bool,
}

/// A number that is never 0 and never repeats.
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// An origin's scheme, host and port, in one spelling.
pub(crate) fn origin(uri: &Uri) -> SmallVec<u8, 64> {
    let (scheme, (host, port)) = (uri.scheme_str().unwrap_or(""), host_and_port(uri));
    let mut text = SmallVec::new();
    for name in [scheme, " ", host, " "] {
        text.extend_from_slice_copy(name.as_bytes());
    }
    text.make_ascii_lowercase();
    text.extend_from_slice_copy(&port.to_be_bytes());
    text
}

/// `Uri::host` and `Uri::port` would each parse the authority anew, which shows in every call's time.
fn host_and_port(uri: &Uri) -> (&str, u16) {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let after = |mark| authority.bytes().rposition(|byte| byte == mark).map_or(0, |at| at + 1);
    let (start, colon) = (after(b'@'), after(b':'));
    let usual = if uri.scheme_str() == Some("https") { 443 } else { 80 };
    match colon > start && !authority.ends_with(']') {
        true => (&authority[start..colon - 1], authority[colon..].parse().unwrap_or(usual)),
        false => (&authority[start..], usual),
    }
}

impl Destinations {
    pub(crate) fn new() -> Arc<Self> {
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        Arc::new(Self { records: Mutex::default(), seed, trouble: Arc::default() })
    }

    /// Whether all are healthy and free of debt, so that a success changes nothing.
    #[inline]
    pub(crate) fn are_calm(&self) -> bool {
        Arc::strong_count(&self.trouble) == 1
    }

    /// Changes a destination's health or debt.
    pub(crate) fn update<T>(
        &self,
        record: &Destination,
        change: impl FnOnce(&mut State) -> T,
    ) -> T {
        let state = &mut *record.lock();
        let result = change(state);
        let is_troubled = state.health.failed_at().is_some() || !state.debt.is_settled();
        state.trouble = is_troubled.then(|| self.trouble.clone());
        result
    }

    /// A key for `text`, among those that share the key `within`.
    #[inline]
    pub(crate) fn key(&self, within: u64, text: &[u8]) -> u64 {
        // Seeds that differ in few bits would give texts that do the same key.
        let seed = (self.seed ^ within).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        XxHash3_128::oneshot_with_seed(seed, text) as u64
    }

    /// The record of `uri`'s origin. A URI that names none goes wherever its `transport` leads.
    pub(crate) fn get(&self, uri: &Uri, transport: u64, time: &Time) -> Arc<Destination> {
        let (scheme, (host, port)) = (uri.scheme_str().unwrap_or(""), host_and_port(uri));
        let key_of = |within, name: &str| match name.bytes().any(|it| it.is_ascii_uppercase()) {
            true => self.key(within, name.to_ascii_lowercase().as_bytes()),
            false => self.key(within, name.as_bytes()),
        };
        let within = match scheme {
            _ if uri.authority().is_none() => transport,
            "http" => port.into(),
            "https" => !u64::from(port),
            other => key_of(port.into(), other),
        };
        let key = key_of(within, host);
        let new = || {
            let origin = uri.scheme_str().map(|scheme| format!("{scheme}://{host}:{port}"));
            let origin = origin.unwrap_or_default().to_ascii_lowercase();
            let (partitioning, state) = Default::default();
            Arc::new(Destination { id: unique_id(), origin, partitioning, state })
        };
        let usage = |record: &Arc<Destination>| match Arc::strong_count(record) {
            1 => record.lock().usage(time.now()),
            _ => Use::Active,
        };
        self.records.lock().get_or_insert(key, new, usage).clone()
    }

    pub(crate) fn statuses(&self, now: Instant) -> Vec<DestinationStatus> {
        let records: Vec<_> = self.records.lock().values().cloned().collect();
        let mut statuses = Vec::new();
        for record in records {
            let state = record.lock();
            let is_down = state.health.is_down();
            let accounts = state.accounts.values();
            statuses.extend(accounts.map(|account| account.status(&record.origin, is_down, now)));
        }
        statuses.sort_by(|first, second| first.origin.cmp(&second.origin));
        statuses
    }
}

impl Destination {
    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    pub(crate) fn account(&mut self, key: u64, now: Instant) -> &mut Account {
        self.accounts.get_or_insert(key, Account::default, |account| account.usage(now))
    }

    fn usage(&self, now: Instant) -> Use {
        let is_troubled = self.health.is_down() || self.debt.is_owed(now);
        let accounts = self.accounts.values().map(|account| account.usage(now));
        accounts.fold(if is_troubled { Use::Holding } else { Use::Idle }, Use::max)
    }
}

impl Pacing {
    /// Holds every call of the attempt's account back for `wait`.
    pub(crate) fn pause(&self, wait: Duration) {
        let until = self.answered_at + wait.min(self.max_wait);
        self.destination.lock().account(self.account, self.answered_at).pause_until(until);
    }
}
