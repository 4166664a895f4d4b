use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Empty, Full};
use parking_lot::Mutex;
use pin_project_lite::pin_project;

use crate::debug::opaque_debug;
use crate::heap::BoxError;

/// Any body that the layers can carry: one of `Bytes` that can move between threads.
pub trait HttpBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static {}

impl<B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> HttpBody for B {}

pin_project! {
    /// The body that the layers hand on: `B` untouched, or one of their own.
    ///
    /// Plain `Body` stands for any body at all. It is what the inner service receives from the
    /// stacks, and what a client sends.
    ///
    /// ```
    /// use tower_steady::Body;
    ///
    /// let empty = Body::empty();
    /// let text = Body::from("hello");
    /// let stream = Body::new(axum::body::Body::from("any other body"));
    /// ```
    pub struct Body<B = Empty<Bytes>> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Inner { #[pin] body: B },
        Whole { data: Bytes, trailers: Option<Box<HeaderMap>> },
        // The mutex makes any body `Sync`. Polling does not lock it.
        Boxed { body: Mutex<Pin<Box<dyn http_body::Body<Data = Bytes, Error = BoxError> + Send>>> },
    }
}

opaque_debug!(Body<B>);

impl Body {
    /// Wraps any body.
    #[inline]
    pub fn new(body: impl HttpBody) -> Self {
        let mut slot = Some(body);
        if let Some(ours) = (&mut slot as &mut dyn Any).downcast_mut::<Option<Self>>() {
            return ours.take().unwrap_or_default();
        }
        if let Some(full) = (&mut slot as &mut dyn Any).downcast_mut::<Option<Full<Bytes>>>() {
            return Self::full(full.take().and_then(Full::into_inner).unwrap_or_default());
        }
        slot.filter(|body| !body.is_end_stream()).map_or_else(Self::empty, Self::boxed)
    }

    /// A body with nothing in it.
    pub fn empty() -> Self {
        Self::default()
    }
}

impl<B> Body<B> {
    #[inline]
    pub(crate) fn inner(body: B) -> Self {
        Self { kind: Kind::Inner { body } }
    }

    #[inline]
    pub(crate) fn whole(data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        Self { kind: Kind::Whole { data, trailers } }
    }

    pub(crate) fn full(data: Bytes) -> Self {
        Self::whole(data, None)
    }

    pub(crate) fn boxed(body: impl HttpBody) -> Self {
        Self { kind: Kind::Boxed { body: Mutex::new(Box::pin(body.map_err(Into::into))) } }
    }

    #[inline]
    pub(crate) fn is_in_memory(&self) -> bool {
        matches!(self.kind, Kind::Whole { .. })
    }

    /// The data, if all of it is in memory and no trailers follow.
    #[inline]
    pub(crate) fn into_bytes(self) -> Result<Bytes, Self> {
        match self.kind {
            Kind::Whole { data, trailers: None } => Ok(data),
            kind => Err(Self { kind }),
        }
    }
}

impl<B: HttpBody> Body<B> {
    #[inline(always)]
    pub(crate) fn erase(self) -> Body {
        match self.kind {
            Kind::Inner { body } => Body::new(body),
            Kind::Whole { data, trailers } => Body::whole(data, trailers),
            Kind::Boxed { body } => Body { kind: Kind::Boxed { body } },
        }
    }

    /// Hands axum its own body back, which it would otherwise box once more.
    #[cfg(feature = "axum")]
    #[inline(always)]
    pub(crate) fn into_axum(self) -> axum::body::Body {
        match self.kind {
            Kind::Inner { body } => axum::body::Body::new(body),
            kind => axum::body::Body::new(Self { kind }),
        }
    }
}

impl<B> Default for Body<B> {
    fn default() -> Self {
        Self::full(Bytes::new())
    }
}

macro_rules! body_from {
    ($($source:ty),+) => {$(
        impl From<$source> for Body {
            fn from(data: $source) -> Self {
                Self::full(data.into())
            }
        }
    )+};
}
body_from!(Bytes, String, Vec<u8>, &'static str, &'static [u8]);

impl<B: http_body::Body<Data = Bytes, Error: Into<BoxError>>> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.project().kind.project() {
            KindProjection::Inner { body } => body.poll_frame(cx).map_err(Into::into),
            KindProjection::Whole { data, trailers } if data.is_empty() => {
                Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))))
            }
            KindProjection::Whole { data, .. } => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(data)))))
            }
            KindProjection::Boxed { body } => body.get_mut().as_mut().poll_frame(cx),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body } => body.is_end_stream(),
            Kind::Whole { data, trailers } => data.is_empty() && trailers.is_none(),
            Kind::Boxed { body } => body.lock().is_end_stream(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body } => body.size_hint(),
            Kind::Whole { data, trailers: None } => SizeHint::with_exact(data.len() as u64),
            // An exact size would become `Content-Length`, after which HTTP/1 sends no trailers.
            Kind::Whole { .. } => SizeHint::new(),
            Kind::Boxed { body } => body.lock().size_hint(),
        }
    }
}
