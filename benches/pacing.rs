//! How much of an unreported limit a bulk job uses, and how many refusals it draws. Time is simulated
//! and chance is seeded, so the figures are the same on any machine.
//!
//! `cargo bench --bench pacing`

#[path = "common/limited.rs"]
mod limited;

use limited::{Figures, Job, Limiter};

fn run(job: Job) -> Figures {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(job.run())
}

/// Bold if it misses the goal: 90% used, under 5% refused, and no call failed.
fn cell(figures: Figures, noise: f64) -> String {
    let Figures { used, refused, failed, .. } = figures;
    let failures = if failed > 0 { format!(", {failed} failed") } else { String::new() };
    let text = format!("{:.0} / {:.1}{failures}", used.min(1.0) * 100.0, refused * 100.0);
    if used < 0.9 || refused - noise >= 0.05 || failed > 0 { format!("**{text}**") } else { text }
}

fn main() {
    println!(
        "| Rate | Latency | 1 process | 2 | 8 | Least share of 8 |\n|--:|--:|--:|--:|--:|--:|"
    );
    for rate in [1.0, 30.0, 500.0, 5000.0f64] {
        for latency in [0.002, 0.1, 2.0] {
            let jobs = [1, 2, 8].map(|processes| {
                Job::new(Limiter::Bucket((rate / 6.0).max(5.0)), rate, latency, processes)
            });
            let figures = jobs.map(run);
            let cells = figures.map(|figures| cell(figures, 0.0)).join(" | ");
            println!(
                "| {rate}/s | {} ms | {cells} | {:.0}% |",
                latency * 1000.0,
                figures[2].least_share * 100.0
            );
        }
    }
    let usual = Job { status: 503, ..Job::new(Limiter::Bucket(20.0), 100.0, 0.05, 1) };
    let changing = |change| Job { change, measured: 70.0, ..usual };
    let places = |places, processes| Job {
        status: 503,
        ..Job::new(Limiter::Places(places), places / 0.2, 0.2, processes)
    };
    let window = |seconds, rate| Job {
        warm_up: seconds,
        measured: 600.0,
        ..Job::new(Limiter::Window(seconds), rate, 0.05, 1)
    };
    println!("\n| Server | Result |\n|---|--:|");
    for (name, job) in [
        ("100/s, rising to 400/s", changing((20.0, 99.0, 4.0))),
        ("100/s, falling to 25/s", changing((20.0, 99.0, 0.25))),
        ("100/s, with an outage of 3 s", changing((20.0, 23.0, 0.0))),
        ("100/s, and 2% random 503s", Job { noise: 0.02, ..usual }),
        ("100/s, and 5% random 503s", Job { noise: 0.05, ..usual }),
        (
            "30/s, with `Retry-After: 1`",
            Job { retry_after: Some(1), ..Job::new(Limiter::Bucket(5.0), 30.0, 0.05, 1) },
        ),
        ("10/s with no burst at all", Job::new(Limiter::Bucket(1.0), 10.0, 0.002, 1)),
        ("100/s with no burst at all", Job::new(Limiter::Bucket(1.0), 100.0, 0.002, 1)),
        ("5/s with a burst of 2, 8 processes", Job::new(Limiter::Bucket(2.0), 5.0, 0.1, 8)),
        (
            "30/s, refused with 503, 8 processes",
            Job { status: 503, seed: 2, ..Job::new(Limiter::Bucket(5.0), 30.0, 0.1, 8) },
        ),
        ("100 in each second", window(1.0, 100.0)),
        ("50 in each 10 s", window(10.0, 5.0)),
        ("60 in each minute", window(60.0, 1.0)),
        ("600 in each minute, refused with 503", Job { status: 503, ..window(60.0, 10.0) }),
        ("600 in each minute", window(60.0, 10.0)),
        ("1 at once", places(1.0, 1)),
        ("10 at once", places(10.0, 1)),
        ("100 at once", places(100.0, 1)),
        ("10 at once, 4 processes", places(10.0, 4)),
        ("100 at once, 4 processes", places(100.0, 4)),
    ] {
        println!("| {name} | {} |", cell(run(job), job.noise));
    }
    // Without a limit, the workers are the only bound.
    let free =
        Job { workers: 20, status: 503, warm_up: 0.0, ..Job::new(Limiter::None, 400.0, 0.05, 1) };
    println!(
        "| no limit, with an outage of 2 s in 30 | {} |",
        cell(run(Job { change: (5.0, 7.0, 0.0), ..free }), 0.0)
    );
}
