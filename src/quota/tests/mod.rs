//! Each algorithm against a naive model, on seeded traffic.

mod calendar;
mod lockouts;
mod log;

use super::*;

fn take(window: &mut Window, quota: &Quota, cost: u64, now: u64) -> Standing {
    window.apply(quota, Action::Take(cost), true, now)
}

/// What is left at `now`, worked out from every admitted `(time, cost)` since the start.
fn naive_remaining(quota: &Quota, admitted: &[(u64, u64)], now: u64) -> u64 {
    let since = |start: u64| {
        admitted.iter().filter(|(at, _)| *at >= start).map(|(_, cost)| cost).sum::<u64>()
    };
    match quota.algorithm() {
        Algorithm::Sliding => quota.units - since((now + 1).saturating_sub(quota.window)),
        Algorithm::Fixed => {
            let opened = admitted
                .iter()
                .fold(0, |opened, (at, _)| if *at >= opened + quota.window { *at } else { opened });
            quota.units - if now < opened + quota.window { since(opened) } else { 0 }
        }
        Algorithm::Smooth { burst } => {
            let (interval, full) = (quota.interval().unwrap(), quota.interval().unwrap() * burst);
            let (mut bucket, mut last) = (full, 0);
            for (at, cost) in admitted.iter().chain([&(now, 0)]) {
                bucket = full.min(bucket + (at - last) * 1000) - cost * interval;
                last = *at;
            }
            bucket / interval
        }
        _ => unreachable!(),
    }
}

#[test]
fn every_algorithm_agrees_with_its_model() {
    for seed in 0..600 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let base = Quota::new(rng.u64(1..30), Duration::from_millis(rng.u64(1..90_000)));
        let quota = [base, base.fixed(), base.smooth(rng.u64(1..30))][seed as usize % 3];
        let (mut window, mut admitted, mut now) = (Window::default(), Vec::new(), 1000 * SECOND);
        for _ in 0..120 {
            now += [0, 1, rng.u64(..=quota.window / 10), rng.u64(..=quota.window), quota.window]
                [rng.usize(..5).min(rng.usize(..5))];
            let cost = if rng.u8(..4) == 0 { rng.u64(1..=quota.capacity() + 1) } else { 1 };
            let before = naive_remaining(&quota, &admitted, now);
            assert_eq!(
                window.admits(&quota, Action::Take(cost), now),
                cost <= before,
                "seed {seed}"
            );
            let standing = take(&mut window, &quota, cost, now);
            assert_eq!(standing.fits, cost <= before, "seed {seed}");
            if standing.fits {
                admitted.push((now, cost));
            } else if cost > quota.capacity() {
                assert_eq!(standing.wait, Duration::MAX, "seed {seed}");
            } else {
                let then = now + standing.wait.as_micros() as u64;
                assert!(
                    take(&mut window.clone(), &quota, cost, then).fits,
                    "seed {seed}: the wait is too short"
                );
                assert!(
                    !take(&mut window.clone(), &quota, cost, then - 1).fits,
                    "seed {seed}: the wait is too long"
                );
            }
            assert_eq!(standing.remaining, naive_remaining(&quota, &admitted, now), "seed {seed}");
            if standing.remaining < quota.capacity() {
                let reset = now + standing.reset.as_micros() as u64;
                assert!(
                    naive_remaining(&quota, &admitted, reset) > standing.remaining,
                    "seed {seed}"
                );
                assert_eq!(
                    naive_remaining(&quota, &admitted, reset - 1),
                    standing.remaining,
                    "seed {seed}"
                );
                assert_eq!(
                    naive_remaining(&quota, &admitted, window.expires()),
                    quota.capacity(),
                    "seed {seed}"
                );
            }
            window = Window::from_bytes(&window.to_bytes()).unwrap();
        }
    }
}

#[test]
fn the_wait_holds_when_refusals_count() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let base = Quota::per_minute(rng.u64(1..10));
        let quota = [base, base.fixed(), base.smooth(3)][seed as usize % 3];
        let (mut window, mut now) = (Window::default(), SECOND);
        for _ in 0..60 {
            now += rng.u64(..8 * SECOND);
            let others_admit = rng.bool();
            let standing = window.apply(&quota, Action::TakeAlways(1), others_admit, now);
            if !(standing.fits && others_admit) {
                assert!(
                    take(&mut window.clone(), &quota, 1, now + standing.wait.as_micros() as u64)
                        .fits,
                    "seed {seed}"
                );
            }
        }
    }
}

#[test]
fn a_million_a_day_stays_small_and_never_admits_too_many() {
    let quota = Quota::per_day(1_000_000);
    let (mut window, mut admitted) = (Window::default(), std::collections::VecDeque::new());
    let mut total = 0;
    for step in 0..300_000 {
        let now = SECOND + step * 720_000;
        if take(&mut window, &quota, 10, now).fits {
            admitted.push_back(now);
            total += 10;
        }
        while admitted.pop_front_if(|at| *at + quota.window <= now).is_some() {}
        assert!(admitted.len() <= 100_000);
        assert!(window.heap_size() <= 16 * 1024);
    }
    assert!(total >= 2_590_000, "{total} admitted in two and a half days");
}

#[test]
fn a_refund_never_crosses_into_the_next_window() {
    let base = Quota::per_minute(10);
    for quota in [base, base.fixed(), base.smooth(10)] {
        let mut window = Window::default();
        let refund = |standing: Standing| Action::Refund { cost: 4, stamp: standing.stamp };
        let early = take(&mut window, &quota, 4, SECOND);
        let late = take(&mut window, &quota, 10, 62 * SECOND);
        assert_eq!(window.apply(&quota, refund(early), true, 62 * SECOND).remaining, 0);
        assert_eq!(window.apply(&quota, refund(late), true, 62 * SECOND).remaining, 4);
    }
}

#[test]
fn a_clock_that_steps_back_refills_nothing() {
    let base = Quota::per_minute(10);
    for quota in [base, base.fixed(), base.smooth(10)] {
        let mut window = Window::default();
        take(&mut window, &quota, 5, 500 * SECOND);
        take(&mut window, &quota, 5, 501 * SECOND);
        assert!(!take(&mut window, &quota, 1, 400 * SECOND).fits);
        assert!(!take(&mut window, &quota, 1, 401 * SECOND).fits);
    }
}

#[test]
fn a_changed_quota_keeps_the_count() {
    let shapes: [fn(u64) -> Quota; 3] =
        [Quota::per_minute, |n| Quota::per_minute(n).fixed(), |n| Quota::per_minute(n).smooth(n)];
    for shape in shapes {
        let mut window = Window::default();
        take(&mut window, &shape(10), 8, SECOND);
        let lowered = take(&mut window, &shape(5), 1, SECOND);
        assert_eq!((lowered.fits, lowered.remaining), (false, 0));
        assert_eq!(window.apply(&shape(20), Action::Spend(0), true, SECOND).remaining, 12);
    }
}

#[test]
fn without_room_units_leave_late_and_no_memory_is_taken() {
    let (quota, mut window) = (Quota::per_minute(3), Window::default());
    for second in 1..=3 {
        assert!(window.apply_within(&quota, Action::Take(1), true, second * SECOND, false).fits);
    }
    assert_eq!((window.heap_size(), window.expires()), (0, 63 * SECOND));
}

#[test]
fn a_window_in_memory_decides_like_one_that_is_stored() {
    for seed in 0..600 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let window = Duration::from_secs(*rng.choice(&[1, 60, 86_400]).unwrap());
        let quota = Quota::new(rng.u64(1..8), window);
        let (mut kept, mut stored) = (Window::default(), Window::default());
        let (mut stamps, mut now) = (vec![0], 1000 * SECOND);
        for _ in 0..40 {
            now += [0, rng.u64(..=quota.window / 20), rng.u64(..=quota.window)][rng.usize(..5) % 3];
            let action = match rng.u8(..8) {
                0 => Action::Refund { cost: rng.u64(..3), stamp: *rng.choice(&stamps).unwrap() },
                1 => Action::Take(2),
                _ => Action::Take(1),
            };
            let quota = if rng.u8(..30) == 0 { Quota::new(quota.units, window / 3) } else { quota };
            let standing = kept.apply(&quota, action, true, now);
            assert_eq!(standing, stored.apply(&quota, action, true, now), "seed {seed}");
            assert_eq!(kept.expires(), stored.expires(), "seed {seed}");
            stamps.push(standing.stamp);
            stored = Window::from_bytes(&stored.to_bytes()).unwrap();
        }
    }
}

#[test]
fn six_hundred_requests_take_under_three_kibibytes_and_change_few_stored_bytes() {
    assert_eq!(size_of::<Window>(), 24);
    for quota in [Quota::per_second(600), Quota::per_minute(600), Quota::per_hour(600)] {
        let (mut kept, mut stored) = (Window::default(), Window::default().to_bytes());
        let mut changed = 0;
        for now in (1..=3000).map(|step| step * quota.window.div_ceil(600)) {
            assert!(take(&mut kept, &quota, 1, now).fits);
            assert!(kept.heap_size() <= 3000, "{}", kept.heap_size());
            let mut window = Window::from_bytes(&stored).unwrap();
            take(&mut window, &quota, 1, now);
            let before = std::mem::replace(&mut stored, window.to_bytes());
            changed += match before.len() == stored.len() {
                true => before.iter().zip(&stored).filter(|(old, new)| old != new).count(),
                false => stored.len(),
            };
        }
        assert!(changed / 3000 < 200, "{}", changed / 3000);
    }
}

fn left(window: &Window, quota: &Quota, now: u64) -> u64 {
    window.clone().apply(quota, Action::Spend(0), true, now).remaining
}

#[test]
fn a_refund_gives_back_its_own_units_and_no_more() {
    let quota = Quota::per_minute(100);
    // However many hits a window holds, and whatever their size.
    for (hits, cost) in [(1, 5), (2, 1), (3, 5), (4, 1), (9, 1), (9, 5)] {
        for refunded in 0..hits {
            let mut window = Window::default();
            let stamps: Vec<_> =
                (1..=hits).map(|n| take(&mut window, &quota, cost, n * SECOND).stamp).collect();
            let mut refund = |cost, stamp| {
                window.apply(&quota, Action::Refund { cost, stamp }, true, 10 * SECOND).remaining
            };
            let (stamp, before) = (stamps[refunded as usize], 100 - hits * cost);
            assert_eq!(refund(0, stamp), before);
            assert_eq!(refund(1, stamp + 1), before);
            assert_eq!(refund(2, stamp), before + cost.min(2));
            assert_eq!(refund(1, stamp), before + cost.min(3));
            assert_eq!(refund(50, stamp), before + cost);
            assert_eq!(refund(50, stamp), before + cost);
            let newest = stamps.iter().rfind(|other| **other != stamp);
            assert_eq!(window.expires(), newest.map_or(0, |leaves| *leaves));
        }
    }
}

#[test]
fn a_smooth_refund_leaves_out_what_time_gave_back() {
    let (quota, mut window) = (Quota::per_minute(60).smooth(20), Window::default());
    take(&mut window, &quota, 10, SECOND);
    let stamp = take(&mut window, &quota, 5, SECOND).stamp;
    // A stamp of zero says that nothing was counted.
    assert_eq!(
        window.apply(&quota, Action::Refund { cost: 5, stamp: 0 }, true, SECOND).remaining,
        5
    );
    assert_eq!(
        window.apply(&quota, Action::Refund { cost: 5, stamp }, true, 3 * SECOND).remaining,
        10
    );
}

#[test]
fn only_an_admitted_request_is_counted_unless_the_action_says_otherwise() {
    let base = Quota::per_minute(10);
    for quota in [base, base.fixed(), base.smooth(10)] {
        for (action, others_admit, fits, remaining, wait) in [
            (Action::Take(4), false, true, 10, Duration::ZERO),
            (Action::Take(10), false, true, 10, Duration::ZERO),
            (Action::Shadow(4), true, true, 6, Duration::ZERO),
            (Action::Shadow(4), false, true, 10, Duration::ZERO),
            (Action::Shadow(11), true, false, 10, Duration::MAX),
            (Action::TakeAlways(4), false, true, 6, Duration::ZERO),
            (Action::TakeAlways(10), true, true, 0, Duration::ZERO),
            (Action::Spend(11), false, true, 0, Duration::ZERO),
            (Action::Take(0), true, true, 10, Duration::ZERO),
        ] {
            let standing = Window::default().apply(&quota, action, others_admit, SECOND);
            assert_eq!((standing.fits, standing.remaining, standing.wait), (fits, remaining, wait));
            assert_eq!(standing.stamp == 0, remaining == 10, "{action:?}");
        }
    }
}

#[test]
fn a_log_is_exact_for_1024_hits_and_then_late_by_at_most_a_1024th() {
    let (quota, mut window) = (Quota::new(9_999, Duration::from_secs(1024)), Window::default());
    for now in 1..=1024 {
        assert_eq!(take(&mut window, &quota, 1, now).stamp, now + 1024 * SECOND);
    }
    for now in [2_000, 2_001, 2_000 + SECOND] {
        assert_eq!(take(&mut window, &quota, 1, now).stamp, 2_000 + 1025 * SECOND);
    }
    assert_eq!(take(&mut window, &quota, 1, 2_001 + SECOND).stamp, 2_001 + 1026 * SECOND);
}

#[test]
fn a_log_without_room_stays_its_size_and_lets_nothing_leave_early() {
    for (hits, cost) in [(1, 1), (2, 1), (4, 1), (2, 2), (5, 1), (9, 2)] {
        let (quota, mut window) = (Quota::per_minute(100), Window::default());
        (1..=hits).for_each(|second| _ = take(&mut window, &quota, cost, second * SECOND));
        let size = window.heap_size();
        for now in (10..40).map(|second| second * SECOND) {
            let standing = window.apply_within(&quota, Action::Take(cost), true, now, false);
            assert_eq!((standing.stamp, window.heap_size()), (now + 60 * SECOND, size));
        }
        assert_eq!(left(&window, &quota, 40 * SECOND), 100 - (hits + 30) * cost);
    }
}

#[test]
fn a_shortened_window_holds_nothing_much_longer_than_itself() {
    let short = Quota::new(100, Duration::from_micros(1_024_000));
    for (hits, cost) in [(2, 1), (3, 1), (3, 2), (9, 1)] {
        let mut window = Window::default();
        // All but the first were counted for an hour.
        take(&mut window, &short, cost, 1);
        (2..=hits).for_each(|now| _ = take(&mut window, &Quota::per_hour(100), cost, now));
        assert_eq!(take(&mut window, &short, 1, SECOND).remaining, 99 - hits * cost);
        assert!((short.window..=short.window + 1_000).contains(&(window.expires() - SECOND)));
        assert_eq!(left(&window, &short, window.expires()), 100);
    }
}

#[test]
fn a_quota_is_checked_at_its_bounds() {
    let decade = Duration::from_hours(24 * 3660);
    for (quota, is_valid) in [
        (Quota::new(1, Duration::from_micros(999)), false),
        (Quota::new(0, Duration::from_millis(1)), true),
        (Quota::new(1, decade), true),
        (Quota::new(1, decade + Duration::from_micros(1)), false),
        (Quota::new(1, Duration::MAX), false),
        (Quota::per_second(1).smooth(0), false),
        (Quota::new(1, decade).smooth(2), true),
        (Quota::new(1, decade).smooth(3), false),
    ] {
        assert_eq!(quota.check().is_ok(), is_valid, "{quota:?}");
    }
    let closed = Quota::per_second(0).smooth(5);
    assert_eq!((closed.units(), closed.capacity()), (0, 0));
    assert!(!take(&mut Window::default(), &closed, 1, SECOND).fits);
    // A store can be handed a quota that no layer has checked.
    assert!(!take(&mut Window::default(), &Quota::new(1, decade).smooth(10), 1, SECOND).fits);
    let fixed = Quota::per_second(7).fixed();
    assert_eq!((fixed.units(), fixed.algorithm()), (7, Algorithm::Fixed));
}

#[test]
fn a_damaged_window_is_refused() {
    let stored = |kind: u8, numbers: &[u64]| {
        let numbers = numbers.iter().flat_map(|number| number.to_be_bytes());
        Window::from_bytes(&[1, kind].into_iter().chain(numbers).collect::<Vec<_>>())
    };
    assert!(stored(0, &[5, 1, 6, 1]).is_some() && stored(1, &[5, 999, 1]).is_some());
    let damaged: [(u8, &[u64]); 5] =
        [(0, &[6, 1, 5, 1]), (0, &[5, 1, 6]), (1, &[5, 1000, 1]), (1, &[5, 0, 0]), (2, &[])];
    for (kind, numbers) in damaged {
        assert_eq!(stored(kind, numbers), None, "{numbers:?}");
    }
}
