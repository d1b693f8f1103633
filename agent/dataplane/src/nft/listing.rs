//! The table as the kernel has it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use berth_proto::{
    digest,
    kernel::{Element, Set},
    net::Family,
};
use ipnet::IpNet;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    Members, Rules,
    rules::{TRANSLATE, has_intervals},
    script::members_of,
    syntax::{Chain, set_name},
};

#[derive(Debug, Default)]
pub struct Listing {
    pub(super) chains: BTreeMap<String, FoundChain>,
    pub(super) sets: BTreeMap<String, FoundSet>,
    /// It has flags or objects that berth never makes.
    pub(super) is_odd: bool,
    /// A digest of the rules as this version of nft prints them. It shows an edit that kept a comment.
    pub fingerprint: [u8; 16],
    /// The fixed source addresses in its rules.
    pub snat: Vec<IpAddr>,
}

#[derive(Debug)]
pub(super) struct FoundChain {
    pub head: ChainHead,
    comments: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub(super) struct FoundSet {
    name: String,
    #[serde(default, rename = "elem", deserialize_with = "read_elements")]
    pub elements: BTreeSet<Element>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct ChainHead {
    name: String,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hook: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prio: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    policy: Option<String>,
}

impl ChainHead {
    pub fn of(chain: &Chain) -> Self {
        Self {
            name: chain.name.into(),
            kind: chain.hook.map(|(kind, ..)| kind.into()),
            hook: chain.hook.map(|(_, hook, _)| hook.into()),
            prio: chain.hook.map(|(.., priority)| priority),
            policy: chain.hook.map(|_| "accept".into()),
        }
    }

    pub fn same_hook(&self, other: &Self) -> bool {
        (&self.kind, &self.hook, self.prio) == (&other.kind, &other.hook, other.prio)
    }
}

#[derive(Serialize)]
pub(super) struct SetHead {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    flags: Option<[&'static str; 1]>,
}

impl SetHead {
    pub fn of(set: Set, family: Family) -> Self {
        Self {
            name: set_name(set, family),
            kind: if set == Set::Uplinks { "ifname" } else { family.pick("ipv4_addr", "ipv6_addr") },
            flags: has_intervals(set).then_some(["interval"]),
        }
    }
}

#[derive(Deserialize)]
struct Document {
    nftables: Vec<Object>,
}

/// At most one field is set, and none for a kind that berth never makes.
#[derive(Deserialize)]
struct Object {
    metainfo: Option<IgnoredAny>,
    table: Option<IgnoredAny>,
    chain: Option<ChainHead>,
    set: Option<FoundSet>,
    rule: Option<FoundRule>,
}

#[derive(Deserialize)]
struct FoundRule {
    chain: String,
    #[serde(default)]
    comment: String,
    expr: Vec<Value>,
}

/// Converts each element as it is read, so that a large set never exists as a tree.
fn read_elements<'de, D: serde::Deserializer<'de>>(input: D) -> Result<BTreeSet<Element>, D::Error> {
    #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
    #[serde(from = "Value")]
    struct Read(Element);

    impl From<Value> for Read {
        fn from(value: Value) -> Self {
            let address = |value: &Value| value.as_str()?.parse::<IpAddr>().ok();
            let prefix = || IpNet::new(address(&value["prefix"]["addr"])?, value["prefix"]["len"].as_u64()? as u8).ok();
            let range = || Some(Element::Range(address(&value["range"][0])?, address(&value["range"][1])?));
            let single = address(&value).map(|address| Element::Range(address, address));
            let name = || Element::Name(value.as_str().map_or_else(|| value.to_string(), Into::into).into());
            Self(single.or_else(|| prefix().map(Into::into)).or_else(range).unwrap_or_else(name))
        }
    }

    Ok(Vec::<Read>::deserialize(input)?.into_iter().map(|Read(element)| element).collect())
}

impl Listing {
    pub(super) fn parse(text: &str, has_flags: bool) -> Result<Self> {
        let document: Document = serde_json::from_str(text).context("cannot understand nft's listing")?;
        let mut listing = Self { is_odd: has_flags, ..Self::default() };
        for object in document.nftables {
            if let Some(head) = object.chain {
                listing.chains.insert(head.name.clone(), FoundChain { head, comments: Vec::new() });
            } else if let Some(set) = object.set {
                listing.sets.insert(set.name.clone(), set);
            } else if let Some(rule) = object.rule {
                listing.add_rule(rule);
            } else {
                listing.is_odd |= object.metainfo.is_none() && object.table.is_none();
            }
        }
        listing.snat.dedup();
        Ok(listing)
    }

    fn add_rule(&mut self, mut rule: FoundRule) {
        rule.expr.retain(|statement| statement.get("counter").is_none());
        self.snat.extend(
            rule.expr
                .iter()
                .filter(|_| rule.chain == TRANSLATE)
                .filter_map(|statement| statement["snat"]["addr"].as_str()?.parse::<IpAddr>().ok()),
        );
        self.fingerprint = digest(&[&self.fingerprint, Value::from(rule.expr).to_string().as_bytes()]);
        if let Some(chain) = self.chains.get_mut(&rule.chain) {
            chain.comments.push(rule.comment);
        }
    }

    /// None if the table lacks the set.
    pub fn members(&self, set: Set) -> Option<BTreeSet<Element>> {
        let [v4, v6] = Family::BOTH.map(|family| self.sets.get(&set_name(set, family)));
        Some(v4?.elements.union(&v6?.elements).cloned().collect())
    }

    /// The first way in which the table is not the one described.
    pub fn difference(&self, rules: &Rules, members: &Members) -> Option<String> {
        let (chains, sets) = (rules.chains(), rules.sets());
        for chain in &chains {
            let is_same = |found: &FoundChain| {
                found.head == ChainHead::of(chain)
                    && found.comments.iter().eq(chain.rules.iter().map(|rule| &rule.comment))
            };
            if !self.chains.get(chain.name).is_some_and(is_same) {
                return Some(format!("the chain {} is missing or changed", chain.name));
            }
        }
        for &(set, family) in &sets {
            let name = set_name(set, family);
            if !self.sets.get(&name).is_some_and(|found| found.elements.iter().eq(members_of(members, set, family))) {
                return Some(format!("the set {name} is missing or changed"));
            }
        }
        let has_more = self.is_odd || self.chains.len() > chains.len() || self.sets.len() > sets.len();
        has_more.then(|| "the table is dormant, or holds things that are not berth's".into())
    }
}
