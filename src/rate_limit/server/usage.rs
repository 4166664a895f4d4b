use std::sync::Arc;
use std::time::Duration;

use serde_core::ser::{Serialize, SerializeMap, Serializer};

use super::{ChargeList, Server};
use crate::caller::CallerName;
use crate::head::Head;
use crate::quota::Quota;
use crate::rate_limit::{Limit, Plan, RateLimitLayer};
use crate::refusal::{Reason, Refusal};
use crate::store::{Action, Charge, Standing};
use crate::wire::seconds_up;

/// Where one caller stands in all of its limits, read at one moment.
///
/// It serialises as below. `limit` includes what was granted. `resets_at` is when the count is back
/// at zero, in Unix seconds, and is `null` for requests in flight.
///
/// ```json
/// { "plan": "pro",
///   "limits": { "tokens": { "limit": 5000, "granted": 0, "used": 120, "remaining": 4880,
///                           "resets_at": 1801440000 } } }
/// ```
#[derive(Clone, Debug)]
pub struct Usage {
    plan: Option<Plan>,
    limits: Vec<(Arc<str>, Quota, Standing)>,
    /// Unix time.
    at: Duration,
}

impl Usage {
    /// The caller's plan, if any limit goes by plan.
    pub fn plan(&self) -> Option<&Plan> {
        self.plan.as_ref()
    }

    /// Each limit's name, its quota, and where the caller stands in it.
    pub fn limits(&self) -> impl Iterator<Item = (&str, Quota, Standing)> {
        self.limits.iter().map(|(name, quota, standing)| (&**name, *quota, *standing))
    }

    /// Where the caller stands in one limit.
    pub fn standing(&self, limit: &str) -> Option<Standing> {
        self.limits().find(|(name, ..)| *name == limit).map(|(.., standing)| standing)
    }
}

impl RateLimitLayer {
    /// The usage of the caller with this key or name, in every limit that counts the layer's own
    /// callers. It changes nothing.
    ///
    /// There is no request here for [`Limit::plan`] to pick a quota by, or to carry a [`Plan`].
    /// [`usage_of`](Self::usage_of) has one.
    ///
    /// # Errors
    ///
    /// If the store or the plan cannot be read, or the name fits [two callers](CallerName).
    pub async fn usage(&self, caller: impl Into<CallerName>) -> Result<Usage, Refusal> {
        let (server, name) = (&self.side, caller.into());
        let limits = Vec::from_iter(server.shown().filter(|limit| limit.caller.is_none()).cloned());
        let (charges, plan) =
            server.charges_for(&limits, &server.caller, &name, None, false).await?;
        server.read(&limits, charges, plan).await
    }

    /// The usage of a request's caller, as for a `/usage` route. It also has the limits with a
    /// caller of their own that the request names, apart from those that count everyone.
    ///
    /// # Errors
    ///
    /// If the request names no caller, or the store or the plan cannot be read.
    pub async fn usage_of<'a>(&self, request: impl Into<Head<'a>>) -> Result<Usage, Refusal> {
        let (server, request) = (&self.side, &request.into());
        let is_theirs =
            |limit: &&Limit| limit.caller.as_ref().is_none_or(|it| it.singles_out(request));
        let limits = Vec::from_iter(server.shown().filter(is_theirs).cloned());
        let (charges, plan) = server.look_up_charges(&limits, request).await?;
        server.read(&limits, charges, plan).await
    }
}

impl Server {
    fn shown(&self) -> impl Iterator<Item = &Limit> {
        self.limits.iter().filter(|limit| !limit.is_shadow())
    }

    async fn read(
        &self,
        limits: &[Limit],
        charges: ChargeList,
        plan: Option<Plan>,
    ) -> Result<Usage, Refusal> {
        let reads: ChargeList =
            charges.iter().map(|it| Charge { action: Action::Spend(0), ..*it }).collect();
        let standings = self.ask(&reads).await.map_err(|_| Reason::StoreUnavailable)?;
        let at = self.counter.shared.time.unix();
        let rows = limits.iter().zip(charges).zip(standings);
        let limits =
            rows.map(|((limit, charge), standing)| (limit.name.clone(), charge.quota, standing));
        Ok(Usage { plan, limits: limits.collect(), at })
    }
}

impl Serialize for Usage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_map(Some(2))?;
        fields.serialize_entry("plan", &self.plan().map(Plan::name))?;
        fields.serialize_entry("limits", &Limits(self))?;
        fields.end()
    }
}

struct Limits<'a>(&'a Usage);

impl Serialize for Limits<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.limits().map(|(name, quota, standing)| {
            let resets_at = quota.align(self.0.at + standing.refill.max(standing.reset));
            let resets_at = (!quota.is_in_flight()).then_some(seconds_up(resets_at));
            let fields = [
                ("limit", Some(quota.capacity() + standing.granted)),
                ("granted", Some(standing.granted)),
                ("used", Some(standing.used)),
                ("remaining", Some(standing.remaining)),
                ("resets_at", resets_at),
            ];
            (name, Fields(fields))
        }))
    }
}

struct Fields([(&'static str, Option<u64>); 5]);

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0)
    }
}
