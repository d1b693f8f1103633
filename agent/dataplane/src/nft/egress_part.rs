//! The part of the table that depends on the EgressPolicies. It is kept compiled, so that an agent which has just
//! started can leave the last one's in place.

use anyhow::Result;

use super::{
    features::egress::{self, PREFIX},
    listing::{Listing, Set, SetKind},
    model::{Members, Table},
    settings::{EgressRules, Scope},
    transaction::{Change, Transaction},
};

/// Empty while the cluster has no policies.
#[derive(Debug, Default)]
pub struct EgressPart(Listing);

impl EgressPart {
    /// Adds the part's model to that of the rest of the table.
    pub fn add_model(table: &mut Table, scope: Scope, rules: &EgressRules) {
        if let Scope::Pods { tunnel, probes, .. } = scope {
            // Probes need the same kernel modules as the log does.
            egress::add_policies(table, rules, tunnel, probes);
        }
    }

    pub fn new(scope: Scope, rules: &EgressRules) -> Result<Self> {
        let mut table = Table::default();
        egress::declare_foreign_sets(&mut table);
        Self::add_model(&mut table, scope, rules);
        Ok(Self::within(&table.compile(&Members::new())?))
    }

    pub fn within(table: &Listing) -> Self {
        let chains = table.chains.iter().filter(|chain| chain.name.starts_with(PREFIX)).cloned();
        let sets = table.sets.iter().filter(|set| set.name.starts_with(PREFIX) && set.kind != SetKind::Other);
        Self(Listing::new(
            chains.collect(),
            sets.map(|set| Set { has_odd_elements: false, ..set.clone() }).collect(),
            false,
        ))
    }

    pub fn is_empty(&self) -> bool {
        self.0.chains.is_empty()
    }

    /// The table that has `rest` and this part.
    pub fn join(&self, rest: Listing) -> Listing {
        Listing::new([rest.chains, self.0.chains.clone()].concat(), [rest.sets, self.0.sets.clone()].concat(), false)
    }

    /// The transaction that turns this part into `next`. None if a chain changes, since deleting single rules takes
    /// their handles from the kernel.
    pub fn change_to(&self, next: &Self) -> Option<Transaction> {
        let is_changed = self.0.chains.iter().any(|old| next.0.chain(&old.name).is_some_and(|new| new != old));
        if is_changed || self.is_empty() != next.is_empty() {
            return None;
        }
        let whole_chain = |change| match change {
            Change::DeleteRule { chain, .. } => Change::DeleteRulesOf(chain),
            other => other,
        };
        let mut changes: Vec<_> = Transaction::difference(&self.0, &next.0).0.into_iter().map(whole_chain).collect();
        changes.dedup_by(|later, earlier| matches!(later, Change::DeleteRulesOf(_)) && later == earlier);
        Some(Transaction(changes))
    }
}
