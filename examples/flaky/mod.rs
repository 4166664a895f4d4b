//! A server for the client examples to call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::Router;
use axum::response::IntoResponse;
use http::StatusCode;
use tokio::net::TcpListener;

/// Answers every other request with 503 and `Retry-After: 1`, and echoes the rest. Returns its URL.
pub async fn start() -> std::io::Result<String> {
    let requests = Arc::new(AtomicU32::new(0));
    let answer = async move |body: String| match requests.fetch_add(1, Ordering::Relaxed) % 2 {
        0 => (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "1")]).into_response(),
        _ => body.into_response(),
    };
    serve(Router::new().fallback(answer)).await
}

/// Serves `app` on a free loopback port, and returns its URL.
pub async fn serve(app: Router) -> std::io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}
