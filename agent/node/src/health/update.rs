//! A change to what the agent says of itself. The pure machines return these, and the registry applies them.

use std::sync::Arc;

use berth_api::node_network::NodeNetwork;
use berth_dataplane::nft::EgressRules;
use berth_proto::{
    attachment::{Attachment, Hooking, Key, PodRef},
    condition::State,
    egress::AddressStatus,
    network_policy::{Isolation, NetworkPolicyStatus},
    notice::{Notice, Part, Topic},
    reason::Reason,
    status::{BlockStatus, Drift, PeerCounts},
};

#[derive(Debug, PartialEq)]
pub enum Update {
    Attachment {
        attachment: Box<Attachment>,
        allocated: State,
        programmed: State,
        /// None if no network policy selects the pod.
        isolation: Option<Isolation>,
    },
    AttachmentGone(Key),
    /// A pod was left with no attachment.
    PodFailed {
        pod: Option<PodRef>,
        reason: Reason,
        message: String,
    },
    /// An Event on a pod, or else on the Node.
    Warning {
        pod: Option<PodRef>,
        reason: Reason,
        message: String,
    },
    Repaired {
        pod: Option<PodRef>,
        drift: Drift,
    },
    /// The node's `Allocated`, and the blocks behind it.
    Blocks {
        allocated: State,
        blocks: Vec<BlockStatus>,
    },
    Capacity {
        advertised: Option<u64>,
        grows: bool,
    },
    Peers(PeerCounts),
    NetworkPolicy(NetworkPolicyStatus),
    /// None without EgressPolicies.
    EgressRules(Option<Arc<EgressRules>>),
    EgressAddresses(Vec<AddressStatus>),
    Network(NodeNetwork),
    /// One of the node's conditions, or None if it no longer has it.
    Condition(&'static str, Option<State>),
    /// The condition `FastPath`.
    FastPath(State),
    /// Whether the programs are on a pod's veth, which has this index.
    Hooking {
        key: Key,
        index: u32,
        hooking: Hooking,
    },
    /// One part of the node's `Programmed`.
    Part(Part, State),
    /// All the notices on a topic.
    Notices(Topic, Vec<Notice>),
    /// Why the agent is not ready yet, or None once this no longer holds it up.
    Pending(&'static str, Option<String>),
    /// This loop still turns.
    Alive(&'static str),
}
