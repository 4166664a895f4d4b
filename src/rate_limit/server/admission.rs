//! Turns a request into charges, and has them counted.

use std::sync::Arc;

use http::Method;
use http::header::{ACCESS_CONTROL_REQUEST_METHOD, CONTENT_TYPE, ORIGIN};

use super::names::Names;
use super::{ChargeList, LONGEST_WITHOUT_STORE, Rule, Server, UNNAMED};
use crate::caller::{self, Name};
use crate::head::Head;
use crate::quota::Quota;
use crate::rate_limit::ledger::Book;
use crate::rate_limit::limit::Choice;
use crate::rate_limit::{Limit, Outage, Plan};
use crate::refusal::{Reason, Refusal};
use crate::store::{Action, Charge, Id, Standings, StoreFuture};

/// Stands in a charge that counts nothing, for a shadow limit that has no quota to go by.
const NO_QUOTA: Quota = Quota::per_second(0);

impl Server {
    /// Whether this is a browser's preflight that is not to be counted, given that it has no body.
    /// One with a body or a credential is a request in disguise.
    #[inline]
    pub(super) fn spares(&self, request: &Head<'_>) -> bool {
        request.method == Method::OPTIONS
            && !self.counts_preflights
            && request.headers.contains_key(ORIGIN)
            && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
            && !request.headers.contains_key(CONTENT_TYPE)
            && !self.caller.is_named(request)
    }

    #[inline]
    pub(super) fn digest(&self, name: &Name<'_>) -> Id {
        self.counter.shared.store.digest(name)
    }

    /// The request's plan, if that needs no waiting.
    pub(super) fn known_plan(&self, request: &Head<'_>) -> Option<Plan> {
        let remembered =
            || self.plans.remembered(self.caller.identify(request, |it| self.digest(it)).ok()?);
        request.extensions.get::<Plan>().cloned().or_else(remembered)
    }

    /// `None` if there is no look-up, or no caller to look up.
    async fn find_plan(&self, request: &Head<'_>) -> Result<Option<Plan>, Refusal> {
        let named =
            || self.caller.identify(request, |name| (self.digest(name), caller::text(name)));
        match self.known_plan(request).ok_or_else(named) {
            Ok(plan) => Ok(Some(plan)),
            Err(Ok((caller, name))) => self.plans.find(caller, name).await,
            Err(Err(_)) => Ok(None),
        }
    }

    /// Makes a charge for each of `limits`, as far as that needs no waiting.
    #[inline(always)]
    pub(super) fn charges(
        &self,
        limits: &[Limit],
        request: &Head<'_>,
        plan: Option<&Plan>,
        charges: &mut ChargeList,
    ) -> Result<(), Refusal> {
        let mut usual = None;
        for limit in limits {
            let caller = match (&limit.caller, usual) {
                (None, Some(caller)) => Ok(caller),
                (own, _) => {
                    own.as_ref().unwrap_or(&self.caller).identify(request, |it| self.digest(it))
                }
            };
            usual = if limit.caller.is_none() { caller.ok() } else { usual };
            match (caller, limit.constant_quota()) {
                (Ok(caller), Some(quota)) => {
                    charges.push(limit.charge(
                        caller,
                        *quota,
                        limit.action(limit.first_cost(request)),
                    ));
                }
                _ => charges.push(self.other_charge(limit, request, caller, plan)?),
            }
        }
        Ok(())
    }

    /// The charge in a limit whose quota varies, or whose caller the request does not name.
    #[inline(never)]
    fn other_charge(
        &self,
        limit: &Limit,
        request: &Head<'_>,
        caller: Result<Id, Reason>,
        plan: Option<&Plan>,
    ) -> Result<Charge, Refusal> {
        let caller = if limit.is_named_by_handler() { Ok(UNNAMED) } else { caller };
        match (caller, self.plans.quota(limit, limit.chosen_now(request), plan)) {
            (Ok(caller), Ok(quota)) => {
                self.check_store(limit, &quota);
                Ok(limit.charge(caller, quota, limit.action(limit.first_cost(request))))
            }
            (caller, quota) => self.without(limit, request, caller, quota),
        }
    }

    /// A closure's or a look-up's quota is not known when the layer is built, so it cannot fail the build.
    fn check_store(&self, limit: &Limit, quota: &Quota) {
        if !self.has_store && quota.longest_wait() > LONGEST_WITHOUT_STORE {
            let problem =
                "has a plan of over an hour, and a restart will forget it; name a `store`";
            self.warning.raise(&self.counter.shared.time, limit.error(problem));
        }
    }

    /// Refuses a request that lacks a caller or a quota in `limit`, unless that is a shadow.
    #[cold]
    fn without(
        &self,
        limit: &Limit,
        request: &Head<'_>,
        caller: Result<Id, Reason>,
        quota: Result<Quota, &str>,
    ) -> Result<Charge, Refusal> {
        let refusal = match (caller, self.caller.identify(request, |_| ())) {
            (Err(reason), _) => limit.caller.as_ref().unwrap_or(&self.caller).refusal(reason),
            // The plan is that of the layer's caller, whoever the limit counts.
            (_, Err(reason)) if limit.quota.is_none() => self.caller.refusal(reason),
            _ => self.plans.refuse(limit.error(quota.err().unwrap_or_default())),
        };
        limit.is_shadow().then(|| limit.charge(Id(!0), NO_QUOTA, Action::Shadow(0))).ok_or(refusal)
    }

    /// Makes a charge for each of `limits`, once the look-ups that they need have answered.
    pub(super) async fn look_up_charges(
        &self,
        limits: &[Limit],
        request: &Head<'_>,
    ) -> Result<(ChargeList, Option<Plan>), Refusal> {
        let by_plan = || limits.iter().filter(|limit| limit.is_planned);
        let plan = match by_plan().next() {
            None => None,
            Some(_) if by_plan().all(Limit::is_shadow) => {
                self.find_plan(request).await.ok().flatten()
            }
            Some(_) => self.find_plan(request).await?,
        };
        let mut charges = ChargeList::new();
        self.charges(limits, request, plan.as_ref(), &mut charges)?;
        for (limit, charge) in limits.iter().zip(&mut charges) {
            let Some(Choice::Later(choose)) = &limit.choice else { continue };
            match self.plans.choose(limit, charge.caller, choose(*request)).await {
                Ok(chosen) => match self.plans.quota(limit, chosen, plan.as_ref()) {
                    Ok(quota) => {
                        self.check_store(limit, &quota);
                        charge.quota = quota;
                    }
                    problem => {
                        *charge = self.without(limit, request, Ok(charge.caller), problem)?
                    }
                },
                Err(_) if limit.is_shadow() => charge.action = Action::Shadow(0),
                Err(refusal) => return Err(refusal),
            }
        }
        Ok((charges, plan))
    }

    /// Has the store count `charges`, unless that has been `started`. While it is down, each limit
    /// follows its policy, and there are no standings if all of them are open.
    pub(super) async fn count(
        &self,
        limits: &[Limit],
        charges: &[Charge],
        started: Option<StoreFuture<Standings>>,
    ) -> Result<(Standings, Book), Refusal> {
        if charges.is_empty() {
            return Ok((Standings::new(), Book::Shared));
        }
        let policy = |place: usize| match limits[place].outage.unwrap_or(self.outage) {
            Outage::Closed if limits[place].is_shadow() => Outage::Open,
            outage => outage,
        };
        let started = started.unwrap_or_else(|| self.counter.start(charges));
        match self.counter.finish_each(started, charges, policy).await {
            Ok(counted) => Ok(counted),
            Err(_) if (0..charges.len()).all(|place| policy(place) == Outage::Open) => {
                Ok((Standings::new(), Book::Shared))
            }
            Err(_) => Err(Reason::StoreUnavailable.into()),
        }
    }
}

impl Rule {
    pub(super) fn new(mut limits: Vec<Limit>) -> Arc<Self> {
        limits.sort_by_key(Limit::is_named_by_handler);
        let any = |test: fn(&Limit) -> bool| limits.iter().any(test);
        let only = match &limits[..] {
            [limit] if limit.caller.is_none() && !limit.has_price() => limit
                .constant_quota()
                .filter(|quota| !quota.is_in_flight())
                .map(|quota| limit.charge(UNNAMED, *quota, limit.action(1))),
            _ => None,
        };
        Arc::new(Self {
            only,
            upfront: limits.iter().filter(|limit| !limit.is_named_by_handler()).count(),
            needs_plan: any(|limit| limit.is_planned),
            awaits_quota: any(|limit| matches!(limit.choice, Some(Choice::Later(_)))),
            has_price: any(Limit::has_price),
            is_metered: any(|limit| limit.is_metered || limit.is_named_by_handler()),
            names: limits.iter().map(|limit| Names::of(&limit.name)).collect(),
            limits,
        })
    }

    /// Whether there will be something to settle or to give back.
    #[inline]
    pub(super) fn needs_bill(&self, charges: &[Charge]) -> bool {
        self.has_price || charges.iter().any(|charge| charge.quota.is_in_flight())
    }

    #[inline]
    pub(super) fn note_admission(&self) {
        self.names[..self.upfront].iter().for_each(Names::count_admission);
    }
}
