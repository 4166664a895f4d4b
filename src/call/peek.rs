//! Reads the start of a response's body, and puts it back.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};

use crate::body::Body;
use crate::clock::Time;
use crate::heap::BoxError;

/// A body whose start is in memory.
pub(crate) struct Peeked {
    data: Bytes,
    rest: Rest,
}

enum Rest {
    Unread(Body),
    Ended(Option<Box<HeaderMap>>),
    Failed(BoxError),
}

impl Peeked {
    pub(crate) fn new(body: Body) -> Self {
        Self { data: Bytes::new(), rest: Rest::Unread(body) }
    }

    /// A body of `data` that tells no length.
    pub(super) fn ended(data: Bytes) -> Self {
        Self { data, rest: Rest::Ended(None) }
    }

    /// Reads until `bytes` of data are in, the body is over, or `patience` has run out.
    pub(crate) async fn read(&mut self, bytes: usize, patience: Duration, time: &Time) {
        if !self.read_now(bytes) {
            Box::pin(time.timeout(patience, poll_fn(|cx| self.poll_fill(bytes, cx)))).await;
        }
    }

    /// Like [`read`](Self::read), without waiting. Returns whether that was enough.
    pub(super) fn read_now(&mut self, bytes: usize) -> bool {
        self.poll_fill(bytes, &mut Context::from_waker(Waker::noop())).is_ready()
    }

    fn poll_fill(&mut self, bytes: usize, cx: &mut Context<'_>) -> Poll<()> {
        // An empty frame counts too, or an endless run of them would keep this from yielding.
        let mut frames = 0;
        while let (true, Rest::Unread(body)) = (self.data.len().max(frames) < bytes, &mut self.rest)
        {
            match ready!(Pin::new(body).poll_frame(cx)).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => self.append(data),
                Some(Ok(Err(last))) => {
                    self.rest = Rest::Ended(last.into_trailers().ok().map(Box::new))
                }
                Some(Err(error)) => self.rest = Rest::Failed(error),
                None => self.rest = Rest::Ended(None),
            }
            frames += 1;
        }
        Poll::Ready(())
    }

    fn append(&mut self, more: Bytes) {
        if self.data.is_empty() {
            self.data = more;
        } else {
            let mut data = BytesMut::from(std::mem::take(&mut self.data));
            data.extend_from_slice(&more);
            self.data = data.freeze();
        }
    }

    pub(crate) fn data(&self) -> &Bytes {
        &self.data
    }

    /// The trailers, if nothing came before them.
    pub(crate) fn lone_trailers(&self) -> Option<&HeaderMap> {
        let Rest::Ended(trailers) = &self.rest else { return None };
        trailers.as_deref().filter(|_| self.data.is_empty())
    }

    /// Why the body broke off, if it did.
    pub(crate) fn error(&self) -> Option<&BoxError> {
        if let Rest::Failed(error) = &self.rest { Some(error) } else { None }
    }

    /// The body from its start.
    pub(crate) fn into_body(self) -> Body {
        match self.rest {
            Rest::Ended(trailers) => Body::whole(self.data, trailers),
            Rest::Unread(body) if self.data.is_empty() => body,
            _ => Body::boxed(self),
        }
    }
}

impl http_body::Body for Peeked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.data)))));
        }
        if let Rest::Unread(body) = &mut self.rest {
            return Pin::new(body).poll_frame(cx);
        }
        Poll::Ready(match std::mem::replace(&mut self.rest, Rest::Ended(None)) {
            Rest::Failed(error) => Some(Err(error)),
            _ => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty() && matches!(&self.rest, Rest::Unread(body) if body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        // An exact size would become `Content-Length`, which hides an error.
        let Rest::Unread(body) = &self.rest else { return SizeHint::new() };
        let rest = body.size_hint().exact();
        let total = rest.and_then(|rest| rest.checked_add(self.data.len() as u64));
        total.map(SizeHint::with_exact).unwrap_or_default()
    }
}
