//! Finds what is wrong in the facts. Pure.

mod agent;
mod config;
mod network;
#[cfg(test)]
mod tests;

use berth_policy::explain::facts::Effect;
use berth_proto::{
    findings::{
        Finding,
        Severity::{self, Fault, Warning},
    },
    net::Family,
};

use super::facts::Facts;

const OLDEST_TESTED: (u32, u32) = (6, 1);
/// The shares of conntrack's table, in percent, from which it is a warning and a fault.
const CONNTRACK_LIMITS: (u64, u64) = (80, 95);
/// Of one kind. A node with 250 pods must not bury one cause under another's repeats.
const MAX_REPEATS: usize = 10;

type Check = fn(&Facts) -> Vec<Finding>;

pub const CHECKS: [(&str, Check); 14] = [
    ("agent", agent::health),
    ("kernel", kernel),
    ("rules", rules),
    ("forwarding", network::forwarding),
    ("mtu", network::mtu),
    ("conntrack", conntrack),
    ("addresses", agent::addresses),
    ("pods", network::pods),
    ("firewall", firewall),
    ("masquerade", masquerade),
    ("cni", config::cni),
    ("ranges", network::overlaps),
    ("config", config::masquerade),
    ("defaults", config::public_pods),
];

pub fn findings(facts: &Facts) -> Vec<Finding> {
    let run = |(name, check): (&'static str, Check)| {
        let mut found = check(facts);
        found.sort_by_key(|finding| finding.severity);
        found.into_iter().take(MAX_REPEATS).map(move |finding| finding.of(name))
    };
    CHECKS.into_iter().flat_map(run).collect()
}

fn kernel(facts: &Facts) -> Vec<Finding> {
    let mut found = Vec::new();
    let mut numbers = facts.kernel.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse::<u32>().ok());
    if numbers.next().flatten().zip(numbers.next().flatten()).is_some_and(|version| version < OLDEST_TESTED) {
        let (major, minor) = OLDEST_TESTED;
        let cause = format!("Linux {} is older than {major}.{minor}, the oldest that berth is tested on", facts.kernel);
        found.push(Finding::new(Warning, cause, "upgrade the kernel"));
    }
    if facts.families().any(|it| it == Family::V6) && !facts.sysctls.contains_key("ipv6/conf/all/forwarding") {
        let cure = "boot without ipv6.disable=1, or give the node IPv4 blocks alone";
        found.push(Finding::new(Fault, "the node has an IPv6 block, and its kernel has no IPv6", cure));
    }
    let cure = "the kernel needs nf_tables and nf_conntrack; load them with `modprobe`";
    found.extend(facts.gaps.iter().map(|gap| Finding::new(Fault, gap, cure)));
    found
}

fn rules(facts: &Facts) -> Vec<Finding> {
    let cause = match facts.table {
        Some(true) => return Vec::new(),
        Some(false) => "the table inet berth is emptied or dormant, so nothing is masqueraded",
        None => "the table inet berth is missing, so nothing is masqueraded",
    };
    let cure = "a running agent puts it back; if a firewall reload removed it, take `flush ruleset` out of that script";
    vec![Finding::new(Fault, cause, cure)]
}

fn conntrack(facts: &Facts) -> Vec<Finding> {
    let read = |name: &str| facts.sysctls.get(&*format!("netfilter/nf_conntrack_{name}")).copied();
    let (Some(count), Some(max @ 1..)) = (read("count"), read("max")) else { return Vec::new() };
    let (share, (warning, fault)) = (count * 100 / max, CONNTRACK_LIMITS);
    let cause =
        format!("conntrack holds {count} of {max} entries ({share}%), and drops new connections once it is full");
    let cure = format!(
        "run `sysctl -w net.netfilter.nf_conntrack_max={}`, and raise kube-proxy's conntrack.maxPerCore, which sets it",
        max.max(count) * 2
    );
    (share >= warning).then(|| Finding::new(Severity::fault_if(share >= fault), cause, cure)).into_iter().collect()
}

fn firewall(facts: &Facts) -> Vec<Finding> {
    let found = facts.dropping.iter().map(|it| {
        let cause = match it.effect {
            Effect::DropsByPolicy => {
                format!("{} has the policy DROP, and no rule lets all pods' traffic through", it.chain)
            }
            _ if it.certain => format!("a rule in {} drops pods' traffic", it.chain),
            _ => format!("a rule in {} drops the pods' traffic that no earlier rule accepts", it.chain),
        };
        Finding::new(Severity::fault_if(it.certain || it.effect == Effect::DropsByPolicy), cause, &it.cure)
    });
    found.collect()
}

fn masquerade(facts: &Facts) -> Vec<Finding> {
    let old = facts.old_chains.iter().map(|it| match it.conflict {
        Some(address) => Finding::new(Fault, format!("{} masquerades {address}, which is exempt", it.label), &it.cure),
        None => Finding::new(
            Warning,
            format!("{} runs before berth's rules, and will not follow the config", it.label),
            &it.cure,
        ),
    });
    let others = facts.translating.iter().map(|(address, it)| {
        Finding::new(
            Fault,
            format!("{} masquerades pods' traffic to {address}, which berth spares", it.chain),
            &it.cure,
        )
    });
    old.chain(others).collect()
}
