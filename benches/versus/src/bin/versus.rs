//! Everything that is timed. Run it through `benches/versus/run`.

use std::process::Command;

use serde_json::Value;
use versus::table::{Table, has_flag, hundredths, whole};
use versus::timing::{in_task, is_wanted, overhead, prepare, rounds};
use versus::{Workload, floors, loopback, stalls, workloads};

const ROUNDS: usize = 51;

fn main() {
    let mut table = Table::default();
    if has_flag("--http") {
        return loopback::report(&mut table);
    }
    if has_flag("--stalls") {
        return stalls::report(&mut table);
    }
    for workload in workloads().filter(|workload| is_wanted(workload.name)) {
        if has_flag("--profile") {
            in_task(profile(workload));
            continue;
        }
        let (peer, ours, floor) = in_task(async {
            let mut sides = Vec::from(workload.warm_sides().await);
            if let Some(mut floor) = floors::of(workload.name) {
                floor.run(workload.warm_up).await;
                sides.push(floor);
            }
            let times = rounds(&mut sides, ROUNDS, workload.batch).await;
            let added = |side: &Vec<f64>| overhead(side, &times[0]);
            (added(&times[1]), added(&times[2]), times.get(3).map(added))
        });
        let [peer_allocations, our_allocations] = allocations(workload).unwrap_or_default();
        table.row(&[
            ("workload", workload.name.into()),
            ("peer_ns", whole(peer)),
            ("our_ns", whole(ours)),
            // An overhead too small to measure counts as a nanosecond.
            ("ratio", hundredths(peer / ours.max(1.0))),
            ("floor_ns", floor.map_or(Value::Null, whole)),
            ("peer_allocations", peer_allocations),
            ("our_allocations", our_allocations),
            ("peer", workload.peer.into()),
        ]);
    }
}

/// Runs our side alone, for a profiler.
async fn profile(workload: &Workload) {
    let [_, _, mut ours] = (workload.sides)();
    ours.run(workload.warm_up).await;
    for _ in 0..ROUNDS * 2 {
        prepare(&mut ours).await;
        ours.run(workload.batch).await;
    }
}

/// Counted by another program, as a counting allocator would slow whoever allocates most.
fn allocations(workload: &Workload) -> Option<[Value; 2]> {
    let heap = std::env::current_exe().ok()?.with_file_name("heap");
    let output = Command::new(heap).args(["--allocations", workload.name]).output().ok()?;
    serde_json::from_slice(&output.stdout).ok()
}
