//! Which policy a flow gets, and what happens where it cannot have that policy's source.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::time::Duration;

use berth_tests::cluster::Gateways;
use berth_tests::lab::{Connection, Echo, Family, Protocol, wait_for};
use serde_json::{Value, json};

use crate::support::{
    addresses_of, assert_seen, assert_seen_at, capture, explain, metric, sources, wait_dropped, wait_seen,
};

fn of_app(app: &str) -> Value {
    json!([{"namespaceSelector": {"matchLabels": {"team": "pay"}}, "podSelector": {"matchLabels": {"app": app}}}])
}

pub fn the_first_policy_decides_and_explain_names_it(lab: &Gateways) {
    let member = lab.member("one");
    let on_premises = Family::BOTH.map(|family| Echo::start(lab.outside(), family.exempt()));
    let [exempt, masqueraded] = [Family::exempt, Family::masqueraded].map(|of| Family::BOTH.map(of));
    let mut partner = Gateways::translating(&["two"]);
    partner["except"] = json!(exempt);
    let addresses = lab.apply("partner", &partner);
    lab.apply(
        "hide",
        &json!({"sources": of_app("api"), "destinations": ["10.99.0.0/16", "fd00:99::/64"], "action": "Masquerade"}),
    );
    lab.apply(
        "show",
        &json!({"sources": of_app("voice"), "destinations": masqueraded, "action": "KeepSource", "priority": 5}),
    );
    // It ties with `partner`, and loses by its name.
    lab.apply("too-late", &json!({"sources": of_app("api"), "destinations": masqueraded, "action": "KeepSource"}));
    let [api, voice, other] =
        [("pay", "api"), ("pay", "voice"), ("web", "api")].map(|(ns, app)| lab.start_pod(member, ns, app));

    // Another program's masquerade does not get ahead of a policy.
    member.node.nft("table inet rival { chain out { type nat hook postrouting priority srcnat; ip daddr 203.0.113.1 masquerade; }; }");
    for (at, family) in Family::BOTH.into_iter().enumerate() {
        for (pod, server, source, policy) in [
            (&api, lab.server(family), addresses[at], Some("partner")),
            (&api, on_premises[at].address, member.node.ip(family), Some("hide")),
            (&voice, lab.server(family), voice.ip(family), Some("show")),
            (&voice, on_premises[at].address, voice.ip(family), None),
            (&other, on_premises[at].address, other.ip(family), None),
            (&other, lab.server(family), member.node.ip(family), None),
        ] {
            assert_seen_at(pod, server, source);
            let answer = explain(member, pod, server.ip());
            let named = answer["steps"]
                .to_string()
                .split("EgressPolicy ")
                .nth(1)
                .map(|it| it.split([' ', '"']).next().unwrap().to_owned());
            assert_eq!((&answer["source"], named.as_deref()), (&json!(source), policy), "{answer}");
        }
    }
    member.node.nft("delete table inet rival");
    lab.clear();
}

pub fn a_flow_with_no_address_or_no_gateway_is_dropped_and_counted(lab: &Gateways) {
    let (member, mut capture) = (lab.member("one"), capture(lab));
    let mut spec = Gateways::translating(&["nowhere"]);
    spec["addresses"] = json!([{"className": "lan4"}]);
    let addresses = lab.apply_until("partner", &spec, "NoGateway");
    let pod = lab.start_pod(member, "pay", "api");
    for (family, cause, words) in
        [(Family::V4, "no_gateway", "no node serves"), (Family::V6, "no_address", "has no IPv6 address")]
    {
        wait_dropped(lab, member, &pod, family, cause);
        let answer = explain(member, &pod, family.masqueraded());
        assert!(answer["outcome"] == "Dropped" && answer["summary"].as_str().unwrap().contains(words), "{answer}");
    }
    assert_eq!(sources(lab, &mut capture), BTreeSet::new());

    // A packet whose mark has no room for the address's number cannot be steered.
    spec.as_object_mut().unwrap().remove("gatewaySelector");
    lab.merge("/api/v1/nodes/one", &json!({"spec": {"unschedulable": true}}));
    lab.apply("partner", &spec);
    for (mark, passes) in [("0x80", true), ("0x80000000", false)] {
        member.node.nft(&format!("table inet marks {{ chain set_it {{ type filter hook prerouting priority mangle; iifname \"berth*\" meta mark set {mark}; }}; chain see {{ type filter hook forward priority 0; iifname \"berth*\" meta mark != {mark} drop; }}; }}"));
        if passes {
            wait_seen(lab, &pod, &addresses)
        } else {
            wait_dropped(lab, member, &pod, Family::V4, "no_gateway")
        }
        member.node.nft("delete table inet marks");
    }
    assert_eq!(sources(lab, &mut capture), BTreeSet::from_iter(addresses));
    lab.merge("/api/v1/nodes/one", &json!({"spec": {"unschedulable": false}}));
    lab.clear();
}

pub fn a_label_change_moves_open_flows_and_shows_no_other_source(lab: &Gateways) {
    let [first, second] = ["first", "second"].map(|name| {
        let mut spec = Gateways::translating(&["two"]);
        spec["sources"] = of_app(name);
        lab.apply(name, &spec)
    });
    // One pod is on the gateway, and one is not.
    for member in &lab.nodes[..2] {
        let (pod, own) = (lab.start_pod(member, "pay", "none"), addresses_of(member).to_vec());
        let flows = Family::BOTH.map(|family| Connection::open(&pod, Protocol::Udp, lab.server(family)).unwrap());
        let mut last = &own;
        for (label, expected) in [("first", &first), ("second", &second), ("none", &own)] {
            let mut capture = capture(lab);
            lab.merge(
                &format!("/api/v1/namespaces/pay/pods/{}", pod.name),
                &json!({"metadata": {"labels": {"app": label}}}),
            );
            for (flow, address) in flows.iter().zip(expected) {
                flow.socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
                wait_for(&format!("the open flow to leave as {address}"), || {
                    (&flow.socket).write_all(b"hello").unwrap();
                    (&flow.socket).read(&mut [0; 8]).is_ok() && sources(lab, &mut capture).contains(address)
                });
            }
            assert_seen(lab, &pod, expected);
            assert!(
                sources(lab, &mut capture).iter().all(|it| last.contains(it) || expected.contains(it)),
                "after {label}"
            );
            last = expected;
        }
        assert!(metric(member, "berth_egress_dropped_packets_total{reason=\"wrong_source\"}") > 0.0);
    }
    // A namespace's labels count in the same way.
    let (member, relabel) = (lab.member("three"), |team| {
        lab.merge("/api/v1/namespaces/web", &json!({"metadata": {"labels": {"team": team}}}))
    });
    let pod = lab.start_pod(member, "web", "first");
    relabel(json!("pay"));
    wait_seen(lab, &pod, &first);
    relabel(Value::Null);
    wait_seen(lab, &pod, &addresses_of(member));
    lab.clear();
}
