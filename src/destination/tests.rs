//! The arithmetic of a destination's record at its exact bounds.

use std::time::{Duration, Instant};

use super::recent::{KEPT, Recent, Use};
use super::remaining::{PATIENCE, Remaining};
use super::windows::{MEMORY, Ticket, Windows};
use super::{Account, Answer, Block, Blocked, Contact, Health, Lane};
use crate::wire::allowance::{Allowance, Scope, Signal};

const SECOND: Duration = Duration::from_secs(1);

/// How many more requests the count lets go, up to 99.
fn room(mut count: Remaining, now: Instant) -> usize {
    (0..99).take_while(|_| (count.has_room(now), count.send(now)).0).count()
}

#[test]
fn readings_of_overlapping_requests_leave_only_the_room_that_is_certain() {
    let now = Instant::now();
    // After a reading of 10, three requests go at once: which are answered, and with what.
    let cases: [(&[(usize, u64)], bool, usize); 9] = [
        (&[], true, 7),
        (&[(0, 9)], true, 7),
        (&[(0, 8)], false, 7),
        (&[(0, 7)], false, 7),
        (&[(0, 6)], true, 4),
        (&[(0, 30)], true, 28),
        (&[(2, 30), (0, 50)], false, 28),
        (&[(2, 30), (0, 5)], false, 5),
        (&[(0, 5), (2, 30)], true, 28),
    ];
    for (answers, rests_on_last, expected) in cases {
        let mut count = Remaining::default();
        let first = count.send(now);
        count.finish(first);
        let mut rests = count.read(first, 10);
        let marks = [(); 3].map(|()| count.send(now));
        assert_eq!((count.rivals(first), count.rivals(marks[2])), (3, 2));
        for &(place, remaining) in answers {
            count.finish(marks[place]);
            rests = count.read(marks[place], remaining);
        }
        assert_eq!((rests, room(count, now)), (rests_on_last, expected), "{answers:?}");
    }
}

#[test]
fn a_count_knows_what_went_to_others() {
    let (mut count, now) = (Remaining::default(), Instant::now());
    let marks = [(); 3].map(|()| count.send(now));
    for (remaining, is_refusal, missing) in
        [(7, false, 0), (5, true, 2), (0, false, 7), (0, true, 8)]
    {
        assert_eq!(count.missing(marks[0], remaining, Some(10), is_refusal), missing);
    }
    count.lower(4);
    count.lower(9);
    assert_eq!(room(count, now), 4);
}

#[test]
fn only_a_newer_answer_without_a_reading_makes_a_count_forget() {
    let (mut count, now) = (Remaining::default(), Instant::now());
    let [older, read, newer] = [(); 3].map(|()| count.send(now));
    count.read(read, 0);
    count.forget(older);
    assert!(count.is_known());
    count.forget(newer);
    assert!(!count.is_known());
}

#[test]
fn a_count_is_idle_once_all_is_answered_or_written_off_and_its_wait_is_over() {
    let (mut count, start) = (Remaining::default(), Instant::now());
    let (lost, now) = (count.send(start), start + PATIENCE);
    let next = count.send(now);
    count.finish(lost);
    assert!(!count.is_idle(now));
    count.finish(next);
    assert!(count.is_idle(now));
    count.hold(Some(now + SECOND));
    assert!(!count.is_idle(now) && !count.has_room(now));
    assert!(count.is_idle(now + SECOND) && count.has_room(now + SECOND));
}

fn send(windows: &mut Windows, endpoint: u64, now: Instant) -> Ticket {
    let endpoint = windows.enrol(endpoint, now);
    windows.send(endpoint, windows.check(endpoint, now).unwrap(), now)
}

fn answer(windows: &mut Windows, ticket: Ticket, signal: Signal, now: Instant) {
    let answer = Answer { signal, is_success: !signal.is_refusal, lane: None };
    windows.finish(&ticket, Some(&answer), now);
}

fn call(windows: &mut Windows, endpoint: u64, signal: Signal, now: Instant) {
    let ticket = send(windows, endpoint, now);
    answer(windows, ticket, signal, now);
}

/// What is left of 10, with a wait of a second if that is nothing.
fn left(remaining: u32, name: Option<u64>) -> Signal {
    let allowance = Some(Allowance { remaining, limit: Some(10), reset: Some(SECOND), name });
    Signal { allowance, wait: (remaining == 0).then_some(SECOND), ..Signal::NONE }
}

#[test]
fn one_guess_goes_at_a_time_and_none_after_a_wrong_one() {
    let (mut windows, now) = (Windows::default(), Instant::now());
    let earlier = send(&mut windows, 1, now);
    call(&mut windows, 1, left(0, None), now);
    let guess = send(&mut windows, 2, now);
    answer(&mut windows, earlier, Signal { is_refusal: true, ..left(0, None) }, now);
    assert_eq!(windows.check(3, now), Err(Block::Answer(now + PATIENCE)));
    assert_eq!(windows.check(3, now + PATIENCE), Ok(true));
    answer(&mut windows, guess, Signal { is_refusal: true, ..left(0, None) }, now);
    assert_eq!(windows.check(3, now), Err(Block::Until(now + SECOND)));
}

#[test]
fn endpoints_wait_together_only_if_their_readings_fall_together() {
    let now = Instant::now();
    // Endpoints 1 and 2 take turns, and then 2 runs out.
    for (readings, expected) in [
        ([9, 8, 7, 6], Err(Block::Until(now + SECOND))),
        ([9, 9, 8, 8], Ok(false)),
        // More went than our own requests explain, so only a guess can tell.
        ([9, 4, 3, 2], Ok(true)),
    ] {
        let mut windows = Windows::default();
        for (endpoint, remaining) in [1, 2].into_iter().cycle().zip(readings) {
            call(&mut windows, endpoint, left(remaining, None), now);
        }
        (0..readings[3]).rev().for_each(|units| call(&mut windows, 2, left(units, None), now));
        assert_eq!(windows.check(1, now), expected, "{readings:?}");
    }
}

#[test]
fn a_named_quota_counts_the_requests_of_all_its_endpoints_for_ten_minutes() {
    let (mut windows, now) = (Windows::default(), Instant::now());
    call(&mut windows, 1, left(1, Some(7)), now);
    // The quota has been renewed, which only a request that it counted can show.
    call(&mut windows, 2, left(9, Some(7)), now);
    call(&mut windows, 2, left(3, Some(7)), now);
    let later = now + MEMORY - SECOND;
    (0..3).for_each(|_| _ = send(&mut windows, 2, later));
    assert_eq!(windows.check(1, later), Err(Block::Answer(later + PATIENCE)));
    assert_eq!(windows.check(1, now + MEMORY), Ok(true));
}

#[test]
fn endpoints_past_the_64th_count_as_one_until_unused_ones_are_forgotten() {
    let (mut windows, start) = (Windows::default(), Instant::now());
    send(&mut windows, 1, start);
    assert!((1..=64).all(|endpoint| windows.enrol(endpoint, start) == endpoint));
    assert_eq!([65, 64].map(|endpoint| windows.enrol(endpoint, start)), [0, 64]);
    // All but the one with a request in flight have made room.
    let now = start + MEMORY;
    assert_eq!((100..200).filter(|endpoint| windows.enrol(*endpoint, now) != 0).count(), 63);
}

#[test]
fn an_earlier_date_shows_how_much_of_this_second_has_passed() {
    let (mut account, start, date) = (Account::default(), Instant::now(), 100 * SECOND);
    assert_eq!(account.server_time(Some(date), start), Some(date));
    assert_eq!(
        account.server_time(Some(date), start + SECOND / 2),
        Some(date + Duration::from_micros(499_500))
    );
    assert_eq!(account.server_time(Some(date * 2), start + SECOND), Some(date * 2));
}

#[test]
fn no_endpoint_is_forgotten_while_new_ones_keep_coming() {
    let (mut windows, start) = (Windows::default(), Instant::now());
    (1..=64).for_each(|endpoint| _ = windows.enrol(endpoint, start));
    let names = [MEMORY / 2, MEMORY, MEMORY * 2].map(|passed| windows.enrol(65, start + passed));
    assert_eq!(names, [0, 0, 65]);
}

#[test]
fn an_endpoint_trusts_its_own_reading_until_another_endpoint_is_called() {
    let (mut windows, now) = (Windows::default(), Instant::now());
    call(&mut windows, 2, left(0, None), now);
    call(&mut windows, 1, left(9, None), now);
    assert_eq!(windows.check(1, now), Ok(false));
    call(&mut windows, 3, left(0, None), now);
    assert_eq!(windows.check(1, now), Ok(true));
}

#[test]
fn an_endpoint_with_a_named_or_a_renewed_quota_needs_no_guess() {
    let start = Instant::now();
    let now = start + SECOND;
    for signal in [left(5, Some(7)), left(0, None)] {
        let mut windows = Windows::default();
        call(&mut windows, 1, signal, start);
        call(&mut windows, 2, left(0, None), now);
        assert_eq!(windows.check(1, now), Ok(false), "{signal:?}");
    }
}

#[test]
fn readings_with_no_other_endpoint_between_them_prove_nothing_about_sharing() {
    let now = Instant::now();
    // Another process took a unit; or a unit came back as ours was taken.
    for readings in [&[8][..], &[9, 9]] {
        let mut windows = Windows::default();
        readings.iter().for_each(|units| call(&mut windows, 1, left(*units, None), now));
        call(&mut windows, 2, left(0, None), now);
        assert_eq!(windows.check(1, now), Ok(true), "{readings:?}");
    }
}

#[test]
fn a_shared_quota_past_the_64th_is_followed_only_in_place_of_an_idle_one() {
    // Quotas 1 to `spent` run out for a second. After `passed`, two endpoints report `name`.
    for (spent, passed, name, is_followed) in [
        (63, SECOND / 2, 99, true),
        (64, SECOND / 2, 99, false),
        (64, SECOND / 2, 64, true),
        (64, SECOND, 99, true),
    ] {
        let (mut windows, start) = (Windows::default(), Instant::now());
        let [second, third] = [2, 3].map(|endpoint| send(&mut windows, endpoint, start));
        let tickets: Vec<_> = (0..spent).map(|_| send(&mut windows, 1, start)).collect();
        for (name, ticket) in (1..).zip(tickets) {
            answer(&mut windows, ticket, left(0, Some(name)), start);
        }
        let now = start + passed;
        answer(&mut windows, second, left(5, Some(name)), now);
        answer(&mut windows, third, left(0, Some(name)), now);
        let expected = if is_followed { Err(Block::Until(now + SECOND)) } else { Ok(true) };
        assert_eq!(windows.check(2, now), expected, "{spent} {passed:?} {name}");
    }
}

#[test]
fn an_endpoint_that_moves_to_another_quota_brings_no_room_along() {
    let (mut windows, now) = (Windows::default(), Instant::now());
    for (remaining, name) in [(9, 7), (8, 7), (7, 7), (1, 8)] {
        call(&mut windows, 1, left(remaining, Some(name)), now);
    }
    send(&mut windows, 1, now);
    assert_eq!(windows.check(1, now), Err(Block::Answer(now + PATIENCE)));
}

const LANE: Lane = Lane { partition: 0, endpoint: 1 };

fn answered(signal: Signal) -> Answer {
    Answer { signal, is_success: !signal.is_refusal, lane: None }
}

fn refusal(scope: Scope) -> Signal {
    Signal { is_refusal: true, wait: Some(SECOND), scope, ..Signal::NONE }
}

#[test]
fn an_account_is_remembered_while_it_holds_anything_back() {
    let now = Instant::now();
    let refusals = [Scope::Account, Scope::Partition, Scope::Endpoint].map(refusal);
    for signal in refusals.into_iter().chain([left(0, None)]) {
        let mut account = Account::default();
        let permit = account.admit(LANE, MEMORY, now).unwrap();
        assert_eq!(account.usage(now), Use::Active);
        account.finish(&permit, Some(&answered(signal)), now);
        assert_eq!([now, now + SECOND].map(|at| account.usage(at)), [Use::Holding, Use::Idle]);
    }
}

#[test]
fn after_a_pause_only_answers_to_new_requests_let_more_go() {
    let (mut account, start) = (Account::default(), Instant::now());
    let [earlier, refused] = [(); 2].map(|()| account.admit(LANE, MEMORY, start).unwrap());
    account.finish(&refused, Some(&answered(refusal(Scope::Account))), start);
    let now = start + SECOND;
    account.admit(LANE, MEMORY, now).unwrap();
    account.finish(&earlier, Some(&answered(Signal::NONE)), now);
    assert_eq!(
        account.check(LANE, MEMORY, now),
        Err(Blocked::Account(Block::Answer(now + PATIENCE)))
    );
    assert_eq!(account.check(LANE, MEMORY, now + PATIENCE), Ok(()));
}

#[test]
fn one_off_names_are_bounded_and_evict_none_that_is_in_use_or_holding() {
    let mut recent = Recent::default();
    let spread = |n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    for (n, usage) in
        (0..20_000).zip([Use::Active, Use::Holding].into_iter().chain(std::iter::repeat(Use::Idle)))
    {
        recent.get_or_insert(spread(n), || usage, |usage| *usage);
        assert!(n % 100 != 0 || recent.values().count() <= 2 * (KEPT + 2));
    }
    assert_eq!(recent.values().filter(|usage| **usage != Use::Idle).count(), 2);
}

#[test]
fn a_server_is_down_after_five_silent_attempts_over_15_seconds_and_up_after_any_answer() {
    let start = Instant::now();
    for (seconds, is_down) in
        [(&[0, 1, 2, 3, 15][..], true), (&[0, 1, 2, 3, 4, 14], false), (&[0, 20, 40, 60], false)]
    {
        let mut health = Health::default();
        seconds.iter().for_each(|at| health.record(Contact::Silent, || start + *at * SECOND));
        assert_eq!(health.is_down(), is_down, "{seconds:?}");
        health.record(Contact::Failed, || start + 61 * SECOND);
        assert!(!health.is_down());
    }
}

#[test]
fn an_origin_has_one_spelling() {
    let origin = |text: &str| super::origin(&text.parse().unwrap());
    for (first, second, is_same) in [
        ("http://a/x", "http://u:p@A:80/y", true),
        ("https://[::1]", "https://[::1]:443/", true),
        ("http://a:/", "http://a", true),
        ("http://a", "https://a:80", false),
        ("http://[::1]", "http://[::2]", false),
        ("http://a:81", "http://a", false),
    ] {
        assert_eq!(origin(first) == origin(second), is_same, "{first} {second}");
    }
}
