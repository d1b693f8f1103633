//! Restarts and upgrades under traffic.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use aya::programs::{SchedClassifier, TcAttachType};
use berth_tests::chaos::{Flows, wait_exactly};
use berth_tests::lab::{Agent, Connection, Echo, Family, Flow, Netns, Node, Pod, Protocol, wait_for};

/// The ids of the programs at the ingress and the egress of a device, however they are attached.
fn programs(node: &Netns, device: &str, is_tcx: bool) -> [Vec<u64>; 2] {
    [("ingress", TcAttachType::Ingress), ("egress", TcAttachType::Egress)].map(|(name, side)| {
        if is_tcx {
            // The query opens each program that it has listed, which fails if that one has just been replaced.
            let (_, found) = (0..9).find_map(|_| node.enter(|| SchedClassifier::query_tcx(device, side)).ok()).unwrap();
            return found.iter().map(|program| program.id().into()).collect();
        }
        let filters = node.json(&format!("tc -j filter show dev {device} {name}"));
        filters.as_array().unwrap().iter().filter_map(|filter| filter["options"]["prog"]["id"].as_u64()).collect()
    })
}

fn wait_fast(node: &Node, agent: &Agent, pod: &Pod) {
    agent.wait_condition("FastPath", "True", "Attached");
    for family in Family::BOTH {
        let server = Echo::start(&node.outside, family.masqueraded());
        let connection = Connection::open(pod, Protocol::Udp, server.address).unwrap();
        wait_for("the fast path to carry a flow", || {
            let (_, traffic) = agent.traffic_during(pod, || connection.round_trips(100, 64).unwrap());
            traffic.fast() > 150
        });
    }
}

fn programs_are_swapped_with_no_gap(hook: &str) {
    let node = Node::new();
    let mut agent = node.agent().args(["--fast-path-hook", hook]).start();
    let pods = [node.add_pod(), node.add_pod()];
    pods.iter().for_each(|pod| agent.wait_hooked(pod));
    let (flows, is_tcx) = (Flows::start(&node, &pods[0], &pods[1]), agent.status()["fastPath"]["hook"] == "tcx");
    let (netns, devices) = (node.netns.clone(), ["eth0".to_owned(), pods[0].host_interface().to_owned()]);
    let ids = move || devices.each_ref().map(|device| programs(&netns, device, is_tcx)).concat();
    let stop = Arc::new(AtomicBool::new(false));
    let (watched, stopped) = (ids.clone(), stop.clone());
    let watcher = thread::spawn(move || {
        while !stopped.load(Relaxed) && Arc::strong_count(&stopped) > 1 {
            let ids = watched();
            assert!(ids.iter().all(|hook| hook.len() == 1), "a hook lacks its one program: {ids:?}");
        }
    });
    for killed in [false, true, false] {
        let before = ids();
        if killed {
            agent.kill();
        } else {
            assert!(agent.terminate().success());
        }
        flows.advance();
        assert_eq!(ids(), before);
        agent.restart();
        assert!(ids().iter().zip(&before).all(|(new, old)| new != old), "an old program stayed");
        flows.advance();
    }
    stop.store(true, Relaxed);
    watcher.join().unwrap();
    flows.finish();
    wait_fast(&node, &agent, &pods[0]);
    assert_eq!(wait_exactly(&node, &agent, &pods)["repairs"], serde_json::json!({}));
}

#[test]
fn a_restart_swaps_the_programs_with_no_gap_and_loses_no_packet() {
    programs_are_swapped_with_no_gap("auto");
}

#[test]
fn a_restart_swaps_clsact_programs_with_no_gap_and_loses_no_packet() {
    programs_are_swapped_with_no_gap("clsact");
}

#[test]
fn restarts_lose_no_packet_between_nodes() {
    for tunnel in ["never", "always"] {
        let [a, b] = Node::several();
        let mut agents =
            [(&a, &b), (&b, &a)].map(|(own, peer)| own.agent().peered(own, peer).args(["--tunnel", tunnel]).start());
        let (client, server) = (a.add_pod(), b.add_pod());
        let servers = Family::BOTH.map(|family| Echo::start(&server, server.ip(family)));
        let flows = servers.each_ref().map(|server| Flow::start(&client, Protocol::Udp, server.address));
        for agent in &mut agents {
            agent.kill();
            agent.restart();
            flows.iter().for_each(|flow| flow.advance(50));
        }
        flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());
    }
}

fn map_folders(node: &Node) -> Vec<String> {
    let names = fs::read_dir(node.bpffs().join("berth")).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).filter(|name| name != "links").collect()
}

#[test]
fn changing_the_map_size_the_hook_or_the_mode_loses_no_packet() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let pods = [node.add_pod(), node.add_pod()];
    pods.iter().for_each(|pod| agent.wait_hooked(pod));
    // The kernel stops a device for a moment to give it a qdisc, whoever asks.
    for device in ["eth0", pods[0].host_interface(), pods[1].host_interface()] {
        node.sh(&format!("tc qdisc replace dev {device} clsact"));
    }
    for flag in ["--fast-path-flows=1024", "--fast-path-hook=clsact", "--fast-path=off", "--fast-path-mark=0x100"] {
        println!("changing to {flag}");
        let flows = Flows::start(&node, &pods[0], &pods[1]);
        flows.advance();
        agent.terminate();
        agent = node.agent().args([flag]).start();
        flows.advance();
        flows.finish();
        if flag != "--fast-path=off" {
            wait_fast(&node, &agent, &pods[0]);
            assert_eq!(map_folders(&node).len(), 1, "old maps stayed pinned");
        }
    }
}

#[test]
fn pinned_maps_of_a_wrong_shape_are_replaced() {
    let node = Node::new();
    let mut agent = node.agent().start();
    let pods = [node.add_pod(), node.add_pod()];
    let flows = Flows::start(&node, &pods[0], &pods[1]);
    for (map, shape) in [
        ("LEASES4", "type array key 4 value 8 entries 16384"),
        ("LEASES6", "type array key 4 value 4096 entries 1"),
        ("EPOCH", "type array key 4 value 64 entries 1"),
        ("TRAFFIC", "type hash key 4 value 4096 entries 1"),
    ] {
        agent.terminate();
        let pin = node.bpffs().join("berth").join(&map_folders(&node)[0]).join(map);
        node.sh(&format!("rm '{0}'; bpftool map create '{0}' {shape} name stale", pin.display()));
        agent.restart();
        assert!(!node.sh(&format!("bpftool map show pinned '{}'", pin.display())).contains("stale"), "{map} stayed");
        wait_fast(&node, &agent, &pods[0]);
    }
    flows.finish();
}
