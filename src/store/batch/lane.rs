//! The tasks that send one queue's batches.
//!
//! A batch runs in a task, so that a waiter who leaves cannot cut it off halfway. Whatever arrives
//! while the senders are busy goes in the next batch; nothing waits for a timer.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::queue::{Job, Operation, Queue, SENDERS};
use super::{Answer, Answers, Backend, Placement};
use crate::store::StoreError;
use crate::store::ticket::Ticket;

/// An operation that a backend takes in batches.
pub(super) trait Sendable: Operation + Sized {
    fn send<B: Backend>(
        backend: &B,
        connection: B::Connection,
        batch: &[Self],
    ) -> impl Future<Output = Answers<Self::Output>> + Send;
}

pub(super) struct Lane<B, O: Operation> {
    pub(super) backend: Arc<B>,
    route: Placement,
    state: Mutex<State<O>>,
    /// Held from handing out a batch's answers until those who waited for them have run.
    answering: tokio::sync::Mutex<()>,
}

struct State<O: Operation> {
    queue: Queue<O>,
    senders: usize,
}

impl<B: Backend, O: Sendable> Lane<B, O> {
    pub(super) fn new(backend: &Arc<B>, route: Placement) -> Arc<Self> {
        let state = Mutex::new(State { queue: Queue::new(), senders: 0 });
        Arc::new(Self { backend: backend.clone(), route, state, answering: Default::default() })
    }

    pub(super) async fn submit(
        self: &Arc<Self>,
        operation: O,
        ticket: Arc<Ticket>,
    ) -> Answer<O::Output> {
        let (reply, answer) = oneshot::channel();
        if self.enqueue(Job { operation, reply, ticket, arrived: Instant::now() })? {
            tokio::spawn(Sender { lane: self.clone(), batch: Vec::new(), has_place: true }.run());
        }
        answer.await.map_err(|_| StoreError::new("the operation was abandoned"))?
    }

    /// Returns whether another sender must start.
    fn enqueue(&self, job: Job<O>) -> Result<bool, StoreError> {
        let State { queue, senders } = &mut *self.state.lock();
        queue.push(job)?;
        let starts = *senders < SENDERS;
        *senders += usize::from(starts);
        Ok(starts)
    }
}

/// Sends batches until none is left. Dropped early, with its runtime, it still gives up its place.
struct Sender<B, O: Operation> {
    lane: Arc<Lane<B, O>>,
    batch: Vec<O>,
    has_place: bool,
}

impl<B: Backend, O: Sendable> Sender<B, O> {
    async fn run(mut self) {
        let (lane, mut replies) = (self.lane.clone(), Vec::new());
        while self.goes_on(|queue, _| queue.len() > 0) {
            // On SQLite, much of a batch's time is the wait for the other sender's connection.
            let started = Instant::now();
            // Operations stay in the queue meanwhile, where they can still be withdrawn.
            let connection = lane.backend.connect(lane.route).await;
            let has_batch = self.goes_on(|queue, batch| {
                match &connection {
                    Ok(_) => queue.take(batch, &mut replies, Instant::now()),
                    // Another sender has a connection, and will take them.
                    Err(_) if queue.is_sending() => {}
                    Err(error) => queue.fail_all(error),
                }
                !batch.is_empty()
            });
            let (true, Ok(connection)) = (has_batch, connection) else { return };
            let answers = O::send(&*lane.backend, connection, &self.batch).await;
            let took = answers.is_ok().then(|| started.elapsed());
            // Batches that are answered together would be sent together again, and the store and this
            // process would take turns to be idle. So the next one goes before the other's answers.
            let _answering = lane.answering.lock().await;
            let is_backed_up = {
                let queue = &mut lane.state.lock().queue;
                queue.finish(&self.batch, took);
                queue.len() >= replies.len()
            };
            self.batch.clear();
            let replies = replies.drain(..);
            match answers {
                Ok(answers) => replies.zip(answers).for_each(|(reply, it)| _ = reply.send(it)),
                Err(error) => replies.for_each(|reply| _ = reply.send(Err(error.clone()))),
            }
            if !is_backed_up {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Stops under the queue's lock, so that no operation is left without a sender.
    fn goes_on(&mut self, has_work: impl FnOnce(&mut Queue<O>, &mut Vec<O>) -> bool) -> bool {
        let State { queue, senders } = &mut *self.lane.state.lock();
        self.has_place = has_work(queue, &mut self.batch);
        *senders -= usize::from(!self.has_place);
        self.has_place
    }
}

impl<B, O: Operation> Drop for Sender<B, O> {
    fn drop(&mut self) {
        if self.has_place {
            let State { queue, senders } = &mut *self.lane.state.lock();
            queue.finish(&self.batch, None);
            *senders -= 1;
        }
    }
}
