//! Which kinds are watched, and which of them have been listed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::messages::{Kind, Run};

/// An API server that has just started refuses everything for a moment. That must not end enforcement.
const REFUSAL_GRACE: Duration = Duration::from_secs(10);
/// A watch outlasts its last use by this much, so that a pod which is replaced does not cost a new list.
const LINGER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Lists {
    listed: BTreeSet<Kind>,
    /// Since when the API server has refused each watch.
    forbidden: BTreeMap<Kind, Instant>,
    /// The watches that run on demand, each with the time at which it is to stop.
    running: BTreeMap<Kind, (Run, Option<Instant>)>,
    last_run: Run,
}

impl Lists {
    pub fn is_current(&self, kind: Kind, run: Run) -> bool {
        run == 0 || self.running.get(&kind).is_some_and(|(current, _)| *current == run)
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.listed.contains(&kind)
    }

    pub fn set_listed(&mut self, kind: Kind) {
        self.listed.insert(kind);
    }

    pub fn set_forbidden(&mut self, kind: Kind, is_forbidden: bool, now: Instant) {
        if is_forbidden {
            self.forbidden.entry(kind).or_insert(now);
        } else {
            self.forbidden.remove(&kind);
        }
    }

    pub fn forbidden(&self) -> impl Iterator<Item = Kind> {
        self.forbidden.keys().copied()
    }

    /// Whether the agent lacks the right to this list, and goes on without it. If that `ends_enforcement`, the refusal
    /// must have lasted, and must not be one of everything.
    pub fn does_without(&self, kind: Kind, ends_enforcement: bool, now: Instant) -> bool {
        let is_sure = |since: &Instant| !ends_enforcement || (now >= *since + REFUSAL_GRACE && self.has(Kind::OwnPods));
        !self.has(kind) && self.forbidden.get(&kind).is_some_and(is_sure)
    }

    /// Starts or keeps the watch while it `is_needed`, and stops it a while later, or at once unless it `may_linger`.
    /// Returns whether it has stopped.
    pub fn demand(&mut self, kind: Kind, is_needed: bool, may_linger: bool, now: Instant) -> bool {
        if is_needed && !self.running.contains_key(&kind) {
            self.last_run += 1;
            self.running.insert(kind, (self.last_run, None));
        }
        let Some((_, end)) = self.running.get_mut(&kind) else { return false };
        *end = (!is_needed).then(|| end.unwrap_or(now + LINGER));
        let stops = end.is_some_and(|end| end <= now || !may_linger);
        if stops {
            self.running.remove(&kind);
            self.listed.remove(&kind);
            self.forbidden.remove(&kind);
        }
        stops
    }

    pub fn watches(&self) -> BTreeMap<Kind, Run> {
        self.running.iter().map(|(kind, (run, _))| (*kind, *run)).collect()
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let graces = self.forbidden.values().map(|since| *since + REFUSAL_GRACE).filter(|end| *end > now);
        self.running.values().filter_map(|(_, end)| *end).chain(graces).min()
    }
}
