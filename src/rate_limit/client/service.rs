//! Lets an attempt go once there is room for it, and learns from its response.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use http::Response;
use http::header::RETRY_AFTER;

use super::Client;
use super::declared::Held;
use crate::body::Body;
use crate::call::{Call, CallError, Next, Step};
use crate::destination::{Account, Answer, Destination, Pacing, Permit};
use crate::wire::allowance::{self, Partitioning};
use crate::wire::{advice, grpc};

/// The account that an attempt counts in.
pub(super) struct Target<'a> {
    pub(super) side: &'a Client,
    pub(super) destination: Arc<Destination>,
    pub(super) account: u64,
    /// What the server was known to count apart when the attempt began.
    pub(super) partitioning: Option<Partitioning>,
}

/// An attempt that counts as in flight until it has landed or is dropped.
struct InFlight<'a> {
    target: Target<'a>,
    permit: Option<Permit>,
    held: Option<Box<Held>>,
}

impl Step for Arc<Client> {
    const MAY_WAIT: bool = true;

    async fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> Result<(), CallError> {
        let Some(limits) = self.rules.find(&call.request()) else { return next.send(call).await };
        let target = self.target(call);
        let mut attempt = 'admitted: {
            if limits.is_empty()
                && let permit @ Some(_) = target.go_at_once(call)
            {
                break 'admitted InFlight { target, permit, held: None };
            }
            let (permit, held) = target.wait(call, limits, next).await?;
            InFlight { target, permit: Some(permit), held }
        };
        {
            let mut sending = pin!(async {
                next.send(call).await?;
                if needs_explaining(&call.response) {
                    Box::pin(call.read_excerpt(self.time())).await;
                }
                Ok::<_, CallError>(())
            });
            let mut following = attempt.held.as_mut().map(|held| Box::pin(held.follow()));
            poll_fn(move |cx| {
                let poll = sending.as_mut().poll(cx);
                following.take_if(|it| poll.is_ready() || it.as_mut().poll(cx).is_ready());
                poll
            })
            .await?;
        }
        attempt.land(call);
        Ok(())
    }
}

/// Whether only its body can tell if a response is a refusal, and for how long.
fn needs_explaining(response: &Response<Body>) -> bool {
    matches!(response.status().as_u16(), 403 | 429) && !response.headers().contains_key(RETRY_AFTER)
}

impl Client {
    fn target(&self, call: &mut Call) -> Target<'_> {
        let destination = call.destination(&self.destinations, self.time()).clone();
        let partitioning = destination.partitioning.get().copied();
        Target { side: self, destination, account: self.account(call), partitioning }
    }
}

impl Target<'_> {
    #[inline]
    pub(super) fn with_account<T>(&self, act: impl FnOnce(&mut Account, Instant) -> T) -> T {
        let now = self.side.time().now();
        act(self.destination.lock().account(self.account, now), now)
    }

    /// Takes a permit, if there is one and no other call is waiting for it.
    #[inline]
    pub(super) fn go_at_once(&self, call: &Call) -> Option<Permit> {
        let lane = self.side.lane(call, self.partitioning);
        self.with_account(|account, now| match account.waiting {
            0 => account.admit(lane, self.side.max_wait, now),
            _ => None,
        })
    }

    /// What a response says about sending more. `None` if it came from a cache.
    fn read(&self, call: &Call, now: Instant) -> Option<Answer> {
        let response = &call.response;
        let (side, status, headers) = (self.side, response.status(), response.headers());
        let server_time = || {
            let date = advice::date(headers);
            let known = self.destination.lock().account(self.account, now).server_time(date, now);
            known.unwrap_or_else(|| side.time().unix())
        };
        let body = call.excerpt.as_deref().map_or(&[][..], |excerpt| excerpt);
        let mut signal = allowance::signal(status, headers, body, server_time)?;
        if let Some(wait) = signal.wait.filter(|wait| *wait > side.max_wait) {
            let (origin, max_wait) = (&self.destination.origin, side.max_wait);
            let warning = format_args!(
                "{origin} asks for a wait of {wait:?}; it is asked again after {max_wait:?}"
            );
            side.long_wait.raise(side.time(), warning);
            signal.wait = Some(max_wait);
        }
        let news = signal.partitioning.filter(|_| self.partitioning.is_none());
        let lane = news.map(|news| {
            let _ = self.destination.partitioning.set(news);
            side.lane(call, Some(news))
        });
        let lane = lane.filter(|lane| lane.partition != 0);
        Some(Answer { signal, is_success: is_success(response), lane })
    }
}

fn is_success(response: &Response<Body>) -> bool {
    response.status().as_u16() < 400 && grpc::status(response.headers()).unwrap_or(0) == 0
}

impl InFlight<'_> {
    /// Learns from the response, and leaves in `call` what retrying may want to know.
    fn land(&mut self, call: &mut Call) {
        let (target, now) = (&self.target, self.target.side.time().now());
        let read;
        let answer = if call.is_routine {
            Some(&Answer::ROUTINE)
        } else {
            read = target.read(call, now);
            read.as_ref()
        };
        let Some(permit) = &self.permit else { return };
        let throttle =
            target.destination.lock().account(target.account, now).finish(permit, answer, now);
        self.permit = None;
        let is_after_failure =
            !answer.map_or_else(|| is_success(&call.response), |it| it.is_success);
        call.pacing = (is_after_failure || call.has_classifier).then(|| {
            Box::new(Pacing {
                destination: target.destination.clone(),
                account: target.account,
                answered_at: now,
                max_wait: target.side.max_wait,
                is_after_failure,
                throttle,
            })
        });
        if let Some(held) = self.held.take() {
            let (head, body) = std::mem::take(&mut call.response).into_parts();
            let body = match held.answered(&head) {
                Some(places) => places.until_end_of(body),
                None => body,
            };
            call.response = Response::from_parts(head, body);
        }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if let Some(permit) = &self.permit {
            self.target.with_account(|account, now| account.finish(permit, None, now));
        }
    }
}
