//! What the routing machine asks for, and what it hears.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use berth_dataplane::{
    netlink::{
        Link,
        foreign_routes::{ForeignRoutes, Interest},
        monitor::Change,
        probe_device::ProbeDevice,
        survey::Survey,
        tunnel::Tunnel,
    },
    probe::{Probe, Sighting},
};
use berth_proto::{
    egress::EgressAddress,
    kernel::{Item, Route, TunnelCounts},
    status::Drift,
};
use ipnet::IpNet;

use super::{
    messages::{RoutingCommand, RoutingReport},
    peers::NodeFacts,
};
use crate::{fast_path::command::FastPathCommand, health::update::Update, rules};

/// Nodes by name. None for one that has gone.
pub struct PeerChanges {
    pub nodes: Vec<(String, Option<NodeFacts>)>,
    /// Whether every other node is known once these are applied.
    pub completes: bool,
}

/// Why items are written.
#[derive(Debug, PartialEq)]
pub enum Purpose {
    Change,
    /// After a comparison of all items. With a drift, it is a repair.
    Resync(Option<Drift>),
}

/// Each is carried out before the next, and so is what its outcome asks for.
pub enum RoutingEffect {
    /// Read the devices, and with an interest also the other programs' routes.
    Survey {
        blocks: Vec<IpNet>,
        interest: Option<Interest>,
    },
    /// Ask the kernel for its routes to these addresses of new nodes.
    LookUp(Vec<IpAddr>, PeerChanges),
    FindTunnel(Tunnel),
    MakeTunnel(Tunnel),
    DeleteTunnel,
    CountTunnel,
    KeepProbeDevice {
        is_needed: bool,
    },
    DeleteProbeDevice,
    Probe(ProbeDevice, Probe),
    /// With the other end's address.
    ProbeThroughTunnel(Tunnel, IpAddr, Probe),
    /// Find out whether this node answers at its own address. The outcome comes later.
    Knock(String, IpAddr),
    /// Delete the links with these names, and make or put right the devices of these addresses.
    KeepEgressDevices {
        stale: Vec<String>,
        wanted: Vec<(Tunnel, EgressAddress)>,
    },
    /// Keep the table that guards ARP for these addresses.
    GuardArp(BTreeSet<IpAddr>),
    ReadGrants,
    /// Renew each address's grant at the other end of the tunnel that comes with it.
    Renew(Tunnel, Vec<(IpAddr, EgressAddress)>),
    KeepSysctls(Vec<(String, &'static str)>),
    /// Read all of berth's routes, rules and entries, with those of the tunnel at this index.
    ReadItems(Option<u32>),
    /// Add, then remove, then check that no other program's route overrides those in `confirm`.
    Write {
        add: Vec<Item>,
        remove: Vec<Item>,
        confirm: Vec<Route>,
        purpose: Purpose,
    },
    /// Send gratuitous ARP or NDP.
    Announce(Box<Link>, IpNet),
    Report(RoutingReport),
    BarrierPassed(u64),
    Rules(rules::Command),
    FastPath(FastPathCommand),
    RevokeLeases,
    Status(Update),
}

pub enum RoutingEvent {
    Command(RoutingCommand),
    Kernel(Change),
    Timer,
    Surveyed(Result<Box<(Survey, Option<ForeignRoutes>)>>),
    LookedUp(Vec<Route>, PeerChanges),
    /// The device's index, if it is as it should be.
    TunnelFound(Tunnel, Option<u32>),
    TunnelMade(Tunnel, Result<u32>),
    TunnelCounted(Option<TunnelCounts>),
    ProbeDeviceKept(Result<Option<ProbeDevice>>),
    EgressDevicesKept(Result<()>),
    ArpGuarded(Result<()>),
    GrantsRead(Result<BTreeSet<IpAddr>>),
    Sighted(Sighting),
    /// With whether the node answered.
    Knocked(String, bool),
    /// Sorted. Building a set of them would take twice the memory.
    ItemsRead(Result<Vec<Item>>),
    Written(Purpose, Result<()>),
}
