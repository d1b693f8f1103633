//! The verdict on one flow, straight from the policies. `explain` shows it, and tests hold the kernel to it.

use std::{net::IpAddr, sync::Arc};

use berth_proto::{list, network_policy::Direction};

use super::{
    directory::Directory,
    model::{Action, Peer, Policy, Protocol, Rule, Tier},
    policies::Policies,
};

const NAMES_SHOWN: usize = 3;

/// As the node sees it after destination NAT and before source NAT.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// None for a protocol without ports.
    pub port: Option<(Protocol, u16)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub is_allowed: bool,
    /// Whether a rule would have matched, had the flow another port.
    pub depends_on_port: bool,
    /// Names the policy and the rule, or says that there is none.
    pub why: String,
}

impl Policies {
    /// Judges the source's egress or the destination's ingress. None unless that end is a pod that `directory` knows.
    pub fn judge(&self, directory: &Directory, flow: Flow, direction: Direction) -> Option<Decision> {
        let (subject, peer) = direction.pick((flow.destination, flow.source), (flow.source, flow.destination));
        let profile = |address| directory.owner(address).map(|pod| &*pod.profile);
        let selecting = self.selecting(directory.workload(profile(subject)?), direction);
        let is_peer = |it: &Peer| match it {
            Peer::Addresses(ranges) => ranges.contains(peer),
            Peer::Pods(selector) => profile(peer).is_some_and(|pod| selector.matches(directory.workload(pod))),
            Peer::Nodes(selector) => directory.node_addresses(selector).any(|address| address == peer),
        };
        let has_port = |rule: &Rule| {
            let Some(ports) = &rule.ports else { return true };
            let Some((protocol, port)) = flow.port else { return false };
            ports
                .at(profile(flow.destination))
                .any(|it| it.protocol == protocol && (it.first..=it.last).contains(&port))
        };

        let (mut steps, mut depends_on_port) = (Vec::new(), false);
        let mut verdict = None;
        for tier in selecting.chunk_by(|a, b| a.tier == b.tier) {
            let mut rules = tier.iter().flat_map(|policy| {
                policy.rules(direction).into_iter().flatten().enumerate().map(move |(at, rule)| (policy, at, rule))
            });
            let first = rules.find(|(.., rule)| {
                let (is_for_peer, is_for_port) = (rule.peers.iter().any(is_peer), has_port(rule));
                depends_on_port |= is_for_peer && !is_for_port;
                is_for_peer && is_for_port
            });
            if let Some((policy, at, rule)) = first {
                steps.push(describe(policy, direction, at, rule));
                verdict = (rule.action != Action::Pass).then_some(rule.action == Action::Accept);
            } else if tier[0].tier == Tier::NetworkPolicy {
                steps.push(format!("it is isolated by {}, and no rule allows this flow", names(tier)));
                verdict = Some(false);
            }
            if verdict.is_some() {
                break;
            }
        }
        match verdict {
            None if selecting.is_empty() => steps.push("no policy selects it".into()),
            None => steps.push("no rule denies this flow, and no NetworkPolicy isolates the pod".into()),
            Some(_) => {}
        }
        Some(Decision { is_allowed: verdict.unwrap_or(true), depends_on_port, why: steps.join("; then ") })
    }
}

fn describe(policy: &Policy, direction: Direction, at: usize, rule: &Rule) -> String {
    let name = if rule.name.is_empty() { String::new() } else { format!(" {:?}", rule.name) };
    let place = match policy.tier {
        Tier::NetworkPolicy => String::new(),
        tier => format!(" ({tier:?} tier, priority {})", policy.priority),
    };
    let verb = match rule.action {
        Action::Accept => "allows it",
        Action::Deny => "denies it",
        Action::Pass => "passes it to the next tier",
    };
    format!("the rule {direction}[{at}]{name} of {policy}{place} {verb}")
}

fn names(policies: &[Arc<Policy>]) -> String {
    let shown = list(policies.iter().take(NAMES_SHOWN));
    match policies.len().saturating_sub(NAMES_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
