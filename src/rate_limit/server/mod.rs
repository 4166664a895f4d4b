//! The server side of [`RateLimitLayer`].

mod admission;
mod bill;
mod charges;
mod decision;
mod headers;
mod meter;
mod names;
mod permit;
mod plans;
mod service;
mod tally;
mod usage;
mod waiting;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use smallvec::SmallVec;
use tower_layer::Layer;

pub use self::charges::Charges;
pub(crate) use self::headers::PendingHeaders;
pub use self::headers::{LimitHeaders, Reset, When};
pub use self::meter::Meter;
pub(crate) use self::names::Names;
use self::plans::{LookUp, Plans};
pub use self::service::RateLimit;
pub use self::usage::Usage;
use super::counter::Counter;
use super::{Limit, Outage, Plan, RateLimitLayer};
use crate::caller::Caller;
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::heap::BoxError;
use crate::observe::Warning;
use crate::quota::Quota;
use crate::ready::Deferred;
use crate::refusal::Renderer;
use crate::route::{Route, Routes, Table};
use crate::setup::{Setup, setters};
use crate::store::{Charge, Id, MemoryStore};
use crate::work::Background;
pub use crate::work::ResponseFuture;

type ChargeList = SmallVec<Charge, 3>;

/// The caller of a charge until the handler has named one.
const UNNAMED: Id = Id(0);

/// A restart may forget counts that are up to this old.
const LONGEST_WITHOUT_STORE: Duration = Duration::from_hours(1);

/// The rules and the state of a [`RateLimitLayer`] on a server.
pub(crate) struct Server {
    pub(crate) caller: Caller,
    pub(crate) rules: Table<Arc<Rule>>,
    /// One limit of each name, in the order of the names.
    limits: Vec<Limit>,
    plans: Arc<Plans>,
    headers: LimitHeaders,
    outage: Outage,
    counts_preflights: bool,
    pub(crate) counter: Arc<Counter>,
    /// The store, if it is in memory and can go by our reading of the clock.
    memory: Option<MemoryStore>,
    /// Whether the user has named the store.
    has_store: bool,
    background: Background,
    renderer: Renderer,
    warning: Warning,
}

/// All the limits of one route.
pub(crate) struct Rule {
    pub(crate) limits: Vec<Limit>,
    names: Vec<Names>,
    /// The charge of every request but for its caller, if there is one limit and it is that simple.
    only: Option<Charge>,
    /// So many of the limits count a request on arrival. The handler names the callers of the rest.
    upfront: usize,
    needs_plan: bool,
    /// Some limit has a `plan_async`.
    awaits_quota: bool,
    /// Some limit's cost may have to be corrected.
    has_price: bool,
    /// The handler gets [`Charges`].
    is_metered: bool,
}

/// Sets up a [`RateLimitLayer`] for a server.
#[derive(Clone)]
#[must_use]
pub struct RateLimitBuilder {
    pub(crate) caller: Caller,
    pub(crate) limits: Vec<Limit>,
    pub(crate) routes: Routes<Vec<Limit>>,
    pub(crate) unrouted: Vec<Limit>,
    pub(crate) plans: Vec<Plan>,
    pub(crate) look_up: Option<LookUp>,
    pub(crate) plans_remembered_for: Duration,
    pub(crate) headers: LimitHeaders,
    pub(crate) outage: Outage,
    pub(crate) counts_preflights: bool,
    pub(crate) setup: Setup,
}

opaque_debug!(Server, RateLimitBuilder);

impl RateLimitLayer {
    /// Refuses each `caller`'s requests past its limits with 429.
    ///
    /// The limits of one request pass or fail together.
    ///
    /// ```
    /// use tower_steady::{Caller, Limit, Quota, RateLimitLayer};
    ///
    /// let layer = RateLimitLayer::server(Caller::header("x-api-key"))
    ///     .limit(Limit::new("api", Quota::per_minute(600)))
    ///     .route("POST /exports", [Limit::new("exports", Quota::per_hour(5))])
    ///     .exempt("/health")
    ///     .build()?;
    /// let app: axum::Router = axum::Router::new().layer(layer);
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn server(caller: Caller) -> RateLimitBuilder {
        RateLimitBuilder {
            caller,
            limits: Vec::new(),
            routes: Routes::default(),
            unrouted: Vec::new(),
            plans: Vec::new(),
            look_up: None,
            plans_remembered_for: Duration::from_mins(1),
            headers: LimitHeaders::default(),
            outage: Outage::default(),
            counts_preflights: false,
            setup: Setup::default(),
        }
    }

    /// [`LimitHeaders::NAMES`], and the names that [`LimitHeaders::per_limit`] gives this layer's limits.
    pub fn header_names(&self) -> Vec<HeaderName> {
        let limits = self.side.limits.iter().filter(|limit| !limit.is_shadow());
        LimitHeaders::NAMES
            .into_iter()
            .chain(limits.flat_map(|it| Names::of(&it.name).headers))
            .collect()
    }

    /// Waits until every request with a cost has been settled, and for up to 10 s until the store has
    /// its permits back and knows what was counted during an outage. Await it after the server has stopped.
    /// [`ServerStack::drain`](crate::ServerStack::drain) includes it.
    pub async fn drain(&self) {
        self.side.background.drain().await;
        self.side.counter.drain().await;
    }
}

impl RateLimitBuilder {
    /// Adds a limit for every request that is not exempt.
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limits.push(limit);
        self
    }

    /// The limits for `route`, besides those for every request.
    pub fn route(
        mut self,
        route: impl Into<Route>,
        limits: impl IntoIterator<Item = Limit>,
    ) -> Self {
        self.routes.add(route, limits.into_iter().collect());
        self
    }

    /// No limits, and no headers, for `route`.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.routes.exempt(route);
        self
    }

    /// Adds a limit that no request counts in, for a [`meter`](RateLimitLayer::meter) alone.
    pub fn unrouted(mut self, limit: Limit) -> Self {
        self.unrouted.push(limit);
        self
    }

    /// Declares a plan, which a request's [`Plan`] of the same name takes its quotas from.
    ///
    /// It may also name a limit that has a quota of its own. That quota is then for callers with no
    /// plan, and for plans that leave the limit out.
    pub fn plan(mut self, plan: Plan) -> Self {
        self.plans.push(plan);
        self
    }

    /// Looks up a caller's [`Plan`] by the caller's name, on the routes where a plan has a say.
    ///
    /// The answer is [remembered](Self::remember_plans), and requests that arrive together share one
    /// look-up. If it fails, or takes longer than the store timeout, that is logged and the caller's
    /// last plan stands. A caller who has none yet is refused with 503.
    ///
    /// ```
    /// use tower_steady::{Caller, Limit, Plan, Quota, RateLimitLayer};
    ///
    /// # async fn is_paying(_: &str) -> std::io::Result<bool> { Ok(true) }
    /// # let store = tower_steady::store::MemoryStore::new();
    /// let layer = RateLimitLayer::server(Caller::header("x-api-key"))
    ///     .limit(Limit::by_plan("api"))
    ///     .plans(async |key: String| {
    ///         let (name, units) = if is_paying(&key).await? { ("pro", 600) } else { ("free", 60) };
    ///         std::io::Result::Ok(Plan::new(name).quota("api", Quota::per_minute(units)))
    ///     })
    ///     .store(store)
    ///     .build()?;
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn plans<F, E>(self, look_up: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Plan, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let look_up: LookUp = Arc::new(move |caller| {
            let plan = look_up(caller);
            Box::pin(async { plan.await.map_err(Into::into) })
        });
        Self { look_up: Some(look_up), ..self }
    }

    /// For how long a plan is used before it is looked up again: one minute. Up to 200,000 callers'
    /// plans are kept. [`forget_plan`](RateLimitLayer::forget_plan) makes a change apply at once.
    pub fn remember_plans(self, time: Duration) -> Self {
        Self { plans_remembered_for: time, ..self }
    }

    /// Which headers report the quota.
    pub fn headers(self, headers: LimitHeaders) -> Self {
        Self { headers, ..self }
    }

    /// What happens while the store is down. By default each server goes on from what it last knew.
    /// [`Limit::outage`] sets it for one limit.
    pub fn outage(self, outage: Outage) -> Self {
        Self { outage, ..self }
    }

    /// Counts CORS preflights, which pass uncounted by default.
    pub fn count_preflights(self) -> Self {
        Self { counts_preflights: true, ..self }
    }

    setters!(basics, store);

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// If a setting is wrong. The message names it.
    pub fn build(self) -> Result<RateLimitLayer, ConfigError> {
        let counter = self.counter()?;
        Ok(RateLimitLayer { side: Arc::new(self.compile(counter, &Background::default(), None)?) })
    }

    /// The counts, which outlive any one set of rules.
    pub(crate) fn counter(&self) -> Result<Arc<Counter>, ConfigError> {
        Ok(Counter::new(self.setup.bounded()?, self.outage))
    }

    /// The rules. They go on with the plans that `previous` remembers.
    pub(crate) fn compile(
        self,
        counter: Arc<Counter>,
        background: &Background,
        previous: Option<&Server>,
    ) -> Result<Server, ConfigError> {
        self.caller.check()?;
        if self.caller.is_named_by_handler() {
            return Err(ConfigError::new("caller", "`named_by_handler` is for `Limit::per`"));
        }
        let mut by_name = self.limits_by_name()?;
        let declared = self.declared_plans(&mut by_name)?;
        let planned =
            Vec::from_iter(by_name.values().filter(|it| it.is_planned).map(|it| it.name.clone()));
        if self.look_up.is_some() && planned.is_empty() {
            return Err(ConfigError::new("plans", "no limit is `by_plan` or in a declared `plan`"));
        }
        let rules = Limit::table(self.routes, &self.limits, |mut limits| {
            limits.iter_mut().for_each(|limit| limit.is_planned = by_name[&limit.name].is_planned);
            Ok(Rule::new(limits))
        })?;
        let plans = Arc::new(Plans {
            look_up: self.look_up,
            declared,
            limits: planned,
            remembered_for: self.plans_remembered_for,
            patience: counter.shared.timeout,
            time: counter.shared.time.clone(),
            answers: previous.map(|it| it.plans.answers.clone()).unwrap_or_default(),
        });
        Ok(Server {
            caller: self.caller,
            rules,
            limits: by_name.into_values().collect(),
            plans,
            headers: self.headers,
            outage: self.outage,
            counts_preflights: self.counts_preflights,
            memory: counter.shared.in_memory(),
            counter,
            has_store: self.setup.store.is_some(),
            background: background.clone(),
            renderer: self.setup.renderer(),
            warning: Warning::default(),
        })
    }

    fn limits_by_name(&self) -> Result<BTreeMap<Arc<str>, Limit>, ConfigError> {
        let mut by_name = BTreeMap::new();
        for limit in
            self.limits.iter().chain(self.routes.policies().flatten()).chain(&self.unrouted)
        {
            limit.check()?;
            // With no plan declared, nothing says how long a plan's quotas will be.
            if limit.quota.is_some() || self.plans.is_empty() {
                self.check_store(limit, limit.quota)?;
            }
            if by_name.entry(limit.name.clone()).or_insert_with(|| limit.clone()).quota
                != limit.quota
            {
                return Err(limit.error("has two different quotas; give each its own name"));
            }
        }
        Ok(by_name)
    }

    /// Checks the declared plans, and gives them a say in the `limits` that they name.
    fn declared_plans(
        &self,
        limits: &mut BTreeMap<Arc<str>, Limit>,
    ) -> Result<HashMap<String, Plan>, ConfigError> {
        let mut declared = HashMap::new();
        for plan in &self.plans {
            let error = |problem| ConfigError::new(format_args!("plan {:?}", plan.name()), problem);
            for (name, quota) in plan.quotas() {
                let limit = limits
                    .get_mut(name)
                    .ok_or_else(|| error(format!("there is no limit {name:?}")))?;
                limit
                    .quota(Some(quota))
                    .map_err(|problem| error(limit.error(problem).to_string()))?;
                self.check_store(limit, Some(quota))?;
                limit.is_planned = true;
            }
            if declared.insert(plan.name().into(), plan.clone()).is_some() {
                return Err(error("is declared twice".into()));
            }
        }
        Ok(declared)
    }

    fn check_store(&self, limit: &Limit, quota: Option<Quota>) -> Result<(), ConfigError> {
        if quota.is_some_and(|quota| quota.longest_wait() <= LONGEST_WITHOUT_STORE) {
            return Ok(());
        }
        self.setup.require_store(format_args!("the counts of limit {:?}", limit.name))
    }
}

impl<S: Clone> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner: Deferred::new(inner), server: self.side.clone() }
    }
}
