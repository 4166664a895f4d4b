//! When a request's time is up.

use std::time::{Duration, Instant};

use crate::clock::{FOREVER, Time};
use crate::upload::UploadTime;

#[derive(Clone)]
pub(crate) struct Deadline {
    pub(crate) time: Time,
    started: Instant,
    limit: Duration,
    /// The upload, and the longest that it may make the limit.
    upload: Option<Box<(UploadTime, Duration)>>,
}

impl Deadline {
    #[inline]
    pub(crate) fn new(time: &Time, started: Instant, limit: Duration) -> Self {
        Self { time: time.clone(), started, limit, upload: None }
    }

    pub(crate) fn after(time: &Time, limit: Duration) -> Self {
        Self::new(time, time.now(), limit)
    }

    /// Adds the time of the upload to the limit, as far as `at_most` in all.
    pub(crate) fn excuse(&mut self, upload: UploadTime, at_most: Duration) {
        self.upload = Some(Box::new((upload, at_most)));
    }

    /// A deadline from the same start that is at least `limit` long, and comes after this one.
    pub(crate) fn outlasting(&self, limit: Duration) -> Self {
        let limit = limit.max(self.limit.saturating_add(Duration::from_secs(1)));
        let upload = self.upload.as_ref().map(|upload| Box::new((upload.0.clone(), FOREVER)));
        Self { limit, upload, ..self.clone() }
    }

    /// It moves on while an upload does.
    #[inline]
    pub(crate) fn due(&self) -> Instant {
        let limit = match self.upload.as_deref() {
            Some((upload, at_most)) => self.limit.saturating_add(upload.get()).min(*at_most),
            None => self.limit,
        };
        self.started + limit.min(FOREVER)
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.due().saturating_duration_since(self.time.now())
    }

    pub(crate) async fn passed(&self) {
        while !self.time_left().is_zero() {
            self.time.sleep_until(self.due()).await;
        }
    }
}
