//! A client's call that need not wait, with no network under it.

mod floor;
#[cfg(feature = "tonic")]
mod grpc;
mod middleware;
mod service;

use std::num::NonZero;
use std::time::Duration;

use bytes::Bytes;
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::Full;

use crate::Workload;
use crate::timing::Side;
use crate::traffic::{outgoing, payload, token};

pub const WORKLOADS: &[Workload] = &[
    on_reqwest("reqwest-call", || middleware::sides(USUAL)),
    on_reqwest("reqwest-one-token", || middleware::sides(ONE_TOKEN)),
    on_reqwest("reqwest-origins", || middleware::sides(ORIGINS)),
    on_reqwest("reqwest-quota", || middleware::sides(QUOTA)),
    on_reqwest("reqwest-1m", || middleware::sides(LARGE)),
    on_tower("hyper-call", || service::sides(USUAL)),
    on_tower("hyper-one-token", || service::sides(ONE_TOKEN)),
    on_tower("hyper-quota", || service::sides(QUOTA)),
    on_tower("hyper-declared", || service::sides(DECLARED)),
    on_tower("hyper-1m", || service::sides(LARGE)),
    #[cfg(feature = "tonic")]
    on_tower("tonic-call", grpc::sides),
];

/// The floor of the workload with this name.
pub fn floor(workload: &str) -> Option<Side> {
    let shape = match workload.split_once('-')? {
        ("reqwest" | "hyper", "call") => USUAL,
        ("reqwest" | "hyper", "one-token") => ONE_TOKEN,
        _ => return None,
    };
    Some(if workload.starts_with("hyper") {
        service::floor(shape)
    } else {
        middleware::floor(shape)
    })
}

const fn on_reqwest(name: &'static str, sides: fn() -> [Side; 3]) -> Workload {
    Workload { name, peer: "reqwest-retry, governor, tokio", warm_up: 10_000, batch: 10_000, sides }
}

const fn on_tower(name: &'static str, sides: fn() -> [Side; 3]) -> Workload {
    Workload { peer: "tower, governor", ..on_reqwest(name, sides) }
}

/// What is sent, and what comes back.
#[derive(Clone, Copy)]
struct Shape {
    /// If not, each call has a credential that was never seen before.
    has_one_token: bool,
    /// Our side has a declared limit, as the peers always do, besides what it learns.
    has_limit: bool,
    origins: u64,
    sent: usize,
    received: usize,
    headers: &'static [(&'static str, &'static str)],
}

const USUAL: Shape = Shape {
    has_one_token: false,
    has_limit: false,
    origins: 1,
    sent: 1024,
    received: 900,
    headers: &[("content-type", "application/json")],
};
const ONE_TOKEN: Shape = Shape { has_one_token: true, ..USUAL };
const ORIGINS: Shape = Shape { origins: 1_000, ..ONE_TOKEN };
const DECLARED: Shape = Shape { has_limit: true, ..ONE_TOKEN };
const LARGE: Shape = Shape { sent: 1 << 20, received: 1 << 20, ..ONE_TOKEN };

/// A response that reports a quota, which only our side reads.
const QUOTA: Shape = Shape {
    headers: &[
        ("date", "Fri, 15 Jan 2027 08:00:00 GMT"),
        ("content-type", "application/json; charset=utf-8"),
        ("content-length", "900"),
        ("cache-control", "private, max-age=60"),
        ("vary", "Accept, Authorization"),
        ("strict-transport-security", "max-age=31536000"),
        ("x-content-type-options", "nosniff"),
        ("x-request-id", "c2a4:1f0e:5b77d1:5e0a92"),
        ("x-ratelimit-limit", "5000"),
        ("x-ratelimit-remaining", "4321"),
        ("x-ratelimit-reset", "1800003000"),
        ("x-ratelimit-used", "679"),
        ("x-ratelimit-resource", "core"),
    ],
    ..ONE_TOKEN
};

const TIMEOUT: Duration = Duration::from_secs(125);

impl Shape {
    fn requests(self) -> impl Fn(u64) -> Request<Full<Bytes>> + Send + 'static {
        let body = payload(self.sent);
        move |number| {
            let mut request = outgoing(number, &body);
            if self.has_one_token {
                request.headers_mut().insert(AUTHORIZATION, token(0));
            }
            request
        }
    }

    fn responses(self) -> impl Fn() -> Response<Bytes> + Clone + Send + Sync + 'static {
        let line =
            |&(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value));
        let headers: HeaderMap = self.headers.iter().map(line).collect();
        let (headers, body) = (&*Box::leak(Box::new(headers)), &*vec![b'0'; self.received].leak());
        move || {
            let mut response = Response::new(Bytes::from_static(body));
            *response.headers_mut() = headers.clone();
            response
        }
    }
}

/// The peers' limiter, which has a key for each host and never holds a call back.
fn limiter() -> DefaultKeyedRateLimiter<String> {
    RateLimiter::keyed(Quota::per_second(NonZero::new(1_000_000_000).unwrap()))
}
