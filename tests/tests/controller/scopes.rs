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
