//! What the agent says of itself.

use berth_proto::{
    condition::{ALLOCATED, Condition, PEERS_REACHABLE, POLICY_VALID},
    findings::{
        Finding,
        Severity::{self, Fault, Warning},
    },
    list,
    net::Family,
    notice::{Notice, Part, Topic},
    reason::Reason,
    status::BlockStatus,
};

use crate::diagnose::doctor::facts::Facts;

/// The share of a family's addresses, in percent, from which it is a warning.
const CROWDED: u128 = 90;
const LOG: &str = "`kubectl logs` of this node's berth pod";
const API: &str = "check the connection to the API server, and berth's RBAC";
const MORE_BLOCKS: &str =
    "check berth-controller, and that the node-block class has a pool with room: `kubectl get ippools`";
const MORE_ADDRESSES: &str =
    "move pods off the node or lower its maxPods, or give it more blocks from a node-block class";

pub fn health(facts: &Facts) -> Vec<Finding> {
    let status = match &facts.agent {
        Ok(status) => status,
        Err(why) => {
            let cause = format!("the agent does not answer at {why}; no pod can start, and nothing is repaired");
            return vec![Finding::new(
                Fault,
                cause,
                format!("start the agent, or give --socket; {LOG} with --previous says why it stopped"),
            )];
        }
    };
    let is_judged_elsewhere = |it: &Condition| match it.reason() {
        Some(Reason::OldChain) => facts.old_chains.iter().any(|chain| chain.conflict.is_some()),
        Some(Reason::Starting) => false,
        _ => [ALLOCATED, POLICY_VALID].contains(&it.kind.as_str()),
    };
    let failing = status.conditions.0.iter().filter(|it| it.severity().is_some());
    let failing = failing.filter(|it| !is_judged_elsewhere(it)).map(|it| of_condition(facts, it));
    let notices =
        facts.notices.iter().filter(|(topic, _)| *topic != Topic::ConfigMapKey && !facts.covered.contains(topic));
    failing.chain(notices.map(|(topic, notice)| of_notice(*topic, notice))).collect()
}

pub fn of_notice(topic: Topic, Notice { cause, cure, is_fault }: &Notice) -> Finding {
    Finding::new(Severity::fault_if(*is_fault), cause, cure.clone().unwrap_or_else(|| usual_cure(topic)))
}

fn usual_cure(topic: Topic) -> String {
    match topic {
        Topic::Blocks => MORE_BLOCKS.into(),
        Topic::Watch(_)
        | Topic::AddressWrites
        | Topic::StatusWrites
        | Topic::ClaimWrites
        | Topic::BlockWrites
        | Topic::CapacityWrites => API.into(),
        Topic::Unreadable(_) => "correct that field, or delete the object".into(),
        Topic::HostFirewall | Topic::OldChain => "run the command that the finding gives".into(),
        _ => format!("see {LOG}"),
    }
}

pub fn of_condition(facts: &Facts, it: &Condition) -> Finding {
    let grows = facts.agent.as_ref().is_ok_and(|status| status.grows);
    let cure = match it.reason() {
        Some(Reason::Starting) => "wait a moment; if this persists, check the connection to the API server",
        Some(Reason::Disconnected) => API,
        Some(Reason::Unsupported) if it.kind == PEERS_REACHABLE => {
            "load nfnetlink_log, nft_log and nft_reject_inet with `modprobe`, then restart the agent"
        }
        // Its message ends with the cure.
        _ if it.kind == PEERS_REACHABLE => it.message.split_once("; ").map_or("", |(_, cure)| cure),
        Some(Reason::Bypassed | Reason::Forbidden) => it.message.split_once("; ").map_or("", |(_, cure)| cure),
        Some(Reason::UnsupportedRule) => "correct that policy, or delete it",
        Some(Reason::PodUnknown) => "wait for the kubelet to stop the pod, or remove its sandbox with `crictl rmp -f`",
        Some(Reason::NoBlock | Reason::BlockFull) if grows => MORE_BLOCKS,
        Some(Reason::NoBlock) => {
            "create a node-block IPClass with a pool, or give the Node spec.podCIDRs, with kube-controller-manager's \
            --allocate-node-cidrs and --cluster-cidr"
        }
        Some(Reason::BlockFull) => MORE_ADDRESSES,
        Some(Reason::StoreFailed) => "free space on the disk of --state-dir, or make it writable",
        Some(Reason::Invalid) => "correct the masquerade config; `berth check-config` validates it offline",
        Some(Reason::Unsupported) => {
            "mount a BPF file system or upgrade the kernel, then restart the agent; or run it with --fast-path off"
        }
        Some(Reason::Contested) => {
            "stop the program that undoes berth's work, such as a network manager or another plugin"
        }
        Some(Reason::Drifted | Reason::RulesMissing) => "the agent is repairing this; run the doctor again",
        Some(Reason::RulesFailed) => {
            "the agent needs NET_ADMIN, a kernel with nf_tables and nft_masq, and sole use of the table inet berth"
        }
        Some(Reason::PeerUnreachable) if facts.fault == Some(Part::PeerBlocks) => {
            "delete the stale Node, or join it again with a free podCIDR"
        }
        Some(Reason::PeerUnreachable) => {
            "allow the tunnel with --tunnel auto, and give both Nodes an InternalIP of one family"
        }
        Some(Reason::PluginMissing) => {
            "make --cni-bin-dir and --cni-conf-dir writable, and keep berth-cni in the same directory as berth"
        }
        _ => "remove what the message names; the agent tries again by itself",
    };
    let message = it.message.strip_suffix(&format!("; {cure}")).unwrap_or(&it.message);
    Finding::new(it.severity().unwrap_or(Warning), format!("{} is False ({}): {message}", it.kind, it.reason), cure)
}

pub fn addresses(facts: &Facts) -> Vec<Finding> {
    let Ok(status) = &facts.agent else { return Vec::new() };
    let failing = status.conditions.get(ALLOCATED).filter(|it| !it.holds() && it.reason != Reason::Starting);
    let mut found: Vec<_> = failing.map(|it| of_condition(facts, it)).into_iter().collect();
    for family in Family::BOTH.into_iter().filter(|_| failing.is_none() && !status.grows) {
        let blocks: Vec<_> = status.blocks.iter().filter(|it| family.has(it.cidr.addr()) && !it.draining).collect();
        let sum = |count: fn(&BlockStatus) -> &String| {
            blocks.iter().filter_map(|it| count(it).parse().ok()).fold(0, u128::saturating_add)
        };
        let (used, capacity) = (sum(|it| &it.used), sum(|it| &it.capacity));
        if used > 0 && used.saturating_mul(100) >= capacity.saturating_mul(CROWDED) {
            let cause =
                format!("{used} of the {capacity} addresses in {} are in use", list(blocks.iter().map(|it| it.cidr)));
            found.push(Finding::new(Warning, cause, MORE_ADDRESSES));
        }
    }
    for attachment in &status.attachments {
        let name = if attachment.pod.is_empty() { &attachment.key.container_id } else { &attachment.pod };
        let stranded = attachment.conditions.get(ALLOCATED).filter(|it| !it.holds());
        found.extend(stranded.map(|it| {
            Finding::new(Fault, format!("{name}: {}", it.message), "delete the pod, so that a new one gets an address")
        }));
    }
    found
}
