use std::convert::Infallible;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tower::{BoxError, Service, ServiceExt};
use tower_steady::idempotency::server::IdempotencyBuilder;
use tower_steady::store::*;
use tower_steady::{
    Caller, Clock, HttpBody, IdempotencyLayer, ManualClock, ServerStack, Work, stack,
};

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Returns once every other task is stuck. Tokio's own time must be paused.
pub async fn idle() {
    tokio::time::sleep(millis(1)).await;
}

/// A manual clock, and a count of the effects that handlers have had.
#[derive(Clone, Default)]
pub struct Rig {
    pub clock: ManualClock,
    effects: Arc<AtomicUsize>,
}

impl Rig {
    /// Lets `span` pass, stopping at each timer on the way.
    pub async fn pass(&self, mut span: Duration) {
        idle().await;
        while !span.is_zero() {
            let step = self.clock.next_wake().map_or(span, |wake| wake.min(span));
            self.clock.advance(step);
            span -= step;
            idle().await;
        }
    }

    pub async fn sleep(&self, span: Duration) {
        self.clock.sleep_until(self.clock.now() + span).await;
    }

    pub fn effect(&self) -> usize {
        self.effects.fetch_add(1, SeqCst) + 1
    }

    pub fn effects(&self) -> usize {
        self.effects.load(SeqCst)
    }

    pub fn stack(&self) -> stack::server::ServerStackBuilder {
        ServerStack::builder(caller()).clock(self.clock.clone()).store(self.store())
    }

    pub fn keys(&self) -> IdempotencyBuilder {
        IdempotencyLayer::server(caller()).clock(self.clock.clone()).store(self.store())
    }

    pub fn store(&self) -> MemoryStore {
        self.memory().build().unwrap()
    }

    pub fn memory(&self) -> MemoryStoreBuilder {
        MemoryStore::builder().clock(self.clock.clone())
    }

    /// Does what the words of the `script` header say, and answers with the number of its effect.
    pub fn handler(&self) -> Router {
        let rig = self.clone();
        Router::new().fallback(async move |headers: HeaderMap, _: Bytes| {
            let (work, mut status, mut effect) = (Work::current(), http::StatusCode::OK, 0);
            for word in
                headers.get("script").map_or("effect", |script| script.to_str().unwrap()).split(' ')
            {
                match word {
                    "effect" => effect = rig.effect(),
                    "commit" if work.commit().await.is_err() => {
                        return (http::StatusCode::BAD_GATEWAY, String::new());
                    }
                    "commit" => {}
                    "nothing" => work.nothing_happened(),
                    "secret" => work.keep_secret(),
                    "panic" => std::panic::resume_unwind(Box::new("scripted")),
                    _ if word.ends_with('s') => {
                        rig.sleep(humantime::parse_duration(word).unwrap()).await
                    }
                    _ => status = word.parse().unwrap(),
                }
            }
            (status, effect.to_string())
        })
    }

    pub fn app(&self, stack: stack::server::ServerStackBuilder) -> Router {
        self.handler().layer(stack.build().unwrap())
    }

    #[cfg(feature = "policy")]
    pub fn demo(&self) -> crate::demo::Demo {
        let rig = self.clone();
        crate::demo::Demo {
            clock: Arc::new(self.clock.clone()),
            effect: Arc::new(move |_, _| _ = rig.effect()),
        }
    }
}

pub fn caller() -> Caller {
    Caller::header("x-api-key")
}

/// A request in the making, from the caller `me.1` unless told otherwise.
pub struct Call(pub Request<Body>);

pub fn call(line: &str) -> Call {
    let (method, uri) = line.split_once(' ').unwrap();
    Call(Request::builder().method(method).uri(uri).body(Body::empty()).unwrap()).from("me.1")
}

pub fn keyed(script: &str) -> Call {
    call("POST /").key("k").script(script)
}

impl Call {
    pub fn header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.0.headers_mut().append(name, value.as_ref().try_into().unwrap());
        self
    }

    pub fn anonymous(mut self) -> Self {
        self.0.headers_mut().remove("x-api-key");
        self
    }

    pub fn from(self, caller: impl AsRef<[u8]>) -> Self {
        self.anonymous().header("x-api-key", caller)
    }

    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        self.header("idempotency-key", key)
    }

    pub fn script(self, script: &str) -> Self {
        self.header("script", script)
    }

    pub fn peer(mut self, address: &str) -> Self {
        self.0.extensions_mut().insert(address.parse::<std::net::SocketAddr>().unwrap());
        self
    }

    pub fn body(self, body: impl Into<Body>) -> Self {
        Self(self.0.map(|_| body.into()))
    }

    /// Sends the request in a task. Aborting the task is a hang-up.
    pub fn start<S, B>(self, service: &S) -> JoinHandle<Reply>
    where
        S: Service<Request<Body>, Response = Response<B>, Error: Debug, Future: Send>
            + Clone
            + Send
            + 'static,
        B: HttpBody,
    {
        let response = service.clone().oneshot(self.0);
        tokio::spawn(async {
            let response = response.await.unwrap();
            Reply::read(response).await
        })
    }

    pub async fn to<S, B>(self, service: &S) -> Reply
    where
        S: Service<Request<Body>, Response = Response<B>, Error: Debug, Future: Send>
            + Clone
            + Send
            + 'static,
        B: HttpBody,
    {
        tokio::time::timeout(secs(60), self.start(service))
            .await
            .expect("the request is stuck")
            .unwrap()
    }
}

/// Sends `count` requests at once, and returns how many were not refused with 429.
pub async fn admitted(app: &Router, count: usize, request: impl Fn(usize) -> Call) -> usize {
    let replies = futures_util::future::join_all((0..count).map(|n| request(n).to(app))).await;
    replies.iter().filter(|reply| reply.status != 429).count()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub extensions: http::Extensions,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Reply {
    pub async fn read(response: Response<impl HttpBody>) -> Self {
        let (parts, body) = response.into_parts();
        let body = body.map_err(Into::<BoxError>::into).collect().await.unwrap();
        let trailers = body.trailers().cloned();
        Self {
            status: parts.status.into(),
            headers: parts.headers,
            extensions: parts.extensions,
            body: body.to_bytes(),
            trailers,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn number(&self, name: &str) -> u64 {
        self.header(name).unwrap_or_else(|| panic!("no {name} in {self:?}")).parse().unwrap()
    }

    pub fn remaining(&self) -> u64 {
        self.number("x-ratelimit-remaining")
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// The status, and then the refusal's code or else the body, and then the replay marker.
    pub fn gist(&self) -> String {
        let what = match self.header("content-type") {
            Some("application/problem+json") => self.json()["code"].as_str().unwrap().to_owned(),
            _ => String::from_utf8_lossy(&self.body).into_owned(),
        };
        format!("{} {what} {}", self.status, self.header("idempotency-status").unwrap_or(""))
            .trim()
            .to_owned()
    }
}

pub type Feed = mpsc::UnboundedSender<Result<Frame<Bytes>, BoxError>>;

/// A body that has whatever is sent to it, and ends when the sender is dropped.
pub fn stream() -> (Feed, Body) {
    let (feed, mut frames) = mpsc::unbounded_channel();
    (
        feed,
        Body::new(StreamBody::new(futures_util::stream::poll_fn(move |cx| frames.poll_recv(cx)))),
    )
}

pub fn data(bytes: impl Into<Bytes>) -> Result<Frame<Bytes>, BoxError> {
    Ok(Frame::data(bytes.into()))
}

/// A service that gives `response` to its first request and panics at a second.
pub fn once(response: Response<Body>) -> Router {
    let response = Arc::new(Mutex::new(Some(response)));
    Router::new().fallback_service(tower::service_fn(move |_| {
        std::future::ready(Ok::<_, Infallible>(response.lock().take().expect("ran twice")))
    }))
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    Refuses,
    /// Fails, and says that nothing was sent.
    Unreachable,
    Hangs,
    /// Takes operations in, and carries them out once the fault is over.
    Paused,
    /// The next operation takes effect and is never answered.
    LosesOneReply,
}

/// A memory store as if across a network: each operation waits on the way there and back.
#[derive(Clone)]
pub struct Remote {
    store: MemoryStore,
    fault: Arc<watch::Sender<Fault>>,
    /// A caller whose charges fail, as if its part of a cluster were down.
    pub lost: Arc<Mutex<Option<Id>>>,
    pub log: Arc<Mutex<Vec<String>>>,
}

impl Remote {
    pub fn new(rig: &Rig) -> Self {
        Self {
            store: rig.memory().build().unwrap(),
            fault: Arc::default(),
            lost: Arc::default(),
            log: Arc::default(),
        }
    }

    /// The same store as another server reaches it, with faults of its own.
    pub fn another_way(&self) -> Self {
        Self { fault: Arc::default(), ..self.clone() }
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    fn send<T: Send + 'static>(
        &self,
        what: impl Debug,
        operation: impl FnOnce(MemoryStore) -> StoreFuture<T> + Send + 'static,
    ) -> StoreFuture<T> {
        self.log.lock().push(format!("{what:?}"));
        let (store, fault) = (self.store.clone(), *self.fault.borrow());
        let mut later = self.fault.subscribe();
        if fault == Fault::LosesOneReply {
            self.set(Fault::None);
        }
        StoreFuture::boxed(async move {
            tokio::task::yield_now().await;
            let result = match fault {
                Fault::Refuses => return Err(StoreError::new("connection refused")),
                Fault::Unreachable => return Err(StoreError::unsent("no route")),
                Fault::Paused => {
                    drop(later.wait_for(|fault| *fault != Fault::Paused).await);
                    operation(store).await
                }
                Fault::Hangs => std::future::pending().await,
                Fault::None | Fault::LosesOneReply => operation(store).await,
            };
            tokio::task::yield_now().await;
            if fault == Fault::LosesOneReply { std::future::pending().await } else { result }
        })
    }
}

impl Store for Remote {
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        if charges.iter().any(|charge| Some(charge.caller) == *self.lost.lock()) {
            return StoreFuture::ready(Err(StoreError::new("the shard is down")));
        }
        let charges = charges.to_vec();
        self.send(charges.clone(), move |store| store.charge(&charges))
    }

    fn claim(&self, &claim: &Claim) -> StoreFuture<Option<Record>> {
        self.send(claim, move |store| store.claim(&claim))
    }

    fn update(&self, &claim: &Claim, change: &Change) -> StoreFuture<bool> {
        let change = change.clone();
        self.send((claim, change.clone()), move |store| store.update(&claim, &change))
    }

    fn inspect(&self, &key: &Key) -> StoreFuture<Option<Record>> {
        self.send(key, move |store| store.inspect(&key))
    }

    fn forget(&self, &key: &Key) -> StoreFuture<bool> {
        self.send(key, move |store| store.forget(&key))
    }
}
