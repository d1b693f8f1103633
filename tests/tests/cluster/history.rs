//! `kubectl berth history`, with real pods and the agents in their own containers.

use berth_tests::cluster::{ClusterWithPods, pod_on, pod_path};
use berth_tests::lab::{Connection, Echo, Family, Protocol, Run, unix_time};
use serde_json::{Value, json};

use crate::workstation::Workstation;

const ADDRESS: &str = "10.244.2.9";

/// Needs agents that run with `--flow-log translated`.
pub fn three_pods_and_a_masqueraded_port_are_found_across_an_upgrade(
    ClusterWithPods { pods, cluster }: &ClusterWithPods,
) {
    let (station, server) = (Workstation::new(cluster), Echo::start(cluster.outside(), Family::V4.masqueraded()));
    let owner = cluster.create("/api/v1/namespaces/default/configmaps", &json!({"metadata": {"name": "owner"}}));
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"], "controller": true});
    let uses = ["first", "second", "third"].map(|name| {
        let mut object = pod_on(name, "node2");
        object["metadata"]["annotations"] = json!({"berth.dev/ips": ADDRESS});
        object["metadata"]["ownerReferences"] = json!([owner]);
        let pod = cluster.run_pod(&object);
        let connection = Connection::open(&pod, Protocol::Tcp, server.address).unwrap();
        let (uid, time) = (cluster.get(&pod.api_path())["metadata"]["uid"].clone(), unix_time());
        if name == "second" {
            cluster.kubectl("-n kube-system rollout restart daemonset/berth").run();
            cluster.wait_rollout("berth");
        }
        if name != "third" {
            cluster.delete(&pod.api_path());
        }
        (json!([[format!("default/{name}"), uid, "ConfigMap/owner", "node2"]]), time, connection.source)
    });

    let who = |arguments: String| -> Value {
        let found = station.json(&format!("history {arguments}"));
        found.as_array().unwrap().iter().map(|it| json!([it["pod"], it["uid"], it["owner"], it["node"]])).collect()
    };
    for (pod, time, seen_as) in &uses {
        assert_eq!(who(format!("{ADDRESS} --at {time}")), *pod);
        assert_eq!(who(format!("{seen_as} --at {time} --to {}", server.address)), *pod);
    }
    assert_eq!(who(ADDRESS.into()), Value::from_iter(uses.iter().map(|(pod, ..)| pod[0].clone())));
    assert_eq!(who(format!("{ADDRESS} --node node1")), json!([]));

    assert_eq!(station.json(&format!("inventory --address {ADDRESS}"))[0]["pod"], "default/third");
    let table = station.plugin(&format!("inventory --address {}", pods[0].ip(Family::V6))).run();
    assert!(table.contains("default/one") && table.contains("one on node1"), "{table}");
    cluster.delete(&pod_path("third"));
}
