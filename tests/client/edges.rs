//! How a declared quota counts a call that does not go as planned.

use tower_steady::{CallTimeout, Limit, Quota};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_call_that_is_given_up_counts_from_that_moment() {
    let rig = Rig::new();
    let server = rig.then_ok([reply(200, "").after(secs(100))]);
    let client = server.behind(rig.pacer().limit(Limit::new("api", Quota::per_minute(1))));
    let impatient = with(ask("GET /"), CallTimeout::new().attempt(secs(1)));
    assert_eq!(status(&rig.run(client.send(impatient)).await), 0);
    rig.run(client.send(ask("GET /"))).await.unwrap();
    assert_eq!(server.times(), [0, 61_000]);
}

#[tokio::test(start_paused = true)]
async fn settling_a_smooth_quota_counts_only_the_difference() {
    // Ten units may go at once, and one comes back each second.
    for (settled, next) in [(7, 7_000), (2, 2_000)] {
        let rig = Rig::new();
        let server = rig.then_ok([]);
        let limit = Limit::new("api", Quota::per_second(1).smooth(20))
            .cost(|request| if request.uri.path() == "/all" { 10 } else { 4 })
            .settle(move |_| Some(settled));
        let client = server.behind(rig.pacer().limit(limit));
        for line in ["GET /", "GET /all"] {
            rig.run(client.send(ask(line))).await.unwrap();
        }
        assert_eq!(server.times(), [0, next]);
    }
}
