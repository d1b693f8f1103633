//! Shares one slow fixture among many checks.

use std::thread;
use std::time::Instant;

/// Runs functions on one fixture side by side, since each mostly waits. A failure does not hide the others.
#[macro_export]
macro_rules! together {
    ($fixture:expr, [$($check:path),+ $(,)?]) => {
        $crate::cluster::run_together($fixture, &[$((stringify!($check), $check)),+])
    };
}

pub type Check<T> = (&'static str, fn(&T));

/// The work of [`together!`](crate::together).
pub fn run_together<T: Sync>(fixture: &T, checks: &[Check<T>]) {
    let failed: Vec<&str> = thread::scope(|scope| {
        let start = |&(name, check): &Check<T>| {
            let run = move || {
                let start = Instant::now();
                check(fixture);
                println!("check {name} ... ok in {:.1?}", start.elapsed());
            };
            (name, thread::Builder::new().name(name.into()).spawn_scoped(scope, run).expect("a thread can start"))
        };
        let running: Vec<_> = checks.iter().map(start).collect();
        running.into_iter().filter_map(|(name, thread)| thread.join().is_err().then_some(name)).collect()
    });
    assert!(failed.is_empty(), "these checks failed: {failed:?}");
}
