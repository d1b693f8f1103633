//! What to do about each allocation of a draining pool. Pure.

use std::fmt;

use berth_api::names::{EGRESS_POLICY, GENERATED_FOR};
use serde_json::Value;

use crate::{
    allocations::{Entry, Use},
    rest::{full_name, items, name, text, would_be_replaced},
};

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    Release,
    /// Its node gives it back once its pods have ended.
    ReturnBlock(&'a Value),
    Move {
        claim: &'a Value,
        pod: Option<&'a Value>,
    },
    Leave(String),
}

impl fmt::Display for Action<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Release => formatter.write_str("free it"),
            Self::ReturnBlock(_) => {
                formatter.write_str("have its node return the block once the block's pods have ended")
            }
            Self::Move { pod: None, .. } => formatter.write_str("move it"),
            Self::Move { pod: Some(pod), .. } => write!(formatter, "move it, and evict the pod {}", full_name(pod)),
            Self::Leave(why) => write!(formatter, "leave it, as {why}"),
        }
    }
}

/// The kind of the object that the controller made the claim for.
pub fn made_for(claim: &Value) -> Option<&str> {
    claim["metadata"]["labels"][GENERATED_FOR].as_str()
}

pub fn actions<'a>(
    entries: &'a [Entry],
    claims: &'a [Value],
    holders: &'a [Value],
    pools: &[Value],
) -> Vec<(&'a Entry, Action<'a>)> {
    let action = |entry: &'a Entry| match entry.state {
        Use::Reserved | Use::Pending => None,
        Use::Retained => Some(Action::Release),
        Use::Carved => {
            Some(Action::Leave("it is a carved pool; move that pool's claims, then delete that pool".into()))
        }
        Use::Held | Use::Bound => {
            let claim = claims.iter().find(|claim| claim["status"]["allocation"] == *entry.name)?;
            let pod =
                entry.holder.as_ref().and_then(|it| holders.iter().find(|pod| pod["metadata"]["uid"] == *it.pod_uid));
            Some(match obstacle(entry, claim, pod, pools) {
                Some(why) => Action::Leave(why),
                None if entry.is_block => Action::ReturnBlock(claim),
                None => Action::Move { claim, pod },
            })
        }
    };
    entries.iter().filter_map(|entry| Some((entry, action(entry)?))).collect()
}

fn obstacle(entry: &Entry, claim: &Value, pod: Option<&Value>, pools: &[Value]) -> Option<String> {
    let class = entry.spec.class_name.as_deref().unwrap_or_default();
    Some(if !claim["spec"]["address"].is_null() {
        "the claim asks for this exact address in spec.address".into()
    } else if let Some(policy) = claim["metadata"]["annotations"][EGRESS_POLICY].as_str() {
        format!(
            "others may have allowlisted it as the address of the EgressPolicy {policy}; delete the claim once they \
             allow the new address"
        )
    } else if made_for(claim) == Some("IPAMClaim") {
        "an IPAMClaim keeps its addresses for life; delete the IPAMClaim and create it again".into()
    } else if !pools.iter().any(|pool| name(pool) != entry.spec.pool && has_room(pool, class, entry)) {
        format!("no other pool of the class {class} has room for it; add an IPPool")
    } else {
        let pod = pod.filter(|pod| !would_be_replaced(pod))?;
        format!("nothing would replace the pod {}; delete the pod, and run this again", full_name(pod))
    })
}

pub fn is_ready(pool: &Value) -> bool {
    items(&pool["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// Whether the pool is ready and not full, and is not for another scope than the allocation's.
pub fn has_room(pool: &Value, class: &str, entry: &Entry) -> bool {
    let (spec, status) = (&pool["spec"], &pool["status"]);
    let mut roles = spec["scope"].as_object().into_iter().flatten();
    let [used, capacity] = ["used", "capacity"].map(|key| text(&status[key]).parse::<u128>().unwrap_or(0));
    items(&spec["classNames"]).iter().any(|name| name == class)
        && is_ready(pool)
        && roles.all(|(role, value)| entry.spec.scope.get(role).is_none_or(|own| value == own))
        && used < capacity
}
