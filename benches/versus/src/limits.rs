//! Rate limits. Unless a row says otherwise, both sides name the caller by a 32-byte API key and
//! send `X-RateLimit-Limit` and `X-RateLimit-Remaining`.

use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use axum::body::Body;
use axum::extract::ConnectInfo;
use governor::middleware::{NoOpMiddleware, StateInformationMiddleware};
use http::{Request, Response};
use tower::Layer;
use tower_governor::governor::{GovernorConfig, GovernorConfigBuilder};
use tower_governor::key_extractor::{KeyExtractor, PeerIpKeyExtractor};
use tower_governor::{GovernorError, GovernorLayer};
use tower_rate_limiter::{GcraQuota, MemoryGcra, RateLimitError, RateLimitFields, ResponseReason};
use tower_steady::rate_limit::server::{LimitHeaders, RateLimit, When};
use tower_steady::{Caller, Limit, Quota, RateLimitLayer};

use crate::Workload;
use crate::timing::{Contender, Side, in_task, send, side};
use crate::traffic::{API_KEY, Prompt, get, json};

/// For one caller who sends millions a second and is never refused.
pub const VAST: Quota = Quota::per_minute(1_000_000_000);
/// For many callers, none of whom reaches it.
pub const USUAL: Quota = Quota::per_minute(600);
pub const NESTED: [Quota; 3] =
    [Quota::per_second(100_000_000), VAST, Quota::per_hour(4_000_000_000)];
pub const TWO_HEADERS: LimitHeaders = LimitHeaders::none().counts(When::Always);

const fn row(name: &'static str, warm_up: u64, sides: fn() -> [Side; 3]) -> Workload {
    Workload { name, peer: "tower_governor", warm_up, batch: 20_000, sides }
}

pub const WORKLOADS: &[Workload] = &[
    row("limit-hot", 20_000, || callers::<1>(TextKey, VAST, TWO_HEADERS)),
    row("limit-10k", 20_000, || callers::<10_000>(TextKey, USUAL, TWO_HEADERS)),
    Workload {
        batch: 100_000,
        ..row("limit-1m", 1_000_000, || callers::<1_000_000>(TextKey, USUAL, TWO_HEADERS))
    },
    row("limit-gcra", 20_000, || callers::<10_000>(TextKey, USUAL.smooth(600), TWO_HEADERS)),
    row("limit-nested", 20_000, nested),
    Workload {
        peer: "tower-rate-limiter",
        ..row("limit-refused", 20_000, || refused(RateLimitFields::Draft11, TWO_HEADERS))
    },
    // The peers' fastest set-ups, and our default, which sends a third header.
    Workload {
        peer: "tower-rate-limiter",
        ..row("limit-refused-plain", 20_000, || {
            refused(RateLimitFields::Disabled, LimitHeaders::none())
        })
    },
    row("limit-array-key", 20_000, || callers::<1>(ArrayKey, VAST, TWO_HEADERS)),
    row("limit-address", 20_000, address),
    row("limit-three-headers", 20_000, || callers::<1>(TextKey, VAST, LimitHeaders::default())),
    row("limit-threads-hot", 20_000, || threads::<1>(VAST)),
    row("limit-threads-10k", 20_000, || threads::<10_000>(USUAL)),
];

/// An API key of any length, as the peers' own examples take it.
#[derive(Clone)]
pub struct TextKey;

pub fn text_key(headers: &http::HeaderMap) -> Option<String> {
    Some(headers.get(API_KEY)?.to_str().ok()?.to_owned())
}

impl KeyExtractor for TextKey {
    type Key = String;

    fn extract<T>(&self, request: &Request<T>) -> Result<String, GovernorError> {
        text_key(request.headers()).ok_or(GovernorError::UnableToExtractKey)
    }
}

impl tower_rate_limiter::KeyExtractor for TextKey {
    type Key = String;

    fn extract<T>(&self, request: &Request<T>) -> Result<String, RateLimitError> {
        Ok(text_key(request.headers()).expect("every request has a key"))
    }
}

/// An API key of exactly 32 bytes, which needs no allocation.
#[derive(Clone)]
struct ArrayKey;

impl KeyExtractor for ArrayKey {
    type Key = [u8; 32];

    fn extract<T>(&self, request: &Request<T>) -> Result<[u8; 32], GovernorError> {
        let key = request.headers().get(API_KEY).and_then(|key| key.as_bytes().try_into().ok());
        key.ok_or(GovernorError::UnableToExtractKey)
    }
}

fn governed<K: KeyExtractor>(key: K, quota: Quota) -> GovernorConfigBuilder<K, NoOpMiddleware> {
    let mut builder = GovernorConfigBuilder::default();
    let (units, burst) = (quota.units() as u32, quota.capacity() as u32);
    builder.period(quota.window() / units).burst_size(burst).key_extractor(key)
}

pub fn governor<K: KeyExtractor>(
    key: K,
    quota: Quota,
) -> GovernorConfig<K, StateInformationMiddleware> {
    governed(key, quota).use_headers().finish().unwrap()
}

pub fn ours(quotas: &[Quota], headers: LimitHeaders) -> RateLimit<Prompt> {
    let mut builder = RateLimitLayer::server(Caller::header("x-api-key")).headers(headers);
    for (place, quota) in quotas.iter().enumerate() {
        builder = builder.limit(Limit::new(format!("api-{place}"), *quota));
    }
    builder.build().unwrap().layer(Prompt)
}

pub fn in_turn<const CALLERS: u64>(number: u64) -> Request<Body> {
    get(number % CALLERS)
}

fn callers<const CALLERS: u64>(
    key: impl KeyExtractor<Key: Send + Sync> + Send + 'static,
    quota: Quota,
    headers: LimitHeaders,
) -> [Side; 3] {
    let request: fn(u64) -> _ = in_turn::<CALLERS>;
    [
        side(Prompt, request, 200),
        side(GovernorLayer::new(governor(key, quota)).layer(Prompt), request, 200),
        side(ours(&[quota], headers), request, 200),
    ]
}

/// Only the outermost governor writes headers, as the others' would be overwritten.
fn nested() -> [Side; 3] {
    let silent = |quota| GovernorLayer::new(governed(TextKey, quota).finish().unwrap());
    let inner = silent(NESTED[1]).layer(silent(NESTED[2]).layer(Prompt));
    let request: fn(u64) -> _ = in_turn::<1>;
    [
        side(Prompt, request, 200),
        side(GovernorLayer::new(governor(TextKey, NESTED[0])).layer(inner), request, 200),
        side(ours(&NESTED, TWO_HEADERS), request, 200),
    ]
}

pub fn from_one_address(number: u64) -> Request<Body> {
    let mut request = get(number);
    request.extensions_mut().insert(ConnectInfo(SocketAddr::from(([203, 0, 113, 7], 4711))));
    request
}

fn address() -> [Side; 3] {
    let request = from_one_address;
    let peer = GovernorLayer::new(governed(PeerIpKeyExtractor, VAST).finish().unwrap());
    let ours = RateLimitLayer::server(Caller::address())
        .limit(Limit::new("api", VAST))
        .headers(LimitHeaders::none());
    [
        side(Prompt, request, 200),
        side(peer.layer(Prompt), request, 200),
        side(ours.build().unwrap().layer(Prompt), request, 200),
    ]
}

/// Writes the body that ours sends.
#[derive(Clone)]
struct Problem;

impl tower_rate_limiter::ResponseFactory<Body, Body> for Problem {
    fn build(&self, _: Request<Body>, reason: ResponseReason) -> Response<Body> {
        let ResponseReason::RateLimited(refusal) = &reason else { panic!("the limiter failed") };
        let body = format!(
            r#"{{"title":"Too Many Requests","status":429,"code":"rate_limit_exceeded","detail":"The rate limit is used up.","limit":"{}","retry_after":{}}}"#,
            refusal.name(),
            refusal.decision().retry_after().unwrap_or_default().as_secs() + 1,
        );
        json(reason.status_code(), body.into())
    }
}

fn refused(fields: RateLimitFields, headers: LimitHeaders) -> [Side; 3] {
    let mut peer = tower_rate_limiter::RateLimitLayer::builder(TextKey)
        .policy_name("api-0")
        .with_policy(MemoryGcra::new(GcraQuota::new(1, Duration::from_mins(1), 1).unwrap()))
        .response_factory(Problem)
        .rate_limit_fields(fields)
        .build()
        .unwrap()
        .layer(Prompt);
    let mut ours = ours(&[Quota::per_minute(1)], headers);
    let request: fn(u64) -> _ = in_turn::<1>;
    let spend = async move {
        assert_eq!([send(&mut peer, get(0)).await, send(&mut ours, get(0)).await], [200, 200]);
        [side(Prompt, request, 200), side(peer, request, 429), side(ours, request, 429)]
    };
    std::thread::spawn(|| in_task(spend)).join().unwrap()
}

/// Two threads that share one limiter, each sending the whole batch.
struct Threads(Vec<Side>);

impl Contender for Threads {
    fn run(&mut self, count: u64) -> Pin<Box<dyn Future<Output = Duration> + Send + '_>> {
        let start = |mut side: Side| {
            std::thread::spawn(move || in_task(async move { (side.run(count).await, side) }))
        };
        let running: Vec<_> = self.0.drain(..).map(start).collect();
        let times: Vec<Duration>;
        (times, self.0) = running.into_iter().map(|thread| thread.join().unwrap()).unzip();
        Box::pin(async move { times.iter().sum::<Duration>() / times.len() as u32 })
    }
}

fn threads<const CALLERS: u64>(quota: Quota) -> [Side; 3] {
    let peer = GovernorLayer::new(governor(TextKey, quota)).layer(Prompt);
    let ours = ours(&[quota], TWO_HEADERS);
    let requests: [fn(u64) -> _; 2] = [in_turn::<CALLERS>, |n| in_turn::<CALLERS>(n + CALLERS / 2)];
    [
        requests.map(|request| side(Prompt, request, 200)),
        requests.map(|request| side(peer.clone(), request, 200)),
        requests.map(|request| side(ours.clone(), request, 200)),
    ]
    .map(|pair| Box::new(Threads(pair.into())) as Side)
}
