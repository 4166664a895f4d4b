//! Finds the server that holds a key, and runs a command there at most once.
//!
//! The redis crate's cluster client resends a command whose connection broke, which would count a
//! request twice. So redirections are followed here, and a command is sent again only after an
//! answer that proves it did not run. A single server is a cluster that never redirects.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, ConnectionAddr, FromRedisValue, RedisError, RedisResult, Value};

use super::node::{self, Address, Connection, Link, Node};
use super::{TAGS, Tag};
use crate::store::StoreError;
use crate::store::batch::{Traffic, transfer_time};

/// The most redirections and failed connections for one command.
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

/// Where a command goes, and the size of the large response that it moves.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub(super) tag: Tag,
    pub(super) traffic: Traffic,
    pub(super) bytes: usize,
}

pub(super) struct Servers {
    map: Mutex<Map>,
    is_sharded: AtomicBool,
}

struct Map {
    nodes: Vec<Arc<Node>>,
    /// For each tag, the node to ask.
    owners: [usize; TAGS],
}

/// Why a command has no answer.
enum Failure {
    NoScript,
    Other(StoreError),
}

impl Servers {
    pub(super) fn new(seeds: impl IntoIterator<Item = Address>) -> Self {
        let nodes = seeds.into_iter().map(|address| {
            let name = match &address {
                Address::Fixed(info) => match info.addr() {
                    ConnectionAddr::TcpTls { host, .. }
                        if host.parse::<std::net::IpAddr>().is_err() =>
                    {
                        Some(host.clone())
                    }
                    _ => None,
                },
                Address::Sentinel(_) => None,
            };
            Node::new(address, name)
        });
        let map = Mutex::new(Map { nodes: nodes.collect(), owners: [0; TAGS] });
        Self { map, is_sharded: AtomicBool::new(false) }
    }

    /// Whether the keys of one command must share a slot. Some servers demand it without being a
    /// cluster to their clients, and can begin to at any time.
    pub(super) fn is_sharded(&self) -> bool {
        self.is_sharded.load(Relaxed)
    }

    /// Connects, and returns whether this is a cluster. If so it learns the other nodes, to have
    /// somebody to ask when this one is gone.
    pub(super) async fn discover(&self, prefix: &str) -> Result<bool, StoreError> {
        let mut connection = self.connect(|| self.owner(0), Traffic::Limits).await?.2.raw;
        let place = self.place(0);
        let info = redis::cmd("INFO").arg("cluster").query_async::<String>(&mut connection).await;
        if !info.is_ok_and(|info| info.contains("cluster_enabled:1")) {
            let keys = Vec::from_iter((0..16).map(|tag| format!("{prefix}{{{tag:02x}}}")));
            let mut probe = redis::cmd("EVAL");
            let probe =
                probe.arg("return 0").arg(keys.len()).arg(keys).exec_async(&mut connection).await;
            self.is_sharded
                .store(probe.is_err_and(|error| error.code() == Some("CROSSSLOT")), Relaxed);
            return Ok(false);
        }
        self.is_sharded.store(true, Relaxed);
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

    /// Connects to the node at `place`, so that a batch for it can go at once.
    pub(super) async fn prepare(&self, place: usize, traffic: Traffic) -> Result<(), StoreError> {
        let mut next = place;
        let node = || {
            let nodes = &self.map.lock().nodes;
            let place = next % nodes.len();
            next = place + 1;
            (place, nodes[place].clone())
        };
        self.connect(node, traffic).await.map(drop)
    }

    /// Tries the nodes that `next` gives until one answers, or each has been tried.
    async fn connect(
        &self,
        mut next: impl FnMut() -> (usize, Arc<Node>),
        traffic: Traffic,
    ) -> Result<((usize, Arc<Node>), Link, Connection), StoreError> {
        let mut untried = self.map.lock().nodes.len().min(ATTEMPTS as usize);
        loop {
            let (place, node) = next();
            match node.connection(traffic).await {
                (link, Ok(connection)) => return Ok(((place, node), link, connection)),
                (link, Err(error)) => {
                    self.give_up(place, &link);
                    untried -= 1;
                    if untried == 0 {
                        return Err(StoreError::unsent(error));
                    }
                }
            }
        }
    }

    /// Runs `script`. `arguments` writes the number of keys, the keys and the rest.
    pub(super) async fn run(
        &self,
        target: Target,
        script: &Script,
        arguments: impl Fn(&mut Cmd),
    ) -> Result<Value, StoreError> {
        for (name, script) in [("EVALSHA", &*script.hash), ("EVAL", script.source)] {
            let mut command = Cmd::with_capacity(128, 4096);
            arguments(command.arg(name).arg(script));
            match self.follow(target, &command).await {
                Ok(value) => return Ok(value),
                Err(Failure::NoScript) => {}
                Err(Failure::Other(error)) => return Err(error),
            }
        }
        Err(StoreError::unsent("Redis does not run scripts"))
    }

    /// Runs a command that is no script. A server that is out of memory gives [`StoreError::full`].
    pub(super) async fn send(&self, target: Target, command: &Cmd) -> Result<Value, StoreError> {
        self.follow(target, command).await.map_err(|failure| match failure {
            Failure::NoScript => StoreError::unsent("Redis asked for a script"),
            Failure::Other(error) => error,
        })
    }

    async fn follow(&self, target: Target, command: &Cmd) -> Result<Value, Failure> {
        let (mut importer, mut attempt) = (None, 0);
        loop {
            attempt += 1;
            let is_asking = importer.is_some();
            let next = || importer.take().unwrap_or_else(|| self.owner(target.tag));
            let ((place, node), link, connection) =
                self.connect(next, target.traffic).await.map_err(Failure::Other)?;
            let error = match exchange(&node, connection, command, is_asking, target.bytes).await {
                Ok((value, true)) => return Ok(value),
                // What a former primary did is lost. Records can be written again, but counts
                // could have reached the new one.
                Ok((value, false)) => {
                    self.give_up(place, &link);
                    match target.traffic {
                        Traffic::Limits => return Ok(value),
                        _ if attempt < ATTEMPTS => continue,
                        _ => {
                            return Err(Failure::Other(StoreError::new(
                                "the primary keeps changing",
                            )));
                        }
                    }
                }
                Err(error) => error,
            };
            let named = error.redirect_node().and_then(|(address, _)| self.learn(place, address));
            let error = match (error.code(), named) {
                (Some("NOSCRIPT"), _) => return Err(Failure::NoScript),
                (Some("MOVED"), Some((owner, _))) if attempt < ATTEMPTS => {
                    self.map.lock().owners[usize::from(target.tag)] = owner;
                    continue;
                }
                (Some("ASK"), named @ Some(_)) if attempt < ATTEMPTS => {
                    importer = named;
                    continue;
                }
                // The slot is being moved, and these keys are on both sides for now.
                (Some("TRYAGAIN"), _) if attempt < ATTEMPTS => {
                    tokio::time::sleep(Duration::from_millis(2 << attempt)).await;
                    continue;
                }
                // A replica now. Its first write was refused, and a new connection may find the primary.
                (Some("READONLY"), _) if attempt <= 2 => {
                    self.give_up(place, &link);
                    continue;
                }
                (Some("CROSSSLOT"), _) => {
                    self.is_sharded.store(true, Relaxed);
                    StoreError::unsent(error)
                }
                (Some("OOM"), _) if target.bytes > 0 => StoreError::full(),
                (Some("OOM" | "TRYAGAIN" | "READONLY" | "LOADING" | "BUSY"), _) => {
                    StoreError::unsent(error)
                }
                // The slot's owner is gone, and nobody has taken its place yet.
                (Some("MOVED" | "ASK" | "CLUSTERDOWN"), _) => {
                    self.give_up(place, &link);
                    StoreError::unsent(error)
                }
                _ => {
                    self.give_up(place, &link);
                    StoreError::new(error)
                }
            };
            return Err(Failure::Other(error));
        }
    }

    /// Which node is thought to hold `tag`.
    pub(super) fn place(&self, tag: Tag) -> usize {
        if self.is_sharded() { self.map.lock().owners[usize::from(tag)] } else { 0 }
    }

    fn owner(&self, tag: Tag) -> (usize, Arc<Node>) {
        let map = self.map.lock();
        let place = map.owners[usize::from(tag)];
        (place, map.nodes[place].clone())
    }

    /// Drops a node's connections, and has the next node say who holds its keys now.
    fn give_up(&self, place: usize, link: &Link) {
        let Map { nodes, owners } = &mut *self.map.lock();
        nodes[place].discard(link);
        for owner in owners.iter_mut().filter(|owner| **owner == place) {
            *owner = (place + 1) % nodes.len();
        }
    }

    /// The node that the one at `informant` calls `address`.
    fn learn(&self, informant: usize, address: &str) -> Option<(usize, Arc<Node>)> {
        let nodes = &mut self.map.lock().nodes;
        let Address::Fixed(info) = &nodes[informant].address else { return None };
        let (host, port) = address.rsplit_once(':')?;
        let info = node::beside(info, host, port.parse().ok()?)?;
        let known = nodes.iter().position(
            |node| matches!(&node.address, Address::Fixed(known) if known.addr() == info.addr()),
        );
        let place = known.unwrap_or_else(|| {
            nodes.push(Node::new(
                Address::Fixed(info.into()),
                nodes[informant].cluster_name.clone(),
            ));
            nodes.len() - 1
        });
        Some((place, nodes[place].clone()))
    }
}

/// Returns the answer, and whether it came from a server that is still the primary.
async fn exchange(
    node: &Node,
    Connection { mut raw, address }: Connection,
    command: &Cmd,
    is_asking: bool,
    bytes: usize,
) -> RedisResult<(Value, bool)> {
    raw.set_response_timeout(transfer_time(bytes));
    let mut pipeline = redis::pipe();
    let (answer, is_primary) = match &node.address {
        Address::Sentinel(sentinel) => {
            pipeline.add_command(command.clone()).cmd("INFO").arg("replication");
            let mut answers = raw.send_packed_commands(&pipeline, 0, 2).await?;
            let replication = answers.pop().and_then(|it| String::from_redis_value(it).ok());
            (answers.pop(), sentinel.confirm(&address, &replication.unwrap_or_default()).await)
        }
        Address::Fixed(_) if is_asking => {
            pipeline.cmd("ASKING").add_command(command.clone());
            (raw.send_packed_commands(&pipeline, 1, 1).await?.pop(), true)
        }
        Address::Fixed(_) => (Some(raw.send_packed_command(command).await?), true),
    };
    match answer.unwrap_or(Value::Nil) {
        Value::ServerError(error) => Err(RedisError::from(error)),
        answer => Ok((answer, is_primary)),
    }
}
