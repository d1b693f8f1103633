//! Checks of the source that the partner sees.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use berth_tests::cluster::{Gateways, Member};
use berth_tests::lab::{Capture, Connection, Family, Netns, Pod, Protocol, Run, binary, wait_for};
use serde_json::Value;

/// UDP sends one datagram, so the very first packet must get through.
#[track_caller]
pub fn assert_seen_at(client: &Netns, server: SocketAddr, expected: IpAddr) {
    for protocol in [Protocol::Udp, Protocol::Tcp] {
        assert_eq!(
            Connection::open(client, protocol, server).unwrap().source.ip(),
            expected,
            "{protocol:?} to {server}"
        );
    }
}

#[track_caller]
pub fn assert_seen(lab: &Gateways, client: &Netns, expected: &[IpAddr]) {
    expected.iter().for_each(|address| assert_seen_at(client, lab.server(Family::of(*address)), *address));
}

pub fn try_call(client: &Netns, protocol: Protocol, server: SocketAddr) -> Option<IpAddr> {
    Some(Connection::over(protocol.socket(client, server).ok()?, server, Duration::from_millis(100)).ok()?.source.ip())
}

#[track_caller]
pub fn wait_seen(lab: &Gateways, client: &Netns, expected: &[IpAddr]) {
    for address in expected {
        let server = lab.server(Family::of(*address));
        wait_for(&format!("the partner to see {address}"), || {
            try_call(client, Protocol::Udp, server) == Some(*address)
        });
    }
}

pub fn addresses_of(member: &Member) -> [IpAddr; 2] {
    Family::BOTH.map(|family| member.node.ip(family))
}

pub fn capture(lab: &Gateways) -> Capture {
    Capture::start(lab.outside(), "lan")
}

/// The source of every packet that was on its way to the partner.
pub fn sources(lab: &Gateways, capture: &mut Capture) -> BTreeSet<IpAddr> {
    let servers = Family::BOTH.map(|family| lab.server(family));
    capture.packets().iter().filter(|it| servers.contains(&it.destination)).map(|it| it.source.ip()).collect()
}

#[track_caller]
pub fn metric(member: &Member, series: &str) -> f64 {
    let text = member.agent().get("/metrics").unwrap().1;
    text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok()).expect(series)
}

/// Waits until the pod's node counts a dropped packet for this cause.
#[track_caller]
pub fn wait_dropped(lab: &Gateways, member: &Member, pod: &Pod, family: Family, cause: &str) {
    let count = || metric(member, &format!("berth_egress_dropped_packets_total{{reason=\"{cause}\"}}"));
    for protocol in Protocol::BOTH {
        let before = count();
        wait_for(&format!("a drop for {cause}"), || {
            try_call(pod, protocol, lab.server(family)).is_none() && count() > before
        });
    }
}

pub fn explain(member: &Member, pod: &Pod, destination: IpAddr) -> Value {
    let mut command = member.node.command(binary("berth"));
    command.env("BERTH_SOCKET", member.node.socket()).args([
        "explain",
        &pod.name,
        &destination.to_string(),
        "-o",
        "json",
    ]);
    serde_json::from_slice(&command.output().unwrap().stdout).unwrap()
}

/// Whatever the node's kernel has for egress policy.
pub fn traces(member: &Member) -> Vec<String> {
    let mut all = member.node.command("sh");
    let script = "nft list ruleset; ip link; ip rule; ip -6 rule; ip route show table all; ip neigh; ip neigh show proxy; bridge fdb";
    let is_trace = |line: &&str| {
        ["egress_", "gateway_", "table arp", "vx-eg", " 124700", " 240.", ":be47:", "proxy\n"]
            .iter()
            .any(|it| format!("{line}\n").contains(it))
            || line.contains("dev vx-berth dst") && line.contains(" vni ")
    };
    all.args(["-c", script]).run().lines().filter(is_trace).map(String::from).collect()
}

pub fn is_exported(member: &Member, address: IpAddr) -> bool {
    let family = Family::of(address).pick("-4", "-6");
    !member.node.sh(&format!("ip {family} route show table 100 {address} || true")).is_empty()
}
