//! A gateway, axum in front and hyper behind, that retries what is safe to repeat.
//!
//! It starts an upstream that fails every other request, and sends three requests through.

mod flaky;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use http::StatusCode;
use http::header::HOST;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower_steady::RetryLayer;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let upstream = flaky::start().await?;
    let client = Client::builder(TokioExecutor::new()).build_http::<Body>();

    let behind = client.clone();
    let forward = async move |mut request: Request| {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        *request.uri_mut() =
            format!("{upstream}{target}").parse().or(Err(StatusCode::BAD_REQUEST))?;
        request.headers_mut().remove(HOST);
        behind.request(request).await.or(Err(StatusCode::BAD_GATEWAY))
    };
    // Anyone can send a key, so one counts only where the upstream is known to honour it.
    let retry = RetryLayer::server().keys("POST /orders").build()?;
    let gateway = flaky::serve(Router::new().fallback(forward).layer(retry)).await?;

    for (method, path, expected) in
        [("GET", "/orders", 200), ("POST", "/orders", 200), ("POST", "/mail", 503)]
    {
        let request = Request::builder().method(method).uri(format!("{gateway}{path}"));
        let request = request.header("idempotency-key", "k1").body(Body::empty())?;
        let status = client.request(request).await?.status();
        println!("{method} {path}: {status}");
        assert_eq!(status, expected);
    }
    Ok(())
}
