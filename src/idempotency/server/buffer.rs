//! Bodies gathered in memory.

use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;

use crate::body::{Body, HttpBody};
use crate::clock::Time;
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

    /// Reads a request's whole body. With `grpc`, it gives up on a stream that waits for our answer.
    #[inline]
    pub(super) fn read<B: HttpBody>(
        &mut self,
        mut body: Pin<&mut B>,
        max: usize,
        grpc: Option<&Time>,
    ) -> impl Future<Output = Result<(), Reason>> {
        let (mut grpc, mut pause) = (grpc.map(|time| (time, Framing::default())), None);
        let mut is_waiting = false;
        poll_fn(move |cx| {
            if self.len() == 0 && body.size_hint().lower() > max as u64 {
                return Poll::Ready(Err(Reason::BodyTooLarge));
            }
            // A frame that was awaited is read, as a body that broke off meanwhile may claim to have ended.
            while std::mem::take(&mut is_waiting) || !body.is_end_stream() {
                let Poll::Ready(frame) = body.as_mut().poll_frame(cx) else {
                    is_waiting = true;
                    let Some((time, _)) =
                        grpc.as_ref().filter(|(_, framing)| framing.is_between_messages())
                    else {
                        return Poll::Pending;
                    };
                    let pause = pause.get_or_insert_with(|| Box::pin(time.sleep(STREAM_PAUSE)));
                    return pause.as_mut().poll(cx).map(|()| Err(Reason::StreamingCall));
                };
                pause = None;
                let Some(frame) = frame.transpose().map_err(|error| reason(&*error.into()))? else {
                    break;
                };
                if let Some(data) = frame.data_ref() {
                    if self.len() + data.len() > max {
                        return Poll::Ready(Err(Reason::BodyTooLarge));
                    }
                    if let Some((_, framing)) = &mut grpc {
                        framing.feed(data);
                    }
                }
                self.push(frame);
            }
            Poll::Ready(Ok(()))
        })
    }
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
