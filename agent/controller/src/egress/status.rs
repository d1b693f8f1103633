//! A policy's addresses, with the numbers by which nodes tell them apart, and its conditions.

use std::{collections::BTreeSet, net::IpAddr};

use berth_api::{
    crd::{AddressInUse, EgressPolicy, IPClaim},
    names::NAMESPACE,
    objects::MetadataExt,
};
use berth_proto::{
    condition::{ALLOCATED, Condition, PROGRAMMED, State},
    egress::{self, EgressAddress},
    list,
    reason::Reason,
};
use jiff::Timestamp;

use super::{candidates::Wanted, gateways::Gateways};
use crate::{cache::Objects, kind::Kind, write::PlannedWrite};

pub fn plan(objects: &Objects, gateways: &Gateways, time: Timestamp) -> Vec<PlannedWrite> {
    let (nodes, mut numbers) = (Nodes::survey(objects), Numbers::of(objects));
    let write = |policy: &EgressPolicy| {
        let mut status = policy.status.clone().unwrap_or_default();
        let (addresses, allocated) = addresses(objects, policy, &mut numbers);
        if nodes.not_enforcing.is_none() && nodes.behind.is_none() {
            status.observed_generation = policy.generation();
        }
        let pending = nodes
            .not_enforcing
            .as_ref()
            .or(nodes.behind.as_ref().filter(|_| status.observed_generation != policy.generation()));
        let programmed = match pending {
            Some(why) => State::no(Reason::NodesPending, why),
            None if !allocated.holds => State::no(Reason::Pending, "not all of the policy's addresses are allocated"),
            None => addresses
                .iter()
                .find_map(|it| gateway_fault(objects, gateways, policy, it))
                .unwrap_or_else(State::in_sync),
        };
        status.addresses = addresses;
        status.conditions.set(ALLOCATED, &allocated, time);
        // A controller that has just taken over has had no answer yet, and knows nothing new.
        let is_unsure = programmed.reason == Reason::Starting;
        if !is_unsure || status.conditions.get(PROGRAMMED).is_none() {
            status.conditions.set(PROGRAMMED, &programmed, time);
        }
        (policy.status.as_ref() != Some(&status))
            .then(|| PlannedWrite::status(Kind::EgressPolicy, &policy.metadata, status))
    };
    objects.egress_policies.all().filter_map(write).collect()
}

/// The claim's address, or why a policy cannot use it.
pub fn usable(claim: &IPClaim) -> Result<IpAddr, State> {
    let name = claim.metadata.name();
    let Some((status, address)) = claim.status.as_ref().zip(claim.address()).filter(|_| !claim.metadata.is_deleting())
    else {
        let refusal =
            claim.status.as_ref().and_then(|status| status.conditions.get(ALLOCATED)).filter(|it| !it.holds());
        return Err(match refusal {
            Some(it) => State::no(
                it.reason().unwrap_or(Reason::Pending),
                format!("{} (the claim {NAMESPACE}/{name})", it.message),
            ),
            None => State::no(Reason::Pending, format!("waiting for the claim {NAMESPACE}/{name}")),
        });
    };
    address.single().filter(|_| !status.shared).ok_or_else(|| {
        let class = status.class_name.as_deref().unwrap_or_default();
        State::no(
            Reason::AddressInvalid,
            format!(
                "the class {class} has a prefixLength or uniqueWithin, so it cannot give egress addresses; name \
                 another class"
            ),
        )
    })
}

/// Whether the gateway's agent has said that it serves the address.
pub fn is_confirmed(claim: &IPClaim) -> bool {
    claim.status.as_ref().and_then(|status| status.conditions.get(PROGRAMMED)).is_some_and(Condition::holds)
}

fn addresses(objects: &Objects, policy: &EgressPolicy, numbers: &mut Numbers) -> (Vec<AddressInUse>, State) {
    let (mut addresses, mut fault) = (Vec::new(), None);
    for (name, _) in policy.claims() {
        let claim = objects.claims.get(NAMESPACE, &name).filter(|claim| claim.egress_policy().is_some());
        let missing = || State::no(Reason::Pending, format!("waiting for the claim {NAMESPACE}/{name}"));
        let in_use = claim.ok_or_else(missing).and_then(usable).and_then(|address| {
            let too_many = || {
                State::no(Reason::TooManyAddresses, "the cluster already has 255 egress addresses, which is the limit")
            };
            let number = numbers.give(policy, address).ok_or_else(too_many)?;
            let node = claim.and_then(IPClaim::holder).filter(|it| it.is_gateway()).map(|it| it.node_name.clone());
            Ok(AddressInUse { address, node, claim: name.clone(), number })
        });
        match in_use {
            Ok(in_use) => addresses.push(in_use),
            Err(state) => _ = fault.get_or_insert(state),
        }
    }
    let state = match addresses.is_empty() {
        true => State::yes(Reason::NotNeeded, ""),
        false => State::yes(Reason::Bound, list(addresses.iter().map(|it| it.address))),
    };
    (addresses, fault.unwrap_or(state))
}

fn gateway_fault(
    objects: &Objects,
    gateways: &Gateways,
    policy: &EgressPolicy,
    in_use: &AddressInUse,
) -> Option<State> {
    let AddressInUse { address, node, claim, number } = in_use;
    let (claim, track) = (objects.claims.get(NAMESPACE, claim)?, gateways.track(*address));
    let wanted = Wanted { policy, claim, address: EgressAddress::new(policy.metadata.uid(), *address, *number) };
    let cure = "the controller's node must reach the gateways' VXLAN port, and the gateways must forward packets from \
        their vx-eg devices";
    let Some(node) = node else {
        let why = match track {
            _ if objects.nodes.all().all(|node| wanted.could_move_to(node).is_none()) => {
                "no Ready node has both a tunnel and the labels that gatewaySelector and the address's pool ask for"
                    .into()
            }
            Some(track) if !track.willing.is_empty() => {
                "waiting for the previous gateway's grant (its permission to use the address) to expire".into()
            }
            _ => format!("no node has answered a probe yet; {cure}"),
        };
        return Some(State::no(Reason::NoGateway, format!("{address} has no gateway: {why}")));
    };
    let gateway = track.and_then(|track| track.gateway.as_ref());
    match gateway.and_then(|it| it.fault()) {
        Some(fault) => {
            Some(State::no(Reason::GatewayLost, format!("node {node}, the gateway of {address}, {fault}; {cure}")))
        }
        None if !objects.nodes.named(node).is_some_and(|it| wanted.suits(it)) => Some(State::no(
            Reason::NoGateway,
            format!("node {node} is no longer eligible to be the gateway of {address}"),
        )),
        None if !is_confirmed(claim) => {
            Some(State::no(Reason::Programming, format!("node {node} is taking over {address}")))
        }
        None if gateway.is_some_and(|it| it.has_answered) => None,
        None => Some(State::no(Reason::Starting, format!("node {node} has not been probed yet"))),
    }
}

/// What keeps the policies from holding on every Ready node that has an agent.
struct Nodes {
    not_enforcing: Option<String>,
    /// About nodes that enforce another revision of the policies.
    behind: Option<String>,
}

impl Nodes {
    fn survey(objects: &Objects) -> Self {
        let revision = egress::revision(objects.egress_policies.all().map(|it| (it.metadata.uid(), it.generation())));
        let nodes = || objects.nodes.by_name().filter(|(_, node)| node.is_ready && node.agent_was_well.is_some());
        let not_enforcing = nodes().find_map(|(name, node)| match &node.egress {
            None => Some(format!(
                "node {name} does not enforce EgressPolicies yet; its agent may be down, or of an earlier release"
            )),
            Some(Err(why)) => Some(format!("node {name} does not enforce EgressPolicies: {why}")),
            Some(Ok(_)) => None,
        });
        let behind = nodes().find(|(_, node)| node.egress.iter().flatten().any(|report| report.revision != revision));
        Self {
            not_enforcing,
            behind: behind.map(|(name, _)| format!("node {name} does not have the latest policies yet")),
        }
    }
}

struct Numbers {
    in_statuses: BTreeSet<u8>,
    /// In this plan. Of two addresses that have one number, as two controllers could leave them, the first keeps it.
    given: BTreeSet<u8>,
}

impl Numbers {
    fn of(objects: &Objects) -> Self {
        let all = objects.egress_policies.all().flat_map(EgressPolicy::addresses_in_use);
        Self { in_statuses: all.map(|(it, _)| it.number).collect(), given: BTreeSet::new() }
    }

    fn give(&mut self, policy: &EgressPolicy, address: IpAddr) -> Option<u8> {
        let own = policy.addresses_in_use().find(|(it, _)| it.address == address).map(|(it, _)| it.number);
        let free = (1..=u8::MAX).filter(|number| !self.in_statuses.contains(number));
        own.into_iter().chain(free).find(|number| self.given.insert(*number))
    }
}
