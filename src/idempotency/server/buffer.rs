//! Bodies gathered in memory.

use std::error::Error;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;

use crate::body::{Body, HttpBody};
use crate::clock::Time;
use crate::config::BoxError;
use crate::refusal::Reason;
use crate::store::Saved;
use crate::wire::grpc::Framing;

/// How long a gRPC request may rest between messages before it is taken for an open stream.
const STREAM_PAUSE: Duration = Duration::from_secs(2);

/// The frames so far. A body of one frame is never copied.
#[derive(Default)]
pub(super) struct Buffer {
    only: Bytes,
    joined: Vec<u8>,
    pub(super) trailers: Option<Box<HeaderMap>>,
}

impl Buffer {
    pub(super) fn len(&self) -> usize {
        self.only.len() + self.joined.len()
    }

    #[inline]
    pub(super) fn push(&mut self, frame: Frame<Bytes>) {
        match frame.into_data() {
            Ok(data) if self.len() == 0 => self.only = data,
            Ok(data) if data.is_empty() => {}
            Ok(data) => {
                self.joined.extend_from_slice(&std::mem::take(&mut self.only));
                self.joined.extend_from_slice(&data);
            }
            Err(frame) => self.trailers = frame.into_trailers().ok().map(Box::new),
        }
    }

    /// All the data so far, with no spare capacity for a store to hold unawares.
    #[inline]
    pub(super) fn data(&mut self) -> &Bytes {
        if !self.joined.is_empty() {
            self.only = std::mem::take(&mut self.joined).into_boxed_slice().into();
        }
        &self.only
    }

    #[inline]
    pub(super) fn into_body<B>(mut self) -> Body<B> {
        self.data();
        Body::whole(self.only, self.trailers)
    }

    pub(super) fn save(&mut self, status: StatusCode, headers: &HeaderMap) -> Saved {
        self.data();
        Saved::new(status, headers, &self.only, self.trailers.as_deref())
    }
}

/// Reads a request's whole body. With `grpc`, it gives up on a stream that waits for our answer.
pub(super) async fn read(
    body: impl HttpBody,
    max: usize,
    grpc: Option<&Time>,
) -> Result<Buffer, Reason> {
    let (mut body, mut buffer, mut framing) = (pin!(body), Buffer::default(), Framing::default());
    if http_body::Body::size_hint(&body).lower() > max as u64 {
        return Err(Reason::BodyTooLarge);
    }
    while !http_body::Body::is_end_stream(&body) {
        let next = async { body.frame().await.map(|frame| frame.map_err(Into::<BoxError>::into)) };
        let frame = match grpc.filter(|_| framing.is_between_messages()) {
            Some(time) => {
                Box::pin(time.timeout(STREAM_PAUSE, next)).await.ok_or(Reason::StreamingCall)?
            }
            None => next.await,
        };
        let Some(frame) = frame.transpose().map_err(|error| reason(&*error))? else { break };
        if let Some(data) = frame.data_ref() {
            if buffer.len() + data.len() > max {
                return Err(Reason::BodyTooLarge);
            }
            if grpc.is_some() {
                framing.feed(data);
            }
        }
        buffer.push(frame);
    }
    Ok(buffer)
}

/// A size limit further out shows as an error in the body.
fn reason(error: &(dyn Error + 'static)) -> Reason {
    let mut chain = std::iter::successors(Some(error), |error| (*error).source());
    if chain.any(|error| error.is::<http_body_util::LengthLimitError>()) {
        Reason::BodyTooLarge
    } else {
        Reason::BodyUnreadable
    }
}
