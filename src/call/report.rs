use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{Extensions, HeaderValue, Response};
use parking_lot::{Mutex, MutexGuard};

use crate::wire::advice;

/// What happened in one call: its attempts, waits and key, and why retrying stopped.
///
/// Take it from a response with [`Report::of`], or from an error with [`CallError::report`](super::CallError::report).
///
/// Clones share their contents. So a new report that you put in a request's extensions is filled in
/// as that call proceeds, and can be read even after a gRPC status or after dropping the call.
///
/// ```
/// use tower_steady::Report;
///
/// # let response = http::Response::new(());
/// let report = Report::of(&response);
/// println!("{} attempts, {:?} of waiting", report.attempts(), report.waited());
/// ```
// `None` stands for one attempt and nothing else to tell, so that most calls allocate no report.
#[derive(Clone)]
pub struct Report(Option<Arc<Mutex<State>>>);

#[derive(Default)]
struct State {
    attempts: u32,
    /// The newest attempt has not left the pacer.
    is_held: bool,
    /// An attempt before the newest may have been processed.
    was_sent: bool,
    backed_off: Duration,
    paced: Duration,
    key: Option<HeaderValue>,
    is_replay: bool,
    stop: Option<Stop>,
}

/// Why a failure that another attempt might have mended was not retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stop {
    /// The policy's retries are used up.
    Retries,
    /// The destination's retry budget is used up.
    Budget,
    /// The request may have been processed, and neither its method nor a key makes a repeat safe.
    NotRepeatable,
    /// The request's body was too large to record, or it failed.
    Body,
    /// The server asked for a longer wait than the policy's `max_wait`.
    MaxWait,
    /// The wait would not end before the deadline.
    Deadline,
    /// The server said not to retry.
    Server,
    /// The response is a replay, so every repeat would get it too.
    Replay,
}

impl Stop {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Retries => "retries",
            Self::Budget => "budget",
            Self::NotRepeatable => "not_repeatable",
            Self::Body => "body",
            Self::MaxWait => "max_wait",
            Self::Deadline => "deadline",
            Self::Server => "server",
            Self::Replay => "replay",
        }
    }
}

impl Report {
    pub(super) const PLAIN: Self = Self(None);

    /// An empty report, to put in the extensions of one request.
    pub fn new() -> Self {
        Self(Some(Arc::default()))
    }

    /// The report of the call that ended with `response`.
    pub fn of<B>(response: &Response<B>) -> Self {
        response.extensions().get().cloned().unwrap_or(Self::PLAIN).noting_replay(response)
    }

    /// How many attempts went to the transport.
    pub fn attempts(&self) -> u32 {
        self.read(|state| state.attempts.saturating_sub(state.is_held.into()))
    }

    /// All the time spent waiting: between attempts, and for quota.
    pub fn waited(&self) -> Duration {
        self.read(|state| state.backed_off.saturating_add(state.paced))
    }

    /// The part of [`waited`](Self::waited) that was spent waiting for quota.
    pub fn paced(&self) -> Duration {
        self.read(|state| state.paced)
    }

    /// The idempotency key. Send the request again with this header value to continue the same call.
    pub fn key(&self) -> Option<HeaderValue> {
        self.read(|state| state.key.clone())
    }

    /// Whether the server replayed the response of an earlier attempt.
    pub fn is_replay(&self) -> bool {
        self.read(|state| state.is_replay)
    }

    /// Why retrying stopped; `None` if the outcome called for no retry.
    pub fn stop(&self) -> Option<Stop> {
        self.read(|state| state.stop)
    }

    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        match &self.0 {
            Some(state) => read(&state.lock()),
            None => read(&State { attempts: 1, ..State::default() }),
        }
    }

    fn state(&mut self) -> MutexGuard<'_, State> {
        let mut state = self.0.get_or_insert_default().lock();
        state.attempts = state.attempts.max(1);
        state
    }

    /// The report of a call whose request has these extensions.
    pub(super) fn begin(request: &Extensions) -> Self {
        let mut report = request.get().cloned().unwrap_or(Self::PLAIN);
        if report.0.is_some() {
            drop(report.state());
        }
        report
    }

    /// From now on, a layer further in adds to this report as it goes.
    pub(crate) fn share(&mut self) {
        drop(self.state());
    }

    /// Goes on with the report of a layer further in, unless there is one already.
    pub(super) fn adopt<'a>(&mut self, inner: impl FnOnce() -> Option<&'a Self>) {
        if self.is_plain() {
            *self = inner().cloned().unwrap_or(Self::PLAIN);
        }
    }

    pub(super) fn noting_replay<B>(mut self, response: &Response<B>) -> Self {
        if advice::is_replay(response.headers()) {
            self.state().is_replay = true;
        }
        self
    }

    pub(crate) fn set_key(&mut self, key: HeaderValue) {
        self.state().key = Some(key);
    }

    pub(crate) fn set_stop(&mut self, stop: Stop) {
        self.state().stop = Some(stop);
    }

    pub(crate) fn set_held(&mut self, is_held: bool) {
        if is_held || !self.is_plain() {
            self.state().is_held = is_held;
        }
    }

    pub(crate) fn add_paced(&mut self, wait: Duration) {
        let mut state = self.state();
        state.paced = state.paced.saturating_add(wait);
    }

    /// Another attempt begins, `wait` after one that the server may have processed, if `was_sent`.
    pub(crate) fn add_retry(&mut self, wait: Duration, was_sent: bool) {
        let mut state = self.state();
        state.attempts = state.attempts.saturating_add(1);
        state.backed_off = state.backed_off.saturating_add(wait);
        state.was_sent |= was_sent;
    }

    /// Whether no attempt was processed, given whether the newest one failed unsent.
    pub(super) fn is_never_sent(&self, newest: bool) -> bool {
        self.read(|state| (newest || state.is_held) && !state.was_sent)
    }

    pub(crate) fn is_plain(&self) -> bool {
        self.0.is_none()
    }
}

impl Default for Report {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("attempts", &self.attempts())
            .field("waited", &self.waited())
            .field("paced", &self.paced())
            .field("key", &self.key())
            .field("is_replay", &self.is_replay())
            .field("stop", &self.stop())
            .finish()
    }
}
