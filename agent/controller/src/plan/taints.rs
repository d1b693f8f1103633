//! Keeps the scheduler off nodes whose agent is down. Where no admission policy makes pods request an address, it
//! does the same for nodes that have none left.

use berth_api::{
    events::Warning,
    names::{AGENT_DOWN_TAINT, FULL_TAINT},
    objects::NodeTaint,
};
use berth_proto::{
    net::{Family, number},
    reason::Reason,
};
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::{
    cache::{
        Contents, WorkQueue,
        facts::{Load, NodeCapacity, is_own},
    },
    kind::Kind,
    write::{Plan, PlannedWrite},
};

/// A taint stays at least this long, so that a node at its limit does not flap with every pod.
const DWELL: SignedDuration = SignedDuration::from_secs(5);

pub fn plan(Contents { objects, index, observed, .. }: Contents, queue: &mut WorkQueue, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    let Some(is_needed) = observed.needs_taints else { return plan };
    queue.nodes.retain(|name| {
        let Some((node, metadata)) = objects.nodes.named(name).zip(objects.nodes.metadata("", name)) else {
            return false;
        };
        // One taint in a write, so that an admission policy which refuses one does not hold up the other.
        let set = |key: &str, why: Option<(Reason, String)>| {
            let added = why.as_ref().map(|_| own_taint(key, now));
            let taints: Vec<_> = node.capacity.taints.iter().filter(|it| !is_own(it, key)).chain(&added).collect();
            let mut write = PlannedWrite::patch(Kind::Node, &metadata, json!({"spec": {"taints": taints}}));
            write.warnings.extend(why.map(|(reason, why)| Warning::about_node(name, reason, why)));
            write
        };
        let size = size(&node.facts.pod_cidrs, index.blocks_by_node.get(name));
        let is_full = is_needed && is_full(&node.capacity, index.load(name), size);
        let full = node.capacity.taint(FULL_TAINT);
        let dwell = full.filter(|_| is_needed && !is_full).and_then(|taint| dwells_until(taint, now));
        plan.wake = plan.wake.into_iter().chain(dwell).min();
        let is_marked_down = node.capacity.taint(AGENT_DOWN_TAINT).is_some();
        let down = observed.down_agents.as_ref().map(|down| down.get(name));
        if is_full != full.is_some() && dwell.is_none() {
            let why = format!("the node has no free pod address, and is tainted {FULL_TAINT} until it has one");
            plan.writes.push(set(FULL_TAINT, is_full.then_some((Reason::NodeFull, why))));
        } else if let Some(trouble) = down.filter(|trouble| trouble.is_some() != is_marked_down) {
            let why =
                |trouble| format!("berth's agent {trouble}, so the node is tainted {AGENT_DOWN_TAINT} until it runs");
            plan.writes.push(set(AGENT_DOWN_TAINT, trouble.map(|it| (Reason::AgentDown, why(it)))));
        } else {
            return dwell.is_some();
        }
        true
    });
    plan
}

fn own_taint(key: &str, now: Timestamp) -> NodeTaint {
    let time_added = Some(format!("{now:.0}"));
    NodeTaint { key: key.into(), effect: "NoSchedule".into(), time_added, ..NodeTaint::default() }
}

/// None once the taint may go. One from a clock that is far ahead may go at once.
fn dwells_until(taint: &NodeTaint, now: Timestamp) -> Option<Timestamp> {
    // Its time was cut to the second.
    let end = taint.time_added.as_ref()?.parse::<Timestamp>().ok()?.checked_add(DWELL + SignedDuration::from_secs(1));
    end.ok().filter(|end| now < *end && now.duration_until(*end) <= DWELL * 2)
}

/// The agent's figures are exact but late, since they follow an ADD. The count of bound pods is early, and is held
/// against the blocks' whole size: against the capacity, it would count twice a pod that has just got its address.
fn is_full(node: &NodeCapacity, load: Load, size: u128) -> bool {
    let Some(capacity) = node.addresses.map(u128::from) else { return false };
    node.is_exhausted || load.requests as u128 >= capacity || load.pods as u128 >= size.max(capacity)
}

/// How many addresses a node's podCIDRs and blocks have, in the family that has fewer.
fn size(pod_cidrs: &[IpNet], blocks: &[IpNet]) -> u128 {
    let span = |net: &IpNet| number(net.broadcast()) - number(net.network());
    let of_family = |family: Family| {
        let own = |net: &&IpNet| family.has(net.addr());
        // A podCIDR gives out neither its first address nor, in IPv4, its last.
        let pod_cidrs = pod_cidrs.iter().filter(own).map(|net| span(net).saturating_sub(family.pick(1, 0)));
        pod_cidrs.chain(blocks.iter().filter(own).map(|net| span(net).saturating_add(1))).fold(0, u128::saturating_add)
    };
    Family::BOTH.map(of_family).into_iter().filter(|size| *size > 0).min().unwrap_or(0)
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
            let node = NodeCapacity { addresses: capacity, is_exhausted, taints: Vec::new() };
            assert_eq!(is_full(&node, Load { pods, requests }, 8), expected, "{node:?} with {pods} pods");
        }
    }

    #[test]
    fn a_taint_dwells_unless_its_time_is_missing_or_far_ahead() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let taint = own_taint(FULL_TAINT, at(100));
        let ends = [0, 100, 105, 106].map(|now| dwells_until(&taint, at(now)));
        assert_eq!(ends, [None, Some(at(106)), Some(at(106)), None]);
        assert_eq!(dwells_until(&NodeTaint::default(), at(0)), None);
    }
}
