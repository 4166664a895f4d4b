//! A concurrency permit: a unit in a short window, which its holder counts again and again.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinHandle};

use crate::rate_limit::counter::Counter;
use crate::rate_limit::ledger::Book;
use crate::store::{Action, Charge, Standings, StoreFuture};
use crate::work::Unfinished;

/// Keeps its lease from lapsing, and gives the permit back when it is dropped.
pub(super) struct Permit {
    lease: Arc<Lease>,
    runtime: Option<Handle>,
    renewals: Option<AbortHandle>,
}

struct Lease {
    counter: Arc<Counter>,
    book: Book,
    charge: Charge,
    cost: u64,
    state: Mutex<State>,
    /// A shutdown waits for the permit to be given back.
    _unfinished: Unfinished,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Held {
        stamp: u64,
    },
    /// Only the store's answer has the new stamp, so whoever awaits it must do any release.
    Renewing,
    Released,
}

impl Permit {
    /// Takes over the `cost` that `charge` counted under `stamp`.
    pub(super) fn new(
        counter: Arc<Counter>,
        book: Book,
        charge: Charge,
        cost: u64,
        stamp: u64,
    ) -> Self {
        let state = Mutex::new(State::Held { stamp });
        let _unfinished = counter.unfinished.begin();
        let lease = Arc::new(Lease { counter, book, charge, cost, state, _unfinished });
        let runtime = Handle::try_current().ok();
        let renewals = runtime.as_ref().map(|it| it.spawn(lease.clone().keep()).abort_handle());
        Self { lease, runtime, renewals }
    }

    /// Gives the permit back: at once, or in the task that is returned, or after a renewal.
    pub(super) fn release(&self) -> Option<JoinHandle<()>> {
        let State::Held { stamp } = self.lease.enter(State::Released) else { return None };
        self.renewals.iter().for_each(AbortHandle::abort);
        let refund = Some(self.lease.refund(stamp)).filter(|refund| refund.peek().is_none())?;
        let unfinished = self.lease.counter.unfinished.begin();
        Some(self.runtime.as_ref()?.spawn(async { drop((refund.await, unfinished)) }))
    }
}

impl Lease {
    async fn keep(self: Arc<Self>) {
        loop {
            // Two renewals in a row may fail.
            self.counter.shared.time.sleep(self.charge.quota.window() / 4).await;
            let State::Held { stamp } = self.enter(State::Renewing) else { return };
            let renew = Charge { action: Action::Renew { cost: self.cost, stamp }, ..self.charge };
            let answer = self.counter.amend(&self.book, &[renew]).await;
            let stamp = answer.ok().and_then(|it| Some(it.first()?.stamp)).unwrap_or(stamp);
            if self.enter(State::Held { stamp }) == State::Released {
                self.enter(State::Released);
                _ = self.refund(stamp).await;
                return;
            }
        }
    }

    fn enter(&self, state: State) -> State {
        std::mem::replace(&mut self.state.lock(), state)
    }

    fn refund(&self, stamp: u64) -> StoreFuture<Standings> {
        let refund = Charge { action: Action::Refund { cost: self.cost, stamp }, ..self.charge };
        self.counter.amend(&self.book, &[refund])
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.release();
    }
}
