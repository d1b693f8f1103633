//! The review: brings the ledger into line with the API, then decides what to ask for, give up and advertise.

use berth_ipam::{
    Block, Load, Pods,
    supply::{Decision, Facts},
};
use berth_proto::{
    list,
    notice::{Notice, Topic},
};

use super::{
    Blocks,
    messages::{BlockEvent, BlockRequest, Offer, OwnNode},
    reserved::Reserved,
};
use crate::{
    attachments::messages::Wait,
    cluster::command::ApiCommand,
    health::update::Update,
    state::{
        context::{Context, Signal},
        effect::Effect,
    },
};

impl Blocks {
    pub fn handle(&mut self, event: BlockEvent, reserved: &Reserved, cx: &mut Context) {
        match event {
            BlockEvent::Node(node) => self.node = Some(node),
            BlockEvent::Classes(classes) if classes == self.saved.classes => {}
            BlockEvent::Classes(classes) => {
                self.save(cx, |saved| saved.classes = classes);
                cx.signal(Signal::BlocksChanged);
            }
            BlockEvent::Claims(claims) => self.claims = Some(claims),
            BlockEvent::Recounted { ticket, node, pods } => self.release(ticket, &node, &pods, reserved, cx),
            BlockEvent::Pods(_) | BlockEvent::Pod(..) => {}
        }
        // Not left to the review, so that no ADD comes between the loss of a block and its closing.
        self.close_lost_blocks(&mut cx.ledger);
        self.review_soon(cx);
    }

    /// `pods` is None until they are listed.
    pub fn review(&mut self, pods: Option<&Pods>, reserved: &Reserved, cx: &mut Context) {
        self.confirm(cx);
        cx.signal(Signal::Wake(Wait::Block));
        let Some(node) = self.node.clone() else { return };
        self.follow_api(&node, cx);
        let families = self.families(&cx.ledger);
        let grows = families.iter().any(|family| self.can_grow(*family));
        self.save(cx, |saved| saved.families = families);
        cx.show(Update::Capacity { advertised: node.capacity, grows });

        let Some(pods) = pods.filter(|_| self.are_known(&cx.ledger) && !node.uid.is_empty()) else {
            return self.request(Vec::new(), cx);
        };
        let decision = self.decide(&node, pods, reserved, cx);
        let mut requests = self.claim_requests(&node, &decision, reserved, cx);
        if self.recount.1 != decision.releasable {
            self.recount = (self.recount.0 + 1, decision.releasable.clone());
        }
        requests.extend((!decision.releasable.is_empty()).then_some(BlockRequest::Recount { ticket: self.recount.0 }));
        self.request(requests, cx);
        self.advertise(&node, decision.capacity, reserved, cx);
        self.show_drain(&node, reserved, cx);
        self.show_families_without_class(cx);
    }

    fn follow_api(&mut self, node: &OwnNode, cx: &mut Context) {
        let before = cx.block_cidrs();
        if node.uid != self.saved.node || !node.retired.iter().all(|cidr| self.saved.retired.contains(cidr)) {
            self.save(cx, |saved| {
                if std::mem::replace(&mut saved.node, node.uid.clone()) != node.uid {
                    saved.retired.clear();
                }
                saved.retired.extend(&node.retired);
            });
            self.use_pod_cidrs(cx);
        }
        self.close_lost_blocks(&mut cx.ledger);
        self.drop_lost_blocks(cx);
        self.adopt_blocks(node, cx);
        if cx.block_cidrs() != before {
            self.empty_since = None;
            cx.store.sync();
            cx.signal(Signal::BlocksChanged);
        }
    }

    fn decide(&mut self, node: &OwnNode, pods: &Pods, reserved: &Reserved, cx: &mut Context) -> Decision {
        // Without a class nothing would replace the podCIDR, and pods would silently lose its family.
        let is_drained = |it: &&Block| !it.is_pooled() && node.drains && self.can_grow(it.family());
        let drained = cx.ledger.blocks().iter().filter(is_drained).map(Block::cidr);
        let deleted = self.claims.iter().flatten().filter(|(_, it)| it.is_deleting).filter_map(|(_, it)| it.net);
        let (unwanted, families) = (&drained.chain(deleted).collect(), &self.families(&cx.ledger));
        let facts = Facts { load: Load::of(pods, &cx.ledger), families, unwanted, advertised: node.advertised() };
        let mut decision = self.supply.decide(&mut cx.ledger, &facts, cx.now);
        decision.releasable.retain(|cidr| reserved.foreign_user_in(cidr).is_none());
        decision
    }

    /// Gives up the blocks that are still releasable by what the API has just said. They leave the ledger in the
    /// same write that marks them as given up, and nobody is told until that write is durable.
    fn release(&mut self, ticket: u64, node: &OwnNode, pods: &Pods, reserved: &Reserved, cx: &mut Context) {
        if ticket != self.recount.0 || node.uid != self.saved.node {
            return;
        }
        let mut released = self.decide(node, pods, reserved, cx).releasable;
        released.retain(|cidr| self.recount.1.contains(cidr));
        if released.is_empty() {
            return;
        }
        let claims = self.claims.iter().flatten().map(|(_, claim)| claim);
        let claims = claims.filter(|claim| claim.net.is_some_and(|net| released.contains(&net)));
        let uids: Vec<_> = claims.map(|claim| claim.uid.clone()).collect();
        let pod_cidrs = cx.ledger.blocks().iter().filter(|block| !block.is_pooled()).map(Block::cidr);
        let pod_cidrs: Vec<_> = pod_cidrs.filter(|cidr| released.contains(cidr)).collect();
        released.iter().for_each(|cidr| cx.ledger.remove_block(*cidr));
        self.save(cx, |saved| {
            saved.returning.extend(uids);
            saved.retired.extend(pod_cidrs);
        });
        cx.signal(Signal::BlocksChanged);
        tracing::info!("gave up {}", list(&released));
    }

    fn request(&mut self, requests: Vec<BlockRequest>, cx: &mut Context) {
        if requests != self.requests {
            self.requests.clone_from(&requests);
            cx.emit(Effect::Api(ApiCommand::Blocks(requests)));
        }
    }

    fn advertise(&mut self, node: &OwnNode, capacity: u64, reserved: &Reserved, cx: &mut Context) {
        let is_due = self.saving.is_none() && self.saved.retired.iter().all(|cidr| reserved.is_withdrawn(cidr, cx));
        let retired = self.saved.retired.iter().copied().filter(|_| is_due).collect();
        let offer = Offer { node_uid: node.uid.clone(), capacity, retired };
        if self.offer.replace(offer.clone()).as_ref() != Some(&offer) {
            cx.emit(Effect::Api(ApiCommand::Offer(offer)));
        }
    }

    fn show_drain(&self, node: &OwnNode, reserved: &Reserved, cx: &mut Context) {
        let obstacle = |block: &Block| {
            let (cidr, family) = (block.cidr(), block.family());
            if !self.can_grow(family) {
                return Some(format!("{cidr} is not drained, as no node-block class of {family} would replace it"));
            }
            let (address, user) = reserved.foreign_user_in(&cidr)?;
            Some(format!("{cidr} cannot be retired while {address} is held by {user}"))
        };
        let pod_cidrs = cx.ledger.blocks().iter().filter(|block| node.drains && !block.is_pooled());
        cx.show(Update::Notices(Topic::Drain, pod_cidrs.filter_map(obstacle).map(Notice::new).collect()));
    }
}
