//! Paces a client: by what servers report, and by the quotas that you declare.

mod declared;
mod identity;
mod service;
#[cfg(test)]
mod tests;
mod wait_queue;
mod waiter;

use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;

use self::declared::Declared;
use self::wait_queue::WaitQueues;
use super::counter::Counter;
use super::{Limit, Outage, RateLimitLayer};
use crate::call::{ClientService, Runs};
use crate::caller::Caller;
use crate::clock::{Clock, FOREVER, Time};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::destination::{DestinationStatus, Destinations};
use crate::observe::Warning;
use crate::route::{Route, Routes, Table};
use crate::side;
use crate::store::{Bounded, Store};

/// Which waiting call goes first. Put it in a request's extensions.
///
/// A call goes before all that have a lower priority, however long they have waited.
///
/// ```
/// use tower_steady::Priority;
///
/// let urgent = http::Request::get("http://localhost/me").extension(Priority::High).body(());
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// For a bulk job.
    Low,
    /// The priority of a request that names none.
    #[default]
    Normal,
    /// For a call that somebody is waiting for.
    High,
}

/// The client side of a [`RateLimitLayer`].
pub(crate) struct Client {
    rules: Table<Vec<Limit>>,
    caller: Option<Caller>,
    declared: Arc<Declared>,
    /// The user named none, so the limits are in memory and it always answers at once.
    has_own_store: bool,
    destinations: Arc<Destinations>,
    /// A call waits in the queue of its lane. The first of each lane also waits in shared queues.
    lane_queues: WaitQueues,
    shared_queues: WaitQueues,
    long_wait: Warning,
    max_wait: Duration,
    store_timeout: Duration,
}

/// Sets up the client side of a [`RateLimitLayer`].
#[derive(Clone)]
#[must_use]
pub struct ClientRateLimitBuilder {
    limits: Vec<Limit>,
    routes: Routes<Vec<Limit>>,
    has_limits: bool,
    caller: Option<Caller>,
    max_waiters: usize,
    max_wait: Duration,
    max_transit: Duration,
    pub(crate) store: Option<Arc<dyn Store>>,
    pub(crate) store_timeout: Option<Duration>,
    outage: Outage,
    pub(crate) time: Option<Time>,
}

opaque_debug!(Client, ClientRateLimitBuilder);

impl Client {
    pub(crate) fn statuses(&self) -> Vec<DestinationStatus> {
        self.destinations.statuses(self.time().now())
    }

    fn time(&self) -> &Time {
        &self.declared.counter.shared.time
    }
}

impl RateLimitLayer<side::Client> {
    /// Makes calls wait, in order, until there is quota for them.
    ///
    /// With no settings it learns each origin's and credential's quotas from the responses, or its
    /// pace from the refusals. A quota that you declare is kept from the first request on, and a shared
    /// store extends it to a fleet.
    ///
    /// ```
    /// use tower_steady::{Limit, Quota, RateLimitLayer};
    ///
    /// let learning = RateLimitLayer::client().build()?;
    /// let declared = RateLimitLayer::client()
    ///     .limit(Limit::new("api", Quota::per_minute(600)))
    ///     .route("GET /documents/{id}", [Limit::new("documents", Quota::per_minute(5))])
    ///     .build()?;
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn client() -> ClientRateLimitBuilder {
        ClientRateLimitBuilder {
            limits: Vec::new(),
            routes: Routes::default(),
            has_limits: false,
            caller: None,
            max_waiters: 100_000,
            max_wait: Duration::from_mins(2),
            max_transit: Duration::from_secs(2),
            store: None,
            store_timeout: None,
            outage: Outage::default(),
            time: None,
        }
    }

    /// What the layer has learned about each origin and credential that it has seen lately.
    pub fn destinations(&self) -> Vec<DestinationStatus> {
        self.side.statuses()
    }

    pub(crate) fn step(&self) -> Arc<Client> {
        self.side.clone()
    }
}

impl ClientRateLimitBuilder {
    /// Declares a limit for every request that is not exempt.
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limits.push(limit);
        Self { has_limits: true, ..self }
    }

    /// The limits for `route`, besides those for every request.
    pub fn route(
        mut self,
        route: impl Into<Route>,
        limits: impl IntoIterator<Item = Limit>,
    ) -> Self {
        self.routes.add(route, limits.into_iter().collect());
        Self { has_limits: true, ..self }
    }

    /// Never holds `route` back, and learns nothing from it.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.routes.exempt(route);
        self
    }

    /// Whose quota a request uses. The default is its origin with its `Authorization` or its API
    /// key. Name [`Caller::everyone`] if all your keys belong to one account, or if each request is
    /// signed anew.
    pub fn caller(self, caller: Caller) -> Self {
        Self { caller: Some(caller), ..self }
    }

    /// How many calls may wait at once. Any further one fails. The default is 100,000.
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        Self { max_waiters, ..self }
    }

    /// How long one response can hold calls back. If it asks for more, one call goes after this time
    /// to ask again. The default is 120 s.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// The longest that a request takes to reach the server, connecting included. A declared quota
    /// counts it from its answer, or from this long after sending if that is earlier. The default
    /// is 2 s; zero counts from sending, which uses the whole quota and risks a 429.
    pub fn max_transit(self, max_transit: Duration) -> Self {
        Self { max_transit, ..self }
    }

    /// Where declared limits are counted. The default is this process's memory.
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// The longest wait for the store. The default is 1 s.
    pub fn store_timeout(self, store_timeout: Duration) -> Self {
        Self { store_timeout: Some(store_timeout), ..self }
    }

    /// What to do while the store is down. With [`Outage::Closed`], calls fail.
    pub fn outage(self, outage: Outage) -> Self {
        Self { outage, ..self }
    }

    /// The source of time.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: Some(Time::new(clock)), ..self }
    }

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// If a setting is wrong. The message names it.
    pub fn build(self) -> Result<RateLimitLayer<side::Client>, ConfigError> {
        self.build_with(Destinations::new())
    }

    pub(crate) fn build_with(
        self,
        destinations: Arc<Destinations>,
    ) -> Result<RateLimitLayer<side::Client>, ConfigError> {
        self.caller.iter().try_for_each(Caller::check)?;
        ConfigError::unless_positive("max_wait", self.max_wait)?;
        if self.store.is_some() && !self.has_limits {
            return Err(ConfigError::new(
                "store",
                "holds only declared limits, and there are none",
            ));
        }
        let rules = Limit::table(self.routes, &self.limits, Limit::for_client)?;
        let store_timeout = self.store_timeout.unwrap_or(Bounded::TIMEOUT);
        let has_own_store = self.store.is_none();
        let store = Bounded::new(self.store, self.time.unwrap_or_default(), store_timeout)?;
        let side = Client {
            rules,
            caller: self.caller,
            declared: Declared::new(Counter::new(store, self.outage), self.max_transit),
            has_own_store,
            destinations,
            lane_queues: WaitQueues::new(self.max_waiters),
            shared_queues: WaitQueues::new(usize::MAX),
            long_wait: Warning::default(),
            max_wait: self.max_wait.min(FOREVER),
            store_timeout,
        };
        Ok(RateLimitLayer { side: Arc::new(side) })
    }
}

impl Runs for RateLimitLayer<side::Client> {
    type Step = Arc<Client>;
}

impl<S> Layer<S> for RateLimitLayer<side::Client> {
    type Service = ClientService<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        ClientService::new(self.step(), inner)
    }
}
