use super::policy::parse_key;
use crate::caller::CallerName;
use crate::idempotency::IdempotencyLayer;
use crate::refusal::{Reason, Refusal};
use crate::store::{Key, Progress, StoreError};

/// Where an idempotency key stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyState {
    /// The next request with it will run.
    Free,
    /// Its request is running, or its server died less than a lease ago.
    Running,
    /// Its request was cut off after the commit point. Repeats are refused.
    Unknown,
    /// Its request finished, and repeats get the response.
    Replayable,
    /// Its request finished, but the response was not kept. Repeats are refused.
    Done,
}

impl IdempotencyLayer {
    /// Looks at one key of the caller with this credential or name.
    ///
    /// ```
    /// use tower_steady::idempotency::server::KeyState;
    /// use tower_steady::{Caller, IdempotencyLayer};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let store = tower_steady::store::MemoryStore::new();
    /// let layer = IdempotencyLayer::server(Caller::header("x-api-key")).store(store).build()?;
    /// if layer.inspect("the-api-key", "order-17").await? == KeyState::Unknown {
    ///     // Your books show that the order was never placed, so let the caller try again.
    ///     layer.forget("the-api-key", "order-17").await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn inspect(
        &self,
        caller: impl Into<CallerName>,
        key: &str,
    ) -> Result<KeyState, StoreError> {
        let (store, key) = (&self.side.keys.store, self.key(caller.into(), key).await?);
        let record = store.run("inspect", store.store.inspect(&key)).await?;
        Ok(match record.map(|record| record.progress) {
            None => KeyState::Free,
            Some(Progress::Running) => KeyState::Running,
            Some(Progress::Unknown) => KeyState::Unknown,
            Some(Progress::Done(Some(_))) => KeyState::Replayable,
            Some(Progress::Done(None)) => KeyState::Done,
        })
    }

    /// Frees one key, so that its request can run again. Returns whether the key was in use.
    pub async fn forget(
        &self,
        caller: impl Into<CallerName>,
        key: &str,
    ) -> Result<bool, StoreError> {
        let (store, key) = (&self.side.keys.store, self.key(caller.into(), key).await?);
        store.run("forget", store.store.forget(&key)).await
    }

    /// Of several callers that `name` could be, it is the one who has used `key`.
    async fn key(&self, name: CallerName, key: &str) -> Result<Key, StoreError> {
        let (keys, key) =
            (&self.side.keys, parse_key(key.as_bytes()).unwrap_or(key.as_bytes().into()));
        let readings = self.side.scope.readings(&name);
        let candidates =
            Vec::from_iter(readings.iter().map(|caller| keys.key(keys.caller(&[caller]), &key)));
        let mut used = Vec::new();
        for key in candidates.iter().filter(|_| candidates.len() > 1) {
            // One that cannot be read is in use, and can be forgotten.
            match keys.store.run("inspect", keys.store.store.inspect(key)).await {
                Err(error) if error.is_outage() => return Err(error),
                Ok(None) => {}
                _ => used.push(*key),
            }
        }
        let only = used.first().or(candidates.first()).filter(|_| used.len() < 2);
        only.copied().ok_or_else(|| StoreError::new(Refusal::from(Reason::CallerAmbiguous)))
    }
}
