//! What probes must not do: take addresses, or blame this node for another's state.

use berth_tests::lab::{Capture, Family, Packet, released, wait_for};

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
fn probes_go_in_each_family_at_full_size_and_take_no_address() {
    let site = Site::new(&[]);
    let mut wire = wait_rounds(&site, 1);
    for family in Family::BOTH {
        let ends = site.nodes.each_ref().map(|node| node.block(family).addr());
        wire.wait_packet("a probe of full size", |it| {
            is_probe(it) && [it.source.ip(), it.destination.ip()] == ends && it.bytes.len() == 1500
        });
        wire.wait_packet("its answer", |it| it.source.port() == PROBE_PORT && it.source.ip() == ends[1]);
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
    wait_rounds(&site, 2).wait_packet("an answer", |it| it.source.port() == PROBE_PORT);
}

#[test]
fn a_peer_of_the_last_release_is_not_this_nodes_fault() {
    let site = Site::with(|at, launch| if at == 1 { launch.program(released("berth")) } else { launch });
    wait_rounds(&site, ROUNDS);
}
