//! Lets an attempt go once there is room for it, and learns from its response.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, select};
use http::Response;
use http::header::RETRY_AFTER;

use super::Client;
use super::declared::Held;
use crate::body::Body;
use crate::call::{Call, CallError, Next, Step};
use crate::destination::{Answer, Destination, Pacing, Permit};
use crate::wire::allowance::{self, Partitioning};
use crate::wire::{advice, grpc};

/// An attempt that counts as in flight until it has landed or is dropped.
pub(super) struct InFlight<'a> {
    pub(super) side: &'a Client,
    pub(super) destination: Arc<Destination>,
    pub(super) account: u64,
    /// What the server was known to count apart when the attempt went.
    pub(super) partitioning: Option<Partitioning>,
    pub(super) permit: Option<Permit>,
}

impl Step for Arc<Client> {
    const MAY_WAIT: bool = true;

    async fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> Result<Response<Body>, CallError> {
        let Some(limits) = self.rules.find(&call.request()) else { return next.send(call).await };
        let mut attempt = self.prepare(call);
        let mut held = None;
        if !(limits.is_empty() && attempt.go_at_once(call)) {
            // Boxed, so that the calls which need not wait carry no room for waiting.
            held = Box::pin(self.wait(call, &mut attempt, limits, next)).await?;
        }
        let mut result = match &mut held {
            None => next.send(call).await,
            Some(held) => Box::pin(send_holding(call, next, held)).await,
        };
        let Ok(response) = &mut result else { return result };
        if matches!(response.status().as_u16(), 403 | 429)
            && !response.headers().contains_key(RETRY_AFTER)
        {
            Box::pin(call.read_excerpt(response, self.time())).await;
        }
        call.pacing = attempt.land(call, response);
        let Some(held) = held else { return result };
        let (parts, body) = result?.into_parts();
        let body = match held.answered(&parts) {
            Some(places) => places.until_end_of(body),
            None => body,
        };
        Ok(Response::from_parts(parts, body))
    }
}

/// Keeps the declared units from leaving their windows while the request is on its way.
async fn send_holding<N: Next>(
    call: &mut Call,
    next: &mut N,
    held: &mut Held,
) -> Result<Response<Body>, N::Error> {
    match select(pin!(next.send(call)), pin!(held.follow())).await {
        Either::Left((result, _)) => result,
        Either::Right(((), sending)) => sending.await,
    }
}

impl Client {
    fn prepare(&self, call: &mut Call) -> InFlight<'_> {
        let destination = call.destination(&self.destinations, self.time()).clone();
        let partitioning = destination.partitioning.get().copied();
        InFlight {
            side: self,
            destination,
            account: self.account(call),
            partitioning,
            permit: None,
        }
    }
}

impl InFlight<'_> {
    /// Takes a permit, if there is one and no other call is waiting for it.
    fn go_at_once(&mut self, call: &Call) -> bool {
        let (lane, now) = (self.side.lane(call, self.partitioning), self.side.time().now());
        let mut state = self.destination.lock();
        let account = state.account(self.account, now);
        if account.waiting == 0 {
            self.permit = account.admit(lane, self.side.max_wait, now);
        }
        self.permit.is_some()
    }

    fn land(&mut self, call: &Call, response: &Response<Body>) -> Option<Pacing> {
        let (side, status, headers) = (self.side, response.status(), response.headers());
        let (now, max_wait) = (side.time().now(), side.max_wait);
        let server_time = || {
            let (date, mut state) = (advice::date(headers), self.destination.lock());
            let known = state.account(self.account, now).server_time(date, now);
            known.unwrap_or_else(|| side.time().unix())
        };
        let body = call.excerpt.as_deref().unwrap_or_default();
        let is_success = status.as_u16() < 400 && grpc::status(headers).unwrap_or(0) == 0;
        let signal = allowance::signal(status, headers, body, server_time);
        let mut answer = signal.map(|signal| Answer { signal, is_success, lane: None });
        if let Some(Answer { signal, lane, .. }) = &mut answer {
            if let Some(wait) = signal.wait.filter(|wait| *wait > max_wait) {
                let origin = &self.destination.origin;
                let warning = format_args!(
                    "{origin} asks for a wait of {wait:?}; it is asked again after {max_wait:?}"
                );
                side.long_wait.raise(side.time(), warning);
                signal.wait = Some(max_wait);
            }
            if let (None, Some(news)) = (self.partitioning, signal.partitioning) {
                *lane = Some(side.lane(call, Some(news))).filter(|lane| lane.partition != 0);
                let _ = self.destination.partitioning.set(news);
            }
        }
        let (permit, mut state) = (self.permit.take()?, self.destination.lock());
        let throttle = state.account(self.account, now).finish(&permit, answer.as_ref(), now);
        Some(Pacing {
            destination: self.destination.clone(),
            account: self.account,
            answered_at: now,
            max_wait,
            is_after_failure: !is_success,
            throttle,
        })
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if let Some(permit) = &self.permit {
            let now = self.side.time().now();
            self.destination.lock().account(self.account, now).finish(permit, None, now);
        }
    }
}
