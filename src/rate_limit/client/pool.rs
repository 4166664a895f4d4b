//! The learned quotas of every origin and credential, and the requests in flight against them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Response;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::learned::{Answer, Learned, MEMORY, Ticket};
use crate::clock::Time;
use crate::store::Id;
use crate::wire::{advice, allowance, grpc};

/// How many pools that have no call under way are kept.
const MAX_POOLS: usize = 4096;

#[derive(Default)]
pub(super) struct Pool {
    pub(super) learned: Mutex<Learned>,
    pub(super) answered: Notify,
}

#[derive(Default)]
pub(super) struct Pools(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    pools: HashMap<Id, (Arc<Pool>, Instant)>,
    /// Twice what the last sweep kept, so that sweeping takes constant time a call.
    sweep_at: usize,
}

impl Pools {
    pub(super) fn get(&self, id: Id, now: Instant) -> Arc<Pool> {
        let mut registry = self.0.lock();
        if registry.pools.len() >= registry.sweep_at.max(64) {
            registry.sweep(now);
        }
        let (pool, last_used) = registry.pools.entry(id).or_insert_with(|| (Arc::default(), now));
        *last_used = now;
        pool.clone()
    }
}

impl Registry {
    /// Keeps the pools in use, then those that hold requests back, then the most recent.
    fn sweep(&mut self, now: Instant) {
        let rank = |(pool, last_used): &(Arc<Pool>, Instant)| {
            (Arc::strong_count(pool) > 1, pool.learned.lock().is_holding(now), *last_used)
        };
        let mut ranks: Vec<_> = self.pools.iter().map(|(id, entry)| (rank(entry), *id)).collect();
        ranks.sort_unstable_by(|first, second| second.cmp(first));
        for (place, ((is_in_use, is_holding, last_used), id)) in ranks.into_iter().enumerate() {
            if !is_in_use && (place >= MAX_POOLS / 2 || !(is_holding || last_used + MEMORY > now)) {
                self.pools.remove(&id);
            }
        }
        self.sweep_at = self.pools.len() * 2;
        self.pools.shrink_to(self.sweep_at);
    }
}

/// A request that counts as in flight until this is dropped.
pub(super) struct Flight<'a> {
    pub(super) pool: &'a Pool,
    pub(super) ticket: Ticket,
    pub(super) answer: Option<Answer>,
    pub(super) time: &'a Time,
    pub(super) max_wait: Duration,
}

impl Flight<'_> {
    pub(super) fn land<B>(mut self, response: &Response<B>) {
        let (status, headers) = (response.status(), response.headers());
        let now = match advice::date(headers) {
            Some(date) => self.pool.learned.lock().server_time(date, self.time.now()),
            None => self.time.unix(),
        };
        let is_success = status.as_u16() < 400 && grpc::status(headers).unwrap_or(0) == 0;
        self.answer =
            allowance::signal(status, headers, now).map(|signal| Answer { signal, is_success });
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.pool.learned.lock().finish(self.ticket, self.answer, self.max_wait, self.time.now());
        self.pool.answered.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_off_credentials_are_bounded_and_evict_no_pool_in_use() {
        let (pools, now) = (Pools::default(), Instant::now());
        let busy = pools.get(Id(0), now);
        for n in 1..20_000 {
            pools.get(Id(n), now);
            assert!(pools.0.lock().pools.len() <= MAX_POOLS);
        }
        assert!(Arc::ptr_eq(&busy, &pools.get(Id(0), now)));
    }
}
