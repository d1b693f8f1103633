//! What the node knows of one flow, from which [`explain`](super::explain) works out its answer.

use std::net::IpAddr;

use berth_proto::{
    attachment::Hooking,
    explain::{Flow, Step},
    kernel::Set,
};
use ipnet::IpNet;
use serde::Serialize;

use crate::{
    egress::Outcome,
    network::{Decision, Protocol},
};

/// A pod on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalPod {
    /// `namespace/name`, or else the container's ID.
    pub name: String,
    pub container_id: String,
    pub addresses: Vec<IpAddr>,
    pub device: String,
    pub hooking: Hooking,
}

/// The pod's own end of its veth, as it is now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Inside {
    pub name: String,
    pub up: bool,
    pub addresses: Vec<IpAddr>,
    pub way_out: WayOut,
}

/// Where a pod's own routes send a packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum WayOut {
    Veth,
    /// Another of the pod's devices, such as a VPN's.
    Other(String),
    NoRoute,
    /// The pod's namespace has no path that can be opened from here.
    Unknown,
}

/// The result of the kernel's route lookup for one packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    Out(Hop),
    /// The node has the address.
    Here,
    /// The kernel would not send it. Holds the unreachable or blackhole route to blame, if there is one.
    Refused(Option<Matched>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    pub device: String,
    pub index: u32,
    pub via: Option<IpAddr>,
    pub route: Option<Matched>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matched {
    pub to: IpNet,
    pub table: u32,
    pub metric: u32,
    pub ours: bool,
}

/// Another program's chain that would drop or translate a packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Obstacle {
    /// Such as "the chain FORWARD of iptables-nft".
    pub chain: String,
    pub effect: Effect,
    /// False if a rule that berth cannot judge may decide otherwise.
    pub certain: bool,
    pub cure: String,
}

impl Obstacle {
    /// For one that drops: what it does to pods, and whether their traffic is surely lost over it.
    pub fn harm(&self) -> (String, bool) {
        let chain = &self.chain;
        match self.effect {
            Effect::DropsByPolicy => {
                (format!("{chain} has the policy DROP, and no rule lets all pods' traffic through"), true)
            }
            _ if self.certain => (format!("a rule in {chain} drops pods' traffic"), true),
            _ => (format!("a rule in {chain} drops the pods' traffic that no earlier rule accepts"), false),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Effect {
    DropsByPolicy,
    DropsByRule,
    Masquerades,
    /// SNAT, to an address that the rule names.
    Translates,
}

/// What kube-proxy's rules say of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Known,
    /// It has a port whose connections are refused for lack of endpoints.
    LacksEndpoints,
}

/// What network policy says of the flow.
#[derive(Clone, Debug)]
pub struct PolicyVerdicts {
    /// Whether what it denies passes all the same.
    pub audits: bool,
    pub port: Option<(Protocol, u16)>,
    /// The receiver's ingress and the sender's egress. None for an end that is no pod that this node knows.
    pub sides: [Option<Decision>; 2],
}

/// The EgressPolicy that wins for the flow.
#[derive(Clone, Debug)]
pub struct EgressVerdict {
    pub policy: String,
    pub outcome: Outcome,
    pub gateway: Gateway,
}

/// Where an egress address is served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gateway {
    Nowhere,
    Here,
    Node(String),
}

/// All that decides what happens to the packets from one address to another.
#[derive(Clone, Debug)]
pub struct Facts {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub port: Option<u16>,
    /// Where the packets go: the destination, or the endpoint that conntrack shows in its place.
    pub target: IpAddr,
    pub sender: Option<LocalPod>,
    pub receiver: Option<LocalPod>,
    /// The pod's own end of the veth, for the sender and for the receiver.
    pub insides: [Option<Inside>; 2],
    /// The route back to the source.
    pub back: Way,
    pub way: Way,
    /// The sysctl that keeps the node from forwarding these packets.
    pub forwarding_off: Option<String>,
    pub masquerade_only: bool,
    /// Whether berth's table masquerades this family; None without the table.
    pub table: Option<bool>,
    /// Those of the table's sets that hold the target, the outgoing device (`Uplinks`) or the source (`Stable`).
    pub sets: Vec<Set>,
    pub is_from_a_block: bool,
    /// The address that masquerading would pick.
    pub device_address: Option<IpAddr>,
    pub firewall: Option<Obstacle>,
    pub reply_firewall: Option<Obstacle>,
    /// None if there are no policies.
    pub network_policy: Option<PolicyVerdicts>,
    pub egress: Option<EgressVerdict>,
    pub rival: Option<Obstacle>,
    pub service: Option<Service>,
    pub flows: Vec<Flow>,
    /// Why the node has no fast path.
    pub fast_path_off: Option<String>,
    /// Remarks on the agent and its config, to print with the answer.
    pub notes: Vec<Step>,
}
