//! What any client that does our job must do for a call, whatever its transport.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use http::HeaderMap;
use http::header::AUTHORIZATION;
use twox_hash::XxHash3_128;

use super::TIMEOUT;

/// The calls in flight and the latest latency, for each origin and credential. Those that fall in one
/// slot share it.
pub(super) struct Accounts(Mutex<Vec<(u32, Duration)>>);

const SLOTS: usize = 4096;

impl Default for Accounts {
    fn default() -> Self {
        Self(Mutex::new(vec![Default::default(); SLOTS]))
    }
}

/// An attempt in flight, with a copy of its headers for a retry.
pub(super) struct Attempt {
    slot: usize,
    sent_at: Instant,
    _headers: Vec<u8>,
}

impl Accounts {
    pub(super) fn send(&self, host: &str, headers: &HeaderMap) -> Attempt {
        let mut copy = Vec::with_capacity(512);
        for (name, value) in headers {
            copy.extend_from_slice(name.as_str().as_bytes());
            copy.extend_from_slice(value.as_bytes());
        }
        let origin = XxHash3_128::oneshot(host.as_bytes()) as u64;
        let account = XxHash3_128::oneshot_with_seed(origin, headers[AUTHORIZATION].as_bytes());
        let slot = account as usize % SLOTS;
        self.0.lock().unwrap()[slot].0 += 1;
        Attempt { slot, sent_at: Instant::now(), _headers: black_box(copy) }
    }

    pub(super) fn land(&self, attempt: Attempt, headers: &HeaderMap) {
        black_box(headers.keys().any(|name| name.as_str().starts_with("x-ratelimit")));
        let latency = attempt.sent_at.elapsed();
        let account = &mut self.0.lock().unwrap()[attempt.slot];
        *account = (account.0 - 1, latency);
    }
}

impl Attempt {
    pub(super) fn deadline(&self) -> tokio::time::Instant {
        (self.sent_at + TIMEOUT).into()
    }
}
