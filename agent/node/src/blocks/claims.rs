//! Keeps the node's pooled blocks and their claims in agreement.

use std::collections::BTreeMap;

use berth_api::names::block_claim;
use berth_ipam::{Block, Ledger, Usage, supply::Decision};
use berth_proto::{
    net::Family,
    notice::{Notice, Topic},
    reason::Reason,
};
use ipnet::IpNet;

use super::{
    Blocks,
    messages::{BlockClaim, BlockRequest, OwnNode},
    reserved::Reserved,
};
use crate::{
    health::update::Update,
    state::context::{Context, Signal},
};

/// Of one family, the claims that may wait to be bound at once.
const MAX_UNBOUND: u64 = 16;

fn pooled(ledger: &Ledger, net: IpNet) -> Option<&Block> {
    ledger.blocks().iter().find(|block| block.is_pooled() && block.cidr() == net)
}

impl Blocks {
    /// The blocks that the Node holds and has not given up.
    fn held<'a>(&'a self, node: &'a OwnNode) -> impl Iterator<Item = IpNet> + 'a {
        let is_kept =
            |it: &&BlockClaim| it.holder.as_ref() == Some(&node.uid) && !self.saved.returning.contains(&it.uid);
        self.claims.iter().flat_map(BTreeMap::values).filter(is_kept).filter_map(|claim| claim.net)
    }

    /// A block whose hold has gone may be another node's already.
    pub(super) fn close_lost_blocks(&self, ledger: &mut Ledger) {
        let Some(node) = self.node.as_ref().filter(|_| self.claims.is_some()) else { return };
        let pooled = ledger.blocks().iter().filter(|block| block.is_pooled()).map(Block::cidr);
        for net in pooled.filter(|net| !self.held(node).any(|held| held == *net)).collect::<Vec<_>>() {
            ledger.set_usage(net, Usage::Lost);
        }
    }

    /// A lost block stays in the ledger until its pods are cut off, so that a restart finishes the work.
    pub(super) fn drop_lost_blocks(&self, cx: &mut Context) {
        let lost = cx.ledger.blocks().iter().filter(|block| block.usage() == Usage::Lost).map(Block::cidr);
        for net in lost.collect::<Vec<_>>() {
            let ordinary = cx.ledger.attachments().filter(|attachment| attachment.claimed.is_empty());
            let users = ordinary.filter(|attachment| attachment.addresses.iter().any(|it| net.contains(it)));
            let users: Vec<_> = users.map(|attachment| attachment.key.clone()).collect();
            if users.is_empty() {
                cx.ledger.remove_block(net);
                cx.warn(Reason::BlockLost, format!("this node no longer holds the block {net}"));
            }
            users.into_iter().for_each(|key| cx.signal(Signal::HoldLost(key, net)));
        }
    }

    /// Starts to use the blocks whose holds the watch shows.
    pub(super) fn adopt_blocks(&self, node: &OwnNode, cx: &mut Context) {
        for net in self.held(node) {
            if pooled(&cx.ledger, net).is_none() && cx.ledger.add_pooled(net) {
                tracing::info!("took the block {net}");
            }
        }
    }

    /// What each claim needs next, and the new claims that make up for what the node lacks.
    pub(super) fn claim_requests(
        &mut self,
        node: &OwnNode,
        decision: &Decision,
        reserved: &Reserved,
        cx: &mut Context,
    ) -> Vec<BlockRequest> {
        let Some(claims) = &self.claims else { return Vec::new() };
        let (mut requests, mut refusals) = (Vec::new(), BTreeMap::new());
        let (mut coming, mut returning) = (BTreeMap::<Family, u64>::new(), self.saved.returning.clone());
        returning.retain(|uid| claims.values().any(|claim| claim.uid == *uid));
        for (name, claim) in claims.iter().filter(|(_, claim)| claim.node == node.uid) {
            let (name, version) = (name.clone(), claim.version);
            if self.saved.returning.contains(&claim.uid) {
                // Before the store has it as given up, a restart would use the block again.
                let is_due = self.saving.is_none()
                    && claim.net.is_none_or(|net| reserved.is_withdrawn(&net, cx))
                    && !(claim.is_deleting && claim.holder.is_none());
                requests.extend(is_due.then(|| BlockRequest::Return { name, uid: claim.uid.clone() }));
                continue;
            }
            if let Some(block) = claim.net.and_then(|net| pooled(&cx.ledger, net)) {
                let is_due = block.usage() != Usage::Lost && !claim.programmed && reserved.covers(&block.cidr());
                requests.extend(is_due.then_some(BlockRequest::Show { name, version }));
                continue;
            }
            let family = self.saved.classes.iter().find(|(_, class)| class.name == claim.class).map(|(it, _)| *it);
            let Some(family) = family.filter(|it| !claim.is_deleting && !decision.has_headroom.contains(it)) else {
                returning.insert(claim.uid.clone());
                continue;
            };
            *coming.entry(family).or_default() += 1;
            match (claim.net, &claim.holder) {
                (None, _) => refusals.extend(claim.refusal.clone().map(|why| (family, why))),
                (Some(_), None) => requests.push(BlockRequest::Take { name, version, node_uid: node.uid.clone() }),
                (Some(net), Some(_)) => {
                    let why = format!(
                        "{net} overlaps another block of this node, or has another holder; delete claim {name}"
                    );
                    refusals.insert(family, why);
                }
            }
        }
        for (family, class) in &self.saved.classes {
            let blocks = decision.lacking.get(family).map_or(0, |lacking| lacking.div_ceil(class.size));
            let more = blocks.min(MAX_UNBOUND).saturating_sub(coming.get(family).copied().unwrap_or(0));
            // The first free names, so that asking again, even after a restart, makes no second claim.
            let names = (0..).map(|slot| block_claim(&self.node_name, &node.uid, *family, slot));
            let ask = |name| BlockRequest::Ask { name, class: class.name.clone(), node_uid: node.uid.clone() };
            requests.extend(names.filter(|name| !claims.contains_key(name)).take(more as usize).map(ask));
        }
        self.save(cx, |saved| saved.returning = returning);
        self.show_refusals(refusals, cx);
        requests
    }

    fn show_refusals(&mut self, refusals: BTreeMap<Family, String>, cx: &mut Context) {
        let text = |(family, why)| format!("this node cannot get another {family} block: {why}");
        for new in refusals.iter().filter(|(family, _)| !self.refusals.contains_key(family)) {
            cx.warn(Reason::BlockRefused, text(new));
        }
        cx.show(Update::Notices(Topic::Blocks, refusals.iter().map(text).map(Notice::new).collect()));
        self.refusals = refusals;
    }
}
