//! The server side of [`IdempotencyLayer`].

mod budget;
mod files;
mod fingerprint;
mod form;
mod keys;
mod lease;
mod operator;
mod policy;
mod record;
mod replay;
mod request;
mod run;
mod service;
mod spool;
mod stream;
mod waiters;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;

use self::budget::{BodySpace, SHARES};
pub use self::fingerprint::Fingerprint;
use self::keys::Keys;
pub use self::operator::KeyState;
pub use self::policy::{KeyPolicy, Marker};
pub use self::service::Idempotency;
use super::IdempotencyLayer;
use crate::caller::Caller;
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::ready::Deferred;
use crate::refusal::Renderer;
use crate::route::{Route, Routes, Table};
use crate::setup::{Setup, keep, setters};
pub use crate::work::ResponseFuture;
use crate::work::{Background, Supervisor};

/// The rules and the state of an [`IdempotencyLayer`] on a server.
pub(crate) struct Server {
    pub(crate) scope: Caller,
    /// `None` where no route matches, and the usual policy applies to POST and PATCH.
    pub(crate) routes: Table<Option<Arc<KeyPolicy>>>,
    marked: Table<()>,
    policy: Arc<KeyPolicy>,
    lease: Duration,
    renderer: Renderer,
    supervisor: Supervisor,
    pub(crate) keys: Arc<Keys>,
}

/// Sets up an [`IdempotencyLayer`] for a server.
#[derive(Clone)]
#[must_use]
pub struct IdempotencyBuilder {
    pub(crate) scope: Caller,
    pub(crate) policy: KeyPolicy,
    pub(crate) routes: Routes<Option<KeyPolicy>>,
    pub(crate) lease: Duration,
    max_waiters: Option<usize>,
    max_buffered_bytes: Option<u64>,
    max_spooled_bytes: Option<u64>,
    spool_directory: Option<PathBuf>,
    pub(crate) setup: Setup,
}

opaque_debug!(Server, IdempotencyBuilder);

impl IdempotencyLayer {
    /// Runs a POST or PATCH that has an `Idempotency-Key` once, and replays its response for 24 hours.
    ///
    /// Keys belong to the caller that `scope` names, and nobody else sees their responses. The scope
    /// must be the same on a retry, so it cannot be an address or a JWT. A replay skips the handler,
    /// so authorise outside this layer, or make the scope as narrow as the permissions are.
    ///
    /// ```
    /// use tower_steady::{Caller, IdempotencyLayer, KeyPolicy};
    ///
    /// # let store = tower_steady::store::MemoryStore::new();
    /// let layer = IdempotencyLayer::server(Caller::header("x-api-key"))
    ///     .store(store)
    ///     .route("POST /charges", KeyPolicy::required())
    ///     .build()?;
    /// let app: axum::Router = axum::Router::new().layer(layer);
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn server(scope: Caller) -> IdempotencyBuilder {
        IdempotencyBuilder {
            scope,
            policy: KeyPolicy::optional(),
            routes: Routes::default(),
            lease: Duration::from_secs(30),
            max_waiters: None,
            max_buffered_bytes: None,
            max_spooled_bytes: None,
            spool_directory: None,
            setup: Setup::default(),
        }
    }

    /// Waits for the handlers whose callers have left, and for their results to be stored. Await it
    /// after the server's graceful shutdown.
    pub async fn drain(&self) {
        self.side.supervisor.background.drain().await;
    }
}

impl IdempotencyBuilder {
    /// The policy for a POST or PATCH that no route matches.
    pub fn policy(self, policy: KeyPolicy) -> Self {
        Self { policy, ..self }
    }

    /// The policy for `route`, with every method that it matches except OPTIONS.
    pub fn route(mut self, route: impl Into<Route>, policy: KeyPolicy) -> Self {
        self.routes.add(route, Some(policy));
        self
    }

    /// Ignores keys on `route`.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.routes.exempt(route);
        self
    }

    /// How long a server that has died keeps its keys: 30 s. A live one renews every third of it.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How many of one caller's duplicates may wait at once: 1,024. Further ones get 409.
    pub fn max_waiters(self, max_waiters: usize) -> Self {
        Self { max_waiters: Some(max_waiters), ..self }
    }

    /// The memory for the bodies of all keyed requests and responses together: 256 MiB. One caller gets
    /// less than a quarter of it. What does not fit goes to temporary files.
    pub fn max_buffered_bytes(self, max_buffered_bytes: u64) -> Self {
        Self { max_buffered_bytes: Some(max_buffered_bytes), ..self }
    }

    /// The disk for those temporary files, of which one caller gets a quarter: 16 GiB, or four times
    /// the largest [`KeyPolicy::max_request_bytes`]. Past it, a request is refused with 503.
    pub fn max_spooled_bytes(self, max_spooled_bytes: u64) -> Self {
        Self { max_spooled_bytes: Some(max_spooled_bytes), ..self }
    }

    /// Where the temporary files go: `TMPDIR`, or else `/var/tmp`, or else the system's own place.
    pub fn spool_directory(self, directory: impl Into<PathBuf>) -> Self {
        Self { spool_directory: Some(directory.into()), ..self }
    }

    setters!(basics, store, work);

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// If a setting is wrong. The message names it.
    pub fn build(self) -> Result<IdempotencyLayer, ConfigError> {
        let keys = self.keys(&Background::default())?;
        Ok(IdempotencyLayer { side: Arc::new(self.compile(keys)?) })
    }

    pub(crate) fn keys(&self, background: &Background) -> Result<Arc<Keys>, ConfigError> {
        self.setup.require_store("idempotency keys")?;
        if let Some(directory) = &self.spool_directory {
            tempfile::tempfile_in(directory)
                .map_err(|error| ConfigError::new("spool_directory", error))?;
        }
        let usual = self.largest_request().unwrap_or(0).saturating_mul(SHARES).max(16 << 30);
        let disk = self.max_spooled_bytes.unwrap_or(usual);
        let budget = BodySpace::new(
            self.max_buffered_bytes.unwrap_or(256 << 20),
            disk,
            self.spool_directory.clone(),
        );
        Ok(Keys::new(self.setup.bounded()?, background, self.max_waiters.unwrap_or(1024), budget))
    }

    /// Takes over all that [`keys`](Self::keys) were made from.
    pub(crate) fn inherit(&mut self, running: &Self) -> Result<(), ConfigError> {
        keep("max_waiters", &mut self.max_waiters, &running.max_waiters)?;
        keep("max_buffered_bytes", &mut self.max_buffered_bytes, &running.max_buffered_bytes)?;
        keep("max_spooled_bytes", &mut self.max_spooled_bytes, &running.max_spooled_bytes)?;
        keep("spool_directory", &mut self.spool_directory, &running.spool_directory)?;
        self.setup.inherit(&running.setup)
    }

    /// The largest body that a policy has been told to take.
    fn largest_request(&self) -> Option<u64> {
        let policies = self.routes.policies().flatten().chain([&self.policy]);
        policies.filter_map(|policy| policy.max_request_bytes).max()
    }

    pub(crate) fn compile(self, keys: Arc<Keys>) -> Result<Server, ConfigError> {
        self.scope.check_lasting()?;
        ConfigError::unless_positive("lease", self.lease)?;
        if self
            .largest_request()
            .is_some_and(|size| size.min(u64::MAX / SHARES) > keys.budget.disk.share())
        {
            let problem =
                "one caller gets a quarter of it, which is less than a route's `max_request_bytes`";
            return Err(ConfigError::new("max_spooled_bytes", problem));
        }
        Ok(Server {
            scope: self.scope,
            routes: self
                .routes
                .build(Some(None), |policy| policy.map(KeyPolicy::check).transpose())?,
            marked: self.setup.marked()?,
            policy: self.policy.check()?,
            lease: self.lease,
            renderer: self.setup.renderer(),
            supervisor: self.setup.supervisor(&keys.background)?,
            keys,
        })
    }
}

impl<S: Clone> Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Idempotency<S> {
        Idempotency { inner: Deferred::new(inner), server: self.side.clone() }
    }
}
