//! The limit on a whole call.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{CallTimeout, Client};
use crate::call::{Call, CallError, Kind, Next, Step, Stop};
use crate::observe;
use crate::timeout::BodyTimeout;
use crate::wire::advice;
use crate::wire::grpc::{self, Dialect};

/// The `grpc-timeout` that we send is rounded down, so its enforcers may act this much before us.
const ROUNDING: Duration = Duration::from_millis(2);

/// Ends a call at its deadline. It goes outside the retries.
#[derive(Clone)]
pub(crate) struct CallLimit(pub(crate) Arc<Client>);

/// The limits of a call that has any.
struct Limits {
    /// The time for the response's head.
    head: Option<Duration>,
    /// A handler's deadline ends with its response's head, so it does not bind a body passed on.
    body_deadline: Option<Instant>,
    body: BodyTimeout,
}

impl Step for CallLimit {
    const MAY_WAIT: bool = false;

    async fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> Result<(), CallError> {
        let Some(limits) = self.start(call) else { return next.send(call).await };
        let result = match limits.head {
            None => Some(next.send(call).await),
            Some(Duration::ZERO) => {
                call.report.set_held(true);
                return Err(CallError::timed_out(Kind::Expired));
            }
            Some(left) => Box::pin(self.0.time.timeout(left, pin!(next.send(call)))).await,
        };
        self.finish(call, &limits, result)
    }
}

impl CallLimit {
    #[inline]
    fn start(&self, call: &mut Call) -> Option<Box<Limits>> {
        let (policy, time) = (self.0.policy(call), &self.0.time);
        call.find_deadline(time, policy.is_some());
        let CallTimeout { deadline, body, .. } = policy?;
        deadline.into_iter().for_each(|limit| call.shorten_deadline(time, limit));
        let head = call.context.deadline.as_ref().map(|deadline| deadline.left());
        let body = body.unwrap_or_default().without_idle();
        if head.is_none() && body == BodyTimeout::new() {
            return None;
        }
        let own = deadline.into_iter().chain(call.grpc_timeout()).min();
        let headers = &mut *call.head.headers;
        if let (Some(left), Some(_)) = (head, Dialect::of(headers)) {
            let _ = headers.try_insert(grpc::TIMEOUT, advice::grpc_timeout(left));
        }
        Some(Box::new(Limits { head, body_deadline: own.map(|limit| time.after(limit)), body }))
    }

    /// `result` is `None` if the time ran out.
    fn finish(
        &self,
        call: &mut Call,
        limits: &Limits,
        result: Option<Result<(), CallError>>,
    ) -> Result<(), CallError> {
        // tonic enforces `grpc-timeout` too, at both ends, and calls that a cancellation.
        let is_late = call.time_left() < ROUNDING;
        match result {
            Some(Ok(()))
                if !is_late || grpc::status(call.response.headers()) != Some(grpc::CANCELLED) =>
            {
                let left =
                    |deadline: Instant| deadline.saturating_duration_since(self.0.time.now());
                let body = limits
                    .body_deadline
                    .map(left)
                    .into_iter()
                    .fold(limits.body, BodyTimeout::within);
                self.0.limit_body(&mut call.response, body);
                Ok(())
            }
            Some(Err(error)) if !is_late || error.is_never_sent() || error.is_throttled() => {
                Err(error)
            }
            _ => {
                observe::count!("client_timeouts", scope = "call");
                call.report.set_stop(Stop::Deadline);
                Err(CallError::timed_out(Kind::Deadline))
            }
        }
    }
}
