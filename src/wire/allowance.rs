//! What a response says about its quota, in every dialect. `now` is the server's Unix time.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use http::header::AGE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parser};
use smallvec::SmallVec;

use super::advice::{self, Explanation, Pushback, decimal, flag, http_date, text, trimmed};
use super::grpc;

/// What is left of a quota that comes back all at once, or at a time that the server names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Allowance {
    /// How many more such requests fit.
    pub(crate) remaining: u32,
    pub(crate) limit: Option<u32>,
    /// The time until more fit.
    pub(crate) reset: Option<Duration>,
    /// A hash of the names that the server gives its quotas.
    pub(crate) name: Option<u64>,
}

/// The state of a token bucket, which refills all the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BucketLevel {
    pub(crate) remaining: u32,
    pub(crate) capacity: u32,
    pub(crate) until_full: Duration,
    /// If not, it counts tokens, of which a call takes any number.
    pub(crate) counts_requests: bool,
}

/// All that a response says about sending more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signal {
    /// The tightest one.
    pub(crate) allowance: Option<Allowance>,
    /// Each kind of bucket always has the same place.
    pub(crate) buckets: [Option<BucketLevel>; BUCKETS.len()],
    /// What the server counts apart, though the quota's name does not tell.
    pub(crate) partitioning: Option<Partitioning>,
    /// The request was refused for its rate.
    pub(crate) is_refusal: bool,
    /// The server is unavailable. Some say that in place of refusing.
    pub(crate) is_overload: bool,
    /// How long to send nothing, after a refusal or the last of a quota.
    pub(crate) wait: Option<Duration>,
    /// Which requests the wait is for.
    pub(crate) scope: Scope,
}

impl Signal {
    pub(crate) const NONE: Self = Self {
        allowance: None,
        buckets: [None; BUCKET_KINDS],
        partitioning: None,
        is_refusal: false,
        is_overload: false,
        wait: None,
        scope: Scope::Quota,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Partitioning {
    /// Each `model` in a request's JSON has its own quotas.
    Model,
    /// Each first identifier in a path has, such as a channel's.
    Resource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Those that count in the reported quota.
    Quota,
    /// Those with the same method and path.
    Endpoint,
    /// Those for the same model or resource.
    Partition,
    /// All that have the same credential.
    Account,
}

pub(crate) const BUCKET_KINDS: usize = BUCKETS.len();

/// How long a limit that only a body tells of lasts, if no header says.
const HIDDEN_LIMIT_WAIT: Duration = Duration::from_mins(1);

/// A longer wait that names no scope is taken to be about one endpoint. It would cost too much to be
/// wrong about the others, and if it is about them too, they will each be told.
const LONGEST_GENERAL_WAIT: Duration = Duration::from_mins(1);

/// The text before and after `limit`, `remaining` and `reset` in each dialect's header names.
macro_rules! families {
    ($($before:literal $after:literal),+ $(,)?) => {
        [$([
            concat!($before, "limit", $after),
            concat!($before, "remaining", $after),
            concat!($before, "reset", $after),
        ]),+]
    };
}

const WINDOWS: [[&str; 3]; 3] = families!["x-ratelimit-" "", "x-rate-limit-" "", "ratelimit-" ""];

/// In these dialects, the reset is when the bucket will be full.
const BUCKETS: [[&str; 3]; 6] = families![
    "x-ratelimit-" "-requests",
    "x-ratelimit-" "-tokens",
    "anthropic-ratelimit-requests-" "",
    "anthropic-ratelimit-tokens-" "",
    "anthropic-ratelimit-input-tokens-" "",
    "anthropic-ratelimit-output-tokens-" "",
];

/// The most policies read from one field.
const MAX_POLICIES: usize = 32;

const GLOBAL: HeaderName = HeaderName::from_static("x-ratelimit-global");

/// Whether `name` begins as those of some dialect do.
#[inline]
fn is_about_quota(name: &str) -> bool {
    let starts = ["x-rate", "ratelimit", "anthropic-ratelimit", "x-shopify-shop-api"];
    starts.iter().any(|start| name.starts_with(start))
}

/// Whether a response is a success with no quota, gRPC status, age or mark of a replay. Most are,
/// and this one pass spares them a look-up of each.
#[inline]
pub(crate) fn is_routine(status: StatusCode, headers: &HeaderMap) -> bool {
    let is_special = |name: &str| {
        is_about_quota(name)
            || name.starts_with("idempoten")
            || matches!(name, "age" | "grpc-status")
    };
    status.is_success() && !headers.keys().any(|name| is_special(name.as_str()))
}

/// The headers that may be about a quota. Going through these few costs less than looking up each
/// dialect's names.
struct Fields<'a> {
    lines: SmallVec<(&'a str, &'a HeaderValue), 6>,
    /// A bit for the length of each name, which rules most dialects out at once.
    lengths: u64,
}

impl<'a> Fields<'a> {
    fn of(headers: &'a HeaderMap) -> Self {
        let mut fields = Self { lines: SmallVec::new(), lengths: 0 };
        for (name, value) in headers.iter().map(|(name, value)| (name.as_str(), value)) {
            if is_about_quota(name) {
                fields.lines.push((name, value));
                fields.lengths |= 1 << (name.len() % 64);
            }
        }
        fields
    }

    #[inline]
    fn lines(&self, name: &str) -> impl Iterator<Item = &'a HeaderValue> {
        let lines = if self.lengths & 1 << (name.len() % 64) == 0 { &[] } else { &self.lines[..] };
        lines.iter().filter(move |line| line.0 == name).map(|line| line.1)
    }

    #[inline]
    fn text(&self, name: &str) -> Option<&'a str> {
        trimmed(self.lines(name).next()?)
    }
}

/// Reads a response, given the start of its `body` if that is at hand. `now` is only called if there
/// is something to read. `None` for a cached response, whose numbers are old.
pub(crate) fn signal(
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
    now: impl FnOnce() -> Duration,
) -> Option<Signal> {
    if text(headers, AGE).and_then(decimal).is_some_and(|age| !age.is_zero()) {
        return None;
    }
    let (fields, code) = (&Fields::of(headers), grpc::status(headers));
    // The status of a replay is about its original.
    let is_accepted = (status.is_success() && code.is_none()) || advice::is_replay(headers);
    if is_accepted && fields.lines.is_empty() {
        return Some(Signal::NONE);
    }
    let now = now();
    let buckets = BUCKETS.map(|names| bucket(fields, names, now));
    let allowance = allowance(fields, &buckets, now);
    let has_buckets = buckets.iter().any(Option::is_some);
    let partitioning = match fields.text("x-ratelimit-bucket") {
        Some(_) => Some(Partitioning::Resource),
        None => has_buckets.then_some(Partitioning::Model),
    };
    let quotas = Signal { allowance, buckets, partitioning, ..Signal::NONE };
    let is_empty = allowance.is_some_and(|allowance| allowance.remaining == 0);
    if is_accepted && !is_empty {
        return Some(quotas);
    }
    let reset = allowance.and_then(|allowance| allowance.reset);
    let pushback = advice::pushback(headers);
    let told = match pushback {
        Some(Pushback::Wait(wait)) => Some(wait),
        _ => advice::retry_after(headers, now),
    };
    let explanation = advice::explanation(status.as_u16(), body);
    let is_hopeless = pushback == Some(Pushback::Stop)
        || advice::should_retry(headers) == Some(false)
        || explanation == Some(Explanation::OutOfCredit);
    let is_explained =
        matches!(explanation, Some(Explanation::HiddenLimit | Explanation::RateLimit));
    // Some servers repeat the reset as `Retry-After` on every response.
    let is_echo = told.zip(reset).is_some_and(|(told, reset)| told.abs_diff(reset).as_secs() < 2);
    let is_refusal = match (status.as_u16(), code) {
        _ if is_accepted => false,
        (429, _) => !is_hopeless || told.is_some(),
        (403, _) => is_explained || (told.is_some() && (is_empty || !is_echo)),
        // The code also stands for a message that is too large.
        (_, Some(grpc::RESOURCE_EXHAUSTED)) => told.is_some(),
        _ => false,
    };
    let is_overload = (matches!(status.as_u16(), 503 | 529) || code == Some(grpc::UNAVAILABLE))
        && !(is_accepted || is_hopeless);
    let wait = match (told, reset.filter(|_| is_empty)) {
        _ if !is_refusal && !is_empty => None,
        // The reset is finer than whole seconds, but a wrong clock can spoil it.
        (Some(told), Some(reset))
            if !is_refusal && reset < told && (told - reset).as_secs() < 1 =>
        {
            Some(reset)
        }
        (told, reset) => {
            told.or(reset).or((is_refusal && is_explained).then_some(HIDDEN_LIMIT_WAIT))
        }
    };
    let is_scope = |name: &str| {
        fields.text("x-ratelimit-scope").is_some_and(|scope| scope.eq_ignore_ascii_case(name))
    };
    let is_global = flag(headers, GLOBAL) == Some(true)
        || is_scope("global")
        || explanation == Some(Explanation::HiddenLimit);
    let scope = match () {
        () if !is_refusal => Scope::Quota,
        () if is_global => Scope::Account,
        () if is_scope("shared") || has_buckets => Scope::Partition,
        () if is_empty => Scope::Quota,
        () if wait > Some(LONGEST_GENERAL_WAIT) => Scope::Endpoint,
        () => Scope::Account,
    };
    let partitioning = partitioning.or(is_scope("shared").then_some(Partitioning::Resource));
    // Units are left, and the wait is for that very quota: only this request was too costly.
    let is_too_costly = scope == Scope::Endpoint && is_echo;
    let wait = wait.filter(|wait| !wait.is_zero() && !is_too_costly);
    Some(Signal { partitioning, is_refusal, is_overload, wait, scope, ..quotas })
}

fn bucket(fields: &Fields<'_>, names: [&str; 3], now: Duration) -> Option<BucketLevel> {
    let capacity = count(fields.text(names[0])?).filter(|is| *is > 0)?;
    let remaining = count(fields.text(names[1])?)?;
    Some(BucketLevel {
        remaining: remaining.min(capacity),
        capacity,
        until_full: reset(fields.text(names[2])?, now)?,
        counts_requests: names[0].contains("requests"),
    })
}

fn allowance(
    fields: &Fields<'_>,
    buckets: &[Option<BucketLevel>],
    now: Duration,
) -> Option<Allowance> {
    let count = |name| fields.text(name).and_then(count);
    // A bucket that does not tell how fast it refills is sure to have room only once it is full.
    let vague = BUCKETS.iter().zip(buckets).filter(|(_, it)| it.is_none()).map(|(names, _)| names);
    let plain = WINDOWS.iter().chain(vague).filter_map(|&[limit, remaining, until]| {
        let remaining = count(remaining)?;
        let after = fields.text("x-ratelimit-reset-after").and_then(decimal);
        let reset = after.or_else(|| reset(fields.text(until)?, now));
        let name = fields.text("x-ratelimit-bucket").or(fields.text("x-ratelimit-resource"));
        Some(Allowance { remaining, limit: count(limit), reset, name: name.map(hash) })
    });
    let all = plain.chain(used_of_capacity(fields)).chain(structured(fields));
    all.reduce(|first, second| {
        let name = [first.name, second.name].into_iter().flatten().reduce(u64::wrapping_add);
        let tightness = |one: &Allowance| (one.remaining, Reverse(one.reset));
        Allowance { name, ..std::cmp::min_by_key(first, second, tightness) }
    })
}

fn count(text: &str) -> Option<u32> {
    Some(decimal(text)?.as_secs().try_into().unwrap_or(u32::MAX))
}

fn hash(name: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}

/// Reads seconds from now, Unix seconds or milliseconds, a duration such as `6m0s`, or a date.
fn reset(text: &str, now: Duration) -> Option<Duration> {
    let at = match decimal(text) {
        Some(number) => return Some(advice::time_until(number, now)),
        None => match (text.parse::<jiff::SignedDuration>(), text.parse::<jiff::Timestamp>()) {
            (Ok(duration), _) => return duration.try_into().ok(),
            (_, Ok(time)) => time.as_duration().try_into().ok()?,
            _ => http_date(text)?,
        },
    };
    Some(at.saturating_sub(now))
}

fn used_of_capacity(fields: &Fields<'_>) -> Option<Allowance> {
    let (used, limit) = fields.text("x-shopify-shop-api-call-limit")?.split_once('/')?;
    let (used, limit) = (count(used)?, count(limit)?);
    let remaining = limit.saturating_sub(used);
    Some(Allowance { remaining, limit: Some(limit), reset: None, name: Some(0) })
}

/// The `RateLimit` field of the IETF drafts: a dictionary in -07, and a list from -08 on.
fn structured(fields: &Fields<'_>) -> Vec<Allowance> {
    let field = |name| {
        let lines: Vec<_> = fields.lines(name).map(HeaderValue::as_bytes).collect();
        lines.join(&b',')
    };
    if fields.lines("ratelimit").next().is_none() {
        return Vec::new();
    }
    let state = field("ratelimit");
    let seconds = |seconds: u32| Duration::from_secs(seconds.into());
    let Some(states) = items(&state) else {
        let entries: Dictionary = Parser::new(&state).parse().unwrap_or_default();
        let get = |name: &str| match entries.get(name)? {
            ListEntry::Item(item) => integer(&item.bare_item),
            ListEntry::InnerList(_) => None,
        };
        let (limit, reset) = (get("limit"), get("reset").map(seconds));
        let found =
            get("remaining").map(|remaining| Allowance { remaining, limit, reset, name: None });
        return found.into_iter().collect();
    };
    let policies = items(&field("ratelimit-policy")).unwrap_or_default();
    let get = |item: &Item, name: &str| integer(item.params.get(name)?);
    let read = |state: &Item| {
        let name = name_of(state)?;
        let policy = policies.iter().find(|policy| name_of(policy).as_ref() == Some(&name));
        let cost = get(state, "c").unwrap_or(1).max(1);
        Some(Allowance {
            remaining: get(state, "a").or(get(state, "r"))? / cost,
            limit: policy.and_then(|policy| get(policy, "q")).map(|quota| quota / cost),
            reset: get(state, "w").or(get(state, "t")).map(seconds),
            name: Some(hash((name, state.params.get("pk").and_then(BareItem::as_byte_sequence)))),
        })
    };
    states.iter().filter_map(read).collect()
}

fn items(field: &[u8]) -> Option<Vec<Item>> {
    let list: List = Parser::new(field).parse().ok()?;
    let items = list.into_iter().take(MAX_POLICIES).filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    });
    Some(items.collect())
}

fn name_of(item: &Item) -> Option<String> {
    let string = item.bare_item.as_string().map(|name| name.as_str());
    string.or(item.bare_item.as_token().map(|name| name.as_str())).map(str::to_ascii_lowercase)
}

fn integer(item: &BareItem) -> Option<u32> {
    let number = u64::try_from(i64::from(item.as_integer()?)).ok()?;
    Some(number.try_into().unwrap_or(u32::MAX))
}

#[cfg(test)]
mod tests {
    use http::HeaderName;

    use super::super::advice::tests::{NOW, headers, noise};
    use super::*;

    fn read(status: u16, lines: &str) -> Signal {
        signal(StatusCode::from_u16(status).unwrap(), &headers(lines), b"", || NOW).unwrap()
    }

    #[test]
    fn every_dialect_gives_the_same_allowance() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..100 {
            let (left, wait) = (rng.u32(..=60), rng.u64(1..7_200));
            let at = NOW.as_secs() + wait;
            let iso = jiff::Timestamp::from_second(at as i64).unwrap();
            let (minutes, seconds) = (wait / 60, wait % 60);
            let three = |prefix: &str, suffix: &str, limit: &str, reset: String| {
                format!(
                    "{prefix}limit{suffix}: {limit}\n{prefix}remaining{suffix}: {left}\n{prefix}reset{suffix}: {reset}"
                )
            };
            for lines in [
                three("ratelimit-", "", "60, 60;w=60", format!("{wait}")),
                three("x-ratelimit-", "", "60, 60;window=1", format!("{wait}")),
                three("x-ratelimit-", "", "60.0", format!("{at}")),
                three("x-ratelimit-", "", "60", format!("{at}000")),
                three("x-ratelimit-", "", "60", format!("1.5\nx-ratelimit-reset-after: {wait}.0")),
                three("x-rate-limit-", "", "60", format!("{at}.000")),
                three("x-ratelimit-", "", "60", format!("{iso}")),
                format!("ratelimit: limit=60, remaining={left}, reset={wait}"),
                format!("ratelimit: \"api\"; r={left}; t={wait}\nratelimit-policy: \"api\";q=60"),
                format!("ratelimit: API;a={left};w={wait}\nratelimit-policy: api;q=60"),
                format!(
                    "ratelimit: day;a=900;w=9\nratelimit: b;a={};c=2;w={wait}\nratelimit-policy: day;q=999, b;q=120",
                    left * 2
                ),
            ] {
                let found =
                    read(200, &lines).allowance.map(|is| (is.remaining, is.limit, is.reset));
                assert_eq!(
                    found,
                    Some((left, Some(60), Some(Duration::from_secs(wait)))),
                    "{lines}"
                );
            }
            for lines in [
                three("x-ratelimit-", "-requests", "60", format!("{minutes}m{seconds}s")),
                three("x-ratelimit-", "-tokens", "60", format!("{wait}000ms")),
                three("anthropic-ratelimit-input-tokens-", "", "60", format!("{iso}")),
            ] {
                let Signal { buckets, allowance, wait: held, .. } = read(200, &lines);
                let until_full = Duration::from_secs(wait);
                let counts_requests = lines.contains("requests");
                let expected =
                    BucketLevel { remaining: left, capacity: 60, until_full, counts_requests };
                assert_eq!(Vec::from_iter(buckets.into_iter().flatten()), [expected], "{lines}");
                assert_eq!((allowance, held), (None, None));
            }
        }
    }

    #[test]
    fn quirks_are_understood() {
        let shop = read(200, "x-shopify-shop-api-call-limit: 32/40").allowance.unwrap();
        assert_eq!((shop.remaining, shop.limit), (8, Some(40)));
        let minute = read(200, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 2027-01-15T08:01Z");
        assert_eq!(minute.wait, Some(Duration::from_mins(1)));
        for lines in
            ["x-ratelimit-remaining-tokens: -1", "ratelimit: api;r=-1", "ratelimit: limit=9"]
        {
            assert_eq!(read(200, lines), Signal::NONE, "{lines}");
        }
        assert_eq!(
            signal(StatusCode::OK, &headers("age: 3\nx-ratelimit-remaining: 0"), b"", || NOW),
            None
        );
    }

    #[test]
    fn a_403_is_a_refusal_only_if_it_asks_for_a_wait() {
        let quota = "x-ratelimit-remaining: 500\nx-ratelimit-reset: 1800000030";
        assert_eq!(read(403, &format!("{quota}\nretry-after: 60")).scope, Scope::Account);
        assert_eq!(read(403, &format!("{quota}\nretry-after: 30")).wait, None);
        assert_eq!(read(403, quota).wait, None);
        let empty = read(403, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1800000030");
        assert_eq!(empty.wait, Some(Duration::from_secs(30)));
    }

    #[test]
    fn no_value_gives_a_panic_or_a_zero_wait() {
        let mut rng = fastrand::Rng::with_seed(4);
        let others =
            ["ratelimit", "ratelimit-policy", "retry-after", "x-shopify-shop-api-call-limit"];
        for _ in 0..5_000 {
            let names = rng
                .choice(WINDOWS.iter().chain(&BUCKETS).collect::<Vec<_>>())
                .unwrap()
                .iter()
                .chain(&others);
            let headers =
                names.map(|name| (HeaderName::from_static(name), noise(&mut rng))).collect();
            let signal = signal(StatusCode::TOO_MANY_REQUESTS, &headers, b"", || NOW).unwrap();
            assert_ne!(signal.wait, Some(Duration::ZERO));
        }
    }
}
