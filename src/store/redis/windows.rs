//! Rate-limit windows in Redis: the other side of `windows.lua`.

use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::{Buf, BufMut};
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::servers::{Script, Target};
use super::{Keyspace, Tag};
use crate::clock::Time;
use crate::quota::{Action, Algorithm, Quota, Standing};
use crate::store::batch::{Answer, Answers, Decision, Traffic};
use crate::store::record::micros;
use crate::store::{Charge, Standings, StoreError};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("windows.lua")));

/// The places in a batch of requests that the script decides as one.
type Group = SmallVec<usize, 2>;

/// What the script answers in place of the number of requests that it admitted.
const DAMAGED: i32 = -1;
const OTHER_PERIOD: i32 = -2;
/// All fitted in their one sliding limit, and only the units used and the reset follow.
const ALL_TAKEN: i32 = -3;

/// How often a request is sent while the script's clock is in another calendar period.
const PERIOD_GUESSES: usize = 3;

/// All of `batch` must be for the server and the slot of `tag`.
pub(super) async fn decide(
    keyspace: &Keyspace,
    tag: Tag,
    batch: &[&Decision],
) -> Answers<Standings> {
    let (mut groups, mut verdicts) =
        (group(batch), Vec::from_iter(batch.iter().map(|_| Ok(Standings::new()))));
    // The script knows no time zones. It is sent the period that our clock is in, and if its
    // own is in another, it counts nothing and tells us its time.
    let mut now = micros(Time::default().unix());
    for _ in 0..PERIOD_GUESSES {
        let requests = || groups.iter().map(|group| (batch[group[0]], group.len()));
        let arguments = |command: &mut redis::Cmd| {
            let (mut key, mut packed) = (Vec::new(), Vec::with_capacity(groups.len() * 58));
            command.arg(requests().map(|(request, _)| request.charges.len()).sum::<usize>());
            for (request, times) in requests() {
                packed.put_u32_le(request.charges.len() as u32);
                packed.put_u32_le(if request.is_refused { 0 } else { times as u32 });
                for charge in &request.charges {
                    keyspace.start_key(charge.caller, &mut key);
                    _ = write!(key, "w:{:016x}", charge.window());
                    command.arg(&key[..]);
                    pack(charge, now, &mut packed);
                }
            }
            command.arg(packed);
        };
        let target = Target { tag, traffic: Traffic::Limits, bytes: 0 };
        let reply = keyspace.servers.run(target, &SCRIPT, arguments).await?;
        let reply: Vec<u8> = redis::from_redis_value(reply).map_err(StoreError::new)?;
        let (mut reply, mut undecided) = (&reply[..], Vec::new());
        now = number(&mut reply).map_err(StoreError::new)?;
        for group in groups {
            let charges = &batch[group[0]].charges;
            let unpacked = unpack(&mut reply, charges, &group, now, &mut verdicts);
            if !unpacked.map_err(StoreError::new)? {
                undecided.push(group);
            }
        }
        groups = undecided;
        if groups.is_empty() {
            return Ok(verdicts);
        }
    }
    Err(StoreError::new("the server's clock keeps jumping"))
}

/// Puts equal requests together, if all that they do is take. The script then admits as many as fit
/// in one step, and the standing of each follows from that of the last.
fn group(batch: &[&Decision]) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::with_capacity(batch.len());
    let mut seen = HashTable::<(u64, usize)>::with_capacity(batch.len());
    for (place, request) in batch.iter().enumerate() {
        if !request.is_refused
            && request.charges.iter().all(|it| {
                matches!(it.action, Action::Take(_))
                    && !matches!(it.quota.algorithm(), Algorithm::Lockout { .. })
            })
        {
            let hash = request.charges.iter().fold(0u64, |hash, charge| {
                hash.rotate_left(5) ^ charge.caller.halves().0 ^ charge.limit
            });
            let equal = seen.find(hash, |(_, group)| batch[groups[*group][0]] == *request);
            if let Some((_, group)) = equal {
                groups[*group].push(place);
                continue;
            }
            seen.insert_unique(hash, (hash, groups.len()), |(hash, _)| *hash);
        }
        groups.push(SmallVec::from([place]));
    }
    groups
}

fn pack(Charge { quota, action, .. }: &Charge, now: u64, packed: &mut Vec<u8>) {
    let window = quota.interval().unwrap_or(micros(quota.window()));
    let bounds = match quota.algorithm() {
        Algorithm::Calendar(period) => period.around(now),
        Algorithm::Lockout { first, longest } => micros(first)..micros(longest),
        _ => 0..0,
    };
    let (action, cost, stamp) = match *action {
        Action::Take(cost) => (0, cost, 0),
        Action::TakeAlways(cost) => (1, cost, 0),
        Action::Check(cost) => (2, cost, 0),
        Action::Shadow(cost) => (3, cost, 0),
        Action::Spend(cost) => (4, cost, 0),
        Action::Refund { cost, stamp } => (5, cost, stamp),
        Action::Renew { cost, stamp } => (6, cost, stamp),
        Action::Forgive(cost) => (7, cost, 0),
        Action::Grant(cost) => (8, cost, 0),
        Action::Reset => (9, 0, 0),
    };
    packed.put_slice(&[quota.family() as u8, action]);
    for number in [cost, quota.capacity(), window, stamp, bounds.start, bounds.end] {
        packed.put_f64_le(number as f64);
    }
}

/// Reads the answers for one group: one for the requests that were admitted, and one for the rest.
/// Returns false if the group has to be sent again, for the period of the script's time `now`.
fn unpack(
    reply: &mut &[u8],
    charges: &[Charge],
    mut places: &[usize],
    now: u64,
    verdicts: &mut [Answer<Standings>],
) -> Result<bool, bytes::TryGetError> {
    while !places.is_empty() {
        let (admitted, first) = match reply.try_get_i32_le()? {
            OTHER_PERIOD => return Ok(false),
            DAMAGED => {
                places
                    .iter()
                    .for_each(|place| verdicts[*place] = Err(StoreError::damaged("window")));
                break;
            }
            ALL_TAKEN => (places.len(), short_standing(reply, &charges[0].quota, now)?),
            admitted => (admitted.unsigned_abs() as usize, standing(reply)?),
        };
        let mut last: Standings = SmallVec::from([first]);
        for _ in 1..charges.len() {
            reply.try_get_i32_le()?;
            last.push(standing(reply)?);
        }
        let answered = if admitted == 0 { places.len() } else { admitted.min(places.len()) };
        for (order, place) in places[..answered].iter().enumerate() {
            let later = admitted.saturating_sub(order + 1) as u64;
            let standings = last.iter().zip(charges).map(|(last, charge)| {
                let taken_later = later.saturating_mul(charge.action.demand());
                Standing {
                    remaining: last.remaining.saturating_add(taken_later),
                    used: last.used.saturating_sub(taken_later),
                    ..*last
                }
            });
            verdicts[*place] = Ok(standings.collect());
        }
        places = &places[answered..];
    }
    Ok(true)
}

fn number(reply: &mut &[u8]) -> Result<u64, bytes::TryGetError> {
    Ok(reply.try_get_f64_le()? as u64)
}

/// A negative time stands for never.
fn duration(reply: &mut &[u8]) -> Result<Duration, bytes::TryGetError> {
    let micros = reply.try_get_f64_le()?;
    Ok(if micros < 0.0 { Duration::MAX } else { Duration::from_micros(micros as u64) })
}

fn standing(reply: &mut &[u8]) -> Result<Standing, bytes::TryGetError> {
    Ok(Standing {
        fits: reply.try_get_u8()? == 1,
        used: number(reply)?,
        granted: number(reply)?,
        remaining: number(reply)?,
        reset: duration(reply)?,
        refill: duration(reply)?,
        wait: duration(reply)?,
        stamp: number(reply)?,
    })
}

fn short_standing(
    reply: &mut &[u8],
    quota: &Quota,
    now: u64,
) -> Result<Standing, bytes::TryGetError> {
    let (used, reset, refill) = (number(reply)?, duration(reply)?, quota.window());
    let (remaining, stamp) = (quota.capacity().saturating_sub(used), now + micros(refill));
    Ok(Standing { fits: true, remaining, used, reset, refill, stamp, ..Standing::default() })
}
