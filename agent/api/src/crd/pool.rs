//! IPPool: a range that backs classes.

use berth_ipam::scope::Scope;
use berth_proto::condition::Conditions;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{self, Address, Reservations, immutable};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "IPPool", status = "IPPoolStatus")]
#[kube(category = "berth", derive = "PartialEq", doc = "A range from which one or more classes give out addresses.")]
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
    /// The IPClasses that take addresses from this pool. They must have the same prefixLength and uniqueWithin.
    #[schemars(length(min = 1, max = 64), inner(length(min = 1, max = 253)))]
    pub class_names: Vec<String>,
    /// The pool serves only claims whose scope has these keys and values, such as `example.com/rack: a`.
    #[serde(default)]
    #[schemars(schema_with = "values::scope")]
    pub scope: Scope,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservations: Option<Reservations>,
    /// If true, the pool makes no new allocations. Existing allocations stay.
    #[serde(default)]
    pub drain: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct IPPoolStatus {
    /// The prefix length of every allocation in this pool. It is set when the pool is first used, and never changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation_length: Option<u8>,
    /// The uniqueWithin of the pool's classes. It is set when the pool is first used, and never changes.
    pub unique_within: Vec<String>,
    /// The number of allocations in the pool's fullest scope, not counting reservations.
    pub used: String,
    /// The number of allocations that the pool can make in one scope, not counting reservations.
    pub capacity: String,
    /// While the pool is draining or being deleted, the first 32 allocations that remain in it.
    pub remaining: Vec<String>,
    /// The most recently released addresses, oldest first. The pool reuses them last.
    #[schemars(with = "Vec<String>")]
    pub resting: Vec<Address>,
    #[schemars(schema_with = "values::conditions")]
    pub conditions: Conditions,
}
