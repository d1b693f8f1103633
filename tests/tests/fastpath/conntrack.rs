//! Conntrack sees only a few of a carried connection's packets, and must still treat it well.
//!
//! Where the cure is a sysctl, the test then stops the agent, undoes it and shows the fault.

use std::io::Read;
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use berth_tests::lab::{Capture, Crafted, Family, Listener, Node, Pair, Pod, Protocol, deliver, released, wait_for};

use crate::world::{Mode, World, chat, chat_sized, invisible, outlast_leases};

/// The seconds left and the TCP state of the entry for a connection from this port.
fn entry(world: &World, family: Family, port: u16) -> Option<(u32, String)> {
    let line = world.node.sh(&format!("conntrack -L -f {} -p tcp --orig-port-src {port}", family.pick("ipv4", "ipv6")));
    let mut words = line.split_whitespace().skip(2);
    Some((words.next()?.parse().unwrap(), words.next()?.to_owned()))
}

fn connect(world: &World, pod: &Pod, family: Family) -> Pair {
    Pair::open(Protocol::Tcp, pod, &world.node.outside, family.masqueraded())
}

/// Runs `cured` in both families, then `faulty` with the agent stopped and a conntrack sysctl at the kernel's default.
fn with_and_without(
    sysctl: &str,
    default: &str,
    cured: impl Fn(&World, &Pod, Family),
    faulty: impl Fn(&World, &Pod, Family),
) {
    let mut world = World::new(Mode::On);
    let pod = world.pod();
    world.in_both_families(|world, family| cured(world, &pod, family));
    world.agent.terminate();
    world.node.set_sysctl(&format!("netfilter/nf_conntrack_{sysctl}"), default);
    world.in_both_families(|world, family| faulty(world, &pod, family));
}

#[test]
fn packets_beyond_the_window_that_conntrack_knows_are_not_invalid() {
    const COUNT_INVALID: &str = "meta l4proto tcp ct state invalid counter name seen";
    let cured = |world: &World, pod: &Pod, family| {
        world.foreign_rules("prerouting", COUNT_INVALID);
        let pair = world.masqueraded(pod, Protocol::Tcp, family);
        world.carries(pod, || chat_sized(&pair, 30_000));
        outlast_leases();
        chat(&pair);
        assert_eq!(world.seen(), 0);
    };
    let faulty = |world: &World, pod: &Pod, family| {
        world.foreign_rules("prerouting", COUNT_INVALID);
        let pair = connect(world, pod, family);
        for socket in [&pair.client, &pair.server] {
            socket.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        }
        wait_for("the connection to break", || pair.round_trip(&[0; 1000]).is_err() && world.seen() > 0);
    };
    with_and_without("tcp_be_liberal", "0", cured, faulty);
}

/// Sends the reset that would follow 3 GB which conntrack has not seen, and says whether the pod gets it.
fn late_reset_arrives(world: &World, pod: &Pod, family: Family) -> bool {
    let outside = &world.node.outside;
    let (mut wire, mut arrivals) = (Capture::start(outside, "lan"), Capture::start(pod, "eth0"));
    let pair = connect(world, pod, family);
    let accepted = wire.wait_packet("the SYN-ACK", |packet| packet.source == pair.called());
    let first = u32::from_be_bytes(accepted.transport()[4..8].try_into().unwrap());
    let reset = Crafted {
        macs: [world.node.mac("eth0"), outside.mac("lan")],
        tcp_flags: Crafted::RST,
        tcp_sequence: first.wrapping_add(3_000_000_000),
        ..Crafted::new(Protocol::Tcp, pair.called(), pair.source(), b"")
    };
    wire.inject(&reset.frame());
    // The pod ignores a reset so far from its window, so this follows it.
    deliver(&pair.server, &pair.client, b"after").unwrap();
    arrivals.packets().iter().any(|packet| packet.source == pair.called() && packet.tcp_flags() == Crafted::RST)
}

#[test]
fn a_reset_after_three_gigabytes_reaches_the_pod() {
    with_and_without(
        "tcp_ignore_invalid_rst",
        "0",
        |world, pod, family| assert!(late_reset_arrives(world, pod, family)),
        |world, pod, family| assert!(!late_reset_arrives(world, pod, family)),
    );
}

/// The seconds that an entry has left after a download whose acknowledgements took the fast path.
fn timeout_after_download(world: &World, pod: &Pod, family: Family) -> u32 {
    let pair = connect(world, pod, family);
    (0..10).for_each(|_| deliver(&pair.server, &pair.client, &[0; 30_000]).unwrap());
    entry(world, family, pair.local().port()).unwrap().0
}

#[test]
fn a_connection_may_idle_for_long_after_a_download() {
    with_and_without(
        "tcp_timeout_unacknowledged",
        "300",
        |world, pod, family| world.carries(pod, || assert!(timeout_after_download(world, pod, family) > 3600)),
        |world, pod, family| wait_for("a short timeout", || timeout_after_download(world, pod, family) <= 300),
    );
}

#[test]
fn following_kube_proxys_timeout_is_no_repair() {
    let node = Node::new();
    let agent = node.agent().start();
    let timeout = || node.sh("cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_unacknowledged");
    for seconds in ["86400", "7200"] {
        node.set_sysctl("netfilter/nf_conntrack_tcp_timeout_established", seconds);
        wait_for("berth to follow", || timeout().trim() == seconds);
    }
    assert_eq!(agent.status()["repairs"], serde_json::json!({}));
}

/// Resets the connection from one end, and returns the client's port.
fn reset(pair: Pair, from_client: bool) -> u16 {
    let port = pair.local().port();
    let (from, mut to) = if from_client { (pair.client, pair.server) } else { (pair.server, pair.client) };
    from.set_linger(Some(Duration::ZERO)).unwrap();
    drop(from);
    assert_eq!(to.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    port
}

fn wait_shortened(world: &World, family: Family, port: u16) {
    wait_for("the entry to be shortened", || entry(world, family, port).is_none_or(|(seconds, _)| seconds <= 300));
}

#[test]
fn a_reset_does_not_leave_its_entry_for_days() {
    Mode::each(|mode| {
        let world = World::new(mode);
        let pod = world.pod();
        let live = world.masqueraded(&pod, Protocol::Tcp, Family::V4);
        let ports = world.in_both_families(|world, family| {
            [true, false]
                .map(|from_client| (family, reset(world.masqueraded(&pod, Protocol::Tcp, family), from_client)))
        });
        ports.into_iter().flatten().for_each(|(family, port)| wait_shortened(&world, family, port));
        chat(&live);
        wait_for("a live entry to be long", || entry(&world, Family::V4, live.local().port()).unwrap().0 > 3600);
    });
}

#[test]
fn an_entry_reset_while_the_agent_was_away_is_shortened_when_it_returns() {
    let mut world = World::new(Mode::On);
    let pod = world.pod();
    let pairs = world.in_both_families(|world, family| (family, world.masqueraded(&pod, Protocol::Tcp, family)));
    world.agent.terminate();
    let ports = pairs.map(|(family, pair)| (family, reset(pair, false)));
    for (family, port) in ports {
        let (seconds, state) = entry(&world, family, port).unwrap();
        assert!(seconds > 3600, "the fault is gone: {state} for {seconds} s");
    }
    world.agent.restart();
    ports.into_iter().for_each(|(family, port)| wait_shortened(&world, family, port));
}

/// Sends a RST that the pod ignores, and that conntrack cannot judge.
fn stray_reset(world: &World, pair: &Pair) {
    let outside = &world.node.outside;
    let reset = Crafted {
        macs: [world.node.mac("eth0"), outside.mac("lan")],
        tcp_flags: Crafted::RST,
        ..Crafted::new(Protocol::Tcp, pair.called(), pair.source(), b"")
    };
    Capture::start(outside, "lan").inject(&reset.frame());
}

#[test]
fn a_connection_that_outlives_a_reset_or_reuses_its_tuple_keeps_its_entry_and_the_fast_path() {
    let mut world = World::on(Node::new(), Mode::On, &["--random-fully=false"]);
    let pod = world.pod();
    for family in Family::BOTH {
        let server = Listener::bind(Protocol::Tcp, &world.node.outside, SocketAddr::new(family.masqueraded(), 0));
        let open = |port| server.pair(&pod, Some(SocketAddr::new(pod.ip(family), port)), server.address);
        let [survivor, first, marker] = [40_000, 40_001, 40_002].map(open);
        [&survivor, &first, &marker].into_iter().for_each(|pair| world.carries(&pod, || chat(pair)));
        world.agent.terminate();
        stray_reset(&world, &survivor);
        reset(first, true);
        let second = open(40_001);
        [&survivor, &second].into_iter().for_each(chat);
        let marker = reset(marker, true);
        world.agent.restart();

        wait_shortened(&world, family, marker);
        for pair in [&survivor, &second] {
            assert!(entry(&world, family, pair.local().port()).unwrap().0 > 3600, "{}", pair.local());
            world.carries(&pod, || chat(pair));
        }
    }
}

#[test]
fn a_connection_of_the_last_release_is_carried_and_its_reset_is_noted() {
    let node = Node::new();
    let mut world = World { mode: Mode::On, agent: Mode::On.agent(&node).program(released("berth")).start(), node };
    let pod = world.pod();
    let pairs = world.in_both_families(|world, family| (family, world.masqueraded(&pod, Protocol::Tcp, family)));
    world.agent.terminate();
    world.agent = Mode::On.agent(&world.node).start();
    for (family, pair) in pairs {
        world.carries(&pod, || chat(&pair));
        wait_shortened(&world, family, reset(pair, false));
    }
}

#[test]
fn a_half_closed_connection_goes_on_and_ends_in_the_usual_states() {
    invisible(|world, family| {
        let pod = world.pod();
        let pair = world.masqueraded(&pod, Protocol::Tcp, family);
        let port = pair.local().port();
        let wait_state = |state| wait_for(state, || entry(world, family, port).is_some_and(|entry| entry.1 == state));
        pair.client.shutdown(Shutdown::Write).unwrap();
        assert_eq!((&pair.server).read(&mut [0]).unwrap(), 0);
        (0..40).for_each(|_| deliver(&pair.server, &pair.client, &[1; 1000]).unwrap());
        wait_state("CLOSE_WAIT");
        pair.server.shutdown(Shutdown::Write).unwrap();
        assert_eq!((&pair.client).read(&mut [0]).unwrap(), 0);
        wait_state("TIME_WAIT");
    });
}
