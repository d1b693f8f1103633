//! ClusterNetworkPolicy, from the API to the packet.

use berth_tests::cluster::{Rig, node_path};
use berth_tests::lab::{Echo, Family, Run, wait_for};
use serde_json::{Value, json};

use crate::support::{Team, has_policy_rules, wait_allowed, wait_allowed_at};

const POLICIES: &str = "/apis/policy.networking.k8s.io/v1alpha2/clusternetworkpolicies";
/// Upstream's names, with a schema that takes anything.
const DEFINITION: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusternetworkpolicies.policy.networking.k8s.io
  annotations: {api-approved.kubernetes.io: 'unapproved, for a test'}
spec:
  group: policy.networking.k8s.io
  scope: Cluster
  names: {kind: ClusterNetworkPolicy, plural: clusternetworkpolicies}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

fn create(rig: &Rig<2>, name: &str, (tier, priority): (&str, u32), mut spec: Value) {
    (spec["tier"], spec["priority"]) = (tier.into(), priority.into());
    spec["subject"] = json!({"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": "tenant"}}});
    let kind = "ClusterNetworkPolicy";
    rig.create(POLICIES, &json!({"apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": kind, "metadata": {"name": name}, "spec": spec}));
}

pub fn its_definition_may_come_later_and_go_again(rig: &Rig<2>) {
    let team = Team::new(rig, "tenant");
    let (db, web) = (team.start(0, "db"), team.start(1, "web"));
    let asked = || rig.agent_requests().iter().filter(|request| request.resource == "clusternetworkpolicies").count();
    assert_eq!(asked(), 0, "no agent polls for a kind that is not there");
    rig.apply(DEFINITION);
    rig.wait("the kind to be served", POLICIES, Value::is_object);

    let from_pods = |action: &str| json!({"ingress": [{"action": action, "from": [{"namespaces": {}}]}]});
    create(rig, "floor", ("Baseline", 0), from_pods("Deny"));
    team.wait_denied(&web, &db);
    team.policy("db", json!({"ingress": [{}]}));
    wait_allowed(&web, &db);
    create(rig, "wall", ("Admin", 10), from_pods("Deny"));
    team.wait_denied(&web, &db);
    create(rig, "door", ("Admin", 5), from_pods("Pass"));
    wait_allowed(&web, &db);
    team.wait_denied(&db, &web);

    let far = Echo::start(&rig.nodes[1].node, rig.nodes[1].node.ip(Family::V6));
    create(
        rig,
        "nodes",
        ("Admin", 1),
        json!({"egress": [{"action": "Deny", "to": [{"nodes": {"matchLabels": {"role": "edge"}}}]}]}),
    );
    wait_allowed_at(&db, far.address);
    rig.merge(&node_path("two"), &json!({"metadata": {"labels": {"role": "edge"}}}));
    team.wait_denied_at(&db, far.address);

    create(
        rig,
        "names",
        ("Admin", 0),
        json!({"egress": [{"action": "Pass", "to": [{"domainNames": ["example.com"]}]}]}),
    );
    team.wait_denied(&web, &db);
    let status = db.member.agent().wait_condition("NetworkPolicy", "False", "UnsupportedRule");
    assert_eq!(
        status.message("NetworkPolicy"),
        "ClusterNetworkPolicy names: berth does not support domainNames, so egress[0] denies everything"
    );

    drop(team);
    rig.kubectl("delete crd clusternetworkpolicies.policy.networking.k8s.io").run();
    wait_for("the rules to go", || !rig.nodes.iter().any(has_policy_rules));
    wait_allowed(&db, &web);
    db.member.agent().wait_condition("NetworkPolicy", "True", "NoPolicies");
}
