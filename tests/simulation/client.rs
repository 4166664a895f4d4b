//! A hyper client with the client stack, whose attempts go to any server, as if through a balancer.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::time::{Instant, sleep, timeout};
use tower_steady::{
    Body, CallError, CallTimeout, ClientService, ClientStack, Report, RetryPolicy, Transport,
};
use turmoil::net::TcpStream;

use crate::world::*;

/// One call, planned before the run.
#[derive(Clone)]
pub struct Call {
    pub order: Order,
    pub client: usize,
    pub start: Duration,
    /// Without one, the stack makes the key.
    pub own_key: Option<String>,
    pub report: Report,
}

pub async fn make_calls(world: Arc<World>, calls: Vec<Call>) -> turmoil::Result {
    let keyed = Route::ALL.into_iter().filter(|route| route.is_keyed());
    let policy = RetryPolicy::new().max_retries(5).backoff(millis(100));
    let stack = keyed
        .fold(ClientStack::builder(), |builder, route| builder.keys(route.line()))
        .retry(|retry| retry.policy(policy).seed(world.number(0..u64::MAX)))
        .clock(world.clock(1.0))
        .build()?;
    let client = stack.wrap(transport(world.clone()));
    for call in calls {
        tokio::spawn(make_call(world.clone(), client.clone(), call));
    }
    std::future::pending().await
}

async fn make_call(world: Arc<World>, client: ClientService<impl Transport>, call: Call) {
    let Call { order, start, own_key, report, .. } = call;
    sleep(start).await;
    let deadline = world.millis(500..7000);
    let mut limits = CallTimeout::new().attempt(millis(world.pick(&[400, 900, 3000, 3000])));
    if !world.has(Sabotage::NoDeadline) {
        limits = limits.deadline(deadline);
    }
    let (method, path) = order.route.line().split_once(' ').unwrap();
    let mut request = Request::builder()
        .method(method)
        .uri(format!("http://api{path}?order={}", order.id))
        .header("x-api-key", order.caller)
        .extension(order)
        .extension(limits)
        .extension(report);
    if let Some(key) = own_key {
        request = request.header("idempotency-key", key);
    }
    let body = if method == "GET" { Body::empty() } else { Body::from("5 credits") };
    let patience = if world.chance(0.1) { world.millis(0..2000) } else { 2 * deadline };
    let (started, sending) = (Instant::now(), { client }.send(request.body(body).unwrap()));
    let ending = timeout(patience, async { read(sending.await).await }).await;
    let (ending, took) = (ending.unwrap_or(Ending::HungUp), started.elapsed());
    world.note(Event::Ended { order, ending, took, deadline });
}

async fn read(result: Result<Response<Body>, CallError>) -> Ending {
    let response = match result {
        Ok(response) => response,
        Err(error) => {
            let (is_never_sent, is_timeout) = (error.is_never_sent(), error.is_timeout());
            return Ending::Error { is_never_sent, is_timeout };
        }
    };
    let number = |name| response.headers().get(name)?.to_str().ok()?.parse().ok();
    let receipt = number("x-receipt").zip(number("x-lines"));
    let (status, is_replay) = (response.status().into(), Report::of(&response).is_replay());
    let body = response.into_body().collect().await.ok();
    Ending::Response {
        status,
        is_replay,
        receipt: receipt.map(|(attempt, lines)| Receipt { attempt, lines }),
        body: body.map(|body| String::from_utf8_lossy(&body.to_bytes()).into_owned()),
    }
}

fn transport(world: Arc<World>) -> impl Transport {
    let connect = tower::service_fn(|uri: Uri| {
        Box::pin(async move {
            io::Result::Ok(Socket(TokioIo::new(
                TcpStream::connect((uri.host().unwrap(), 80)).await?,
            )))
        })
    });
    // Idle connections and reset streams would expire by the real clock.
    let client = Client::builder(TokioExecutor::new())
        .pool_idle_timeout(None)
        .http2_max_concurrent_reset_streams(0)
        .http2_only(world.is_http2)
        .build(connect);
    tower::service_fn(move |mut request: Request<Body>| {
        let mut attempts = world.attempts.lock();
        let id = attempts.len();
        attempts.push(Attempt { id, order: *request.extensions().get().unwrap() });
        request.headers_mut().insert("x-attempt", id.into());
        if let Some(key) = request.headers_mut().get_mut("idempotency-key")
            && world.has(Sabotage::NoStableKey)
        {
            *key = id.into();
        }
        let (server, target) = (world.index(SERVERS), request.uri().path_and_query().unwrap());
        *request.uri_mut() = format!("http://server{server}{target}").parse().unwrap();
        client.request(request)
    })
}

struct Socket(TokioIo<TcpStream>);

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl Write for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
