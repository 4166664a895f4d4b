use std::collections::BTreeMap;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::{Clock, FOREVER};

/// A clock that moves only when told to. Clones share one time.
///
/// ```
/// use std::time::Duration;
/// use tower_steady::{Clock, ManualClock};
///
/// let clock = ManualClock::new();
/// let start = clock.now();
/// clock.advance(Duration::from_hours(24));
/// assert_eq!(clock.now() - start, Duration::from_hours(24));
/// ```
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    now: Instant,
    wall: SystemTime,
    sleepers: BTreeMap<(Instant, u64), Waker>,
    sleeps: u64,
}

impl ManualClock {
    /// A clock whose wall time starts at 1,800,000,000 Unix seconds.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State {
            now: Instant::now(),
            wall: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
            sleepers: BTreeMap::new(),
            sleeps: 0,
        })))
    }

    /// Moves time forward in one jump, and wakes whatever is due.
    pub fn advance(&self, by: Duration) {
        let mut state = self.0.lock();
        state.now += by.min(FOREVER);
        state.wall += by.min(FOREVER);
        let now = state.now;
        let later = state.sleepers.split_off(&(now, u64::MAX));
        let due = mem::replace(&mut state.sleepers, later);
        drop(state);
        due.into_values().for_each(Waker::wake);
    }

    /// How far off the earliest sleeper's deadline is, for stepping from one event to the next.
    pub fn next_wake(&self) -> Option<Duration> {
        let state = self.0.lock();
        state.sleepers.keys().next().map(|(deadline, _)| *deadline - state.now)
    }

    /// Sets wall time alone, as a wrong or corrected system clock would.
    pub fn set_wall(&self, wall: SystemTime) {
        self.0.lock().wall = wall;
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Instant {
        self.0.lock().now
    }

    fn wall(&self) -> SystemTime {
        self.0.lock().wall
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        let mut state = self.0.lock();
        state.sleeps += 1;
        Box::pin(Sleeper { clock: self.clone(), place: (deadline, state.sleeps) })
    }
}

struct Sleeper {
    clock: ManualClock,
    place: (Instant, u64),
}

impl Future for Sleeper {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.clock.0.lock();
        if state.now >= self.place.0 {
            return Poll::Ready(());
        }
        let _stale = state.sleepers.insert(self.place, cx.waker().clone());
        drop(state);
        Poll::Pending
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        // Dropping a waker can drop a task and its sleepers, so it outlives the lock.
        let _waker = self.clock.0.lock().sleepers.remove(&self.place);
    }
}
