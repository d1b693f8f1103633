//! What a masqueraded connection looks like from outside.

use std::net::SocketAddr;
use std::time::Duration;

use berth_tests::lab::{Capture, Connection, Echo, Family, Node, POLICY, Protocol, wait_for};
use berth_tests::masquerade::{Mode, Site};
use socket2::{Domain, Socket, Type};

use crate::support::ip;

in_both_modes!(
    pods_leave_with_the_nodes_address_except_to_exempt_ranges,
    a_fin_or_rst_after_its_conntrack_entry_has_gone_does_not_show_the_pods_address,
    asymmetric_traffic_that_is_not_masqueraded_passes,
    many_pods_with_one_source_port_all_connect,
    a_free_source_port_is_kept_only_without_random_fully,
    to_ports_confines_tcp_udp_and_sctp_and_weighs_ranges_by_size,
    a_fixed_address_takes_the_place_of_the_interfaces,
);

const FIN: u8 = 0x01;
const RST: u8 = 0x04;

fn pods_leave_with_the_nodes_address_except_to_exempt_ranges(mode: Mode) {
    let Site { node, pod, .. } = &Site::new(mode);
    for family in Family::BOTH {
        for (destination, source) in [(family.masqueraded(), node.ip(family)), (family.exempt(), pod.ip(family))] {
            let server = Echo::start(&node.outside, destination);
            for protocol in Protocol::BOTH {
                let connection = Connection::open(pod, protocol, server.address).unwrap();
                assert_eq!(connection.source.ip(), source);
                connection.round_trips(10, 1000).unwrap();
            }
        }
    }
}

#[test]
fn only_masquerade_only_mode_translates_sources_that_are_not_pods() {
    for mode in [Mode::Full, Mode::Only] {
        let Site { node, probe, .. } = &Site::new(mode);
        for family in Family::BOTH {
            let other = family.address("198.51.100.7", "2001:db8:7::7");
            node.ip_batch(&format!("address add {other} dev lo"));
            let expected = if mode == Mode::Only { node.ip(family) } else { other };
            assert_eq!(probe.source_from(node, other, family.masqueraded()).ip(), expected, "{mode:?}");

            for own in [node.ip(family), family.address("127.0.0.1", "::1")] {
                let server = Echo::start(node, own);
                let connection = Connection::open_from(node, Protocol::Tcp, (other, 0).into(), server.address).unwrap();
                assert_eq!(connection.source.ip(), other, "traffic to the node itself is left alone");
            }
        }
    }
}

fn a_fin_or_rst_after_its_conntrack_entry_has_gone_does_not_show_the_pods_address(mode: Mode) {
    let site = Site::new(mode);
    let mut sent = Capture::start(&site.pod, "eth0");
    let mut seen = Capture::start(&site.node.outside, "lan");
    for family in Family::BOTH {
        let server = Echo::start(&site.node.outside, family.masqueraded());
        for (flag, linger) in [(FIN, None), (RST, Some(Duration::ZERO))] {
            let connection = Connection::open(&site.pod, Protocol::Tcp, server.address).unwrap();
            connection.round_trips(20, 8).unwrap();
            // A delayed ACK would bring the entry back.
            connection.socket.set_tcp_quickack(true).unwrap();
            site.node.sh("conntrack -F 2>&1");
            let local = connection.local();
            connection.socket.set_linger(linger).unwrap();
            drop(connection);
            sent.wait_packet("the pod to close", |packet| packet.source == local && packet.tcp_flags() & flag != 0);
        }
        // This packet follows the others out.
        assert!(site.masquerades(family.masqueraded()));
        let leaked = seen.packets().iter().find(|packet| {
            packet.source.ip() == site.pod.ip(family) && packet.destination.ip() == family.masqueraded()
        });
        assert!(leaked.is_none(), "{leaked:?}");
    }
}

fn asymmetric_traffic_that_is_not_masqueraded_passes(mode: Mode) {
    let Site { node, pod, .. } = &Site::new(mode);
    // Requests reach the pod by a side door, so the node sees only replies, which conntrack calls invalid.
    node.outside.ip_batch(&format!(
        "link add side type veth peer name side address 02:00:00:00:02:02 netns {}
         link set side up
         neighbour add fe80::2 lladdr 02:00:00:00:02:02 dev side",
        pod.netns.name()
    ));
    for scope in ["all", "side"] {
        pod.set_sysctl(&format!("ipv4/conf/{scope}/rp_filter"), "0");
    }
    pod.ip_batch("link set side up\nlink show side");
    node.nft("table inet watch { chain early { type filter hook forward priority -10; ct state invalid counter; }; }");
    for family in Family::BOTH {
        node.outside.ip_batch(&format!("link show side\nroute add {} via inet6 fe80::2 dev side", pod.ip(family)));
        let server = Echo::start(pod, pod.ip(family));
        let client = Connection::open_from(&node.outside, Protocol::Tcp, (family.exempt(), 0).into(), server.address);
        client.unwrap().round_trips(20, 1000).unwrap();
    }
    assert!(!node.nft("list table inet watch").contains("packets 0 "), "no packet was invalid");
}

fn many_pods_with_one_source_port_all_connect(mode: Mode) {
    for flag in ["--random-fully=true", "--random-fully=false"] {
        let site = Site::with_flags(mode, &[flag]);
        let pods: Vec<_> = (0..6).map(|_| mode.add_pod(&site.node)).collect();
        for family in Family::BOTH {
            let server = Echo::start(&site.node.outside, family.masqueraded());
            let local = SocketAddr::new(family.unspecified(), 5353);
            for protocol in Protocol::BOTH {
                let open = |pod| Connection::open_from(pod, protocol, local, server.address).unwrap();
                let connections: Vec<_> = pods.iter().map(|pod| open(pod)).collect();
                for (serial, connection) in connections.iter().enumerate() {
                    assert_eq!(connection.source.ip(), site.node.ip(family));
                    connection.round_trip(&serial.to_be_bytes()).unwrap();
                }
            }
        }
    }
}

fn a_free_source_port_is_kept_only_without_random_fully(mode: Mode) {
    for (flags, keeps) in [(&["-random-fully=false"][..], true), (&[], false)] {
        let Site { node, pod, .. } = &Site::with_flags(mode, flags);
        for family in Family::BOTH {
            let server = Echo::start(&node.outside, family.masqueraded());
            for protocol in Protocol::BOTH {
                let is_kept = |port| {
                    let local = SocketAddr::new(family.unspecified(), port);
                    Connection::open_from(pod, protocol, local, server.address).unwrap().source.port() == port
                };
                assert_eq!((4500..4504).all(is_kept), keeps, "{flags:?} {family:?} {protocol:?}");
            }
        }
    }
}

/// An SCTP INIT, which is enough for conntrack, so the kernel needs no SCTP stack.
fn sctp_init(source_port: u16) -> Vec<u8> {
    let mut packet = [&source_port.to_be_bytes()[..], &9u16.to_be_bytes(), &[0; 8]].concat();
    packet.extend([1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1]);
    let bit = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    let crc32c = !packet.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit));
    packet[8..12].copy_from_slice(&crc32c.to_le_bytes());
    packet
}

fn to_ports_confines_tcp_udp_and_sctp_and_weighs_ranges_by_size(mode: Mode) {
    let Site { node, pod, probe, .. } = &Site::with_flags(mode, &["--to-ports", "2000-2999,10000-18999"]);
    let (small, large) = (2000..=2999, 10000..=18999);
    let allowed = |port| small.contains(&port) || large.contains(&port);
    for family in Family::BOTH {
        let ports: Vec<_> = (0..400).map(|_| probe.source(pod, family.masqueraded()).port()).collect();
        assert!(ports.iter().all(|&port| allowed(port)), "{ports:?}");
        // A tenth is expected. Chance leaves these bounds less than once in a billion runs.
        let in_small = ports.iter().filter(|port| small.contains(port)).count();
        assert!((6..=90).contains(&in_small), "{in_small} of 400 ports are in the small range");

        let server = Echo::start(&node.outside, family.masqueraded());
        for _ in 0..20 {
            let source = Connection::open(pod, Protocol::Tcp, server.address).unwrap().source;
            assert!(source.ip() == node.ip(family) && allowed(source.port()), "{source}");
        }

        let mut seen = Capture::start(&node.outside, "lan");
        let target = SocketAddr::new(family.masqueraded(), 0);
        let mut send = |protocol: i32, packet: &[u8]| {
            let socket = pod.enter(|| Socket::new(Domain::for_address(target), Type::RAW, Some(protocol.into())));
            socket.unwrap().send_to(packet, &target.into()).unwrap();
            let arrived = seen.wait_packet("a raw packet", |packet| {
                i32::from(packet.protocol) == protocol && packet.destination == target
            });
            assert_eq!(arrived.source.ip(), node.ip(family), "protocol {protocol}");
            u16::from_be_bytes(*arrived.transport().first_chunk().unwrap())
        };
        assert!(allowed(send(libc::IPPROTO_SCTP, &sctp_init(40_000))));
        // A protocol without ports, here one for experiments, is masqueraded all the same.
        send(253, &[0; 8]);
    }
}

fn a_fixed_address_takes_the_place_of_the_interfaces(mode: Mode) {
    let node = Node::new();
    let fixed = |family: Family| family.address("198.51.100.9", "2001:db8:9::9");
    for family in Family::BOTH {
        node.outside.ip_batch(&format!("route add {} via {}", fixed(family), node.ip(family)));
    }
    node.write_config(format!("{POLICY}snatAddresses: [198.51.100.9, 2001:db8:9::9]"));
    let site = Site::on(node, mode, |launch| launch.args(["--to-ports=3000-3999"]));
    for family in Family::BOTH {
        let server = Echo::start(&site.node.outside, family.masqueraded());
        for protocol in Protocol::BOTH {
            let source = Connection::open(&site.pod, protocol, server.address).unwrap().source;
            assert!(source.ip() == fixed(family) && (3000..4000).contains(&source.port()), "{source}");
        }
        assert!(!site.masquerades(family.exempt()));
    }

    site.node.write_config(format!("{POLICY}snatAddresses: [2001:db8:9::9]"));
    let source = |family: Family| site.probe.source(&site.pod, family.masqueraded()).ip();
    wait_for("IPv4 to use the interface's address", || source(Family::V4) == site.node.ip(Family::V4));
    assert_eq!(source(Family::V6), ip("2001:db8:9::9"));
}
