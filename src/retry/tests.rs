//! The parts of a retry's decisions that hardly show from outside.

use std::time::{Duration, Instant};

use http::{Request, StatusCode};

use super::budget::Ledger;
use super::judge::judge;
use super::{Budget, Outcome, RetryPolicy};
use crate::wire::advice::tests::{NOW, headers};

#[test]
fn only_a_rate_limit_that_names_its_wait_is_free() {
    for (status, lines, is_in_progress, expected) in [
        (429, "retry-after: 5", false, ("rate_limited", true)),
        (429, "", false, ("rate_limited", false)),
        (200, "grpc-status: 8\ngrpc-retry-pushback-ms: 5", false, ("rate_limited", true)),
        (200, "grpc-status: 14\ngrpc-retry-pushback-ms: 5", false, ("status", false)),
        (503, "retry-after: 5", false, ("status", false)),
        (409, "", true, ("in_progress", false)),
    ] {
        let (request, headers) = (Request::new(()), &headers(lines));
        let status = StatusCode::from_u16(status).ok();
        let outcome = Outcome { request: (&request).into(), status, headers, error: None };
        let failure = judge(&RetryPolicy::new(), &outcome, is_in_progress, NOW).unwrap();
        assert_eq!((failure.cause, failure.is_free), expected, "{status:?} {lines}");
    }
}

#[test]
fn an_unlimited_budget_holds_nothing_back_and_forgets_what_is_repaid() {
    let start = Instant::now();
    let ledger = Ledger::new(Budget::unlimited(), start);
    assert!((0..1_000).all(|_| ledger.withdraw(b"busy", 3, start + Duration::from_mins(1))));
    ledger.deposit(b"other", start + Duration::from_mins(20));
    assert!(!ledger.has_debts());
}

#[test]
fn jitter_is_a_quarter_and_settings_hold_at_their_bounds() {
    let (policy, wait) = (RetryPolicy::new(), Duration::from_secs(8));
    assert_eq!(policy.spread(wait, false), Duration::from_secs(2));
    assert_eq!(policy.spread(wait, true), Duration::from_millis(250));
    let steady = policy.backoff(wait).max_backoff(wait).max_wait(wait);
    assert_eq!((steady.check(), steady.step(5), steady.max_wait), (Ok(()), wait, wait));
}
