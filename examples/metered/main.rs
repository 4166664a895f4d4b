//! A small LLM-style API that is metered on SQLite, and a few customers who call it.
//!
//! It fails unless each customer's usage equals the tokens that it received.

mod accounts;
mod api;
mod policy;

use std::collections::HashMap;
use std::time::Duration;

use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower::BoxError;
use tower_steady::store::SqliteStore;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let store = SqliteStore::open(folder.path().join("metered.db")).await?;
    let steady = policy::policy().store(store).store_timeout(Duration::from_secs(10)).build()?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, api::app(steady.clone())).into_future());
    let client = reqwest::Client::builder().no_proxy().build()?;
    let mut customers = Customers { client, url, received: HashMap::new() };

    println!("Each request reserves max_tokens, and pays for what it gets:");
    for account in ["hobby", "startup", "bank"] {
        customers.complete(account, &words(30), 60, None, 200).await?;
    }

    println!("\nA hang-up pays for what came before it, and frees the free plan's one stream:");
    let mut stalled = customers.ask("hobby", "one two three ...", 50).send().await?;
    let mut tokens = 0;
    while tokens < 3 {
        tokens += lines(&stalled.chunk().await?.ok_or("the stream ended early")?);
    }
    customers.complete("hobby", "meanwhile", 1, None, 429).await?;
    drop(stalled);
    *customers.received.entry("hobby").or_default() += tokens;
    println!("  hobby    hung up after {tokens} tokens");
    steady.drain().await;
    let streams = steady.rate_limit().meter("streams", "hobby")?;
    while streams.read().await?.used > 0 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }

    println!("\nA keyed request takes the month's last token, and can still be fetched again:");
    customers.complete("hobby", &words(99), 67, Some("last"), 200).await?;
    customers.complete("hobby", "more", 1, None, 429).await?;
    customers.complete("hobby", &words(99), 67, Some("last"), 200).await?;

    println!("\nSupport grants 25 tokens:");
    steady.rate_limit().meter("tokens", "hobby")?.grant(25).await?;
    customers.complete("hobby", &words(10), 20, None, 200).await?;

    println!("\nFive wrong passwords lock a user out, however the name is spelt:");
    for (user, password, status) in [("ada", "wrong", 401); 5]
        .into_iter()
        .chain([(" ADA", "right", 429), ("bob", "right", 200)])
    {
        let login = customers.client.post(format!("{}/login", customers.url));
        let response =
            expect(login.json(&json!({ "user": user, "password": password })), status).await?;
        println!(
            "  {user:<4} {password}: {status}, retry-after {}",
            header(&response, "retry-after")
        );
    }

    println!("\nGET /v1/usage:");
    for account in ["hobby", "startup", "bank"] {
        let usage = customers.client.get(format!("{}/v1/usage", customers.url));
        let usage: Value =
            expect(usage.bearer_auth(format!("sk-{account}")), 200).await?.json().await?;
        let received = customers.received[account];
        println!("  {account} received {received} tokens: {usage}");
        if usage["limits"]["tokens"]["used"] != received {
            return Err(format!("the usage of {account} differs from what it received").into());
        }
    }
    Ok(())
}

struct Customers {
    client: reqwest::Client,
    url: String,
    /// The tokens that each has received, apart from replays.
    received: HashMap<&'static str, usize>,
}

impl Customers {
    fn ask(&self, account: &str, prompt: &str, max_tokens: u64) -> RequestBuilder {
        let request = self.client.post(format!("{}/v1/completions", self.url));
        request
            .bearer_auth(format!("sk-{account}"))
            .json(&json!({ "prompt": prompt, "max_tokens": max_tokens }))
    }

    async fn complete(
        &mut self,
        account: &'static str,
        prompt: &str,
        max_tokens: u64,
        key: Option<&str>,
        status: u16,
    ) -> Result<(), BoxError> {
        let request = self.ask(account, prompt, max_tokens);
        let request = key.into_iter().fold(request, |it, key| it.header("idempotency-key", key));
        let response = expect(request, status).await?;
        let is_replay = header(&response, "idempotency-status") == "replayed";
        let left = header(&response, "x-ratelimit-remaining-tokens").to_owned();
        let body = response.bytes().await?;
        match (status, lines(&body)) {
            (200, tokens) if is_replay => {
                println!("  {account:<8} {tokens} tokens replayed, free of charge")
            }
            (200, tokens) => {
                *self.received.entry(account).or_default() += tokens;
                println!(
                    "  {account:<8} {tokens} tokens of at most {max_tokens}; {left} were left before them"
                );
            }
            _ => println!("  {account:<8} {}", String::from_utf8_lossy(&body)),
        }
        Ok(())
    }
}

async fn expect(request: RequestBuilder, status: u16) -> Result<Response, BoxError> {
    let response = request.send().await?;
    if response.status() != status {
        return Err(format!("expected {status}, and got {}", response.text().await?).into());
    }
    Ok(response)
}

fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or("-")
}

fn words(count: usize) -> String {
    "word ".repeat(count)
}

fn lines(text: &[u8]) -> usize {
    text.iter().filter(|byte| **byte == b'\n').count()
}
