use std::sync::Arc;

use super::{ChargeList, Server};
use crate::caller::{self, Caller, CallerName};
use crate::config::ConfigError;
use crate::debug::opaque_debug;
use crate::rate_limit::{Limit, Plan, RateLimitLayer};
use crate::refusal::{Reason, Refusal};
use crate::store::{Action, Charge, Standing, Standings, StoreError};

/// One caller's quota in one limit, outside any request: for an admin page or a WebSocket message.
///
/// Its methods fail if the store or the caller's plan cannot be read, or if the name fits
/// [two callers](CallerName).
///
/// ```
/// use tower_steady::{Caller, Limit, Quota, RateLimitLayer};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let api = Limit::new("api", Quota::per_minute(10));
/// let layer = RateLimitLayer::server(Caller::header("x-api-key")).limit(api).build()?;
///
/// let meter = layer.meter("api", "the-key")?;
/// assert!(meter.take(8).await?.fits);
/// assert!(!meter.take(8).await?.fits);
/// assert_eq!(meter.grant(5).await?.remaining, 7);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Meter {
    server: Arc<Server>,
    limit: Limit,
    caller: CallerName,
    plan: Option<Plan>,
}

opaque_debug!(Meter);

impl RateLimitLayer {
    /// The quota of the caller with this key, name or address, in the limit of this name.
    ///
    /// There is no request for [`Limit::plan`] to pick a quota by. For a caller who is on such a
    /// quota, pass a [`Limit`] with the same name and that quota.
    ///
    /// # Errors
    ///
    /// If the layer has no limit of this name, or `limit` is not valid.
    pub fn meter(
        &self,
        limit: impl Into<Limit>,
        caller: impl Into<CallerName>,
    ) -> Result<Meter, ConfigError> {
        let (server, given) = (self.side.clone(), limit.into());
        given.check()?;
        let Some(mut limit) = server.limits.iter().find(|it| it.name == given.name).cloned() else {
            return Err(given.error("the layer has no limit of this name; one for meters alone is added with `unrouted`"));
        };
        limit.is_planned &= given.quota.is_none_or(|quota| Some(quota) == limit.quota);
        (limit.quota, limit.caller) = (given.quota.or(limit.quota), given.caller.or(limit.caller));
        let caller = caller.into();
        limit.caller.as_ref().unwrap_or(&server.caller).check_name(&caller)?;
        Ok(Meter { server, limit, caller, plan: None })
    }

    /// Makes this server look the caller's plan up again at its next request, as after an upgrade.
    pub fn forget_plan(&self, caller: impl Into<CallerName>) {
        for name in self.side.caller.readings(&caller.into()) {
            self.side.plans.forget(self.side.digest(&caller::split(&name)));
        }
    }
}

impl Meter {
    /// Goes by `plan` instead of asking the layer's look-up.
    #[must_use]
    pub fn plan(self, plan: Plan) -> Self {
        Self { plan: Some(plan), ..self }
    }

    /// Spends `cost` if it fits, as a request would. While the store is down, this and
    /// [`spend`](Self::spend) use the local fallback if the limit has one, and otherwise fail.
    pub async fn take(&self, cost: u64) -> Result<Standing, StoreError> {
        self.act(Action::Take(cost)).await
    }

    /// Spends `cost` even past the quota.
    pub async fn spend(&self, cost: u64) -> Result<Standing, StoreError> {
        self.act(Action::Spend(cost)).await
    }

    /// Reads the quota from the store, and changes nothing.
    pub async fn read(&self) -> Result<Standing, StoreError> {
        self.act(Action::Spend(0)).await
    }

    /// Gives back up to `units` of those that were used last.
    pub async fn refund(&self, units: u64) -> Result<Standing, StoreError> {
        self.act(Action::Forgive(units)).await
    }

    /// Adds `units` to the quota until its period or fixed window ends, or else for one window. On a
    /// smooth quota it is a [`refund`](Self::refund).
    pub async fn grant(&self, units: u64) -> Result<Standing, StoreError> {
        let (standing, is_smooth) = self.act_on(Action::Grant(units)).await?;
        // A memory store that is full takes no note of a caller's first grant.
        let is_granted = standing.granted > 0 || units == 0 || is_smooth;
        is_granted.then_some(standing).ok_or_else(StoreError::full)
    }

    /// Forgets what the caller has used and was granted, and lifts any lockout.
    pub async fn reset(&self) -> Result<Standing, StoreError> {
        self.act(Action::Reset).await
    }

    async fn act(&self, action: Action) -> Result<Standing, StoreError> {
        Ok(self.act_on(action).await?.0)
    }

    /// Also says whether the quota is smooth.
    async fn act_on(&self, action: Action) -> Result<(Standing, bool), StoreError> {
        let Self { server, limit, caller: name, plan } = self;
        let caller = limit.caller.as_ref().unwrap_or(&server.caller);
        let spends = matches!(action, Action::Take(1..) | Action::Spend(1..));
        let adds = spends || matches!(action, Action::Grant(_));
        let found =
            server.charges_for(std::slice::from_ref(limit), caller, name, plan.clone(), adds);
        let charges = [Charge { action, ..found.await.map_err(StoreError::new)?.0[0] }];
        let standings = if spends {
            let outage = limit.outage.unwrap_or(server.outage);
            server.counter.finish(server.counter.start(&charges), &charges, outage).await?.0
        } else {
            server.ask(&charges).await?
        };
        Ok((standings[0], charges[0].quota.interval().is_some()))
    }
}

impl Server {
    /// Asks the shared store, with no fallback.
    pub(super) async fn ask(&self, charges: &[Charge]) -> Result<Standings, StoreError> {
        let shared = &self.counter.shared;
        let standings = shared.run("charge", shared.store.charge(charges)).await?;
        let wrong = || StoreError::new("it answered for the wrong number of limits");
        Some(standings).filter(|it| it.len() == charges.len()).ok_or_else(wrong)
    }

    /// A read in each of `limits`, for whoever `caller` knows as `name`.
    ///
    /// Of several callers that the name could be, it is the one who has been counted. If none has,
    /// any will do, unless the operator `adds` something.
    pub(super) async fn charges_for(
        &self,
        limits: &[Limit],
        caller: &Caller,
        name: &CallerName,
        plan: Option<Plan>,
        adds: bool,
    ) -> Result<(ChargeList, Option<Plan>), Refusal> {
        let readings = caller.readings(name);
        let (mut counted, mut uncounted, mut failure) = (Vec::new(), None, None);
        for reading in &readings {
            let (charges, plan) = match self.reads(limits, reading, plan.clone()).await {
                Ok(found) => found,
                Err(refusal) => {
                    failure = Some(refusal);
                    continue;
                }
            };
            let is_counted = readings.len() == 1 || {
                let standings = self.ask(&charges).await.map_err(|_| Reason::StoreUnavailable)?;
                standings.iter().any(|it| it.used > 0 || it.granted > 0)
            };
            match is_counted {
                true => counted.push((charges, plan)),
                false => _ = uncounted.get_or_insert((charges, plan)),
            }
        }
        match (counted.pop(), failure, uncounted) {
            (Some(only), ..) if counted.is_empty() => Ok(only),
            (None, Some(refusal), _) => Err(refusal),
            (None, None, Some(any)) if !adds => Ok(any),
            _ => Err(Reason::CallerAmbiguous.into()),
        }
    }

    async fn reads(
        &self,
        limits: &[Limit],
        name: &[u8],
        mut plan: Option<Plan>,
    ) -> Result<(ChargeList, Option<Plan>), Refusal> {
        let (caller, text) =
            (self.digest(&caller::split(name)), caller::text(&caller::split(name)));
        if let (None, Some(limit)) = (&plan, limits.iter().find(|limit| limit.is_planned)) {
            if limit.caller.is_some() {
                let problem = "has a caller of its own, so its meter must be given a `plan`";
                return Err(self.plans.refuse(limit.error(problem)));
            }
            plan = self.plans.find(caller, text).await?;
        }
        let read = |limit: &Limit| match self.plans.quota(limit, None, plan.as_ref()) {
            Ok(quota) => Ok(limit.charge(caller, quota, Action::Spend(0))),
            Err(problem) => Err(self.plans.refuse(limit.error(problem))),
        };
        Ok((limits.iter().map(read).collect::<Result<_, _>>()?, plan))
    }
}
