//! Node blocks. The test stands in for the agents, and no Node is ever Ready.

use berth_tests::cluster::{ControlPlane, node_path};
use berth_tests::lab::Run;
use serde_json::{Value, json};

use crate::support::*;

const ROW: &str = "example.com/row";

fn block_class(api: &ControlPlane, name: &str, spec: Value) {
    api.add_object("ipclasses", "IPClass", name, &spec);
    api.mark_block_class(name);
}

pub fn a_node_draws_on_its_rows_pool_and_a_returned_block_is_never_retained(api: &ControlPlane) {
    block_class(api, "rows", json!({"ipFamily": "IPv4", "prefixLength": 29, "reclaimPolicy": "Retain"}));
    for (row, cidr) in [("a", "10.40.0.0/29"), ("b", "10.40.1.0/29")] {
        pool(api, &format!("row-{row}"), json!({"cidr": cidr, "classNames": ["rows"], "scope": {ROW: row}}));
    }
    let [a, b] = ["a", "b"].map(|row| node(api, &format!("row-{row}"), json!({ROW: row})));
    let first = api.ask_block(&b, "b-1", "rows");
    assert_eq!(api.take_block(&b, &first), "10.40.1.0/29");
    let second = api.ask_block(&b, "b-2", "rows");
    says(api, &second, "Allocated", "PoolExhausted", &["row-b"]);
    assert_eq!(api.take_block(&a, &api.ask_block(&a, "a-1", "rows")), "10.40.0.0/29");

    api.merge(&format!("{first}/status"), &json!({"status": {"holder": null}}));
    api.delete(&first);
    assert_eq!(api.take_block(&b, &second), "10.40.1.0/29");
}

pub fn only_the_nodes_deletion_takes_its_blocks_away(api: &ControlPlane) {
    block_class(api, "lasting", json!({"ipFamily": "IPv4", "prefixLength": 29}));
    pool(api, "lasting", json!({"cidr": "10.41.0.0/24", "classNames": ["lasting"]}));
    api.add_class("beside", "10.41.1.0/30", json!({}));
    let dying = node(api, "dying", json!({}));
    let [held, orphan, untaken] = ["held", "orphan", "untaken"].map(|name| api.ask_block(&dying, name, "lasting"));
    let prefix = api.take_block(&dying, &held);
    api.take_block(&dying, &orphan);
    api.merge(&orphan, &json!({"metadata": {"ownerReferences": null}}));
    bound(api, "beside", "beside");
    hold(api, "beside", &dying);

    let taint = json!({"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"});
    api.merge(&node_path("dying"), &json!({"spec": {"taints": [taint]}}));
    says(api, &path("namespaces/default/ipclaims", "beside"), "Programmed", "NodeOutOfService", &[]);
    let said = |arguments: &str| {
        let output = api.berth(arguments).output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).contains("until the agent returns it"))
    };
    assert_eq!(said("release --node dying"), (true, true));
    assert_eq!(said(&format!("release {prefix}")), (false, true));
    assert_eq!(api.berth("inventory --node dying").run().matches("block of dying").count(), 2);

    api.delete(&node_path("dying"));
    node(api, "dying", json!({}));
    [held, orphan, untaken].iter().for_each(|claim| gone(api, claim));
    api.wait("the blocks to be free", &path("ippools", "lasting"), |pool| pool["status"]["used"] == "0");
}

pub fn a_class_that_cannot_give_blocks_says_why(api: &ControlPlane) {
    let asking = node(api, "asking", json!({}));
    for (name, spec, words) in [
        ("no-length", json!({"ipFamily": "IPv4"}), "needs a prefixLength below 32"),
        ("one-address", json!({"ipFamily": "IPv6", "prefixLength": 128}), "needs a prefixLength below 128"),
        ("doubling", json!({"ipFamily": "IPv4", "prefixLength": 29, "uniqueWithin": [ROW]}), "no uniqueWithin"),
    ] {
        block_class(api, name, spec);
        says(api, &path("ipclasses", name), "Ready", "InvalidNodeBlockClass", &[words]);
        says(api, &api.ask_block(&asking, name, name), "Allocated", "InvalidNodeBlockClass", &[words]);
    }
    api.add_class("unmarked", "10.42.0.0/24", json!({"prefixLength": 29}));
    says(
        api,
        &api.ask_block(&asking, "unmarked", "unmarked"),
        "Allocated",
        "NotNodeBlockClass",
        &["is-node-block-class"],
    );
}

pub fn a_pod_cidr_is_reused_only_once_its_own_node_has_retired_it(api: &ControlPlane) {
    let retiring = |cidrs: &str| json!({"annotations": {"berth.dev/retired-pod-cidrs": cidrs}});
    let [old, _] = [("old", "10.43.0.0/24"), ("older", "10.43.1.0/24")].map(|(name, cidr)| {
        api.create("/api/v1/nodes", &json!({"metadata": {"name": name}, "spec": {"podCIDRs": [cidr]}}))
    });
    block_class(api, "reuse", json!({"ipFamily": "IPv4", "prefixLength": 29}));
    pool(api, "reuse", json!({"cidr": "10.43.0.0/23", "classNames": ["reuse"]}));
    let claim = api.ask_block(&old, "reuse", "reuse");
    says(api, &claim, "Allocated", "NoPool", &["reuse (Overlap)"]);
    api.merge(&node_path("old"), &json!({"metadata": retiring("10.43.1.0/24, 10.43.0.0/24")}));
    says(api, &path("ippools", "reuse"), "Ready", "Overlap", &["10.43.1.0/24 of the node older"]);
    api.merge(&node_path("older"), &json!({"metadata": retiring("10.43.1.0/24")}));
    assert_eq!(api.take_block(&old, &claim), "10.43.0.0/29");
}

pub fn the_manifests_of_a_plan_apply_and_give_blocks(api: &ControlPlane) {
    api.apply(
        &api.berth("plan --nodes 100 --blocks growing --block-length 28 --pods-within 240.0.0.0/4,fd12::/48 -o yaml")
            .run(),
    );
    let planned = node(api, "planned", json!({}));
    assert_eq!(api.take_block(&planned, &api.ask_block(&planned, "planned", "node-blocks-28")), "240.0.0.0/28");
    let block = api.take_block(&planned, &api.ask_block(&planned, "planned6", "node-blocks-ipv6-64"));
    assert!(block.starts_with("fd12:") && block.ends_with("::/64"), "{block}");
}
