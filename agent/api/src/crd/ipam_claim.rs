//! IPAMClaim, the Network Plumbing Working Group's claim. IPClaims back it, one per family.

use berth_proto::{condition::Conditions, net::Family};
use ipnet::IpNet;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};

use super::values;
use crate::names;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "k8s.cni.cncf.io", version = "v1alpha1", kind = "IPAMClaim", namespaced, status = "IPAMClaimStatus")]
#[kube(derive = "PartialEq", doc = "Addresses that outlast the pods that use them.")]
#[kube(
    printcolumn = r#"{"name": "Network", "type": "string", "jsonPath": ".spec.network"}"#,
    printcolumn = r#"{"name": "IPs", "type": "string", "jsonPath": ".status.ips"}"#,
    printcolumn = r#"{"name": "Pod", "type": "string", "jsonPath": ".status.ownerPod.name"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
pub struct IPAMClaimSpec {
    /// The network's name. The claim uses the IPClasses that list it in spec.networks, or else the default classes.
    pub network: String,
    /// The pod's interface.
    pub interface: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IPAMClaimStatus {
    /// Each address, with its pool's prefix length.
    pub ips: Vec<String>,
    #[serde(default, deserialize_with = "lenient", skip_serializing_if = "Option::is_none")]
    pub owner_pod: Option<OwnerPod>,
    #[serde(default, deserialize_with = "lenient")]
    #[schemars(schema_with = "any_conditions")]
    pub conditions: Conditions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OwnerPod {
    pub name: String,
}

/// Other programs write these fields too, to their own version of the CRD.
fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(input: D) -> Result<T, D::Error> {
    Ok(T::deserialize(serde_json::Value::deserialize(input)?).unwrap_or_default())
}

fn any_conditions(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let mut schema = values::conditions(generator);
    if let Some(fields) = schema.pointer_mut("/items/properties") {
        fields["status"] = serde_json::json!({"type": "string", "enum": ["True", "False", "Unknown"]});
        fields["observedGeneration"] = serde_json::json!({"type": "integer", "format": "int64"});
    }
    schema
}

impl IPAMClaim {
    pub fn ips(&self) -> impl Iterator<Item = IpNet> {
        self.status.iter().flat_map(|status| &status.ips).filter_map(|text| text.parse().ok())
    }

    /// The names of the IPClaims behind it. There are none until all of them are bound.
    pub fn backing_claims(&self) -> Vec<String> {
        let name = self.metadata.name.as_deref().unwrap_or_default();
        self.ips().map(|ip| names::backing_claim(name, Family::of(ip.addr()))).collect()
    }
}
