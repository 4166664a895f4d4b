//! How values are written in headers, in gRPC and in stores.

#[cfg(feature = "client")]
pub(crate) mod advice;
#[cfg(feature = "client")]
pub(crate) mod allowance;
pub(crate) mod forwarded;
pub(crate) mod grpc;
pub(crate) mod saved;

use core::fmt::NumBuffer;
use std::cell::RefCell;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{HeaderName, HeaderValue};

pub(crate) const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
pub(crate) const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
pub(crate) const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
pub(crate) const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(crate) const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
pub(crate) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub(crate) const IDEMPOTENCY_STATUS: HeaderName = HeaderName::from_static("idempotency-status");
pub(crate) const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
pub(crate) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

/// Writes short-lived text into this thread's buffer, which is reused once its pieces are dropped.
#[inline]
pub(crate) fn scratch(write: impl FnOnce(&mut BytesMut)) -> Bytes {
    thread_local!(static BUFFER: RefCell<BytesMut> = RefCell::new(BytesMut::new()));
    BUFFER.with_borrow_mut(|buffer| {
        // Reuse is tried early, as it fails while one response's earlier values are alive.
        if buffer.capacity() < 1024 && !buffer.try_reclaim(4096) && buffer.capacity() < 512 {
            buffer.reserve(4096);
        }
        write(buffer);
        buffer.split().freeze()
    })
}

/// Appends `prefix`, and then `number`.
#[inline]
pub(crate) fn put_number(text: &mut BytesMut, prefix: &str, number: u64) {
    text.extend_from_slice(prefix.as_bytes());
    text.extend_from_slice(number.format_into(&mut NumBuffer::new()).as_bytes());
}

/// A number as a header value, without allocating.
#[inline]
pub(crate) fn number(number: u64) -> HeaderValue {
    if let Ok(small @ ..SMALL) = usize::try_from(number) {
        let (end, len) = (small * 4 + 4, small.max(1).ilog10() as usize + 1);
        return HeaderValue::from_static(&DIGITS[end - len..end]);
    }
    let digits = scratch(|text| put_number(text, "", number));
    HeaderValue::from_maybe_shared(digits).unwrap_or_else(|_| number.into())
}

const SMALL: usize = 10_000;

/// `0000` to `9999`, end to end. A value that is cut from it has no reference count to keep.
static DIGITS: &str = {
    static BYTES: [u8; SMALL * 4] = {
        let (mut bytes, mut at) = ([b'0'; SMALL * 4], 0);
        while at < bytes.len() {
            bytes[at] += (at / 4 / [1000, 100, 10, 1][at % 4] % 10) as u8;
            at += 1;
        }
        bytes
    };
    match str::from_utf8(&BYTES) {
        Ok(digits) => digits,
        Err(_) => unreachable!(),
    }
};

/// Whole seconds, rounded up so that waiting them out is enough.
#[inline]
pub(crate) fn seconds_up(duration: Duration) -> u64 {
    duration.as_secs().saturating_add((duration.subsec_nanos() > 0).into())
}

/// Whole milliseconds, rounded up.
#[inline]
pub(crate) fn millis_up(duration: Duration) -> u64 {
    duration
        .as_secs()
        .saturating_mul(1000)
        .saturating_add(duration.subsec_nanos().div_ceil(1_000_000).into())
}
