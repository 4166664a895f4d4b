//! Puts limits, timeouts and key rules on their routes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Reader, Result, named, positive, when, with, wrong};
use crate::policy::file::code::{Piece, pick};
use crate::policy::file::format::{self, Document, Part};
use crate::policy::file::units::List;
use crate::rate_limit::Limit;
use crate::route::Route;
use crate::stack::server::ServerStackBuilder;
use crate::timeout::BodyTimeout;
use crate::timeout::server::TimeoutPolicy;

impl Reader<'_> {
    pub(super) fn rules(&self, mut stack: ServerStackBuilder) -> Result<ServerStackBuilder> {
        let Document { every_request: every, rules, .. } = self.document;
        let (mut limits, mut keys) = (BTreeMap::new(), BTreeMap::new());
        for (name, fields) in &self.document.limits {
            limits.insert(name.clone(), self.at(&[&"limits", name], || self.limit(name, fields))?);
        }
        for (name, fields) in &self.document.keys {
            keys.insert(name.clone(), self.at(&[&"keys", name], || self.key_policy(fields))?);
        }
        let all_of = |names: &List<String>| -> Result<Vec<Limit>> {
            names.0.iter().map(|name| named("limit", name, &limits).cloned()).collect()
        };
        let key_policy = |name: &String| match every.ignore_keys {
            true => wrong("`ignore_keys` would undo this"),
            false => named("key rule", name, &keys).cloned(),
        };

        let everywhere = self.at(&[&"every_request", &"limits"], || all_of(&every.limits))?;
        stack = everywhere.into_iter().fold(stack, ServerStackBuilder::limit);
        let limit = self.at(&[&"every_request", &"timeout"], || positive(every.timeout))?;
        stack = with(stack, limit, |stack, limit| stack.timeout(|it| it.policy(limit)));
        let usual = self
            .at(&[&"every_request", &"keys"], || every.keys.as_ref().map(key_policy).transpose())?;
        stack = with(stack, usual, |stack, usual| stack.idempotency(|it| it.policy(usual)));

        for (place, rule) in rules.iter().enumerate() {
            let route = self.at(&[&"rules", &place, &"when"], || self.route(place, rule))?;
            let own = self.at(&[&"rules", &place, &"limits"], || {
                rule.limits.as_ref().map(all_of).transpose()
            })?;
            let key = self.at(&[&"rules", &place, &"keys"], || {
                rule.keys.as_ref().map(key_policy).transpose()
            })?;
            let timeout = self.at(&[&"rules", &place, &"timeout"], || timeout(rule, limit))?;
            if own.is_none()
                && key.is_none()
                && timeout.is_none()
                && !rule.handler_commits
                && rule.exempt.0.is_empty()
            {
                return self.at(&[&"rules", &place], || wrong("this rule sets nothing; give it `limits`, `timeout`, `keys`, `handler_commits` or `exempt`"));
            }
            stack =
                with(stack, own, |stack, own| stack.rate_limit(|it| it.route(route.clone(), own)));
            stack =
                with(stack, timeout, |stack, own| stack.timeout(|it| it.route(route.clone(), own)));
            stack =
                with(stack, key, |stack, own| stack.idempotency(|it| it.route(route.clone(), own)));
            stack = when(stack, rule.handler_commits, |stack| stack.handler_commits(route.clone()));
            for part in &rule.exempt.0 {
                stack = match part {
                    Part::Limits => stack.rate_limit(|it| it.exempt(route.clone())),
                    Part::Timeout => stack.timeout(|it| it.exempt(route.clone())),
                    Part::Keys => when(stack, !every.ignore_keys, |stack| {
                        stack.idempotency(|it| it.exempt(route.clone()))
                    }),
                };
            }
        }

        // What no rule names would silently do nothing.
        let used: BTreeSet<_> = rules
            .iter()
            .flat_map(|rule| &rule.limits)
            .chain([&every.limits])
            .flat_map(|it| &it.0)
            .collect();
        for (name, limit) in limits {
            stack = match (used.contains(&name), self.document.limits[&name].unrouted) {
                (true, false) => stack,
                (false, true) => stack.rate_limit(|it| it.unrouted(limit)),
                (true, true) => self.at(&[&"limits", &name], || {
                    wrong("a rule names this limit, so it is not `unrouted`")
                })?,
                (false, false) => self.at(&[&"limits", &name], || {
                    wrong("no rule names this limit, nor does `every_request.limits`")
                })?,
            };
        }
        let used: BTreeSet<_> =
            rules.iter().flat_map(|rule| &rule.keys).chain(&every.keys).collect();
        match keys.keys().find(|name| !used.contains(name)) {
            Some(name) => self.at(&[&"keys", name], || {
                wrong("no rule names this key rule, nor does `every_request.keys`")
            }),
            None => Ok(when(stack, every.ignore_keys, ServerStackBuilder::ignore_keys)),
        }
    }

    fn route(&self, place: usize, rule: &format::Rule) -> Result<Route> {
        let mut route = match (&rule.routes.0[..], &rule.when) {
            ([], None) => return wrong("a rule needs `routes`"),
            ([], Some(_)) => Route::any(),
            (patterns, _) => patterns.iter().collect(),
        };
        if let Some(name) = &rule.when {
            let (words, holds) = self.piece("condition", name, &[], pick!(Condition))?;
            route = route.when(move |request| holds.as_ref().is_some_and(|holds| holds(request)));
            route.conditions.iter_mut().for_each(|it| it.description = Some(words.clone()));
        }
        route.lines = self.source.route_lines.get(place).cloned().unwrap_or_default();
        Ok(route)
    }
}

fn timeout(rule: &format::Rule, usual: Option<Duration>) -> Result<Option<TimeoutPolicy>> {
    if rule.timeout.or(rule.upstream_retry_after).or(rule.body_idle_timeout).is_none() {
        return Ok(None);
    }
    let policy = positive(rule.timeout)?.or(usual).map(TimeoutPolicy::new).unwrap_or_default();
    let policy = with(policy, rule.upstream_retry_after, |policy, wait| policy.upstream(wait.0));
    let idle = positive(rule.body_idle_timeout)?.map(|idle| BodyTimeout::new().idle(idle));
    Ok(Some(with(policy, idle, |policy, idle| policy.request_body(idle).response_body(idle))))
}
