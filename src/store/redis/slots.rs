//! A request whose limits are in several slots of a sharded server, which no one script can reach.
//!
//! One slot is charged after another, and the earlier ones are refunded if a later one refuses or
//! cannot be reached. Where an outcome stays unknown, too much is counted rather than too little.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Keyspace, tag};
use crate::store::batch::{Answer, Batcher, Decision};
use crate::store::ticket::Ticket;
use crate::store::{Action, Charge, Standing, Standings, StoreError, StoreFuture};

/// The steps run in a task, so that a request that is dropped does not stop between two of them.
pub(super) fn charge(batcher: Batcher<Keyspace>, charges: &[Charge]) -> StoreFuture<Standings> {
    let standings = charges.iter().map(|_| Standing::default()).collect();
    let steps = Steps { batcher, charges: charges.to_vec(), standings };
    StoreFuture::queued(|ticket| async move {
        let (reply, answer) = oneshot::channel();
        tokio::spawn(async move {
            let standings = steps.run(ticket, || !reply.is_closed()).await;
            _ = reply.send(standings);
        });
        answer.await.map_err(|_| StoreError::new("the operation was abandoned"))?
    })
}

struct Steps {
    batcher: Batcher<Keyspace>,
    charges: Vec<Charge>,
    standings: Standings,
}

impl Steps {
    async fn run(
        mut self,
        ticket: Arc<Ticket>,
        is_awaited: impl Fn() -> bool,
    ) -> Answer<Standings> {
        // Only the first step can be refused for load, or be withdrawn.
        let (parts, mut ticket, mut admitted) = (self.parts(), Some(ticket), 0);
        for (step, places) in parts.iter().enumerate() {
            let mut is_refused = admitted < step;
            let charges = places.iter().map(|place| self.charges[*place]).collect();
            let ticket = ticket.take().unwrap_or_else(|| Ticket::new().into());
            let standings =
                match self.batcher.decide(Decision { charges, is_refused }, ticket).await {
                    Ok(standings) => standings,
                    Err(error) => {
                        // Told that nothing was counted, the limiter counts it all once the store is back.
                        let is_undone =
                            error.is_unsent() && is_awaited() && self.undo(&parts[..step]).await;
                        return Err(if is_undone { error } else { error.in_part() });
                    }
                };
            for (place, standing) in places.iter().zip(standings) {
                is_refused |= !standing.fits && self.charges[*place].action.demand() > 0;
                self.standings[*place] = standing;
            }
            admitted += usize::from(!is_refused);
        }
        for places in &parts[..admitted % parts.len()] {
            self.refuse(places).await;
        }
        Ok(self.standings)
    }

    /// The places of each slot's charges, in the order of the limits.
    fn parts(&self) -> Vec<Vec<usize>> {
        let (mut parts, slot) =
            (Vec::<Vec<usize>>::new(), |at: usize| tag(self.charges[at].caller));
        for place in 0..self.charges.len() {
            match parts.iter_mut().find(|part| slot(part[0]) == slot(place)) {
                Some(part) => part.push(place),
                None => parts.push(vec![place]),
            }
        }
        parts
    }

    /// Sends what `action` makes of the action and the stamp at each of `places`.
    async fn amend(
        &self,
        places: &[usize],
        action: fn(Action, u64) -> Action,
    ) -> Answer<Standings> {
        let charges = places.iter().map(|place| {
            let charge = self.charges[*place];
            Charge { action: action(charge.action, self.standings[*place].stamp), ..charge }
        });
        let decision = Decision { charges: charges.collect(), is_refused: true };
        self.batcher.decide(decision, Ticket::new().into()).await
    }

    /// Takes back all that `parts` have done. False if that cannot be done.
    async fn undo(&self, parts: &[Vec<usize>]) -> bool {
        use Action::{Check, Refund, Shadow, Spend, Take, TakeAlways};
        let refund = |action, stamp| match action {
            Take(cost) | TakeAlways(cost) | Shadow(cost) | Spend(cost) => Refund { cost, stamp },
            _ => Spend(0),
        };
        let mut actions = parts.iter().flatten().map(|place| self.charges[*place].action);
        let mut is_undone = actions
            .all(|it| matches!(it, Take(_) | TakeAlways(_) | Shadow(_) | Spend(_) | Check(_)));
        for places in parts {
            is_undone = is_undone && self.amend(places, refund).await.is_ok();
        }
        is_undone
    }

    /// Turns a slot's admission into a refusal. The request stays refused if this fails.
    async fn refuse(&mut self, places: &[usize]) {
        let refusal = |action, stamp| match (action, stamp) {
            (Action::Take(cost) | Action::Shadow(cost), 1..) => Action::Refund { cost, stamp },
            // It stays counted, but its wait is that of a refusal.
            (Action::TakeAlways(cost) | Action::Shadow(cost) | Action::Check(cost), _) => {
                Action::Check(cost)
            }
            _ => Action::Spend(0),
        };
        for (place, after) in
            places.iter().zip(self.amend(places, refusal).await.unwrap_or_default())
        {
            let Standing { fits, stamp, .. } = self.standings[*place];
            let stays = !matches!(self.charges[*place].action, Action::Take(_) | Action::Shadow(_));
            self.standings[*place] =
                Standing { fits, stamp: if stays { stamp } else { 0 }, ..after };
        }
    }
}
