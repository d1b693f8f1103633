//! The annotation `network-status`, which berth shares with Multus and other networks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use berth_tests::cluster::Rig;
use berth_tests::cluster::pod_path;
use berth_tests::lab::{Call, Pod};
use serde_json::{Value, json};

use crate::{wait_carried, wait_unheld};

const ANNOTATION: &str = "k8s.v1.cni.cncf.io/network-status";
const MAX_WRITES: usize = 200;

fn text(object: &Value) -> &str {
    object["metadata"]["annotations"][ANNOTATION].as_str().unwrap_or_default()
}

fn entries(object: &Value) -> Vec<Value> {
    serde_json::from_str(text(object)).unwrap_or_default()
}

/// Runs a sandbox until berth has reported it. Returns its MAC and the Pod object.
fn run_sandbox(Rig { api, nodes: [one, _], .. }: &Rig<2>, pod: &Pod, add: &Call, claim: &str) -> (Value, Value) {
    add.run_until_decided().ok();
    wait_carried(api, claim, &pod.name);
    let outcome = (pod.json("ip -j link show eth0")[0]["address"].clone(), api.get(&pod_path(&pod.name)));
    one.node.del_pod(pod);
    wait_unheld(api, claim);
    outcome
}

pub fn berths_entry_joins_the_others(rig @ Rig { api, nodes: [one, _], .. }: &Rig<2>) {
    let address = api.add_claim("shared", &json!({"className": "four"})).addr();
    let (pod, add) = rig.prepare(one, "shared");
    let after = |before: &str| {
        api.merge(&pod_path(&pod.name), &json!({"metadata": {"annotations": {ANNOTATION: before}}}));
        run_sandbox(rig, &pod, &add, "shared")
    };
    let (mac, object) = after("not a list");
    let own = json!({"name": "berth", "interface": "eth0", "ips": [address], "mac": mac, "default": true});
    assert_eq!(json!(entries(&object)), json!([own]));

    let with = |changes: Value| {
        let mut entry = own.clone();
        entry.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        entry
    };
    let storage = json!({"name": "default/storage", "interface": "net1", "ips": ["198.51.100.7"], "dns": {}});
    let primary = json!({"name": "other", "interface": "net2", "default": true});
    let old_mac = "02:00:00:00:00:07";
    let stale = with(json!({"name": "pods", "ips": ["10.200.9.9"], "mac": old_mac, "dns": {}}));
    for (before, wanted) in [
        (json!([storage]), json!([storage, own])),
        (json!([with(json!({"mac": old_mac})), storage]), json!([own, storage])),
        (json!([stale, storage]), json!([with(json!({"name": "pods", "dns": {}})), storage])),
        (json!([primary]), json!([primary, with(json!({"default": false}))])),
    ] {
        assert_eq!(json!(entries(&after(&before.to_string()).1)), wanted, "from {before}");
    }
    // Multus's entry has the MAC that the tuning plugin set. Any write by berth would lose the indentation.
    for right in [json!([with(json!({"mac": old_mac, "dns": {}})), storage]), json!([storage, own])] {
        assert_eq!(text(&after(&format!("{right:#}")).1), format!("{right:#}"));
    }
}

pub fn no_entry_of_a_concurrent_writer_is_lost(rig @ Rig { api, nodes: [one, _], .. }: &Rig<2>) {
    api.add_claim("contended", &json!({"className": "four"}));
    let (pod, add) = rig.prepare(one, "contended");
    let (path, has_ended) = (pod_path(&pod.name), AtomicBool::new(false));
    let append = |number: usize| {
        let object = api.get(&path);
        let mut list = entries(&object);
        list.push(json!({"name": "other", "interface": format!("net{number}")}));
        let (version, annotations) =
            (&object["metadata"]["resourceVersion"], json!({ANNOTATION: json!(list).to_string()}));
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": annotations}});
        api.request("PATCH", &path, "merge-patch+json", &patch).unwrap().0 == 200
    };
    let appended = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let numbers = (0..MAX_WRITES).take_while(|_| !has_ended.load(Ordering::Relaxed));
            numbers.filter(|number| append(*number)).count()
        });
        run_sandbox(rig, &pod, &add, "contended");
        has_ended.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });
    let list = entries(&api.get(&path));
    let count = |name: &str| list.iter().filter(|entry| entry["name"] == name).count();
    assert_eq!((count("berth"), count("other")), (1, appended));
}
