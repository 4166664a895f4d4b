//! A short log that needs no allocation, since most callers send only a few requests in a window.

use super::log::Hit;

/// Up to four hits of one unit each, within 71 minutes of one another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
// Leaves room for an enum's tag within 24 bytes.
#[repr(Rust, packed)]
pub(super) struct Few {
    oldest: u64,
    /// How much later than the oldest each of the others leaves.
    later: [u32; 3],
    len: u8,
}

impl Few {
    /// Adds a hit that leaves later than the rest, if there is room for it.
    #[inline]
    pub(super) fn with(mut self, hit: Hit) -> Option<Self> {
        let mut later = self.later;
        match self.len() {
            _ if hit.units != 1 => return None,
            0 => self.oldest = hit.leaves,
            len => {
                *later.get_mut(len - 1)? = hit.leaves.checked_sub(self.oldest)?.try_into().ok()?
            }
        }
        Some(Self { later, len: self.len + 1, ..self })
    }

    #[inline]
    pub(super) fn len(self) -> usize {
        self.len.into()
    }

    /// When the hit at `place` leaves, counting from the oldest.
    #[inline]
    pub(super) fn leaves(self, place: usize) -> Option<u64> {
        let [second, third, fourth] = self.later;
        (place < self.len()).then(|| self.oldest + u64::from([0, second, third, fourth][place]))
    }

    #[inline]
    pub(super) fn newest(self) -> Option<u64> {
        self.leaves(self.len().checked_sub(1)?)
    }

    pub(super) fn hits(self) -> impl Iterator<Item = Hit> {
        (0..).map_while(move |place| self.leaves(place)).map(|leaves| Hit { leaves, units: 1 })
    }

    #[inline]
    pub(super) fn expire(&mut self, now: u64) {
        if self.oldest <= now {
            self.retain(|hit| hit.leaves > now);
        }
    }

    pub(super) fn refund(&mut self, units: u64, stamp: u64) {
        self.retain(|hit| units == 0 || hit.leaves != stamp);
    }

    fn retain(&mut self, keep: impl Fn(&Hit) -> bool) {
        // Fewer hits always fit.
        *self = self.hits().filter(keep).try_fold(Self::default(), Self::with).unwrap_or(*self);
    }
}
