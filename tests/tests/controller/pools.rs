//! Pools: reservations, draining, deletion and overlaps.

use berth_tests::cluster::{ControlPlane, claim_path};
use berth_tests::lab::Run;
use serde_json::{Value, json};

use crate::support::*;

pub fn reservations_are_allocations_that_no_claim_gets(api: &ControlPlane) {
    api.add_object("ipclasses", "IPClass", "spared", &json!({"ipFamily": "IPv4", "reservations": {"leading": 1}}));
    let reservations = json!({"trailing": 1, "ranges": ["10.10.0.17-10.10.0.18", "10.10.0.64/26"]});
    pool(api, "spared", json!({"cidr": "10.10.0.0/24", "classNames": ["spared"], "reservations": reservations}));
    assert_eq!(bound(api, "spared", "spared"), "10.10.0.19");
    let reserved = ["0", "17", "18", "64/26", "255"].map(|end| format!("10.10.0.{end} Reserved"));
    assert_eq!(inventory(api, "--pool spared --state reserved"), reserved);
    assert!(api.berth("inventory --address 10.10.0.19").run().contains("default/spared"));
    api.wait("the mirror", &mirror_path("10.10.0.255"), Value::is_object);
    claim(api, "greedy", json!({"className": "spared", "address": "10.10.0.70"}));
    refused(api, "greedy", "AddressTaken", &["a reservation"]);

    api.merge(&path("ippools", "spared"), &json!({"spec": {"reservations": null}}));
    assert_eq!(address(api, "greedy"), "10.10.0.70");
    gone(api, &mirror_path("10.10.0.255"));
}

pub fn a_draining_pool_shows_who_remains_and_a_deleted_one_waits_for_them(api: &ControlPlane) {
    api.add_class("old", "10.11.0.0/28", json!({"reservations": {"leading": 1}}));
    assert_eq!(bound(api, "stayer", "old"), "10.11.0.1");
    let old = path("ippools", "old");
    api.merge(&old, &json!({"spec": {"drain": true}}));
    assert_eq!(
        says(api, &old, "Ready", "Draining", &[])["status"]["remaining"],
        json!(["10.11.0.1 claim default/stayer"])
    );
    claim(api, "comer", json!({"className": "old"}));
    refused(api, "comer", "NoPool", &["old (Draining)"]);
    pool(api, "new", json!({"cidr": "10.11.1.0/28", "classNames": ["old"]}));
    assert_eq!(address(api, "comer"), "10.11.1.1");

    start_deleting(api, &old);
    says(api, &old, "Ready", "Deleting", &["default/stayer"]);
    api.delete(&claim_path("stayer"));
    gone(api, &old);
    assert_eq!(inventory(api, "--pool old"), [""; 0]);
}

pub fn an_overlapping_pool_is_not_used_and_says_why(api: &ControlPlane) {
    api.add_class("first", "10.12.0.0/24", json!({}));
    bound(api, "first", "first");
    let node = |name: &str, block: &str, address: &str| {
        let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
        api.create(
            "/api/v1/nodes",
            &json!({"metadata": {"name": name}, "spec": {"podCIDRs": [block]}, "status": status}),
        );
    };
    node("early", "10.12.1.0/24", "10.12.2.7");
    for (name, cidr, words) in [
        ("a-second", "10.12.0.128/25", "the pool first"),
        ("services", "10.96.5.0/24", "the ServiceCIDR kubernetes"),
        ("block", "10.12.1.0/25", "the block 10.12.1.0/24 of the node early"),
        ("uplink", "10.12.2.0/24", "the address 10.12.2.7 of the node early"),
    ] {
        api.add_class(name, cidr, json!({}));
        says(api, &path("ippools", name), "Ready", "Overlap", &[words]);
        claim(api, name, json!({"className": name}));
        refused(api, name, "NoPool", &["Overlap"]);
    }
    says(api, &path("ippools", "first"), "Ready", "Available", &[]);
    node("later", "10.12.0.0/26", "10.12.3.7");
    says(api, &path("ippools", "first"), "Ready", "Overlap", &["the node later"]);
    assert_eq!(inventory(api, "--address 10.12.0.0/16"), ["10.12.0.17 Bound"]);
}

pub fn a_pool_says_when_it_is_nearly_full_and_when_it_has_room_again(api: &ControlPlane) {
    api.add_class("filling", "10.13.0.0/30", json!({}));
    let pool = path("ippools", "filling");
    (0..3).for_each(|number| _ = bound(api, &format!("filling{number}"), "filling"));
    api.wait("three in use", &pool, |pool| pool["status"]["used"] == "3");
    says(api, &pool, "NearlyFull", "HasRoom", &[]);

    bound(api, "filling3", "filling");
    says(api, &pool, "NearlyFull", "MostlyUsed", &["80%", "add an IPPool for the class filling"]);
    api.wait_warning("an Event", |event| {
        event["reason"] == "MostlyUsed" && event["involvedObject"]["name"] == "filling"
    });
    ["filling2", "filling3"].into_iter().for_each(|name| api.delete(&claim_path(name)));
    says(api, &pool, "NearlyFull", "HasRoom", &[]);
}

pub fn a_count_that_berth_cannot_hold_is_refused(api: &ControlPlane) {
    for end in ["leading", "trailing"] {
        let reservations = json!({end: 5_000_000_000_u64});
        for (kind, collection, spec) in [
            ("IPClass", "ipclasses", json!({"ipFamily": "IPv6", "reservations": reservations})),
            (
                "IPPool",
                "ippools",
                json!({"cidr": "fd00:14::/64", "classNames": ["huge"], "reservations": reservations}),
            ),
        ] {
            let collection = format!("{GROUP}/{collection}");
            api.wait("the kind to be served", &collection, Value::is_object);
            let object =
                json!({"apiVersion": "berth.dev/v1alpha1", "kind": kind, "metadata": {"name": "huge"}, "spec": spec});
            let (code, answer) = api.request("POST", &collection, "json", &object).unwrap();
            assert!(code == 422 && text(&answer["message"]).contains(&format!("reservations.{end}")), "{answer}");
        }
    }
}
