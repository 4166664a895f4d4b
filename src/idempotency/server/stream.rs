//! Recording a streamed response while its first caller reads it.
//!
//! A task takes a frame from the handler only when the caller asks for one, so a slow reader slows its
//! own stream. If the caller leaves or stalls, the task goes on alone, so that a retry finds the result.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::StreamBody;
use tokio::sync::{mpsc, oneshot};
use tracing::Instrument;

use super::lease::Lease;
use super::spool::Spool;
use super::{KeyPolicy, Server, record};
use crate::body::Body;
use crate::clock::{FOREVER, poll_lazily, until};
use crate::heap::BoxError;
use crate::work::{Deadline, Event, Held, Tracker, spawn};

/// How long a caller may read nothing before the recording goes on without it.
const STALL: Duration = Duration::from_secs(30);

/// A caller's request for the next data. It is dropped unanswered when the recording is over.
type Demand = oneshot::Sender<Bytes>;

pub(super) struct Recorder {
    server: Arc<Server>,
    policy: Arc<KeyPolicy>,
    status: StatusCode,
    headers: HeaderMap,
    /// The size that the body gives for itself, and the length after which a client sees the end.
    size: Option<u64>,
    length: Option<u64>,
    source: Body,
    spool: Spool,
    /// How much of the spool the caller has had.
    sent: u64,
}

enum Step {
    Demand(Option<Demand>),
    Frame(Option<Result<Frame<Bytes>, BoxError>>),
    Stalled,
    OutOfTime,
}

impl Recorder {
    pub(super) fn new(
        server: &Arc<Server>,
        policy: &Arc<KeyPolicy>,
        response: &Parts,
        size: Option<u64>,
        source: Body,
        spool: Spool,
    ) -> Self {
        let declared =
            response.headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
        let (server, policy, headers) = (server.clone(), policy.clone(), response.headers.clone());
        let (status, length) = (response.status, size.or(declared));
        Self { server, policy, status, headers, size, length, source, spool, sent: 0 }
    }

    /// Returns the caller's end of the stream. `error` is how the body has already failed.
    pub(super) fn start<B>(
        self,
        lease: Lease,
        held: Option<Held>,
        error: Option<BoxError>,
    ) -> Body<B> {
        let ((demands, wanted), (last, rest)) = (mpsc::unbounded_channel(), oneshot::channel());
        let (left, unfinished) = (self.size, self.server.keys.background.begin());
        let task = async move {
            let _kept = (unfinished, held);
            let _ = last.send(self.run(lease, wanted, error).await);
        };
        spawn(task.in_current_span());
        Body::boxed(Relay { demands, next: None, ending: Some(rest), rest: VecDeque::new(), left })
    }

    /// Settles the key, and returns what is left for the caller to read by itself.
    async fn run(
        mut self,
        lease: Lease,
        mut demands: mpsc::UnboundedReceiver<Demand>,
        error: Option<BoxError>,
    ) -> [Body; 2] {
        let (server, tracker) = (self.server.clone(), lease.tracker().clone());
        let (keys, limit) = (&server.keys, server.supervisor.run_limit(None));
        let mut outcome = error.map_or(Ok(false), Err);
        let whole = {
            let recording = pin!(async {
                if outcome.is_ok() {
                    outcome = self.record(&mut demands, &tracker, &limit).await;
                }
                outcome.as_ref().ok().filter(|is_whole| **is_whole)?;
                let loading = self.spool.load(keys);
                until(loading, || keys.store.time.sleep(STALL)).await?.ok()
            });
            lease
                .keep_during(|| Deadline::after(&keys.store.time, FOREVER), recording)
                .await
                .flatten()
        };
        drop(demands);
        let Self { policy, status, headers, source, spool, sent, .. } = self;
        match whole {
            Some((data, _room)) => {
                let trailers = spool.trailers.as_deref();
                record::finish(lease, &policy, status, &headers, &data, trailers).await;
            }
            None => lease.settle(Event::Respond, || None).await,
        }
        let rest = match outcome {
            Ok(true) => Body::empty(),
            Ok(false) => source,
            Err(error) => Body::new(StreamBody::new(futures_util::stream::iter([Err(error)]))),
        };
        [spool.into_body(sent), rest]
    }

    /// Returns whether the body ended within the limits. Data that would complete it is not sent.
    async fn record(
        &mut self,
        demands: &mut mpsc::UnboundedReceiver<Demand>,
        tracker: &Tracker,
        limit: &Deadline,
    ) -> Result<bool, BoxError> {
        let keys = self.server.keys.clone();
        let (mut demand, mut detached, mut goes_alone) = (None::<Demand>, None, false);
        let (mut out_of_time, mut stall) = (pin!(limit.passed()), pin!(None));
        loop {
            let size = self.length.unwrap_or(0);
            let is_too_large = self.spool.len() > self.policy.max_response_bytes as u64;
            if is_too_large || self.spool.account(&keys, size).await.is_err() {
                return Ok(false);
            }
            if self.spool.trailers.is_some() || self.source.is_end_stream() {
                return Ok(true);
            }
            let is_complete = self.length == Some(self.spool.len());
            if let Some(demand) = demand.take_if(|_| self.sent < self.spool.len() && !is_complete) {
                let data = self.spool.read(self.sent).await?;
                self.send(demand, data);
            }
            tokio::task::coop::consume_budget().await;
            let step = poll_fn(|cx| {
                if out_of_time.as_mut().poll(cx).is_ready() {
                    return Poll::Ready(Step::OutOfTime);
                }
                if detached.is_none()
                    && let Poll::Ready(demand) = demands.poll_recv(cx)
                {
                    return Poll::Ready(Step::Demand(demand));
                }
                if demand.is_some() || goes_alone || is_complete {
                    return Pin::new(&mut self.source).poll_frame(cx).map(Step::Frame);
                }
                poll_lazily(stall.as_mut(), cx, || keys.store.time.sleep(STALL))
                    .map(|()| Step::Stalled)
            });
            match step.await {
                Step::Demand(next) => {
                    detached = next.is_none().then(|| keys.background.detach(tracker));
                    (goes_alone, demand) = (next.is_none(), next);
                    stall.set(None);
                }
                Step::Frame(None) => return Ok(true),
                Step::Frame(Some(frame)) => {
                    let frame = frame?;
                    let data = frame.data_ref().filter(|data| !data.is_empty()).cloned();
                    let is_next = self.sent == self.spool.len();
                    self.spool.push(frame);
                    let is_last =
                        self.length == Some(self.spool.len()) || self.source.is_end_stream();
                    if let Some(data) = data.filter(|_| is_next && !is_last)
                        && let Some(demand) = demand.take()
                    {
                        self.send(demand, data);
                    }
                }
                Step::Stalled => goes_alone = true,
                Step::OutOfTime => return Ok(false),
            }
        }
    }

    fn send(&mut self, demand: Demand, data: Bytes) {
        self.sent += data.len() as u64;
        // A caller who has left changes nothing.
        let _ = demand.send(data);
    }
}

/// The first caller's end of a [`Recorder`].
struct Relay {
    demands: mpsc::UnboundedSender<Demand>,
    next: Option<oneshot::Receiver<Bytes>>,
    /// `None` once the recording is over, and the `rest` has come.
    ending: Option<oneshot::Receiver<[Body; 2]>>,
    rest: VecDeque<Body>,
    left: Option<u64>,
}

impl Relay {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(ending) = &mut self.ending {
            let next = self.next.get_or_insert_with(|| {
                let (demand, next) = oneshot::channel();
                let _ = self.demands.send(demand);
                next
            });
            let data = ready!(Pin::new(next).poll(cx));
            self.next = None;
            if let Ok(data) = data {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            let rest = ready!(Pin::new(ending).poll(cx));
            self.ending = None;
            self.rest = rest.map_err(|_| "the response body broke off")?.into();
        }
        while let Some(body) = self.rest.front_mut() {
            match ready!(Pin::new(body).poll_frame(cx)) {
                None => _ = self.rest.pop_front(),
                frame => return Poll::Ready(frame),
            }
        }
        Poll::Ready(None)
    }
}

impl http_body::Body for Relay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(self.poll_next(cx));
        if let Some(data) = frame.iter().flatten().find_map(Frame::data_ref) {
            self.left = self.left.map(|left| left.saturating_sub(data.len() as u64));
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
