//! The server side of [`TimeoutLayer`].

mod limits;
mod policy;
mod service;
mod timer;

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use tower_layer::Layer;

pub use self::policy::TimeoutPolicy;
pub use self::service::Timeout;
use self::timer::Timer;
use super::TimeoutLayer;
use crate::clock::Time;
use crate::config::{ConfigError, header_name};
use crate::debug::opaque_debug;
use crate::refusal::Renderer;
use crate::route::{Route, Routes, Table};
use crate::setup::{Setup, setters};
pub use crate::work::ResponseFuture;
use crate::work::{Background, Supervisor};

/// The rules and the state of a [`TimeoutLayer`] on a server.
pub(crate) struct Server {
    pub(crate) policies: Table<TimeoutPolicy>,
    pub(crate) marked: Table<()>,
    deadline_header: Option<HeaderName>,
    pub(crate) time: Time,
    renderer: Renderer,
    supervisor: Supervisor,
}

/// Sets up a [`TimeoutLayer`] for a server.
#[derive(Clone, Default)]
#[must_use]
pub struct TimeoutBuilder {
    pub(crate) policy: TimeoutPolicy,
    pub(crate) routes: Routes<TimeoutPolicy>,
    pub(crate) deadline_header: Option<String>,
    pub(crate) setup: Setup,
}

opaque_debug!(Server, TimeoutBuilder);

impl TimeoutLayer {
    /// Answers for a handler that has not begun its response within `timeout`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_steady::TimeoutLayer;
    ///
    /// let app: axum::Router = axum::Router::new().layer(TimeoutLayer::new(Duration::from_secs(10)));
    /// ```
    pub fn new(timeout: Duration) -> Self {
        let builder = Self::server().policy(timeout.max(Duration::from_millis(1)));
        builder.build().expect("every setting is valid")
    }

    /// Answers for a handler that has not begun its response within 30 s.
    ///
    /// The status is 408. It is 504 on an [upstream](TimeoutPolicy::upstream) route, and for a POST
    /// or PATCH whose outcome is unknown, since browsers resend after a 408 without asking.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_steady::{TimeoutLayer, TimeoutPolicy};
    ///
    /// let layer = TimeoutLayer::server()
    ///     .policy(Duration::from_secs(10))
    ///     .route(["/reports/{id}", "?ai_mode"], TimeoutPolicy::slow())
    ///     .build()?;
    /// let app: axum::Router = axum::Router::new().layer(layer);
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn server() -> TimeoutBuilder {
        TimeoutBuilder::default()
    }

    /// Waits for the committed handlers whose callers have left. Await it after the server's
    /// graceful shutdown.
    pub async fn drain(&self) {
        self.side.supervisor.background.drain().await;
    }
}

impl TimeoutBuilder {
    /// The timeout where no route matches: a `Duration` or a [`TimeoutPolicy`].
    pub fn policy(self, policy: impl Into<TimeoutPolicy>) -> Self {
        Self { policy: policy.into(), ..self }
    }

    /// The timeout for `route`. [`Route::when`] can pick out a caller or a plan.
    pub fn route(mut self, route: impl Into<Route>, policy: impl Into<TimeoutPolicy>) -> Self {
        self.routes.add(route, policy.into());
        self
    }

    /// No timeout for `route`.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.routes.exempt(route);
        self
    }

    /// Lets a caller shorten its timeout with this header, in seconds such as `2.5`. Anything else
    /// in it is ignored. `grpc-timeout` is always honoured.
    pub fn deadline_header(self, name: impl AsRef<str>) -> Self {
        Self { deadline_header: Some(name.as_ref().into()), ..self }
    }

    setters!(basics, work);

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// If a setting is wrong. The message names it.
    pub fn build(self) -> Result<TimeoutLayer, ConfigError> {
        Ok(TimeoutLayer { side: Arc::new(self.compile(&Background::default())?) })
    }

    pub(crate) fn compile(self, background: &Background) -> Result<Server, ConfigError> {
        let deadline_header =
            self.deadline_header.map(|name| header_name("deadline_header", &name));
        Ok(Server {
            policies: self.routes.build(Some(self.policy), TimeoutPolicy::check)?,
            marked: self.setup.marked()?,
            deadline_header: deadline_header.transpose()?,
            time: self.setup.time(),
            renderer: self.setup.renderer(),
            supervisor: self.setup.supervisor(background)?,
        })
    }
}

impl<S> Layer<S> for TimeoutLayer {
    type Service = Timeout<S>;

    fn layer(&self, inner: S) -> Timeout<S> {
        Timeout { inner, server: self.side.clone() }
    }
}
