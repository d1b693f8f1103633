//! All that this node needs in the kernel for its blocks and for the other nodes.
//! One node's change costs work in proportion to that node alone.

pub mod claimed;
mod probes;
pub mod table;

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    net::IpAddr,
};

use berth_proto::{
    kernel::{Element, Item, Member, Neighbour, Route, Set, UNREACHABLE_METRIC},
    net::{Family, Mac, overlap},
    status::PeerCounts,
};
use ipnet::IpNet;

use super::{
    ip_rules::RulePlan,
    peers::{NodeFacts, Underlay, plan_with},
};
use berth_proto::kernel::note;

/// What to add (true) and what to remove (false).
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub items: BTreeMap<Item, bool>,
    pub members: BTreeMap<Member, bool>,
}

/// Counts who needs each thing: two Nodes share an address while one replaces the other.
fn tally<T: Ord + Clone>(counts: &mut BTreeMap<T, u32>, changes: &mut BTreeMap<T, bool>, thing: T, add: bool) {
    match (counts.entry(thing.clone()), add) {
        (Entry::Vacant(entry), true) => _ = entry.insert(1),
        (Entry::Occupied(entry), false) if *entry.get() == 1 => _ = entry.remove(),
        (Entry::Occupied(mut entry), _) => {
            return *entry.get_mut() = if add { entry.get() + 1 } else { entry.get() - 1 };
        }
        (Entry::Vacant(_), false) => return,
    }
    note(changes, thing, add);
}

fn replace_list(counts: &mut BTreeMap<Item, u32>, list: &mut Vec<Item>, items: Vec<Item>) -> Delta {
    let (old, mut delta) = (std::mem::replace(list, items), Delta::default());
    for (items, add) in [(&*list, true), (&old, false)] {
        items.iter().for_each(|item| tally(counts, &mut delta.items, *item, add));
    }
    delta
}

fn own_block_items(block: IpNet, rules: &RulePlan, probe_device: Option<u32>) -> impl Iterator<Item = Item> + use<> {
    // Packets for free addresses must not follow the default route off the node.
    let unreachable = Item::Route(Route::new(block, UNREACHABLE_METRIC));
    [unreachable].into_iter().chain(rules.for_destinations(block)).chain(probes::route(block, probe_device))
}

#[derive(Debug, Default)]
pub struct Mesh {
    blocks: Vec<IpNet>,
    /// None when something else routes between the nodes.
    underlay: Option<Underlay>,
    rules: RulePlan,
    peers: BTreeMap<String, NodeFacts>,
    /// The nodes that `--tunnel auto` reaches through the tunnel although they are on the link.
    detours: BTreeSet<String>,
    probe_device: Option<u32>,
    exports: Vec<Item>,
    /// For egress addresses.
    egress: Vec<Item>,
    /// Whose each routed block is. None overlap.
    owners: BTreeMap<IpNet, String>,
    items: BTreeMap<Item, u32>,
    members: BTreeMap<Member, u32>,
    overlapping: BTreeMap<String, String>,
    unreachable: BTreeMap<String, String>,
    claims: table::Table,
    pub counts: PeerCounts,
    /// How many nodes only the tunnel leads to.
    pub off_link: usize,
}

impl Mesh {
    /// Starts again from this node's new circumstances. Returns whether they differ from the old.
    pub fn rebase(&mut self, blocks: &[IpNet], underlay: Option<Underlay>, rules: RulePlan) -> bool {
        if (self.blocks.as_slice(), &self.underlay, &self.rules) == (blocks, &underlay, &rules) {
            return false;
        }
        let (peers, claims) = (std::mem::take(&mut self.peers), std::mem::take(&mut self.claims));
        let (detours, probe_device) = (std::mem::take(&mut self.detours), self.probe_device);
        let (exports, egress) = (std::mem::take(&mut self.exports), std::mem::take(&mut self.egress));
        *self = Self { blocks: blocks.into(), underlay, rules, detours, probe_device, ..Self::default() };
        let tunnel = self.underlay.iter().flat_map(|underlay| &underlay.tunnel);
        // A device with no IPv4 address filters sources strictly, whatever its rp_filter. The node's own address will
        // not do: programs that name an interface by its address, as for multicast, would then get the tunnel.
        let addresses = tunnel.map(|end| Item::Address(end.device, Family::V4.gateway()));
        for item in
            blocks.iter().flat_map(|block| own_block_items(*block, &self.rules, self.probe_device)).chain(addresses)
        {
            tally(&mut self.items, &mut BTreeMap::new(), item, true);
        }
        for (name, facts) in peers {
            self.set(&name, Some(facts), &mut Delta::default());
        }
        self.restore_claims(claims);
        self.set_exports(exports);
        self.set_egress(egress);
        true
    }

    /// Changes this node's blocks alone, at a cost that hardly grows with the cluster. None, with nothing changed, if
    /// more than that differs or a block overlaps another node's.
    pub fn reblock(&mut self, blocks: &[IpNet], underlay: &Option<Underlay>, rules: &RulePlan) -> Option<Delta> {
        if (&self.underlay, &self.rules) != (underlay, rules)
            || !self.overlapping.is_empty()
            || blocks.iter().any(|it| self.owner(it).is_some())
        {
            return None;
        }
        let (old, mut delta) = (std::mem::replace(&mut self.blocks, blocks.into()), Delta::default());
        for (these, others, add) in [(blocks, old.as_slice(), true), (&old, blocks, false)] {
            for block in these.iter().filter(|block| !others.contains(block)) {
                let rules = std::iter::repeat_n(self.rules.for_sources(*block), self.counts.tunnelled);
                for item in rules.chain(own_block_items(*block, &self.rules, self.probe_device)) {
                    tally(&mut self.items, &mut delta.items, item, add);
                }
            }
        }
        Some(delta)
    }

    pub fn set_exports(&mut self, items: Vec<Item>) -> Delta {
        replace_list(&mut self.items, &mut self.exports, items)
    }

    pub fn set_egress(&mut self, items: Vec<Item>) -> Delta {
        replace_list(&mut self.items, &mut self.egress, items)
    }

    pub fn set(&mut self, name: &str, facts: Option<NodeFacts>, delta: &mut Delta) {
        if self.peers.get(name) == facts.as_ref() {
            return;
        }
        self.replace(name, facts, delta);
        // The change may have freed a block that another node was refused.
        for other in self.overlapping.keys().filter(|other| *other != name).cloned().collect::<Vec<_>>() {
            self.replace(&other, self.peers.get(&other).cloned(), delta);
        }
        self.follow_node(name, delta);
    }

    fn replace(&mut self, name: &str, facts: Option<NodeFacts>, delta: &mut Delta) {
        if let Some(old) = self.peers.remove(name) {
            self.count(name, &old, false, delta);
            for block in &old.blocks {
                if self.owners.get(block).is_some_and(|owner| owner == name) {
                    self.owners.remove(block);
                }
            }
        }
        self.overlapping.remove(name);
        self.unreachable.remove(name);
        let Some(facts) = facts else { return };
        for block in &facts.blocks {
            match self.overlap_with(block) {
                Some(other) => _ = self.overlapping.insert(name.into(), format!("its block {block} overlaps {other}")),
                None => _ = self.owners.insert(*block, name.into()),
            }
        }
        self.count(name, &facts, true, delta);
        self.peers.insert(name.into(), facts);
    }

    pub fn overlap_with(&self, block: &IpNet) -> Option<String> {
        if let Some(own) = self.blocks.iter().find(|own| overlap(own, block)) {
            return Some(format!("this node's {own}"));
        }
        self.owner(block).map(|(other, owner)| format!("{other} of node {owner}"))
    }

    /// Another node's block that overlaps this one.
    fn owner(&self, block: &IpNet) -> Option<(&IpNet, &String)> {
        let neighbours = [self.owners.range(..*block).next_back(), self.owners.range(*block..).next()];
        neighbours.into_iter().flatten().find(|(other, _)| overlap(other, block))
    }

    fn count(&mut self, name: &str, facts: &NodeFacts, add: bool, delta: &mut Delta) {
        let mut routed = facts.clone();
        routed.blocks.retain(|block| self.owners.get(block).is_some_and(|owner| owner == name));
        let pods = routed.blocks.iter().map(|block| (Set::Pods, Element::from(*block)));
        for member in pods.chain(routed.addresses.iter().map(|it| (Set::Nodes, Element::Range(*it, *it)))) {
            tally(&mut self.members, &mut delta.members, member, add);
        }
        let Some(underlay) = &self.underlay else { return };
        let plan = plan_with(&routed, underlay, self.detours.contains(name));
        if plan.direct || plan.tunnelled {
            let count = if plan.tunnelled { &mut self.counts.tunnelled } else { &mut self.counts.direct };
            *count = if add { *count + 1 } else { *count - 1 };
        }
        if plan.off_link {
            self.off_link = if add { self.off_link + 1 } else { self.off_link - 1 };
        }
        let sources = self.blocks.iter().filter(|_| plan.tunnelled).map(|block| self.rules.for_sources(*block));
        let destinations = routed.blocks.iter().filter_map(|block| self.rules.for_destinations(*block));
        for item in plan.items.iter().copied().chain(sources).chain(destinations) {
            tally(&mut self.items, &mut delta.items, item, add);
        }
        self.unreachable.extend(plan.unreachable.filter(|_| add).map(|why| (name.into(), why)));
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.peers.keys()
    }

    pub fn rules(&self) -> &RulePlan {
        &self.rules
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.keys()
    }

    pub fn wants(&self, item: &Item) -> bool {
        self.items.contains_key(item)
    }

    pub fn wants_neighbour(&self, device: u32, address: IpAddr) -> bool {
        let with = |byte| Item::Neighbour(Neighbour { device, address, mac: Mac([byte; 6]) });
        self.items.range(with(0)..=with(u8::MAX)).next().is_some()
    }

    pub fn members(&self, set: Set) -> impl Iterator<Item = Element> {
        self.members.keys().filter(move |member| member.0 == set).map(|member| member.1.clone())
    }

    pub fn underlay(&self) -> Option<&Underlay> {
        self.underlay.as_ref()
    }

    /// Takes an underlay that has gained the routes `new`. Returns whether the mesh had to start again, which it
    /// need not if they lead to none of the known nodes.
    pub fn add_routes(&mut self, new: &[Route], underlay: Underlay) -> bool {
        if new.iter().any(|route| self.has_node_in(&route.to)) {
            return self.rebase(&self.blocks.clone(), Some(underlay), self.rules.clone());
        }
        self.underlay = Some(underlay);
        false
    }

    /// The other nodes' addresses.
    pub fn node_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.peers.values().flat_map(|facts| facts.addresses.iter().copied())
    }

    pub fn has_node_in(&self, range: &IpNet) -> bool {
        let [first, last] = [range.network(), range.broadcast()].map(|it| (Set::Nodes, Element::Range(it, it)));
        self.members.range(first..=last).next().is_some()
    }

    /// Whether berth wants a route to exactly this destination.
    pub fn has_route(&self, table: u32, to: IpNet) -> bool {
        let with = |metric| Item::Route(Route { table, ..Route::new(to, metric) });
        self.items.range(with(0)..=with(u32::MAX)).next().is_some()
    }

    pub fn has_overlap(&self) -> bool {
        !self.overlapping.is_empty()
    }

    /// Why some node's pods are out of reach.
    pub fn trouble(&self) -> Option<String> {
        let (name, why) = self.overlapping.iter().chain(&self.unreachable).next()?;
        let others = self.overlapping.len() + self.unreachable.len() - 1;
        Some(format!("node {name}: {why}{}", if others > 0 { format!(" (and {others} more)") } else { String::new() }))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use berth_proto::kernel::ForeignRule;
    use proptest::prelude::*;

    use super::*;
    use crate::routing::peers::{TunnelMode, tests::underlay};

    fn rules() -> RulePlan {
        RulePlan::new(&[ForeignRule { priority: 100, to: Family::V4.everything(), mark: 0, table: 52 }], 0x1000)
    }

    pub(super) fn mesh() -> Mesh {
        let routes = vec![Route { device: Some(2), ..Route::new("10.0.0.0/30".parse().unwrap(), 0) }];
        let underlay = Underlay { addresses: vec![[10, 0, 0, 1].into()], routes, ..underlay(TunnelMode::Auto) };
        let mut mesh = Mesh::default();
        mesh.rebase(&["10.244.0.0/24".parse().unwrap()], Some(underlay), rules());
        mesh
    }

    #[test]
    fn an_overlapping_block_is_reported_and_routed_once_the_other_has_gone() {
        let (mut mesh, mut delta) = (mesh(), Delta::default());
        mesh.set("old", "10.0.0.2=10.244.2.0/23".parse().ok(), &mut delta);
        mesh.set("new", "10.0.0.3=10.244.3.0/24".parse().ok(), &mut delta);
        assert_eq!(mesh.trouble().unwrap(), "node new: its block 10.244.3.0/24 overlaps 10.244.2.0/23 of node old");
        mesh.set("old", None, &mut delta);
        assert_eq!(mesh.trouble(), None);
        let added: Vec<_> = delta.items.iter().map(|(item, add)| (item.to_string(), *add)).collect();
        assert_eq!(added, [("the route to 10.244.3.0/24".into(), true)]);
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn changing_the_own_blocks_in_place_equals_starting_again(
            peers in proptest::collection::btree_map(2..7_u8, 4..12_u8, 0..4),
            is_strict: bool,
            rounds in proptest::collection::vec(proptest::collection::btree_set(0..6_u8, 0..4), 1..6),
        ) {
            let block = |index| IpNet::new_assert([10, 244, index, 0].into(), 24);
            let [mut quick, mut slow] = [(); 2].map(|()| {
                let mut mesh = mesh();
                let strict = is_strict.then_some(2).into_iter().collect();
                mesh.rebase(&[], mesh.underlay.clone().map(|underlay| Underlay { strict, ..underlay }), rules());
                for (host, index) in &peers {
                    let facts = NodeFacts { addresses: vec![[10, 0, 0, *host].into()], blocks: vec![block(*index)] };
                    mesh.set(&host.to_string(), Some(facts), &mut Delta::default());
                }
                mesh
            });
            for round in rounds {
                let (blocks, underlay): (Vec<_>, _) = (round.into_iter().map(block).collect(), slow.underlay.clone());
                let mut kernel: BTreeSet<Item> = quick.items().copied().collect();
                slow.rebase(&blocks, underlay.clone(), rules());
                let Some(delta) = quick.reblock(&blocks, &underlay, &rules()) else {
                    quick.rebase(&blocks, underlay, rules());
                    continue;
                };
                for (item, add) in delta.items {
                    let changed = if add { kernel.insert(item) } else { kernel.remove(&item) };
                    prop_assert!(changed);
                }
                prop_assert!(kernel.iter().eq(slow.items()));
                prop_assert_eq!((&quick.items, quick.trouble()), (&slow.items, slow.trouble()));
            }
        }

        #[test]
        fn the_deltas_add_up_to_the_whole_and_nothing_outlasts_its_node(
            changes in proptest::collection::vec((0..6_u8, proptest::option::of((2..7_u8, 0..6_u8, 22..25_u8))), 0..60),
        ) {
            let mut mesh = mesh();
            let alone: BTreeSet<Item> = mesh.items().copied().collect();
            let mut kernel = alone.clone();
            for (node, facts) in changes.into_iter().chain((0..6).map(|node| (node, None))) {
                let facts = facts.map(|(host, block, len)| NodeFacts {
                    addresses: vec![[10, 0, 0, host].into()],
                    blocks: vec![IpNet::new_assert([10, 244, block, 0].into(), len).trunc()],
                });
                let mut delta = Delta::default();
                mesh.set(&node.to_string(), facts, &mut delta);
                for (item, add) in delta.items {
                    let changed = if add { kernel.insert(item) } else { kernel.remove(&item) };
                    prop_assert!(changed);
                }
                prop_assert!(kernel.iter().eq(mesh.items()));
                let blocks: Vec<_> = mesh.owners.keys().chain(&mesh.blocks).collect();
                prop_assert!(blocks.iter().enumerate().all(|(at, a)| blocks[..at].iter().all(|b| !overlap(a, b))));
            }
            prop_assert_eq!((kernel, mesh.members.len(), mesh.counts), (alone, 0, PeerCounts::default()));
        }
    }
}
