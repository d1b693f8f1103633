//! Ways out of the cluster that lose traffic.

use std::net::{SocketAddr, UdpSocket};

use berth_tests::lab::{Echo, Family, Node, POLICY, reach, wait_for};

use crate::support::assert_unhealthy;

#[test]
fn a_fixed_address_that_is_not_routed_to_the_node_is_a_fault_until_it_is() {
    let node = Node::new();
    node.write_config(format!("{POLICY}snatAddresses: [203.0.113.7]\n"));
    let agent = node.agent().start();
    let (pod, target) = (node.add_pod(), Family::V4.masqueraded());
    let server = Echo::start(&node.outside, target);
    wait_for("a fault", || {
        pod.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap().send_to(b"hello", server.address).unwrap();
        agent.status()["faults"][0].is_string()
    });
    assert_unhealthy(&node, &agent, "leave as 203.0.113.7, from snatAddresses, and no reply comes back");

    node.outside.ip_batch(&format!("route add 203.0.113.7 via {}", node.ip(Family::V4)));
    assert_eq!(reach(&pod, &node.outside, target).to_string(), "203.0.113.7");
    agent.wait_status("good health", |status| status["verdict"]["summary"] == "Healthy");
}

#[test]
fn running_out_of_ports_is_counted_and_named() {
    let node = Node::new();
    let agent = node.agent().args(["--to-ports=40000-40063"]).start();
    let (pod, target) = (node.add_pod(), SocketAddr::new(Family::V4.masqueraded(), 9));
    let sockets: Vec<_> = (0..200).map(|_| pod.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap()).collect();
    wait_for("a fault", || {
        sockets.iter().for_each(|socket| _ = socket.send_to(b"hello", target).unwrap());
        agent.status()["faults"][0].is_string()
    });
    assert_unhealthy(&node, &agent, "masquerade has run out of ports");
    wait_for("the counter", || {
        let (_, metrics) = agent.get("/metrics").unwrap();
        let count = metrics.lines().find_map(|line| line.strip_prefix("berth_nat_failures_total ")).unwrap();
        count.parse::<u64>().unwrap() >= 200 - 64
    });
}
