//! The stack for a server.

mod builder;

use std::sync::Arc;
use std::task::{Context, Poll};

use arc_swap::ArcSwap;
use http::{Request, Response};
use tower::Service;
use tower_layer::Layer;

pub use self::builder::ServerStackBuilder;
use crate::body::{Body, HttpBody};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::idempotency::IdempotencyLayer;
use crate::rate_limit::RateLimitLayer;
use crate::rate_limit::server::PendingHeaders;
use crate::ready::{Deferred, Inner};
use crate::refusal::{Reason, Renderer};
use crate::route::{Index, Match};
use crate::timeout::{self, TimeoutLayer};
use crate::work::{Arrival, Background, Handler, ResponseFuture, Served};

/// Rate limit, then timeout and idempotency: one layer for an axum, hyper or tonic server.
///
/// Put your authentication outside it. With no further settings, a handler has 30 s, and a POST or
/// PATCH with an `Idempotency-Key` runs once. Clones share their state.
///
/// ```
/// use tower_steady::{Caller, KeyPolicy, Limit, Quota, ServerStack, TimeoutPolicy};
///
/// # let store = tower_steady::store::MemoryStore::new();
/// let steady = ServerStack::builder(Caller::header("x-api-key"))
///     .store(store)
///     .limit(Limit::new("api", Quota::per_minute(600)))
///     .timeout(|timeouts| timeouts.route("/reports/{id}", TimeoutPolicy::slow()))
///     .idempotency(|keys| keys.route("POST /charges", KeyPolicy::required()))
///     .exempt("GET /health")
///     .build()?;
/// let app: axum::Router = axum::Router::new().layer(steady);
/// # Ok::<(), tower_steady::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct ServerStack {
    rules: Arc<ArcSwap<Rules>>,
}

/// The three layers' rules, compiled together.
pub(crate) struct Rules {
    /// The routes of the limits, the timeouts, the commit points and the keys.
    pub(crate) index: Index<4>,
    pub(crate) rate_limit: RateLimitLayer,
    pub(crate) timeout: timeout::server::Server,
    pub(crate) idempotency: IdempotencyLayer,
    /// Whether the timeout has the rate limit's clock, and the keys its caller and its store.
    shares_clock: bool,
    shares_caller: bool,
    renderer: Renderer,
    background: Background,
    /// What they were compiled from, with the stack's own settings handed to each layer.
    pub(crate) settings: ServerStackBuilder,
}

/// The service that a [`ServerStack`] makes.
///
/// A refusal or a replay does not need the inner service, so this one is ready unless that one has
/// failed. A request that does need it waits for it within its timeout.
pub struct ServerService<S> {
    inner: Deferred<S>,
    rules: Arc<ArcSwap<Rules>>,
}

opaque_debug!(ServerStack, ServerService<S>);

impl ServerStack {
    pub(crate) fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    /// The rate limit under the rules that are now in force, for its [`meter`](RateLimitLayer::meter).
    pub fn rate_limit(&self) -> RateLimitLayer {
        self.rules().rate_limit.clone()
    }

    /// The idempotency layer, to [`inspect`](IdempotencyLayer::inspect) or
    /// [`forget`](IdempotencyLayer::forget) a key.
    pub fn idempotency(&self) -> IdempotencyLayer {
        self.rules().idempotency.clone()
    }

    /// Serves every later request under new rules. Counts, keys and running requests carry over, and
    /// each request is served under one version from start to end.
    ///
    /// The store, the clock and the room for keyed bodies stay as they are, so `rules` must not set them.
    /// Nor may they change whose a key is.
    ///
    /// ```
    /// use tower_steady::{Caller, Limit, Quota, ServerStack};
    ///
    /// # let store = tower_steady::store::MemoryStore::new();
    /// let rules = |units| ServerStack::builder(Caller::bearer()).limit(Limit::new("api", Quota::per_minute(units)));
    /// let steady = rules(600).store(store).build()?;
    /// steady.reload(rules(900))?;
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a setting is wrong. The old rules then stay in force.
    pub fn reload(&self, rules: ServerStackBuilder) -> Result<(), ConfigError> {
        self.rules.store(Arc::new(rules.compile(Some(&self.rules()))?));
        Ok(())
    }

    /// Waits for the handlers whose callers have left, and for their results and counts to be stored.
    /// Await it after the server has stopped on [`shutdown_signal`](crate::shutdown_signal).
    pub async fn drain(&self) {
        // The layers of a stack share their background work, so this waits for all of it.
        self.rate_limit().drain().await;
    }
}

impl<S: Clone> Layer<S> for ServerStack {
    type Service = ServerService<S>;

    fn layer(&self, inner: S) -> ServerService<S> {
        ServerService { inner: Deferred::new(inner), rules: self.rules.clone() }
    }
}

impl<S: Clone> Clone for ServerService<S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), rules: self.rules.clone() }
    }
}

type Started<S, B> = ResponseFuture<
    <S as Service<Request<Body>>>::Future,
    Served<S, Request<Body>, B>,
    TimeoutLayer,
    RateLimitLayer,
>;

impl<S, B, ResBody> Service<Request<B>> for ServerService<S>
where
    S: Inner<Request<Body>, Response = Response<ResBody>>,
    B: HttpBody,
    ResBody: HttpBody,
{
    type Response = Response<Body<ResBody>>;
    type Error = S::Error;
    type Future = Started<S, ResBody>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (rules, head, inner) = (self.rules.load(), &Head::from(&request), &mut self.inner);
        let mut headers = PendingHeaders::default();
        if rules.settings.sheds_load && !inner.reserve() {
            inner.release();
            let answer =
                rules.renderer.responder(head).turn_away(Reason::Overloaded.into(), request);
            return ResponseFuture::bare(Handler::Refused { answer }, headers);
        }
        let routes @ [limits, _, _, keys] = rules.index.find(head);
        let limiter = &rules.rate_limit.side;
        let is_keyed = |request: &Head<'_>| rules.idempotency.side.has_key(keys, request);
        match limiter.decide(limits, &request, is_keyed, &mut headers) {
            Ok(arrival) => rules.start(routes, arrival, inner, request, headers),
            Err(detour) => {
                let rules = Arc::clone(&rules);
                let next = move |inner: &mut _, request, arrival| {
                    rules.start(routes, arrival, inner, request, PendingHeaders::default())
                };
                ResponseFuture::bare(limiter.divert(detour, inner, request, next), headers)
            }
        }
    }
}

impl Rules {
    /// Takes a request that the rate limit has let in through the timeout and the keys.
    #[inline(always)]
    fn start<S, B, ResBody>(
        &self,
        [_, timeout, marked, keys]: [Match; 4],
        mut arrival: Arrival,
        inner: &mut Deferred<S>,
        request: Request<B>,
        headers: PendingHeaders,
    ) -> Started<S, ResBody>
    where
        S: Inner<Request<Body>, Response = Response<ResBody>>,
        B: HttpBody,
        ResBody: HttpBody,
    {
        let policy = self.timeout.policies.get(timeout);
        let is_marked = self.timeout.marked.get(marked).is_some();
        let arrived = arrival.time.filter(|_| self.shares_clock);
        arrival.caller = arrival.caller.filter(|_| self.shares_caller);
        self.timeout.serve(
            (policy, is_marked, arrived),
            request.map(Body::inner),
            headers,
            #[inline(always)]
            |scope, request| {
                self.idempotency.side.serve(keys, false, arrival, scope, inner, request)
            },
        )
    }
}
