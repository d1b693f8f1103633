//! A made-up cluster: a hundred namespaces, each with ten apps that have fifty pods and one policy.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use berth_tests::{
    cluster::{Rig, pod_on},
    lab::http,
};
use serde_json::{Value, json};

use super::{add_namespace, app, pods, policies};

pub const APPS: u32 = 1000;
pub const REPLICAS: u32 = 50;
const APPS_PER_NAMESPACE: u32 = 10;
/// etcd takes no more writes in one transaction.
const BATCH: usize = 100;

pub fn namespace(number: u32) -> String {
    format!("team-{}", number / APPS_PER_NAMESPACE)
}

pub fn name(number: u32) -> String {
    format!("app-{}", number % APPS_PER_NAMESPACE)
}

/// The next app of the same namespace, which the app's policy admits.
pub fn client_of(number: u32) -> u32 {
    number - number % APPS_PER_NAMESPACE + (number + 1) % APPS_PER_NAMESPACE
}

pub fn pod_name(number: u32, replica: u32) -> String {
    format!("{}-7c65d6cfc9-{replica:05}", name(number))
}

/// The `index`th pair of addresses, as a Pod's status has them.
pub fn addresses(index: u32) -> Value {
    let both: [IpAddr; 2] = [
        Ipv4Addr::from_bits(0x0a80_0000 + index).into(),
        Ipv6Addr::from_bits((0xfd00_0128 << 96) + u128::from(index)).into(),
    ];
    json!({"podIP": both[0], "podIPs": both.map(|ip| json!({"ip": ip}))})
}

/// An app takes calls from one other app and from a monitor, and calls DNS and its own namespace. The first also takes
/// calls from every pod of the cluster.
pub fn policy(number: u32) -> Value {
    let system = |name| json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "team-99"}}, "podSelector": app(name)});
    let mut ingress = vec![
        json!({"from": [{"podSelector": app(&name(client_of(number)))}]}),
        json!({"from": [system("app-0")], "ports": [{"port": 9090}]}),
    ];
    ingress.extend(
        (number == 0).then(|| json!({"from": [{"namespaceSelector": {}}], "ports": [{"port": 53, "protocol": "UDP"}]})),
    );
    let egress =
        json!([{"to": [system("app-1")], "ports": [{"port": 53, "protocol": "UDP"}]}, {"to": [{"podSelector": {}}]}]);
    json!({"metadata": {"name": name(number)}, "spec": {"podSelector": app(&name(number)), "ingress": ingress, "egress": egress}})
}

/// The Pods go straight into etcd, since the API server would take many minutes over them.
pub fn create(rig: &Rig<3>) -> Result<()> {
    (0..APPS).step_by(APPS_PER_NAMESPACE as usize).for_each(|number| add_namespace(rig, &namespace(number)));
    let mut template = template(rig);
    let all: Vec<u32> = (0..APPS * REPLICAS).collect();
    for batch in all.chunks(BATCH) {
        let mut put = |index: &u32| {
            let (number, metadata) = (index / REPLICAS, &mut template["metadata"]);
            let (namespace, own) = (namespace(number), pod_name(number, index % REPLICAS));
            let key = format!("/registry/pods/{namespace}/{own}");
            (metadata["namespace"], metadata["name"]) = (namespace.into(), own.into());
            metadata["uid"] = format!("00000000-0000-4000-8000-{index:012}").into();
            metadata["labels"]["app"] = name(number).into();
            let mut status = addresses(*index);
            ["podIP", "podIPs"].into_iter().for_each(|key| template["status"][key] = status[key].take());
            json!({"request_put": {"key": STANDARD.encode(key), "value": STANDARD.encode(template.to_string())}})
        };
        let body = json!({"success": batch.iter().map(&mut put).collect::<Vec<_>>()}).to_string();
        let (code, answer) = http(&rig.host.netns, 2379, "POST", "/v3/kv/txn", Some(("application/json", &body)))?;
        ensure!(code == 200, "etcd refused the Pods: {answer}");
    }
    rig.wait("the API server to have the Pods", &format!("{}?resourceVersion=0", pods(&namespace(APPS - 1))), |list| {
        list["items"].as_array().is_some_and(|items| items.len() as u32 == APPS_PER_NAMESPACE * REPLICAS)
    });
    (0..APPS).for_each(|number| _ = rig.create(&policies(&namespace(number)), &policy(number)));
    Ok(())
}

/// A running Pod as the API server stores it: about 4 kB of JSON.
fn template(rig: &Rig<3>) -> Value {
    let mut pod = pod_on("template", "elsewhere");
    pod["spec"]["nodeName"] = "elsewhere".into();
    pod["metadata"]["labels"] =
        json!({"app": "app", "pod-template-hash": "7c65d6cfc9", "app.kubernetes.io/version": "1.24.3"});
    let container = &mut pod["spec"]["containers"][0];
    container["ports"] = json!([{"name": "http", "containerPort": 8080}, {"name": "metrics", "containerPort": 9090}]);
    container["env"] =
        (0..12).map(|at| json!({"name": format!("SETTING_{at}"), "value": "a value of some length"})).collect();
    container["resources"] = json!({"requests": {"cpu": "100m", "memory": "128Mi"}});
    let path = rig.create_pod(&pod);
    let kinds = ["PodScheduled", "Initialized", "PodReadyToStartContainers", "ContainersReady", "Ready"];
    let conditions =
        kinds.map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}));
    let mut stored =
        rig.patch(&format!("{path}/status"), &json!({"status": {"phase": "Running", "conditions": conditions}}));
    rig.delete(&format!("{path}?gracePeriodSeconds=0"));
    stored["metadata"]["resourceVersion"].take();
    stored
}
