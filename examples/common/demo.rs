//! Trouble on demand: the `x-demo-*` request headers.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode, Uri};
use serde_json::json;
use tower_steady::Clock;

/// What the toy handlers need from the world, so that tests can stand in for it.
#[derive(Clone)]
pub struct Demo {
    pub clock: Arc<dyn Clock>,
    /// Told who was charged, or had something created, and at which path.
    pub effect: Arc<dyn Fn(&str, &str) + Send + Sync>,
}

impl Demo {
    /// Waits for as many milliseconds as `header` says.
    pub async fn pause(&self, headers: &HeaderMap, header: &str) {
        if let Some(millis) = number::<u32>(headers, header) {
            self.clock.sleep_until(self.clock.now() + Duration::from_millis(millis.into())).await;
        }
    }

    /// A write has its effect first, and then takes its time.
    pub async fn write(&self, who: &str, uri: &Uri, headers: &HeaderMap) -> Response {
        (self.effect)(who, uri.path());
        self.pause(headers, "x-demo-delay-ms").await;
        (status(headers).unwrap_or(StatusCode::CREATED), Json(json!({ "id": id() })))
            .into_response()
    }
}

/// Real time, and a line on standard output for each effect.
impl Default for Demo {
    fn default() -> Self {
        Self {
            clock: Arc::new(tower_steady::SystemClock),
            effect: Arc::new(|who, path| println!("effect {who} {path}")),
        }
    }
}

pub fn status(headers: &HeaderMap) -> Option<StatusCode> {
    number(headers, "x-demo-status")
}

fn number<T: std::str::FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

pub fn id() -> String {
    uuid::Uuid::new_v4().to_string()
}
