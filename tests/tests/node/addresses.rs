//! Which addresses a pod gets.

use berth_tests::chaos::{assert_connected, assert_reaches, wait_exactly};
use berth_tests::lab::{Call, Family, Node, Pod, Reply};
use serde_json::json;

fn shown(pod: &Pod) -> Vec<String> {
    pod.ips().iter().map(ToString::to_string).collect()
}

#[test]
fn a_pod_gets_one_address_of_each_family_from_above_the_static_band() {
    let node = Node::new();
    let agent = node.agent().start();
    let pods = [node.add_pod(), node.add_pod()];
    assert_eq!(shown(&pods[0]), ["10.244.1.17", "fd00:244:1::101"]);
    assert_eq!(shown(&pods[1]), ["10.244.1.18", "fd00:244:1::102"]);
    let blocks = json!([
        {"cidr": "10.244.1.0/24", "capacity": "254", "used": "2",
         "staticBand": ["10.244.1.1", "10.244.1.16"], "released": [], "draining": false},
        {"cidr": "fd00:244:1::/64", "capacity": "18446744073709551615", "used": "2",
         "staticBand": ["fd00:244:1::1", "fd00:244:1::100"], "released": [], "draining": false},
    ]);
    assert_eq!(wait_exactly(&node, &agent, &pods)["blocks"], blocks);
    assert_connected(&node, &pods[0]);
    for family in Family::BOTH {
        assert_eq!(assert_reaches(&pods[0], &pods[1], pods[1].ip(family)), pods[0].ip(family));
        assert_reaches(&pods[0], &node, node.ip(family));
        assert_reaches(&node, &pods[0], pods[0].ip(family));
    }
}

#[test]
fn a_pod_whose_annotations_name_no_claim_is_an_ordinary_pod() {
    let node = Node::new();
    let _agent = node.agent().start();
    for (key, text) in [
        ("v1.multus-cni.io/default-network", r#"[{"name": "net", "ipam-claim-reference": ""}]"#),
        ("berth.dev/claim", " , "),
    ] {
        let pod = node.add_pod_with(|call| call.annotation(key, text));
        assert!(node.block(Family::V4).contains(&pod.ip(Family::V4)), "{key}: {}", pod.result);
    }
}

#[test]
fn the_static_band_fills_last_and_a_full_block_is_named() {
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.1.0/27", "fd00:244:1::/64"]).start();
    let mut pods: Vec<_> = (0..30).map(|_| node.add_pod()).collect();
    let given: Vec<_> = pods.iter().map(|pod| pod.ip(Family::V4).to_string()).collect();
    assert_eq!(given, (17..=30).chain(1..=16).map(|host| format!("10.244.1.{host}")).collect::<Vec<_>>());

    let message = node.cni("ADD", &Pod::new()).run().error(100);
    assert!(message.contains("10.244.1.0/27"), "{message}");
    wait_exactly(&node, &agent, &pods);

    let leaver = pods.swap_remove(20);
    node.del_pod(&leaver);
    assert_eq!(node.add_pod().ip(Family::V4), leaver.ip(Family::V4));
}

#[test]
fn simultaneous_adds_get_exactly_the_capacity() {
    let node = Node::new();
    let agent = node.agent().blocks(&["10.244.1.0/28"]).start();
    let pods: Vec<_> = (0..20).map(|_| Pod::new()).collect();
    let plugins: Vec<_> = pods.iter().map(|pod| node.cni("ADD", pod).spawn()).collect();
    let mut added = Vec::new();
    for (pod, reply) in pods.iter().zip(plugins.into_iter().map(Reply::of)) {
        if reply.success {
            added.push(Pod { result: reply.ok(), ..pod.clone() });
        } else {
            reply.error(100);
        }
    }
    assert_eq!(added.len(), 14);
    wait_exactly(&node, &agent, &added);
}

#[test]
fn the_oldest_block_with_room_is_filled_first() {
    let node = Node::new();
    let _agent = node.agent().blocks(&["10.244.1.8/30", "10.244.1.0/30"]).start();
    let pods = [(); 3].map(|()| node.add_pod());
    assert_eq!(pods.each_ref().map(shown), [["10.244.1.9"], ["10.244.1.10"], ["10.244.1.1"]]);
    node.del_pod(&pods[0]);
    assert_eq!(shown(&node.add_pod()), ["10.244.1.9"]);
}

#[test]
fn each_way_to_request_an_address_works_and_outranks_those_after_it() {
    let ways: [fn(Call) -> Call; 4] = [
        |call| call.runtime_config("ips", json!(["10.244.1.1/24", "fd00:244:1::1/64"])),
        |call| call.set("args", json!({"cni": {"ips": ["10.244.1.2", "fd00:244:1::2"]}})),
        |call| call.cni_arg("IP=10.244.1.3,fd00:244:1::3"),
        |call| call.annotation("berth.dev/ips", "fd00:244:1::4, 10.244.1.4"),
    ];
    let node = Node::new();
    let _agent = node.agent().start();
    for (first, host) in (0..ways.len()).zip(1..) {
        let pod = node.add_pod_with(|call| ways[first..].iter().fold(call, |call, way| way(call)));
        assert_eq!(shown(&pod), [format!("10.244.1.{host}"), format!("fd00:244:1::{host}")]);
        assert_connected(&node, &pod);
    }
}

#[test]
fn a_request_in_the_dynamic_band_is_granted_and_then_passed_over() {
    let node = Node::new();
    let _agent = node.agent().start();
    let pods = [node.add_pod_with(|call| call.cni_arg("IP=10.244.1.18")), node.add_pod(), node.add_pod()];
    assert_eq!(shown(&pods[0]), ["10.244.1.18", "fd00:244:1::101"]);
    assert_eq!([&shown(&pods[1])[0], &shown(&pods[2])[0]], ["10.244.1.17", "10.244.1.19"]);
}

#[test]
fn a_request_that_cannot_be_granted_says_why_and_takes_nothing() {
    let node = Node::new();
    let agent = node.agent().start();
    let (holder, pod) = (node.add_pod(), Pod::new());
    for (request, code, cause) in [
        ("10.244.1.17", 101, holder.name.as_str()),
        ("10.244.1.5,fd00:244:1::101", 101, &holder.name),
        ("10.244.2.5", 7, "10.244.1.0/24"),
        ("10.244.1.0", 7, "10.244.1.0"),
        ("10.244.1.255", 7, "10.244.1.255"),
        ("10.244.1.5,10.244.1.6", 7, "one address per family"),
        ("ten", 7, "ten"),
    ] {
        let message = node.cni("ADD", &pod).cni_arg(&format!("IP={request}")).run().error(code);
        assert!(message.contains(cause), "{request}: {message}");
    }
    wait_exactly(&node, &agent, [&holder]);
}

fn serves_one_family(node: &Node, family: Family) {
    let agent = node.agent().blocks(&[&node.block(family).to_string()]).start();
    let pod = node.add_pod();
    assert_eq!(pod.ips().into_iter().map(Family::of).collect::<Vec<_>>(), [family]);
    assert_eq!(pod.result["routes"].as_array().unwrap().len(), 1);
    assert_connected(node, &pod);
    agent.wait_hooked(&pod);
    node.cni("CHECK", &pod).run().ok();
    node.del_pod(&pod);
    wait_exactly(node, &agent, []);
}

#[test]
fn a_node_with_ipv6_turned_off_serves_ipv4() {
    let node = Node::new();
    node.set_sysctl("ipv6/conf/all/disable_ipv6", "1");
    serves_one_family(&node, Family::V4);
}

#[test]
fn a_node_with_no_ipv4_address_serves_ipv6() {
    let node = Node::new();
    node.sh("ip -4 address flush dev eth0");
    serves_one_family(&node, Family::V6);
    assert_eq!(node.sysctl("ipv4/ip_forward"), "0");
}

#[test]
fn a_second_interface_of_a_pod_is_an_attachment_of_its_own() {
    let node = Node::new();
    let agent = node.agent().start();
    let first = node.add_pod();
    let mut second = Pod { ifname: "net1".into(), ..first.clone() };
    second.result = node.cni("ADD", &second).run().ok();
    wait_exactly(&node, &agent, [&first, &second]);
    assert_connected(&node, &first);
    node.del_pod(&second);
    wait_exactly(&node, &agent, [&first]);
    assert_connected(&node, &first);
}
