//! What the agent says of itself.

use berth_proto::{
    condition::{ALLOCATED, Condition, FAST_PATH, POLICY_VALID},
    findings::MISNAMED_KEY,
    list,
    net::Family,
    reason::Reason,
    status::BlockStatus,
};

use super::{Facts, Fault, Finding, Severity, Warning};

/// The share of a family's addresses, in percent, from which it is a warning.
const CROWDED: u128 = 90;
const LOG: &str = "`kubectl logs` of this node's berth pod";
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
                format!("start it, or give --socket; {LOG} with --previous says why it stopped"),
            )];
        }
    };
    let is_judged_elsewhere = |it: &Condition| match it.reason.as_str() {
        "OldChain" => facts.old_chains.iter().any(|chain| chain.conflict.is_some()),
        "Starting" => false,
        _ => [ALLOCATED, POLICY_VALID].contains(&it.kind.as_str()),
    };
    let failing = status
        .conditions
        .0
        .iter()
        .filter(|it| !it.holds() && it.reason != Reason::Disabled && !is_judged_elsewhere(it));
    let notices = status.notices.iter().filter(|it| !facts.covered.contains(it) && !it.starts_with(MISNAMED_KEY));
    let notices = notices.map(|notice| match notice.split_once("; ") {
        Some((cause, cure)) => Finding::new(Warning, cause, cure),
        None if notice.starts_with("this node cannot get another") => Finding::new(Warning, notice, MORE_BLOCKS),
        None if notice.contains("watch of") => {
            Finding::new(Warning, notice, "check the way to the API server, and berth's RBAC")
        }
        None => Finding::new(Warning, notice, format!("see {LOG}")),
    });
    failing.map(of_condition).chain(notices).collect()
}

pub fn of_condition(it: &Condition) -> Finding {
    let cure = match it.reason.as_str() {
        "Starting" => "wait a moment; if it lasts, check the way to the API server",
        "NoBlock" if it.message.starts_with("this node has no IPv") => MORE_BLOCKS,
        "NoBlock" => {
            "create a node-block IPClass with a pool, or give the Node spec.podCIDRs, with kube-controller-manager's \
            --allocate-node-cidrs and --cluster-cidr"
        }
        "BlockFull" => MORE_ADDRESSES,
        "StoreFailed" => "free space on the disk of --state-dir, or make it writable",
        "Invalid" => "correct the config; `berth check-config` tries it offline",
        "Unsupported" => {
            "mount a BPF file system or upgrade the kernel, then restart the agent; or run it with --fast-path off"
        }
        "Contested" => "stop the program that undoes berth's work, such as a network manager or another plugin",
        "Drifted" | "RulesMissing" => "the agent is mending it; run the doctor again",
        "RulesFailed" => {
            "the agent needs NET_ADMIN, a kernel with nf_tables and nft_masq, and the table inet berth to itself"
        }
        "PeerUnreachable" if it.message.contains("overlaps") => {
            "delete the stale Node, or join it again with a free podCIDR"
        }
        "PeerUnreachable" => "allow the tunnel with --tunnel auto, and give both Nodes an InternalIP of one family",
        "PluginMissing" => "make --cni-bin-dir and --cni-conf-dir writable, and keep berth-cni beside berth",
        _ => "remove what the message names; the agent tries again by itself",
    };
    // Without the fast path, traffic is only slower.
    let severity = Severity::fault_if(it.kind != FAST_PATH && it.reason != Reason::Drifted);
    Finding::new(severity, format!("{} is False ({}): {}", it.kind, it.reason, it.message), cure)
}

pub fn addresses(facts: &Facts) -> Vec<Finding> {
    let Ok(status) = &facts.agent else { return Vec::new() };
    let failing = status.conditions.get(ALLOCATED).filter(|it| !it.holds() && it.reason != Reason::Starting);
    let mut found: Vec<_> = failing.map(of_condition).into_iter().collect();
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
