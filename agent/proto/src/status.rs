//! The document at `/status`.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    attachment::{Hooking, Key},
    condition::{Condition, Conditions},
    network_policy::{Isolation, NetworkPolicyStatus},
    verdict::Verdict,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    /// The Node's name, or the host's.
    pub node: String,
    pub conditions: Conditions,
    pub blocks: Vec<BlockStatus>,
    /// The Node's `berth.dev/ip` as the API has it: how many pods the scheduler may put here. Absent when standalone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advertised: Option<u64>,
    /// Whether a node-block class gives the node more blocks as it needs them.
    pub grows: bool,
    pub attachments: Vec<AttachmentStatus>,
    pub policy: PolicyStatus,
    /// None where the agent does not deal with network policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_policy: Option<NetworkPolicyStatus>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub egress_addresses: Vec<crate::egress::AddressStatus>,
    pub fast_path: FastPathStatus,
    pub peers: PeerCounts,
    pub repairs: BTreeMap<String, u64>,
    pub notices: Vec<String>,
    /// Those of the notices over which traffic is lost.
    pub faults: Vec<String>,
    /// None from an agent of the first release.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    pub events: Vec<Event>,
    pub settings: Settings,
}

/// The flags that tell `berth doctor` where to look.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    pub masquerade_only: bool,
    /// None when the ConfigMap is watched instead.
    pub masq_config: Option<PathBuf>,
    pub masq_chain: String,
    pub cni_conf_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockStatus {
    pub cidr: IpNet,
    pub capacity: String,
    pub used: String,
    /// The first and last address of the static band.
    #[serde(default, rename = "staticBand", skip_serializing_if = "Option::is_none")]
    pub static_band: Option<[IpAddr; 2]>,
    /// The free addresses that were released last, newest first.
    #[serde(default)]
    pub released: Vec<IpAddr>,
    /// Whether the block is on its way back, and so gives out no address.
    #[serde(default)]
    pub draining: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachmentStatus {
    #[serde(flatten)]
    pub key: Key,
    /// `namespace/name`, or empty.
    pub pod: String,
    #[serde(rename = "podUID", default, skip_serializing_if = "String::is_empty")]
    pub pod_uid: String,
    pub addresses: Vec<IpAddr>,
    pub host_interface: String,
    pub conditions: Conditions,
    pub fast_path: Hooking,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Traffic>,
    /// None if no policy selects the pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_policy: Option<Isolation>,
}

impl AttachmentStatus {
    /// The first condition that does not hold.
    pub fn fault(&self) -> Option<&Condition> {
        self.conditions.0.iter().find(|condition| !condition.holds())
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub sent: Counts,
    pub received: Counts,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub fast_packets: u64,
    pub fast_bytes: u64,
    pub stack_packets: u64,
    pub stack_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyStatus {
    pub source: String,
    pub version: String,
    pub ranges: usize,
    pub warnings: Vec<String>,
    pub writes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FastPathStatus {
    pub hook: String,
    pub uplinks: Vec<String>,
    pub map_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerCounts {
    pub direct: usize,
    pub tunnelled: usize,
}

/// A failure or a repair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub reason: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod: String,
}

/// Something in the kernel that is not as berth made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drift {
    /// The key under which its repair is counted.
    pub kind: &'static str,
    pub what: String,
}

/// Why berth dropped a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dropped {
    ForgedSource,
    /// Invalid to conntrack, so it would have left with the pod's address.
    Untranslatable,
    TunnelSender,
    /// The fast path could not finish rewriting it.
    FastPathRewrite,
}

impl Traffic {
    /// Joins each count with its like in `other`.
    pub fn join(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        let counts = |own: Counts, other: Counts| Counts {
            fast_packets: join(own.fast_packets, other.fast_packets),
            fast_bytes: join(own.fast_bytes, other.fast_bytes),
            stack_packets: join(own.stack_packets, other.stack_packets),
            stack_bytes: join(own.stack_bytes, other.stack_bytes),
        };
        Self { sent: counts(self.sent, other.sent), received: counts(self.received, other.received) }
    }
}
