//! What the winning EgressPolicy does to the flow.

use berth_proto::{
    explain::{self, Explanation},
    net::Family,
};

use super::facts::{EgressVerdict, Facts, Gateway};
use crate::egress::Outcome;

/// The verdict, if the flow cannot have the source that the policy gives it.
pub fn refusal(facts: &Facts, answer: &mut Explanation) -> Option<String> {
    let EgressVerdict { policy, outcome, gateway } = facts.egress.as_ref()?;
    let see = format!("see `kubectl describe egresspolicy {policy}`");
    let (cause, cure) = match outcome {
        Outcome::NoAddress => {
            let cause = format!("the EgressPolicy {policy} has no {} address", Family::of(facts.source));
            (cause, format!("give it one or narrow its destinations, and {see}"))
        }
        Outcome::PodUnknown => (
            format!("the EgressPolicy {policy} may select the pod"),
            "its Pod is not in the API, so its labels are unknown".into(),
        ),
        Outcome::Translate(it) if *gateway == Gateway::Nowhere => {
            (format!("no node serves {}, the address of the EgressPolicy {policy}", it.address), see)
        }
        _ => return None,
    };
    Some(answer.stop(explain::Outcome::Dropped, "rule", &cause, &cure))
}

/// The end of the summary. None if the flow is masqueraded, or no policy matches it.
pub fn decide(facts: &Facts, answer: &mut Explanation) -> Option<String> {
    let EgressVerdict { policy, outcome, gateway } = facts.egress.as_ref()?;
    let (seen, action, why, summary) = match (outcome, gateway) {
        (Outcome::KeepSource, _) => {
            (facts.source, "keeps its source", "the sender's own address".into(), "with its own source,")
        }
        (Outcome::Translate(it), Gateway::Node(name)) => {
            (it.address, "translates it", format!("given by the gateway {name}"), "as")
        }
        (Outcome::Translate(it), _) => (it.address, "translates it", "given by this node, its gateway".into(), "as"),
        _ => return None,
    };
    answer.say("rule", format!("the EgressPolicy {policy} {action}"));
    answer.say("source", format!("{seen}, {why}"));
    (answer.source, answer.masqueraded) = (Some(seen), seen != facts.source);
    Some(format!("{summary} {seen}, by the EgressPolicy {policy}"))
}
