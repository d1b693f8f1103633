//! Routes, neighbours and set members as values, so that what is wanted compares with what is there.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;

use super::net::Family;
use crate::{
    digest,
    egress::is_egress_id,
    net::{Mac, number},
};

/// berth's routing table, link group, VNI and rule marker.
pub const BERTH_ID: u32 = 48711;
pub const MAIN_TABLE: u32 = 254;
pub const TUNNEL: &str = "vx-berth";
/// The veth that probes enter by. Its name starts as a pod's does, so that firewalls treat the two alike.
pub const PROBE_DEVICE: &str = "berth-probe";
/// Its other end, on which the agent sends.
pub const PROBE_INLET: &str = "berth-inject";

/// The number on berth's routes and rules, unless `--route-protocol` gives another.
pub const DEFAULT_PROTOCOL: u8 = 98;
/// FRR takes routes with this number for its own.
pub const FIRST_RELEASE_PROTOCOL: u8 = 190;

/// Whether the number is neither the kernel's nor a routing daemon's.
pub fn is_usable_protocol(protocol: u8) -> bool {
    protocol == FIRST_RELEASE_PROTOCOL || !matches!(protocol, 0..=18 | 186..=198)
}

/// Behind the usual metrics of both families, so that another plugin's routes serve until they go.
pub const NODE_METRIC: u32 = 2048;
pub const UNREACHABLE_METRIC: u32 = 4096;
/// Claimed addresses have metrics of their own, by which their routes are told from the blocks'.
pub const CLAIM_METRIC: u32 = 2049;
pub const UNHELD_METRIC: u32 = 4097;
/// Zero means 1024 to IPv6.
pub const POD_METRIC: u32 = 1;
/// Of the route to an address that probes borrow. A pod that has the address wins.
pub const PROBE_METRIC: u32 = 2;
/// Of the routes in `--export-table`, which are there for a routing daemon to read.
pub const EXPORT_METRIC: u32 = 4098;

/// Whether the table is neither one of the kernel's nor berth's own.
pub fn is_usable_for_export(table: u32) -> bool {
    !matches!(table, 0 | 253..=255 | BERTH_ID) && !is_egress_id(table)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub table: u32,
    pub to: IpNet,
    pub metric: u32,
    /// None for a route that forwards nothing, or has several next hops.
    pub device: Option<u32>,
    pub via: Option<IpAddr>,
    pub source: Option<IpAddr>,
    /// The next-hop group that stands in for `device` and `via`.
    pub group: Option<u32>,
}

impl Route {
    pub fn new(to: IpNet, metric: u32) -> Self {
        Self { table: MAIN_TABLE, to, metric, device: None, via: None, source: None, group: None }
    }

    /// A claim's route names its pod's veth, so that the kernel withdraws it with the pod even if no agent runs.
    pub fn exported(table: u32, to: IpNet, veth: Option<u32>) -> Self {
        Self { table, device: veth, ..Self::new(to, EXPORT_METRIC) }
    }

    pub fn is_exported(&self) -> bool {
        self.metric == EXPORT_METRIC && is_usable_for_export(self.table)
    }

    /// Whether it is made and repaired with a pod's veth. A route in a former export table is not.
    pub fn belongs_to_a_veth(&self, export_table: Option<u32>) -> bool {
        self.metric == POD_METRIC || (self.is_exported() && self.device.is_some() && Some(self.table) == export_table)
    }

    pub fn same_hop(&self, other: &Self) -> bool {
        (self.device, self.via) == (other.device, other.via)
    }

    /// Whether berth, with some `--route-protocol`, could have made it.
    pub fn has_berths_shape(&self, protocol: u8) -> bool {
        let metrics: &[u32] = match self.device.or(self.group) {
            Some(_) => &[POD_METRIC, NODE_METRIC, CLAIM_METRIC],
            None => &[UNREACHABLE_METRIC, UNHELD_METRIC],
        };
        is_usable_protocol(protocol)
            && (self.table == BERTH_ID
                || is_egress_id(self.table)
                || self.is_exported()
                || self.table == MAIN_TABLE && metrics.contains(&self.metric))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rule {
    pub net: IpNet,
    /// None sends packets from `net` to berth's table. Otherwise packets to `net` go by the main table, where that
    /// has a route with at least this long a prefix.
    pub min_prefix: Option<u8>,
    pub priority: u32,
    /// The rule passes over packets with any of these mark bits.
    pub unless_marked: u32,
}

/// A routing rule that sends packets with a mark to an egress address's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MarkRule {
    pub family: Family,
    pub priority: u32,
    pub mark: u32,
    pub mask: u32,
    pub table: u32,
}

/// An IPv4 next-hop object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NextHop {
    pub id: u32,
    pub device: u32,
    pub via: Option<IpAddr>,
}

impl NextHop {
    /// The tunnel's hop to a node. IDs follow from what they stand for, so that every agent finds the same ones, and
    /// are far above those that the kernel and routing daemons give out.
    pub fn to_node(tunnel: u32, node: IpAddr) -> Self {
        Self { id: 0x8000_0000 | number(node) as u32 & 0x3fff_ffff, device: tunnel, via: Some(node) }
    }

    pub fn on_device(device: u32) -> Self {
        Self { id: 0x7000_0000 | device, device, via: None }
    }

    pub fn is_berths(&self) -> bool {
        *self == self.via.map_or(Self::on_device(self.device), |node| Self::to_node(self.device, node))
    }
}

/// Its first member carries every packet. The others are there for the reverse-path filter, which accepts a packet
/// on the device of any member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NextHopGroup {
    pub id: u32,
    /// Filled up with zeros.
    members: [u32; 6],
}

impl NextHopGroup {
    /// The group's ID follows from its first member's.
    pub fn of(members: impl IntoIterator<Item = u32>) -> Self {
        let mut members = members.into_iter();
        let members = std::array::from_fn(|_| members.next().unwrap_or(0));
        Self { id: members[0] | 0xc000_0000, members }
    }

    pub fn members(&self) -> impl Iterator<Item = u32> + use<> {
        self.members.into_iter().take_while(|id| *id != 0)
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
    /// An address on the tunnel, whose index comes first.
    Address(u32, IpAddr),
    /// The tunnel's entry that sends a MAC to a node's address.
    Remote(Neighbour),
    Neighbour(Neighbour),
    NextHop(NextHop),
    Group(NextHopGroup),
    Route(Route),
    Rule(Rule),
    MarkRule(MarkRule),
    /// Has the kernel answer ARP or NDP for an address, on a device.
    Proxy(u32, IpAddr),
}

impl Item {
    /// Whether adding one replaces the other.
    pub fn same_slot(&self, other: &Self) -> bool {
        self.slot() == other.slot()
    }

    /// The item without all that a replacement may change.
    pub fn slot(&self) -> Self {
        match *self {
            Self::Remote(it) => Self::Remote(Neighbour { address: Family::V4.address(0), ..it }),
            Self::Neighbour(it) => Self::Neighbour(Neighbour { mac: Mac::default(), ..it }),
            Self::Route(it) => Self::Route(Route { table: it.table, ..Route::new(it.to, it.metric) }),
            Self::NextHop(it) => Self::NextHop(NextHop { device: 0, via: None, ..it }),
            Self::Group(it) => Self::Group(NextHopGroup { members: [0; 6], ..it }),
            other => other,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Address(..) => "address",
            Self::Remote(_) | Self::Neighbour(_) | Self::Proxy(..) => "neighbour",
            Self::NextHop(_) | Self::Group(_) | Self::Route(_) | Self::Rule(_) | Self::MarkRule(_) => "route",
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remote(remote) => write!(formatter, "the tunnel's entry for {}", remote.address),
            Self::Neighbour(neighbour) => write!(formatter, "the neighbour entry for {}", neighbour.address),
            Self::Route(route) if route.is_exported() => write!(formatter, "the exported route to {}", route.to),
            Self::Route(route) => write!(formatter, "the route to {}", route.to),
            Self::Rule(rule) => write!(formatter, "the routing rule for {}", rule.net),
            Self::MarkRule(rule) => write!(formatter, "the routing rule for table {}", rule.table),
            Self::Address(_, address) => write!(formatter, "the tunnel's address {address}"),
            Self::NextHop(NextHop { id, .. }) | Self::Group(NextHopGroup { id, .. }) => {
                write!(formatter, "the next hop {id}")
            }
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

/// kube-proxy marks with this bit the packets that it wants masqueraded.
pub const KUBE_PROXY_MARK: u32 = 0x4000;

/// Another program's rule that sends packets to a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForeignRule {
    pub priority: u32,
    pub to: IpNet,
    /// The mark that it asks for, or zero if it also takes packets without one.
    pub mark: u32,
    pub table: u32,
}

/// Every node derives the same MAC for a tunnel's end, so none has to be published.
pub fn tunnel_mac(endpoint: IpAddr) -> Mac {
    match endpoint {
        IpAddr::V4(address) => {
            let [a, b, c, d] = address.octets();
            Mac::local(3, [0, a, b, c, d])
        }
        IpAddr::V6(address) => Mac::local(4, digest(&[&address.octets()])),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TunnelCounts {
    pub sent: u64,
    pub received: u64,
    /// Frames for another MAC. A tunnel's MAC follows from its node's address, so the sender has another in mind.
    pub misaddressed: u64,
}

pub type Member = (Set, Element);

/// Notes a change, which cancels an opposite one that is still waiting.
pub fn note<T: Ord>(changes: &mut std::collections::BTreeMap<T, bool>, thing: T, add: bool) {
    if changes.remove(&thing).is_none() {
        changes.insert(thing, add);
    }
}
