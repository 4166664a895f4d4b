//! Rate limits, idempotency keys, timeouts and retries for tower servers and clients.
//!
//! | | On a server | On a client |
//! |---|---|---|
//! | [`RateLimitLayer`] | refuses with 429, and reports the quota | waits for quota |
//! | [`IdempotencyLayer`] | runs a keyed request once, and replays it | puts one key on all attempts |
//! | [`TimeoutLayer`] | answers 408 or 504 | ends an attempt or the whole call |
//! | [`RetryLayer`] | retries a gateway's inner service | retries the call |
//!
//! Each works alone, and two stacks put them in order.
//!
//! # A server
//!
//! Your authentication → rate limit → timeout → idempotency → the handler. See [`ServerStack`].
//!
//! ```no_run
//! use axum::{Router, extract::Request, http::StatusCode, middleware, routing::post};
//! use tower_steady::{Caller, Limit, Quota, ServerStack};
//!
//! # type AccountId = u64;
//! # async fn authenticate(request: Request) -> Result<Request, StatusCode> { Ok(request) }
//! # async fn run(store: tower_steady::store::MemoryStore) -> Result<(), Box<dyn std::error::Error>> {
//! // `authenticate` puts an `AccountId` in the request's extensions.
//! // `store` is a `SqliteStore`, a `PostgresStore` or a `RedisStore`.
//! let steady = ServerStack::builder(Caller::extension::<AccountId>())
//!     .store(store)
//!     .limit(Limit::new("api", Quota::per_minute(600)))
//!     .build()?;
//! let app = Router::new()
//!     .route("/charges", post(async || "charged"))
//!     .layer(steady.clone())
//!     .layer(middleware::map_request(authenticate));
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app).with_graceful_shutdown(tower_steady::shutdown_signal()?).await?;
//! steady.drain().await;
//! # Ok(()) }
//! ```
//!
//! # A client
//!
//! Deadline → key → retry → pacing → attempt timeout → the transport. See [`ClientStack`].
//!
//! ```no_run
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower_steady::{Body, ClientStack};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let steady = ClientStack::builder().keys("POST /charges").build()?;
//! let client = steady.wrap(Client::builder(TokioExecutor::new()).build_http());
//! let charge = http::Request::post("http://127.0.0.1:3000/charges").header("x-api-key", "demo");
//! let response = client.send(charge.body(Body::from("5 credits"))?).await?;
//! # Ok(()) }
//! ```
//!
//! # Features
//!
//! The default build has all four layers and the memory store, and no framework or driver. For one side
//! alone, write `default-features = false, features = ["server"]` or `["client"]`. `axum` turns on
//! `server`, `reqwest` turns on `client`, and `policy` all three defaults; the rest turn on neither side.
//!
//! | Feature | Adds |
//! |---|---|
//! | `server` (default) | `ServerStack`, and the layers' server sides |
//! | `client` (default) | `ClientStack`, the layers' client sides, and `RetryLayer`, also for a gateway |
//! | `smooth` (default) | `Quota::smooth`, which is GCRA by governor |
//! | `axum` | extractors, the peer address from `ConnectInfo`, and the full path inside a nested router |
//! | `hyper` | knowing which of hyper's errors prove that a request was never sent |
//! | `reqwest` | `ClientStack::reqwest`, and the stack as reqwest-middleware |
//! | `tonic` | `ClientStack::grpc`, and the peer address on a tonic server |
//! | `sqlite` | `store::SqliteStore`, with SQLite compiled in |
//! | `redis` | `store::RedisStore` |
//! | `postgres` | `store::PostgresStore` |
//! | `policy` | one TOML file for the server, the client, the limits page and OpenAPI |
//! | `metrics` | counters and histograms through the `metrics` crate |
//! | `conformance` | `store::conformance`, to test a store of your own |
//!
#![cfg_attr(
    all(
        doc,
        feature = "axum",
        feature = "conformance",
        feature = "policy",
        feature = "postgres",
        feature = "redis",
        feature = "reqwest",
        feature = "sqlite",
        feature = "tonic"
    ),
    doc = "New here? Read [getting started](guide::getting_started). The [`guide`] has a page for each topic."
)]
#![cfg_attr(docsrs, feature(doc_cfg))]
// Features end at the borders of modules, so a module that both sides share has parts that one does not use.
#![cfg_attr(
    not(all(feature = "client", feature = "server", feature = "smooth")),
    allow(dead_code, unused_imports, unused_macros)
)]

// The ground floor: what the layers share.
mod body;
#[cfg(feature = "client")]
mod call;
mod caller;
mod clock;
mod config;
mod debug;
#[cfg(feature = "client")]
mod destination;
mod head;
mod heap;
mod observe;
mod quota;
mod ready;
mod refusal;
mod route;
#[cfg(feature = "server")]
mod setup;
#[cfg(feature = "server")]
mod shutdown;
mod upload;
mod wire;
mod work;

pub mod side;
pub mod store;

// The layers. None imports another.
pub mod idempotency;
pub mod rate_limit;
#[cfg(feature = "client")]
pub mod retry;
pub mod timeout;

#[cfg(feature = "policy")]
pub mod policy;
pub mod stack;

// Its examples use these features.
#[cfg(all(
    any(doc, doctest),
    feature = "axum",
    feature = "conformance",
    feature = "policy",
    feature = "postgres",
    feature = "redis",
    feature = "reqwest",
    feature = "sqlite",
    feature = "tonic"
))]
#[cfg_attr(docsrs, doc(auto_cfg = false))]
pub mod guide;

// They test private parsers, so they are compiled into the crate.
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
#[path = "../tests/properties/mod.rs"]
pub mod properties;

pub use body::{Body, HttpBody};
#[cfg(feature = "client")]
pub use call::{CallError, Report, Stop, Transport};
pub use caller::{Caller, CallerName, Proxies};
pub use clock::{Clock, ManualClock, SystemClock};
pub use config::ConfigError;
#[cfg(feature = "client")]
pub use destination::DestinationStatus;
pub use head::Head;
pub use idempotency::IdempotencyLayer;
#[cfg(feature = "server")]
pub use idempotency::server::KeyPolicy;
pub use quota::{Algorithm, Period, Quota};
#[cfg(feature = "client")]
pub use rate_limit::client::Priority;
#[cfg(feature = "server")]
pub use rate_limit::server::{Charges, Usage};
pub use rate_limit::{Limit, Plan, RateLimitLayer};
pub use ready::Inner;
pub use refusal::{Reason, Refusal, Renderer};
#[cfg(feature = "client")]
pub use retry::{RetryLayer, RetryPolicy};
pub use route::Route;
#[cfg(feature = "server")]
pub use shutdown::shutdown_signal;
#[cfg(all(feature = "client", feature = "tonic"))]
pub use stack::GrpcChannel;
#[cfg(feature = "client")]
pub use stack::client::{ClientService, ClientStack, ClientStackBuilder};
#[cfg(feature = "server")]
pub use stack::server::ServerStack;
pub use store::Store;
pub use timeout::TimeoutLayer;
#[cfg(feature = "client")]
pub use timeout::client::CallTimeout;
#[cfg(feature = "server")]
pub use timeout::server::TimeoutPolicy;
pub use work::{CommitError, Work};
