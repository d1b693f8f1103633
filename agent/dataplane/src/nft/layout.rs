//! Which of the kernel's sets holds each member.
//!
//! The kernel rebuilds a set of ranges whole when one range changes. So once there are many blocks or claims of one
//! prefix length, they move to a hash set of their own, in which rules look up the masked address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{
    kernel::{Element, Set},
    net::{Family, number},
};
use ipnet::IpNet;

use super::model::set_name;

/// The sets that grow with the cluster.
const GROWING: [Set; 2] = [Set::Pods, Set::Claims];
/// Rebuilding this many ranges takes about as long as the rest of a transaction.
const MAX_RANGES: usize = 256;

/// The hash set for those members of `set` that are prefixes of one length. It holds their first addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PrefixSet {
    pub set: Set,
    pub family: Family,
    pub length: u8,
}

impl PrefixSet {
    /// The one that could hold this member, and the address that stands for the member there.
    fn of(set: Set, element: &Element) -> Option<(Self, IpAddr)> {
        let &Element::Range(first, last) = element else { return None };
        let (family, host_bits) = (Family::of(first), (number(first) ^ number(last)).count_ones() as u8);
        let prefixes = Self { set, family, length: family.pick(32, 128) - host_bits };
        (GROWING.contains(&set) && Element::from(prefixes.around(first)) == *element).then_some((prefixes, first))
    }

    /// Such as `pods4_24`.
    pub fn name(self) -> String {
        format!("{}_{}", set_name(self.set, self.family), self.length)
    }

    pub fn named(name: &str) -> Option<Self> {
        let length = name.rsplit_once('_')?.1.parse().ok()?;
        let mut all = GROWING.into_iter().flat_map(|set| Family::BOTH.map(|family| Self { set, family, length }));
        all.find(|it| length <= it.family.pick(32, 128) && it.name() == name)
    }

    /// The prefix of this length that has `address`, which must be of this family.
    pub fn around(self, address: IpAddr) -> IpNet {
        IpNet::new_assert(address, self.length).trunc()
    }

    /// The member that an element of the hash set stands for.
    pub(super) fn member(self, element: &Element) -> Option<Element> {
        let &Element::Range(first, _) = element else { return None };
        self.family.has(first).then(|| self.around(first).into())
    }
}

/// The prefix sets that the table has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout(pub BTreeSet<PrefixSet>);

impl Layout {
    /// The prefix set that holds the member, if one does, and the member as the kernel has it.
    pub(super) fn locate(&self, set: Set, element: &Element) -> (Option<PrefixSet>, Element) {
        match PrefixSet::of(set, element).filter(|(prefixes, _)| self.0.contains(prefixes)) {
            Some((prefixes, first)) => (Some(prefixes), Element::Range(first, first)),
            None => (None, element.clone()),
        }
    }
}

/// How many members each prefix set would hold.
#[derive(Debug, Default)]
pub struct PrefixCounts(BTreeMap<PrefixSet, usize>);

impl PrefixCounts {
    /// Counts a member that was added (true) or removed (false).
    pub fn count(&mut self, set: Set, element: &Element, add: bool) {
        if let Some((prefixes, _)) = PrefixSet::of(set, element) {
            let count = self.0.entry(prefixes).or_default();
            *count = if add { *count + 1 } else { count.saturating_sub(1) };
        }
    }

    /// Those that are worth a hash set.
    pub fn crowded(&self) -> impl Iterator<Item = PrefixSet> {
        self.0.iter().filter(|(_, count)| **count > MAX_RANGES).map(|(prefixes, _)| *prefixes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_prefixes_of_the_right_set_and_length_are_hashed_and_they_come_back_the_same() {
        let range = |first: &str, last: &str| Element::Range(first.parse().unwrap(), last.parse().unwrap());
        let layout = Layout(["pods4_24", "claims6_128"].map(|name| PrefixSet::named(name).unwrap()).into());
        for (set, member, expected) in [
            (Set::Pods, range("10.0.1.0", "10.0.1.255"), Some("pods4_24")),
            (Set::Claims, range("fd00::1", "fd00::1"), Some("claims6_128")),
            (Set::Claims, range("10.0.1.0", "10.0.1.255"), None),
            (Set::Pods, range("10.0.1.0", "10.0.1.127"), None),
            (Set::Pods, range("10.0.1.1", "10.0.1.254"), None),
        ] {
            let (prefixes, element) = layout.locate(set, &member);
            assert_eq!(prefixes.map(PrefixSet::name).as_deref(), expected, "{member:?}");
            assert_eq!(prefixes.map_or(Some(element.clone()), |it| it.member(&element)), Some(member));
        }
        assert_eq!(["pods4_33", "pods4_024", "nodes4_32", "pods4"].map(PrefixSet::named), [None; 4]);
    }
}
