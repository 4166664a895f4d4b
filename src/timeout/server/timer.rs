//! Races the handler against its deadline.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Response;
use pin_project_lite::pin_project;

use super::limits::Limits;
use crate::body::{Body, HttpBody};
use crate::clock::{Sleep, poll_lazily};
use crate::refusal::Rendering;
use crate::timeout::TimeoutLayer;
use crate::work::{Consequence, Event, Reaction, Scope, Watch, Watcher};

pin_project! {
    /// The timeout's part in a request's future.
    #[derive(Default)]
    pub(crate) struct Timer {
        limits: Limits,
        #[pin]
        sleep: Option<Sleep>,
    }
}

impl Watcher for TimeoutLayer {
    type Watch = Timer;
}

impl Timer {
    #[inline(always)]
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, sleep: None }
    }
}

impl Watch for Timer {
    fn poll_answer(self: Pin<&mut Self>, scope: &Scope, cx: &mut Context<'_>) -> Poll<Rendering> {
        let mut this = self.project();
        let Some(deadline) = scope.deadline().filter(|_| this.limits.is_armed) else {
            return Poll::Pending;
        };
        // tonic's timer may have woken us, and would fire before one that we set only now.
        let mut is_due = this.limits.races_tonic() && deadline.time_left().is_zero();
        while !is_due {
            let start = || deadline.time.sleep_until(deadline.due());
            ready!(poll_lazily(this.sleep.as_mut(), cx, start));
            // An upload may have moved the deadline.
            this.sleep.set(None);
            is_due = deadline.time_left().is_zero();
        }
        expire(this.limits, scope)
    }

    #[inline]
    fn on_response<B: HttpBody>(&self, response: &mut Response<Body<B>>) {
        self.limits.on_body(response);
    }
}

/// Does what the commit protocol says of a timeout. Pending if the handler is to go on.
#[cold]
fn expire(limits: &mut Limits, scope: &Scope) -> Poll<Rendering> {
    limits.is_armed = false;
    let (tracker, keys_outside) = (scope.any_tracker(), limits.keys_outside);
    let action =
        tracker.as_ref().map_or(Reaction::Cancel(Consequence::Unknown), |it| it.on(Event::Timeout));
    let outcome = match action {
        Reaction::Cancel(outcome) => outcome,
        Reaction::RunOn => Consequence::AskAgain,
        _ => return Poll::Pending,
    };
    let answer = mem::take(&mut limits.responder).render(limits.refusal(outcome));
    match (tracker, action) {
        (Some(tracker), Reaction::RunOn) if keys_outside > 0 => {
            tracker.answer_early(Box::pin(answer));
            Poll::Pending
        }
        // Dropping the handler frees its key, and a prompt retry must find it free.
        (Some(tracker), Reaction::Cancel(_)) => {
            Poll::Ready(Rendering::Right(Box::pin(async move {
                tracker.wait_until(|it| it.key_count() <= keys_outside).await;
                answer.await
            })))
        }
        _ => Poll::Ready(answer),
    }
}
