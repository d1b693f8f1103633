//! A Node.

use std::net::IpAddr;

use berth_proto::net::parse_block;
use ipnet::IpNet;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::common::{MetadataExt, ObjectCondition};
use crate::{
    crd::OUT_OF_SERVICE,
    demands::Taint,
    names::{DRAIN_POD_CIDRS, NODE_NETWORK, RETIRED_POD_CIDRS},
    node_network::NodeNetwork,
    quantity::Amounts,
};

#[derive(Clone, Debug, Deserialize)]
pub struct Node {
    #[serde(deserialize_with = "crate::lenient::metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

crate::slim_resource!(Node, k8s_openapi::api::core::v1::Node);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    taints: Vec<NodeTaint>,
    unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<NodeAddress>,
    capacity: Amounts,
    allocatable: Amounts,
    conditions: Vec<ObjectCondition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

/// A taint with all its fields, since a write replaces the whole list. Its time stays text, as it may be out of range.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeTaint {
    pub key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_added: Option<String>,
    /// Fields of a later Kubernetes.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
}

impl NodeTaint {
    /// None unless it keeps pods away.
    pub fn repelling(&self) -> Option<Taint> {
        Taint::repelling(&self.key, &self.value, &self.effect)
    }
}

impl Node {
    pub fn name(&self) -> &str {
        self.metadata.name()
    }

    /// Its podCIDRs, without those that its agent has given up.
    pub fn pod_cidrs(&self) -> Vec<IpNet> {
        let retired = self.retired_pod_cidrs();
        self.spec.pod_cidrs.iter().filter_map(|text| aligned(text)).filter(|it| !retired.contains(it)).collect()
    }

    /// Those of its [`pod_cidrs`](Self::pod_cidrs) that can serve as blocks.
    pub fn blocks(&self) -> Vec<IpNet> {
        self.pod_cidrs().into_iter().filter_map(|net| parse_block(&net.to_string()).ok()).collect()
    }

    pub fn retired_pod_cidrs(&self) -> Vec<IpNet> {
        self.metadata.annotation(RETIRED_POD_CIDRS).unwrap_or_default().split(',').filter_map(aligned).collect()
    }

    pub fn network(&self) -> NodeNetwork {
        NodeNetwork::parse(self.metadata.annotation(NODE_NETWORK).unwrap_or_default())
    }

    /// Whether an operator wants its podCIDRs emptied.
    pub fn drains_pod_cidrs(&self) -> bool {
        self.metadata.annotation(DRAIN_POD_CIDRS) == Some("true")
    }

    /// Its addresses of every type.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.status.addresses.iter().filter_map(|it| it.address.parse().ok())
    }

    /// Where other nodes reach it. A cloud translates external addresses, so they count only if there are no others.
    pub fn peer_addresses(&self) -> Vec<IpAddr> {
        let of_kind = |kind| -> Vec<IpAddr> {
            self.status.addresses.iter().filter(|it| it.kind == kind).filter_map(|it| it.address.parse().ok()).collect()
        };
        Some(of_kind("InternalIP")).filter(|it| !it.is_empty()).unwrap_or_else(|| of_kind("ExternalIP"))
    }

    /// Of `berth.dev/ip`.
    pub fn capacity(&self) -> Option<u64> {
        self.status.capacity.ip()
    }

    /// Of `berth.dev/ip`.
    pub fn allocatable(&self) -> Option<u64> {
        self.status.allocatable.ip()
    }

    pub fn conditions(&self) -> &[ObjectCondition] {
        &self.status.conditions
    }

    /// The condition `berth.dev/KIND`.
    pub fn berths_condition(&self, kind: &str) -> Option<&ObjectCondition> {
        self.conditions().iter().find(|it| it.kind.strip_prefix("berth.dev/") == Some(kind))
    }

    /// Whether nothing says that it is not. A Node has no such condition until its kubelet first reports.
    pub fn is_ready(&self) -> bool {
        self.conditions().iter().all(|it| it.kind != "Ready" || it.status == "True")
    }

    pub fn taints(&self) -> &[NodeTaint] {
        &self.spec.taints
    }

    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable
    }

    pub fn is_out_of_service(&self) -> bool {
        self.taints().iter().any(|taint| taint.key == OUT_OF_SERVICE)
    }
}

/// The API server accepts a CIDR with host bits.
fn aligned(text: &str) -> Option<IpNet> {
    Some(text.trim().parse::<IpNet>().ok()?.trunc())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn blocks_are_aligned_retired_ones_are_left_out_and_taints_stay_whole() {
        let taints = json!([{"key": "k", "effect": "NoExecute", "timeAdded": "9999-12-31T23:59:59Z", "new": 1}]);
        let node = Node::deserialize(json!({
            "metadata": {"annotations": {RETIRED_POD_CIDRS: "fd00::/64"}},
            "spec": {"podCIDRs": ["10.0.0.9/24", "fd00::/64"], "taints": taints},
        }))
        .unwrap();
        assert_eq!(node.blocks(), ["10.0.0.0/24".parse().unwrap()]);
        assert_eq!(json!(node.taints()), taints);
    }
}
