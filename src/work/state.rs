//! The commit protocol: one pure function from a request's state and an event to what happens next.
//!
//! `ARCHITECTURE.md` has the same table, and a test keeps the two equal.

/// How far a request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// No key and no commit point: effects may happen at any time, and nothing protects them.
    Plain,
    /// No key, and the handler has no effect until it commits.
    Marked,
    /// The request has a key, and its handler has not started.
    Claiming,
    /// The handler runs for its key, and may have had effects.
    Running,
    /// The same, but nobody waits for the response any more.
    Unattended,
    /// The handler runs for its key, and has no effect until it commits.
    Preparing,
    /// The handler waits for the store to confirm its commit.
    Committing,
    Committed,
    /// The commit failed, so the handler has had no effect.
    Uncommitted,
    /// The result is on its way to the store.
    Storing,
    /// The key will never run again.
    Bound,
    /// The key may run again, so nothing may commit.
    Freed,
    /// A timeout or a hang-up came before any commit.
    Cancelled,
}

/// What can happen to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// A layer has this route in `handler_commits`.
    Mark,
    /// An idempotency layer has found a key.
    Key,
    /// The key is ours, and the handler is about to be called.
    Start,
    /// The handler calls `commit`.
    Commit,
    /// The store has recorded the commit.
    Confirm,
    /// The store has not.
    Reject,
    Timeout,
    /// The response's future is dropped.
    HangUp,
    /// The response has a status that is stored and replayed.
    Respond,
    /// The response has a status that frees the key.
    Decline,
    /// The request is over, and is known to have had no effect.
    Void,
    /// There is no response: a panic, an error, or the end of `max_run_time`.
    Fail,
    /// The store has taken the result.
    Stored,
    /// The store has not.
    Lost,
}

/// What whoever reported the event must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reaction {
    /// Carry on. A timeout is disarmed, and a handler whose caller has left moves to a task.
    Go,
    /// Do not start, do not commit, or drop the handler.
    Stop,
    /// Fail the commit, as this route has no commit point.
    NotMarked,
    /// Have the store record the commit.
    AskStore,
    /// Report the event again once the key is settled.
    Wait,
    /// Drop the handler, and answer that time is up.
    Cancel(Consequence),
    /// Answer that time is up, and let the handler run on for its key.
    RunOn,
    /// Store the result under the key.
    Store,
    /// Free the key.
    Free,
    /// Leave the key with an unknown outcome.
    Abandon,
}

/// What a caller can be told of a request that timed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Consequence {
    NoEffect,
    /// A repeat with the same key will tell.
    AskAgain,
    Unknown,
}

impl State {
    pub(super) fn on(self, event: Event) -> (Self, Reaction) {
        use Event::*;
        use Reaction::*;
        use State::*;

        match (event, self) {
            (Mark, Plain) => (Marked, Go),
            (Mark, Running | Unattended) => (Preparing, Go),
            (Mark, _) => (self, Go),

            (Key, Plain | Marked) => (Claiming, Go),
            (Key, _) => (self, Go),

            (Start, Claiming) => (Running, Go),
            (Start, Freed | Cancelled) => (self, Stop),
            (Start, _) => (self, Go),

            (Commit, Plain | Claiming | Running | Unattended) => (self, NotMarked),
            (Commit, Marked | Preparing | Committing | Uncommitted) => (Committing, AskStore),
            (Commit, Committed | Bound) => (self, Go),
            (Commit, Storing) => (self, Wait),
            (Commit, Freed | Cancelled) => (self, Stop),

            (Confirm, Committing | Uncommitted) => (Committed, Go),
            (Confirm, Committed | Storing | Bound) => (self, Go),
            (Confirm, _) => (self, Stop),

            (Reject, Committing) => (Uncommitted, Stop),
            (Reject, _) => (self, Stop),

            (Timeout, Plain | Cancelled) => (self, Cancel(Consequence::Unknown)),
            (Timeout, Marked | Preparing) => (Cancelled, Cancel(Consequence::NoEffect)),
            (Timeout, Claiming | Freed) => (Cancelled, Cancel(Consequence::AskAgain)),
            (Timeout, Running | Unattended) => (Unattended, RunOn),
            (Timeout, Committing | Committed | Uncommitted | Storing | Bound) => (self, Go),

            (HangUp, Marked | Claiming) => (Cancelled, Stop),
            (HangUp, Running) => (Unattended, Go),
            (HangUp, Plain | Bound | Freed | Cancelled) => (self, Stop),
            (HangUp, _) => (self, Go),

            (Respond | Decline | Void | Fail, Cancelled) => (self, Free),
            (Respond, Running | Unattended | Preparing | Committing) => (Storing, Store),
            (Respond | Decline, Committed | Storing | Bound) => (Storing, Store),
            (Fail, Running | Unattended | Committed | Storing | Bound) => (Bound, Abandon),
            (Respond | Decline | Void | Fail, _) => (Freed, Free),

            (Stored, Storing) => (Bound, Go),
            (Lost, Storing) => (Freed, Go),
            (Stored | Lost, _) => (self, Go),
        }
    }

    /// Whether the handler is still to mark the commit point.
    pub(super) fn awaits_commit(self) -> bool {
        matches!(self, Self::Marked | Self::Preparing)
    }

    /// Whether a timeout would still be answered.
    pub(super) fn has_deadline(self) -> bool {
        self != Self::Unattended && self.on(Event::Timeout).1 != Reaction::Go
    }

    /// Whether a timeout would drop the handler.
    pub(super) fn is_cancellable(self) -> bool {
        matches!(self.on(Event::Timeout).1, Reaction::Cancel(_))
    }

    /// Whether a key has been settled, so that the request can only come by again as a new attempt.
    pub(super) fn is_settled(self) -> bool {
        matches!(self, Self::Storing | Self::Bound | Self::Freed)
    }
}
