//! From a pod to the names of the claims that it uses. The agent and the controller must agree on these.

use berth_proto::{
    annotations::PodIdentity,
    digest, hex,
    names::{fit, is_name},
    net::Family,
};
use kube::api::ObjectMeta;
use serde_json::Value;

/// On the IPClass whose prefixes become node blocks.
pub const IS_NODE_BLOCK_CLASS: &str = "berth.dev/is-node-block-class";
/// A label on the claim of a node's block, with the Node's UID as its value.
pub const NODE_BLOCK: &str = "berth.dev/node-block";
/// Where the claims of node blocks are. The label means nothing elsewhere.
pub const NODE_BLOCK_NAMESPACE: &str = "kube-system";
/// An operator's annotation on a Node: `true` empties its podCIDRs.
pub const DRAIN_POD_CIDRS: &str = "berth.dev/drain-pod-cidrs";
/// The agent's annotation on its Node: the podCIDRs that it has given up for good, separated by commas.
pub const RETIRED_POD_CIDRS: &str = "berth.dev/retired-pod-cidrs";
/// The extended resource: how many pods a node's blocks can serve.
pub const IP_RESOURCE: &str = "berth.dev/ip";
pub const FULL_TAINT: &str = "berth.dev/full";
pub const AGENT_DOWN_TAINT: &str = "berth.dev/agent-down";
/// The controller's taints, which come and go.
pub const TAINTS: [&str; 2] = [FULL_TAINT, AGENT_DOWN_TAINT];
/// The agent's annotation on its Node: a [`NodeNetwork`](crate::node_network::NodeNetwork).
pub const NODE_NETWORK: &str = "berth.dev/node-network";
/// A condition of a Pod. While it is True, its message lists the pod's addresses, for other nodes' network policies.
pub const ADDRESSES_CONDITION: &str = "berth.dev/Addresses";
/// On an IPAllocation: what becomes of it when its claim goes.
pub const RECLAIM_POLICY: &str = "berth.dev/reclaim-policy";
/// A label on a claim that the controller generated, with the kind of its owner as the value.
pub const GENERATED_FOR: &str = "berth.dev/made-for";
/// An annotation on the claim behind an EgressPolicy's address, with the policy's name as its value.
pub const EGRESS_POLICY: &str = "berth.dev/egress-policy";
/// Starts the name of each such claim. They are in [`NAMESPACE`].
pub const EGRESS_CLAIM_PREFIX: &str = "egress.";
/// Stands for the container in the hold of a gateway. No runtime gives out such an ID.
pub const GATEWAY: &str = "(egress gateway)";
/// An annotation on a Namespace. The [`ADDRESS_POLICY`] copies it to the `berth.dev/class` of each new pod that has none.
pub const NAMESPACE_CLASS: &str = "berth.dev/default-class";
/// The label that names each of berth's workloads.
pub const APP: &str = "app.kubernetes.io/name";
pub const RESERVE_FIRST: &str = "berth.dev/reserve-first";
/// On a gated pod: why it waits. It also keeps the Event from being raised twice.
pub const WAITING_FOR: &str = "berth.dev/waiting-for";
/// Kubernetes leaves alone an IPAddress that another manager has labelled.
pub const MIRROR_LABEL: [&str; 2] = ["ipaddress.kubernetes.io/managed-by", "berth.dev"];
/// The controller's Deployment, account and Lease, and the author of its writes.
pub const CONTROLLER: &str = "berth-controller";
/// The admission policy, and its binding, that make pods request an address.
pub const ADDRESS_POLICY: &str = "berth-address-request";
/// The agents' DaemonSet, their account and its ClusterRoleBinding.
pub const AGENT: &str = "berth";
/// Where the ConfigMap is, and where berth's pods run unless the chart puts them elsewhere.
pub const NAMESPACE: &str = "kube-system";
/// The ConfigMap there that holds the masquerade config.
pub const CONFIG: &str = "ip-masq-agent";
/// A mirror pod names in this annotation the UID that the runtime knows it by.
pub const MIRROR: &str = "kubernetes.io/config.mirror";

/// A StatefulSet's pods keep this label when they are orphaned.
const SLOT_LABEL: &str = "statefulset.kubernetes.io/pod-name";

pub fn pod_identity(pod: &ObjectMeta) -> PodIdentity {
    let name = pod.name.clone().unwrap_or_default();
    let uid = pod.annotations.as_ref().and_then(|all| all.get(MIRROR)).or(pod.uid.as_ref());
    let is_owned = pod.owner_references.iter().flatten().any(|owner| owner.kind == "StatefulSet");
    let is_slot = is_owned || pod.labels.as_ref().and_then(|all| all.get(SLOT_LABEL)) == Some(&name);
    PodIdentity { name, uid: uid.cloned().unwrap_or_default(), is_slot }
}

/// The IPClaim that holds an IPAMClaim's address of one family.
pub fn backing_claim(ipam_claim: &str, family: Family) -> String {
    fit(format!("{ipam_claim}.ipam-{}", family.pick("ipv4", "ipv6")))
}

/// The claim for one of a Node's blocks. A Node that registers again gets other names.
pub fn block_claim(node_name: &str, node_uid: &str, family: Family, slot: u32) -> String {
    let mark = hex(&digest::<4>(&[node_uid.as_bytes(), &slot.to_be_bytes()]));
    fit(format!("{node_name}.{}.{mark}", family.pick("ipv4", "ipv6")))
}

/// The namespace of berth's pods, by the ClusterRoleBinding [`AGENT`]. A tenant can forge a pod's labels, but not that.
pub fn agent_namespace(binding: &Value) -> Option<&str> {
    let is_account = |subject: &&Value| subject["kind"] == "ServiceAccount" && subject["name"] == AGENT;
    binding["subjects"].as_array()?.iter().find(is_account)?["namespace"].as_str().filter(|it| is_name(it))
}

/// Reads a flag that names a namespace.
pub fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let is_label = is_name(text) && text.len() <= 63 && !text.contains('.');
    is_label.then(|| text.into()).ok_or("a namespace's name has at most 63 lowercase letters, digits and hyphens")
}

/// Whether a pod in this phase will never run again.
pub fn has_ended(phase: &str) -> bool {
    matches!(phase, "Succeeded" | "Failed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_stay_valid_and_distinct() {
        let [v4, v6] = Family::BOTH.map(|family| backing_claim(&format!("{}a", "a.".repeat(126)), family));
        assert!(is_name(&v4) && is_name(&v6) && v4 != v6);
    }
}
