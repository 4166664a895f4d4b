use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Verdict;
use super::budget::{Budget, Ledger};
use super::client::Client;
use super::server::Server;
use super::{RetryLayer, RetryPolicy};
use crate::clock::{Clock, Time};
use crate::config::ConfigError;
use crate::route::{Route, Routes, Table};

/// Sets up a [`RetryLayer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder<Side> {
    policy: RetryPolicy,
    routes: Routes<RetryPolicy>,
    repeatable: Routes<()>,
    /// `None` on a client, whose keys are its own.
    keys: Option<Routes<()>>,
    budget: Budget,
    seed: Option<u64>,
    pub(crate) time: Time,
    side: PhantomData<Side>,
}

pub(super) struct Rules {
    pub(super) plans: Table<Arc<Plan>>,
    pub(super) shared: Arc<Shared>,
}

impl Rules {
    /// The plan of a request that brings its own policy, or else is exempt.
    #[cold]
    pub(super) fn one_off(&self, own: Option<&RetryPolicy>) -> Arc<Plan> {
        let never = || {
            RetryPolicy::new().max_retries(0).max_request_bytes(0).classify(|_| Some(Verdict::Done))
        };
        Arc::new(Plan { policy: own.cloned().unwrap_or_else(never), shared: self.shared.clone() })
    }
}

/// All that a call needs, behind one reference count.
pub(super) struct Plan {
    pub(super) policy: RetryPolicy,
    pub(super) shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub(super) repeatable: Table<()>,
    /// Where a gateway's upstream honours keys; `None` on a client.
    pub(super) keys: Option<Table<()>>,
    pub(super) ledger: Ledger,
    pub(super) rng: Mutex<fastrand::Rng>,
    pub(super) time: Time,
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
    pub fn client() -> Builder<Client> {
        Builder::new(None)
    }
}

impl RetryLayer<Server> {
    /// Retries the inner service of a gateway. The error type stays as it is, the layer has one
    /// budget, and a forwarded `Idempotency-Key` counts only where [`keys`](Builder::keys) says so.
    ///
    /// ```
    /// use tower_steady::RetryLayer;
    ///
    /// # async fn forward() {}
    /// let retry = RetryLayer::server().keys("POST /orders").build()?;
    /// let app: axum::Router = axum::Router::new().fallback(forward).layer(retry);
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn server() -> Builder<Server> {
        Builder::new(Some(Routes::default()))
    }
}

impl Builder<Server> {
    /// Says that the upstream honours idempotency keys on `route`. Anyone can send the header, so
    /// elsewhere it proves nothing.
    pub fn keys(mut self, route: impl Into<Route>) -> Self {
        self.keys.get_or_insert_default().add(route, ());
        self
    }
}

impl<Side> Builder<Side> {
    fn new(keys: Option<Routes<()>>) -> Self {
        Self {
            policy: RetryPolicy::new(),
            routes: Routes::default(),
            repeatable: Routes::default(),
            keys,
            budget: Budget::default(),
            seed: None,
            time: Time::default(),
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
        Self { time: Time::new(clock), ..self }
    }

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// A route is malformed, or a policy's setting is out of range.
    pub fn build(self) -> Result<RetryLayer<Side>, ConfigError> {
        // fastrand seeds itself from the time, which a fleet that starts together has in common.
        let seed = self.seed.unwrap_or_else(|| uuid::Uuid::new_v4().as_u64_pair().1);
        let shared = Arc::new(Shared {
            repeatable: self.repeatable.build(None, Ok)?,
            keys: self.keys.map(|keys| keys.build(None, Ok)).transpose()?,
            ledger: Ledger::new(self.budget, self.time.now()),
            rng: Mutex::new(fastrand::Rng::with_seed(seed)),
            time: self.time,
        });
        let plans = self.routes.build(Some(self.policy), |policy| {
            policy.check().map(|()| Arc::new(Plan { policy, shared: shared.clone() }))
        })?;
        Ok(RetryLayer { rules: Arc::new(Rules { plans, shared }), side: PhantomData })
    }
}
