//! Fetches the rest of a long body that breaks off (RFC 9110 §13.1.5 and §14).

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE, LAST_MODIFIED, RANGE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use http_body::{Frame, SizeHint};
use tower::ServiceExt;

use super::Retrier;
use crate::body::Body;
use crate::call::{self, Call, CallFuture, Detached, Next, Report, StepService};
use crate::heap::BoxError;
use crate::observe;
use crate::wire::advice;

/// Lets the body of the call's response be resumed, if there is a way to be sure that the rest belongs to it.
/// It gives up after `resumptions` in a row that bring nothing new.
#[inline]
pub(super) fn allow(call: &mut Call, resumptions: u32, retrier: &Arc<Retrier>, next: &impl Next) {
    // A body that is in memory cannot break.
    if !call.response.body().is_in_memory()
        && let (1.., false) = (resumptions, call.context.is_resumption)
        && let Some(original) = Original::of(call)
        && let Some(content) = call.body.bytes().cloned()
        && let Some(transport) = next.detach()
    {
        let (uri, headers) = (call.head.uri.clone(), call.head.headers.clone());
        let (mut head, ()) =
            call.head.request(uri, headers, call.head.extensions.clone(), ()).into_parts();
        head.extensions.remove::<Report>();
        head.extensions.insert(call::Context::of_resumption(&call.context));
        *call.response.body_mut() = Body::boxed(Resuming {
            state: State::Reading { body: std::mem::take(call.response.body_mut()), skip: 0 },
            client: Detached::new(StepService::new(retrier.clone(), transport)),
            request: (head, content),
            original,
            delivered: 0,
            tries: 0,
            resumptions,
        });
    }
}

/// What another response must have in common with the first.
struct Original {
    length: u64,
    /// Without one the request has a key, and only a replay will do.
    validator: Option<(HeaderName, HeaderValue)>,
}

fn length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok()
}

impl Original {
    fn of(call: &Call) -> Option<Self> {
        let (status, headers) = (call.response.status(), call.response.headers());
        // A transport that decompresses removes the length, and its offsets would be wrong.
        let length =
            length(headers).filter(|_| status.is_success() && call.head.method != Method::HEAD)?;
        if call.context.is_keyed {
            return Some(Self { length, validator: None });
        }
        let is_download = call.head.method == Method::GET && status == StatusCode::OK;
        let name = match headers.get(ETAG) {
            Some(tag) => (!tag.as_bytes().starts_with(b"W/")).then_some(ETAG),
            None => advice::is_older_than_date(headers, LAST_MODIFIED).then_some(LAST_MODIFIED),
        };
        let name = name.filter(|_| is_download && !call.head.headers.contains_key(RANGE))?;
        let value = headers.get(&name)?.clone();
        Some(Self { length, validator: Some((name, value)) })
    }

    /// Where in the original the body of `response` begins, if it is the same content up to its end.
    fn offset(&self, response: &Response<Body>) -> Option<u64> {
        let headers = response.headers();
        let is_same = match &self.validator {
            Some((name, value)) => headers.get(name) == Some(value),
            None => advice::is_replay(headers),
        };
        if !(is_same && response.status().is_success()) {
            return None;
        }
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return (length(headers)? == self.length).then_some(0);
        }
        let (unit, range) = headers.get(CONTENT_RANGE)?.to_str().ok()?.trim().split_once(' ')?;
        let mut numbers = range.split(['-', '/']).map(|number| number.trim().parse::<u64>().ok());
        let (first, last, total) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let is_the_rest = total == self.length && last.checked_add(1) == Some(total);
        (unit.eq_ignore_ascii_case("bytes") && is_the_rest).then_some(first)
    }
}

struct Resuming {
    state: State,
    client: Detached,
    request: (Parts, Bytes),
    original: Original,
    delivered: u64,
    /// Resumptions since the last byte that was new, and the most that there may be.
    tries: u32,
    resumptions: u32,
}

enum State {
    /// The first `skip` bytes have been delivered before.
    Reading {
        body: Body,
        skip: u64,
    },
    /// If the call fails, the reader gets the error that made it necessary.
    Calling {
        call: CallFuture,
        error: Option<BoxError>,
    },
    Failed,
}

impl Resuming {
    fn resume(&mut self, error: BoxError) {
        observe::count!("resumptions");
        let (mut head, content) = self.request.clone();
        if let Some((_, validator)) = &self.original.validator {
            let range = HeaderValue::try_from(format!("bytes={}-", self.delivered));
            range.into_iter().for_each(|range| drop(head.headers.try_insert(RANGE, range)));
            let _ = head.headers.try_insert(IF_RANGE, validator.clone());
        }
        let call = self.client.clone().oneshot(Request::from_parts(head, Body::full(content)));
        self.tries += 1;
        self.state = State::Calling { call: Box::pin(call), error: Some(error) };
    }
}

impl http_body::Body for Resuming {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        loop {
            match &mut this.state {
                State::Reading { body, skip } => {
                    let is_unfinished = this.delivered < this.original.length;
                    let error = match ready!(Pin::new(body).poll_frame(cx))
                        .map(|it| it.map(Frame::into_data))
                    {
                        Some(Ok(Ok(mut data))) => {
                            let old = (*skip).min(data.len() as u64);
                            data.advance(old as usize);
                            (*skip, this.delivered) =
                                (*skip - old, this.delivered + data.len() as u64);
                            if data.is_empty() {
                                continue;
                            }
                            this.tries = 0;
                            return Poll::Ready(Some(Ok(Frame::data(data))));
                        }
                        Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
                        Some(Err(error)) => error,
                        None if is_unfinished => "the body ended before its length".into(),
                        None => return Poll::Ready(None),
                    };
                    if !is_unfinished || this.tries >= this.resumptions {
                        this.state = State::Failed;
                        return Poll::Ready(Some(Err(error)));
                    }
                    this.resume(error);
                }
                State::Calling { call, error } => {
                    let (response, error) = (ready!(call.as_mut().poll(cx)).ok(), error.take());
                    let offset =
                        response.as_ref().and_then(|response| this.original.offset(response));
                    let skip = offset.and_then(|offset| this.delivered.checked_sub(offset));
                    let Some((response, skip)) = response.zip(skip) else {
                        this.state = State::Failed;
                        return Poll::Ready(error.map(Err));
                    };
                    this.state = State::Reading { body: response.into_body(), skip };
                }
                State::Failed => return Poll::Ready(None),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        let has_ended = matches!(&self.state, State::Reading { body, .. } if body.is_end_stream());
        has_ended && self.delivered >= self.original.length
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.original.length.saturating_sub(self.delivered))
    }
}
