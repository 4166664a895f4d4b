//! One memory store on its own clock, and each server's unreliable link to it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tower_steady::store::*;

use crate::run::now;
use crate::world::{Event, SERVERS, STORE_TIMEOUT, Sabotage, TICK, Trouble, World};

/// The most ticks that an operation takes on a healthy link.
const ROUND_TRIP: u64 = 3;
/// The ticks after which even a server with a slow clock has given up on an operation.
const GIVE_UP: u64 = 2 * (STORE_TIMEOUT.as_millis() / TICK.as_millis()) as u64;

type Message = Box<dyn FnOnce(&Remote) + Send>;

pub struct Remote {
    pub store: MemoryStore,
    world: Arc<World>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tick: u64,
    /// Requests and replies, by the tick of their arrival.
    in_flight: BTreeMap<u64, Vec<Message>>,
    ports: [Port; SERVERS],
    /// The token that last took each key and has not given it up.
    owners: HashMap<Key, u64>,
}

#[derive(Default)]
struct Port {
    trouble: Option<Trouble>,
    crashes: u32,
    /// When a count last went astray, and from when the server must be counting in the store again.
    strayed: u64,
    is_back_at: u64,
}

impl Remote {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        let store = MemoryStore::builder().clock(world.store_clock.clone()).build().unwrap();
        Arc::new(Self { store, world: world.clone(), state: Mutex::default() })
    }

    pub fn link(self: &Arc<Self>, server: usize) -> Link {
        Link { remote: self.clone(), server, crashes: self.state.lock().ports[server].crashes }
    }

    pub fn set_trouble(&self, server: usize, trouble: Option<Trouble>) {
        self.state.lock().ports[server].trouble = trouble;
    }

    /// A real crash runs no destructors, so what the simulated one's would send must not arrive.
    pub fn cut_off(&self, server: usize) {
        self.state.lock().ports[server].crashes += 1;
    }

    pub fn is_counting_for(&self, server: usize) -> bool {
        let state = self.state.lock();
        state.tick >= state.ports[server].is_back_at
    }

    /// Delivers the requests and replies of the next tick.
    pub fn tick(&self) {
        self.state.lock().tick += 1;
        while let Some(messages) = self.take_due() {
            messages.into_iter().for_each(|deliver| deliver(self));
        }
    }

    fn take_due(&self) -> Option<Vec<Message>> {
        let State { tick, in_flight, .. } = &mut *self.state.lock();
        in_flight.remove(tick)
    }

    fn post(&self, ticks: u64, deliver: impl FnOnce(&Self) + Send + 'static) {
        let State { tick, in_flight, .. } = &mut *self.state.lock();
        in_flight.entry(*tick + ticks).or_default().push(Box::new(deliver));
    }

    fn claim(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        let holder = now(self.store.claim(claim))?;
        if holder.is_none() && self.state.lock().owners.insert(claim.key, claim.token).is_some() {
            self.world.note(Event::TakenOver);
        }
        Ok(holder)
    }

    fn update(&self, mut claim: Claim, mut change: Change) -> Result<bool, StoreError> {
        let owner = self.state.lock().owners.get(&claim.key).copied().unwrap_or(claim.token);
        if self.world.has(Sabotage::NoFencing) {
            claim.token = owner;
        }
        if self.world.has(Sabotage::ForgottenCommits) && change == Change::Commit {
            change = Change::Renew;
        }
        let is_done = now(self.store.update(&claim, &change))?;
        match change {
            Change::Release | Change::Abandon if is_done => {
                self.state.lock().owners.remove(&claim.key);
            }
            Change::Commit | Change::Finish(_) if !is_done && owner != claim.token => {
                self.world.note(Event::Fenced);
            }
            _ => {}
        }
        Ok(is_done)
    }
}

/// The store as one server process sees it.
pub struct Link {
    remote: Arc<Remote>,
    server: usize,
    crashes: u32,
}

impl Link {
    /// Also returns whether the answer will come, and in good time.
    fn send<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Remote) -> Result<T, StoreError> + Send + 'static,
    ) -> (StoreFuture<T>, bool) {
        let Remote { world, state, .. } = &*self.remote;
        let trouble = match &state.lock().ports[self.server] {
            port if port.crashes != self.crashes => Some(Trouble::Refuses),
            Port { trouble: None, .. } if world.chance(0.03 * world.roughness) => {
                Some(world.pick(&[Trouble::LosesRequests, Trouble::LosesReplies, Trouble::Lags]))
            }
            port => port.trouble,
        };
        if trouble == Some(Trouble::Refuses) {
            return (StoreFuture::ready(Err(StoreError::new("connection refused"))), false);
        }
        let delay = || match trouble {
            Some(Trouble::Lags) => world.pick(&[0, 1, 2, 4, 8, 20]),
            _ => world.pick(&[0, 0, 0, 1]),
        };
        let (there, back, (reply, answer)) = (1 + delay(), delay(), oneshot::channel());
        if trouble != Some(Trouble::LosesRequests) {
            self.remote.post(there, move |remote| {
                let result = operation(remote);
                if trouble != Some(Trouble::LosesReplies) {
                    remote.post(back, |_| drop(reply.send(result)));
                }
            });
        }
        let answer = async {
            let Ok(result) = answer.await else { return std::future::pending().await };
            result
        };
        let is_timely = matches!(trouble, None | Some(Trouble::Lags)) && there + back <= ROUND_TRIP;
        (StoreFuture::boxed(answer), is_timely)
    }
}

impl Store for Link {
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        let mut charges = charges.to_vec();
        if self.remote.world.has(Sabotage::NoSharedCounts) {
            charges.iter_mut().for_each(|charge| charge.caller.0 ^= self.server as u128);
        }
        let (answer, is_timely) = self.send(move |remote| now(remote.store.charge(&charges)));
        let State { tick, ports, .. } = &mut *self.remote.state.lock();
        let port = &mut ports[self.server];
        if !is_timely {
            (port.strayed, port.is_back_at) = (*tick, u64::MAX);
        } else if *tick > port.strayed + GIVE_UP {
            // One round trip tries the store, and a second tells it what was counted meanwhile.
            port.is_back_at = port.is_back_at.min(*tick + 2 * ROUND_TRIP + 1);
        }
        answer
    }

    fn claim(&self, &claim: &Claim) -> StoreFuture<Option<Record>> {
        self.send(move |remote| remote.claim(&claim)).0
    }

    fn update(&self, &claim: &Claim, change: &Change) -> StoreFuture<bool> {
        let world = &self.remote.world;
        if *change == Change::Renew && world.loses_renewals && world.chance(0.8) {
            return StoreFuture::boxed(std::future::pending());
        }
        let change = change.clone();
        self.send(move |remote| remote.update(claim, change)).0
    }

    fn inspect(&self, &key: &Key) -> StoreFuture<Option<Record>> {
        self.send(move |remote| now(remote.store.inspect(&key))).0
    }

    fn forget(&self, &key: &Key) -> StoreFuture<bool> {
        self.send(move |remote| now(remote.store.forget(&key))).0
    }
}

/// The store as the audit sees it. Like a link, it names callers without the memory store's random key,
/// which would make two runs of one seed differ.
pub struct Direct(pub MemoryStore);

impl Store for Direct {
    fn charge(&self, charges: &[Charge]) -> StoreFuture<Standings> {
        self.0.charge(charges)
    }

    fn claim(&self, claim: &Claim) -> StoreFuture<Option<Record>> {
        self.0.claim(claim)
    }

    fn update(&self, claim: &Claim, change: &Change) -> StoreFuture<bool> {
        self.0.update(claim, change)
    }

    fn inspect(&self, key: &Key) -> StoreFuture<Option<Record>> {
        self.0.inspect(key)
    }

    fn forget(&self, key: &Key) -> StoreFuture<bool> {
        self.0.forget(key)
    }
}
