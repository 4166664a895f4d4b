//! The life of an idempotency record, as a pure transition. Times are microseconds on the store's clock.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::{Change, Claim, Id, Progress, Record, Saved};
use crate::clock::FOREVER;

/// What a store keeps for one key, apart from its response: the rules that a store applies.
///
/// A state that is not [live](Self::is_live) counts as absent, and can be deleted.
///
/// ```
/// # use std::time::Duration;
/// use tower_steady::store::{Change, Claim, Id, Key, Progress, RecordState};
///
/// # let (key, second) = (Key { caller: Id(1), id: Id(2) }, Duration::from_secs(1));
/// # let mut claim = Claim::new(key, Id(3), 4, second, second);
/// # claim.committed = false;
/// let claimed = RecordState::new(&claim, 0);
/// let committed = claimed.update(&claim, &Change::Commit, 0).unwrap();
///
/// // The owner dies, and its lease of a second lapses.
/// assert!(!claimed.is_live(1_000_000));
/// assert_eq!(committed.record(None, 1_000_000).progress, Progress::Unknown);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordState {
    pub(super) phase: Phase,
    pub(super) token: u64,
    pub(super) fingerprint: Id,
    pub(super) lease_ends: u64,
    pub(super) expires: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Its request has had no effect yet, so the key is free once the lease lapses.
    Leased = 0,
    /// Its request may have had its effect, so the outcome is unknown once the lease lapses.
    Committed = 1,
    Done = 2,
}

const VERSION: u8 = 2;

/// A duration as the stores count it.
pub(super) fn micros(duration: Duration) -> u64 {
    duration.min(FOREVER).as_micros() as u64
}

impl RecordState {
    #[cfg(feature = "sqlite")]
    pub(super) const EXPIRED: Self =
        Self { phase: Phase::Leased, token: 0, fingerprint: Id(0), lease_ends: 0, expires: 0 };

    /// The state of a free key that `claim` has just taken.
    #[inline]
    pub fn new(claim: &Claim, now: u64) -> Self {
        let phase = if claim.committed { Phase::Committed } else { Phase::Leased };
        Self::held(claim.fingerprint, claim, phase, now + micros(claim.lease))
    }

    #[inline]
    fn held(fingerprint: Id, claim: &Claim, phase: Phase, lease_ends: u64) -> Self {
        let expires = lease_ends + if phase == Phase::Leased { 0 } else { micros(claim.ttl) };
        Self { phase, token: claim.token, fingerprint, lease_ends, expires }
    }

    /// The state after `change`, or `None` if [`Store::update`](super::Store::update) must refuse it.
    ///
    /// Store the response of a [`Change::Finish`] only if the state was not [done](Self::is_done).
    #[inline]
    pub fn update(&self, claim: &Claim, change: &Change, now: u64) -> Option<Self> {
        if !self.is_live(now) || self.token != claim.token {
            return None;
        }
        let (phase, lease_ends) = match (self.phase, change) {
            (Phase::Done, Change::Finish(_)) => return Some(*self),
            (Phase::Done, _) => return None,
            (phase, Change::Renew) => (phase, now + micros(claim.lease)),
            (_, Change::Commit) => (Phase::Committed, now + micros(claim.lease)),
            (_, Change::Finish(_)) => (Phase::Done, now),
            (phase, Change::Abandon) => (phase, now),
            (_, Change::Release) => (Phase::Leased, now),
        };
        Some(Self::held(self.fingerprint, claim, phase, lease_ends))
    }

    /// Whether this state still holds its key.
    #[inline]
    pub fn is_live(&self, now: u64) -> bool {
        self.expires > now
    }

    /// Whether the request has finished. From then on neither the state nor its response changes.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// Whether `claim` made this state and still has its lease, so that repeating it succeeds.
    #[inline]
    pub fn is_held_by(&self, claim: &Claim, now: u64) -> bool {
        self.token == claim.token && self.is_running(now)
    }

    #[inline]
    pub(super) fn is_running(&self, now: u64) -> bool {
        !self.is_done() && self.lease_ends > now
    }

    /// The time at which it stops being [live](Self::is_live).
    #[inline]
    pub fn expires(&self) -> u64 {
        self.expires
    }

    /// What others are told of this state, given the response that is stored with it.
    #[inline]
    pub fn record(&self, response: Option<Saved>, now: u64) -> Record {
        let progress = match self.phase {
            Phase::Done => Progress::Done(response),
            _ if self.is_running(now) => Progress::Running,
            _ => Progress::Unknown,
        };
        Record { fingerprint: self.fingerprint, progress }
    }

    /// The stored form: a version byte, the phase, and then, big-endian, the token, the
    /// fingerprint, the end of the lease and the expiry.
    pub fn to_bytes(&self) -> [u8; 42] {
        let mut bytes = [0; 42];
        let mut rest = &mut bytes[..];
        rest.put_slice(&[VERSION, self.phase as u8]);
        rest.put_u64(self.token);
        rest.put_u128(self.fingerprint.0);
        rest.put_u64(self.lease_ends);
        rest.put_u64(self.expires);
        bytes
    }

    /// Reads [`to_bytes`](Self::to_bytes); `None` if damaged or of an unknown version.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let [VERSION, phase, rest @ ..] = <[u8; 42]>::try_from(bytes).ok()? else { return None };
        let mut rest = &rest[..];
        Some(Self {
            phase: *[Phase::Leased, Phase::Committed, Phase::Done].get(usize::from(phase))?,
            token: rest.get_u64(),
            fingerprint: Id(rest.get_u128()),
            lease_ends: rest.get_u64(),
            expires: rest.get_u64(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Key;

    #[test]
    fn every_phase_meets_every_change() {
        let claim = Claim {
            key: Key { caller: Id(1), id: Id(2) },
            fingerprint: Id(3),
            token: 4,
            committed: false,
            lease: Duration::from_micros(10),
            ttl: Duration::from_micros(100),
        };
        let changes =
            [Change::Renew, Change::Commit, Change::Finish(None), Change::Abandon, Change::Release];
        let leased = RecordState::new(&claim, 0);
        let [committed, done] = [1, 2].map(|at| leased.update(&claim, &changes[at], 0).unwrap());
        // When the key is free again after each change at time 5; 0 if it is refused.
        for (state, expected) in [
            (leased, [15, 115, 105, 5, 5]),
            (committed, [115, 115, 105, 105, 5]),
            (done, [0, 0, 100, 0, 0]),
        ] {
            let after = |claim, now| changes.each_ref().map(|it| state.update(&claim, it, now));
            assert_eq!(after(claim, 5).map(|it| it.map_or(0, |it| it.expires())), expected);
            assert_eq!(after(Claim { token: 5, ..claim }, 5), [None; 5]);
            assert_eq!(after(claim, state.expires()), [None; 5]);
            assert_eq!(RecordState::from_bytes(&state.to_bytes()), Some(state));
            assert_eq!(RecordState::from_bytes(&state.to_bytes()[..41]), None);
        }
    }
}
