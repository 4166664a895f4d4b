//! Serves the published contract of a QR-code API. `policy.rs` is the part to read.
//!
//! ```text
//! cargo run --all-features --example getqr
//! curl -i -H "Authorization: Bearer qr_1" 127.0.0.1:3000/api/v1/qrs
//! ```

mod api;
#[path = "../common/demo.rs"]
mod demo;
mod policy;
#[path = "../common/serve.rs"]
mod serve;
#[path = "../common/store.rs"]
mod store;

use clap::Parser;
use demo::Demo;

#[derive(Parser)]
struct Options {
    /// The address to listen on; port 0 picks one
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: std::net::SocketAddr,
    /// `memory`, `redis://…` or `postgres://…`
    #[arg(long, default_value = "memory")]
    store: String,
    /// The window of the limit
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    window: std::time::Duration,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = Options::parse();

    let steady =
        policy::policy(options.window).store(store::open(&options.store).await?).build()?;
    Ok(serve::serve(options.listen, api::app(steady.clone(), Demo::default()), &steady).await?)
}
