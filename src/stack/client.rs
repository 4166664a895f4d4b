//! The stack for a client.

use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;

pub use crate::call::ClientService;
use crate::call::{Call, CallError, Chain, Next, Runs, Step, Transport};
use crate::clock::{Clock, Time};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::destination::{self, DestinationStatus, Destinations};
use crate::idempotency::client::ClientIdempotencyBuilder;
use crate::idempotency::{self, IdempotencyLayer};
use crate::rate_limit::client::ClientRateLimitBuilder;
use crate::rate_limit::{self, Limit, RateLimitLayer};
use crate::retry::{Retrier, RetryBuilder, RetryLayer};
use crate::route::Route;
use crate::side;
use crate::store::Store;
use crate::timeout::TimeoutLayer;
use crate::timeout::client::{AttemptLimit, CallLimit, ClientTimeoutBuilder};

/// Deadline, key, retry, pacing and attempt timeout: one layer for a hyper, reqwest or tonic client.
///
/// With no further settings it retries what is safe to repeat, obeys `Retry-After`, paces itself by
/// the server's limit headers or its refusals, and gives each attempt 125 s. Clones share their state.
///
/// ```no_run
/// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
/// use tower_steady::{Body, ClientStack};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let steady = ClientStack::builder().keys("POST /charges").build()?;
/// let client = steady.wrap(Client::builder(TokioExecutor::new()).build_http());
/// let request = http::Request::post("http://localhost:3000/charges").body(Body::from("5"))?;
/// let response = client.send(request).await?;
/// # Ok(()) }
/// ```
pub struct ClientStack {
    pub(super) steps: Arc<Steps>,
    /// Each clone has its own, so that as reqwest middleware it knows which client it is in.
    #[cfg_attr(not(feature = "reqwest"), expect(dead_code))]
    pub(super) id: u64,
}

impl Clone for ClientStack {
    fn clone(&self) -> Self {
        Self { steps: self.steps.clone(), id: destination::unique_id() }
    }
}

pub(crate) struct Steps {
    deadline: CallLimit,
    key: Arc<idempotency::client::Client>,
    retry: Arc<Retrier>,
    pacing: Arc<rate_limit::client::Client>,
    attempt: AttemptLimit,
}

impl Step for Arc<Steps> {
    const MAY_WAIT: bool = true;
    const IS_STACK: bool = true;

    async fn run(
        &self,
        call: &mut Call,
        transport: &mut impl Next<Error = CallError>,
    ) -> Result<(), CallError> {
        let attempt = &mut Chain(&self.attempt, transport);
        let paced = &mut Chain(&self.pacing, attempt);
        let retried = &mut Chain(&self.retry, paced);
        self.deadline.run(call, &mut Chain(&self.key, retried)).await
    }
}

/// Sets up a [`ClientStack`].
///
/// A store, a store timeout or a clock that is set here is for the layers that have none of their own.
#[derive(Clone)]
#[must_use]
pub struct ClientStackBuilder {
    timeout: ClientTimeoutBuilder,
    idempotency: ClientIdempotencyBuilder,
    retry: RetryBuilder<side::Client>,
    rate_limit: ClientRateLimitBuilder,
    store: Option<Arc<dyn Store>>,
    store_timeout: Option<Duration>,
    time: Option<Time>,
}

opaque_debug!(ClientStack, ClientStackBuilder);

impl ClientStack {
    /// Starts a stack with the defaults.
    pub fn builder() -> ClientStackBuilder {
        ClientStackBuilder {
            timeout: TimeoutLayer::client(),
            idempotency: IdempotencyLayer::client(),
            retry: RetryLayer::client(),
            rate_limit: RateLimitLayer::client(),
            store: None,
            store_timeout: None,
            time: None,
        }
    }

    /// Puts the stack around `transport`. The same as [`Layer::layer`], but a transport that does
    /// not fit is reported here.
    pub fn wrap<S: Transport>(&self, transport: S) -> ClientService<S> {
        self.layer(transport)
    }

    /// What the stack has learned about each origin and credential that it has seen lately, and how
    /// many calls are in flight and waiting there.
    ///
    /// ```
    /// # let steady = tower_steady::ClientStack::builder().build()?;
    /// for it in steady.destinations() {
    ///     println!("{}: {:?} left, {:?} a second, {} waiting", it.origin, it.remaining, it.rate, it.waiting);
    /// }
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn destinations(&self) -> Vec<DestinationStatus> {
        self.steps.pacing.statuses()
    }
}

impl ClientStackBuilder {
    /// Declares a limit for every request that is not exempt.
    pub fn limit(self, limit: Limit) -> Self {
        self.rate_limit(|limits| limits.limit(limit))
    }

    /// Says that the server honours idempotency keys on `route`, so that each call there gets one.
    pub fn keys(self, route: impl Into<Route>) -> Self {
        self.idempotency(|keys| keys.keys(route))
    }

    /// Says that these base URLs lead to the same API. See [`RetryBuilder::replicas`].
    pub fn replicas(self, base_urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.retry(|retry| retry.replicas(base_urls))
    }

    /// Sets up the retries.
    pub fn retry(
        self,
        set_up: impl FnOnce(RetryBuilder<side::Client>) -> RetryBuilder<side::Client>,
    ) -> Self {
        Self { retry: set_up(self.retry), ..self }
    }

    /// Sets up the pacing.
    pub fn rate_limit(
        self,
        set_up: impl FnOnce(ClientRateLimitBuilder) -> ClientRateLimitBuilder,
    ) -> Self {
        Self { rate_limit: set_up(self.rate_limit), ..self }
    }

    /// Sets up the timeouts.
    pub fn timeout(
        self,
        set_up: impl FnOnce(ClientTimeoutBuilder) -> ClientTimeoutBuilder,
    ) -> Self {
        Self { timeout: set_up(self.timeout), ..self }
    }

    /// Sets up the idempotency keys.
    pub fn idempotency(
        self,
        set_up: impl FnOnce(ClientIdempotencyBuilder) -> ClientIdempotencyBuilder,
    ) -> Self {
        Self { idempotency: set_up(self.idempotency), ..self }
    }

    /// Where declared limits are counted. The default is this process's memory.
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// The longest wait for the store. The default is 1 s.
    pub fn store_timeout(self, timeout: Duration) -> Self {
        Self { store_timeout: Some(timeout), ..self }
    }

    /// The source of time for all the layers.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: Some(Time::new(clock)), ..self }
    }

    /// Builds the stack.
    ///
    /// # Errors
    ///
    /// If a setting is wrong. The message names it.
    pub fn build(self) -> Result<ClientStack, ConfigError> {
        let Self {
            mut timeout,
            idempotency,
            mut retry,
            mut rate_limit,
            store,
            store_timeout,
            time,
        } = self;
        for own in [&mut timeout.time, &mut retry.time, &mut rate_limit.time] {
            *own = own.take().or(time.clone());
        }
        rate_limit.store = rate_limit.store.or(store);
        rate_limit.store_timeout = rate_limit.store_timeout.or(store_timeout);
        let (timeout, destinations) = (timeout.build()?.step(), Destinations::new());
        let steps = Steps {
            deadline: CallLimit(timeout.clone()),
            key: idempotency.build()?.step(),
            retry: retry.build_with(destinations.clone())?.retrier,
            pacing: rate_limit.build_with(destinations)?.step(),
            attempt: AttemptLimit(timeout),
        };
        Ok(ClientStack { steps: Arc::new(steps), id: destination::unique_id() })
    }
}

impl<S> Layer<S> for ClientStack {
    type Service = ClientService<S>;

    fn layer(&self, inner: S) -> ClientService<S> {
        ClientService::new(self.steps.clone(), inner)
    }
}

impl Runs for side::Client {
    type Step = Arc<Steps>;
}
