//! Pods that keep their addresses: on real kubelets, and on lab nodes for the faults that need a hand on the agent.

mod faults;
mod multus;
mod network_status;
mod rig;
mod routes;
mod workloads;

use berth_tests::cluster::{Api, claim_path};
use berth_tests::lab::{condition, reach};
use berth_tests::together;
use serde_json::Value;

/// Waits until the claim is Programmed for `pod`, and returns it.
#[track_caller]
fn wait_carried(api: &Api, claim: &str, pod: &str) -> Value {
    api.wait("the claim to be Programmed", &claim_path(claim), |claim| {
        claim["status"]["holder"]["podName"] == pod && condition(&claim["status"], "Programmed").0 == "True"
    })
}

#[track_caller]
fn wait_unheld(api: &Api, claim: &str) {
    let claim = api.wait("the hold to end", &claim_path(claim), |claim| claim["status"]["holder"].is_null());
    assert_eq!(["Allocated", "Programmed"].map(|kind| condition(&claim["status"], kind).0), ["True", "False"]);
}
