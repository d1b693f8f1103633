//! etcd goes back to a snapshot while the agents and the controller run.

use berth_tests::cluster::{MadeUpNode, Rig, claim_path, wait_cut_off};
use berth_tests::lab::{Echo, Family, Flow, Protocol, condition, wait_for};
use serde_json::json;

use crate::routes::assert_reached;
use crate::wait_carried;

pub fn after_a_restore_of_etcd_all_recovers_and_no_address_in_use_is_given_out(rig: &mut Rig<2>) {
    let class = json!({"className": "restored"});
    rig.add_class("restored", "10.209.0.0/28", json!({}));
    let early_address = rig.add_claim("before-snapshot", &class).addr();
    let early = rig.add(&rig.nodes[0], "before-snapshot");
    wait_carried(rig, "before-snapshot", &early.name);
    rig.save_etcd();

    let late_address = rig.add_claim("after-snapshot", &class).addr();
    let late = rig.add(&rig.nodes[1], "after-snapshot");
    assert_reached(rig, &late, late_address);
    let joiner = MadeUpNode::remote(300);
    joiner.create(rig);
    wait_for("a route to the new Node", || !joiner.route_in(&rig.nodes[0].node, Family::V4).is_empty());
    assert_reached(rig, &early, early_address);
    let server = Echo::start(&early, early_address);
    let flow = Flow::start(rig.nodes[1].client(), Protocol::Udp, server.address);

    rig.api.restore_etcd();
    assert!(rig.get(&claim_path("after-snapshot")).is_null());
    // Without the lost allocation, this one would be next in line for its address.
    let newcomer = rig.add_claim("newcomer-after-restore", &class).addr();
    assert!(![early_address, late_address].contains(&newcomer), "{newcomer}");
    let thief = json!({"className": "restored", "address": late_address});
    rig.add_object("namespaces/default/ipclaims", "IPClaim", "thief", &thief);
    rig.wait("a refusal", &claim_path("thief"), |claim| {
        condition(&claim["status"], "Allocated") == ("False", "AddressTaken")
    });
    rig.wait_warning("word of it", |event| {
        event["reason"] == "Restored" && event["involvedObject"]["name"] == "restored"
    });

    for member in &rig.nodes {
        wait_for("the stale route to go", || joiner.route_in(&member.node, Family::V4).is_empty());
        member.agent().wait_condition("APIConnected", "True", "Connected");
    }
    assert_reached(rig, &rig.add(&rig.nodes[1], "newcomer-after-restore"), newcomer);
    // The restore took this pod's claim and its Pod object, so no other node routes to it.
    wait_cut_off(&rig.nodes[1].agent(), &late);
    rig.nodes[1].node.del_pod(&late);
    assert_eq!(rig.add_claim("after-snapshot", &class).addr(), late_address);
    assert_reached(rig, &rig.add(&rig.nodes[1], "after-snapshot"), late_address);
    flow.advance(100);
    flow.stop().assert_unbroken();
}
