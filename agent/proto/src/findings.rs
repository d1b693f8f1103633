//! What `berth doctor` finds. `kubectl berth doctor` reads it from every node.

use serde::{Deserialize, Serialize};

/// How the agent's notice of a ConfigMap with the wrong key starts.
pub const MISNAMED_KEY: &str = "the ConfigMap has no key named config";
pub const RENAME_KEY: &str = "rename the key to config, with `kubectl -n kube-system edit configmap ip-masq-agent`";
pub const RENUMBER: &str =
    "renumber that network or the pods (--cluster-cidr), or remove the device if it is left over";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something is broken, or does not do what it was told.
    Fault,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// Set where a report covers several nodes.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node: String,
    pub check: String,
    pub severity: Severity,
    pub cause: String,
    pub cure: String,
}

impl Finding {
    pub fn new(severity: Severity, cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { node: String::new(), check: String::new(), severity, cause: cause.into(), cure: cure.into() }
    }

    pub fn of(self, check: &str) -> Self {
        Self { check: check.into(), ..self }
    }
}

impl Severity {
    pub fn fault_if(is_fault: bool) -> Self {
        if is_fault { Self::Fault } else { Self::Warning }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub faults: usize,
    pub warnings: usize,
    pub checks: Vec<String>,
    /// Faults first.
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn new(checks: impl IntoIterator<Item: Into<String>>, mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| finding.severity);
        let faults = findings.iter().filter(|finding| finding.severity == Severity::Fault).count();
        Self {
            faults,
            warnings: findings.len() - faults,
            checks: checks.into_iter().map(Into::into).collect(),
            findings,
        }
    }
}
