//! What a packet looks like after the node: sizes, checksums and header fields.

use std::collections::BTreeSet;
use std::io::Read;

use berth_tests::lab::{Capture, Connection, Echo, Family, Netns, Pair, Protocol, wait_for};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use nix::{setsockopt_impl, sockopt_impl};
use socket2::Socket;

use crate::world::{Mode, World, chat, chat_sized, invisible};

fn set_tos(socket: &Socket, family: Family, tos: u8) {
    match family {
        Family::V4 => socket.set_tos_v4(tos.into()).unwrap(),
        Family::V6 => socket.set_tclass_v6(tos.into()).unwrap(),
    }
}

fn set_ttl(socket: &Socket, family: Family, ttl: u32) {
    match family {
        Family::V4 => socket.set_ttl_v4(ttl).unwrap(),
        Family::V6 => socket.set_unicast_hops_v6(ttl).unwrap(),
    }
}

/// Every (TOS, TTL) with which the pair's packets reach the outside during `work`.
fn headers_outside(world: &World, pair: &Pair, work: impl FnOnce()) -> Vec<(u8, u8)> {
    let mut capture = Capture::start(&world.node.outside, "lan");
    work();
    let ours = capture.packets().iter().filter(|packet| packet.source == pair.source());
    ours.map(|packet| (packet.tos, packet.ttl)).collect::<BTreeSet<_>>().into_iter().collect()
}

/// TCP would hide a bad checksum by sending the segment again.
#[track_caller]
fn assert_no_bad_checksums(netns: &Netns) {
    let counters = netns.json("nstat --ignore --noupdate --zeros --json '*CsumErrors' IpInHdrErrors");
    let counters = counters["kernel"].as_object().unwrap();
    assert!(counters.len() > 3 && counters.values().all(|count| count == 0), "{counters:?}");
}

#[test]
fn data_arrives_intact_whichever_device_computes_checksums_and_segments() {
    invisible(|world, family| {
        let (pod, outside) = (world.pod(), &world.node.outside);
        // With receive offload off, a veth's peer verifies every checksum that has been filled in.
        for (ends, uplink) in [("on", "on"), ("on", "off"), ("off", "off")] {
            for (netns, link, state) in [(&*pod, "eth0", ends), (outside, "lan", ends), (&*world.node, "eth0", uplink)]
            {
                netns.sh(&format!("ethtool -K {link} tx {state} rx {state} tso {state}"));
            }
            for (protocol, size) in [(Protocol::Tcp, 30_001), (Protocol::Udp, 1001)] {
                let pair = world.masqueraded(&pod, protocol, family);
                world.carries(&pod, || chat_sized(&pair, size));
            }
        }
        assert_no_bad_checksums(&pod);
        assert_no_bad_checksums(outside);
    });
}

#[test]
fn segments_merged_on_receipt_are_carried_whole() {
    invisible(|world, family| {
        let pod = world.pod();
        // A veth merges only what a sender without TSO gives it, and holds segments back only with a timer.
        world.node.outside.sh("ethtool -K lan tso off");
        world.node.sh(&format!(
            "ethtool -K eth0 gro on; ip netns exec {} sh -c 'echo 2000000 > /sys/class/net/eth0/gro_flush_timeout'",
            world.node.name()
        ));
        let pair = world.masqueraded(&pod, Protocol::Tcp, family);
        let mut capture = Capture::start(&pod, "eth0");
        world.carries(&pod, || chat_sized(&pair, 30_000));
        capture.wait_packet("a merged packet", |packet| packet.source == pair.called() && packet.bytes.len() > 1500);
        assert_no_bad_checksums(&pod);
    });
}

#[test]
fn a_batch_of_datagrams_sent_as_one_arrives_as_its_segments() {
    invisible(|world, family| {
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Udp, family);
        for socket in [&pair.client, &pair.server] {
            setsockopt(socket, UdpGsoSegment, &1000).unwrap();
        }
        world.carries(&pod, || chat_sized(&pair, 8000));
        pair.client.send(&[7; 2500]).unwrap();
        assert_eq!([(); 3].map(|()| (&pair.server).read(&mut [0; 4000]).unwrap()), [1000, 1000, 500]);
    });
}

#[test]
fn a_zero_udp_checksum_stays_zero() {
    Mode::each(|mode| {
        let world = World::new(mode);
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Udp, Family::V4);
        setsockopt(&pair.client, NoChecksum, &true).unwrap();
        let mut capture = Capture::start(&world.node.outside, "lan");
        world.carries(&pod, || chat(&pair));
        let ours = capture.packets().iter().filter(|packet| packet.source == pair.source());
        assert_eq!(ours.map(|packet| &packet.transport()[6..8]).collect::<BTreeSet<_>>(), [&[0, 0][..]].into());
    });
}

sockopt_impl!(NoChecksum, SetOnly, libc::SOL_SOCKET, libc::SO_NO_CHECK, bool);

#[test]
fn dscp_and_ecn_pass_unchanged_and_the_ttl_falls_by_one() {
    invisible(|world, family| {
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Udp, family);
        for (tos, ttl) in [(0, 64), (0x01, 64), (0x03, 64), (0xb8, 64), (0xba, 64), (0xba, 9)] {
            set_tos(&pair.client, family, tos);
            set_ttl(&pair.client, family, ttl.into());
            assert_eq!(headers_outside(world, &pair, || world.carries(&pod, || chat(&pair))), [(tos, ttl - 1)]);
        }
    });
}

#[test]
fn another_partys_dscp_and_ttl_rules_apply_to_every_packet() {
    invisible(|world, family| {
        let pod = world.pod();
        let (ip, ttl) = (family.nft(), family.pick("ttl", "hoplimit"));
        for (rule, header) in [(format!("{ip} dscp set ef"), (0xb8, 63)), (format!("{ip} {ttl} set 20"), (0, 20))] {
            world.foreign_rules("postrouting", &format!("meta l4proto udp {rule}"));
            let pair = Pair::open(Protocol::Udp, &pod, &world.node.outside, family.masqueraded());
            assert_eq!(headers_outside(world, &pair, || world.never_carries(&pod, || chat(&pair))), [header]);
        }
        world.foreign_rules("postrouting", "");
        world.masqueraded(&pod, Protocol::Udp, family);
    });
}

#[test]
fn fragments_of_a_carried_flow_go_through_the_stack() {
    invisible(|world, family| {
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Udp, family);
        world.never_carries(&pod, || chat_sized(&pair, 4000));
        world.carries(&pod, || chat(&pair));
    });
}

#[test]
fn traceroute_within_a_carried_flow_sees_the_node() {
    invisible(|world, family| {
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Udp, family);
        let mut inside = Capture::start(&pod, "eth0");
        chat(&pair);
        set_ttl(&pair.client, family, 1);
        assert_eq!(headers_outside(world, &pair, || assert!(pair.client.send(b"probe").is_ok())), []);
        let time_exceeded = family.pick((1, 11), (58, 3));
        let answer =
            inside.wait_packet("time exceeded", |packet| (packet.protocol, packet.transport()[0]) == time_exceeded);
        assert!(answer.bytes.ends_with(b"probe"));
        answer.source
    });
}

/// Starts a flow to a host behind the outside router, narrows the route to it in `hop`, and sends full segments.
fn narrow_hop(hop: impl Fn(&World, Family) -> (&Netns, String)) {
    invisible(|world, family| {
        let (pod, far, outside) = (world.pod(), Netns::new(), &world.node.outside);
        let (router, host) =
            (family.address("198.51.100.1", "2001:db8:f::1"), family.address("198.51.100.2", "2001:db8:f::2"));
        let (link, length) = (far_link(family), family.pick("24", "64"));
        far.set_sysctl("ipv6/conf/default/accept_dad", "0");
        outside.ip_batch(&format!(
            "link add {link} up type veth peer name eth0 netns {}\naddress add {router}/{length} dev {link}",
            far.name()
        ));
        far.ip_batch(&format!(
            "link set eth0 up\naddress add {host}/{length} dev eth0\nroute add default via {router}"
        ));
        let server = Echo::start(&far, host);
        let connection = Connection::open(&pod, Protocol::Tcp, server.address).unwrap();
        world.carries(&pod, || connection.round_trips(20, 30_000).unwrap());

        let (netns, next_hop) = hop(world, family);
        netns.ip_batch(&format!("route add {host} {next_hop} mtu lock 1300"));
        wait_for("the pod to learn the MTU", || {
            connection.round_trips(20, 30_000).unwrap();
            pod.sh(&format!("ip route get {host}")).contains("mtu 1300")
        });
        world.carries(&pod, || connection.round_trips(20, 30_000).unwrap());
    });
}

fn far_link(family: Family) -> &'static str {
    family.pick("far4", "far6")
}

#[test]
fn a_pod_learns_the_lower_mtu_of_a_distant_hop() {
    narrow_hop(|world, family| (&world.node.outside, format!("dev {}", far_link(family))));
}

#[test]
fn a_pod_learns_the_lower_mtu_of_its_nodes_route() {
    narrow_hop(|world, family| (&world.node, format!("via {}", family.gateway())));
}
