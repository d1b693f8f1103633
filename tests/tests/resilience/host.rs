//! Hosts whose set-up has tripped other plugins.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use berth_tests::chaos::{assert_connected, assert_reaches};
use berth_tests::lab::{Capture, Connection, Echo, Family, Node, Pod, Protocol, wait_for};
use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};

#[test]
fn the_first_ipv6_packet_after_add_gets_through() {
    let node = Node::new();
    node.set_sysctl("ipv6/conf/default/accept_dad", "1");
    let _agent = node.agent().start();
    let server = Echo::start(&node.outside, Family::V6.masqueraded());
    for _ in 0..5 {
        let pod = node.add_pod();
        // Binding fails for a tentative address, and UDP does not try twice.
        Connection::open_from(&pod, Protocol::Udp, SocketAddr::new(pod.ip(Family::V6), 0), server.address).unwrap();
        assert_eq!(pod.sh("ip -o address show tentative") + &node.sh("ip -o address show tentative"), "");
    }
}

#[test]
fn ipv6_works_where_new_devices_start_with_it_off() {
    let (node, mut pod) = (Node::new(), Pod::new());
    for netns in [&node.netns, &pod.netns] {
        netns.set_sysctl("ipv6/conf/default/disable_ipv6", "1");
    }
    let _agent = node.agent().start();
    pod.result = node.cni("ADD", &pod).run().ok();
    assert_connected(&node, &pod);
}

#[test]
fn traffic_goes_on_after_udev_and_systemd_have_had_their_way_with_a_veth() {
    let node = Node::new();
    let _agent = node.agent().start();
    let pod = node.add_pod();
    node.sh(&format!(
        "ip link set {0} address 02:11:22:33:44:55; cd /proc/sys/net/ipv4/conf/{0}
         echo 1 > rp_filter; echo 0 > proxy_arp; echo 2 > arp_ignore; echo 0 > forwarding",
        pod.host_interface()
    ));
    assert_connected(&node, &pod);
}

#[test]
fn the_default_route_from_router_advertisements_survives_forwarding() {
    let node = Node::new();
    node.set_sysctl("ipv6/conf/eth0/accept_ra", "1");
    let (router, lan) = node
        .outside
        .enter(|| (Socket::new(Domain::IPV6, Type::RAW, Some(socket2::Protocol::ICMPV6)), if_nametoindex("lan")));
    let (router, all_nodes) = (router.unwrap(), Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1));
    router.set_multicast_hops_v6(255).unwrap();
    let is_learnt = || node.sh("ip -6 route show default").contains("proto ra");
    let learn = || {
        node.sh("ip -6 route del default");
        // A router for 1,800 seconds, with no options.
        let advertisement = [134, 0, 0, 0, 64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
        let to = SocketAddrV6::new(all_nodes, 0, 0, lan.unwrap()).into();
        wait_for("the route to be learnt", || router.send_to(&advertisement, &to).is_ok() && is_learnt());
    };
    learn();
    let _agent = node.agent().start();
    assert!(node.sysctl("ipv6/conf/all/forwarding") == "1" && is_learnt());
    learn();
    assert_connected(&node, &node.add_pod());
}

#[test]
fn pods_get_the_uplinks_mtu_less_any_tunnel_header() {
    let [node, peer] = Node::several();
    node.ip_batch(
        "link set eth0 mtu 1400\nlink add docker0 mtu 1300 up type bridge\naddress add 172.17.0.1/16 dev docker0",
    );
    let over_ipv6 = ["--node-address=2001:db8::11", "--peer=2001:db8:9::1=10.244.2.0/24"];
    for (launch, mtu) in [
        (node.agent(), 1400),
        (node.agent().peered(&node, &peer), 1400),
        (node.agent().peered(&node, &peer).args(["--tunnel=always"]), 1350),
        (node.agent().args(over_ipv6), 1330),
    ] {
        let _agent = launch.start();
        let pod = node.add_pod();
        assert_eq!(pod.json("ip -j link show eth0")[0]["mtu"], mtu);
        assert_eq!(node.json(&format!("ip -j link show {}", pod.host_interface()))[0]["mtu"], mtu);
    }
}

#[test]
fn packets_for_a_pod_that_has_gone_never_leave_the_node() {
    let node = Node::new();
    let _agent = node.agent().start();
    let (sender, gone) = (node.add_pod(), node.add_pod());
    node.del_pod(&gone);
    let mut wire = Capture::start(&node.outside, "lan");
    for family in Family::BOTH {
        for netns in [&sender.netns, &node.netns, &node.outside] {
            let socket = netns.enter(|| UdpSocket::bind((family.unspecified(), 0))).unwrap();
            // The node's own is refused on the spot.
            _ = socket.send_to(b"anyone?", (gone.ip(family), 9));
        }
        assert_reaches(&sender, &node.outside, family.exempt());
        let seen: Vec<_> = wire.packets().iter().filter(|packet| packet.destination.ip() == gone.ip(family)).collect();
        assert_eq!(seen.len(), 1, "only the outside host's own packet may be on the wire: {seen:?}");
    }
}
