//! A hyper client whose POST gets a key, meets a 503, waits as it is told, and succeeds.

mod flaky;

use http::Request;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower_steady::{Body, ClientStack, Report};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = flaky::start().await?;

    let steady = ClientStack::builder().keys("POST /orders").build()?;
    let client = steady.wrap(Client::builder(TokioExecutor::new()).build_http());
    let response = client.send(Request::post(url + "/orders").body(Body::from("tea"))?).await?;

    println!("{}: {:#?}", response.status(), Report::of(&response));
    assert!(response.status().is_success());
    Ok(())
}
