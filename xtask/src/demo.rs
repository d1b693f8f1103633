//! A tour of the real agent and plugin in throwaway namespaces, with no cluster.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};
use berth_tests::lab::{Agent, Connection, Echo, Family, Node, POLICY, Pod, Protocol, binary, source_seen, wait_for};

use crate::shell::{Run, cargo, is_rerun, rerun_as_root, say, target_dir};
use crate::tools;

/// The reverse of [`POLICY`].
const EDITED_POLICY: &str = "nonMasqueradeCIDRs: [203.0.113.0/24, '2001:db8:ffff::/64']\n";

pub fn run() -> Result<()> {
    if is_rerun() {
        return tour();
    }
    tools::programs(&[("ip", "iproute2"), ("nft", "nftables")])?;
    let given = env::var_os("BERTH_BIN_DIR");
    if given.is_none() {
        tools::programs(&[("cc", "build-essential")])?;
        say("building berth");
        cargo().args(["build", "--locked", "--package", "berth", "--bins"]).run()?;
    }
    let binaries = given.unwrap_or_else(|| target_dir().join("debug").into());
    say("going on as root, which network namespaces need; this machine's own network is not touched");
    rerun_as_root(&[("BERTH_BIN_DIR", &binaries)])
}

fn tour() -> Result<()> {
    let node = Node::new();
    let [v4, v6] = Family::BOTH;
    say(format!("made a node ({}, {}) and an outside host, each a network namespace", node.ip(v4), node.ip(v6)));
    say(format!("starting berth agent --pod-cidr {} --pod-cidr {} with this policy", node.block(v4), node.block(v6)));
    print!("    {POLICY}");
    let agent = node.agent().start();

    say("adding two pods through berth-cni");
    let [web, db] = ["web", "db"].map(|name| {
        let mut pod = Pod { name: name.into(), ..Pod::new() };
        pod.result = node.cni("ADD", &pod).run().ok();
        println!("    {name:3}  {}  {}", pod.ip(v4), pod.ip(v6));
        pod
    });

    let destinations = [v4.exempt(), v4.masqueraded(), v6.exempt(), v6.masqueraded()];
    let servers = destinations.map(|address| Echo::start(&node.outside, address));
    say("web calls the outside host");
    show_sources(&web, &servers, [true, false, true, false])?;

    say("editing the policy, with no restart");
    print!("    {EDITED_POLICY}");
    node.write_config(EDITED_POLICY);
    wait_for("the edit", || {
        source_seen(&web, Protocol::Tcp, servers[1].address).is_ok_and(|seen| seen.ip() == web.ip(v4))
    });
    show_sources(&web, &servers, [false, true, false, true])?;

    say("web and db exchange 5,000 messages");
    show_fast_path(&agent, &web, &db)?;

    say("berth status");
    Command::new(binary("berth")).arg("status").arg("--socket").arg(node.socket()).run()?;

    say("deleting the pods, stopping the agent and removing the namespaces");
    node.del_pod(&web);
    node.del_pod(&db);
    Ok(())
}

/// Prints the source that each server sees, and fails unless the `exempt` ones see the pod's.
fn show_sources(pod: &Pod, servers: &[Echo; 4], exempt: [bool; 4]) -> Result<()> {
    for (server, exempt) in servers.iter().zip(exempt) {
        let (destination, seen) =
            (server.address.ip(), Connection::open(pod, Protocol::Tcp, server.address)?.source.ip());
        let is_own = pod.ips().contains(&seen);
        let verdict = if is_own { "the pod's own address: exempt" } else { "the node's address: masqueraded" };
        println!("    {destination:16}  sees  {seen:15}  {verdict}");
        ensure!(is_own == exempt, "that is not what the policy says");
    }
    Ok(())
}

fn show_fast_path(agent: &Agent, client: &Pod, server: &Pod) -> Result<()> {
    let status = agent.wait_status("the fast path to settle", |status| {
        [client, server].iter().all(|pod| status.attachment(pod)["fastPath"] != "Pending")
    });
    let echo = Echo::start(server, server.ip(Family::V4));
    let connection = Connection::open(client, Protocol::Tcp, echo.address)?;
    let (outcome, traffic) = agent.traffic_during(client, || connection.round_trips(5000, 64));
    outcome?;
    let (fast, all) = (traffic.fast(), traffic.all());
    match status.condition("FastPath") {
        ("True", _) => println!("    eBPF forwarded {fast} of {all} packets"),
        _ => println!("    nftables forwarded them all: {}", status.message("FastPath")),
    }
    Ok(())
}
