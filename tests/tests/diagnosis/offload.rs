//! What explain says of the fast path, against the pods' counters.

use berth_tests::lab::{Echo, Family, Flow, Pod, Protocol, wait_for, wait_some};
use berth_tests::masquerade::{Mode, Site};

use crate::support::{explain, name};

#[test]
fn a_flow_is_called_active_only_while_the_programs_carry_it() {
    let Site { node, pod, agent, .. } = &Site::new(Mode::Full);
    let shy = node.add_pod_with(|call| call.annotation("berth.dev/fast-path", "false"));
    agent.wait_hooked(pod);
    let fast_packets = |flow: &Flow| agent.traffic_during(pod, || flow.advance(30)).1.fast();
    for (family, protocol) in Family::BOTH.into_iter().flat_map(|family| Protocol::BOTH.map(|it| (family, it))) {
        let server = Echo::start(&node.outside, family.masqueraded());
        let ask = |sender: &Pod| explain(node, name(sender), server.address);
        let until = |state: &str| wait_some(state, || Some(ask(pod)).filter(|answer| answer.0["fastPath"] == state));
        ask(pod).is("fastPath", "Eligible").says("fast path", "there is no such flow now");

        let flow = Flow::start(pod, protocol, server.address);
        let seen = server.sources().pop_first().unwrap();
        assert_eq!(until("Active").says("fast path", "1 of 1 flows").0["flows"][0]["seenAs"], seen.to_string());
        assert!(fast_packets(&flow) > 0);
        flow.stop();
        wait_for("conntrack to see the end", || ask(pod).0["flows"][0]["closed"] == (protocol == Protocol::Tcp));
        until("Eligible")
            .says("fast path", if protocol == Protocol::Tcp { "there is no such flow now" } else { "idle" });

        ask(&shy).is("fastPath", "No").says("fast path", "berth.dev/fast-path");
        let inner = Echo::start(&shy, shy.ip(family));
        let flow = Flow::start(pod, protocol, inner.address);
        assert_eq!(fast_packets(&flow), 0);
        explain(node, name(pod), inner.address).is("fastPath", "No").says("fast path", &name(&shy));
    }

    node.sh("tc qdisc add dev eth0 clsact; tc filter add dev eth0 ingress pref 1 bpf bytecode '1,6 0 0 0'");
    agent.wait_status("the uplink to lose the programs", |status| {
        !status["fastPath"]["uplinks"].to_string().contains("eth0")
    });
    let ask = || Some(explain(node, name(pod), Family::V4.exempt())).filter(|answer| answer.0["fastPath"] == "No");
    wait_some("the table to follow", ask).says("fast path", "not on eth0");
}

#[test]
fn a_node_without_the_fast_path_says_so() {
    let Site { node, pod, agent: _, .. } = &Site::with_flags(Mode::Full, &["--fast-path=off"]);
    explain(node, name(pod), Family::V4.exempt()).is("fastPath", "No").says("fast path", "--fast-path is off");
    crate::support::doctor(node).assert_healthy();
}
