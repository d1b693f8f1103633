//! Conditions and Events.

use berth_tests::cluster::{ClusterWithPods, node_path};
use berth_tests::lab::{Family, condition};
use serde_json::{Value, json};

use crate::install::{CONDITIONS, gated};

fn all_true(object: &Value) -> bool {
    CONDITIONS.iter().chain(&["Ready"]).all(|kind| condition(&object["status"], kind).0 == "True")
}

pub fn both_conditions_are_true_on_nodes_and_open_pods_readiness_gates(
    ClusterWithPods { pods, cluster }: &ClusterWithPods,
) {
    for (pod, worker) in pods.iter().zip(&cluster.workers) {
        cluster.wait("both conditions on the Node", &node_path(&worker.name), all_true);
        let object = cluster.wait("both conditions on the Pod", &pod.api_path(), all_true);
        assert_eq!(CONDITIONS.map(|kind| condition(&object["status"], kind).1), ["Stored", "InSync"]);
        assert_eq!(condition(&object["status"], "PodScheduled").0, "True", "the kubelet's conditions stay");
    }
}

pub fn a_failed_add_shows_on_the_pod_until_its_cause_has_gone(ClusterWithPods { cluster, .. }: &ClusterWithPods) {
    let worker = &cluster.workers[0];
    let address = worker.block(Family::V4).hosts().nth(4).expect("a block has a static band");
    let [holder, rival] = ["holder", "rival"].map(|name| {
        let mut pod = gated(name, &worker.name);
        pod["metadata"]["annotations"] = json!({"berth.dev/ips": address});
        pod
    });
    let holder = cluster.run_pod(&holder);
    assert_eq!(holder.ip(Family::V4), address);

    let rival = cluster.create_pod(&rival);
    let event = cluster.wait_warning("an Event on the Pod", |event| event["involvedObject"]["name"] == "rival");
    assert!(event["message"].as_str().is_some_and(|text| text.contains("default/holder")), "{event}");
    let failed = cluster.wait("the Pod to show the failure", &rival, |pod| {
        CONDITIONS.iter().all(|kind| condition(&pod["status"], kind) == ("False", "AddFailed"))
    });
    assert_eq!(event["involvedObject"]["uid"], failed["metadata"]["uid"], "kubectl describe looks for the UID");
    assert_ne!(condition(&failed["status"], "Ready").0, "True");

    cluster.delete(&holder.api_path());
    let running = cluster.wait("the Pod to get the freed address", &rival, all_true);
    assert_eq!(running["status"]["podIP"], json!(address));
    cluster.delete(&rival);
    worker.wait_status("the addresses to return", |status| status.attachments().len() == 1);
}
