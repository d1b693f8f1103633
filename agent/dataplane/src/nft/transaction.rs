//! The changes that turn one table into another. The kernel makes all of a transaction or none of it.

use std::{collections::BTreeMap, fmt};

use berth_proto::kernel::Member;

use super::{
    layout::{Layout, PrefixSet},
    listing::{Chain, Hook, Listing, Rule, Set, SetKind},
    model::{family_of, has_intervals, set_name},
    set_elements::SetElement,
};

#[derive(Debug, Default, PartialEq)]
pub struct Transaction(pub(super) Vec<Change>);

#[derive(Debug, PartialEq)]
pub(super) enum Change {
    AddTable,
    DeleteTable,
    /// Also sets the policy of a chain that is there.
    AddChain {
        name: String,
        hook: Option<Hook>,
        drops: bool,
    },
    DeleteChain(String),
    /// Appends the rule, unless `before` gives the handle of the rule that is to follow it.
    AddRule {
        chain: String,
        before: Option<u64>,
        rule: Rule,
    },
    DeleteRule {
        chain: String,
        handle: u64,
    },
    DeleteRulesOf(String),
    DeleteAllRules,
    AddSet(String, SetKind),
    DeleteSet(String),
    AddElements(Elements),
    DeleteElements(Elements),
    DeleteAllElements(String),
}

#[derive(Debug, PartialEq)]
pub(super) struct Elements {
    pub set: String,
    pub has_intervals: bool,
    /// In order: the kernel wants a range that has no end to come last.
    pub elements: Vec<SetElement>,
}

impl Transaction {
    /// Touches only what differs, so unchanged rules keep their counters.
    pub fn difference(present: &Listing, wanted: &Listing) -> Self {
        // The kernel deletes no chain or set that a rule uses, even if a new one takes its name.
        let replaces_any =
            present.chains.iter().any(|it| wanted.chain(&it.name).is_some_and(|new| new.hook != it.hook))
                || present.sets.iter().any(|it| wanted.set(&it.name).is_some_and(|new| new.kind != it.kind));
        Self::update(present, wanted, replaces_any)
    }

    /// Writes every rule and element anew, in the chains and sets that are there.
    pub fn refill(present: &Listing, wanted: &Listing) -> Self {
        Self::update(present, wanted, true)
    }

    /// Replaces whatever table there is. This is the last resort, because it unhooks the base chains: a packet that
    /// meets a new chain before the commit and the old one after it finds both empty, and leaves with its own source.
    pub fn replace(wanted: &Listing) -> Self {
        let mut changes = vec![Change::AddTable, Change::DeleteTable, Change::AddTable];
        changes.extend(Self::update(&Listing::default(), wanted, false).0);
        Self(changes)
    }

    /// Adds (true) and removes (false) members, at a cost that does not grow with their sets.
    pub fn of_members(members: BTreeMap<Member, bool>, layout: &Layout) -> Self {
        // Removals sort first, as a new range may overlap an old one.
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        for ((set, member), add) in members {
            let (prefixes, element) = layout.locate(set, &member);
            let name = prefixes.map_or_else(|| set_name(set, family_of(&element)), PrefixSet::name);
            let list = lists.entry((add, name, prefixes.is_none() && has_intervals(set))).or_default();
            list.push(SetElement::Plain(element));
        }
        let changes = lists.into_iter().map(|((add, set, has_intervals), elements)| {
            let elements = Elements { set, has_intervals, elements };
            if add { Change::AddElements(elements) } else { Change::DeleteElements(elements) }
        });
        Self(changes.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Puts later changes in the same transaction.
    pub fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn update(present: &Listing, wanted: &Listing, refills: bool) -> Self {
        if present.is_odd {
            return Self::replace(wanted);
        }
        let same_chain =
            |chain: &Chain, other: &Listing| other.chain(&chain.name).is_some_and(|it| it.hook == chain.hook);
        let same_set = |set: &Set, other: &Listing| other.set(&set.name).is_some_and(|it| it.kind == set.kind);
        // Rules use chains and sets, and a map's elements use chains. So rules go first and come last.
        let (mut changes, mut new_rules) = (Vec::new(), Vec::new());
        if refills {
            changes.push(Change::DeleteAllRules);
        }
        let old_rules = |name: &str| present.chain(name).filter(|_| !refills).map_or(&[][..], |chain| &*chain.rules);
        for chain in &wanted.chains {
            diff_rules(&chain.name, old_rules(&chain.name), &chain.rules, &mut changes, &mut new_rules);
        }
        let stale_chains = || present.chains.iter().filter(|chain| !same_chain(chain, wanted));
        for chain in stale_chains() {
            diff_rules(&chain.name, old_rules(&chain.name), &[], &mut changes, &mut new_rules);
        }
        let mut new_elements = Vec::new();
        for set in &wanted.sets {
            let mut old_elements = &[][..];
            match present.set(&set.name).filter(|old| old.kind == set.kind) {
                None => new_elements.push(Change::AddSet(set.name.clone(), set.kind)),
                Some(old) if refills || old.has_odd_elements => {
                    changes.push(Change::DeleteAllElements(set.name.clone()))
                }
                Some(old) => old_elements = &old.elements,
            }
            changes.extend(only_in(set, old_elements, &set.elements).map(Change::DeleteElements));
            new_elements.extend(only_in(set, &set.elements, old_elements).map(Change::AddElements));
        }
        for set in present.sets.iter().filter(|set| !same_set(set, wanted)) {
            // Before 6.4, a deleted map holds its chains until the transaction ends.
            changes.extend((set.kind == SetKind::Jumps).then(|| Change::DeleteAllElements(set.name.clone())));
            changes.push(Change::DeleteSet(set.name.clone()));
        }
        changes.extend(stale_chains().map(|chain| Change::DeleteChain(chain.name.clone())));

        for Chain { name, hook, drops, .. } in &wanted.chains {
            if present.chain(name).is_none_or(|old| (&old.hook, &old.drops) != (hook, drops)) {
                changes.push(Change::AddChain { name: name.clone(), hook: hook.clone(), drops: *drops });
            }
        }
        changes.extend(new_elements);
        changes.extend(new_rules);
        Self(changes)
    }
}

/// Keeps the old rules that are wanted and in order, and puts the new ones between them.
fn diff_rules(chain: &str, mut old: &[Rule], new: &[Rule], deletions: &mut Vec<Change>, additions: &mut Vec<Change>) {
    let delete = |rule: &Rule| Change::DeleteRule { chain: chain.into(), handle: rule.handle };
    let add = |rule: &Rule, before| Change::AddRule { chain: chain.into(), before, rule: rule.clone() };
    let mut waiting = Vec::new();
    for rule in new {
        let Some(at) = old.iter().position(|it| it == rule) else {
            waiting.push(rule);
            continue;
        };
        deletions.extend(old[..at].iter().map(delete));
        additions.extend(waiting.drain(..).map(|rule| add(rule, Some(old[at].handle))));
        old = &old[at + 1..];
    }
    deletions.extend(old.iter().map(delete));
    additions.extend(waiting.into_iter().map(|rule| add(rule, None)));
}

/// Those of `these` that `those` lacks, if there are any.
pub(super) fn only_in(set: &Set, these: &[SetElement], those: &[SetElement]) -> Option<Elements> {
    let elements: Vec<_> = these.iter().filter(|element| those.binary_search(element).is_err()).cloned().collect();
    let has_intervals = matches!(set.kind, SetKind::Plain { has_intervals: true, .. });
    (!elements.is_empty()).then(|| Elements { set: set.name.clone(), has_intervals, elements })
}

/// Completes "the kernel refused to".
impl fmt::Display for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AddTable => write!(out, "add the table"),
            Self::DeleteTable => write!(out, "delete the table"),
            Self::AddChain { name, .. } => write!(out, "add the chain {name}"),
            Self::DeleteChain(name) => write!(out, "delete the chain {name}"),
            Self::AddRule { chain, rule, .. } => write!(out, "add the rule \"{}\" to {chain}", rule.comment),
            Self::DeleteRule { chain, handle } => write!(out, "delete rule {handle} from {chain}"),
            Self::DeleteRulesOf(chain) => write!(out, "empty the chain {chain}"),
            Self::DeleteAllRules => write!(out, "delete all rules"),
            Self::AddSet(name, _) => write!(out, "add the set {name}"),
            Self::DeleteSet(name) => write!(out, "delete the set {name}"),
            Self::AddElements(it) => write!(out, "add {} element(s) to {}", it.elements.len(), it.set),
            Self::DeleteElements(it) => write!(out, "delete {} element(s) from {}", it.elements.len(), it.set),
            Self::DeleteAllElements(name) => write!(out, "empty the set {name}"),
        }
    }
}

impl fmt::Display for Transaction {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.iter().map(Change::to_string).collect::<Vec<_>>().join("; "))
    }
}
