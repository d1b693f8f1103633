//! Claims that the controller makes. The test stands in for Kubernetes' own controllers, which make the pods.

use berth_tests::cluster::{ControlPlane, claim_path, items, manifest, node_path, pod_path};
use serde_json::{Value, json};

use crate::support::*;

const OVN: &str = "k8s.ovn.org/primary-udn-ipamclaim";

/// Creates a pod from the template of the workload at `path`.
fn pod_of(api: &ControlPlane, path: &str, name: &str) -> String {
    let owner = api.get(path);
    let mut pod = owner["spec"]["template"].clone();
    pod["metadata"]["name"] = name.into();
    pod["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "apps/v1", "kind": owner["kind"], "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
    }]);
    api.create_pod(&pod)
}

fn warned(api: &ControlPlane, name: &str, reason: &str, words: &str) {
    api.wait_warning(&format!("{reason} on {name}"), |event| {
        event["involvedObject"]["name"] == name && event["reason"] == reason && text(&event["message"]).contains(words)
    });
}

pub fn the_examples_give_a_first_address_after_an_event_has_said_what_is_missing(api: &ControlPlane) {
    let apply = |name| api.apply_file(&manifest(&format!("examples/{name}.yaml")));
    apply("fixed-address");
    warned(api, "web", "NoDefaultClass", "IPv4");
    api.wait("the CRD", IPAM, Value::is_object);
    apply("ipam-claim");
    let app = pod_of(api, "/apis/apps/v1/namespaces/default/deployments/app", "app");
    warned(api, "app", "ErrorAllocatingPod", "no default class");
    says(api, &format!("{IPAM}/app"), "IPsAllocated", "NoDefaultClass", &["no default class"]);

    apply("default-class");
    assert!(address(api, "web").starts_with("10.200.0."));
    let ips = says(api, &format!("{IPAM}/app"), "IPsAllocated", "SuccessfulAllocation", &[])["status"]["ips"].clone();
    assert_eq!(ips, json!([format!("{}/24", address(api, "app.ipam-ipv4"))]));
    api.delete(&app);

    apply("statefulset");
    a_slot_keeps_its_claim_until_it_is_scaled_away(api);
    assert_eq!(api.get(&format!("{IPAM}/app"))["status"]["ips"], ips, "it keeps its address with no pod");
    assert!(api.get(&claim_path("app.ipam-ipv4"))["status"]["address"].is_string());
}

fn a_slot_keeps_its_claim_until_it_is_scaled_away(api: &ControlPlane) {
    let set = "/apis/apps/v1/namespaces/default/statefulsets/db";
    let pods = ["db-0", "db-1"].map(|name| pod_of(api, set, name));
    let [kept, dropped] = ["db-0.fixed", "db-1.fixed"].map(|name| address(api, name));
    let uid = api.get(&claim_path("db-0.fixed"))["metadata"]["uid"].clone();
    pods.iter().for_each(|pod| api.delete(pod));
    api.merge(set, &json!({"spec": {"replicas": 1}}));
    gone(api, &path("ipallocations", &dropped));
    let again = pod_of(api, set, "db-0");
    assert_eq!(
        (address(api, "db-0.fixed"), &api.get(&claim_path("db-0.fixed"))["metadata"]["uid"]),
        (kept.clone(), &uid)
    );
    api.delete(set);
    api.delete(&again);
    gone(api, &path("ipallocations", &kept));
}

pub fn a_pod_gets_all_of_its_classes_or_none_and_they_end_with_it(api: &ControlPlane) {
    api.add_class("roomy", "fd00:30::/64", json!({"reclaimPolicy": "Retain"}));
    api.add_class("scarce", "10.30.0.0/32", json!({}));
    bound(api, "squatter", "scarce");
    let both = api.create_pod(&pod("both", "berth.dev/class", "roomy, scarce"));
    warned(api, "both", "ErrorAllocatingPod", "no free IPv4 address");
    let list = api.get(&format!("{GROUP}/ipclaims"));
    let named = |start| items(&list).iter().map(|it| text(&it["metadata"]["name"])).find(|it| it.starts_with(start));
    let [roomy, scarce] = ["both.roomy.", "both.scarce."].map(|start| named(start).unwrap());
    refused(api, roomy, "SiblingRefused", &["scarce"]);
    assert_eq!(inventory(api, "--class roomy"), [""; 0]);

    api.delete(&claim_path("squatter"));
    assert_eq!([address(api, roomy), address(api, scarce)], ["fd00:30::101", "10.30.0.0"]);
    api.delete(&both);
    for address in ["fd00-30-0-0-0-0-0-101", "10.30.0.0"] {
        gone(api, &path("ipallocations", address));
    }

    api.create_pod(&pod("job", "berth.dev/class", "scarce"));
    api.wait("the job's address", &path("ipallocations", "10.30.0.0"), Value::is_object);
    api.merge(&format!("{}/status", pod_path("job")), &json!({"status": {"phase": "Succeeded"}}));
    gone(api, &path("ipallocations", "10.30.0.0"));
}

pub fn an_ipam_claim_takes_its_networks_classes_and_always_gives_its_addresses_up(api: &ControlPlane) {
    let settings = json!({"networks": ["blue"], "reclaimPolicy": "Retain"});
    api.add_class("blue4", "10.31.0.0/32", settings.clone());
    api.add_class("blue6", "fd00:31::/64", settings);
    for class in ["blue4", "blue6"] {
        says(api, &path("ipclasses", class), "Ready", "PoolAvailable", &[]);
    }
    api.wait("the CRD", IPAM, Value::is_object);
    let [vm, second] = ["vm.blue", "second"].map(|name| {
        let spec = json!({"network": "blue", "interface": ""});
        api.create(IPAM, &json!({"apiVersion": "k8s.cni.cncf.io/v1alpha1", "kind": "IPAMClaim", "metadata": {"name": name}, "spec": spec}));
        format!("{IPAM}/{name}")
    });
    api.create_pod(&pod("vm", "v1.multus-cni.io/default-network", r#"[{"ipam-claim-reference": "vm.blue"}]"#));
    let allocated = says(api, &vm, "IPsAllocated", "SuccessfulAllocation", &[]);
    assert_eq!(allocated["status"]["ips"], json!(["10.31.0.0/32", "fd00:31::101/64"]));
    assert!(api.get(&second)["status"].is_null(), "no pod has named it");
    api.create_pod(&pod("second", OVN, "second"));
    assert_eq!(says(api, &second, "IPsAllocated", "SubnetExhausted", &["blue4"])["status"]["ips"], json!([]));

    hold(api, "vm.blue.ipam-ipv4", &node(api, "hypervisor", json!({})));
    api.wait("its owner", &vm, |claim| claim["status"]["ownerPod"]["name"] == "holder");
    start_deleting(api, &vm);
    gone(api, &claim_path("vm.blue.ipam-ipv6"));
    assert!(api.get(&vm).is_object(), "it is still in use");
    api.delete(&node_path("hypervisor"));
    gone(api, &vm);
    assert_eq!(says(api, &second, "IPsAllocated", "SuccessfulAllocation", &[])["status"]["ips"][0], "10.31.0.0/32");
}
