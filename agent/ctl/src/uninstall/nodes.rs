//! What an uninstall does to each node: the Job that cleans it, and berth's marks on its Node.

use berth_api::{
    names::{DRAIN_POD_CIDRS, IP_RESOURCE, NODE_NETWORK, RETIRED_POD_CIDRS},
    objects::Node,
};
use berth_proto::{
    condition::{ALLOCATED, EGRESS_POLICY, PEERS_REACHABLE, PROGRAMMED, TUNNEL_FALLBACK},
    digest, hex,
};
use serde_json::{Value, json};

use crate::rest::{items, name, text};

/// No node has this label, so a DaemonSet that selects it runs no agent, and stays as the record of their settings.
/// As a Node's annotation, it names the DaemonSet whose pod was there.
pub const PARKED: &str = "berth.dev/uninstalling";
pub const CLEANUP: &str = "berth-cleanup";
/// The agent's flags that `berth cleanup` shares.
const LOCATIONS: [&str; 5] = ["--socket", "--state-dir", "--bpffs", "--cni-bin-dir", "--cni-conf-dir"];

pub fn is_reachable(node: &Node) -> bool {
    // A node that has lost its network plugin is not Ready, but its kubelet still runs pods on the host's network.
    node.conditions().iter().any(|it| it.kind == "Ready" && it.status != "Unknown")
}

/// Whether an agent has reported on it.
pub fn is_marked(node: &Node) -> bool {
    node.conditions().iter().any(|it| it.kind.starts_with("berth.dev/"))
}

/// Removes the resource from a Node. Zero would not do: a kubelet that restarts would fail the pods that request it.
pub fn without_capacity() -> Value {
    json!({"status": {"capacity": {IP_RESOURCE: null}, "allocatable": {IP_RESOURCE: null}}})
}

/// For a node that leaves while berth stays. The annotations about its podCIDRs stay too, since pools may reuse those.
pub fn without_reports() -> Value {
    let conditions = [ALLOCATED, PROGRAMMED, PEERS_REACHABLE, TUNNEL_FALLBACK, EGRESS_POLICY]
        .map(|it| json!({"type": format!("berth.dev/{it}"), "$patch": "delete"}));
    let mut patch = without_capacity();
    patch["status"]["conditions"] = json!(conditions);
    patch["metadata"] = json!({"annotations": {PARKED: null, NODE_NETWORK: null}});
    patch
}

pub fn without_marks() -> Value {
    let mut patch = without_reports();
    for annotation in [RETIRED_POD_CIDRS, DRAIN_POD_CIDRS] {
        patch["metadata"]["annotations"][annotation] = Value::Null;
    }
    patch
}

/// Runs `berth cleanup` on a node with the agents' own image, mounts and rights there, and with no token.
pub fn cleanup_job(agents: &Value, node: &str) -> Value {
    let template = &agents["spec"]["template"]["spec"];
    let agent = &template["containers"][0];
    let mut container = json!({"name": "cleanup", "command": ["berth", "cleanup", "--yes"], "args": locations(agent)});
    for field in ["image", "imagePullPolicy", "env", "resources", "securityContext", "volumeMounts"] {
        container[field] = agent[field].clone();
    }
    let mut pod = json!({
        "nodeName": node, "hostNetwork": true, "automountServiceAccountToken": false, "restartPolicy": "Never",
        "tolerations": [{"operator": "Exists"}], "containers": [container],
    });
    for field in ["imagePullSecrets", "priorityClassName", "volumes"] {
        pod[field] = template[field].clone();
    }
    // A node's name may be too long for a Job's.
    let name = format!("{CLEANUP}-{}", hex(&digest::<6>(&[node.as_bytes()])));
    let labels = json!({"app.kubernetes.io/name": CLEANUP});
    json!({
        "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels},
        "spec": {"backoffLimit": 2, "template": {"metadata": {"labels": labels}, "spec": pod}},
    })
}

fn locations(agent: &Value) -> Vec<&str> {
    let words: Vec<&str> = items(&agent["command"]).iter().chain(items(&agent["args"])).map(text).collect();
    let is_kept = |at: &usize| {
        LOCATIONS.contains(&words[*at].split('=').next().unwrap_or_default())
            || at.checked_sub(1).is_some_and(|before| LOCATIONS.contains(&words[before]))
    };
    (0..words.len()).filter(is_kept).map(|at| words[at]).collect()
}

pub fn job_node(job: &Value) -> &str {
    text(&job["spec"]["template"]["spec"]["nodeName"])
}

pub fn job_is(job: &Value, state: &str) -> bool {
    items(&job["status"]["conditions"]).iter().any(|it| it["type"] == state && it["status"] == "True")
}

pub fn job_is_over(job: &Value) -> bool {
    job_is(job, "Complete") || job_is(job, "Failed")
}

pub fn job_trouble(job: &Value) -> String {
    format!("{} (see `kubectl -n {} logs job/{}`)", job_node(job), text(&job["metadata"]["namespace"]), name(job))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_gets_the_agents_locations_and_no_other_flag() {
        let args = ["--tunnel", "always", "--state-dir", "/state", "--cni-bin-dir=/bin", "--mtu=1400"];
        assert_eq!(locations(&json!({"command": ["berth", "agent"], "args": args})), args[2..5]);
    }
}
