//! What others change on the node takes hold of flows that the fast path already carries.

use std::io::Read;
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};

use berth_tests::lab::{Echo, Family, Flow, Listener, Node, Pair, Protocol, deliver, wait_for};

use crate::world::{CHAT, Mode, World, chat, cluster_ip, invisible, listen, outlast_leases};

/// Sends both ways for one second without minding loss, so that no lease ends for want of traffic.
pub fn keep_busy(pairs: &[&Pair]) {
    let start = Instant::now();
    wait_for("one second", || {
        for socket in pairs.iter().flat_map(|pair| [&pair.client, &pair.server]) {
            let _ = socket.send(b"busy");
        }
        start.elapsed() >= Duration::from_secs(1)
    });
}

/// Whether a datagram sent now arrives. Veths deliver within the sender's system call.
pub fn passes(from: &socket2::Socket, mut to: &socket2::Socket) -> bool {
    to.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    from.take_error().unwrap();
    to.take_error().unwrap();
    from.send(b"test").unwrap();
    let mut datagram = [0; 4];
    std::iter::from_fn(|| to.read(&mut datagram).ok().map(|_| datagram)).any(|datagram| datagram == *b"test")
}

fn a_new_drop_rule_holds(stop_the_agent: bool) {
    Mode::each(|mode| {
        let mut world = World::new(mode);
        let pod = world.pod();
        let [v4, v6] = world.in_both_families(|world, family| world.masqueraded(&pod, Protocol::Udp, family));
        if stop_the_agent {
            world.agent.kill();
        }
        chat(&v4);
        chat(&v6);
        world.foreign_rules("forward", "meta l4proto udp counter name seen drop");
        keep_busy(&[&v4, &v6]);
        let dropped = world.seen();
        for pair in [&v4, &v6] {
            assert!(!passes(&pair.client, &pair.server) && !passes(&pair.server, &pair.client));
        }
        assert!(world.seen() >= dropped + 4);
    });
}

#[test]
fn a_new_drop_rule_holds_within_a_second() {
    a_new_drop_rule_holds(false);
}

#[test]
fn a_new_drop_rule_holds_within_a_second_with_no_agent() {
    a_new_drop_rule_holds(true);
}

#[test]
fn an_ipsec_policy_holds_within_a_second() {
    Mode::each(|mode| {
        let world = World::new(mode);
        let pod = world.pod();
        let pairs = world.in_both_families(|world, family| {
            let pair = Pair::open(Protocol::Udp, &pod, &world.node.outside, family.exempt());
            world.carries(&pod, || chat(&pair));
            pair
        });
        let policies = Family::BOTH.map(|family| {
            let (inside, outside) = (pod.ip(family), family.exempt());
            let (node, gateway) = (world.node.ip(family), family.gateway());
            format!(
                "xfrm policy add src {inside} dst {outside} dir out tmpl src {node} dst {gateway} proto esp mode tunnel
                 xfrm policy add src {outside} dst {inside} dir fwd tmpl src {gateway} dst {node} proto esp mode tunnel"
            )
        });
        pairs.iter().for_each(chat);
        world.node.ip_batch(&policies.join("\n"));
        keep_busy(&pairs.each_ref());
        for pair in &pairs {
            assert!(!passes(&pair.client, &pair.server), "a packet left in the clear");
            assert!(!passes(&pair.server, &pair.client), "a packet was accepted in the clear");
        }
    });
}

#[test]
fn a_flow_follows_a_new_route() {
    Mode::each(|mode| {
        let [node, other] = Node::several();
        World::on(node, mode, &[]).in_both_families(|world, family| {
            let pod = world.pod();
            let pair = world.masqueraded(&pod, Protocol::Udp, family);
            other.ip_batch(&format!("address add {} dev lo", family.masqueraded()));
            let server = Listener::bind(Protocol::Udp, &other, pair.called()).socket;
            server.connect(&pair.source().into()).unwrap();
            chat(&pair);
            world.node.ip_batch(&format!("route add {} via {}", family.masqueraded(), other.ip(family)));
            outlast_leases();
            let moved = Pair { client: pair.client, server };
            world.carries(&pod, || chat(&moved));
        })
    });
}

#[test]
fn a_flow_follows_its_next_hop_to_a_new_mac() {
    invisible(|world, family| {
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Udp, family);
        world.node.outside.ip_batch(&format!("link set lan address 02:00:00:00:00:{}", family.pick(44, 66)));
        world.node.ip_batch("neighbour flush dev eth0");
        outlast_leases();
        world.carries(&pod, || chat(&pair));
    });
}

#[test]
fn a_udp_flow_moves_to_the_new_backend_when_kube_proxy_deletes_its_entry() {
    invisible(|world, family| {
        let (client, old, new) = (world.pod(), world.pod(), world.pod());
        let (before, after) = (listen(&old, Protocol::Udp, family), listen(&new, Protocol::Udp, family));
        world.serve(cluster_ip(family), before.address);
        let pair = before.pair(&client, None, cluster_ip(family));
        world.serve(cluster_ip(family), after.address);
        world.carries(&client, || chat(&pair));

        world.node.sh(&format!("conntrack -D -p udp --orig-dst {}", cluster_ip(family).ip()));
        outlast_leases();
        after.socket.connect(&pair.local().into()).unwrap();
        let moved = Pair { client: pair.client, server: after.socket };
        world.carries(&new, || chat(&moved));
    });
}

#[test]
fn a_tcp_tuple_can_be_used_again_at_once_after_a_close_or_a_reset() {
    invisible(|world, family| {
        let pod = world.pod();
        for ip in [family.masqueraded(), family.exempt()] {
            let server = Listener::bind(Protocol::Tcp, &world.node.outside, SocketAddr::new(ip, 0));
            for reset in [false, false, true, true, false] {
                let pair = server.pair(&pod, Some(SocketAddr::new(pod.ip(family), 40_000)), server.address);
                world.carries(&pod, || chat(&pair));
                let Pair { mut client, mut server } = pair;
                if reset {
                    client.set_linger(Some(Duration::ZERO)).unwrap();
                    drop(client);
                    assert_eq!(server.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
                } else {
                    client.shutdown(Shutdown::Write).unwrap();
                    assert_eq!(server.read(&mut [0]).unwrap(), 0);
                    drop(server);
                    assert_eq!(client.read(&mut [0]).unwrap(), 0);
                }
            }
        }
    });
}

#[test]
fn a_flow_that_idles_past_its_lease_goes_on() {
    Mode::each(|mode| {
        let world = World::new(mode);
        let pod = world.pod();
        let pairs = world
            .in_both_families(|world, family| Protocol::BOTH.map(|protocol| world.masqueraded(&pod, protocol, family)));
        outlast_leases();
        for pair in pairs.iter().flatten() {
            // The server speaks first, so the way back in must still be known.
            deliver(&pair.server, &pair.client, b"wake").unwrap();
            world.carries(&pod, || chat(pair));
        }
    });
}

#[test]
fn a_long_flow_survives_a_table_that_overflows() {
    Mode::each(|mode| {
        World::on(Node::new(), mode, &["--fast-path-flows=2"]).in_both_families(|world, family| {
            let (steady, churning, outside) = (world.pod(), world.pod(), &world.node.outside);
            let server = Echo::start(outside, family.masqueraded());
            let flows = Protocol::BOTH.map(|protocol| Flow::start(&steady, protocol, server.address));
            for protocol in Protocol::BOTH.repeat(15) {
                chat(&Pair::open(protocol, &churning, outside, family.masqueraded()));
            }
            for flow in flows {
                flow.advance(CHAT);
                flow.stop().assert_unbroken();
            }
            world.masqueraded(&steady, Protocol::Tcp, family);
        })
    });
}
