//! What becomes of each pod, and which workloads could not do without berth.

use std::{collections::BTreeMap, net::IpAddr};

use berth_api::names::{IP_RESOURCE, RESERVE_FIRST, has_ended};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::rest::{items, text, would_be_replaced};

/// For each node where an agent has run: its podCIDRs, its blocks and the claims that it holds.
pub type Served = BTreeMap<String, Vec<IpNet>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is on berth's network or could never be scheduled, and its controller will make another.
    Replace,
    /// It could never be scheduled. It has not run, so a copy is as good.
    Recreate,
    Ungate,
    /// It is on berth's network, and on its way out already.
    Leaving,
    /// It needs berth, and nothing would replace it, so its owner must delete it.
    Stranded,
}

/// None for a pod that does not depend on berth. That includes a bound pod with no sandbox yet, because a kubelet
/// ignores a request for a resource that its Node does not list.
pub fn fate(pod: &Value, served: &Served) -> Option<Fate> {
    let (metadata, spec, status) = (&pod["metadata"], &pod["spec"], &pod["status"]);
    let has_controller = would_be_replaced(pod);
    let is_reported = items(&status["conditions"]).iter().any(|condition| {
        condition["type"] == "berth.dev/Allocated" && (condition["status"] == "True" || status["podIP"].is_string())
    });
    // An agent may have stopped, or lost the API, before it wrote the condition.
    let address = text(&status["podIP"]).parse::<IpAddr>().ok().filter(|_| spec["hostNetwork"] != true);
    let mut ranges = served.get(text(&spec["nodeName"])).into_iter().flatten();
    let is_networked = is_reported || address.is_some_and(|address| ranges.any(|range| range.contains(&address)));
    let is_blocked = spec["nodeName"].is_null() && requests_address(spec);
    match () {
        () if has_ended(text(&status["phase"])) => None,
        () if metadata["deletionTimestamp"].is_string() => is_networked.then_some(Fate::Leaving),
        () if (is_networked || is_blocked) && has_controller => Some(Fate::Replace),
        () if is_blocked && items(&metadata["finalizers"]).is_empty() => Some(Fate::Recreate),
        () if is_networked || is_blocked => Some(Fate::Stranded),
        () => is_gated(spec).then_some(Fate::Ungate),
    }
}

/// What in a pod template would keep its pods from running without berth.
pub fn dependence(spec: &Value) -> Option<String> {
    let mut gates = items(&spec["readinessGates"]).iter().map(|gate| text(&gate["conditionType"]));
    let readiness = gates.find(|kind| kind.starts_with("berth.dev/"));
    readiness
        .map(|kind| format!("the readiness gate {kind}"))
        .or_else(|| is_gated(spec).then(|| format!("the scheduling gate {RESERVE_FIRST}")))
        .or_else(|| requests_address(spec).then(|| format!("a request for {IP_RESOURCE}")))
}

pub fn requests_address(spec: &Value) -> bool {
    let mut containers = items(&spec["containers"]).iter().chain(items(&spec["initContainers"]));
    containers.any(|container| !container["resources"]["limits"][IP_RESOURCE].is_null())
}

fn is_gated(spec: &Value) -> bool {
    items(&spec["schedulingGates"]).iter().any(|gate| gate["name"] == RESERVE_FIRST)
}

/// The pod as it would have been made without berth. A pod's requests cannot be edited.
pub fn copy_without_berth(pod: &Value) -> Value {
    let mut copy = json!({"apiVersion": "v1", "kind": "Pod", "spec": pod["spec"]});
    for field in ["name", "namespace", "labels", "annotations", "ownerReferences"] {
        copy["metadata"][field] = pod["metadata"][field].clone();
    }
    for (list, key) in [("schedulingGates", "name"), ("readinessGates", "conditionType")] {
        if let Some(gates) = copy["spec"][list].as_array_mut() {
            gates.retain(|gate| !text(&gate[key]).starts_with("berth.dev/"));
        }
    }
    for list in ["containers", "initContainers"] {
        for container in copy["spec"][list].as_array_mut().into_iter().flatten() {
            for amounts in ["/resources/requests", "/resources/limits"] {
                container.pointer_mut(amounts).and_then(Value::as_object_mut).map(|it| it.remove(IP_RESOURCE));
            }
        }
    }
    copy
}

#[cfg(test)]
mod tests {
    use berth_api::names::MIRROR;

    use super::*;

    fn pod(traits: &str) -> Value {
        let amounts = json!({"cpu": "1", IP_RESOURCE: "1"});
        let mut pod = json!({"metadata": {"name": "a"}, "spec": {"containers": [{"name": "main"}]}});
        for word in traits.split_whitespace() {
            let (part, field, value) = match word {
                "owned" => ("metadata", "ownerReferences", json!([{"controller": true}])),
                "mirror" => ("metadata", "annotations", json!({MIRROR: "1"})),
                "deleted" => ("metadata", "deletionTimestamp", json!("2026-01-01T00:00:00Z")),
                "held" => ("metadata", "finalizers", json!(["example.com/held"])),
                "bound" => ("spec", "nodeName", json!("node")),
                "gated" => ("spec", "schedulingGates", json!([{"name": RESERVE_FIRST}, {"name": "other"}])),
                "asking" => ("spec", "containers", json!([{"resources": {"requests": amounts, "limits": amounts}}])),
                "networked" => ("status", "conditions", json!([{"type": "berth.dev/Allocated", "status": "True"}])),
                "refused" => ("status", "conditions", json!([{"type": "berth.dev/Allocated", "status": "False"}])),
                "addressed" => ("status", "podIP", json!("10.0.0.1")),
                "done" => ("status", "phase", json!("Succeeded")),
                _ => panic!("no trait {word}"),
            };
            pod[part][field] = value;
        }
        pod
    }

    #[test]
    fn only_pods_that_depend_on_berth_are_touched() {
        for (traits, wanted) in [
            ("owned bound addressed", None),
            ("owned bound asking refused", None),
            ("owned bound networked done", None),
            ("owned bound networked", Some(Fate::Replace)),
            ("owned bound refused addressed", Some(Fate::Replace)),
            ("owned bound networked deleted", Some(Fate::Leaving)),
            ("owned mirror bound networked", Some(Fate::Stranded)),
            ("bound networked", Some(Fate::Stranded)),
            ("owned asking", Some(Fate::Replace)),
            ("asking gated", Some(Fate::Recreate)),
            ("asking held", Some(Fate::Stranded)),
            ("asking deleted", None),
            ("owned gated", Some(Fate::Ungate)),
        ] {
            assert_eq!(fate(&pod(traits), &Served::new()), wanted, "{traits}");
        }
        for (range, wanted) in [("10.0.0.0/24", Some(Fate::Replace)), ("10.0.1.0/24", None)] {
            let served = [("node".into(), vec![range.parse().unwrap()])].into();
            assert_eq!(fate(&pod("owned bound addressed"), &served), wanted, "{range}");
        }
    }

    #[test]
    fn a_copy_keeps_all_but_berths_request_and_gates() {
        let copy = copy_without_berth(&pod("asking gated"));
        assert_eq!((fate(&copy, &Served::new()), dependence(&copy["spec"])), (None, None));
        assert_eq!(copy["spec"]["schedulingGates"], json!([{"name": "other"}]));
        assert_eq!(
            copy["spec"]["containers"][0]["resources"],
            json!({"requests": {"cpu": "1"}, "limits": {"cpu": "1"}})
        );
    }
}
