//! Callers, limits, plans and limit headers.

use super::{Reader, Result, named, when, with, wrong};
use crate::caller::{Caller, Proxies};
use crate::policy::file::code::{Piece, pick};
use crate::policy::file::format::{self, Window};
use crate::policy::file::units::List;
use crate::quota::{Algorithm, Quota};
use crate::rate_limit::server::{LimitHeaders, Reset, When};
use crate::rate_limit::{Limit, Outage, Plan};
use crate::stack::server::ServerStackBuilder;

impl Reader<'_> {
    pub(super) fn caller(&self, names: &List<String>) -> Result<Option<Caller>> {
        let one = |name: &String| {
            let lower = name.to_lowercase();
            Ok(match (&*lower, lower.split_once(':')) {
                (_, Some((kind, header))) if kind.trim() == "header" => Caller::header(header),
                ("bearer", _) => Caller::bearer(),
                ("everyone", _) => Caller::everyone(),
                ("handler", _) => Caller::named_by_handler(),
                ("address", _) => self.address()?,
                _ => {
                    let built_in = ["bearer", "header:NAME", "address", "everyone"];
                    let (words, caller) = self.piece("caller", name, &built_in, pick!(Caller))?;
                    caller.unwrap_or(Caller::from_fn(|_| None::<u8>)).described(&words)
                }
            })
        };
        let caller =
            names.0.iter().map(one).collect::<Result<Vec<_>>>()?.into_iter().reduce(Caller::or);
        caller.iter().try_for_each(Caller::check).map(|()| caller)
    }

    fn address(&self) -> Result<Caller> {
        let format::Address { proxies, hops, header, prefix } = &self.document.address;
        let proxies = match (&proxies.0[..], hops) {
            ([], None) if header.is_some() => {
                return wrong("`address.header` needs `proxies` or `hops`, as anyone can send it");
            }
            ([], hops) => hops.map(Proxies::hops),
            (ranges, None) => Some(Proxies::ranges(ranges)),
            (_, Some(_)) => return wrong("give `address.proxies` or `address.hops`, not both"),
        };
        let proxies = proxies.map(|proxies| {
            match header.as_deref().map(|it| it.trim().to_lowercase()).as_deref() {
                None | Some("x-forwarded-for") => proxies,
                Some("forwarded") => proxies.forwarded(),
                Some(header) => proxies.header(header),
            }
        });
        let caller = proxies.map_or_else(Caller::address, Caller::address_behind);
        Ok(with(caller, *prefix, |caller, (ipv4, ipv6)| caller.prefix(ipv4, ipv6)))
    }

    pub(super) fn limit(&self, name: &str, fields: &format::Limit) -> Result<Limit> {
        let plans = &self.document.plans;
        let mut limit = match fields.quota {
            Some(rate) => Limit::new(name, shaped(rate.0, fields)?),
            None if plans.is_empty() || plans.values().any(|plan| !plan.contains_key(name)) => {
                return wrong("a limit needs a `quota`, or one in every plan");
            }
            None => Limit::by_plan(name),
        };
        let per = self.caller(&fields.per)?;
        let is_named_by_handler = per.as_ref().is_some_and(Caller::is_named_by_handler);
        if let Some(cost) = &fields.cost {
            limit = match self.piece("cost", cost, &[], pick!(Cost))?.1 {
                Some(price) => price(limit),
                // A stand-in, which need only say that the limit has a price.
                None if is_named_by_handler => limit.settle(|_| None),
                None => limit.cost(|_| 1),
            };
        }
        limit = with(limit, per, Limit::per);
        limit = with(limit, fields.outage.map(outage), Limit::outage);
        limit = when(limit, fields.metered, Limit::metered);
        limit = when(limit, fields.count_refusals, Limit::count_refusals);
        limit = when(limit, fields.shadow, Limit::shadow);
        limit.check().map(|()| limit)
    }

    pub(super) fn plans(&self, mut stack: ServerStackBuilder) -> Result<ServerStackBuilder> {
        for (name, quotas) in &self.document.plans {
            let mut plan = Plan::new(name);
            for (limit, rate) in quotas {
                let quota = self.at(&[&"plans", name, limit], || {
                    shaped(rate.0, named("limit", limit, &self.document.limits)?)
                })?;
                plan = plan.quota(limit, quota);
            }
            stack = stack.rate_limit(|limits| limits.plan(plan));
        }
        Ok(stack)
    }
}

/// `quota`, counted as its limit says.
fn shaped(quota: Quota, fields: &format::Limit) -> Result<Quota> {
    let quota = match (quota.algorithm(), &fields.zone) {
        (Algorithm::Calendar(period), Some(zone)) => {
            Quota::per(quota.units(), period.in_zone(zone)?)
        }
        (_, Some(_)) => {
            return wrong("`zone` is for a calendar period, such as `100/calendar day`");
        }
        (_, None) => quota,
    };
    let quota = match (fields.window, fields.burst, fields.lockout, fields.longest_lockout) {
        (None | Some(Window::Sliding), None, None, None) => quota,
        (Some(Window::Fixed), None, None, None) => quota.fixed(),
        (None | Some(Window::Smooth), Some(burst), None, None) => quota.smooth(burst),
        (None | Some(Window::Sliding), None, Some(first), longest) => {
            quota.doubling_lockout(first.0, longest.unwrap_or(first).0)
        }
        (Some(Window::Smooth), None, None, None) => {
            return wrong("a `smooth` window needs a `burst`");
        }
        _ => {
            return wrong(
                "`burst` is for a `smooth` window, `lockout` for a `sliding` one, and `longest_lockout` for a `lockout`",
            );
        }
    };
    quota.check().map_or_else(wrong, |()| Ok(quota))
}

pub(super) fn outage(outage: format::Outage) -> Outage {
    match outage {
        format::Outage::Local => Outage::Local,
        format::Outage::Open => Outage::Open,
        format::Outage::Closed => Outage::Closed,
    }
}

pub(super) fn headers(fields: &format::Headers) -> LimitHeaders {
    let sent = |field, usual| match field {
        None => usual,
        Some(format::When::Never) => When::Never,
        Some(format::When::Refused) => When::Refused,
        Some(format::When::Always) => When::Always,
    };
    let form = match fields.reset_format {
        None | Some(format::Reset::UnixSeconds) => Reset::UnixSeconds,
        Some(format::Reset::UnixMillis) => Reset::UnixMillis,
        Some(format::Reset::DeltaSeconds) => Reset::DeltaSeconds,
    };
    let headers = LimitHeaders::none()
        .counts(sent(fields.counts, When::Always))
        .reset(sent(fields.reset, When::Always), form)
        .ietf(sent(fields.ietf, When::Never))
        .per_limit(sent(fields.per_limit, When::Never));
    let headers = when(headers, fields.always_retry_after, LimitHeaders::always_retry_after);
    when(headers, fields.first_limit, LimitHeaders::first_limit)
}
