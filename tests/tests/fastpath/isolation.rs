//! No packet may reach a pod that it is not for, or leave under a source that is not its own.

use std::io::Read;
use std::net::SocketAddr;

use berth_tests::lab::{Capture, Crafted, Listener, Node, Packet, Pair, Pod, Protocol, deliver};

use crate::world::{Mode, World, chat, invisible, listen, outlast_leases};

fn holds(packet: &Packet, payload: &[u8]) -> bool {
    packet.bytes.ends_with(payload)
}

/// Waits for the `genuine` packet, which was sent last, and requires that no `stray` one came first.
#[track_caller]
fn assert_only_genuine(capture: &mut Capture) {
    capture.wait_packet("the genuine packet", |packet| holds(packet, b"genuine"));
    let stray = capture.packets().iter().find(|packet| holds(packet, b"stray"));
    assert!(stray.is_none(), "this should not have arrived: {stray:?}");
}

#[test]
fn a_pod_cannot_forge_its_source_even_to_join_a_carried_flow() {
    invisible(|world, family| {
        let (victim, forger, neighbour) = (world.pod(), world.pod(), world.pod());
        let macs = [world.node.mac(forger.host_interface()), forger.mac("eth0")];
        let wire = Capture::start(&forger, "eth0");
        let outside = (&world.node.outside, "lan");
        for ((netns, link), ip) in
            [(outside, family.masqueraded()), (outside, family.exempt()), ((&*neighbour, "eth0"), neighbour.ip(family))]
        {
            let pair = Pair::open(Protocol::Udp, &victim, netns, ip);
            world.carries(&victim, || chat(&pair));
            let mut arrivals = Capture::start(netns, link);
            let send = |source, payload: &[u8]| {
                let source = SocketAddr::new(source, pair.local().port());
                wire.inject(&Crafted { macs, ..Crafted::new(Protocol::Udp, source, pair.called(), payload) }.frame());
            };
            let (free, foreign) =
                (family.address("10.244.1.250", "fd00:244:1::fffa"), family.address("198.51.100.7", "2001:db8:7::7"));
            chat(&pair);
            for source in [victim.ip(family), free, foreign, world.node.ip(family)] {
                // Several, as the first could earn a lease for the rest.
                (0..3).for_each(|_| send(source, b"stray"));
            }
            send(forger.ip(family), b"genuine");
            assert_only_genuine(&mut arrivals);
        }
    });
}

#[test]
fn frames_for_another_mac_and_broadcasts_do_not_reach_the_pod() {
    invisible(|world, family| {
        let (pod, outside) = (world.pod(), &world.node.outside);
        let (own, router) = (world.node.mac("eth0"), outside.mac("lan"));
        let (wire, mut arrivals) = (Capture::start(outside, "lan"), Capture::start(&pod, "eth0"));
        let pair = world.masqueraded(&pod, Protocol::Udp, family);
        chat(&pair);
        for (mac, payload) in
            [([2, 0, 0, 0, 0, 9], "stray"), ([0xff; 6], "stray"), ([1, 0, 0x5e, 0, 0, 1], "stray"), (own, "genuine")]
        {
            let reply = Crafted::new(Protocol::Udp, pair.called(), pair.source(), payload.as_bytes());
            wire.inject(&Crafted { macs: [mac, router], ..reply }.frame());
        }
        assert_only_genuine(&mut arrivals);
    });
}

#[test]
fn a_reused_masquerade_port_brings_replies_to_its_new_pod_only() {
    Mode::each(|mode| {
        World::on(Node::new(), mode, &["--random-fully=false"]).in_both_families(|world, family| {
            let (first, second) = (world.pod(), world.pod());
            let server = Listener::bind(Protocol::Udp, &world.node.outside, SocketAddr::new(family.masqueraded(), 0));
            let open = |pod: &Pod| server.pair(pod, Some(SocketAddr::new(pod.ip(family), 40_000)), server.address);
            let old = open(&first);
            world.carries(&first, || chat(&old));
            let mut arrivals = Capture::start(&first, "eth0");
            chat(&old);
            world.node.sh(&format!("conntrack -D -s {}", first.ip(family)));

            // The server's socket is still connected, so this proves that the port is the same.
            let new = open(&second);
            deliver(&new.server, &new.client, b"stray").unwrap();
            world.carries(&second, || chat(&new));
            assert!(!arrivals.packets().iter().any(|packet| holds(packet, b"stray")));
        })
    });
}

#[test]
fn after_a_flush_no_lease_sends_from_a_port_that_another_flow_has_taken() {
    Mode::each(|mode| {
        World::on(Node::new(), mode, &["--to-ports=40000"]).in_both_families(|world, family| {
            let (first, second) = (world.pod(), world.pod());
            let server = Listener::bind(Protocol::Udp, &world.node.outside, SocketAddr::new(family.masqueraded(), 0));
            // The answers have a lease in one case, and have never had one in the other.
            for is_one_way in [false, true] {
                world.node.sh("conntrack -F");
                let old = server.pair(&first, None, server.address);
                world.carries(&first, || chat(&old));
                outlast_leases();
                deliver(&old.client, &old.server, b"earns a lease").unwrap();
                if !is_one_way {
                    chat(&old);
                }
                world.node.sh("conntrack -F");

                let new = server.pair(&second, None, server.address);
                let mut wire = Capture::start(&world.node.outside, "lan");
                // There is one port, so the stack drops this. An answer to it would reach the second pod.
                old.client.send(b"stray").unwrap();
                deliver(&new.client, &new.server, b"genuine").unwrap();
                assert_only_genuine(&mut wire);
            }
        })
    });
}

/// Reads what has arrived at one end of a flow, all of which must bear `label`, and counts it.
fn drain(mut socket: &socket2::Socket, label: u8) -> usize {
    let mut datagram = [0; 64];
    std::iter::from_fn(|| socket.read(&mut datagram).ok().map(|_| datagram))
        .inspect(|datagram| assert_eq!(*datagram, [label; 64], "a datagram of another flow arrived"))
        .count()
}

#[test]
fn look_alike_datagrams_that_are_batched_or_wait_for_a_neighbour_keep_to_their_flows() {
    invisible(|world, family| {
        let (node, outside) = (&world.node, &world.node.outside);
        outside.sh("ethtool -K lan tso off");
        node.sh(&format!(
            "ethtool -K eth0 gro on; ip netns exec {} sh -c 'echo 1 > /sys/class/net/eth0/threaded'",
            node.name()
        ));
        let pods = [world.pod(), world.pod()];
        // More flows than the programs have slots for packets on their way through the stack.
        let pairs: Vec<_> =
            (0..24).map(|flow| Pair::open(Protocol::Udp, &pods[flow % 2], outside, family.masqueraded())).collect();
        let macs = [node.mac("eth0"), outside.mac("lan")];
        // Crafted, so that all have the IP ID 0.
        let reply = |(pair, label): (&Pair, u8)| {
            Crafted { macs, ..Crafted::new(Protocol::Udp, pair.called(), pair.source(), &[label; 64]) }.frame()
        };
        let replies: Vec<_> = pairs.iter().zip(0..).map(reply).collect();
        let wire = Capture::start(outside, "lan");
        for socket in pairs.iter().flat_map(|pair| [&pair.client, &pair.server]) {
            socket.set_nonblocking(true).unwrap();
        }
        let mut arrived = 0;
        for round in 0..6 {
            // A route change ends every lease, so they are learnt again in a burst.
            node.ip_batch(&format!(
                "route replace 198.51.100.0/24 dev eth0 mtu {}\nneighbour flush dev eth0",
                1400 + round
            ));
            world.carries(&pods[0], || {
                for _ in 0..8 {
                    replies.iter().for_each(|frame| wire.inject(frame));
                    pairs.iter().zip(0..).for_each(|(pair, label)| assert!(pair.client.send(&[label; 64]).is_ok()));
                }
                arrived += pairs
                    .iter()
                    .zip(0..)
                    .map(|(pair, label)| drain(&pair.client, label) + drain(&pair.server, label))
                    .sum::<usize>();
            });
        }
        assert!(arrived > pairs.len(), "only {arrived} datagrams arrived");
    });
}

#[test]
fn a_deleted_pods_flows_end_at_once_and_do_not_pass_to_its_successor() {
    invisible(|world, family| {
        let (pod, neighbour) = (world.pod(), world.pod());
        let outbound = world.masqueraded(&pod, Protocol::Udp, family);
        let inbound = Pair::open(Protocol::Udp, &neighbour, &pod, pod.ip(family));
        world.carries(&pod, || chat(&inbound));
        chat(&outbound);
        world.node.del_pod(&pod);

        // Either end may hear at once that there is no way.
        let _ = (outbound.server.send(b"stray"), inbound.client.send(b"stray"), outbound.client.send(b"stray"));
        let successor = world.node.add_pod_with(|call| call.cni_arg(&format!("IP={}", pod.ip(family))));
        let mut arrivals = Capture::start(&successor, "eth0");
        outbound.server.take_error().unwrap();
        outbound.server.send(b"stray").unwrap();
        let server = listen(&successor, Protocol::Udp, family);
        server.pair(&neighbour, None, server.address).round_trip(b"genuine").unwrap();
        assert_only_genuine(&mut arrivals);
        for mut socket in [&outbound.client, &inbound.server, &outbound.server] {
            socket.set_nonblocking(true).unwrap();
            assert!(socket.read(&mut [0; 8]).is_err(), "a datagram crossed after DEL");
        }
    });
}
