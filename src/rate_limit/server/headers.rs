use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use jiff::fmt::StdFmtWrite;
use jiff::fmt::friendly::{FractionalUnit, Spacing, SpanPrinter};

use super::Rule;
use super::tally::{Row, Tally};
use crate::body::{Body, HttpBody};
use crate::clock::{FOREVER, Time};
use crate::quota::Quota;
use crate::rate_limit::RateLimitLayer;
use crate::refusal::Refusal;
use crate::store::Standing;
use crate::wire::{self, millis_up, put_number, seconds_up};
use crate::work::{Watch, Watcher};

/// Which headers report the quota.
///
/// By default every response has `X-RateLimit-Limit`, `-Remaining` and `-Reset` (Unix seconds) for
/// the tightest limit. A refusal that waiting can cure always has `Retry-After`.
///
/// ```
/// use tower_steady::rate_limit::server::{LimitHeaders, Reset, When};
///
/// let in_millis = LimitHeaders::default().reset(When::Always, Reset::UnixMillis);
/// let ietf_only = LimitHeaders::none().ietf(When::Always);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct LimitHeaders {
    pub(crate) counts: When,
    pub(crate) reset: When,
    pub(crate) format: Reset,
    pub(crate) ietf: When,
    pub(crate) per_limit: When,
    pub(crate) always_retry_after: bool,
    pub(crate) first_limit: bool,
}

/// On which responses a header is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum When {
    /// On none.
    Never,
    /// On the layer's own 429.
    Refused,
    /// On every response to a limited request.
    Always,
}

/// How `X-RateLimit-Reset` is written. Each form is rounded up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reset {
    /// Seconds since 1970.
    UnixSeconds,
    /// Milliseconds since 1970.
    UnixMillis,
    /// Seconds from now.
    DeltaSeconds,
}

impl Default for LimitHeaders {
    fn default() -> Self {
        Self { counts: When::Always, reset: When::Always, ..Self::none() }
    }
}

impl LimitHeaders {
    /// The headers that the layers can send, for `CorsLayer::expose_headers`. Those of
    /// [`per_limit`](Self::per_limit) come on top.
    pub const NAMES: [HeaderName; 10] = [
        wire::LIMIT,
        wire::REMAINING,
        wire::RESET,
        wire::RATELIMIT,
        wire::RATELIMIT_POLICY,
        RETRY_AFTER,
        wire::SHOULD_RETRY,
        wire::IDEMPOTENCY_STATUS,
        wire::IDEMPOTENT_REPLAYED,
        WWW_AUTHENTICATE,
    ];

    /// Only `Retry-After`, on a refusal.
    pub const fn none() -> Self {
        let never = When::Never;
        Self {
            counts: never,
            reset: never,
            format: Reset::UnixSeconds,
            ietf: never,
            per_limit: never,
            always_retry_after: false,
            first_limit: false,
        }
    }

    /// When to send `X-RateLimit-Limit` and `X-RateLimit-Remaining`.
    pub const fn counts(self, when: When) -> Self {
        Self { counts: when, ..self }
    }

    /// When and how to send `X-RateLimit-Reset`: the moment at which the oldest counted request
    /// leaves the window or, on a refusal, at which the request would pass.
    pub const fn reset(self, when: When, format: Reset) -> Self {
        Self { reset: when, format, ..self }
    }

    /// When to send the IETF's `RateLimit` and `RateLimit-Policy`, with an item for each limit.
    /// Items carry both `r` and `t` (drafts 8 to 11) and `a` and `w` (draft 12).
    pub const fn ietf(self, when: When) -> Self {
        Self { ietf: when, ..self }
    }

    /// When to send three headers for each limit, named after it. For the limit `tokens` they are
    /// `x-ratelimit-limit-tokens`, `x-ratelimit-remaining-tokens` and `x-ratelimit-reset-tokens`.
    ///
    /// The reset is the time until the whole quota is back, written like `1m30.5s`.
    /// [`RateLimitLayer::header_names`](crate::RateLimitLayer::header_names) lists them for CORS.
    pub const fn per_limit(self, when: When) -> Self {
        Self { per_limit: when, ..self }
    }

    /// Sends the time until the reset as `Retry-After` on every response that has none of its own.
    pub const fn always_retry_after(self) -> Self {
        Self { always_retry_after: true, ..self }
    }

    /// Makes `X-RateLimit-Limit` the route's first limit instead of the tightest.
    pub const fn first_limit(self) -> Self {
        Self { first_limit: true, ..self }
    }

    #[inline(always)]
    pub(super) fn report(
        &self,
        rule: &Arc<Rule>,
        tally: Tally<'_>,
        refusal: Option<&Refusal>,
        (time, now): (&Time, Instant),
        report: &mut PendingHeaders,
    ) {
        let is_due = |when| when == When::Always || (when == When::Refused && refusal.is_some());
        if is_due(self.ietf) || is_due(self.per_limit) {
            report.lines =
                Some((rule.clone(), lines(tally, is_due(self.ietf), is_due(self.per_limit))));
        }
        let Some(tightest) = tally.tightest() else { return };
        if is_due(self.counts) {
            // A limit that refuses a large cost may have more units left than the others.
            report.counts = match self.first_limit.then(|| tally.windowed().next()).flatten() {
                Some(first) => {
                    let least = tally.windowed().map(|row| row.standing.remaining).min();
                    (first.capacity(), least.unwrap_or(0))
                }
                None => (tightest.capacity(), tightest.standing.remaining),
            };
            report.has_counts = true;
        }
        // A cost that can never fit has no time to promise.
        let Some(reset) =
            refusal.map_or(Some(tightest.standing.reset), |refusal| refusal.retry_after)
        else {
            return;
        };
        let moment = || tightest.charge.quota.align(time.unix_at(now).saturating_add(reset));
        match self.format {
            _ if !is_due(self.reset) => {}
            Reset::UnixSeconds => report.reset = NonZeroU64::new(seconds_up(moment())),
            Reset::UnixMillis => report.reset = NonZeroU64::new(millis_up(moment())),
            Reset::DeltaSeconds => report.has_delta = true,
        }
        report.has_retry_after = self.always_retry_after;
        if report.has_delta || report.has_retry_after {
            report.countdown = Some((time.clone(), now + reset.min(FOREVER)));
        }
    }
}

/// The headers for one response, worked out when the request was counted.
#[derive(Default)]
pub(crate) struct PendingHeaders {
    /// The limit and the remainder, if `has_counts`. Options would grow every request's future.
    counts: (u64, u64),
    has_counts: bool,
    /// Unix time.
    reset: Option<NonZeroU64>,
    /// Relative times run down while the handler works.
    countdown: Option<(Time, Instant)>,
    has_delta: bool,
    has_retry_after: bool,
    /// The values of the IETF's two fields, and then of each of the rule's own header names. The
    /// line of a header that is not sent is empty.
    lines: Option<(Arc<Rule>, Bytes)>,
}

impl Watcher for RateLimitLayer {
    type Watch = PendingHeaders;
}

impl Watch for PendingHeaders {
    #[inline]
    fn on_response<B: HttpBody>(&self, response: &mut Response<Body<B>>) {
        self.write(response.headers_mut());
    }
}

impl PendingHeaders {
    #[inline]
    pub(super) fn write(&self, headers: &mut HeaderMap) {
        // A map that is full to its limit is left as it is.
        let _ = self.try_write(headers);
    }

    #[inline]
    fn try_write(&self, headers: &mut HeaderMap) -> Option<()> {
        if let Some((rule, lines)) = &self.lines {
            write_lines(rule, lines, headers)?;
        }
        if let (true, (limit, remaining)) = (self.has_counts, self.counts) {
            // Another limiter may have been here, and the tighter of the two is the truth.
            if let Some(theirs) =
                headers.try_insert(wire::REMAINING, wire::number(remaining)).ok()?
            {
                let count = theirs.to_str().ok().and_then(|text| text.parse::<u64>().ok());
                if count.is_some_and(|count| count <= remaining) {
                    return headers.try_insert(wire::REMAINING, theirs).ok().map(drop);
                }
                headers.remove(wire::RESET);
            }
            headers.try_insert(wire::LIMIT, wire::number(limit)).ok()?;
        }
        let left = self
            .countdown
            .as_ref()
            .map(|(time, reset)| seconds_up(reset.saturating_duration_since(time.now())));
        if let Some(reset) = self.reset.map(u64::from).or(left.filter(|_| self.has_delta)) {
            headers.try_insert(wire::RESET, wire::number(reset)).ok()?;
        }
        if let Some(left) = left.filter(|_| self.has_retry_after) {
            headers.try_entry(RETRY_AFTER).ok()?.or_try_insert_with(|| wire::number(left)).ok()?;
        }
        Some(())
    }
}

fn write_lines(rule: &Rule, lines: &Bytes, headers: &mut HeaderMap) -> Option<()> {
    let value = |line| {
        HeaderValue::from_maybe_shared(lines.slice_ref(line)).ok().filter(|it| !it.is_empty())
    };
    let mut values = lines.split(|byte| *byte == b'\n').map(value);
    // These are lists, to which another limiter may have added its own items.
    for name in [wire::RATELIMIT_POLICY, wire::RATELIMIT] {
        values.next()?.map(|value| headers.try_append(name, value)).transpose().ok()?;
    }
    for (name, value) in rule.names.iter().flat_map(|names| &names.headers).zip(values) {
        value.map(|value| headers.try_insert(name, value)).transpose().ok()?;
    }
    Some(())
}

fn lines(tally: Tally<'_>, has_ietf: bool, has_per_limit: bool) -> Bytes {
    wire::scratch(|text| {
        if has_ietf {
            ietf(text, tally);
        } else {
            text.extend_from_slice(b"\n");
        }
        tally.rows().filter(|_| has_per_limit).for_each(|row| per_limit(text, row));
    })
}

/// Three more lines: the limit, the remainder and the reset.
fn per_limit(text: &mut BytesMut, row: Row<'_>) {
    static DURATION: SpanPrinter =
        SpanPrinter::new().spacing(Spacing::None).fractional(Some(FractionalUnit::Second));
    if row.limit.is_shadow() {
        return text.extend_from_slice(b"\n\n\n");
    }
    put_number(text, "\n", row.capacity());
    put_number(text, "\n", row.standing.remaining);
    text.extend_from_slice(b"\n");
    if !row.is_in_flight() {
        let refill = Duration::from_millis(millis_up(row.standing.refill));
        _ = DURATION.print_unsigned_duration(&refill, StdFmtWrite(text));
    }
}

/// `RateLimit-Policy` and `RateLimit` (draft-ietf-httpapi-ratelimit-headers), on a line each.
fn ietf(text: &mut BytesMut, tally: Tally<'_>) {
    items(text, tally, |text, row| {
        put_number(
            text,
            ";q=",
            (row.charge.quota.units() + row.standing.granted).min(Quota::MAX_UNITS),
        );
        match row.is_in_flight() {
            true => text.extend_from_slice(b";qu=\"concurrent-requests\""),
            false => put_number(text, ";w=", seconds_up(row.charge.quota.window())),
        }
    });
    text.extend_from_slice(b"\n");
    items(text, tally, |text, row| {
        let Standing { remaining, wait, reset, .. } = *row.standing;
        put_number(text, ";r=", remaining.min(Quota::MAX_UNITS));
        put_number(text, ";a=", remaining.min(Quota::MAX_UNITS));
        if !row.is_in_flight() {
            let is_waiting = ![Duration::ZERO, Duration::MAX].contains(&wait);
            let reset = seconds_up(if is_waiting { wait } else { reset });
            put_number(text, ";t=", reset);
            put_number(text, ";w=", reset);
        }
    });
}

/// A list with each limit's name and its `parameters`.
fn items(text: &mut BytesMut, tally: Tally<'_>, parameters: impl Fn(&mut BytesMut, Row<'_>)) {
    for (place, row) in tally.enforced().enumerate() {
        for part in [if place == 0 { "\"" } else { ", \"" }, &row.limit.name, "\""] {
            text.extend_from_slice(part.as_bytes());
        }
        parameters(text, row);
    }
}
