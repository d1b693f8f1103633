//! IPClass: a kind of address, which workloads name.

use std::collections::BTreeSet;

use berth_ipam::scope::{self, Scope};
use berth_proto::condition::Conditions;
use kube::{
    CustomResource,
    core::{Expression, SelectorExt},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{self, IpFamily, ReclaimPolicy, Reservations, immutable, rule};
use crate::names::IS_NODE_BLOCK_CLASS;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "IPClass", plural = "ipclasses", status = "IPClassStatus")]
#[kube(category = "berth", derive = "PartialEq", doc = "A kind of address that workloads can ask for.")]
#[kube(
    printcolumn = r#"{"name": "Family", "type": "string", "jsonPath": ".spec.ipFamily"}"#,
    printcolumn = r#"{"name": "Reclaim", "type": "string", "jsonPath": ".spec.reclaimPolicy"}"#,
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#,
    printcolumn = r#"{"name": "Pools", "type": "integer", "jsonPath": ".status.pools"}"#,
    printcolumn = r#"{"name": "Used", "type": "string", "jsonPath": ".status.used"}"#,
    printcolumn = r#"{"name": "Capacity", "type": "string", "jsonPath": ".status.capacity"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    rule("self.ipFamily == 'IPv6' || self.?prefixLength.orValue(32) <= 32", "an IPv4 prefixLength is at most 32"),
    rule("size(self.poolPer) == 0 || has(self.parentClassName)", "poolPer needs a parentClassName to carve from"),
    immutable("ipFamily"), immutable("prefixLength"), immutable("parentClassName"), immutable("poolPer"),
    immutable("uniqueWithin"),
]))]
pub struct IPClassSpec {
    pub ip_family: IpFamily,
    /// Each claim gets a prefix of this length. If not set, each claim gets a single address.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 128))]
    pub prefix_length: Option<u8>,
    /// What happens to an address when its claim is deleted.
    /// Delete frees it. Retain keeps it for a later claim of the same namespace, name and class.
    #[serde(default)]
    pub reclaim_policy: ReclaimPolicy,
    /// How long a retained address is kept, such as 72h. If not set, it is kept until `berth release` frees it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 32), pattern(r"^([0-9]{1,6}(\.[0-9]+)?(ms|s|m|h))+$"))]
    pub retention_lease: Option<String>,
    /// The parent class. The controller takes prefixes from it on demand, and makes each one a pool of this class.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub parent_class_name: Option<String>,
    /// Scope keys. The controller carves one pool from the parent class for each combination of their values.
    /// For example, `example.com/rack` gives each rack a pool of its own.
    #[serde(default)]
    #[schemars(schema_with = "values::roles")]
    pub pool_per: Vec<String>,
    /// Scope keys. Two claims that have different values for one of these keys may get the same address.
    #[serde(default)]
    #[schemars(schema_with = "values::roles")]
    pub unique_within: Vec<String>,
    /// Addresses that are never given to claims, in every pool of this class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservations: Option<Reservations>,
    /// The namespaces that may use this class. If not set, every namespace may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<Selector>,
    /// If false, all of a pod's outbound traffic keeps the claimed address as its source. The default is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub masquerade: Option<bool>,
    /// Whether the holder's node answers ARP and NDP for the address on its uplink.
    #[serde(default)]
    pub announce: bool,
    /// An IPAMClaim uses this class if its spec.network is in this list.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(max = 253)))]
    pub networks: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct IPClassStatus {
    /// How many pools give out addresses for this class.
    #[schemars(range(max = u32::MAX))]
    pub pools: u32,
    /// The scope with the largest share of its addresses in use. The fields used and capacity describe this scope.
    pub fullest_scope: Scope,
    pub used: String,
    pub capacity: String,
    #[schemars(schema_with = "values::conditions")]
    pub conditions: Conditions,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    pub match_labels: Scope,
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Requirement {
    pub key: String,
    #[schemars(extend("enum" = ["In", "NotIn", "Exists", "DoesNotExist"]))]
    pub operator: String,
    #[serde(default)]
    pub values: Vec<String>,
}

impl IPClass {
    pub fn is_for_node_blocks(&self) -> bool {
        self.metadata.annotations.as_ref().and_then(|all| all.get(IS_NODE_BLOCK_CLASS)).is_some_and(|it| it == "true")
    }
}

impl Selector {
    /// A malformed requirement matches nothing.
    pub fn matches(&self, labels: &Scope) -> bool {
        let expression = |Requirement { key, operator, values }: &Requirement| {
            let (key, values) = (key.clone(), BTreeSet::from_iter(values.iter().cloned()));
            match (operator.as_str(), values.is_empty()) {
                ("In", false) => Some(Expression::In(key, values)),
                ("NotIn", false) => Some(Expression::NotIn(key, values)),
                ("Exists", true) => Some(Expression::Exists(key)),
                ("DoesNotExist", true) => Some(Expression::DoesNotExist(key)),
                _ => None,
            }
        };
        scope::includes(labels, &self.match_labels)
            && self.match_expressions.iter().all(|it| expression(it).is_some_and(|it| it.matches(labels)))
    }
}
