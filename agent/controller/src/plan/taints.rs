//! Where no admission policy makes pods request an address, keeps the scheduler off nodes that have none left.

use std::collections::BTreeMap;

use berth_api::names::FULL_TAINT;
use berth_proto::{
    net::{Family, number},
    reason::Reason,
};
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{Plan, blocks};
use crate::{
    occupancy::{Load, Room},
    step::{Kind, Step},
    world::World,
};

/// A taint stays at least this long, so that a node at its limit does not flap with every pod.
const DWELL: SignedDuration = SignedDuration::from_secs(5);

pub fn plan(world: &World, now: Timestamp) -> Plan {
    let (occupancy, mut plan) = (&world.occupancy, Plan { steps: Vec::new(), wake: None });
    let Some(is_needed) = occupancy.needs_taints else { return plan };
    let sizes = if is_needed { sizes(world) } else { BTreeMap::new() };
    for (name, room) in occupancy.rooms.entries() {
        let is_full = is_needed && is_full(room, occupancy.load(name), sizes.get(name).map_or(0, scarcer));
        let own = room.taints.iter().find(|taint| is_own(taint));
        if is_full == own.is_some() {
            continue;
        }
        if let Some(end) = own.filter(|_| is_needed).and_then(|taint| dwells_until(taint, now)) {
            plan.wake = Some(plan.wake.map_or(end, |wake| wake.min(end)));
            continue;
        }
        let added =
            is_full.then(|| json!({"key": FULL_TAINT, "effect": "NoSchedule", "timeAdded": format!("{now:.0}")}));
        let taints: Vec<_> = room.taints.iter().filter(|taint| !is_own(taint)).chain(&added).collect();
        let Some(node) = occupancy.rooms.meta("", name) else { continue };
        let step = Step::patch(Kind::Node, &node, json!({"spec": {"taints": taints}}));
        let why = format!("the node has no free pod address, and is tainted {FULL_TAINT} until it has");
        // kubectl finds a Node's Events by its name in the place of the UID.
        plan.steps.push(if is_full { step.warn(Kind::Node.key("", name), name, Reason::NodeFull, &why) } else { step });
    }
    plan
}

fn is_own(taint: &Value) -> bool {
    taint["key"] == FULL_TAINT && taint["effect"] == "NoSchedule"
}

/// None once the taint may go. One from a clock that is far ahead may go at once.
fn dwells_until(taint: &Value, now: Timestamp) -> Option<Timestamp> {
    // Its time was cut to the second.
    let end = taint["timeAdded"].as_str()?.parse::<Timestamp>().ok()?.checked_add(DWELL + SignedDuration::from_secs(1));
    end.ok().filter(|end| now < *end && now.duration_until(*end) <= DWELL * 2)
}

/// The agent's figures are exact but late, since they follow an ADD. The count of bound pods is early, and is held
/// against the blocks' whole size: against the capacity, it would count twice a pod that has just got its address.
fn is_full(room: &Room, load: Load, size: u128) -> bool {
    let Some(capacity) = room.capacity else { return false };
    room.is_exhausted || u128::from(load.requests) >= capacity || u128::from(load.pods) >= size.max(capacity)
}

/// How many addresses of each family a node's podCIDRs and blocks have.
fn sizes(world: &World) -> BTreeMap<&str, [u128; 2]> {
    let span = |net: &IpNet| (Family::of(net.addr()), number(net.broadcast()) - number(net.network()));
    let pod_cidrs = world.nodes.entries().flat_map(|(name, node)| {
        node.blocks.iter().map(span).map(move |(family, span)| (name, family, span.saturating_sub(family.pick(1, 0))))
    });
    let held = world.claims.all().filter(|claim| blocks::is_block(claim)).filter_map(|claim| {
        let (family, span) = span(&claim.address()?.0);
        Some((claim.holder()?.node_name.as_str(), family, span.saturating_add(1)))
    });
    let mut sizes = BTreeMap::<_, [u128; 2]>::new();
    for (node, family, size) in pod_cidrs.chain(held) {
        let sum = &mut sizes.entry(node).or_default()[family.pick(0, 1)];
        *sum = sum.saturating_add(size);
    }
    sizes
}

fn scarcer(sizes: &[u128; 2]) -> u128 {
    sizes.iter().copied().filter(|size| *size > 0).min().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_full_by_its_agents_word_or_by_its_bound_pods_and_no_pod_counts_twice() {
        for (capacity, is_exhausted, pods, requests, expected) in [
            (None, true, 9, 0, false),
            (Some(8), false, 7, 0, false),
            (Some(8), false, 8, 0, true),
            (Some(1), false, 7, 0, false),
            (Some(0), false, 3, 0, true),
            (Some(3), false, 3, 3, true),
            (Some(8), true, 0, 0, true),
        ] {
            let room = Room { capacity, is_exhausted, taints: Vec::new() };
            assert_eq!(is_full(&room, Load { pods, requests }, 8), expected, "{room:?} with {pods} pods");
        }
    }

    #[test]
    fn a_taint_dwells_unless_its_time_is_missing_or_far_ahead() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let taint = json!({"timeAdded": at(100)});
        let ends = [0, 100, 105, 106].map(|now| dwells_until(&taint, at(now)));
        assert_eq!(ends, [None, Some(at(106)), Some(at(106)), None]);
        assert_eq!(dwells_until(&json!({}), at(0)), None);
    }
}
