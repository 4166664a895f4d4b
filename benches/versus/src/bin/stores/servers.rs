//! Private servers on loopback, and the cores that things run on.

use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub struct Server {
    process: Child,
    pub port: u16,
    _folder: TempDir,
}

/// Keeps this thread, and those that it starts from now on, on `cores`.
pub fn pin(cores: &str) {
    let thread = std::fs::read_link("/proc/thread-self").unwrap();
    let mut command = Command::new("taskset");
    command.args(["-pc", cores]).arg(thread.file_name().unwrap());
    assert!(command.output().expect("taskset must be installed").status.success());
}

/// The seconds for which each of the first two cores has been busy.
pub fn busy_seconds() -> [f64; 2] {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    [1, 2].map(|line| {
        let ticks = stat.lines().nth(line).unwrap().split_whitespace().skip(1);
        let ticks: Vec<f64> = ticks.map(|it| it.parse().unwrap()).collect();
        (ticks[0] + ticks[1] + ticks[2] + ticks[5] + ticks[6]) / 100.0
    })
}

fn on_second_core(folder: &TempDir, line: &str) -> Command {
    const NOBODY: u32 = 65534;
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|version| version.path().join("bin")).max().unwrap_or_default();
    let mut command = Command::new("taskset");
    command.args(["-c", "1"]).args(line.split(' ')).current_dir(folder);
    command.env("PATH", format!("{}:{}", std::env::var("PATH").unwrap(), programs.display()));
    // PostgreSQL refuses to run as root.
    if matches!(folder.path().metadata().unwrap().uid(), 0 | NOBODY) {
        std::os::unix::fs::chown(folder, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}

impl Server {
    /// Without persistence.
    pub fn redis() -> Self {
        Self::start(TempDir::new().unwrap(), "redis-server --bind 127.0.0.1 --save  --port")
    }

    /// With its default settings, and so with `fsync` on.
    pub fn postgres() -> Self {
        let folder = TempDir::new().unwrap();
        let initdb = "initdb -D data -U postgres -A trust -E UTF8 --locale C --no-sync";
        assert!(on_second_core(&folder, initdb).status().unwrap().success(), "initdb failed");
        Self::start(folder, "postgres -D data -h 127.0.0.1 --unix_socket_directories= -p")
    }

    fn start(folder: TempDir, line: &str) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let process = on_second_core(&folder, &format!("{line} {}", address.port())).spawn();
        let server = Self { process: process.unwrap(), port: address.port(), _folder: folder };
        let start = Instant::now();
        while TcpStream::connect(address).is_err() {
            assert!(start.elapsed() < Duration::from_secs(30), "`{line}` did not start");
            std::thread::sleep(Duration::from_millis(20));
        }
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // PostgreSQL takes its other processes along on QUIT, which Redis ignores in a background job.
        let stop = format!("kill -QUIT {0}; kill -TERM {0}", self.process.id());
        _ = Command::new("sh").args(["-c", &stop]).status();
        _ = self.process.wait();
    }
}

pub fn redis_url(port: u16) -> String {
    format!("redis://127.0.0.1:{port}")
}

/// Ten connections, without sqlx's round trip to test each before it is used.
pub async fn pool(port: u16) -> sqlx::PgPool {
    let url = format!("postgres://postgres@127.0.0.1:{port}/postgres?sslmode=disable");
    sqlx::postgres::PgPoolOptions::new().test_before_acquire(false).connect(&url).await.unwrap()
}
