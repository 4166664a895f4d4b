use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::replicas::Replicas;
use super::{Budget, Retrier, RetryLayer, RetryPolicy};
use crate::clock::{Clock, Time};
use crate::config::ConfigError;
use crate::destination::Destinations;
use crate::route::{Route, Routes};
use crate::side::{Client, Server};

/// Sets up a [`RetryLayer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RetryBuilder<Side> {
    policy: RetryPolicy,
    routes: Routes<RetryPolicy>,
    repeatable: Routes<()>,
    /// `None` on a client, whose keys are its own.
    keys: Option<Routes<()>>,
    budget: Budget,
    seed: Option<u64>,
    replicas: Vec<Vec<String>>,
    pub(crate) time: Option<Time>,
    side: PhantomData<Side>,
}

impl RetryLayer<Client> {
    /// Retries a client's calls. Errors become [`CallError`](crate::CallError), each origin has its
    /// own budget, and an `Idempotency-Key` that the caller set makes a request safe to repeat.
    ///
    /// ```
    /// use tower_steady::RetryLayer;
    /// use tower_steady::RetryPolicy;
    ///
    /// let retry = RetryLayer::client()
    ///     .policy(RetryPolicy::new().max_retries(5))
    ///     .repeatable("POST /search")
    ///     .build()?;
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn client() -> RetryBuilder<Client> {
        RetryBuilder::new(None)
    }
}

impl RetryLayer<Server> {
    /// Retries the inner service of a gateway. The error type stays as it is, the layer has one
    /// budget, and a forwarded `Idempotency-Key` counts only where [`keys`](RetryBuilder::keys) says so.
    ///
    /// ```
    /// use tower_steady::RetryLayer;
    ///
    /// # async fn forward() {}
    /// let retry = RetryLayer::server().keys("POST /orders").build()?;
    /// let app: axum::Router = axum::Router::new().fallback(forward).layer(retry);
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn server() -> RetryBuilder<Server> {
        RetryBuilder::new(Some(Routes::default()))
    }
}

impl RetryBuilder<Client> {
    /// Says that these base URLs lead to the same API. A request for any of them goes to the next in
    /// the list while its own is failing, and a failed attempt goes to a healthy one at once.
    ///
    /// They get the same credentials and idempotency keys, so they must share their records of keys.
    /// Call this once for each API.
    ///
    /// ```
    /// use tower_steady::RetryLayer;
    ///
    /// let retry = RetryLayer::client().replicas(["https://a.example/v1", "https://b.example/api/v1"]).build()?;
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn replicas(mut self, base_urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.replicas.push(base_urls.into_iter().map(Into::into).collect());
        self
    }
}

impl RetryBuilder<Server> {
    /// Says that the upstream honours idempotency keys on `route`. Anyone can send the header, so
    /// elsewhere it proves nothing.
    pub fn keys(mut self, route: impl Into<Route>) -> Self {
        self.keys.get_or_insert_default().add(route, ());
        self
    }
}

impl<Side> RetryBuilder<Side> {
    fn new(keys: Option<Routes<()>>) -> Self {
        Self {
            policy: RetryPolicy::new(),
            routes: Routes::default(),
            repeatable: Routes::default(),
            keys,
            budget: Budget::default(),
            seed: None,
            replicas: Vec::new(),
            time: None,
            side: PhantomData,
        }
    }

    /// The policy where no route matches.
    pub fn policy(self, policy: RetryPolicy) -> Self {
        Self { policy, ..self }
    }

    /// The policy for `route`. The first route that matches applies.
    pub fn route(mut self, route: impl Into<Route>, policy: RetryPolicy) -> Self {
        self.routes.add(route, policy);
        self
    }

    /// Never retries `route`.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.routes.exempt(route);
        self
    }

    /// Says that `route` is safe to repeat whatever its method: a search by POST, or a gRPC method
    /// that only reads.
    pub fn repeatable(mut self, route: impl Into<Route>) -> Self {
        self.repeatable.add(route, ());
        self
    }

    /// How many retries a destination may get.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget, ..self }
    }

    /// Makes the jitter the same in every run, for tests.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The source of time.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: Some(Time::new(clock)), ..self }
    }

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// A route or a replica's URL is malformed, or a policy's setting is out of range.
    pub fn build(self) -> Result<RetryLayer<Side>, ConfigError> {
        self.build_with(Destinations::new())
    }

    pub(crate) fn build_with(
        self,
        destinations: Arc<Destinations>,
    ) -> Result<RetryLayer<Side>, ConfigError> {
        // fastrand seeds itself from the time, which a fleet that starts together has in common.
        let seed = self.seed.unwrap_or_else(|| uuid::Uuid::new_v4().as_u64_pair().1);
        let retrier = Retrier {
            policies: self
                .routes
                .build(Some(self.policy), |policy| policy.check().map(|()| policy))?,
            repeatable: self.repeatable.build(None, Ok)?,
            keys: self.keys.map(|keys| keys.build(None, Ok)).transpose()?,
            replicas: Replicas::new(&self.replicas)?,
            budget: self.budget,
            destinations,
            rng: Mutex::new(fastrand::Rng::with_seed(seed)),
            time: self.time.unwrap_or_default(),
        };
        Ok(RetryLayer { retrier: Arc::new(retrier), side: PhantomData })
    }
}
