use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, StatusCode};

use super::input::Input;
use crate::quota::{Action, Algorithm, Quota, Window};
use crate::wire::saved::{PathMark, Saved};

const WORDS: &str = "a|b|\"|,| |connection|set-cookie|x-ratelimit-limit|content-type";

/// What was stored comes back, and whatever else is found in a store is refused or sound.
pub fn records(data: &[u8]) {
    let input = &mut Input(data);
    if input.below(3) == 0 { a_response_comes_back(input) } else { a_window_keeps_its_word(input) }
}

fn a_response_comes_back(input: &mut Input<'_>) {
    let fields = |input: &mut Input<'_>| -> HeaderMap {
        let field = |input: &mut Input<'_>| {
            Some((HeaderName::from_bytes(&input.text(WORDS)).ok()?, input.value(WORDS)))
        };
        input.list(6, field).into_iter().flatten().collect()
    };
    let status = StatusCode::from_u16(100 + input.number(10) as u16 % 900).unwrap();
    let (headers, trailers) = (fields(input), input.flag().then(|| fields(input)));
    let body = Bytes::from(vec![input.byte(); input.number(15) as usize]);
    let path = input.flag().then(|| PathMark::of(&input.byte().to_string()));
    let saved = Saved::new(status, &headers, &body, trailers.as_ref(), path);
    assert!(saved.path() == path);

    let listed = headers.get_all("connection").iter().map(|line| line.as_bytes());
    let listed =
        String::from_utf8_lossy(&listed.collect::<Vec<_>>().join(&b',')).to_ascii_lowercase();
    let is_dropped = |name: &str| {
        let fixed =
            "set-cookie,connection,proxy-connection,keep-alive,te,transfer-encoding,upgrade";
        fixed.split(',').chain(listed.split(',')).any(|dropped| dropped.trim_ascii() == name)
            || ["x-ratelimit-", "ratelimit"].iter().any(|prefix| name.starts_with(prefix))
    };
    let kept = |fields: &HeaderMap| -> HeaderMap {
        let kept = fields.iter().filter(|(name, _)| !is_dropped(name.as_str()));
        kept.map(|(name, value)| (name.clone(), value.clone())).collect()
    };
    let (response, found) =
        saved.clone().open().unwrap_or_else(|| panic!("{headers:?} {trailers:?}"));
    assert_eq!((response.status(), response.body()), (status, &body));
    assert_eq!(
        (response.headers(), found.map(|found| *found)),
        (&kept(&headers), trailers.as_ref().map(kept))
    );

    // If a damaged head opens at all, every byte of it is accounted for.
    let mut head = saved.head.to_vec();
    input.damage(&mut head);
    let damaged = Saved { head: head.into(), body };
    let size = damaged.head.len() - damaged.path().map_or(0, |_| 8 + "steady-path".len() + 8);
    if let Some((response, trailers)) = damaged.open() {
        let sections = [Some(response.headers()), trailers.as_deref()].into_iter().flatten();
        let sizes = sections.map(|fields| {
            fields
                .iter()
                .fold(4, |size, (name, value)| size + 8 + name.as_str().len() + value.len())
        });
        assert_eq!(3 + sizes.sum::<usize>(), size);
    }
}

fn a_window_keeps_its_word(input: &mut Input<'_>) {
    let mut now = input.number(50);
    let kind = input.below(3);
    let mut numbers = Vec::new();
    let mut time = now.saturating_sub(input.number(30));
    for _ in 0..input.below([6, 2, 2][kind]) {
        time = time.saturating_add(input.number(64));
        numbers.extend([time, input.number(if kind == 2 { 10 } else { 64 })]);
        numbers.extend((kind == 2).then(|| input.number(64)));
    }
    let mut stored = vec![1, u8::from(numbers.len() == 3)];
    stored.extend(numbers.iter().flat_map(|number| number.to_be_bytes()));
    // The same in the compact form, with a grant.
    if let (0, Some(mut window)) = (kind + input.below(2), Window::from_bytes(&stored)) {
        window.apply(&Quota::per_hour(1), Action::Grant(input.below(2) as u64), true, now);
        window.apply(&Quota::per_hour(1), Action::Spend(input.number(10)), true, now);
        let mut compact = window.to_bytes();
        input.damage(&mut compact);
        let mut window = Window::from_bytes(&compact).unwrap_or(window);
        for action in [Action::Take(2), Action::Forgive(input.number(20)), Action::Spend(1)] {
            window.apply(&Quota::per_second(9).lockout(Duration::from_secs(1)), action, true, now);
        }
    }
    input.damage(&mut stored);
    let Some(mut window) = Window::from_bytes(&stored) else { return };
    assert_eq!(
        Window::from_bytes(&window.to_bytes()).map(|it| it.expires()),
        Some(window.expires())
    );

    // Another algorithm's record, or a count that saturates, need only do no harm.
    let is_sound = match (kind, stored[1], &stored[2..]) {
        (2, 1, _) | (_, _, []) => true,
        (0 | 1, 0, hits) => {
            (kind == 0 || hits.len() == 16) && hits.chunks(16).all(|hit| hit[8..10] == [0, 0])
        }
        _ => false,
    };
    let (mut quota, mut stamp, mut latest) = (any_quota(input, kind), time, now);
    for _ in 0..=input.below(12) {
        match input.below(8) {
            0 => {}
            1 => quota = any_quota(input, kind),
            2 => now = now.saturating_sub(input.number(50)),
            _ => now += input.number(50) % (2 * quota.window().as_micros() as u64),
        }
        latest = latest.max(now);
        let cost = input.number(48);
        let action = input.pick(&[
            Action::Take(1),
            Action::Take(cost),
            Action::TakeAlways(cost),
            Action::Shadow(cost),
            Action::Spend(cost),
            Action::Refund { cost, stamp },
            Action::Reset,
        ]);
        let mut reread = Window::from_bytes(&window.to_bytes()).unwrap();
        let before = window.clone().apply(&quota, Action::Spend(0), true, now);
        let admits = window.admits(&quota, action, now);
        let is_admitted = admits && input.below(4) != 1;
        let standing = window.apply(&quota, action, is_admitted, now);
        assert!(standing.remaining <= quota.capacity());
        stamp = if standing.stamp == 0 { stamp } else { standing.stamp };
        if !is_sound {
            continue;
        }

        let context = format_args!("{action:?} of {quota:?} at {now} leaves {window:?}");
        if now == latest {
            assert_eq!(reread.apply(&quota, action, is_admitted, now), standing, "{context}");
        } else {
            // The stored form may still hold hits that had left. They count again once the clock is back before then.
            let left = reread.apply(&quota, Action::Spend(0), true, now).remaining;
            assert!(left <= before.remaining, "{context}");
        }
        assert_eq!(admits, action.demand() <= before.remaining, "{context}");
        match action {
            Action::Take(cost) if is_admitted => {
                assert_eq!(standing.remaining, before.remaining - cost, "{context}");
            }
            Action::Take(_) => assert_eq!(standing.remaining, before.remaining, "{context}"),
            Action::Refund { .. } => assert!(standing.remaining >= before.remaining, "{context}"),
            Action::Reset => assert_eq!(standing.remaining, quota.capacity(), "{context}"),
            _ => assert!(standing.remaining <= before.remaining, "{context}"),
        }
        // A smooth window reports at most 73 years of debt.
        if !admits && standing.wait.max(standing.refill) < Duration::from_hours(24 * 365 * 70) {
            let then = now + standing.wait.as_micros() as u64;
            assert!(window.clone().admits(&quota, action, then), "{context}");
        }
        if let expires @ ..0x4000_0000_0000_0000 = window.expires().max(now) {
            let fresh = window.clone().apply(&quota, Action::Spend(0), true, expires);
            assert_eq!(fresh.remaining, quota.capacity(), "{context}");
        }
    }
}

/// A sliding, fixed or smooth quota that a layer would accept.
fn any_quota(input: &mut Input<'_>, kind: usize) -> Quota {
    let window = Duration::from_micros(1_000 + input.number(48));
    let base = Quota::new(input.number(32), window);
    let quota = [base, base.fixed(), base.smooth(input.number(32))][kind];
    match quota.algorithm() {
        Algorithm::Smooth { .. } if quota.check().is_err() => base.smooth(1),
        _ => quota,
    }
}
