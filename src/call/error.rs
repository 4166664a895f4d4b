use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

use super::fault::{Fault, Judged, causes, is_timeout};
use super::report::Report;
use crate::heap::BoxError;

/// A call that ended without a response. Whatever a server answers, even 408 or 429, is a response.
///
/// The transport's own error is its `source()`. The format `{:#}` adds the root cause to the message.
///
/// ```
/// use tower_steady::CallError;
///
/// fn explain(error: &CallError) -> String {
///     match error.report().key() {
///         _ if error.is_never_sent() => "nothing happened".into(),
///         Some(key) => format!("try again later with the key {key:?}"),
///         None => "it may or may not have happened".into(),
///     }
/// }
/// ```
#[derive(Debug)]
pub struct CallError {
    kind: Kind,
    source: Option<BoxError>,
    report: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Transport(Fault),
    /// The transport's `poll_ready` failed, after which tower lets nobody call it.
    Unready,
    AttemptTimeout,
    Deadline,
    /// The deadline had passed before the call began.
    Expired,
    /// The quota will not be back before the deadline. It takes at least this long, if known.
    Throttled(Option<Duration>),
    QueueFull,
    CostTooHigh,
    Store,
    /// The destination has stopped answering, and another call is finding out whether it is back.
    Down,
}

impl CallError {
    pub(crate) fn new(kind: Kind, source: Option<BoxError>) -> Self {
        Self { kind, source, report: Report::PLAIN }
    }

    /// A timeout. Its source is what code that knows nothing of this crate looks for.
    pub(crate) fn timed_out(kind: Kind) -> Self {
        Self::new(kind, Some(io::Error::from(io::ErrorKind::TimedOut).into()))
    }

    /// Wraps what an inner service returned, unless an inner layer has done so.
    pub(crate) fn transport(error: BoxError, fault: Fault) -> Self {
        #[cfg(feature = "tonic")]
        if !error.is::<Self>() && causes(&*error).any(|cause| cause.is::<tonic::TimeoutExpired>()) {
            return Self::new(Kind::AttemptTimeout, Some(error));
        }
        Self::wrap(Kind::Transport(fault), error)
    }

    pub(crate) fn unready(error: impl Into<BoxError>) -> Self {
        Self::wrap(Kind::Unready, error.into())
    }

    fn wrap(kind: Kind, error: BoxError) -> Self {
        error.downcast().map_or_else(|error| Self::new(kind, Some(error)), |ours| *ours)
    }

    /// Finds the `CallError` in an error that wraps one: a `tonic::Status`, a
    /// `reqwest_middleware::Error`, or any other that has it among its sources.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        causes(error).find_map(|cause| cause.downcast_ref())
    }

    /// The call's attempts, waits and key.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Whether the stack or the transport gave up waiting, for the last attempt or for the whole call.
    pub fn is_timeout(&self) -> bool {
        match self.kind {
            Kind::AttemptTimeout | Kind::Deadline | Kind::Expired => true,
            Kind::Transport(_) => self.source().is_some_and(is_timeout),
            _ => false,
        }
    }

    /// Whether the call failed at once, unsent, because its destination has stopped answering.
    pub fn is_destination_down(&self) -> bool {
        self.kind == Kind::Down
    }

    /// Whether pacing turned the call away: its quota would not be back before the deadline, the
    /// queue was full, it costs more than a whole limit, or the store was down.
    pub fn is_throttled(&self) -> bool {
        matches!(self.kind, Kind::Throttled(_) | Kind::QueueFull | Kind::CostTooHigh | Kind::Store)
    }

    /// Whether it is certain that the server processed none of the attempts.
    pub fn is_never_sent(&self) -> bool {
        let is_unsent = self.is_throttled()
            || matches!(self.kind, Kind::Transport(Fault::Unsent | Fault::Unsendable))
            || matches!(self.kind, Kind::Unready | Kind::Expired | Kind::Down);
        self.report.is_never_sent(is_unsent)
    }

    /// How long a throttled call would have had to wait at least, if that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Kind::Throttled(wait) = self.kind { wait } else { None }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    /// The transport's own error, if it has this type.
    #[cfg(feature = "reqwest")]
    pub(crate) fn into_source<E: Error + 'static>(mut self) -> Result<E, Self> {
        let source = self.source.take_if(|source| source.is::<E>());
        source.and_then(|source| source.downcast().ok()).map(|source| *source).ok_or(self)
    }

    /// An inner layer's report stays if the outer one has nothing to tell.
    pub(crate) fn with_report(self, report: &Report) -> Self {
        if report.is_plain() { self } else { Self { report: report.clone(), ..self } }
    }
}

impl Judged for CallError {
    fn fault(&self) -> Fault {
        match self.kind {
            // A retry layer further out must not take the last attempt for the whole call.
            Kind::Transport(Fault::Unsent) if !self.is_never_sent() => Fault::Unknown,
            Kind::Transport(fault) => fault,
            Kind::AttemptTimeout => Fault::Unknown,
            _ => Fault::Lasting,
        }
    }

    fn cause(&self) -> Option<&(dyn Error + 'static)> {
        Some(self)
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            Kind::Transport(_) => match self.fault() {
                Fault::Unsent => "the request did not reach the server",
                Fault::Unknown => "the request got no answer",
                Fault::Unsendable => "the request cannot be sent",
                Fault::Lasting => "the request failed",
            },
            Kind::Unready => "the transport is out of service",
            Kind::AttemptTimeout => "the attempt timed out",
            Kind::Deadline | Kind::Expired => "the call's deadline passed",
            Kind::Throttled(_) => "the rate limit allows no request before the deadline",
            Kind::QueueFull => "too many calls are waiting for a rate limit (`max_waiters`)",
            Kind::CostTooHigh => "the request costs more than its whole rate limit",
            Kind::Store => "the rate limit cannot be checked",
            Kind::Down => "the server has stopped answering, so the request was not sent",
        })?;
        if let attempts @ 2.. = self.report.attempts() {
            write!(f, " (attempt {attempts})")?;
        }
        // Transports wrap the telling error in several that say little.
        let is_wanted = f.alternate()
            && !matches!(self.kind, Kind::AttemptTimeout | Kind::Deadline | Kind::Expired);
        match self.source().filter(|_| is_wanted).and_then(|source| causes(source).last()) {
            Some(cause) => write!(f, ": {cause}"),
            None => Ok(()),
        }
    }
}

impl Error for CallError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
