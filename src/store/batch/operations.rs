//! What goes to a backend in a batch, and what comes back.

use smallvec::SmallVec;

use super::lane::Sendable;
use super::queue::Operation;
use super::{Answers, Backend};
use crate::store::{Change, Charge, Claim, Id, Key, Record, RecordState, Saved, Standings};

/// A response above this size travels apart from everything else.
pub(in crate::store) const LARGE: usize = 32 * 1024;

/// The charges of one request.
#[derive(PartialEq)]
pub(in crate::store) struct Decision {
    pub(in crate::store) charges: SmallVec<Charge, 3>,
    /// A limit on another shard has refused the request already.
    pub(in crate::store) is_refused: bool,
}

/// One of the record methods of [`Store`](crate::Store).
pub(in crate::store) enum RecordOp {
    Claim(Claim),
    Update(Claim, Change),
    Inspect(Key),
    Forget(Key),
}

/// The answer to a [`RecordOp`].
pub(in crate::store) enum RecordAnswer {
    /// Whether it took the key, changed the record, or had one to forget.
    Changed(bool),
    Found(Record),
    /// A finished record whose response is still to be fetched.
    Large(Download),
}

/// What is stored beside a record's state.
pub(in crate::store) enum Stored {
    Inline(Option<Saved>),
    /// A response of this size.
    Large(usize),
}

/// Fetches the response of a finished record.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::store) struct Download {
    pub(in crate::store) key: Key,
    pub(in crate::store) token: u64,
    pub(in crate::store) fingerprint: Id,
    pub(in crate::store) size: usize,
}

impl RecordOp {
    pub(in crate::store) fn key(&self) -> &Key {
        match self {
            Self::Claim(Claim { key, .. }) | Self::Update(Claim { key, .. }, _) => key,
            Self::Inspect(key) | Self::Forget(key) => key,
        }
    }

    pub(in crate::store) fn claim(&self) -> Option<&Claim> {
        if let Self::Claim(claim) | Self::Update(claim, _) = self { Some(claim) } else { None }
    }

    pub(in crate::store) fn response(&self) -> Option<&Saved> {
        if let Self::Update(_, Change::Finish(saved)) = self { saved.as_ref() } else { None }
    }

    /// The outcome of a claim or an inspection that has met a live record.
    pub(in crate::store) fn found(
        &self,
        state: &RecordState,
        stored: Stored,
        now: u64,
    ) -> RecordAnswer {
        let RecordState { token, fingerprint, .. } = *state;
        match (self, stored) {
            (Self::Claim(claim), _) if state.is_held_by(claim, now) => RecordAnswer::Changed(true),
            (_, Stored::Inline(response)) => RecordAnswer::Found(state.record(response, now)),
            (_, Stored::Large(size)) => {
                RecordAnswer::Large(Download { key: *self.key(), token, fingerprint, size })
            }
        }
    }
}

impl Operation for Decision {
    type Output = Standings;

    fn caller(&self) -> Option<Id> {
        let demanding = self.charges.iter().filter(|charge| charge.action.demand() > 0);
        // A total for everybody may come first, so all of a request's callers name it together.
        demanding.map(|charge| charge.caller).reduce(|one, other| Id(one.0.wrapping_add(other.0)))
    }
}

impl Sendable for Decision {
    async fn send<B: Backend>(
        backend: &B,
        on: B::Connection,
        batch: &[Self],
    ) -> Answers<Standings> {
        backend.decide(on, batch).await
    }
}

impl Operation for RecordOp {
    type Output = RecordAnswer;

    fn caller(&self) -> Option<Id> {
        (!matches!(self, Self::Update(..))).then(|| self.key().caller)
    }

    fn bytes(&self) -> usize {
        self.response().map_or(0, Saved::size)
    }

    fn attempt(&self) -> Option<u64> {
        self.claim().map(|claim| claim.token ^ claim.key.id.halves().0)
    }
}

impl Sendable for RecordOp {
    async fn send<B: Backend>(
        backend: &B,
        on: B::Connection,
        batch: &[Self],
    ) -> Answers<RecordAnswer> {
        backend.apply(on, batch).await
    }
}

impl Operation for Download {
    type Output = Saved;

    fn caller(&self) -> Option<Id> {
        Some(self.key.caller)
    }

    fn bytes(&self) -> usize {
        self.size
    }
}

impl Sendable for Download {
    async fn send<B: Backend>(backend: &B, on: B::Connection, batch: &[Self]) -> Answers<Saved> {
        backend.download(on, batch).await
    }
}
