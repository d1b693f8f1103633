//! The part of the table that enforces network policy. It may be far larger than the rest, so it is kept compiled, and
//! each change yields its own transaction.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use berth_policy::network::Delta;

use super::{
    features::network_policy::{self, MAPS, PREFIX, chain_name, set_name},
    listing::{Chain, Listing, Set, SetKind},
    model::{Members, Table},
    set_elements::SetElement,
    settings::PolicyRules,
    transaction::{Change, Transaction, only_in},
};

/// Empty while the cluster has no policies.
#[derive(Debug, Default)]
pub struct PolicyPart {
    chains: BTreeMap<String, Chain>,
    sets: BTreeMap<String, Set>,
}

impl PolicyPart {
    /// The model of a part that has `delta` and nothing from before.
    pub fn model(settings: PolicyRules, delta: &Delta) -> Table {
        let mut table = Table::default();
        network_policy::add_frame(&mut table, settings, delta);
        network_policy::add_chains(&mut table, delta);
        table
    }

    pub fn new(settings: PolicyRules, delta: &Delta) -> Result<Self> {
        Ok(Self::within(&Self::model(settings, delta).compile(&Members::new())?))
    }

    pub fn within(table: &Listing) -> Self {
        let chains = table.chains.iter().filter(|chain| chain.name.starts_with(PREFIX));
        let sets = table.sets.iter().filter(|set| set.name.starts_with(PREFIX) && set.kind != SetKind::Other);
        Self {
            chains: chains.map(|chain| (chain.name.clone(), chain.clone())).collect(),
            sets: sets.map(|set| (set.name.clone(), Set { has_odd_elements: false, ..set.clone() })).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.chains.is_empty()
    }

    /// The table that has `rest` and this part.
    pub fn join(&self, rest: Listing) -> Listing {
        let Listing { mut chains, mut sets, .. } = rest;
        chains.extend(self.chains.values().cloned());
        sets.extend(self.sets.values().cloned());
        Listing::new(chains, sets, false)
    }

    /// Returns the transaction that does the same to the kernel's table.
    pub fn apply(&mut self, delta: &Delta) -> Result<Transaction> {
        let mut table = Table::default();
        network_policy::add_chains(&mut table, delta);
        let Listing { chains, sets, .. } = table.compile(&Members::new())?;

        let mut changes = Vec::new();
        for set in sets.into_iter().filter(|set| !self.sets.contains_key(&set.name)).collect::<Vec<_>>() {
            changes.push(Change::AddSet(set.name.clone(), set.kind));
            changes.extend(only_in(&set, &set.elements, &[]).map(Change::AddElements));
            self.sets.insert(set.name.clone(), set);
        }
        changes.extend(chains.iter().map(|it| Change::AddChain { name: it.name.clone(), hook: None, drops: false }));
        for chain in chains {
            let add = |rule| Change::AddRule { chain: chain.name.clone(), before: None, rule };
            changes.extend(chain.rules.iter().cloned().map(add));
            self.chains.insert(chain.name.clone(), chain);
        }
        for (id, members) in &delta.members {
            let those = |add| members.iter().filter(|(_, it)| **it == add).map(|(it, _)| (*it).into()).collect();
            changes.extend(edit(self.set(&set_name(*id))?, those(false), those(true)));
        }
        for (direction, is_reply) in network_policy::ways().filter(|_| !delta.interfaces.is_empty()) {
            let map = self.set(MAPS[direction as usize][usize::from(is_reply)])?;
            let is_changed =
                |it: &&SetElement| matches!(it, SetElement::Jump(name, _) if delta.interfaces.contains_key(&**name));
            let old = map.elements.iter().filter(is_changed).cloned().collect();
            let jump = |(name, chains): (&String, _)| network_policy::jump(name, chains, direction, is_reply);
            changes.extend(edit(map, old, delta.interfaces.iter().filter_map(jump).collect()));
        }
        // One old chain may lead to another, so all lose their rules before any goes.
        let old_chains = || delta.old_chains.iter().flat_map(|id| [false, true].map(|it| chain_name(*id, it)));
        changes.extend(old_chains().map(Change::DeleteRulesOf));
        changes.extend(old_chains().inspect(|name| _ = self.chains.remove(name)).map(Change::DeleteChain));
        let old_sets = delta.old_sets.iter().map(|id| set_name(*id));
        changes.extend(old_sets.inspect(|name| _ = self.sets.remove(name)).map(Change::DeleteSet));
        Ok(Transaction(changes))
    }

    /// Lets a set that equals one of this part use the same elements.
    pub(super) fn share_with(&self, set: &mut Set) {
        if let Some(own) = self.sets.get(&set.name).filter(|own| own.elements == set.elements) {
            set.elements = own.elements.clone();
        }
    }

    fn set(&mut self, name: &str) -> Result<&mut Set> {
        self.sets.get_mut(name).with_context(|| format!("there is no set {name} to change"))
    }
}

/// Replaces the elements `old` with `new`. Both are in order.
fn edit(set: &mut Set, old: Vec<SetElement>, new: Vec<SetElement>) -> impl Iterator<Item = Change> + use<> {
    let changes =
        [only_in(set, &old, &new).map(Change::DeleteElements), only_in(set, &new, &old).map(Change::AddElements)];
    let elements = Arc::make_mut(&mut set.elements);
    // A pod that comes or goes is the common case, and must not cost a pass over a large set.
    if old.len() + new.len() <= 16 {
        old.iter().for_each(|it| _ = elements.binary_search(it).map(|at| elements.remove(at)));
        new.into_iter().for_each(|it| elements.insert(elements.partition_point(|other| *other < it), it));
    } else {
        elements.retain(|it| old.binary_search(it).is_err());
        elements.extend(new);
        elements.sort();
    }
    changes.into_iter().flatten()
}
