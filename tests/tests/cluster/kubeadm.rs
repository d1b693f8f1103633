//! The README's install, on a cluster that real kubeadm has made.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::symlink;

use berth_tests::cluster::{Kubeadm, Worker, manifest, node_path, pod_on};
use berth_tests::lab::{Echo, Family, binary, condition, reach, wait_reached};
use berth_tests::scenarios;
use serde_json::json;

use crate::{cloud_provider, tutorial};

const README: &str = include_str!("../../../README.md");

scenarios! {
    the_readmes_commands_network_a_kubeadm_cluster(set_up) {
        in_turn {
            the_readmes_commands_install_berth,
            tutorial::its_commands_give_its_output after [the_readmes_commands_install_berth],
        }
        together {
            pods_are_masqueraded_and_reach_a_service after [the_readmes_commands_install_berth],
            cloud_provider::berth_starts_on_a_node_that_has_no_address_yet after [the_readmes_commands_install_berth],
        }
    }
}

fn set_up() -> Kubeadm {
    // The third node joins later, under a cloud provider.
    let cluster = Kubeadm::init::<3>();
    cluster.join(&cluster.nodes[1], &[]);
    for node in &cluster.nodes[..2] {
        cluster.wait("the node to ask for a network plugin", &node_path(&node.name), |node| {
            node["status"]["conditions"].to_string().contains("cni plugin not initialized")
        });
    }
    cluster
}

pub fn wait_ready(cluster: &Kubeadm, node: &Worker) {
    cluster
        .wait("the node to be ready", &node_path(&node.name), |node| condition(&node["status"], "Ready").0 == "True");
}

pub fn install_commands() -> &'static str {
    let (_, section) = README.split_once("## Install it\n").expect("the README has the heading");
    section.split("```").nth(1).and_then(|block| block.strip_prefix("sh\n")).expect("it has commands")
}

fn the_readmes_commands_install_berth(cluster: &Kubeadm) {
    let first = &cluster.nodes[0];
    let checkout = first.dir.join("checkout");
    fs::create_dir_all(checkout.join("target/dist")).unwrap();
    symlink(manifest(""), checkout.join("deploy")).unwrap();
    let mut shown = String::new();
    for line in install_commands().lines() {
        if line.starts_with("cargo xtask dist") {
            symlink(binary("berth-image.tar"), checkout.join("target/dist/berth-image.tar")).unwrap();
        } else if line.contains("on each node") {
            cluster.nodes.iter().for_each(|node| _ = cluster.shell(node, &checkout, line));
        } else {
            shown = cluster.shell(first, &checkout, line);
        }
        if line.contains("the nodes turn Ready") {
            cluster.nodes[..2].iter().for_each(|node| wait_ready(cluster, node));
        }
    }
    assert!(shown.contains("Healthy"), "{shown}");
}

fn pods_are_masqueraded_and_reach_a_service(cluster: &Kubeadm) {
    let mut objects = [pod_on("one", "node1"), pod_on("two", "node2")];
    objects[0]["spec"]["tolerations"] = json!([{"key": "node-role.kubernetes.io/control-plane"}]);
    let pods = cluster.run_pods(objects.each_ref());
    for (pod, node) in pods.iter().zip(&cluster.nodes) {
        assert_eq!(reach(pod, &node.outside, Family::V4.masqueraded()), node.ip(Family::V4));
    }
    let [client, backend] = &pods;
    let server = Echo::start(backend, backend.ip(Family::V4));
    let target = server.address.port();
    let port = |name: &str| json!({"name": name, "protocol": name.to_uppercase(), "port": 80, "targetPort": target});
    let spec = json!({"selector": {"name": backend.name}, "ports": [port("tcp"), port("udp")]});
    let service =
        cluster.create("/api/v1/namespaces/default/services", &json!({"metadata": {"name": "two"}, "spec": spec}));
    let address = SocketAddr::new(serde_json::from_value(service["spec"]["clusterIP"].clone()).unwrap(), 80);
    assert_eq!(wait_reached(client, address), client.ip(Family::V4));
}
