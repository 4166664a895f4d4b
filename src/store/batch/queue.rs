//! Which operations go in the next batch, and which are refused. Time is an argument.
//!
//! What a running request needs goes first. New work is taken from each caller in turn, and is
//! refused on arrival if its turn would come too late. A caller who has been refused is kept to a
//! shorter wait until it has nothing waiting. So a flood stands in a short queue, and the rest of
//! the time is left for the bursts of other callers and for a store that stalls.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Answer;
use crate::store::ticket::Ticket;
use crate::store::{Id, StoreError};

/// The batches that a queue has in flight. With two, one is answered while the next is sent.
pub(super) const SENDERS: usize = 2;
/// The most operations in a batch, which bounds how long it keeps the store from other work.
pub(in crate::store) const MAX_BATCH: usize = 128;
/// A batch is closed once its responses add up to this.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// Up to this many go together even if that leaves another sender idle.
const MIN_SPLIT: usize = 16;
/// The most operations that wait, as they do while a store hangs.
const MAX_QUEUED: usize = 1 << 16;
/// How many of the latest batches say how long the next will take.
const TIMED_BATCHES: usize = 15;

/// What a queue needs to know of the things in it.
pub(super) trait Operation: Send + Sync + 'static {
    type Output: Send;

    /// Whose new work this is. `None` if it completes a request that was let in already.
    fn caller(&self) -> Option<Id>;

    /// The size of the response that it moves.
    fn bytes(&self) -> usize {
        0
    }

    /// Names the claim that it belongs to. The operations of one claim are sent one after another,
    /// so that a release does not overtake the claim that it undoes.
    fn attempt(&self) -> Option<u64> {
        None
    }
}

pub(super) type Reply<O> = oneshot::Sender<Answer<<O as Operation>::Output>>;

pub(super) struct Job<O: Operation> {
    pub(super) operation: O,
    pub(super) reply: Reply<O>,
    pub(super) ticket: Arc<Ticket>,
    pub(super) arrived: Instant,
}

/// One caller's new work. It is never empty.
struct Backlog<O: Operation> {
    jobs: VecDeque<Job<O>>,
    was_refused: bool,
}

pub(super) struct Queue<O: Operation> {
    urgent: VecDeque<Job<O>>,
    by_caller: HashMap<Id, Backlog<O>>,
    turns: VecDeque<Id>,
    /// The callers in `by_caller` who have been refused.
    flooders: usize,
    len: usize,
    in_flight: usize,
    attempts_in_flight: HashSet<u64>,
    batch_times: [Duration; TIMED_BATCHES],
    /// Their median. A mean would take one stall for a slow store.
    batch_time: Duration,
}

impl<O: Operation> Queue<O> {
    pub(super) fn new() -> Self {
        Self {
            urgent: VecDeque::new(),
            by_caller: HashMap::new(),
            turns: VecDeque::new(),
            flooders: 0,
            len: 0,
            in_flight: 0,
            attempts_in_flight: HashSet::new(),
            batch_times: [Duration::ZERO; TIMED_BATCHES],
            batch_time: Duration::ZERO,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_sending(&self) -> bool {
        self.in_flight > 0
    }

    pub(super) fn push(&mut self, job: Job<O>) -> Result<(), StoreError> {
        match job.operation.caller() {
            _ if self.len >= MAX_QUEUED => return Err(StoreError::busy()),
            None => self.urgent.push_back(job),
            Some(caller) => self.push_new(caller, job)?,
        }
        self.len += 1;
        Ok(())
    }

    fn push_new(&mut self, caller: Id, job: Job<O>) -> Result<(), StoreError> {
        let expected_wait = |turns: usize| {
            // Each caller gets at most as many turns as this one needs, and a flooder takes them all.
            let waiting = self.len.min(self.urgent.len() + turns.saturating_mul(self.turns.len()));
            let ahead = waiting.max(turns.saturating_mul(self.flooders));
            self.batch_time * (ahead / (MAX_BATCH * SENDERS)) as u32
        };
        // The results that are yet to go ahead of it will make the wait twice as long.
        let eighth = job.ticket.timeout() / 8;
        match self.by_caller.entry(caller) {
            Entry::Vacant(_) if expected_wait(1) > eighth * 2 => return Err(StoreError::busy()),
            Entry::Vacant(vacant) => {
                vacant.insert(Backlog { jobs: [job].into(), was_refused: false });
                self.turns.push_back(caller);
            }
            Entry::Occupied(own) => {
                let Backlog { jobs, was_refused } = own.into_mut();
                if expected_wait(jobs.len() + 1) > eighth * if *was_refused { 1 } else { 3 } {
                    self.flooders += usize::from(!std::mem::replace(was_refused, true));
                    return Err(StoreError::busy());
                }
                jobs.push_back(job);
            }
        }
        Ok(())
    }

    /// Moves the next batch into `operations` and `replies`, to be [`finish`](Self::finish)ed.
    pub(super) fn take(
        &mut self,
        operations: &mut Vec<O>,
        replies: &mut Vec<Reply<O>>,
        now: Instant,
    ) {
        // With the work split evenly, the store does one batch while this process does the other.
        let even = (self.len + self.in_flight).div_ceil(SENDERS);
        let (room, mut bytes, mut held) = (even.clamp(MIN_SPLIT, MAX_BATCH), 0, Vec::new());
        while operations.len() < room
            && bytes < MAX_BATCH_BYTES
            && let Some(job) = self.pop()
        {
            let attempt = job.operation.attempt();
            if job.reply.is_closed() {
                continue;
            } else if attempt.is_some_and(|it| self.attempts_in_flight.contains(&it)) {
                held.push(job);
            } else if self.is_too_late(&job, now) {
                _ = job.reply.send(Err(StoreError::busy()));
            } else if job.ticket.send() {
                self.attempts_in_flight.extend(attempt);
                bytes += job.operation.bytes();
                operations.push(job.operation);
                replies.push(job.reply);
            }
        }
        self.in_flight += operations.len();
        self.len += held.len();
        held.into_iter().rev().for_each(|job| self.urgent.push_front(job));
    }

    /// New work whose answer may come after its timeout would leave its outcome in doubt.
    fn is_too_late(&self, job: &Job<O>, now: Instant) -> bool {
        let (waited, timeout) = (now - job.arrived, job.ticket.timeout());
        job.operation.caller().is_some()
            && waited > timeout / 2
            && waited + self.batch_time * 4 > timeout
    }

    fn pop(&mut self) -> Option<Job<O>> {
        let job = self.urgent.pop_front().or_else(|| {
            let Entry::Occupied(mut own) = self.by_caller.entry(self.turns.pop_front()?) else {
                return None;
            };
            let job = own.get_mut().jobs.pop_front();
            if own.get().jobs.is_empty() {
                self.flooders -= usize::from(own.remove().was_refused);
            } else {
                self.turns.push_back(*own.key());
            }
            job
        })?;
        self.len -= 1;
        Some(job)
    }

    /// Notes that a batch is over, and how long it `took` if it succeeded.
    pub(super) fn finish(&mut self, operations: &[O], took: Option<Duration>) {
        self.in_flight -= operations.len();
        for attempt in operations.iter().filter_map(O::attempt) {
            self.attempts_in_flight.remove(&attempt);
        }
        if let Some(took) = took {
            self.batch_times.rotate_right(1);
            self.batch_times[0] = took;
            self.batch_time = *self.batch_times.clone().select_nth_unstable(TIMED_BATCHES / 2).1;
        }
    }

    pub(super) fn fail_all(&mut self, error: &StoreError) {
        while let Some(job) = self.pop() {
            _ = job.reply.send(Err(error.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A caller (0 for urgent work), and the claim that it belongs to.
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Work(u128, Option<u64>);

    impl Operation for Work {
        type Output = ();

        fn caller(&self) -> Option<Id> {
            (self.0 > 0).then_some(Id(self.0))
        }

        fn attempt(&self) -> Option<u64> {
            self.1
        }
    }

    struct Rig {
        queue: Queue<Work>,
        now: Instant,
        waiters: Vec<(oneshot::Receiver<Answer<()>>, Arc<Ticket>)>,
    }

    impl Rig {
        /// A queue that has seen its batches take 10 ms.
        fn new() -> Self {
            let mut queue = Queue::new();
            (0..100).for_each(|_| queue.finish(&[], Some(Duration::from_millis(10))));
            Self { queue, now: Instant::now(), waiters: Vec::new() }
        }

        fn push(&mut self, operation: Work) -> bool {
            let ((reply, answer), ticket) = (oneshot::channel(), Arc::new(Ticket::new()));
            ticket.set_timeout(Duration::from_secs(1));
            self.waiters.push((answer, ticket.clone()));
            self.queue.push(Job { operation, reply, ticket, arrived: self.now }).is_ok()
        }

        fn take(&mut self) -> Vec<Work> {
            let mut batch = Vec::new();
            self.queue.take(&mut batch, &mut Vec::new(), self.now);
            batch
        }
    }

    #[test]
    fn running_requests_go_first_and_then_callers_in_turn() {
        let mut rig = Rig::new();
        assert!([1, 1, 1, 2, 0, 2, 3, 0].into_iter().all(|caller| rig.push(Work(caller, None))));
        assert_eq!(Vec::from_iter(rig.take().iter().map(|it| it.0)), [0, 0, 1, 2, 3, 1, 2, 1]);
        assert!(rig.queue.len() == 0 && rig.queue.by_caller.is_empty());
    }

    #[test]
    fn a_flood_is_refused_on_arrival_and_others_still_get_in() {
        let mut rig = Rig::new();
        let admitted = (0..10_000).filter(|_| rig.push(Work(1, None))).count();
        // Three eighths of a second are 37 rounds of two batches, after the round that goes at once.
        assert_eq!(admitted, 38 * 2 * MAX_BATCH);
        assert!(rig.push(Work(2, None)) && rig.push(Work(0, None)));
        assert_eq!(rig.take()[..3], [Work(0, None), Work(1, None), Work(2, None)]);
    }

    /// A hundred callers ask for twice what the store can do, and one more for three quarters of
    /// an even part. Another joins the flood late. A batch takes 30 ms, and every four seconds the store stalls for 400 ms.
    #[test]
    fn a_caller_within_its_turn_is_served_throughout_a_flood_and_its_stalls() {
        const MODEST: Work = Work(101, None);
        let (mut rig, mut senders) = (Rig::new(), [(0, Vec::new()), (0, Vec::new())]);
        let (mut modest_since, mut served, mut asked, mut first_wave) = (VecDeque::new(), 0, 0, 0);
        for ms in 0..20_000 {
            rig.now += Duration::from_millis(1);
            for (sent, batch) in &mut senders {
                if ms < *sent + 30 || ms % 4000 >= 3600 {
                    continue;
                }
                rig.queue.finish(batch, Some(Duration::from_millis(ms - *sent)));
                for claim in batch.iter().filter(|it| it.caller().is_some()) {
                    assert!(rig.push(Work(0, None)));
                    assert!(*claim != MODEST || ms - modest_since.pop_front().unwrap() < 600);
                    served += 1;
                }
                (*sent, *batch) = (ms, rig.take());
            }
            for _ in 0..8 {
                rig.push(Work(asked % 100 + 1, None));
                asked += 1;
            }
            if ms < 1500 {
                first_wave = rig.waiters.len();
            } else if ms > 4500 {
                rig.push(Work(102, None));
            }
            if ms % 35 == 0 {
                assert!(rig.push(MODEST), "refused after {ms} ms");
                modest_since.push_back(ms);
            }
        }
        // Half of each of two batches is new work, for the 18 s in which the store runs.
        assert!(served * 100 > MAX_BATCH * 18_000 / 30 * 98, "{served}");
        // Once the first wave has told the flooders apart, all are refused on arrival.
        let is_late = |(answer, _): &mut (oneshot::Receiver<_>, _)| answer.try_recv().is_ok();
        assert!(!rig.waiters[first_wave..].iter_mut().any(is_late));
        assert!(rig.queue.len() < 6 * 2 * MAX_BATCH, "{} wait", rig.queue.len());
    }

    #[test]
    fn what_is_given_up_withdrawn_or_too_late_is_never_sent() {
        let mut rig = Rig::new();
        assert!([1, 2, 3, 0].into_iter().all(|caller| rig.push(Work(caller, None))));
        rig.now += Duration::from_millis(980);
        rig.waiters[0].0.close();
        assert!(rig.waiters[1].1.withdraw());
        assert_eq!(rig.take(), [Work(0, None)]);
        assert!(rig.waiters[2].0.try_recv().unwrap().unwrap_err().is_unsent());
        assert!(!rig.waiters[3].1.withdraw());
    }

    #[test]
    fn a_release_waits_for_the_claim_that_it_undoes() {
        let mut rig = Rig::new();
        rig.push(Work(1, Some(7)));
        let claim = rig.take();
        rig.push(Work(0, Some(7)));
        rig.push(Work(0, Some(8)));
        assert_eq!((rig.take(), rig.take()), (vec![Work(0, Some(8))], vec![]));
        rig.queue.finish(&claim, None);
        assert_eq!(rig.take(), [Work(0, Some(7))]);
    }

    #[test]
    fn the_queue_is_bounded_while_a_store_hangs() {
        let mut rig = Rig::new();
        assert_eq!((0..=MAX_QUEUED).filter(|_| rig.push(Work(0, None))).count(), MAX_QUEUED);
    }
}
