//! The flows that conntrack has, and whether the fast path carries them.

use berth_proto::{
    attachment::Hooking,
    explain::{Explanation, Flow, Offload, Outcome, TCP, UDP},
    kernel::Set,
};

use super::facts::{Facts, Gateway, LocalPod};

pub fn describe(facts: &Facts, answer: &mut Explanation) {
    let count = |wanted: &dyn Fn(&Flow) -> bool| facts.flows.iter().filter(|flow| wanted(flow)).count();
    let (all, answered, leased) = (facts.flows.len(), count(&|it| it.answered), count(&|it| it.leased));
    let is_forwarded = matches!(answer.outcome, Outcome::Forwarded | Outcome::MayBeDropped);
    if all > 0 {
        let mut text = format!("conntrack has {all}: {answered} answered, {} closed", count(&|it| it.closed));
        // Such a flow gets its source on another node.
        let is_for_a_gateway = facts.egress.as_ref().is_some_and(|it| matches!(it.gateway, Gateway::Node(_)));
        let differs = |flow: &&Flow| flow.endpoint.ip() == facts.target && Some(flow.seen_as.ip()) != answer.source;
        if let Some(flow) = facts.flows.iter().find(differs).filter(|_| is_forwarded && !is_for_a_gateway) {
            let why = "a flow keeps the source that it began with, and another program's rule may choose it";
            text += &format!("; the one from {} is seen as {}: {why}", flow.from, flow.seen_as);
        }
        let is_in_the_cluster =
            facts.sets.iter().any(|set| [Set::Local, Set::Pods, Set::Nodes, Set::Claims].contains(set));
        let could_masquerade = facts.sender.is_some() || facts.masquerade_only;
        if answered == 0 && could_masquerade && is_forwarded && !answer.masqueraded && !is_in_the_cluster {
            let cure = "add a route there, or list the destination in masqueradeCIDRs";
            text += &format!("; the far network may have no route back to {}: {cure}", facts.source);
        }
        answer.say("flows", text);
    }
    if answer.outcome == Outcome::Local {
        return answer.say("fast path", "no: the fast path carries only traffic that the node forwards");
    }
    if !is_forwarded {
        return;
    }
    if let Some(why) = barred(facts, answer.device.as_deref().unwrap_or_default()) {
        return answer.say("fast path", format!("no: {why}"));
    }
    answer.fast_path = if leased > 0 { Offload::Active } else { Offload::Eligible };
    let text = match (leased, count(&|it| it.answered && !it.closed && [TCP, UDP].contains(&it.protocol))) {
        (1.., _) => format!("yes: {leased} of {all} flows hold a lease now"),
        (_, 0) => {
            "eligible: the fast path takes TCP and UDP flows once they are answered, and there is no such flow now"
                .into()
        }
        _ => "eligible, but no lease was seen: the flows are idle, or a rule marks their packets".into(),
    };
    answer.say("fast path", text);
}

fn barred(facts: &Facts, device: &str) -> Option<String> {
    let of_pod = |LocalPod { name, hooking, .. }: &LocalPod| match hooking {
        Hooking::Hooked => None,
        Hooking::Pending => Some(format!("the programs are not on the veth of {name} yet")),
        Hooking::OptedOut => Some(format!("{name} has the annotation berth.dev/fast-path: \"false\"")),
        Hooking::Shaped => Some(format!("{name} has a bandwidth limit, or a qdisc or filter on its veth")),
        Hooking::Off => Some(format!("the programs are not on the veth of {name}")),
    };
    match (&facts.sender, &facts.receiver) {
        _ if facts.masquerade_only => Some("an agent with --masquerade-only has no fast path".into()),
        _ if facts.fast_path_off.is_some() => facts.fast_path_off.clone(),
        _ if facts.table != Some(true) => Some("berth's rules, which allow leases, are missing".into()),
        (None, _) => Some("the sender is not one of berth's pods".into()),
        (Some(sender), Some(receiver)) => of_pod(sender).or_else(|| of_pod(receiver)),
        (Some(sender), None) => of_pod(sender).or_else(|| {
            let why = "it has no Ethernet header, or has a very small MTU or another program's ingress filter";
            (!facts.sets.contains(&Set::Uplinks)).then(|| format!("the programs are not on {device}: {why}"))
        }),
    }
}
