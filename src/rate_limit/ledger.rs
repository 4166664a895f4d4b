//! What the store is to be told of a charge that was counted without it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::fallback::{Fallback, Owed};

/// Who counted a charge, and so must get its refund.
#[derive(Clone)]
pub(super) enum Book {
    Shared,
    Local(Arc<Ledger>),
}

impl PartialEq for Book {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Local(one), Self::Local(other)) => Arc::ptr_eq(one, other),
            _ => matches!((self, other), (Self::Shared, Self::Shared)),
        }
    }
}

/// One charge and its refunds. The store hears of all of them or of none: a refund without its charge
/// would take other requests' units.
pub(super) struct Ledger {
    /// `Some` for as long as the store may have counted the charge itself.
    held_back: Mutex<Option<Vec<Owed>>>,
    /// [`Fallback::losses`] when the charge was counted.
    losses: u64,
}

impl Ledger {
    pub(super) fn new(fallback: &Fallback) -> Arc<Self> {
        Arc::new(Self { held_back: Mutex::new(Some(Vec::new())), losses: fallback.losses() })
    }

    pub(super) fn note(&self, fallback: &Fallback, owed: Owed) {
        match &mut *self.held_back.lock() {
            Some(held_back) => held_back.push(owed),
            // The charge may have been among what was lost on its way to the store.
            None if owed.is_forgiveness() && fallback.losses() != self.losses => {}
            None => fallback.owe(owed),
        }
    }

    /// The store is now known not to have the charge.
    pub(super) fn release(&self, fallback: &Fallback) {
        self.held_back.lock().take().into_iter().flatten().for_each(|owed| fallback.owe(owed));
    }
}
