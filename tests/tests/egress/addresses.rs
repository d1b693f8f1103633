//! A policy's addresses and claims.

use std::collections::BTreeSet;

use berth_tests::cluster::{Gateways, policy_path};
use berth_tests::lab::{Family, Protocol, condition, source_seen, wait_for};
use serde_json::{Value, json};

use crate::support::{assert_seen, is_exported, traces};

pub fn without_policies_a_node_has_nothing_for_them(lab: &Gateways) {
    let member = lab.member("one");
    member.agent().wait_condition("EgressPolicy", "True", "NoPolicies");
    assert_eq!(traces(member), [""; 0]);
    assert!(lab.agent_requests().iter().all(|it| it.resource != "namespaces"));
    assert_eq!(condition(&lab.get(&member.object.path())["status"], "berth.dev/EgressPolicy"), ("", ""));

    let addresses = lab.apply("partner", &Gateways::translating(&["two"]));
    assert!(lab.nodes.iter().all(|member| traces(member).len() > 10));
    lab.clear();
    // An address is withdrawn before its claim goes.
    assert!(!addresses.iter().any(|address| is_exported(lab.member("two"), *address)));
    for member in &lab.nodes {
        wait_for("the kernel to be as before", || traces(member).is_empty());
    }
}

pub fn several_addresses_share_the_pods_and_the_gateways(lab: &Gateways) {
    let mut spec = Gateways::translating(&["two", "three"]);
    spec["addresses"] = json!([{"className": "lan4", "address": "192.0.2.130"}, {"className": "lan4"}]);
    let addresses = lab.apply("partner", &spec);
    assert_eq!(addresses[0].to_string(), "192.0.2.130");
    let gateways: BTreeSet<_> = lab.wait_programmed("partner", "InSync").into_iter().map(|(_, node)| node).collect();
    assert_eq!(gateways.len(), 2);
    let (member, mut used) = (lab.member("one"), BTreeSet::new());
    wait_for("pods to use both addresses", || {
        let pod = lab.start_pod(member, "pay", "api");
        let own = source_seen(&pod, Protocol::Udp, lab.server(Family::V4)).unwrap().ip();
        (0..3).for_each(|_| assert_seen(lab, &pod, &[own]));
        used.insert(own);
        used.len() == 2
    });
    assert_eq!(used, BTreeSet::from_iter(addresses.clone()));
    spec["addresses"].as_array_mut().unwrap().remove(0);
    assert_eq!(lab.apply("partner", &spec), addresses[1..], "an entry keeps its address when another goes");
    lab.clear();
}

pub fn bad_policies_are_refused_with_their_cause(lab: &Gateways) {
    let with = |field: &str, value: Value| {
        let mut spec = Gateways::translating(&["two"]);
        spec[field] = value;
        spec
    };
    for (field, value, cause) in [
        ("addresses", json!([]), "Translate needs at least one entry"),
        ("action", json!("Masquerade"), "only with the action Translate"),
        ("action", json!("translate"), "supported values"),
        ("sources", json!([]), "at least 1 items"),
        ("destinations", json!([]), "at least 1 items"),
        ("destinations", json!(["203.0.113.7/24"]), "a CIDR with no host bits"),
        ("except", json!(["partner.example"]), "must be an address"),
        ("except", json!(vec!["10.0.0.1"; 1025]), "at most 1024"),
        ("addresses", json!([{"className": "lan4", "address": "192.0.2.128/30"}]), "not a CIDR"),
        ("gatewaySelector", json!({"matchExpressions": [{"key": "a", "operator": "NotIn"}]}), "need values"),
    ] {
        let (code, answer) = lab.offer("bad", &with(field, value));
        assert!(code == 422 && answer["message"].as_str().unwrap().contains(cause), "{field}: {answer}");
    }
    lab.add_class("wide", "10.201.0.0/24", json!({"prefixLength": 28}));
    for (entry, reason) in [
        (json!({"className": "missing"}), "ClassNotFound"),
        (json!({"className": "lan4", "address": "198.51.100.1"}), "AddressOutsidePools"),
        (json!({"className": "wide"}), "AddressInvalid"),
    ] {
        lab.offer("bad", &with("addresses", json!([entry])));
        let policy =
            lab.wait(reason, &policy_path("bad"), |it| condition(&it["status"], "Allocated") == ("False", reason));
        assert_eq!(condition(&policy["status"], "Programmed").0, "False");
    }
    lab.clear();
}

pub fn a_retained_address_returns_to_its_policy(lab: &Gateways) {
    // The network routes this range to a node that is not the gateway.
    lab.add_class("kept", "198.51.100.0/28", json!({"reclaimPolicy": "Retain"}));
    lab.outside().sh(&format!("ip route add 198.51.100.0/28 via {}", lab.member("three").node.ip(Family::V4)));
    let mut spec = Gateways::translating(&["two"]);
    spec["addresses"] = json!([{"className": "kept"}]);
    let first = lab.apply("partner", &spec);
    lab.clear();
    assert_ne!(lab.apply("another", &spec), first);
    lab.clear();
    assert_eq!(lab.apply("partner", &spec), first);
    assert_seen(lab, &lab.start_pod(lab.member("one"), "pay", "api"), &first);
    lab.clear();
}
