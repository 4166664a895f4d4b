//! Time, for every layer and for the memory store.

mod manual;

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use pin_project_lite::pin_project;

pub use manual::ManualClock;

/// A source of time.
///
/// Every builder has a `clock` setter. The default is [`SystemClock`]; tests use [`ManualClock`].
pub trait Clock: Send + Sync + 'static {
    /// Monotonic time, for waits, timeouts and windows in memory.
    fn now(&self) -> Instant;

    /// Wall time, for dates in headers, for calendar periods, and for all that SQLite stores.
    fn wall(&self) -> SystemTime;

    /// Completes once [`now`](Self::now) has reached `deadline`.
    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Future<Output = ()> + Send>>;
}

/// Real time, through tokio, so that it follows `tokio::time::pause`.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    #[inline]
    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }

    #[inline]
    fn wall(&self) -> SystemTime {
        SystemTime::now()
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(tokio::time::sleep_until(deadline.into()))
    }
}

/// Stands for any longer duration, so that adding to an `Instant` cannot overflow.
pub(crate) const FOREVER: Duration = Duration::from_secs(30 * 365 * 86_400);

/// The clock as a layer holds it. The system's costs nothing to clone and sleeps without a box.
///
/// The box keeps it to one word, as every request's future holds a copy.
#[derive(Clone, Default)]
pub(crate) struct Time(Option<Arc<Box<dyn Clock>>>);

impl Time {
    pub(crate) fn new(clock: impl Clock) -> Self {
        Self(Some(Arc::new(Box::new(clock))))
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        match &self.0 {
            None => SystemClock.now(),
            Some(clock) => clock.now(),
        }
    }

    /// Wall time since the Unix epoch.
    #[inline]
    pub(crate) fn unix(&self) -> Duration {
        let wall = match &self.0 {
            None => SystemClock.wall(),
            Some(clock) => clock.wall(),
        };
        wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
    }

    /// [`unix`](Self::unix) for a `now` that was just read. The system's wall clock is read only
    /// once in a while, as it keeps step with the monotonic one unless it is set.
    #[inline]
    pub(crate) fn unix_at(&self, now: Instant) -> Duration {
        const FRESH: Duration = Duration::from_millis(10);
        thread_local!(static LAST: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) });
        if self.0.is_some() {
            return self.unix();
        }
        let since = |(then, unix)| {
            Some(unix + now.checked_duration_since(then).filter(|age| *age < FRESH)?)
        };
        LAST.get().and_then(since).unwrap_or_else(|| {
            let unix = self.unix();
            LAST.set(Some((now, unix)));
            unix
        })
    }

    /// Whether a reading of `other` is a reading of this.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    #[inline]
    pub(crate) fn after(&self, wait: Duration) -> Instant {
        self.now() + wait.min(FOREVER)
    }

    #[inline]
    pub(crate) fn sleep_until(&self, deadline: Instant) -> Sleep {
        match &self.0 {
            None => Sleep::System { sleep: tokio::time::sleep_until(deadline.into()) },
            Some(clock) => Sleep::Custom { sleep: clock.sleep_until(deadline) },
        }
    }

    pub(crate) fn sleep(&self, wait: Duration) -> Sleep {
        self.sleep_until(self.after(wait))
    }

    /// Runs `future` for at most `limit`. One that is ready at once touches no timer.
    pub(crate) fn timeout<F: Future>(
        &self,
        limit: Duration,
        future: F,
    ) -> impl Future<Output = Option<F::Output>> {
        until(future, move || self.sleep(limit))
    }
}

/// Runs `future` until the sleep ends, which is only started if `future` has to wait.
pub(crate) async fn until<F: Future, S: Future<Output = ()>>(
    future: F,
    sleep: impl Fn() -> S,
) -> Option<F::Output> {
    let (mut future, mut slot) = (pin!(future), pin!(None));
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => poll_lazily(slot.as_mut(), cx, &sleep).map(|()| None),
    })
    .await
}

/// Polls the future in `slot`, starting it first if there is none.
#[inline]
pub(crate) fn poll_lazily<F: Future>(
    mut slot: Pin<&mut Option<F>>,
    cx: &mut Context<'_>,
    start: impl FnOnce() -> F,
) -> Poll<F::Output> {
    if slot.is_none() {
        slot.set(Some(start()));
    }
    slot.as_pin_mut().map_or(Poll::Pending, |future| future.poll(cx))
}

impl fmt::Debug for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Clock" } else { "SystemClock" })
    }
}

pin_project! {
    #[project = SleepProjection]
    pub(crate) enum Sleep {
        System { #[pin] sleep: tokio::time::Sleep },
        Custom { sleep: Pin<Box<dyn Future<Output = ()> + Send>> },
    }
}

impl Future for Sleep {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        match self.project() {
            SleepProjection::System { sleep } => sleep.poll(cx),
            SleepProjection::Custom { sleep } => sleep.as_mut().poll(cx),
        }
    }
}
