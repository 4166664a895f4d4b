//! Opens the store that `--store` names.

use std::error::Error;
use std::sync::Arc;

use tower_steady::Store;
use tower_steady::store::MemoryStore;

pub async fn open(url: &str) -> Result<Arc<dyn Store>, Box<dyn Error>> {
    Ok(match url.split("://").next() {
        Some("memory") => Arc::new(MemoryStore::new()),
        _ => return Err("--store: give `memory`, or a `redis://` or `postgres://` URL with that feature enabled".into()),
    })
}
