//! IPPool: a range that backs classes.

use berth_ipam::scope::Scope;
use berth_proto::condition::Conditions;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{self, Address, Reservations, immutable};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "IPPool", status = "IPPoolStatus")]
#[kube(category = "berth", derive = "PartialEq", doc = "A range of addresses that backs one or more classes.")]
#[kube(
    printcolumn = r#"{"name": "CIDR", "type": "string", "jsonPath": ".spec.cidr"}"#,
    printcolumn = r#"{"name": "Classes", "type": "string", "jsonPath": ".spec.classNames"}"#,
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].reason"}"#,
    printcolumn = r#"{"name": "Used", "type": "string", "jsonPath": ".status.used"}"#,
    printcolumn = r#"{"name": "Capacity", "type": "string", "jsonPath": ".status.capacity"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [immutable("cidr"), immutable("scope")]))]
pub struct IPPoolSpec {
    pub cidr: Address,
    /// The classes that draw on it. They must agree on prefixLength and uniqueWithin.
    #[schemars(length(min = 1, max = 64), inner(length(min = 1, max = 253)))]
    pub class_names: Vec<String>,
    /// It serves only claims whose scope has these values.
    #[serde(default)]
    #[schemars(schema_with = "values::scope")]
    pub scope: Scope,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservations: Option<Reservations>,
    /// Stops new allocations.
    #[serde(default)]
    pub drain: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct IPPoolStatus {
    /// The prefix length of all its allocations, fixed when the pool is first used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation_length: Option<u8>,
    /// Fixed with allocationLength.
    pub unique_within: Vec<String>,
    /// Allocations in its fullest scope, without reservations.
    pub used: String,
    /// What one scope can have, without reservations.
    pub capacity: String,
    /// While it is draining or being deleted: the first 32 of those who remain.
    pub remaining: Vec<String>,
    /// The latest releases, oldest first. They are given out again last.
    #[schemars(with = "Vec<String>")]
    pub resting: Vec<Address>,
    #[schemars(schema_with = "values::conditions")]
    pub conditions: Conditions,
}
