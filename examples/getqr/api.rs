//! Toy authentication and handlers.

use axum::extract::{OriginalUri, Path, Request, State};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use http::header::{CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use http::{HeaderMap, StatusCode};
use serde_json::json;
use tower_steady::ServerStack;

use super::demo::{self, Demo};

/// Authentication comes first, so an invalid key is neither counted nor told of any quota.
pub fn app(steady: ServerStack, demo: Demo) -> Router {
    let api = Router::new()
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .route("/qrs", get(list).post(create))
        .route("/qrs/{id}/image", get(image))
        .fallback(async || error(StatusCode::NOT_FOUND, "not_found"))
        .with_state(demo)
        .layer(steady)
        .layer(from_fn(authenticate));
    Router::new().nest("/api/v1", api)
}

async fn authenticate(request: Request, next: Next) -> Response {
    if request.uri().path() == "/health"
        || demo::bearer(request.headers()).is_some_and(|key| key.starts_with("qr_"))
    {
        return next.run(request).await;
    }
    error(StatusCode::UNAUTHORIZED, "invalid_api_key")
}

async fn list(State(demo): State<Demo>, headers: HeaderMap) -> Response {
    demo.pause(&headers, "x-demo-delay-ms").await;
    (demo::status(&headers).unwrap_or_default(), Json(json!({ "data": [] }))).into_response()
}

// This API has keys but no accounts, and a key does not belong in a log.
async fn create(
    State(demo): State<Demo>,
    OriginalUri(uri): OriginalUri,
    headers: HeaderMap,
) -> Response {
    demo.write("-", &uri, &headers).await
}

async fn image(Path(id): Path<String>, headers: HeaderMap) -> Response {
    let shade = twox_hash::XxHash3_128::oneshot(id.as_bytes()) & 0xff_ffff;
    let etag = format!("\"{shade:06x}\"");
    let mut known = headers
        .get_all(IF_NONE_MATCH)
        .iter()
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(','));
    if known.any(|tag| ["*", &etag].contains(&tag.trim().trim_start_matches("W/"))) {
        return (StatusCode::NOT_MODIFIED, [(ETAG, etag)]).into_response();
    }
    let svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg"><rect width="21" height="21" fill="#{shade:06x}"/></svg>"##
    );
    ([(CONTENT_TYPE, "image/svg+xml")], [(ETAG, etag)], svg).into_response()
}

fn error(status: StatusCode, code: &str) -> Response {
    (status, Json(json!({ "error": { "code": code, "message": status.canonical_reason() } })))
        .into_response()
}
