//! An ordinary application on each store outside the process. Run it through `benches/versus/run`.
//!
//! The application has one thread on the first core, and the store has the second.

mod app;
mod floors;
mod overload;
mod peers;
mod rows;
mod servers;

use versus::table::{Table, has_flag};

fn main() {
    let mut table = Table::default();
    // SQLite's log is synced in blocking threads.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().on_thread_start(|| servers::pin("1")).build().unwrap();
    let report = runtime.spawn(async move {
        match has_flag("--overload") {
            true => overload::report(&mut table).await,
            false => rows::report(&mut table).await,
        }
    });
    runtime.block_on(report).unwrap();
}
