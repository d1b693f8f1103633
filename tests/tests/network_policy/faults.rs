//! Policy while the agent, its table, the API server or a right is missing.

use std::thread;

use berth_tests::cluster::{Rig, partition};
use berth_tests::lab::{Flow, Protocol, wait_for};
use serde_json::json;

use crate::support::{Team, assert_allowed, at, has_policy_rules, wait_allowed};

const UID: &str = "00000000-0000-0000-0000-000000000000";

pub fn a_dead_or_restarted_agent_changes_nothing_and_a_flush_is_repaired(rig: &Rig<2>) {
    let (team, member) = (Team::new(rig, "restart"), &rig.nodes[0]);
    team.admit("db", "web");
    let (db, web, stranger) = (team.start(0, "db"), team.start(1, "web"), team.start(1, "stranger"));
    wait_allowed(&web, &db);
    let flows = db.addresses().map(|address| Flow::start(&web, Protocol::Udp, address));
    let handles =
        || member.node.sh("nft --stateless --handle list table inet berth | grep -E 'policy_|NetworkPolicy' | sort");
    let before = handles();
    let version =
        rig.wait("Programmed", &db.path, |pod| pod.to_string().contains("is in force"))["metadata"]["resourceVersion"]
            .clone();

    member.agent().kill();
    team.assert_denied(&stranger, &db);
    member.agent().restart();
    team.assert_denied(&stranger, &db);
    member.agent().wait_condition("NetworkPolicy", "True", "Enforced");
    assert_eq!(handles(), before, "no rule was written again");
    flows.into_iter().for_each(|flow| flow.stop().assert_unbroken());

    for damage in
        ["flush ruleset", "flush map inet berth policy_ingress", "insert rule inet berth policy_forward accept"]
    {
        let repairs = member.agent().status()["repairs"]["rules"].clone();
        member.node.nft(damage);
        member.agent().wait_status("the repair", |status| status["repairs"]["rules"] != repairs);
        team.assert_denied(&stranger, &db);
        assert_allowed(&web, &db);
    }
    assert_eq!(rig.get(&db.path)["metadata"]["resourceVersion"], version, "the restart wrote to the Pod");
}

pub fn without_the_api_only_pods_that_a_policy_could_select_wait(rig: &Rig<2>) {
    let (team, free, member) = (Team::new(rig, "away"), Team::new(rig, "free"), &rig.nodes[0]);
    team.admit("db", "web");
    let (db, web, stranger, near) =
        (team.start(0, "db"), team.start(1, "web"), team.start(1, "stranger"), team.start(0, "web-near"));
    wait_allowed(&web, &db);
    partition(&member.node, true);
    member.agent().restart();
    assert_eq!(member.agent().status().condition("NetworkPolicy"), ("False", "Starting"));
    team.assert_denied(&stranger, &db);
    assert_allowed(&web, &db);

    // The rules that it found are the ones that it repairs.
    member.node.nft("delete table inet berth");
    member.agent().wait_status("the repair", |status| status["repairs"]["rules"] == 1);
    team.assert_denied(&stranger, &db);
    assert_allowed(&web, &db);

    // As after a reboot, it has only its store.
    member.agent().kill();
    member.node.nft("delete table inet berth");
    member.agent().restart();
    team.assert_denied(&stranger, &db);
    let unselected = free.sandbox(0, "any", UID).started(|add| add);
    assert_allowed(&stranger, &unselected);
    near.stop();
    let (selected, heir) = (team.prepare(0, &team.object(0, "db-new", "db")), free.sandbox(0, "heir", UID));
    let addresses = near.ips();
    thread::scope(|scope| {
        scope.spawn(|| assert!(selected.add.run().error(11).contains("a network policy may select it")));
        assert!(
            at(&addresses)(heir.add.clone())
                .run()
                .error(11)
                .contains("so that the new pod does not inherit its access")
        );
    });

    // Without its store, only the rules in the kernel tell it that there are policies.
    member.agent().kill();
    std::fs::remove_dir_all(member.node.state_dir()).unwrap();
    member.agent().restart();
    assert!(selected.add.run().error(11).contains("a network policy may select it"));

    partition(&member.node, false);
    member.agent().restart();
    wait_allowed(&web, &db);
    team.assert_denied(&stranger, &selected.started(|add| add));
    team.assert_denied(&heir.started(at(&addresses)), &db);
}

pub fn an_agent_without_the_rights_says_so_and_starts_pods(rig: &Rig<2>) {
    const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/berth";
    let (team, member) = (Team::new(rig, "rights"), &rig.nodes[0]);
    team.admit("db", "web");
    let (db, stranger) = (team.start(0, "db"), team.start(1, "stranger"));
    let all = rig.get(ROLE)["rules"].clone();
    let fewer: Vec<_> =
        all.as_array().unwrap().iter().filter(|rule| rule["resources"][0] != "networkpolicies").collect();
    rig.merge(ROLE, &json!({"rules": fewer}));
    member.agent().restart();

    let status = member.agent().wait_condition("NetworkPolicy", "False", "Forbidden");
    assert!(status.message("NetworkPolicy").contains("networkpolicies.networking.k8s.io"), "{status}");
    assert!(has_policy_rules(member), "a refusal may be a starting API server's");
    let mut late = team.prepare(0, &team.object(0, "db-late", "db"));
    late.sandbox.result = late.add.run_until_decided().ok();
    wait_for("the rules to go, since nothing keeps them current", || !has_policy_rules(member));
    assert_eq!(member.agent().status().condition("APIConnected").0, "True");

    rig.merge(ROLE, &json!({"rules": all}));
    member.agent().restart();
    [&db, &late].into_iter().for_each(|pod| team.wait_denied(&stranger, pod));
}
