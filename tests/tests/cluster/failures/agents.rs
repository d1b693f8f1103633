//! Agents that are replaced, crash, or lose the API server.

use std::net::TcpListener;

use berth_tests::cluster::{Cluster, items, node_path, pod_on, pod_path};
use berth_tests::lab::{Run, http, wait_for, wait_some};
use serde_json::Value;

use super::{agent_pod, findings, wait_named, wait_no_fault};

const TAINT: &str = "berth.dev/agent-down";

fn warnings(cluster: &Cluster) -> Vec<Value> {
    let events = cluster.get("/api/v1/events?fieldSelector=type=Warning");
    let is_berths = |it: &&Value| format!("{} {}", it["reportingComponent"], it["source"]).contains("berth");
    items(&events).iter().filter(is_berths).cloned().collect()
}

pub fn a_rolling_update_and_a_drained_node_raise_nothing(cluster: &Cluster) {
    cluster.run_pod(&pod_on("drained", "node2"));
    cluster.kubectl("-n kube-system rollout restart daemonset/berth").run();
    cluster.wait_rollout("berth");
    assert_eq!(findings(cluster, ""), [Value::Null; 0]);

    cluster.kubectl("drain node2 --ignore-daemonsets --force").run();
    cluster.kubectl("-n kube-system rollout status deployment/berth-controller --timeout=180s").run();
    assert_eq!(findings(cluster, ""), [Value::Null; 0]);
    cluster.kubectl("uncordon node2").run();

    assert_eq!(warnings(cluster), [Value::Null; 0]);
    let requests = cluster.control_plane.controller_requests();
    assert!(
        !requests.is_empty() && !requests.iter().any(|it| it.resource == "nodes" && it.is_write()),
        "a Node was tainted"
    );
}

pub fn a_node_whose_agent_crashes_gets_no_new_pods(cluster: &Cluster) {
    let replace_agent = || {
        let name = agent_pod(cluster, "node2")["metadata"]["name"].take();
        cluster.kubectl(&format!("-n kube-system delete pod --wait=false {}", name.as_str().unwrap())).run();
    };
    let is_tainted = || cluster.get(&node_path("node2"))["spec"]["taints"].to_string().contains(TAINT);
    replace_agent();
    let port = wait_some("the agent's port", || cluster.workers[1].enter(|| TcpListener::bind("127.0.0.1:9742")).ok());
    wait_for("the taint", is_tainted);
    cluster.wait_warning("word of it", |event| event["reason"] == "AgentDown");

    let mut free = pod_on("free", "");
    free["spec"]["nodeSelector"] = Value::Null;
    let free = cluster.run_pod(&free);
    assert_eq!(cluster.get(&free.api_path())["spec"]["nodeName"], "node1");
    cluster.create_pod(&pod_on("tied", "node2"));
    wait_named(cluster, "--pod default/tied", "it is not scheduled to a node yet", "bring back the agents");
    wait_named(cluster, "--pod default/tied", "the agent on node2 is not running", "logs --previous");

    // The step before a rollback takes the taint back, since the previous controller would not.
    cluster.kubectl("cordon node2").run();
    for (change, is_wanted) in [("=true", false), ("-", true)] {
        cluster
            .kubectl(&format!("-n kube-system set env deployment/berth-controller BERTH_PREPARE_ROLLBACK{change}"))
            .run();
        cluster.wait("the taint to follow", &node_path("node2"), |_| is_tainted() == is_wanted);
    }
    cluster.kubectl("uncordon node2").run();

    drop(port);
    // The kubelet's back-off would add a minute.
    replace_agent();
    cluster.wait("the pod to run", &pod_path("tied"), |pod| pod["status"]["phase"] == "Running");
    assert!(!is_tainted());
    wait_no_fault(cluster);
}

pub fn an_api_connection_that_dies_in_silence_is_shown_and_renewed(cluster: &Cluster) {
    let worker = &cluster.workers[0];
    let status = || worker.wait_status("an answer", |_| true);
    worker.nft("table inet cut { chain out { type filter hook output priority 0; tcp dport 6443 drop; }; }");
    wait_for("the agent to notice", || status().condition("APIConnected") == ("False", "Disconnected"));
    assert_eq!(status()["verdict"]["summary"], "Not APIConnected");
    assert_eq!(http(&worker.netns, 9742, "GET", "/readyz", None).unwrap().0, 200);

    let version = cluster.set_masquerade_config("nonMasqueradeCIDRs: [10.98.0.0/16]");
    worker.nft("delete table inet cut");
    wait_for("the agent to catch up", || {
        let status = status();
        status.condition("APIConnected").0 == "True" && status["policy"].to_string().contains(&version)
    });
}
