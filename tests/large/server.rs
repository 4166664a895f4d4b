//! The server under test, and its process.

use std::convert::Infallible;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::body::Body;
use axum::{Router, routing::post};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tower_steady::store::MemoryStore;
use tower_steady::{Caller, KeyPolicy, ServerStack};

use crate::is_full_scale;

const PIECES: usize = 15 * 16;

fn piece(number: usize) -> Bytes {
    vec![number as u8; 64 << 10].into()
}

pub fn download() -> Vec<Bytes> {
    (0..PIECES).map(piece).collect()
}

pub async fn serve() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let upload = async |body: Body| {
        let add = async |sum, data: Bytes| Ok(sum + data.len());
        let read = body.into_data_stream().try_fold(0, add).await.unwrap();
        format!("run {} read {read}", RUNS.fetch_add(1, SeqCst) + 1)
    };
    let download =
        async || Body::from_stream(stream::iter(0..PIECES).map(piece).map(Ok::<_, Infallible>));
    let steady = ServerStack::builder(Caller::header("x-api-key"))
        .store(MemoryStore::new())
        .timeout(|timeouts| timeouts.policy(Duration::from_mins(10)))
        .idempotency(|keys| match is_full_scale() {
            true => keys.route("/upload", KeyPolicy::optional().max_request_bytes(2 << 30)),
            false => keys.max_buffered_bytes(32 << 20),
        });
    let app = Router::new().route("/upload", post(upload)).route("/download", post(download));
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    // Accepted sockets inherit it. Otherwise each of HTTP/2's window updates can wait for a delayed ACK.
    socket.set_nodelay(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(2048).unwrap();
    println!("{}", listener.local_addr().unwrap());
    axum::serve(listener, app.layer(steady.build().unwrap())).await.unwrap();
}

pub struct Server {
    process: Child,
    pub address: String,
    at_start_mib: u64,
}

impl Server {
    pub fn start() -> Self {
        let cap = if is_full_scale() { "ulimit -v 1048576 &&" } else { "" };
        let mut command = Command::new("sh");
        command
            .arg("-c")
            .arg(format!("{cap} exec \"$0\" --serve"))
            .arg(std::env::current_exe().unwrap());
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let address =
            BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let mut server = Self { process, address, at_start_mib: 0 };
        server.at_start_mib = server.growth_mib();
        server
    }

    /// By how much its resident memory has been higher than at its start.
    pub fn growth_mib(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")).expect("the server died");
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024 - self.at_start_mib
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
