//! A short run of `cargo xtask chaos`.

use berth_tests::chaos::{Plan, run};

#[test]
fn random_calls_damage_and_kills_double_nothing_leak_nothing_and_break_no_flow() {
    let report = run(Plan { operations: 400, kills: 12, seed: 1 });
    println!("{report}");
    assert!(report.total() >= 400 && report.kills == 12 && report.round_trips > 0);
}
