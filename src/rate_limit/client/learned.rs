//! What one server has said about one credential's quotas.
//!
//! Few servers say which endpoints share a quota. So each endpoint has a gauge of its own until its
//! readings drop by more than its own requests explain; then it joins the others with that limit.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::gauge::{Block, Gauge, Mark, PATIENCE};
use crate::wire::allowance::{Allowance, Signal};

/// The most endpoints, and the most shared quotas, that are told apart. Further endpoints count as one.
const MAX_ENDPOINTS: usize = 64;
const OTHER_ENDPOINTS: u64 = 0;

/// How long an unused endpoint is kept, and how long evidence of sharing holds.
pub(super) const MEMORY: Duration = Duration::from_mins(10);

/// The pause after a refusal that names no wait.
const BLIND_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Learned {
    endpoints: HashMap<u64, Endpoint>,
    shared: HashMap<u64, Gauge>,
    /// What would be left if all endpoints shared one quota.
    all: Gauge,
    /// Where `all` has no room, an endpoint that may have its own quota finds out by a guess. One
    /// goes at a time, and none after a wrong one.
    guessing: Option<(u64, Block)>,
    pause: Option<Pause>,
    /// A lower bound on the server's Unix time at some instant.
    server_time: Option<(Instant, Duration)>,
}

#[derive(Debug)]
struct Endpoint {
    own: Gauge,
    tie: Tie,
    /// How many requests to other endpoints were done before the one that set the ceiling.
    others_before: u64,
    /// The latest `remaining`, and how many requests had been sent in all when it came.
    latest: Option<(u64, u64)>,
    last_used: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Tie {
    Unsure,
    /// It has its own quota, or none.
    Apart,
    Shared {
        quota: u64,
        until: Instant,
    },
}

/// Stops every endpoint. Then one request goes, and two more for each that is not refused.
#[derive(Debug)]
struct Pause {
    until: Instant,
    credits: u32,
}

/// A request in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    endpoint: u64,
    sent_at: Instant,
    own: Mark,
    all: Mark,
    shared: Option<(u64, Mark)>,
    others_before: u64,
    is_guess: bool,
}

/// What came back for a [`Ticket`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Answer {
    pub(super) signal: Signal,
    pub(super) is_success: bool,
}

impl Endpoint {
    fn new(now: Instant) -> Self {
        Self {
            own: Gauge::default(),
            tie: Tie::Unsure,
            others_before: 0,
            latest: None,
            last_used: now,
        }
    }

    fn shared_quota(&self, now: Instant) -> Option<u64> {
        match self.tie {
            Tie::Shared { quota, until } if until > now => Some(quota),
            _ => None,
        }
    }
}

impl Learned {
    /// Whether forgetting all this would let a request through that should wait.
    pub(super) fn is_holding(&self, now: Instant) -> bool {
        !self.all.is_idle(now) || self.pause.as_ref().is_some_and(|pause| pause.until > now)
    }

    /// The server's time, given the `Date` of a response that has just arrived. `Date` is rounded
    /// down, so an earlier one may prove that more of this second has passed.
    pub(super) fn server_time(&mut self, date: Duration, now: Instant) -> Duration {
        let carried = self.server_time.map(|(then, time)| {
            // Slightly slow, in case our clock runs fast.
            let elapsed = now.saturating_duration_since(then);
            time + elapsed - elapsed / 1000
        });
        let is_in_this_second = |time: &Duration| time.as_secs() == date.as_secs();
        let time = carried.filter(is_in_this_second).unwrap_or(date);
        self.server_time = Some((now, time));
        time
    }

    /// Starts tracking `endpoint`, and returns the name under which that happens.
    pub(super) fn enrol(&mut self, mut endpoint: u64, now: Instant) -> u64 {
        if self.endpoints.len() >= MAX_ENDPOINTS && !self.endpoints.contains_key(&endpoint) {
            // While new names keep coming, places would only go to more that are used once.
            let others = self.endpoints.get(&OTHER_ENDPOINTS);
            if others.is_none_or(|others| others.last_used + MEMORY <= now) {
                self.endpoints.retain(|_, it| it.last_used + MEMORY > now || !it.own.is_idle(now));
            }
            if self.endpoints.len() >= MAX_ENDPOINTS {
                endpoint = OTHER_ENDPOINTS;
            }
        }
        self.endpoints.entry(endpoint).or_insert_with(|| Endpoint::new(now)).last_used = now;
        endpoint
    }

    /// Whether a request that may go is a guess, or else what blocks it.
    pub(super) fn check(&mut self, endpoint: u64, now: Instant) -> Result<bool, Block> {
        self.pause.take_if(|pause| pause.until + PATIENCE <= now);
        match self.pause {
            Some(Pause { until, .. }) if until > now => return Err(Block::Until(until)),
            Some(Pause { until, credits: 0 }) => return Err(Block::Answer(until + PATIENCE)),
            _ => {}
        }
        if let Some(it) = self.endpoints.get(&endpoint) {
            let shared = it.shared_quota(now).and_then(|quota| self.shared.get(&quota));
            if let Some(block) = shared.unwrap_or(&it.own).block(now) {
                return Err(block);
            }
            let is_alone = it.own.is_known() && self.all.sent() - it.own.sent() <= it.others_before;
            if shared.is_some() || it.tie == Tie::Apart || is_alone || !it.own.has_room(now) {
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

    /// Counts a request, if it may go.
    pub(super) fn admit(&mut self, endpoint: u64, now: Instant) -> Result<Ticket, Block> {
        let is_guess = self.check(endpoint, now)?;
        let it = self.endpoints.entry(endpoint).or_insert_with(|| Endpoint::new(now));
        it.last_used = now;
        let shared = it.shared_quota(now);
        let shared = shared.and_then(|quota| Some((quota, self.shared.get_mut(&quota)?.send(now))));
        let (own, all) = (it.own.send(now), self.all.send(now));
        if is_guess {
            self.guessing = Some((all.number, Block::Answer(now + PATIENCE)));
        }
        if let Some(pause) = &mut self.pause {
            pause.credits -= 1;
        }
        Ok(Ticket {
            endpoint,
            sent_at: now,
            own,
            all,
            shared,
            others_before: it.others_before,
            is_guess,
        })
    }

    /// Ends a request, and learns from its answer. No wait is believed beyond `max_wait`.
    pub(super) fn finish(
        &mut self,
        ticket: Ticket,
        answer: Option<Answer>,
        max_wait: Duration,
        now: Instant,
    ) {
        let signal = answer.map(|answer| answer.signal).unwrap_or_default();
        let wait = signal.wait.or(signal.is_refusal.then_some(BLIND_PAUSE));
        let until = wait.map(|wait| now + wait.min(max_wait));
        match (&mut self.pause, until.filter(|_| signal.is_global)) {
            (pause, Some(until)) => {
                let until = pause.as_ref().map_or(until, |pause| pause.until.max(until));
                *pause = Some(Pause { until, credits: 1 });
            }
            (Some(pause), None) if ticket.sent_at >= pause.until => {
                pause.credits = pause.credits.saturating_add(1 + u32::from(!signal.is_refusal));
            }
            _ => {}
        }
        self.guessing.take_if(|(number, _)| *number == ticket.all.number);
        if ticket.is_guess && signal.is_refusal {
            self.guessing = until.map(|until| (0, Block::Until(until)));
        }
        self.all.finish(ticket.all);
        let Some(it) = self.endpoints.get_mut(&ticket.endpoint) else { return };
        it.own.finish(ticket.own);
        let mut shared =
            ticket.shared.and_then(|(quota, mark)| Some((self.shared.get_mut(&quota)?, mark)));
        if let Some((gauge, mark)) = &mut shared {
            gauge.finish(*mark);
        }
        match signal.allowance {
            Some(allowance) => self.read(
                ticket,
                allowance,
                signal.is_refusal,
                until.filter(|_| !signal.is_global),
                now,
            ),
            // An error may come from a proxy that knows nothing of the quota.
            None if answer.is_some_and(|answer| answer.is_success) => {
                it.own.forget(ticket.own);
                shared.into_iter().for_each(|(gauge, mark)| gauge.forget(mark));
                it.tie = if it.own.is_known() { it.tie } else { Tie::Apart };
            }
            None => {}
        }
    }

    fn read(
        &mut self,
        ticket: Ticket,
        allowance: Allowance,
        is_refusal: bool,
        until: Option<Instant>,
        now: Instant,
    ) {
        let Some(it) = self.endpoints.get_mut(&ticket.endpoint) else { return };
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
            it.tie = Tie::Shared { quota, until: now + MEMORY };
        } else if fell_too_little && it.shared_quota(now).is_none() {
            it.tie = Tie::Apart;
        }
        if it.own.read(ticket.own, remaining) {
            it.others_before = ticket.all.done_before.saturating_sub(ticket.own.done_before);
        }
        it.own.hold(until);
        self.all.read(ticket.all, remaining);
        self.all.hold(until);
        let Some(quota) = it.shared_quota(now) else { return };
        if self.shared.len() >= MAX_ENDPOINTS && !self.shared.contains_key(&quota) {
            self.shared.retain(|_, gauge| !gauge.is_idle(now));
            if self.shared.len() >= MAX_ENDPOINTS {
                return;
            }
        }
        let gauge = self.shared.entry(quota).or_default();
        match ticket.shared {
            Some((counted_in, mark)) if counted_in == quota => {
                gauge.read(mark, remaining);
            }
            _ => gauge.lower(remaining.saturating_sub(self.all.rivals(ticket.all))),
        }
        gauge.hold(until);
    }
}
