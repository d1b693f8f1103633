use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_node::routing::{ip_rules::RulePlan, mesh as today, peers::NodeFacts};
pub use berth_proto::kernel::{Member, note};
use berth_proto::{
    kernel::{Element, Set},
    status::PeerCounts,
};
use claimed::Claimed;
use ipnet::IpNet;

use super::{kernel::Item, peers::Underlay};
use crate::compat::convert::maybe;

pub mod claimed {
    use std::collections::BTreeSet;

    use berth_node::routing::mesh::claimed as today;
    pub use berth_node::routing::mesh::{claimed::MAX_ANNOUNCED, table::Claimed};

    use crate::compat::{convert::copy, model::kernel::Item};

    #[deprecated = "kept only for older programs"]
    pub fn is_for_a_claim(item: &Item, present: &BTreeSet<Item>) -> bool {
        today::is_for_a_claim(&copy(item), &Vec::from_iter(present.iter().map(copy).collect::<BTreeSet<_>>()))
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub items: BTreeMap<Item, bool>,
    pub members: BTreeMap<Member, bool>,
}

#[deprecated = "kept only for older programs"]
#[derive(Debug)]
pub struct Mesh {
    today: today::Mesh,
    /// Copies in the old shape, since callers borrow them.
    items: BTreeSet<Item>,
    pub counts: PeerCounts,
}

impl Default for Mesh {
    fn default() -> Self {
        let mut mesh = Self { today: today::Mesh::default(), items: BTreeSet::new(), counts: PeerCounts::default() };
        mesh.rebase(&[], None);
        mesh
    }
}

impl Mesh {
    pub fn rebase(&mut self, blocks: &[IpNet], underlay: Option<Underlay>) -> bool {
        let has_changed = self.today.rebase(blocks, maybe(underlay), RulePlan::of_first_release());
        if has_changed {
            (self.items, self.counts) = (self.today.items().copied().filter_map(Item::of).collect(), self.today.counts);
        }
        has_changed
    }

    pub fn reblock(&mut self, blocks: &[IpNet], underlay: &Option<Underlay>) -> Option<Delta> {
        let changes = self.today.reblock(blocks, &maybe(underlay.clone()), &RulePlan::of_first_release())?;
        let mut delta = Delta::default();
        self.follow(changes, &mut delta);
        Some(delta)
    }

    pub fn set(&mut self, name: &str, facts: Option<NodeFacts>, delta: &mut Delta) {
        let mut changes = today::Delta::default();
        self.today.set(name, facts, &mut changes);
        self.follow(changes, delta);
    }

    pub fn set_claimed(&mut self, net: IpNet, claimed: Option<Claimed>, delta: &mut Delta) {
        let mut changes = today::Delta::default();
        self.today.set_claimed(net, claimed, &mut changes);
        self.follow(changes, delta);
    }

    fn follow(&mut self, changes: today::Delta, delta: &mut Delta) {
        for (item, add) in changes.items.into_iter().filter_map(|(item, add)| Some((Item::of(item)?, add))) {
            _ = if add { self.items.insert(item) } else { self.items.remove(&item) };
            note(&mut delta.items, item, add);
        }
        changes.members.into_iter().for_each(|(member, add)| note(&mut delta.members, member, add));
        self.counts = self.today.counts;
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.iter()
    }

    pub fn wants(&self, item: &Item) -> bool {
        self.items.contains(item)
    }

    pub fn covers(&self, range: &IpNet) -> bool {
        range.prefix_len() > 0 && self.today.overlap_with(range).is_some()
    }

    forward! {
        &self
        fn names() -> impl Iterator<Item = &String>;
        fn wants_neighbour(device: u32, address: IpAddr) -> bool;
        fn members(set: Set) -> impl Iterator<Item = Element>;
        fn trouble() -> Option<String>;
        fn claimed(net: &IpNet) -> Option<&Claimed>;
        fn claimed_here() -> impl Iterator<Item = (IpNet, &Claimed)>;
    }
}
