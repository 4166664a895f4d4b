use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Semaphore, mpsc};
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic::{Code, Request, Response, Status, Streaming};
use tower_steady::{
    Caller, ClientStack, GrpcChannel, ManualClock, Report, RetryPolicy, ServerStack, Work, stack,
};

pub use crate::bank::Amount;
pub use crate::bank::ledger_client::LedgerClient;
use crate::bank::ledger_server::Ledger;
pub use crate::bank::ledger_server::LedgerServer;

pub const BALANCE: &str = "/bank.Ledger/Balance";
pub const CHARGE: &str = "/bank.Ledger/Charge";
pub const HISTORY: &str = "/bank.Ledger/History";
pub const LEDGER: &str = "/bank.Ledger/{method}";

pub const RECEIPT: &[u8] = b"\0\xff\xfe\n";

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Turns a hang into a failure.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(secs(60), future).await.expect("hangs")
}

pub async fn until(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(millis(1)).await;
        }
    })
    .await
}

/// Runs `call`, which must wait for exactly these spans on `clock`, and lets each of them pass.
pub async fn waiting<T>(
    clock: &ManualClock,
    spans: impl IntoIterator<Item = Duration>,
    call: impl Future<Output = T>,
) -> T {
    let pass = async {
        for span in spans {
            until(|| clock.next_wake() == Some(span)).await;
            clock.advance(span);
        }
    };
    tokio::join!(soon(call), pass).0
}

/// A ledger whose handlers do what the words of the `script` metadata say.
///
/// Scripts for successive attempts are separated by `|`, and the last one repeats.
#[derive(Clone)]
pub struct Rig {
    pub server_clock: ManualClock,
    pub client_clock: ManualClock,
    effects: Arc<AtomicI64>,
    seen: Arc<Mutex<Vec<MetadataMap>>>,
    gate: Arc<Semaphore>,
}

impl Rig {
    pub fn new() -> Self {
        let (server_clock, client_clock, effects, seen) = Default::default();
        Self { server_clock, client_clock, effects, seen, gate: Arc::new(Semaphore::new(0)) }
    }

    pub fn effects(&self) -> i64 {
        self.effects.load(SeqCst)
    }

    pub fn runs(&self) -> usize {
        self.seen.lock().len()
    }

    /// What each run of a handler found under `name`.
    pub fn seen(&self, name: &str) -> Vec<String> {
        self.seen.lock().iter().map(|metadata| text(metadata, name).to_owned()).collect()
    }

    /// Lets one handler past the word `hold`.
    pub fn release(&self) {
        self.gate.add_permits(1);
    }

    pub fn service(&self) -> LedgerServer<Self> {
        LedgerServer::new(self.clone())
    }

    pub fn stack(&self) -> stack::server::ServerStackBuilder {
        ServerStack::builder(Caller::address())
            .key_scope(Caller::everyone())
            .store(
                tower_steady::store::MemoryStore::builder()
                    .clock(self.server_clock.clone())
                    .build()
                    .unwrap(),
            )
            .clock(self.server_clock.clone())
    }

    pub fn client_stack(&self) -> tower_steady::ClientStackBuilder {
        ClientStack::builder().clock(self.client_clock.clone()).retry(|retry| retry.policy(exact()))
    }

    pub fn serve(&self, stack: stack::server::ServerStackBuilder) -> Site {
        let (site, incoming) = Site::bind();
        let router = Server::builder().layer(stack.build().unwrap()).add_service(self.service());
        tokio::spawn(router.serve_with_incoming(incoming));
        site
    }

    /// Serves with none of the layers.
    pub fn serve_bare(&self) -> Site {
        self.serve_bare_with(Server::builder())
    }

    pub fn serve_bare_with(&self, mut server: Server) -> Site {
        let (site, incoming) = Site::bind();
        tokio::spawn(server.add_service(self.service()).serve_with_incoming(incoming));
        site
    }

    fn start(&self, metadata: &MetadataMap) -> Script {
        self.seen.lock().push(metadata.clone());
        let attempt = text(metadata, "grpc-previous-rpc-attempts").parse().unwrap_or(0);
        let script = text(metadata, "script").split('|').take(attempt + 1).last().unwrap();
        let words: Vec<_> = script.split_whitespace().map(str::to_owned).collect();
        Script { rig: self.clone(), words: words.into_iter(), cents: 0 }
    }
}

/// The default policy, without jitter.
pub fn exact() -> RetryPolicy {
    RetryPolicy::new().jitter(Duration::ZERO)
}

struct Script {
    rig: Rig,
    words: std::vec::IntoIter<String>,
    cents: i64,
}

impl Script {
    /// Runs to the next `send`, or to a status such as `14` or `8/400`, which has pushback.
    async fn next(&mut self) -> Result<Option<Amount>, Status> {
        for word in &mut self.words {
            match &*word {
                "send" => return Ok(Some(Amount { cents: self.cents })),
                "effect" => self.cents = self.rig.effects.fetch_add(1, SeqCst) + 1,
                "hold" => self.rig.gate.acquire().await.unwrap().forget(),
                "compute" => std::thread::sleep(millis(100)),
                "commit" => Work::current().commit().await.unwrap(),
                "nothing" => Work::current().nothing_happened(),
                "secret" => Work::current().keep_secret(),
                "left" => self.cents = Work::current().time_left().unwrap().as_millis() as i64,
                "panic" => std::panic::resume_unwind(Box::new("scripted")),
                _ => {
                    let (code, pushback) = word.split_once('/').unwrap_or((&word, ""));
                    let mut metadata = receipt();
                    if !pushback.is_empty() {
                        metadata.insert("grpc-retry-pushback-ms", pushback.parse().unwrap());
                    }
                    let (code, details) = (Code::from_i32(code.parse().unwrap()), RECEIPT.into());
                    return Err(Status::with_details_and_metadata(code, "né", details, metadata));
                }
            }
        }
        Ok(None)
    }

    async fn unary(mut self) -> Reply<Amount> {
        self.next().await?;
        Ok(respond(Amount { cents: self.cents }))
    }

    fn stream(self) -> Amounts {
        let next = async |mut script: Self| Ok(script.next().await?.map(|sent| (sent, script)));
        stream::try_unfold(self, next).boxed()
    }
}

fn receipt() -> MetadataMap {
    let mut metadata = MetadataMap::new();
    metadata.append("clerk", "ada".parse().unwrap());
    metadata.append("clerk", "bob".parse().unwrap());
    metadata.insert_bin("receipt-bin", MetadataValue::from_bytes(RECEIPT));
    metadata
}

#[track_caller]
pub fn assert_receipt(metadata: &MetadataMap) {
    assert_eq!(metadata.get_all("clerk").iter().collect::<Vec<_>>(), ["ada", "bob"]);
    assert_eq!(metadata.get_bin("receipt-bin").unwrap().to_bytes().unwrap(), RECEIPT);
}

fn respond<T>(message: T) -> Response<T> {
    Response::from_parts(receipt(), message, Default::default())
}

pub type Reply<T> = Result<Response<T>, Status>;
type Amounts = BoxStream<'static, Result<Amount, Status>>;

#[tonic::async_trait]
impl Ledger for Rig {
    type HistoryStream = Amounts;
    type ExchangeStream = Amounts;

    async fn balance(&self, request: Request<Amount>) -> Reply<Amount> {
        self.start(request.metadata()).unary().await
    }

    async fn charge(&self, request: Request<Amount>) -> Reply<Amount> {
        self.start(request.metadata()).unary().await
    }

    /// Sends its headers first, so a status comes in trailers.
    async fn history(&self, request: Request<Amount>) -> Reply<Amounts> {
        Ok(respond(self.start(request.metadata()).stream()))
    }

    /// Reads everything, runs its script, and answers with the sum.
    async fn deposit(&self, request: Request<Streaming<Amount>>) -> Reply<Amount> {
        let script = self.start(request.metadata());
        let add = async |sum, amount: Amount| Ok(sum + amount.cents);
        let cents = request.into_inner().try_fold(0, add).await?;
        script.unary().await?;
        Ok(respond(Amount { cents }))
    }

    /// Runs its script, and then echoes.
    async fn exchange(&self, request: Request<Streaming<Amount>>) -> Reply<Amounts> {
        self.start(request.metadata()).unary().await?;
        Ok(respond(request.into_inner().boxed()))
    }
}

/// Where a server listens.
#[derive(Clone, Copy)]
pub struct Site(pub SocketAddr);

impl Site {
    pub fn bind() -> (Self, TcpIncoming) {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        (Self(incoming.local_addr().unwrap()), incoming.with_nodelay(Some(true)))
    }

    pub fn axum(app: axum::Router) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let site = Self(listener.local_addr().unwrap());
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(
            axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), app).into_future(),
        );
        site
    }

    /// Answers every call with `start`, and then neither goes on nor ends.
    pub fn stalling_after(start: &'static [u8]) -> Self {
        Self::axum(axum::Router::new().fallback(async move || {
            let body = stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending());
            ([("content-type", "application/grpc")], axum::body::Body::from_stream(body))
        }))
    }

    pub fn url(self, path: &str) -> String {
        format!("http://{}{path}", self.0)
    }

    pub fn channel(self) -> Channel {
        Channel::from_shared(self.url("")).unwrap().connect_lazy()
    }

    pub fn plain(self) -> LedgerClient<Channel> {
        LedgerClient::new(self.channel())
    }

    pub fn steady(
        self,
        stack: tower_steady::ClientStackBuilder,
    ) -> LedgerClient<GrpcChannel<Channel>> {
        LedgerClient::new(stack.build().unwrap().grpc(self.channel()))
    }

    /// A client with no timer of its own, so every status is the server's.
    pub fn patient(self) -> LedgerClient<Client<HttpConnector, tonic::body::Body>> {
        LedgerClient::with_origin(http2(), self.url("").parse().unwrap())
    }

    /// Makes a call by hand. Returns the response, and whether its headers ended the stream.
    pub async fn raw(self, path: &str) -> (http::Response<Bytes>, bool) {
        let request =
            http::Request::post(self.url(path)).header("content-type", "application/grpc");
        let body = tonic::body::Body::new(tower_steady::Body::from(framed(0)));
        let (head, body) = http2().request(request.body(body).unwrap()).await.unwrap().into_parts();
        let is_trailers_only = http_body::Body::is_end_stream(&body);
        let body = body.collect().await.unwrap().to_bytes();
        (http::Response::from_parts(head, body), is_trailers_only)
    }
}

pub fn http2() -> Client<HttpConnector, tonic::body::Body> {
    Client::builder(TokioExecutor::new()).http2_only(true).build_http()
}

pub fn framed(cents: i64) -> Vec<u8> {
    let message = Amount { cents }.encode_to_vec();
    [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat()
}

pub fn call(script: &str) -> Request<Amount> {
    Request::new(Amount::default()).with("script", script)
}

pub fn keyed(script: &str) -> Request<Amount> {
    call(script).key("k")
}

pub fn amounts(cents: impl IntoIterator<Item = i64>) -> Request<BoxStream<'static, Amount>> {
    let amounts: Vec<_> = cents.into_iter().map(|cents| Amount { cents }).collect();
    Request::new(stream::iter(amounts).boxed())
}

/// A request stream that stays open until its sender is dropped.
pub fn open_stream() -> (mpsc::UnboundedSender<i64>, Request<BoxStream<'static, Amount>>) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let cents = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (sender, Request::new(cents.map(|cents| Amount { cents }).boxed()))
}

pub trait RequestExt: Sized {
    fn with(self, name: &'static str, value: &str) -> Self;
    fn reporting(self, report: &Report) -> Self;

    fn key(self, key: &str) -> Self {
        self.with("idempotency-key", key)
    }

    fn timeout(self, timeout: &str) -> Self {
        self.with("grpc-timeout", timeout)
    }
}

impl<T> RequestExt for Request<T> {
    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.metadata_mut().insert(name, value.parse().unwrap());
        self
    }

    fn reporting(mut self, report: &Report) -> Self {
        self.extensions_mut().insert(report.clone());
        self
    }
}

/// The value under `name`, or the empty string.
pub fn text<'a>(metadata: &'a MetadataMap, name: &str) -> &'a str {
    metadata.get(name).map_or("", |value| value.to_str().unwrap())
}

pub fn cents(reply: Reply<Amount>) -> i64 {
    reply.unwrap().into_inner().cents
}

pub fn code<T>(reply: Result<T, Status>) -> Code {
    reply.err().map_or(Code::Ok, |status| status.code())
}

/// A refusal's code, its name and its pushback.
pub fn refusal<T>(reply: Result<T, Status>) -> String {
    let status = reply.err().expect("not refused");
    let name = status.message().split(':').next().unwrap();
    let pushback = text(status.metadata(), "grpc-retry-pushback-ms");
    format!("{:?} {name} {pushback}", status.code()).trim_end().to_owned()
}

pub async fn next(stream: &mut Streaming<Amount>) -> Result<Option<i64>, Status> {
    Ok(soon(stream.message()).await?.map(|amount| amount.cents))
}

/// Every message of a stream, and the code that it ends with.
pub async fn drain(reply: Reply<Streaming<Amount>>) -> (Vec<i64>, Code) {
    let (mut stream, mut all) = (reply.unwrap().into_inner(), Vec::new());
    loop {
        match next(&mut stream).await {
            Ok(Some(cents)) => all.push(cents),
            end => return (all, code(end)),
        }
    }
}
