//! berth's entry in a Pod's `network-status` annotation, which Multus and other networks write too.

use std::{collections::BTreeSet, net::IpAddr};

use berth_api::{lenient::Api, objects::Pod};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

const ANNOTATION: &str = "k8s.v1.cni.cncf.io/network-status";
/// The kubelet and Multus write a starting Pod a few times, so a conflict is no sign of trouble.
const ATTEMPTS: usize = 5;

/// Merges the list `entries` into the annotation. A Pod that has gone or been replaced needs none.
pub async fn publish(pods: &Api<Pod>, name: &str, uid: &str, entries: &Value) -> kube::Result<()> {
    for _ in 1..ATTEMPTS {
        match try_publish(pods, name, uid, entries).await {
            Err(kube::Error::Api(refusal)) if refusal.code == 409 => {}
            outcome => return outcome,
        }
    }
    try_publish(pods, name, uid, entries).await
}

async fn try_publish(pods: &Api<Pod>, name: &str, uid: &str, entries: &Value) -> kube::Result<()> {
    let metadata = pods.get_opt(name).await?.map(|pod| pod.0.metadata);
    let Some(metadata) = metadata.filter(|it| it.uid.as_deref() == Some(uid)) else { return Ok(()) };
    let present = metadata.annotations.as_ref().and_then(|all| all.get(ANNOTATION));
    let Some(text) = merged(present.map_or("", String::as_str), entries) else { return Ok(()) };
    // With the version, the API server refuses the patch if anyone has written the Pod since it was read.
    let patch = json!({"metadata": {"resourceVersion": metadata.resource_version, "annotations": {ANNOTATION: text}}});
    match pods.patch_status(name, &PatchParams::default(), &Patch::Merge(patch)).await {
        // The Pod has gone, or its annotations are at their size limit. Its sandbox carries the address all the same.
        Err(kube::Error::Api(refusal)) if [404, 422].contains(&refusal.code) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// The annotation's new text, or None if it is right already. Text that is not a list holds nothing to keep.
fn merged(present: &str, entries: &Value) -> Option<String> {
    let before: Vec<Value> = serde_json::from_str(present).unwrap_or_default();
    let mut list = before.clone();
    for own in entries.as_array().into_iter().flatten() {
        let is_same_interface = |entry: &Value| entry.is_object() && entry["interface"] == own["interface"];
        let has_default = list.iter().any(|entry| entry["default"] == true && !is_same_interface(entry));
        match list.iter_mut().find(|entry| is_same_interface(entry)) {
            // Multus saw the whole chain's result, such as a MAC that a later plugin set.
            Some(entry) if !is_berths(entry, own) && addresses(entry).is_superset(&addresses(own)) => {}
            Some(entry) => (entry["ips"], entry["mac"]) = (own["ips"].clone(), own["mac"].clone()),
            None => {
                let mut own = own.clone();
                // A pod has one default network.
                if has_default {
                    own["default"] = false.into();
                }
                list.push(own);
            }
        }
    }
    (list != before).then(|| Value::Array(list).to_string())
}

/// Whether berth wrote the entry, as for an earlier sandbox. Multus uses the same name, but always adds `dns`.
fn is_berths(entry: &Value, own: &Value) -> bool {
    entry["name"] == own["name"] && entry.as_object().into_iter().flatten().all(|(key, _)| own.get(key).is_some())
}

fn addresses(entry: &Value) -> BTreeSet<IpAddr> {
    entry["ips"].as_array().into_iter().flatten().filter_map(|address| address.as_str()?.parse().ok()).collect()
}
