//! Keeps the kernel's routes, rules and tunnel entries as the mesh wants them.

use std::collections::BTreeSet;

use anyhow::Result;
use berth_proto::{
    condition::State,
    kernel::{Item, MAIN_TABLE, NODE_METRIC, Route, Set},
    notice::Part,
    reason::Reason,
    status::Drift,
};

use super::{Routing, Timer};
use crate::{
    cluster::listed::Listed,
    health::update::Update,
    repair::RETRY,
    routing::{
        effect::{PeerChanges, Purpose, RoutingEffect},
        mesh::{Delta, claimed::is_for_a_claim},
        peers::NodeFacts,
    },
    rules,
};

impl Routing {
    pub(super) fn set_peers(&mut self, peers: Listed<String, NodeFacts>) {
        let changes = peers.changes_from(self.mesh.names());
        changes.iter().filter(|(_, facts)| facts.is_none()).for_each(|(name, _)| self.see_traits(name.clone(), None));
        self.look_up(changes, true);
    }

    /// The survey keeps only the routes to known nodes, so the way to a new address must be asked for.
    pub(super) fn look_up(&mut self, nodes: Vec<(String, Option<NodeFacts>)>, completes: bool) {
        let addresses = nodes.iter().flat_map(|(_, facts)| facts).flat_map(|facts| &facts.addresses);
        let new = addresses.copied().filter(|address| !self.mesh.has_node_in(&(*address).into())).collect();
        self.emit(RoutingEffect::LookUp(new, PeerChanges { nodes, completes }));
    }

    pub(super) fn change_peers(&mut self, routes: Vec<Route>, PeerChanges { nodes, completes }: PeerChanges) {
        let (mut delta, mut is_anew) = (Delta::default(), completes && !self.knows_peers);
        self.knows_peers |= completes;
        let new = self.host.routes.add(routes);
        self.host.survey.routes.extend(&new);
        if let Some(old) = self.mesh.underlay().filter(|_| !new.is_empty()) {
            is_anew |= self.mesh.add_routes(&new, self.underlay(old.mode, old.tunnel.clone()));
        }
        for (name, facts) in nodes {
            // A rewrite needs no delta, and that of a whole cluster takes megabytes.
            let mut unused = Delta::default();
            self.mesh.set(&name, facts, if is_anew { &mut unused } else { &mut delta });
        }
        if is_anew {
            self.rewrite()
        } else {
            self.write(delta)
        }
        self.plan_egress();
        self.prune_fallback();
        if self.probes.device.is_none() {
            self.keep_probe_device();
        }
    }

    /// Writes a difference.
    pub(super) fn write(&mut self, Delta { items, members }: Delta) {
        if !members.is_empty() {
            self.emit(RoutingEffect::Rules(rules::Command::Change(members)));
        }
        if !items.is_empty() {
            let (add, remove): (Vec<_>, Vec<_>) = items.into_iter().partition(|(_, add)| *add);
            let [add, remove] = [add, remove].map(|items| items.into_iter().map(|(item, _)| item).collect::<Vec<_>>());
            let confirm = routes_to_blocks(&add);
            self.emit(RoutingEffect::Write {
                remove: not_replaced(remove, &add),
                add,
                confirm,
                purpose: Purpose::Change,
            });
            self.emit(RoutingEffect::RevokeLeases);
        }
        self.show_peers();
    }

    /// A comparison that is under way adds only what the kernel lacks, so a restart shows a routing daemon no change.
    pub(super) fn write_unless_comparing(&mut self, mut delta: Delta) {
        delta.items.retain(|_, add| self.is_settled || !*add);
        if !delta.items.is_empty() {
            self.write(delta);
        }
    }

    /// Call when the mesh has been made anew. What the kernel lacks then is no drift.
    pub(super) fn rewrite(&mut self) {
        self.is_settled = false;
        let of_nodes = [Set::Pods, Set::Nodes].into_iter().filter(|_| self.knows_peers);
        let of_claims = [Set::Claims, Set::Stable].into_iter().filter(|_| self.this_node.is_some());
        for set in of_nodes.chain(of_claims).collect::<Vec<_>>() {
            self.emit(RoutingEffect::Rules(rules::Command::Replace(set, self.mesh.members(set).collect())));
        }
        self.resync();
    }

    pub(super) fn resync(&mut self) {
        // Before the first survey the mesh lacks this node's side, and would have everything removed.
        if self.host.blocks.is_some() {
            self.emit(RoutingEffect::ReadItems(self.tunnel_index()));
        }
    }

    pub(super) fn compare(&mut self, present: Result<Vec<Item>>) {
        self.show_peers();
        let present = match present {
            Ok(present) => present,
            Err(error) => return self.see_written(Purpose::Resync(None), Err(error)),
        };
        self.tunnel.is_in_kernel_use = present.iter().any(|item| matches!(item, Item::Remote(_)));
        let knows_egress = self.egress.addresses.is_some() && self.this_node.is_some();
        self.egress.has_leftovers = !knows_egress && present.iter().any(|item| self.is_for_egress(item));
        let is_known = |item| {
            self.knows_peers
                && (self.this_node.is_some() || !is_for_a_claim(item, &present))
                && (knows_egress || !self.is_for_egress(item))
        };
        let extra: Vec<Item> =
            present.iter().filter(|item| !self.mesh.wants(item) && is_known(item)).copied().collect();
        let add: Vec<Item> = self.mesh.items().filter(|item| present.binary_search(item).is_err()).copied().collect();
        let difference = add.first().or(extra.last()).map(|item| Drift { kind: item.kind(), what: item.to_string() });
        let differs = difference.is_some();
        let drift = difference.filter(|_| self.is_settled);
        if let Some(drift) = &drift {
            let (state, held_until) = self.repairs.begin_repair(drift, self.now);
            self.show(Update::Part(Part::Routes, state));
            if let Some(due) = held_until {
                self.emit(RoutingEffect::RevokeLeases);
                return self.timers.schedule(Timer::Resync, due);
            }
        }
        let (confirm, purpose) = (routes_to_blocks(self.mesh.items()), Purpose::Resync(drift));
        self.emit(RoutingEffect::Write { remove: not_replaced(extra, &add), add, confirm, purpose });
        if differs {
            self.emit(RoutingEffect::RevokeLeases);
        }
    }

    pub(super) fn see_written(&mut self, purpose: Purpose, outcome: Result<()>) {
        match (purpose, outcome) {
            (Purpose::Change, Ok(())) => {}
            (Purpose::Change, Err(_)) => {
                self.is_settled = false;
                self.resync();
            }
            (Purpose::Resync(drift), Ok(())) => {
                self.is_settled = true;
                drift.into_iter().for_each(|drift| self.show(Update::Repaired { pod: None, drift }));
                self.show(Update::Part(Part::Routes, State::in_sync()));
            }
            (Purpose::Resync(_), Err(error)) => {
                self.show(Update::Part(Part::Routes, State::refused(&error)));
                self.after(RETRY, Timer::Resync);
            }
        }
    }

    fn show_peers(&mut self) {
        let trouble = self.mesh.trouble().map(|why| State::no(Reason::PeerUnreachable, why));
        let (overlap, other) = if self.mesh.has_overlap() { (trouble, None) } else { (None, trouble) };
        let mut parts = [(Part::PeerBlocks, overlap), (Part::Peers, other)];
        // The fault first, so that the node is not Programmed for an instant between two faults.
        parts.sort_by_key(|(_, fault)| fault.is_none());
        for (part, fault) in parts {
            self.show(Update::Part(part, fault.unwrap_or_else(State::in_sync)));
        }
        self.show(Update::Peers(self.mesh.counts));
    }
}

/// In the order for removal. An item that an added one replaces is left out, since removing it could take its successor.
fn not_replaced(remove: Vec<Item>, add: &[Item]) -> Vec<Item> {
    let replaced: BTreeSet<Item> = add.iter().filter(|_| !remove.is_empty()).map(Item::slot).collect();
    remove.into_iter().rev().filter(|item| !replaced.contains(&item.slot())).collect()
}

fn routes_to_blocks<'a>(items: impl IntoIterator<Item = &'a Item>) -> Vec<Route> {
    let to_block = |item: &Item| match item {
        Item::Route(route @ Route { table: MAIN_TABLE, metric: NODE_METRIC, .. }) => Some(*route),
        _ => None,
    };
    items.into_iter().filter_map(to_block).collect()
}
