//! Where each claimed address is. Scopes may hold the same address, but the pod network has it once.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::IpAddr,
};

use berth_proto::{attachment::Key, net::overlap};
use ipnet::IpNet;

use crate::claims::messages::{ClaimFacts, ClaimName, Hold};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub hold: Option<Hold>,
    pub masquerade: bool,
    pub announce: bool,
    /// Whether no other claim's prefix contains it. An nftables set takes no overlapping ranges.
    pub outermost: bool,
}

/// Each changed prefix's new placement.
pub type Moves = BTreeMap<IpNet, Option<Placement>>;

#[derive(Debug, Default)]
pub struct ClaimIndex {
    facts: BTreeMap<ClaimName, ClaimFacts>,
    /// Nearly always one name, for which a set would take half a kilobyte.
    by_net: BTreeMap<IpNet, Vec<ClaimName>>,
    by_key: BTreeMap<Key, Vec<ClaimName>>,
}

/// Keeps each list in order, and none empty.
fn index<K: Ord>(map: &mut BTreeMap<K, Vec<ClaimName>>, key: K, name: &ClaimName, add: bool) {
    match map.entry(key) {
        Entry::Vacant(entry) if add => _ = entry.insert(vec![name.clone()]),
        Entry::Vacant(_) => {}
        Entry::Occupied(mut entry) => match (entry.get().binary_search(name), add) {
            (Err(at), true) => entry.get_mut().insert(at, name.clone()),
            (Ok(_), false) if entry.get().len() == 1 => _ = entry.remove(),
            (Ok(at), false) => _ = entry.get_mut().remove(at),
            _ => {}
        },
    }
}

impl ClaimIndex {
    pub fn get(&self, name: &ClaimName) -> Option<&ClaimFacts> {
        self.facts.get(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &ClaimName> {
        self.facts.keys()
    }

    pub fn of_address(&self, address: IpAddr) -> impl Iterator<Item = (&ClaimName, &ClaimFacts)> {
        self.by_net.get(&address.into()).into_iter().flatten().map(|name| (name, &self.facts[name]))
    }

    /// The claims whose holder is an attachment with this key, on whichever node.
    pub fn held_by(&self, key: &Key) -> impl DoubleEndedIterator<Item = (&ClaimName, &ClaimFacts)> {
        self.by_key.get(key).into_iter().flatten().map(|name| (name, &self.facts[name]))
    }

    /// Another claim that is held and shares an address with this one.
    pub fn overlapping_hold(&self, name: &ClaimName) -> Option<(&ClaimName, &Hold)> {
        let net = self.facts.get(name)?.net;
        let others =
            self.within(self.outermost(net)).filter(|(other, facts)| *other != name && overlap(&facts.net, &net));
        others.into_iter().find_map(|(other, facts)| Some((other, facts.hold.as_ref()?)))
    }

    /// The work is in proportion to the claims that overlap this one.
    pub fn set(&mut self, name: &ClaimName, facts: Option<ClaimFacts>, moves: &mut Moves) {
        let nets = self.facts.get(name).into_iter().chain(&facts).map(|facts| facts.net);
        let roots = IpNet::aggregate(&nets.map(|net| self.outermost(net)).collect());
        let place = |claims: &Self| roots.iter().flat_map(|root| claims.place(*root)).collect::<BTreeMap<_, _>>();
        let before = place(self);
        if let Some(old) = self.facts.remove(name) {
            self.link(name, &old, false);
        }
        if let Some(facts) = facts {
            self.link(name, &facts, true);
            self.facts.insert(name.clone(), facts);
        }
        let after = place(self);
        for net in before.keys().chain(after.keys()).filter(|net| before.get(net) != after.get(net)) {
            moves.insert(*net, after.get(net).cloned());
        }
    }

    fn link(&mut self, name: &ClaimName, facts: &ClaimFacts, add: bool) {
        index(&mut self.by_net, facts.net, name, add);
        if let Some(key) = facts.hold.as_ref().and_then(|hold| hold.holder().attachment()) {
            index(&mut self.by_key, key.clone(), name, add);
        }
    }

    /// The largest claimed prefix that contains `net`, or else `net`.
    fn outermost(&self, net: IpNet) -> IpNet {
        std::iter::successors(Some(net), IpNet::supernet)
            .filter(|it| self.by_net.contains_key(it))
            .last()
            .unwrap_or(net)
    }

    fn within(&self, root: IpNet) -> impl Iterator<Item = (&ClaimName, &ClaimFacts)> {
        let names = self.by_net.range(root..=IpNet::from(root.broadcast())).flat_map(|(_, names)| names);
        names.map(|name| (name, &self.facts[name]))
    }

    fn place(&self, root: IpNet) -> BTreeMap<IpNet, Placement> {
        let mut ranked: Vec<&ClaimFacts> = self.within(root).map(|(_, facts)| facts).collect();
        // A second scope's hold is brief, as its node sees the first and lets go. It must not draw traffic meanwhile.
        ranked.sort_by_key(|facts| (facts.hold.is_none(), !facts.programmed, facts.announce, facts.net));
        let mut placed = BTreeMap::<IpNet, Placement>::new();
        let mut held = Vec::new();
        for ClaimFacts { net, hold, masquerade, announce, .. } in ranked {
            let hides = |winner: &IpNet| winner.contains(net) || (hold.is_some() && net.contains(winner));
            if !held.iter().any(hides) {
                held.extend(hold.as_ref().map(|_| *net));
                let (hold, masquerade, announce) = (hold.clone(), *masquerade, *announce);
                placed.entry(*net).or_insert(Placement { hold, masquerade, announce, outermost: false });
            }
        }
        let mut outer: Option<IpNet> = None;
        for (net, placement) in &mut placed {
            placement.outermost = outer.is_none_or(|outer| !outer.contains(net));
            outer = if placement.outermost { Some(*net) } else { outer };
        }
        placed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::claims::messages::NodeId;

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn the_moves_add_up_to_the_whole_and_no_address_is_placed_twice(
            changes in proptest::collection::vec((0..6_u8, proptest::option::of((0..8_u8, 29..33_u8, 0..3_u8))), 0..60),
        ) {
            let (mut claims, mut placed) = (ClaimIndex::default(), BTreeMap::new());
            for (claim, facts) in changes.into_iter().chain((0..6).map(|claim| (claim, None))) {
                let key = Key { container_id: claim.to_string(), ifname: "eth0".into() };
                let facts = facts.map(|(host, len, stage)| ClaimFacts {
                    version: 1,
                    net: IpNet::new_assert([10, 0, 0, host].into(), len).trunc(),
                    hold: (stage > 0).then(|| Hold { node: NodeId::default(), key }),
                    programmed: stage > 1,
                    masquerade: true,
                    announce: false,
                });
                let mut moves = Moves::new();
                claims.set(&ClaimName { namespace: "default".into(), name: claim.to_string() }, facts, &mut moves);
                placed.extend(moves);
                placed.retain(|_, placement| placement.is_some());

                let whole = claims.place("10.0.0.0/8".parse().unwrap());
                prop_assert!(placed.iter().map(|(net, it)| (net, it.as_ref().unwrap())).eq(&whole));
                for wanted in [|it: &Placement| it.hold.is_some(), |it: &Placement| it.outermost] {
                    let nets: Vec<_> = whole.iter().filter(|(_, it)| wanted(it)).map(|(net, _)| net).collect();
                    prop_assert!(nets.iter().enumerate().all(|(at, a)| nets[..at].iter().all(|b| !overlap(a, b))));
                }
            }
            prop_assert!(placed.is_empty() && claims.by_net.is_empty() && claims.by_key.is_empty());
        }
    }
}
