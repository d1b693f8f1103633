//! berth on real Kubernetes. A cluster is slow to start, so each test runs many named checks on one.

mod api_faults;
mod cloud_provider;
mod install;
mod kubeadm;
mod kubectl;
mod masquerade_only;
mod nodes;
mod policy;
mod reports;
mod traffic;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

/// Runs functions on one fixture, in order. A failure does not hide the checks after it.
macro_rules! checks {
    ($fixture:expr, [$($check:path),+ $(,)?]) => {
        $crate::run_checks($fixture, &[$((stringify!($check), |fixture| $check(fixture))),+])
    };
}
use checks;

type Check<T> = (&'static str, fn(&mut T));

fn run_checks<T>(mut fixture: T, checks: &[Check<T>]) {
    let mut failed = Vec::<&str>::new();
    for (name, check) in checks {
        let start = Instant::now();
        let passed = catch_unwind(AssertUnwindSafe(|| check(&mut fixture))).is_ok();
        println!("check {name} ... {} in {:.1?}", if passed { "ok" } else { "FAILED" }, start.elapsed());
        failed.extend((!passed).then_some(*name));
        // Each failure may have waited for minutes, and by now they probably share a cause.
        assert!(failed.len() < 3, "gave up after these checks failed: {failed:?}");
    }
    assert!(failed.is_empty(), "these checks failed: {failed:?}");
}
