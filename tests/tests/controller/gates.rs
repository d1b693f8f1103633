//! The scheduling gate. The API server itself refuses any change that a gated pod may not have.

use berth_tests::cluster::{ControlPlane, claim_path, node_path};
use serde_json::{Value, json};

use crate::support::*;

const GATE: &str = "berth.dev/reserve-first";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const CLAIM: &str = "berth.dev/claim";
const CLASS: &str = "berth.dev/class";

fn gated(name: &str, annotation: &str, value: &str) -> Value {
    let mut pod = pod(name, annotation, value);
    pod["spec"]["nodeSelector"].take();
    pod["spec"]["schedulingGates"] = json!([{"name": GATE}]);
    pod
}

fn has_gate(pod: &Value) -> bool {
    pod["spec"]["schedulingGates"].as_array().into_iter().flatten().any(|gate| gate["name"] == GATE)
}

/// Waits until the gate has gone, and returns the pod's required terms.
#[track_caller]
fn released(api: &ControlPlane, path: &str) -> Value {
    let pod = api.wait("the gate to go", path, |pod| !has_gate(pod));
    assert!(pod["metadata"]["annotations"]["berth.dev/waiting-for"].is_null());
    pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"].clone()
}

#[track_caller]
fn waits(api: &ControlPlane, path: &str, words: &str) {
    let uid = api.get(path)["metadata"]["uid"].clone();
    api.wait_warning(&format!("an Event with {words:?}"), |event| {
        event["involvedObject"]["uid"] == uid
            && event["reason"] == "WaitingForAddress"
            && text(&event["message"]).contains(words)
    });
    assert!(has_gate(&api.get(path)));
}

fn is_in(key: &str, value: &str) -> Value {
    json!({"key": key, "operator": "In", "values": [value]})
}

fn only(key: &str, value: &str) -> Value {
    json!([{"matchExpressions": [is_in(key, value)]}])
}

/// A class, and for each zone a pool of one address and a node. The class's name is also the label's key.
fn zoned(api: &ControlPlane, class: &str, network: u8, zones: &[&str], mut settings: Value) {
    settings["ipFamily"] = "IPv4".into();
    api.add_object("ipclasses", "IPClass", class, &settings);
    for (at, zone) in zones.iter().enumerate() {
        let name = format!("{class}-{zone}");
        node(api, &name, json!({class: zone}));
        pool(
            api,
            &name,
            json!({"cidr": format!("10.{network}.0.{at}"), "classNames": [class], "scope": {class: zone}}),
        );
        says(api, &path("ippools", &name), "Ready", "Available", &[]);
    }
}

pub fn a_pod_waits_for_its_claim_and_each_of_its_terms_is_then_narrowed(api: &ControlPlane) {
    zoned(api, "hall", 60, &["a", "b"], json!({}));
    let mut pod = gated("narrowed", CLAIM, "narrowed");
    pod["spec"]["schedulingGates"] =
        json!([{"name": "example.com/before"}, {"name": GATE}, {"name": "example.com/after"}]);
    let (by_label, by_name) = (json!({"key": "disk", "operator": "Exists"}), is_in("metadata.name", "hall-b"));
    let preferred = json!([{"weight": 1, "preference": {"matchExpressions": [by_label]}}]);
    pod["spec"]["affinity"]["nodeAffinity"] = json!({
        REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [by_label]}, {"matchFields": [by_name]}, {}]},
        "preferredDuringSchedulingIgnoredDuringExecution": preferred,
    });
    let pod = api.create_pod(&pod);
    waits(api, &pod, "there is no IPClaim named narrowed");

    claim(api, "narrowed", json!({"className": "hall", "scope": {"hall": "b"}}));
    let hall = is_in("hall", "b");
    let expected =
        json!([{"matchExpressions": [by_label, hall]}, {"matchExpressions": [hall], "matchFields": [by_name]}, {}]);
    assert_eq!(released(api, &pod), expected);
    let spec = &api.get(&pod)["spec"];
    assert_eq!(spec["schedulingGates"], json!([{"name": "example.com/before"}, {"name": "example.com/after"}]));
    assert_eq!(spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"], preferred);
}

pub fn a_pod_that_uses_no_claim_loses_the_gate_and_nothing_else(api: &ControlPlane) {
    api.add_class("anywhere", "10.61.0.0/30", json!({}));
    let mut on_host = gated("gated-on-host", CLAIM, "absent");
    on_host["spec"]["hostNetwork"] = true.into();
    for pod in [gated("plain", "example.com/note", ""), on_host, gated("anywhere", CLASS, "anywhere")] {
        assert_eq!(released(api, &api.create_pod(&pod)), Value::Null);
    }
}

pub fn a_pod_with_no_node_gets_a_zone_that_suits_it_and_has_room(api: &ControlPlane) {
    zoned(api, "zone", 62, &["a", "b", "c", "d"], json!({}));
    api.patch(&node_path("zone-a"), &json!({"spec": {"taints": [{"key": "example.com/gpu", "effect": "NoSchedule"}]}}));
    // A pod that needs this later Node shows that the controller has seen the taint.
    node(api, "zone-d2", json!({"zone": "d", "example.com/fast": "yes"}));
    let mut picky = gated("picky", CLASS, "zone");
    picky["spec"]["nodeSelector"] = json!({"example.com/fast": "yes"});
    assert_eq!(released(api, &api.create_pod(&picky)), only("zone", "d"));

    let pods = ["zoned1", "zoned2"].map(|name| api.create_pod(&gated(name, CLASS, "zone")));
    let zones = pods.each_ref().map(|pod| released(api, pod));
    assert!(["b", "c"].iter().all(|zone| zones.contains(&only("zone", zone))), "{zones:?}");

    let late = api.create_pod(&gated("zoned3", CLASS, "zone"));
    waits(api, &late, "no free IPv4 address");
    api.delete(&pods[0]);
    assert_eq!(released(api, &late), zones[0]);

    let mut tolerant = gated("tolerant", CLASS, "zone");
    tolerant["spec"]["tolerations"] = json!([{"key": "example.com/gpu", "operator": "Exists"}]);
    assert_eq!(released(api, &api.create_pod(&tolerant)), only("zone", "a"));
}

pub fn a_pods_claims_and_its_ipam_claim_end_up_in_one_zone(api: &ControlPlane) {
    zoned(api, "wing", 63, &["a", "b", "c"], json!({"networks": ["winged"]}));
    api.add_class("wing-range", "10.63.1.0/24", json!({"prefixLength": 28}));
    let carved = json!({"ipFamily": "IPv4", "parentClassName": "wing-range", "poolPer": ["wing"]});
    api.add_object("ipclasses", "IPClass", "wing-local", &carved);
    api.add_claim("wing-a-taken", &json!({"className": "wing", "scope": {"wing": "a"}}));
    api.add_claim("wing-b-taken", &json!({"className": "wing", "scope": {"wing": "b"}}));
    for name in ["wing-c-1", "wing-c-2"] {
        api.add_claim(name, &json!({"className": "wing-local", "scope": {"wing": "c"}}));
    }

    // Only the busiest wing has room for all three.
    claim(api, "wingless", json!({"className": "wing-local"}));
    let mut pod = gated("winged", "k8s.ovn.org/primary-udn-ipamclaim", "winged");
    pod["metadata"]["annotations"][CLAIM] = "wingless".into();
    pod["metadata"]["annotations"][CLASS] = "wing-local".into();
    let pod = api.create_pod(&pod);
    waits(api, &pod, "there is no IPAMClaim named winged");
    let spec = json!({"network": "winged", "interface": ""});
    api.wait("the CRD", IPAM, Value::is_object);
    api.create(IPAM, &json!({"apiVersion": "k8s.cni.cncf.io/v1alpha1", "kind": "IPAMClaim", "metadata": {"name": "winged"}, "spec": spec}));
    assert_eq!(released(api, &pod), only("wing", "c"));
    for name in ["wingless", "winged.ipam-ipv4"] {
        assert_eq!(api.get(&claim_path(name))["status"]["nodeSelector"], json!({"wing": "c"}));
    }
}

pub fn a_pod_that_no_node_could_carry_is_told_why(api: &ControlPlane) {
    zoned(api, "aisle", 64, &["a", "b", "c"], json!({}));
    for aisle in ["a", "b"] {
        api.add_claim(&format!("aisle-{aisle}"), &json!({"className": "aisle", "scope": {"aisle": aisle}}));
    }
    let torn = api.create_pod(&gated("torn", CLAIM, "aisle-a, aisle-b"));
    waits(api, &torn, "needs aisle=b, but another of its claims needs aisle=a");
    let misspelt = api.create_pod(&gated("misspelt", CLAIM, "Aisle-a"));
    waits(api, &misspelt, "not an object's name");
    api.merge(&misspelt, &json!({"metadata": {"annotations": {CLAIM: "aisle-a"}}}));
    assert_eq!(released(api, &misspelt), only("aisle", "a"));

    let mut homeless = gated("homeless", CLASS, "aisle");
    homeless["spec"]["nodeSelector"] = json!({"example.com/size": "huge"});
    let homeless = api.create_pod(&homeless);
    waits(api, &homeless, "no node suits");
    node(api, "huge", json!({"example.com/size": "huge", "aisle": "c"}));
    assert_eq!(released(api, &homeless), only("aisle", "c"));
}
