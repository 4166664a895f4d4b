//! What a store is asked to do to a window, and what it answers.

use std::time::Duration;

/// What to do to one window.
///
/// Only an action that counts something fits the window to a quota that has changed. So a read or
/// a refusal under the wrong quota does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Refuse the request unless this cost fits; count it if the request is admitted.
    Take(u64),
    /// Like `Take`, but count it even if the request is refused.
    TakeAlways(u64),
    /// Like `Take`, but count nothing.
    Check(u64),
    /// Like `Take`, but never refuse: count it if it fits and the request is admitted.
    Shadow(u64),
    /// Count it, past the quota if need be. A cost of zero only reads.
    Spend(u64),
    /// Give back what an earlier action counted, unless that has left the window.
    Refund {
        /// How much.
        cost: u64,
        /// The earlier action's [`Standing::stamp`].
        stamp: u64,
    },
    /// A `Refund` and a `Spend` in one step, which starts a permit's lease again.
    Renew {
        /// How much.
        cost: u64,
        /// The earlier action's [`Standing::stamp`].
        stamp: u64,
    },
    /// Give back up to so many of the units that were counted last.
    Forgive(u64),
    /// Raise the quota by so much, until the period or the fixed window ends, or else for one
    /// window. A smooth quota has no such end, and treats this as `Forgive`.
    Grant(u64),
    /// Forget everything: counts, grants and lockouts.
    Reset,
}

impl Action {
    /// The units that it adds to a window, if it counts.
    pub(crate) fn cost(self) -> u64 {
        match self {
            Self::Take(cost) | Self::TakeAlways(cost) | Self::Shadow(cost) | Self::Spend(cost) => {
                cost
            }
            _ => 0,
        }
    }

    /// The cost that must fit for the request to be admitted.
    #[inline]
    pub fn demand(self) -> u64 {
        match self {
            Self::Take(cost) | Self::TakeAlways(cost) | Self::Check(cost) => cost,
            _ => 0,
        }
    }
}

/// Where one caller stands in one limit, after an [`Action`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Standing {
    /// Whether the cost fitted. Always true of an action that cannot refuse or shadow.
    pub fits: bool,
    /// The units left.
    pub remaining: u64,
    /// The units counted, which may be more than the quota.
    pub used: u64,
    /// The units granted on top of the quota.
    pub granted: u64,
    /// The time until the oldest counted unit is given back. If none is counted, it is zero, or the
    /// time until a calendar period ends.
    pub reset: Duration,
    /// The time until every counted unit has been given back.
    pub refill: Duration,
    /// If the request was refused, or this cost did not fit: the time until it would fit, or
    /// `Duration::MAX` if it never can. Otherwise zero.
    pub wait: Duration,
    /// Names what was just counted, for a refund; zero if nothing was.
    pub stamp: u64,
}
