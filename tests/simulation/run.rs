//! One run: a few seconds of calls and faults, then calm until all is quiet, then an audit.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::FutureExt;
use tower_steady::{IdempotencyLayer, Report};
use turmoil::Sim;

use crate::client::{self, Call};
use crate::link::{Direct, Remote};
use crate::server::{self, Keys};
use crate::world::*;

const ORDERS: usize = 24;
/// Faults begin during this many ticks.
const STORM: u64 = 120;
/// No effect follows this many ticks with no event, since every pause and fault is shorter.
const QUIET: u64 = 70;
/// By this many, every key must be settled too, and an upload that a partition silenced given up.
const PATIENCE: u64 = 800;
const MAX_TICKS: u64 = 2000;

/// The result of a future that waits for nothing.
pub fn now<T>(future: impl Future<Output = T>) -> T {
    future.now_or_never().expect("the memory store answers at once")
}

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> Journal {
    let world = World::new(seed, sabotage);
    let (remote, calls) = (Remote::new(&world), plan(&world));
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .tick_duration(TICK)
        .max_message_latency(millis(world.pick(&[1, 100, 400])))
        .tcp_capacity(1024)
        .enable_random_order()
        .build();
    let servers: [Rc<RefCell<_>>; SERVERS] = Default::default();
    for (id, newest) in servers.iter().cloned().enumerate() {
        let (world, remote) = (world.clone(), remote.clone());
        let serve = move || server::serve(world.clone(), remote.clone(), id, newest.clone());
        sim.host(format!("server{id}"), serve);
    }
    for id in 0..CLIENTS {
        let own: Vec<_> = calls.iter().filter(|call| call.client == id).cloned().collect();
        let world = world.clone();
        sim.host(format!("client{id}"), move || client::make_calls(world.clone(), own.clone()));
    }

    let mut weather = Weather { world: &world, remote: &remote, lasting: Vec::new() };
    let store_tick = TICK.mul_f64(world.rate());
    let (mut seen, mut ended, mut last_event) = (0, 0, 0);
    for tick in 0..MAX_TICKS {
        weather.tick(&mut sim, tick);
        world.store_clock.advance(store_tick);
        remote.tick();
        sim.step().unwrap();
        for entry in &world.journal.lock()[seen..] {
            ended += usize::from(matches!(entry.event, Event::Ended { .. }));
            (seen, last_event) = (seen + 1, tick);
        }
        if ended == calls.len() && tick > STORM.max(last_event + QUIET) {
            let findings = audit(&remote, &calls, &servers);
            if !findings.iter().any(Event::is_restless) || tick > last_event + PATIENCE {
                findings.into_iter().for_each(|event| world.note(event));
                return world.journal.lock().clone();
            }
        }
    }
    panic!("the run never ended");
}

fn audit(remote: &Remote, calls: &[Call], servers: &[Rc<RefCell<Option<Keys>>>]) -> Vec<Event> {
    let keys = IdempotencyLayer::server(server::caller()).store(Direct(remote.store.clone()));
    let keys = keys.build().unwrap();
    let states = calls.iter().filter_map(|Call { order, report, .. }| {
        let state = now(keys.inspect(order.caller, report.key()?.to_str().unwrap()));
        Some(Event::Audited(*order, state.unwrap()))
    });
    let is_busy = |&server: &usize| {
        servers[server].borrow().as_ref().and_then(|keys| keys.drain().now_or_never()).is_none()
    };
    states.chain((0..SERVERS).filter(is_busy).map(Event::Undrained)).collect()
}

fn plan(world: &World) -> Vec<Call> {
    let (mut calls, span) = (Vec::new(), world.pick(&[1000, 4000]));
    for id in 0..ORDERS {
        let route = world.pick(&[Route::Marked, Route::Paid, Route::Keyed]);
        let route = if world.chance(0.5) { route } else { world.pick(&Route::ALL) };
        let order = Order { id, route, caller: world.pick(&["alice", "bob"]) };
        // An impatient user submits some orders twice.
        let is_doubled = route.is_keyed() && world.chance(0.3);
        let start = world.millis(0..span);
        for again in 0..=u32::from(is_doubled) {
            calls.push(Call {
                order,
                client: world.index(CLIENTS),
                start: start + again * world.millis(0..1500),
                own_key: is_doubled.then(|| format!("order-{id}")),
                report: Report::new(),
            });
        }
    }
    calls
}

/// Starts faults at random, and ends each after up to two seconds.
struct Weather<'a> {
    world: &'a World,
    remote: &'a Remote,
    lasting: Vec<(Fault, u64)>,
}

impl Weather<'_> {
    fn tick(&mut self, sim: &mut Sim<'_>, tick: u64) {
        let world = self.world;
        let over: Vec<_> = self.lasting.extract_if(.., |(_, end)| *end == tick).collect();
        over.into_iter().for_each(|(fault, _)| self.end(sim, fault));
        if tick >= STORM || !world.chance(0.15 * world.roughness) {
            return;
        }
        let (client, server) = (world.index(CLIENTS), world.index(SERVERS));
        let trouble = world.pick(&[
            Trouble::Refuses,
            Trouble::LosesRequests,
            Trouble::LosesReplies,
            Trouble::Lags,
        ]);
        let faults = match world.number(0..10) {
            0..2 => vec![Fault::Crash { server }],
            2..4 => vec![Fault::Partition { client, server }],
            4 => vec![Fault::Delay { client, server }],
            5..8 => vec![Fault::Store { server, trouble }],
            8 => (0..SERVERS).map(|server| Fault::Store { server, trouble }).collect(),
            _ => vec![Fault::StoreClockJump],
        };
        let end = tick + world.number(1..40);
        for fault in faults {
            if self.lasting.iter().all(|(other, _)| target(*other) != target(fault)) {
                world.note(Event::Fault(fault));
                self.start(sim, fault);
                self.lasting.push((fault, end));
            }
        }
    }

    fn start(&self, sim: &mut Sim<'_>, fault: Fault) {
        match fault {
            Fault::Crash { server } => {
                self.remote.cut_off(server);
                sim.crash(format!("server{server}"));
            }
            Fault::Partition { client, server } => {
                let (client, server) = names(client, server);
                match self.world.number(0..3) {
                    0 => sim.partition_oneway(client, server),
                    1 => sim.partition_oneway(server, client),
                    _ => sim.partition(client, server),
                }
            }
            Fault::Delay { client, server } => {
                let (client, server) = names(client, server);
                sim.hold(client, server);
            }
            Fault::Store { server, trouble } => self.remote.set_trouble(server, Some(trouble)),
            // Leases lapse under their owners' feet, as if every server had been paused.
            Fault::StoreClockJump => self.world.store_clock.advance(self.world.millis(0..1500)),
            Fault::LostRequest | Fault::LostResponse | Fault::Panic => unreachable!(),
        }
    }

    fn end(&self, sim: &mut Sim<'_>, fault: Fault) {
        match fault {
            Fault::Crash { server } => sim.bounce(format!("server{server}")),
            Fault::Partition { client, server } | Fault::Delay { client, server } => {
                let (client, server) = names(client, server);
                sim.release(client, server);
            }
            Fault::Store { server, .. } => self.remote.set_trouble(server, None),
            _ => {}
        }
    }
}

fn names(client: usize, server: usize) -> (String, String) {
    (format!("client{client}"), format!("server{server}"))
}

/// Equal for two faults that cannot last at the same time.
fn target(fault: Fault) -> Fault {
    match fault {
        Fault::Delay { client, server } => Fault::Partition { client, server },
        Fault::Store { server, .. } => Fault::Store { server, trouble: Trouble::Refuses },
        fault => fault,
    }
}
