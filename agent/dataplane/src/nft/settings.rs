//! What decides the rules of berth's table.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use berth_policy::{egress::Plan, masquerade::Translation};
use berth_proto::egress::EgressAddress;

use super::layout::Layout;

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub scope: Scope,
    pub translation: Translation,
    pub snat: Vec<IpAddr>,
    /// The addresses by which other nodes know this one. Empty where berth does not route between nodes.
    pub own_addresses: Vec<IpAddr>,
    pub layout: Layout,
    /// Whether the table has an [`EgressPart`](super::EgressPart).
    pub has_egress: bool,
}

/// Whose traffic the table handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Everything that leaves the node, as ip-masq-agent does.
    Everything { ipv6: bool },
    /// berth's pods. `offload` is the fast path's mark bit, and `probes` whether the node sends and answers those.
    Pods { offload: Option<u32>, tunnel: Option<TunnelRules>, probes: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelRules {
    pub port: u16,
    /// The packet mark that keeps a packet for another node out of the tunnel.
    pub mark: u32,
}

/// What decides the rules that lead to and from the chains of network policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyRules {
    /// Whether what policy denies passes all the same.
    pub audits: bool,
    pub logs: bool,
    pub probes: bool,
}

/// What decides the rules for EgressPolicies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EgressRules {
    /// All of the cluster's, since any node may become a gateway.
    pub addresses: BTreeSet<EgressAddress>,
    /// The pods that a policy selects, by the names of their veths.
    pub pods: BTreeMap<String, Arc<Plan>>,
}
