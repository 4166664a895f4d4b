//! What becomes of a keyed request's response.
//!
//! The key is always settled before the caller can see the response end, so that an immediate
//! repeat finds the replay.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, Response, StatusCode};
use http_body::Body as _;

use super::lease::{Finishing, Lease};
use super::spool::Spool;
use super::stream::Recorder;
use super::{KeyPolicy, Server};
use crate::body::{Body, HttpBody};
use crate::heap::BoxError;
use crate::store::Saved;
use crate::wire::grpc;
use crate::work::{Held, Secret};

/// A small body that ends within this many ready frames needs no task.
const READY_FRAMES: usize = 8;

/// Stores the response, or starts recording its stream, or frees the key. The caller may have the
/// response once the second value has finished.
#[inline]
pub(super) fn deliver<B: HttpBody>(
    server: &Arc<Server>,
    policy: &Arc<KeyPolicy>,
    lease: Lease,
    held: Option<Held>,
    response: Response<B>,
) -> (Response<Body<B>>, Option<Finishing<()>>) {
    let (mut parts, body) = response.into_parts();
    if parts.extensions.get::<Secret>().is_some() {
        lease.tracker().keep_secret();
    }
    let event = policy.ending(parts.status, grpc::status(&parts.headers), &parts.headers);
    let (is_bound, size) = (lease.tracker().would_store(event), body.size_hint());
    let is_recorded = is_bound
        && !lease.tracker().is_secret()
        && parts.status != StatusCode::SWITCHING_PROTOCOLS
        && size.lower() <= policy.max_response_bytes as u64;
    let (body, settling) = if is_recorded {
        let (mut source, mut spool) = (Body::new(body), Spool::new(lease.caller()));
        let ready = take_ready(&mut source, &mut spool);
        match spool.data().cloned().filter(|_| matches!(ready, Ok(true))) {
            Some(data) => {
                let Parts { status, headers, .. } = &parts;
                let trailers = spool.trailers.take();
                let settling = finish(lease, policy, *status, headers, &data, trailers.as_deref());
                (Body::whole(data, trailers), Some(settling))
            }
            None => {
                let recorder = Recorder::new(server, policy, &parts, size.exact(), source, spool);
                (recorder.start(lease, held, ready.err()), None)
            }
        }
    } else {
        (Body::inner(body), Some(lease.settle(event, || None)))
    };
    if is_bound {
        policy.mark(&mut parts.headers, false);
    }
    (Response::from_parts(parts, body), settling)
}

/// Settles the key, now that the whole response is known.
#[inline]
pub(super) fn finish(
    lease: Lease,
    policy: &KeyPolicy,
    status: StatusCode,
    headers: &HeaderMap,
    body: &Bytes,
    trailers: Option<&HeaderMap>,
) -> Finishing<()> {
    let advice = trailers.filter(|it| it.contains_key(grpc::STATUS)).unwrap_or(headers);
    let code = grpc::status(advice).or_else(|| grpc::web_status(headers, body));
    let fits = body.len() <= policy.max_response_bytes;
    let path = lease.tracker().path_mark();
    let saved = || fits.then(|| Saved::new(status, headers, body, trailers, path));
    lease.settle(policy.ending(status, code, advice), saved)
}

/// Takes the start of the body, as far as it is ready. Returns whether that is all of it.
#[inline]
fn take_ready(source: &mut Body, spool: &mut Spool) -> Result<bool, BoxError> {
    let mut cx = Context::from_waker(Waker::noop());
    for _ in 0..READY_FRAMES {
        if source.is_end_stream() || spool.trailers.is_some() {
            return Ok(true);
        }
        if !spool.is_small() {
            break;
        }
        match Pin::new(&mut *source).poll_frame(&mut cx) {
            Poll::Ready(None) => return Ok(true),
            Poll::Ready(Some(frame)) => spool.push(frame?),
            Poll::Pending => break,
        }
    }
    Ok(false)
}
