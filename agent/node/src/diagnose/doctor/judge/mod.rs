//! Finds what is wrong in the facts. Pure.

mod agent;
mod config;
mod network;
#[cfg(test)]
mod tests;

use berth_proto::{
    findings::{
        Finding,
        Severity::{self, Fault, Warning},
    },
    net::Family,
    notice::Topic,
};

use super::facts::Facts;
use crate::rules::egress_health::conntrack_notice;

const OLDEST_TESTED: (u32, u32) = (6, 1);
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
    let cure =
        "a running agent restores the table; if a firewall reload removed it, take `flush ruleset` out of that script";
    vec![Finding::new(Fault, cause, cure)]
}

fn conntrack(facts: &Facts) -> Vec<Finding> {
    let read = |name: &str| facts.sysctls.get(&*format!("netfilter/nf_conntrack_{name}")).copied();
    let notice = read("count").zip(read("max")).and_then(|(count, max)| conntrack_notice(count, max));
    notice.iter().map(|notice| agent::of_notice(Topic::Conntrack, notice)).collect()
}

fn firewall(facts: &Facts) -> Vec<Finding> {
    let found = facts.dropping.iter().map(|it| {
        let (cause, is_fault) = it.harm();
        Finding::new(Severity::fault_if(is_fault), cause, &it.cure)
    });
    found.collect()
}

fn masquerade(facts: &Facts) -> Vec<Finding> {
    let old = facts.old_chains.iter().map(|it| match it.conflict {
        Some(address) => Finding::new(Fault, format!("{} masquerades {address}, which is exempt", it.label), &it.cure),
        None => Finding::new(
            Warning,
            format!("{} runs before berth's rules, and will not follow the masquerade config", it.label),
            &it.cure,
        ),
    });
    let others = facts.translating.iter().map(|(address, it)| {
        Finding::new(
            Fault,
            format!("{} masquerades pods' traffic to {address}, which berth exempts from masquerade", it.chain),
            &it.cure,
        )
    });
    old.chain(others).collect()
}
