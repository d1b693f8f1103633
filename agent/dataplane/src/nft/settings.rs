//! What decides the rules of berth's table.

use std::net::IpAddr;

use berth_policy::masquerade::Translation;

use super::layout::Layout;

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub scope: Scope,
    pub translation: Translation,
    pub snat: Vec<IpAddr>,
    /// The addresses by which other nodes know this one. Empty where berth does not route between nodes.
    pub own_addresses: Vec<IpAddr>,
    pub layout: Layout,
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
