//! What `kubectl berth doctor` says of node autoscalers. The test plays them, with the objects that they have.

use berth_tests::cluster::ControlPlane;
use berth_tests::lab::Run;
use serde_json::{Value, json};

use crate::lifecycle::{CRDS, deployment};
use crate::uninstall::agent_pod;
use crate::{assert_says, plugin};

const MANUAL: &str = include_str!("../../../docs/scheduling.md");
const BINDING: &str =
    "/apis/admissionregistration.k8s.io/v1beta1/mutatingadmissionpolicybindings/berth-address-request";
const OVERLAY: &str = "/apis/karpenter.sh/v1alpha1/nodeoverlays/berth";
const MAPS: &str = "/api/v1/namespaces/scaling/configmaps";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/scaling/deployments";

/// The scheduling policy is in force at the start, and has lost its binding at the end.
pub fn the_doctor_warns_until_each_autoscaler_is_provided_for(api: &ControlPlane) {
    let agent = agent_pod(api, "remote1");
    karpenter_needs_an_overlay(api);
    api.create("/api/v1/namespaces", &json!({"metadata": {"name": "scaling"}}));
    cluster_autoscaler_needs_tags_to_grow_from_zero(api);
    api.delete(BINDING);
    cluster_autoscaler_needs_a_flag_for_the_taint(api);
    api.delete(&agent);
}

/// Expects one warning with these words, or none if there are no words.
#[track_caller]
fn assert_warns(api: &ControlPlane, words: &[&str]) {
    // Neither an agent nor the controller runs here, which the doctor finds too.
    let output = plugin(api, "doctor -o json").attempt(b"");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let warnings =
        report["findings"].as_array().unwrap().iter().filter(|it| it["check"] != "agent" && it["check"] != "pools");
    let warnings: Vec<_> = warnings.map(Value::to_string).collect();
    assert_eq!(warnings.len(), words.len().min(1), "{warnings:?}");
    assert_says(&warnings.concat(), words);
}

fn karpenter_needs_an_overlay(api: &ControlPlane) {
    for (kind, plural, version) in [("NodePool", "nodepools", "v1"), ("NodeOverlay", "nodeoverlays", "v1alpha1")] {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let versions = json!([{"name": version, "served": true, "storage": true, "schema": schema}]);
        let names = json!({"kind": kind, "plural": plural});
        let spec = json!({"group": "karpenter.sh", "scope": "Cluster", "names": names, "versions": versions});
        api.create(CRDS, &json!({"metadata": {"name": format!("{plural}.karpenter.sh")}, "spec": spec}));
        api.wait("the kind to be served", &format!("/apis/karpenter.sh/{version}"), |it| {
            it.to_string().contains(plural)
        });
    }
    for (name, spec) in [("general", json!({})), ("spot", json!({})), ("fixed", json!({"replicas": 3}))] {
        let pool =
            json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec});
        api.create("/apis/karpenter.sh/v1/nodepools", &pool);
    }
    assert_warns(api, &["Karpenter launches no node", "NodePools: general, spot\"", "add a NodeOverlay"]);

    let mut examples = MANUAL.split("```yaml").filter_map(|it| it.split("```").next());
    api.apply(examples.find(|it| it.contains("kind: NodeOverlay")).unwrap());
    assert_warns(api, &["the NodeOverlay berth is not Ready", "feature gate"]);
    api.merge(OVERLAY, &json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}));
    assert_warns(api, &[]);
    let only = |pools: &[&str]| {
        let requirement = json!({"key": "karpenter.sh/nodepool", "operator": "In", "values": pools});
        api.merge(OVERLAY, &json!({"spec": {"requirements": [requirement]}}));
    };
    only(&["general"]);
    assert_warns(api, &["NodePools: spot\""]);
    only(&["general", "spot"]);
}

fn cluster_autoscaler_needs_tags_to_grow_from_zero(api: &ControlPlane) {
    let status = |least: u8| {
        let text = format!("nodeGroups:\n- name: workers\n  health:\n    minSize: {least}\n    maxSize: 9\n");
        json!({"metadata": {"name": "cluster-autoscaler-status"}, "data": {"status": text}})
    };
    api.create(MAPS, &status(1));
    assert_warns(api, &[]);
    api.merge(&format!("{MAPS}/cluster-autoscaler-status"), &status(0));
    let cure = "annotate mutatingadmissionpolicy berth-address-request berth.dev/node-templates-tagged=true";
    let tag = "k8s.io/cluster-autoscaler/node-template/resources/berth.dev/ip";
    assert_warns(api, &["from zero", tag, cure]);
    assert_says(MANUAL, &[tag, cure]);
    api.kubectl(cure).run();
    assert_warns(api, &[]);
}

fn cluster_autoscaler_needs_a_flag_for_the_taint(api: &ControlPlane) {
    let flag = "--status-taint=berth.dev/full";
    assert_warns(
        api,
        &[
            "scaling/cluster-autoscaler-status",
            "cannot see cluster-autoscaler's flags",
            flag,
            "controller.taintFullNodes",
        ],
    );
    let set_taint = |is_on: bool| {
        api.kubectl(&format!("-n kube-system set env deploy/berth-controller BERTH_TAINT_FULL_NODES={is_on}")).run();
    };
    set_taint(false);
    assert_warns(api, &[]);
    set_taint(true);

    let running_with = |arguments: &[&str]| {
        let container = json!({"name": "main", "image": "example.com/cluster-autoscaler:v1.34.0", "args": arguments});
        let metadata = json!({"name": "scaler", "labels": {"name": "scaler"}});
        deployment(&json!({"metadata": metadata, "spec": {"containers": [container]}}))
    };
    api.create(DEPLOYMENTS, &running_with(&["--status-taint=example.com/other", "--startup-taint=berth.dev/full"]));
    assert_warns(api, &["the Deployment scaling/scaler", flag]);
    api.merge(&format!("{DEPLOYMENTS}/scaler"), &running_with(&["--status-taint", "example.com/other", flag]));
    assert_warns(api, &[]);
}
