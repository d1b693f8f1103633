//! Taking over from another plugin whose pods still run.

use berth_tests::chaos::{assert_connected, assert_reaches, wait_exactly};
use berth_tests::lab::{Call, Echo, Family, Flow, Node, Pod, Protocol};
use serde_json::json;

/// A call of a reference plugin with host-local, which starts at the very addresses that berth would.
fn old_call(node: &Node, plugin: &str, verb: &str, pod: &Pod) -> Call {
    let ranges = Family::BOTH.map(|family| {
        let first = node.block(family).hosts().nth(family.pick(16, 257));
        json!([{"subnet": node.block(family).to_string(), "rangeStart": first}])
    });
    let routes = json!([{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]);
    let ipam =
        json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": node.dir.join("host-local")});
    node.cni(verb, pod).plugin(plugin).set("ipam", ipam).set("isGateway", true)
}

fn old_pod(node: &Node, plugin: &str) -> Pod {
    let mut pod = Pod::new();
    pod.result = old_call(node, plugin, "ADD", &pod).run().ok();
    pod
}

fn assert_taken(node: &Node, old: &Pod) {
    for family in Family::BOTH {
        let request = |address| node.cni("ADD", &Pod::new()).cni_arg(&format!("IP={address}")).run().error(101);
        assert!(request(old.ip(family)).contains("another plugin's pod"));
        let gateway = node.block(family).hosts().nth(family.pick(0, 1)).unwrap();
        assert!(request(gateway).contains("the node itself"));
    }
}

fn assert_all_talk(pods: &[&Pod]) {
    for (client, server) in pods.iter().flat_map(|client| pods.iter().map(move |server| (client, server))) {
        for family in Family::BOTH {
            assert_eq!(assert_reaches(client, server, server.ip(family)), client.ip(family));
        }
    }
}

#[test]
fn nodes_move_from_ptp_and_host_local_one_by_one_with_no_loss() {
    let [a, b] = Node::several();
    let ends = [(&a, &b), (&b, &a)];
    let route_by_hand = |verb: &str| {
        for ((own, peer), family) in ends.into_iter().flat_map(|end| Family::BOTH.map(|family| (end, family))) {
            own.ip_batch(&format!("route {verb} {} via {} proto static", peer.block(family), peer.ip(family)));
        }
    };
    route_by_hand("add");
    let old = [old_pod(&a, "ptp"), old_pod(&b, "ptp")];
    assert_all_talk(&[&old[0], &old[1]]);
    let servers = Family::BOTH.map(|family| Echo::start(&old[1], old[1].ip(family)));
    let flows = servers.each_ref().map(|server| Flow::start(&old[0], Protocol::Udp, server.address));

    let (mut agents, mut new) = (Vec::new(), Vec::new());
    for ((own, peer), resident) in ends.into_iter().zip(&old) {
        agents.push(own.agent().peered(own, peer).start());
        assert_taken(own, resident);
        new.push(own.add_pod());
        assert_all_talk(&old.iter().chain(&new).collect::<Vec<_>>());
        assert_connected(own, resident);
    }
    route_by_hand("del");
    for flow in flows {
        flow.advance(100);
        flow.stop().assert_unbroken();
    }

    for (index, (own, _)) in ends.into_iter().enumerate() {
        old_call(own, "ptp", "DEL", &old[index]).run().ok();
        wait_exactly(own, &agents[index], [&new[index]]);
    }
    let heir = a.add_pod_with(|call| call.cni_arg(&format!("IP={}", old[0].ip(Family::V4))));
    assert_all_talk(&[&heir, &new[0], &new[1]]);
}

#[test]
fn a_bridges_pods_keep_their_addresses_and_reach_new_pods_by_proxy_arp() {
    let node = Node::new();
    let old = old_pod(&node, "bridge");
    let agent = node.agent().start();
    assert_taken(&node, &old);
    let new = node.add_pod();
    assert!(new.ips().iter().all(|address| !old.ips().contains(address)));
    assert_connected(&node, &old);
    assert_connected(&node, &new);
    // The bridge's pods take the whole block to be on their link.
    node.set_sysctl("ipv4/conf/cni0/proxy_arp", "1");
    assert_reaches(&old, &new, new.ip(Family::V4));

    old.delete();
    agent.wait_status("the old pod's address to be free", |status| status["blocks"][0]["used"] == "2");
    node.sh("ip link del cni0");
    wait_exactly(&node, &agent, [&new]);
}
