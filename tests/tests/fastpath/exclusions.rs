//! Flows that the fast path would break, or that a user keeps from it, stay with the stack.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use berth_tests::lab::{Family, Listener, Pair, Pod, Protocol, deliver};
use serde_json::{Value, json};
use socket2::Socket;

use crate::world::{CHAT, Mode, World, chat, invisible};

#[test]
fn a_pod_that_opts_out_shows_every_packet_to_the_firewall() {
    invisible(|world, family| {
        let (hooked, outside) = (world.pod(), &world.node.outside);
        let pod = world.node.add_pod_with(|call| call.annotation("berth.dev/fast-path", "false"));
        world.wait_state(&pod, "OptedOut");
        world.foreign_rules("forward", "meta l4proto udp counter name seen");
        for pair in [
            Pair::open(Protocol::Udp, &pod, outside, family.masqueraded()),
            Pair::open(Protocol::Udp, &pod, &hooked, hooked.ip(family)),
            Pair::open(Protocol::Udp, &hooked, &pod, pod.ip(family)),
        ] {
            let before = world.seen();
            world.never_carries(&hooked, || chat(&pair));
            assert_eq!(world.seen() - before, 2 * CHAT);
        }
        world.masqueraded(&hooked, Protocol::Udp, family);
    });
}

const BITS_PER_SECOND: u32 = 8_000_000;

fn shape(world: &World, pod: &Pod, limits: Value) {
    let call = world.node.cni("ADD", pod).plugin("bandwidth").set("prevResult", pod.result.clone());
    call.runtime_config("bandwidth", limits).run().ok();
}

/// A loaded machine only makes this slower, so the bound is safe.
#[track_caller]
fn assert_limited(from: &Socket, to: &Socket) {
    let start = Instant::now();
    (0..30).for_each(|_| deliver(from, to, &[0; 10_000]).unwrap());
    assert!(start.elapsed() > Duration::from_millis(250), "300 kB at 1 MB/s took {:?}", start.elapsed());
}

#[test]
fn the_bandwidth_plugins_limits_hold_both_ways() {
    Mode::each(|mode| {
        let world = World::new(mode);
        let limits = json!({"ingressRate": BITS_PER_SECOND, "ingressBurst": 160_000, "egressRate": BITS_PER_SECOND, "egressBurst": 160_000});
        let hooked = world.pod();
        let pod = world.node.add_pod_with(|call| call.runtime_config("bandwidth", limits.clone()));
        shape(&world, &pod, limits);
        world.wait_state(&pod, "Shaped");
        world.in_both_families(|world, family| {
            for (netns, ip) in [(&world.node.outside, family.masqueraded()), (&*hooked, hooked.ip(family))] {
                let pair = Pair::open(Protocol::Tcp, &pod, netns, ip);
                world.never_carries(&hooked, || {
                    assert_limited(&pair.client, &pair.server);
                    assert_limited(&pair.server, &pair.client);
                });
            }
        })
    });
}

#[test]
fn a_limit_that_berth_was_not_told_of_holds_too() {
    invisible(|world, family| {
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Tcp, family);
        shape(world, &pod, json!({"ingressRate": BITS_PER_SECOND, "ingressBurst": 160_000}));
        world.wait_state(&pod, "Shaped");
        assert_limited(&pair.server, &pair.client);
    });
}

#[test]
fn a_conntrack_helper_sees_its_whole_connection() {
    invisible(|world, family| {
        world.node.nft(
            "table inet helpers {
               ct helper ftp { type \"ftp\" protocol tcp; }
               chain assign { type filter hook prerouting priority 0; tcp dport 21 ct helper set \"ftp\"; }
             }",
        );
        let pod = world.pod();
        let server = Listener::bind(Protocol::Tcp, &world.node.outside, SocketAddr::new(family.masqueraded(), 21));
        let pair = server.pair(&pod, None, server.address);
        let command = |address| format!("EPRT |{}|{address}|40000|\r\n", family.pick(1, 2));
        world.never_carries(&pod, || (0..CHAT).for_each(|_| pair.round_trip(b"NOOP\r\n").unwrap()));

        pair.client.send(command(pod.ip(family)).as_bytes()).unwrap();
        let mut line = String::new();
        BufReader::new(&pair.server).read_line(&mut line).unwrap();
        let named = line.split('|').nth(2).map(str::parse);
        assert_eq!(named, Some(Ok(world.node.ip(family))), "the helper did not translate {line:?}");
        world.masqueraded(&pod, Protocol::Tcp, family);
    });
}

#[test]
fn packets_that_someone_marks_stay_with_the_stack() {
    invisible(|world, family| {
        let pod = world.pod();
        world.foreign_rules("prerouting", "meta l4proto udp meta mark set meta mark | 0x20 counter name seen");
        let pair = Pair::open(Protocol::Udp, &pod, &world.node.outside, family.masqueraded());
        world.never_carries(&pod, || chat(&pair));
        assert!(world.seen() > 2 * CHAT);
        world.masqueraded(&pod, Protocol::Tcp, family);
    });
}

#[test]
fn udp_that_gets_no_answer_stays_with_the_stack() {
    let world = World::new(Mode::On);
    let pod = world.pod();
    for family in Family::BOTH {
        let pair = Pair::open(Protocol::Udp, &pod, &world.node.outside, family.masqueraded());
        world.never_carries(&pod, || (0..CHAT).for_each(|_| deliver(&pair.client, &pair.server, b"one way").unwrap()));
        world.carries(&pod, || chat(&pair));
    }
}
