//! Times services in interleaved rounds, so that a busy moment falls on all of them alike.

use std::fmt::Debug;
use std::future::poll_fn;
use std::hint::black_box;
use std::pin::{Pin, pin};
use std::time::{Duration, Instant};

use http::{Request, Response};
use http_body::Body as _;
use tower::Service;

/// A service and the requests that it is sent.
pub trait Contender: Send {
    /// Gets ready for a round, off the clock.
    fn prepare(&mut self) {}

    /// Sends `count` requests, and returns how long they took.
    fn run(&mut self, count: u64) -> Pin<Box<dyn Future<Output = Duration> + Send + '_>>;
}

pub type Side = Box<dyn Contender>;

/// Sends `service` the requests numbered 0, 1, 2…, each of which must be answered with `status`.
pub fn side<S, B>(service: S, request: impl Requests<B>, status: u16) -> Side
where
    S: Target<B>,
    B: Send + 'static,
{
    Box::new(Driver { service, renew: None::<fn() -> S>, request, status, sent: 0 })
}

/// Like [`side`], with a new service for each round, so that its store does not grow for ever.
pub fn renewed<S, B>(
    make: impl Fn() -> S + Send + 'static,
    request: impl Requests<B>,
    status: u16,
) -> Side
where
    S: Target<B>,
    B: Send + 'static,
{
    Box::new(Driver { service: make(), renew: Some(make), request, status, sent: 0 })
}

pub trait Requests<B>: Fn(u64) -> Request<B> + Send + 'static {}
impl<B, F: Fn(u64) -> Request<B> + Send + 'static> Requests<B> for F {}

pub trait Target<B>:
    Service<Request<B>, Response = Response<Self::Body>, Error: Debug + Send, Future: Send>
    + Send
    + 'static
{
    type Body: http_body::Body<Data: Send, Error: Debug> + Send;
}

impl<B, R, S> Target<B> for S
where
    S: Service<Request<B>, Response = Response<R>, Error: Debug + Send, Future: Send>
        + Send
        + 'static,
    R: http_body::Body<Data: Send, Error: Debug> + Send,
{
    type Body = R;
}

struct Driver<S, M, F> {
    service: S,
    renew: Option<M>,
    request: F,
    status: u16,
    sent: u64,
}

impl<S, M, F, B> Contender for Driver<S, M, F>
where
    S: Target<B>,
    M: Fn() -> S + Send,
    F: Fn(u64) -> Request<B> + Send,
    B: Send + 'static,
{
    fn prepare(&mut self) {
        if let Some(make) = &self.renew {
            self.service = make();
        }
    }

    fn run(&mut self, count: u64) -> Pin<Box<dyn Future<Output = Duration> + Send + '_>> {
        Box::pin(async move {
            let start = Instant::now();
            for number in self.sent..self.sent + count {
                let request = black_box((self.request)(number));
                assert_eq!(send(&mut self.service, request).await, self.status);
            }
            self.sent += count;
            start.elapsed()
        })
    }
}

/// Sends one request, reads the response to its end, and returns its status.
#[inline]
pub async fn send<S, B>(service: &mut S, request: Request<B>) -> u16
where
    S: Target<B>,
{
    poll_fn(|cx| service.poll_ready(cx)).await.unwrap();
    let (head, body) = service.call(request).await.unwrap().into_parts();
    let mut body = pin!(body);
    while let Some(frame) = poll_fn(|cx| body.as_mut().poll_frame(cx)).await {
        black_box(&frame.unwrap());
    }
    black_box(&head).status.as_u16()
}

/// Runs `work` as a task on a runtime of one thread, as a server runs a connection.
pub fn in_task<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::spawn(work).await.unwrap() })
}

/// Gets `side` ready, and lets whatever its last round left behind finish.
pub async fn prepare(side: &mut Side) {
    side.prepare();
    tokio::task::yield_now().await;
}

/// The nanoseconds that a request took on each side, in each round.
pub async fn rounds(sides: &mut [Side], rounds: usize, batch: u64) -> Vec<Vec<f64>> {
    let mut times = vec![Vec::new(); sides.len()];
    for round in 0..rounds {
        for turn in 0..sides.len() {
            let place = (round + turn) % sides.len();
            prepare(&mut sides[place]).await;
            times[place].push(sides[place].run(batch).await.as_nanos() as f64 / batch as f64);
        }
    }
    times
}

/// The median of what `times` took beyond `bare` in the same round.
pub fn overhead(times: &[f64], bare: &[f64]) -> f64 {
    median(times.iter().zip(bare).map(|(time, bare)| time - bare))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Whether the command line asks for `name`: by a part of it, or by naming nothing.
pub fn is_wanted(name: &str) -> bool {
    let mut filters = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).peekable();
    filters.peek().is_none() || filters.any(|filter| name.contains(&filter))
}
