//! Whether an attempt's outcome calls for another, and after how long.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use http::{HeaderMap, StatusCode};

use super::RetryPolicy;
use crate::call::{Fault, Stop};
use crate::head::Head;
use crate::refusal::Reason;
use crate::wire::advice::{self, Pushback};
use crate::wire::{allowance, grpc};

/// How one attempt ended, as [`RetryPolicy::classify`] sees it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Outcome<'a> {
    /// The request.
    pub request: Head<'a>,
    /// The response's status; `None` after an error.
    pub status: Option<StatusCode>,
    /// The response's headers, or its gRPC trailers if no message came first; empty after an error.
    pub headers: &'a HeaderMap,
    /// The error. A gateway shows it only if it is a boxed, I/O, hyper or [`CallError`](crate::CallError).
    pub error: Option<&'a (dyn Error + 'static)>,
}

// Headers may hold credentials.
impl fmt::Debug for Outcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut outcome = f.debug_struct("Outcome");
        outcome
            .field("request", &self.request)
            .field("status", &self.status)
            .finish_non_exhaustive()
    }
}

/// A classifier's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Return this outcome.
    Done,
    /// Try again, if the request is safe to repeat.
    Retry,
    /// The server did not process the request, so try again whatever its method.
    Unprocessed,
}

/// An outcome that calls for a retry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Failure {
    /// A label for metrics.
    pub(super) cause: &'static str,
    pub(super) is_unprocessed: bool,
    pub(super) wait: Wait,
    /// A refusal whose wait is obeyed adds no load, and so spends no budget.
    pub(super) is_free: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    Backoff,
    AtLeast(Duration),
    /// gRPC pushback, which also starts the backoff again.
    Exactly(Duration),
}

/// `Err(None)` is an outcome that calls for no retry. `is_in_progress` says that an earlier attempt
/// with the request's key is still running, and `wall` is this machine's Unix time.
pub(super) fn judge(
    policy: &RetryPolicy,
    outcome: &Outcome<'_>,
    is_in_progress: bool,
    wall: Duration,
) -> Result<Failure, Option<Stop>> {
    let verdict = policy.classify.as_ref().and_then(|classify| classify(outcome));
    if verdict == Some(Verdict::Done) {
        return Err(None);
    }
    let is_unprocessed = verdict == Some(Verdict::Unprocessed);
    let Some(status) = outcome.status else {
        let fault = outcome.error.map_or(Fault::Unknown, Fault::of);
        let is_unprocessed = is_unprocessed || fault == Fault::Unsent;
        let cause = if is_unprocessed { "unsent" } else { "transport" };
        let failure = Failure { cause, is_unprocessed, wait: Wait::Backoff, is_free: false };
        return (verdict.is_some() || fault != Fault::Lasting).then_some(failure).ok_or(None);
    };
    let headers = outcome.headers;
    let (pushback, say) = (advice::pushback(headers), advice::should_retry(headers));
    let code = grpc::status(headers);
    let is_marked = verdict.is_some() || (say == Some(true) && status.as_u16() >= 400);
    let is_listed = match (code, &policy.grpc_codes) {
        (None, _) => policy.retries_status(status.as_u16()),
        (Some(code), Some(codes)) => codes.contains(&code.into()),
        // Without pushback, `RESOURCE_EXHAUSTED` may mean that the message is too large.
        (Some(code), None) => {
            code == grpc::UNAVAILABLE || (code == grpc::RESOURCE_EXHAUSTED && pushback.is_some())
        }
    };
    if !(is_marked || is_listed || is_in_progress) {
        return Err(None);
    }
    if advice::is_replay(headers) {
        return Err(Some(Stop::Replay));
    }
    if verdict.is_none() && (say == Some(false) || pushback == Some(Pushback::Stop)) {
        return Err(Some(Stop::Server));
    }
    let wait = match pushback {
        Some(Pushback::Wait(wait)) => Wait::Exactly(wait),
        _ if policy.obeys_retry_after(status.as_u16(), is_marked) => {
            told(status, headers, wall).map_or(Wait::Backoff, Wait::AtLeast)
        }
        _ => Wait::Backoff,
    };
    let is_limited = status == 429 || code == Some(grpc::RESOURCE_EXHAUSTED);
    let cause = match () {
        () if is_limited => "rate_limited",
        () if is_in_progress => "in_progress",
        () => "status",
    };
    Ok(Failure { cause, is_unprocessed, wait, is_free: is_limited && wait != Wait::Backoff })
}

/// The wait that a response asks for, or else the reset of the quota that refused it.
fn told(status: StatusCode, headers: &HeaderMap, wall: Duration) -> Option<Duration> {
    let now = advice::date(headers).unwrap_or(wall);
    advice::retry_after(headers, now).or_else(|| allowance::signal(status, headers, now)?.wait)
}

/// Whether `text` has the code of a key that is still in use.
pub(super) fn names_in_progress(text: &[u8]) -> bool {
    let code = Reason::InProgress.code().as_bytes();
    text.windows(code.len()).any(|window| window.eq_ignore_ascii_case(code))
}
