//! The pacer's arithmetic at its exact bounds.

use std::time::{Duration, Instant};

use super::gauge::{Block, Gauge, PATIENCE};
use super::learned::{Answer, Learned, MEMORY, Ticket};
use crate::wire::allowance::{Allowance, Signal};

const SECOND: Duration = Duration::from_secs(1);

/// How many more requests the gauge lets go, up to 99.
fn room(mut gauge: Gauge, now: Instant) -> usize {
    (0..99).take_while(|_| (gauge.has_room(now), gauge.send(now)).0).count()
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
        let mut gauge = Gauge::default();
        let first = gauge.send(now);
        gauge.finish(first);
        let mut rests = gauge.read(first, 10);
        let marks = [(); 3].map(|()| gauge.send(now));
        assert_eq!((gauge.rivals(first), gauge.rivals(marks[2])), (3, 2));
        for &(place, remaining) in answers {
            gauge.finish(marks[place]);
            rests = gauge.read(marks[place], remaining);
        }
        assert_eq!((rests, room(gauge, now)), (rests_on_last, expected), "{answers:?}");
    }
}

#[test]
fn a_gauge_knows_what_went_to_others() {
    let (mut gauge, now) = (Gauge::default(), Instant::now());
    let marks = [(); 3].map(|()| gauge.send(now));
    for (remaining, is_refusal, missing) in
        [(7, false, 0), (5, true, 2), (0, false, 7), (0, true, 8)]
    {
        assert_eq!(gauge.missing(marks[0], remaining, Some(10), is_refusal), missing);
    }
    gauge.lower(4);
    gauge.lower(9);
    assert_eq!(room(gauge, now), 4);
}

#[test]
fn only_a_newer_answer_without_a_reading_makes_a_gauge_forget() {
    let (mut gauge, now) = (Gauge::default(), Instant::now());
    let [older, read, newer] = [(); 3].map(|()| gauge.send(now));
    gauge.read(read, 0);
    gauge.forget(older);
    assert!(gauge.is_known());
    gauge.forget(newer);
    assert!(!gauge.is_known());
}

#[test]
fn a_gauge_is_idle_once_all_is_answered_or_written_off_and_its_wait_is_over() {
    let (mut gauge, start) = (Gauge::default(), Instant::now());
    let (lost, now) = (gauge.send(start), start + PATIENCE);
    let next = gauge.send(now);
    gauge.finish(lost);
    assert!(!gauge.is_idle(now));
    gauge.finish(next);
    assert!(gauge.is_idle(now));
    gauge.hold(Some(now + SECOND));
    assert!(!gauge.is_idle(now) && !gauge.has_room(now));
    assert!(gauge.is_idle(now + SECOND) && gauge.has_room(now + SECOND));
}

fn send(learned: &mut Learned, endpoint: u64, now: Instant) -> Ticket {
    let endpoint = learned.enrol(endpoint, now);
    learned.admit(endpoint, now).unwrap()
}

fn answer(learned: &mut Learned, ticket: Ticket, signal: Signal, now: Instant) {
    let answer = Answer { signal, is_success: !signal.is_refusal };
    learned.finish(ticket, Some(answer), MEMORY, now);
}

fn call(learned: &mut Learned, endpoint: u64, signal: Signal, now: Instant) {
    let ticket = send(learned, endpoint, now);
    answer(learned, ticket, signal, now);
}

/// What is left of 10, with a wait of a second if that is nothing.
fn left(remaining: u32, name: Option<u64>) -> Signal {
    let allowance = Some(Allowance { remaining, limit: Some(10), reset: Some(SECOND), name });
    Signal { allowance, wait: (remaining == 0).then_some(SECOND), ..Signal::default() }
}

const PAUSE: Signal =
    Signal { allowance: None, is_refusal: true, wait: Some(SECOND), is_global: true };

#[test]
fn a_server_is_remembered_while_it_holds_anything_back() {
    let now = Instant::now();
    for signal in [PAUSE, left(0, None)] {
        let mut learned = Learned::default();
        let ticket = send(&mut learned, 1, now);
        assert!(learned.is_holding(now));
        answer(&mut learned, ticket, signal, now);
        assert!(learned.is_holding(now) && !learned.is_holding(now + SECOND));
    }
}

#[test]
fn after_a_pause_only_answers_to_new_requests_let_more_go() {
    let (mut learned, start) = (Learned::default(), Instant::now());
    let (earlier, now) = (send(&mut learned, 1, start), start + SECOND);
    call(&mut learned, 1, PAUSE, start);
    send(&mut learned, 1, now);
    answer(&mut learned, earlier, Signal::default(), now);
    assert_eq!(learned.check(1, now), Err(Block::Answer(now + PATIENCE)));
    assert_eq!(learned.check(1, now + PATIENCE), Ok(false));
}

#[test]
fn one_guess_goes_at_a_time_and_none_after_a_wrong_one() {
    let (mut learned, now) = (Learned::default(), Instant::now());
    let earlier = send(&mut learned, 1, now);
    call(&mut learned, 1, left(0, None), now);
    let guess = send(&mut learned, 2, now);
    answer(&mut learned, earlier, Signal { is_refusal: true, ..left(0, None) }, now);
    assert_eq!(learned.check(3, now), Err(Block::Answer(now + PATIENCE)));
    assert_eq!(learned.check(3, now + PATIENCE), Ok(true));
    answer(&mut learned, guess, Signal { is_refusal: true, ..left(0, None) }, now);
    assert_eq!(learned.check(3, now), Err(Block::Until(now + SECOND)));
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
        let mut learned = Learned::default();
        for (endpoint, remaining) in [1, 2].into_iter().cycle().zip(readings) {
            call(&mut learned, endpoint, left(remaining, None), now);
        }
        (0..readings[3]).rev().for_each(|units| call(&mut learned, 2, left(units, None), now));
        assert_eq!(learned.check(1, now), expected, "{readings:?}");
    }
}

#[test]
fn a_named_quota_counts_the_requests_of_all_its_endpoints_for_ten_minutes() {
    let (mut learned, now) = (Learned::default(), Instant::now());
    call(&mut learned, 1, left(1, Some(7)), now);
    // The quota has been renewed, which only a request that it counted can show.
    call(&mut learned, 2, left(9, Some(7)), now);
    call(&mut learned, 2, left(3, Some(7)), now);
    let later = now + MEMORY - SECOND;
    (0..3).for_each(|_| _ = send(&mut learned, 2, later));
    assert_eq!(learned.check(1, later), Err(Block::Answer(later + PATIENCE)));
    assert_eq!(learned.check(1, now + MEMORY), Ok(true));
}

#[test]
fn endpoints_past_the_64th_count_as_one_until_unused_ones_are_forgotten() {
    let (mut learned, start) = (Learned::default(), Instant::now());
    send(&mut learned, 1, start);
    assert!((1..=64).all(|endpoint| learned.enrol(endpoint, start) == endpoint));
    assert_eq!([65, 64].map(|endpoint| learned.enrol(endpoint, start)), [0, 64]);
    // All but the one with a request in flight have made room.
    let now = start + MEMORY;
    assert_eq!((100..200).filter(|endpoint| learned.enrol(*endpoint, now) != 0).count(), 63);
}

#[test]
fn an_earlier_date_shows_how_much_of_this_second_has_passed() {
    let (mut learned, start, date) = (Learned::default(), Instant::now(), 100 * SECOND);
    assert_eq!(learned.server_time(date, start), date);
    assert_eq!(
        learned.server_time(date, start + SECOND / 2),
        date + Duration::from_micros(499_500)
    );
    assert_eq!(learned.server_time(date * 2, start + SECOND), date * 2);
}
