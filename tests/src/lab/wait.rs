//! Waiting on conditions.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

/// How long to wait for something that must happen. Generous, for loaded and emulated machines.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `done`, or panics naming `what`.
#[track_caller]
pub fn wait_for(what: &str, mut done: impl FnMut() -> bool) {
    wait_some(what, || done().then_some(()));
}

/// Polls until `probe` gives a value, or panics naming `what`.
#[track_caller]
pub fn wait_some<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, probe)
}

/// [`wait_some`] with a limit of its own.
#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        // Read first, so that a probe always follows a stall of the whole machine.
        let waited = start.elapsed();
        if let Some(value) = probe() {
            return value;
        }
        assert!(waited < limit, "waited {limit:?} for {what}");
        sleep((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// This moment, in a form that `berth history --at` reads.
pub fn unix_time() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().expect("the clock is set");
    format!("@{}.{:06}", now.as_secs(), now.subsec_micros())
}
