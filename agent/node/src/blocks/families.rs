//! Which families the node's pods get, and whether its blocks can serve them.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    time::{Duration, Instant},
};

use berth_ipam::Usage;
use berth_proto::{net::Family, wire::Failure};

use crate::owner::{Owner, Task};

/// How long ADDs wait for a block that is on its way.
const GROWTH_PATIENCE: Duration = Duration::from_secs(5);
const NO_BLOCK: &str = "this node has no block: create a node-block IPClass with a pool, run kube-controller-manager \
                        with --allocate-node-cidrs and --cluster-cidr, or set spec.podCIDRs on the Node, and check \
                        that the API server is reachable";

impl Owner {
    pub(super) fn can_grow(&self, family: Family) -> bool {
        self.blocks.memory.classes.contains_key(&family)
    }

    pub(crate) fn pooled_families(&self) -> Vec<Family> {
        let has_pooled = |family| self.ledger.blocks().iter().any(|it| it.is_pooled() && it.family() == family);
        Family::BOTH.into_iter().filter(|family| self.can_grow(*family) || has_pooled(*family)).collect()
    }

    fn has_block(&self, family: Family) -> bool {
        self.ledger.blocks().iter().any(|block| block.family() == family && block.usage() != Usage::Lost)
    }

    /// Whether all of the family's blocks are from a class that has gone.
    fn is_stunted(&self, family: Family) -> bool {
        let mut blocks = self.ledger.blocks().iter().filter(|block| block.family() == family);
        !self.can_grow(family) && self.has_block(family) && blocks.all(|block| block.is_pooled())
    }

    /// A family that an operator has ended, by removing its class and deleting its blocks' claims. The other goes on.
    fn forgone(&self) -> Option<Family> {
        let is_open = |family| self.ledger.blocks().iter().any(|it| it.family() == family && it.usage() == Usage::Open);
        let is_ended = |family: &Family| self.is_stunted(*family) && !is_open(*family);
        Family::BOTH.into_iter().find(is_ended).filter(|_| Family::BOTH.into_iter().any(is_open))
    }

    pub(crate) fn pick(&self, requested: &[IpAddr]) -> Result<Vec<IpAddr>, Failure> {
        self.ledger.pick_without(self.forgone(), requested)
    }

    pub(super) fn show_stunted(&self) {
        let notice = |family| {
            format!(
                "this node cannot get more {family} addresses, as no node-block class of {family} is left; \
            mark one again, or delete the claims of its {family} blocks so that pods do without"
            )
        };
        let stunted = self.families().into_iter().filter(|family| self.is_stunted(*family));
        self.board.set_notices("classes", stunted.map(notice).collect());
    }

    /// The families in which every pod gets an address. A node that serves pods takes up a new class's family with
    /// its first block of it, so that a class made before its pool stops nothing.
    pub(super) fn families(&self) -> BTreeSet<Family> {
        let is_bare = !Family::BOTH.into_iter().any(|family| self.has_block(family));
        let is_expected = |family| self.can_grow(family) && (is_bare || self.blocks.memory.families.contains(&family));
        let is_given = |family| self.has_block(family) && self.forgone() != Some(family);
        Family::BOTH.into_iter().filter(|family| is_given(*family) || is_expected(*family)).collect()
    }

    pub(crate) fn lacks_block(&self) -> Option<String> {
        let families = self.families();
        let Some(family) = families.iter().find(|family| !self.has_block(**family)) else {
            return families.is_empty().then(|| NO_BLOCK.into());
        };
        let waiting = "it has asked for one, so check that berth-controller is running and the API server is reachable";
        let cause = self.blocks.refusals.get(family).map_or(waiting, String::as_str);
        Some(format!("this node has no {family} block: {cause}"))
    }

    /// Whether an ADD should wait for a block, and neither fail nor take an address from one that drains.
    pub(crate) fn expects_block(&mut self) -> bool {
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
