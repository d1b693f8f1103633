//! Whether a node is healthy. `berth status`, the page, `kubectl berth` and the doctor all go by this.

use serde::{Deserialize, Serialize};

use crate::{
    condition::{Condition, FAST_PATH, PEERS_REACHABLE},
    findings::Severity,
    reason::Reason,
    status::Status,
};

impl Condition {
    /// How bad it is on a node. None if it holds, or if the operator has turned the thing off.
    pub fn severity(&self) -> Option<Severity> {
        // Without the fast path traffic is only slower, and without probes only untested.
        let is_harmless = self.kind == FAST_PATH
            || (self.kind == PEERS_REACHABLE && self.reason == Reason::Unsupported)
            // No node can mend these two, and the first is the state of every upgrade until its manifests are applied.
            || matches!(self.reason(), Some(Reason::Forbidden | Reason::UnsupportedRule));
        (!self.holds() && self.reason != Reason::Disabled).then(|| Severity::fault_if(!is_harmless))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// The worst that there is. None if there is nothing to look at.
    pub severity: Option<Severity>,
    /// Such as `Healthy` or `Not Programmed`.
    pub summary: String,
}

impl Verdict {
    pub fn of(status: &Status) -> Self {
        let with = |severity| status.conditions.0.iter().filter(move |it| it.severity() == Some(severity));
        let failing: Vec<&str> = with(Severity::Fault).map(|it| it.kind.as_str()).collect();
        let warnings = with(Severity::Warning).count() + status.notices.len() + status.policy.warnings.len();
        let (severity, summary) = if !failing.is_empty() {
            (Some(Severity::Fault), format!("Not {}", failing.join(", not ")))
        } else if status.attachments.iter().any(|it| it.fault().is_some()) {
            (Some(Severity::Fault), "Faulty pods".into())
        } else if !status.faults.is_empty() {
            (Some(Severity::Fault), "Not healthy".into())
        } else if warnings > 0 {
            (
                Some(Severity::Warning),
                format!("Healthy, with {warnings} warning{}", if warnings == 1 { "" } else { "s" }),
            )
        } else {
            (None, "Healthy".into())
        };
        Self { severity, summary }
    }

    pub fn is_healthy(&self) -> bool {
        self.severity != Some(Severity::Fault)
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::condition::{API_CONNECTED, State};

    fn summary(failing: &[(&str, Reason)], notices: &[&str], faults: &[&str]) -> String {
        let texts = |texts: &[&str]| texts.iter().map(ToString::to_string).collect();
        let mut status = Status { notices: texts(notices), faults: texts(faults), ..Status::default() };
        for (kind, reason) in failing {
            status.conditions.set(kind, &State::no(*reason, ""), Timestamp::UNIX_EPOCH);
        }
        Verdict::of(&status).summary
    }

    #[test]
    fn only_what_loses_no_traffic_leaves_a_node_healthy() {
        assert_eq!(summary(&[(FAST_PATH, Reason::Disabled)], &[], &[]), "Healthy");
        assert_eq!(summary(&[(FAST_PATH, Reason::Unsupported)], &["a"], &[]), "Healthy, with 2 warnings");
        assert_eq!(summary(&[], &["a", "b"], &["b"]), "Not healthy");
        let both = [(PEERS_REACHABLE, Reason::TunnelBlocked), (API_CONNECTED, Reason::Disconnected)];
        assert_eq!(summary(&both, &[], &[]), "Not APIConnected, not PeersReachable");
    }
}
