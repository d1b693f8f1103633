//! Which families the node's pods get, and whether its blocks can serve them.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use berth_ipam::{Block, Ledger, Usage};
use berth_proto::{
    condition::State,
    list,
    net::Family,
    notice::{Notice, Topic},
    reason::Reason,
    status::BlockStatus,
    wire::{Code, Failure},
};

use super::Blocks;
use crate::{
    health::update::Update,
    state::context::{Context, Timer},
};

/// How long ADDs wait for a block that is on its way.
const GROWTH_TIMEOUT: Duration = Duration::from_secs(5);
/// Of each block, in the status.
const RELEASES_SHOWN: usize = 32;
const NO_BLOCK: &str = "this node has no block: create a node-block IPClass with a pool, run kube-controller-manager \
                        with --allocate-node-cidrs and --cluster-cidr, or set spec.podCIDRs on the Node";
const UNREAD_NODE: &str =
    "this node has no block until it has read its Node; if this persists, check the connection to the API server";

fn of_family(ledger: &Ledger, family: Family) -> impl Iterator<Item = &Block> {
    ledger.blocks().iter().filter(move |block| block.family() == family)
}

fn has_block(ledger: &Ledger, family: Family) -> bool {
    of_family(ledger, family).any(|block| block.usage() != Usage::Lost)
}

impl Blocks {
    pub(super) fn can_grow(&self, family: Family) -> bool {
        self.saved.classes.contains_key(&family)
    }

    pub(super) fn pooled_families(&self, ledger: &Ledger) -> Vec<Family> {
        let is_pooled = |family: &Family| self.can_grow(*family) || of_family(ledger, *family).any(Block::is_pooled);
        Family::BOTH.into_iter().filter(is_pooled).collect()
    }

    /// Whether all of the family's blocks are from a class that has gone.
    fn has_lost_class(&self, ledger: &Ledger, family: Family) -> bool {
        !self.can_grow(family) && has_block(ledger, family) && of_family(ledger, family).all(Block::is_pooled)
    }

    /// A family that an operator has ended, by removing its class and deleting its blocks' claims. The other goes on.
    fn ended_family(&self, ledger: &Ledger) -> Option<Family> {
        let is_open = |family| of_family(ledger, family).any(|block| block.usage() == Usage::Open);
        let is_ended = |family: &Family| self.has_lost_class(ledger, *family) && !is_open(*family);
        Family::BOTH.into_iter().find(is_ended).filter(|_| Family::BOTH.into_iter().any(is_open))
    }

    pub fn pick(&self, ledger: &Ledger, requested: &[IpAddr]) -> Result<Vec<IpAddr>, Failure> {
        ledger.pick_without(self.ended_family(ledger), requested).map_err(|failure| {
            let full = self.families(ledger).into_iter().find(|family| ledger.free(*family) == 0);
            match (failure.code, full.filter(|family| self.can_grow(*family)), failure.message.split_once("; ")) {
                // The ledger's cure is for a node that cannot grow.
                (Code::FULL, Some(family), Some((cause, _))) => Code::FULL
                    .because(format!("{cause}, and this node gets no further block: {}", self.why_no_block(family))),
                _ => failure,
            }
        })
    }

    fn why_no_block(&self, family: Family) -> &str {
        let waiting =
            "the agent has asked for one, so check that berth-controller is running and the API server is reachable";
        self.refusals.get(&family).map_or(waiting, String::as_str)
    }

    /// The families in which every pod gets an address. A node that serves pods takes up a new class's family with
    /// its first block of it, so that a class made before its pool stops nothing.
    pub(super) fn families(&self, ledger: &Ledger) -> BTreeSet<Family> {
        let has_no_block = !Family::BOTH.into_iter().any(|family| has_block(ledger, family));
        let is_expected = |family| self.can_grow(family) && (has_no_block || self.saved.families.contains(&family));
        let is_given = |family| has_block(ledger, family) && self.ended_family(ledger) != Some(family);
        Family::BOTH.into_iter().filter(|family| is_given(*family) || is_expected(*family)).collect()
    }

    /// Says which block the node lacks, and the cure.
    pub fn lacks_block(&self, ledger: &Ledger) -> Option<State> {
        let families = self.families(ledger);
        let Some(family) = families.iter().find(|family| !has_block(ledger, **family)) else {
            return families.is_empty().then(|| match &self.node {
                None => State::no(Reason::Starting, UNREAD_NODE),
                Some(node) if node.uid.is_empty() => {
                    let name = &self.node_name;
                    State::no(
                        Reason::NoBlock,
                        format!("this node has no block, as there is no Node {name:?}; check --node-name"),
                    )
                }
                Some(_) => State::no(Reason::NoBlock, NO_BLOCK),
            });
        };
        Some(State::no(Reason::NoBlock, format!("this node has no {family} block: {}", self.why_no_block(*family))))
    }

    /// Whether an ADD should wait for a block, and neither fail nor take an address from one that drains.
    pub fn expects_block(&mut self, cx: &mut Context) -> bool {
        let is_empty = |family: &Family| cx.ledger.free(*family) == 0 && !self.refusals.contains_key(family);
        if !self.saved.classes.keys().any(is_empty) {
            self.empty_since = None;
            return false;
        }
        if self.empty_since.is_none() {
            cx.after(Duration::ZERO, Timer::ReviewBlocks);
        }
        cx.now < *self.empty_since.get_or_insert(cx.now) + GROWTH_TIMEOUT
    }

    /// Publishes the node's `Allocated` and the blocks' counts.
    pub fn show_status(&self, cx: &mut Context) {
        let lack = self.lacks_block(&cx.ledger);
        let allocated = match (&lack, cx.store.failure(), self.pick(&cx.ledger, &[])) {
            (Some(lack), ..) => lack.clone(),
            (_, Some(failure), _) => State::no(Reason::StoreFailed, failure),
            (.., Err(full)) => State::no(Reason::BlockFull, full.message),
            _ => State::yes(Reason::AddressesFree, list(cx.block_cidrs())),
        };
        let blocks = cx.ledger.blocks().iter().map(|block| BlockStatus {
            cidr: block.cidr(),
            capacity: block.capacity().to_string(),
            used: block.used().to_string(),
            static_band: block.static_band(),
            released: block.last_released(RELEASES_SHOWN),
            draining: block.usage() != Usage::Open,
        });
        cx.show(Update::Blocks { allocated, blocks: blocks.collect() });
        cx.show(Update::Pending("block", lack.map(|it| it.message)));
    }

    pub(super) fn show_families_without_class(&self, cx: &mut Context) {
        let notice = |family| {
            Notice::with_cure(
                format!("this node cannot get more {family} addresses, as no node-block class of {family} is left"),
                format!(
                    "mark an IPClass as a node-block class again, or delete the claims of this node's {family} blocks \
                     so that pods start without {family}"
                ),
            )
        };
        let families = self.families(&cx.ledger).into_iter().filter(|it| self.has_lost_class(&cx.ledger, *it));
        cx.show(Update::Notices(Topic::Classes, families.map(notice).collect()));
    }
}
