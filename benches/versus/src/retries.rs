//! A call whose first attempt succeeds, so that all it pays for is being ready to retry.

use std::future::{Ready, ready};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use tower::Layer;
use tower_steady::RetryLayer;

use crate::Workload;
use crate::timing::side;
use crate::traffic::{Prompt, outgoing, payload};

pub const WORKLOADS: &[Workload] = &[Workload {
    name: "retry-first-try",
    peer: "tower",
    warm_up: 20_000,
    batch: 20_000,
    sides: || {
        let body = payload(1024);
        let request = move |number| outgoing(number, &body);
        [
            side(Prompt, request.clone(), 200),
            side(tower::retry::Retry::new(Attempts(3), Prompt), request.clone(), 200),
            side(RetryLayer::client().build().unwrap().layer(Prompt), request, 200),
        ]
    },
}];

/// The least that a policy for tower can be: no budget and no backoff.
#[derive(Clone)]
pub struct Attempts(pub u32);

type Outgoing = Request<Full<Bytes>>;

impl<B, E> tower::retry::Policy<Outgoing, Response<B>, E> for Attempts {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Outgoing,
        result: &mut Result<Response<B>, E>,
    ) -> Option<Ready<()>> {
        result.as_ref().ok().filter(|response| response.status().is_server_error())?;
        self.0 = self.0.checked_sub(1)?;
        Some(ready(()))
    }

    fn clone_request(&mut self, request: &Outgoing) -> Option<Outgoing> {
        Some(request.clone())
    }
}
