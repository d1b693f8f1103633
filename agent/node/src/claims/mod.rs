//! Keeps this node's holds on claims and its attachments in agreement. Pure: `api` makes the writes.
//!
//! A hold names its node and its attachment, so it is also the durable record of the intent to attach. The node
//! gives back every hold in its name that has neither an attachment nor a waiting ADD, and cuts off every attachment
//! that lacks its holds. That one rule covers DEL, a failed ADD, a crash, a reboot, a lost store and a late write.

pub mod api;
mod gateway;
pub mod messages;
pub mod placement;
mod take;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{
    attachment::Key,
    condition::State,
    net::{interface_address, is_host},
    reason::Reason,
    wire::Failure,
};
use ipnet::IpNet;

use self::{
    messages::{ClaimEvent, ClaimFacts, ClaimName, ClaimWrite, Holder, NodeId, network_status},
    placement::{ClaimIndex, Moves},
};
use crate::{
    attachments::messages::{Stage, Wait},
    cluster::command::ApiCommand,
    routing::messages::RoutingCommand,
    state::{
        context::{Context, Signal},
        effect::Effect,
    },
};

#[derive(Default)]
pub struct Claims {
    is_standalone: bool,
    /// None until the Node has been looked for.
    this_node: Option<NodeId>,
    /// Every bound claim of the cluster.
    index: ClaimIndex,
    /// The placements that routing has not been told yet. None until every claim has been listed.
    moves: Option<Moves>,
    /// The last write that was asked for each claim: the version that it is for, and `Programmed` or None for a release.
    requested: BTreeMap<ClaimName, (u64, Option<bool>)>,
    takes: BTreeMap<Key, Take>,
    last_ticket: u64,
    /// The egress addresses that this node translates to.
    served: BTreeSet<IpAddr>,
}

/// One ADD's request for its claims.
struct Take {
    ticket: u64,
    /// The API's answer: the claims in the pod's order, each with the version that took it.
    outcome: Option<Result<Vec<(ClaimName, u64)>, Failure>>,
    /// Whether the routes and rules have caught up with the holds. None until they have been asked.
    is_routed: Option<bool>,
}

impl Claims {
    pub fn new(is_standalone: bool) -> Self {
        Self { is_standalone, ..Self::default() }
    }

    pub fn handle(&mut self, event: ClaimEvent, cx: &mut Context) {
        match event {
            ClaimEvent::ThisNode(node) if self.this_node.as_ref() == Some(&node) => {}
            // Holds under the Node's last UID are no longer this node's.
            ClaimEvent::ThisNode(node) => {
                self.this_node = Some(node);
                self.send_moves(cx);
                self.reconcile_all(cx);
            }
            ClaimEvent::Claims(claims) => {
                let moves = self.moves.get_or_insert_default();
                for (name, facts) in claims.changes_from(self.index.names()) {
                    flush_if_released(self.index.get(&name), facts.as_ref(), self.this_node.as_ref(), cx);
                    self.index.set(&name, facts, moves);
                }
                self.requested.clear();
                self.send_moves(cx);
                self.reconcile_all(cx);
            }
            ClaimEvent::Claim(name, facts) => self.see_claim(&name, facts, cx),
            ClaimEvent::Taken { ticket, outcome } => self.see_taken(ticket, outcome, cx),
            ClaimEvent::Allocations(_) | ClaimEvent::Allocation(..) => {}
        }
        self.confirm_served(cx);
    }

    fn see_claim(&mut self, name: &ClaimName, facts: Option<ClaimFacts>, cx: &mut Context) {
        let Some(moves) = &mut self.moves else { return };
        for facts in self.index.get(name).into_iter().chain(&facts) {
            if let Some(Holder::Pod(key)) = facts.hold.as_ref().map(|hold| hold.holder()) {
                cx.signal(Signal::AttachmentChanged(key.clone()));
            }
        }
        self.requested.remove(name);
        flush_if_released(self.index.get(name), facts.as_ref(), self.this_node.as_ref(), cx);
        self.index.set(name, facts, moves);
        if !moves.is_empty() {
            self.send_moves(cx);
        }
        cx.signal(Signal::Wake(Wait::ClaimWatch));
    }

    fn send_moves(&mut self, cx: &mut Context) {
        if let Some((this_node, moves)) = self.this_node.clone().zip(self.moves.as_mut()) {
            cx.emit(Effect::Routing(RoutingCommand::Claims { moves: std::mem::take(moves), this_node }));
        }
    }

    fn reconcile_all(&self, cx: &mut Context) {
        let Some(this_node) = &self.this_node else { return };
        let holds = self.index.names().filter_map(|name| self.index.get(name)?.hold.as_ref());
        let held = holds.filter(|hold| hold.node.name == this_node.name).filter_map(|hold| hold.holder().attachment());
        let attached = cx.ledger.attachments().filter(|it| !it.claimed.is_empty()).map(|it| &it.key);
        for key in held.chain(attached).cloned().collect::<BTreeSet<_>>() {
            cx.signal(Signal::AttachmentChanged(key));
        }
        cx.signal(Signal::Wake(Wait::ClaimWatch));
    }

    /// Makes one attachment and the holds for it agree.
    pub fn reconcile(&mut self, key: &Key, stage: &Stage, cx: &mut Context) {
        let Some(this_node) = self.this_node.as_ref().filter(|_| self.moves.is_some()) else { return };
        let node_of = |facts: &ClaimFacts| facts.hold.as_ref().map(|hold| hold.node.clone()).unwrap_or_default();
        let held: Vec<_> = self.index.held_by(key).filter(|(_, facts)| node_of(facts).name == this_node.name).collect();
        let is_held = |net: &IpNet| held.iter().any(|(_, facts)| facts.net == *net && node_of(facts) == *this_node);
        if let Some(lost) = cx.ledger.get(key).and_then(|it| it.claimed.iter().copied().find(|net| !is_held(net))) {
            return cx.signal(Signal::HoldLost(key.clone(), lost));
        }
        let programmed = match stage {
            Stage::Adding | Stage::Removing | Stage::Live(None) => return,
            Stage::Absent => None,
            Stage::Live(Some(programmed)) => Some(programmed),
        };
        // In the opposite order to the takes, so that a pod which gets the first claim finds the others free.
        for (claim, facts) in held.into_iter().rev() {
            let carrier = cx.ledger.get(key).filter(|it| it.claimed.contains(&facts.net)).zip(programmed);
            let wanted = carrier.map(|(_, programmed)| programmed.holds);
            // Another node could give the address to a pod that would inherit this one's rights under network policy.
            let is_cooling = wanted.is_none() && cx.ledger.cooling.contains(&interface_address(&facts.net));
            if is_cooling
                || wanted == Some(facts.programmed)
                || self.requested.get(claim) == Some(&(facts.version, wanted))
            {
                continue;
            }
            self.requested.insert(claim.clone(), (facts.version, wanted));
            let what = carrier.map_or(ClaimWrite::Release, |(attachment, programmed)| {
                let state = match programmed.holds {
                    true => State::yes(Reason::InSync, format!("node {} carries it for {attachment}", this_node.name)),
                    false => State::no(programmed.reason, format!("{attachment}: {}", programmed.message)),
                };
                ClaimWrite::Show(state, network_status(attachment))
            });
            cx.emit(Effect::Api(ApiCommand::Write { claim: claim.clone(), version: facts.version, what }));
        }
    }
}

/// This node's connections to a pod that has given up its claim must not follow the address to the next pod. A block
/// goes back empty, so nothing is connected to it.
fn flush_if_released(old: Option<&ClaimFacts>, new: Option<&ClaimFacts>, this_node: Option<&NodeId>, cx: &mut Context) {
    if let Some(ClaimFacts { net, hold: Some(hold), .. }) = old
        && hold.holder() != Holder::NodeBlock
        && new.and_then(|facts| facts.hold.as_ref()) != Some(hold)
    {
        // Only single addresses can be looked up without a dump.
        // A gateway's own connections have the address only after NAT, so it has not noted them.
        let was_gateway = hold.holder() == Holder::Gateway && Some(&hold.node) == this_node;
        if is_host(net) && !was_gateway {
            cx.emit(Effect::AskContacted(net.addr()))
        } else {
            cx.signal(Signal::Stale(*net))
        }
    }
}
