//! Keeps settings under `/proc/sys/net`. Most send no notification, so callers poll.

use std::{collections::BTreeSet, time::Instant};

use berth_dataplane::sysctl;
use berth_proto::{condition::State, status::Drift};

use crate::{health::StatusRegistry, repair::RateLimiter};

#[derive(Default)]
pub struct Sysctls {
    /// The values that have been right once. Losing one is drift, and being asked for a new one is not.
    settled: BTreeSet<(String, String)>,
    repairs: RateLimiter,
}

impl Sysctls {
    /// `show` publishes the condition of the settings, before a repair and after it.
    pub fn keep(&mut self, status: &StatusRegistry, wanted: &[(String, impl AsRef<str>)], mut show: impl FnMut(State)) {
        let wanted: Vec<(String, String)> =
            wanted.iter().map(|(path, it)| (path.clone(), it.as_ref().into())).collect();
        let wrong = wanted.iter().filter(|(path, value)| !sysctl::read(path).is_ok_and(|now| now == *value));
        let wrong: Vec<_> = wrong.collect();
        let drift = |path: &str| Drift { kind: "sysctl", what: format!("the sysctl net/{path}") };
        let drifted = wrong.iter().find(|setting| self.settled.contains(*setting));
        if let Some((path, _)) = drifted {
            let (state, held_until) = self.repairs.begin_repair(&drift(path), Instant::now());
            show(state);
            if held_until.is_some() {
                return;
            }
        }
        if let Err(error) = wrong.iter().try_for_each(|(path, value)| sysctl::write(path, value)) {
            return show(State::refused(&error));
        }
        wrong.iter().filter(|_| drifted.is_some()).for_each(|(path, _)| status.repaired(None, &drift(path)));
        show(State::in_sync());
        self.settled = wanted.into_iter().collect();
    }
}
