//! Ends an attempt, a whole call or a response's body that takes too long.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_TYPE;
use http_body::{Body as _, Frame, SizeHint};
use tower_layer::Layer;

use super::{BodyTimeout, TimeoutLayer};
use crate::body::Body;
use crate::call::{Call, CallError, Kind, Next, Step, StepService, Stop, client_service};
use crate::clock::{Clock, Time};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::observe;
use crate::route::{Route, Routes, Table};
use crate::side;
use crate::upload::UploadTime;
use crate::wire::advice;
use crate::wire::grpc::{self, Dialect};

/// A client's time limits. In a request's extensions, the limits that it sets overrule those of that
/// request's route.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::CallTimeout;
///
/// let hurried = CallTimeout::new().attempt(Duration::from_secs(2)).deadline(Duration::from_secs(10));
/// let request = http::Request::get("http://localhost/").extension(hurried).body(());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct CallTimeout {
    attempt: Option<Duration>,
    deadline: Option<Duration>,
    body: Option<BodyTimeout>,
}

/// A server which allows 120 s answers first.
const DEFAULT_LIMIT: Duration = Duration::from_secs(125);

impl CallTimeout {
    /// 125 s for an attempt, as long again for a silence in the response's body, and no deadline.
    pub const fn new() -> Self {
        Self { attempt: None, deadline: None, body: None }
    }

    /// The longest that one attempt may take until the response's head has arrived. Time in which the
    /// request's body goes out at 500 bytes a second or more does not count.
    pub const fn attempt(self, attempt: Duration) -> Self {
        Self { attempt: Some(attempt), ..self }
    }

    /// The longest that the whole call may take: every attempt, every wait, and the response's body.
    pub const fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Limits on the response's body. By default it may be silent for 125 s, or for an attempt's limit
    /// if that is longer, and an event stream or a gRPC response for ever. [`BodyTimeout::new`] is no limit.
    pub const fn response_body(self, body: BodyTimeout) -> Self {
        Self { body: Some(body), ..self }
    }

    fn or(self, base: Self) -> Self {
        Self {
            attempt: self.attempt.or(base.attempt),
            deadline: self.deadline.or(base.deadline),
            body: self.body.or(base.body),
        }
    }

    fn checked(self) -> Result<Self, ConfigError> {
        ConfigError::unless_positive("attempt", self.attempt.unwrap_or(Duration::MAX))?;
        ConfigError::unless_positive("deadline", self.deadline.unwrap_or(Duration::MAX))?;
        self.body.unwrap_or_default().check("response_body").map(|()| self)
    }
}

impl Default for CallTimeout {
    fn default() -> Self {
        Self::new()
    }
}

/// The client side of a [`TimeoutLayer`].
pub(crate) struct Client {
    policies: Arc<Table<CallTimeout>>,
    time: Time,
    part: Part,
}

/// Which of a policy's limits a layer enforces.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    All,
    Call,
    Attempt,
}

/// Sets up the client side of a [`TimeoutLayer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientTimeoutBuilder {
    policy: CallTimeout,
    routes: Routes<CallTimeout>,
    pub(crate) time: Option<Time>,
}

opaque_debug!(Client);

impl TimeoutLayer<side::Client> {
    /// Ends a call that takes too long with a [`CallError`].
    ///
    /// The deadline is the earliest of the policy's, the request's `grpc-timeout`, and that of the
    /// handler which makes the call, if its timeout would cancel it. A gRPC request passes it on.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_steady::TimeoutLayer;
    /// use tower_steady::CallTimeout;
    ///
    /// let timeout = TimeoutLayer::client()
    ///     .policy(CallTimeout::new().attempt(Duration::from_secs(35)))
    ///     .route("/reports/{*rest}", CallTimeout::new())
    ///     .build()?;
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn client() -> ClientTimeoutBuilder {
        ClientTimeoutBuilder { policy: CallTimeout::new(), routes: Routes::default(), time: None }
    }

    /// Makes two layers of this one, for a stack of your own: the first limits the whole call and
    /// goes outside the retry layer, and the second limits each attempt and goes inside.
    pub fn split(&self) -> (Self, Self) {
        let Client { policies, time, .. } = &*self.side;
        let half = |part| Client { policies: policies.clone(), time: time.clone(), part };
        (Self { side: Arc::new(half(Part::Call)) }, Self { side: Arc::new(half(Part::Attempt)) })
    }

    pub(crate) fn step(&self) -> Arc<Client> {
        self.side.clone()
    }
}

impl ClientTimeoutBuilder {
    /// The limits where no route matches.
    pub fn policy(self, policy: CallTimeout) -> Self {
        Self { policy, ..self }
    }

    /// The limits for `route`. The first route that matches applies.
    pub fn route(mut self, route: impl Into<Route>, policy: CallTimeout) -> Self {
        self.routes.add(route, policy);
        self
    }

    /// Sets no limit on `route`, and passes no handler's deadline on to it.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.routes.exempt(route);
        self
    }

    /// The source of time.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: Some(Time::new(clock)), ..self }
    }

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// A route is malformed, or a limit is under 1 ms.
    pub fn build(self) -> Result<TimeoutLayer<side::Client>, ConfigError> {
        let policies = Arc::new(self.routes.build(Some(self.policy), CallTimeout::checked)?);
        Ok(TimeoutLayer {
            side: Arc::new(Client {
                policies,
                time: self.time.unwrap_or_default(),
                part: Part::All,
            }),
        })
    }
}

impl<S> Layer<S> for TimeoutLayer<side::Client> {
    type Service = Timeout<S>;

    fn layer(&self, inner: S) -> Timeout<S> {
        Timeout(StepService::new(self.step(), inner))
    }
}

/// The service that limits a client's calls.
#[derive(Clone)]
pub struct Timeout<S>(StepService<Arc<Client>, S>);

client_service!(Timeout);

/// The `grpc-timeout` that we send is rounded down, so its enforcers may act this much before us.
const ROUNDING: Duration = Duration::from_millis(2);

const CANCELLED: u8 = 1;

/// A smaller body that is in memory disappears into the socket's buffer, and shows no progress.
const LARGE_UPLOAD: usize = 256 << 10;
const UPLOAD_PIECE: usize = 16 << 10;

/// The limits that are running for one call.
struct Limits {
    policy: CallTimeout,
    /// The time left for the attempt, and for the call.
    attempt: Option<Duration>,
    call: Option<Duration>,
    /// A handler's deadline ends with its response's head, so it does not bind a body passed on.
    body_deadline: Option<Duration>,
    upload: Option<UploadTime>,
}

impl Client {
    fn start(&self, call: &mut Call) -> Option<Limits> {
        let own = call.head.extensions.get::<CallTimeout>().copied();
        let routed = self.policies.find(&call.request()).copied();
        let policy = own.into_iter().chain(routed).reduce(CallTimeout::or);
        if self.part != Part::Attempt {
            call.find_deadline(&self.time, policy.is_some());
        }
        let policy = policy?;
        let mut limits =
            Limits { policy, attempt: None, call: None, body_deadline: None, upload: None };
        if self.part != Part::Attempt {
            policy.deadline.into_iter().for_each(|limit| call.shorten_deadline(&self.time, limit));
            if let Some(left) = call.context.deadline.as_ref().map(|deadline| deadline.left()) {
                let headers = &mut call.head.headers;
                limits.call = Some(left);
                limits.body_deadline =
                    policy.deadline.into_iter().chain(grpc::timeout(headers)).min();
                if Dialect::of(headers).is_some() {
                    let _ = headers.try_insert(grpc::TIMEOUT, advice::grpc_timeout(left));
                }
            }
        }
        if self.part != Part::Call {
            let attempt = *limits.attempt.insert(policy.attempt.unwrap_or(DEFAULT_LIMIT));
            limits.upload = self.measure_upload(call, attempt);
        }
        Some(limits)
    }

    fn measure_upload(&self, call: &mut Call, attempt: Duration) -> Option<UploadTime> {
        let whole = match call.body.bytes() {
            Some(data) if data.len() < LARGE_UPLOAD => return None,
            whole => whole.cloned(),
        };
        call.body.prepare(|body| {
            if let Some(data) = whole {
                *body = Body::boxed(Pieces(data));
            }
            UploadTime::measure(body, attempt, &self.time)
        })
    }

    /// Awaits `sending` until a limit has passed. The clock is not read if it is ready at once.
    async fn enforce<F: Future>(
        &self,
        limits: &Limits,
        mut sending: Pin<&mut F>,
    ) -> Option<F::Output> {
        let mut waited = Duration::ZERO;
        loop {
            let excused = limits.upload.as_ref().map_or(Duration::ZERO, UploadTime::get);
            let attempt = limits.attempt.map(|limit| limit.saturating_add(excused));
            let Some(limit) = attempt.into_iter().chain(limits.call).min() else {
                return Some(sending.await);
            };
            let left = limit.checked_sub(waited).filter(|left| !left.is_zero())?;
            if let Some(output) = self.time.timeout(left, sending.as_mut()).await {
                return Some(output);
            }
            waited = limit;
        }
    }

    /// Silence is limited for each attempt, so that a download that stalls can be resumed.
    fn body_limits(&self, policy: CallTimeout, response: &Response<Body>) -> BodyTimeout {
        let usual = || match is_event_stream(response) {
            true => BodyTimeout::new(),
            false => BodyTimeout::new().idle(policy.attempt.unwrap_or_default().max(DEFAULT_LIMIT)),
        };
        match self.part {
            Part::All => policy.body.unwrap_or_else(usual),
            Part::Attempt => policy.body.unwrap_or_else(usual).split().0,
            Part::Call => policy.body.unwrap_or_default().split().1,
        }
    }
}

/// Whether a response may rightly be silent for any length of time.
fn is_event_stream(response: &Response<Body>) -> bool {
    let name = response.headers().get(CONTENT_TYPE).map_or(&[][..], |name| name.as_bytes());
    ["text/event-stream", "application/grpc", "multipart/x-mixed-replace"].iter().any(|stream| {
        let start = name.trim_ascii_start().get(..stream.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(stream.as_bytes()))
    })
}

impl Step for Arc<Client> {
    const MAY_WAIT: bool = false;

    async fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> Result<Response<Body>, CallError> {
        let Some(limits) = self.start(call) else { return next.send(call).await };
        if limits.call == Some(Duration::ZERO) {
            call.report.set_held(true);
            return Err(CallError::timed_out(Kind::Expired));
        }
        let body_deadline = limits.body_deadline.map(|limit| self.time.after(limit));
        let result = self.enforce(&limits, pin!(next.send(call))).await;
        // tonic enforces `grpc-timeout` too, at both ends, and calls that a cancellation.
        let is_late = limits.call.is_some() && call.time_left() < ROUNDING;
        let response = match result {
            Some(Ok(response))
                if !is_late || grpc::status(response.headers()) != Some(CANCELLED) =>
            {
                response
            }
            Some(Err(error)) if !is_late || error.is_never_sent() || error.is_throttled() => {
                return Err(error);
            }
            _ if is_late => {
                observe::count!("client_timeouts", scope = "call");
                call.report.set_stop(Stop::Deadline);
                return Err(CallError::timed_out(Kind::Deadline));
            }
            _ => {
                observe::count!("client_timeouts", scope = "attempt");
                return Err(CallError::timed_out(Kind::AttemptTimeout));
            }
        };
        let mut body_limits = self.body_limits(limits.policy, &response);
        if let Some(deadline) = body_deadline {
            body_limits = body_limits.within(deadline.saturating_duration_since(self.time.now()));
        }
        if body_limits == BodyTimeout::new() || response.body().is_end_stream() {
            return Ok(response);
        }
        let dialect = Dialect::of(response.headers());
        Ok(response.map(|body| body_limits.limit(body, &self.time, dialect)))
    }
}

/// Hands bytes to the transport a few at a time, so that its progress shows.
struct Pieces(Bytes);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = std::convert::Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let size = self.0.len().min(UPLOAD_PIECE);
        Poll::Ready((size > 0).then(|| Ok(Frame::data(self.0.split_to(size)))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.len() as u64)
    }
}
