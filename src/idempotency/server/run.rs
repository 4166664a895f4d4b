//! The life of one keyed request.

use std::any::Any;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use tower::load_shed::error::Overloaded;

use super::fingerprint::Identity;
use super::lease::{Claimed, Lease};
use super::spool::Spool;
use super::{KeyPolicy, Server, record, replay, request};
use crate::body::{Body, HttpBody};
use crate::head::Head;
use crate::heap::{BoxError, BoxFuture, pinned};
use crate::ready::{Deferred, Inner};
use crate::refusal::{Reason, Refusal, Responder};
use crate::store::{Change, Claim, Key, Progress, Record, Saved, StoreError};
use crate::wire::grpc::Dialect;
use crate::work::{Event, Held, Reaction, Scope, Tracker};

pub(super) struct Keyed {
    pub(super) server: Arc<Server>,
    pub(super) policy: Arc<KeyPolicy>,
    pub(super) key: Key,
    pub(super) scope: Scope,
    pub(super) tracker: Arc<Tracker>,
    pub(super) responder: Responder,
    /// The answer unless a response is stored. With one, the handler never runs.
    pub(super) refusal: Option<Box<Refusal>>,
}

/// What the store says of a key.
enum Found {
    Ours(Lease),
    Response(Saved),
    /// A layer further out holds this very key in the same store.
    HeldOutside,
}

impl Keyed {
    // An `async fn` would keep each argument twice, and this future is allocated for every request.
    pub(super) fn serve<S, ResBody>(
        mut self,
        mut inner: Deferred<S>,
        request: Request<Body>,
    ) -> BoxFuture<Result<Response<Body<ResBody>>, S::Error>>
    where
        S: Inner<Request<Body>, Response = Response<ResBody>>,
        ResBody: HttpBody,
    {
        let is_marked = self.tracker.awaits_commit();
        self.tracker.on(Event::Key);
        let (mut parts, mut body) = request.into_parts();
        Held::set_running(&parts.extensions, false);
        pinned(|| async move {
            let found = inner.idle(pin!(self.find(&mut parts, &mut body, is_marked))).await;
            Held::set_running(
                &parts.extensions,
                matches!(found, Ok(Found::Ours(_) | Found::HeldOutside)),
            );
            let refusal = match found {
                Ok(Found::Ours(lease)) => {
                    match self.run(lease, is_marked, &mut inner, parts, body).await? {
                        Ok(response) => return Ok(response),
                        Err(refusal) => refusal,
                    }
                }
                Ok(Found::HeldOutside) => {
                    self.scope.attach(&mut parts.extensions);
                    let response = inner.call(Request::from_parts(parts, body)).await?;
                    return Ok(response.map(Body::inner));
                }
                Ok(Found::Response(saved)) => {
                    drop((inner, body));
                    match replay::replay(
                        &self.server.keys,
                        &self.policy,
                        self.key.caller,
                        saved,
                        &mut parts,
                    )
                    .await
                    {
                        Ok(response) => return Ok(response),
                        Err(reason) => reason.into(),
                    }
                }
                Err(refusal) => {
                    drop(inner);
                    self.tracker.nothing_happened();
                    // What became of the first request matters more to its caller than a limit.
                    let is_news = matches!(
                        refusal.reason(),
                        Reason::InProgress
                            | Reason::OutcomeUnknown
                            | Reason::ResponseNotStored
                            | Reason::StoreUnavailable
                    );
                    let refusal = self
                        .refusal
                        .filter(|_| !is_news)
                        .map_or_else(|| self.policy.refusal(*refusal), |given| *given);
                    let request = Request::from_parts(parts, body);
                    return Ok(self.responder.turn_away(refusal, request).await.map(Body::full));
                }
            };
            Ok(self.responder.render(self.policy.refusal(*refusal)).await.map(Body::full))
        })
    }

    /// Reads the request and asks the store for its key. For the handler, `body` is put back.
    async fn find(
        &mut self,
        parts: &mut Parts,
        body: &mut Body,
        is_marked: bool,
    ) -> Result<Found, Box<Refusal>> {
        let store = &self.server.keys.store;
        if let Some(outer) = self.tracker.claim_on(&self.key)
            && store
                .run("update", store.store.update(&outer, &Change::Renew))
                .await
                .map_err(unavailable)?
        {
            return Ok(Found::HeldOutside);
        }
        let stored = match &self.refusal {
            None => None,
            Some(refusal) => {
                let record = store.run("inspect", store.store.inspect(&self.key)).await;
                Some(record.map_err(unavailable)?.ok_or_else(|| refusal.clone())?)
            }
        };

        let (keys, policy) = (&self.server.keys, &self.policy);
        let is_grpc = matches!(self.responder, Responder::Grpc(Dialect::Native));
        let mut spool = Spool::new(self.key.caller);
        let silence = self.scope.deadline().is_none().then_some(request::SILENCE);
        request::read(keys, body, &mut spool, policy.request_limit(), silence, is_grpc).await?;
        let identity = match spool.data() {
            Some(data) => policy.fingerprint.of(&Head::from(&*parts), data),
            None => Box::pin(policy.fingerprint.of_spooled(keys, parts, &mut spool)).await?,
        };
        *body = Body::empty();

        if let Some(record) = stored {
            return Ok(Found::Response(response(record, identity)?));
        }
        self.tracker.set_path_mark(identity.path);
        let claim = Claim {
            key: self.key,
            fingerprint: identity.id,
            token: self.server.keys.next_token.fetch_add(1, Relaxed),
            committed: !is_marked,
            lease: self.server.lease,
            ttl: self.policy.ttl,
        };
        let asking = Asking { server: &self.server, tracker: &self.tracker, claim, identity };
        let found = match asking.claim().await {
            Err(refusal) if refusal.reason() == Reason::InProgress && self.policy.waits => {
                let limit = self.server.supervisor.run_limit(self.scope.deadline());
                Box::pin(asking.wait(limit.time_left())).await
            }
            found => found,
        }?;
        *body = spool.into_body(0);
        Ok(found)
    }

    /// Runs the handler for a key that is ours, and settles the key.
    async fn run<S, ResBody>(
        &mut self,
        lease: Lease,
        is_marked: bool,
        inner: &mut Deferred<S>,
        mut parts: Parts,
        body: Body,
    ) -> Result<Result<Response<Body<ResBody>>, Box<Refusal>>, S::Error>
    where
        S: Inner<Request<Body>, Response = Response<ResBody>>,
        ResBody: HttpBody,
    {
        let (server, tracker, deadline) = (&self.server, &self.tracker, self.scope.deadline());
        let limit = || server.supervisor.run_limit(deadline);
        let readiness = lease.keep_during(limit, pin!(inner.ready())).await;
        if !matches!(readiness, Some(Ok(()))) || tracker.on(Event::Start) == Reaction::Stop {
            lease.settle(Event::Void, || None).await;
            return readiness.transpose().map(|_| Err(Reason::Timeout.into()));
        }
        if is_marked {
            tracker.on(Event::Mark);
        }

        let (held, handles) = (parts.extensions.get().cloned(), Arc::strong_count(tracker));
        self.scope.attach(&mut parts.extensions);
        let (outcome, may_be_shed) = {
            let mut handler = pin!(inner.call(Request::from_parts(parts, body)));
            // tower's `LoadShed` drops the request in `call`, and fails without waiting.
            let mut may_be_shed = Arc::strong_count(tracker) == handles;
            let handler = poll_fn(|cx| {
                let poll = handler.as_mut().poll(cx);
                may_be_shed &= poll.is_ready();
                poll
            });
            (lease.keep_during(limit, pin!(handler)).await, may_be_shed)
        };
        match outcome {
            Some(Ok(response)) => {
                let response = Held::show(held.as_ref(), response);
                let (response, settling) =
                    record::deliver(server, &self.policy, lease, held, response);
                if let Some(settling) = settling {
                    settling.await;
                }
                Ok(Ok(response))
            }
            Some(Err(error)) => {
                let is_shed = may_be_shed && is_overload(&error);
                lease.settle(if is_shed { Event::Void } else { Event::Fail }, || None).await;
                Err(error)
            }
            None => {
                lease.settle(Event::Fail, || None).await;
                Ok(Err(Refusal::cut_off(StatusCode::GATEWAY_TIMEOUT).into()))
            }
        }
    }
}

struct Asking<'a> {
    server: &'a Server,
    tracker: &'a Arc<Tracker>,
    claim: Claim,
    identity: Identity,
}

impl Asking<'_> {
    async fn claim(&self) -> Result<Found, Box<Refusal>> {
        let (keys, store) = (&self.server.keys, &self.server.keys.store);
        let mut claimed =
            Lease::claim(keys, self.tracker, self.claim).await.map_err(unavailable)?;
        // An earlier attempt on this server may have ended while the store was away.
        if let Claimed::Taken(Record { progress: Progress::Running | Progress::Unknown, .. }) =
            claimed
            && let Some(unsettled) = { keys.unsettled.lock().get(&self.claim.key).cloned() }
        {
            for (claim, change) in unsettled {
                store
                    .run("update", store.store.update(&claim, &change))
                    .await
                    .map_err(unavailable)?;
            }
            claimed = Lease::claim(keys, self.tracker, self.claim).await.map_err(unavailable)?;
        }
        let record = match claimed {
            Claimed::Ours(lease) => return Ok(Found::Ours(lease)),
            Claimed::Taken(record) => record,
        };
        let saved = response(record, self.identity);
        if matches!(saved, Err(Reason::OutcomeUnknown)) {
            keys.warn("a caller repeated a key whose outcome is unknown");
        }
        Ok(Found::Response(saved?))
    }

    /// Waits for the first request to end, and claims again. One on this server wakes us; one on
    /// another has to be polled for.
    async fn wait(&self, limit: Duration) -> Result<Found, Box<Refusal>> {
        let (keys, time) = (&self.server.keys, &self.server.keys.store.time);
        let waiter = keys.waiters.join(self.claim.key).ok_or(Reason::InProgress)?;
        let give_up = time.after(limit);
        let _front = waiter.queue().front.lock().await;
        let mut pause = Duration::from_millis(20);
        loop {
            match self.claim().await {
                Err(refusal) if refusal.reason() == Reason::InProgress && time.now() < give_up => {}
                found => return found,
            }
            time.timeout(pause, waiter.queue().settled.notified()).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }
}

/// The response that `record` has for a request with this identity.
fn response(record: Record, identity: Identity) -> Result<Saved, Reason> {
    match record.progress {
        _ if !identity.matches(&record) => Err(Reason::KeyReused),
        Progress::Running => Err(Reason::InProgress),
        Progress::Unknown => Err(Reason::OutcomeUnknown),
        Progress::Done(saved) => saved.ok_or(Reason::ResponseNotStored),
    }
}

fn unavailable(error: StoreError) -> Box<Refusal> {
    if !error.is_full() {
        return Reason::StoreUnavailable.into();
    }
    let mut refusal = Refusal::from(Reason::StoreFull);
    refusal.retry_after = Some(error.retry_after().unwrap_or(Duration::from_mins(1)));
    refusal.into()
}

fn is_overload(error: &dyn Any) -> bool {
    error.downcast_ref::<BoxError>().is_some_and(|error| error.is::<Overloaded>())
}
