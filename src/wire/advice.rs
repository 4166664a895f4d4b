//! What a response says about trying again. Times are since the Unix epoch, on the server's clock.

use std::time::{Duration, SystemTime};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::grpc;

pub(crate) const PREVIOUS_ATTEMPTS: HeaderName =
    HeaderName::from_static("grpc-previous-rpc-attempts");
const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
const STRIPE_SHOULD_RETRY: HeaderName = HeaderName::from_static("stripe-should-retry");
const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

/// A value's text, without the spaces and quotes that some servers add.
pub(super) fn trimmed(value: &HeaderValue) -> Option<&str> {
    Some(value.to_str().ok()?.trim_ascii().trim_matches('"'))
}

pub(super) fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    trimmed(headers.get(name)?)
}

pub(super) fn flag(headers: &HeaderMap, name: HeaderName) -> Option<bool> {
    text(headers, name)?.to_ascii_lowercase().parse().ok()
}

/// Digits with an optional fraction, as seconds; of a list, the first. Too many give the maximum.
pub(super) fn decimal(text: &str) -> Option<Duration> {
    if let (Some(b'0'..=b'9'), Ok(whole)) = (text.as_bytes().first(), text.parse()) {
        return Some(Duration::from_secs(whole));
    }
    let text = text.split([',', ';']).next()?.trim();
    if !text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return None;
    }
    Some(Duration::try_from_secs_f64(text.parse().ok()?).unwrap_or(Duration::MAX))
}

/// Any of the three forms in RFC 9110 §5.6.7.
pub(super) fn http_date(text: &str) -> Option<Duration> {
    httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()
}

/// The server's time, rounded down to a second. A replay may have the date of its original.
pub(crate) fn date(headers: &HeaderMap) -> Option<Duration> {
    http_date(text(headers, DATE)?).filter(|_| !is_replay(headers))
}

/// Whether the date in the header `name` is at least a second before the response's own. Only then
/// can no second change have had the same date (RFC 9110 §8.8.2.2).
pub(crate) fn is_older_than_date(headers: &HeaderMap, name: HeaderName) -> bool {
    text(headers, name).and_then(http_date).zip(date(headers)).is_some_and(|(then, now)| then < now)
}

/// The time from `now` that a number of seconds stands for. It may be a Unix time, in seconds or in
/// milliseconds: no wait lasts 31 years, and none ends before 2001.
pub(super) fn time_until(number: Duration, now: Duration) -> Duration {
    match number.as_secs() {
        1_000_000_000..1_000_000_000_000 => number.saturating_sub(now),
        1_000_000_000_000..1_000_000_000_000_000 => (number / 1000).saturating_sub(now),
        _ => number,
    }
}

/// The wait in `retry-after-ms` or `Retry-After`. One that is malformed or already over is none.
pub(crate) fn retry_after(headers: &HeaderMap, now: Duration) -> Option<Duration> {
    let millis = text(headers, RETRY_AFTER_MS).and_then(decimal).map(|wait| wait / 1000);
    let seconds = text(headers, RETRY_AFTER).and_then(|text| match decimal(text) {
        Some(number) => Some(time_until(number, now)),
        None => http_date(text)?.checked_sub(now),
    });
    [millis, seconds].into_iter().flatten().find(|wait| !wait.is_zero())
}

/// The server's own verdict on retrying.
pub(crate) fn should_retry(headers: &HeaderMap) -> Option<bool> {
    flag(headers, super::SHOULD_RETRY).or_else(|| flag(headers, STRIPE_SHOULD_RETRY))
}

pub(crate) fn is_replay(headers: &HeaderMap) -> bool {
    text(headers, super::IDEMPOTENCY_STATUS).is_some_and(|is| is.eq_ignore_ascii_case("replayed"))
        || flag(headers, REPLAYED) == Some(true)
}

/// What an error's body says that its status and headers do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Explanation {
    /// An earlier request with this idempotency key is still running.
    KeyInUse,
    /// The account's credit is used up, and waiting does not bring it back.
    OutOfCredit,
    /// A limit on the whole account that no header reports. It lasts at least a minute.
    HiddenLimit,
    /// An ordinary rate limit, though the status is 403.
    RateLimit,
}

/// Looks for the phrases that well-known APIs use, in an error's body or its `grpc-message`.
pub(crate) fn explanation(status: u16, text: &[u8]) -> Option<Explanation> {
    const PHRASES: [(&[u16], &str, Explanation); 10] = [
        (&[409], "idempotency_in_progress", Explanation::KeyInUse),
        // The Idempotency-Key draft's title and detail.
        (&[409], "request is outstanding", Explanation::KeyInUse),
        (&[409], "being processed or is outstanding", Explanation::KeyInUse),
        // Stripe's code and message.
        (&[409], "idempotency_key_in_use", Explanation::KeyInUse),
        (&[409], "another in-progress request", Explanation::KeyInUse),
        // OpenAI.
        (&[429], "insufficient_quota", Explanation::OutOfCredit),
        // GitHub.
        (&[403, 429], "secondary rate limit", Explanation::HiddenLimit),
        (&[403, 429], "secondary-rate-limit", Explanation::HiddenLimit),
        (&[403, 429], "abuse detection", Explanation::HiddenLimit),
        (&[403], "rate limit exceeded", Explanation::RateLimit),
    ];
    let has = |phrase: &str| {
        text.windows(phrase.len()).any(|part| part.eq_ignore_ascii_case(phrase.as_bytes()))
    };
    let found =
        PHRASES.iter().find(|(statuses, phrase, _)| statuses.contains(&status) && has(phrase));
    found.map(|(.., explanation)| *explanation)
}

/// A gRPC server's say on retrying (gRFC A6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pushback {
    Wait(Duration),
    /// Negative or unreadable.
    Stop,
}

/// The wait in `grpc-retry-pushback-ms`, or else in `google.rpc.RetryInfo`.
pub(crate) fn pushback(headers: &HeaderMap) -> Option<Pushback> {
    if !headers.contains_key(grpc::PUSHBACK) {
        return grpc::retry_info(headers).map(Pushback::Wait);
    }
    let millis = text(headers, grpc::PUSHBACK).and_then(|text| text.parse::<i32>().ok());
    let wait = millis.and_then(|millis| millis.try_into().ok()).map(Duration::from_millis);
    Some(wait.map_or(Pushback::Stop, Pushback::Wait))
}

/// A `grpc-timeout` in the finest unit that fits eight digits, rounded down but never to zero.
pub(crate) fn grpc_timeout(left: Duration) -> HeaderValue {
    const MOST: u128 = 99_999_999;
    let units = [(1, 'u'), (1_000, 'm'), (1_000_000, 'S'), (60_000_000, 'M'), (3_600_000_000, 'H')];
    let mut counts = units.into_iter().map(|(micros, unit)| (left.as_micros() / micros, unit));
    let (count, unit) = counts.find(|(count, _)| *count <= MOST).unwrap_or((MOST, 'H'));
    format!("{}{unit}", count.max(1)).try_into().unwrap_or(HeaderValue::from_static("1u"))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Fri, 15 Jan 2027 08:00:00 GMT.
    pub(crate) const NOW: Duration = Duration::from_secs(1_800_000_000);

    /// Headers from `name: value` lines.
    pub(crate) fn headers(lines: &str) -> HeaderMap {
        let pairs = lines.lines().filter_map(|line| line.trim_start().split_once(": "));
        pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    /// A value made of the pieces that the parsers look for.
    pub(crate) fn noise(rng: &mut fastrand::Rng) -> HeaderValue {
        let pieces = "0|1|9|99999999999999999999|1800000017|.|-|,|;|=|/| |\"|a|r|t|w|c|q|ms|s|m|h|e9|\
            é|inf|limit|remaining|reset|2027-01-15T08:00|Z|Fri, 15 Jan 2027 08:00:17 GMT|true";
        let pieces: Vec<_> = pieces.split('|').collect();
        let text: String =
            (0..rng.usize(..7)).filter_map(|_| rng.choice(&pieces)).copied().collect();
        HeaderValue::from_bytes(text.as_bytes()).unwrap()
    }

    #[test]
    fn a_wait_is_read_as_a_fraction_or_a_date() {
        for (lines, millis) in [
            ("retry-after: 17", 17_000),
            ("retry-after:  2.5 ", 2_500),
            ("retry-after: \"17\"", 17_000),
            ("retry-after: 17, 17", 17_000),
            ("retry-after: 1800000017", 17_000),
            ("retry-after: 1800000017000", 17_000),
            ("retry-after: Fri, 15 Jan 2027 08:00:17 GMT", 17_000),
            ("retry-after: Friday, 15-Jan-27 08:00:17 GMT", 17_000),
            ("retry-after: Fri Jan 15 08:00:17 2027", 17_000),
            ("retry-after: 17\nretry-after-ms: 250.0", 250),
            ("retry-after: 17\nretry-after-ms: soon", 17_000),
        ] {
            let wait = retry_after(&headers(lines), NOW);
            assert_eq!(wait, Some(Duration::from_millis(millis)), "{lines}");
        }
    }

    #[test]
    fn a_senseless_wait_is_none() {
        for value in ["-5", "NaN", "inf", "", ".", "0", "1e3", "Fri, 15 Jan 2027 07:00:00 GMT"] {
            assert_eq!(retry_after(&headers(&format!("retry-after: {value}")), NOW), None);
        }
    }

    #[test]
    fn pushback_that_is_negative_or_unreadable_stops() {
        let read = |value| pushback(&headers(&format!("grpc-retry-pushback-ms: {value}")));
        assert_eq!(read("250"), Some(Pushback::Wait(Duration::from_millis(250))));
        for value in ["-1", "soon", "", "2147483648"] {
            assert_eq!(read(value), Some(Pushback::Stop));
        }
        assert_eq!(pushback(&HeaderMap::new()), None);
    }

    #[test]
    fn written_waits_are_read_back() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let left = Duration::from_micros((rng.u64(..) >> rng.u32(..64)).max(1));
            let written = HeaderMap::from_iter([(grpc::TIMEOUT, grpc_timeout(left))]);
            let read = grpc::timeout(&written).unwrap();
            assert!(read <= left);
            assert!(left - read <= left / 100_000 || read == Duration::from_hours(99_999_999));

            let wait = Duration::from_secs(rng.u64(1..1_000_000_000));
            let date = httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + NOW + wait);
            for value in [wait.as_secs().to_string(), date] {
                assert_eq!(
                    retry_after(&headers(&format!("retry-after: {value}")), NOW),
                    Some(wait)
                );
            }
        }
    }

    #[test]
    fn no_value_gives_a_panic_or_a_zero_wait() {
        let mut rng = fastrand::Rng::with_seed(2);
        let names =
            ["retry-after", "retry-after-ms", "date", "x-should-retry", "grpc-retry-pushback-ms"];
        for _ in 0..5_000 {
            let headers: HeaderMap =
                names.iter().map(|name| (HeaderName::from_static(name), noise(&mut rng))).collect();
            assert_ne!(retry_after(&headers, date(&headers).unwrap_or(NOW)), Some(Duration::ZERO));
            let _ = (should_retry(&headers), is_replay(&headers), pushback(&headers));
        }
    }
}
