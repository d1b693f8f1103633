//! berth's table in the `nftables` crate's types.

use std::collections::{BTreeMap, BTreeSet};

use berth_proto::{
    kernel::{Element, Set},
    net::Family,
};
use nftables::{
    expr::{Expression, Range},
    schema::{self, NfCmd, NfListObject, NfObject, Nftables, SetFlag, SetType, SetTypeValue},
    types::{NfChainPolicy, NfChainType, NfFamily, NfHook},
};

use super::layout::{Layout, PrefixSet};

/// In the `inet` family.
pub const TABLE: &str = "berth";
/// The chain whose rules hold the policy's fixed source addresses.
pub(super) const TRANSLATE: &str = "translate";

/// How long a learning set keeps an address: as long as conntrack keeps an idle TCP connection by default.
const LEARNING_SECONDS: u32 = 5 * 24 * 3600;
const LEARNING_SIZE: u32 = 65_535;

/// The contents of the table's sets.
pub type Members = BTreeMap<Set, BTreeSet<Element>>;

pub(super) type Rule = schema::Rule<'static>;

/// A chain's name and, for a base chain, its type, hook and priority.
#[derive(Clone, Copy)]
pub(super) struct Chain(pub &'static str, pub Option<(NfChainType, NfHook, i32)>);

/// Which of the [`Members`] a set holds. As expressions, 65,536 ranges would take tens of megabytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    set: Set,
    family: Family,
    prefixes: Option<PrefixSet>,
}

#[derive(Debug, Default)]
pub struct Table {
    /// A learning set has no share of the members.
    pub(super) sets: Vec<(schema::Set<'static>, Option<Share>)>,
    pub(super) layout: Layout,
    pub(super) chains: Vec<(schema::Chain<'static>, Vec<Rule>)>,
}

impl Table {
    /// Declares a set; one for each family, if it holds addresses.
    pub(super) fn add_set(&mut self, set: Set) {
        for family in Family::BOTH.into_iter().filter(|family| set != Set::Uplinks || *family == Family::V4) {
            let flags = has_intervals(set).then(|| [SetFlag::Interval].into());
            let mut head = schema::Set { flags, ..address_set(set_name(set, family), family) };
            if set == Set::Uplinks {
                head.set_type = SetTypeValue::Single(SetType::Ifname);
            }
            self.sets.push((head, Some(Share { set, family, prefixes: None })));
        }
    }

    pub(super) fn add_prefix_set(&mut self, prefixes @ PrefixSet { set, family, .. }: PrefixSet) {
        self.layout.0.insert(prefixes);
        self.sets.push((address_set(prefixes.name(), family), Some(Share { set, family, prefixes: Some(prefixes) })));
    }

    /// A set's elements, in order.
    pub(super) fn elements(&self, share: Option<Share>, members: &Members) -> Vec<Element> {
        let Some(Share { set, family, prefixes }) = share else { return Vec::new() };
        let of_family = members.get(&set).into_iter().flatten().filter(|member| family_of(member) == family);
        let located = of_family.map(|member| self.layout.locate(set, member));
        located.filter(|(place, _)| *place == prefixes).map(|(_, element)| element).collect()
    }

    /// Declares a set of addresses that rules fill. Its elements are the kernel's, and are never compared.
    pub(super) fn add_learning_set(&mut self, name: String, family: Family) {
        let head = schema::Set {
            flags: Some([SetFlag::Dynamic, SetFlag::Timeout].into()),
            timeout: Some(LEARNING_SECONDS),
            size: Some(LEARNING_SIZE),
            ..address_set(name, family)
        };
        self.sets.push((head, None));
    }

    /// Appends rules to a chain, which the first feature to name it declares.
    pub(super) fn append(&mut self, Chain(name, hook): Chain, rules: impl IntoIterator<Item = Rule>) {
        let rules = rules.into_iter().map(|rule| Rule {
            family: NfFamily::INet,
            table: TABLE.into(),
            chain: name.into(),
            ..rule
        });
        if let Some((_, earlier)) = self.chains.iter_mut().find(|(head, _)| head.name == name) {
            return earlier.extend(rules);
        }
        let head = schema::Chain {
            family: NfFamily::INet,
            table: TABLE.into(),
            name: name.into(),
            _type: hook.map(|(kind, ..)| kind),
            hook: hook.map(|(_, hook, _)| hook),
            prio: hook.map(|(.., priority)| priority),
            policy: hook.map(|_| NfChainPolicy::Accept),
            ..schema::Chain::default()
        };
        self.chains.push((head, rules.collect()));
    }

    /// The commands by which `nft` would make the table. Tests compare its work with berth's.
    pub fn to_nftables(&self, members: &Members) -> Nftables<'static> {
        let table = schema::Table { family: NfFamily::INet, name: TABLE.into(), handle: None };
        let sets = self.sets.iter().map(|(head, share)| {
            let elements: Vec<_> = self.elements(*share, members).iter().map(expression).collect();
            let elem = (!elements.is_empty()).then(|| elements.into());
            NfListObject::Set(Box::new(schema::Set { elem, ..head.clone() }))
        });
        let chains = self.chains.iter().map(|(head, _)| NfListObject::Chain(head.clone()));
        let rules = self.chains.iter().flat_map(|(_, rules)| rules).cloned().map(NfListObject::Rule);
        let objects = [NfListObject::Table(table)].into_iter().chain(sets).chain(chains).chain(rules);
        Nftables { objects: objects.map(|object| NfObject::CmdObject(NfCmd::Add(object))).collect() }
    }
}

fn address_set(name: String, family: Family) -> schema::Set<'static> {
    schema::Set {
        family: NfFamily::INet,
        table: TABLE.into(),
        name: name.into(),
        set_type: SetTypeValue::Single(family.pick(SetType::Ipv4Addr, SetType::Ipv6Addr)),
        ..schema::Set::default()
    }
}

fn expression(element: &Element) -> Expression<'static> {
    let text = |value: &dyn ToString| Expression::String(value.to_string().into());
    match element {
        Element::Name(name) => text(name),
        Element::Range(first, last) if first == last => text(first),
        Element::Range(first, last) => Expression::Range(Box::new(Range { range: [text(first), text(last)] })),
    }
}

pub fn set_name(set: Set, family: Family) -> String {
    let stem = match set {
        Set::Exempt => "exempt",
        Set::Local => "local",
        Set::Pods => "pods",
        Set::Nodes => "nodes",
        Set::Claims => "claims",
        Set::Stable => "stable",
        Set::Uplinks => return "uplinks".into(),
    };
    format!("{stem}{}", family.pick(4, 6))
}

/// The learning set of the claimed addresses that this node has had connections with.
pub(crate) fn contacts_name(family: Family) -> String {
    format!("contacts{}", family.pick(4, 6))
}

pub(super) fn has_intervals(set: Set) -> bool {
    !matches!(set, Set::Nodes | Set::Uplinks)
}

pub(super) fn family_of(element: &Element) -> Family {
    match element {
        Element::Range(first, _) => Family::of(*first),
        Element::Name(_) => Family::V4,
    }
}
