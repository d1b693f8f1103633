//! Changes that a pod has made inside its own namespace. berth repairs none of them.

use std::net::IpAddr;

use berth_proto::explain::{Explanation, Outcome};

use super::facts::{Facts, Inside, LocalPod, WayOut};

const TOPIC: &str = "inside";
const CURE: &str = "berth does not repair changes made inside a pod, so undo the change there or replace the pod";

/// The verdict, if the packets never leave the sender by its veth.
pub fn sender(facts: &Facts, answer: &mut Explanation) -> Option<String> {
    let (pod, inside) = facts.sender.as_ref().zip(facts.insides[0].as_ref())?;
    if let WayOut::Other(device) = &inside.way_out {
        answer.say(
            TOPIC,
            format!("{} routes {} through its own {device}, which berth does not follow", pod.name, facts.destination),
        );
        return Some(format!("leaves by {device} inside the pod"));
    }
    obstacle(pod, inside, facts.source, facts.destination, answer)
}

/// The verdict, if the receiver cannot take the packets or answer them.
pub fn receiver(facts: &Facts, answer: &mut Explanation) -> Option<String> {
    let (pod, inside) = facts.receiver.as_ref().zip(facts.insides[1].as_ref())?;
    obstacle(pod, inside, facts.target, facts.source, answer)
}

fn obstacle(pod: &LocalPod, inside: &Inside, own: IpAddr, other: IpAddr, answer: &mut Explanation) -> Option<String> {
    let (pod, Inside { name, .. }) = (&pod.name, inside);
    let cause = if !inside.up {
        format!("{name} is down inside {pod}")
    } else if !inside.addresses.contains(&own) {
        // Its routes have gone with the address, and say nothing of the guest's.
        answer.say(
            TOPIC,
            format!("{pod} has taken {own} off {name}; only a guest there, such as gVisor or a VM, can use it"),
        );
        return None;
    } else if inside.way_out == WayOut::NoRoute {
        format!("{pod} has no route to {other}")
    } else {
        return None;
    };
    Some(answer.stop(Outcome::Unreachable, TOPIC, &cause, CURE))
}
