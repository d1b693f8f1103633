//! Compares the pods that should exist with the agent's account and with the kernel.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs;
use std::net::IpAddr;
use std::time::Instant;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use serde_json::Value;

use crate::lab::{Agent, Connection, Echo, Family, Netns, Node, PATIENCE, Pod, Protocol, Run, Status, wait_within};

/// Polls until `probe` succeeds, or panics with its last error.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Result<T>) -> T {
    let start = Instant::now();
    let outcome = wait_within(PATIENCE * 10, "a verdict", || {
        let is_last = start.elapsed() > PATIENCE;
        Some(probe()).filter(|outcome| outcome.is_ok() || is_last)
    });
    match outcome {
        Ok(value) => value,
        Err(error) => panic!("after {PATIENCE:?}: {error:#}"),
    }
}

/// Waits until the node has these pods and nothing of any other. A doubled address fails at once.
#[track_caller]
pub fn wait_exactly<'a>(node: &Node, agent: &Agent, pods: impl IntoIterator<Item = &'a Pod>) -> Status {
    let pods: Vec<&Pod> = pods.into_iter().collect();
    let mut given = BTreeSet::new();
    for address in pods.iter().flat_map(|pod| pod.ips()) {
        assert!(given.insert(address), "{address} was given to two live pods");
    }
    eventually(|| {
        let status = agent.status();
        check_status(&status, &pods, &given)?;
        check_kernel(node, &pods)?;
        Ok(status)
    })
}

fn same<T: Ord + Debug>(what: &str, found: impl Iterator<Item = T>, wanted: impl Iterator<Item = T>) -> Result<()> {
    let (found, wanted): (BTreeSet<T>, BTreeSet<T>) = (found.collect(), wanted.collect());
    let (extra, missing) = (found.difference(&wanted), wanted.difference(&found));
    ensure!(found == wanted, "{what}: extra {:?}, missing {:?}", Vec::from_iter(extra), Vec::from_iter(missing));
    Ok(())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Each address with the veth that should lead to it.
fn owners<'a>(pods: &'a [&Pod]) -> impl Iterator<Item = (String, &'a str)> {
    pods.iter().flat_map(|pod| pod.ips().into_iter().map(|address| (address.to_string(), pod.host_interface())))
}

fn check_status(status: &Status, pods: &[&Pod], given: &BTreeSet<IpAddr>) -> Result<()> {
    let listed = status.attachments().iter().flat_map(|entry| {
        items(&entry["addresses"]).map(|address| (text(address).to_owned(), text(&entry["hostInterface"])))
    });
    same("the status's attachments", listed, owners(pods))?;
    for block in items(&status["blocks"]) {
        let cidr: IpNet = text(&block["cidr"]).parse()?;
        let used = given.iter().filter(|address| cidr.contains(*address)).count();
        ensure!(block["used"] == *used.to_string(), "{used} addresses are in use, but the status says {block}");
    }
    ensure!(status.condition("Programmed").0 == "True", "not Programmed: {}", status.message("Programmed"));
    Ok(())
}

fn check_kernel(node: &Node, pods: &[&Pod]) -> Result<()> {
    let commands = b"link show\nroute show table all proto 98\n";
    let output = node.command("ip").args(["-j", "-batch", "-"]).attempt(commands).stdout;
    let lists: Vec<Value> = serde_json::Deserializer::from_slice(&output).into_iter().collect::<Result<_, _>>()?;
    let [links, routes] = &lists[..] else { anyhow::bail!("ip could not list the links and routes") };
    let is_pods = |name: &str| name.starts_with("berth") && !["berth-probe", "berth-inject"].contains(&name);
    let veths = items(links).map(|link| text(&link["ifname"])).filter(|name| is_pods(name));
    same("veths", veths, pods.iter().map(|pod| pod.host_interface()))?;
    let routes = items(routes).map(|route| (text(&route["dst"]).to_owned(), text(&route["dev"])));
    same("routes to pods", routes.filter(|(_, device)| is_pods(device)), owners(pods))?;
    for pod in pods.iter().filter(|pod| pod.path().exists()) {
        same(
            &format!("the addresses in {}", pod.name),
            addresses(pod, &pod.ifname).into_iter(),
            pod.ips().into_iter(),
        )?;
    }
    for pin in fs::read_dir(node.bpffs().join("berth/links")).into_iter().flatten().flatten() {
        let is_its_device =
            |link: &Value| pin.file_name().to_string_lossy().starts_with(&format!("{}-", link["ifindex"]));
        ensure!(items(links).any(is_its_device), "{} has outlived its device", pin.path().display());
    }
    Ok(())
}

/// The addresses that an interface really has, other than an IPv6 link-local one.
pub fn addresses(netns: &Netns, interface: &str) -> Vec<IpAddr> {
    let all = netns.enter(getifaddrs).expect("addresses can be listed");
    let own = all.filter(|entry| entry.interface_name == interface).filter_map(|entry| entry.address);
    own.filter_map(|address| {
        let v4 = address.as_sockaddr_in().map(|socket| socket.ip().into());
        v4.or_else(|| address.as_sockaddr_in6().map(|socket| socket.ip().into()))
    })
    .filter(|address| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()))
    .collect()
}

/// Checks that the pod reaches the outside, masqueraded, and is reached from there, in each of its families.
#[track_caller]
pub fn assert_connected(node: &Node, pod: &Pod) {
    assert!(!pod.ips().is_empty(), "the pod has no address");
    for address in pod.ips() {
        let family = Family::of(address);
        let server = Echo::start(&node.outside, family.masqueraded());
        let outward = Connection::open(pod, Protocol::Tcp, server.address).expect("the pod reaches the outside");
        assert_eq!(outward.source.ip(), node.ip(family));
        assert_reaches(&node.outside, pod, address);
    }
}

/// Checks that `client` reaches a server at `address` in `server`, and returns the source that it saw.
#[track_caller]
pub fn assert_reaches(client: &Netns, server: &Netns, address: IpAddr) -> IpAddr {
    let server = Echo::start(server, address);
    match Connection::open(client, Protocol::Tcp, server.address) {
        Ok(connection) => connection.source.ip(),
        Err(error) => panic!("{address} is out of reach: {error}"),
    }
}

/// How many descriptors the agent has open.
pub fn descriptors(agent: &Agent) -> usize {
    fs::read_dir(format!("/proc/{}/fd", agent.pid())).expect("the agent runs").count()
}

/// How many repairs of a kind the agent has counted.
pub fn repairs(status: &Status, kind: &str) -> u64 {
    status["repairs"][kind].as_u64().unwrap_or_default()
}
