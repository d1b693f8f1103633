//! Which families the node's pods get, and whether its blocks can serve them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use crate::{
    ipam::Usage,
    model::net::Family,
    node::owner::{Owner, Task},
};

/// How long ADDs wait for a block that is on its way.
const GROWTH_PATIENCE: Duration = Duration::from_secs(5);
const NO_BLOCK: &str = "this node has no block: create a node-block IPClass with a pool, run kube-controller-manager \
                        with --allocate-node-cidrs and --cluster-cidr, or set spec.podCIDRs on the Node, and check \
                        that the API server is reachable";

impl Owner {
    pub(super) fn can_grow(&self, family: Family) -> bool {
        self.blocks.memory.classes.contains_key(&family)
    }

    pub(in crate::node) fn pooled_families(&self) -> Vec<Family> {
        let has_pooled = |family| self.ledger.blocks().iter().any(|it| it.is_pooled() && it.family() == family);
        Family::BOTH.into_iter().filter(|family| self.can_grow(*family) || has_pooled(*family)).collect()
    }

    fn has_block(&self, family: Family) -> bool {
        self.ledger.blocks().iter().any(|block| block.family() == family && block.usage() != Usage::Lost)
    }

    /// The families in which every pod gets an address. A node that serves pods takes up a new class's family with
    /// its first block of it, so that a class made before its pool stops nothing.
    pub(super) fn families(&self) -> BTreeSet<Family> {
        let is_bare = !Family::BOTH.into_iter().any(|family| self.has_block(family));
        let is_expected = |family| self.can_grow(family) && (is_bare || self.blocks.memory.families.contains(&family));
        Family::BOTH.into_iter().filter(|family| self.has_block(*family) || is_expected(*family)).collect()
    }

    pub(in crate::node) fn lacks_block(&self) -> Option<String> {
        let families = self.families();
        let Some(family) = families.iter().find(|family| !self.has_block(**family)) else {
            return families.is_empty().then(|| NO_BLOCK.into());
        };
        let waiting = "it has asked for one, so check that berth-controller is running and the API server is reachable";
        let cause = self.blocks.refusals.get(family).map_or(waiting, String::as_str);
        Some(format!("this node has no {family} block: {cause}"))
    }

    /// Whether an ADD should wait for a block, and neither fail nor take an address from one that drains.
    pub(in crate::node) fn expects_block(&mut self) -> bool {
        let is_dry = |family: &Family| self.ledger.free(*family) == 0 && !self.blocks.refusals.contains_key(family);
        if !self.blocks.memory.classes.keys().any(is_dry) {
            self.blocks.dry_since = None;
            return false;
        }
        if self.blocks.dry_since.is_none() {
            self.agenda.soon(Task::Blocks);
        }
        self.blocks.dry_since.get_or_insert_with(Instant::now).elapsed() < GROWTH_PATIENCE
    }
}
