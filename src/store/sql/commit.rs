//! Committing a key's record in the handler's own transaction.

use bytes::Bytes;
use http::Response;

use crate::store::{Claim, Saved, StoreError};
use crate::work::{CommitError, Work};

/// Passes the current request's commit point. `finish` marks the record of a keyed request done and
/// commits, or returns `false` if the claim has lost its key.
pub(in crate::store) async fn commit<F>(
    response: &Response<impl AsRef<[u8]>>,
    finish: impl FnOnce(Option<Claim>, Option<Saved>) -> F,
) -> Result<(), CommitError>
where
    F: Future<Output = Result<bool, StoreError>>,
{
    let work = Work::current();
    let claim = work.commit_locally().await?;
    let mut pending = Pending(Some(&work));
    let saved = work.is_response_kept().then(|| {
        let body = Bytes::copy_from_slice(response.body().as_ref());
        Saved::new(response.status(), response.headers(), &body, None, work.path_mark())
    });
    let outcome = finish(claim, saved).await;
    pending.0 = None;
    work.confirm(outcome)
}

/// A commit whose outcome is not known counts as failed. The layer then releases the key rather
/// than storing the handler's answer, and a release leaves a finished record as it is.
struct Pending<'a>(Option<&'a Work>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some(work) = self.0 {
            _ = work.confirm(Err(StoreError::new("the commit was dropped before its answer")));
        }
    }
}
