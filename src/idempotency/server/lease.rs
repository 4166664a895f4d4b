//! Owning a key: claiming it, renewing it and settling it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::keys::Keys;
use crate::clock::{FOREVER, poll_lazily, until};
use crate::heap::BoxFuture;
use crate::observe;
use crate::store::{Change, Claim, Id, Record, Saved, StoreError, StoreFuture};
use crate::work::{Deadline, Event, Reaction, Tracker, Unfinished, spawn};

/// A key that this request holds. If it is dropped unsettled, as by a panic, it settles the key itself.
pub(super) struct Lease {
    /// `None` only while it is dropped.
    owner: Option<Owner>,
    /// Kept here so that waiting for readiness, the handler and the body do not each start afresh.
    next_renewal: Mutex<Option<Instant>>,
}

/// A claim that the store may hold. The request's tracker lists it for as long as this lives.
struct Owner {
    keys: Arc<Keys>,
    tracker: Arc<Tracker>,
    claim: Claim,
}

pub(super) enum Claimed {
    Ours(Lease),
    Taken(Record),
}

impl Lease {
    /// Tries for the key. If the future is dropped, a key that it wins is freed again.
    #[inline]
    pub(super) fn claim(
        keys: &Arc<Keys>,
        tracker: &Arc<Tracker>,
        claim: Claim,
    ) -> Finishing<Result<Claimed, StoreError>> {
        let mut started = keys.store.store.claim(&claim);
        let answer = started.now();
        if let Some(Ok(Some(record))) = answer {
            return Finishing::done(Ok(Claimed::Taken(record)));
        }
        tracker.add_key(&keys.store, &claim);
        let owner = Owner { keys: keys.clone(), tracker: tracker.clone(), claim };
        let lease =
            |owner| Claimed::Ours(Self { owner: Some(owner), next_renewal: Mutex::default() });
        if let Some(Ok(None)) = answer {
            return Finishing::done(Ok(lease(owner)));
        }
        let started = answer.map_or(started, StoreFuture::ready);
        Finishing::new(keys, async move {
            match owner.keys.store.run("claim", started).await {
                Ok(None) => Ok(lease(owner)),
                Ok(Some(record)) => Ok(Claimed::Taken(record)),
                Err(error) => {
                    if !error.is_unsent() {
                        owner.insist(Change::Release, true);
                    }
                    Err(error)
                }
            }
        })
    }

    fn owner(&self) -> &Owner {
        self.owner.as_ref().expect("only settling takes the owner")
    }

    pub(super) fn caller(&self) -> Id {
        self.owner().claim.key.caller
    }

    pub(super) fn tracker(&self) -> &Arc<Tracker> {
        &self.owner().tracker
    }

    /// Renews the lease while `work` runs. `None` if that outlasts `limit`.
    pub(super) async fn keep_during<F: Future>(
        &self,
        limit: impl Fn() -> Deadline,
        mut work: Pin<&mut F>,
    ) -> Option<F::Output> {
        let mut renewals = pin!(None);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => {
                poll_lazily(renewals.as_mut(), cx, || Box::pin(self.renew(limit()))).map(|()| None)
            }
        })
        .await
    }

    /// Ends at `limit`. A lost lease needs no action here: the store refuses the commit and the result.
    async fn renew(&self, limit: Deadline) {
        let Owner { keys, claim, .. } = self.owner();
        let (store, third) = (&keys.store, (claim.lease / 3).min(FOREVER));
        loop {
            let due = *self.next_renewal.lock().get_or_insert_with(|| store.time.after(third));
            // One timer for both, as most handlers end before either.
            store.time.sleep_until(due.min(limit.due())).await;
            if limit.time_left().is_zero() {
                return;
            }
            let next = store.time.after(third);
            let renewal = store.run("update", store.store.update(claim, &Change::Renew));
            until(renewal, || limit.passed()).await;
            *self.next_renewal.lock() = Some(next);
        }
    }

    /// Ends the request with `event`. `response` is asked for only if it is to be stored.
    #[inline]
    pub(super) fn settle(
        mut self,
        event: Event,
        response: impl FnOnce() -> Option<Saved>,
    ) -> Finishing<()> {
        self.owner.take().map_or(Finishing::done(()), |owner| owner.settle(event, response))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            drop(owner.settle(Event::Fail, || None));
        }
    }
}

impl Owner {
    #[inline]
    fn settle(self, event: Event, response: impl FnOnce() -> Option<Saved>) -> Finishing<()> {
        let change = match self.tracker.on(event) {
            Reaction::Store => Change::Finish((!self.tracker.is_secret()).then(response).flatten()),
            Reaction::Abandon => Change::Abandon,
            _ => Change::Release,
        };
        let started = self.keys.store.store.update(&self.claim, &change);
        if let Some(&is_ours) = started.peek() {
            self.settled(&change, is_ours);
            return Finishing::done(());
        }
        Finishing::new(&self.keys.clone(), async move {
            match self.keys.store.run("update", started).await {
                Ok(is_ours) => self.settled(&change, is_ours),
                Err(_) => {
                    self.tracker.on(Event::Lost);
                    self.insist(change, false);
                }
            }
        })
    }

    fn settled(&self, change: &Change, is_ours: bool) {
        self.tracker.on(if is_ours { Event::Stored } else { Event::Lost });
        self.keys.settled(&self.claim, change, is_ours);
    }

    /// Repeats `change` in a task until the store takes it or the record has expired.
    ///
    /// A claim that the store never answered may still be on its way. A release that `may_overtake` it
    /// and finds nothing is sent again a few times, at longer and longer intervals.
    fn insist(&self, change: Change, may_overtake: bool) {
        let (keys, claim) = (self.keys.clone(), self.claim);
        keys.unsettled.lock().entry(claim.key).or_default().push((claim, change.clone()));
        let mut unfinished = Some(keys.background.begin());
        let mut detached = Some(keys.background.detach(&self.tracker));
        spawn(async move {
            let (store, started) = (&keys.store, keys.store.time.now());
            let mut backoff = Duration::from_millis(50);
            let mut intervals = [1, 2, 4, 8, 16].into_iter().filter(|_| may_overtake);
            let is_ours = loop {
                let pause = match store.run("update", store.store.update(&claim, &change)).await {
                    Ok(true) => break true,
                    Ok(false) => {
                        drop((unfinished.take(), detached.take()));
                        let Some(interval) = intervals.next() else { break false };
                        store.timeout.saturating_mul(interval)
                    }
                    Err(_) if store.time.now() - started >= claim.ttl => break false,
                    Err(_) => {
                        backoff = backoff.saturating_mul(2).min(claim.lease / 8);
                        backoff
                    }
                };
                // A shutdown does not wait out a long outage.
                unfinished.take_if(|_| store.time.now() - started >= claim.lease);
                store.time.sleep(pause).await;
            };
            let mut unsettled = keys.unsettled.lock();
            let mut others = unsettled.remove(&claim.key).unwrap_or_default();
            others.retain(|(other, _)| other.token != claim.token);
            unsettled.extend((!others.is_empty()).then_some((claim.key, others)));
            drop(unsettled);
            keys.settled(&claim, &change, is_ours);
        });
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.tracker.remove_key(&self.claim);
    }
}

impl Keys {
    fn settled(&self, claim: &Claim, change: &Change, is_ours: bool) {
        self.waiters.wake(&claim.key);
        if !is_ours && matches!(change, Change::Finish(_)) {
            observe::count!("lost_results");
            self.warn("a keyed request finished, but its result could not be stored");
        }
    }
}

/// A store operation that goes on in a task if it is dropped, as its answer must be acted on.
pub(super) struct Finishing<T: 'static> {
    output: Option<T>,
    operation: Option<BoxFuture<T>>,
    /// Outlives the output, as a lease that nobody wants has yet to free its key.
    unfinished: Option<Unfinished>,
}

impl<T> Finishing<T> {
    fn done(output: T) -> Self {
        Self { output: Some(output), operation: None, unfinished: None }
    }

    fn new(keys: &Keys, operation: impl Future<Output = T> + Send + 'static) -> Self {
        let unfinished = Some(keys.background.begin());
        Self { output: None, operation: Some(Box::pin(operation)), unfinished }
    }
}

impl<T> Unpin for Finishing<T> {}

impl<T> Future for Finishing<T> {
    type Output = T;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out meanwhile, so that an operation that panics is not started again by `drop`.
        let Some(mut operation) = self.operation.take() else {
            return Poll::Ready(self.output.take().expect("polled after completion"));
        };
        let poll = operation.as_mut().poll(cx);
        self.operation = poll.is_pending().then_some(operation);
        poll
    }
}

impl<T> Drop for Finishing<T> {
    fn drop(&mut self) {
        if let Some(operation) = self.operation.take() {
            let unfinished = self.unfinished.take();
            spawn(async { drop((operation.await, unfinished)) });
        }
    }
}
