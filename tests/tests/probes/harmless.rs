//! What probes must not do: touch pods, take addresses, or blame this node for another's state.

use berth_tests::lab::{Capture, Family, Node, Packet, released, wait_for};
use serde_json::json;

use crate::support::{FALLBACK, PROBE_PORT, REACHABLE, Site};

/// More than the lost rounds that make a fault.
const ROUNDS: usize = 10;

fn is_probe(packet: &Packet) -> bool {
    packet.destination.port() == PROBE_PORT
}

/// Waits until the first node has sent this many small IPv4 probes. It must be healthy throughout.
fn wait_rounds(site: &Site, count: usize) -> Capture {
    let mut wire = Capture::start(&site.nodes[0].outside, "port1");
    let is_counted =
        |it: &&Packet| is_probe(it) && it.source.ip() == site.nodes[0].block(Family::V4).addr() && it.bytes.len() < 100;
    wait_for("the probes", || {
        let status = site.agents[0].status();
        assert_eq!((status.condition(REACHABLE).0, status.condition(FALLBACK).0), ("True", ""), "{status}");
        wire.packets().iter().filter(is_counted).count() >= count
    });
    wire
}

#[test]
fn a_pod_that_has_the_borrowed_address_sees_nothing_of_the_probes() {
    let nodes = Node::several::<2>();
    // Only in a pooled block or one this small may a pod have the first address.
    let blocks = [["10.244.1.0/31", "fd00:244:1::/127"], ["10.244.2.0/31", "fd00:244:2::/127"]];
    let agents = [0, 1].map(|at| {
        let own = Family::BOTH.map(|family| format!("--node-address={}", nodes[at].ip(family)));
        let [v4, v6] = Family::BOTH.map(|family| nodes[1 - at].ip(family));
        let peer = format!("--peer={v4},{v6}={}", blocks[1 - at].join(","));
        nodes[at].agent().blocks(&blocks[at]).args(own).args([peer]).start()
    });
    let pods = [0, 1].map(|at| {
        let first = blocks[at].map(|block| block.split_once('/').unwrap().0);
        nodes[at].add_pod_with(|call| call.runtime_config("ips", json!(first)))
    });
    let site = Site { pods, agents, nodes };
    let mut inside = site.pods.each_ref().map(|pod| Capture::start(pod, "eth0"));
    site.assert_pods_meet();

    let mut wire = wait_rounds(&site, 3);
    for family in Family::BOTH {
        let ends = site.pods.each_ref().map(|pod| pod.ip(family));
        wire.wait_packet("a probe of full size", |it| {
            is_probe(it) && [it.source.ip(), it.destination.ip()] == ends && it.bytes.len() == 1500
        });
        wire.wait_packet("its answer", |it| it.source.port() == PROBE_PORT && it.source.ip() == ends[1]);
    }
    for capture in &mut inside {
        let is_stray =
            |it: &&Packet| [it.source, it.destination].iter().any(|end| end.port() == PROBE_PORT && it.protocol == 6);
        // The pods' own connections may have drawn that port.
        let stray = capture
            .packets()
            .iter()
            .filter(is_stray)
            .find(|it| [4, 8].iter().any(|at| it.transport()[*at..].starts_with(&[0xbe, 0x47])));
        assert!(stray.is_none(), "{stray:?}");
    }
    assert_eq!(site.agents[0].status()["blocks"][0]["used"], "1");
}

#[test]
fn a_peer_that_is_off_is_not_this_nodes_fault() {
    let site = Site::new(&[]);
    site.nodes[1].ip_batch("link set eth0 down");
    // Probes reach the wire only while the neighbour is known.
    let mac = site.nodes[1].json("ip -j link show eth0")[0]["address"].take();
    site.nodes[0]
        .ip_batch(&format!("neighbour replace 192.0.2.12 lladdr {} dev eth0 nud permanent", mac.as_str().unwrap()));
    wait_rounds(&site, 2 * ROUNDS);
}

#[test]
fn a_peer_answers_while_its_agent_is_away() {
    let mut site = Site::new(&[]);
    site.agents[1].kill();
    wait_rounds(&site, 3).wait_packet("an answer", |it| it.source.port() == PROBE_PORT);
}

#[test]
fn a_peer_of_the_last_release_is_not_this_nodes_fault() {
    let site = Site::with(|at, launch| if at == 1 { launch.program(released("berth")) } else { launch });
    wait_rounds(&site, ROUNDS);
}
