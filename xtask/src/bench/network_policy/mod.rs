//! What network policy costs, on lab nodes with a real API server.

mod crowd;
mod scale;
mod traffic;

use anyhow::Result;
use berth_tests::{
    cluster::{Member, Rig, pod_on},
    lab::{Call, Pod},
};
use serde_json::{Value, json};

use crate::{shell::is_rerun, suites};

pub fn run() -> Result<()> {
    if !is_rerun() {
        return suites::rerun_with_cluster();
    }
    // The last node is the baseline, which has no policy rules.
    let rig = Rig::start().with_agents(["many", "one", "off"], |api, object, launch| {
        object.create(api);
        launch.args((object.name == "off").then_some("--network-policy=off")).start()
    });
    let mut rows = traffic::measure(&rig)?;
    rows.extend(scale::measure(&rig)?);
    println!("| Measure | Result | Target |\n|---|---|---|");
    for Row { what, result, target } in rows {
        let target = target.map(|(text, is_met)| format!("{text}{}", if is_met { "" } else { ": **missed**" }));
        println!("| {what} | {result} | {} |", target.unwrap_or_default());
    }
    Ok(())
}

struct Row {
    what: &'static str,
    result: String,
    /// With whether it is met.
    target: Option<(&'static str, bool)>,
}

fn policies(namespace: &str) -> String {
    format!("/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")
}

fn pods(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

fn add_namespace(rig: &Rig<3>, name: &str) {
    rig.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    rig.create(&format!("/api/v1/namespaces/{name}/serviceaccounts"), &json!({"metadata": {"name": "default"}}));
}

/// Creates a Pod with the label `app`, and prepares its ADD.
fn prepare(rig: &Rig<3>, member: &Member, namespace: &str, label: &str) -> (Pod, Call) {
    let pod = Pod::new();
    let mut object = pod_on(&pod.name, &member.object.name);
    object["spec"]["nodeName"] = member.object.name.as_str().into();
    object["metadata"]["labels"] = json!({"app": label});
    let uid = rig.create(&pods(namespace), &object)["metadata"]["uid"].take();
    let arguments = format!(
        "K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={};K8S_POD_UID={}",
        pod.name,
        uid.as_str().unwrap_or_default()
    );
    let call = member.node.cni("ADD", &pod).env("CNI_ARGS", &arguments).annotation("a", "b");
    (pod, call)
}

fn start((pod, call): (Pod, Call)) -> Pod {
    Pod { result: call.run_until_decided().ok(), ..pod }
}

fn wait_policies(member: &Member, count: usize) {
    member.agent().wait_status("the policies", |it| {
        it["networkPolicy"]["policies"] == count && it.condition("NetworkPolicy").0 == "True"
    });
}
