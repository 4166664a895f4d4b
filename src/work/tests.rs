use super::stage::{Expiry, Stage};

#[test]
fn a_handler_expects_to_run_on_exactly_when_its_timeout_would_let_it() {
    for (is_marked, has_started) in [(false, false), (false, true), (true, false), (true, true)] {
        let stage = Stage::default();
        if is_marked {
            stage.mark();
        }
        if has_started {
            stage.start();
        }
        assert_eq!(stage.runs_on(), stage.expire() == Expiry::RunsOn, "{is_marked} {has_started}");
    }
}
