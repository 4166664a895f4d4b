//! The limit on one attempt.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_TYPE;
use http_body::{Frame, SizeHint};

use super::Client;
use crate::body::Body;
use crate::call::{Call, CallError, Kind, Next, Step};
use crate::clock::poll_lazily;
use crate::observe;
use crate::timeout::BodyTimeout;
use crate::upload::UploadTime;

/// A server which allows 120 s answers first.
const DEFAULT_LIMIT: Duration = Duration::from_secs(125);

/// A smaller body that is in memory disappears into the socket's buffer, and shows no progress.
const LARGE_UPLOAD: usize = 256 << 10;
const UPLOAD_PIECE: usize = 16 << 10;

/// Ends an attempt that takes too long. It goes inside the retries and the pacing.
#[derive(Clone)]
pub(crate) struct AttemptLimit(pub(crate) Arc<Client>);

impl Step for AttemptLimit {
    const MAY_WAIT: bool = false;

    async fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> Result<(), CallError> {
        let Some(policy) = self.0.policy(call) else { return next.send(call).await };
        // Silence is limited for each attempt, so that a download that stalls can be resumed.
        let silence = policy.body.map(|body| body.idle);
        let limit = policy.attempt.unwrap_or(DEFAULT_LIMIT);
        let (upload, time) = (self.measure_upload(call, limit), &self.0.time);
        {
            let (mut sending, mut sleep) = (pin!(next.send(call)), pin!(None));
            let mut excused = Duration::ZERO;
            poll_fn(move |cx| {
                if let Poll::Ready(result) = sending.as_mut().poll(cx) {
                    return Poll::Ready(result);
                }
                loop {
                    ready!(poll_lazily(sleep.as_mut(), cx, || time.sleep(limit)));
                    let so_far = upload.as_ref().map_or(Duration::ZERO, UploadTime::get);
                    if so_far <= excused {
                        observe::count!("client_timeouts", scope = "attempt");
                        return Poll::Ready(Err(CallError::timed_out(Kind::AttemptTimeout)));
                    }
                    sleep.set(Some(time.sleep(so_far - std::mem::replace(&mut excused, so_far))));
                }
            })
            .await?;
        }
        if call.response.body().is_in_memory() {
            return Ok(());
        }
        let usual = || (!is_event_stream(&call.response)).then(|| limit.max(DEFAULT_LIMIT));
        if let Some(silence) = silence.unwrap_or_else(usual) {
            self.0.limit_body(&mut call.response, BodyTimeout::new().idle(silence));
        }
        Ok(())
    }
}

impl AttemptLimit {
    #[inline]
    fn measure_upload(&self, call: &mut Call, limit: Duration) -> Option<UploadTime> {
        let whole = match call.body.bytes() {
            Some(data) if data.len() < LARGE_UPLOAD => return None,
            whole => whole.cloned(),
        };
        call.body.prepare(|body| {
            if let Some(data) = whole {
                *body = Body::boxed(Pieces(data));
            }
            UploadTime::measure(body, limit, &self.0.time)
        })
    }
}

/// Whether a response may rightly be silent for any length of time.
fn is_event_stream(response: &Response<Body>) -> bool {
    let name = response.headers().get(CONTENT_TYPE).map_or(&[][..], |name| name.as_bytes());
    ["text/event-stream", "application/grpc", "multipart/x-mixed-replace"].iter().any(|stream| {
        let start = name.trim_ascii_start().get(..stream.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(stream.as_bytes()))
    })
}

/// Hands bytes to the transport a few at a time, so that its progress shows.
struct Pieces(Bytes);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = std::convert::Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let size = self.0.len().min(UPLOAD_PIECE);
        Poll::Ready((size > 0).then(|| Ok(Frame::data(self.0.split_to(size)))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.len() as u64)
    }
}
