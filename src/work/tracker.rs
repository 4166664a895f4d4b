//! What the layers and the handler share about one keyed or marked request.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{Method, Response};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;

use super::state::{Event, Reaction, State};
use crate::head::Head;
use crate::heap::BoxFuture;
use crate::store::{Bounded, Claim, Key};
use crate::wire::saved::PathMark;

/// One request's place in the commit protocol.
///
/// One lock orders its timeout, its hang-up and its commit, so exactly one of them comes first.
pub(crate) struct Tracker {
    pub(super) method: Method,
    pub(super) target: Option<PathAndQuery>,
    #[cfg(feature = "axum")]
    pub(super) route: Option<axum::extract::MatchedPath>,
    /// The request whose handler made this one.
    pub(super) parent: Option<Arc<Self>>,
    locked: Mutex<Locked>,
    key_settled: Notify,
}

struct Locked {
    state: State,
    /// The handler says that nothing happened, and has not committed since.
    is_void: bool,
    is_secret: bool,
    /// To be stored with the response.
    path_mark: Option<PathMark>,
    /// One for each idempotency layer, from just before its claim until the key is settled.
    keys: SmallVec<HeldKey, 1>,
    early_answer: Option<BoxFuture<Response<Bytes>>>,
    early_waker: Option<Waker>,
}

#[derive(Clone)]
pub(super) struct HeldKey {
    pub(super) store: Arc<Bounded>,
    pub(super) claim: Claim,
}

impl Tracker {
    pub(super) fn new(request: &Head<'_>, parent: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self {
            method: request.method.clone(),
            target: request.uri.path_and_query().cloned(),
            #[cfg(feature = "axum")]
            route: request.extensions.get().cloned(),
            parent,
            locked: Mutex::new(Locked {
                state: State::Plain,
                is_void: false,
                is_secret: false,
                path_mark: None,
                keys: SmallVec::new(),
                early_answer: None,
                early_waker: None,
            }),
            key_settled: Notify::new(),
        })
    }

    /// Whether `request` is still this one. A handler may copy its extensions into a request for
    /// another path, while a nested router only takes a prefix off.
    pub(super) fn is_for(&self, request: &Head<'_>) -> bool {
        self.method == request.method
            && self.path().trim_end_matches('/').ends_with(request.uri.path().trim_end_matches('/'))
            && !self.state().is_settled()
    }

    pub(super) fn path(&self) -> &str {
        self.target.as_ref().map_or("/", PathAndQuery::path)
    }

    pub(super) fn state(&self) -> State {
        self.locked.lock().state
    }

    /// Moves the request on. The handler's word that nothing happened overrides any ending.
    pub(crate) fn on(&self, event: Event) -> Reaction {
        let mut locked = self.locked.lock();
        let is_ending = matches!(event, Event::Respond | Event::Decline | Event::Fail);
        let event = if is_ending && locked.is_void { Event::Void } else { event };
        let (state, action) = locked.state.on(event);
        locked.state = state;
        if event == Event::Commit && matches!(action, Reaction::Go | Reaction::AskStore) {
            locked.is_void = false;
        }
        action
    }

    /// Whether the response would be stored if the request ended with `event` now.
    pub(crate) fn would_store(&self, event: Event) -> bool {
        let locked = self.locked.lock();
        !locked.is_void && locked.state.on(event).1 == Reaction::Store
    }

    pub(crate) fn awaits_commit(&self) -> bool {
        self.state().awaits_commit()
    }

    pub(crate) fn nothing_happened(&self) {
        self.locked.lock().is_void = true;
    }

    pub(crate) fn keep_secret(&self) {
        self.locked.lock().is_secret = true;
    }

    pub(crate) fn is_secret(&self) -> bool {
        self.locked.lock().is_secret
    }

    pub(crate) fn set_path_mark(&self, mark: Option<PathMark>) {
        self.locked.lock().path_mark = mark;
    }

    pub(crate) fn path_mark(&self) -> Option<PathMark> {
        self.locked.lock().path_mark
    }

    pub(crate) fn add_key(&self, store: &Arc<Bounded>, claim: &Claim) {
        self.locked.lock().keys.push(HeldKey { store: store.clone(), claim: *claim });
    }

    pub(crate) fn remove_key(&self, claim: &Claim) {
        let mut locked = self.locked.lock();
        locked.keys.retain(|held| held.claim != *claim);
        // An answer that nobody came for may hold a copy of the request, and with it this tracker.
        let unwanted = locked.keys.is_empty().then(|| locked.early_answer.take());
        drop((locked, unwanted));
        self.key_settled.notify_waiters();
    }

    pub(super) fn keys(&self) -> SmallVec<HeldKey, 1> {
        self.locked.lock().keys.clone()
    }

    pub(crate) fn key_count(&self) -> usize {
        self.locked.lock().keys.len()
    }

    /// The claim by which a layer further out, or an enclosing request, already holds `key`.
    pub(crate) fn claim_on(&self, key: &Key) -> Option<Claim> {
        let own = self.locked.lock().keys.iter().map(|held| held.claim).find(|it| it.key == *key);
        own.or_else(|| self.parent.as_ref()?.claim_on(key))
    }

    /// Waits until `is_done`, which is asked again each time that a key is settled.
    pub(crate) async fn wait_until(&self, is_done: impl Fn(&Self) -> bool) {
        loop {
            let settled = pin!(self.key_settled.notified());
            if is_done(self) {
                return;
            }
            settled.await;
        }
    }

    /// Has the idempotency layer further out send `answer`. A timeout inside that layer cannot send
    /// it, since what it returns is stored as the result.
    pub(crate) fn answer_early(&self, answer: BoxFuture<Response<Bytes>>) {
        let mut locked = self.locked.lock();
        locked.early_answer = Some(answer);
        locked.early_waker.take().inspect(|waker| waker.wake_by_ref());
    }

    pub(crate) fn poll_early_answer(&self, cx: &Context<'_>) -> Poll<BoxFuture<Response<Bytes>>> {
        let mut locked = self.locked.lock();
        locked.early_waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
        locked.early_answer.take().map_or(Poll::Pending, Poll::Ready)
    }
}
