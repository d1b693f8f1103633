//! An allocation records its reclaim policy, and so needs neither its class nor its claim to be kept.

use berth_tests::cluster::{ControlPlane, Rig, claim_path};
use berth_tests::lab::released;
use serde_json::{Value, json};

use crate::support::*;

const POLICY: &str = "berth.dev/reclaim-policy";

#[track_caller]
fn wait_policy(api: &ControlPlane, address: &str, policy: &str) {
    api.wait("the policy", &path("ipallocations", address), |it| it["metadata"]["annotations"][POLICY] == policy);
}

#[track_caller]
fn wait_retained(api: &ControlPlane, address: &str) -> Value {
    let is_decided = |it: &Value| it.is_null() || it["spec"]["retained"].is_object();
    let retained = api.wait("its fate", &path("ipallocations", address), is_decided)["spec"]["retained"].take();
    assert!(retained.is_object(), "{address} was freed");
    retained
}

pub fn an_address_is_retained_though_its_class_or_its_claims_finalizer_has_gone(api: &ControlPlane) {
    let settings = json!({"ipFamily": "IPv4", "reclaimPolicy": "Retain", "retentionLease": "1h"});
    api.add_class("recreated", "10.15.0.0/28", settings.clone());
    let [deleted, forced] = ["orphaned", "forced"].map(|name| bound(api, name, "recreated"));
    claim(api, "unkept", json!({"className": "recreated", "reclaimPolicy": "Delete"}));
    let unkept = address(api, "unkept");
    for (address, policy) in [(&deleted, "Retain"), (&forced, "Retain"), (&unkept, "Delete")] {
        wait_policy(api, address, policy);
    }

    api.delete(&path("ipclasses", "recreated"));
    ["orphaned", "unkept"].into_iter().for_each(|name| api.delete(&claim_path(name)));
    // A hold keeps the controller from ending the claim in its own way.
    hold(api, "forced", &node(api, "holding-the-forced", json!({})));
    start_deleting(api, &claim_path("forced"));
    api.merge(&claim_path("forced"), &json!({"metadata": {"finalizers": null}}));
    gone(api, &path("ipallocations", &unkept));
    for address in [&deleted, &forced] {
        assert!(wait_retained(api, address)["until"].is_string(), "the lease is kept too");
    }

    api.add_object("ipclasses", "IPClass", "recreated", &settings);
    assert_eq!(["orphaned", "forced"].map(|name| bound(api, name, "recreated")), [deleted, forced]);
}

pub fn the_last_releases_allocations_learn_their_policy_and_it_still_reads_them(Rig { api, controller, .. }: &mut Rig) {
    let start_released = |api: &ControlPlane| {
        let (kubeconfig, berth) = (api.account_kubeconfig("berth-controller"), released("berth"));
        let arguments =
            format!("KUBECONFIG={} {} controller --leader-elect=false", kubeconfig.display(), berth.display());
        Some(api.host.daemon("env", &arguments))
    };
    *controller = None;
    api.add_class("migrated", "10.16.0.0/28", json!({"reclaimPolicy": "Retain"}));
    *controller = start_released(api);
    let [first, second] = ["migrated1", "migrated2"].map(|name| bound(api, name, "migrated"));
    assert!(api.get(&path("ipallocations", &first))["metadata"]["annotations"][POLICY].is_null());

    *controller = Some(api.controller_with("--leader-elect=false"));
    [&first, &second].into_iter().for_each(|address| wait_policy(api, address, "Retain"));
    *controller = start_released(api);
    api.delete(&claim_path("migrated1"));
    assert_eq!(bound(api, "migrated1", "migrated"), first);

    *controller = Some(api.controller_with("--leader-elect=false"));
    api.delete(&path("ipclasses", "migrated"));
    api.delete(&claim_path("migrated2"));
    wait_retained(api, &second);
}
