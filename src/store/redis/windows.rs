//! Rate-limit windows in Redis: the other side of `windows.lua`.

use std::io::Write;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::{Buf, BufMut};
use hashbrown::HashTable;
use smallvec::{SmallVec, smallvec};

use super::servers::Script;
use super::{Keyspace, TAGS, Tag, tag};
use crate::quota::{Action, Algorithm, Standing};
use crate::store::remote::{Batcher, Decide, Job, Verdict, micros, unreadable};
use crate::store::{Charge, Standings, StoreError};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("windows.lua")));

pub(super) type Charges = SmallVec<[Charge; 3]>;

/// A script's keys must share a slot, so a cluster has a lane for each tag. Otherwise there is one.
pub(super) struct Windows(Box<[Arc<Batcher<Lane>>]>);

struct Lane(Arc<Keyspace>, Tag);

#[derive(PartialEq)]
struct Request {
    charges: Charges,
    /// A limit in another slot has refused it already.
    is_refused: bool,
}

impl Windows {
    pub(super) fn new(keyspace: &Arc<Keyspace>, is_cluster: bool) -> Self {
        let tags = (0..=Tag::MAX).take(if is_cluster { TAGS } else { 1 });
        Self(tags.map(|tag| Batcher::new(Lane(keyspace.clone(), tag))).collect())
    }

    fn lane(&self, charge: &Charge) -> usize {
        usize::from(tag(charge.caller)) % self.0.len()
    }

    pub(super) async fn charge(&self, charges: Charges) -> Verdict {
        let Some(lane) = charges.first().map(|charge| self.lane(charge)) else {
            return Ok(Standings::new());
        };
        if charges.iter().any(|charge| self.lane(charge) != lane) {
            return Box::pin(self.charge_apart(&charges)).await;
        }
        self.0[lane].submit(Request { charges, is_refused: false }).await
    }

    /// Charges one slot after another, and takes the earlier ones back if a later one refuses.
    /// Whatever happens between the steps, too much is counted rather than too little.
    async fn charge_apart(&self, charges: &[Charge]) -> Verdict {
        let mut parts: Vec<(usize, Vec<usize>)> = Vec::new();
        for (place, lane) in charges.iter().map(|charge| self.lane(charge)).enumerate() {
            match parts.iter_mut().find(|part| part.0 == lane) {
                Some((_, places)) => places.push(place),
                None => parts.push((lane, vec![place])),
            }
        }
        let (mut standings, mut admitted) = (vec![None; charges.len()], 0);
        for (step, (lane, places)) in parts.iter().enumerate() {
            let (part, mut is_refused) = (places.iter().map(|at| charges[*at]), admitted < step);
            let answers = self.0[*lane].submit(Request { charges: part.collect(), is_refused });
            for (place, standing) in places.iter().zip(answers.await?) {
                is_refused |= !standing.fits && charges[*place].action.demand() > 0;
                standings[*place] = Some(standing);
            }
            admitted += usize::from(!is_refused);
        }
        let mut standings: Standings = standings.into_iter().flatten().collect();
        for (lane, places) in parts.iter().take(admitted % parts.len()) {
            let undo = places.iter().map(|place| {
                let action = match (charges[*place].action, standings[*place].stamp) {
                    (Action::Take(cost) | Action::Shadow(cost), stamp @ 1..) => {
                        Action::Refund { cost, stamp }
                    }
                    // It stays counted, but its wait is that of a refusal.
                    (Action::TakeAlways(cost) | Action::Shadow(cost), _) => Action::Take(cost),
                    _ => Action::Spend(0),
                };
                Charge { action, ..charges[*place] }
            });
            let request = Request { charges: undo.collect(), is_refused: true };
            for (place, after) in places.iter().zip(self.0[*lane].submit(request).await?) {
                let Standing { fits, stamp, .. } = standings[*place];
                let stays = !matches!(charges[*place].action, Action::Take(_) | Action::Shadow(_));
                standings[*place] =
                    Standing { fits, stamp: if stays { stamp } else { 0 }, ..after };
            }
        }
        Ok(standings)
    }
}

/// The places in a batch of requests that the script decides as one.
type Group = SmallVec<[usize; 2]>;

impl Decide for Lane {
    type Request = Request;

    async fn decide(&self, jobs: &[Job<Request>]) -> Result<Vec<Verdict>, StoreError> {
        let Self(keyspace, tag) = self;
        let groups = group(jobs);
        let requests = || groups.iter().map(|group| (&jobs[group[0]].request, group.len()));
        let arguments = |command: &mut redis::Cmd| {
            let (mut key, mut packed) = (Vec::new(), Vec::with_capacity(groups.len() * 34));
            command.arg(requests().map(|(request, _)| request.charges.len()).sum::<usize>());
            for (request, times) in requests() {
                packed.put_u32(request.charges.len() as u32);
                packed.put_u32(if request.is_refused { 0 } else { times as u32 });
                for charge in &request.charges {
                    keyspace.start_key(charge.caller, &mut key);
                    _ = write!(key, "w:{:016x}", charge.window());
                    command.arg(&key[..]);
                    pack(charge, &mut packed);
                }
            }
            command.arg(packed);
        };
        let reply: Vec<u8> = keyspace.servers.run(*tag, &SCRIPT, arguments, &jobs).await?;
        unpack(&reply, jobs, &groups).map_err(StoreError::new)
    }
}

/// Puts equal requests together, if all that they do is take. The script then admits as many as fit
/// in one step, and the standing of each follows from that of the last.
fn group(jobs: &[Job<Request>]) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::with_capacity(jobs.len());
    let mut seen = HashTable::<(u64, usize)>::with_capacity(jobs.len());
    for (place, Job { request, .. }) in jobs.iter().enumerate() {
        if !request.is_refused
            && request.charges.iter().all(|it| matches!(it.action, Action::Take(_)))
        {
            let hash = request.charges.iter().fold(0u64, |hash, charge| {
                hash.rotate_left(5) ^ charge.caller.halves().0 ^ charge.limit
            });
            let equal = seen.find(hash, |(_, group)| jobs[groups[*group][0]].request == *request);
            if let Some((_, group)) = equal {
                groups[*group].push(place);
                continue;
            }
            seen.insert_unique(hash, (hash, groups.len()), |(hash, _)| *hash);
        }
        groups.push(smallvec![place]);
    }
    groups
}

fn pack(Charge { quota, action, .. }: &Charge, packed: &mut Vec<u8>) {
    let (algorithm, span) = match quota.algorithm() {
        Algorithm::Sliding => (0, micros(quota.window()) as f64),
        Algorithm::Fixed => (1, micros(quota.window()) as f64),
        Algorithm::Smooth { .. } => (2, quota.interval() as f64),
    };
    let (action, cost, stamp) = match *action {
        Action::Take(cost) => (0, cost, 0),
        Action::TakeAlways(cost) => (1, cost, 0),
        Action::Shadow(cost) => (2, cost, 0),
        Action::Spend(cost) => (3, cost, 0),
        Action::Refund { cost, stamp } => (4, cost, stamp),
        Action::Reset => (5, 0, 0),
    };
    packed.put_slice(&[algorithm, action]);
    packed.put_u32(cost);
    packed.put_u32(quota.capacity());
    packed.put_f64(span);
    packed.put_f64(stamp as f64);
}

/// A group has one answer for the requests that were admitted, and one for the rest.
fn unpack(
    mut reply: &[u8],
    jobs: &[Job<Request>],
    groups: &[Group],
) -> Result<Vec<Verdict>, bytes::TryGetError> {
    let mut verdicts = vec![Ok(Standings::new()); jobs.len()];
    for group in groups {
        let (charges, mut places) = (&jobs[group[0]].request.charges, &group[..]);
        while !places.is_empty() {
            let (admitted, first) = standing(&mut reply)?;
            let Ok(admitted) = usize::try_from(admitted) else {
                places.iter().for_each(|place| verdicts[*place] = Err(unreadable("window")));
                break;
            };
            let mut last: Standings = smallvec![first];
            for _ in 1..charges.len() {
                last.push(standing(&mut reply)?.1);
            }
            let answered = if admitted == 0 { places.len() } else { admitted.min(places.len()) };
            for (order, place) in places[..answered].iter().enumerate() {
                let later = admitted.saturating_sub(order + 1) as u32;
                let standings = last.iter().zip(charges).map(|(last, charge)| {
                    let taken_later = later.saturating_mul(charge.action.demand());
                    Standing { remaining: last.remaining.saturating_add(taken_later), ..*last }
                });
                verdicts[*place] = Ok(standings.collect());
            }
            places = &places[answered..];
        }
    }
    Ok(verdicts)
}

fn standing(reply: &mut &[u8]) -> Result<(i32, Standing), bytes::TryGetError> {
    let duration = |micros: f64| match micros < 0.0 {
        true => Duration::MAX,
        false => Duration::from_micros(micros as u64),
    };
    let admitted = reply.try_get_i32()?;
    let standing = Standing {
        fits: reply.try_get_u8()? == 1,
        remaining: reply.try_get_u32()?,
        reset: duration(reply.try_get_f64()?),
        wait: duration(reply.try_get_f64()?),
        stamp: reply.try_get_f64()? as u64,
    };
    Ok((admitted, standing))
}
