//! Finds the pace of a server that does not report its limit, from its refusals alone.
//!
//! Nothing is held back until refusals cluster. From then on it works like TCP's congestion control:
//! a cluster cuts the [`Rate`] to just under what the server admitted since the last cut, and successes
//! raise it again. If the refusals went to the calls that had the most others in flight, the
//! [`Concurrency`] is limited instead. `benches/pacing.rs` shows what a change to a constant does.

mod concurrency;
mod rate;

use std::time::{Duration, Instant};

use self::concurrency::Concurrency;
use self::rate::{Rate, Sample};
use super::Block;
use super::remaining::PATIENCE;

/// Refusals are a cluster once they exceed a share of the attempts by so many.
#[derive(Clone, Copy)]
struct Cluster {
    share: f64,
    excess: f64,
}

/// While the limit is unknown it takes many, so that random errors do not pass for one, and a newcomer
/// is not stopped by the few refusals that other processes always cause.
const SEARCHING: Cluster = Cluster { share: 0.2, excess: 4.5 };
const CORRECTING: Cluster = Cluster { share: 0.03, excess: 2.0 };
const ANY_REFUSAL: Cluster = Cluster { share: 0.0, excess: 1.0 };

/// Timers fire a millisecond or so late, and the calls that follow may make that up.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// A pace that has held no call back for so long is forgotten.
const MEMORY: Duration = Duration::from_mins(2);

/// How long refusals are taken for random errors before that is tested again.
const NOISE_TRIAL: Duration = Duration::from_secs(10);

/// A server that serves nothing for so long is not limiting us but failing. A rate limit's window may
/// well last a minute.
const LONGEST_OVERLOAD: Duration = Duration::from_secs(15);
const LONGEST_WINDOW: Duration = Duration::from_mins(2);

/// Random errors come in shorter runs.
const SHORTEST_SHUT_OUT: Duration = Duration::from_secs(4);

/// A longer wait that a server names is exact enough to need no pace beside it.
const LONGEST_ROUNDED_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Pace {
    sent: u64,
    served: u64,
    in_flight: u32,
    /// How many others the latest attempts had in flight, on average.
    usual_load: f64,
    /// The mean time to serve a request, in seconds.
    latency: f64,
    served_at: Option<Instant>,
    /// The first and the latest of the refusals since then.
    refusals: Option<(Instant, Instant)>,
    /// Until when its 503s are taken for a window's refusals, because a long run of them has just ended.
    has_windows_until: Option<Instant>,
    /// When the latest wait that the server named ends.
    paused_until: Option<Instant>,
    span: Option<Span>,
    limit: Option<Box<Restraint>>,
    /// A share of refusals that slowing down has not lessened, and until when that is believed.
    noise: Option<(f64, Instant)>,
}

/// The attempts since the latest cut.
#[derive(Debug)]
struct Span {
    start: Instant,
    /// How many attempts were sent before it.
    before: u64,
    served: u64,
    refused: u64,
    /// By how much the latest refusals exceed their allowed share (a CUSUM).
    excess: f64,
    last_refused: u64,
    /// If each of them had more others in flight than usual, the fewest.
    crowded_at: Option<u32>,
}

/// What holds calls back, once refusals have clustered.
#[derive(Debug)]
struct Restraint {
    rate: Rate,
    next_at: Instant,
    /// Whether the rate has delayed a call since the last one went.
    is_binding: bool,
    needed_at: Instant,
    /// The number at once, and the rate to go back to if that turns out not to be the limit.
    concurrency: Option<(Concurrency, f64)>,
    /// The latest cut has shown that it is not.
    rules_out_concurrency: bool,
    /// When the server last began to admit nothing, and how many it had served by then.
    shut_out: Option<(Instant, u64)>,
    /// Whether it has served a later attempt, and the highest rate that has been cut since.
    is_open: bool,
    peak: Option<f64>,
}

/// An attempt in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    number: u64,
    pub(super) at: Instant,
    /// How many others were in flight, and whether that was more than usual.
    load: u32,
    is_crowded: bool,
    was_delayed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Served,
    /// A 429, with the wait that it names.
    Refused(Option<Duration>),
    /// A 503.
    Overloaded,
    /// Refused by a quota that the server reports.
    OverQuota,
    /// No answer.
    Lost,
}

/// A refusal that pacing will keep from recurring, so that its retry adds no load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Throttle {
    /// The pace is known and the server is serving, so the retry needs no backoff of its own.
    pub(crate) is_paced: bool,
    /// The refusal is a rate limit's, by a server that has served us lately.
    pub(crate) is_rate_limit: bool,
    /// How many attempts the server has served so far.
    pub(crate) served: u64,
}

fn seconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64()
}

impl Pace {
    fn current(&self, now: Instant) -> Option<&Restraint> {
        self.limit.as_deref().filter(|limit| now < limit.needed_at + MEMORY)
    }

    pub(super) fn rate(&self, now: Instant) -> Option<f64> {
        self.current(now).map(|limit| limit.rate.per_second)
    }

    pub(super) fn max_in_flight(&self, now: Instant) -> Option<u32> {
        Some(self.current(now)?.concurrency.as_ref()?.0.max())
    }

    pub(super) fn in_flight(&self) -> u32 {
        self.in_flight
    }

    #[inline]
    pub(super) fn block(&mut self, now: Instant) -> Option<Block> {
        self.limit.take_if(|limit| limit.needed_at + MEMORY <= now);
        let limit = self.limit.as_mut()?;
        // Calls that hang must not stop all others.
        let patience = limit.next_at + PATIENCE + Duration::from_secs_f64(4.0 * self.latency);
        let is_full = limit.concurrency.as_ref().is_some_and(|(it, _)| self.in_flight >= it.max());
        if is_full && now < patience {
            limit.needed_at = now;
            return Some(Block::Answer(patience));
        }
        (now < limit.next_at).then(|| {
            (limit.is_binding, limit.needed_at) = (true, now);
            // An answer may raise the rate.
            let block = if self.in_flight > 0 { Block::Answer } else { Block::Until };
            block(limit.next_at)
        })
    }

    #[inline]
    pub(super) fn send(&mut self, now: Instant) -> Sent {
        let mut was_delayed = false;
        if let Some(limit) = &mut self.limit {
            let earliest = now.checked_sub(TIMER_SLACK).unwrap_or(now);
            limit.next_at = limit.next_at.max(earliest) + limit.rate.interval();
            was_delayed = limit.is_binding;
            limit.is_binding &= limit.next_at <= now;
        } else if self.span.as_ref().is_none_or(|it| seconds(it.start, now) > 2.0 * self.round()) {
            // Only the latest attempts tell what the server admits.
            let new = Span::new(now, self.sent);
            let Span { excess, last_refused, .. } = *self.span.as_ref().unwrap_or(&new);
            self.span = Some(Span { excess, last_refused, ..new });
        }
        let load = self.in_flight;
        let is_crowded = f64::from(load) > self.usual_load * 1.01 + 0.3;
        self.usual_load += (f64::from(load) - self.usual_load) / 8.0;
        (self.sent, self.in_flight) = (self.sent + 1, load + 1);
        Sent { number: self.sent, at: now, load, is_crowded, was_delayed }
    }

    /// The least time in which a rate shows, in seconds.
    fn round(&self) -> f64 {
        self.latency.max(1.0)
    }

    pub(super) fn finish(&mut self, sent: Sent, ending: Ending, now: Instant) -> Option<Throttle> {
        self.in_flight -= 1;
        let has_windows = self.has_windows_until.is_some_and(|until| now < until);
        let ending = if has_windows && ending == Ending::Overloaded {
            Ending::Refused(None)
        } else {
            ending
        };
        let patience = match ending {
            Ending::Lost => return None,
            Ending::Served => {
                self.serve(sent, now);
                return None;
            }
            Ending::Overloaded => LONGEST_OVERLOAD,
            Ending::Refused(_) | Ending::OverQuota => LONGEST_WINDOW,
        };
        let recent = self.refusals.filter(|(_, latest)| now < *latest + LONGEST_WINDOW);
        let (since, _) = *self.refusals.insert((recent.map_or(now, |(first, _)| first), now));
        if since + patience <= now {
            self.limit = None;
            return None;
        }
        match ending {
            Ending::Refused(Some(wait)) => self.pause(sent, wait, now),
            Ending::OverQuota => {}
            _ => self.refuse(sent, ending == Ending::Overloaded, now),
        }
        let idle = self.served_at.map_or(f64::INFINITY, |at| seconds(at, now));
        let usual_gap = |limit: &Restraint| self.latency.max(1.0 / limit.rate.per_second).max(0.25);
        self.noise.is_none_or(|(_, until)| until <= now).then(|| Throttle {
            is_paced: self.limit.as_ref().is_some_and(|limit| idle <= 4.0 * usual_gap(limit)),
            is_rate_limit: ending != Ending::Overloaded && idle < LONGEST_WINDOW.as_secs_f64(),
            served: self.served,
        })
    }

    #[inline]
    fn serve(&mut self, sent: Sent, now: Instant) {
        self.served += 1;
        self.latency += (seconds(sent.at, now) - self.latency) / self.served.min(16) as f64;
        self.served_at = Some(now);
        if let Some((first, latest)) = self.refusals.take() {
            let least = if self.has_windows_until > Some(now) {
                SHORTEST_SHUT_OUT
            } else {
                LONGEST_OVERLOAD
            };
            if latest - first >= least && now - first < LONGEST_WINDOW {
                self.has_windows_until = Some(now + LONGEST_WINDOW);
            }
        }
        let round = self.round();
        let Some(span) = self.span.as_mut().filter(|span| span.has(sent)) else {
            return self.limit.iter_mut().for_each(|limit| limit.rate.count_earlier(round));
        };
        span.served += 1;
        let Some(limit) = &mut self.limit else { return };
        limit.is_open = true;
        let earlier = limit.rate.interval();
        match &mut limit.concurrency {
            Some((concurrency, _)) => {
                concurrency.raise(sent.load);
                // The rate now only keeps calls from going all at once.
                let enough = 4.0 * f64::from(concurrency.max()) / self.latency;
                limit.rate.hurry(enough, sent.was_delayed, self.latency);
            }
            None => limit.rate.raise(sent.was_delayed, self.latency),
        }
        let gained = earlier.saturating_sub(limit.rate.interval());
        limit.next_at = limit.next_at.checked_sub(gained).unwrap_or(limit.next_at);
    }

    /// A refusal with a wait stops every call, which costs too much to wait for a cluster.
    fn pause(&mut self, sent: Sent, wait: Duration, now: Instant) {
        if wait > LONGEST_ROUNDED_WAIT {
            return;
        }
        let earlier = self.paused_until.replace(now + wait);
        let is_repeated = earlier.is_some_and(|end| end <= sent.at && sent.at < end + wait * 10);
        let Some(span) = self.span.as_mut().filter(|span| span.has(sent)) else { return };
        if is_repeated || self.limit.is_some() {
            span.refused += 1;
            self.cut(sent, wait, false, now);
        }
    }

    fn refuse(&mut self, sent: Sent, may_be_error: bool, now: Instant) {
        let Some(span) = self.span.as_mut().filter(|span| span.has(sent)) else { return };
        span.refused += 1;
        let cluster = match (self.limit.as_deref_mut(), self.noise) {
            (None, _) => SEARCHING,
            (_, Some((_, until))) if until <= now => ANY_REFUSAL,
            (_, Some((share, _))) => Cluster { share, excess: 2.0 * SEARCHING.excess },
            (Some(limit), _) if limit.rate.is_shut_out() && span.served == 0 => ANY_REFUSAL,
            (Some(Restraint { concurrency: Some((concurrency, _)), .. }), _) => {
                if concurrency.explains(sent.number, sent.load, self.sent) {
                    return;
                }
                ANY_REFUSAL
            }
            (Some(limit), _) if limit.rate.is_searching() => SEARCHING,
            (Some(limit), _) => {
                // With many in flight a cut is slow to mend, so chance must cause fewer.
                let in_flight = limit.rate.per_second * self.latency.max(0.1);
                let errors = limit.rate.errors;
                Cluster {
                    share: CORRECTING.share + 1.5 * errors,
                    excess: CORRECTING.excess + in_flight / 100.0 + 50.0 * errors,
                }
            }
        };
        if span.completes(cluster, sent) {
            self.cut(sent, Duration::ZERO, may_be_error, now);
            let rate = self.limit.as_mut().filter(|_| may_be_error).map(|limit| &mut limit.rate);
            self.noise = rate.and_then(Rate::suspect_noise).map(|share| (share, now + NOISE_TRIAL));
        }
    }

    /// Slows down after a cluster that ended with `last`. Only later attempts count from here on.
    fn cut(&mut self, last: Sent, pause: Duration, may_be_errors: bool, now: Instant) {
        let Some(span) = self.span.replace(Span::new(now + pause, self.sent)) else { return };
        let attempts = (last.number - span.before) as f64;
        let refused = (span.refused as f64).min(attempts);
        let sample = Sample {
            attempts,
            refused,
            seconds: seconds(span.start, last.at),
            pause,
            may_be_errors,
        };
        let (noise, round) = (self.noise.take(), self.round());
        let Some(limit) = &mut self.limit else {
            let rate = Rate::first(sample, span.served as f64, round);
            self.limit = Some(Box::new(Restraint::new(rate, now)));
            return;
        };
        if let Some((_, until)) = noise {
            limit.rate.end_noise_trial(sample, now < until);
            limit.rules_out_concurrency = true;
        }
        if limit.is_open {
            limit.peak = Some(limit.peak.unwrap_or(0.0).max(limit.rate.per_second));
        }
        match (limit.concurrency.take(), span.crowded_at) {
            (None, Some(load)) if span.served > 0 && !limit.rules_out_concurrency => {
                limit.concurrency =
                    Some((Concurrency::new(load, self.sent), limit.rate.per_second));
            }
            (concurrency, _) => {
                let was_concurrency = concurrency.is_some();
                limit.rate.per_second = concurrency.map_or(limit.rate.per_second, |(_, rate)| rate);
                limit.rate.cut(sample);
                limit.rules_out_concurrency = was_concurrency || limit.rate.is_shut_out();
                limit.note_shut_out(self.served, may_be_errors, now);
            }
        }
        (limit.next_at, limit.needed_at) = (limit.next_at.max(now + limit.rate.interval()), now);
    }
}

impl Span {
    fn new(start: Instant, before: u64) -> Self {
        let (served, refused, excess, crowded_at) = (0, 0, 0.0, None);
        Self { start, before, served, refused, excess, last_refused: before, crowded_at }
    }

    fn has(&self, sent: Sent) -> bool {
        sent.number > self.before
    }

    /// Whether this refusal completes a cluster. It counts the attempts that were sent between the
    /// refusals, and not those that were served, as refusals often come back sooner.
    fn completes(&mut self, cluster: Cluster, refused: Sent) -> bool {
        let attempts = refused.number.saturating_sub(self.last_refused) as f64;
        let earlier = (self.excess - cluster.share * attempts).max(0.0);
        let fewest = if earlier > 0.0 { self.crowded_at } else { Some(refused.load) };
        self.crowded_at = fewest.filter(|_| refused.is_crowded).map(|load| load.min(refused.load));
        (self.excess, self.last_refused) = (earlier + 1.0, self.last_refused.max(refused.number));
        self.excess >= cluster.excess
    }
}

impl Restraint {
    fn new(rate: Rate, now: Instant) -> Self {
        Self {
            next_at: now + rate.interval(),
            rate,
            is_binding: false,
            needed_at: now,
            concurrency: None,
            rules_out_concurrency: false,
            shut_out: None,
            is_open: true,
            peak: None,
        }
    }

    /// A server that shuts us out again and again has windows, and only a whole one shows its rate.
    fn note_shut_out(&mut self, served: u64, may_be_errors: bool, now: Instant) {
        if !(self.rate.is_shut_out() && std::mem::take(&mut self.is_open)) {
            return;
        }
        let shortest = if may_be_errors { SHORTEST_SHUT_OUT } else { Duration::from_millis(500) };
        let windows = shortest..LONGEST_WINDOW;
        let (earlier, peak) = (self.shut_out.replace((now, served)), self.peak.take());
        if let Some((at, before)) = earlier.filter(|(at, _)| windows.contains(&(now - *at))) {
            // The limit lies between what was admitted and what was too much.
            let admitted = (served - before) as f64 / seconds(at, now);
            self.rate
                .return_to(admitted.midpoint(peak.unwrap_or(0.0).clamp(admitted, 1.5 * admitted)));
        }
    }
}
