//! What network policy does to the flow, at each end.

use berth_proto::{
    explain::{Explanation, Outcome, POLICY_ELSEWHERE},
    kernel::Set,
    network_policy::Direction,
};

use super::facts::{Facts, PolicyVerdicts, Way};
use crate::network::Decision;

/// The verdict, if policy drops the flow.
pub fn judge(facts: &Facts, answer: &mut Explanation) -> Option<String> {
    let PolicyVerdicts { audits, port, sides } = facts.network_policy.as_ref()?;
    if facts.back == Way::Here && facts.receiver.is_some() {
        answer.say(Direction::Ingress.into(), "a node may always reach its own pods");
        return None;
    }
    let what =
        port.map_or("traffic without a port".into(), |(protocol, port)| format!("{} port {port}", protocol.name()));
    let mut verdict = None;
    for direction in [Direction::Egress, Direction::Ingress] {
        let (topic, whose) = (direction.into(), direction.pick("the receiver's", "the sender's"));
        let Some(Decision { is_allowed, depends_on_port, why }) = &sides[direction as usize] else { continue };
        let text = format!("for {what}, {why}");
        if port.is_none() && *depends_on_port {
            answer.say(
                topic,
                format!(
                    "{text}. Other rules depend on the port, so add one to the destination, as in {}",
                    with_port(facts)
                ),
            );
            if !is_allowed && !audits && verdict.is_none() {
                answer.outcome = Outcome::MayBeDropped;
                verdict = Some(format!("depends on the port, by {whose} network policy"));
            }
        } else if *is_allowed {
            answer.say(topic, text);
        } else if *audits {
            answer.blame(topic, format!("{text}. It passes, since policy is only audited"));
        } else {
            answer.blame(topic, text);
            if answer.outcome != Outcome::Dropped {
                answer.outcome = Outcome::Dropped;
                verdict = Some(format!("dropped by {whose} network policy"));
            }
        }
    }
    let is_remote_pod = facts.receiver.is_none() && [Set::Pods, Set::Claims].iter().any(|it| facts.sets.contains(it));
    if is_remote_pod && sides[Direction::Ingress as usize].is_none() {
        answer.say(
            POLICY_ELSEWHERE,
            "the receiver's node enforces its ingress policy; `kubectl berth explain` asks both nodes",
        );
    }
    verdict
}

fn with_port(facts: &Facts) -> String {
    std::net::SocketAddr::new(facts.destination, 443).to_string()
}
