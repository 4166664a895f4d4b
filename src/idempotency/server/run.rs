//! The life of one keyed request.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{Request, Response, StatusCode};

use super::lease::{Cut, Lease};
use super::{KeyPolicy, Server, buffer, record};
use crate::body::{Body, HttpBody};
use crate::head::Head;
use crate::observe;
use crate::ready::Inner;
use crate::refusal::{Reason, Refusal, Responder};
use crate::store::{Claim, Key, Progress, Record, Saved, StoreError};
use crate::wire::grpc::Dialect;
use crate::work::Scope;

pub(super) struct Keyed {
    pub(super) server: Arc<Server>,
    pub(super) policy: Arc<KeyPolicy>,
    pub(super) key: Key,
    pub(super) responder: Responder,
}

impl Keyed {
    pub(super) async fn serve<S, B, ResBody>(
        self,
        mut inner: S,
        request: Request<B>,
    ) -> Result<Response<Body<ResBody>>, S::Error>
    where
        S: Inner<Request<Body>, Response = Response<ResBody>>,
        B: HttpBody,
        ResBody: HttpBody,
    {
        let Self { server, policy, key, responder } = self;
        let refusal = 'refused: {
            let (parts, body) = request.into_parts();
            let grpc =
                matches!(responder, Responder::Grpc(Dialect::Native)).then_some(&server.store.time);
            let (data, trailers) = match buffer::read(body, policy.max_request_bytes, grpc).await {
                Ok(buffer) => buffer.into_parts(),
                Err(reason) => break 'refused reason.into(),
            };
            let stage = Scope::with_current(|scope| scope.stage.clone()).unwrap_or_default();
            let claim = Claim {
                key,
                fingerprint: policy.fingerprint.of(Head::from(&parts), &data),
                token: server.next_token.fetch_add(1, Relaxed),
                committed: !stage.is_marked(),
                lease: server.lease,
                ttl: policy.ttl,
            };
            let mut lease = Lease::new(server, stage, claim);
            let mut found = verdict(lease.claim().await, &claim);
            if policy.waits && matches!(found, Err(Reason::InProgress)) {
                found = Box::pin(wait(&mut lease, &claim)).await;
            }
            match found {
                Ok(None) => {}
                Ok(Some(saved)) => match replay(&policy, saved, parts).await {
                    Some(response) => return Ok(response),
                    None => {
                        lease
                            .server
                            .trouble
                            .raise(&lease.server.store.time, "a stored response cannot be read");
                        break 'refused Reason::StoreUnavailable.into();
                    }
                },
                Err(reason) => {
                    if reason == Reason::OutcomeUnknown {
                        lease.server.trouble.raise(
                            &lease.server.store.time,
                            "a caller repeated a key whose outcome is unknown",
                        );
                    }
                    break 'refused reason.into();
                }
            }

            let outcome = 'ran: {
                match lease.keep_during(pin!(poll_fn(|cx| inner.poll_ready(cx)))).await {
                    Ok(Ok(())) if lease.start() => {}
                    Ok(Ok(())) => break 'ran Err(Cut::Cancelled),
                    Ok(Err(error)) => break 'ran Ok(Err(error)),
                    Err(cut) => break 'ran Err(cut),
                }
                let request = Request::from_parts(parts, Body::whole(data, trailers));
                lease.keep_during(pin!(inner.call(request))).await
            };
            if let Ok(Ok(response)) = outcome {
                return Ok(record::deliver(lease, policy, response).await);
            }
            let change = lease.without_response();
            let failure = outcome.map(Result::err);
            lease.settle(change).await;
            match failure {
                Ok(Some(error)) => return Err(error),
                Err(Cut::TooLong) => Refusal::cut_off(StatusCode::GATEWAY_TIMEOUT),
                // The timeout that cancelled the request answers in our place.
                _ => return Ok(cancelled()),
            }
        };
        Ok(responder.refuse(policy.refusal(refusal)).await)
    }
}

fn cancelled<B>() -> Response<Body<B>> {
    Refusal::from(Reason::Timeout).problem().map(Body::full)
}

/// `None` if the key is ours, or else the response to replay.
fn verdict(
    answer: Result<Option<Record>, StoreError>,
    claim: &Claim,
) -> Result<Option<Saved>, Reason> {
    let answer = answer.map_err(|error| {
        if error.is_full() { Reason::StoreFull } else { Reason::StoreUnavailable }
    })?;
    let Some(record) = answer else { return Ok(None) };
    match record.progress {
        _ if record.fingerprint != claim.fingerprint => Err(Reason::KeyReused),
        Progress::Running => Err(Reason::InProgress),
        Progress::Unknown => Err(Reason::OutcomeUnknown),
        Progress::Done(saved) => saved.map(Some).ok_or(Reason::ResponseNotStored),
    }
}

/// Waits for the first request to end, and claims again. One on this server wakes us; one on
/// another has to be polled for.
async fn wait(lease: &mut Lease, claim: &Claim) -> Result<Option<Saved>, Reason> {
    let server = lease.server.clone();
    let time = &server.store.time;
    let is_wanted = |lease: &Lease| !lease.stage.is_detached() && !lease.stage.is_cancelled();
    let place =
        server.waiters.join(claim.key).filter(|_| is_wanted(lease)).ok_or(Reason::InProgress)?;
    let give_up = time.after(server.durability.run_time());
    let _front = place.line().front.lock().await;
    let mut pause = Duration::from_millis(20);
    loop {
        let found = verdict(lease.claim().await, claim);
        if !matches!(found, Err(Reason::InProgress)) || !is_wanted(lease) || time.now() >= give_up {
            return found;
        }
        time.timeout(pause, place.line().settled.notified()).await;
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

async fn replay<B>(policy: &KeyPolicy, saved: Saved, request: Parts) -> Option<Response<Body<B>>> {
    let (mut response, trailers) = saved.open()?;
    if let Some(rewrite) = &policy.on_replay {
        let stored_len = response.body().len();
        response = rewrite(response, request).await;
        let len = Bytes::len(response.body());
        if let Some(length) =
            response.headers_mut().get_mut(CONTENT_LENGTH).filter(|_| len != stored_len)
        {
            *length = len.into();
        }
    }
    policy.mark(response.headers_mut(), true);
    observe::count!("replays");
    Some(response.map(|data| Body::whole(data, trailers)))
}
