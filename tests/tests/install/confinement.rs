//! What the agents' and the controller's own tokens may write, against a real API server.

use std::ops::Deref;

use berth_tests::cluster::{Api, ControlPlane, MadeUpNode, Rig, claim_path, manifest, node_path, pod_on};
use berth_tests::lab::wait_for;
use berth_tests::scenarios;
use serde_json::{Value, json};

use crate::{address_request, autoscalers, chart, namespace, one_node, uninstall, workstation};

const BLOCKS: &str = "/apis/berth.dev/v1alpha1/namespaces/kube-system/ipclaims";
const STRATEGIC: &str = "strategic-merge-patch+json";

/// The API as each of its users.
struct Accounts {
    /// The agent of the Node `own`.
    own: Api,
    /// The agent of the Node `other`.
    other: Api,
    /// The agents' account, with a token that names no node.
    unbound: Api,
    controller: Api,
    admin: ControlPlane,
}

impl Deref for Accounts {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.admin
    }
}

scenarios! {
    the_manifests_confine_berth_add_its_request_and_can_be_undone(set_up) {
        together {
            one_nodes_token_is_refused_for_anothers_node,
            a_token_that_names_no_node_writes_nothing,
            an_agent_changes_only_berths_fields_of_its_node,
            an_agent_changes_only_berths_fields_of_its_own_pods,
            an_agent_raises_events_only_in_its_own_name,
            an_agent_takes_only_free_claims_and_ends_only_its_own_holds,
            an_agent_has_only_its_own_nodes_block_claims,
            the_controller_changes_only_its_taint_and_its_gate,
            neither_account_reads_secrets_or_makes_pods,
            address_request::pods_that_use_a_block_ask_for_one_address_and_no_others_do,
            address_request::a_namespaces_default_class_goes_to_the_pods_that_ask_for_nothing_else,
            workstation::local_commands_use_the_chosen_kubeconfig_and_context_and_need_no_kubectl,
            workstation::the_plugin_does_not_depend_on_the_wording_of_kubectls_errors,
            workstation::a_time_that_is_out_of_range_in_a_tenants_claim_stops_no_command,
        }
        after_all_above {
            chart::helm_takes_over_from_the_manifests,
            chart::a_plan_and_the_chart_share_the_config_map_in_either_order,
            autoscalers::the_doctor_warns_until_each_autoscaler_is_provided_for,
            one_node::a_node_leaves_with_no_trace_and_its_blocks_are_freed_only_once_it_is_clean,
            uninstall::unfinished_jobs_and_ownerless_replica_sets_are_in_the_way,
            uninstall::it_stops_at_a_node_that_is_not_cleaned_and_can_be_resumed,
            namespace::a_release_stays_put_and_an_interrupted_uninstall_finds_it,
        }
    }
}

fn set_up() -> Accounts {
    let mut admin = Rig::start().api;
    admin.apply_file(&manifest("scheduling.yaml"));
    for (index, name) in (1..).zip(["own", "other"]) {
        MadeUpNode { name: name.into(), ..MadeUpNode::remote(index) }.create(&admin);
    }
    let [own, other] = ["own", "other"].map(|name| admin.acting_as(admin.agent_kubeconfig(name)));
    let [unbound, controller] = ["berth", "berth-controller"].map(|it| admin.acting_as(admin.account_kubeconfig(it)));
    wait_for("the policies to be in force", || {
        let label = json!({"metadata": {"labels": {"probe": "1"}}});
        [(&unbound, "/status"), (&controller, "")].iter().all(|(api, part)| {
            let (_, answer) = patch(api, &format!("{}{part}?dryRun=All", node_path("own")), &label);
            answer["message"].as_str().is_some_and(|it| it.contains("ValidatingAdmissionPolicy"))
        })
    });
    Accounts { own, other, unbound, controller, admin }
}

type Answer = (u16, Value);

fn patch(api: &Api, path: &str, patch: &Value) -> Answer {
    let kind = if path.starts_with("/apis/berth.dev") { "merge-patch+json" } else { STRATEGIC };
    api.request("PATCH", path, kind, patch).unwrap()
}

fn send(api: &Api, method: &str, path: &str, body: &Value) -> Answer {
    api.request(method, path, "json", body).unwrap()
}

#[track_caller]
fn allowed((code, answer): Answer) {
    assert!((200..300).contains(&code), "{code}: {answer}");
}

#[track_caller]
fn refused((code, answer): Answer, why: &str) {
    assert!(code == 403 && answer["message"].as_str().is_some_and(|it| it.contains(why)), "{code}: {answer}");
}

fn with_condition(kind: &str) -> Value {
    json!({"status": {"conditions": [{"type": kind, "status": "False", "reason": "Test"}]}})
}

fn status_of(node: &str) -> String {
    format!("{}/status", node_path(node))
}

fn one_nodes_token_is_refused_for_anothers_node(Accounts { own, other, .. }: &Accounts) {
    let condition = with_condition("berth.dev/Programmed");
    refused(patch(own, &status_of("other"), &condition), "only to its own Node");
    refused(patch(other, &status_of("own"), &condition), "only to its own Node");
    allowed(patch(own, &status_of("own"), &condition));
    allowed(patch(other, &status_of("other"), &condition));
}

fn a_token_that_names_no_node_writes_nothing(Accounts { unbound, admin, .. }: &Accounts) {
    let condition = with_condition("berth.dev/Allocated");
    refused(patch(unbound, &status_of("own"), &condition), "names no node");
    let unscheduled = admin.create_pod(&pod_on("unscheduled", "none"));
    refused(patch(unbound, &format!("{unscheduled}/status"), &condition), "names no node");
}

fn an_agent_changes_only_berths_fields_of_its_node(Accounts { own, .. }: &Accounts) {
    let write = |change: Value| patch(own, &status_of("own"), &change);
    allowed(write(json!({"status": {"capacity": {"berth.dev/ip": "8"}, "allocatable": {"berth.dev/ip": "8"}}})));
    allowed(write(json!({"metadata": {"annotations": {"berth.dev/retired-pod-cidrs": "10.128.1.0/24"}}})));
    allowed(write(json!({"metadata": {"annotations": {"berth.dev/node-network": "gateway=192.0.2.1"}}})));
    allowed(write(with_condition("NetworkUnavailable")));
    for change in [
        json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}),
        json!({"metadata": {"annotations": {"berth.dev/drain-pod-cidrs": "true"}}}),
        json!({"metadata": {"annotations": {"node.alpha.kubernetes.io/ttl": null}}}),
        json!({"status": {"capacity": {"cpu": "64"}}}),
        json!({"status": {"allocatable": {"pods": null}}}),
        json!({"status": {"addresses": [{"type": "ExternalIP", "address": "192.0.2.99"}]}}),
        with_condition("Ready"),
    ] {
        refused(write(change), "only berth's conditions, annotations and capacity");
    }
}

fn an_agent_changes_only_berths_fields_of_its_own_pods(Accounts { own, other, admin, .. }: &Accounts) {
    let mut pod = pod_on("placed", "own");
    pod["spec"]["nodeName"] = "own".into();
    let status = format!("{}/status", admin.create_pod(&pod));
    refused(patch(other, &status, &with_condition("berth.dev/Allocated")), "only to the Pods of its own node");
    allowed(patch(own, &status, &with_condition("berth.dev/Allocated")));
    allowed(patch(own, &status, &json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/network-status": "[]"}}})));
    for change in [
        json!({"metadata": {"labels": {"name": "another"}}}),
        json!({"metadata": {"annotations": {"berth.dev/claim": "another"}}}),
        json!({"status": {"podIP": "192.0.2.99"}}),
        with_condition("Ready"),
    ] {
        refused(patch(own, &status, &change), "only berth's conditions and the network status");
    }
}

fn an_agent_raises_events_only_in_its_own_name(Accounts { own, .. }: &Accounts) {
    let raise = |host: &str, kind: &str, name: &str| {
        let event = json!({
            "metadata": {"generateName": "event-"},
            "involvedObject": {"kind": kind, "name": name, "namespace": if kind == "Node" { "" } else { "default" }},
            "source": {"component": "berth", "host": host},
        });
        send(own, "POST", "/api/v1/namespaces/default/events", &event)
    };
    allowed(raise("own", "Node", "own"));
    allowed(raise("own", "Pod", "any"));
    for (host, kind, name) in [("other", "Pod", "any"), ("own", "Node", "other"), ("own", "Service", "any")] {
        refused(raise(host, kind, name), "only in its own node's name");
    }
}

fn held_by(node: &str) -> Value {
    let holder = json!({"nodeName": node, "nodeUID": "", "containerID": "", "ifname": "", "podName": "", "podUID": ""});
    json!({"status": {"holder": holder}})
}

fn an_agent_takes_only_free_claims_and_ends_only_its_own_holds(Accounts { own, other, admin, .. }: &Accounts) {
    admin.add_object("namespaces/default/ipclaims", "IPClaim", "fixed", &json!({"className": "fixed"}));
    let (status, free) = (format!("{}/status", claim_path("fixed")), json!({"status": {"holder": null}}));
    admin.merge(&status, &json!({"status": {"address": "10.200.0.1", "nodeSelector": {"rack": "a"}}}));
    let write = |api: &Api, change: &Value| replace_status(api, &claim_path("fixed"), change);

    refused(write(own, &held_by("other")), "take only a free claim");
    allowed(write(own, &held_by("own")));
    refused(write(other, &held_by("other")), "take only a free claim");
    refused(write(other, &free), "end only its own node's hold");
    for change in [json!({"status": {"nodeSelector": null}}), json!({"status": {"announce": true}})] {
        refused(write(own, &change), "only the holder and the Programmed condition");
    }
    allowed(write(own, &free));
    allowed(write(other, &held_by("other")));
    refused(send(other, "DELETE", &claim_path("fixed"), &Value::Null), "cannot delete");
}

/// As an agent writes it: the whole status, with the fields of `change`'s put in.
fn replace_status(api: &Api, path: &str, change: &Value) -> Answer {
    let mut claim = api.get(path);
    for (field, value) in change["status"].as_object().unwrap() {
        claim["status"][field] = value.clone();
    }
    send(api, "PUT", &format!("{path}/status"), &claim)
}

fn an_agent_has_only_its_own_nodes_block_claims(Accounts { own, other, admin, .. }: &Accounts) {
    admin.wait("the kind to be served", BLOCKS, Value::is_object);
    let block = |node: &str| {
        let uid = &admin.get(&node_path(node))["metadata"]["uid"];
        let owners = json!([{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}]);
        let metadata = json!({"name": "block", "labels": {"berth.dev/node-block": uid}, "ownerReferences": owners});
        json!({"apiVersion": "berth.dev/v1alpha1", "kind": "IPClaim", "metadata": metadata, "spec": {"className": "nodes"}})
    };
    let changed = |pointer: &str, value: Value| {
        let mut claim = block("own");
        *claim.pointer_mut(pointer).unwrap() = value;
        send(own, "POST", BLOCKS, &claim)
    };
    let not_its_own = "only the block claims that its own Node owns";
    refused(send(own, "POST", BLOCKS, &block("other")), not_its_own);
    refused(changed("/metadata/labels", block("other")["metadata"]["labels"].clone()), not_its_own);
    refused(changed("/metadata/labels", json!({})), not_its_own);
    refused(changed("/spec", json!({"className": "nodes", "scope": {"rack": "b"}})), "may name only a class");
    refused(send(own, "POST", &BLOCKS.replace("kube-system", "default"), &block("own")), "cannot create");
    allowed(send(own, "POST", BLOCKS, &block("own")));

    let path = format!("{BLOCKS}/block");
    admin.merge(&format!("{path}/status"), &json!({"status": {"address": "10.201.0.0/29"}}));
    refused(replace_status(other, &path, &held_by("other")), not_its_own);
    allowed(replace_status(own, &path, &held_by("own")));
    refused(send(other, "DELETE", &path, &Value::Null), not_its_own);
    allowed(send(own, "DELETE", &path, &Value::Null));
}

fn the_controller_changes_only_its_taint_and_its_gate(Accounts { controller, admin, .. }: &Accounts) {
    let foreign = json!({"key": "example.com/kept", "effect": "NoSchedule"});
    admin.create("/api/v1/nodes", &json!({"metadata": {"name": "full"}}));
    admin.patch(&node_path("full"), &json!({"spec": {"taints": [foreign]}}));
    let taint = |taints: Value| patch(controller, &node_path("full"), &json!({"spec": {"taints": taints}}));
    allowed(taint(json!([foreign, {"key": "berth.dev/full", "effect": "NoSchedule"}])));
    allowed(taint(json!([foreign])));
    refused(taint(json!([foreign, {"key": "berth.dev/full", "effect": "NoExecute"}])), "only the taint");
    refused(taint(json!([])), "only the taint");
    refused(patch(controller, &node_path("full"), &json!({"metadata": {"labels": {"rack": "b"}}})), "no label");

    let mut pod = pod_on("gated", "own");
    pod["spec"]["schedulingGates"] = json!([{"name": "berth.dev/reserve-first"}, {"name": "example.com/kept"}]);
    let path = admin.create_pod(&pod);
    let write = |spec: Value| patch(controller, &path, &json!({"spec": spec}));
    let not_its_gate = "only a Pod that has the gate";
    refused(write(json!({"containers": [{"name": "main", "image": "another"}]})), not_its_gate);
    refused(write(json!({"schedulingGates": null})), not_its_gate);
    allowed(patch(controller, &path, &json!({"metadata": {"annotations": {"berth.dev/waiting-for": "a claim"}}})));
    let terms = json!([{"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a"]}]}]);
    allowed(write(json!({
        "schedulingGates": [{"name": "berth.dev/reserve-first", "$patch": "delete"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
    })));
    refused(write(json!({"activeDeadlineSeconds": 1})), not_its_gate);
}

fn neither_account_reads_secrets_or_makes_pods(Accounts { own, controller, .. }: &Accounts) {
    for api in [own, controller] {
        for kind in ["secrets", "configmaps"] {
            refused(send(api, "GET", &format!("/api/v1/namespaces/kube-system/{kind}"), &Value::Null), "cannot list");
        }
        refused(send(api, "POST", "/api/v1/namespaces/default/pods", &pod_on("made", "own")), "cannot create");
    }
}
