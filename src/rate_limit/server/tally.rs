//! What a request's standings add up to.

use std::cmp::Reverse;
use std::time::Duration;

use super::{ChargeList, Rule};
use crate::observe;
use crate::rate_limit::Limit;
use crate::rate_limit::ledger::Book;
use crate::refusal::{Reason, Refusal};
use crate::store::{Charge, Id, Standing, Standings};

/// A request's charges, and the answer of the store that counted them.
pub(super) struct Count {
    pub(super) charges: ChargeList,
    /// Empty if no store could count them.
    pub(super) standings: Standings,
    pub(super) book: Book,
}

impl Count {
    pub(super) fn tally<'a>(&'a self, rule: &'a Rule) -> Tally<'a> {
        Tally { limits: &rule.limits, charges: &self.charges, standings: &self.standings }
    }
}

/// One request's limits, each with its charge and the store's answer.
#[derive(Clone, Copy)]
pub(super) struct Tally<'a> {
    pub(super) limits: &'a [Limit],
    pub(super) charges: &'a [Charge],
    pub(super) standings: &'a [Standing],
}

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub(super) limit: &'a Limit,
    pub(super) charge: &'a Charge,
    pub(super) standing: &'a Standing,
}

impl Row<'_> {
    #[inline]
    pub(super) fn is_in_flight(&self) -> bool {
        self.charge.quota.is_in_flight()
    }

    /// The quota with what was granted on top.
    #[inline]
    pub(super) fn capacity(&self) -> u64 {
        self.charge.quota.capacity() + self.standing.granted
    }

    fn wait(&self) -> Duration {
        match self.standing.wait {
            // Nobody knows when a running request will end.
            wait if self.is_in_flight() && wait != Duration::MAX => {
                wait.min(Duration::from_secs(1))
            }
            wait => wait,
        }
    }
}

impl<'a> Tally<'a> {
    #[inline]
    pub(super) fn rows(self) -> impl Iterator<Item = Row<'a>> {
        let rows = self.limits.iter().zip(self.charges).zip(self.standings);
        rows.map(|((limit, charge), standing)| Row { limit, charge, standing })
    }

    #[inline]
    pub(super) fn enforced(self) -> impl Iterator<Item = Row<'a>> {
        self.rows().filter(|row| !row.limit.is_shadow())
    }

    /// The layer's own caller, if some limit has counted that.
    #[inline]
    pub(super) fn caller(self) -> Option<Id> {
        self.enforced().find(|row| row.limit.caller.is_none()).map(|row| row.charge.caller)
    }

    /// The limits that refuse the request.
    pub(super) fn objectors(self) -> impl Iterator<Item = Row<'a>> {
        self.enforced().filter(|row| !row.standing.fits)
    }

    /// The limits that `X-RateLimit-*` can describe: those with a window.
    #[inline]
    pub(super) fn windowed(self) -> impl Iterator<Item = Row<'a>> {
        self.enforced().filter(|row| !row.is_in_flight())
    }

    #[inline]
    pub(super) fn tightest(self) -> Option<Row<'a>> {
        let slack = |row: &Row<'_>| {
            (row.standing.fits, row.standing.remaining, Reverse(row.standing.reset))
        };
        self.windowed().reduce(|best, row| if slack(&row) < slack(&best) { row } else { best })
    }

    #[inline]
    pub(super) fn refusal(self) -> Option<Refusal> {
        if self.standings.iter().all(|standing| standing.fits) { None } else { self.objection() }
    }

    /// Some cost did not fit, though perhaps only in a shadow limit.
    fn objection(self) -> Option<Refusal> {
        for row in self.rows().filter(|row| row.limit.is_shadow() && !row.standing.fits) {
            observe::count!("shadow_refusals", limit = row.limit.name.clone());
        }
        let refuser = self.objectors().max_by_key(Row::wait)?;
        // A limit that this refusal has itself filled must have room again too.
        let wait =
            self.enforced().map(|row| row.wait()).max().filter(|wait| *wait != Duration::MAX);
        let mut refusal =
            Refusal::from(if wait.is_some() { Reason::RateLimited } else { Reason::CostTooHigh });
        if refuser.is_in_flight() {
            refusal.detail = "Too many requests are running at once.";
        } else if wait.is_some() && refuser.standing.remaining > 0 {
            refusal.detail = "The request costs more than is left of the rate limit.";
        }
        refusal.retry_after = wait;
        refusal.limit = Some(refuser.limit.name.clone());
        refusal.quota = Some((refuser.charge.quota, refuser.standing.remaining));
        refusal.granted = refuser.standing.granted;
        Some(refusal)
    }
}
