//! `berth uninstall --node`, with a real controller. The test plays the node's agent and its kubelet.

use std::thread;

use berth_tests::cluster::{ControlPlane, MadeUpNode, claim_path, items, node_path, pod_on};
use serde_json::{Value, json};

use crate::uninstall::{AGENTS, agent_pod, finish_job};
use crate::{assert_says, said};

const BLOCKS: &str = "/apis/berth.dev/v1alpha1/namespaces/kube-system/ipclaims";
const JOBS: &str = "/apis/batch/v1/namespaces/kube-system/jobs";
const LEFT: &str = "example.com/left";
const RETIRED: &str = "berth.dev/retired-pod-cidrs";

fn hold(api: &ControlPlane, claim: &str, node: &str, container: &str) {
    api.wait("the claim to bind", claim, |claim| claim["status"]["address"].is_string());
    let uid = &api.get(&node_path(node))["metadata"]["uid"];
    let holder =
        json!({"nodeName": node, "nodeUID": uid, "containerID": container, "ifname": "", "podName": "", "podUID": ""});
    api.merge(&format!("{claim}/status"), &json!({"status": {"holder": holder}}));
}

fn add_block(api: &ControlPlane, node: &str) -> String {
    let uid = &api.get(&node_path(node))["metadata"]["uid"];
    let owners = json!([{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}]);
    let metadata = json!({"name": node, "labels": {"berth.dev/node-block": uid}, "ownerReferences": owners});
    let spec = json!({"className": "blocks"});
    api.create(
        BLOCKS,
        &json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClaim", "metadata": metadata, "spec": spec}),
    );
    let path = format!("{BLOCKS}/{node}");
    hold(api, &path, node, "");
    path
}

pub fn a_node_leaves_with_no_trace_and_its_blocks_are_freed_only_once_it_is_clean(api: &ControlPlane) {
    let controller = api.controller_with("--leader-elect=false");
    let node = MadeUpNode { name: "leaver".into(), ..MadeUpNode::remote(5) };
    node.create(api);
    api.add_class("blocks", "10.210.0.0/24", json!({"prefixLength": 29}));
    let marked = json!({"metadata": {"annotations": {"berth.dev/is-node-block-class": "true"}}});
    api.merge("/apis/berth.dev/v1alpha1/ipclasses/blocks", &marked);
    api.add_class("stable", "10.211.0.0/24", json!({}));
    api.add_claim("stable", &json!({"className": "stable"}));
    hold(api, &claim_path("stable"), "leaver", "sandbox");
    let [block, anothers] = ["leaver", "own"].map(|node| add_block(api, node));
    let allocation = api.get(&block)["status"]["allocation"].clone();
    let allocation = format!("/apis/berth.dev/v1alpha1/ipallocations/{}", allocation.as_str().unwrap());
    // It would remove the taint by itself.
    drop(controller);

    let (amount, allocated) =
        (json!({"berth.dev/ip": "0"}), json!([{"type": "berth.dev/Allocated", "status": "True"}]));
    let status = json!({"capacity": amount, "allocatable": amount, "conditions": allocated});
    let metadata = json!({"annotations": {RETIRED: node.blocks[0].to_string()}});
    api.patch(&format!("{}/status", node.path()), &json!({"metadata": metadata, "status": status}));
    let agent = agent_pod(api, "leaver");
    let mut pod = pod_on("resident", "leaver");
    pod["spec"]["nodeName"] = "leaver".into();
    let pod = api.create_pod(&pod);
    api.patch(&format!("{pod}/status"), &json!({"status": {"conditions": allocated}}));

    let berth = |flags: &str| api.berth(&format!("uninstall --yes --timeout 60 --node {flags}"));
    assert_says(&said(&mut berth("nobody"), false), &[r#"no Node "nobody""#]);
    assert_says(&said(&mut berth("leaver --force"), false), &["cannot be used with"]);
    let obstacles = ["would run an agent", "the agent kube-system/berth-leaver", "the pod default/resident"];
    assert_says(&said(&mut berth("leaver"), false), &[&obstacles[..], &["nothing was changed"]].concat());
    let terms = json!([{"matchExpressions": [{"key": LEFT, "operator": "DoesNotExist"}]}]);
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    api.merge(AGENTS, &json!({"spec": {"template": {"spec": {"affinity": affinity}}}}));
    let taints = ["berth.dev/full", "example.com/kept"].map(|key| json!({"key": key, "effect": "NoSchedule"}));
    api.merge(&node.path(), &json!({"metadata": {"labels": {LEFT: "true"}}, "spec": {"taints": taints}}));
    api.delete(&agent);
    api.delete(&format!("{pod}?gracePeriodSeconds=0"));

    let attempt = |outcome: &str| {
        let earlier = api.get(JOBS)["items"][0]["metadata"]["uid"].clone();
        thread::scope(|scope| {
            let run = scope.spawn(|| said(&mut berth("leaver"), outcome == "Complete"));
            let is_new = |job: &Value| job["metadata"]["uid"] != earlier;
            let jobs = api.wait("the cleanup's Job", JOBS, |jobs| items(jobs).iter().any(is_new));
            let [job] = items(&jobs) else { panic!("{jobs}") };
            assert_eq!(job["spec"]["template"]["spec"]["nodeName"], "leaver");
            let claim = api.get(&block);
            assert!(claim["status"]["holder"].is_object() && claim["metadata"]["deletionTimestamp"].is_null());
            finish_job(api, &format!("{JOBS}/{}", job["metadata"]["name"].as_str().unwrap()), outcome);
            run.join().unwrap()
        })
    };
    assert_says(&attempt("Failed"), &["the cleanup failed"]);
    assert_says(&attempt("Complete"), &["Block claims to delete: 1", "other claims to end: 1", "gone from leaver"]);

    let stable = api.get(&claim_path("stable"));
    assert!(stable["status"]["address"].is_string() && stable["status"]["holder"].is_null(), "{stable}");
    assert_eq!(api.get(&anothers)["status"]["holder"]["nodeName"], "own");
    assert!(items(&api.get(JOBS)).is_empty() && api.get(AGENTS).is_object());
    let left = api.get(&node.path());
    assert!(!left["status"].to_string().contains("berth.dev/"), "{left}");
    assert_eq!(left["spec"]["taints"], json!([taints[1]]));
    assert_eq!(left["metadata"]["annotations"][RETIRED], metadata["annotations"][RETIRED]);

    let _controller = api.controller_with("--leader-elect=false");
    api.wait("the block's claim to go", &block, Value::is_null);
    api.wait("the block to be free", &allocation, Value::is_null);
}
