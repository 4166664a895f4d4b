//! Makes a call's attempts, one after another.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, Uri};
use http_body::Body as _;
use parking_lot::Mutex;

use super::judge::{self, Cause, Facts, Failure, Outcome, Verdict, Wait};
use super::policy::SHORTEST;
use super::replicas::{Choice, Replicas};
use super::{Budget, RetryPolicy, resume};
use crate::body::Body;
use crate::call::{Call, CallError, Fault, Judged, Kind, Next, Peeked, Step, Stop};
use crate::clock::Time;
use crate::destination::{Contact, Destination, Destinations};
use crate::observe;
use crate::route::Table;
use crate::wire::grpc::{self, Dialect};
use crate::wire::{self, advice};

/// A body up to this size is read before its response is returned, so that a break in it can be
/// mended by a retry. One that takes longer than this is handed on as it comes.
const SHORT_BODY: usize = 256 << 10;
const SHORT_BODY_PATIENCE: Duration = Duration::from_secs(2);

/// How long a body that may be a stream is held back: JSON without a length in case it is short, and
/// a gRPC response in case a status follows with no message.
const STREAM_PATIENCE: Duration = Duration::from_millis(100);

/// How many refusals of one call do not count as retries, if the server is serving others.
const MAX_TURNS: u32 = 10;

/// The shortest time between two questions whether a key is still in use, and the longest by backoff.
const KEY_POLLS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));

/// The retry layer's rules and state.
pub(crate) struct Retrier {
    pub(super) policies: Table<RetryPolicy>,
    pub(super) repeatable: Table<()>,
    /// Where a gateway's upstream honours keys; `None` on a client.
    pub(super) keys: Option<Table<()>>,
    pub(super) replicas: Replicas,
    pub(super) budget: Budget,
    pub(super) destinations: Arc<Destinations>,
    pub(super) rng: Mutex<fastrand::Rng>,
    pub(super) time: Time,
}

/// Where one call stands.
struct Course<'a> {
    retrier: &'a Retrier,
    policy: &'a RetryPolicy,
    replica: Option<Box<Choice>>,
    /// Attempts after the first, and how many of them count against `max_retries`.
    resends: u32,
    retries: u32,
    /// Refusals that did not count.
    turns: u32,
    doublings: u32,
    waited_for_key: Duration,
    /// How many calls the server had served at this one's latest refusal.
    served: Option<u64>,
}

impl Step for Arc<Retrier> {
    const MAY_WAIT: bool = true;

    fn run(
        &self,
        call: &mut Call,
        next: &mut impl Next<Error = CallError>,
    ) -> impl Future<Output = Result<(), CallError>> + Send {
        self.attempts(call, next, Some(|| CallError::new(Kind::Down, None)))
    }
}

impl Retrier {
    /// Makes the attempts. With `down`, a call to a destination that is down fails with its error.
    pub(super) async fn attempts<N: Next>(
        self: &Arc<Self>,
        call: &mut Call,
        next: &mut N,
        down: Option<fn() -> N::Error>,
    ) -> Result<(), N::Error> {
        let routed = self.policies.find(&call.request());
        let own = call.head.extensions.get::<RetryPolicy>();
        let own = own.map(|own| Box::new(routed.map_or_else(|| own.clone(), |base| own.or(base))));
        let Some(policy) = own.as_deref().or(routed) else { return next.send(call).await };
        let mut course = self.start(call, policy);
        if let Some(down) = down
            && !course.may_begin(call)
        {
            observe::count!("failed_fast");
            call.report.set_held(true);
            return Err(down());
        }
        loop {
            let retry = if let Err(error) = next.send(call).await {
                course.note(call, Some(error.fault()));
                let judged = course.judge_error(call, &error);
                course.decide(call, judged).ok_or(error)?
            } else {
                course.note(call, None);
                if course.is_done(call) {
                    return Ok(());
                }
                let judged = course.review(call).await;
                let Some(retry) = course.decide(call, judged) else {
                    let resumptions = if call.is_repeatable { policy.retries() } else { 0 };
                    resume::allow(call, resumptions, self, next);
                    return Ok(());
                };
                retry
            };
            Box::pin(course.back_off(call, retry)).await;
        }
    }

    fn start<'a>(&'a self, call: &mut Call, policy: &'a RetryPolicy) -> Course<'a> {
        call.find_deadline(&self.time, true);
        let is_grpc = Dialect::of(&call.head.headers).is_some();
        call.body.record(policy.recorded_bytes(), is_grpc);
        call.has_classifier = !policy.classifiers.is_empty();
        let key = call.head.headers.rare(&wire::IDEMPOTENCY_KEY);
        if let Some(key) = key.filter(|key| !key.as_bytes().trim_ascii().is_empty()) {
            let is_honoured =
                self.keys.as_ref().is_none_or(|keys| keys.find(&call.request()).is_some());
            call.context.is_keyed |= is_honoured;
            if call.report.key().is_none() {
                call.report.set_key(key.clone());
            }
        }
        // tonic serves a method under any verb, so there the verb promises nothing.
        let is_idempotent = call.head.method.is_idempotent() && !is_grpc;
        call.is_repeatable = call.context.is_keyed
            || is_idempotent
            || self.repeatable.find(&call.request()).is_some();
        let mut course = Course {
            retrier: self,
            policy,
            replica: None,
            resends: 0,
            retries: 0,
            turns: 0,
            doublings: 0,
            waited_for_key: Duration::ZERO,
            served: None,
        };
        if let Some(named) = self.replicas.find(&call.head.uri) {
            let may_probe = call.is_repeatable;
            course.replica = Some(Box::new(self.replicas.choose(named, call, self, may_probe)));
        }
        course
    }
}

/// `Err(None)` is an outcome that calls for no retry.
type Judgement = Result<Failure, Option<Stop>>;

impl Course<'_> {
    fn destination(&self, call: &mut Call) -> Arc<Destination> {
        let Retrier { destinations, time, keys, .. } = self.retrier;
        match keys {
            // A gateway has one: the host in a request is its caller's choice.
            Some(_) => destinations.get(&Uri::default(), 0, time),
            None => call.destination(destinations, time).clone(),
        }
    }

    /// False while the destination is down, and no replica can stand in.
    fn may_begin(&self, call: &mut Call) -> bool {
        let Retrier { destinations, replicas, time, .. } = self.retrier;
        destinations.are_calm()
            || self.destination(call).lock().health.admits(|| time.now())
            || self.replica.as_ref().is_some_and(|it| replicas.other(**it, self.retrier).is_some())
    }

    /// Whether the response is a success that is all there, so that there is nothing to judge.
    #[inline]
    fn is_done(&self, call: &Call) -> bool {
        call.is_routine && !call.has_classifier && call.response.body().is_end_stream()
    }

    /// Reads as much of the response's body as is of use, and judges the response.
    async fn review(&self, call: &mut Call) -> Judgement {
        let time = &self.retrier.time;
        if self.needs_excerpt(call) {
            Box::pin(call.read_excerpt(time)).await;
        }
        let Some((bytes, patience)) = self.worth_reading_ahead(call) else {
            return self.judge_response(call, None);
        };
        let mut peeked = Peeked::new(std::mem::take(call.response.body_mut()));
        peeked.read(bytes, patience.min(call.time_left() / 2), time).await;
        let judged = self.judge_response(call, Some(&peeked));
        *call.response.body_mut() = peeked.into_body();
        judged
    }

    /// Waits for the next attempt.
    async fn back_off(&mut self, call: &mut Call, (wait, failure): (Duration, Failure)) {
        let retrier = self.retrier;
        // This frees the connection during the wait.
        call.response = Response::default();
        observe::count!("retries", cause = failure.cause.label());
        if !wait.is_zero() {
            retrier.time.sleep(wait).await;
            if let Some(choice) = &mut self.replica {
                **choice = retrier.replicas.choose(**choice, call, retrier, false);
            }
        }
        call.report.add_retry(wait, !failure.is_unprocessed);
        if Dialect::of(&call.head.headers).is_some() {
            let attempts = HeaderValue::from(self.resends);
            let _ = call.head.headers.try_insert(advice::PREVIOUS_ATTEMPTS, attempts);
        }
    }

    /// Tells the destination's health and budget of an attempt, which had a `fault` or else a response.
    #[inline]
    fn note(&self, call: &mut Call, fault: Option<Fault>) {
        let has_failed = |response: &Response<Body>| {
            response.status().is_server_error()
                || grpc::status(response.headers()) == Some(grpc::UNAVAILABLE)
        };
        let contact = match fault {
            None if !call.is_routine && has_failed(&call.response) => Some(Contact::Failed),
            None => Some(Contact::Answered),
            Some(Fault::Unsent | Fault::Unknown) => Some(Contact::Silent),
            Some(Fault::Lasting | Fault::Unsendable) => None,
        };
        let Retrier { destinations, budget, time, .. } = self.retrier;
        if contact == Some(Contact::Answered) && destinations.are_calm() {
            return;
        }
        destinations.update(&self.destination(call), |state| {
            contact.into_iter().for_each(|contact| state.health.record(contact, || time.now()));
            if self.resends == 0 {
                state.debt.deposit(*budget, || time.now());
            }
        });
    }

    fn needs_excerpt(&self, call: &Call) -> bool {
        match call.response.status().as_u16() {
            ..400 => false,
            403 | 429 => true,
            409 if call.context.is_keyed => true,
            _ => call.has_classifier,
        }
    }

    /// How much of a successful response's body to read before returning it, and how long that may take.
    fn worth_reading_ahead(&self, call: &Call) -> Option<(usize, Duration)> {
        let (response, headers) = (&call.response, call.response.headers());
        let may_retry = call.is_repeatable && self.retries < self.policy.retries();
        let is_of_use = may_retry || call.has_classifier;
        let has_content = response.status().is_success() && !response.body().is_end_stream();
        // A caller that is still sending may be waiting for these very headers.
        if !(is_of_use && has_content && call.body.has_ended()) {
            return None;
        }
        if let Some(dialect) = Dialect::of(headers) {
            let may_fail_yet = dialect == Dialect::Native && !headers.contains_key(grpc::STATUS);
            return (may_retry && may_fail_yet).then_some((1, STREAM_PATIENCE));
        }
        let stated = || headers.get(CONTENT_LENGTH)?.to_str().ok()?.trim().parse().ok();
        match response.body().size_hint().exact().or_else(stated) {
            Some(length) => {
                (length <= SHORT_BODY as u64).then_some((SHORT_BODY + 1, SHORT_BODY_PATIENCE))
            }
            None => {
                let name =
                    headers.get(CONTENT_TYPE)?.as_bytes().split(|byte| *byte == b';').next()?;
                let (before, end) = name.trim_ascii().split_last_chunk::<4>()?;
                let is_json = end.eq_ignore_ascii_case(b"json") && b"/+".contains(before.last()?);
                is_json.then_some((SHORT_BODY + 1, STREAM_PATIENCE))
            }
        }
    }

    fn judge_response(&self, call: &Call, peeked: Option<&Peeked>) -> Judgement {
        let response = &call.response;
        let (headers, trailers) = (response.headers(), peeked.and_then(Peeked::lone_trailers));
        // A gRPC body that breaks off is the gRPC client's to report.
        let error = peeked.and_then(Peeked::error).filter(|_| Dialect::of(headers).is_none());
        if response.status().as_u16() < 400
            && error.is_none()
            && !call.has_classifier
            && ((call.is_routine && trailers.is_none()) || Dialect::of(headers).is_none())
        {
            return Err(None);
        }
        let merged =
            trailers.filter(|trailers| trailers.contains_key(grpc::STATUS)).map(|trailers| {
                let mut all = headers.clone();
                trailers.iter().for_each(|(name, value)| drop(all.try_insert(name, value.clone())));
                all
            });
        let outcome = Outcome {
            request: call.request(),
            status: Some(response.status()),
            headers: merged.as_ref().unwrap_or(headers),
            body: peeked.map(Peeked::data).or(call.excerpt.as_deref()).map_or(&[], |data| data),
            error: error.map(|error| &**error as _),
        };
        self.judge(call, &outcome, None)
    }

    fn judge_error(&self, call: &Call, error: &impl Judged) -> Judgement {
        let (request, headers) = (call.request(), &HeaderMap::new());
        let outcome = Outcome { request, status: None, headers, body: &[], error: error.cause() };
        self.judge(call, &outcome, Some(error.fault()))
    }

    fn judge(&self, call: &Call, outcome: &Outcome<'_>, fault: Option<Fault>) -> Judgement {
        let verdict = self.policy.classifiers.iter().find_map(|classify| classify(outcome));
        if let (Some(Verdict::PauseAll(wait)), Some(pacing)) = (verdict, &call.pacing) {
            pacing.pause(wait);
        }
        let (is_keyed, wall) = (call.context.is_keyed, self.retrier.time.unix());
        judge::judge(self.policy, outcome, Facts { verdict, fault, is_keyed, wall })
    }

    /// The wait before the next attempt, if there is to be one.
    #[inline]
    fn decide(&mut self, call: &mut Call, judged: Judgement) -> Option<(Duration, Failure)> {
        let stop = match judged.and_then(|failure| Ok((self.plan(call, failure)?, failure))) {
            Ok(retry) => return Some(retry),
            Err(stop) => stop?,
        };
        observe::count!("retries_stopped", reason = stop.label());
        call.report.set_stop(stop);
        None
    }

    /// Prepares the next attempt and returns the wait before it, or says why there is none.
    #[cold]
    fn plan(&mut self, call: &mut Call, failure: Failure) -> Result<Duration, Stop> {
        let (retrier, policy) = (self.retrier, self.policy);
        if !(call.is_repeatable || failure.is_unprocessed || failure.is_invited) {
            return Err(Stop::NotRepeatable);
        }
        let throttle = call.pacing.as_ref().and_then(|pacing| pacing.throttle);
        let served_before = std::mem::replace(&mut self.served, throttle.map(|it| it.served));
        let is_turn = self.turns < MAX_TURNS
            && throttle.is_some_and(|it| {
                it.is_rate_limit
                    || (it.is_paced && served_before.is_none_or(|before| it.served > before))
            });
        let is_key_wait =
            failure.cause == Cause::KeyInUse && self.waited_for_key < policy.longest_wait();
        let is_counted = !(is_turn || is_key_wait) || policy.retries() == 0;
        if is_counted && self.retries >= policy.retries() {
            return Err(Stop::Retries);
        }
        let is_servers_fault = !matches!(failure.cause, Cause::RateLimited | Cause::KeyInUse)
            && !matches!(failure.wait, Wait::Chosen(_));
        let other = self
            .replica
            .as_deref()
            .copied()
            .filter(|_| is_servers_fault)
            .and_then(|it| retrier.replicas.other(it, retrier));
        let goes_at_once = other.is_some()
            || (failure.wait == Wait::Backoff
                && self.resends == 0
                && throttle.is_some_and(|it| it.is_paced));
        let (wait, spread) =
            if goes_at_once { Default::default() } else { self.wait_for(failure)? };
        let left = call.time_left();
        if wait >= left {
            return Err(Stop::Deadline);
        }
        let is_free = failure.is_free() || throttle.is_some() || other.is_some();
        let destination = self.destination(call);
        let pay = || {
            is_free
                || retrier.destinations.update(&destination, |state| {
                    state.debt.withdraw(retrier.budget, policy.retries(), retrier.time.now())
                })
        };
        if !call.body.rewind(pay).ok_or(Stop::Body)? {
            return Err(Stop::Budget);
        }
        if let Some(other) = other {
            self.replica = Some(Box::new(retrier.replicas.switch(other, call, retrier)));
        }
        self.resends = self.resends.saturating_add(1);
        self.retries += u32::from(is_counted);
        self.turns += u32::from(is_turn);
        self.doublings = match failure.wait {
            Wait::Exactly(_) => 0,
            _ => self.doublings.saturating_add(u32::from(!goes_at_once)),
        };
        // Jitter leaves the attempt at least half of the time that the wait leaves it.
        let wait =
            wait.saturating_add(spread.min((left - wait) / 2).mul_f64(retrier.rng.lock().f64()));
        if is_key_wait {
            self.waited_for_key = self.waited_for_key.saturating_add(wait);
        }
        Ok(wait)
    }

    /// The least wait after `failure`, and the most jitter to add to it.
    fn wait_for(&self, failure: Failure) -> Result<(Duration, Duration), Stop> {
        let (policy, is_key_wait) = (self.policy, failure.cause == Cause::KeyInUse);
        let least = if is_key_wait { KEY_POLLS.0 } else { SHORTEST };
        Ok(match failure.wait {
            Wait::Backoff => {
                let step = policy.step(self.doublings);
                let step = if is_key_wait { step.clamp(least, KEY_POLLS.1) } else { step };
                (step, policy.spread(step, false))
            }
            Wait::AtLeast(wait) | Wait::Exactly(wait) | Wait::Chosen(wait)
                if wait > policy.longest_wait() =>
            {
                return Err(Stop::MaxWait);
            }
            // Each question counts in the caller's rate limit, so they grow further apart.
            Wait::AtLeast(wait) if is_key_wait => {
                let wait = wait.max(policy.step(self.doublings).clamp(least, KEY_POLLS.1));
                (wait, policy.spread(wait, true))
            }
            Wait::AtLeast(wait) => (wait.max(least), policy.spread(wait, true)),
            Wait::Exactly(wait) => (wait.max(least), Duration::ZERO),
            Wait::Chosen(wait) => {
                (wait.max(if is_key_wait { least } else { Duration::ZERO }), Duration::ZERO)
            }
        })
    }
}
