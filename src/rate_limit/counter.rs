//! Charges a store, gets by while it is down, and tells it afterwards.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::fallback::{Fallback, Owed};
use super::ledger::{Book, Ledger};
use crate::observe;
use crate::quota::{Action, Quota};
use crate::store::{Bounded, Charge, Id, Standing, Standings, StoreError, StoreFuture};
use crate::work::{Background, spawn};

/// What a rate limit does while its store is down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// Each server goes on from what it last knew of a caller, and tells the store afterwards.
    #[default]
    Local,
    /// Every request passes, uncounted.
    Open,
    /// Every limited request is refused with 503.
    Closed,
}

/// The time between two tries of a store that is down, or is owed something.
const RETRY_EVERY: Duration = Duration::from_millis(250);
/// How long an answer that nobody waits for any more is still listened for.
const LATE_PATIENCE: Duration = Duration::from_mins(1);
/// How long a shutdown waits for a store that is owed something.
const DRAIN_PATIENCE: Duration = Duration::from_secs(10);
/// How many windows a store is told of at a time.
const TELL_AT_ONCE: usize = 128;

pub(crate) struct Counter {
    pub(crate) shared: Bounded,
    pub(super) outage: Outage,
    /// Made on first use, which on the memory store is never.
    fallback: OnceLock<Fallback>,
    is_down: AtomicBool,
    is_recovering: AtomicBool,
    /// Held while what is owed is on its way to the store.
    telling: tokio::sync::Mutex<()>,
    /// Late answers and permits, which a shutdown waits for.
    pub(super) unfinished: Background,
    /// The callers whose request failed. Part of a cluster may be down, and another part would answer.
    failed: Mutex<BTreeSet<Id>>,
}

/// An operation that brought no answer in time.
struct Failure {
    error: StoreError,
    /// The operation, if its answer may yet come.
    late: Option<Box<StoreFuture<Standings>>>,
}

/// What has become of such an operation.
enum Fate {
    Applied(Vec<Standing>),
    NotApplied,
    Unknown,
}

impl Counter {
    pub(super) fn new(shared: Bounded, outage: Outage) -> Arc<Self> {
        let (fallback, is_down, is_recovering, telling, unfinished, failed) = Default::default();
        Arc::new(Self {
            shared,
            outage,
            fallback,
            is_down,
            is_recovering,
            telling,
            unfinished,
            failed,
        })
    }

    /// Starts charging the shared store. While that is down it fails at once.
    #[inline]
    pub(super) fn start(self: &Arc<Self>, charges: &[Charge]) -> StoreFuture<Standings> {
        if self.is_down.load(SeqCst) {
            return StoreFuture::ready(Err(StoreError::unsent("it is down")));
        }
        self.shared.store.charge(charges)
    }

    /// Completes [`start`](Self::start). An error is for the caller to treat as open or closed.
    pub(super) fn finish(
        self: &Arc<Self>,
        started: StoreFuture<Standings>,
        charges: &[Charge],
        outage: Outage,
    ) -> impl Future<Output = Result<(Standings, Book), StoreError>> {
        self.finish_each(started, charges, move |_| outage)
    }

    /// Like [`finish`](Self::finish), with a policy for the charge at each place. It fails if one
    /// is closed or all are open. Beside a local one, an open one is only read.
    pub(super) async fn finish_each(
        self: &Arc<Self>,
        started: StoreFuture<Standings>,
        charges: &[Charge],
        outage: impl Fn(usize) -> Outage,
    ) -> Result<(Standings, Book), StoreError> {
        let failure = match self.answer(started, charges).await {
            Ok(standings) => return Ok((standings, Book::Shared)),
            Err(failure) => failure,
        };
        // A damaged window, or a full queue, concerns only this request.
        if failure.error.is_outage() {
            self.leave_store(charges);
        }
        // The request goes on without the store, so what that counts after all is taken back.
        let ledger = Ledger::new(self.fallback());
        let (waiting, sent) = (ledger.clone(), charges.to_vec());
        let error = self.follow(failure, move |fallback, fate| {
            if let Fate::Applied(standings) = &fate {
                let undone =
                    sent.iter().zip(standings).filter_map(|(it, is)| Owed::undoing(it, is));
                undone.for_each(|owed| fallback.owe(owed));
            }
            if !matches!(fate, Fate::Unknown) {
                waiting.release(fallback);
            }
        });
        observe::count!("fallbacks");
        let has = |policy| (0..charges.len()).any(|place| outage(place) == policy);
        if has(Outage::Closed) || !has(Outage::Local) {
            return Err(error);
        }
        let locally = |(place, charge): (usize, &Charge)| match outage(place) {
            Outage::Local => *charge,
            _ => Charge { action: Action::Spend(0), ..*charge },
        };
        let charges: Vec<Charge> = charges.iter().enumerate().map(locally).collect();
        Ok((self.count_locally(&charges, Some(&ledger))?, Book::Local(ledger)))
    }

    /// Refunds or adds to earlier charges, where they were counted.
    pub(super) fn amend(
        self: &Arc<Self>,
        book: &Book,
        charges: &[Charge],
    ) -> StoreFuture<Standings> {
        if let Book::Local(ledger) = book {
            return StoreFuture::ready(self.count_locally(charges, Some(ledger)));
        }
        // Even while it seems down: a permit that is not given back stays taken.
        let started = self.shared.store.charge(charges);
        if started.peek().is_some() {
            return started;
        }
        let (counter, charges) = (self.clone(), charges.to_vec());
        StoreFuture::boxed(async move {
            counter.answer(started, &charges).await.map_err(|failure| {
                let ledger = Ledger::new(counter.fallback());
                charges.iter().for_each(|charge| counter.amend_locally(charge, &ledger));
                counter.follow(failure, move |fallback, fate| {
                    if let Fate::NotApplied = fate {
                        ledger.release(fallback);
                    }
                })
            })
        })
    }

    /// Stands in for a store that could not take an amendment.
    fn amend_locally(self: &Arc<Self>, charge: &Charge, ledger: &Ledger) {
        match charge.action {
            Action::Renew { .. } => {}
            Action::Refund { cost, stamp } => {
                let refund = Owed::refund(charge, cost, stamp);
                refund.into_iter().for_each(|owed| ledger.note(self.fallback(), owed));
                // The store's stamps mean nothing here.
                _ = self
                    .count_locally(&[Charge { action: Action::Forgive(cost), ..*charge }], None);
            }
            _ => _ = self.count_locally(&[*charge], Some(ledger)),
        }
    }

    /// Awaits the store's answer, and remembers it unless the store is in this process.
    async fn answer(
        &self,
        mut started: StoreFuture<Standings>,
        charges: &[Charge],
    ) -> Result<Standings, Failure> {
        let asked = started.peek().is_none().then(|| self.shared.time.now());
        let error = match self.shared.run("charge", &mut started).await {
            Ok(standings) if standings.len() == charges.len() => {
                asked.inspect(|asked| self.fallback().remember(charges, &standings, *asked));
                return Ok(standings);
            }
            Ok(_) => StoreError::new("it answered for the wrong number of limits"),
            Err(error) => error,
        };
        Err(Failure { error, late: started.is_pending().then(|| started.into()) })
    }

    /// Calls `act` once it is known what has become of an operation, which may take a task.
    fn follow(
        self: &Arc<Self>,
        Failure { error, late }: Failure,
        act: impl FnOnce(&Fallback, Fate) + Send + 'static,
    ) -> StoreError {
        let counter = self.clone();
        let conclude = move |answer: Option<Result<Standings, StoreError>>| {
            let fate = match answer {
                Some(Ok(standings)) => Fate::Applied(standings.into_vec()),
                Some(Err(error)) if error.is_unsent() => Fate::NotApplied,
                _ => Fate::Unknown,
            };
            act(counter.fallback(), fate);
            counter.start_recovery();
        };
        match late {
            None => conclude(Some(Err(error.clone()))),
            Some(late) => {
                let (time, unfinished) = (self.shared.time.clone(), self.unfinished.begin());
                spawn(async move {
                    conclude(time.timeout(LATE_PATIENCE, late).await);
                    drop(unfinished);
                });
            }
        }
        error
    }

    fn fallback(&self) -> &Fallback {
        self.fallback.get_or_init(|| Fallback::new(self.shared.time.clone()))
    }

    /// With a `ledger`, the store is to be told later.
    fn count_locally(
        self: &Arc<Self>,
        charges: &[Charge],
        ledger: Option<&Ledger>,
    ) -> Result<Standings, StoreError> {
        let fallback = self.fallback();
        let note = |owed| ledger.into_iter().for_each(|ledger| ledger.note(fallback, owed));
        let standings = fallback.charge(charges, note);
        self.start_recovery();
        standings
    }

    fn leave_store(self: &Arc<Self>, charges: &[Charge]) {
        if !self.is_down.swap(true, SeqCst) {
            *self.failed.lock() = charges.iter().map(|charge| charge.caller).collect();
            tracing::info!(target: "tower_steady", outage = ?self.outage, "rate limits have left their store");
        }
        self.start_recovery();
    }

    fn needs_recovery(&self) -> bool {
        self.is_down.load(SeqCst) || self.fallback.get().is_some_and(Fallback::owes)
    }

    /// Has one task try the store, so that no request waits for it.
    fn start_recovery(self: &Arc<Self>) {
        if !self.is_recovering.load(SeqCst)
            && self.needs_recovery()
            && let Ok(runtime) = Handle::try_current()
            && !self.is_recovering.swap(true, SeqCst)
        {
            runtime.spawn(Recovery(Arc::downgrade(self)).run(self.shared.time.sleep(RETRY_EVERY)));
        }
    }

    /// Tells the store what was counted without it, before the process ends.
    pub(super) async fn drain(self: &Arc<Self>) {
        let (time, owes) = (&self.shared.time, || self.fallback.get().is_some_and(Fallback::owes));
        let is_settled = async || {
            let _nothing_on_its_way = self.telling.lock().await;
            self.unfinished.drain().now_or_never().is_some() && !owes()
        };
        let settling = async {
            while !is_settled().await {
                self.unfinished.drain().await;
                if owes() {
                    self.recover().await;
                }
                if owes() {
                    time.sleep(RETRY_EVERY).await;
                }
            }
        };
        if time.timeout(DRAIN_PATIENCE, settling).await.is_none() {
            tracing::warn!(target: "tower_steady", "shutting down with counts or permits that the store has not been told of");
        }
    }

    /// The store is told before it decides again, and then of what was counted meanwhile.
    async fn recover(self: &Arc<Self>) {
        if self.is_down.load(SeqCst) {
            // It writes, as a store that has turned read-only or run out of memory still answers reads.
            let (quota, action) = (Quota::per_second(1).fixed(), Action::Spend(1));
            let probe = |&caller| Charge { caller, limit: 0, quota, action };
            let probes: Vec<Charge> = self.failed.lock().iter().map(probe).collect();
            let answer = self.shared.run("charge", self.shared.store.charge(&probes)).await;
            if answer.is_err_and(|error| error.is_outage()) || !self.tell().await {
                return;
            }
            self.is_down.store(false, SeqCst);
            tracing::info!(target: "tower_steady", "rate limits are back on their store");
        }
        self.tell().await;
    }

    /// Sends the store what it is owed. False if it stopped answering.
    async fn tell(self: &Arc<Self>) -> bool {
        let _telling = self.telling.lock().await;
        let (mut owed, mut tasks, mut is_up) = (self.fallback().take_owed(), JoinSet::new(), true);
        loop {
            while is_up
                && tasks.len() < TELL_AT_ONCE
                && let Some(owed) = owed.next()
            {
                let (Some(charge), counter) = (self.fallback().settlement(owed), self.clone())
                else {
                    continue;
                };
                tasks.spawn(async move {
                    let answer =
                        counter.answer(counter.shared.store.charge(&[charge]), &[charge]).await;
                    let Err(failure) = answer else { return true };
                    let is_damaged = failure.error.is_damaged();
                    let error = counter.follow(failure, move |fallback, fate| match fate {
                        Fate::Applied(_) => {}
                        Fate::NotApplied if !is_damaged => fallback.owe(owed),
                        _ => fallback.note_loss(),
                    });
                    !error.is_outage()
                });
            }
            match tasks.join_next().await {
                Some(answered) => is_up &= answered.unwrap_or(false),
                None => break,
            }
        }
        owed.for_each(|owed| self.fallback().owe(owed));
        is_up
    }
}

/// One try of the store, which starts the next if need be. It does not keep its counter alive.
struct Recovery(Weak<Counter>);

impl Recovery {
    async fn run(self, pause: impl Future<Output = ()>) {
        pause.await;
        let Some(counter) = self.0.upgrade() else { return };
        counter.recover().await;
        drop(self);
        counter.start_recovery();
    }
}

/// Also when it is dropped with its runtime, so that a request on another can start one.
impl Drop for Recovery {
    fn drop(&mut self) {
        if let Some(counter) = self.0.upgrade() {
            counter.is_recovering.store(false, SeqCst);
        }
    }
}
