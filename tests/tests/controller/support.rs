//! Short ways to make objects and to wait for what the controller says of them.

use berth_tests::cluster::{Api, ControlPlane, claim_path, pod_on};
use berth_tests::lab::{Run, condition};
use serde_json::{Value, json};

pub const IPAM: &str = "/apis/k8s.cni.cncf.io/v1alpha1/namespaces/default/ipamclaims";
pub const GROUP: &str = "/apis/berth.dev/v1alpha1";

pub fn path(collection: &str, name: &str) -> String {
    format!("{GROUP}/{collection}/{name}")
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[track_caller]
pub fn claim(api: &Api, name: &str, spec: Value) {
    api.add_object("namespaces/default/ipclaims", "IPClaim", name, &spec);
}

#[track_caller]
pub fn pool(api: &Api, name: &str, spec: Value) {
    api.add_object("ippools", "IPPool", name, &spec);
}

/// Waits until the claim is bound, and returns its address.
#[track_caller]
pub fn address(api: &Api, name: &str) -> String {
    let is_bound = |claim: &Value| condition(&claim["status"], "Allocated").0 == "True";
    text(&api.wait("the claim to bind", &claim_path(name), is_bound)["status"]["address"]).into()
}

/// Creates a claim of `class` and waits for its address.
#[track_caller]
pub fn bound(api: &Api, name: &str, class: &str) -> String {
    claim(api, name, json!({"className": class}));
    address(api, name)
}

/// Waits until the object's condition has this reason, and a message with all of `words`.
#[track_caller]
pub fn says(api: &Api, path: &str, kind: &str, reason: &str, words: &[&str]) -> Value {
    api.wait(&format!("{reason} with {words:?}"), path, |object| {
        object["status"]["conditions"].as_array().into_iter().flatten().any(|it| {
            it["type"] == kind && it["reason"] == reason && words.iter().all(|word| text(&it["message"]).contains(word))
        })
    })
}

#[track_caller]
pub fn refused(api: &Api, name: &str, reason: &str, words: &[&str]) {
    assert!(says(api, &claim_path(name), "Allocated", reason, words)["status"]["address"].is_null());
}

#[track_caller]
pub fn gone(api: &Api, path: &str) {
    api.wait("the object to go", path, Value::is_null);
}

/// Asks for the deletion, and does not wait.
#[track_caller]
pub fn start_deleting(api: &Api, path: &str) {
    assert!(matches!(api.request("DELETE", path, "", &Value::Null), Ok((200 | 202, _))));
}

/// A pod that no kubelet runs, so it goes as soon as it is deleted.
pub fn pod(name: &str, annotation: &str, value: &str) -> Value {
    let mut pod = pod_on(name, "none");
    pod["metadata"]["annotations"] = json!({annotation: value});
    pod["spec"]["terminationGracePeriodSeconds"] = 0.into();
    pod
}

/// Does what a node's agent does for the pod `holder`.
#[track_caller]
pub fn hold(api: &Api, claim: &str, node: &Value) {
    let holder = json!({
        "nodeName": node["metadata"]["name"], "nodeUID": node["metadata"]["uid"],
        "containerID": "c1", "ifname": "eth0", "podName": "holder", "podUID": "1",
    });
    api.merge(&format!("{}/status", claim_path(claim)), &json!({"status": {"holder": holder}}));
}

#[track_caller]
pub fn node(api: &Api, name: &str, labels: Value) -> Value {
    api.create("/api/v1/nodes", &json!({"metadata": {"name": name, "labels": labels}}))
}

/// The address and state of each allocation that `berth inventory` lists with these filters.
#[track_caller]
pub fn inventory(api: &ControlPlane, filters: &str) -> Vec<String> {
    let entries: Vec<Value> = serde_json::from_str(&api.berth(&format!("inventory -o json {filters}")).run()).unwrap();
    entries.iter().map(|entry| format!("{} {}", text(&entry["address"]), text(&entry["state"]))).collect()
}

pub fn mirror_path(address: &str) -> String {
    format!("/apis/networking.k8s.io/v1/ipaddresses/{address}")
}
