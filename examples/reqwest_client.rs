//! A reqwest client whose POST gets a key, meets a 503, waits as it is told, and succeeds.

mod flaky;

use serde_json::{Value, json};
use tower_steady::{ClientStack, Report};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = flaky::start().await?;

    let client =
        ClientStack::builder().keys("POST /orders").build()?.reqwest(reqwest::Client::new());
    let response = client.post(url + "/orders").json(&json!({ "item": "tea" })).send().await?;

    if let Some(report) = response.extensions().get::<Report>() {
        println!("{}: {report:#?}", response.status());
    }
    println!("{}", response.error_for_status()?.json::<Value>().await?);
    Ok(())
}
