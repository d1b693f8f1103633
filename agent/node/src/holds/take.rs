//! An ADD's way to its claims' addresses. The API's part runs elsewhere, and the ADD waits for it.

use std::collections::BTreeMap;

use berth_proto::{
    attachment::Key,
    wire::{Add, Code, Failure},
};
use ipnet::IpNet;

use super::{
    Holds,
    model::{ClaimName, Hold, Order},
};
use crate::{
    attach::{Setback, Waiting},
    owner::Owner,
    rules,
};

#[derive(Default)]
pub(super) struct Takes {
    last_ticket: u64,
    open: BTreeMap<Key, Take>,
}

#[derive(Default)]
struct Take {
    ticket: u64,
    outcome: Option<Result<Vec<(ClaimName, u64)>, Failure>>,
    /// Whether the rules have caught up with the holds. None until they have been asked.
    has_rules: Option<bool>,
}

impl Takes {
    pub fn has(&self, key: &Key) -> bool {
        self.open.contains_key(key)
    }

    pub fn answer(&mut self, ticket: u64, outcome: Result<Vec<(ClaimName, u64)>, Failure>) {
        if let Some(take) = self.open.values_mut().find(|take| take.ticket == ticket) {
            take.outcome = Some(outcome);
        }
    }
}

impl Owner {
    /// What the pod's claims give it, once this node holds them all. Empty for an ordinary pod.
    pub(crate) fn hold(&mut self, add: &Add) -> Result<Vec<IpNet>, Setback> {
        let Add { key, sandbox, requested, names_claims: true, .. } = add else { return Ok(Vec::new()) };
        let Holds { is_standalone, this_node, claims, takes, .. } = &mut self.holds;
        let Some(pod) = sandbox.pod.clone().filter(|_| !*is_standalone) else {
            return Err(Code::INVALID_CONFIG
                .because("claims and classes need a Kubernetes pod and an agent in a cluster")
                .into());
        };
        if let Some(address) = requested.first() {
            let problem =
                format!("the pod names claims and also requests {address}; set the claim's spec.address instead");
            return Err(Code::INVALID_CONFIG.because(problem).into());
        }
        let take = takes.open.entry(key.clone()).or_insert_with(|| {
            takes.last_ticket += 1;
            self.board.order(Order::Take { ticket: takes.last_ticket, key: key.clone(), pod });
            Take { ticket: takes.last_ticket, ..Take::default() }
        });
        let taken = take.outcome.clone().ok_or(Setback::NotYet("the API server to grant the pod's claims"))??;
        let own = this_node.clone().map(|node| Hold { node, key: key.clone() });
        let (mut nets, mut is_masqueraded) = (Vec::new(), true);
        for (name, version) in &taken {
            // A watch keeps the order of writes. So once it shows this hold, it has shown every
            // earlier one, and of two nodes that take one address in two scopes the later sees the other.
            let facts = claims.get(name).filter(|facts| facts.version >= *version);
            let facts = facts.ok_or(Setback::NotYet("the watch of claims to show this node's hold"))?;
            if facts.hold.is_none() || facts.hold != own {
                return Err(Code::TRY_LATER.because(format!("the hold on claim {name} was taken away")).into());
            }
            if let Some((rival, Hold { node, .. })) = claims.rival(name) {
                let problem = format!(
                    "{} of claim {name} overlaps claim {rival} of another scope, which node {} holds; \
                     the pod network can carry an address only once",
                    facts.net, node.name
                );
                return Err(Code::TAKEN.because(problem).into());
            }
            nets.push(facts.net);
            is_masqueraded &= facts.masquerade;
        }
        if !is_masqueraded && take.has_rules != Some(true) {
            if take.has_rules.replace(false).is_none() {
                self.out.keeper.send(rules::Command::Barrier(take.ticket));
            }
            return Err(Setback::NotYet("the rule that exempts the pod from masquerade"));
        }
        Ok(nets)
    }

    pub(crate) fn pass_fence(&mut self, ticket: u64) {
        self.holds.takes.open.values_mut().filter(|it| it.ticket == ticket).for_each(|it| it.has_rules = Some(true));
    }

    /// Closes the takes whose ADD has ended, well or badly.
    pub(crate) fn close_takes(&mut self) {
        let waits = |key: &Key| self.waiting.iter().any(|it| matches!(it, Waiting::Add { add, .. } if add.key == *key));
        let ended: Vec<_> = self.holds.takes.open.extract_if(.., |key, _| !waits(key)).collect();
        ended.iter().for_each(|(key, _)| self.settle(key));
    }
}
