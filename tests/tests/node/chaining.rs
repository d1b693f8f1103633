//! berth among other plugins.

use std::net::SocketAddr;

use berth_tests::chaos::{assert_connected, wait_exactly};
use berth_tests::lab::{Connection, Echo, Family, Node, Pod, Protocol};
use serde_json::json;

#[test]
fn add_extends_the_previous_result() {
    let node = Node::new();
    let _agent = node.agent().start();
    let previous = json!({
        "cniVersion": "1.0.0",
        "interfaces": [{"name": "lo", "sandbox": "/elsewhere"}],
        "ips": [{"address": "127.0.0.1/8", "interface": 0}],
        "routes": [{"dst": "198.51.100.0/24"}],
        "dns": {"nameservers": ["192.0.2.53"]},
    });
    let pod = node.add_pod_with(|call| call.set("prevResult", previous.clone()));
    for list in ["interfaces", "ips", "routes"] {
        assert_eq!((&pod.result[list][0], pod.result[list].as_array().unwrap().len()), (&previous[list][0], 3));
    }
    assert_eq!(pod.result["dns"], previous["dns"]);
    assert_eq!(pod.result["interfaces"][2]["name"], "eth0");
    assert_eq!([&pod.result["ips"][1]["interface"], &pod.result["ips"][2]["interface"]], [2, 2]);
    node.cni("CHECK", &pod).run().ok();
}

#[test]
fn portmap_and_bandwidth_add_check_and_delete_after_berth() {
    let node = Node::new();
    let agent = node.agent().start();
    let limits =
        json!({"ingressRate": 8_000_000, "ingressBurst": 80_000, "egressRate": 8_000_000, "egressBurst": 80_000});
    let ports = json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]);
    for version in ["0.4.0", "1.0.0"] {
        let mut pod = node.add_pod_with(|call| call.version(version).runtime_config("bandwidth", limits.clone()));
        let chained = |verb, plugin, pod: &Pod| {
            let call = node.cni(verb, pod).plugin(plugin).version(version).set("prevResult", pod.result.clone());
            call.runtime_config("bandwidth", limits.clone()).runtime_config("portMappings", ports.clone()).run().ok()
        };
        for plugin in ["portmap", "bandwidth"] {
            pod.result = chained("ADD", plugin, &pod);
        }
        assert!(node.sh(&format!("tc qdisc show dev {}", pod.host_interface())).contains("tbf"));
        assert_eq!(agent.status().attachment(&pod)["fastPath"], "Shaped");
        assert_connected(&node, &pod);
        for family in Family::BOTH {
            let _server = Echo::start_on(&pod, SocketAddr::new(pod.ip(family), 80));
            let client = Connection::open(&node.outside, Protocol::Tcp, SocketAddr::new(node.ip(family), 8080));
            assert_eq!(client.unwrap().source.ip(), family.gateway());
        }
        node.cni("CHECK", &pod).version(version).run().ok();
        chained("CHECK", "bandwidth", &pod);
        for plugin in ["bandwidth", "portmap"] {
            chained("DEL", plugin, &pod);
        }
        node.del_pod(&pod);
        wait_exactly(&node, &agent, []);
        assert!(!node.sh("iptables-save; ip6tables-save").contains("8080"));
    }
}

#[test]
fn a_mac_that_the_tuning_plugin_sets_is_followed() {
    let node = Node::new();
    let _agent = node.agent().start();
    let pod = node.add_pod();
    let tuning = node.cni("ADD", &pod).plugin("tuning").set("dataDir", json!(node.dir.join("tuning")));
    tuning.set("mac", "02:00:00:00:00:77").set("prevResult", pod.result.clone()).run().ok();
    assert_connected(&node, &pod);
    assert_eq!(pod.mac("eth0"), [2, 0, 0, 0, 0, 0x77]);
}
