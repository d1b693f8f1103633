//! IPClaim: the identity of a lasting address.

use berth_ipam::scope::Scope;
use berth_proto::{
    attachment::Key,
    condition::{Conditions, PROGRAMMED, State},
    reason::Reason,
};
use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{self, Address, IpFamily, ReclaimPolicy, immutable, rule};
use crate::names::{EGRESS_CLAIM_PREFIX, EGRESS_POLICY, GATEWAY, NAMESPACE, NODE_BLOCK, NODE_BLOCK_NAMESPACE};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "IPClaim", namespaced, status = "IPClaimStatus")]
#[kube(category = "berth", derive = "PartialEq", doc = "A request for an address or prefix that outlives pods.")]
#[kube(selectable = ".status.shared", selectable = ".status.holder.nodeName")]
#[kube(
    printcolumn = r#"{"name": "Class", "type": "string", "jsonPath": ".status.className"}"#,
    printcolumn = r#"{"name": "Address", "type": "string", "jsonPath": ".status.address"}"#,
    printcolumn = r#"{"name": "Allocated", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Allocated')].status"}"#,
    printcolumn = r#"{"name": "Programmed", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Programmed')].status"}"#,
    printcolumn = r#"{"name": "Pod", "type": "string", "jsonPath": ".status.holder.podName"}"#,
    printcolumn = r#"{"name": "Node", "type": "string", "jsonPath": ".status.holder.nodeName"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    rule("has(self.className) || has(self.ipFamily)", "name a className or an ipFamily"),
    immutable("className"), immutable("ipFamily"), immutable("address"), immutable("scope"),
]))]
pub struct IPClaimSpec {
    /// The IPClass that the address comes from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub class_name: Option<String>,
    /// IPv4 or IPv6. If className is not set, the claim uses the default class of this family.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip_family: Option<IpFamily>,
    /// A particular address, or prefix, to ask for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
    /// Values for the scope keys that the class and its pools need, such as `example.com/rack: a`.
    /// If a key is omitted, berth copies it from the labels of the pod's node.
    #[serde(default)]
    #[schemars(schema_with = "values::scope")]
    pub scope: Scope,
    /// What happens to the address when this claim is deleted. Overrides the class's reclaimPolicy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reclaim_policy: Option<ReclaimPolicy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    rule("!has(oldSelf.address) || (has(self.address) && self.address == oldSelf.address)", "address is immutable"),
    rule("!has(self.holder) || has(self.address)", "only a bound claim can have a holder"),
]))]
pub struct IPClaimStatus {
    /// The address or prefix, once the claim is bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
    /// The name of the IPAllocation that reserves the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool_prefix_length: Option<u8>,
    /// The claim's scope, including the scope keys that berth copied from a node's labels.
    #[serde(default, skip_serializing_if = "Scope::is_empty")]
    pub scope: Scope,
    /// The labels that a node must have to hold this claim.
    #[serde(default, skip_serializing_if = "Scope::is_empty")]
    pub node_selector: Scope,
    /// Whether a claim in another scope may have the same address. Only one such claim can be held at a time.
    #[serde(default)]
    pub shared: bool,
    /// Copied from the class. If false, the pod's outbound traffic keeps this address as its source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub masquerade: Option<bool>,
    /// Copied from the class. If true, the holder's node answers ARP and NDP for the address on its uplink.
    #[serde(default)]
    pub announce: bool,
    /// The one node, and pod, that may use the address now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    #[serde(default)]
    #[schemars(schema_with = "values::conditions")]
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub node_name: String,
    #[serde(rename = "nodeUID")]
    pub node_uid: String,
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub ifname: String,
    pub pod_name: String,
    #[serde(rename = "podUID")]
    pub pod_uid: String,
}

impl IPClaim {
    /// None until it is bound.
    pub fn address(&self) -> Option<Address> {
        self.status.as_ref()?.address
    }

    pub fn holder(&self) -> Option<&Holder> {
        self.status.as_ref()?.holder.as_ref()
    }

    /// The UID of the Node whose block this is. None for any other claim.
    ///
    /// The label says so. A block that a node holds stays one even if someone removes the label.
    pub fn block_of(&self) -> Option<&str> {
        self.metadata.namespace.as_deref().filter(|namespace| *namespace == NODE_BLOCK_NAMESPACE)?;
        let held = self.holder().filter(|holder| holder.is_node()).map(|holder| &holder.node_uid);
        held.or_else(|| self.metadata.labels.as_ref()?.get(NODE_BLOCK)).map(String::as_str)
    }

    pub fn is_block(&self) -> bool {
        self.block_of().is_some()
    }

    /// The name of the EgressPolicy whose address this is. None for any other claim.
    pub fn egress_policy(&self) -> Option<&str> {
        self.metadata.namespace.as_deref().filter(|namespace| *namespace == NAMESPACE)?;
        self.metadata.name.as_deref().filter(|name| name.starts_with(EGRESS_CLAIM_PREFIX) && !self.is_block())?;
        self.metadata.annotations.as_ref()?.get(EGRESS_POLICY).map(String::as_str)
    }

    /// Whether this is a block that a Node of this name holds or has asked for.
    pub fn is_block_of(&self, node_name: &str) -> bool {
        let is_held = self.holder().is_some_and(|holder| holder.is_node() && holder.node_name == node_name);
        let mut owners = self.metadata.owner_references.iter().flatten();
        self.is_block() && (is_held || owners.any(|owner| owner.kind == "Node" && owner.name == node_name))
    }
}

/// What carries a claim's address on the holder's node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeldBy {
    /// One attachment of a pod.
    Pod(Key),
    /// The node itself, as one of its blocks.
    NodeBlock,
}

impl Holder {
    pub fn node_block(node_name: &str, node_uid: &str) -> Self {
        Self { node_name: node_name.into(), node_uid: node_uid.into(), ..Self::default() }
    }

    pub fn gateway(node_name: &str, node_uid: &str) -> Self {
        Self { container_id: GATEWAY.into(), ..Self::node_block(node_name, node_uid) }
    }

    pub fn is_gateway(&self) -> bool {
        self.container_id == GATEWAY
    }

    pub fn held_by(&self) -> HeldBy {
        match self.is_node() {
            true => HeldBy::NodeBlock,
            false => HeldBy::Pod(Key { container_id: self.container_id.clone(), ifname: self.ifname.clone() }),
        }
    }

    /// Whether it is [`HeldBy::NodeBlock`], which the API stores as a holder without a container.
    pub fn is_node(&self) -> bool {
        self.container_id.is_empty()
    }
}

impl IPClaimStatus {
    pub fn masquerades(&self) -> bool {
        self.masquerade != Some(false)
    }

    /// Ends the hold, and says why in `Programmed`.
    pub fn clear_holder(&mut self, reason: Reason, message: impl Into<String>, now: Timestamp) {
        self.holder = None;
        self.conditions.set(PROGRAMMED, &State::no(reason, message), now);
    }
}
