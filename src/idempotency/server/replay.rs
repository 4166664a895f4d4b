//! Sending a stored response again.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{AGE, CONTENT_LENGTH, DATE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;

use super::KeyPolicy;
use super::keys::Keys;
use super::spool::Spool;
use crate::body::Body;
use crate::refusal::Reason;
use crate::store::{Id, Saved};
use crate::wire::{self, grpc};
use crate::work::{Held, Replayed};

#[inline]
pub(super) async fn replay<B>(
    keys: &Arc<Keys>,
    policy: &KeyPolicy,
    caller: Id,
    saved: Saved,
    request: &mut Parts,
) -> Result<Response<Body<B>>, Reason> {
    let Some((mut response, mut trailers)) = saved.open() else {
        keys.warn("a stored response cannot be read");
        return Err(Reason::StoreUnavailable);
    };
    bring_up_to_date(&mut response, trailers.as_deref_mut());
    let is_watched = request.extensions.get::<Held>().is_some();
    if let Some(rewrite) = &policy.on_replay {
        let stored_len = response.body().len();
        response =
            rewrite(response, std::mem::replace(request, Request::new(()).into_parts().0)).await;
        let len = response.body().len();
        let length = response.headers_mut().get_mut(CONTENT_LENGTH);
        if let Some(length) = length.filter(|_| len != stored_len) {
            *length = len.into();
        }
    }
    policy.mark(response.headers_mut(), true);
    if is_watched {
        response.extensions_mut().insert(Replayed);
    }
    // A caller who does not read a large replay holds it, so it counts against the budget.
    let mut spool = Spool::new(caller);
    spool.push(Frame::data(std::mem::take(response.body_mut())));
    spool.trailers = trailers;
    if !spool.is_small() {
        Box::pin(spool.account(keys, 0)).await?;
    }
    crate::observe::count!("replays");
    Ok(response.map(|_| spool.into_body(0)))
}

/// Drops the times that have passed since, and tells clients that an error will not change.
fn bring_up_to_date(response: &mut Response<Bytes>, trailers: Option<&mut HeaderMap>) {
    let is_error = response.status().as_u16() >= 400;
    let web_code = grpc::web_status(response.headers(), response.body());
    let headers = response.headers_mut();
    // On a success, so many seconds still say how often to poll.
    let is_interval = |wait: &HeaderValue| wait.as_bytes().iter().all(u8::is_ascii_digit);
    if is_error || !headers.get(RETRY_AFTER).is_none_or(is_interval) {
        headers.remove(RETRY_AFTER);
        headers.remove("retry-after-ms");
    }
    headers.remove(DATE);
    headers.remove(AGE);
    // A map that is full to its limit is left as it is.
    if is_error {
        let _ = headers.try_insert(wire::SHOULD_RETRY, HeaderValue::from_static("false"));
    }
    let fields = trailers.filter(|it| it.contains_key(grpc::STATUS)).unwrap_or(headers);
    if grpc::status(fields).or(web_code).is_some_and(|code| code != 0) {
        let _ = fields.try_insert(grpc::PUSHBACK, HeaderValue::from_static("-1"));
    }
}
