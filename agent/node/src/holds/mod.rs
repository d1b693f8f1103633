//! The owner's side of claims: what it sees of them, and keeping holds and attachments in agreement.
//!
//! A hold names its node and its attachment, so it is its own durable record of the intent to attach.
//! The node gives back every hold in its name that has neither an attachment nor a waiting ADD, and
//! cuts off every attachment that lacks its holds. That covers DEL, a failed ADD, a crash, a reboot,
//! a lost store and a write that lands late, all in one way.

mod allocations;
pub mod model;
mod take;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use berth_proto::{attachment::Key, condition::State, reason::Reason};
use ipnet::IpNet;

use crate::{
    holds::model::{ClaimFacts, ClaimName, Hold, News, NodeId, Order, Write, network_status},
    mender::RETRY,
    owner::{Owner, Task},
    routing::placement::{Claims, Moves},
};

/// An announcement is not acknowledged, so it is sent again.
const ANNOUNCEMENTS: u8 = 3;
const ANNOUNCEMENT_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Holds {
    pub(super) is_standalone: bool,
    this_node: Option<NodeId>,
    claims: Claims,
    /// Placements that wait for `this_node`. None until every claim has been listed.
    moves: Option<Moves>,
    /// The attachments that holds in this node's name are for.
    keys: BTreeSet<Key>,
    /// The last write that was ordered for a claim: the version that it is for, and Programmed or a release.
    ordered: BTreeMap<ClaimName, (u64, Option<bool>)>,
    takes: take::Takes,
    allocations: allocations::Allocations,
}

impl Owner {
    pub(super) fn start_holds(&mut self, is_standalone: bool) {
        self.holds.is_standalone = is_standalone;
        self.recall_allocations();
    }

    /// Empty until the Node has been looked for.
    pub(super) fn node_name(&self) -> &str {
        self.holds.this_node.as_ref().map_or("", |node| &node.name)
    }

    pub(super) fn hear(&mut self, news: News) {
        match news {
            News::ThisNode(node) if self.holds.this_node.as_ref() == Some(&node) => {}
            News::ThisNode(node) => {
                self.holds.this_node = Some(node);
                // Holds under the Node's last UID are no longer this node's.
                let here = self.routing.mesh.claimed_here().map(|(net, it)| (net, Some(it.placement.clone())));
                let here: Moves = here.collect();
                self.holds.moves.iter_mut().for_each(|moves| moves.extend(here.clone()));
                self.place();
                self.settle_everything();
            }
            News::Claims(claims) => {
                let gone = self.holds.claims.names().filter(|name| !claims.contains_key(name));
                let gone: Vec<_> = gone.map(|name| (name.clone(), None)).collect();
                let moves = self.holds.moves.get_or_insert_default();
                for (name, facts) in gone.into_iter().chain(claims.into_iter().map(|(name, it)| (name, Some(it)))) {
                    self.holds.claims.set(&name, facts, moves);
                }
                self.holds.ordered.clear();
                self.place();
                self.settle_everything();
            }
            News::Claim(name, facts) => self.see_claim(&name, facts),
            News::Allocations(all) => self.set_allocations(all),
            News::Allocation(name, span) => self.set_allocation(name, span),
            News::Taken { ticket, outcome } => self.holds.takes.answer(ticket, outcome),
        }
    }

    fn see_claim(&mut self, name: &ClaimName, facts: Option<ClaimFacts>) {
        let Holds { claims, moves: Some(moves), ordered, .. } = &mut self.holds else { return };
        let holds = claims.get(name).into_iter().chain(&facts).filter_map(|facts| facts.hold.as_ref());
        let keys: Vec<Key> = holds.map(|hold| hold.key.clone()).collect();
        ordered.remove(name);
        claims.set(name, facts, moves);
        self.place();
        keys.iter().for_each(|key| self.settle(key));
    }

    fn place(&mut self) {
        let Holds { this_node: Some(this_node), moves: Some(moves), .. } = &mut self.holds else { return };
        let moves = std::mem::take(moves);
        for (net, placement) in &moves {
            let was = self.routing.mesh.claimed(net).and_then(|old| old.placement.hold.as_ref());
            // A block goes back empty, so nothing here is bound for a pod in it.
            if was.is_some_and(|hold| !hold.is_of_a_block())
                && was != placement.as_ref().and_then(|new| new.hold.as_ref())
            {
                self.unflushed.push(*net);
                self.agenda.soon(Task::Flush);
            }
            if placement
                .as_ref()
                .is_some_and(|new| new.announce && new.hold.as_ref().is_some_and(|it| it.node == *this_node))
            {
                self.agenda.soon(Task::Announce(*net, 1));
            }
        }
        if self.routing.place(&mut self.host, moves, this_node).is_err() {
            self.agenda.after(Task::Routes, RETRY);
        }
    }

    /// After a survey, which may have changed the blocks and the uplinks.
    pub(super) fn review_claims(&mut self) {
        let here = self.routing.mesh.claimed_here();
        let astray = here.filter(|(net, it)| it.placement.announce && it.uplink != self.routing.uplink_for(net));
        let astray: Moves = astray.map(|(net, it)| (net, Some(it.placement.clone()))).collect();
        if let Some(moves) = self.holds.moves.as_mut().filter(|_| !astray.is_empty()) {
            moves.extend(astray);
            self.place();
        }
    }

    pub(super) fn announce(&mut self, net: IpNet, round: u8) {
        if self.routing.announce(&net) && round < ANNOUNCEMENTS {
            self.agenda.after(Task::Announce(net, round + 1), ANNOUNCEMENT_GAP);
        }
    }

    fn settle_everything(&mut self) {
        let Holds { claims, this_node: Some(this_node), .. } = &self.holds else { return };
        let holds = claims.names().filter_map(|name| claims.get(name)?.hold.as_ref());
        let held = holds.filter(|hold| hold.node.name == this_node.name).map(|hold| &hold.key);
        let attached = self.ledger.attachments().filter(|it| !it.claimed.is_empty()).map(|it| &it.key);
        held.chain(attached).cloned().collect::<BTreeSet<_>>().iter().for_each(|key| self.settle(key));
    }

    /// Passes changes of the attachments' own Programmed on to their claims.
    pub(super) fn settle_holds(&mut self) {
        self.holds.keys.clone().iter().for_each(|key| self.settle(key));
    }

    /// Makes one attachment and the holds for it agree.
    pub(super) fn settle(&mut self, key: &Key) {
        let Holds { claims, this_node: Some(this_node), moves: Some(_), keys, ordered, takes, .. } = &mut self.holds
        else {
            return;
        };
        let hold = |facts: &ClaimFacts| facts.hold.as_ref().map(|Hold { node, .. }| node.clone()).unwrap_or_default();
        let held: Vec<_> = claims.held_by(key).filter(|(_, facts)| hold(facts).name == this_node.name).collect();
        _ = if held.is_empty() { keys.remove(key) } else { keys.insert(key.clone()) };
        let attachment = self.ledger.get(key);
        let is_held = |net: &&IpNet| held.iter().any(|(_, facts)| facts.net == **net && hold(facts) == *this_node);
        if self.removing.contains(key) || (attachment.is_none() && takes.has(key)) {
            return;
        }
        if let Some((attachment, net)) =
            attachment.and_then(|it| Some((it, it.claimed.iter().find(|net| !is_held(net))?)))
        {
            let message = format!("this node no longer holds {net}, so {attachment} is cut off; replace the pod");
            self.board.pod_failed(attachment.sandbox.pod.as_ref(), Reason::HoldLost, &message);
            return self.remove(key);
        }
        for (claim, facts) in held.into_iter().rev() {
            let carrier = attachment.filter(|it| it.claimed.contains(&facts.net));
            let fault = carrier.and_then(|_| self.board.fault_of(key));
            let wanted = carrier.map(|_| fault.is_none());
            if wanted == Some(facts.programmed) || ordered.get(claim) == Some(&(facts.version, wanted)) {
                continue;
            }
            ordered.insert(claim.clone(), (facts.version, wanted));
            let what = carrier.map_or(Write::Release, |attachment| {
                let carried =
                    || State::yes(Reason::InSync, format!("node {} carries it for {attachment}", this_node.name));
                Write::Show(fault.unwrap_or_else(carried), network_status(attachment))
            });
            self.board.order(Order::Write { claim: claim.clone(), version: facts.version, what });
        }
    }
}
