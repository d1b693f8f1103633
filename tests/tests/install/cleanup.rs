//! `berth cleanup` on lab nodes, each with folders of its own.

use std::fs;
use std::process::Command;

use berth_tests::lab::{Echo, Family, Launch, Node, Protocol, Run, binary, source_seen, wait_for};

use crate::{assert_says, said};

fn folders(node: &Node) -> [String; 2] {
    ["bin", "conf"].map(|kind| format!("--cni-{kind}-dir={}", node.dir.join(kind).display()))
}

fn installing(node: &Node) -> Launch {
    node.agent().args(folders(node))
}

fn arguments(node: &Node) -> Vec<String> {
    let locations = [("socket", node.socket()), ("state-dir", node.state_dir()), ("bpffs", node.bpffs())];
    let locations = locations.map(|(flag, path)| format!("--{flag}={}", path.display()));
    ["cleanup".to_owned()].into_iter().chain(locations).chain(folders(node)).collect()
}

fn cleanup(node: &Node, flags: &str) -> Command {
    let mut command = node.command(binary("berth"));
    command.args(arguments(node)).args(flags.split_whitespace());
    command
}

/// All that cleanup might wrongly leave or take.
fn census(node: &Node) -> String {
    node.sh(&format!(
        "ip -br link; ip -br address; nft list ruleset; tc qdisc
         for side in ingress egress; do tc filter show dev eth0 $side; done
         for family in -4 -6; do ip $family route show table all; ip $family rule; ip $family neighbour show proxy; done
         cd '{}'; find bin conf state run bpffs | sort",
        node.dir.display()
    ))
}

/// Others' things, as like berth's as they can be.
fn add_bystanders(node: &Node) {
    node.ip_batch(
        "link add berthday0 type veth peer name berth-peer
         link add berth0123456789 type bridge
         link add vx-other type vxlan id 7 dstport 8472
         route add 10.77.0.0/24 via 192.0.2.1 metric 2048
         route add unreachable 10.78.0.0/24 metric 4096 protocol 191
         route add fd00:77::/64 via 2001:db8::1 table 77
         rule add from 10.77.0.0/24 table 77 priority 32700
         neighbour add proxy 192.0.2.77 dev eth0",
    );
    node.nft("table ip berth { chain kept { }; }; table inet other { chain kept { }; }");
    node.sh(&format!(
        "cd '{}'; mkdir bin conf state; tc qdisc add dev berthday0 clsact
         touch bin/portmap conf/50-other.conflist state/notes state/state.db.bak run/other.sock
         bpftool map create bpffs/berth-other type array key 4 value 4 entries 1 name other",
        node.dir.display()
    ));
}

fn leaves_the_node_as_it_was(hook: &str, prepare: impl Fn(&Node)) {
    let [node, peer] = Node::several();
    add_bystanders(&node);
    prepare(&node);
    // Forwarding stays on after a cleanup, and brings anycast routes.
    node.set_sysctl("ipv6/conf/all/forwarding", "1");
    let before = census(&node);

    let mut agent = installing(&node).peered(&node, &peer).args(["--tunnel=always", "--fast-path-hook", hook]).start();
    let pods = [node.add_pod(), node.add_pod(), node.add_pod()];
    pods.iter().for_each(|pod| agent.wait_hooked(pod));
    let server = Echo::start(&node.outside, Family::V4.masqueraded());
    source_seen(&pods[0], Protocol::Udp, server.address).unwrap();
    source_seen(&node, Protocol::Udp, server.address).unwrap();
    agent.terminate();
    // What an announced claim, a DEL that found no agent, a rename and a damaged store leave.
    node.ip_batch("neighbour add proxy 192.0.2.78 dev eth0 protocol 98");
    node.del_pod(&pods[1]);
    node.ip_batch(&format!("link set {0} down\nlink set {0} name renamed", pods[2].host_interface()));
    fs::write(node.state_dir().join("state.db.damaged-1"), "").unwrap();
    assert_says(&census(&node), &["vx-berth", "lookup 48711", "table inet berth", "tombstones/"]);
    let pins = fs::read_dir(node.bpffs().join("berth/links")).into_iter().flatten().flatten();
    let links: Vec<_> =
        pins.map(|pin| node.json(&format!("bpftool -j link show pinned {}", pin.path().display()))).collect();
    assert!(!links.is_empty() || census(&node).contains("berth_from_net"), "the programs are attached");

    let shown = said(&mut cleanup(&node, "--yes"), true);
    assert_says(&shown, &[pods[0].host_interface(), "inet berth", "04-berth.conflist", "Sysctls stay", "Removed."]);
    // The kernel lets go of an unpinned link a moment later.
    wait_for("the programs to go", || {
        links.iter().all(|link| !node.succeeds(&format!("bpftool link show id {}", link["id"].as_u64().unwrap())))
    });
    assert_eq!(census(&node), before);
    let flows = node.sh("conntrack -L 2>/dev/null");
    assert!(!flows.contains(&pods[0].ip(Family::V4).to_string()), "{flows}");
    assert_says(&flows, &[&format!("src={}", node.ip(Family::V4))]);
    assert_says(&said(&mut cleanup(&node, ""), true), &["Nothing of berth's"]);
}

#[test]
fn cleanup_leaves_the_node_as_it_was_before_berth() {
    leaves_the_node_as_it_was("auto", |_| {});
}

#[test]
fn cleanup_removes_the_qdisc_that_berth_added() {
    leaves_the_node_as_it_was("clsact", |_| {});
}

#[test]
fn cleanup_keeps_a_qdisc_that_was_there_before() {
    leaves_the_node_as_it_was("clsact", |node| drop(node.sh("tc qdisc add dev eth0 clsact")));
}

#[test]
fn cleanup_changes_nothing_while_an_agent_runs_or_without_consent() {
    let node = Node::new();
    let mut agent = installing(&node).start();
    let pod = node.add_pod();
    agent.wait_hooked(&pod);
    assert_says(&said(&mut cleanup(&node, "--yes"), false), &["an agent is listening", "stop it first"]);
    assert_says(&said(&mut cleanup(&node, "--dry-run"), true), &[pod.host_interface()]);
    fs::remove_file(node.socket()).unwrap();
    assert_says(&said(&mut cleanup(&node, "--yes"), false), &["while an agent runs"]);

    agent.terminate();
    let before = census(&node);
    assert_says(&before, &[pod.host_interface(), "table inet berth"]);
    assert_says(&said(&mut cleanup(&node, ""), false), &[pod.host_interface(), "no terminal", "--yes"]);
    let line = format!("{} {}", binary("berth").display(), arguments(&node).join(" "));
    let on_a_terminal = |answer: &[u8]| node.command("script").args(["-qec", &line, "/dev/null"]).attempt(answer);
    assert!(!on_a_terminal(b"\n").status.success());
    assert_eq!(census(&node), before);
    assert!(on_a_terminal(b"y\n").status.success());
    assert!(!node.state_dir().exists() && !pod.succeeds("ip link show eth0"));
}

#[test]
fn cleanup_goes_on_after_an_error_and_can_be_repeated() {
    let node = Node::new();
    installing(&node).start().terminate();
    let plugin = node.dir.join("bin/berth-cni");
    fs::remove_file(&plugin).and_then(|()| fs::create_dir(&plugin)).unwrap();
    assert_says(&said(&mut cleanup(&node, "--yes"), false), &["cannot remove the file", "berth-cni", "run it again"]);
    assert!(!node.succeeds("nft list table inet berth") && !node.state_dir().exists());

    fs::remove_dir(&plugin).and_then(|()| fs::write(&plugin, "")).unwrap();
    cleanup(&node, "--yes").run();
    assert!(!plugin.exists());
}

#[test]
fn cleanup_keeps_a_plugin_that_serves_another_socket() {
    let node = Node::new();
    installing(&node).env("BERTH_SOCKET", &node.dir.join("run/other.sock").to_string_lossy()).start().terminate();
    assert_says(&said(&mut cleanup(&node, "--yes"), false), &["other.sock", "--socket"]);
    assert!(node.dir.join("bin/berth-cni").exists() && node.dir.join("conf/04-berth.conflist").exists());
}
