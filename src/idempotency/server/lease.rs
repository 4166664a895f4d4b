//! Owning a key: claiming it, renewing it and settling it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Server;
use crate::clock::{FOREVER, poll_lazily, until};
use crate::observe;
use crate::store::{Change, Claim, Id, Key, Record, StoreError, StoreFuture};
use crate::work::{Keep, Scope, Stage};

/// A key that this request holds, or may hold.
///
/// If it is dropped unsettled, as by a panic, it settles the key itself.
pub(super) struct Lease {
    pub(super) server: Arc<Server>,
    pub(super) stage: Stage,
    pub(super) claim: Claim,
    standing: Standing,
    /// Kept here so that waiting for readiness, the handler and the body do not each start afresh.
    next_renewal: Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// The store has been asked and has not answered, so the claim may yet arrive.
    Doubtful,
    Held,
    /// The handler has started.
    InUse,
    Gone,
}

/// Why [`Lease::keep_during`] gave up.
pub(super) enum Cut {
    Cancelled,
    TooLong,
}

impl Lease {
    /// For the request that this thread is polling. Nothing is claimed yet.
    #[inline]
    pub(super) fn new(server: Arc<Server>, key: Key, fingerprint: Id, ttl: Duration) -> Self {
        let stage = Scope::with_current(Scope::stage).flatten().unwrap_or_default();
        let claim = Claim {
            key,
            fingerprint,
            token: server.next_token.fetch_add(1, Relaxed),
            committed: !stage.is_marked(),
            lease: server.lease,
            ttl,
        };
        Self { server, stage, claim, standing: Standing::Gone, next_renewal: Mutex::default() }
    }

    pub(super) fn warn(&self, trouble: &str) {
        self.server.trouble.raise(&self.server.store.time, trouble);
    }

    /// Tries for the key, and returns the record that holds it if it is taken.
    pub(super) async fn claim(&mut self) -> Result<Option<Record>, StoreError> {
        let store = &self.server.store;
        let started = store.store.claim(&self.claim);
        if !matches!(started.peek(), Some(Some(_))) {
            // From here a hang-up no longer drops this request, which would lose the store's answer.
            self.stage.hold(store, &self.claim);
            self.standing = Standing::Doubtful;
        }
        let answer = store.run("claim", started).await;
        match &answer {
            Ok(None) => self.standing = Standing::Held,
            Err(error) if !error.is_full() => {}
            _ if self.standing == Standing::Gone => {}
            _ => self.let_go(),
        }
        answer
    }

    /// Notes that the handler is about to start. False if a timeout came first.
    pub(super) fn start(&mut self) -> bool {
        self.standing = Standing::InUse;
        self.stage.start()
    }

    /// Renews the lease while `work` runs.
    pub(super) async fn keep_during<F: Future>(
        &self,
        mut work: Pin<&mut F>,
    ) -> Result<F::Output, Cut> {
        let mut renewals = pin!(None);
        poll_fn(|cx| {
            if self.stage.is_cut_off() {
                return Poll::Ready(Err(Cut::Cancelled));
            }
            if let Poll::Ready(output) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(output));
            }
            let start = || Box::pin(self.renew(self.server.durability.run_time()));
            poll_lazily(renewals.as_mut(), cx, start).map(|()| Err(Cut::TooLong))
        })
        .await
    }

    /// Ends after `limit`. A lost lease needs no action here: the store refuses the commit and the result.
    async fn renew(&self, limit: Duration) {
        let (store, third) = (&self.server.store, (self.claim.lease / 3).min(FOREVER));
        let (time, started) = (&store.time, store.time.now());
        let end = started + limit.min(FOREVER);
        loop {
            let due = *self.next_renewal.lock().get_or_insert(started + third);
            // One timer for both, as most handlers end before either.
            time.sleep_until(due.min(end)).await;
            if end <= due {
                return;
            }
            let next = time.after(third);
            let renewal = store.run("update", store.store.update(&self.claim, &Change::Renew));
            if until(renewal, || time.sleep_until(end)).await.is_none() {
                return;
            }
            *self.next_renewal.lock() = Some(next);
        }
    }

    /// What to make of the key when the handler gives no response.
    pub(super) fn without_response(&self) -> &'static Change {
        if self.standing == Standing::InUse && self.stage.kept() != Keep::Nothing {
            &Change::Abandon
        } else {
            &Change::Release
        }
    }

    /// Makes the last change. If the store fails, a task keeps trying.
    pub(super) async fn settle(&mut self, change: &Change) {
        let (store, change) = (&self.server.store, self.sealed(change));
        let started = store.store.update(&self.claim, change);
        self.standing = Standing::Gone;
        let answer = store.run("update", started).await;
        if !matches!(answer, Ok(true)) {
            self.stage.seal();
        }
        match answer {
            Ok(is_ours) => self.server.settled(&self.claim, change, is_ours),
            Err(_) => self.insist(change, None, false),
        }
        self.let_go();
    }

    /// Before a change that may free the key, stops the handler's tasks from committing.
    fn sealed<'a>(&self, change: &'a Change) -> &'a Change {
        let may_free = matches!(change, Change::Release | Change::Abandon);
        if may_free && !self.stage.seal() { &Change::Abandon } else { change }
    }

    fn let_go(&mut self) {
        self.standing = Standing::Gone;
        self.stage.let_go();
    }

    /// Repeats `change` for as long as the lease would last. Every change is safe to repeat.
    fn insist(
        &self,
        change: &Change,
        mut started: Option<StoreFuture<bool>>,
        mut may_be_early: bool,
    ) {
        let (server, claim, change) = (self.server.clone(), self.claim, change.clone());
        self.server.durability.background.spawn(async move {
            let store = &server.store;
            let (give_up, mut pause) = (store.time.after(claim.lease), Duration::from_millis(50));
            loop {
                let attempt = started.take().unwrap_or_else(|| store.store.update(&claim, &change));
                match store.run("update", attempt).await {
                    // The release may have overtaken the claim that it is meant to undo.
                    Ok(false) if std::mem::take(&mut may_be_early) => pause = store.timeout,
                    Ok(is_ours) => return server.settled(&claim, &change, is_ours),
                    Err(_) if store.time.now() >= give_up => {
                        return server.settled(&claim, &change, false);
                    }
                    Err(_) => pause = pause.saturating_mul(2).min(claim.lease / 8),
                }
                store.time.sleep(pause).await;
            }
        });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.standing == Standing::Gone {
            return;
        }
        let change = self.sealed(self.without_response());
        let is_doubtful = self.standing == Standing::Doubtful;
        let mut started = self.server.store.store.update(&self.claim, change);
        match started.now() {
            Some(Ok(is_ours)) => self.server.settled(&self.claim, change, is_ours),
            Some(Err(_)) => self.insist(change, None, is_doubtful),
            None => self.insist(change, Some(started), is_doubtful),
        }
        self.let_go();
    }
}

impl Server {
    fn settled(&self, claim: &Claim, change: &Change, is_ours: bool) {
        self.waiters.wake(&claim.key);
        if !is_ours && matches!(change, Change::Finish(_)) {
            observe::count!("lost_results");
            self.trouble.raise(
                &self.store.time,
                "a keyed request finished, but its result could not be stored",
            );
        }
    }
}
