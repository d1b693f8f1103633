//! What the status says of NetworkPolicy and ClusterNetworkPolicy.

use std::{fmt, net::IpAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const NAMES_SHOWN: usize = 10;

/// As the pod that a policy selects sees it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn pick<T>(self, ingress: T, egress: T) -> T {
        match self {
            Self::Ingress => ingress,
            Self::Egress => egress,
        }
    }
}

/// The policies that select a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Isolation {
    pub ingress: Selecting,
    pub egress: Selecting,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Selecting {
    pub count: usize,
    /// The first ten, in the order in which they decide.
    pub first: Vec<String>,
}

impl Isolation {
    pub fn of<T: fmt::Display>(ingress: &[T], egress: &[T]) -> Self {
        let [ingress, egress] = [ingress, egress]
            .map(|all| Selecting { count: all.len(), first: all.iter().take(NAMES_SHOWN).map(T::to_string).collect() });
        Self { ingress, egress }
    }

    /// Such as `ingress and egress`. None if no policy selects the pod.
    pub fn directions(&self) -> Option<&'static str> {
        match (self.ingress.count, self.egress.count) {
            (0, 0) => None,
            (_, 0) => Some("ingress"),
            (0, _) => Some("egress"),
            _ => Some("ingress and egress"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkPolicyStatus {
    /// Whether denied flows are only reported.
    pub audit: bool,
    /// Of both kinds, in the whole cluster.
    pub policies: usize,
    /// The latest, oldest first.
    pub denied: Vec<DeniedFlow>,
}

/// The packets that one source has sent to one port, and that policy has denied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeniedFlow {
    /// Of the latest packet.
    pub time: Timestamp,
    /// Of the packets that were logged. The log has a limited rate.
    pub count: u64,
    pub direction: Direction,
    pub source: IpAddr,
    /// `namespace/name`, or empty if the address is no pod's.
    pub source_pod: String,
    pub destination: IpAddr,
    pub destination_pod: String,
    /// A name such as `tcp`, or else a number.
    pub protocol: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// Names the policy.
    pub why: String,
}
