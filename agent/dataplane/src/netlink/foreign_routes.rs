//! The few of other programs' routes that bear on berth's. A routing daemon may have a million, so none is kept
//! unless it leads to a node, to one of this node's subnets or everywhere, or lies within a block.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{
    kernel::{MAIN_TABLE, Route},
    net::is_host,
};
use ipnet::IpNet;
use netlink_packet_route::route::RouteType;

use super::{connection::Netlink, routes::FoundRoute};
use crate::socket::Result;

/// What the routes are searched for.
#[derive(Debug, Default)]
pub struct Interest {
    /// The routes that cover any of these are kept.
    pub addresses: BTreeSet<IpAddr>,
    pub blocks: Vec<IpNet>,
}

#[derive(Debug, Default)]
pub struct ForeignRoutes {
    /// Of the main table, one for each next hop.
    pub main: Vec<Route>,
    /// The devices that any table's routes use. It is true if one of those leads further than to a single host.
    pub devices: BTreeMap<u32, bool>,
    /// The devices of the routes to single addresses within the blocks.
    pub host_routes: BTreeMap<IpAddr, Vec<u32>>,
}

/// Every IPv6 device has such routes.
pub(super) fn is_of_no_network(found: &FoundRoute) -> bool {
    matches!(found.route.to, IpNet::V6(to) if to.addr().is_unicast_link_local() || to.addr().is_multicast())
}

/// Whether it came with one of the node's addresses.
pub(super) fn is_to_a_subnet(FoundRoute { route, protocol, .. }: &FoundRoute) -> bool {
    const RA: u8 = 9;
    const DHCP: u8 = 16;
    route.table == MAIN_TABLE && !is_host(&route.to) && [libc::RTPROT_KERNEL, RA, DHCP].contains(protocol)
}

fn leads_to_a_network(route: &Route) -> bool {
    !is_host(&route.to) || route.via.is_some()
}

fn each_hop(found: &FoundRoute) -> impl Iterator<Item = Route> {
    let hops = found.hops.iter().map(|&(device, via)| Route { device: Some(device), via, ..found.route });
    hops.chain(found.hops.is_empty().then_some(found.route))
}

/// The hops of the route that the kernel would use for `address`, if that is another program's in the main table.
pub fn look_up(host: &mut Netlink, address: IpAddr) -> Result<Vec<Route>> {
    let found = host.route_to(address)?.filter(|found| !found.ours && found.route.table == MAIN_TABLE);
    Ok(found.iter().filter(|found| found.kind == RouteType::Unicast).flat_map(each_hop).collect())
}

impl ForeignRoutes {
    /// Reads every route of the node, one at a time.
    pub fn read(host: &mut Netlink, interest: &Interest) -> Result<Self> {
        let mut routes = Self::default();
        let in_blocks = |to: &IpNet| is_host(to) && interest.blocks.iter().any(|block| block.contains(to));
        let leads_to_a_node = |found: &FoundRoute| {
            let Route { table, to, .. } = found.route;
            let is_wanted =
                to.prefix_len() == 0 || interest.addresses.range(to.network()..=to.broadcast()).next().is_some();
            is_to_a_subnet(found) || (table == MAIN_TABLE && is_wanted)
        };
        let kept = host.routes(|found| {
            if found.ours || is_of_no_network(found) {
                return false;
            }
            for device in found.devices() {
                *routes.devices.entry(device).or_default() |= leads_to_a_network(&found.route);
            }
            leads_to_a_node(found) || in_blocks(&found.route.to)
        })?;
        routes.main.extend(kept.iter().filter(|found| leads_to_a_node(found)).flat_map(each_hop));
        for found in kept.iter().filter(|found| in_blocks(&found.route.to)) {
            routes.host_routes.entry(found.route.to.addr()).or_default().extend(found.devices());
        }
        Ok(routes)
    }

    /// Keeps those of `routes` that are new, and returns them.
    pub fn add(&mut self, routes: Vec<Route>) -> Vec<Route> {
        // A dump and a lookup may differ in the other fields.
        let identity = |route: &Route| (route.to, route.metric, route.device, route.via);
        let mut known: BTreeSet<_> = self.main.iter().filter(|_| !routes.is_empty()).map(identity).collect();
        let new: Vec<Route> = routes.into_iter().filter(|route| known.insert(identity(route))).collect();
        self.main.extend(&new);
        new
    }

    /// Whether routes that matter would go if the device went down.
    pub fn depends_on(&self, device: u32) -> bool {
        self.devices.get(&device) == Some(&true)
            || self.main.iter().any(|route| route.device == Some(device))
            || self.host_routes.values().any(|devices| devices.contains(&device))
    }

    /// Whether the route may be the first that makes its device lead to a network.
    pub fn may_add_uplink(&self, route: &Route) -> bool {
        leads_to_a_network(route) && route.device.is_some_and(|device| self.devices.get(&device) != Some(&true))
    }
}
