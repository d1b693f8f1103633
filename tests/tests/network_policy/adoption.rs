//! The ways in and out: no policies, audit, another engine, and a rollback.

use berth_tests::cluster::{Member, Rig};
use berth_tests::lab::{Flow, Launch, Protocol, released, wait_for};
use serde_json::json;

use crate::support::{Team, assert_allowed, has_policy_rules, wait_allowed};

fn replace_agent(rig: &Rig<2>, member: &Member, adjust: impl FnOnce(Launch) -> Launch) {
    let mut agent = member.agent();
    agent.terminate();
    *agent = adjust(rig.api.agent(&member.node, &member.object.name)).start();
}

pub fn without_policies_there_are_no_rules_and_no_watch_of_other_pods(rig: &Rig<2>) {
    let watching = |member: &Member| {
        let requests =
            rig.agent_requests().into_iter().filter(|it| it.source == member.object.addresses[0].to_string());
        let of_all_pods = |uri: &str| !uri.contains("spec.nodeName");
        requests.filter(|it| it.resource == "pods" && !it.is_write() && of_all_pods(&it.uri)).count() > 0
    };
    for member in &rig.nodes {
        member.agent().wait_condition("NetworkPolicy", "True", "NoPolicies");
        assert!(!has_policy_rules(member) && !watching(member));
    }
    assert!(rig.agent_requests().iter().all(|request| request.resource != "namespaces"));

    let team = Team::new(rig, "first");
    let (db, web) = (team.start(0, "db"), team.start(1, "web"));
    assert!(!rig.get(&web.path)["status"].to_string().contains("berth.dev/Addresses"));
    team.admit("db", "web");
    wait_allowed(&web, &db);
    // The other node's pod is only a peer.
    assert_eq!(rig.nodes.each_ref().map(watching), [true, false]);
    assert!(!web.member.node.nft("list table inet berth").contains("a NetworkPolicy allows it"));
    drop(team);
    wait_for("the rules to go", || !rig.nodes.iter().any(has_policy_rules));
}

pub fn audit_reports_and_off_leaves_policy_to_another_engine(rig: &Rig<2>) {
    let (team, member) = (Team::new(rig, "modes"), &rig.nodes[0]);
    let (db, web) = (team.start(0, "db"), team.start(1, "web"));
    team.admit("db", "nobody");
    team.wait_denied(&web, &db);

    replace_agent(rig, member, |agent| agent.args(["--network-policy", "audit"]));
    member.agent().wait_condition("NetworkPolicy", "True", "Audited");
    assert_allowed(&web, &db);
    let status = member
        .agent()
        .wait_status("an audited flow", |it| it["networkPolicy"]["denied"][0]["destinationPod"] == "modes/db");
    assert_eq!(status["networkPolicy"]["audit"], true);
    wait_for("a line in the log", || member.agent().log().contains("network policy would deny a flow"));
    assert!(member.agent().get("/metrics").unwrap().1.contains(r#"{direction="ingress",action="audited"}"#));

    replace_agent(rig, member, |agent| agent.args(["--flow-log", "off"]));
    team.wait_denied(&web, &db);
    assert_eq!(member.agent().status()["networkPolicy"]["denied"], json!([]));

    replace_agent(rig, member, |agent| agent.args(["--network-policy", "off"]));
    let status = member.agent().wait_condition("NetworkPolicy", "False", "Disabled");
    assert!(!has_policy_rules(member) && status["networkPolicy"].is_null());
    let _unknown = team.sandbox(0, "unknown", "00000000-0000-0000-0000-000000000000").started(|add| add);
    member.agent().wait_hooked(&db);
    let flow = Flow::start(&web, Protocol::Udp, db.addresses()[0]);
    assert!(member.agent().traffic_during(&db, || flow.advance(100)).1.fast() > 100);
    member.node.nft(
        "table inet engine { chain forward { type filter hook forward priority 0; udp dport 8080 counter drop; }; }",
    );
    wait_for("the other engine to stop the flow", || !member.node.nft("list table inet engine").contains("packets 0 "));
    member.node.nft("delete table inet engine");

    replace_agent(rig, member, |agent| agent);
    team.wait_denied(&web, &db);
    let orphan = member
        .agent()
        .wait_status("the pod without a Pod to be closed", |status| status.condition("Programmed").1 == "PodUnknown");
    assert!(orphan.message("Programmed").contains("modes/unknown"), "{orphan}");
    drop(team);
    member.agent().wait_condition("Programmed", "True", "InSync");
}

pub fn ipvs_is_reported(rig: &Rig<2>) {
    let (team, member) = (Team::new(rig, "ipvs"), &rig.nodes[0]);
    member.node.ip_batch("link add kube-ipvs0 type bridge");
    team.policy("db", json!({}));
    let status = member.agent().wait_condition("NetworkPolicy", "False", "Bypassed");
    assert!(status.message("NetworkPolicy").contains("IPVS") && status["verdict"]["severity"] == "fault", "{status}");
    member.node.ip_batch("link del kube-ipvs0");
    member.agent().wait_condition("NetworkPolicy", "True", "Enforced");
}

pub fn a_rollback_ends_enforcement_and_leaves_no_rule(rig: &Rig<2>) {
    let (team, member) = (Team::new(rig, "rollback"), &rig.nodes[0]);
    let (db, web, other) = (team.start(0, "db"), team.start(1, "web"), team.start(1, "other"));
    // These make sets of every kind.
    let ports = json!([{"port": 1}, {"port": 3}, {"port": 5}, {"port": "named"}]);
    let ingress = json!([{"from": [crate::support::app("web")]}, {"from": [{"ipBlock": {"cidr": "198.51.100.0/24"}}], "ports": ports}]);
    team.policy("db", json!({"ingress": ingress, "egress": [{"ports": ports}]}));
    team.wait_denied(&other, &db);
    wait_allowed(&web, &db);
    let outside = berth_tests::lab::Echo::start(&member.node.outside, berth_tests::lab::Family::V4.masqueraded());
    let flows = [
        Flow::start(&web, Protocol::Udp, db.addresses()[0]),
        Flow::start(member.client(), Protocol::Udp, outside.address),
    ];

    replace_agent(rig, member, |agent| agent.program(released("berth")));
    wait_allowed(&other, &db);
    assert!(!has_policy_rules(member));
    replace_agent(rig, member, |agent| agent);
    team.wait_denied(&other, &db);
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());
}
