//! Time limits on a body.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::body::{Body, HttpBody};
use crate::clock::{Sleep, Time, poll_lazily};
use crate::config::ConfigError;
use crate::heap::BoxError;
use crate::refusal::{Reason, Refusal};
use crate::wire::grpc::{self, Dialect};

/// How long a body may take. By default there is no limit, so event streams stay open.
///
/// A body that runs out of time fails with [`BodyTimedOut`]; it never just ends.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::timeout::BodyTimeout;
///
/// let download = BodyTimeout::new().idle(Duration::from_secs(10)).total(Duration::from_mins(5));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct BodyTimeout {
    pub(super) idle: Option<Duration>,
    total: Option<Duration>,
}

impl BodyTimeout {
    /// No limit.
    pub const fn new() -> Self {
        Self { idle: None, total: None }
    }

    /// The longest wait for the next piece. Time that the reader spends elsewhere does not count.
    pub const fn idle(self, idle: Duration) -> Self {
        Self { idle: Some(idle), ..self }
    }

    /// The longest that the whole body may take.
    pub const fn total(self, total: Duration) -> Self {
        Self { total: Some(total), ..self }
    }

    /// The limit on the whole alone.
    pub(super) fn without_idle(self) -> Self {
        Self { idle: None, ..self }
    }

    /// Shortens the total to `limit`.
    pub(super) fn within(self, limit: Duration) -> Self {
        self.total(self.total.map_or(limit, |total| total.min(limit)))
    }

    pub(super) fn check(&self, setting: &str) -> Result<(), ConfigError> {
        [self.idle, self.total]
            .into_iter()
            .flatten()
            .try_for_each(|limit| ConfigError::unless_positive(setting, limit))
    }

    #[inline]
    pub(super) fn is_limit_for(&self, body: &impl HttpBody) -> bool {
        *self != Self::new() && !body.is_end_stream()
    }

    /// Starts the limits on `body`. `grpc` is the dialect of a response, which ends with a status.
    pub(super) fn limit<B>(
        &self,
        body: impl HttpBody,
        time: &Time,
        grpc: Option<Dialect>,
    ) -> Body<B> {
        let due = self.total.map(|total| time.after(total));
        Body::boxed(Timed {
            body: Some(body),
            sleep: None,
            time: time.clone(),
            idle: self.idle,
            due,
            grpc: grpc.map(grpc::Stream::new),
        })
    }
}

/// The error of a body that ran past its [`BodyTimeout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BodyTimedOut;

impl fmt::Display for BodyTimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the body took too long")
    }
}

impl std::error::Error for BodyTimedOut {
    /// What code that knows nothing of this crate looks for, such as reqwest's `is_timeout`.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        static TIMED_OUT: LazyLock<io::Error> = LazyLock::new(|| io::ErrorKind::TimedOut.into());
        Some(&*TIMED_OUT)
    }
}

pin_project! {
    struct Timed<B> {
        // Dropped when time is up, which frees its connection.
        #[pin]
        body: Option<B>,
        #[pin]
        sleep: Option<Sleep>,
        time: Time,
        idle: Option<Duration>,
        due: Option<Instant>,
        // Outlives `body` only if the response has been ended with a status.
        grpc: Option<grpc::Stream>,
    }
}

impl<B: HttpBody> http_body::Body for Timed<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut this = self.project();
        let Some(mut body) = this.body.as_mut().as_pin_mut() else {
            return Poll::Ready(this.grpc.is_none().then(|| Err(BodyTimedOut.into())));
        };
        if let Poll::Ready(frame) = body.as_mut().poll_frame(cx) {
            let may_be_late = match &frame {
                // A body that is always ready would never reach the timer.
                Some(Ok(frame)) if frame.is_data() => !body.is_end_stream(),
                // The other end of a gRPC stream has the deadline too, and may cancel the call for it.
                Some(Ok(frame)) => {
                    frame.trailers_ref().and_then(grpc::status) == Some(grpc::CANCELLED)
                }
                Some(Err(_)) => this.grpc.is_some(),
                None => false,
            };
            if !(may_be_late && this.due.is_some_and(|due| due <= this.time.now())) {
                if this.idle.is_some() {
                    this.sleep.set(None);
                }
                if let (Some(stream), Some(Ok(frame))) = (this.grpc, &frame) {
                    stream.feed(frame.data_ref().map_or(&[], |data| data));
                }
                return Poll::Ready(frame.map(|frame| frame.map_err(Into::into)));
            }
        } else {
            ready!(poll_lazily(this.sleep.as_mut(), cx, || {
                let idle = this.time.after(this.idle.unwrap_or(Duration::MAX));
                this.time.sleep_until(this.due.map_or(idle, |due| due.min(idle)))
            }));
        }
        this.body.set(None);
        crate::observe::count!("body_timeouts");
        let (mut trailers, mut refusal) = (HeaderMap::new(), Refusal::from(Reason::Timeout));
        refusal.detail = "The stream took too long.";
        refusal.write_grpc(&mut trailers);
        let end = this.grpc.as_ref().and_then(|stream| stream.end(trailers));
        this.grpc.take_if(|_| end.is_none());
        Poll::Ready(Some(end.ok_or_else(|| BodyTimedOut.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_some_and(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(B::size_hint).unwrap_or_default()
    }
}
