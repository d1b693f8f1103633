//! Says what happens to traffic and why, from facts that someone else has gathered.

mod egress;
pub mod facts;
mod flows;
mod inside;
mod network_policy;
mod route;
mod source;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use berth_proto::{
    explain::{Explanation, Outcome},
    kernel::TUNNEL,
    list,
    net::Family,
};

use crate::{
    explain::facts::{Effect, Facts, LocalPod, Obstacle, Service, Way},
    masquerade::Policy,
};

const FLOWS_SHOWN: usize = 8;

/// The answer for packets that never reach the node's routing. Otherwise the address that they come from.
pub fn source_for(name: &str, addresses: &[IpAddr], destination: IpAddr) -> Result<IpAddr, Box<Explanation>> {
    let family = Family::of(destination);
    let mut answer = Explanation::default();
    let stays_on_link = match destination {
        IpAddr::V4(address) => address.is_multicast() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_multicast() || address.is_unicast_link_local(),
    };
    let verdict = match addresses.iter().find(|address| family.has(**address)) {
        _ if destination.is_loopback() || destination.is_unspecified() || addresses.contains(&destination) => {
            answer.outcome = Outcome::Local;
            answer.say("route", format!("{destination} is the sender itself, so the packets never reach the node"));
            "stays in the sender".into()
        }
        None => {
            let more = format!("it has only {}, so use a destination of that family", list(addresses));
            answer.stop(Outcome::Unreachable, "sender", &format!("{name} has no {family} address"), &more)
        }
        Some(_) if stays_on_link => {
            let cause = format!("{destination} is valid on one link only");
            answer.stop(Outcome::Unreachable, "route", &cause, "the node does not forward such packets")
        }
        Some(source) => return Ok(*source),
    };
    Err(Explanation { summary: format!("{name} to {destination}: {verdict}"), ..answer }.into())
}

/// `policy` is None if it is not known, in which case the kernel's sets decide.
pub fn explain(facts: &Facts, policy: Option<&Policy>) -> Explanation {
    let mut answer = Explanation::default();
    let verdict = follow(facts, policy, &mut answer);
    flows::describe(facts, &mut answer);
    answer.steps.extend(facts.notes.iter().cloned());
    answer.flows = facts.flows.iter().take(FLOWS_SHOWN).copied().collect();
    let name = facts.sender.as_ref().map_or_else(|| facts.source.to_string(), |pod| pod.name.clone());
    Explanation { summary: format!("{name} to {}: {verdict}", facts.destination), ..answer }
}

fn follow(facts: &Facts, policy: Option<&Policy>, answer: &mut Explanation) -> String {
    let Facts { source, target, .. } = facts;
    if let Some(verdict) =
        inside::sender(facts, answer).or_else(|| sender(facts, answer)).or_else(|| service(facts, answer))
    {
        return verdict;
    }
    if let Some(verdict) = egress::refusal(facts, answer) {
        return verdict;
    }
    let hop = match (&facts.way, &facts.forwarding_off) {
        (Way::Here, _) => {
            (answer.outcome, answer.source) = (Outcome::Local, Some(*source));
            answer.say(
                "route",
                format!("{target} is this node's own address; berth does not check the host firewall's input rules"),
            );
            if let Some(verdict) = network_policy::judge(facts, answer) {
                answer.source = None;
                return verdict;
            }
            answer.say("source", format!("{source}: traffic to the node itself is never masqueraded"));
            return format!("delivered to this node, which sees {source}");
        }
        (_, Some(sysctl)) => {
            let cure = format!("turn it on with `sysctl -w {sysctl}=1`");
            return answer.stop(Outcome::Dropped, "route", &format!("forwarding is off ({sysctl} is 0)"), &cure);
        }
        (Way::Refused(route), _) => {
            let (cause, more) = route::refusal(facts, route.as_ref());
            return answer.stop(Outcome::Unreachable, "route", &cause, &more);
        }
        (Way::Out(hop), _) => hop,
    };
    (answer.outcome, answer.device, answer.gateway) = (Outcome::Forwarded, Some(hop.device.clone()), hop.via);
    answer.say("route", route::describe(facts, hop));

    if let Some(verdict) = network_policy::judge(facts, answer) {
        return verdict;
    }
    if let Some(obstacle) = facts.firewall.as_ref().filter(|it| it.certain) {
        return answer.stop(Outcome::Dropped, "firewall", &drops(obstacle, "it"), &obstacle.cure);
    }
    // A flow with a reply shows that the rules which berth cannot judge let the traffic through, though not to every port.
    let is_answered = facts.flows.iter().any(|flow| flow.answered && !flow.closed);
    let is_settled = |it: &Obstacle| is_answered && (facts.port.is_some() || it.effect == Effect::DropsByPolicy);
    let doubt = facts.firewall.as_ref().filter(|it| !is_settled(it));
    if let Some(obstacle) = doubt {
        answer.outcome = Outcome::MayBeDropped;
        let but = "depending on ports, marks or sets, which berth does not evaluate";
        answer.blame("firewall", format!("{}, {but}; {}", drops(obstacle, "it"), obstacle.cure));
    }
    let seen = egress::decide(facts, answer).unwrap_or_else(|| source::decide(facts, policy, hop, answer));
    if let Some(obstacle) = facts.reply_firewall.as_ref().filter(|it| it.certain) {
        return answer.stop(Outcome::Dropped, "firewall", &drops(obstacle, "the replies"), &obstacle.cure);
    }
    if let Some(verdict) = inside::receiver(facts, answer) {
        return verdict;
    }
    let way = match &facts.receiver {
        Some(LocalPod { name, .. }) => format!("goes to {name} on this node"),
        None if hop.device == TUNNEL => "leaves by the tunnel".into(),
        None => format!("leaves by {}", hop.device),
    };
    match doubt {
        Some(obstacle) => format!("may be dropped by {}; if not, it {way} {seen}", obstacle.chain),
        None => format!("{way} {seen}"),
    }
}

fn drops(obstacle: &Obstacle, what: &str) -> String {
    match (obstacle.effect, obstacle.certain) {
        (Effect::DropsByPolicy, true) => format!("{} drops {what} by its policy", obstacle.chain),
        (Effect::DropsByPolicy, false) => format!("{} may drop {what} by its policy", obstacle.chain),
        (_, true) => format!("a rule in {} drops {what}", obstacle.chain),
        (_, false) => format!("a rule in {} may drop {what}", obstacle.chain),
    }
}

/// The verdict, if the packets get no further than their sender's device.
fn sender(facts: &Facts, answer: &mut Explanation) -> Option<String> {
    let source = facts.source;
    match (&facts.sender, &facts.back) {
        (Some(pod), Way::Out(hop)) if hop.device == pod.device => {
            answer.say("sender", format!("{} sends from {source}, behind {}", pod.name, pod.device));
        }
        (Some(pod), _) => {
            let cause = format!("the node does not route {source} to the pod's device {}", pod.device);
            let more =
                "the device is down, or its route is gone or overridden; `berth doctor` says why it is not repaired";
            return Some(answer.stop(Outcome::Dropped, "sender", &cause, more));
        }
        (None, Way::Out(hop)) => answer.say("sender", format!("packets from {source} arrive on {}", hop.device)),
        (None, Way::Here) => answer.say("sender", format!("{source} is this node's own address")),
        (None, Way::Refused(_)) => {
            let cause = format!("the node has no route back to {source}");
            return Some(answer.stop(Outcome::Unreachable, "sender", &cause, "give the address of a pod on this node"));
        }
    }
    None
}

/// The verdict, if kube-proxy's rules decide it.
fn service(facts: &Facts, answer: &mut Explanation) -> Option<String> {
    let Facts { destination, target, .. } = facts;
    if target != destination {
        let mut endpoints: Vec<_> = facts.flows.iter().map(|flow| flow.endpoint).collect();
        endpoints.sort();
        endpoints.dedup();
        let endpoints = list(endpoints.iter().take(FLOWS_SHOWN));
        let choice = "kube-proxy, or whatever owns that rule, picks for each connection";
        answer.say(
            "service",
            format!("conntrack shows {destination} translated to {endpoints}; {choice}. What follows is for {target}"),
        );
        return None;
    }
    let service = facts.service?;
    answer.outcome = Outcome::Service;
    if service == Service::LacksEndpoints {
        let cure = "check its selector and its pods' readiness with `kubectl get endpointslices`";
        answer.blame(
            "service",
            format!("kube-proxy refuses connections to a port of {destination} that has no endpoints; {cure}"),
        );
        return Some("a Service with a port that has no endpoints".into());
    }
    let next = "connect and ask again, or explain an endpoint's address";
    answer.say(
        "service",
        format!(
            "{destination} is a Service's address. kube-proxy picks an endpoint for each connection, or refuses it if \
             there is none, and berth's rules apply to that endpoint's address; {next}"
        ),
    );
    Some("a Service, for which kube-proxy picks the endpoint".into())
}
