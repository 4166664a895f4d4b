//! Ties a [`Work`] to its request, and makes it [`Work::current`] while that request is polled.
//!
//! Layers find each other through the request's extensions. The thread-local only mirrors that for
//! code that has no request at hand, and every layer sets it, so no request sees another's.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use http::{Extensions, Request};
use scoped_tls::scoped_thread_local;

use super::{Deadline, Tracker, Work};
use crate::head::Head;

scoped_thread_local!(static CURRENT: Scope);

/// One layer's view of one request.
pub(crate) struct Scope {
    pub(super) work: Work,
    /// Where a layer further in leaves the tracker that it starts. See [`expect_inner`](Self::expect_inner).
    inner: Option<RefCell<Weak<Tracker>>>,
}

/// Rides on a nested request's response that is to be kept secret, in case its parent passes it on.
#[derive(Clone, Copy)]
pub(crate) struct Secret;

impl Default for Scope {
    fn default() -> Self {
        Self { work: Work::UNTRACKED, inner: None }
    }
}

impl Scope {
    /// Goes on with the work that a layer further out has put on `request`, if any. A request that a
    /// handler makes is kept apart from that handler's own.
    #[inline(always)]
    pub(crate) fn of<B>(request: &mut Request<B>) -> Self {
        let is_outermost = !CURRENT.is_set() && request.extensions().get::<Work>().is_none();
        if is_outermost { Self::default() } else { Self::within_another(request) }
    }

    #[inline(never)]
    fn within_another<B>(request: &mut Request<B>) -> Self {
        let mut scope = Self::default();
        let head = &Head::from(&*request);
        let parent = match request.extensions().get::<Work>() {
            Some(work) if work.tracker.as_ref().is_some_and(|it| it.is_for(head)) => {
                scope.work = work.clone();
                return scope;
            }
            Some(work) => work.tracker.clone(),
            None => Self::with_current(|outer| outer.work.tracker.clone()).flatten(),
        };
        if parent.is_some() {
            scope.inherit_deadline();
            scope.work.tracker = Some(Tracker::new(head, parent));
            scope.attach(request.extensions_mut());
        }
        scope
    }

    /// `None` outside any request.
    #[inline]
    pub(super) fn with_current<T>(read: impl FnOnce(&Self) -> T) -> Option<T> {
        CURRENT.is_set().then(|| CURRENT.with(read))
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<&Deadline> {
        self.work.deadline.as_ref()
    }

    /// Sets a deadline, unless one further out is earlier.
    #[inline(always)]
    pub(crate) fn limit(&mut self, deadline: Deadline) {
        self.inherit_deadline();
        if self.deadline().is_none_or(|outer| deadline.due() < outer.due()) {
            self.work.deadline = Some(deadline);
        }
    }

    /// A timeout further out that would drop the calling code drops this request too.
    #[inline(always)]
    fn inherit_deadline(&mut self) {
        if self.work.deadline.is_none() && CURRENT.is_set() {
            self.work.deadline = Self::with_current(|outer| outer.work.end().cloned()).flatten();
        }
    }

    #[inline]
    pub(crate) fn tracker(&self) -> Option<&Arc<Tracker>> {
        self.work.tracker.as_ref()
    }

    /// The request's tracker, which starts here if no layer has needed it yet.
    pub(crate) fn track(&mut self, request: &Head<'_>) -> Arc<Tracker> {
        self.inherit_deadline();
        let start = || {
            let tracker = Tracker::new(request, None);
            Self::with_current(|outer| match &outer.inner {
                Some(inner) if request.method.is_safe() => {
                    _ = inner.replace(Arc::downgrade(&tracker))
                }
                _ => {}
            });
            tracker
        };
        self.work.tracker.get_or_insert_with(start).clone()
    }

    /// Lets a timeout learn of a read's key or commit point further in. Few reads have either, so
    /// this saves tracking every one in advance.
    #[inline]
    pub(crate) fn expect_inner(&mut self) {
        self.inner = Some(RefCell::default());
    }

    /// The tracker that a timeout must report to: this layer's, or one that was started further in.
    pub(crate) fn any_tracker(&self) -> Option<Arc<Tracker>> {
        self.tracker().cloned().or_else(|| self.inner.as_ref()?.borrow().upgrade())
    }

    /// Hands the work on to the layers further in, and to the handler.
    #[inline]
    pub(crate) fn attach(&self, extensions: &mut Extensions) {
        if self.work.tracker.is_some() {
            extensions.insert(self.work.clone());
        }
    }

    /// Another scope for the same request, to go with it to a task.
    pub(crate) fn share(&self) -> Self {
        Self { work: self.work.clone(), inner: None }
    }

    /// Runs `run` as part of this request.
    #[inline(always)]
    pub(crate) fn enter<T>(&self, run: impl FnOnce() -> T) -> T {
        Self::enter_any(Some(self), run)
    }

    #[inline(always)]
    pub(super) fn enter_any<T>(scope: Option<&Self>, run: impl FnOnce() -> T) -> T {
        match scope.filter(|scope| !scope.is_transparent()) {
            Some(scope) => CURRENT.set(scope, run),
            None => run(),
        }
    }

    /// With nothing of its own to show or to hide, it leaves an outer timeout's deadline in view.
    #[inline(always)]
    fn is_transparent(&self) -> bool {
        self.work.tracker.is_none()
            && self.work.deadline.is_none()
            && Self::with_current(|outer| outer.work.tracker.is_none()) == Some(true)
    }

    /// Marks the response of a nested request that is to be kept secret.
    #[inline]
    pub(super) fn pass_on_secrecy(&self, response: &mut Extensions) {
        if self.tracker().is_some_and(|tracker| tracker.parent.is_some() && tracker.is_secret()) {
            response.insert(Secret);
        }
    }
}

/// Rides on a replayed response, if a layer further out has called [`hold`](super::hold) for its request.
#[derive(Clone, Copy)]
pub(crate) struct Replayed;
