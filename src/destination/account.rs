//! All that holds one credential's calls to one origin back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::bucket::{self, Bucket};
use super::pace::{self, Pace, Throttle};
use super::recent::{Recent, Use};
use super::remaining::PATIENCE;
use super::windows::{Ticket, Windows};
use super::{Block, DestinationStatus};
use crate::wire::allowance::{BucketLevel, Scope, Signal};

/// The pause of a model or resource after a refusal that names no wait.
const BLIND_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Account {
    /// The partition with the key 0, which is the only one at most servers.
    whole: Partition,
    partitions: Option<Box<Recent<Partition>>>,
    pause: Pause,
    pace: Pace,
    /// The latest quota that was reported: what was left, and of how much.
    reported: Option<(u32, Option<u32>)>,
    /// A lower bound on the server's Unix time at some instant.
    server_time: Option<(Instant, Duration)>,
    pub(crate) waiting: usize,
    answered: Option<Arc<Notify>>,
}

/// The quotas of one model or resource, or of the whole account if the server tells none apart.
#[derive(Debug, Default)]
struct Partition {
    windows: Windows,
    buckets: Vec<(usize, Bucket)>,
    pause: Pause,
    sent: u64,
    in_flight: u32,
}

/// Stops all requests. Then one goes, and two more for each that is not refused.
#[derive(Debug, Default)]
struct Pause(Option<(Instant, u32)>);

/// Which of an account's quotas a request counts in. Both are hashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub(crate) partition: u64,
    pub(crate) endpoint: u64,
}

/// Why a call cannot go yet, and whom else that concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blocked {
    Lane(Block),
    Account(Block),
}

/// An attempt in flight.
#[derive(Debug)]
pub(crate) struct Permit {
    partition: u64,
    ticket: Ticket,
    /// Its place among the partition's requests.
    number: u64,
    in_pace: pace::Sent,
}

/// What came back for a [`Permit`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Answer {
    pub(crate) signal: Signal,
    pub(crate) is_success: bool,
    /// Set if the response has shown that the request belongs to another partition.
    pub(crate) lane: Option<Lane>,
}

impl Answer {
    /// A success that says nothing about any quota.
    pub(crate) const ROUTINE: Self = Self { signal: Signal::NONE, is_success: true, lane: None };
}

impl Account {
    #[inline]
    fn partition(&mut self, key: u64, now: Instant) -> &mut Partition {
        if key == 0 {
            return &mut self.whole;
        }
        let partitions = self.partitions.get_or_insert_default();
        partitions.get_or_insert(key, Partition::default, |partition| partition.usage(now))
    }

    /// Tells the waiting calls that an attempt has ended.
    pub(crate) fn answered(&mut self) -> Arc<Notify> {
        self.answered.get_or_insert_default().clone()
    }

    /// Starts tracking `lane`, and returns the name under which that happens.
    pub(crate) fn enrol(&mut self, lane: Lane, now: Instant) -> Lane {
        Lane {
            endpoint: self.partition(lane.partition, now).windows.enrol(lane.endpoint, now),
            ..lane
        }
    }

    /// Whether a request may go. No bucket holds it for longer than `max_wait`.
    pub(crate) fn check(
        &mut self,
        lane: Lane,
        max_wait: Duration,
        now: Instant,
    ) -> Result<(), Blocked> {
        self.partition(lane.partition, now)
            .check(lane.endpoint, max_wait, now)
            .map_err(Blocked::Lane)?;
        self.block(now).map_or(Ok(()), |block| Err(Blocked::Account(block)))
    }

    fn block(&mut self, now: Instant) -> Option<Block> {
        self.pause.block(now).or_else(|| self.pace.block(now))
    }

    /// Counts a request as sent, if it may go.
    pub(crate) fn admit(&mut self, lane: Lane, max_wait: Duration, now: Instant) -> Option<Permit> {
        if self.block(now).is_some() {
            return None;
        }
        let partition = self.partition(lane.partition, now);
        let endpoint = partition.windows.enrol(lane.endpoint, now);
        let is_guess = partition.check(endpoint, max_wait, now).ok()?;
        let (ticket, in_buckets) = partition.send(endpoint, is_guess, now);
        self.pause.send();
        Some(Permit {
            partition: lane.partition,
            ticket,
            number: in_buckets.number,
            in_pace: self.pace.send(now),
        })
    }

    /// Ends an attempt, and learns from its answer, whose wait must have been capped.
    pub(crate) fn finish(
        &mut self,
        permit: &Permit,
        answer: Option<&Answer>,
        now: Instant,
    ) -> Option<Throttle> {
        let moved = answer.and_then(|answer| answer.lane);
        let partition = self.partition(permit.partition, now);
        partition.finish(
            &permit.ticket,
            bucket::Sent { number: permit.number, at: permit.in_pace.at },
            answer.filter(|_| moved.is_none()),
            now,
        );
        if let Some(lane) = moved {
            let lane = self.enrol(lane, now);
            let partition = self.partition(lane.partition, now);
            let (ticket, sent) = partition.send(lane.endpoint, false, now);
            partition.finish(&ticket, sent, answer, now);
        }
        if let (1.., Some(answered)) = (self.waiting, &self.answered) {
            answered.notify_waiters();
        }
        let signal = answer.map(|answer| &answer.signal);
        let wait = signal.filter(|signal| signal.scope == Scope::Account).and_then(|is| is.wait);
        self.pause.finish(permit.in_pace.at, wait, signal, now);
        self.reported = signal.and_then(tightest).or(self.reported);
        self.pace.finish(permit.in_pace, signal.map_or(pace::Ending::Lost, ending), now)
    }

    pub(super) fn pause_until(&mut self, until: Instant) {
        self.pause.extend(until);
    }

    /// The server's time, given the `Date` of a response that has just arrived. `Date` is rounded
    /// down, so an earlier one may prove that more of this second has passed.
    pub(crate) fn server_time(&mut self, date: Option<Duration>, now: Instant) -> Option<Duration> {
        let carried = self.server_time.map(|(then, time)| {
            // Slightly slow, in case our clock runs fast.
            let elapsed = now.saturating_duration_since(then);
            time + elapsed - elapsed / 1000
        });
        let Some(date) = date else { return carried };
        let time = carried.filter(|time| time.as_secs() == date.as_secs()).unwrap_or(date);
        self.server_time = Some((now, time));
        Some(time)
    }

    pub(super) fn usage(&self, now: Instant) -> Use {
        let own = match () {
            () if self.waiting > 0 => Use::Active,
            () if self.pause.is_holding(now) || self.pace.rate(now).is_some() => Use::Holding,
            () => Use::Idle,
        };
        let others = self.partitions.iter().flat_map(|partitions| partitions.values());
        others.map(|partition| partition.usage(now)).fold(own.max(self.whole.usage(now)), Use::max)
    }

    pub(super) fn status(&self, origin: &str, is_down: bool, now: Instant) -> DestinationStatus {
        DestinationStatus {
            origin: origin.into(),
            limit: self.reported.and_then(|(_, limit)| limit).map(u64::from),
            remaining: self.reported.map(|(remaining, _)| remaining.into()),
            rate: self.pace.rate(now),
            max_in_flight: self.pace.max_in_flight(now),
            in_flight: self.pace.in_flight(),
            waiting: self.waiting,
            is_down,
        }
    }
}

/// What is left of the quota that is nearest to being used up, and its size.
fn tightest(signal: &Signal) -> Option<(u32, Option<u32>)> {
    let share =
        |bucket: &&BucketLevel| (u64::from(bucket.remaining) << 32) / u64::from(bucket.capacity);
    let bucket = || signal.buckets.iter().flatten().min_by_key(share);
    let window = signal.allowance.map(|allowance| (allowance.remaining, allowance.limit));
    window.or_else(|| bucket().map(|bucket| (bucket.remaining, Some(bucket.capacity))))
}

/// Only a refusal that the reported quotas cannot prevent next time tells of a pace to be found.
fn ending(signal: &Signal) -> pace::Ending {
    let has_reset = signal.allowance.is_some_and(|allowance| allowance.reset.is_some());
    match signal.scope {
        _ if signal.is_overload => pace::Ending::Overloaded,
        _ if !signal.is_refusal => pace::Ending::Served,
        Scope::Account => pace::Ending::Refused(signal.wait),
        Scope::Quota if !has_reset => pace::Ending::Refused(signal.wait),
        Scope::Quota | Scope::Endpoint | Scope::Partition => pace::Ending::OverQuota,
    }
}

impl Partition {
    /// Whether a request that may go is a guess, or else what blocks it.
    fn check(&mut self, endpoint: u64, max_wait: Duration, now: Instant) -> Result<bool, Block> {
        let mut buckets = self.buckets.iter().filter_map(|(_, bucket)| bucket.block(max_wait, now));
        match self.pause.block(now).or_else(|| buckets.next()) {
            // With nothing in flight, no answer can come.
            Some(Block::Answer(until)) if self.in_flight == 0 => Err(Block::Until(until)),
            Some(block) => Err(block),
            None => self.windows.check(endpoint, now),
        }
    }

    fn send(&mut self, endpoint: u64, is_guess: bool, now: Instant) -> (Ticket, bucket::Sent) {
        (self.sent, self.in_flight) = (self.sent + 1, self.in_flight + 1);
        self.pause.send();
        self.buckets.iter_mut().for_each(|(_, bucket)| bucket.send(now));
        (self.windows.send(endpoint, is_guess, now), bucket::Sent { number: self.sent, at: now })
    }

    fn finish(
        &mut self,
        ticket: &Ticket,
        sent: bucket::Sent,
        answer: Option<&Answer>,
        now: Instant,
    ) {
        self.in_flight -= 1;
        self.windows.finish(ticket, answer, now);
        let signal = answer.map(|answer| &answer.signal);
        let refusal = signal.filter(|signal| signal.scope == Scope::Partition);
        self.pause.finish(sent.at, refusal.map(|is| is.wait.unwrap_or(BLIND_PAUSE)), signal, now);
        let Some(answer) = answer else { return };
        let later = self.sent - sent.number;
        for (kind, &reported) in answer.signal.buckets.iter().enumerate() {
            let known = self.buckets.iter().position(|(known, _)| *known == kind);
            match (reported, known) {
                (Some(level), Some(place)) => self.buckets[place].1.read(level, sent, later, now),
                (Some(level), None) => {
                    self.buckets.push((kind, Bucket::new(level, sent, later, now)))
                }
                (None, _) => {}
            }
        }
    }

    fn usage(&self, now: Instant) -> Use {
        let is_refilling = || self.buckets.iter().any(|(_, bucket)| !bucket.is_full(now));
        match () {
            () if self.in_flight > 0 => Use::Active,
            () if self.pause.is_holding(now) || self.windows.is_holding(now) || is_refilling() => {
                Use::Holding
            }
            () => Use::Idle,
        }
    }
}

impl Pause {
    fn is_holding(&self, now: Instant) -> bool {
        self.0.is_some_and(|(until, _)| until > now)
    }

    fn block(&mut self, now: Instant) -> Option<Block> {
        self.0.take_if(|(until, _)| *until + PATIENCE <= now);
        match self.0? {
            (until, _) if until > now => Some(Block::Until(until)),
            (until, 0) => Some(Block::Answer(until + PATIENCE)),
            _ => None,
        }
    }

    fn send(&mut self) {
        if let Some((_, credits)) = &mut self.0 {
            *credits = credits.saturating_sub(1);
        }
    }

    fn extend(&mut self, until: Instant) {
        self.0 = Some((self.0.map_or(until, |(earlier, _)| earlier.max(until)), 1));
    }

    fn finish(
        &mut self,
        sent_at: Instant,
        wait: Option<Duration>,
        signal: Option<&Signal>,
        now: Instant,
    ) {
        match (wait, &mut self.0) {
            (Some(wait), _) => self.extend(now + wait),
            (None, Some((until, credits))) if sent_at >= *until => {
                let is_refusal = signal.is_some_and(|signal| signal.is_refusal);
                *credits = credits.saturating_add(1 + u32::from(!is_refusal));
            }
            _ => {}
        }
    }
}
