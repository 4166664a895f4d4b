//! Records a request's body while it is sent. Collecting it first would deadlock a stream that
//! waits for the response.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;

use super::Peeked;
use crate::body::Body;
use crate::heap::BoxError;

/// What keeping one frame costs beyond its bytes. The cap bounds this overhead separately.
const FRAME_OVERHEAD: usize = size_of::<Bytes>();

/// How much of a gRPC request is read ahead.
const UNARY_BYTES: usize = 64 << 10;

/// The body of a call's request, for each of its attempts.
pub(crate) struct RequestBody {
    source: Source,
    /// Stands in for the source in the next attempt.
    prepared: Option<Box<Body>>,
}

enum Source {
    Whole(Bytes),
    /// A stream that has been read to its end. It is still sent without a length.
    Read(Bytes),
    /// A stream that is not recorded. The first attempt takes it.
    Once(Body),
    Recorded(Handle),
}

/// Ends the recording when the call does, though the last attempt may still be sending.
struct Handle(Arc<Mutex<Tape>>);

struct Tape {
    source: Body,
    size: SizeHint,
    frames: VecDeque<Bytes>,
    trailers: Option<HeaderMap>,
    has_ended: bool,
    recorded: usize,
    cap: usize,
    /// While this holds, `frames` is the body from its start. After that, it is what the reader has
    /// yet to send.
    is_recording: bool,
    reader: Cursor,
}

/// The place of the one attempt that may read.
#[derive(Default)]
struct Cursor {
    attempt: u64,
    frame: usize,
    sent: u64,
    is_done: bool,
    waker: Option<Waker>,
}

impl RequestBody {
    #[inline]
    pub(super) fn new(body: Body) -> Self {
        Self { source: body.into_bytes().map_or_else(Source::Once, Source::Whole), prepared: None }
    }

    /// The whole body, if it is in memory.
    pub(crate) fn bytes(&self) -> Option<&Bytes> {
        if let Source::Whole(data) | Source::Read(data) = &self.source { Some(data) } else { None }
    }

    /// Keeps up to `cap` bytes of a stream for later attempts. One that `may_be_unary` is read
    /// ahead, as it needs no recording if it is all there.
    #[inline]
    pub(crate) fn record(&mut self, cap: usize, may_be_unary: bool) {
        let Source::Once(source) = &mut self.source else { return };
        if may_be_unary {
            let mut peeked = Peeked::new(std::mem::take(source));
            peeked.read_now(cap.min(UNARY_BYTES));
            match peeked.into_body().into_bytes() {
                Ok(data) => return self.source = Source::Read(data),
                Err(body) => *source = body,
            }
        }
        self.source = Source::Recorded(Handle(Arc::new(Mutex::new(Tape {
            size: source.size_hint(),
            source: std::mem::take(source),
            frames: VecDeque::new(),
            trailers: None,
            has_ended: false,
            recorded: 0,
            cap,
            is_recording: true,
            reader: Cursor::default(),
        }))));
    }

    /// The body for the next attempt.
    #[inline]
    pub(crate) fn play(&mut self) -> Body {
        if let Some(prepared) = self.prepared.take() {
            return *prepared;
        }
        match &mut self.source {
            Source::Whole(data) => Body::full(data.clone()),
            Source::Read(data) => Body::boxed(Peeked::ended(data.clone())),
            Source::Once(body) => std::mem::take(body),
            Source::Recorded(Handle(tape)) => {
                Body::boxed(Reader { attempt: tape.lock().reader.attempt, tape: tape.clone() })
            }
        }
    }

    /// Lets `wrap` change the next attempt's body.
    pub(crate) fn prepare<T>(&mut self, wrap: impl FnOnce(&mut Body) -> T) -> T {
        let body = self.play();
        wrap(self.prepared.insert(Box::new(body)))
    }

    /// Whether the whole body has been read from its source.
    pub(crate) fn has_ended(&self) -> bool {
        let Source::Recorded(Handle(tape)) = &self.source else { return true };
        tape.lock().has_ended()
    }

    /// Takes the body from the attempt that has it, if it can be sent again and `may` agrees. `None`
    /// if it cannot. One lock covers all this, as that attempt could otherwise pass the cap meanwhile.
    pub(crate) fn rewind(&mut self, may: impl FnOnce() -> bool) -> Option<bool> {
        self.prepared = None;
        let tape = match &self.source {
            Source::Whole(_) | Source::Read(_) => return Some(may()),
            Source::Once(_) => return None,
            Source::Recorded(Handle(tape)) => tape,
        };
        let mut tape = tape.lock();
        if !tape.is_recording.then(may)? {
            return Some(false);
        }
        let next = Cursor { attempt: tape.reader.attempt + 1, ..Cursor::default() };
        let earlier = std::mem::replace(&mut tape.reader, next);
        drop(tape);
        earlier.waker.into_iter().for_each(Waker::wake);
        Some(true)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.lock().stop_recording();
    }
}

impl Tape {
    fn has_ended(&self) -> bool {
        self.has_ended || self.source.is_end_stream()
    }

    fn stop_recording(&mut self) {
        self.is_recording = false;
        self.frames = self.frames.split_off(self.reader.frame);
        self.reader.frame = 0;
    }

    fn record(&mut self, data: &Bytes) {
        self.recorded = self.recorded.saturating_add(data.len());
        let is_over = self.recorded > self.cap
            || self.size.lower() > self.cap as u64
            || self.frames.len() > (self.cap / FRAME_OVERHEAD).max(1024);
        if is_over {
            return self.stop_recording();
        }
        self.frames.push_back(data.clone());
        self.reader.frame += 1;
    }

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, BoxError>>> {
        if !self.is_recording
            && let Some(data) = self.frames.pop_front()
        {
            return Poll::Ready(Some(Ok(data)));
        }
        if let Some(data) = self.frames.get(self.reader.frame) {
            self.reader.frame += 1;
            return Poll::Ready(Some(Ok(data.clone())));
        }
        if self.has_ended {
            return Poll::Ready(None);
        }
        let Poll::Ready(frame) = Pin::new(&mut self.source).poll_frame(cx) else {
            self.reader.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => {
                if self.is_recording && !data.is_empty() {
                    self.record(&data);
                }
                Some(Ok(data))
            }
            Some(Err(error)) => {
                self.stop_recording();
                Some(Err(error))
            }
            last => {
                self.trailers = last.and_then(|last| last.ok()?.err()?.into_trailers().ok());
                self.has_ended = true;
                None
            }
        })
    }
}

struct Reader {
    tape: Arc<Mutex<Tape>>,
    attempt: u64,
}

impl http_body::Body for Reader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let tape = &mut *self.tape.lock();
        if tape.reader.attempt != self.attempt {
            // An error and not an end, or the server would take half a body for the whole.
            return Poll::Ready(Some(Err("a later attempt has taken over the body".into())));
        }
        Poll::Ready(match std::task::ready!(tape.poll_data(cx)) {
            Some(data) => {
                Some(data.inspect(|data| tape.reader.sent += data.len() as u64).map(Frame::data))
            }
            None if std::mem::replace(&mut tape.reader.is_done, true) => None,
            None => tape.trailers.clone().map(Frame::trailers).map(Ok),
        })
    }

    fn is_end_stream(&self) -> bool {
        let tape = self.tape.lock();
        tape.reader.attempt == self.attempt
            && tape.reader.frame == tape.frames.len()
            && tape.has_ended()
            && (tape.reader.is_done || tape.trailers.is_none())
    }

    fn size_hint(&self) -> SizeHint {
        let tape = self.tape.lock();
        let mut left = SizeHint::new();
        left.set_lower(tape.size.lower().saturating_sub(tape.reader.sent));
        if let Some(upper) = tape.size.upper() {
            left.set_upper(upper.saturating_sub(tape.reader.sent));
        }
        left
    }
}
