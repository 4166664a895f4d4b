//! One call of a client, over all its attempts: what the layers on that side share.
//!
//! Each layer's work is a [`Step`], which takes the [`Call`] and passes it to the [`Next`]. The
//! response comes back in the call too, so that no step has to move it. A stack chains its steps in one future. A layer that is used alone runs its one step in the same way.

mod deadline;
mod error;
mod fault;
mod head;
mod peek;
mod recording;
mod report;
mod service;
mod step;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Uri};

pub(crate) use self::deadline::Deadline;
pub use self::error::CallError;
pub(crate) use self::error::Kind;
#[cfg(feature = "reqwest")]
pub(crate) use self::fault::Evidence;
pub(crate) use self::fault::{Fault, Judged};
use self::head::RequestHead;
pub(crate) use self::peek::Peeked;
pub(crate) use self::recording::RequestBody;
pub use self::report::{Report, Stop};
pub use self::service::ClientService;
pub(crate) use self::service::Runs;
pub(crate) use self::step::{CallFuture, Chain, Detached, Next, Step, StepService};
pub use self::transport::Transport;
pub(crate) use self::transport::{Failed, send_over};
use crate::body::{Body, HttpBody};
use crate::clock::Time;
use crate::destination::{Destination, Destinations, Pacing};
use crate::head::Head;
use crate::heap::boxed;
use crate::wire::{allowance, grpc};
use crate::work::Work;

/// A request, and what the steps have found out about it.
pub(crate) struct Call {
    pub(crate) head: RequestHead,
    pub(crate) body: RequestBody,
    /// The answer to the current attempt, once that has returned `Ok`.
    pub(crate) response: Response<Body>,
    pub(crate) report: Report,
    pub(crate) context: Context,
    /// Sending the request twice does no harm.
    pub(crate) is_repeatable: bool,
    /// The user judges each outcome, and may call for a pause even after a success.
    pub(crate) has_classifier: bool,
    /// The current attempt's response is [routine](allowance::is_routine).
    pub(crate) is_routine: bool,
    /// Where the current attempt goes, if that is not where the request says.
    replica: Option<Box<Uri>>,
    destination: Option<Arc<Destination>>,
    /// What pacing made of the current attempt.
    pub(crate) pacing: Option<Box<Pacing>>,
    /// The start of the current attempt's response, once it has been read.
    pub(crate) excerpt: Option<Box<Bytes>>,
}

/// What outer steps tell inner ones. Between separate layers it rides in the request's extensions.
#[derive(Clone, Default)]
pub(crate) struct Context {
    /// When the whole call must be over. No step begins a wait that would outlast it.
    pub(crate) deadline: Option<Deadline>,
    knows_deadline: bool,
    /// The deadline of the handler that makes the call does not bind it.
    is_exempt: bool,
    /// The request carries a key which the server honours, whatever the header's name.
    pub(crate) is_keyed: bool,
    /// The call fetches the rest of another call's response.
    pub(crate) is_resumption: bool,
    /// Tells transports apart that may add a credential or an origin of their own; else 0.
    pub(crate) transport: u64,
}

impl Context {
    /// For a call that fetches the rest of a response. The limits on that body stand for its deadline.
    pub(crate) fn of_resumption(first: &Self) -> Self {
        Self {
            deadline: None,
            knows_deadline: true,
            is_exempt: true,
            is_resumption: true,
            ..*first
        }
    }

    /// Whether a layer further in would find all this out for itself.
    fn is_evident(&self) -> bool {
        self.deadline.is_none() && !(self.is_exempt || self.is_keyed) && self.transport == 0
    }
}

/// How much of an error's body is read to judge it, and how long that may take.
const EXCERPT_BYTES: usize = 4096;
const EXCERPT_PATIENCE: Duration = Duration::from_secs(5);

impl Call {
    /// Boxed, as it would otherwise be copied each time that its future is.
    #[inline]
    pub(crate) fn new(request: Request<impl HttpBody>) -> Box<Self> {
        let mut call = boxed(|| {
            let (head, body) = request.into_parts();
            Self {
                head: RequestHead::new(head),
                body: RequestBody::new(Body::new(body)),
                response: Response::default(),
                report: Report::PLAIN,
                context: Context::default(),
                is_repeatable: false,
                has_classifier: false,
                is_routine: false,
                replica: None,
                destination: None,
                pacing: None,
                excerpt: None,
            }
        });
        if !call.head.extensions.is_empty() {
            call.report = Report::begin(&call.head.extensions);
            call.context = call.head.extensions.remove().unwrap_or_default();
        }
        call
    }

    #[inline]
    pub(crate) fn request(&self) -> Head<'_> {
        self.head.view()
    }

    /// Where the current attempt goes, if that is not where the request says.
    pub(crate) fn replica(&self) -> Option<&Uri> {
        self.replica.as_deref()
    }

    /// The record of where the current attempt goes.
    pub(crate) fn destination(&mut self, all: &Destinations, time: &Time) -> &Arc<Destination> {
        let uri = self.replica.as_deref().unwrap_or(&self.head.uri);
        self.destination.get_or_insert_with(|| all.get(uri, self.context.transport, time))
    }

    /// Sends the attempts from now on to another server.
    pub(crate) fn redirect(&mut self, uri: Uri, destination: Arc<Destination>) {
        (self.replica, self.destination) = (Some(Box::new(uri)), Some(destination));
    }

    /// The headers for the next attempt, which starts here.
    #[inline]
    pub(crate) fn next_headers(&mut self) -> HeaderMap {
        (self.pacing, self.excerpt, self.is_routine) = (None, None, false);
        let mut headers = self.head.headers.take();
        if let Some(deadline) = &self.context.deadline {
            deadline.refresh(&mut headers);
        }
        headers
    }

    /// Ends the current attempt with `response`.
    #[inline]
    pub(crate) fn receive(&mut self, response: Response<Body>) {
        self.response = response;
        self.is_routine = allowance::is_routine(self.response.status(), self.response.headers());
    }

    /// The call's response, with its report. [`Report::of`] needs none to tell of a plain call.
    #[inline]
    pub(crate) fn into_response(mut self: Box<Self>) -> Response<Body> {
        if !self.report.is_plain() {
            self.attach_report();
        }
        self.response
    }

    pub(crate) fn attach_report(&mut self) {
        let mut report = std::mem::replace(&mut self.report, Report::PLAIN);
        if !self.is_routine {
            report = report.noting_replay(&self.response);
        }
        self.response.extensions_mut().insert(report);
    }

    /// Takes on the request's `grpc-timeout` and, if it `inherits`, the deadline of the handler that
    /// makes the call. The outermost step that asks decides.
    pub(crate) fn find_deadline(&mut self, time: &Time, inherits: bool) {
        if !std::mem::replace(&mut self.context.knows_deadline, true) {
            self.context.is_exempt = !inherits;
            let inherited = inherits.then(|| Work::current().time_to_live()).flatten();
            let limits = self.grpc_timeout().into_iter().chain(inherited);
            limits.for_each(|limit| self.shorten_deadline(time, limit));
        }
    }

    #[inline]
    pub(crate) fn grpc_timeout(&self) -> Option<Duration> {
        self.head.headers.rare(&grpc::TIMEOUT).and_then(|_| grpc::timeout(&self.head.headers))
    }

    pub(crate) fn shorten_deadline(&mut self, time: &Time, limit: Duration) {
        if limit < self.time_left() {
            self.context.deadline = Some(Deadline::after(time, limit));
        }
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.context.deadline.as_ref().map_or(Duration::MAX, Deadline::left)
    }

    /// Reads the start of an error's body into `excerpt`, and puts it back.
    pub(crate) async fn read_excerpt(&mut self, time: &Time) {
        if self.excerpt.is_none() {
            let patience = EXCERPT_PATIENCE.min(self.time_left() / 2);
            let mut body = Peeked::new(std::mem::take(self.response.body_mut()));
            body.read(EXCERPT_BYTES, patience, time).await;
            self.excerpt = Some(body.data().slice(..body.data().len().min(EXCERPT_BYTES)).into());
            *self.response.body_mut() = body.into_body();
        }
    }
}
