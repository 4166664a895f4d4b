//! How a declared limit's units are counted, moved and given back.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http_body::Body as _;
use http_body_util::BodyExt;
use parking_lot::Mutex;

use super::declared::{Declared, Held, Unit};
use crate::body::Body;
use crate::clock::Time;
use crate::quota::Quota;
use crate::rate_limit::counter::Counter;
use crate::rate_limit::{Limit, Outage};
use crate::store::*;

const SECOND: Duration = Duration::from_secs(1);

/// A memory store that notes each change to a charge, as the limit's units and the signed cost.
#[derive(Default)]
struct Ledger {
    store: MemoryStore,
    changes: Mutex<Vec<(u64, i64)>>,
    fails_to_spend: bool,
}

impl Store for Ledger {
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        for charge in charges {
            let change = match charge.action {
                Action::Spend(_) if self.fails_to_spend => {
                    return StoreFuture::ready(Err(StoreError::new("down")));
                }
                Action::Spend(cost) => cost as i64,
                Action::Refund { cost, .. } => -(cost as i64),
                _ => continue,
            };
            self.changes.lock().push((charge.quota.units(), change));
        }
        self.store.charge(charges)
    }

    fn claim(&self, claim: &Claim) -> StoreFuture<Option<Record>> {
        self.store.claim(claim)
    }

    fn update(&self, claim: &Claim, change: &Change) -> StoreFuture<bool> {
        self.store.update(claim, change)
    }

    fn inspect(&self, key: &Key) -> StoreFuture<Option<Record>> {
        self.store.inspect(key)
    }

    fn forget(&self, key: &Key) -> StoreFuture<bool> {
        self.store.forget(key)
    }
}

// Each limit of these tests is known by its number of units.
const WINDOW: u64 = 10;
const PLACES: u64 = 20;
const SMOOTH: u64 = 30;

fn window() -> Limit {
    Limit::new("window", Quota::per_hour(WINDOW))
}

fn places() -> Limit {
    Limit::in_flight("places", PLACES)
}

fn smooth() -> Limit {
    Limit::new("smooth", Quota::per_hour(SMOOTH).smooth(SMOOTH))
}

fn head() -> http::response::Parts {
    http::Response::new(()).into_parts().0
}

/// Requests that cost 4 in each of some limits.
struct Rig {
    ledger: Arc<Ledger>,
    declared: Arc<Declared>,
    units: Vec<Unit>,
}

impl Rig {
    fn new(ledger: Ledger, max_transit: Duration, limits: &[Limit]) -> Self {
        let ledger = Arc::new(ledger);
        let store = Bounded::new(Some(ledger.clone()), Time::default(), SECOND).unwrap();
        let declared = Declared::new(Counter::new(store, Outage::Closed), max_transit);
        let units = limits.iter().map(|limit| Unit::new(limit, Id(0), limit.quota.unwrap(), 4));
        Self { ledger, declared, units: units.collect() }
    }

    fn of(limits: &[Limit]) -> Self {
        Self::new(Ledger::default(), SECOND, limits)
    }

    async fn take(&self) -> Held {
        self.declared.take(&self.units).await.unwrap().unwrap().unwrap()
    }

    /// The changes since this was last asked.
    fn changes(&self) -> Vec<(u64, i64)> {
        std::mem::take(&mut self.ledger.changes.lock())
    }
}

#[tokio::test]
async fn a_request_that_does_not_go_after_all_gives_everything_back() {
    let rig = Rig::of(&[window(), places(), smooth()]);
    rig.take().await.cancel();
    assert_eq!(rig.changes(), [(WINDOW, -4), (PLACES, -4), (SMOOTH, -4)]);
}

#[tokio::test]
async fn a_unit_that_the_store_fails_to_move_stays_counted_but_a_place_is_freed() {
    let ledger = Ledger { fails_to_spend: true, ..Ledger::default() };
    let rig = Rig::new(ledger, SECOND, &[window(), places()]);
    drop(rig.take().await);
    assert_eq!(rig.changes(), [(PLACES, -4)]);
}

#[tokio::test]
async fn settling_sends_the_store_only_the_difference() {
    for (settled, change) in [(7, 3), (1, -3)] {
        let rig = Rig::of(&[smooth().settle(move |_| Some(settled))]);
        rig.take().await.answered(&head());
        assert_eq!(rig.changes(), [(SMOOTH, change)]);
    }
}

#[tokio::test]
async fn waiters_are_woken_only_if_a_cost_has_fallen() {
    for (settled, is_woken) in [(3, true), (4, false), (5, false)] {
        let rig = Rig::of(&[window().settle(move |_| Some(settled))]);
        let (held, freed) = (rig.take().await, rig.declared.freed(&rig.units).notified());
        held.answered(&head());
        assert_eq!(freed.now_or_never().is_some(), is_woken, "{settled}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_unit_moves_at_the_end_of_its_request_only_if_that_may_still_be_on_its_way() {
    let ends: [fn(Held); 2] = [drop, |held| drop(held.answered(&head()))];
    for end in ends {
        let rig = Rig::of(&[window(), smooth()]);
        end(rig.take().await);
        assert_eq!(rig.changes(), [(WINDOW, 4), (WINDOW, -4)]);

        let mut held = rig.take().await;
        held.follow().await;
        assert_eq!(rig.changes(), [(WINDOW, 4), (WINDOW, -4)]);
        end(held);
        assert_eq!(rig.changes(), []);
    }
    let rig = Rig::new(Ledger::default(), Duration::ZERO, &[window()]);
    drop(rig.take().await);
    assert_eq!(rig.changes(), []);
}

#[tokio::test]
async fn a_place_in_memory_is_taken_without_waiting_for_a_task() {
    assert!(Rig::of(&[places()]).take().now_or_never().is_some());
}

#[tokio::test]
async fn a_body_that_holds_a_place_still_tells_its_size_and_its_end() {
    let mut body = Rig::of(&[places()]).take().await.until_end_of(Body::from("whole"));
    assert_eq!((body.size_hint().exact(), body.is_end_stream()), (Some(5), false));
    body.frame().await.unwrap().unwrap();
    assert_eq!((body.size_hint().exact(), body.is_end_stream()), (Some(0), true));
}
