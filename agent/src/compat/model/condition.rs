//! A reason was any text, and is now one of a list.

use std::{
    collections::BTreeSet,
    sync::{Mutex, PoisonError},
};

pub use berth_proto::condition::{ALLOCATED, Condition, FAST_PATH, POLICY_VALID, PROGRAMMED, Truth};
use berth_proto::{condition as today, reason::Reason};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A reason that is not on the list crosses today's code as this one, with a tag in the message: `[Reason] message`.
const STAND_IN: Reason = Reason::InternalError;
static UNLISTED: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());

pub(in crate::compat) fn tag(reason: &'static str, message: String) -> (Reason, String) {
    if let Ok(reason) = reason.parse() {
        return (reason, message);
    }
    UNLISTED.lock().unwrap_or_else(PoisonError::into_inner).insert(reason);
    (STAND_IN, format!("[{reason}] {message}"))
}

/// Takes the tag out of `message`, and returns the reason that it names.
pub(in crate::compat) fn untag(reason: &str, message: &mut String) -> Option<&'static str> {
    let unlisted = (reason == STAND_IN.as_str()).then(|| UNLISTED.lock().unwrap_or_else(PoisonError::into_inner))?;
    let (at, reason) = unlisted.iter().filter_map(|it| Some((message.find(&format!("[{it}] "))?, *it))).min()?;
    message.replace_range(at..at + reason.len() + "[] ".len(), "");
    Some(reason)
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

impl State {
    pub fn yes(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: true, reason, message: message.into() }
    }

    pub fn no(reason: &'static str, message: impl Into<String>) -> Self {
        Self { holds: false, reason, message: message.into() }
    }

    pub fn in_sync() -> Self {
        today::State::in_sync().into()
    }

    pub fn refused(error: &anyhow::Error) -> Self {
        today::State::refused(error).into()
    }
}

impl From<today::State> for State {
    fn from(today::State { holds, reason, mut message }: today::State) -> Self {
        Self { holds, reason: untag(reason.as_str(), &mut message).unwrap_or(reason.as_str()), message }
    }
}

impl From<State> for today::State {
    fn from(State { holds, reason, message }: State) -> Self {
        let (reason, message) = tag(reason, message);
        Self { holds, reason, message }
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    pub fn set(&mut self, kind: &str, state: &State, now: Timestamp) -> bool {
        // A condition holds its reason as text, which can be put in afterwards.
        let mut new = today::Conditions(self.0.clone());
        new.set(kind, &today::State { holds: state.holds, reason: STAND_IN, message: state.message.clone() }, now);
        new.0.iter_mut().filter(|it| it.kind == kind).for_each(|it| it.reason = state.reason.into());
        let has_changed = new.get(kind) != self.get(kind);
        if has_changed {
            self.0 = new.0;
        }
        has_changed
    }
}

impl From<today::Conditions> for Conditions {
    fn from(today::Conditions(mut conditions): today::Conditions) -> Self {
        for Condition { reason, message, .. } in &mut conditions {
            untag(reason, message).inspect(|unlisted| *reason = (*unlisted).into());
        }
        Self(conditions)
    }
}

impl From<Conditions> for today::Conditions {
    fn from(conditions: Conditions) -> Self {
        Self(conditions.0)
    }
}
