//! How this node reaches another: a pure function of the two and the links between them.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv6Addr},
    str::FromStr,
};

use berth_proto::{
    kernel::{BERTH_ID, Item, NODE_METRIC, Neighbour, NextHop, NextHopGroup, Route, tunnel_mac},
    list,
    net::{Family, parse_block},
};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// What berth needs to know of a Node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFacts {
    pub addresses: Vec<IpAddr>,
    pub blocks: Vec<IpNet>,
}

impl NodeFacts {
    pub fn address(&self, family: Family) -> Option<IpAddr> {
        first_of(&self.addresses, family)
    }
}

/// `ADDRESS[,ADDRESS]=CIDR[,CIDR]`
impl FromStr for NodeFacts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (addresses, blocks) = text.split_once('=').ok_or("expected ADDRESS[,ADDRESS]=CIDR[,CIDR]")?;
        let address = |text: &str| text.parse().map_err(|_| format!("{text:?} is not an address"));
        Ok(Self {
            addresses: addresses.split(',').map(address).collect::<Result<_, _>>()?,
            blocks: blocks.split(',').map(parse_block).collect::<Result<_, _>>()?,
        })
    }
}

fn first_of(addresses: &[IpAddr], family: Family) -> Option<IpAddr> {
    addresses.iter().copied().find(|address| family.has(*address))
}

/// Which of a node's addresses its end of the tunnel has. IPv4 has the smaller header.
pub fn tunnel_endpoint(addresses: &[IpAddr]) -> Option<IpAddr> {
    Family::BOTH.into_iter().find_map(|family| first_of(addresses, family))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TunnelMode {
    Auto,
    Always,
    Never,
}

/// This node's side of every plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Underlay {
    pub mode: TunnelMode,
    /// The Node's addresses that are on a device here.
    pub addresses: Vec<IpAddr>,
    /// The device with the first IPv4 one.
    pub home: Option<u32>,
    /// Other programs' routes in the main table that may lead to nodes, one for each next hop.
    pub routes: Vec<Route>,
    /// Devices without ARP, such as a VPN's. They carry only the addresses that they were set up for.
    pub point_to_point: BTreeSet<u32>,
    /// Devices that drop an IPv4 packet unless the route to its source leads through them.
    pub strict: BTreeSet<u32>,
    /// Or why there is none.
    pub tunnel: Result<TunnelEnd, String>,
    /// The families in which blocks come from pools, so that any node may have some beside its podCIDRs.
    pub pooled: Vec<Family>,
}

/// This node's end of the tunnel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TunnelEnd {
    pub device: u32,
    /// Why it cannot carry IPv6.
    pub lacks_ipv6: Option<String>,
}

impl Underlay {
    /// Where this node's end of the tunnel is.
    pub fn endpoint(&self) -> Option<IpAddr> {
        tunnel_endpoint(&self.addresses)
    }

    pub fn tunnel_device(&self) -> Option<u32> {
        self.tunnel.as_ref().ok().map(|end| end.device)
    }

    /// The next hops of the main table's best route.
    fn ways_to(&self, address: IpAddr) -> impl Iterator<Item = &Route> {
        let rank = |route: &Route| (u8::MAX - route.to.prefix_len(), route.metric);
        let covering = move || self.routes.iter().filter(move |route| route.to.contains(&address));
        let best = covering().map(rank).min();
        covering().filter(move |route| Some(rank(route)) == best)
    }

    fn on_link(&self, address: IpAddr) -> Option<u32> {
        let device = self.ways_to(address).next().filter(|best| best.via.is_none())?.device?;
        (self.mode == TunnelMode::Never || !self.point_to_point.contains(&device)).then_some(device)
    }

    /// Lets a tunnelled node's packets in by the network too, where a strict filter would drop them. They come that
    /// way for a NodePort, and from a node with another `--tunnel`.
    fn next_hop_group(&self, peer: IpAddr, tunnel: u32) -> Option<(u32, Vec<Item>)> {
        let devices = self.ways_to(peer).filter_map(|route| route.device).chain(self.home);
        let strict: BTreeSet<u32> = devices.filter(|device| peer.is_ipv4() && self.strict.contains(device)).collect();
        strict.first()?;
        let hops: Vec<_> =
            [NextHop::to_node(tunnel, peer)].into_iter().chain(strict.into_iter().map(NextHop::on_device)).collect();
        let group = NextHopGroup::of(hops.iter().map(|hop| hop.id));
        Some((group.id, hops.into_iter().map(Item::NextHop).chain([Item::Group(group)]).collect()))
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Sorted.
    pub items: Vec<Item>,
    pub direct: bool,
    pub tunnelled: bool,
    /// Whether only the tunnel leads there, so that the node must answer through it too.
    pub off_link: bool,
    pub unreachable: Option<String>,
}

pub fn plan(peer: &NodeFacts, here: &Underlay) -> Plan {
    plan_with(peer, here, false)
}

/// `is_detoured` if the link is known to drop pods' addresses on the way to this node.
pub fn plan_with(peer: &NodeFacts, here: &Underlay, is_detoured: bool) -> Plan {
    let needs_tunnel = here.mode == TunnelMode::Always || (is_detoured && here.mode == TunnelMode::Auto);
    let mut plan = Plan::default();
    // A node that is still joining has no address yet, and no pods either.
    if peer.addresses.is_empty() {
        return plan;
    }
    for family in Family::BOTH {
        let blocks: Vec<IpNet> = peer.blocks.iter().copied().filter(|block| family.has(block.addr())).collect();
        // A pooled block is routed as its claim is. The way to its node is laid beforehand, and sets the pods' MTU.
        if blocks.is_empty() && !here.pooled.contains(&family) {
            continue;
        }
        let address = peer.address(family);
        let on_link = address.and_then(|address| here.on_link(address));
        let device = on_link.filter(|_| !needs_tunnel);
        let mut hop = Route { device, via: address, ..Route::new(family.everything(), NODE_METRIC) };
        plan.direct |= device.is_some();
        if device.is_none() {
            let remote = match remote(peer, here, family) {
                Ok(remote) => remote,
                Err(why) => {
                    let pods = if blocks.is_empty() { format!("its {family} blocks") } else { list(&blocks) };
                    plan.unreachable = Some(format!("no way to {pods}: {why}"));
                    continue;
                }
            };
            // The gateway is only a name for the MAC: nothing is ever sent to it.
            let [a, b, c, d, e, f] = remote.mac.0;
            let link_local = Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, a, b, c, d, e, f]);
            let gateway = family.pick(address.or(blocks.first().map(IpNet::network)), Some(link_local.into()));
            let source = first_of(&here.addresses, family);
            hop = Route { device: Some(remote.device), via: gateway, source, ..hop };
            if let Some((group, items)) = address.and_then(|address| here.next_hop_group(address, remote.device)) {
                hop = Route { device: None, via: None, group: Some(group), ..hop };
                plan.items.extend(items);
            }
            plan.items.push(Item::Remote(remote));
            plan.items.extend(gateway.map(|address| Item::Neighbour(Neighbour { address, ..remote })));
            // Pods reach the node itself through the tunnel too: the network between may drop their addresses.
            let own = peer.addresses.iter().filter(|address| family.has(**address));
            plan.items.extend(own.map(|address| Item::Route(route_to_node(*address, hop))));
            plan.tunnelled = true;
            plan.off_link |= on_link.is_none();
        }
        plan.items.extend(blocks.into_iter().map(|to| Item::Route(Route { to, ..hop })));
    }
    plan.items.sort();
    plan.items.dedup();
    plan
}

/// The route to the gateway itself names no gateway, so that the kernel shares one next hop among all such routes.
/// Before it adds an IPv4 next hop, it compares it with every other one on the device.
fn route_to_node(address: IpAddr, hop: Route) -> Route {
    Route { table: BERTH_ID, to: address.into(), via: hop.via.filter(|via| *via != address), ..hop }
}

fn remote(peer: &NodeFacts, here: &Underlay, carried: Family) -> Result<Neighbour, String> {
    if here.mode == TunnelMode::Never {
        return Err("that node is not on-link, and --tunnel is never".into());
    }
    let &TunnelEnd { device, ref lacks_ipv6, .. } = here.tunnel.as_ref()?;
    if let Some(why) = lacks_ipv6.as_ref().filter(|_| carried == Family::V6) {
        return Err(why.clone());
    }
    let family = Family::of(here.endpoint().ok_or("this node has no address of its own")?);
    let address = peer.address(family).ok_or(format!("that node has no {family} address for the tunnel"))?;
    Ok(Neighbour { device, address, mac: tunnel_mac(address) })
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn underlay(mode: TunnelMode) -> Underlay {
        let route = |to: &str, via: Option<&str>| Route {
            device: Some(2),
            via: via.map(|via| via.parse().unwrap()),
            ..Route::new(to.parse().unwrap(), 0)
        };
        let routes = vec![
            route("0.0.0.0/0", Some("10.0.0.1")),
            route("10.0.0.0/24", None),
            route("10.0.0.128/25", Some("10.0.0.1")),
        ];
        Underlay {
            mode,
            addresses: vec!["10.0.0.2".parse().unwrap()],
            home: Some(2),
            routes,
            point_to_point: BTreeSet::new(),
            strict: BTreeSet::new(),
            tunnel: Ok(TunnelEnd { device: 9, lacks_ipv6: None }),
            pooled: Vec::new(),
        }
    }

    /// The device that leads to each of the peer's blocks.
    fn devices(peer: &str, mode: TunnelMode) -> Vec<u32> {
        let peer: NodeFacts = peer.parse().unwrap();
        let to_block = |item: &Item| match item {
            Item::Route(route) if peer.blocks.contains(&route.to) => route.device,
            _ => None,
        };
        plan(&peer, &underlay(mode)).items.iter().filter_map(to_block).collect()
    }

    #[test]
    fn only_an_on_link_node_is_reached_directly() {
        assert_eq!(devices("10.0.0.3=10.244.1.0/24", TunnelMode::Auto), [2]);
        assert_eq!(devices("10.0.0.200=10.244.1.0/24", TunnelMode::Auto), [9]);
        assert_eq!(devices("10.9.0.3=10.244.1.0/24", TunnelMode::Auto), [9]);
        assert_eq!(devices("10.0.0.3=10.244.1.0/24", TunnelMode::Always), [9]);
    }

    #[test]
    fn only_the_route_to_a_nodes_first_ipv4_address_has_no_gateway() {
        let plan = plan(&"10.9.0.3,10.9.0.4=10.244.1.0/24".parse().unwrap(), &underlay(TunnelMode::Auto));
        let routes = plan.items.iter().filter_map(|item| if let Item::Route(it) = item { Some(it) } else { None });
        let direct: Vec<_> = routes.filter(|route| route.via.is_none()).map(|route| route.to.to_string()).collect();
        assert_eq!(direct, ["10.9.0.3/32"]);
    }

    #[test]
    fn a_family_that_the_nodes_lack_goes_through_the_tunnel() {
        assert_eq!(devices("10.0.0.3=10.244.1.0/24,fd00:1::/64", TunnelMode::Auto), [2, 9]);
    }

    #[test]
    fn a_node_without_pod_cidrs_counts_as_tunnelled_where_blocks_are_pooled() {
        let peer = NodeFacts { addresses: vec![[10, 9, 0, 3].into()], blocks: Vec::new() };
        assert!(!plan(&peer, &underlay(TunnelMode::Auto)).tunnelled);
        assert!(plan(&peer, &Underlay { pooled: vec![Family::V4], ..underlay(TunnelMode::Auto) }).tunnelled);
    }

    #[test]
    fn a_node_that_needs_a_missing_tunnel_is_unreachable_with_the_cause() {
        let plan = plan(&"10.9.0.3=10.244.1.0/24".parse().unwrap(), &underlay(TunnelMode::Never));
        assert_eq!(
            (plan.items, plan.unreachable.unwrap()),
            (vec![], "no way to 10.244.1.0/24: that node is not on-link, and --tunnel is never".into())
        );
    }

    #[test]
    fn a_vpns_subnet_is_no_link_unless_tunnels_are_off() {
        let is_tunnelled = |mode| {
            let here = Underlay { point_to_point: [2].into(), ..underlay(mode) };
            plan(&"10.0.0.3=10.244.1.0/24".parse().unwrap(), &here).tunnelled
        };
        assert_eq!([TunnelMode::Auto, TunnelMode::Never].map(is_tunnelled), [true, false]);
    }

    #[test]
    fn only_a_strict_uplink_gives_tunnelled_ipv4_routes_a_group() {
        let grouped = |strict: u32| -> Vec<String> {
            let here = Underlay { strict: [strict].into(), ..underlay(TunnelMode::Auto) };
            let plan = plan(&"10.9.0.3,10.9.0.4=10.244.1.0/24,fd00:1::/64".parse().unwrap(), &here);
            let routes = plan.items.iter().filter_map(|item| if let Item::Route(it) = item { Some(it) } else { None });
            routes.filter(|route| route.group.is_some()).map(|route| route.to.to_string()).collect()
        };
        assert_eq!(grouped(2), ["10.244.1.0/24", "10.9.0.3/32", "10.9.0.4/32"]);
        assert!(grouped(3).is_empty());
    }
}
