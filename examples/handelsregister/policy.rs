//! The published limits, timeouts and idempotency rules of a company-data API that is paid by credits.

use http::StatusCode;
use serde_json::json;
use tower_steady::rate_limit::server::{LimitHeaders, Reset, When};
use tower_steady::stack::server::Builder;
use tower_steady::{
    Caller, KeyPolicy, Limit, Quota, Reason, Refusal, Renderer, Route, ServerStack, TimeoutPolicy,
};

use super::api::{Account, Ledger, Timing};

const DATA: [&str; 4] = [
    "GET /fetch-organization",
    "GET /fetch-person",
    "GET /fetch-document",
    "GET /search-organizations",
];
const SLOW: [&str; 5] =
    ["/fetch-person", "?ai_search", "?ai_mode", "?realtime_mode", "?feature=news"];

pub fn policy(timing: &Timing, ledger: &Ledger) -> Builder {
    let limit = |name, units| {
        let [usual, enterprise] =
            [units, units * 10].map(|units| Quota::new(units, timing.window).fixed());
        Limit::new(name, usual).count_refusals().plan(move |request| {
            request.extensions.get::<Account>()?.is_enterprise().then_some(enterprise)
        })
    };
    let strangers = Route::any().when(|request| request.extensions.get::<Account>().is_none());
    let webhook_actions = ["verify", "test", "rotate-secret"]
        .map(|action| format!("POST /account/webhook-endpoints/{{id}}/{action}"));
    let keyed_writes = ["monitors", "webhook-endpoints", "webhook-deliveries"]
        .map(|kind| format!("POST|PUT|PATCH|DELETE /account/{kind}/{{*rest}}"));

    let is_key = |key: &str| {
        key.len() <= 128
            && key
                .char_indices()
                .all(|(at, c)| c.is_ascii_alphanumeric() || (at > 0 && "._:-".contains(c)))
    };
    let keys = |policy: KeyPolicy| policy.grammar(is_key).ttl(timing.key_ttl);
    let (replays, refusals) = (ledger.clone(), ledger.clone());
    let data_keys = keys(KeyPolicy::optional())
        .ignore_malformed()
        .binds(|status| status.is_success())
        .wait_for_first()
        .on_replay(move |response, request| {
            std::future::ready(replays.free_of_charge(response, &request))
        });
    let write_keys = keys(KeyPolicy::required())
        .status(Reason::KeyMissing, StatusCode::PRECONDITION_REQUIRED)
        .status(Reason::KeyReused, StatusCode::CONFLICT);

    ServerStack::builder(Caller::extension::<Account>())
        .rate_limit(|limits| {
            limits
                .route(strangers.clone(), [limit("strangers", 60).per(Caller::address())])
                .route("GET /fetch-organization", [limit("organization", 60)])
                .route("GET /fetch-person", [limit("person", 60)])
                .route(["GET /search-organizations", "GET /signals"], [limit("shared", 60)])
                .route("GET /fetch-document", [limit("documents", 5), limit("shared", 60)])
                .route(webhook_actions, [limit("webhook-actions", 6), limit("account", 30)])
                .route("GET /account/{*rest}", [limit("account", 30)])
                .route(
                    ["/account/{*rest}", "/auth/tokens/{*rest}"],
                    [limit("writes", 10), limit("account", 30)],
                )
                .headers(
                    LimitHeaders::default().first_limit().reset(When::Refused, Reset::UnixSeconds),
                )
        })
        .timeout(|timeouts| {
            let documents = TimeoutPolicy::new(timing.slow_timeout).upstream(timing.timeout);
            timeouts
                .policy(timing.timeout)
                .route("/fetch-document", documents)
                .route(SLOW, timing.slow_timeout)
        })
        .idempotency(|keys| {
            keys.lease(timing.lease)
                .exempt(strangers)
                .route(DATA, data_keys)
                .route(keyed_writes, write_keys)
        })
        .handler_commits(DATA)
        .handler_commits("GET /signals")
        .renderer(Renderer::with_request(move |refusal, request| {
            std::future::ready(refusal.json(error(&refusal, refusals.meta(&request, 0))))
        }))
}

fn error(refusal: &Refusal, meta: serde_json::Value) -> serde_json::Value {
    match (refusal.reason(), refusal.retry_after_secs()) {
        (Reason::RateLimited, Some(wait)) => {
            json!({ "error": "Too many requests", "message": format!("Rate limit exceeded. Retry after {wait} seconds."), "retry_after": wait })
        }
        (Reason::KeyReused, _) if refusal.status() == StatusCode::CONFLICT => {
            json!({ "error": "idempotency_conflict", "message": refusal.detail() })
        }
        (Reason::KeyReused, _) => {
            json!({ "error": "idempotency_key_reused", "message": refusal.detail(), "meta": meta })
        }
        (reason, _) => json!({ "error": reason.code(), "message": refusal.detail() }),
    }
}
