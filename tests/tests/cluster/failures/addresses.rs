//! Pods that cannot get their addresses, or lose them.

use berth_tests::cluster::{Cluster, claim_path, claiming, pod_on, pod_path};
use berth_tests::lab::Run;
use serde_json::{Value, json};

use super::{findings, wait_named, wait_no_fault};
use crate::workstation::Workstation;

fn annotated(name: &str, key: &str, value: &str) -> Value {
    let mut pod = pod_on(name, "node2");
    pod["metadata"]["annotations"][key] = value.into();
    pod
}

pub fn the_doctor_says_why_a_pod_is_stuck(cluster: &Cluster) {
    cluster.add_class("single", "10.244.200.1/32", json!({}));
    cluster.add_claim("taken", &json!({"className": "single"}));
    cluster.run_pod(&claiming(pod_on("holder", "node1"), "taken"));
    assert!(findings(cluster, "--pod default/holder").iter().all(|it| it["check"] != "pod"));
    let cases = [
        ("rival", "berth.dev/claim", "taken", "is held by the pod holder on the node node1", "delete holder"),
        ("unnamed", "berth.dev/claim", "takn", "no IPClaim takn in its namespace; did you mean taken?", "correct"),
        (
            "classless",
            "berth.dev/class",
            "singel",
            "no IPClass singel; did you mean single?",
            "correct berth.dev/class",
        ),
        (
            "misspelt",
            "berth.dev/clas",
            "single",
            "does not know the annotation berth.dev/clas",
            "write berth.dev/class",
        ),
        ("starved", "berth.dev/class", "single", "has no address (PoolExhausted", "the pod then starts"),
    ];
    for (name, key, value, ..) in cases {
        cluster.create_pod(&annotated(name, key, value));
    }
    for (name, _, _, cause, cure) in cases {
        assert_eq!(wait_named(cluster, &format!("--pod default/{name}"), cause, cure)["severity"], "fault");
    }
    cluster.kubectl("delete pod").args(cases.map(|(name, ..)| name)).run();
}

pub fn one_command_moves_claims_off_a_draining_pool(cluster: &Cluster) {
    let station = Workstation::new(cluster);
    let address = |claim: &str| cluster.get(&claim_path(claim))["status"]["address"].as_str().unwrap().to_owned();
    cluster.add_class("moving", "10.244.201.0/28", json!({"reclaimPolicy": "Retain"}));
    ["idle", "left"].into_iter().for_each(|name| _ = cluster.add_claim(name, &json!({"className": "moving"})));
    cluster.delete(&claim_path("left"));
    let template = annotated("db", "berth.dev/class", "moving");
    let spec = json!({"selector": {"matchLabels": {"name": "db"}}, "template": template});
    cluster.create("/apis/apps/v1/namespaces/default/statefulsets", &json!({"metadata": {"name": "db"}, "spec": spec}));
    cluster.wait("the pod to run", &pod_path("db-0"), |pod| pod["status"]["phase"] == "Running");
    let before = address("db-0.moving");

    let plan = station.plugin("move-claims --pool moving --dry-run").attempt(b"");
    assert!(format!("{plan:?}").contains("no other pool of the class moving has room"), "{plan:?}");
    cluster.add_object("ippools", "IPPool", "newer", &json!({"cidr": "10.244.202.0/28", "classNames": ["moving"]}));
    cluster.wait("the pool", "/apis/berth.dev/v1alpha1/ippools/newer", |pool| pool.to_string().contains("Available"));
    assert!(station.failure("move-claims --pool moving").contains("--yes"));
    assert_eq!(address("db-0.moving"), before);

    station.plugin("move-claims --pool moving --yes").run();
    assert!(["idle", "db-0.moving"].iter().all(|claim| address(claim).starts_with("10.244.202.")));
    assert!(cluster.get(&claim_path("idle"))["spec"]["reclaimPolicy"].is_null(), "the claim is as its author wrote it");
    cluster.wait("the new address", &pod_path("db-0"), |pod| pod["status"]["podIP"] == *address("db-0.moving"));
    // A pool goes only once it is empty.
    cluster.delete("/apis/berth.dev/v1alpha1/ippools/moving");
}

pub fn a_pool_that_kube_proxy_misses_is_named(cluster: &Cluster) {
    let config = json!({"config.conf": "kind: KubeProxyConfiguration\nclusterCIDR: 10.244.0.0/16,fd00:244::/32\n"});
    cluster.create(
        "/api/v1/namespaces/kube-system/configmaps",
        &json!({"metadata": {"name": "kube-proxy"}, "data": config}),
    );
    cluster.add_class("beyond", "10.205.0.0/24", json!({}));
    wait_named(cluster, "--node node1", "does not cover the pool beyond (10.205.0.0/24), so", "--detect-local-mode");
    cluster.delete("/apis/berth.dev/v1alpha1/ippools/beyond");
}

pub fn a_release_under_a_running_pod_warns_and_the_doctor_names_the_pod(cluster: &Cluster) {
    cluster.add_class("released", "10.244.203.0/28", json!({}));
    cluster.add_claim("released", &json!({"className": "released"}));
    let pod = cluster.run_pod(&claiming(pod_on("cut", "node1"), "released"));
    let output = Workstation::new(cluster).plugin("release default/released").attempt(b"");
    assert!(
        output.status.success()
            && format!("{output:?}").contains("the node node1 is Ready, so default/cut may still run"),
        "{output:?}"
    );
    wait_named(cluster, "", "default/cut", "delete");
    wait_named(cluster, "--pod default/cut", "it was cut off", "delete it");
    cluster.delete(&pod.api_path());
    wait_no_fault(cluster);
}
