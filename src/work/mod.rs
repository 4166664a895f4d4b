//! The commit point and the deadline: what a handler, the timeout and the idempotency key share.

mod arrival;
mod background;
mod deadline;
mod durable;
mod future;
mod scope;
mod state;
#[cfg(test)]
mod tests;
mod tracker;

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

pub(crate) use self::arrival::Arrival;
pub(crate) use self::background::{Background, Unfinished, spawn};
pub(crate) use self::deadline::Deadline;
pub(crate) use self::durable::{Durable, Guard, Held, Supervisor, hold};
pub use self::future::ResponseFuture;
pub(crate) use self::future::{Handler, Served, Watch, Watcher};
pub(crate) use self::scope::{Replayed, Scope, Secret};
pub(crate) use self::state::{Consequence, Event, Reaction};
pub(crate) use self::tracker::Tracker;
use crate::clock::Time;
use crate::debug::opaque_debug;
use crate::observe::Warning;
use crate::store::{Change, StoreError};

/// A handler's view of the request that it is serving. Clone it into any task that needs it.
///
/// There are three ways to get it:
/// - as an argument of an axum handler, with the feature `axum`;
/// - from the extensions of a request that has a key or is on a route in `handler_commits`;
/// - from [`Work::current`], anywhere in the handler's own task.
///
/// ```
/// use http::StatusCode;
/// use tower_steady::Work;
///
/// # async fn fetch_report() -> String { String::new() }
/// # fn charge() {}
/// async fn report(work: Work) -> Result<String, StatusCode> {
///     let report = fetch_report().await; // A timeout here costs the caller nothing.
///     work.commit().await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
///     charge(); // Neither a timeout nor a hang-up can stop the handler now.
///     Ok(report)
/// }
/// ```
#[derive(Clone)]
pub struct Work {
    deadline: Option<Deadline>,
    /// Only a request with a key or a commit point needs one.
    tracker: Option<Arc<Tracker>>,
    /// No layer was serving a request where this was asked for.
    is_lost: bool,
}

opaque_debug!(Work);

impl Work {
    const UNTRACKED: Self = Self { deadline: None, tracker: None, is_lost: false };
    const LOST: Self = Self { deadline: None, tracker: None, is_lost: true };

    /// The request whose handler is running this code.
    ///
    /// A spawned task and a response's stream are outside the request: call this first and move the
    /// value in. Out there is no deadline, `commit` fails, and `keep_secret` panics.
    pub fn current() -> Self {
        Self::try_current().unwrap_or(Self::LOST)
    }

    /// Like [`current`](Self::current), for code that also runs outside any layer.
    pub fn try_current() -> Option<Self> {
        Scope::with_current(|scope| scope.work.clone())
    }

    /// The time until the timeout fires; `None` if there is none, or [`commit`](Self::commit) has
    /// disarmed it, or it has answered and left the handler to run on.
    pub fn time_left(&self) -> Option<Duration> {
        let is_armed = || self.tracker.as_ref().is_none_or(|it| it.state().has_deadline());
        self.deadline.as_ref().filter(|_| is_armed()).map(Deadline::time_left)
    }

    /// The time until the timeout cancels the handler. One that will run on for its key has no such
    /// time, and cutting its calls short would store a failure in place of their result.
    pub(crate) fn time_to_live(&self) -> Option<Duration> {
        self.end().map(Deadline::time_left)
    }

    #[inline]
    fn end(&self) -> Option<&Deadline> {
        let is_cancellable = || self.tracker.as_ref().is_none_or(|it| it.state().is_cancellable());
        self.deadline.as_ref().filter(|_| is_cancellable())
    }

    /// Marks the commit point. Call it just before the first effect, such as a charge, on a route
    /// named in `handler_commits`.
    ///
    /// Once it succeeds, the timeout is disarmed, a hang-up cancels nothing, and the request's key
    /// never runs again.
    ///
    /// # Errors
    ///
    /// The handler must then stop with no effect: the timeout came first, the key was lost or given
    /// up, the store failed, or the route is not marked.
    pub async fn commit(&self) -> Result<(), CommitError> {
        let tracker = self.tracked()?;
        loop {
            match tracker.on(Event::Commit) {
                Reaction::Wait => {
                    tracker.wait_until(|it| it.state() != state::State::Storing).await
                }
                Reaction::AskStore => return self.confirm(record_commit(tracker, 0).await),
                action => return permitted(action),
            }
        }
    }

    /// Says that the request had no effect, so that its key is freed instead of bound to the response.
    /// A later [`commit`](Self::commit) takes that back.
    pub fn nothing_happened(&self) {
        if self.is_lost {
            warn(format_args!("`nothing_happened` was ignored: {}", CommitError::NoRequest));
        }
        self.tracker.iter().for_each(|tracker| tracker.nothing_happened());
    }

    /// Keeps the response out of the store. A repeat is told that the request was done, and no more.
    ///
    /// # Panics
    ///
    /// If this came from [`current`](Self::current) outside a request. The secret would be stored.
    #[track_caller]
    pub fn keep_secret(&self) {
        assert!(!self.is_lost, "cannot keep a secret: {}", CommitError::NoRequest);
        self.tracker.iter().for_each(|tracker| tracker.keep_secret());
    }

    fn tracked(&self) -> Result<&Tracker, CommitError> {
        let mistake = if self.is_lost { CommitError::NoRequest } else { CommitError::NotMarked };
        self.tracker.as_deref().ok_or_else(|| reported(mistake))
    }

    /// Passes the commit point for a store that commits the record in the handler's own transaction.
    /// Returns the claim of a keyed request. [`confirm`](Self::confirm) must follow.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) async fn commit_locally(&self) -> Result<Option<crate::store::Claim>, CommitError> {
        let tracker = self.tracked()?;
        let action = tracker.on(Event::Commit);
        if action != Reaction::AskStore {
            permitted(action)?;
        }
        // The transaction has the innermost layer's key. Any further out are in other stores.
        match record_commit(tracker, 1).await {
            Ok(true) => Ok(tracker.keys().last().map(|held| held.claim)),
            outcome => self.confirm(outcome).map(|()| None),
        }
    }

    /// Whether this request, or one that encloses it, has its key by `claim`.
    #[cfg(feature = "sqlite")]
    pub(crate) fn holds(&self, claim: &crate::store::Claim) -> bool {
        self.tracker.as_ref().is_some_and(|tracker| tracker.claim_on(&claim.key) == Some(*claim))
    }

    /// False once the handler has asked to keep its response out of the store.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn is_response_kept(&self) -> bool {
        self.tracker.as_ref().is_some_and(|tracker| !tracker.is_secret())
    }

    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(crate) fn path_mark(&self) -> Option<crate::wire::saved::PathMark> {
        self.tracker.as_ref()?.path_mark()
    }

    /// Takes the store's answer to a commit. If it failed, the handler stops and the key is freed.
    pub(crate) fn confirm(&self, outcome: Result<bool, StoreError>) -> Result<(), CommitError> {
        let is_recorded = matches!(outcome, Ok(true));
        let action = self.tracked()?.on(if is_recorded { Event::Confirm } else { Event::Reject });
        match outcome {
            Ok(true) => permitted(action),
            Ok(false) => Err(CommitError::LeaseLost),
            Err(error) => Err(CommitError::Store(error)),
        }
    }
}

/// Records the commit under each of the request's keys but the last `skipped`. False if one is lost.
async fn record_commit(tracker: &Tracker, skipped: usize) -> Result<bool, StoreError> {
    for held in tracker.keys().into_iter().rev().skip(skipped) {
        let update = held.store.store.update(&held.claim, &Change::Commit);
        if !held.store.run("update", update).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn permitted(action: Reaction) -> Result<(), CommitError> {
    match action {
        Reaction::Go => Ok(()),
        Reaction::NotMarked => Err(reported(CommitError::NotMarked)),
        _ => Err(CommitError::Cancelled),
    }
}

/// Handlers answer any failure with a 503, which would hide a mistake in the set-up.
fn reported(mistake: CommitError) -> CommitError {
    warn(format_args!("`commit` failed: {mistake}"));
    mistake
}

fn warn(message: fmt::Arguments<'_>) {
    static MISTAKE: LazyLock<Warning> = LazyLock::new(Warning::default);
    MISTAKE.raise(&Time::default(), message);
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Work {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        // A tracked request always has the extension, so a tracked current one is somebody else's.
        let untracked = || Self::try_current().filter(|work| work.tracker.is_none());
        Ok(parts.extensions.get().cloned().or_else(untracked).unwrap_or(Self::LOST))
    }
}

/// Why [`Work::commit`] failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CommitError {
    /// The request was cancelled first, by its timeout or by a hang-up, or it ended and gave up its key.
    Cancelled,
    /// The key's lease lapsed, and another request may own it.
    LeaseLost,
    /// The store failed.
    Store(StoreError),
    /// No layer names this route in `handler_commits`.
    NotMarked,
    /// The [`Work`] was asked for outside the layers, or in a task that the handler spawned.
    NoRequest,
}

impl fmt::Display for CommitError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cancelled => "the request was cancelled before its commit point",
            Self::LeaseLost => "the idempotency key's lease lapsed before the commit point",
            Self::Store(_) => "the store could not record the commit point",
            Self::NotMarked => "name this route in `handler_commits`",
            Self::NoRequest => "no layer is serving a request here; get the `Work` in the handler's own task, and move it into the one that you spawn",
        })
    }
}

impl std::error::Error for CommitError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        if let Self::Store(error) = self { Some(error) } else { None }
    }
}
