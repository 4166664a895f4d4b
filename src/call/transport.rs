//! Hands an attempt to a tower service, and watches what becomes of it.

use std::any::TypeId;
use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Frame, SizeHint};
use tower::Service;

use super::fault::Evidence;
use super::{Call, CallError, Fault, Judged};
use crate::body::{Body, HttpBody};
use crate::heap::BoxError;
use crate::ready::{Deferred, Inner};

/// Any service that a client layer can wrap, such as hyper-util's `Client<_, tower_steady::Body>`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a cloneable HTTP client that sends `tower_steady::Body`",
    note = "build hyper-util's client as `Client<_, tower_steady::Body>`",
    note = "for a service that is not `Clone` or has a body type of its own, use `ClientStack::adapter`",
    note = "for reqwest use `ClientStack::reqwest`, and for a tonic channel `ClientStack::grpc`"
)]
pub trait Transport:
    Service<
        Request<Body>,
        Response = Response<<Self as Transport>::Body>,
        Error: Into<BoxError> + Send,
        Future: Send,
    > + Clone
    + Send
    + 'static
{
    /// The body of its responses.
    type Body: HttpBody;
}

impl<S, B> Transport for S
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + 'static,
    S::Error: Into<BoxError> + Send,
    S::Future: Send,
    B: HttpBody,
{
    type Body = B;
}

/// A service's error, with what is known of the request that it got.
pub(crate) struct Failed<E> {
    pub(crate) error: E,
    /// `None` if `poll_ready` failed, after which tower lets nobody call the service.
    evidence: Option<Evidence>,
}

impl<E: Into<BoxError>> Failed<E> {
    pub(super) fn into_call_error(self) -> CallError {
        let Some(evidence) = self.evidence else { return CallError::unready(self.error) };
        let error = self.error.into();
        let fault = Fault::of(&*error, evidence);
        CallError::transport(error, fault)
    }
}

impl<E: Send + 'static> Judged for Failed<E> {
    fn fault(&self) -> Fault {
        let Some(evidence) = self.evidence else { return Fault::Unsendable };
        self.cause().map_or(Fault::Unknown, |error| Fault::of(error, evidence))
    }

    fn cause(&self) -> Option<&(dyn Error + 'static)> {
        Fault::view(&self.error)
    }
}

/// Makes one attempt. If the service `may_have_layers` of ours, they are told about the call.
pub(crate) async fn send_over<S, B, E>(
    service: &mut Deferred<S>,
    call: &mut Call,
    may_have_layers: bool,
    fail: impl Fn(Failed<S::Error>) -> E,
) -> Result<(), E>
where
    S: Inner<Request<Body>, Response = Response<B>>,
    B: HttpBody,
{
    service.ready().await.map_err(|error| fail(Failed { error, evidence: None }))?;
    // A layer of ours further in watches for itself, and what cannot fail needs no watching.
    let unwatched = [TypeId::of::<CallError>(), TypeId::of::<Infallible>()];
    let trace = (!unwatched.contains(&TypeId::of::<S::Error>())).then(Arc::<Trace>::default);
    match service.call(next_request(call, trace.as_ref(), may_have_layers)).await {
        Ok(response) => {
            call.receive(response.map(Body::new));
            if may_have_layers && !call.response.extensions().is_empty() {
                call.pacing = call.response.extensions_mut().remove();
                call.report.adopt(|| call.response.extensions().get());
            }
            Ok(())
        }
        Err(error) => {
            if may_have_layers {
                call.report.adopt(|| Some(CallError::find(Fault::view(&error)?)?.report()));
            }
            let Trace { was_written, was_copied } = &*trace.unwrap_or_default();
            let (was_written, was_copied) = (was_written.load(Relaxed), was_copied.load(Relaxed));
            Err(fail(Failed { error, evidence: Some(Evidence { was_written, was_copied }) }))
        }
    }
}

#[inline(always)]
fn next_request(call: &mut Call, trace: Option<&Arc<Trace>>, tells_layers: bool) -> Request<Body> {
    let mut extensions = call.head.extensions.clone();
    if tells_layers && !call.report.is_plain() {
        extensions.insert(call.report.clone());
    }
    if tells_layers && !call.context.is_evident() {
        extensions.insert(call.context.clone());
    }
    let mut body = call.body.play();
    if let Some(trace) = trace {
        body = Body::boxed(Traced { body, trace: trace.clone() });
        match () {
            () if call.head.method.is_safe() => {}
            // It is retried anyway, so the worst can be assumed.
            () if call.is_repeatable => trace.was_copied.store(true, Relaxed),
            () => drop(extensions.insert(CopyDetector(trace.clone()))),
        }
    }
    let (uri, headers) = (call.replica().unwrap_or(&call.head.uri).clone(), call.next_headers());
    call.head.request(uri, headers, extensions, body)
}

#[derive(Default)]
struct Trace {
    was_written: AtomicBool,
    was_copied: AtomicBool,
}

/// An extension that notes when its request is copied.
struct CopyDetector(Arc<Trace>);

impl Clone for CopyDetector {
    fn clone(&self) -> Self {
        self.0.was_copied.store(true, Relaxed);
        Self(self.0.clone())
    }
}

/// A body that notes when it is written: a connection either reads it, or finds that it is empty.
struct Traced {
    body: Body,
    trace: Arc<Trace>,
}

impl http_body::Body for Traced {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.trace.was_written.store(true, Relaxed);
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        let is_empty = self.body.is_end_stream();
        if is_empty {
            self.trace.was_written.store(true, Relaxed);
        }
        is_empty
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
