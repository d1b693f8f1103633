//! Agents, the controller and the API server are away, or of an earlier release.

use std::collections::BTreeSet;

use berth_proto::egress::probe::GRANT;
use berth_tests::cluster::{Gateways, partition, policy_path};
use berth_tests::lab::{Family, Flow, Pod, Protocol, Run, released, wait_for};
use serde_json::json;

use crate::support::{addresses_of, assert_seen, capture, is_exported, sources, traces, wait_dropped, wait_seen};

/// A flow makes at most one round trip a millisecond.
const LONGER_THAN_A_GRANT: u64 = GRANT.as_millis() as u64 + 700;

pub fn a_dead_or_restarted_agent_changes_nothing_and_drift_is_repaired(lab: &Gateways) {
    let addresses = lab.apply("partner", &Gateways::translating(&["two", "three"]));
    let placed = lab.wait_programmed("partner", "InSync");
    let pods = lab.nodes.each_ref().map(|member| lab.start_pod(member, "pay", "api"));
    let mut capture = capture(lab);
    let start_flows = || -> Vec<_> {
        pods.iter().flat_map(|pod| Family::BOTH.map(|it| Flow::start(pod, Protocol::Udp, lab.server(it)))).collect()
    };
    let flows = start_flows();
    let are_exported = || placed.iter().all(|(address, node)| is_exported(lab.member(node), *address));
    lab.nodes.iter().for_each(|member| member.agent().kill());
    flows[0].advance(LONGER_THAN_A_GRANT);
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());
    // A flush drops the packets that wait for a neighbour, so no flow runs meanwhile.
    lab.outside().ip_batch("neighbour flush dev lan");
    pods.iter().for_each(|pod| assert_seen(lab, pod, &addresses));
    let flows = start_flows();
    for member in &lab.nodes {
        let mut agent = member.agent();
        agent.respawn();
        wait_for("the agent to have the policies again", || {
            assert!(are_exported());
            agent.get("/status").is_ok_and(|(_, text)| text.contains("Enforced"))
        });
    }
    flows.iter().for_each(|flow| flow.advance(100));
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());
    assert_eq!(lab.wait_programmed("partner", "InSync"), placed);
    assert!(lab.nodes.iter().all(|member| member.agent().status()["repairs"] == json!({})));

    // While a route, a rule or a device is missing, the check after NAT drops what would leave wrongly.
    for damage in [
        "ip rule del priority $(ip rule | grep -m1 0xff001000 | cut -d: -f1)",
        "ip -4 route show table all | grep -o 'table 124700[0-9]*' | sort -u | xargs -rn2 ip route flush",
        "ip -o link | grep -o 'vx-eg[0-9a-f]*' | xargs -n1 ip link del",
        "nft delete table arp berth",
    ] {
        for member in &lab.nodes {
            let before = traces(member).len();
            member.node.sh(damage);
            wait_for(&format!("the repair after `{damage}`"), || traces(member).len() >= before);
        }
        pods.iter().for_each(|pod| wait_seen(lab, pod, &addresses));
    }
    assert_eq!(sources(lab, &mut capture), BTreeSet::from_iter(addresses.clone()));
    for member in &lab.nodes {
        member.node.nft("flush ruleset");
        wait_for("the repair after a flush", || {
            member.node.succeeds("nft list table arp berth && nft list table inet berth")
        });
    }
    pods.iter().for_each(|pod| wait_seen(lab, pod, &addresses));
    lab.clear();
}

pub fn without_the_api_gateways_serve_and_only_covered_pods_wait(lab: &mut Gateways) {
    let addresses = lab.apply("partner", &Gateways::translating(&["two", "three"]));
    let placed = lab.wait_programmed("partner", "InSync");
    let pod = lab.start_pod(lab.member("one"), "pay", "api");
    let flows = Family::BOTH.map(|family| Flow::start(&pod, Protocol::Udp, lab.server(family)));
    // Only the other nodes' renewals are left.
    lab.rig.controller = None;
    lab.nodes.iter().for_each(|member| partition(&member.node, true));
    let member = lab.member("one");
    member.agent().restart();
    flows[0].advance(LONGER_THAN_A_GRANT);
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());

    let [free, covered] = [(); 2].map(|()| Pod::new());
    Gateways::sandbox(member, "web", &free, "free").run().ok();
    assert_seen(lab, &free, &addresses_of(member));
    let waiting = Gateways::sandbox(member, "pay", &covered, "covered").spawn();
    wait_for("the ADD to wait", || member.agent().status().condition("EgressPolicy").1 == "Starting");

    // As after a reboot, the rules are gone and nothing says what they were.
    member.agent().kill();
    member.node.nft("delete table inet berth");
    member.agent().restart();
    let mut capture = capture(lab);
    Family::BOTH.into_iter().for_each(|family| wait_dropped(lab, member, &pod, family, "pod_unknown"));
    assert!(sources(lab, &mut capture).is_empty() && !covered.succeeds("ip link show eth0"));
    assert_seen(lab, &free, &addresses_of(member));

    lab.nodes.iter().for_each(|member| partition(&member.node, false));
    berth_tests::lab::Reply::of(waiting);
    lab.nodes.iter().for_each(|member| member.agent().restart());
    wait_seen(lab, &pod, &addresses);
    lab.rig.controller = Some(lab.api.controller_with("--leader-elect=false"));
    lab.apply("another", &json!({"sources": [{}], "destinations": ["192.0.2.99"], "action": "KeepSource"}));
    assert_eq!(lab.wait_programmed("partner", "InSync"), placed);
    lab.clear();
}

pub fn an_old_agent_keeps_the_policy_from_being_programmed(lab: &Gateways) {
    let addresses = lab.apply("partner", &Gateways::translating(&["two", "three"]));
    let (member, launch) = (lab.member("three"), || lab.api.agent(&lab.member("three").node, "three"));
    let pod = lab.start_pod(member, "pay", "api");
    let replace = |launch: berth_tests::lab::Launch| {
        let mut agent = member.agent();
        agent.terminate();
        *agent = launch.start();
    };
    replace(launch().args(["--prepare-rollback"]));
    wait_for("the kernel to have nothing that the old agent would leave", || traces(member).is_empty());
    lab.wait_programmed("partner", "NodesPending");
    let is_on_two =
        |it: &serde_json::Value| it["status"]["addresses"].as_array().unwrap().iter().all(|it| it["node"] == "two");
    lab.wait("the addresses to leave that node", &policy_path("partner"), is_on_two);
    replace(launch().program(released("berth")));
    assert_seen(lab, &pod, &addresses_of(member));

    // A node that has never had the new agent lacks the condition altogether.
    let condition = json!([{"type": "berth.dev/EgressPolicy", "$patch": "delete"}]);
    lab.patch(&format!("{}/status", member.object.path()), &json!({"status": {"conditions": condition}}));
    lab.wait("the node to be named", &policy_path("partner"), |it| {
        it["status"].to_string().contains("node three does not enforce EgressPolicies yet")
    });
    let table = lab.kubectl("get egresspolicies").run();
    assert!(table.contains("Translate") && table.contains("True        False"), "{table}");

    replace(launch());
    lab.wait_programmed("partner", "InSync");
    assert_seen(lab, &pod, &addresses);
    lab.clear();
}
