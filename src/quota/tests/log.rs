//! The packed log against a plain list.

use crate::quota::log::{Hit, Log};

#[test]
fn refunds_from_anywhere_leave_the_other_hits_as_they_were() {
    for seed in 0..200 {
        let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), 1);
        let (mut log, mut list) = (Log::Empty, Vec::<Hit>::new());
        for _ in 0..200 {
            now += 1 << rng.u32(..16);
            let units = *rng.choice(&[1, 1, 2, 300]).unwrap();
            if rng.u8(..3) > 0 || list.is_empty() {
                list.push(Hit { leaves: now + 200_000, units });
                log.push(Hit { leaves: now + 200_000, units });
            } else {
                let hit = rng.choice(&mut list).unwrap();
                hit.units = hit.units.saturating_sub(units);
                log.refund(units, hit.leaves);
            }
            list.retain(|hit| hit.leaves > now && hit.units > 0);
            let mut stored = Vec::new();
            log.write(&mut stored);
            for log in [&mut Log::read(&stored).unwrap(), &mut log] {
                log.expire(now);
                assert_eq!(Vec::from_iter(log.hits()), list, "seed {seed}");
                assert_eq!(log.len(), list.len());
                assert_eq!(log.used(), list.iter().map(|hit| hit.units).sum::<u64>());
            }
        }
    }
}
