//! Pacing by refusals alone, priorities, and what the stack tells of them.

#[path = "../../benches/common/limited.rs"]
mod limited;

use limited::{Job, Limiter};
use tower_steady::{Limit, Priority, Quota, Stop};

use crate::support::*;

async fn meets_the_goal(job: Job) {
    let figures = job.run().await;
    let is_met = figures.used >= 0.9 && figures.refused < job.noise + 0.05 && figures.failed == 0;
    assert!(is_met, "{job:?} {figures:?}");
}

fn usual() -> Job {
    Job { status: 503, ..Job::new(Limiter::Bucket(10.0), 50.0, 0.05, 1) }
}

#[tokio::test(start_paused = true)]
async fn a_rate_is_found_whatever_the_latency_and_the_status() {
    for (rate, latency, status) in
        [(1.0, 0.1, 429), (30.0, 0.002, 503), (30.0, 2.0, 429), (300.0, 0.1, 529)]
    {
        meets_the_goal(Job {
            status,
            ..Job::new(Limiter::Bucket((rate / 6.0f64).max(5.0)), rate, latency, 1)
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn fixed_windows_and_rounded_waits_are_used_too() {
    meets_the_goal(Job::new(Limiter::Window(1.0), 20.0, 0.05, 1)).await;
    meets_the_goal(Job { retry_after: Some(1), ..Job::new(Limiter::Bucket(15.0), 30.0, 0.05, 1) })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_number_at_once_is_found() {
    for places in [1.0, 10.0] {
        meets_the_goal(Job {
            status: 503,
            ..Job::new(Limiter::Places(places), places / 0.2, 0.2, 1)
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_rises_falls_or_stops_for_a_moment_is_followed() {
    for change in [(15.0, 999.0, 2.0), (15.0, 999.0, 0.25), (15.0, 18.0, 0.0)] {
        meets_the_goal(Job { change, measured: 90.0, ..usual() }).await;
    }
}

#[tokio::test(start_paused = true)]
async fn processes_use_a_limit_together_and_none_is_starved() {
    let job =
        Job { warm_up: 60.0, measured: 60.0, ..Job::new(Limiter::Bucket(30.0), 60.0, 0.1, 4) };
    let figures = job.run().await;
    assert!(
        figures.used > 0.95 && figures.refused < 0.05 && figures.least_share > 0.2,
        "{figures:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn random_errors_do_not_pass_for_a_limit() {
    meets_the_goal(Job { noise: 0.01, ..usual() }).await;
    // Backoff alone would leave so much of what the workers can do.
    for (noise, unpaced) in [(0.02, 0.67), (0.3, 0.047)] {
        let job = Job {
            noise,
            workers: 20,
            status: 503,
            warm_up: 0.0,
            ..Job::new(Limiter::None, 400.0, 0.05, 1)
        };
        let figures = job.run().await;
        assert!(figures.used > 0.9 * unpaced, "{noise} {figures:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_is_used_in_spite_of_random_errors() {
    let figures = Job { noise: 0.05, warm_up: 30.0, measured: 90.0, ..usual() }.run().await;
    assert!(figures.used > 0.9 && figures.refused < 0.15, "{figures:?}");
}

#[tokio::test(start_paused = true)]
async fn a_long_window_that_says_503_fails_calls_only_until_it_has_opened_once() {
    let window = Job::new(Limiter::Window(30.0), 5.0, 0.05, 1);
    let job = |measured| Job { status: 503, workers: 10, warm_up: 30.0, measured, ..window };
    let (first, all) = (job(5.0).run().await, job(300.0).run().await);
    assert!(all.failed == first.failed && all.used > 0.9, "{first:?} {all:?}");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_only_ever_says_503_is_not_waited_for_or_flooded() {
    let rig = Rig::new();
    let server = rig.mock(|_, _| reply(503, "").after(millis(10)));
    let client = server.behind(rig.stack());
    let outcomes = rig.all((0..1_000).map(|_| client.send(ask("GET /")))).await;
    assert!(outcomes.iter().all(|outcome| status(outcome) == 503));
    assert!(rig.now() < secs(30) && server.count() < 2_200, "{:?} {}", rig.now(), server.count());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_always_refused_while_others_are_served_ends() {
    let rig = Rig::new();
    let server = rig.mock(|n, _| reply(if n == 0 { 200 } else { 429 }, "retry-after: 1"));
    let client = server.behind(rig.stack());
    rig.run(client.send(ask("GET /"))).await.unwrap();
    let report = report(&rig.run(client.send(ask("GET /"))).await);
    assert_eq!((report.attempts(), report.stop()), (14, Some(Stop::Retries)));
}

/// Ten requests a second, which it reports in `dialect`, if any.
fn ten_a_second(rig: &Rig, dialect: &'static str) -> Mock {
    let (clock, window) = (rig.clone(), parking_lot::Mutex::new((0, 0u32)));
    rig.mock(move |_, _| {
        let (now, (second, count)) = (clock.now(), &mut *window.lock());
        *count =
            if std::mem::replace(second, now.as_secs()) == now.as_secs() { *count + 1 } else { 1 };
        let reset = 1.0 - now.as_secs_f64().fract();
        let lines = dialect
            .replace("LEFT", &10u32.saturating_sub(*count).to_string())
            .replace("RESET", &format!("{reset:.9}"));
        reply(if *count <= 10 { 200 } else { 429 }, &lines).after(millis(10))
    })
}

const REPORTED: &str =
    "x-ratelimit-limit: 10\nx-ratelimit-remaining: LEFT\nx-ratelimit-reset: RESET";

#[tokio::test(start_paused = true)]
async fn an_urgent_call_passes_a_bulk_job_whatever_holds_that_back() {
    for (dialect, is_declared) in [("", false), (REPORTED, false), ("", true)] {
        for path in ["/bulk", "/me"] {
            let rig = Rig::new();
            let limit = Limit::new("api", Quota::per_second(9));
            let stack = if is_declared { rig.stack().limit(limit) } else { rig.stack() };
            let client = ten_a_second(&rig, dialect).behind(stack);
            for _ in 0..400 {
                tokio::spawn(client.send(with(ask("GET /bulk"), Priority::Low)));
            }
            rig.run(rig.sleep(millis(10_500))).await;
            for _ in 0..3 {
                let outcome = rig.run(client.send(ask(&format!("GET {path}")))).await;
                let waited = report(&outcome).waited();
                assert!(
                    status(&outcome) == 200 && waited < millis(1_200),
                    "{dialect} {is_declared} {path} {waited:?}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_stack_tells_what_it_has_learned_and_who_is_waiting() {
    for dialect in [REPORTED, ""] {
        let rig = Rig::new();
        let (stack, server) = (rig.stack().build().unwrap(), ten_a_second(&rig, dialect));
        let client = stack.wrap(server.wire.clone());
        let calls: Vec<_> = (0..300).map(|_| tokio::spawn(client.send(ask("GET /")))).collect();
        rig.run(rig.sleep(millis(20_500))).await;
        let [it] = &stack.destinations()[..] else { panic!("there is one origin and credential") };
        assert!(
            it.origin == "http://localhost:80" && (50..150).contains(&it.waiting) && !it.is_down,
            "{it:?}"
        );
        match dialect {
            REPORTED => assert_eq!((it.limit, it.remaining, it.rate), (Some(10), Some(0), None)),
            _ => assert!(it.limit.is_none() && (8.0..13.0).contains(&it.rate.unwrap()), "{it:?}"),
        }
        calls.iter().for_each(|call| call.abort());
        idle().await;
        assert_eq!((stack.destinations()[0].waiting, stack.destinations()[0].in_flight), (0, 0));
    }
}
