//! The owner's side of blocks in a cluster: it gets them, gives them back, and says how many pods they serve.
//!
//! Each review works out afresh all that the API should be told, so nothing depends on one write's outcome.

mod claims;
mod families;
pub mod model;
mod reboot;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::Result;
use berth_ipam::{
    Block, Load, Pods, Usage,
    supply::{Decision, Facts, Settings, Supply},
};
use berth_proto::{list, net::Family};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub(super) use self::reboot::CONFIRMATION;
use crate::{
    blocks::model::{BlockClaim, Classes, Errand, News, Offer, OwnNode},
    holds::model::Order,
    owner::{Owner, Task},
};

/// News comes in bursts, and one review serves for all.
const GATHER: Duration = Duration::from_millis(20);
const NOTE: &str = "blocks";

/// What must outlast a restart.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Memory {
    classes: Classes,
    /// The families in which every pod gets an address.
    families: BTreeSet<Family>,
    /// The UID of the Node whose podCIDRs `retired` lists.
    node: String,
    retired: BTreeSet<IpNet>,
    /// The UIDs of claims that are never to be used again, since a write that gives them up may be on its way.
    returning: BTreeSet<String>,
    /// Whether the blocks are from before a reboot, and not confirmed since.
    is_doubted: bool,
}

pub(super) struct Blocks {
    supply: Supply,
    memory: Memory,
    node: Option<OwnNode>,
    pub(super) pods: Option<Pods>,
    claims: Option<BTreeMap<String, BlockClaim>>,
    /// Why a family gets no more blocks.
    refusals: BTreeMap<Family, String>,
    /// The releasable blocks that a recount was ordered for.
    recount: (u64, Vec<IpNet>),
    /// When an ADD first waited for a block.
    dry_since: Option<Instant>,
    doubted_until: Option<Instant>,
    offer: Option<Offer>,
    errands: Vec<Errand>,
}

impl Blocks {
    pub fn new(settings: Settings) -> Self {
        Self {
            supply: Supply::new(settings),
            memory: Memory::default(),
            node: None,
            pods: None,
            claims: None,
            refusals: BTreeMap::new(),
            recount: (0, Vec::new()),
            dry_since: None,
            doubted_until: None,
            offer: None,
            errands: Vec::new(),
        }
    }
}

impl Owner {
    pub(super) fn start_blocks(&mut self, is_standalone: bool) {
        if !is_standalone {
            return self.blocks.memory = self.store.recall(NOTE).unwrap_or_default();
        }
        for (cidr, is_pooled) in self.ledger.blocks().iter().map(|it| (it.cidr(), it.is_pooled())).collect::<Vec<_>>() {
            if is_pooled { self.ledger.remove_block(cidr) } else { self.ledger.set_usage(cidr, Usage::Open) }
        }
    }

    pub(super) fn hear_of_blocks(&mut self, news: News) {
        match news {
            News::Node(node) => self.blocks.node = Some(node),
            News::Classes(classes) if classes == self.blocks.memory.classes => {}
            News::Classes(classes) => {
                // Taken even if the disk fails, since the watch will not say it again.
                if !self.note_blocks(|memory| memory.classes = classes.clone()) {
                    self.blocks.memory.classes = classes;
                }
                self.agenda.soon(Task::Host);
            }
            News::Claims(claims) => self.blocks.claims = Some(claims),
            News::Pods(pods) => self.blocks.pods = Some(pods),
            News::Pod(name, need) => match (&mut self.blocks.pods, need) {
                (Some(pods), Some(need)) => _ = pods.insert(name, need),
                (Some(pods), None) => _ = pods.remove(&name),
                (None, _) => {}
            },
            News::Recounted { ticket, node, pods } => self.retire(ticket, &node, &pods),
        }
        // Not left to the review, so that no ADD comes between the loss of a block and its closing.
        self.close_lost_blocks();
        self.agenda.after(Task::Blocks, GATHER);
    }

    /// Changes the memory only if the change is on disk. Returns whether it is.
    fn note_blocks(&mut self, change: impl FnOnce(&mut Memory)) -> bool {
        let mut memory = self.blocks.memory.clone();
        change(&mut memory);
        if memory != self.blocks.memory {
            let failure = self.store.note(NOTE, &memory).err();
            self.board.set_notices("blocks' store", failure.iter().map(ToString::to_string).collect());
            if failure.is_some() {
                return false;
            }
            self.blocks.memory = memory;
        }
        true
    }

    /// Gives the ledger the Node's podCIDRs, less those that are retired.
    pub(super) fn take_pod_cidrs(&mut self) {
        let mut cidrs = self.routing.local.blocks.clone();
        cidrs.retain(|cidr| !self.blocks.memory.retired.contains(cidr));
        self.unflushed.extend(self.ledger.set_blocks(&cidrs));
    }

    /// Brings the kernel and the status into line after a block has come or gone.
    pub(super) fn follow_blocks(&mut self) -> Result<()> {
        self.agenda.soon(Task::Flush);
        self.ledger.attachments().for_each(|attachment| self.show(attachment, None));
        self.survey()
    }

    pub(super) fn review_blocks(&mut self) {
        self.end_doubt();
        let Some(node) = self.blocks.node.clone() else { return };
        let before = self.cidrs();
        if node.uid != self.blocks.memory.node || !node.retired.iter().all(|it| self.blocks.memory.retired.contains(it))
        {
            self.note_blocks(|memory| {
                if std::mem::replace(&mut memory.node, node.uid.clone()) != node.uid {
                    memory.retired.clear();
                }
                memory.retired.extend(&node.retired);
            });
            self.take_pod_cidrs();
        }
        self.close_lost_blocks();
        self.drop_lost_blocks();
        self.adopt_blocks(&node);
        if self.cidrs() != before {
            self.blocks.dry_since = None;
            self.follow_blocks_or_retry();
        }
        let families = self.families();
        let grows = families.iter().any(|family| self.can_grow(*family));
        self.note_blocks(|memory| memory.families = families);
        self.board.edit(|status| (status.advertised, status.grows) = (node.capacity, grows));

        let load = self.blocks.pods.as_ref().map(|pods| Load::of(pods, &self.ledger));
        let Some(load) = load.filter(|_| self.knows_blocks() && !node.uid.is_empty()) else {
            return self.order_errands(Vec::new());
        };
        let decision = self.decide(&node, load);
        let mut errands = self.claim_errands(&node, &decision);
        if self.blocks.recount.1 != decision.releasable {
            self.blocks.recount = (self.blocks.recount.0 + 1, decision.releasable.clone());
        }
        errands.extend((!decision.releasable.is_empty()).then_some(Errand::Recount { ticket: self.blocks.recount.0 }));
        self.order_errands(errands);
        let retired = self.blocks.memory.retired.iter().copied().filter(|_| self.blocks.memory.node == node.uid);
        let offer = Offer { retired: retired.collect(), node_uid: node.uid.clone(), capacity: decision.capacity };
        if self.blocks.offer.replace(offer.clone()).as_ref() != Some(&offer) {
            self.board.order(Order::Offer(offer));
        }
        self.show_drain(&node);
        self.show_stunted();
        _ = self.write();
    }

    fn order_errands(&mut self, errands: Vec<Errand>) {
        if errands != self.blocks.errands {
            self.blocks.errands = errands.clone();
            self.board.order(Order::Errands(errands));
        }
    }

    fn follow_blocks_or_retry(&mut self) {
        if self.follow_blocks().is_err() {
            self.agenda.soon(Task::Host);
        }
    }

    fn decide(&mut self, node: &OwnNode, load: Load) -> Decision {
        // Without a class nothing would replace the podCIDR, and pods would silently lose its family.
        let is_drained = |it: &&Block| !it.is_pooled() && node.drains && self.can_grow(it.family());
        let drained = self.ledger.blocks().iter().filter(is_drained).map(Block::cidr);
        let deleted = self.blocks.claims.iter().flatten().filter(|(_, it)| it.is_deleting).filter_map(|(_, it)| it.net);
        let unwanted = drained.chain(deleted).collect();
        let facts = Facts { load, families: &self.families(), unwanted: &unwanted, advertised: node.advertised() };
        let mut decision = self.blocks.supply.decide(&mut self.ledger, &facts, Instant::now());
        decision.releasable.retain(|cidr| !self.routing.survey.held.keys().any(|address| cidr.contains(address)));
        decision
    }

    /// Gives up the blocks that are still releasable by what the API has just said.
    fn retire(&mut self, ticket: u64, node: &OwnNode, pods: &Pods) {
        if ticket != self.blocks.recount.0 || node.uid != self.blocks.memory.node {
            return;
        }
        let mut releasable = self.decide(node, Load::of(pods, &self.ledger)).releasable;
        releasable.retain(|cidr| self.blocks.recount.1.contains(cidr));
        let claims = self.blocks.claims.iter().flatten().map(|(_, claim)| claim);
        let uids: Vec<_> =
            claims.filter(|it| it.net.is_some_and(|net| releasable.contains(&net))).map(|it| it.uid.clone()).collect();
        let pod_cidrs = self.ledger.blocks().iter().filter(|block| !block.is_pooled()).map(Block::cidr);
        let pod_cidrs: Vec<_> = pod_cidrs.filter(|cidr| releasable.contains(cidr)).collect();
        let note = |memory: &mut Memory| {
            memory.returning.extend(uids);
            memory.retired.extend(pod_cidrs);
        };
        if releasable.is_empty() {
            return;
        }
        // Out of the store before the note lets anyone be told. If either step fails, the blocks are taken up again.
        releasable.iter().for_each(|cidr| self.ledger.remove_block(*cidr));
        if self.commit().is_ok() && self.note_blocks(note) {
            tracing::info!("gave up {}", list(&releasable));
        }
        self.take_pod_cidrs();
        self.follow_blocks_or_retry();
    }

    fn show_drain(&self, node: &OwnNode) {
        let pod_cidrs = self.ledger.blocks().iter().filter(|block| node.drains && !block.is_pooled());
        let obstacle = |block: &Block| {
            let (cidr, family) = (block.cidr(), block.family());
            if !self.can_grow(family) {
                return Some(format!("{cidr} is not drained, as no node-block class of {family} would replace it"));
            }
            let (address, user) = self.routing.survey.held.iter().find(|(address, _)| cidr.contains(*address))?;
            Some(format!("{cidr} cannot be retired while {address} is held by {user}"))
        };
        self.board.set_notices("drain", pod_cidrs.filter_map(obstacle).collect());
    }
}
