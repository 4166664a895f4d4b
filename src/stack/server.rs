//! The stack for a server.

use tower_layer::Layer;

use crate::caller::Caller;
use crate::config::ConfigError;
use crate::idempotency::{self, IdempotencyLayer, server::Idempotency};
use crate::rate_limit::{self, Limit, RateLimitLayer, server::RateLimit};
use crate::setup::{Setup, setters};
use crate::timeout::{self, TimeoutLayer, server::Timeout};
use crate::work::Background;

/// Rate limit, then timeout and idempotency: one layer for an axum, hyper or tonic server.
///
/// Put your authentication outside it. With no further settings, a handler has 30 s, and a POST or
/// PATCH with an `Idempotency-Key` runs once. Clones share their state.
///
/// ```
/// use tower_steady::{Caller, KeyPolicy, Limit, Quota, ServerStack, TimeoutPolicy};
///
/// let steady = ServerStack::builder(Caller::header("x-api-key"))
///     .limit(Limit::new("api", Quota::per_minute(600)))
///     .timeout(|timeouts| timeouts.route("/reports/{id}", TimeoutPolicy::slow()))
///     .idempotency(|keys| keys.route("POST /charges", KeyPolicy::required()))
///     .build()?;
/// let app: axum::Router = axum::Router::new().layer(steady);
/// # Ok::<(), tower_steady::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServerStack {
    rate_limit: RateLimitLayer<rate_limit::server::Server>,
    timeout: TimeoutLayer<timeout::server::Server>,
    idempotency: IdempotencyLayer<idempotency::server::Server>,
}

/// Sets up a [`ServerStack`]. A setting made here applies to all three layers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    rate_limit: rate_limit::server::Builder,
    timeout: timeout::server::Builder,
    idempotency: idempotency::server::Builder,
}

impl ServerStack {
    /// Starts a stack that counts requests, and scopes keys, by `caller`.
    pub fn builder(caller: Caller) -> Builder {
        let background = Background::default();
        let builder = Builder {
            rate_limit: RateLimitLayer::server(caller.clone()),
            timeout: TimeoutLayer::server(),
            idempotency: IdempotencyLayer::server(caller),
        };
        builder.set(|setup| setup.background = background.clone())
    }

    /// The rate limit, for its [`meter`](RateLimitLayer::meter).
    pub fn rate_limit(&self) -> &RateLimitLayer<rate_limit::server::Server> {
        &self.rate_limit
    }

    /// The idempotency layer, to [`inspect`](IdempotencyLayer::inspect) or
    /// [`forget`](IdempotencyLayer::forget) a key.
    pub fn idempotency(&self) -> &IdempotencyLayer<idempotency::server::Server> {
        &self.idempotency
    }

    /// Waits for the handlers whose callers have left, and for their results to be stored. Await it
    /// after the server's graceful shutdown.
    pub async fn drain(&self) {
        self.idempotency.drain().await;
    }
}

impl Builder {
    /// Adds a limit for every request that is not exempt.
    pub fn limit(self, limit: Limit) -> Self {
        self.rate_limit(|limits| limits.limit(limit))
    }

    /// Sets up the rate limit.
    pub fn rate_limit(
        self,
        set_up: impl FnOnce(rate_limit::server::Builder) -> rate_limit::server::Builder,
    ) -> Self {
        Self { rate_limit: set_up(self.rate_limit), ..self }
    }

    /// Sets up the timeouts.
    pub fn timeout(
        self,
        set_up: impl FnOnce(timeout::server::Builder) -> timeout::server::Builder,
    ) -> Self {
        Self { timeout: set_up(self.timeout), ..self }
    }

    /// Sets up the idempotency keys.
    pub fn idempotency(
        self,
        set_up: impl FnOnce(idempotency::server::Builder) -> idempotency::server::Builder,
    ) -> Self {
        Self { idempotency: set_up(self.idempotency), ..self }
    }

    setters!(basics, store, work);

    fn set(self, change: impl Fn(&mut Setup)) -> Self {
        // The idempotency layer learns from the timeout outside it which routes are marked.
        let idempotency = self.idempotency.set(|setup| {
            let marked = std::mem::take(&mut setup.marked);
            change(setup);
            setup.marked = marked;
        });
        Self {
            rate_limit: self.rate_limit.set(&change),
            timeout: self.timeout.set(&change),
            idempotency,
        }
    }

    /// Builds the stack.
    ///
    /// # Errors
    ///
    /// If a setting is wrong. The message names it.
    pub fn build(self) -> Result<ServerStack, ConfigError> {
        Ok(ServerStack {
            rate_limit: self.rate_limit.build()?,
            timeout: self.timeout.build()?,
            idempotency: self.idempotency.build()?,
        })
    }
}

impl<S> Layer<S> for ServerStack {
    type Service = RateLimit<Timeout<Idempotency<S>>>;

    fn layer(&self, inner: S) -> Self::Service {
        self.rate_limit.layer(self.timeout.layer(self.idempotency.layer(inner)))
    }
}
