//! Metering, large keyed bodies and the policy file.

use std::convert::Infallible;
use std::fmt::Write;
use std::future::ready;
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, StatusCode};
use serde_json::json;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_steady::idempotency::server::Fingerprint;
use tower_steady::policy::{Code, PolicyFile};
use tower_steady::rate_limit::Outage;
use tower_steady::store::MemoryStore;
use tower_steady::{
    Charges, IdempotencyLayer, KeyPolicy, Limit, Period, Plan, Quota, RateLimitLayer,
};

use crate::sizes::{VAST, caller, pieces};
use crate::timing::{Target, send};
use crate::traffic::{Prompt, get, json, payload, post};
use crate::{Shared, fresh, grow, mean};

pub async fn in_process() {
    grow("plans", "callers", &[1, 100_000], async |callers| {
        let plan = Plan::new("pro").quota("api", VAST);
        let layer = RateLimitLayer::server(caller())
            .store(MemoryStore::new())
            .limit(Limit::by_plan("api"))
            .plans(move |_| ready(Ok::<_, Infallible>(plan.clone())));
        let (mut service, mut number) = (layer.build().unwrap().layer(Prompt), 0);
        for caller in 0..callers {
            assert_eq!(send(&mut service, get(caller)).await, 200);
        }
        mean(async || {
            number += 7919;
            assert_eq!(send(&mut service, get(number % callers)).await, 200);
        })
        .await
    })
    .await;
    grow("key-upload", "bytes", &[1 << 20, 100 << 20], async |size| {
        let body = payload(size as usize);
        keyed(Fingerprint::exact(), "text/plain", || pieces(&body)).await
    })
    .await;
    grow("key-form", "parts", &[2, 100, 10_000], async |parts| {
        let part = |nth| {
            format!("--b\r\nContent-Disposition: form-data; name=\"f{nth}\"\r\n\r\n{nth:0100}\r\n")
        };
        let form = Bytes::from((0..parts).map(part).collect::<String>() + "--b--\r\n");
        keyed(Fingerprint::exact(), "multipart/form-data; boundary=b", || form.clone().into()).await
    })
    .await;
    grow("key-json", "objects", &[1, 100, 10_000], async |objects| {
        let items = Vec::from_iter((0..objects).map(|nth| json!({ "sku": nth, "note": "gift" })));
        let text = Bytes::from(json!({ "items": items }).to_string());
        keyed(Fingerprint::json(), "application/json", || text.clone().into()).await
    })
    .await;
    policy().await;
}

/// A first keyed request, which its handler answers without reading.
async fn keyed(fingerprint: Fingerprint, kind: &'static str, body: impl Fn() -> Body) -> Duration {
    let layer = IdempotencyLayer::server(caller()).store(MemoryStore::new());
    let layer = layer.policy(KeyPolicy::optional().fingerprint(fingerprint));
    let mut service = layer.build().unwrap().layer(Prompt);
    mean(async || {
        let mut request = post::<Body>(0, fresh(), &Bytes::new()).map(|_| body());
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
        assert_eq!(send(&mut service, request).await, 200);
    })
    .await
}

async fn policy() {
    let rules = |routes| {
        let mut text = String::from("caller = 'header:x-api-key'\n");
        for nth in 0..routes {
            writeln!(text, "[limits.l{nth}]\nquota = '600/minute'").unwrap();
            writeln!(text, "[[rules]]\nroutes = ['POST /things{nth}']\nlimits = ['l{nth}']")
                .unwrap();
        }
        move || text.parse::<PolicyFile>().unwrap().server(&Code::new()).unwrap()
    };
    let stack = |routes| rules(routes)().store(MemoryStore::new()).build().unwrap();
    let sizes = &[10, 1_000, 10_000];
    grow("policy-reload", "routes", sizes, async |routes| {
        let (stack, read) = (stack(routes), rules(routes));
        mean(async || stack.reload(read()).unwrap()).await
    })
    .await;
    grow("policy-page", "routes", sizes, async |routes| {
        let policy = stack(routes).policy();
        mean(async || assert!(!policy.page().is_empty())).await
    })
    .await;
    grow("policy-openapi", "routes", sizes, async |routes| {
        let path = |nth| (format!("/things{nth}"), json!({ "post": { "responses": {} } }));
        let paths = serde_json::Map::from_iter((0..routes).map(path));
        let mut document = json!({ "openapi": "3.1.0", "paths": paths });
        let (policy, start) = (stack(routes).policy(), Instant::now());
        policy.annotate(&mut document).unwrap();
        start.elapsed()
    })
    .await;
}

pub async fn on_store(name: &str, store: &Shared) {
    let limited = |limit| {
        let layer = RateLimitLayer::server(caller()).store(store.clone()).outage(Outage::Closed);
        layer.limit(limit).build().unwrap()
    };
    grow(&format!("window-{name}"), "requests", &[1, 600, 6_000], async |earlier| {
        after(earlier, limited(Limit::new("api", VAST)).layer(Prompt)).await
    })
    .await;
    grow(&format!("calendar-{name}"), "requests", &[1], async |earlier| {
        let quota = Quota::per(1 << 40, Period::MONTH.in_zone("Europe/Berlin").unwrap());
        after(earlier, limited(Limit::new("month", quota)).layer(Prompt)).await
    })
    .await;
    grow(&format!("metered-{name}"), "requests", &[1, 6_000], async |earlier| {
        let handler = service_fn(async |request: Request<Body>| {
            let charges = request.extensions().get::<Charges>().cloned().unwrap();
            charges.reserve("tokens", 1_000).await.unwrap();
            charges.record("tokens", 300).unwrap();
            Ok::<_, Infallible>(json(StatusCode::OK, Body::empty()))
        });
        after(earlier, limited(Limit::new("tokens", VAST).metered()).layer(handler)).await
    })
    .await;
    // Each request holds its permit while so many others do, and the oldest ends first.
    grow(&format!("permits-{name}"), "in flight", &[1, 100, 1_000], async |running| {
        let handler =
            service_fn(|_| ready(Ok::<_, Infallible>(json(StatusCode::OK, Body::from("open")))));
        let mut service = limited(Limit::in_flight("streams", 1 << 20)).layer(handler);
        let (caller, mut open) = (fresh(), std::collections::VecDeque::new());
        let mut start = async || service.ready().await.unwrap().call(get(caller)).await.unwrap();
        for _ in 0..running {
            open.push_back(start().await);
        }
        mean(async || {
            open.push_back(start().await);
            let oldest = open.pop_front().unwrap();
            assert_eq!(oldest.status(), 200);
            http_body_util::BodyExt::collect(oldest.into_body()).await.unwrap();
        })
        .await
    })
    .await;
}

/// A request from a caller who has sent so many `earlier` ones.
async fn after(earlier: u64, mut service: impl Target<Body>) -> Duration {
    let caller = fresh();
    let mut request = async || assert_eq!(send(&mut service, get(caller)).await, 200);
    for _ in 0..earlier {
        request().await;
    }
    mean(request).await
}
