//! What the node's state and the routing loop say to each other.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::{net::Family, wire::Failure};
use ipnet::IpNet;

use super::peers::{NodeFacts, TunnelMode};
use crate::{
    claims::{messages::NodeId, placement::Moves},
    cluster::listed::Listed,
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
}

#[derive(Debug)]
pub enum RoutingCommand {
    /// This node. `pooled` has the families in which blocks come from pools.
    Local {
        addresses: Vec<IpAddr>,
        blocks: Vec<IpNet>,
        pooled: Vec<Family>,
    },
    /// Every other node. Until this has come, none is known to be gone.
    Peers(Listed<String, NodeFacts>),
    Peer(String, Option<NodeFacts>),
    /// The first one covers every claim.
    Claims {
        moves: Moves,
        this_node: NodeId,
    },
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
