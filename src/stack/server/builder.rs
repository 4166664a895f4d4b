//! A server stack's rules as plain data, and how they are compiled.

use std::sync::Arc;

use super::{Rules, ServerStack};
use crate::caller::Caller;
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::idempotency::IdempotencyLayer;
use crate::idempotency::server::IdempotencyBuilder;
use crate::rate_limit::server::RateLimitBuilder;
use crate::rate_limit::{Limit, RateLimitLayer};
use crate::route::{Index, Route};
use crate::setup::{Setup, setters};
use crate::store::MemoryStore;
use crate::timeout::TimeoutLayer;
use crate::timeout::server::TimeoutBuilder;
use crate::work::Background;

/// Sets up a [`ServerStack`].
///
/// A setting made here applies to all three layers, except where one of them has its own.
#[derive(Clone)]
#[must_use]
pub struct ServerStackBuilder {
    pub(crate) rate_limit: RateLimitBuilder,
    pub(crate) timeout: TimeoutBuilder,
    pub(crate) idempotency: IdempotencyBuilder,
    key_scope: Option<Caller>,
    exempt: Vec<Route>,
    has_key_settings: bool,
    pub(crate) ignores_keys: bool,
    pub(crate) sheds_load: bool,
    #[cfg(feature = "policy")]
    pub(crate) retry_advice: crate::retry::RetryPolicy,
    setup: Setup,
}

opaque_debug!(ServerStackBuilder);

impl ServerStack {
    /// Starts a stack that counts requests, and scopes keys, by `caller`.
    pub fn builder(caller: Caller) -> ServerStackBuilder {
        ServerStackBuilder {
            rate_limit: RateLimitLayer::server(caller.clone()),
            timeout: TimeoutLayer::server(),
            idempotency: IdempotencyLayer::server(caller),
            key_scope: None,
            exempt: Vec::new(),
            has_key_settings: false,
            ignores_keys: false,
            sheds_load: false,
            #[cfg(feature = "policy")]
            retry_advice: Default::default(),
            setup: Setup::default(),
        }
    }
}

impl ServerStackBuilder {
    /// Adds a limit for every request that is not exempt.
    pub fn limit(self, limit: Limit) -> Self {
        self.rate_limit(|limits| limits.limit(limit))
    }

    /// Sets up the rate limit.
    pub fn rate_limit(self, set_up: impl FnOnce(RateLimitBuilder) -> RateLimitBuilder) -> Self {
        Self { rate_limit: set_up(self.rate_limit), ..self }
    }

    /// Sets up the timeouts.
    pub fn timeout(self, set_up: impl FnOnce(TimeoutBuilder) -> TimeoutBuilder) -> Self {
        Self { timeout: set_up(self.timeout), ..self }
    }

    /// Sets up the idempotency keys.
    pub fn idempotency(
        self,
        set_up: impl FnOnce(IdempotencyBuilder) -> IdempotencyBuilder,
    ) -> Self {
        Self { idempotency: set_up(self.idempotency), has_key_settings: true, ..self }
    }

    /// Whose an idempotency key is, if not the caller's that the limits count.
    ///
    /// It must be the same on a retry: an account or an API key, not an address or a JWT.
    pub fn key_scope(self, scope: Caller) -> Self {
        Self { key_scope: Some(scope), has_key_settings: true, ..self }
    }

    /// Takes no notice of idempotency keys, so that short limits and timeouts need no store.
    pub fn ignore_keys(self) -> Self {
        Self { ignores_keys: true, ..self }
    }

    /// No limit, no timeout and no keys for `route`, such as a health check.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.exempt.push(route.into());
        self
    }

    /// Refuses a request with 503 and `Retry-After` if the inner service is not ready, instead of
    /// queueing it. The request is not counted, and its key is not touched.
    pub fn shed_load(self) -> Self {
        Self { sheds_load: true, ..self }
    }

    /// What clients are told to retry, on the limits page and in the policy's own client.
    #[cfg(feature = "policy")]
    pub fn retry_advice(self, retry_advice: crate::retry::RetryPolicy) -> Self {
        Self { retry_advice, ..self }
    }

    setters!(basics, store, work);

    /// Builds the stack.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, or there are keys to keep and no store. The message names the setting.
    pub fn build(self) -> Result<ServerStack, ConfigError> {
        Ok(ServerStack { rules: Arc::new(Arc::new(self.compile(None)?).into()) })
    }

    /// Compiles the rules. They go on with the stores, counts, keys and tasks of `previous`.
    pub(super) fn compile(mut self, previous: Option<&Rules>) -> Result<Rules, ConfigError> {
        self.share_out()?;
        if let Some(previous) = previous {
            self.inherit(&previous.settings)?;
        }
        let (rate_limit, mut idempotency) = (self.rate_limit.clone(), self.idempotency.clone());
        if self.ignores_keys {
            idempotency.scope = Caller::everyone();
            idempotency.setup.store.get_or_insert_with(|| Arc::new(MemoryStore::new()));
        }
        let or_none =
            |error: ConfigError| error.and("a stack that needs no keys says `.ignore_keys()`");
        idempotency.setup.require_store("idempotency keys").map_err(or_none)?;
        #[cfg(feature = "policy")]
        self.retry_advice.check()?;

        let (limiter, background) = match previous {
            Some(previous) => (Some(&*previous.rate_limit.side), previous.background.clone()),
            None => (None, Background::default()),
        };
        let (counter, keys) = match previous {
            Some(it) => (it.rate_limit.side.counter.clone(), it.idempotency.side.keys.clone()),
            None => (rate_limit.counter()?, idempotency.keys(&background)?),
        };
        let rate_limit: RateLimitLayer =
            RateLimitLayer { side: rate_limit.compile(counter, &background, limiter)?.into() };
        let timeout = self.timeout.clone().compile(&background)?;
        let idempotency: IdempotencyLayer =
            IdempotencyLayer { side: idempotency.compile(keys)?.into() };
        let index = Index::merge([
            &rate_limit.side.rules.index,
            &timeout.policies.index,
            &timeout.marked.index,
            &idempotency.side.routes.index,
        ]);
        let (limiter, keys) = (&rate_limit.side, &idempotency.side);
        Ok(Rules {
            shares_clock: limiter.counter.shared.time.is(&timeout.time),
            shares_caller: limiter.caller.is(&keys.scope)
                && Arc::ptr_eq(&limiter.counter.shared.store, &keys.keys.store.store),
            index,
            rate_limit,
            timeout,
            idempotency,
            renderer: self.setup.renderer(),
            background,
            settings: self,
        })
    }

    /// Hands each layer what was set for the whole stack.
    fn share_out(&mut self) -> Result<(), ConfigError> {
        let Self { rate_limit, timeout, idempotency, setup, .. } = self;
        for own in [&mut rate_limit.setup, &mut timeout.setup, &mut idempotency.setup] {
            *own = std::mem::take(own).or(setup);
        }
        // The timeout is the outer of the two, and tells the keys which routes are marked.
        timeout.setup.marked.append(std::mem::take(&mut setup.marked));
        timeout.setup.marked.append(std::mem::take(&mut idempotency.setup.marked));
        if let Some(scope) = self.key_scope.take() {
            idempotency.scope = scope;
        }
        for route in self.exempt.drain(..) {
            rate_limit.routes.exempt(route.clone());
            timeout.routes.exempt(route.clone());
            idempotency.routes.exempt(route);
        }
        if self.ignores_keys {
            if self.has_key_settings {
                return Err(ConfigError::new("ignore_keys", "would undo the settings for keys"));
            }
            idempotency.routes.exempt(Route::any());
        }
        Ok(())
    }

    /// Takes over what a reload cannot change.
    fn inherit(&mut self, running: &Self) -> Result<(), ConfigError> {
        self.idempotency.scope.check()?;
        if !running.ignores_keys
            && (self.ignores_keys || !self.idempotency.scope.extends(&running.idempotency.scope))
        {
            let problem = "cannot change on a reload: the stored keys would not be found, and a retry would run again";
            return Err(ConfigError::new("key_scope", problem));
        }
        self.rate_limit.setup.inherit(&running.rate_limit.setup)?;
        self.timeout.setup.inherit(&running.timeout.setup)?;
        self.idempotency.inherit(&running.idempotency)
    }
}
