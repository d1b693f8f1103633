//! Which pod a masqueraded connection came from.

use std::fs;
use std::net::UdpSocket;

use berth_tests::lab::{Agent, Family, Node, Pair, Pod, Protocol, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{ask, at_this_time, named};

fn start(node: &Node, flags: &str) -> Agent {
    let agent = node.agent().args(["--flow-log=translated"]).args(flags.split_whitespace()).start();
    wait_recording(node);
    agent
}

fn wait_recording(node: &Node) {
    wait_for("the flow log", || ask(node, "192.0.2.11:1 --at=now")[1].is_empty());
}

fn call_out(node: &Node, pod: &Pod, protocol: Protocol, family: Family) -> Pair {
    Pair::open(protocol, pod, &node.outside, family.masqueraded())
}

/// Begins a connection to each of these ports.
fn spray(pod: &Pod, to: std::net::IpAddr, ports: std::ops::Range<u16>) {
    let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    ports.for_each(|port| _ = socket.send_to(b"x", (to, port)).unwrap());
}

#[test]
fn a_masqueraded_port_leads_to_its_pod_also_after_both_have_gone() {
    let node = Node::new();
    let agent = start(&node, "");
    let pod = node.add_pod();
    let pairs =
        Family::BOTH.map(|family| Protocol::BOTH.map(|protocol| (protocol, call_out(&node, &pod, protocol, family))));
    let (exempt, meanwhile) = (Pair::open(Protocol::Tcp, &pod, &node.outside, Family::V4.exempt()), at_this_time());
    let entry = |pair: &Pair| ask(&node, format!("{} --to={} {meanwhile}", pair.source(), pair.called()))[0][0].clone();
    for (protocol, pair) in pairs.as_flattened() {
        let seen = entry(pair);
        assert_eq!(
            ["pod", "source", "port", "protocol", "until"].map(|key| seen[key].clone()),
            [
                json!(format!("default/{}", pod.name)),
                json!(pair.local()),
                json!(pair.source().port()),
                json!(protocol.name()),
                Value::Null
            ]
        );
    }
    node.del_pod(&pod);
    for (_, pair) in pairs.as_flattened() {
        wait_for("the connection's end", || entry(pair)["until"].is_string());
        assert_eq!(entry(pair)["endedLater"], false);
        assert_eq!(named(&node, format!("{} --to={} --at=now", pair.source(), pair.called())), [""; 0]);
    }

    let lines: Vec<Value> = agent.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let of_kind = |kind: &str| Vec::from_iter(lines.iter().filter(|it| it["record"] == kind));
    assert_eq!(
        ["addressAssigned", "flowStarted", "addressReleased", "flowEnded"].map(|it| of_kind(it).len()),
        [2, 4, 2, 4]
    );
    assert!(of_kind("flowStarted").iter().all(|it| it["pod"] == format!("default/{}", pod.name)));
    assert!(lines.iter().all(|it| it["source"] != json!(exempt.local())));
}

#[test]
fn without_a_destination_every_pod_that_shared_the_port_is_named() {
    let node = Node::new();
    let _agent = start(&node, "--to-ports=4000");
    let pods = [node.add_pod(), node.add_pod()];
    let pairs = pods.each_ref().map(|pod| call_out(&node, pod, Protocol::Tcp, Family::V4));
    let mut both = named(&node, "192.0.2.11:4000 --at=now");
    both.sort_by_key(|name| *name != pods[0].name);
    assert_eq!(both, [&*pods[0].name, &*pods[1].name]);
    for (pod, pair) in pods.iter().zip(pairs) {
        assert_eq!(named(&node, format!("192.0.2.11:4000 --at=now --to={}", pair.called())), [&*pod.name]);
    }
    assert_eq!(named(&node, "192.0.2.11:4001 --at=now"), [""; 0]);
}

#[test]
fn connections_outlast_a_restart_and_the_time_between_is_a_gap() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let pod = node.add_pod();
    let [entries, gaps] = ask(&node, "192.0.2.11");
    assert_eq!((entries.len(), [&gaps[1]["from"], &gaps[1]["until"]]), (0, [&Value::Null; 2]));
    agent.terminate();
    agent = start(&node, "");
    let (early, before) = (call_out(&node, &pod, Protocol::Tcp, Family::V4), at_this_time());
    agent.terminate();
    // This one sends no event when it ends.
    let (silent, meanwhile) = (call_out(&node, &pod, Protocol::Udp, Family::V4), at_this_time());
    agent.restart();
    wait_recording(&node);

    let about = |pair: &Pair, at: &str| format!("{} --to={} {at}", pair.source(), pair.called());
    let after = at_this_time();
    for (pair, at) in [(&early, &before), (&early, &after), (&silent, &after)] {
        assert_eq!(named(&node, about(pair, at)), [&*pod.name]);
    }
    assert_eq!(ask(&node, about(&early, &meanwhile)).map(|it| it.len()), [1, 1]);
    assert_eq!(ask(&node, about(&silent, &meanwhile)).map(|it| it.len()), [0, 1]);
    node.sh("conntrack -F");
    let [early, silent] = [early, silent].map(|pair| ask(&node, about(&pair, &after))[0][0].clone());
    assert!(early["until"].is_string() && silent["until"].is_string(), "{early} {silent}");
    assert_eq!([&early["beganEarlier"], &early["endedLater"], &silent["beganEarlier"]], [false, false, true]);
}

#[test]
fn lost_events_are_a_gap_and_untranslated_connections_cause_none() {
    let node = Node::new();
    let mut agent = start(&node, "");
    let pod = node.add_pod();
    let mut flood_unheard = |to| {
        agent.signal(Signal::SIGSTOP);
        spray(&pod, to, 1..30_000);
        let meanwhile = at_this_time();
        node.sh("conntrack -F");
        agent.signal(Signal::SIGCONT);
        wait_recording(&node);
        ask(&node, format!("192.0.2.11:1 {meanwhile}"))[1].len()
    };
    assert_eq!([Family::V4.exempt(), Family::V4.masqueraded()].map(&mut flood_unheard), [0, 1]);
    assert!(agent.log().contains("faster than the agent could write"));

    node.set_sysctl("netfilter/nf_conntrack_events", "0");
    assert_eq!(ask(&node, "192.0.2.11:1 --at=now")[1].len(), 1);
    agent.wait_status("a notice", |it| it["notices"].to_string().contains("nf_conntrack_events is 0"));
}

#[test]
fn the_log_keeps_to_its_size_and_still_shows_a_connection_that_is_older() {
    let node = Node::new();
    let _agent = start(&node, "--history-size=1Mi");
    let pod = node.add_pod();
    let (lasting, early) = (call_out(&node, &pod, Protocol::Tcp, Family::V4), at_this_time());
    for _ in 0..12 {
        spray(&pod, Family::V4.masqueraded(), 1..1000);
        node.sh("conntrack -D -p udp >/dev/null");
        wait_recording(&node);
    }
    let files = fs::read_dir(node.state_dir().join("history")).unwrap().map(Result::unwrap);
    let logs = files.filter(|file| file.file_name().to_string_lossy().starts_with("flows-"));
    let bytes: u64 = logs.map(|file| file.metadata().map_or(0, |it| it.len())).sum();
    assert!((1 << 19..=3 << 18).contains(&bytes), "{bytes}");
    let about = format!("{} --to={}", lasting.source(), lasting.called());
    assert_eq!(named(&node, format!("{about} --at=now")), [&*pod.name]);
    assert_eq!(ask(&node, format!("{about} {early}"))[1][0]["from"], Value::Null);
}
