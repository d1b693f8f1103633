//! The taint on full nodes. The test stands in for the agent, the kubelet and the scheduler.

use berth_tests::cluster::{ControlPlane, Rig, manifest, node_path, pod_on};
use serde_json::{Value, json};

use crate::support::*;

const FULL: &str = "berth.dev/full";
const BINDING: &str =
    "/apis/admissionregistration.k8s.io/v1beta1/mutatingadmissionpolicybindings/berth-address-request";

fn taints(node: &Value) -> Vec<&Value> {
    node["spec"]["taints"].as_array().into_iter().flatten().collect()
}

fn is_tainted(node: &Value) -> bool {
    taints(node).iter().any(|taint| taint["key"] == FULL && taint["effect"] == "NoSchedule")
}

#[track_caller]
fn wait_taint(api: &ControlPlane, node: &str, is_wanted: bool) -> Value {
    api.wait(&format!("the taint to be {is_wanted}"), &node_path(node), |node| is_tainted(node) == is_wanted)
}

fn advertise(api: &ControlPlane, node: &str, capacity: &str) {
    api.merge(&format!("{}/status", node_path(node)), &json!({"status": {"capacity": {"berth.dev/ip": capacity}}}));
}

fn bind(api: &ControlPlane, name: &str, node: &str, edit: impl Fn(&mut Value)) -> String {
    let mut pod = pod_on(name, node);
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    edit(&mut pod);
    api.create_pod(&pod)
}

/// One scenario, since the policy concerns every node.
pub fn a_full_node_is_tainted_until_it_has_room_or_the_policy_arrives(api: &ControlPlane) {
    let foreign = json!({"key": "example.com/own", "value": "x", "effect": "NoExecute"});
    let spec = json!({"podCIDRs": ["10.50.0.0/30", "fd00:50::/64"], "taints": [foreign]});
    let before = api.create("/api/v1/nodes", &json!({"metadata": {"name": "small"}, "spec": spec}));
    advertise(api, "small", "2");
    let first = bind(api, "small1", "small", |_| {});
    advertise(api, "small", "1");
    bind(api, "on-host", "small", |pod| pod["spec"]["hostNetwork"] = true.into());
    bind(api, "claiming", "small", |pod| pod["metadata"]["annotations"] = json!({"berth.dev/claim": "absent"}));

    // A later change of another Node shows that the controller has seen this one.
    node(api, "exhausted", json!({}));
    let condition = json!({"type": "berth.dev/Allocated", "status": "False", "reason": "BlockFull"});
    let status = json!({"capacity": {"berth.dev/ip": "1000"}, "conditions": [condition]});
    api.merge(&format!("{}/status", node_path("exhausted")), &json!({"status": status}));
    wait_taint(api, "exhausted", true);
    assert!(!is_tainted(&api.get(&node_path("small"))), "one of its two addresses is free");

    // Its agent has said nothing yet.
    bind(api, "small2", "small", |_| {});
    wait_taint(api, "small", true);

    api.merge(&format!("{first}/status"), &json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(taints(&wait_taint(api, "small", false)), taints(&before));
    api.wait_warning("NodeFull", |event| event["reason"] == "NodeFull" && event["involvedObject"]["name"] == "small");

    api.apply_file(&manifest("scheduling.yaml"));
    wait_taint(api, "exhausted", false);
    api.delete(BINDING);
    wait_taint(api, "exhausted", true);
}

pub fn a_controller_that_may_not_taint_removes_the_taints(Rig { api, controller, .. }: &mut Rig) {
    *controller = None;
    assert!(is_tainted(&api.get(&node_path("exhausted"))));
    let _controller = api.controller_with("--leader-elect=false --taint-full-nodes=false");
    wait_taint(api, "exhausted", false);
}
