//! The quotas that a server reports as so many requests left until a reset.
//!
//! Few servers say which endpoints share a quota. So each endpoint is counted on its own until its
//! readings drop by more than its own requests explain; then it joins the others with that limit.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::remaining::{Mark, PATIENCE, Remaining};
use super::{Answer, Block};
use crate::wire::allowance::{Allowance, Scope};

/// The most endpoints, and the most shared quotas, that are told apart. Further endpoints count as one.
const MAX_ENDPOINTS: usize = 64;
const OTHER_ENDPOINTS: u64 = 0;

/// How long an unused endpoint is kept, and how long evidence of sharing holds.
pub(super) const MEMORY: Duration = Duration::from_mins(10);

#[derive(Debug, Default)]
pub(super) struct Windows {
    endpoints: Endpoints,
    shared: BTreeMap<u64, Remaining>,
    /// What would be left if all endpoints shared one quota.
    all: Remaining,
    /// Where `all` has no room, an endpoint that may have its own quota finds out by a guess. One
    /// goes at a time, and none after a wrong one.
    guessing: Option<(u64, Block)>,
}

/// In the order of their names. The first takes no allocation, as a credential may be used only once.
#[derive(Debug, Default)]
struct Endpoints(SmallVec<Endpoint, 1>);

#[derive(Debug)]
struct Endpoint {
    name: u64,
    own: Remaining,
    sharing: Sharing,
    /// How many requests to other endpoints were done before the one that set the ceiling.
    others_before: u64,
    /// The latest `remaining`, and how many requests had been sent in all when it came.
    latest: Option<(u64, u64)>,
    /// Set by a refusal that was about this endpoint alone.
    held_until: Option<Instant>,
    last_used: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sharing {
    Unsure,
    /// It has its own quota, or none.
    Apart,
    Shared {
        quota: u64,
        until: Instant,
    },
}

/// A request in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    endpoint: u64,
    own: Mark,
    all: Mark,
    shared: Option<(u64, Mark)>,
    others_before: u64,
    is_guess: bool,
}

impl Endpoints {
    fn place(&self, name: u64) -> Result<usize, usize> {
        self.0.binary_search_by_key(&name, |it| it.name)
    }

    fn get(&self, name: u64) -> Option<&Endpoint> {
        self.0.get(self.place(name).ok()?)
    }

    fn get_mut(&mut self, name: u64) -> Option<&mut Endpoint> {
        self.place(name).ok().map(|place| &mut self.0[place])
    }

    /// Notes a use of the endpoint, which may be its first.
    fn touch(&mut self, name: u64, now: Instant) -> &mut Endpoint {
        let place = self.place(name).unwrap_or_else(|place| {
            self.0.insert(place, Endpoint::new(name, now));
            place
        });
        let it = &mut self.0[place];
        it.last_used = now;
        it
    }
}

impl Endpoint {
    fn new(name: u64, now: Instant) -> Self {
        Self {
            name,
            own: Remaining::default(),
            sharing: Sharing::Unsure,
            others_before: 0,
            latest: None,
            held_until: None,
            last_used: now,
        }
    }

    fn shared_quota(&self, now: Instant) -> Option<u64> {
        match self.sharing {
            Sharing::Shared { quota, until } if until > now => Some(quota),
            _ => None,
        }
    }
}

impl Windows {
    /// Whether forgetting all this would let a request through that should wait.
    pub(super) fn is_holding(&self, now: Instant) -> bool {
        !self.all.is_idle(now)
            || self.endpoints.0.iter().any(|it| it.held_until.is_some_and(|until| until > now))
    }

    /// Starts tracking `endpoint`, and returns the name under which that happens.
    pub(super) fn enrol(&mut self, mut endpoint: u64, now: Instant) -> u64 {
        if self.endpoints.0.len() >= MAX_ENDPOINTS && self.endpoints.get(endpoint).is_none() {
            // While new names keep coming, places would only go to more that are used once.
            let others = self.endpoints.get(OTHER_ENDPOINTS);
            if others.is_none_or(|others| others.last_used + MEMORY <= now) {
                self.endpoints.0.retain(|it| it.last_used + MEMORY > now || !it.own.is_idle(now));
            }
            if self.endpoints.0.len() >= MAX_ENDPOINTS {
                endpoint = OTHER_ENDPOINTS;
            }
        }
        self.endpoints.touch(endpoint, now).name
    }

    /// Whether a request that may go is a guess, or else what blocks it.
    pub(super) fn check(&self, endpoint: u64, now: Instant) -> Result<bool, Block> {
        if let Some(it) = self.endpoints.get(endpoint) {
            if let Some(until) = it.held_until.filter(|until| *until > now) {
                return Err(Block::Until(until));
            }
            let shared = it.shared_quota(now).and_then(|quota| self.shared.get(&quota));
            if let Some(block) = shared.unwrap_or(&it.own).block(now) {
                return Err(block);
            }
            let is_alone = it.own.is_known() && self.all.sent() - it.own.sent() <= it.others_before;
            if shared.is_some() || it.sharing == Sharing::Apart || is_alone || !it.own.has_room(now)
            {
                return Ok(false);
            }
        }
        match self.guessing {
            _ if self.all.has_room(now) => Ok(false),
            Some((_, block @ (Block::Until(until) | Block::Answer(until)))) if until > now => {
                Err(block)
            }
            _ => Ok(true),
        }
    }

    /// Counts a request that goes now.
    pub(super) fn send(&mut self, endpoint: u64, is_guess: bool, now: Instant) -> Ticket {
        let it = self.endpoints.touch(endpoint, now);
        let shared = it.shared_quota(now);
        let shared = shared.and_then(|quota| Some((quota, self.shared.get_mut(&quota)?.send(now))));
        let (own, all) = (it.own.send(now), self.all.send(now));
        if is_guess {
            self.guessing = Some((all.number, Block::Answer(now + PATIENCE)));
        }
        Ticket { endpoint, own, all, shared, others_before: it.others_before, is_guess }
    }

    /// Ends a request, and learns from its answer.
    pub(super) fn finish(&mut self, ticket: &Ticket, answer: Option<&Answer>, now: Instant) {
        let signal = answer.map(|answer| &answer.signal);
        let is_refusal = signal.is_some_and(|signal| signal.is_refusal);
        let until = signal.and_then(|signal| Some(now + signal.wait?));
        let until_for =
            |scope| until.filter(|_| signal.is_some_and(|signal| signal.scope == scope));
        self.guessing.take_if(|(number, _)| *number == ticket.all.number);
        if ticket.is_guess && is_refusal {
            self.guessing = until_for(Scope::Quota).map(|until| (0, Block::Until(until)));
        }
        self.all.finish(ticket.all);
        let Some(it) = self.endpoints.get_mut(ticket.endpoint) else { return };
        it.own.finish(ticket.own);
        it.held_until = it.held_until.max(until_for(Scope::Endpoint));
        let mut shared =
            ticket.shared.and_then(|(quota, mark)| Some((self.shared.get_mut(&quota)?, mark)));
        if let Some((quota_left, mark)) = &mut shared {
            quota_left.finish(*mark);
        }
        match signal.and_then(|signal| signal.allowance) {
            Some(allowance) => {
                self.read(ticket, allowance, is_refusal, until_for(Scope::Quota), now)
            }
            // An error may come from a proxy that knows nothing of the quota.
            None if answer.is_some_and(|answer| answer.is_success) => {
                it.own.forget(ticket.own);
                shared.into_iter().for_each(|(quota_left, mark)| quota_left.forget(mark));
                it.sharing = if it.own.is_known() { it.sharing } else { Sharing::Apart };
            }
            None => {}
        }
    }

    fn read(
        &mut self,
        ticket: &Ticket,
        allowance: Allowance,
        is_refusal: bool,
        until: Option<Instant>,
        now: Instant,
    ) {
        let Some(it) = self.endpoints.get_mut(ticket.endpoint) else { return };
        let (remaining, limit) = (u64::from(allowance.remaining), allowance.limit.map(u64::from));
        let missing = it.own.missing(ticket.own, remaining, limit, is_refusal);
        let others = (self.all.sent() - it.own.sent()).saturating_sub(ticket.others_before);
        // Had they all shared, each request wholly between two readings would have taken a unit.
        let fell_too_little =
            it.latest.replace((remaining, self.all.sent())).is_some_and(|(before, sent)| {
                remaining < before
                    && before - remaining <= ticket.all.done_before.saturating_sub(sent)
            });
        // A loss that our other requests cannot explain is another process's doing.
        if allowance.name.is_some() || (1..=others).contains(&missing) {
            let quota = allowance.name.or(limit).unwrap_or_default();
            it.sharing = Sharing::Shared { quota, until: now + MEMORY };
        } else if fell_too_little && it.shared_quota(now).is_none() {
            it.sharing = Sharing::Apart;
        }
        if it.own.read(ticket.own, remaining) {
            it.others_before = ticket.all.done_before.saturating_sub(ticket.own.done_before);
        }
        it.own.hold(until);
        self.all.read(ticket.all, remaining);
        self.all.hold(until);
        let Some(quota) = it.shared_quota(now) else { return };
        if self.shared.len() >= MAX_ENDPOINTS && !self.shared.contains_key(&quota) {
            self.shared.retain(|_, quota_left| !quota_left.is_idle(now));
            if self.shared.len() >= MAX_ENDPOINTS {
                return;
            }
        }
        let quota_left = self.shared.entry(quota).or_default();
        match ticket.shared {
            Some((counted_in, mark)) if counted_in == quota => {
                quota_left.read(mark, remaining);
            }
            _ => quota_left.lower(remaining.saturating_sub(self.all.rivals(ticket.all))),
        }
        quota_left.hold(until);
    }
}
