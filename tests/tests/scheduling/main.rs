//! Capacity and growing blocks: with the real scheduler and kubelets, and on lab nodes for the faults.

mod faults;
mod growth;
mod placement;
mod rig;

use berth_tests::cluster::{Api, items, node_path};
use berth_tests::lab::reach;
use ipnet::IpNet;
use serde_json::{Value, json};

const RESOURCE: &str = "berth.dev/ip";
const BLOCK_CLAIMS: &str = "/apis/berth.dev/v1alpha1/namespaces/kube-system/ipclaims";
/// Short of the defaults, so that a few pods and seconds show everything.
const SETTINGS: [(&str, &str); 2] = [("BERTH_SPARE_ADDRESSES", "1"), ("BERTH_BLOCK_RETURN_DELAY", "2s")];

/// Makes the node-block classes `four` and `six`, of four addresses a block. Only `six` gets a pool.
fn add_block_classes(api: &Api) {
    api.add_object("ippools", "IPPool", "six", &json!({"cidr": "fd00:244:100::/120", "classNames": ["six"]}));
    let classes = "/apis/berth.dev/v1alpha1/ipclasses";
    api.wait("the kind to be served", classes, Value::is_object);
    for (name, family, length) in [("four", "IPv4", 30), ("six", "IPv6", 126)] {
        let metadata = json!({"name": name, "annotations": {"berth.dev/is-node-block-class": "true"}});
        let spec = json!({"ipFamily": family, "prefixLength": length});
        api.create(
            classes,
            &json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClass", "metadata": metadata, "spec": spec}),
        );
    }
}

fn add_pool(api: &Api, name: &str, cidr: &str, scope: &Value) {
    api.add_object("ippools", "IPPool", name, &json!({"cidr": cidr, "classNames": ["four"], "scope": scope}));
}

/// The blocks that `node` holds, with the names of their claims.
fn held_blocks(api: &Api, node: &str) -> Vec<(IpNet, String)> {
    let claims = api.get(BLOCK_CLAIMS);
    let held = items(&claims).iter().filter(|claim| claim["status"]["holder"]["nodeName"] == node);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    held.map(|claim| (text(&claim["status"]["address"]).parse().unwrap(), text(&claim["metadata"]["name"]))).collect()
}

#[track_caller]
fn wait_capacity(api: &Api, node: &str, pods: u32) {
    api.wait(&format!("a capacity of {pods}"), &node_path(node), |node| {
        ["capacity", "allocatable"].iter().all(|key| node["status"][key][RESOURCE] == *pods.to_string())
    });
}

/// Runs checks in order, since each starts from what the last one left.
#[macro_export]
macro_rules! in_turn {
    ($fixture:expr, [$($check:path),+ $(,)?]) => {
        let fixture = $fixture;
        $(berth_tests::together!(fixture, [$check]);)+
    };
}
