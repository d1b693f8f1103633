//! berth's table in the `nftables` crate's types.

use std::collections::{BTreeMap, BTreeSet};

use berth_policy::network::{Region, SetShape};
use berth_proto::{
    kernel::{Element, Set},
    net::Family,
};
use nftables::{
    expr::{Expression, NamedExpression, Range, Verdict},
    schema::{self, NfCmd, NfListObject, NfObject, Nftables, SetFlag, SetType, SetTypeValue},
    stmt::JumpTarget,
    types::{NfChainPolicy, NfChainType, NfFamily, NfHook},
};

use super::{
    layout::{Layout, PrefixSet},
    set_elements::SetElement,
};

/// In the `inet` family.
pub const TABLE: &str = "berth";
/// The chain whose rules hold the policy's fixed source addresses.
pub(super) const TRANSLATE: &str = "translate";

const LEARNING_SIZE: u32 = 65_535;

/// The contents of the table's sets.
pub type Members = BTreeMap<Set, BTreeSet<Element>>;

pub(super) type Rule = schema::Rule<'static>;

/// A base chain's type, hook and priority.
type Hook = (NfChainType, NfHook, i32);

#[derive(Clone, Copy)]
pub(super) struct Chain(pub &'static str, pub Option<Hook>);

/// Which of the [`Members`] a set holds. As expressions, 65,536 ranges would take tens of megabytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    set: Set,
    family: Family,
    prefixes: Option<PrefixSet>,
}

#[derive(Debug)]
pub(super) enum Filling {
    Share(Share),
    /// In order.
    Own(Vec<SetElement>),
}

#[derive(Debug, Default)]
pub struct Table {
    pub(super) sets: Vec<(schema::Set<'static>, Filling)>,
    /// Each is from the names of interfaces to chains.
    pub(super) maps: Vec<(schema::Map<'static>, Vec<SetElement>)>,
    pub(super) layout: Layout,
    /// Whether it is the table of the `arp` family.
    pub(super) is_for_arp: bool,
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
            self.sets.push((head, Filling::Share(Share { set, family, prefixes: None })));
        }
    }

    pub(super) fn add_prefix_set(&mut self, prefixes @ PrefixSet { set, family, .. }: PrefixSet) {
        self.layout.0.insert(prefixes);
        let share = Share { set, family, prefixes: Some(prefixes) };
        self.sets.push((address_set(prefixes.name(), family), Filling::Share(share)));
    }

    pub(super) fn add_region_set(&mut self, name: String, shape: SetShape, regions: &[Region]) {
        let flags = shape.has_ranges.then(|| [SetFlag::Interval].into());
        let mut head = schema::Set { flags, ..address_set(name, shape.family) };
        if shape.has_ports {
            head.set_type = SetTypeValue::Concatenated(endpoint_type(shape.family).to_vec().into());
        }
        self.sets.push((head, Filling::Own(regions.iter().copied().map(SetElement::from).collect())));
    }

    pub(super) fn add_map(&mut self, name: &'static str, jumps: Vec<SetElement>) {
        let set_type = SetTypeValue::Single(SetType::Ifname);
        // The crate has no type for verdicts, so `map` keeps its default.
        let head = schema::Map {
            family: NfFamily::INet,
            table: TABLE.into(),
            name: name.into(),
            set_type,
            ..Default::default()
        };
        self.maps.push((head, jumps));
    }

    /// A set's elements, in order.
    pub(super) fn elements(&self, filling: &Filling, members: &Members) -> Vec<SetElement> {
        let Share { set, family, prefixes } = match filling {
            Filling::Share(share) => *share,
            Filling::Own(elements) => return elements.clone(),
        };
        let of_family = members.get(&set).into_iter().flatten().filter(|member| family_of(member) == family);
        let located = of_family.map(|member| self.layout.locate(set, member));
        located.filter(|(place, _)| *place == prefixes).map(|(_, element)| SetElement::Plain(element)).collect()
    }

    /// Declares a set of addresses that rules fill. Its elements are the kernel's, and are never compared.
    pub(super) fn add_learning_set(&mut self, name: String, family: Family, seconds: u32) {
        let head = schema::Set {
            flags: Some([SetFlag::Dynamic, SetFlag::Timeout].into()),
            timeout: Some(seconds),
            size: Some(LEARNING_SIZE),
            ..address_set(name, family)
        };
        self.sets.push((head, Filling::Own(Vec::new())));
    }

    /// Appends rules to a chain, which the first feature to name it declares.
    pub(super) fn append(&mut self, Chain(name, hook): Chain, rules: impl IntoIterator<Item = Rule>) {
        match self.chains.iter_mut().find(|(head, _)| head.name == name) {
            Some((_, earlier)) => earlier.extend(rules.into_iter().map(|rule| in_chain(name, rule))),
            None => self.add_chain(name, hook, rules),
        }
    }

    pub(super) fn add_chain(&mut self, name: &str, hook: Option<Hook>, rules: impl IntoIterator<Item = Rule>) {
        let head = schema::Chain {
            family: if self.is_for_arp { NfFamily::ARP } else { NfFamily::INet },
            table: TABLE.into(),
            name: name.to_owned().into(),
            _type: hook.map(|(kind, ..)| kind),
            hook: hook.map(|(_, hook, _)| hook),
            prio: hook.map(|(.., priority)| priority),
            policy: hook.map(|_| NfChainPolicy::Accept),
            ..schema::Chain::default()
        };
        self.chains.push((head, rules.into_iter().map(|rule| in_chain(name, rule)).collect()));
    }

    /// The commands by which `nft` would make the table. Tests compare its work with berth's.
    pub fn to_nftables(&self, members: &Members) -> Nftables<'static> {
        let table = schema::Table { family: NfFamily::INet, name: TABLE.into(), handle: None };
        let listed =
            |elements: &[SetElement]| (!elements.is_empty()).then(|| elements.iter().map(expression).collect());
        let sets = self.sets.iter().map(|(head, filling)| {
            NfListObject::Set(Box::new(schema::Set { elem: listed(&self.elements(filling, members)), ..head.clone() }))
        });
        let maps = self
            .maps
            .iter()
            .map(|(head, jumps)| NfListObject::Map(Box::new(schema::Map { elem: listed(jumps), ..head.clone() })));
        let chains = self.chains.iter().map(|(head, _)| NfListObject::Chain(head.clone()));
        let rules = self.chains.iter().flat_map(|(_, rules)| rules).cloned().map(NfListObject::Rule);
        let objects = [NfListObject::Table(table)].into_iter().chain(sets).chain(chains).chain(maps).chain(rules);
        Nftables { objects: objects.map(|object| NfObject::CmdObject(NfCmd::Add(object))).collect() }
    }
}

fn in_chain(name: &str, rule: Rule) -> Rule {
    Rule { family: NfFamily::INet, table: TABLE.into(), chain: name.to_owned().into(), ..rule }
}

pub(super) fn endpoint_type(family: Family) -> [SetType; 3] {
    [family.pick(SetType::Ipv4Addr, SetType::Ipv6Addr), SetType::InetProto, SetType::InetService]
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

fn expression(element: &SetElement) -> Expression<'static> {
    let text = |value: &dyn ToString| Expression::String(value.to_string().into());
    let range =
        |first, last| if first == last { first } else { Expression::Range(Box::new(Range { range: [first, last] })) };
    match element {
        SetElement::Plain(Element::Name(name)) => text(name),
        SetElement::Plain(Element::Range(first, last)) => range(text(first), text(last)),
        SetElement::Endpoints(first, last, ports) => {
            let numbers = range(Expression::Number(ports.first.into()), Expression::Number(ports.last.into()));
            let parts = vec![range(text(first), text(last)), text(&ports.protocol.name()), numbers];
            Expression::Named(NamedExpression::Concat(parts))
        }
        SetElement::Jump(interface, chain) => {
            let jump = Verdict::Jump(JumpTarget { target: chain.to_string().into() });
            Expression::List(vec![text(interface), Expression::Verdict(jump)])
        }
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
