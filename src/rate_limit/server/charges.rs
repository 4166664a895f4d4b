use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::bill::{Bill, Occasion, Purpose};
use crate::caller;
use crate::debug::opaque_debug;
use crate::refusal::{Reason, Refusal};
use crate::store::{Id, Standing};
use crate::work::Guard;

/// A handler's hold on what its request costs. Clone it into a stream or a task.
///
/// A request has one in its extensions if one of its limits is [`metered`](crate::Limit::metered)
/// or counts a caller that is [named by the handler](crate::Caller::named_by_handler). With the
/// feature `axum` it is also an extractor.
///
/// The request is settled when its work and its response are over and the last clone is dropped,
/// even after a hang-up. What was taken in excess is refunded. What is still owed is charged, past
/// the quota if need be, and that debt refuses the next request.
///
/// ```
/// use axum::body::Body;
/// use futures_util::{StreamExt, stream};
/// use tower_steady::{Charges, Refusal};
///
/// async fn complete(charges: Charges) -> Result<Body, Refusal> {
///     # let max_tokens = 100;
///     charges.reserve("tokens", max_tokens).await?;
///     let words = stream::iter(["Hello", ", world"]);
///     Ok(Body::from_stream(words.map(move |word| charges.record("tokens", 1).map(|()| word))))
/// }
/// ```
///
/// Return a [`Refusal`] from an axum handler, or turn it `into` the response of any other.
/// The layer then answers as for its own refusals, through its renderer and with its headers. A name
/// that is not a metered limit of the request is a mistake: it is logged, and refused with 500. In a
/// tonic handler, `?` turns a refusal into its status.
#[derive(Clone)]
pub struct Charges(Arc<Open>);

/// Settles the bill and frees its permits when the last holder lets go.
struct Open(Arc<Bill>);

opaque_debug!(Charges);

impl Charges {
    pub(super) fn new(bill: Arc<Bill>) -> Self {
        Self(Arc::new(Open(bill)))
    }

    pub(super) fn bill(&self) -> &Arc<Bill> {
        &self.0.0
    }

    /// Whether nothing else can still add to the bill.
    pub(super) fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Where the caller stood in any of the request's limits when it was last counted. `None` if
    /// there is no such limit, or it was not counted.
    pub fn standing(&self, limit: &str) -> Option<Standing> {
        let bill = self.bill();
        bill.standing(bill.rule.limits.iter().position(|it| &*it.name == limit)?)
    }

    /// Takes `units` more if they fit, such as one for each item of a batch.
    ///
    /// # Errors
    ///
    /// If they do not fit, or the store is down and the limit is [closed](crate::rate_limit::Outage).
    pub async fn take(&self, limit: &str, units: u64) -> Result<Standing, Refusal> {
        self.count(limit, None, units, Purpose::Pay).await
    }

    /// Like [`take`](Self::take), in a limit whose caller is
    /// [named by the handler](crate::Caller::named_by_handler), such as a user name in the body.
    ///
    /// Spellings count apart, so pass the name as your accounts know it.
    pub async fn take_for(
        &self,
        limit: &str,
        caller: impl AsRef<[u8]>,
        units: u64,
    ) -> Result<Standing, Refusal> {
        let caller = self.bill().server.digest(&caller::handler_name(caller.as_ref()));
        self.count(limit, Some(caller), units, Purpose::Pay).await
    }

    /// Holds `units` back from other requests if they fit, such as a request's `max_tokens`. From
    /// here on the request pays only for what is [recorded](Self::record) or taken.
    ///
    /// # Errors
    ///
    /// As for [`take`](Self::take).
    pub async fn reserve(&self, limit: &str, units: u64) -> Result<Standing, Refusal> {
        self.count(limit, None, units, Purpose::Reserve).await
    }

    /// Notes that `units` more were used. Their sum is settled in place of the limit's first
    /// [`cost`](crate::Limit::cost) and of any reserve. This does not touch the store.
    ///
    /// # Errors
    ///
    /// If the request has no such metered limit.
    pub fn record(&self, limit: &str, units: u64) -> Result<(), Refusal> {
        self.bill().record(self.place(limit)?, units)
    }

    /// Settles now what has been recorded so far, and waits for the store: for a long session that
    /// should pay as it goes. A reserve stays held, and no unit is charged twice.
    pub async fn settle(&self) {
        self.settle_lines(Occasion::Midway).await;
    }

    pub(super) async fn settle_lines(&self, occasion: Occasion) {
        if let Some(task) = self.bill().settle(occasion) {
            _ = task.await;
        }
    }

    /// Lets go. The last holder waits for the store, so that the caller's next request finds this
    /// one settled and its permits free.
    pub(super) async fn close(self) {
        for task in if self.is_last() { self.bill().close() } else { Vec::new() } {
            _ = task.await;
        }
    }

    fn place(&self, name: &str) -> Result<usize, Refusal> {
        let Bill { server, rule, .. } = &**self.bill();
        let place = rule.limits.iter().position(|limit| &*limit.name == name);
        let is_metered = |place: &usize| rule.limits[*place].is_metered || *place >= rule.upfront;
        place
            .filter(is_metered)
            .ok_or_else(|| server.misuse(name, "is not `metered` on this route"))
    }

    async fn count(
        &self,
        limit: &str,
        caller: Option<Id>,
        units: u64,
        purpose: Purpose,
    ) -> Result<Standing, Refusal> {
        let (place, bill) = (self.place(limit)?, self.bill());
        if caller.is_some() != (place >= bill.rule.upfront) {
            let problem = "needs `take_for` if, and only if, its caller is `named_by_handler`";
            return Err(bill.server.misuse(limit, problem));
        }
        let charges = self.clone();
        to_the_end(async move { charges.bill().take(place, caller, units, purpose).await }).await
    }
}

/// Runs a count in place if it needs no waiting, and otherwise in a task. Only the store's answer
/// says what there is to give back, so a hang-up must not drop it.
pub(super) async fn to_the_end<T: Send + 'static>(
    count: impl Future<Output = Result<T, Refusal>> + Send + 'static,
) -> Result<T, Refusal> {
    let mut count = Box::pin(count);
    let first_try = Pin::new(&mut count).poll(&mut Context::from_waker(Waker::noop()));
    match first_try {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => tokio::spawn(count).await.map_err(|_| Reason::StoreUnavailable)?,
    }
}

impl Guard for Charges {
    fn set_running(&self, is_running: bool) {
        self.bill().set_running(is_running);
    }

    fn see(&self, response: &http::response::Parts) {
        self.bill().read(response);
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.close();
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Charges {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut http::request::Parts, _: &S) -> Result<Self, Refusal> {
        parts.extensions.get().cloned().ok_or_else(|| Reason::NotMetered.into())
    }
}
