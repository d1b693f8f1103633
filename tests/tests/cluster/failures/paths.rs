//! Packets that are lost on their way.

use std::net::UdpSocket;

use berth_tests::cluster::{Cluster, MASQUERADE_CONFIG, items, node_path, pod_on};
use berth_tests::lab::{Connection, Echo, Family, POLICY, Protocol, Run, condition, reach, wait_for};
use serde_json::Value;

use super::{findings, wait_named, wait_no_fault};
use crate::workstation::Workstation;

#[track_caller]
fn assert_test_objects_are_gone(cluster: &Cluster) {
    for kind in ["pods", "services"] {
        let left = cluster.get(&format!("/api/v1/{kind}?labelSelector=app.kubernetes.io/name=berth-connectivity"));
        assert_eq!(items(&left), [Value::Null; 0]);
    }
}

#[track_caller]
fn wait_condition(cluster: &Cluster, node: &str, kind: &str, wanted: (&str, &str)) {
    wait_for(&format!("{kind} to be {wanted:?} on {node}"), || {
        condition(&cluster.get(&node_path(node))["status"], &format!("berth.dev/{kind}")) == wanted
    });
}

pub fn a_healthy_cluster_has_no_finding_and_every_path_works(cluster: &Cluster) {
    let server = Echo::start(cluster.outside(), Family::V4.masqueraded());
    let table = Workstation::new(cluster).plugin(&format!("connectivity --external {}", server.address)).run();
    for (from, to) in [
        ("pod on node1", "pod on node2"),
        ("pod on node2", "Service"),
        ("pod on node1", "outside"),
        ("node node2", "pod on node1"),
    ] {
        let is_row = |row: &&str| row.strip_prefix(from).is_some_and(|rest| rest.trim_start().starts_with(to));
        assert!(table.lines().find(is_row).is_some_and(|row| row.contains("ok, ")), "{from} to {to}: {table}");
    }
    assert!(table.contains("[fd00:244:2::") && !server.sources().is_empty(), "{table}");
    assert_test_objects_are_gone(cluster);
    assert_eq!(findings(cluster, ""), [Value::Null; 0]);
    wait_condition(cluster, "node1", "PeersReachable", ("True", "Reachable"));
}

pub fn a_firewall_that_drops_is_named(cluster: &Cluster) {
    let station = Workstation::new(cluster);
    cluster.workers[0].nft("table inet wall { chain gate { type filter hook forward priority 0; policy drop; }; }");
    assert_eq!(wait_named(cluster, "", "inet wall gate", "nft ")["node"], "node1");
    wait_condition(cluster, "node1", "PeersReachable", ("False", "LocalFirewall"));
    assert!(!String::from_utf8(station.plugin("").attempt(b"").stdout).unwrap().contains("2 healthy"));
    let table = station.failure("connectivity");
    assert!(table.contains("FAILED") && table.contains("kubectl berth doctor"), "{table}");
    assert_test_objects_are_gone(cluster);
    cluster.workers[0].nft("delete table inet wall");
    wait_no_fault(cluster);
}

pub fn a_dead_egress_address_is_named(cluster: &Cluster) {
    let pod = cluster.run_pod(&pod_on("leaving", "node1"));
    cluster.set_masquerade_config(&format!("{POLICY}snatAddresses: [203.0.113.7]\n"));
    wait_for("the node to notice", || {
        pod.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap().send_to(b"hello", (Family::V4.masqueraded(), 9)).unwrap();
        cluster.workers[0].wait_status("an answer", |_| true)["verdict"]["severity"] == "fault"
    });
    let finding = wait_named(cluster, "--node node1", "no reply comes back", "route that address to this node");
    assert_eq!(finding["severity"], "fault");
    cluster.delete(MASQUERADE_CONFIG);
    wait_no_fault(cluster);
}

pub fn a_link_that_drops_pod_addresses_is_healed_and_a_blocked_tunnel_named(cluster: &Cluster) {
    let [near, far] = cluster.run_pods([&pod_on("near", "node1"), &pod_on("far", "node2")]);
    cluster.outside().nft(
        "table bridge cloud { chain ports {
           type filter hook prerouting priority 0; ip saddr 10.244.0.0/16 drop; ip6 saddr fd00:244::/32 drop
         }; }",
    );
    for family in Family::BOTH {
        assert_eq!(reach(&near, &far, far.ip(family)), near.ip(family));
        let server = Echo::start(&far, far.ip(family));
        Connection::open(&near, Protocol::Tcp, server.address).unwrap().round_trips(200, 60_000).unwrap();
    }
    wait_condition(cluster, "node1", "TunnelFallback", ("True", "SomePeers"));
    cluster.wait_warning("word of the move", |event| event["reason"] == "PodAddressesDropped");
    wait_no_fault(cluster);

    cluster.outside().nft("add rule bridge cloud ports udp dport 4789 drop");
    wait_named(cluster, "", "packets for node node2 get no answer through the tunnel", "open UDP port 4789");
    cluster.outside().nft("delete table bridge cloud");
    wait_no_fault(cluster);
}
