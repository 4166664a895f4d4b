//! Starts a paid API on loopback, calls it through the client stack, and prints what happens.
//!
//! ```text
//! cargo run --example tour
//! ```

mod server;

use std::error::Error;
use std::fmt::Display;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use futures_util::future::try_join_all;
use http::{Method, Request};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use server::{API_KEY, PRICE, QUOTA, TIMEOUT};
use tower_steady::{Body, ClientStack, Report};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let api = server::start().await?;
    let steady = ClientStack::builder()
        .keys("POST /charge")
        .retry(|retry| retry.exempt(["/report", "/document"]))
        .build()?;
    let client = steady.wrap(Client::builder(TokioExecutor::new()).build_http());
    let call = async |method: Method, path: &str| -> Result<(u16, Report)> {
        let request =
            Request::builder().method(&method).uri(format!("http://{}{path}", api.address));
        let response =
            client.send(request.header("x-api-key", API_KEY).body(Body::empty())?).await?;
        let (status, report) = (response.status().as_u16(), Report::of(&response));
        let (attempts, waited) = (report.attempts(), report.waited().as_secs_f32());
        say(
            "client",
            format_args!(
                "{method} {path} returns {status} on attempt {attempts}, after {waited:.1} s of waiting"
            ),
        );
        Ok((status, report))
    };
    println!(
        "The server allows {} requests in {:?} and {TIMEOUT:?} for each.",
        QUOTA.units(),
        QUOTA.window()
    );
    println!("The client knows none of that.");

    println!(
        "\n1. A burst. The client learns the quota from a response, and paces five more calls."
    );
    call(Method::GET, "/status").await?;
    let burst = try_join_all((0..5).map(|_| call(Method::GET, "/status"))).await?;
    let is_paced = burst.iter().any(|(_, report)| !report.paced().is_zero());
    check("the burst was paced and met no 429", is_paced && api.books.refused.load(SeqCst) == 0)?;

    println!(
        "\n2. A 429. Another program uses up the same quota, and the client waits as it is told."
    );
    tokio::time::sleep(QUOTA.window()).await;
    call(Method::GET, "/status").await?;
    api.meter.spend(QUOTA.units() - 1).await?;
    say("other", "spends the rest of the quota");
    let (status, report) = call(Method::GET, "/status").await?;
    check(
        "the 429 was waited out",
        (status, report.attempts(), api.books.refused.load(SeqCst)) == (200, 2, 1),
    )?;

    println!("\n3. A lost response. The retry carries the same key, so the server replays it.");
    api.books.lose_a_response.store(true, SeqCst);
    let (status, report) = call(Method::POST, "/charge").await?;
    check("the retry was a replay", status == 201 && report.is_replay())?;

    println!(
        "\n4. Two timeouts. Both handlers are cancelled before the point at which they charge."
    );
    tokio::time::sleep(QUOTA.window()).await;
    let statuses = [call(Method::GET, "/report").await?.0, call(Method::GET, "/document").await?.0];
    check("they were a 408 and a 504", statuses == [408, 504])?;

    // A handler that had not been cancelled would charge in this time.
    tokio::time::sleep(2 * TIMEOUT).await;
    let charged = api.books.charged.load(SeqCst);
    println!("\nThe ledger shows {charged} credits, and one charge costs {PRICE}.");
    check("the caller was charged exactly once", charged == PRICE)
}

fn say(who: &str, what: impl Display) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    println!("  {:5.2} s  {who:<7}  {what}", START.elapsed().as_secs_f32());
}

fn check(claim: &str, holds: bool) -> Result<()> {
    if !holds {
        return Err(format!("it is not true that {claim}").into());
    }
    println!("  ✓ {claim}");
    Ok(())
}
