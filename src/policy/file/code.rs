use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use serde_json::Value;

use crate::caller::Caller;
use crate::debug::opaque_debug;
use crate::head::Head;
use crate::idempotency::server::{Fingerprint, KeyPolicy};
use crate::rate_limit::Limit;
use crate::refusal::Renderer;

/// The code that a [`PolicyFile`](super::PolicyFile) names under `[code]`.
///
/// ```
/// use tower_steady::Caller;
/// use tower_steady::policy::Code;
///
/// # type Account = String;
/// let code = Code::new()
///     .caller("account", Caller::extension::<Account>())
///     .condition("stranger", |request| request.extensions.get::<Account>().is_none());
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Code(pub(super) BTreeMap<String, Piece>);

opaque_debug!(Code);

#[derive(Clone)]
pub(super) enum Piece {
    Caller(Caller),
    Condition(Arc<dyn Fn(Head<'_>) -> bool + Send + Sync>),
    Renderer(Renderer),
    Value(ValueFn),
    Cost(Arc<dyn Fn(Limit) -> Limit + Send + Sync>),
    Replay(Arc<dyn Fn(KeyPolicy) -> KeyPolicy + Send + Sync>),
    Fingerprint(Fingerprint),
}

/// A closure that copies what a [`Piece`] of this kind holds.
macro_rules! pick {
    ($kind:ident) => {
        |piece| if let Piece::$kind(it) = piece { Some(it.clone()) } else { None }
    };
}
pub(super) use pick;

pub(super) type ValueFn = Arc<dyn Fn(Head<'_>) -> Value + Send + Sync>;

impl Code {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, name: impl Into<String>, piece: Piece) -> Self {
        self.0.insert(name.into(), piece);
        self
    }

    /// For `caller`, `key_scope` and a limit's `per`.
    pub fn caller(self, name: impl Into<String>, caller: Caller) -> Self {
        self.with(name, Piece::Caller(caller))
    }

    /// For a rule's `when`.
    pub fn condition(
        self,
        name: impl Into<String>,
        holds: impl Fn(Head<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.with(name, Piece::Condition(Arc::new(holds)))
    }

    /// For `renderer`.
    pub fn renderer(self, name: impl Into<String>, renderer: Renderer) -> Self {
        self.with(name, Piece::Renderer(renderer))
    }

    /// For a `{name}` in the JSON of an error.
    pub fn value<T: Into<Value>>(
        self,
        name: impl Into<String>,
        value: impl Fn(Head<'_>) -> T + Send + Sync + 'static,
    ) -> Self {
        self.with(name, Piece::Value(Arc::new(move |request| value(request).into())))
    }

    /// For a limit's `cost`. `price` gives the limit its [`cost`](Limit::cost), its
    /// [`settle`](Limit::settle), or both.
    pub fn cost(
        self,
        name: impl Into<String>,
        price: impl Fn(Limit) -> Limit + Send + Sync + 'static,
    ) -> Self {
        self.with(name, Piece::Cost(Arc::new(price)))
    }

    /// For a key rule's `on_replay`. See [`KeyPolicy::on_replay`].
    pub fn on_replay<F>(
        self,
        name: impl Into<String>,
        rewrite: impl Fn(Response<Bytes>, Parts) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<Bytes>> + Send + 'static,
    {
        let rewrite = Arc::new(rewrite);
        let apply = move |policy: KeyPolicy| {
            let rewrite = rewrite.clone();
            policy.on_replay(move |response, request| rewrite(response, request))
        };
        self.with(name, Piece::Replay(Arc::new(apply)))
    }

    /// For a key rule's `fingerprint`.
    pub fn fingerprint(self, name: impl Into<String>, fingerprint: Fingerprint) -> Self {
        self.with(name, Piece::Fingerprint(fingerprint))
    }
}
