//! The stack as reqwest middleware.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::response::Redirect;
use axum::routing::any;
use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use reqwest::multipart::Form;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use serde_json::{Value, json};
use tower_steady::{CallError, CallTimeout, Report, Route};

use crate::support::*;

fn plain() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

fn keyed() -> ClientWithMiddleware {
    quick().keys(Route::any()).build().unwrap().reqwest(plain())
}

/// Fails every other request to `/echo`, and logs the bodies.
async fn flaky() -> (String, Arc<Mutex<Vec<Bytes>>>) {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let log = bodies.clone();
    let echo = async move |body: Bytes| {
        log.lock().push(body.clone());
        (if log.lock().len() % 2 == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::OK }, body)
    };
    let app = Router::new()
        .route("/echo", any(echo))
        .route("/moved", any(async || Redirect::temporary("/echo")))
        .route("/loop", any(async || Redirect::temporary("/loop")))
        .fallback(std::future::pending::<()>);
    (serve(app).await, bodies)
}

#[tokio::test]
async fn json_survives_a_redirect_and_a_retry_and_the_response_keeps_its_url() {
    let (url, _) = flaky().await;
    let response =
        keyed().post(format!("{url}/moved")).json(&json!({ "n": 1 })).send().await.unwrap();
    assert_eq!((response.url().path(), response.content_length()), ("/echo", Some(7)));
    assert!(response.remote_addr().is_some());
    assert_eq!(response.extensions().get::<Report>().unwrap().attempts(), 2);
    assert_eq!(response.json::<Value>().await.unwrap(), json!({ "n": 1 }));
}

#[tokio::test]
async fn a_multipart_form_is_sent_again_byte_for_byte() {
    let (url, bodies) = flaky().await;
    let form = Form::new().text("name", "tea").text("size", "large");
    let response = keyed().post(format!("{url}/echo")).multipart(form).send().await.unwrap();
    assert!(response.text().await.unwrap().contains("large"));
    let bodies = bodies.lock();
    assert_eq!((bodies.len(), &bodies[0]), (2, &bodies[1]));
}

#[tokio::test]
async fn middleware_inside_the_stack_sees_each_attempt() {
    struct Count(Arc<AtomicUsize>);

    #[async_trait::async_trait]
    impl reqwest_middleware::Middleware for Count {
        async fn handle(
            &self,
            request: reqwest::Request,
            extensions: &mut http::Extensions,
            next: Next<'_>,
        ) -> reqwest_middleware::Result<reqwest::Response> {
            assert_eq!((extensions.get(), request.timeout()), (Some(&7u8), Some(&secs(50))));
            self.0.fetch_add(1, SeqCst);
            next.run(request, extensions).await
        }
    }

    let ((url, _), count) = (flaky().await, Arc::new(AtomicUsize::new(0)));
    let client = ClientBuilder::new(plain())
        .with(quick().build().unwrap())
        .with(Count(count.clone()))
        .build();
    let response =
        client.get(format!("{url}/echo")).timeout(secs(50)).with_extension(7u8).send().await;
    assert_eq!((response.unwrap().status().as_u16(), count.load(SeqCst)), (200, 2));
}

#[tokio::test]
async fn an_error_has_the_key_and_no_query() {
    let ((url, _), (_socket, dead)) = (flaky().await, deaf());
    let hurried = CallTimeout::new().attempt(millis(20));
    let error =
        keyed().post(format!("{url}/hang")).with_extension(hurried).send().await.unwrap_err();
    let found = CallError::find(&error).unwrap();
    assert!(found.is_timeout() && found.report().attempts() == 4 && found.report().key().is_some());

    let error = keyed().post(format!("{dead}/?api_key=SECRET")).send().await.unwrap_err();
    assert_eq!(CallError::find(&error).unwrap().report().attempts(), 4);
    assert!(!format!("{error} {error:?}").contains("SECRET"));

    let error = keyed().get(format!("{url}/loop")).send().await.unwrap_err();
    assert!(error.is_redirect());
}

#[tokio::test]
async fn a_post_that_was_done_and_then_redirected_to_a_dead_port_is_not_resent() {
    let ((_socket, dead), charges) = (deaf(), Arc::new(AtomicUsize::new(0)));
    let counter = charges.clone();
    let url = serve(Router::new().fallback(async move || {
        counter.fetch_add(1, SeqCst);
        Redirect::to(&dead)
    }))
    .await;
    let error =
        quick().build().unwrap().reqwest(plain()).post(url).body("5").send().await.unwrap_err();
    assert_eq!(
        (charges.load(SeqCst), CallError::find(&error).unwrap().is_never_sent()),
        (1, false)
    );
}

#[tokio::test]
async fn a_report_in_the_extensions_is_filled_in() {
    let ((url, _), report) = (flaky().await, Report::new());
    keyed().get(format!("{url}/echo")).with_extension(report.clone()).send().await.unwrap();
    assert_eq!((report.attempts(), report.key().is_some()), (2, true));
}

#[tokio::test]
async fn a_client_without_redirects_can_vouch_for_a_failed_connection() {
    let (_socket, dead) = deaf();
    let policy = exact().backoff(millis(1)).classify(|outcome| {
        let error = outcome.error?.source()?.downcast_ref::<reqwest::Error>()?;
        error.is_connect().then_some(tower_steady::retry::Verdict::Unprocessed)
    });
    let client = quick().build().unwrap().reqwest(plain());
    let error = client.post(dead).with_extension(policy).send().await.unwrap_err();
    assert_eq!(CallError::find(&error).unwrap().report().attempts(), 4);
}

#[tokio::test]
async fn reqwests_own_tests_of_an_error_still_hold_and_each_cause_is_printed_once() {
    let ((url, _), (_socket, dead)) = (flaky().await, deaf());
    let hang = || keyed().get(format!("{url}/hang"));
    for request in [
        hang().timeout(millis(10)),
        hang().with_extension(CallTimeout::new().attempt(millis(10))),
        hang().with_extension(CallTimeout::new().deadline(millis(10))),
    ] {
        let error = request.send().await.unwrap_err();
        assert!(
            error.is_timeout()
                && !error.is_connect()
                && CallError::find(&error).unwrap().is_timeout()
        );
        assert_eq!(error.url().unwrap().path(), "/hang");
    }
    let error = keyed().get(&dead).send().await.unwrap_err();
    assert!(
        error.is_connect() && !error.is_timeout() && !CallError::find(&error).unwrap().is_timeout()
    );
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    assert_eq!(chain.filter(|cause| cause.to_string().contains("refused")).count(), 1);
    assert!(keyed().get("ftp://localhost/").send().await.unwrap_err().is_builder());
}

#[tokio::test]
async fn an_errors_message_names_its_cause() {
    let ((url, _), (_socket, dead)) = (flaky().await, deaf());
    let refused = keyed().get(&dead).send().await.unwrap_err().to_string();
    assert!(refused.contains("connection-failed"), "{refused}");
    let hurried = CallTimeout::new().attempt(millis(10));
    let late = keyed().get(url).with_extension(hurried).send().await.unwrap_err().to_string();
    assert!(late.contains("timed-out"), "{late}");
}

#[tokio::test]
async fn a_client_is_not_held_for_another_whose_credential_the_stack_cannot_see() {
    let limited = async |headers: http::HeaderMap| {
        let is_limited = headers["authorization"] == "a";
        (
            if is_limited { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK },
            [("retry-after", "60")],
        )
    };
    let url = serve(Router::new().fallback(limited)).await;
    let client = |name| {
        reqwest::Client::builder().no_proxy().default_headers(headers(name)).build().unwrap()
    };
    let wraps: [fn(&tower_steady::ClientStack, _) -> _; 2] = [
        |stack, client| stack.reqwest(client),
        |stack, client| ClientBuilder::new(client).with(stack.clone()).build(),
    ];
    for wrap in wraps {
        let stack = quick()
            .timeout(|timeouts| timeouts.policy(CallTimeout::new().deadline(secs(50))))
            .build()
            .unwrap();
        let [first, second] =
            ["authorization: a", "authorization: b"].map(|name| wrap(&stack, client(name)));
        assert_eq!(first.get(&url).send().await.unwrap().status(), 429);
        assert_eq!(second.get(&url).send().await.unwrap().status(), 200);
        let error = first.clone().get(&url).send().await.unwrap_err();
        assert!(CallError::find(&error).unwrap().is_throttled());
    }
}

#[tokio::test]
async fn many_bytes_follow_a_redirect_and_a_request_moves_to_a_replica() {
    let ((url, _), (_socket, dead)) = (flaky().await, deaf());
    let response =
        keyed().post(format!("{url}/moved")).body(vec![7; 1 << 20]).send().await.unwrap();
    assert_eq!(response.bytes().await.unwrap().len(), 1 << 20);
    let client = quick().replicas([&dead, &url]).build().unwrap().reqwest(plain());
    assert_eq!(
        client.get(format!("{dead}/echo")).send().await.unwrap().url().as_str(),
        format!("{url}/echo")
    );
}

#[tokio::test]
async fn a_download_from_a_file_server_resumes() {
    use http_body_util::BodyExt;
    use tower::ServiceExt;

    let (file, requests) = (tempfile::NamedTempFile::new().unwrap(), Arc::new(AtomicUsize::new(0)));
    let content: Vec<u8> = (0..3_000_000).map(|at| (at % 251) as u8).collect();
    std::fs::write(&file, &content).unwrap();
    file.as_file().set_modified(std::time::UNIX_EPOCH + secs(1_000_000)).unwrap();
    let (files, counter) = (tower_http::services::ServeFile::new(&file), requests.clone());
    // Each response breaks off after a megabyte or so.
    let url = serve(Router::new().fallback(async move |request: axum::extract::Request| {
        counter.fetch_add(1, SeqCst);
        let response = files.oneshot(request).await.unwrap();
        response.map(|body| http_body_util::Limited::new(body, 1_100_000).boxed_unsync())
    }))
    .await;
    let response = quick().build().unwrap().reqwest(plain()).get(url).send().await.unwrap();
    assert!(response.bytes().await.unwrap() == content && requests.load(SeqCst) >= 3);
}
