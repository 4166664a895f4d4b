use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::{HeaderMap, HeaderName, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, service_fn};
use tower_steady::ClientStackBuilder;
use tower_steady::{
    Body, CallError, ClientService, ClientStack, Clock, HttpBody, ManualClock, Report, RetryPolicy,
};

pub type Wire = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;
pub type Outcome = Result<Response<Body>, CallError>;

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

/// The default policy without its jitter.
pub fn exact() -> RetryPolicy {
    RetryPolicy::new().jitter(Duration::ZERO)
}

#[derive(Clone)]
pub struct Rig {
    pub clock: ManualClock,
    start: Instant,
}

impl Rig {
    pub fn new() -> Self {
        let clock = ManualClock::new();
        Self { start: clock.now(), clock }
    }

    pub fn now(&self) -> Duration {
        self.clock.now() - self.start
    }

    pub async fn sleep(&self, span: Duration) {
        self.clock.sleep_until(self.clock.now() + span).await;
    }

    /// Runs `work`, moving the clock to the next timer whenever nothing else can happen.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                done = &mut work => return done,
                () = idle() => self.clock.advance(self.clock.next_wake().expect("the work hangs")),
            }
        }
    }

    /// Runs the calls at once, each in a task of its own.
    pub async fn all<F>(&self, calls: impl IntoIterator<Item = F>) -> Vec<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let tasks: Vec<_> = calls.into_iter().map(tokio::spawn).collect();
        self.run(stream::iter(tasks).then(async |task| task.await.unwrap()).collect()).await
    }

    /// A stack on this clock, with no jitter.
    pub fn stack(&self) -> ClientStackBuilder {
        ClientStack::builder().clock(self.clock.clone()).retry(|retry| retry.policy(exact()))
    }

    /// A stack that only paces.
    pub fn pacer(&self) -> ClientStackBuilder {
        self.stack().retry(|retry| retry.policy(exact().max_retries(0)))
    }

    /// A server whose nth answer is `script(n, request)`.
    pub fn mock(&self, script: impl Fn(usize, &Parts) -> Reply + Send + Sync + 'static) -> Mock {
        let (rig, script, seen) =
            (self.clone(), Arc::new(script), Arc::new(Mutex::new(Vec::new())));
        let log = seen.clone();
        let wire = service_fn(move |request: Request<Body>| {
            let (rig, script, log) = (rig.clone(), script.clone(), log.clone());
            async move {
                let (head, body) = request.into_parts();
                let count = log.lock().len();
                let reply = script(count, &head);
                let body = if reply.connects { body } else { Body::empty() }.collect().await?;
                let (trailers, body) = (body.trailers().cloned(), body.to_bytes());
                log.lock().push(Seen { at: rig.now(), head, body, trailers });
                rig.sleep(reply.delay).await;
                Ok(reply.result?)
            }
        });
        Mock { wire: Wire::new(wire), seen }
    }

    /// A server that gives `first`, and then 200.
    pub fn then_ok(&self, first: impl IntoIterator<Item = Reply>) -> Mock {
        let first = Mutex::new(Vec::from_iter(first).into_iter());
        self.mock(move |_, _| first.lock().next().unwrap_or_else(|| reply(200, "")))
    }
}

pub struct Mock {
    pub wire: Wire,
    seen: Arc<Mutex<Vec<Seen>>>,
}

#[derive(Clone)]
pub struct Seen {
    pub at: Duration,
    pub head: Parts,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Mock {
    pub fn behind(&self, stack: ClientStackBuilder) -> ClientService<Wire> {
        stack.build().unwrap().wrap(self.wire.clone())
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }

    pub fn count(&self) -> usize {
        self.seen.lock().len()
    }

    /// When each request arrived, in milliseconds.
    pub fn times(&self) -> Vec<u128> {
        self.seen.lock().iter().map(|seen| seen.at.as_millis()).collect()
    }

    /// Each request's header `name`, or "".
    pub fn header(&self, name: &str) -> Vec<String> {
        let text = |seen: &Seen| {
            seen.head.headers.get(name).map_or("", |value| value.to_str().unwrap()).to_owned()
        };
        self.seen.lock().iter().map(text).collect()
    }
}

pub struct Reply {
    result: io::Result<Response<Body>>,
    delay: Duration,
    /// If not, the request is not read.
    connects: bool,
}

/// Headers from `name: value` lines.
pub fn headers(lines: &str) -> HeaderMap {
    let pairs = lines.lines().map(|line| line.split_once(": ").unwrap());
    pairs
        .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()))
        .collect()
}

pub fn reply(status: u16, lines: &str) -> Reply {
    let mut response = Response::builder().status(status).body(Body::empty()).unwrap();
    *response.headers_mut() = headers(lines);
    Reply { result: Ok(response), delay: Duration::ZERO, connects: true }
}

pub fn fault(kind: ErrorKind) -> Reply {
    Reply {
        result: Err(kind.into()),
        delay: Duration::ZERO,
        connects: kind != ErrorKind::ConnectionRefused,
    }
}

impl Reply {
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn body(self, body: impl Into<Body>) -> Self {
        Self { result: self.result.map(|response| response.map(|_| body.into())), ..self }
    }
}

/// A request from `METHOD /path`, followed by header lines.
pub fn ask(text: &str) -> Request<Body> {
    let (line, rest) = text.split_once('\n').unwrap_or((text, ""));
    let (method, target) = line.split_once(' ').unwrap();
    let origin = if target.starts_with('/') { "http://localhost" } else { "" };
    let request = Request::builder().method(method).uri(format!("{origin}{target}"));
    let mut request = request.body(Body::empty()).unwrap();
    *request.headers_mut() = headers(rest);
    request
}

pub fn with<T: Clone + Send + Sync + 'static>(
    mut request: Request<Body>,
    extension: T,
) -> Request<Body> {
    request.extensions_mut().insert(extension);
    request
}

pub fn data(text: &'static str) -> Result<Frame<Bytes>, BoxError> {
    Ok(Frame::data(text.into()))
}

/// A body of unknown length.
pub fn streamed(frames: impl IntoIterator<Item = Result<Frame<Bytes>, BoxError>>) -> Body {
    Body::new(StreamBody::new(stream::iter(Vec::from_iter(frames))))
}

/// A body that is open until its sender is dropped.
pub fn open() -> (mpsc::UnboundedSender<Result<Frame<Bytes>, BoxError>>, Body) {
    let (sender, mut frames) = mpsc::unbounded_channel();
    (sender, Body::new(StreamBody::new(stream::poll_fn(move |cx| frames.poll_recv(cx)))))
}

pub async fn text(body: impl HttpBody) -> String {
    let bytes = body.collect().await.map_err(Into::<BoxError>::into).unwrap().to_bytes();
    String::from_utf8(bytes.into()).unwrap()
}

/// The status, or 0 for an error.
pub fn status(outcome: &Outcome) -> u16 {
    outcome.as_ref().map_or(0, |response| response.status().as_u16())
}

pub fn report(outcome: &Outcome) -> Report {
    outcome.as_ref().map_or_else(|error| error.report().clone(), Report::of)
}

/// Serves `app` on a free loopback port, over HTTP/1 and HTTP/2, and returns its URL.
#[cfg(feature = "hyper")]
pub async fn serve(app: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

/// A loopback port that refuses connections for as long as the socket is kept.
#[cfg(feature = "hyper")]
pub fn deaf() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

/// A stack for real sockets, whose waits are too short to slow the tests.
#[cfg(feature = "hyper")]
pub fn quick() -> ClientStackBuilder {
    ClientStack::builder()
        .retry(|retry| retry.policy(RetryPolicy::new().backoff(millis(2))).seed(1))
}

/// A path segment for each number that does not look like an identifier.
pub fn word(number: usize) -> String {
    number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect()
}
