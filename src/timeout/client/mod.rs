//! Ends an attempt, a whole call or a response's body that takes too long.

mod attempt;
mod deadline;

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use tower_layer::Layer;

pub(crate) use self::attempt::AttemptLimit;
pub(crate) use self::deadline::CallLimit;
use super::{BodyTimeout, TimeoutLayer};
use crate::body::Body;
use crate::call::{Call, CallError, Chain, ClientService, Next, Runs, Step};
use crate::clock::{Clock, Time};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::route::{Route, Routes, Table};
use crate::side;
use crate::wire::grpc::Dialect;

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

impl Runs for TimeoutLayer<side::Client> {
    type Step = Arc<Client>;
}

impl<S> Layer<S> for TimeoutLayer<side::Client> {
    type Service = ClientService<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        ClientService::new(self.step(), inner)
    }
}

impl Client {
    /// `None` if the call is exempt.
    #[inline]
    fn policy(&self, call: &Call) -> Option<CallTimeout> {
        let routed = self.policies.find(&call.request()).copied();
        match call.head.extensions.get::<CallTimeout>() {
            Some(own) => Some(own.or(routed.unwrap_or_default())),
            None => routed,
        }
    }

    #[inline]
    fn limit_body(&self, response: &mut Response<Body>, limits: BodyTimeout) {
        if limits.is_limit_for(response.body()) {
            let (dialect, body) = (Dialect::of(response.headers()), response.body_mut());
            *body = limits.limit(std::mem::take(body), &self.time, dialect);
        }
    }
}

/// The layer when it is used alone.
impl Step for Arc<Client> {
    const MAY_WAIT: bool = false;

    async fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> Result<(), CallError> {
        // A call that is cut short cannot hand over what the layers further in have to report.
        call.report.share();
        let (whole, attempt) = (CallLimit(self.clone()), AttemptLimit(self.clone()));
        match self.part {
            Part::All => whole.run(call, &mut Chain(&attempt, next)).await,
            Part::Call => whole.run(call, next).await,
            Part::Attempt => attempt.run(call, next).await,
        }
    }
}
