//! The state of an idempotency layer, which outlives any one set of rules.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::budget::BodySpace;
use super::waiters::Waiters;
use crate::observe::Warning;
use crate::store::{Bounded, Change, Claim, Id, Key};
use crate::work::Background;

pub(crate) struct Keys {
    pub(crate) store: Arc<Bounded>,
    pub(super) background: Background,
    pub(super) next_token: AtomicU64,
    pub(super) waiters: Waiters,
    pub(super) budget: BodySpace,
    /// Last changes that the store has yet to take. A task keeps trying each.
    pub(super) unsettled: Mutex<HashMap<Key, Vec<(Claim, Change)>>>,
    trouble: Warning,
}

impl Keys {
    pub(super) fn new(
        store: Bounded,
        background: &Background,
        max_waiters: usize,
        budget: BodySpace,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: Arc::new(store),
            background: background.clone(),
            next_token: AtomicU64::new(uuid::Uuid::new_v4().as_u64_pair().1),
            waiters: Waiters::new(max_waiters),
            budget,
            unsettled: Mutex::default(),
            trouble: Warning::default(),
        })
    }

    #[inline]
    pub(super) fn caller(&self, name: &[&[u8]]) -> Id {
        self.store.store.digest(name)
    }

    #[inline]
    pub(super) fn key(&self, caller: Id, key: &[u8]) -> Key {
        Key { caller, id: self.store.store.digest(&[&caller.0.to_be_bytes(), key]) }
    }

    pub(super) fn warn(&self, trouble: impl Display) {
        self.trouble.raise(&self.store.time, trouble);
    }
}
