//! The mesh's routes and set members for claimed addresses.

use berth_proto::{
    kernel::{CLAIM_METRIC, Item, MAIN_TABLE, Route, Rule, Set, UNHELD_METRIC},
    net::Family,
};
use ipnet::IpNet;

use super::{
    Delta, Mesh,
    table::{Claimed, Entry, Table},
    tally,
};
use crate::{
    claims::{messages::first_addresses, placement::Placement},
    routing::peers::{NodeFacts, plan_with},
};

/// The kernel needs an entry for each address that it answers for.
pub const MAX_ANNOUNCED: usize = 256;

impl Mesh {
    pub fn claimed(&self, net: &IpNet) -> Option<&Claimed> {
        self.claims.entries.get(net).map(|entry| &entry.claimed)
    }

    pub fn claimed_here(&self) -> impl Iterator<Item = (IpNet, &Claimed)> {
        self.claims.here.iter().filter_map(|net| Some((*net, self.claimed(net)?)))
    }

    /// The claims that a Node of this name holds.
    pub fn claimed_on<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (IpNet, &'a Claimed)> {
        let from_node = self.claims.by_node.range((name.to_owned(), Family::V4.everything())..);
        from_node.take_while(move |(node, _)| node == name).filter_map(|(_, net)| Some((*net, self.claimed(net)?)))
    }

    pub fn set_claimed(&mut self, net: IpNet, claimed: Option<Claimed>, delta: &mut Delta) {
        let node = |claimed: &Claimed| claimed.placement.hold.as_ref().map(|hold| (hold.node.name.clone(), net));
        if let Some(old) = self.claims.entries.remove(&net) {
            self.count_entry(&old, false, delta);
            self.claims.here.remove(&net);
            node(&old.claimed).inspect(|node| _ = self.claims.by_node.remove(node));
        }
        let Some(claimed) = claimed else { return };
        self.claims.by_node.extend(node(&claimed));
        self.claims.here.extend(claimed.is_here.then_some(net));
        let entry = self.plan_entry(net, claimed);
        self.count_entry(&entry, true, delta);
        self.claims.entries.insert(net, entry);
    }

    /// Plans again what depends on a node that has changed.
    pub(super) fn follow_node(&mut self, name: &str, delta: &mut Delta) {
        let mut nets: Vec<IpNet> = self.claimed_on(name).map(|(net, _)| net).collect();
        let tunnels = self.counts.tunnelled > 0;
        if std::mem::replace(&mut self.claims.tunnels, tunnels) != tunnels {
            nets.extend(&self.claims.here);
        }
        nets.into_iter().for_each(|net| self.set_claimed(net, self.claimed(&net).cloned(), delta));
    }

    pub(super) fn restore_claims(&mut self, old: Table) {
        for (net, entry) in old.entries {
            self.set_claimed(net, Some(entry.claimed), &mut Delta::default());
        }
    }

    fn count_entry(&mut self, entry: &Entry, add: bool, delta: &mut Delta) {
        entry.items.iter().for_each(|item| tally(&mut self.items, &mut delta.items, *item, add));
        entry.members.iter().for_each(|member| tally(&mut self.members, &mut delta.members, member.clone(), add));
    }

    fn plan_entry(&self, net: IpNet, claimed: Claimed) -> Entry {
        let Placement { hold, masquerade, announce, outermost } = &claimed.placement;
        let mut items = Vec::new();
        // Without this route, packets for an address that nobody holds would follow the default route.
        let is_left_to_the_network = *announce || (hold.is_some() && self.underlay.is_none());
        if claimed.is_here || !is_left_to_the_network {
            items.push(Item::Route(Route::new(net, UNHELD_METRIC)));
        }
        items.extend(self.rules.for_destinations(net));
        if claimed.is_here {
            items.extend(self.claims.tunnels.then(|| self.rules.for_sources(net)));
            let addresses = || first_addresses((net.network(), net.broadcast()), MAX_ANNOUNCED);
            items.extend(
                claimed.uplink.into_iter().flat_map(|device| addresses().map(move |it| Item::Proxy(device, it))),
            );
        } else if let Some((name, peer)) = hold.as_ref().and_then(|hold| self.peers.get_key_value(&hold.node.name))
            && let Some(underlay) = &self.underlay
        {
            let as_block = NodeFacts { addresses: peer.addresses.clone(), blocks: vec![net] };
            items.extend(plan_with(&as_block, underlay, self.detours.contains(name)).items.into_iter().map(|item| {
                match item {
                    Item::Route(route @ Route { table: MAIN_TABLE, .. }) => {
                        Item::Route(Route { metric: CLAIM_METRIC, ..route })
                    }
                    other => other,
                }
            }));
        }
        let sets = [(Set::Claims, *outermost), (Set::Stable, claimed.is_here && !masquerade)];
        let members = sets.into_iter().filter(|(_, is_member)| *is_member).map(|(set, _)| (set, net.into())).collect();
        Entry { claimed, items: items.into(), members }
    }
}

/// Whether an item that the kernel has may be there for a claim. `present` is sorted.
pub fn is_for_a_claim(item: &Item, present: &[Item]) -> bool {
    let any_route = |metric, wanted: &dyn Fn(&Route) -> bool| {
        present.iter().any(|it| matches!(it, Item::Route(route) if route.metric == metric && wanted(route)))
    };
    let any_claimed = |wanted: &dyn Fn(&Route) -> bool| any_route(CLAIM_METRIC, &|it| it.group.is_some() || wanted(it));
    match item {
        Item::Route(route) => [CLAIM_METRIC, UNHELD_METRIC].contains(&route.metric),
        Item::Rule(Rule { net, min_prefix: None, .. }) => {
            present.binary_search(&Item::Route(Route::new(*net, UNHELD_METRIC))).is_ok()
        }
        Item::Rule(Rule { net, .. }) => {
            [CLAIM_METRIC, UNHELD_METRIC].into_iter().any(|metric| any_route(metric, &|route| net.contains(&route.to)))
        }
        Item::Proxy(..) => true,
        Item::Address(..) | Item::MarkRule(_) => false,
        Item::NextHop(_) | Item::Group(_) => any_claimed(&|_| false),
        Item::Neighbour(entry) => any_claimed(&|route| route.via == Some(entry.address)),
        // A node's end of the tunnel may be there for its claims alone.
        Item::Remote(entry) => any_claimed(&|route| route.device == Some(entry.device)),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use berth_proto::attachment::Key;

    use super::*;
    use crate::claims::messages::{Hold, NodeId};

    fn held_on(node: &str) -> Option<Claimed> {
        let key = Key { container_id: "c".into(), ifname: "eth0".into() };
        let hold = Some(Hold { node: NodeId { name: node.into(), uid: "1".into() }, key });
        let placement = Placement { hold, masquerade: true, announce: false, outermost: true };
        Some(Claimed { placement, is_here: false, uplink: None })
    }

    /// The gateways of the routes that a delta adds and removes, which must be all that it does for claims.
    fn gateways(delta: &Delta) -> Vec<(String, bool)> {
        let gateway = |(item, add): (&Item, &bool)| match item {
            Item::Route(Route { metric: CLAIM_METRIC, via, .. }) => Some((via.unwrap().to_string(), *add)),
            _ => None,
        };
        delta.items.iter().filter_map(gateway).collect()
    }

    #[test]
    fn all_that_only_a_claim_needs_is_known_as_such() {
        let (mut mesh, mut delta) = (super::super::tests::mesh(), Delta::default());
        mesh.set("a", "10.0.0.2=10.244.2.0/24".parse().ok(), &mut Delta::default());
        mesh.set_claimed("fd00:50::1/128".parse().unwrap(), held_on("a"), &mut delta);
        let present = Vec::from_iter(mesh.items().copied().collect::<BTreeSet<Item>>());
        assert!(delta.items.keys().any(|item| matches!(item, Item::Remote(_))));
        assert!(present.iter().filter(|item| is_for_a_claim(item, &present)).eq(delta.items.keys()));
    }

    #[test]
    fn a_move_changes_one_route_and_no_set_and_the_route_follows_its_node() {
        let (mut mesh, net) = (super::super::tests::mesh(), "10.50.0.1/32".parse().unwrap());
        mesh.set("a", "10.0.0.2=10.244.2.0/24".parse().ok(), &mut Delta::default());
        mesh.set("b", "10.0.0.3=10.244.3.0/24".parse().ok(), &mut Delta::default());
        mesh.set_claimed(net, held_on("a"), &mut Delta::default());

        let mut delta = Delta::default();
        mesh.set_claimed(net, held_on("b"), &mut delta);
        assert_eq!(gateways(&delta), [("10.0.0.2".into(), false), ("10.0.0.3".into(), true)]);
        assert_eq!((delta.items.len(), delta.members.len()), (2, 0));

        let mut delta = Delta::default();
        mesh.set("b", "10.9.0.3=10.244.3.0/24".parse().ok(), &mut delta);
        assert_eq!(gateways(&delta), [("10.0.0.3".into(), false), ("10.9.0.3".into(), true)]);
    }
}
