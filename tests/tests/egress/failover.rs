//! An address moves to another gateway.

use std::collections::BTreeSet;
use std::net::{IpAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use berth_tests::cluster::{Gateways, policy_path};
use berth_tests::lab::{Capture, Family, Flow, Mac, Protocol, reach};
use serde_json::json;

use crate::support::{assert_seen, capture, is_exported, sources, try_call, wait_seen};

fn cordon(lab: &Gateways, node: &str, is_cordoned: bool) {
    lab.merge(&lab.member(node).object.path(), &json!({"spec": {"unschedulable": is_cordoned}}));
}

/// The MACs that packets from the address had, with each run of one MAC given once.
fn senders(capture: &mut Capture, address: IpAddr) -> Vec<Mac> {
    let mut macs: Vec<_> =
        capture.packets().iter().filter(|it| it.source.ip() == address).map(|it| it.sender).collect();
    macs.dedup();
    macs
}

pub fn a_cordoned_gateway_hands_over(lab: &Gateways) {
    cordon(lab, "three", true);
    let addresses = lab.apply("partner", &Gateways::translating(&["two", "three"]));
    assert!(lab.wait_programmed("partner", "InSync").iter().all(|(_, node)| node == "two"));
    // On the old gateway and on the new one, these flows began with the other kind of translation.
    let (pods, mut capture) = (lab.nodes.each_ref().map(|member| lab.start_pod(member, "pay", "api")), capture(lab));
    let flows: Vec<_> =
        pods.iter().flat_map(|pod| Family::BOTH.map(|it| Flow::start(pod, Protocol::Udp, lab.server(it)))).collect();

    cordon(lab, "three", false);
    cordon(lab, "two", true);
    lab.wait_moved_off("partner", "two");
    flows.iter().for_each(|flow| flow.advance(20));
    assert!(flows.into_iter().all(|flow| flow.stop().error.is_none()));
    let macs = ["two", "three"].map(|node| lab.member(node).node.mac("eth0"));
    for address in &addresses {
        assert_eq!(senders(&mut capture, *address), macs);
        assert!(!is_exported(lab.member("two"), *address) && is_exported(lab.member("three"), *address));
    }
    assert_eq!(sources(lab, &mut capture), BTreeSet::from_iter(addresses));
    assert!(!lab.get("/api/v1/events").to_string().contains("GatewayLost"));
    cordon(lab, "two", false);
    lab.clear();
}

pub fn a_node_whose_agent_is_dead_is_passed_over(lab: &Gateways) {
    ["two", "three"].into_iter().for_each(|node| cordon(lab, node, true));
    let addresses = lab.apply("partner", &Gateways::translating(&["one", "two", "three"]));
    let pod = lab.start_pod(lab.member("one"), "pay", "api");
    // Its kernel answers the probes, but nothing there would announce the address.
    lab.member("two").agent().kill();
    cordon(lab, "two", false);
    cordon(lab, "one", true);
    lab.wait("the node to be tried", &policy_path("partner"), |it| it["status"]["addresses"][0]["node"] == "two");
    lab.wait_moved_off("partner", "two");
    wait_seen(lab, &pod, &addresses);
    lab.wait_warning("word of it", |it| it["message"].as_str().unwrap().contains("has not confirmed that it serves"));
    lab.member("two").agent().restart();
    ["one", "three"].into_iter().for_each(|node| cordon(lab, node, false));
    lab.clear();
}

/// Ends the background traffic also if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

pub fn a_hundred_pod_starts_and_ten_failovers_show_no_wrong_source_and_no_second_owner(lab: &Gateways) {
    cordon(lab, "three", true);
    let addresses = lab.apply("partner", &Gateways::translating(&["two", "three"]));
    cordon(lab, "three", false);
    let pods = lab.nodes.each_ref().map(|member| lab.start_pod(member, "pay", "api"));
    let (home, has_ended, mut whole) = (lab.member("one"), AtomicBool::new(false), capture(lab));
    let start_five = || {
        for pod in (0..5).map(|_| lab.start_pod(home, "pay", "api")) {
            let socket = pod.enter(|| UdpSocket::bind("[::]:0")).unwrap();
            Family::BOTH.into_iter().for_each(|family| _ = socket.send_to(b"first", lab.server(family)).unwrap());
            home.node.del_pod(&pod);
        }
    };
    let turns = ["two", "three"].into_iter().cycle();
    thread::scope(|scope| {
        let _stop = Stop(&has_ended);
        for (pod, family) in pods.iter().flat_map(|pod| Family::BOTH.map(|it| (pod, it))) {
            let has_ended = &has_ended;
            scope.spawn(move || {
                while !has_ended.load(Relaxed) {
                    Protocol::BOTH.into_iter().for_each(|protocol| _ = try_call(pod, protocol, lab.server(family)));
                    thread::sleep(Duration::from_millis(20));
                }
            });
        }
        for (old, new) in turns.clone().zip(turns.clone().skip(1)).take(10) {
            start_five();
            let cut = Instant::now();
            lab.member(old).agent().kill();
            lab.set_link(old, false);
            start_five();
            wait_seen(lab, &pods[0], &addresses);
            println!("from {old} to {new} in {:?}", cut.elapsed());
            lab.wait_moved_off("partner", old);

            // It returns with all that its kernel had, and with no agent to put that right.
            let mut answers = capture(lab);
            lab.set_link(old, true);
            for address in &addresses {
                let family = Family::of(*address);
                reach(lab.outside(), &lab.member(old).node, lab.member(old).node.ip(family));
                lab.outside().sh(&format!("ip neighbour flush to {address}"));
                assert_seen(lab, &pods[0], &[*address]);
            }
            lab.member(old).agent().restart();
            lab.member(old).agent().wait_condition("EgressPolicy", "True", "Enforced");
            for address in &addresses {
                assert_eq!(BTreeSet::from_iter(answers.claimants(*address)), [lab.member(new).node.mac("eth0")].into());
            }
            whole.packets();
        }
    });
    assert_eq!(sources(lab, &mut whole), BTreeSet::from_iter(addresses.clone()));
    let owners: Vec<_> = turns.take(11).map(|node| lab.member(node).node.mac("eth0")).collect();
    addresses.iter().for_each(|address| assert_eq!(senders(&mut whole, *address), owners));
    assert!(
        whole.packets().iter().filter(|it| it.bytes.ends_with(b"first") && addresses.contains(&it.source.ip())).count()
            >= 100
    );
    lab.clear();
}
