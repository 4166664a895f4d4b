//! Real hyper clients and servers with both stacks, on a simulated network, under seeded faults.
//!
//! `SIMULATION_SEED` is the first seed (0) and `SIMULATION_RUNS` their number (300). A failure names
//! its seed, and a single run prints its whole journal:
//!
//! ```text
//! SIMULATION_SEED=17 SIMULATION_RUNS=1 cargo test --all-features --test simulation promises -- --nocapture
//! ```

mod client;
mod link;
mod run;
mod server;
mod verdict;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use parking_lot::Mutex;
use verdict::Promise;
use world::{Journal, Sabotage};

/// Enough runs for each kind of event to turn up, and each sabotage to be caught.
const USUAL_RUNS: u64 = 300;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| {
        value.trim().parse().unwrap_or_else(|_| panic!("{name} must be a whole number"))
    })
}

fn simulate(seed: u64, sabotage: Option<Sabotage>) -> Journal {
    catch_unwind(|| run::run(seed, sabotage))
        .unwrap_or_else(|_| panic!("the run with SIMULATION_SEED={seed} panicked"))
}

#[test]
fn promises_hold_under_faults() {
    let (first, runs) = (setting("SIMULATION_SEED", 0), setting("SIMULATION_RUNS", USUAL_RUNS));
    assert!(runs > 0, "SIMULATION_RUNS must be at least 1");
    let (next, tally) = (AtomicU64::new(0), Mutex::new(BTreeMap::new()));
    let take_turns = || {
        while let run = next.fetch_add(1, Relaxed)
            && run < runs
        {
            let seed = first.wrapping_add(run);
            let journal = simulate(seed, None);
            if runs == 1 {
                journal.iter().for_each(|entry| println!("{:>9.2?} {:?}", entry.at, entry.event));
            }
            let breaches = verdict::breaches(&journal);
            assert!(breaches.is_empty(), "SIMULATION_SEED={seed} SIMULATION_RUNS=1: {breaches:#?}");
            for (what, count) in verdict::tally(&journal) {
                *tally.lock().entry(what).or_insert(0) += count;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(take_turns);
        }
    });
    let mut tally = tally.into_inner();
    println!("{runs} runs from seed {first}: {tally:#?}");
    if runs >= USUAL_RUNS {
        tally.retain(|_, count| *count < 10);
        assert!(tally.is_empty(), "too rare for the runs to prove much: {tally:#?}");
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..20 {
        let (first, second) = (simulate(seed, None), simulate(seed, None));
        assert_eq!(first.iter().zip(&second).find(|(one, other)| one != other), None, "{seed}");
        assert_eq!(first.len(), second.len(), "{seed}");
    }
    assert_ne!(simulate(0, None), simulate(1, None));
}

fn assert_caught(sabotage: Sabotage, promise: Promise) {
    let is_caught = |&seed: &u64| {
        verdict::breaches(&simulate(seed, Some(sabotage))).iter().any(|(is, _)| *is == promise)
    };
    let seed = (0..USUAL_RUNS).find(is_caught).expect("the sabotage went unnoticed");
    println!("{sabotage:?} breaks {promise:?} at seed {seed}");
}

#[test]
fn without_fencing_an_effect_happens_twice() {
    assert_caught(Sabotage::NoFencing, Promise::AtMostOnce);
}

#[test]
fn without_the_commit_point_a_timeout_is_charged_and_an_effect_happens_twice() {
    assert_caught(Sabotage::NoCommitPoint, Promise::FreeTimeouts);
    assert_caught(Sabotage::NoCommitPoint, Promise::AtMostOnce);
}

#[test]
fn with_a_store_that_forgets_commits_an_effect_happens_twice() {
    assert_caught(Sabotage::ForgottenCommits, Promise::AtMostOnce);
}

#[test]
fn without_a_stable_key_an_effect_happens_twice() {
    assert_caught(Sabotage::NoStableKey, Promise::AtMostOnce);
}

#[test]
fn a_success_without_its_effect_is_caught() {
    assert_caught(Sabotage::EmptySuccess, Promise::TrueSuccess);
}

#[test]
fn without_shared_counts_a_window_admits_too_many() {
    assert_caught(Sabotage::NoSharedCounts, Promise::Limit);
}

#[test]
fn without_a_deadline_a_call_runs_late() {
    assert_caught(Sabotage::NoDeadline, Promise::Deadline);
}
