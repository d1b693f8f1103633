//! What the agent knows of its troubles beyond the text at `/status`, so that `berth doctor` need not read prose.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::status::Status;

/// Something that an operator should know, and that no condition covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub cause: String,
    /// Without one, the doctor gives the usual cure for the notice's topic.
    pub cure: Option<String>,
    /// Whether traffic is lost over it, so that the node is not healthy.
    #[serde(default)]
    pub is_fault: bool,
}

impl Notice {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), cure: None, is_fault: false }
    }

    pub fn with_cure(cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { cause: cause.into(), cure: Some(cure.into()), is_fault: false }
    }

    pub fn fault_if(self, is_fault: bool) -> Self {
        Self { is_fault, ..self }
    }

    pub fn fault(self) -> Self {
        self.fault_if(true)
    }
}

/// As `/status` shows it.
impl fmt::Display for Notice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.cause)?;
        self.cure.iter().try_for_each(|cure| write!(formatter, "; {cure}"))
    }
}

/// What a notice is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    /// A watch has been interrupted.
    Watch(Watched),
    /// A watch has met an object that it cannot decode.
    Unreadable(Watched),
    StatusWrites,
    ClaimWrites,
    BlockWrites,
    CapacityWrites,
    NetworkWrites,
    AddressWrites,
    /// The node is refused another block.
    Blocks,
    Classes,
    Drain,
    Store,
    Tunnel,
    /// The ConfigMap lacks the key of the config.
    ConfigMapKey,
    ConfigWatch,
    /// A forward chain drops by default, or by a rule.
    HostFirewall,
    /// conntrack's table is full.
    Conntrack,
    /// Masquerade has run out of ports.
    Ports,
    /// No replies come to an address in `snatAddresses`.
    SnatAddress,
    /// A block overlaps one of the node's networks.
    Ranges,
    /// Pods have lost their attachments for good.
    CutOff,
    /// ip-masq-agent's chain is still there.
    OldChain,
    /// The runtime prefers another network's configuration.
    OtherNetwork,
    Conflist,
    Metrics,
    FlowLog,
    /// The history cannot be written, or has lost events.
    History,
    /// Another program routes packets by the export table.
    ExportTable,
    /// From an agent of another release.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Watched {
    Nodes,
    Pods,
    ConfigMap,
    Classes,
    Claims,
    Allocations,
    NetworkPolicies,
    ClusterNetworkPolicies,
    Definitions,
    Namespaces,
    /// The Pods of every node.
    PeerPods,
    /// The Nodes again, for their labels.
    PeerNodes,
    EgressPolicies,
    /// The Namespaces again, for egress policy.
    EgressNamespaces,
}

/// What the node's `Programmed` is made of. The first that fails gives the reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    Rules,
    Sysctls,
    Tunnel,
    Routes,
    /// The devices of egress addresses, and the table that guards ARP for them.
    Gateway,
    Programs,
    Plugin,
    /// No other node's block overlaps another.
    PeerBlocks,
    /// There is a way to every other node.
    Peers,
    TunnelAddress,
    OldChain,
}

/// The answer to [`Request::Details`](crate::wire::Request::Details).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub status: Status,
    pub notices: Vec<(Topic, Notice)>,
    /// The part that gives `Programmed` its reason, if that is False.
    pub fault: Option<Part>,
}

/// For an agent that answers with its status alone.
impl From<Status> for Details {
    fn from(status: Status) -> Self {
        let notices = status
            .notices
            .iter()
            .map(|text| (Topic::Unknown, Notice::new(text).fault_if(status.faults.contains(text))))
            .collect();
        Self { status, notices, fault: None }
    }
}
