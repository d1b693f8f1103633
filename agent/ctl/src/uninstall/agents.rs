//! Where the agents run, ran or would run.

use berth_api::{
    demands::Demands,
    names::{AGENT, APP, FULL_TAINT},
    objects::{MetadataExt, Node, NodeTaint},
};
use serde_json::Value;

use super::nodes::{self, PARKED};
use crate::rest::{name, text};

/// The names of the agents' DaemonSets. The first has the mounts that a cleanup after either needs.
pub const AGENTS: [&str; 2] = [AGENT, "berth-masquerade"];

pub struct Agents {
    /// The DaemonSets that exist.
    pub sets: Vec<Value>,
    /// Their pods that have not ended.
    pub pods: Vec<Value>,
}

impl Agents {
    pub fn pod_on(&self, node: &Node) -> Option<&Value> {
        self.pods.iter().find(|pod| pod["spec"]["nodeName"] == node.name())
    }

    /// The DaemonSet whose agent runs on the node, or once did.
    pub fn of(&self, node: &Node) -> Option<&Value> {
        let has_pod = |set| self.pods.iter().any(|pod| set_of(pod) == set && pod["spec"]["nodeName"] == node.name());
        // An agent that only masquerades leaves no marks.
        let has_run = |set| if name(set) == AGENTS[0] { nodes::is_marked(node) } else { is_scheduled(set, node) };
        let is_noted = |set| node.metadata.annotation(PARKED) == Some(name(set));
        self.sets.iter().find(|&set| has_run(set) || is_noted(set) || has_pod(name(set)))
    }
}

pub fn set_of(pod: &Value) -> &str {
    text(&pod["metadata"]["labels"][APP])
}

/// Whether the DaemonSet wants a pod on the node. Taints that come and go do not keep it off.
pub fn is_scheduled(set: &Value, node: &Node) -> bool {
    let mut demands = Demands::read(&set["spec"]["template"]["spec"]);
    demands.node_selector.remove(PARKED);
    let labels = node.metadata.labels.clone().unwrap_or_default();
    let mut taints = node.taints().iter().filter(|taint| taint.key != FULL_TAINT).filter_map(NodeTaint::repelling);
    demands.selects(node.name(), &labels) && taints.all(|taint| taint.is_passing() || demands.tolerates(&taint))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_lasting_taint_that_is_not_tolerated_keeps_an_agent_off() {
        let pod = json!({"nodeSelector": {PARKED: "true"}, "tolerations": [{"key": "known", "operator": "Exists"}]});
        let set = json!({"spec": {"template": {"spec": pod}}});
        for (key, expected) in
            [("known", true), (FULL_TAINT, true), ("node.kubernetes.io/unschedulable", true), ("other", false)]
        {
            let node = json!({"metadata": {}, "spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
            let node = serde_json::from_value(node).unwrap();
            assert_eq!(is_scheduled(&set, &node), expected, "{key}");
        }
    }
}
