//! Runtimes and callers other than containerd with its defaults.

use berth_tests::chaos::{assert_connected, wait_exactly};
use berth_tests::lab::{Family, Node, Pod, reach, released};
use serde_json::json;

/// Starts the agent where, as in its container, the runtime's namespaces have no paths.
const BLIND: [&str; 6] = ["unshare", "--mount", "sh", "-c", "mount -t tmpfs none /run/netns && exec \"$@\"", "sh"];

#[test]
fn a_namespace_needs_no_path_that_the_agent_can_see() {
    let node = Node::new();
    let mut agent = node.agent().through(&BLIND).start();
    let pod = node.add_pod();
    agent.restart();
    node.cni("CHECK", &pod).run().ok();
    assert_connected(&node, &pod);

    pod.ip_batch("link set eth0 down");
    let answer = crate::ask(&node, &format!("explain default/{} 203.0.113.1", pod.name));
    assert!(answer["summary"].to_string().contains("eth0 is down inside"), "{answer:#}");
    node.del_pod(&pod);
    wait_exactly(&node, &agent, []);
}

#[test]
fn the_plugin_and_the_agent_may_be_a_release_apart() {
    let node = Node::new();
    let agent = node.agent().program(released("berth")).start();
    let first = node.add_pod();
    drop(agent);
    let agent = node.agent().start();
    let second = node.add_pod_with(|call| call.program(released("berth-cni")));
    [&first, &second].into_iter().for_each(|pod| assert_connected(&node, pod));
    node.cni_alone("GC").set("cni.dev/valid-attachments", json!([])).run().ok();
    wait_exactly(&node, &agent, []);
}

#[test]
fn gc_sees_its_own_network_alone_even_after_the_store_is_lost() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let networks = ["a", "berth", "a-network-whose-name-is-long", "a-network-whose-name-is-longer"];
    let mut pods = Vec::from(networks.map(|name| node.add_pod_with(|call| call.set("name", name))));
    for name in networks {
        node.cni_alone("GC").set("name", name).set("cni.dev/valid-attachments", json!([])).run().ok();
        pods.remove(0);
        wait_exactly(&node, &agent, &pods);
        agent.terminate();
        std::fs::remove_dir_all(node.state_dir()).unwrap();
        agent.restart();
    }
}

#[test]
fn a_pod_on_two_networks_answers_on_both() {
    let node = Node::new();
    let _agent = node.agent().start();
    let first = node.add_pod();
    first.set_sysctl("ipv4/conf/all/rp_filter", "1");
    let mut second = Pod { ifname: "net1".into(), ..first.clone() };
    second.result = node.cni("ADD", &second).set("name", "storage").run().ok();
    assert_eq!(second.result["routes"], json!([]));
    for family in Family::BOTH {
        reach(&node.outside, &second, second.ip(family));
        assert_eq!(reach(&first, &node.outside, family.exempt()), first.ip(family));
    }
}
