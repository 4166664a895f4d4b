//! Rate limits, idempotency keys, timeouts and retries for tower servers and clients.
#![cfg_attr(docsrs, feature(doc_cfg))]

// The ground floor: what the layers share.
mod body;
mod call;
mod caller;
mod clock;
mod config;
mod head;
mod observe;
mod quota;
mod ready;
mod refusal;
mod route;
mod setup;
mod wire;
mod work;

pub mod store;

// The layers. None imports another.
pub mod idempotency;
pub mod rate_limit;
pub mod retry;
pub mod timeout;

pub mod stack;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod properties;

pub use body::{Body, HttpBody};
pub use call::{CallError, Report, Stop, Transport};
pub use caller::{Caller, Proxies};
pub use clock::{Clock, ManualClock, SystemClock};
pub use config::ConfigError;
pub use head::Head;
pub use idempotency::IdempotencyLayer;
pub use idempotency::server::KeyPolicy;
pub use quota::{Algorithm, Quota};
pub use rate_limit::{Limit, RateLimitLayer};
pub use ready::Inner;
pub use refusal::{Reason, Refusal, Renderer};
pub use retry::{RetryLayer, RetryPolicy};
pub use route::Route;
#[cfg(feature = "tonic")]
pub use stack::GrpcChannel;
pub use stack::client::{ClientService, ClientStack};
pub use stack::server::ServerStack;
pub use store::Store;
pub use timeout::TimeoutLayer;
pub use timeout::client::CallTimeout;
pub use timeout::server::TimeoutPolicy;
pub use work::{CommitError, Work};
