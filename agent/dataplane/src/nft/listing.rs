//! A table in the kernel's terms, whether it was read from the kernel or compiled from the model.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use berth_proto::{
    kernel::{self, Element},
    net::{Family, from_bytes},
};

use super::{
    instruction::{Instruction, VALUE},
    keys::DataType,
    layout::{Layout, PrefixSet},
    model::{TRANSLATE, set_name},
    set_elements::SetElement,
};
use crate::nft_attributes as nfta;

#[derive(Clone, Debug, Default)]
pub struct Listing {
    pub(super) chains: Vec<Chain>,
    pub(super) sets: Vec<Set>,
    /// Where each name is in `chains` and in `sets`.
    places: [HashMap<String, usize>; 2],
    /// It has flags, such as `dormant`, or kinds of object that berth never makes.
    pub(super) is_odd: bool,
    /// The fixed source addresses in its rules.
    pub snat: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Chain {
    pub name: String,
    pub hook: Option<Hook>,
    /// Whether its policy is `drop`.
    pub drops: bool,
    pub rules: Arc<[Rule]>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Hook {
    pub kind: String,
    pub number: i32,
    pub priority: i32,
}

#[derive(Clone, Debug)]
pub(super) struct Rule {
    /// The kernel's name for the rule. Zero in a rule that was compiled.
    pub handle: u64,
    pub comment: String,
    pub instructions: Vec<Instruction>,
}

impl PartialEq for Rule {
    fn eq(&self, other: &Self) -> bool {
        self.comment == other.comment && self.instructions == other.instructions
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Set {
    pub name: String,
    pub kind: SetKind,
    /// In order.
    pub elements: Arc<Vec<SetElement>>,
    /// It also has elements that berth never makes, such as a catch-all or half a range.
    pub has_odd_elements: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SetKind {
    Plain {
        key: DataType,
        has_intervals: bool,
    },
    /// One that rules fill, and whose elements time out.
    Learning {
        key: DataType,
        seconds: u32,
        size: u32,
    },
    /// A map from the names of interfaces to the chains that their packets jump to.
    Jumps,
    /// One with a type, flags or limits that berth never uses.
    Other,
}

/// The numbers and names by which `nft` knows the types of keys. The kernel only stores the number.
pub(super) const KEY_TYPES: [(DataType, u32, &str); 5] = [
    (DataType::Address(Family::V4), 7, "ipv4_addr"),
    (DataType::Address(Family::V6), 8, "ipv6_addr"),
    (DataType::Interface, 41, "ifname"),
    (DataType::Endpoint(Family::V4), 7 << 12 | 12 << 6 | 13, "ipv4_addr . inet_proto . inet_service"),
    (DataType::Endpoint(Family::V6), 8 << 12 | 12 << 6 | 13, "ipv6_addr . inet_proto . inet_service"),
];

impl Set {
    pub fn new(name: &str, kind: SetKind, elements: Vec<SetElement>) -> Self {
        Self { name: name.into(), kind, elements: elements.into(), has_odd_elements: false }
    }

    fn plain_elements(&self) -> impl Iterator<Item = &Element> {
        self.elements.iter().filter_map(SetElement::plain)
    }
}

impl Listing {
    pub(super) fn new(chains: Vec<Chain>, sets: Vec<Set>, is_odd: bool) -> Self {
        let rules = chains.iter().filter(|chain| chain.name == TRANSLATE).flat_map(|chain| &*chain.rules);
        let mut snat: Vec<_> = rules.filter_map(Rule::snat_address).collect();
        snat.dedup();
        let places = [
            chains.iter().map(|chain| chain.name.clone()).zip(0..).collect(),
            sets.iter().map(|set| set.name.clone()).zip(0..).collect(),
        ];
        Self { chains, sets, places, is_odd, snat }
    }

    pub(super) fn chain(&self, name: &str) -> Option<&Chain> {
        self.chains.get(*self.places[0].get(name)?)
    }

    pub(super) fn set(&self, name: &str) -> Option<&Set> {
        self.sets.get(*self.places[1].get(name)?)
    }

    /// None if the table lacks the set, or has one of that name that berth did not write.
    pub fn members(&self, set: kernel::Set) -> Option<BTreeSet<Element>> {
        let mut members = BTreeSet::new();
        for family in Family::BOTH {
            let key = if set == kernel::Set::Uplinks { DataType::Interface } else { DataType::Address(family) };
            let is_berths = |found: &&Set| matches!(found.kind, SetKind::Plain { key: it, .. } if it == key);
            members.extend(self.set(&set_name(set, family)).filter(is_berths)?.plain_elements().cloned());
        }
        for (prefixes, found) in self.prefix_sets().filter(|(prefixes, _)| prefixes.set == set) {
            members.extend(found.plain_elements().filter_map(|element| prefixes.member(element)));
        }
        Some(members)
    }

    /// The prefix sets that hold anything.
    pub fn layout(&self) -> Layout {
        Layout(self.prefix_sets().filter(|(_, set)| !set.elements.is_empty()).map(|(prefixes, _)| prefixes).collect())
    }

    fn prefix_sets(&self) -> impl Iterator<Item = (PrefixSet, &Set)> {
        self.sets.iter().filter_map(|set| Some((PrefixSet::named(&set.name)?, set)))
    }

    /// The first way in which this table is not the `wanted` one.
    pub fn difference(&self, wanted: &Self) -> Option<String> {
        if let Some(chain) = wanted.chains.iter().find(|chain| self.chain(&chain.name) != Some(chain)) {
            return Some(format!("the chain {} is missing or changed", chain.name));
        }
        if let Some(set) = wanted.sets.iter().find(|set| self.set(&set.name) != Some(set)) {
            return Some(format!("the set {} is missing or changed", set.name));
        }
        let has_more = self.is_odd || self.chains.len() > wanted.chains.len() || self.sets.len() > wanted.sets.len();
        has_more.then(|| "the table is dormant, or holds things that are not berth's".into())
    }
}

impl Rule {
    fn snat_address(&self) -> Option<IpAddr> {
        let (nat, earlier) = self.instructions.split_last()?;
        let is_snat = nat.name == "nat" && nat.number(nfta::NAT_TYPE) == libc::NFT_NAT_SNAT as u32;
        let is_address = |it: &&Instruction| it.name == "immediate" && it.number(nfta::IMMEDIATE_DREG) == VALUE;
        from_bytes(earlier.iter().rfind(is_address).filter(|_| is_snat)?.value(nfta::IMMEDIATE_DATA))
    }
}
