//! What is left of one quota, as far as a client can know.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use super::Block;

/// A refusal comes quickly, so a request that is unanswered for this long counts as admitted.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// Counts requests as spent from the moment that they are sent.
#[derive(Debug, Default)]
pub(super) struct Remaining {
    sent: u64,
    done: u64,
    /// Requests up to this number count as done, answered or not.
    written_off: u64,
    /// `sent` may safely rise to this.
    ceiling: Option<u64>,
    /// The number of the newest request whose answer had a reading.
    newest: u64,
    last_sent: Option<Instant>,
    empty_until: Option<Instant>,
}

/// A request's place among those that count in a quota.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    pub(super) number: u64,
    /// How many were done when it was sent. All others may have reached the server after it.
    pub(super) done_before: u64,
    ceiling: Option<NonZeroU64>,
}

impl Remaining {
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn is_idle(&self, now: Instant) -> bool {
        self.done == self.sent && self.empty_until.is_none_or(|until| until <= now)
    }

    pub(super) fn is_known(&self) -> bool {
        self.ceiling.is_some()
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        self.ceiling.is_none_or(|ceiling| ceiling > self.sent)
            && self.empty_until.is_none_or(|until| until <= now)
    }

    /// With no room and no reset to wait for, one request at a time goes to find out more.
    pub(super) fn block(&self, now: Instant) -> Option<Block> {
        if let Some(until) = self.empty_until.filter(|until| *until > now) {
            return Some(Block::Until(until));
        }
        self.awaited(now).filter(|_| !self.has_room(now)).map(Block::Answer)
    }

    /// Until when the requests in flight are worth waiting for.
    fn awaited(&self, now: Instant) -> Option<Instant> {
        Some(self.last_sent? + PATIENCE).filter(|until| self.done < self.sent && *until > now)
    }

    pub(super) fn send(&mut self, now: Instant) -> Mark {
        if self.awaited(now).is_none() {
            (self.done, self.written_off) = (self.sent, self.sent);
        }
        self.sent += 1;
        self.last_sent = Some(now);
        Mark {
            number: self.sent,
            done_before: self.done,
            ceiling: self.ceiling.and_then(NonZeroU64::new),
        }
    }

    pub(super) fn finish(&mut self, mark: Mark) {
        self.done += u64::from(mark.number > self.written_off);
    }

    /// How many requests may have reached the server after the marked one.
    pub(super) fn rivals(&self, mark: Mark) -> u64 {
        self.sent.saturating_sub(mark.done_before + 1)
    }

    /// How many units went to requests that were not counted here, if `remaining` of `limit` were
    /// left after the marked one. A refusal shows that there was not even one for that request.
    pub(super) fn missing(
        &self,
        mark: Mark,
        remaining: u64,
        limit: Option<u64>,
        is_refusal: bool,
    ) -> u64 {
        let most = (remaining + self.sent).saturating_sub(u64::from(is_refusal && remaining == 0));
        mark.ceiling.map(u64::from).or(limit).map_or(0, |expected| expected.saturating_sub(most))
    }

    /// Takes the answer that `remaining` were left after the marked request. Returns whether the
    /// ceiling now rests on that answer.
    pub(super) fn read(&mut self, mark: Mark, remaining: u64) -> bool {
        let (least, most) = (remaining + mark.done_before + 1, remaining + self.sent);
        if mark.number < self.newest {
            self.ceiling = self.ceiling.map(|ceiling| ceiling.min(most));
            return false;
        }
        self.newest = mark.number;
        let still_holds = self.ceiling.is_some_and(|ceiling| least < ceiling && ceiling <= most);
        if !still_holds {
            self.ceiling = Some(least);
        }
        !still_holds
    }

    /// Takes the answer to a request that it did not count: at least `room` is left.
    pub(super) fn lower(&mut self, room: u64) {
        self.ceiling = Some(self.ceiling.unwrap_or(u64::MAX).min(self.sent + room));
    }

    pub(super) fn hold(&mut self, until: Option<Instant>) {
        self.empty_until = self.empty_until.max(until);
    }

    /// The server has stopped reporting the quota.
    pub(super) fn forget(&mut self, mark: Mark) {
        if mark.number > self.newest {
            self.ceiling = None;
        }
    }
}
