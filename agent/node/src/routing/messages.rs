//! What the node's state and the routing loop say to each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_api::objects::{Node, ObjectCondition};
use berth_proto::{
    condition::{PEERS_REACHABLE, State, TUNNEL_FALLBACK},
    egress::EgressAddress,
    net::Family,
    reason::Reason,
    wire::Failure,
};
use ipnet::IpNet;

use super::{
    fallback::Fallback,
    peers::{NodeFacts, TunnelMode},
};
use crate::{
    claims::{messages::NodeId, placement::Moves},
    cluster::listed::Listed,
    egress::messages::Routed,
};

#[derive(Clone, Copy)]
pub struct RoutingSettings {
    /// None leaves routing between nodes to something else.
    pub tunnel_mode: Option<TunnelMode>,
    pub tunnel_port: u16,
    /// The packet mark bit that is berth's.
    pub mark: u32,
    /// Whether to make only the routes and rules that the first release can remove.
    pub prepares_rollback: bool,
    /// For pods, in place of the one that fits the network.
    pub mtu: Option<u32>,
    /// The kernel table that lists what this node should announce.
    pub export_table: Option<u32>,
}

/// What a Node's conditions say of how to treat it. The default is for a node that the flags name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerTraits {
    /// Whether it is Ready, and its rules answer probes. The first release would pass them on to a pod.
    pub takes_probes: bool,
    /// Whether it has found that its link drops pods' addresses.
    pub wants_tunnel: bool,
}

impl Default for PeerTraits {
    fn default() -> Self {
        Self { takes_probes: true, wants_tunnel: false }
    }
}

impl PeerTraits {
    pub fn of(node: &Node) -> Self {
        let answers = |it: &ObjectCondition| it.reason != Reason::Disabled && it.reason != Reason::Unsupported;
        Self {
            takes_probes: node.is_ready() && node.berths_condition(PEERS_REACHABLE).is_some_and(answers),
            wants_tunnel: node.berths_condition(TUNNEL_FALLBACK).is_some_and(|it| it.reason == Reason::AllPeers),
        }
    }
}

#[derive(Debug)]
pub enum RoutingCommand {
    /// Comes first. `probes` has the condition of a node that cannot probe.
    Start {
        fallback: Fallback,
        probes: Result<(), State>,
    },
    RulesInForce(bool),
    /// Comes before the same Node's facts. None for one that has gone.
    Traits(String, Option<PeerTraits>),
    /// This node. `pooled` has the families in which blocks come from pools.
    Local {
        addresses: Vec<IpAddr>,
        blocks: Vec<IpNet>,
        pooled: Vec<Family>,
        /// False after a reboot, while the blocks may have become another node's.
        are_confirmed: bool,
    },
    /// Every other node. Until this has come, none is known to be gone.
    Peers(Listed<String, NodeFacts>),
    Peer(String, Option<NodeFacts>),
    /// The first one covers every claim.
    Claims {
        moves: Moves,
        this_node: NodeId,
    },
    /// All of them. Until this has come, the kernel keeps what it has for any.
    Egress(BTreeSet<EgressAddress>),
    /// Asks for word once all earlier changes are in the kernel's routes, and `with_rules`, in the nftables table.
    Barrier {
        ticket: u64,
        with_rules: bool,
    },
}

#[derive(Debug, PartialEq)]
pub enum RoutingReport {
    /// These blocks have their routes. `held` has their addresses that something other than berth uses.
    Surveyed {
        blocks: Vec<IpNet>,
        held: BTreeMap<IpAddr, String>,
    },
    Mtu(PodMtu),
    Egress(Routed),
    /// The egress addresses that this node translates to, and has announced.
    Served(BTreeSet<IpAddr>),
    /// To be stored.
    Fallback(Fallback),
}

/// The MTU for a new pod.
#[derive(Clone, Debug, PartialEq)]
pub struct PodMtu {
    pub without_ipv6: u32,
    /// An error if it would be too small for IPv6.
    pub with_ipv6: Result<u32, Failure>,
}

impl PodMtu {
    pub fn for_addresses(&self, addresses: &[IpAddr]) -> Result<u32, Failure> {
        if addresses.iter().any(IpAddr::is_ipv6) { self.with_ipv6.clone() } else { Ok(self.without_ipv6) }
    }
}
