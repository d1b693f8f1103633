//! Transactions, as text for `nft -j`.

use std::fmt::Write;

use berth_proto::{
    kernel::{Element, Set},
    net::Family,
};
use serde_json::{Value, json};

use super::{
    Listing, Members, Rules, TABLE,
    listing::{ChainHead, SetHead},
    syntax::set_name,
};

/// Built as text, since a tree of 65,536 ranges would take tens of megabytes.
#[derive(Default)]
struct Script(Vec<String>);

impl Script {
    fn command(&mut self, verb: &str, kind: &str, mut object: Value) {
        object["family"] = "inet".into();
        object[if kind == "table" { "name" } else { "table" }] = TABLE.into();
        self.0.push(json!({verb: {kind: object}}).to_string());
    }

    fn add_elements<'a>(&mut self, name: &str, elements: impl Iterator<Item = &'a Element>) {
        let mut list = String::new();
        for element in elements {
            let comma = if list.is_empty() { "" } else { "," };
            _ = match element {
                Element::Name(name) => write!(list, "{comma}{}", json!(name)),
                Element::Range(first, last) if first == last => write!(list, r#"{comma}"{first}""#),
                Element::Range(first, last) => write!(list, r#"{comma}{{"range":["{first}","{last}"]}}"#),
            };
        }
        if !list.is_empty() {
            let set = format!(r#""family":"inet","table":"{TABLE}","name":"{name}""#);
            self.0.push(format!(r#"{{"add":{{"element":{{{set},"elem":[{list}]}}}}}}"#));
        }
    }

    fn finish(self) -> String {
        format!(r#"{{"nftables":[{}]}}"#, self.0.join(","))
    }
}

fn family_of(element: &Element) -> Family {
    match element {
        Element::Range(first, _) => Family::of(*first),
        Element::Name(_) => Family::V4,
    }
}

pub(super) fn members_of(members: &Members, set: Set, family: Family) -> impl Iterator<Item = &Element> {
    members.get(&set).into_iter().flatten().filter(move |element| family_of(element) == family)
}

/// Base chains that are right stay hooked. A packet that met a new chain before the commit and
/// the old one after it would find both empty, and leave with its own source.
pub fn whole(rules: &Rules, members: &Members, present: Option<&Listing>) -> String {
    let (chains, sets) = (rules.chains(), rules.sets());
    let mut script = Script::default();
    script.command("add", "table", json!({}));
    if let Some(present) = present {
        script.command("flush", "table", json!({}));
        for (name, found) in &present.chains {
            if !chains.iter().any(|chain| chain.name == name && ChainHead::of(chain).same_hook(&found.head)) {
                script.command("delete", "chain", json!({"name": name}));
            }
        }
        for name in
            present.sets.keys().filter(|name| !sets.iter().any(|(set, family)| set_name(*set, *family) == **name))
        {
            script.command("delete", "set", json!({"name": name}));
        }
    } else {
        script.command("delete", "table", json!({}));
        script.command("add", "table", json!({}));
    }
    for (set, family) in sets {
        let name = set_name(set, family);
        match present.and_then(|present| present.sets.get(&name)) {
            Some(found) if found.elements.iter().eq(members_of(members, set, family)) => continue,
            Some(_) => script.command("flush", "set", json!({"name": name})),
            None => script.command("add", "set", json!(SetHead::of(set, family))),
        }
        script.add_elements(&name, members_of(members, set, family));
    }
    for chain in &chains {
        script.command("add", "chain", json!(ChainHead::of(chain)));
    }
    for chain in chains {
        for rule in chain.rules {
            script.command(
                "add",
                "rule",
                json!({"chain": chain.name, "expr": rule.statements, "comment": rule.comment}),
            );
        }
    }
    script.finish()
}
