//! The CNI verbs, in each version of the specification.

use berth_tests::chaos::{addresses, assert_connected, wait_exactly};
use berth_tests::lab::{Node, Pod};
use serde_json::{Value, json};

const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];

#[test]
fn version_lists_the_versions_without_an_agent() {
    let node = Node::new();
    for version in VERSIONS {
        let answer = node.cni_alone("VERSION").version(version).run().ok();
        assert_eq!(answer, json!({"cniVersion": version, "supportedVersions": VERSIONS}));
    }
    assert_eq!(node.cni_alone("VERSION").input("").run().ok()["supportedVersions"], json!(VERSIONS));
}

#[test]
fn add_describes_the_real_interfaces_in_the_version_asked_for() {
    let node = Node::new();
    let _agent = node.agent().start();
    for version in VERSIONS {
        let pod = node.add_pod_with(|call| call.version(version));
        assert_eq!(pod.result["cniVersion"], version);
        let links = [node.json(&format!("ip -j link show {}", pod.host_interface())), pod.json("ip -j link show eth0")];
        for (link, told) in links.iter().zip(pod.result["interfaces"].as_array().unwrap()) {
            assert_eq!((&told["name"], &told["mac"]), (&link[0]["ifname"], &link[0]["address"]));
            assert_eq!(&told["mtu"], if version == "1.1.0" { &link[0]["mtu"] } else { &Value::Null });
        }
        assert_eq!(pod.result["interfaces"][1]["sandbox"], json!(pod.path()));
        assert_eq!(addresses(&pod, "eth0"), pod.ips());
        for (index, (family, gateway)) in [("4", "169.254.1.1"), ("6", "fe80::1")].into_iter().enumerate() {
            let ip = &pod.result["ips"][index];
            assert_eq!((&ip["gateway"], &ip["interface"]), (&json!(gateway), &json!(1)));
            assert_eq!(ip["version"].as_str(), version.starts_with("0.").then_some(family));
        }
        let routes = json!([{"dst": "0.0.0.0/0", "gw": "169.254.1.1"}, {"dst": "::/0", "gw": "fe80::1"}]);
        assert_eq!(pod.result["routes"], routes);
    }
}

#[test]
fn each_verb_works_from_the_version_that_brought_it() {
    let node = Node::new();
    let agent = node.agent().start();
    for version in VERSIONS {
        let pod = node.add_pod_with(|call| call.version(version));
        for (verb, since) in [("CHECK", "0.4.0"), ("STATUS", "1.1.0"), ("GC", "1.1.0"), ("DEL", "0.3.0")] {
            let reply = node.cni(verb, &pod).version(version).run();
            if version >= since {
                assert!(reply.success && reply.stdout.is_empty(), "{verb} in {version}: {reply:?}");
            } else {
                assert_eq!(reply.json["cniVersion"], version);
                assert!(reply.error(1).contains(since));
            }
        }
        wait_exactly(&node, &agent, []);
    }
}

#[test]
fn del_is_complete_when_it_answers_and_can_be_repeated_with_less_and_less() {
    let node = Node::new();
    let agent = node.agent().start();
    let pod = node.add_pod();
    node.del_pod(&pod);
    assert!(!pod.succeeds("ip link show eth0") && agent.status().attachments().is_empty());
    let del = node.cni("DEL", &pod);
    del.run().ok();
    del.clone().unset("prevResult").env("CNI_NETNS", "").run().ok();
    pod.delete();
    del.env_remove("CNI_ARGS").run().ok();
    node.del_pod(&Pod::new());
}

#[test]
fn del_needs_only_the_container_and_the_interface() {
    let node = Node::new();
    let agent = node.agent().start();
    let pod = node.add_pod();
    node.cni("DEL", &pod).unset("prevResult").env_remove("CNI_NETNS").env_remove("CNI_ARGS").run().ok();
    wait_exactly(&node, &agent, []);
}

#[test]
fn check_fails_for_an_unknown_pod_a_wrong_record_and_a_fault_that_stays() {
    let node = Node::new();
    let _agent = node.agent().start();
    let (pod, other) = (node.add_pod(), node.add_pod());
    node.cni("CHECK", &Pod::new()).run().error(3);
    assert!(node.cni("CHECK", &pod).set("prevResult", other.result.clone()).run().error(103).contains("10.244.1.17"));
    node.sh("ip route add blackhole 10.244.1.17");
    assert!(node.cni("CHECK", &pod).run().error(103).contains("the route to 10.244.1.17"));
    node.cni("CHECK", &other).run().ok();
}

#[test]
fn check_repairs_what_it_can() {
    let node = Node::new();
    let _agent = node.agent().start();
    let pod = node.add_pod();
    node.sh(&format!("ip address del 169.254.1.1/32 dev {}", pod.host_interface()));
    node.cni("CHECK", &pod).run().ok();
    assert_eq!(addresses(&node, pod.host_interface()), [std::net::IpAddr::from([169, 254, 1, 1])]);
    assert_connected(&node, &pod);
}

#[test]
fn gc_keeps_what_is_listed_everything_without_a_list_and_nothing_with_null() {
    let node = Node::new();
    let agent = node.agent().start();
    let pods = [(); 3].map(|()| node.add_pod());
    let gc = |list: Value| node.cni_alone("GC").set("cni.dev/valid-attachments", list).run();
    node.cni_alone("GC").run().ok();
    gc(json!([{"containerID": pods[0].id}])).error(7);
    wait_exactly(&node, &agent, &pods);

    let entry = |id: &str, ifname: &str| json!({"containerID": id, "ifname": ifname});
    gc(json!([entry(&pods[0].id, "eth0"), entry(&pods[1].id, "eth1"), entry("unknown", "eth0")])).ok();
    wait_exactly(&node, &agent, &pods[..1]);
    assert_connected(&node, &pods[0]);

    gc(Value::Null).ok();
    wait_exactly(&node, &agent, []);
}
