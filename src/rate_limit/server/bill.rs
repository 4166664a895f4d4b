//! What one request has paid and what it owes. The difference is settled with the store.

use std::sync::Arc;

use http::response;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::permit::Permit;
use super::tally::{Count, Tally};
use super::{ChargeList, Rule, Server, UNNAMED};
use crate::rate_limit::ledger::Book;
use crate::rate_limit::{Limit, Outage};
use crate::refusal::{Reason, Refusal};
use crate::store::{Action, Charge, Id, Standing, Standings, StoreFuture};
use crate::work::{Replayed, Unfinished};

pub(super) struct Bill {
    pub(super) server: Arc<Server>,
    pub(super) rule: Arc<Rule>,
    /// For settling from a thread that has no runtime.
    runtime: Option<Handle>,
    state: Mutex<State>,
    /// A shutdown waits for what is still owed.
    _unfinished: Option<Unfinished>,
}

struct State {
    /// One for each limit of the rule, and one more for each further caller that the handler names.
    lines: SmallVec<Line, 2>,
    permits: Vec<Permit>,
    /// Nothing is owed unless the request has been sent on its way to the handler.
    is_running: bool,
    /// The last refusal that the handler was given.
    refusal: Option<Refusal>,
}

/// One caller's part of the request in one limit.
struct Line {
    /// The limit's place in the rule.
    place: usize,
    charge: Charge,
    standing: Option<Standing>,
    payments: SmallVec<Payment, 1>,
    cost: Cost,
}

impl Line {
    fn paid(&self) -> u64 {
        self.payments.iter().fold(0, |paid, it| paid.saturating_add(it.units))
    }

    /// The standing without this request's unused reserve. A client that read of an empty quota would
    /// wait for its reset, though the units may be back in a moment.
    fn reported(&self) -> Option<Standing> {
        let mut standing = self.standing?;
        let unused =
            self.cost.recorded.map_or(0, |_| self.paid().saturating_sub(self.cost.total()));
        if unused > 0 {
            standing.used = standing.used.saturating_sub(unused);
            let capacity = self.charge.quota.capacity().saturating_add(standing.granted);
            standing.remaining = capacity.saturating_sub(standing.used);
        }
        Some(standing)
    }
}

#[derive(Clone, Copy, Default)]
struct Cost {
    /// What the request was admitted with.
    first: u64,
    /// What the handler has taken.
    taken: u64,
    /// What the response says. It stands for both of those.
    settled: Option<u64>,
    /// What the handler says was used. It stands for `first`, and comes before the response's word.
    recorded: Option<u64>,
}

impl Cost {
    fn is_from_handler(self) -> bool {
        self.recorded.is_some() || self.taken > 0
    }

    fn total(self) -> u64 {
        match (self.recorded, self.settled) {
            (None, Some(settled)) => settled,
            (recorded, _) => recorded.unwrap_or(self.first).saturating_add(self.taken),
        }
    }
}

struct Payment {
    book: Book,
    /// Zero until the store has answered.
    stamp: u64,
    units: u64,
}

/// Why the handler takes units.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Pay,
    Reserve,
}

/// How far a request has come when it is settled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// The response is there, and settles the lines that its head gives a cost for.
    Response,
    /// The handler pays as it goes. It keeps what it has reserved.
    Midway,
    End,
}

/// Corrections that go to the store together, each with its line.
struct Round {
    /// Where refunds were counted. `None` for what is still to be paid.
    book: Option<Book>,
    lines: SmallVec<usize, 3>,
    charges: ChargeList,
}

impl Bill {
    /// Takes over what `count` holds.
    pub(super) fn new(server: Arc<Server>, rule: Arc<Rule>, count: &Count) -> Arc<Self> {
        let mut state =
            State { lines: SmallVec::new(), permits: Vec::new(), is_running: false, refusal: None };
        for (place, charge) in count.charges.iter().enumerate() {
            let (payments, cost) = Default::default();
            state.lines.push(Line { place, charge: *charge, standing: None, payments, cost });
            if place < rule.upfront {
                // Even if no store could count it yet.
                state.lines[place].cost.first = charge.action.cost();
            }
            if let Some(standing) = count.standings.get(place) {
                state.note(&server, place, *charge, *standing, &count.book);
            }
        }
        let _unfinished = rule.has_price.then(|| server.background.begin());
        let (runtime, state) = (Handle::try_current().ok(), Mutex::new(state));
        Arc::new(Self { server, rule, runtime, state, _unfinished })
    }

    pub(super) fn set_running(&self, is_running: bool) {
        self.state.lock().is_running = is_running;
    }

    /// Gives back everything, even what counts requests: this one was refused after all.
    pub(super) fn cancel(&self) {
        self.state.lock().lines.iter_mut().for_each(|line| line.cost = Cost::default());
    }

    /// The request cost nothing, as the handler never saw it.
    fn waive(&self, spares: impl Fn(&Limit) -> bool) {
        for line in &mut self.state.lock().lines {
            let limit = &self.rule.limits[line.place];
            if limit.has_price() && !spares(limit) {
                line.cost.settled = Some(0);
            }
        }
    }

    /// Notes what `response` says of the costs, by where it came from or by the `settle` closures.
    pub(super) fn read(&self, response: &response::Parts) {
        if response.extensions.get::<Replayed>().is_some() {
            return self.waive(|_| false);
        }
        if response.extensions.get::<Refusal>().is_some_and(|it| it.reason() != Reason::Timeout) {
            return self.waive(|limit| limit.counts_refusals && limit.settle.is_none());
        }
        for (place, limit) in self.rule.limits.iter().enumerate() {
            let Some(cost) = limit.settle.as_ref().and_then(|settle| settle(response)) else {
                continue;
            };
            let mut state = self.state.lock();
            let lines = state.lines.iter_mut().filter(|line| line.place == place);
            // Not a caller who was never named, or whose units were refused.
            let is_counted = |line: &&mut Line| match line.standing {
                Some(standing) => standing.fits || !line.payments.is_empty(),
                None => place < self.rule.upfront || line.cost.taken > 0,
            };
            lines.filter(is_counted).for_each(|line| line.cost.settled = Some(cost));
        }
    }

    pub(super) fn standing(&self, place: usize) -> Option<Standing> {
        self.state.lock().lines[place].standing
    }

    pub(super) fn record(&self, place: usize, units: u64) -> Result<(), Refusal> {
        let line = &mut self.state.lock().lines[place];
        if place >= self.rule.upfront && line.charge.caller == UNNAMED {
            return Err(self
                .server
                .misuse(&self.rule.limits[place].name, "has no caller until `take_for`"));
        }
        line.cost.recorded = Some(line.cost.recorded.unwrap_or(0).saturating_add(units));
        Ok(())
    }

    /// Whether `refusal` is one that the handler was given.
    pub(super) fn gave(&self, refusal: &Refusal) -> bool {
        self.state.lock().refusal.as_ref() == Some(refusal)
    }

    pub(super) fn has_permits(&self) -> bool {
        !self.state.lock().permits.is_empty()
    }

    /// Settles everything and frees the permits. What cannot be done at once runs in the tasks that
    /// are returned.
    pub(super) fn close(self: &Arc<Self>) -> Vec<JoinHandle<()>> {
        let permits = std::mem::take(&mut self.state.lock().permits);
        self.settle(Occasion::End)
            .into_iter()
            .chain(permits.iter().filter_map(Permit::release))
            .collect()
    }

    /// Shows `read` the limits' latest standings.
    pub(super) fn tally<T>(&self, read: impl FnOnce(Tally<'_>) -> T) -> T {
        let state = self.state.lock();
        let known = state.lines[..self.rule.limits.len()].iter();
        let (charges, standings): (ChargeList, Standings) =
            known.map_while(|line| Some((line.charge, line.reported()?))).unzip();
        drop(state);
        read(Tally { limits: &self.rule.limits, charges: &charges, standings: &standings })
    }

    /// Takes `units` more in the limit at `place`, from its usual caller unless one is given.
    pub(super) async fn take(
        &self,
        place: usize,
        caller: Option<Id>,
        units: u64,
        purpose: Purpose,
    ) -> Result<Standing, Refusal> {
        let (limit, server) = (&self.rule.limits[place], &self.server);
        let (at, charge) = self.state.lock().line_for(place, caller);
        let charges = [Charge { action: limit.action(units), ..charge }];
        let answer = server.count(std::slice::from_ref(limit), &charges, None).await;
        let mut state = self.state.lock();
        let outcome = answer.and_then(|(standings, book)| {
            let tally = Tally {
                limits: std::slice::from_ref(limit),
                charges: &charges,
                standings: &standings,
            };
            standings.iter().for_each(|it| state.note(server, at, charges[0], *it, &book));
            let uncounted = Standing { fits: true, ..Standing::default() };
            tally.refusal().map_or(Ok(standings.first().copied().unwrap_or(uncounted)), Err)
        });
        let cost = &mut state.lines[at].cost;
        match (&outcome, purpose) {
            (Ok(standing), Purpose::Pay) if standing.fits => {
                cost.taken = cost.taken.saturating_add(units)
            }
            (Ok(_), Purpose::Pay) => {}
            (Ok(_), Purpose::Reserve) => cost.recorded = cost.recorded.or(Some(0)),
            (Err(refusal), _) => state.refusal = Some(refusal.clone()),
        }
        outcome
    }

    /// Brings the store's counts in line with what is owed. It is done at once, or else in the task
    /// that is returned.
    pub(super) fn settle(self: &Arc<Self>, occasion: Occasion) -> Option<JoinHandle<()>> {
        let rounds = self.state.lock().corrections(&self.rule, occasion);
        if rounds.is_empty() {
            return None;
        }
        let _entered = self.runtime.as_ref().map(Handle::enter);
        let counter = &self.server.counter;
        let mut waiting = Vec::new();
        for round in rounds {
            let started = match &round.book {
                Some(book) => counter.amend(book, &round.charges),
                None => counter.start(&round.charges),
            };
            match started.peek() {
                Some(standings) => self.confirm(&round, standings, Book::Shared),
                None => waiting.push((round, started)),
            }
        }
        let runtime = self.runtime.as_ref().filter(|_| !waiting.is_empty())?;
        Some(runtime.spawn(self.clone().finish(waiting)))
    }

    async fn finish(self: Arc<Self>, rounds: Vec<(Round, StoreFuture<Standings>)>) {
        for (round, started) in rounds {
            let answer = match round.book.clone() {
                Some(book) => started.await.map(|standings| (standings, book)),
                // What was delivered has to be counted somewhere, whatever the limit's policy.
                None => self.server.counter.finish(started, &round.charges, Outage::Local).await,
            };
            if let Ok((standings, book)) = answer {
                self.confirm(&round, &standings, book);
            }
        }
    }

    fn confirm(&self, round: &Round, standings: &[Standing], book: Book) {
        let mut state = self.state.lock();
        for (at, standing) in round.lines.iter().zip(standings) {
            let line = &mut state.lines[*at];
            line.standing = Some(*standing);
            let mut unanswered = line.payments.iter_mut().filter(|it| it.stamp == 0);
            if let (None, Some(payment)) = (&round.book, unanswered.next()) {
                (payment.book, payment.stamp) = (book.clone(), standing.stamp);
            }
        }
    }
}

impl State {
    fn line_for(&mut self, place: usize, caller: Option<Id>) -> (usize, Charge) {
        let usual = self.lines[place].charge;
        let charge = Charge { caller: caller.unwrap_or(usual.caller), ..usual };
        if usual.caller == UNNAMED {
            self.lines[place].charge = charge;
        }
        let is_same = |line: &Line| line.place == place && line.charge.caller == charge.caller;
        let at = self.lines.iter().position(is_same).unwrap_or_else(|| {
            let (payments, cost) = Default::default();
            self.lines.push(Line { place, charge, standing: None, payments, cost });
            self.lines.len() - 1
        });
        (at, charge)
    }

    /// Notes the store's answer to `charge`.
    fn note(
        &mut self,
        server: &Server,
        at: usize,
        charge: Charge,
        standing: Standing,
        book: &Book,
    ) {
        let (line, stamp, units) = (&mut self.lines[at], standing.stamp, charge.action.cost());
        line.standing = Some(standing);
        if stamp == 0 {
            // Only a shadow limit lets a request through that it has not counted.
            line.cost.first =
                if line.payments.is_empty() && !standing.fits { 0 } else { line.cost.first };
        } else if charge.quota.is_in_flight() {
            self.permits.push(Permit::new(
                server.counter.clone(),
                book.clone(),
                charge,
                units,
                stamp,
            ));
        } else if let Some(last) =
            line.payments.last_mut().filter(|it| (&it.book, it.stamp) == (book, stamp))
        {
            last.units = last.units.saturating_add(units);
        } else {
            line.payments.push(Payment { book: book.clone(), stamp, units });
        }
    }

    /// Works out the corrections, and notes them as made, so that none is made twice.
    fn corrections(&mut self, rule: &Rule, occasion: Occasion) -> SmallVec<Round, 1> {
        let mut rounds = SmallVec::<Round, 1>::new();
        for (at, line) in self.lines.iter_mut().enumerate() {
            let limit = &rule.limits[line.place];
            let is_due = occasion != Occasion::Response
                || (line.cost.settled.is_some() && line.cost.recorded.is_none());
            if !is_due || line.charge.quota.is_in_flight() {
                continue;
            }
            let paid = line.paid();
            let owed = match limit.has_price() {
                true if self.is_running || line.cost.is_from_handler() => line.cost.total(),
                true if !limit.counts_refusals => 0,
                // A request that an outage let through uncounted stays so.
                _ => line.cost.total().min(paid),
            };
            let mut correct = |book, action| {
                // A store takes one action for a window at a time.
                let has_room = |round: &Round| round.book == book && !round.lines.contains(&at);
                let round = rounds.iter().position(has_room).unwrap_or_else(|| {
                    rounds.push(Round { book, lines: SmallVec::new(), charges: SmallVec::new() });
                    rounds.len() - 1
                });
                rounds[round].lines.push(at);
                rounds[round].charges.push(Charge { action, ..line.charge });
            };
            if owed > paid {
                correct(None, Action::Spend(owed - paid));
                line.payments.push(Payment { book: Book::Shared, stamp: 0, units: owed - paid });
            }
            let mut excess =
                if occasion == Occasion::Midway { 0 } else { paid.saturating_sub(owed) };
            for payment in line.payments.iter_mut().rev().filter(|it| it.units > 0) {
                let cost @ 1.. = excess.min(payment.units) else { break };
                correct(Some(payment.book.clone()), Action::Refund { cost, stamp: payment.stamp });
                (payment.units, excess) = (payment.units - cost, excess - cost);
            }
        }
        rounds
    }
}

impl Server {
    /// Logs a handler's mistake, and answers its request with 500.
    #[cold]
    pub(super) fn misuse(&self, limit: &str, problem: &str) -> Refusal {
        self.warning.raise(&self.counter.shared.time, format_args!("limit {limit:?} {problem}"));
        Reason::NotMetered.into()
    }
}
