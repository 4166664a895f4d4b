//! Idempotency keys, scoped to their caller, on each side's memory store.

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use idempotent::store::memory::MemoryStore;
use tower::{Layer, service_fn};
use tower_steady::{Caller, IdempotencyLayer};

use crate::Workload;
use crate::limits::text_key;
use crate::timing::{Side, renewed, side};
use crate::traffic::{create, payload, post};

const fn row(name: &'static str, batch: u64, sides: fn() -> [Side; 3]) -> Workload {
    Workload { name, peer: "idempotent", warm_up: batch, batch, sides }
}

pub const WORKLOADS: &[Workload] = &[
    row("key-first-1k", 10_000, || first(1024)),
    row("key-replay-1k", 10_000, || replay(1024)),
    row("key-first-64k", 1_000, || first(64 * 1024)),
    row("key-replay-64k", 1_000, || replay(64 * 1024)),
];

pub fn peer() -> idempotent::middleware::IdempotencyLayer<MemoryStore> {
    idempotent::middleware::IdempotencyLayer::new(MemoryStore::builder().try_build().unwrap())
        .scope(|request| text_key(&request.headers))
}

pub fn ours() -> IdempotencyLayer {
    IdempotencyLayer::server(Caller::header("x-api-key"))
        .store(tower_steady::store::MemoryStore::new())
        .build()
        .unwrap()
}

fn first(size: usize) -> [Side; 3] {
    let body = payload(size);
    let request = move |number| -> Request<Full<Bytes>> { post(0, number, &body) };
    [
        side(service_fn(create), request.clone(), 201),
        renewed(|| peer().layer(service_fn(create)), request.clone(), 201),
        renewed(|| ours().layer(service_fn(create)), request, 201),
    ]
}

/// A replay skips the handler, so the bare service only hands back a body that it already has.
fn replay(size: usize) -> [Side; 3] {
    let (body, stored) = (payload(size), payload(size));
    let request = move |_| -> Request<Full<Bytes>> { post(0, 0, &body) };
    let bare = service_fn(move |_| {
        let response = crate::traffic::json(http::StatusCode::CREATED, Full::new(stored.clone()));
        std::future::ready(Ok::<_, std::convert::Infallible>(response))
    });
    [
        side(bare, request.clone(), 201),
        side(peer().layer(service_fn(create)), request.clone(), 201),
        side(ours().layer(service_fn(create)), request, 201),
    ]
}
