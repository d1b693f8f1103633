//! Gives each address's hold to a gateway, and ends it when that must make way.
//!
//! A hold never passes straight from one node to another. In between it is empty until the old grant has surely ended.

use std::{collections::BTreeMap, time::Instant};

use berth_api::{
    crd::{Holder, IPClaim},
    objects::MetadataExt,
};
use berth_proto::{
    condition::{PROGRAMMED, State},
    reason::Reason,
};
use jiff::Timestamp;

use super::{
    all_claims,
    candidates::{self, Wanted},
    claims,
    gateways::Gateways,
};
use crate::{
    cache::{Objects, facts::CachedNode},
    kind::Kind,
    write::PlannedWrite,
};

struct Planner<'a> {
    objects: &'a Objects,
    gateways: &'a Gateways,
    time: Timestamp,
    /// How many addresses each node gains by this plan.
    gains: BTreeMap<&'a str, usize>,
}

pub fn plan(objects: &Objects, gateways: &Gateways, now: Instant, time: Timestamp) -> Vec<PlannedWrite> {
    let (wanted, mut planner) =
        (candidates::wanted(objects), Planner { objects, gateways, time, gains: BTreeMap::new() });
    let write = |claim: &IPClaim| match (wanted.get(claim.metadata.name()), claim.holder()) {
        (Some(wanted), None) => gateways.is_free(wanted.address.address, now).then(|| planner.give(wanted))?,
        (Some(wanted), Some(holder)) if holder.is_gateway() => planner.review(wanted, &holder.node_name),
        (None, Some(holder)) if holder.is_gateway() && claims::is_unwanted(objects, claim) => {
            let write = planner.end(claim, Reason::Released, "the EgressPolicy no longer uses this address")?;
            Some(claims::if_policy_is_as_known(objects, claim, write))
        }
        _ => None,
    };
    all_claims(objects).filter_map(write).collect()
}

impl<'a> Planner<'a> {
    /// Of the nodes that have just answered.
    fn best(&self, wanted: &Wanted) -> Option<(&'a str, &'a CachedNode)> {
        let track = self.gateways.track(wanted.address.address)?;
        let nodes = track.willing.iter().filter_map(|(name, _)| {
            let node = self.objects.nodes.named(name)?;
            Some((name.as_str(), node, wanted.could_move_to(node)?))
        });
        let best = nodes.min_by_key(|(name, node, tunnel)| {
            let load = self.gateways.load(name) + self.gains.get(name).unwrap_or(&0);
            (track.disappointing.contains(*name), node.is_cordoned, self.gateways.is_own_node(*tunnel), load, *name)
        });
        best.map(|(name, node, _)| (name, node))
    }

    fn give(&mut self, wanted: &Wanted) -> Option<PlannedWrite> {
        let ((name, node), mut status) = (self.best(wanted)?, wanted.claim.status.clone()?);
        *self.gains.entry(name).or_default() += 1;
        status.holder = Some(Holder::gateway(name, &node.facts.uid));
        status.conditions.set(
            PROGRAMMED,
            &State::no(Reason::Programming, format!("node {name} was picked as the gateway of this address")),
            self.time,
        );
        Some(PlannedWrite::status(Kind::Claim, &wanted.claim.metadata, status))
    }

    /// A gateway keeps its hold while no other node answers, since the fault may be the controller's own network.
    fn review(&self, wanted: &Wanted, name: &str) -> Option<PlannedWrite> {
        let (node, address) = (self.objects.nodes.named(name)?, wanted.address.address);
        if !wanted.suits(node) {
            return self.end(
                wanted.claim,
                Reason::Released,
                &format!("node {name} no longer has the labels that a gateway of this address needs"),
            );
        }
        let (track, (next, successor)) = (self.gateways.track(address)?, self.best(wanted)?);
        match track.gateway.as_ref()?.fault() {
            Some(fault) => {
                let (why, policy) =
                    (format!("node {name}, the gateway of {address}, {fault}"), &wanted.policy.metadata);
                let write = self.end(wanted.claim, Reason::GatewayLost, &why)?;
                let message = format!("{why}, so another node takes over");
                Some(write.warn(Kind::EgressPolicy.key_of(policy), policy.uid(), Reason::GatewayLost, &message))
            }
            None if node.is_cordoned && !successor.is_cordoned && !track.disappointing.contains(next) => self.end(
                wanted.claim,
                Reason::Released,
                &format!("node {name} is cordoned, so another node takes over as the gateway"),
            ),
            None => None,
        }
    }

    fn end(&self, claim: &IPClaim, reason: Reason, why: &str) -> Option<PlannedWrite> {
        let mut status = claim.status.clone()?;
        status.clear_holder(reason, why, self.time);
        Some(PlannedWrite::status(Kind::Claim, &claim.metadata, status))
    }
}
