//! Bulk jobs through a real nginx, whose limiters say nothing but 503.

use std::process::{Child, Command};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use futures_util::{StreamExt, stream};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower_steady::ClientStack;

use crate::support::*;

struct Nginx(Child, #[expect(dead_code, reason = "it is removed when dropped")] tempfile::TempDir);

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Runs `calls` calls through a proxy with `limit`, to a server that takes `delay` milliseconds.
/// How much of the limit they use depends on the machine, so that is only printed.
async fn job(limit: &str, delay: u64, calls: usize) {
    let upstream =
        serve(axum::Router::new().fallback(async move || tokio::time::sleep(millis(delay)).await))
            .await;
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|name| format!("{name}_temp_path {name};"));
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {}
            limit_req_zone $binary_remote_addr zone=rate:1m rate=30r/s;
            limit_conn_zone $binary_remote_addr zone=places:1m;
            server {{ listen {address}; location / {{ {limit}; proxy_pass {upstream}; }} }}
        }}",
        paths.concat()
    );
    std::fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let mut command = Command::new("nginx");
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default()));
    let child =
        command.args(["-c", "nginx.conf", "-e", "error.log", "-p"]).arg(folder.path()).spawn();
    let mut nginx = Nginx(child.expect("nginx must be installed; tests/run does that"), folder);
    while tokio::net::TcpStream::connect(address).await.is_err() {
        assert!(nginx.0.try_wait().unwrap().is_none(), "nginx did not start");
        tokio::time::sleep(millis(10)).await;
    }

    let client = ClientStack::builder()
        .retry(|retry| retry.seed(1))
        .build()
        .unwrap()
        .wrap(Client::builder(TokioExecutor::new()).build_http());
    let (started, attempts) = (Instant::now(), AtomicUsize::new(0));
    let call = async |_| {
        let outcome = client.send(ask(&format!("GET http://{address}/"))).await;
        attempts.fetch_add(report(&outcome).attempts() as usize, SeqCst);
        assert_eq!(status(&outcome), 200, "{:?}", report(&outcome));
    };
    stream::iter(0..calls).for_each_concurrent(40, &call).await;
    let refusals = attempts.into_inner() - calls;
    println!("{limit}: {calls} calls in {:.1?}, {refusals} refusals", started.elapsed());
    assert!(refusals < calls / 2, "{refusals} refusals");
}

#[tokio::test]
async fn no_call_fails_behind_limit_req() {
    job("limit_req zone=rate", 0, 300).await;
}

#[tokio::test]
async fn no_call_fails_behind_limit_req_with_a_burst() {
    job("limit_req zone=rate burst=5 nodelay", 0, 300).await;
}

#[tokio::test]
async fn no_call_fails_behind_limit_conn() {
    job("limit_conn places 10", 200, 400).await;
}
