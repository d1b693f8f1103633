//! Pods that keep their addresses: on real kubelets, and on lab nodes for the faults that need a hand on the agent.

mod faults;
mod rig;
mod routes;
mod workloads;

use std::net::IpAddr;

use berth_tests::cluster::{Api, claim_path};
use berth_tests::lab::{Echo, Netns, Protocol, condition, source_seen, wait_some};
use berth_tests::together;
use serde_json::Value;

/// Serves on `address` in `server`, waits until `client` gets through, and returns the source that was seen.
#[track_caller]
fn reach(client: &Netns, server: &Netns, address: IpAddr) -> IpAddr {
    let echo = Echo::start(server, address);
    let what = format!("{address} to answer");
    let [tcp, udp] =
        Protocol::BOTH.map(|protocol| wait_some(&what, || source_seen(client, protocol, echo.address).ok()));
    assert_eq!(tcp.ip(), udp.ip());
    tcp.ip()
}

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
