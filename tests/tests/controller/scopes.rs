//! Carved pools, and addresses that are unique only within a scope.

use berth_tests::cluster::{ControlPlane, claim_path, items, manifest};
use berth_tests::lab::Run;
use serde_json::json;

use crate::support::*;

const RACK: &str = "example.com/rack";

pub fn each_rack_gets_a_pool_of_its_own_on_demand(api: &ControlPlane) {
    api.apply_file(&manifest("examples/racks.yaml"));
    says(api, &path("ipclasses", "rack-local"), "Ready", "CarvedOnDemand", &[]);
    claim(api, "rackless", json!({"className": "rack-local"}));
    refused(api, "rackless", "MissingRole", &[RACK]);
    for (name, rack, expected) in [("a1", "a", "10.201.0.17"), ("b1", "b", "10.201.1.17"), ("a2", "a", "10.201.0.18")] {
        claim(api, name, json!({"className": "rack-local", "scope": {RACK: rack}}));
        assert_eq!(address(api, name), expected);
    }

    node(api, "in-rack-b", json!({RACK: "b"}));
    let mut racked = pod("racked", "berth.dev/class", "rack-local");
    racked["spec"]["nodeName"] = "in-rack-b".into();
    let racked = api.create_pod(&racked);
    let made = api.wait("the pod's claim", &format!("{GROUP}/ipclaims?labelSelector=berth.dev/made-for=Pod"), |list| {
        items(list).iter().any(|claim| claim["status"]["address"] == "10.201.1.18")
    });
    assert!(items(&made).iter().any(|claim| claim["status"]["nodeSelector"] == json!({RACK: "b"})));
    assert_eq!(inventory(api, "--pool racks"), ["10.201.0.0/24 Carved", "10.201.1.0/24 Carved"]);
    assert_eq!(inventory(api, &format!("--scope {RACK}=a --state reserved")).len(), 3);

    start_deleting(api, &path("ippools", "racks"));
    api.delete(&racked);
    for name in ["a1", "a2", "b1"] {
        api.delete(&claim_path(name));
    }
    gone(api, &path("ippools", "racks"));
    assert!(api.berth("inventory --address 10.201.0.0/16").run().contains("No allocations"));
}

pub fn cycles_of_parents_are_refused(api: &ControlPlane) {
    for (name, parent) in [("hen", "egg"), ("egg", "hen")] {
        api.add_object("ipclasses", "IPClass", name, &json!({"ipFamily": "IPv4", "parentClassName": parent}));
    }
    says(api, &path("ipclasses", "egg"), "Ready", "ParentCycle", &["egg -> hen -> egg"]);
    claim(api, "hen", json!({"className": "hen"}));
    refused(api, "hen", "ParentCycle", &[]);
}

pub fn scopes_may_hold_the_same_address_and_the_class_shows_the_fullest(api: &ControlPlane) {
    api.add_class("tenant", "10.20.0.0/30", json!({"uniqueWithin": ["network"]}));
    for (name, network, expected) in
        [("red1", "red", "10.20.0.0"), ("blue1", "blue", "10.20.0.0"), ("blue2", "blue", "10.20.0.1")]
    {
        claim(api, name, json!({"className": "tenant", "scope": {"network": network}}));
        assert_eq!(address(api, name), expected);
        assert_eq!(api.get(&claim_path(name))["status"]["shared"], true);
    }
    claim(api, "nowhere", json!({"className": "tenant"}));
    refused(api, "nowhere", "MissingRole", &["network"]);
    api.wait("the fullest scope", &path("ipclasses", "tenant"), |class| {
        json!(["fullestScope", "used", "capacity"].map(|key| &class["status"][key]))
            == json!([{"network": "blue"}, "2", "4"])
    });
}

/// A class that is carved from `parent`, with one pool for each value of `role`.
fn carved_class(api: &ControlPlane, name: &str, parent: &str, role: &str, length: Option<u8>) {
    let spec = json!({"ipFamily": "IPv4", "parentClassName": parent, "poolPer": [role], "prefixLength": length});
    api.add_object("ipclasses", "IPClass", name, &spec);
}

fn scoped_address(api: &ControlPlane, name: &str, class: &str, scope: serde_json::Value) -> String {
    claim(api, name, json!({"className": class, "scope": scope}));
    address(api, name)
}

pub fn pools_are_carved_from_carved_pools(api: &ControlPlane) {
    api.add_class("sites", "10.21.0.0/26", json!({"prefixLength": 28}));
    carved_class(api, "aisles", "sites", "site", Some(30));
    carved_class(api, "in-aisle", "aisles", "aisle", None);
    for (index, (site, aisle, expected)) in
        [("x", "1", "10.21.0.0"), ("x", "2", "10.21.0.4"), ("y", "1", "10.21.0.16"), ("x", "1", "10.21.0.1")]
            .into_iter()
            .enumerate()
    {
        let scope = json!({"site": site, "aisle": aisle});
        assert_eq!(scoped_address(api, &format!("in-aisle{index}"), "in-aisle", scope), expected);
    }
    claim(api, "siteless", json!({"className": "in-aisle", "scope": {"aisle": "1"}}));
    refused(api, "siteless", "MissingRole", &["site"]);
}

pub fn each_scope_of_uniqueness_carves_the_same_range_for_itself(api: &ControlPlane) {
    api.add_class("realms", "10.22.0.0/28", json!({"prefixLength": 30, "uniqueWithin": ["realm"]}));
    carved_class(api, "in-realm", "realms", "floor", None);
    for (index, (realm, floor, expected)) in
        [("red", "1", "10.22.0.0"), ("blue", "1", "10.22.0.0"), ("red", "2", "10.22.0.4"), ("red", "1", "10.22.0.1")]
            .into_iter()
            .enumerate()
    {
        let scope = json!({"realm": realm, "floor": floor});
        assert_eq!(scoped_address(api, &format!("in-realm{index}"), "in-realm", scope), expected);
    }
}
