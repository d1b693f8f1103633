//! Which rule matches, and the source that the other side sees. The order is that of the table's rules.

use berth_proto::{attachment::is_host_interface, explain::Explanation, kernel::Set, net::Family};

use super::facts::{Effect, Facts, Hop};
use crate::masquerade::{Policy, Rule};

/// Returns the end of the summary.
pub fn decide(facts: &Facts, policy: Option<&Policy>, hop: &Hop, answer: &mut Explanation) -> String {
    let (source, family) = (facts.source, Family::of(facts.source));
    let masquerades = match facts.table {
        Some(true) => {
            let (masquerades, why) = rule(facts, policy, hop);
            answer.say("rule", why);
            masquerades
        }
        Some(false) if facts.masquerade_only && family == Family::V6 => {
            answer.say("rule", "IPv6 is not masqueraded without --enable-ipv6");
            false
        }
        _ => {
            let cure = "a running agent puts them back, and `berth doctor` says why it has not";
            answer.blame(
                "rule",
                format!("berth's rules are missing from the table inet berth, so it masquerades nothing; {cure}"),
            );
            false
        }
    };
    let fixed = policy.and_then(|policy| policy.snat.iter().copied().find(|address| family.has(*address)));
    let (mut seen, mut why) = match (masquerades, fixed) {
        (false, _) => (Some(source), "the sender's own address".to_owned()),
        (true, Some(_)) => (fixed, "the address in snatAddresses".into()),
        (true, None) => (facts.device_address, format!("the node's address for {}", hop.device)),
    };
    let mut by = String::new();
    // An EgressPolicy's rules come before other programs'.
    if let Some(rival) = facts.rival.as_ref().filter(|_| facts.egress.is_none()) {
        let theirs = facts.device_address.filter(|_| rival.effect == Effect::Masquerades);
        if theirs.is_none() || theirs != seen {
            answer.blame(
                "rule",
                format!(
                    "{} {} it, whatever berth's policy says; {}",
                    rival.chain,
                    if rival.certain { "masquerades" } else { "probably masquerades" },
                    rival.cure
                ),
            );
            (seen, why, by) = (theirs, format!("chosen by {}", rival.chain), format!(" by {}", rival.chain));
        }
    }
    // kube-proxy masquerades some connections itself, by a packet mark; only conntrack shows which.
    let observed = facts.flows.iter().find(|flow| flow.endpoint.ip() == facts.target).map(|flow| flow.seen_as.ip());
    if observed.is_some() && observed != seen && (seen.is_none() || facts.target != facts.destination) {
        (seen, why) = (observed, "as conntrack shows".into());
    }
    (answer.source, answer.masqueraded) = (seen, seen != Some(source));
    match seen {
        Some(seen) if seen == source => {
            answer.say("source", format!("{seen}, {why}"));
            let broken = if facts.table.is_none() { ", and berth's rules are missing" } else { "" };
            format!("with its own source, {seen}{broken}")
        }
        Some(seen) => {
            answer.say("source", format!("{seen}, {why}"));
            format!("masqueraded as {seen}{by}")
        }
        None if by.is_empty() => {
            let cause = format!("the node has no {family} address to masquerade with");
            answer.blame("source", format!("{cause}; give {} one, or exempt the destination", hop.device));
            format!("but {cause}")
        }
        None => {
            answer.say("source", format!("an address {why}"));
            format!("translated{by}")
        }
    }
}

/// Whether berth masquerades, and why.
fn rule(facts: &Facts, policy: Option<&Policy>, hop: &Hop) -> (bool, String) {
    let Facts { source, target, .. } = facts;
    if let Some(verdict) = &facts.egress {
        return (true, format!("masqueraded, by the EgressPolicy {}", verdict.policy));
    }
    let is_exempt = facts.sets.contains(&Set::Exempt);
    // Trust the kernel's sets over the policy, which may not have been applied yet.
    let entry = policy.map(|policy| policy.verdict(*target)).filter(|it| it.masquerade != is_exempt).map(|it| it.rule);
    let spared = [
        (Set::Local, format!("{target} is in this node's pod range")),
        (Set::Pods, format!("{target} is in another node's pod range")),
        (Set::Nodes, format!("{target} is another node's own address")),
        (Set::Claims, format!("{target} is in a growing block or a claim")),
        (Set::Stable, format!("{source} is a claimed address whose class has masquerade off")),
    ];
    let why_not = match (entry, spared.into_iter().find(|(set, _)| facts.sets.contains(set))) {
        (Some(Rule::LinkLocal(net)), _) => format!("{target} is link-local ({net}), and masqLinkLocal is false"),
        (Some(Rule::NonMasquerade(net)), _) => format!("{target} is in {net}, listed in nonMasqueradeCIDRs"),
        _ if is_exempt => format!("{target} is exempt in the kernel's table"),
        (_, Some((_, why))) => why,
        _ if !facts.masquerade_only && is_host_interface(&hop.device) => "its destination is a pod".into(),
        _ if !facts.masquerade_only && facts.sender.is_none() && !facts.is_from_a_block => {
            "it is not from a pod".into()
        }
        (Some(Rule::Masquerade(net)), _) => {
            return (true, format!("masqueraded: {target} is in {net}, listed in masqueradeCIDRs"));
        }
        _ => return (true, format!("masqueraded: {target} is in no exempt range")),
    };
    (false, format!("not masqueraded: {why_not}"))
}
