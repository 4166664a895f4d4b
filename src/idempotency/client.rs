//! Puts a key on a call, once for all its attempts.

use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use tower_layer::Layer;
use uuid::Uuid;

use super::IdempotencyLayer;
use crate::call::{Call, CallError, ClientService, Next, Runs, Step};
use crate::config::{ConfigError, header_name};
use crate::debug::opaque_debug;
use crate::route::{Route, Routes, Table};
use crate::side;
use crate::wire;

/// The client side of an [`IdempotencyLayer`].
pub(crate) struct Client {
    routes: Table<()>,
    header: HeaderName,
}

/// Sets up the client side of an [`IdempotencyLayer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientIdempotencyBuilder {
    routes: Routes<()>,
    header: Result<HeaderName, ConfigError>,
}

opaque_debug!(Client);

impl IdempotencyLayer<side::Client> {
    /// Puts a random UUID, unquoted, on each call to the routes that you name. A key that the
    /// caller set is kept. The layer belongs outside the retry layer.
    ///
    /// ```
    /// use tower_steady::IdempotencyLayer;
    ///
    /// let keys = IdempotencyLayer::client().keys("POST /orders").build()?;
    /// # Ok::<(), tower_steady::ConfigError>(())
    /// ```
    pub fn client() -> ClientIdempotencyBuilder {
        ClientIdempotencyBuilder { routes: Routes::default(), header: Ok(wire::IDEMPOTENCY_KEY) }
    }

    pub(crate) fn step(&self) -> Arc<Client> {
        self.side.clone()
    }
}

impl ClientIdempotencyBuilder {
    /// Says that the server honours keys on `route`. A key makes a request safe to resend only if
    /// it does, so by default there is no such route.
    pub fn keys(mut self, route: impl Into<Route>) -> Self {
        self.routes.add(route, ());
        self
    }

    /// Puts no key on `route`.
    pub fn exempt(mut self, route: impl Into<Route>) -> Self {
        self.routes.exempt(route);
        self
    }

    /// The header that carries the key. The default is `Idempotency-Key`.
    pub fn header(self, name: impl AsRef<str>) -> Self {
        Self { header: header_name("header", name.as_ref()), ..self }
    }

    /// Builds the layer.
    ///
    /// # Errors
    ///
    /// A route or the header's name is malformed.
    pub fn build(self) -> Result<IdempotencyLayer<side::Client>, ConfigError> {
        let side = Client { routes: self.routes.build(None, Ok)?, header: self.header? };
        Ok(IdempotencyLayer { side: Arc::new(side) })
    }
}

impl Runs for IdempotencyLayer<side::Client> {
    type Step = Arc<Client>;
}

impl<S> Layer<S> for IdempotencyLayer<side::Client> {
    type Service = ClientService<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        ClientService::new(self.step(), inner)
    }
}

impl Client {
    fn key(&self, call: &mut Call) -> Option<HeaderValue> {
        let own = call.head.headers.rare(&self.header);
        if let Some(own) = own.filter(|key| !key.as_bytes().trim_ascii().is_empty()) {
            return Some(own.clone());
        }
        self.routes.find(&call.request())?;
        let key = HeaderValue::from_str(
            Uuid::new_v4().hyphenated().encode_lower(&mut Uuid::encode_buffer()),
        )
        .ok()?;
        call.head.headers.try_insert(&self.header, key.clone()).ok()?;
        Some(key)
    }
}

impl Step for Arc<Client> {
    const MAY_WAIT: bool = false;

    fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> impl Future<Output = Result<(), CallError>> + Send {
        if let Some(key) = self.key(call) {
            call.report.set_key(key);
            call.context.is_keyed = true;
        }
        next.send(call)
    }
}
