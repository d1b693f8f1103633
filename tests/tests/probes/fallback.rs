//! `--tunnel auto` on a link that drops pods' addresses.

use berth_tests::lab::{Connection, Echo, Family, Flow, Protocol};

use crate::support::{DROP_PODS, FALLBACK, Site};

fn is_tunnelled(site: &Site, at: usize) -> [bool; 2] {
    Family::BOTH.map(|family| {
        let show = format!("ip {} route show {}", family.pick("-4", "-6"), site.nodes[1 - at].block(family));
        site.nodes[at].sh(&show).contains("vx-berth")
    })
}

#[test]
fn nodes_move_to_the_tunnel_and_running_pods_carry_on_with_their_mtu() {
    let site = Site::new(&[]);
    let servers = Family::BOTH.map(|family| Echo::start(&site.pods[1], site.pods[1].ip(family)));
    let open = |server: &Echo| Connection::open(&site.pods[0], Protocol::Tcp, server.address).unwrap();
    let old = servers.each_ref().map(open);
    // So that the fast path has them.
    old.iter().for_each(|connection| connection.round_trips(100, 60_000).unwrap());

    site.filter_link(DROP_PODS);
    for agent in &site.agents {
        let status = agent.wait_condition(FALLBACK, "True", "SomePeers");
        assert!(status.message(FALLBACK).contains("the link drops pods' addresses"), "{status}");
    }
    site.assert_pods_meet();
    for connection in old.into_iter().chain(servers.each_ref().map(open)) {
        connection.round_trips(500, 60_000).unwrap();
    }
    assert_eq!(site.pods[0].json("ip -j link show eth0")[0]["mtu"], 1500);
    site.wait_healthy();
}

#[test]
fn the_move_lasts_through_a_mended_link_and_a_restart_until_an_operator_undoes_it() {
    let mut site = Site::new(&[]);
    site.filter_link(DROP_PODS);
    site.agents.iter().for_each(|agent| _ = agent.wait_condition(FALLBACK, "True", "SomePeers"));
    site.assert_pods_meet();

    site.filter_link("");
    let server = Echo::start(&site.pods[1], site.pods[1].ip(Family::V4));
    let flow = Flow::start(&site.pods[0], Protocol::Udp, server.address);
    site.agents.iter_mut().for_each(|agent| agent.restart());
    site.wait_healthy();
    flow.advance(100);
    flow.stop().assert_unbroken();
    assert_eq!([0, 1].map(|at| is_tunnelled(&site, at)), [[true; 2]; 2]);

    for mode in ["never", "auto"] {
        site.agents[0].terminate();
        site.agents[0] = site.nodes[0].agent().peered(&site.nodes[0], &site.nodes[1]).args(["--tunnel", mode]).start();
    }
    assert_eq!((is_tunnelled(&site, 0), site.agents[0].status().condition(FALLBACK)), ([false; 2], ("", "")));
}
