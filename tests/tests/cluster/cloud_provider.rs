//! A node whose kubelet leaves its addresses to an external cloud provider. The test plays the cloud's controller.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};

use berth_tests::cluster::{CLUSTER_PATIENCE, Kubeadm, items, node_path, pod_on};
use berth_tests::lab::{Family, Netns, Node, PATIENCE, reach, wait_within};
use serde_json::{Value, json};

use crate::kubeadm::wait_ready;

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub fn berth_starts_on_a_node_that_has_no_address_yet(cluster: &Kubeadm) {
    let node = &cluster.nodes[2];
    let (path, address) = (node_path(&node.name), node.ip(Family::V4));
    cluster.join(node, &[("cloud-provider", "external")]);
    let placement = json!({"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": node.name}}}}});
    cluster.patch("/apis/apps/v1/namespaces/kube-system/deployments/berth-controller", &placement);
    for name in ["berth", "berth-controller"] {
        let selectors =
            format!("labelSelector=app.kubernetes.io/name={name}&fieldSelector=spec.nodeName={}", node.name);
        cluster.wait("the pod to run", &format!("/api/v1/namespaces/kube-system/pods?{selectors}"), |pods| {
            items(pods).iter().any(|pod| pod["status"]["phase"] == "Running")
        });
    }
    node.wait_status("the notice", |status| status["notices"].to_string().contains("until the node has an address"));
    let object = cluster.get(&path);
    assert!(object["spec"]["taints"].to_string().contains(UNINITIALIZED), "{object}");
    assert!(!object["status"]["addresses"].to_string().contains("InternalIP"), "{object}");

    let addresses = json!([{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": node.name}]);
    cluster.merge(&format!("{path}/status"), &json!({"status": {"addresses": addresses}}));
    cluster.merge(&path, &json!({"spec": {"taints": Value::Null}}));
    wait_within(CLUSTER_PATIENCE, "metrics", || scrape(&node.outside, address).filter(|text| text.contains("berth_")));
    node.wait_status("the notice to go", |status| !status["notices"].to_string().contains("metrics"));
    wait_ready(cluster, node);
    let pods = cluster.run_pods([&pod_on("late", &node.name), &pod_on("peer", &cluster.nodes[1].name)]);
    assert_eq!(reach(&pods[0], &pods[1], pods[1].ip(Family::V4)), pods[0].ip(Family::V4));
    assert_eq!(reach(&pods[0], &node.outside, Family::V4.masqueraded()), address);
}

#[test]
fn an_agent_that_only_masquerades_starts_too_and_says_why_it_serves_no_metrics() {
    let node = Node::new();
    let agent = node.agent().masquerade_only().env("BERTH_METRICS_LISTEN", "[]:9743").start();
    agent.wait_status("the notice", |status| status["notices"].to_string().contains("this agent reads no Node"));
}

fn scrape(client: &Netns, node: IpAddr) -> Option<String> {
    let (mut stream, mut text) = (client.enter(|| TcpStream::connect((node, 9743))).ok()?, String::new());
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").ok()?;
    stream.read_to_string(&mut text).ok().map(|_| text)
}
