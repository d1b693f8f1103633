//! Which pods `deploy/scheduling.yaml` makes ask for an address.

use berth_tests::cluster::{Api, pod_on};
use berth_tests::lab::wait_for;
use serde_json::{Value, json};

const MULTUS: &str = "v1.multus-cni.io/default-network";

pub fn pods_that_use_a_block_ask_for_one_address_and_no_others_do(admin: &Api) {
    let admit = |annotations: Value, spec: Value| {
        let mut pod = pod_on("asking", "own");
        pod["metadata"]["annotations"] = annotations;
        spec.as_object().into_iter().flatten().for_each(|(field, value)| pod["spec"][field] = value.clone());
        admin.create("/api/v1/namespaces/default/pods?dryRun=All", &pod)["spec"].take()
    };
    let annotated = |key: &str, text: &str| asked(&admit(json!({key: text}), Value::Null));
    let with = |spec: Value| asked(&admit(Value::Null, spec));
    wait_for("the policy to be in force", || with(Value::Null) == 1);

    assert_eq!(with(json!({"nodeName": "own"})), 1);
    assert_eq!(with(json!({"hostNetwork": false, "os": {"name": "linux"}})), 1);
    assert_eq!(with(json!({"hostNetwork": true})), 0);
    assert_eq!(with(json!({"os": {"name": "windows"}})), 0);
    assert_eq!(with(json!({"nodeSelector": {"kubernetes.io/os": "windows"}})), 0);
    assert_eq!(asked(&admit(json!({"kubernetes.io/config.mirror": "1"}), json!({"nodeName": "own"}))), 0);
    for (key, text, count) in [
        ("berth.dev/claim", "db", 0),
        ("berth.dev/claim", " , ", 1),
        ("berth.dev/class", "fixed,fixed6", 0),
        ("berth.dev/class", "", 1),
        ("berth.dev/ips", "10.128.1.5", 1),
        ("k8s.ovn.org/primary-udn-ipamclaim", "vm.net", 0),
        (MULTUS, r#"[{"name": "net", "ipam-claim-reference": "vm.net"}]"#, 0),
        (MULTUS, r#"{"name": "net", "ipam-claim-reference": ""}"#, 1),
        (MULTUS, "kube-system/net", 1),
    ] {
        assert_eq!(annotated(key, text), count, "{key}: {text}");
    }

    let container = |name: &str, limits: Value| json!({"name": name, "image": "any", "resources": {"limits": limits}});
    let (plain, asking) = (container("plain", json!({"cpu": "1"})), container("asking", json!({"berth.dev/ip": "1"})));
    assert_eq!(with(json!({"containers": [plain, asking]})), 1);
    assert_eq!(with(json!({"containers": [plain], "initContainers": [asking]})), 1);
    assert_eq!(with(json!({"resources": {"limits": {"memory": "1Gi"}}})), 1);
    let spec = admit(Value::Null, json!({"containers": [plain, container("second", Value::Null)]}));
    let both = json!({"cpu": "1", "berth.dev/ip": "1"});
    assert_eq!(spec["containers"][0]["resources"], json!({"requests": both, "limits": both}));
    assert_eq!((asked(&spec), &spec["containers"][1]["name"]), (1, &json!("second")));
}

/// How many containers ask for one address.
fn asked(spec: &Value) -> usize {
    let containers = ["containers", "initContainers"].into_iter().filter_map(|kind| spec[kind].as_array()).flatten();
    containers.filter(|container| container["resources"]["requests"]["berth.dev/ip"] == "1").count()
}

pub fn a_namespaces_default_class_goes_to_the_pods_that_ask_for_nothing_else(admin: &Api) {
    let metadata = json!({"name": "classy", "annotations": {"berth.dev/default-class": "fixed,fixed6"}});
    admin.create("/api/v1/namespaces", &json!({"metadata": metadata}));
    admin.create("/api/v1/namespaces/classy/serviceaccounts", &json!({"metadata": {"name": "default"}}));
    let admit = |annotations: Value, is_on_the_host: bool| {
        let mut pod = pod_on("asking", "own");
        (pod["metadata"]["annotations"], pod["spec"]["hostNetwork"]) = (annotations, is_on_the_host.into());
        let pod = admin.create("/api/v1/namespaces/classy/pods?dryRun=All", &pod);
        (pod["metadata"]["annotations"]["berth.dev/class"].clone(), asked(&pod["spec"]))
    };
    wait_for("the policy to be in force", || admit(Value::Null, false) == (json!("fixed,fixed6"), 0));
    assert_eq!(admit(json!({"a": "b"}), false), (json!("fixed,fixed6"), 0));
    assert_eq!(admit(json!({"berth.dev/class": "own"}), false), (json!("own"), 0));
    assert_eq!(admit(json!({"berth.dev/class": ""}), false), (json!(""), 1));
    assert_eq!(admit(json!({"berth.dev/claim": "db"}), false), (Value::Null, 0));
    assert_eq!(admit(json!({"berth.dev/ips": "10.128.1.5"}), false), (Value::Null, 1));
    assert_eq!(admit(Value::Null, true), (Value::Null, 0));
}
