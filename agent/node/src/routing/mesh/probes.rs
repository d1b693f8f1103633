//! What the mesh has and knows for the sake of probes.

use std::{net::IpAddr, ops::Bound};

use berth_proto::kernel::{Item, PROBE_METRIC, Route};
use ipnet::IpNet;

use super::{Delta, Mesh, table::Claimed, tally};
use crate::{
    claims::messages::Holder,
    routing::peers::{NodeFacts, plan_with},
};

/// Takes a probe for the block through the forward chains. The block's unreachable route would refuse it before those.
pub(super) fn route(block: IpNet, device: Option<u32>) -> Option<Item> {
    device.map(|_| Item::Route(Route { device, ..Route::new(block.network().into(), PROBE_METRIC) }))
}

/// The node that has this claim as a block.
fn block_holder(claimed: &Claimed) -> Option<&str> {
    claimed.placement.hold.as_ref().filter(|hold| hold.holder() == Holder::NodeBlock).map(|hold| &*hold.node.name)
}

impl Mesh {
    pub fn set_probe_device(&mut self, device: Option<u32>) -> Delta {
        let (old, mut delta) = (std::mem::replace(&mut self.probe_device, device), Delta::default());
        for (device, add) in [(old, false), (device, true)] {
            for item in self.blocks.iter().filter_map(|block| route(*block, device)) {
                tally(&mut self.items, &mut delta.items, item, add);
            }
        }
        delta
    }

    pub fn set_detour(&mut self, name: &str, is_detoured: bool, delta: &mut Delta) {
        if self.detours.contains(name) == is_detoured {
            return;
        }
        let facts = self.peers.get(name).cloned();
        self.replace(name, None, delta);
        _ = if is_detoured { self.detours.insert(name.into()) } else { self.detours.remove(name) };
        self.replace(name, facts, delta);
        self.follow_node(name, delta);
    }

    pub fn peer(&self, name: &str) -> Option<&NodeFacts> {
        self.peers.get(name)
    }

    pub fn peer_count(&self) -> usize {
        self.peers.len()
    }

    /// After the last comes the first.
    pub fn peer_after(&self, name: &str) -> Option<&str> {
        let later = self.peers.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        later.chain(&self.peers).next().map(|(name, _)| name.as_str())
    }

    /// The podCIDRs and pooled blocks that are routed to the node.
    pub fn blocks_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = IpNet> {
        let pod_cidrs = self.peers.get(name).into_iter().flat_map(|facts| facts.blocks.iter().copied());
        let pooled = self.claimed_on(name).filter(|(_, claimed)| block_holder(claimed).is_some()).map(|(net, _)| net);
        pod_cidrs.filter(move |block| self.owners.get(block).is_some_and(|owner| owner == name)).chain(pooled)
    }

    /// The node with a block that starts at this address.
    pub fn peer_with_block_at(&self, address: IpAddr) -> Option<&str> {
        let starts = IpNet::new_assert(address, 0)..=address.into();
        let of_pod_cidr = self.owners.range(starts.clone()).next().map(|(_, name)| name.as_str());
        of_pod_cidr.or_else(|| self.claims.entries.range(starts).find_map(|(_, entry)| block_holder(&entry.claimed)))
    }

    /// None if berth routes between nodes, and has no way to that block.
    pub fn is_tunnelled(&self, name: &str, block: IpNet) -> Option<bool> {
        let Some(underlay) = &self.underlay else { return Some(false) };
        let peer = NodeFacts { addresses: self.peers.get(name)?.addresses.clone(), blocks: vec![block] };
        let plan = plan_with(&peer, underlay, self.detours.contains(name));
        plan.items.iter().find_map(|item| match item {
            Item::Route(route) if route.to == block => {
                Some(route.group.is_some() || route.device == underlay.tunnel_device())
            }
            _ => None,
        })
    }
}
