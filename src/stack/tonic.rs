//! The client stack around a tonic channel.

use std::sync::Arc;
use std::task::{Context, Poll};

use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use tonic::{Code, Status, TimeoutExpired};
use tower::Service;
use tower::util::MapRequest;
use tower_layer::Layer;

use super::client::{ClientService, ClientStack};
use crate::body::{Body, HttpBody};
use crate::call::{CallError, Fault, Kind, Report};
use crate::debug::opaque_debug;
use crate::heap::{BoxError, BoxFuture};
use crate::timeout::BodyTimedOut;
use crate::wire::grpc;

type Convert = fn(Request<Body>) -> Request<tonic::body::Body>;

/// A tonic channel inside a [`ClientStack`], for a generated client.
#[derive(Clone)]
pub struct GrpcChannel<S>(ClientService<MapRequest<S, Convert>>);

opaque_debug!(GrpcChannel<S>);

impl ClientStack {
    /// Puts the stack around a tonic `Channel`.
    ///
    /// Every gRPC call is a POST, so name the methods that are safe to repeat, or give them keys.
    /// A timeout arrives as `DEADLINE_EXCEEDED`, and [`CallError::find`] gets the rest from the
    /// `Status`. Each channel that you wrap is a destination of its own.
    ///
    /// ```
    /// use tower_steady::ClientStack;
    ///
    /// # fn wrap(channel: tonic::transport::Channel) -> Result<(), tower_steady::ConfigError> {
    /// # use tonic::client::Grpc as LedgerClient;
    /// let steady = ClientStack::builder()
    ///     .retry(|retry| retry.repeatable("/bank.Ledger/Balance"))
    ///     .keys("/bank.Ledger/Charge")
    ///     .build()?;
    /// let mut client = LedgerClient::new(steady.grpc(channel));
    /// # let _ = client.ready(); Ok(()) }
    /// ```
    pub fn grpc<S>(&self, channel: S) -> GrpcChannel<S> {
        let convert: Convert = |request| request.map(tonic::body::Body::new);
        GrpcChannel(self.layer(MapRequest::new(channel, convert)))
    }
}

impl<S, B, R> Service<Request<B>> for GrpcChannel<S>
where
    S: Service<Request<tonic::body::Body>, Response = Response<R>> + Clone + Send + 'static,
    S::Error: Into<BoxError> + Send,
    S::Future: Send,
    B: HttpBody,
    R: HttpBody,
{
    type Response = Response<tonic::body::Body>;
    type Error = Status;
    type Future = BoxFuture<Result<Self::Response, Status>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Service::<Request<B>>::poll_ready(&mut self.0, cx).map_err(status)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let call = self.0.call(request);
        Box::pin(async {
            let mut response = call.await.map_err(status)?;
            name_timeout(response.headers_mut());
            // tonic's response is of no use to `Report::of`.
            let report = Report::of(&response);
            response.extensions_mut().insert(report);
            Ok(response.map(response_body))
        })
    }
}

/// A tonic server that runs out of time says `CANCELLED`, and only its message tells that apart.
fn name_timeout(headers: &mut HeaderMap) {
    if grpc::status(headers) == Some(grpc::CANCELLED)
        && Status::from_header_map(headers)
            .is_some_and(|it| it.message() == TimeoutExpired(()).to_string())
    {
        headers.insert(grpc::STATUS, u16::from(grpc::DEADLINE_EXCEEDED).into());
    }
}

/// A body that runs out of time in the middle of a message fails, as trailers cannot follow there.
fn response_body(body: Body) -> tonic::body::Body {
    tonic::body::Body::new(body.map_err(|error| match error.downcast::<BodyTimedOut>() {
        Ok(timeout) => Status::deadline_exceeded(timeout.to_string()),
        Err(error) => Status::from_error(error),
    }))
}

fn status(error: CallError) -> Status {
    let error = Arc::new(error);
    let code = match error.kind() {
        Kind::AttemptTimeout | Kind::Deadline | Kind::Expired => Code::DeadlineExceeded,
        Kind::Throttled(_) | Kind::QueueFull | Kind::CostTooHigh => Code::ResourceExhausted,
        Kind::Transport(Fault::Unknown | Fault::Lasting) => {
            // tonic knows the code for a reset stream. gRPC calls a broken connection unavailable.
            match Status::from_error(Box::new(error.clone())).code() {
                Code::Unknown => Code::Unavailable,
                code => code,
            }
        }
        _ => Code::Unavailable,
    };
    let mut status = Status::new(code, format!("{error:#}"));
    status.set_source(error);
    status
}
