//! Where one request stands towards its commit point. One lock orders the timeout, the hang-up and
//! the commit, so exactly one of them comes first.

use std::sync::Arc;

use parking_lot::Mutex;

use super::CommitError;
use crate::refusal::{Refusal, Responder};
use crate::store::{Bounded, Claim};

#[derive(Clone, Default)]
pub(crate) struct Stage(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    phase: Phase,
    /// The handler says that nothing happened, and has not committed since.
    is_void: bool,
    is_secret: bool,
    /// The stage of a layer further out that did not share it, and may store the same response.
    outer: Option<Stage>,
    /// The handler marks the commit point itself.
    is_marked: bool,
    /// An idempotency layer has taken this stage for a keyed request.
    is_keyed: bool,
    /// Its handler was started, so no earlier request with that key has had an effect.
    has_started: bool,
    /// Nobody is waiting for the response any more.
    is_detached: bool,
    /// A timeout inside the idempotency layer has dropped the handler, and is rendering its answer.
    is_rendering: bool,
    /// The key may be free again, so a task that outlives the handler must not commit.
    is_sealed: bool,
    /// From just before the store is asked for the key until it is settled.
    is_holding: bool,
    /// The key that is held, if the handler is to commit it. A stage is marked before its key is
    /// claimed or never, so every marked one that holds a key has it here.
    claim: Option<Box<(Arc<Bounded>, Claim)>>,
    /// What an inner timeout wants said while the handler runs on.
    answer: Option<Box<(Responder, Refusal)>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Open,
    /// The handler of a keyed request has started.
    Started,
    /// The handler is waiting for the store to confirm its commit.
    Committing,
    Committed,
    /// The commit failed, so the handler has had no effect.
    Refused,
    Cancelled,
}

/// What to store of a keyed request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    Response,
    /// Only that it was done.
    Fact,
    Nothing,
}

/// What a timeout that fires may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    /// Answer: nothing has happened, and nothing will.
    Cancelled,
    /// Answer, but let the handler run on for its key.
    RunsOn,
    /// Nothing: the handler has committed.
    Disarmed,
}

impl Stage {
    pub(super) fn new(is_keyed: bool, outer: Option<Self>) -> Self {
        Self(Arc::new(Mutex::new(State { is_keyed, outer, ..State::default() })))
    }

    pub(crate) fn mark(&self) {
        self.0.lock().is_marked = true;
    }

    /// Whether a layer further in may share this stage: for a key, or else for a marked route.
    ///
    /// An unmarked stage must not become marked once its handler runs, as that may have had effects.
    pub(super) fn admits(&self, is_for_key: bool) -> bool {
        if is_for_key { self.take_for_key() } else { self.is_marked() }
    }

    pub(crate) fn is_marked(&self) -> bool {
        self.0.lock().is_marked
    }

    /// Takes the stage for a keyed request, unless another has it.
    fn take_for_key(&self) -> bool {
        let mut state = self.0.lock();
        state.phase == Phase::Open && !std::mem::replace(&mut state.is_keyed, true)
    }

    /// Whether another request with the same key may have had its effect, or may yet.
    pub(crate) fn may_be_repeat(&self) -> bool {
        let state = self.0.lock();
        state.is_keyed && !state.has_started
    }

    pub(crate) fn hold(&self, store: &Arc<Bounded>, claim: &Claim) {
        let claim = (!claim.committed).then(|| Box::new((store.clone(), *claim)));
        let mut state = self.0.lock();
        (state.is_holding, state.claim) = (true, claim);
    }

    pub(crate) fn let_go(&self) {
        let mut state = self.0.lock();
        (state.is_holding, state.claim) = (false, None);
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.0.lock().is_holding
    }

    /// The handler of a keyed request is about to start. False if it is too late.
    pub(crate) fn start(&self) -> bool {
        let mut state = self.0.lock();
        if state.phase == Phase::Open {
            (state.phase, state.has_started) = (Phase::Started, true);
        }
        state.phase != Phase::Cancelled
    }

    /// Returns the claim that the store has yet to confirm, if there is one.
    pub(super) fn commit(&self) -> Result<Option<(Arc<Bounded>, Claim)>, CommitError> {
        let mut state = self.0.lock();
        match state.phase {
            Phase::Cancelled => return Err(CommitError::Cancelled),
            _ if !state.is_marked => return Err(CommitError::NotMarked),
            _ if state.is_sealed => return Err(CommitError::Cancelled),
            _ => state.is_void = false,
        }
        match state.phase {
            Phase::Committed => return Ok(None),
            _ if state.claim.is_some() => state.phase = Phase::Committing,
            _ => state.phase = Phase::Committed,
        }
        Ok(state.claim.as_deref().cloned())
    }

    /// Takes the store's answer to a commit, which counts for nothing if the key was given up meanwhile.
    pub(super) fn confirm(&self, answer: Result<(), CommitError>) -> Result<(), CommitError> {
        let mut state = self.0.lock();
        let result = if state.is_sealed { answer.and(Err(CommitError::Cancelled)) } else { answer };
        if state.phase != Phase::Committed {
            state.phase = if result.is_ok() { Phase::Committed } else { Phase::Refused };
        }
        result
    }

    /// Makes every commit fail from now on, even one under way. False if one has come first.
    pub(crate) fn seal(&self) -> bool {
        let mut state = self.0.lock();
        state.is_sealed = state.phase != Phase::Committed || state.is_void;
        state.is_sealed
    }

    pub(crate) fn expire(&self) -> Expiry {
        let mut state = self.0.lock();
        match state.phase {
            Phase::Committing | Phase::Committed | Phase::Refused => Expiry::Disarmed,
            Phase::Started if !state.is_marked => Expiry::RunsOn,
            Phase::Open | Phase::Started | Phase::Cancelled => {
                state.phase = Phase::Cancelled;
                Expiry::Cancelled
            }
        }
    }

    /// The response's future was dropped. Returns whether the work must go on in a task.
    pub(super) fn detach(&self) -> bool {
        let mut state = self.0.lock();
        state.is_detached = true;
        let goes_on = state.is_holding || state.phase == Phase::Committed;
        if !goes_on {
            state.phase = Phase::Cancelled;
        }
        goes_on
    }

    pub(crate) fn is_detached(&self) -> bool {
        self.0.lock().is_detached
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.lock().phase == Phase::Cancelled
    }

    pub(crate) fn start_rendering(&self) {
        self.0.lock().is_rendering = true;
    }

    /// Whether the request is cancelled, and no answer is to come from further in.
    pub(crate) fn is_cut_off(&self) -> bool {
        let state = self.0.lock();
        state.phase == Phase::Cancelled && !state.is_rendering
    }

    pub(crate) fn is_committed(&self) -> bool {
        self.0.lock().phase == Phase::Committed
    }

    /// Whether no timeout can end the handler any more, so that its own calls should not hurry.
    pub(super) fn is_past_deadlines(&self) -> bool {
        let state = self.0.lock();
        state.phase == Phase::Committed || (state.is_detached && !state.is_marked)
    }

    /// Whether a timeout would answer and leave the handler running.
    pub(super) fn runs_on(&self) -> bool {
        let state = self.0.lock();
        state.phase == Phase::Started && !state.is_marked
    }

    pub(super) fn void(&self) {
        self.0.lock().is_void = true;
    }

    pub(super) fn keep_secret(&self) {
        let mut state = self.0.lock();
        state.is_secret = true;
        state.outer.iter().for_each(Self::keep_secret);
    }

    pub(crate) fn kept(&self) -> Keep {
        let state = self.0.lock();
        if state.is_void || matches!(state.phase, Phase::Cancelled | Phase::Refused) {
            Keep::Nothing
        } else if state.is_secret {
            Keep::Fact
        } else {
            Keep::Response
        }
    }

    /// Leaves a timeout's refusal for the idempotency layer outside it to send.
    pub(crate) fn answer(&self, responder: Responder, refusal: Refusal) {
        self.0.lock().answer = Some(Box::new((responder, refusal)));
    }

    pub(crate) fn take_answer(&self) -> Option<Box<(Responder, Refusal)>> {
        self.0.lock().answer.take()
    }
}
