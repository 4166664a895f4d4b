use std::fmt::Write;

use super::state::Consequence;
use super::state::Event::{self, *};
use super::state::Reaction::*;
use super::state::State::{self, *};

#[rustfmt::skip]
const STATES: [State; 13] = [
    Plain, Marked, Claiming, Running, Unattended, Preparing, Committing, Committed, Uncommitted,
    Storing, Bound, Freed, Cancelled,
];
#[rustfmt::skip]
const EVENTS: [Event; 14] = [
    Mark, Key, Start, Commit, Confirm, Reject, Timeout, HangUp, Respond, Decline, Void, Fail, Stored, Lost,
];

#[test]
fn every_state_and_event_does_what_the_architecture_says() {
    let mut table = String::new();
    for state in STATES {
        write!(table, "| **{state:?}** |").unwrap();
        for event in EVENTS {
            let (next, action) = state.on(event);
            let action = (action != Go).then(|| format!(" {action:?}"));
            let next = (next != state).then(|| format!(" → {next:?}"));
            write!(table, "{}{} |", action.unwrap_or_default(), next.unwrap_or_default()).unwrap();
        }
        table.push('\n');
    }
    let columns: String = EVENTS.iter().map(|event| format!(" {event:?} |")).collect();
    let table = format!("| |{columns}\n|{}\n{table}", "---|".repeat(EVENTS.len() + 1));
    assert!(include_str!("../../ARCHITECTURE.md").contains(&table), "the code says:\n{table}");
}

/// Every state that can follow `state`, unless the handler says that nothing happened.
fn reachable(state: State) -> Vec<State> {
    let mut seen = vec![state];
    let mut next = 0;
    while let Some(&state) = seen.get(next) {
        for event in EVENTS.into_iter().filter(|event| *event != Void) {
            if !seen.contains(&state.on(event).0) {
                seen.push(state.on(event).0);
            }
        }
        next += 1;
    }
    seen
}

#[test]
fn nothing_commits_once_the_key_is_freed_or_the_caller_is_told_that_nothing_happened() {
    for (state, event) in STATES.into_iter().flat_map(|state| EVENTS.map(|event| (state, event))) {
        if let (next, Free | Cancel(Consequence::NoEffect)) = state.on(event) {
            for later in reachable(next) {
                let actions = [Start, Commit, Confirm].map(|event| later.on(event).1);
                assert_eq!(actions, [Stop; 3], "{state:?}, {event:?}, and then {later:?}");
            }
        }
    }
}

#[test]
fn a_committed_request_is_neither_cancelled_nor_freed() {
    for event in EVENTS.into_iter().filter(|event| *event != Void) {
        let (next, action) = Committed.on(event);
        assert!(matches!(next, Committed | Storing | Bound), "{event:?}");
        assert!(!matches!(action, Free | Cancel(_) | RunOn), "{event:?}");
    }
}
