//! Rules that someone else flushed or changed.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use berth_tests::lab::{Capture, Echo, Family, Node, Pod, Protocol, Reply, wait_for};
use berth_tests::masquerade::{Mode, Probe, Site};
use nix::sys::signal::Signal;

use crate::support::{TableHolder, ip};

in_both_modes!(
    programmed_is_false_while_flushed_rules_cannot_be_put_back,
    flows_begun_while_the_rules_were_gone_recover,
    tampered_rules_and_sets_are_repaired,
    tampering_while_the_agent_was_down_is_repaired,
);

/// Only a notification can start a repair in time.
const NO_RESYNC: &[&str] = &["--resync-interval=3600"];

fn programmed_is_false_while_flushed_rules_cannot_be_put_back(mode: Mode) {
    let site = Site::with_flags(mode, NO_RESYNC);
    let holder = TableHolder::new(&site.node);
    let status = site.agent.wait_condition("Programmed", "False", "RulesFailed");
    if mode == Mode::Full {
        assert_eq!(status.condition("Allocated").0, "True");
    }
    drop(holder);
    let status = site.agent.wait_condition("Programmed", "True", "InSync");
    assert!(status["repairs"]["rules"].as_u64() >= Some(1), "{status}");
    assert!(site.has_usual_policy());
}

fn flows_begun_while_the_rules_were_gone_recover(mode: Mode) {
    let mut site = Site::with_flags(mode, NO_RESYNC);
    let servers = Family::BOTH.map(|family| Echo::start(&site.node.outside, family.masqueraded()));
    let mut seen = Capture::start(&site.node.outside, "lan");
    // As on the internet, nothing finds its way back to a pod's own address.
    site.node.outside.nft(
        "table inet internet { chain early { type filter hook input priority 0;
             ip saddr 10.244.0.0/16 drop; ip6 saddr fd00:244::/32 drop; }; }",
    );
    site.agent.signal(Signal::SIGSTOP);
    // The reloaded firewall keeps NAT at work, so conntrack remembers these flows as untranslated.
    site.node.nft(
        "flush ruleset
         table inet firewall { chain late { type nat hook postrouting priority 100; meta mark 1 masquerade; }; }",
    );
    let mut flows = Vec::new();
    for server in servers.iter().map(|server| server.address) {
        let [tcp, udp] = Protocol::BOTH.map(|protocol| protocol.socket(&site.pod, server).unwrap());
        tcp.connect_timeout(&server.into(), Duration::from_millis(1)).unwrap_err();
        udp.connect(&server.into()).and_then(|()| (&udp).write_all(b"early")).unwrap();
        for socket in [tcp, udp] {
            let local: SocketAddr = socket.local_addr().unwrap().as_socket().unwrap();
            seen.wait_packet("an untranslated packet", |packet| packet.source == local);
            socket.set_nonblocking(true).unwrap();
            flows.push(socket);
        }
    }
    site.agent.signal(Signal::SIGCONT);

    for mut socket in &flows {
        let what = format!("an answer to {socket:?}");
        wait_for(&what, || socket.write(b"again").is_ok() && socket.read(&mut [0; 128]).is_ok_and(|length| length > 0));
    }
    assert!(site.node.nft("list tables").contains("firewall"), "the firewall's own table must stay");
}

/// The name of the set that holds the usual policy's exempt range of a family.
fn exempt_set(node: &Node, family: Family) -> String {
    let table = node.json("nft -j list table inet berth");
    let mut sets = table["nftables"].as_array().unwrap().iter().map(|object| &object["set"]);
    let set = sets.find(|set| set["elem"].to_string().contains(family.pick("10.99.0.0", "fd00:99::")));
    set.and_then(|set| set["name"].as_str()).expect("a set holds the exempt range").to_owned()
}

/// Changes that each break the usual policy.
fn tamperings(node: &Node) -> Vec<String> {
    let [v4, v6] = Family::BOTH.map(|family| exempt_set(node, family));
    vec![
        "flush chain inet berth postrouting".to_owned(),
        "insert rule inet berth postrouting accept".to_owned(),
        format!("add element inet berth {v4} {{ 203.0.113.0/24 }}"),
        format!("flush set inet berth {v6}"),
        "add table inet berth { flags dormant; }".to_owned(),
        "add chain inet berth extra { type nat hook postrouting priority 90; }
         add rule inet berth extra meta l4proto udp masquerade"
            .to_owned(),
        "delete table inet berth".to_owned(),
    ]
}

fn tampered_rules_and_sets_are_repaired(mode: Mode) {
    let site = Site::with_flags(mode, NO_RESYNC);
    let repairs = || site.agent.status()["repairs"]["rules"].as_u64().unwrap_or_default();
    for tampering in tamperings(&site.node) {
        let before = repairs();
        site.node.nft(&tampering);
        wait_for(&format!("the repair of `{tampering}`"), || repairs() > before && site.has_usual_policy());
    }
    site.agent.wait_condition("Programmed", "True", "InSync");
}

fn tampering_while_the_agent_was_down_is_repaired(mode: Mode) {
    let mut site = Site::with_flags(mode, NO_RESYNC);
    for tampering in tamperings(&site.node) {
        site.agent.terminate();
        site.node.nft(&tampering);
        assert!(!site.has_usual_policy(), "`{tampering}` did no harm");
        site.agent.restart();
        assert!(site.has_usual_policy(), "`{tampering}` was not repaired");
    }
}

#[test]
fn add_waits_for_the_rules() {
    let node = Node::new();
    let holder = TableHolder::new(&node);
    let agent = node.agent().spawn();
    agent.wait_condition("Programmed", "False", "RulesFailed");
    assert_eq!(agent.get("/readyz").unwrap().0, 503);
    node.cni("ADD", &Pod::new()).set("waitSeconds", 1).run().error(11);

    let (pod, probe) = (Pod::new(), Probe::new(&node));
    let waiting = node.cni("ADD", &pod).set("waitSeconds", 120).spawn();
    drop(holder);
    Reply::of(waiting).ok();
    for destination in [ip("203.0.113.1"), ip("2001:db8:ffff::1")] {
        assert_eq!(probe.source(&pod, destination).ip(), node.ip(Family::of(destination)));
    }
}
