//! Nodes that reach each other through a VPN or through NAT.

use std::net::{IpAddr, UdpSocket};

use berth_tests::lab::{Agent, Connection, Echo, Family, Netns, Node, Pod, Protocol, reach, wait_for, wait_reached};

use crate::vpn::Vpn;

/// Each node's agent, which knows itself as `own` and the other as `known_as`.
fn agents(nodes: &[Node; 2], own: [&str; 2], known_as: [&str; 2]) -> [Agent; 2] {
    [0, 1].map(|at| {
        let [v4, v6] = Family::BOTH.map(|family| nodes[1 - at].block(family));
        let flags = [format!("--node-address={}", own[at]), format!("--peer={}={v4},{v6}", known_as[1 - at])];
        nodes[at].agent().args(flags).start()
    })
}

fn vpn(nodes: &[Node; 2], addresses: [&str; 2], prefix: u8, mtu: u32) -> Vpn {
    for node in nodes {
        node.set_sysctl("ipv4/conf/all/rp_filter", "1");
    }
    Vpn::between([&nodes[0], &nodes[1]], addresses, prefix, mtu)
}

/// Also with packets of full size.
#[track_caller]
fn assert_carries(client: &Netns, server: &Netns, address: IpAddr) -> IpAddr {
    let source = reach(client, server, address);
    let echo = Echo::start(server, address);
    Connection::open(client, Protocol::Tcp, echo.address).unwrap().round_trips(3, 20_000).unwrap();
    source
}

fn assert_pods_and_nodes_meet(nodes: &[Node; 2], addresses: [&str; 2]) -> [Pod; 2] {
    let pods = nodes.each_ref().map(Node::add_pod);
    for (near, far) in [(0, 1), (1, 0)] {
        for family in Family::BOTH {
            assert_eq!(assert_carries(&pods[near], &pods[far], pods[far].ip(family)), pods[near].ip(family));
        }
        let [near_node, far_node]: [IpAddr; 2] = [near, far].map(|at| addresses[at].parse().unwrap());
        let family = Family::of(near_node);
        assert_eq!(assert_carries(&pods[near], &nodes[far], far_node), pods[near].ip(family));
        assert_eq!(assert_carries(&nodes[near], &pods[far], pods[far].ip(family)), near_node);
    }
    pods
}

#[test]
fn nodes_whose_vpn_routes_by_a_table_of_its_own_reach_each_other() {
    let (nodes, addresses) = (Node::several(), ["100.64.0.1", "100.64.0.2"]);
    let _vpn = vpn(&nodes, addresses, 32, 1420);
    for (node, peer) in nodes.iter().zip([addresses[1], addresses[0]]) {
        node.ip_batch(&format!(
            "rule add pref 5210 fwmark 0x80000/0xff0000 lookup main
             rule add pref 5250 fwmark 0x80000/0xff0000 unreachable
             rule add pref 5270 lookup 52
             route add {peer} dev vpn0 table 52
             route add 10.0.0.0/8 dev vpn0 table 52"
        ));
    }
    let _agents = agents(&nodes, addresses, addresses);
    assert_pods_and_nodes_meet(&nodes, addresses);
    assert_eq!(nodes[0].sh("ip rule | grep -c ^52").trim(), "3", "the VPN's rules stay");
}

#[test]
fn a_vpns_subnet_is_tunnelled() {
    for (addresses, prefix) in [(["10.9.0.1", "10.9.0.2"], 24), (["fd00:9::1", "fd00:9::2"], 64)] {
        let nodes = Node::several();
        let _vpn = vpn(&nodes, addresses, prefix, 1420);
        let agents = agents(&nodes, addresses, addresses);
        assert_eq!(agents[0].status()["peers"], serde_json::json!({"direct": 0, "tunnelled": 1}));
        assert_pods_and_nodes_meet(&nodes, addresses);
    }
}

#[test]
fn both_families_cross_an_ipv4_vpn_with_an_mtu_of_1280() {
    let (nodes, addresses) = (Node::several(), ["10.9.0.1", "10.9.0.2"]);
    let _vpn = vpn(&nodes, addresses, 24, 1280);
    let agents = agents(&nodes, addresses, addresses);
    let pods = assert_pods_and_nodes_meet(&nodes, addresses);
    assert_eq!(pods[0].json("ip -j link show eth0")[0]["mtu"], 1280);
    let status = agents[0].wait_status("the notice", |status| status["notices"].to_string().contains("MTU to 1330"));
    assert_eq!(status.condition("Programmed").0, "True");
}

#[test]
fn an_ipv6_vpn_that_is_too_narrow_is_named_with_the_mtu_that_would_do() {
    let (nodes, addresses) = (Node::several(), ["fd00:9::1", "fd00:9::2"]);
    let _vpn = vpn(&nodes, addresses, 64, 1280);
    let agents = agents(&nodes, addresses, addresses);
    let status = agents[0].wait_condition("Programmed", "False", "PeerUnreachable");
    for message in [status.message("Programmed"), &nodes[0].cni("ADD", &Pod::new()).run().error(7)] {
        assert!(message.contains("fd00:9::1 is 1280") && message.contains("MTU to 1350"), "{message}");
    }
}

#[test]
fn nodes_behind_nat_are_reported() {
    let nodes: [Node; 2] = Node::several();
    let (private, public) = (["192.0.2.11", "192.0.2.12"], ["198.51.100.11", "198.51.100.12"]);
    nodes[0].outside.nft(
        "table ip nat {
           chain in { type nat hook prerouting priority dstnat; dnat to ip daddr map { 198.51.100.11: 192.0.2.11, 198.51.100.12: 192.0.2.12 }; }
           chain out { type nat hook postrouting priority srcnat; ct status dnat snat to ip saddr map { 192.0.2.11: 198.51.100.11, 192.0.2.12: 198.51.100.12 }; }
         }",
    );
    let unaware = agents(&nodes, private, public);
    let pods = nodes.each_ref().map(Node::add_pod);
    let socket = pods[0].enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    wait_for("both ends to tell", || {
        socket.send_to(b"anyone?", (pods[1].ip(Family::V4), 9)).unwrap();
        let [sender, receiver] = unaware.each_ref().map(Agent::status);
        sender["notices"].to_string().contains("NAT") && receiver.message("Programmed").contains("1:1 NAT")
    });
    drop(unaware);

    let told = agents(&nodes, public, public);
    assert!(told[0].wait_condition("Programmed", "False", "PeerUnreachable").message("Programmed").contains("NAT"));
}

#[test]
fn a_vpn_for_the_default_route_leaves_pods_their_way_to_tunnelled_nodes() {
    let nodes: [Node; 2] = Node::several();
    nodes[0].outside.nft(
        "table bridge cloud { chain ports { type filter hook forward priority 0; ip saddr 10.244.0.0/16 drop; }; }",
    );
    let _agents =
        [0, 1].map(|at| nodes[at].agent().peered(&nodes[at], &nodes[1 - at]).args(["--tunnel=always"]).start());
    // As wg-quick adds them, and then one that leaves no room ahead of it.
    nodes[0].ip_batch(
        "route add blackhole default table 51820
         rule add not fwmark 51820 table 51820
         rule add table main suppress_prefixlength 0",
    );
    nodes[1].ip_batch("route add blackhole 10.0.0.0/8 table 125\nrule add pref 1 lookup 125");
    wait_for("berth's rule to move ahead", || nodes[1].sh("ip route get 10.244.1.1 || true").contains("vx-berth"));
    assert_pods_and_nodes_meet(&nodes, ["192.0.2.11", "192.0.2.12"]);
}

#[test]
fn any_masquerade_into_the_tunnel_gets_the_nodes_address_and_multicast_keeps_its_interface() {
    let nodes: [Node; 2] = Node::several();
    let [node, peer] = &nodes;
    // The kernel's own choice would be the first interface's.
    node.ip_batch("address add 10.0.2.15/32 dev lo");
    let _agents = [(node, peer), (peer, node)]
        .map(|(own, other)| own.agent().peered(own, other).args(["--tunnel=always"]).start());
    let backend = peer.add_pod();
    let server = Echo::start(&backend, backend.ip(Family::V4));
    node.nft(&format!(
        "table ip proxy {{
           chain in {{ type nat hook prerouting priority dstnat; meta l4proto {{ tcp, udp }} th dport 30080 dnat to {}; }}
           chain out {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
         }}",
        server.address
    ));
    let own = node.ip(Family::V4);
    assert_eq!(wait_reached(&node.outside, (own, 30080).into()), own);
    assert_eq!(node.json(&format!("ip -j route get 239.1.1.1 from {own}"))[0]["dev"], "eth0");
}

#[test]
fn a_node_that_cannot_receive_through_the_tunnel_says_so() {
    let [node, peer] = Node::several();
    let _rival = node.enter(|| UdpSocket::bind("0.0.0.0:4789")).unwrap();
    let agent = node.agent().peered(&node, &peer).start();
    agent.wait_status("the notice", |status| status["notices"].to_string().contains("--vxlan-port"));
}
