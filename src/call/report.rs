use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{Extensions, HeaderValue, Response};
use parking_lot::Mutex;

use super::CallError;
use crate::wire::advice;

/// What happened in one call: its attempts, waits and key, and why retrying stopped.
///
/// Take it from a response with [`Report::of`], or from an error with [`CallError::report`].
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
#[derive(Clone, Default)]
pub struct Report(Arc<Mutex<State>>);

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
    /// An empty report, to put in the extensions of one request.
    pub fn new() -> Self {
        Self::default()
    }

    /// The report of the call that ended with `response`.
    pub fn of<B>(response: &Response<B>) -> Self {
        // The retry layer spends nothing on a report when the first attempt succeeds.
        response.extensions().get().cloned().unwrap_or_else(|| {
            let report = Self::new().begun();
            report.0.lock().is_replay = advice::is_replay(response.headers());
            report
        })
    }

    /// How many attempts went to the transport.
    pub fn attempts(&self) -> u32 {
        let state = self.0.lock();
        state.attempts.saturating_sub(state.is_held.into())
    }

    /// All the time spent waiting: between attempts, and for quota.
    pub fn waited(&self) -> Duration {
        let state = self.0.lock();
        state.backed_off.saturating_add(state.paced)
    }

    /// The part of [`waited`](Self::waited) that was spent waiting for quota.
    pub fn paced(&self) -> Duration {
        self.0.lock().paced
    }

    /// The idempotency key. Send the request again with this header value to continue the same call.
    pub fn key(&self) -> Option<HeaderValue> {
        self.0.lock().key.clone()
    }

    /// Whether the server replayed the response of an earlier attempt.
    pub fn is_replay(&self) -> bool {
        self.0.lock().is_replay
    }

    /// Why retrying stopped; `None` if the outcome called for no retry.
    pub fn stop(&self) -> Option<Stop> {
        self.0.lock().stop
    }

    /// The report of the call that a request belongs to, which starts here if there is none.
    pub(crate) fn attach(request: &mut Extensions) -> Self {
        request.get_or_insert_default::<Self>().clone().begun()
    }

    pub(crate) fn begun(self) -> Self {
        let mut state = self.0.lock();
        state.attempts = state.attempts.max(1);
        drop(state);
        self
    }

    /// Hands the report to whoever receives `result`.
    pub(crate) fn deliver<B>(
        self,
        result: Result<Response<B>, CallError>,
    ) -> Result<Response<B>, CallError> {
        match result {
            Ok(mut response) => {
                self.ride(&mut response);
                Ok(response)
            }
            Err(mut error) => {
                error.set_report(self);
                Err(error)
            }
        }
    }

    pub(crate) fn ride<B>(self, response: &mut Response<B>) {
        self.0.lock().is_replay = advice::is_replay(response.headers());
        // In a stack, an inner layer has put it there, and looking costs less than allocating.
        if !response.extensions().get::<Self>().is_some_and(|own| Arc::ptr_eq(&own.0, &self.0)) {
            response.extensions_mut().insert(self);
        }
    }

    pub(crate) fn set_key(&self, key: HeaderValue) {
        self.0.lock().key = Some(key);
    }

    pub(crate) fn set_stop(&self, stop: Stop) {
        self.0.lock().stop = Some(stop);
    }

    pub(crate) fn set_held(&self, is_held: bool) {
        self.0.lock().is_held = is_held;
    }

    pub(crate) fn add_paced(&self, wait: Duration) {
        let mut state = self.0.lock();
        state.paced = state.paced.saturating_add(wait);
    }

    /// Another attempt begins, `wait` after one that the server may have processed, if `was_sent`.
    pub(crate) fn add_retry(&self, wait: Duration, was_sent: bool) {
        let mut state = self.0.lock();
        state.attempts = state.attempts.saturating_add(1);
        state.backed_off = state.backed_off.saturating_add(wait);
        state.was_sent |= was_sent;
    }

    /// Whether no attempt was processed, given whether the newest one failed unsent.
    pub(super) fn is_never_sent(&self, newest: bool) -> bool {
        let state = self.0.lock();
        (newest || state.is_held) && !state.was_sent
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
