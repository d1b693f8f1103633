//! Claims that users make.

use berth_tests::cluster::{ControlPlane, claim_path, node_path};
use berth_tests::lab::{Run, condition};
use serde_json::{Value, json};

use crate::support::*;

pub fn a_claim_binds_once_and_both_sides_record_it(api: &ControlPlane) {
    api.add_class("once", "10.1.0.0/24", json!({}));
    assert_eq!(bound(api, "once", "once"), "10.1.0.17", "the static band is spared");
    let (object, allocation) = (api.get(&claim_path("once")), api.get(&path("ipallocations", "10.1.0.17")));
    assert_eq!(allocation["spec"]["claim"]["uid"], object["metadata"]["uid"]);
    assert_eq!(object["status"]["allocation"], "10.1.0.17");
    assert_eq!(condition(&object["status"], "Programmed"), ("False", "NoHolder"));
    api.wait("the mirror", &mirror_path("10.1.0.17"), |mirror| mirror["spec"]["parentRef"]["name"] == "once");
    let table = api.kubectl("get ipclaim once").run();
    assert!(table.contains("ADDRESS") && table.contains("10.1.0.17"), "{table}");

    api.merge(&path("ipclasses", "once"), &json!({"spec": {"masquerade": false, "announce": true}}));
    api.wait("the class's settings", &claim_path("once"), |it| {
        it["status"]["masquerade"] == false && it["status"]["announce"] == true
    });
    assert_eq!(api.add_claim("asks", &json!({"className": "once", "address": "10.1.0.5"})).to_string(), "10.1.0.5/32");
    api.delete(&claim_path("once"));
    gone(api, &mirror_path("10.1.0.17"));
    assert_eq!(bound(api, "once", "once"), "10.1.0.18", "a released address rests");

    api.add_class("prefixes", "fd00:1::/48", json!({"prefixLength": 64}));
    assert_eq!([bound(api, "p1", "prefixes"), bound(api, "p2", "prefixes")], ["fd00:1::/64", "fd00:1:0:1::/64"]);
}

pub fn bad_objects_and_edits_are_refused_by_the_api_server(api: &ControlPlane) {
    let assert_refused = |method, path: &str, kind, body: Value, words: &str| {
        let (code, answer) = api.request(method, path, kind, &body).unwrap();
        assert!(code == 422 && text(&answer["message"]).contains(words), "{body}: {answer}");
    };
    api.add_class("edits", "10.2.0.0/24", json!({}));
    bound(api, "edits", "edits");
    let status = format!("{}/status", claim_path("edits"));
    for (path, patch) in [
        (claim_path("edits"), json!({"spec": {"address": "10.2.0.9"}})),
        (claim_path("edits"), json!({"spec": {"className": "other"}})),
        (claim_path("edits"), json!({"spec": {"scope": {"a": "b"}}})),
        (status.clone(), json!({"status": {"address": "10.2.0.9"}})),
        (status, json!({"status": {"address": null}})),
        (path("ippools", "edits"), json!({"spec": {"cidr": "10.2.0.0/23"}})),
        (path("ipclasses", "edits"), json!({"spec": {"prefixLength": 28}})),
        (path("ipallocations", "10.2.0.17"), json!({"spec": {"address": "10.2.0.9"}})),
    ] {
        assert_refused("PATCH", &path, "merge-patch+json", patch, "immutable");
    }
    for (collection, kind, spec, words) in [
        ("namespaces/default/ipclaims", "IPClaim", json!({}), "name a className"),
        ("namespaces/default/ipclaims", "IPClaim", json!({"className": "a", "address": "x"}), "must be an address"),
        ("ippools", "IPPool", json!({"cidr": "10.2.1.5/24", "classNames": ["a"]}), "host bits"),
        ("ipclasses", "IPClass", json!({"ipFamily": "IPv4", "prefixLength": 64}), "at most 32"),
        ("ipclasses", "IPClass", json!({"ipFamily": "IPv4", "poolPer": ["rack"]}), "needs a parentClassName"),
        ("ipclasses", "IPClass", json!({"ipFamily": "IPv4", "retentionLease": "3 days"}), "retentionLease"),
    ] {
        let object =
            json!({"apiVersion": "berth.dev/v1alpha1", "kind": kind, "metadata": {"name": "bad"}, "spec": spec});
        assert_refused("POST", &format!("{GROUP}/{collection}"), "json", object, words);
    }
}

pub fn a_claim_that_cannot_bind_says_why_and_binds_once_it_can(api: &ControlPlane) {
    claim(api, "early", json!({"className": "tiny"}));
    refused(api, "early", "ClassNotFound", &["tiny"]);
    api.add_object("ipclasses", "IPClass", "tiny", &json!({"ipFamily": "IPv4"}));
    refused(api, "early", "NoPool", &["IPv4", "tiny"]);
    says(api, &path("ipclasses", "tiny"), "Ready", "NoPool", &[]);
    pool(api, "tiny-a", json!({"cidr": "10.3.0.0/32", "classNames": ["tiny"]}));
    assert_eq!(address(api, "early"), "10.3.0.0");
    for (name, spec, reason, words) in [
        ("late", json!({}), "PoolExhausted", &["IPv4", "tiny-a (10.3.0.0)"][..]),
        ("rival", json!({"address": "10.3.0.0"}), "AddressTaken", &["default/early"]),
        ("astray", json!({"address": "10.3.9.9"}), "AddressOutsidePools", &["10.3.9.9"]),
        ("wide", json!({"address": "10.3.0.0/30"}), "AddressInvalid", &["10.3.0.0/30"]),
        ("six", json!({"ipFamily": "IPv6"}), "FamilyMismatch", &["IPv6"]),
    ] {
        let mut spec: Value = spec;
        spec["className"] = "tiny".into();
        claim(api, name, spec);
        refused(api, name, reason, words);
    }
    pool(api, "tiny-b", json!({"cidr": "10.3.1.0/31", "classNames": ["tiny"]}));
    assert_eq!(address(api, "late"), "10.3.1.0");
    api.wait("the class's counts", &path("ipclasses", "tiny"), |class| {
        json!(["pools", "used", "capacity"].map(|key| &class["status"][key])) == json!([2, "2", "3"])
    });
}

pub fn retain_keeps_an_address_for_the_same_name_until_its_lease_ends(api: &ControlPlane) {
    api.add_class("kept", "10.4.0.0/32", json!({"reclaimPolicy": "Retain"}));
    let allocation = path("ipallocations", &bound(api, "kept", "kept"));
    claim(api, "envious", json!({"className": "kept"}));
    api.delete(&claim_path("kept"));
    assert_eq!(inventory(api, "--class kept"), ["10.4.0.0 Retained"]);
    assert_eq!(bound(api, "kept", "kept"), "10.4.0.0");
    refused(api, "envious", "PoolExhausted", &[]);
    api.wait("the retention to end", &allocation, |it| it["spec"]["retained"].is_null());

    api.delete(&claim_path("kept"));
    assert!(api.berth("release 10.4.0.0").run().contains("default/kept"));
    assert_eq!(address(api, "envious"), "10.4.0.0");

    // The controller sees classes and claims through separate watches, so the edit must show first.
    api.merge(&path("ipclasses", "kept"), &json!({"spec": {"retentionLease": "1s", "announce": true}}));
    api.wait("the edit to be seen", &claim_path("envious"), |it| it["status"]["announce"] == true);
    api.delete(&claim_path("envious"));
    gone(api, &allocation);

    api.add_class("overridden", "10.4.1.0/32", json!({"reclaimPolicy": "Retain"}));
    api.add_claim("overridden", &json!({"className": "overridden", "reclaimPolicy": "Delete"}));
    api.delete(&claim_path("overridden"));
    gone(api, &path("ipallocations", "10.4.1.0"));
}

pub fn a_hold_outlasts_the_claims_deletion_and_ends_on_an_operators_word(api: &ControlPlane) {
    api.add_class("held", "10.5.0.0/28", json!({}));
    for name in ["deleted", "tainted", "released"] {
        bound(api, name, "held");
        hold(api, name, &node(api, name, json!({})));
    }
    let taint = |key| json!({"spec": {"taints": [{"key": key, "effect": "NoExecute"}]}});
    api.merge(&node_path("released"), &taint("node.kubernetes.io/unreachable"));
    start_deleting(api, &claim_path("released"));

    api.delete(&node_path("deleted"));
    api.merge(&node_path("tainted"), &taint("node.kubernetes.io/out-of-service"));
    for (name, reason) in [("deleted", "NodeGone"), ("tainted", "NodeOutOfService")] {
        let status = &says(api, &claim_path(name), "Programmed", reason, &[name])["status"];
        assert!(status["holder"].is_null() && status["address"].is_string(), "{status}");
    }
    assert_eq!(inventory(api, "--node released"), ["10.5.0.2 Held"], "an unreachable node keeps its hold");
    assert!(api.berth("release default/released").run().contains("holder on released"));
    gone(api, &claim_path("released"));
    gone(api, &path("ipallocations", "10.5.0.2"));
    let unknown = api.berth("release default/released").attempt(b"");
    assert!(!unknown.status.success() && String::from_utf8_lossy(&unknown.stderr).contains("has no allocation"));
}

pub fn a_lost_allocation_is_written_again_and_a_stray_one_collected(api: &ControlPlane) {
    api.add_class("lost", "10.6.0.0/28", json!({}));
    let allocation = path("ipallocations", &bound(api, "lost", "lost"));
    let first = api.get(&allocation);
    start_deleting(api, &allocation);
    api.wait("a new record", &allocation, |it| {
        it["spec"] == first["spec"] && it["metadata"]["uid"] != first["metadata"]["uid"]
    });
    // What a controller leaves when it loses the race for a claim, or dies while the claim is deleted.
    for (address, uid) in [("10.6.0.8", first["spec"]["claim"]["uid"].clone()), ("10.6.0.9", "gone".into())] {
        let mut spec = first["spec"].clone();
        (spec["address"], spec["claim"]["uid"]) = (address.into(), uid);
        api.add_object("ipallocations", "IPAllocation", address, &spec);
        gone(api, &path("ipallocations", address));
    }
    assert_eq!(inventory(api, "--pool lost"), ["10.6.0.0 Bound"]);
}

pub fn a_namespace_selector_fails_closed(api: &ControlPlane) {
    api.add_class("picky", "10.7.0.0/28", json!({"namespaceSelector": {"matchLabels": {"tier": "edge"}}}));
    let malformed = json!({"matchExpressions": [{"key": "tier", "operator": "NotIn"}]});
    api.add_class("malformed", "10.7.1.0/28", json!({"namespaceSelector": malformed}));
    for name in ["picky", "malformed"] {
        claim(api, name, json!({"className": name}));
        refused(api, name, "NamespaceNotAllowed", &[name, "default"]);
    }
    api.merge("/api/v1/namespaces/default", &json!({"metadata": {"labels": {"tier": "edge"}}}));
    assert_eq!(address(api, "picky"), "10.7.0.0");
    refused(api, "malformed", "NamespaceNotAllowed", &[]);
}
