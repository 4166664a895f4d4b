//! Finds the server that holds a key, and runs a script there at most once.
//!
//! The redis crate's cluster client resends a command whose connection broke, which would count a
//! request twice. So redirections are followed here, and a script is sent again only after an
//! answer that proves it did not run. A single server is a cluster that never redirects.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::sentinel::SentinelClient;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, RedisError,
    RedisResult, Value,
};
use tokio::sync::OnceCell;

use super::{TAGS, Tag};
use crate::store::StoreError;
use crate::store::remote::{PATIENCE, Wanted};

/// The most redirections and failed connections for one script.
const ATTEMPTS: u32 = 8;

pub(super) struct Script {
    source: &'static str,
    hash: String,
}

impl Script {
    pub(super) fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }
}

pub(super) enum Address {
    Fixed(ConnectionInfo),
    Sentinel(tokio::sync::Mutex<SentinelClient>),
}

/// One attempt to connect, shared by all who need it. It is replaced as a whole when it fails.
type Link = Arc<OnceCell<RedisResult<MultiplexedConnection>>>;

struct Node {
    address: Address,
    link: Mutex<Link>,
}

pub(super) struct Servers(Mutex<Map>);

struct Map {
    nodes: Vec<Arc<Node>>,
    /// For each tag, the node to ask.
    owners: [usize; TAGS],
}

impl Node {
    fn new(address: Address) -> Arc<Self> {
        Arc::new(Self { address, link: Mutex::default() })
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let info = match &self.address {
            Address::Fixed(info) => info.clone(),
            Address::Sentinel(sentinel) => {
                sentinel.lock().await.async_get_client().await?.get_connection_info().clone()
            }
        };
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        let client = Client::open(info.set_tcp_settings(tcp))?;
        client.get_multiplexed_async_connection_with_config(&config).await
    }

    async fn connection(&self) -> (Link, RedisResult<MultiplexedConnection>) {
        let mut link = self.link.lock().clone();
        if link.get().is_some_and(|made| made.as_ref().is_ok_and(is_closed)) {
            self.discard(&link);
            link = self.link.lock().clone();
        }
        let connection = link.get_or_init(|| Box::pin(self.connect())).await.clone();
        (link, connection)
    }

    fn discard(&self, link: &Link) {
        let mut current = self.link.lock();
        if Arc::ptr_eq(&current, link) {
            *current = Link::default();
        }
    }
}

/// Whether the server hung up while the connection was idle. A command on such a connection fails
/// at once, and an unawaited `PING` finds that out where a script would leave us in doubt.
fn is_closed(connection: &MultiplexedConnection) -> bool {
    let (mut connection, ping) = (connection.clone(), redis::cmd("PING"));
    let sent = pin!(connection.send_packed_command(&ping));
    matches!(sent.poll(&mut Context::from_waker(Waker::noop())), Poll::Ready(Err(_)))
}

impl Servers {
    pub(super) fn new(seeds: impl IntoIterator<Item = Address>) -> Self {
        Self(Mutex::new(Map {
            nodes: seeds.into_iter().map(Node::new).collect(),
            owners: [0; TAGS],
        }))
    }

    /// Connects, and returns whether this is a cluster. If so it learns the other nodes, to have
    /// somebody to ask when this one is gone.
    pub(super) async fn discover(&self) -> Result<bool, StoreError> {
        let mut untried = self.0.lock().nodes.len();
        let (place, mut connection) = loop {
            let (place, node) = self.owner(0);
            match node.connection().await {
                (_, Ok(connection)) => break (place, connection),
                (_, Err(error)) if untried == 1 => return Err(StoreError::new(error)),
                (link, Err(_)) => self.give_up(place, &link),
            }
            untried -= 1;
        };
        let info = redis::cmd("INFO").arg("cluster").query_async::<String>(&mut connection).await;
        if !info.map_err(StoreError::new)?.contains("cluster_enabled:1") {
            return Ok(false);
        }
        // Without this list, nodes are learnt from redirections alone.
        let ranges = redis::cmd("CLUSTER").arg("SLOTS").query_async(&mut connection).await;
        let ranges: Vec<Vec<Value>> = ranges.unwrap_or_default();
        for node in ranges.iter().flat_map(|range| range.iter().skip(2)) {
            if let Some([host, Value::Int(port), ..]) = node.as_sequence() {
                let host = String::from_redis_value_ref(host).unwrap_or_default();
                self.learn(place, &format!("{host}:{port}"));
            }
        }
        Ok(true)
    }

    /// Runs `script` on the server that holds `tag`. `arguments` writes the number of keys, the
    /// keys and the rest.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        tag: Tag,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
        waiter: &impl Wanted,
    ) -> Result<T, StoreError> {
        let (mut is_cached, mut importer, mut attempt) = (true, None, 0);
        loop {
            attempt += 1;
            let is_asking = importer.is_some();
            let (place, node) = importer.take().unwrap_or_else(|| self.owner(tag));
            let (link, connection) = node.connection().await;
            let connection = match connection {
                Ok(connection) => connection,
                Err(error) => {
                    self.give_up(place, &link);
                    if attempt >= ATTEMPTS || self.owner(tag).0 == place {
                        return Err(StoreError::new(error));
                    }
                    waiter.check()?;
                    continue;
                }
            };
            waiter.check()?;
            let mut command = Cmd::new();
            match is_cached {
                true => command.arg("EVALSHA").arg(&script.hash),
                false => command.arg("EVAL").arg(script.source),
            };
            arguments(&mut command);
            let error = match send(connection, command, is_asking).await {
                Ok(value) => return T::from_redis_value(value).map_err(StoreError::new),
                Err(error) => error,
            };
            let target = error.redirect_node().and_then(|(address, _)| self.learn(place, address));
            match (error.code(), target) {
                _ if attempt >= ATTEMPTS => return Err(StoreError::new(error)),
                (Some("NOSCRIPT"), _) => is_cached = false,
                (Some("MOVED"), Some((owner, _))) => self.0.lock().owners[usize::from(tag)] = owner,
                (Some("ASK"), target @ Some(_)) => importer = target,
                // The slot is being moved, and these keys are on both sides for now.
                (Some("TRYAGAIN"), _) => {
                    tokio::time::sleep(Duration::from_millis(2 << attempt)).await
                }
                // A replica now. Its first write was refused, and a new connection may find the primary.
                (Some("READONLY"), _) if attempt <= 2 => self.give_up(place, &link),
                (Some("OOM"), _) => return Err(StoreError::new(error)),
                _ => {
                    self.give_up(place, &link);
                    return Err(StoreError::new(error));
                }
            }
        }
    }

    fn owner(&self, tag: Tag) -> (usize, Arc<Node>) {
        let map = self.0.lock();
        let place = map.owners[usize::from(tag)];
        (place, map.nodes[place].clone())
    }

    /// Drops a node's connection, and has the next node say who holds its keys now.
    fn give_up(&self, place: usize, link: &Link) {
        let Map { nodes, owners } = &mut *self.0.lock();
        nodes[place].discard(link);
        for owner in owners.iter_mut().filter(|owner| **owner == place) {
            *owner = (place + 1) % nodes.len();
        }
    }

    /// The node that the one at `informant` calls `address`. It has the same password and TLS.
    fn learn(&self, informant: usize, address: &str) -> Option<(usize, Arc<Node>)> {
        let nodes = &mut self.0.lock().nodes;
        let Address::Fixed(info) = &nodes[informant].address else { return None };
        let (new_host, new_port) = address.rsplit_once(':')?;
        let mut address = info.addr().clone();
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
            &mut address
        else {
            return None;
        };
        *port = new_port.parse().ok()?;
        // A node that does not know its own name leaves it out.
        if !matches!(new_host, "" | "?") {
            new_host.trim_matches(['[', ']']).clone_into(host);
        }
        let info = info.clone().set_addr(address);
        let known = nodes.iter().position(
            |node| matches!(&node.address, Address::Fixed(known) if known.addr() == info.addr()),
        );
        let place = known.unwrap_or_else(|| {
            nodes.push(Node::new(Address::Fixed(info)));
            nodes.len() - 1
        });
        Some((place, nodes[place].clone()))
    }
}

async fn send(
    mut connection: MultiplexedConnection,
    command: Cmd,
    is_asking: bool,
) -> Result<Value, RedisError> {
    if !is_asking {
        return connection.send_packed_command(&command).await?.extract_error();
    }
    let mut both = redis::pipe();
    both.cmd("ASKING").add_command(command);
    connection.send_packed_commands(&both, 1, 1).await?.pop().unwrap_or(Value::Nil).extract_error()
}
