//! How this node reaches another: a pure function of the two and the links between them.

use std::{net::IpAddr, net::Ipv6Addr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    digest,
    kernel::{BERTH_ID, Item, NODE_METRIC, Neighbour, Route},
    list,
    net::{Family, Mac, check_block},
};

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

/// News of the cluster's nodes.
#[derive(Clone, Debug)]
pub enum View {
    /// This node. It has no blocks if its Node is missing.
    Local(NodeFacts),
    /// Every other node. Until this has come, none is known to be gone.
    Peers(std::collections::BTreeMap<String, NodeFacts>),
    Peer(String, Option<NodeFacts>),
    Claims(super::holds::News),
    Blocks(super::blocks::News),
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

pub fn parse_block(text: &str) -> Result<IpNet, String> {
    let not_a_block = || format!("{text:?} is not a CIDR such as 10.244.1.0/24");
    // The address is parsed by itself too, since ipnet would read 010 as ten.
    let (address, _) = text.trim().split_once('/').ok_or_else(not_a_block)?;
    address.parse::<IpAddr>().map_err(|_| not_a_block())?;
    let block = text.trim().parse().map_err(|_| not_a_block())?;
    check_block(&block).map(|()| block)
}

fn first_of(addresses: &[IpAddr], family: Family) -> Option<IpAddr> {
    addresses.iter().copied().find(|address| family.has(*address))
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
    /// The main table's routes that are not berth's.
    pub routes: Vec<Route>,
    /// The tunnel's interface index, or why there is none.
    pub tunnel: Result<u32, String>,
    /// The families in which blocks come from pools, so that any node may have some beside its podCIDRs.
    pub pooled: Vec<Family>,
}

impl Underlay {
    /// Where this node's end of the tunnel is. IPv4 has the smaller header.
    pub fn endpoint(&self) -> Option<IpAddr> {
        Family::BOTH.into_iter().find_map(|family| first_of(&self.addresses, family))
    }

    fn on_link(&self, address: IpAddr) -> Option<u32> {
        let covering = self.routes.iter().filter(|route| route.to.contains(&address));
        let best = covering.min_by_key(|route| (u8::MAX - route.to.prefix_len(), route.metric))?;
        best.device.filter(|_| best.via.is_none())
    }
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

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Sorted.
    pub items: Vec<Item>,
    pub direct: bool,
    pub tunnelled: bool,
    pub unreachable: Option<String>,
}

pub fn plan(peer: &NodeFacts, here: &Underlay) -> Plan {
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
        let device = address.and_then(|address| here.on_link(address)).filter(|_| here.mode != TunnelMode::Always);
        let mut hop = Route { device, via: address, ..Route::new(family.everything(), NODE_METRIC) };
        plan.direct |= device.is_some();
        if device.is_none() {
            let remote = match remote(peer, here) {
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
            plan.items.push(Item::Remote(remote));
            plan.items.extend(gateway.map(|address| Item::Neighbour(Neighbour { address, ..remote })));
            // Pods reach the node itself through the tunnel too: the network between may drop their addresses.
            plan.items.extend(address.map(|address| Item::Route(Route { table: BERTH_ID, to: address.into(), ..hop })));
            plan.tunnelled = true;
        }
        plan.items.extend(blocks.into_iter().map(|to| Item::Route(Route { to, ..hop })));
    }
    plan.items.sort();
    plan.items.dedup();
    plan
}

fn remote(peer: &NodeFacts, here: &Underlay) -> Result<Neighbour, String> {
    let device = here.tunnel.clone()?;
    let family = Family::of(here.endpoint().ok_or("this node has no address of its own")?);
    let address = peer.address(family).ok_or(format!("it has no {family} address for the tunnel"))?;
    Ok(Neighbour { device, address, mac: tunnel_mac(address) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn underlay(mode: TunnelMode) -> Underlay {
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
        let tunnel = if mode == TunnelMode::Never { Err("tunnels are off".into()) } else { Ok(9) };
        Underlay { mode, addresses: vec!["10.0.0.2".parse().unwrap()], routes, tunnel, pooled: Vec::new() }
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
            (vec![], "no way to 10.244.1.0/24: tunnels are off".into())
        );
    }
}
