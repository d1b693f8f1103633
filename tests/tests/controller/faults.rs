//! Objects that berth cannot read whole, and a connection that dies in silence.

use std::net::SocketAddr;

use berth_tests::cluster::{Rig, claim_path, pod_path};
use berth_tests::lab::{Family, binary, wait_for};
use serde_json::{Value, json};

use crate::proxy_server::ProxyServer;
use crate::support::*;

/// The API server takes it, but it is past the last time that berth's library can hold.
const LAST_SECOND: &str = "9999-12-31T23:59:59Z";

/// A new controller must list these objects, read them for its preconditions, and read the answers to its writes.
pub fn times_that_a_tenant_sets_do_not_matter(Rig { api, controller, .. }: &mut Rig) {
    *controller = None;
    api.add_class("dated", "10.252.0.0/28", json!({}));
    claim(api, "dated", json!({"className": "dated"}));
    let mut gated = pod("dated", "berth.dev/claim", "dated");
    gated["spec"]["schedulingGates"] = json!([{"name": "berth.dev/reserve-first"}]);
    api.create_pod(&gated);
    for path in [claim_path("dated"), pod_path("dated")] {
        let mut managed = api.get(&path)["metadata"]["managedFields"].take();
        // The API server ignores a change of the time alone.
        (managed[0]["manager"], managed[0]["time"]) = ("tenant".into(), LAST_SECOND.into());
        let written = api.merge(&path, &json!({"metadata": {"managedFields": managed}}));
        assert!(written["metadata"]["managedFields"].to_string().contains(LAST_SECOND), "{written}");
    }
    *controller = Some(api.controller_with("--leader-elect=false"));
    let address = address(api, "dated");
    api.wait("the gate to go", &pod_path("dated"), |pod| pod["spec"]["schedulingGates"].is_null());
    api.delete(&claim_path("dated"));
    gone(api, &path("ipallocations", &address));
}

pub fn an_unreadable_claim_is_named_once_and_keeps_its_address(Rig { api, controller, .. }: &mut Rig) {
    *controller = Some(api.controller_with("--leader-elect=false"));
    api.add_class("blotted", "10.253.0.0/28", json!({}));
    let kept = bound(api, "blotted", "blotted");
    let set_time = |time: &str| {
        let mut conditions = api.get(&claim_path("blotted"))["status"]["conditions"].take();
        conditions[0]["lastTransitionTime"] = time.into();
        api.merge(&format!("{}/status", claim_path("blotted")), &json!({"status": {"conditions": conditions}}));
    };
    *controller = None;
    set_time(LAST_SECOND);
    let restarted = controller.insert(api.controller_with("--leader-elect=false"));
    let is_named = |event: &Value| event["reason"] == "Unreadable" && event["involvedObject"]["name"] == "blotted";
    let event = api.wait_warning("an Event on the claim", is_named);
    assert!(text(&event["message"]).contains("status.conditions[0].lastTransitionTime"), "{event}");
    set_time("9999-12-31T23:59:58Z");
    assert_ne!(bound(api, "beside-the-blot", "blotted"), kept);
    assert_eq!(api.get(&path("ipallocations", &kept))["spec"]["claim"]["name"], "blotted");
    assert_eq!(restarted.log().matches("cannot read the IPClaim default/blotted").count(), 1);

    set_time("2030-01-01T00:00:00Z");
    api.delete(&claim_path("blotted"));
    gone(api, &path("ipallocations", &kept));
}

pub fn connections_that_die_in_silence_are_replaced((api, _): &(Rig, Value)) {
    let proxy = ProxyServer::start(&api.host, SocketAddr::new(api.host.ip(Family::V4), 6443));
    let (kubeconfig, berth) = (api.account_kubeconfig("berth-controller"), binary("berth"));
    let environment = format!("KUBECONFIG={} HTTPS_PROXY={}", kubeconfig.display(), proxy.address());
    let controller =
        api.host.daemon("env", &format!("{environment} {} controller --leader-elect=false", berth.display()));
    api.add_class("silent", "10.254.0.0/28", json!({}));
    bound(api, "before-the-silence", "silent");
    proxy.silence_open_connections();
    claim(api, "in-the-silence", json!({"className": "silent"}));
    wait_for("the controller to notice", || controller.log().contains("the watch of IPClaims was interrupted"));
    address(api, "in-the-silence");
    // The next scenario counts every claim and allocation.
    for name in ["before-the-silence", "in-the-silence"] {
        let allocation = path("ipallocations", &address(api, name));
        api.delete(&claim_path(name));
        gone(api, &allocation);
    }
}
