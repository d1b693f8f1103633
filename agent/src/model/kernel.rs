//! Routes, neighbours and set members as values, so that what is wanted compares with what is there.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;

use super::net::Mac;

/// berth's routing table, link group, VNI and rule marker.
pub const BERTH_ID: u32 = 48711;
pub const MAIN_TABLE: u32 = 254;
pub const TUNNEL: &str = "vx-berth";

/// Behind the usual metrics of both families, so that another plugin's routes serve until they go.
pub const NODE_METRIC: u32 = 2048;
pub const UNREACHABLE_METRIC: u32 = 4096;
/// Claimed addresses have metrics of their own, by which their routes are told from the blocks'.
pub const CLAIM_METRIC: u32 = 2049;
pub const UNHELD_METRIC: u32 = 4097;
/// Zero means 1024 to IPv6.
pub const POD_METRIC: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub table: u32,
    pub to: IpNet,
    pub metric: u32,
    /// None for a route that forwards nothing, or has several next hops.
    pub device: Option<u32>,
    pub via: Option<IpAddr>,
    pub source: Option<IpAddr>,
}

impl Route {
    pub fn new(to: IpNet, metric: u32) -> Self {
        Self { table: MAIN_TABLE, to, metric, device: None, via: None, source: None }
    }

    pub fn same_hop(&self, other: &Self) -> bool {
        (self.device, self.via) == (other.device, other.via)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Neighbour {
    pub device: u32,
    pub address: IpAddr,
    pub mac: Mac,
}

/// In the order in which they are best added: a route comes after what it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Item {
    /// The tunnel's entry that sends a MAC to a node's address.
    Remote(Neighbour),
    Neighbour(Neighbour),
    Route(Route),
    /// Sends packets from a block to berth's table first.
    Rule(IpNet),
    /// Has the kernel answer ARP or NDP for an address, on a device.
    Proxy(u32, IpAddr),
}

impl Item {
    /// Whether adding one replaces the other.
    pub fn same_slot(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Remote(a), Self::Remote(b)) => (a.device, a.mac) == (b.device, b.mac),
            (Self::Neighbour(a), Self::Neighbour(b)) => (a.device, a.address) == (b.device, b.address),
            (Self::Route(a), Self::Route(b)) => (a.table, a.to, a.metric) == (b.table, b.to, b.metric),
            _ => self == other,
        }
    }

    pub fn kind(&self) -> &'static str {
        if matches!(self, Self::Route(_) | Self::Rule(_)) { "route" } else { "neighbour" }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remote(remote) => write!(formatter, "the tunnel's entry for {}", remote.address),
            Self::Neighbour(neighbour) => write!(formatter, "the neighbour entry for {}", neighbour.address),
            Self::Route(route) => write!(formatter, "the route to {}", route.to),
            Self::Rule(block) => write!(formatter, "the routing rule for {block}"),
            Self::Proxy(_, address) => write!(formatter, "the proxy entry for {address}"),
        }
    }
}

/// An element of one of the table's sets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    /// Inclusive.
    Range(IpAddr, IpAddr),
    Name(Box<str>),
}

impl From<IpNet> for Element {
    fn from(net: IpNet) -> Self {
        Self::Range(net.network(), net.broadcast())
    }
}

/// A set of the table, or a pair of them where there is one per family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Set {
    /// Destinations that the policy exempts.
    Exempt,
    /// This node's blocks.
    Local,
    /// Other nodes' blocks.
    Pods,
    /// Other nodes' own addresses.
    Nodes,
    /// Every claimed address.
    Claims,
    /// The claimed addresses held here that are never masqueraded.
    Stable,
    /// Devices with the fast path's programs, other than pods' veths.
    Uplinks,
}
