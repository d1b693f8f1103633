//! IPAllocation: the record, and the lock, of one address or prefix.

use std::net::IpAddr;

use berth_ipam::scope::{self, Scope};
use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{self, Address, immutable};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "IPAllocation")]
#[kube(
    category = "berth",
    derive = "PartialEq",
    doc = "Reserves one address or prefix of a pool. Only berth writes IPAllocations."
)]
#[kube(
    printcolumn = r#"{"name": "Address", "type": "string", "jsonPath": ".spec.address"}"#,
    printcolumn = r#"{"name": "Pool", "type": "string", "jsonPath": ".spec.pool"}"#,
    printcolumn = r#"{"name": "Purpose", "type": "string", "jsonPath": ".spec.purpose"}"#,
    printcolumn = r#"{"name": "Namespace", "type": "string", "jsonPath": ".spec.claim.namespace"}"#,
    printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claim.name"}"#,
    printcolumn = r#"{"name": "Retained", "type": "date", "jsonPath": ".spec.retained.since"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    immutable("address"), immutable("pool"), immutable("purpose"), immutable("scope"),
]))]
pub struct IPAllocationSpec {
    pub address: Address,
    #[schemars(length(max = 253))]
    pub pool: String,
    pub purpose: Purpose,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class_name: Option<String>,
    #[serde(default)]
    #[schemars(schema_with = "values::scope")]
    pub scope: Scope,
    /// The scope keys within whose values the address is unique. If empty, the address is unique in the cluster.
    #[serde(default)]
    pub unique_within: Vec<String>,
    /// The IPClaim that has this address or, if the address is retained, the one that had it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<ClaimRef>,
    /// The name of the carved pool that was made from this prefix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub carved_pool: Option<String>,
    /// Set while the address is retained: its claim was deleted, and it is kept for one of the same namespace and name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retained: Option<Retention>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Purpose {
    #[default]
    Claim,
    Reservation,
    PoolCarve,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Retention {
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub since: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub until: Option<Timestamp>,
}

impl IPAllocationSpec {
    /// The part of the scope within which the address is unique.
    pub fn space(&self) -> Scope {
        let unique = self.scope.iter().filter(|(role, _)| self.unique_within.contains(role));
        unique.map(|(role, value)| (role.clone(), value.clone())).collect()
    }

    /// The object's name. The API server refuses a second of that name, so it must never change.
    pub fn lock_name(&self) -> String {
        let mut name = match self.address.0.addr() {
            IpAddr::V4(address) => address.to_string(),
            IpAddr::V6(address) => address.segments().map(|group| format!("{group:x}")).join("-"),
        };
        if self.address.single().is_none() {
            name += &format!("-{}", self.address.0.prefix_len());
        }
        let space = self.space();
        if space.is_empty() { name } else { format!("{name}.{}", scope::fingerprint(&space)) }
    }

    /// The address that a [`lock_name`](Self::lock_name) stands for.
    pub fn address_of(lock_name: &str) -> Option<Address> {
        let parse = |name: &str| {
            let is_v4 = name.contains('.');
            if is_v4 { name.replace('-', "/") } else { name.replacen('-', ":", 7).replace('-', "/") }.parse().ok()
        };
        // The name may end in a dot and a scope's fingerprint.
        parse(lock_name).or_else(|| parse(lock_name.rsplit_once('.')?.0))
    }

    /// Who has it, for messages.
    pub fn owner(&self) -> String {
        match (&self.claim, &self.carved_pool) {
            (Some(claim), _) if self.retained.is_some() => {
                format!("claim {}/{} (retained)", claim.namespace, claim.name)
            }
            (Some(claim), _) => format!("claim {}/{}", claim.namespace, claim.name),
            (None, Some(pool)) => format!("pool {pool}"),
            (None, None) => "a reservation".into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_name_tells_its_address() {
        for text in ["10.0.0.1", "10.0.0.0/24", "fd00::1", "fd00:1::/64"] {
            for unique_within in [vec![], vec!["rack".into()]] {
                let (address, scope) = (text.parse().unwrap(), [("rack".into(), "a".into())].into());
                let spec = IPAllocationSpec { address, scope, unique_within, ..IPAllocationSpec::default() };
                assert_eq!(IPAllocationSpec::address_of(&spec.lock_name()), Some(address), "{}", spec.lock_name());
            }
        }
    }
}
