//! Conditions, shaped as Kubernetes shapes them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::reason::Reason;
use crate::clip;

pub const ALLOCATED: &str = "Allocated";
pub const PROGRAMMED: &str = "Programmed";
pub const POLICY_VALID: &str = "PolicyValid";
pub const FAST_PATH: &str = "FastPath";
pub const API_CONNECTED: &str = "APIConnected";
pub const PEERS_REACHABLE: &str = "PeersReachable";
pub const NETWORK_POLICY: &str = "NetworkPolicy";
pub const EGRESS_POLICY: &str = "EgressPolicy";
/// A node has this one only while it is True.
pub const TUNNEL_FALLBACK: &str = "TunnelFallback";
/// Of a pool or a class.
pub const READY: &str = "Ready";
pub const NEARLY_FULL: &str = "NearlyFull";

const MAX_MESSAGE: usize = 2048;

/// What a condition says, without its type and time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    pub holds: bool,
    pub reason: Reason,
    pub message: String,
}

impl State {
    pub fn yes(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: true, reason, message: message.into() }
    }

    pub fn no(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: false, reason, message: message.into() }
    }

    pub fn in_sync() -> Self {
        Self::yes(Reason::InSync, "")
    }

    pub fn refused(error: &anyhow::Error) -> Self {
        Self::no(Reason::KernelRefused, format!("{error:#}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Truth {
    True,
    False,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: Truth,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Timestamp,
}

impl Condition {
    pub fn holds(&self) -> bool {
        self.status == Truth::True
    }

    /// None for one that this release does not know.
    pub fn reason(&self) -> Option<Reason> {
        self.reason.parse().ok()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions(pub Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.kind == kind)
    }

    /// Returns whether anything changed. The time moves only when the status does.
    pub fn set(&mut self, kind: &str, state: &State, now: Timestamp) -> bool {
        let status = if state.holds { Truth::True } else { Truth::False };
        let old = self.get(kind);
        let new = Condition {
            kind: kind.into(),
            status,
            reason: state.reason.to_string(),
            message: clip(&state.message, MAX_MESSAGE).into(),
            last_transition_time: old.filter(|old| old.status == status).map_or(now, |old| old.last_transition_time),
        };
        if old == Some(&new) {
            return false;
        }
        self.0.retain(|condition| condition.kind != kind);
        self.0.push(new);
        let order = [
            READY,
            ALLOCATED,
            PROGRAMMED,
            POLICY_VALID,
            FAST_PATH,
            API_CONNECTED,
            PEERS_REACHABLE,
            NETWORK_POLICY,
            EGRESS_POLICY,
            TUNNEL_FALLBACK,
            NEARLY_FULL,
        ];
        self.0.sort_by_key(|condition| order.iter().position(|kind| *kind == condition.kind));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transition_time_follows_the_status_alone() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut conditions = Conditions::default();
        assert!(conditions.set(PROGRAMMED, &State::no(Reason::Starting, ""), at(1)));
        assert!(!conditions.set(PROGRAMMED, &State::no(Reason::Starting, ""), at(2)));
        assert!(conditions.set(PROGRAMMED, &State::no(Reason::Drifted, "a route"), at(3)));
        assert_eq!(conditions.get(PROGRAMMED).unwrap().last_transition_time, at(1));
        assert!(conditions.set(PROGRAMMED, &State::in_sync(), at(4)));
        assert_eq!(conditions.get(PROGRAMMED).unwrap().last_transition_time, at(4));
    }
}
