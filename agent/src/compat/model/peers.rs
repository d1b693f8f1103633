use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

pub use berth_node::routing::peers::{NodeFacts, TunnelMode};
use berth_node::{cluster::event::ClusterEvent, routing::peers as today};
use berth_proto::net::Family;
pub use berth_proto::{kernel::tunnel_mac, net::parse_block};

use super::{
    blocks, holds,
    kernel::{Item, Route},
};
use crate::compat::convert::{copy, each};

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug)]
pub enum View {
    Local(NodeFacts),
    Peers(BTreeMap<String, NodeFacts>),
    Peer(String, Option<NodeFacts>),
    Claims(holds::News),
    Blocks(blocks::News),
}

impl From<ClusterEvent> for View {
    fn from(event: ClusterEvent) -> Self {
        match event {
            ClusterEvent::Local(facts) => Self::Local(facts),
            ClusterEvent::Peers(peers) => Self::Peers(peers.objects),
            ClusterEvent::Peer(name, facts) => Self::Peer(name, facts),
            ClusterEvent::Claims(event) => Self::Claims(event.into()),
            ClusterEvent::Blocks(event) => Self::Blocks(event.into()),
        }
    }
}

impl From<View> for ClusterEvent {
    fn from(view: View) -> Self {
        match view {
            View::Local(facts) => Self::Local(facts),
            View::Peers(peers) => Self::Peers(peers.into()),
            View::Peer(name, facts) => Self::Peer(name, facts),
            View::Claims(news) => Self::Claims(news.into()),
            View::Blocks(news) => Self::Blocks(news.into()),
        }
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Underlay {
    pub mode: TunnelMode,
    pub addresses: Vec<IpAddr>,
    pub routes: Vec<Route>,
    pub tunnel: Result<u32, String>,
    pub pooled: Vec<Family>,
}

impl Underlay {
    pub fn endpoint(&self) -> Option<IpAddr> {
        today::tunnel_endpoint(&self.addresses)
    }
}

impl From<Underlay> for today::Underlay {
    fn from(Underlay { mode, addresses, routes, tunnel, pooled }: Underlay) -> Self {
        Self {
            // `tunnel` alone used to say whether there is one, and why not.
            mode: if mode == TunnelMode::Never { TunnelMode::Auto } else { mode },
            addresses,
            home: None,
            routes: each(routes),
            point_to_point: BTreeSet::new(),
            strict: BTreeSet::new(),
            tunnel: tunnel.map(|device| today::TunnelEnd { device, lacks_ipv6: None }),
            pooled,
        }
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub items: Vec<Item>,
    pub direct: bool,
    pub tunnelled: bool,
    pub unreachable: Option<String>,
}

#[deprecated = "kept only for older programs"]
pub fn plan(peer: &NodeFacts, here: &Underlay) -> Plan {
    let today::Plan { items, direct, tunnelled, unreachable, .. } = today::plan(peer, &copy(here));
    Plan { items: items.into_iter().filter_map(Item::of).collect(), direct, tunnelled, unreachable }
}
