//! What the rate limit hands on to the other layers of a stack.

use std::time::Instant;

use crate::refusal::{Refusal, Responder};
use crate::store::Id;

/// What has been found out about a request, so that no layer does it again.
#[derive(Default)]
pub(crate) struct Arrival {
    pub(crate) time: Option<Instant>,
    /// The digest of the caller.
    pub(crate) caller: Option<Id>,
    /// With one, the request only gets a stored response, and this refusal if there is none.
    pub(crate) refusal: Option<Box<(Refusal, Responder)>>,
}
