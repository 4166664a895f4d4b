//! Private servers on free loopback ports. They stop when dropped, or when the tests are killed.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use redis::FromRedisValue;
use sqlx::postgres::{PgConnectOptions, PgPool, PgPoolOptions};
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;
use tower_steady::store::{PostgresStore, RedisStore};

use crate::eventually;

/// Below the ports of outgoing connections, so that it stays free while its server restarts. The
/// one 10,000 above it, which a cluster node takes too, is also free.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> =
        LazyLock::new(|| (10_000 + (std::process::id() * 101 % 9_000) as u16).into());
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| NEXT.fetch_add(1, Relaxed))
        .find(|port| is_free(*port) && is_free(port + 10_000))
        .unwrap()
}

pub struct Process {
    pub child: Child,
    /// Sends the signal once its input closes, which it does however this process ends.
    guard: Child,
}

impl Process {
    pub fn start(command: &mut Command, signal: &str) -> Self {
        let child = command.spawn().unwrap_or_else(|error| missing(command, error));
        let guard = Command::new("sh")
            .args(["-c", &format!("read _; kill -{signal} {}", child.id())])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        Self { child, guard: guard.unwrap() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.guard.wait().unwrap();
        self.child.wait().unwrap();
    }
}

fn missing(command: &Command, error: std::io::Error) -> ! {
    panic!("cannot start {:?} ({error}); tests/run installs and finds it", command.get_program())
}

pub fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| missing(command, error));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A server's own folder. Its log is printed if the test fails.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path());
        command
    }

    /// Makes a self-signed certificate for `name`, and returns its path and that of its key.
    pub fn certificate(&self, name: &str) -> (PathBuf, PathBuf) {
        let request = format!(
            "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test \
            -addext subjectAltName={name} -addext basicConstraints=critical,CA:FALSE"
        );
        run(self.command("openssl").args(request.split(' ')));
        (self.path("cert"), self.path("key"))
    }

    /// PostgreSQL and PgBouncer refuse to run as root.
    fn unprivileged(&self, program: &str) -> Command {
        const NOBODY: u32 = 65534;
        let mut command = self.command(program);
        if matches!(self.0.path().metadata().unwrap().uid(), 0 | NOBODY) {
            std::os::unix::fs::chown(self.0.path(), Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn start(&self, command: &mut Command, signal: &str) -> Process {
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        Process::start(command.stdout(log.try_clone().unwrap()).stderr(log), signal)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.path("log")).unwrap_or_default();
            log.lines().rev().take(15).for_each(|line| eprintln!("log, newest first: {line}"));
        }
    }
}

const CLUSTER_NODE: &str = "cluster-enabled yes\nrepl-diskless-sync-delay 0";

pub struct Redis {
    process: Option<Process>,
    folder: Folder,
    pub port: u16,
    flags: Vec<&'static str>,
}

impl Redis {
    pub async fn start(settings: &str) -> Self {
        Self::start_with(settings, Vec::new()).await
    }

    pub async fn start_with(settings: &str, flags: Vec<&'static str>) -> Self {
        let (folder, port) = (Folder::new(), free_port());
        let settings = format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{settings}\n");
        std::fs::write(folder.path("redis.conf"), settings).unwrap();
        let mut redis = Self { process: None, folder, port, flags };
        redis.restart().await;
        redis
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub async fn restart(&mut self) {
        self.kill();
        let mut command = self.folder.command("redis-server");
        self.process = Some(self.folder.start(command.arg("redis.conf").args(&self.flags), "KILL"));
        eventually("Redis answers", async || match self.send::<()>(&redis::cmd("PING")).await {
            Ok(()) => true,
            Err(error) => error.code() == Some("NOAUTH"),
        })
        .await;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub async fn store(&self) -> RedisStore {
        RedisStore::connect(self.url()).await.unwrap()
    }

    pub async fn connection(&self) -> redis::RedisResult<redis::aio::MultiplexedConnection> {
        let patient = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        redis::Client::open(self.url())?
            .get_multiplexed_async_connection_with_config(&patient)
            .await
    }

    pub async fn send<T: FromRedisValue>(&self, command: &redis::Cmd) -> redis::RedisResult<T> {
        command.query_async(&mut self.connection().await?).await
    }

    /// Sends a command whose words are separated by spaces.
    pub async fn ask<T: FromRedisValue>(&self, words: &str) -> T {
        let answer = self.send(redis::Cmd::new().arg(Vec::from_iter(words.split(' ')))).await;
        answer.unwrap_or_else(|error| panic!("{words}: {error}"))
    }

    pub async fn tell(&self, words: &str) {
        self.ask::<()>(words).await;
    }

    pub async fn until(&self, words: &str, expected: &str) {
        let says = async || self.ask::<String>(words).await.contains(expected);
        eventually(&format!("{words} says {expected}"), says).await;
    }

    /// Primaries that share the slots evenly.
    pub async fn cluster(size: u32) -> Vec<Self> {
        Self::cluster_with(size, String::new).await
    }

    pub async fn cluster_with(size: u32, mut settings: impl FnMut() -> String) -> Vec<Self> {
        let mut nodes: Vec<Self> = Vec::new();
        for place in 0..size {
            let node = Self::start(&format!("{CLUSTER_NODE}\n{}", settings())).await;
            let slots = Vec::from_iter(16384 * place / size..16384 * (place + 1) / size);
            node.send::<()>(redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots)).await.unwrap();
            node.tell(&format!("CLUSTER SET-CONFIG-EPOCH {}", place + 1)).await;
            node.meet(&nodes).await;
            nodes.push(node);
        }
        for node in &nodes {
            node.until("CLUSTER INFO", "cluster_state:ok").await;
        }
        nodes
    }

    pub async fn cluster_node() -> Self {
        Self::start(CLUSTER_NODE).await
    }

    pub async fn meet(&self, others: &[Self]) {
        for other in others {
            self.tell(&format!("CLUSTER MEET 127.0.0.1 {}", other.port)).await;
        }
    }
}

pub struct Postgres {
    process: Option<Process>,
    folder: Folder,
    pub port: u16,
}

pub fn postgres_url(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres?sslmode=disable")
}

pub async fn pool(port: u16) -> PgPool {
    PgPoolOptions::new().connect(&postgres_url(port)).await.unwrap()
}

async fn await_postgres(port: u16) {
    let options = postgres_url(port).parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
    eventually("PostgreSQL answers", async || PgConnection::connect_with(&options).await.is_ok())
        .await;
}

impl Postgres {
    pub async fn start() -> Self {
        let folder = Folder::new();
        let flags = "-D data -U postgres -A trust -E UTF8 --locale C --no-sync";
        run(folder.unprivileged("initdb").args(flags.split(' ')));
        let mut postgres = Self { process: None, folder, port: free_port() };
        postgres.restart().await;
        postgres
    }

    /// Stops it as a crash would, with no checkpoint.
    pub fn kill(&mut self) {
        self.process = None;
    }

    pub async fn restart(&mut self) {
        self.kill();
        let flags = format!("-D data -F -h 127.0.0.1 -p {} --unix_socket_directories=", self.port);
        let mut command = self.folder.unprivileged("postgres");
        self.process = Some(self.folder.start(command.args(flags.split(' ')), "QUIT"));
        await_postgres(self.port).await;
    }

    pub async fn store(&self) -> PostgresStore {
        PostgresStore::connect(pool(self.port).await).await.unwrap()
    }

    /// Runs statements, and returns the first column of their rows.
    pub async fn ask(&self, sql: &str) -> Vec<String> {
        use sqlx::Row;
        let mut connection = PgConnection::connect(&postgres_url(self.port)).await.unwrap();
        let rows =
            sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).fetch_all(&mut connection).await.unwrap();
        rows.iter().map(|row| row.get_unchecked(0)).collect()
    }

    /// PgBouncer in transaction mode and otherwise as it comes, with fewer server connections than a pool has.
    pub async fn bouncer(&self) -> (u16, impl Sized + use<>) {
        let (folder, port) = (Folder::new(), free_port());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\n\
             listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n",
            self.port
        );
        std::fs::write(folder.path("pgbouncer.ini"), settings).unwrap();
        let process = folder.start(folder.unprivileged("pgbouncer").arg("pgbouncer.ini"), "KILL");
        await_postgres(port).await;
        (port, (process, folder))
    }
}
