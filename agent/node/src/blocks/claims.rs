//! Keeps the node's pooled blocks and their claims in agreement.

use std::collections::BTreeMap;

use berth_api::names::block_claim;
use berth_ipam::{Block, Usage, supply::Decision};
use berth_proto::{attachment::Attachment, net::Family, reason::Reason};
use ipnet::IpNet;

use super::model::{BlockClaim, Errand, OwnNode};
use crate::owner::Owner;

/// Of one family, the claims that may wait to be bound at once.
const MOST_ASKED: u64 = 16;

impl Owner {
    fn is_kept(&self, claim: &BlockClaim, node: &OwnNode) -> bool {
        claim.holder.as_ref() == Some(&node.uid) && !self.blocks.memory.returning.contains(&claim.uid)
    }

    fn pooled(&self, net: IpNet) -> Option<&Block> {
        self.ledger.blocks().iter().find(|block| block.is_pooled() && block.cidr() == net)
    }

    fn attachments_in(&self, net: IpNet) -> impl Iterator<Item = &Attachment> {
        let ordinary = self.ledger.attachments().filter(|attachment| attachment.claimed.is_empty());
        ordinary.filter(move |attachment| attachment.addresses.iter().any(|address| net.contains(address)))
    }

    /// A block whose hold has gone may be another node's already.
    pub(super) fn close_lost_blocks(&mut self) {
        let (Some(node), Some(claims)) = (&self.blocks.node, &self.blocks.claims) else { return };
        let is_held = |net: &IpNet| claims.values().any(|it| it.net == Some(*net) && self.is_kept(it, node));
        let pooled = self.ledger.blocks().iter().filter(|block| block.is_pooled()).map(Block::cidr);
        for net in pooled.filter(|net| !is_held(net)).collect::<Vec<_>>() {
            self.ledger.set_usage(net, Usage::Lost);
        }
    }

    /// A lost block stays in the ledger until its pods are cut off, so that a restart finishes the work.
    pub(super) fn drop_lost_blocks(&mut self) {
        let lost = self.ledger.blocks().iter().filter(|block| block.usage() == Usage::Lost).map(Block::cidr);
        for net in lost.collect::<Vec<_>>() {
            let attachments: Vec<_> = self.attachments_in(net).cloned().collect();
            if attachments.is_empty() {
                self.ledger.remove_block(net);
                self.board.warn(None, Reason::BlockLost, &format!("this node no longer holds the block {net}"));
            }
            for attachment in attachments {
                if !self.removing.contains(&attachment.key) {
                    let message =
                        format!("this node no longer holds {net}, so {attachment} is cut off; replace the pod");
                    self.board.pod_failed(attachment.sandbox.pod.as_ref(), Reason::HoldLost, &message);
                    self.remove(&attachment.key);
                }
            }
        }
    }

    /// Starts to use the blocks whose holds the watch shows.
    pub(super) fn adopt_blocks(&mut self, node: &OwnNode) {
        let claims = self.blocks.claims.iter().flatten().map(|(_, claim)| claim);
        let held: Vec<_> = claims.filter(|claim| self.is_kept(claim, node)).filter_map(|claim| claim.net).collect();
        for net in held {
            if self.pooled(net).is_none() && self.ledger.add_pooled(net) {
                self.unflushed.push(net);
                tracing::info!("took the block {net}");
            }
        }
    }

    /// What each claim needs next, and the new claims that make up for what the node lacks.
    pub(super) fn claim_errands(&mut self, node: &OwnNode, decision: &Decision) -> Vec<Errand> {
        let Some(claims) = &self.blocks.claims else { return Vec::new() };
        let classes = &self.blocks.memory.classes;
        let (mut errands, mut refusals) = (Vec::new(), BTreeMap::new());
        let (mut coming, mut unneeded) = (BTreeMap::<Family, u64>::new(), Vec::new());
        for (name, claim) in claims.iter().filter(|(_, claim)| claim.node == node.uid) {
            let (name, version, block) = (name.clone(), claim.version, claim.net.and_then(|net| self.pooled(net)));
            if self.blocks.memory.returning.contains(&claim.uid) {
                let is_done = claim.is_deleting && claim.holder.is_none();
                errands.extend((!is_done).then(|| Errand::Return { name, uid: claim.uid.clone() }));
                continue;
            }
            if let Some(block) = block {
                let is_unshown = block.usage() != Usage::Lost && !claim.programmed && self.routing.is_surveyed;
                errands.extend(is_unshown.then_some(Errand::Show { name, version }));
                continue;
            }
            let of_class = classes.iter().find(|(_, class)| class.name == claim.class).map(|(family, _)| *family);
            let Some(family) = of_class.filter(|it| !claim.is_deleting && !decision.has_headroom.contains(it)) else {
                unneeded.push(claim.uid.clone());
                continue;
            };
            *coming.entry(family).or_default() += 1;
            match (claim.net, &claim.holder) {
                (None, _) => refusals.extend(claim.refusal.clone().map(|why| (family, why))),
                (Some(_), None) => errands.push(Errand::Take { name, version, node_uid: node.uid.clone() }),
                (Some(net), Some(_)) => {
                    let why =
                        format!("{net} overlaps another of its blocks, or has another holder; delete claim {name}");
                    refusals.insert(family, why);
                }
            }
        }
        for (family, class) in classes {
            let blocks = decision.lacking.get(family).map_or(0, |lacking| lacking.div_ceil(class.size));
            let more = blocks.min(MOST_ASKED).saturating_sub(coming.get(family).copied().unwrap_or(0));
            // The first free names, so that asking again, even after a restart, makes no second claim.
            let names = (0..).map(|slot| block_claim(self.node_name(), &node.uid, *family, slot));
            let ask = |name| Errand::Ask { name, class: class.name.clone(), node_uid: node.uid.clone() };
            errands.extend(names.filter(|name| !claims.contains_key(name)).take(more as usize).map(ask));
        }
        let mut returning = self.blocks.memory.returning.clone();
        returning.retain(|uid| claims.values().any(|claim| claim.uid == *uid));
        returning.extend(unneeded);
        self.note_blocks(|memory| memory.returning = returning);
        self.show_refusals(refusals);
        errands
    }

    fn show_refusals(&mut self, refusals: BTreeMap<Family, String>) {
        let notice = |(family, why)| format!("this node cannot get another {family} block: {why}");
        for new in refusals.iter().filter(|(family, _)| !self.blocks.refusals.contains_key(family)) {
            self.board.warn(None, Reason::BlockRefused, &notice(new));
        }
        self.board.set_notices("blocks", refusals.iter().map(notice).collect());
        self.blocks.refusals = refusals;
    }
}
