//! EgressPolicy: the source that pods' traffic has outside the cluster.

use std::{collections::BTreeMap, net::IpAddr};

use berth_ipam::scope::{self, Scope};
use berth_policy::{egress, network};
use berth_proto::{condition::Conditions, digest, egress::EgressAddress, hex, names::fit};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    class::{Requirement, Selector},
    values::{self, Address, rule},
};
use crate::{names::EGRESS_CLAIM_PREFIX, objects::MetadataExt};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "EgressPolicy", plural = "egresspolicies")]
#[kube(status = "EgressPolicyStatus", category = "berth", derive = "PartialEq")]
#[kube(doc = "Sets the source address of selected pods' traffic to selected destinations outside the cluster.")]
#[kube(
    printcolumn = r#"{"name": "Priority", "type": "integer", "jsonPath": ".spec.priority"}"#,
    printcolumn = r#"{"name": "Action", "type": "string", "jsonPath": ".spec.action"}"#,
    printcolumn = r#"{"name": "Address", "type": "string", "jsonPath": ".status.addresses[0].address"}"#,
    printcolumn = r#"{"name": "Gateway", "type": "string", "jsonPath": ".status.addresses[0].node"}"#,
    printcolumn = r#"{"name": "Allocated", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Allocated')].status"}"#,
    printcolumn = r#"{"name": "Programmed", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Programmed')].status"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    rule("self.action != 'Translate' || size(self.addresses) > 0", "Translate needs at least one entry in addresses"),
    rule(
        "self.action == 'Translate' || (size(self.addresses) == 0 && !has(self.gatewaySelector))",
        "addresses and gatewaySelector go only with the action Translate",
    ),
]))]
pub struct EgressPolicySpec {
    /// If several policies match a flow, the one with the lowest number wins. Ties are broken by the policy's name.
    #[serde(default = "default_priority")]
    pub priority: i32,
    /// The pods that the policy applies to. A pod is selected if it matches any entry.
    #[schemars(length(min = 1, max = 32))]
    pub sources: Vec<EgressSource>,
    /// The destination addresses or CIDRs that the policy applies to. The default is every destination.
    /// The policy never applies to traffic to pods, nodes or Services.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub destinations: Option<Vec<Address>>,
    /// Addresses or CIDRs to leave out of the destinations.
    #[serde(default)]
    #[schemars(length(max = 1024))]
    pub except: Vec<Address>,
    pub action: EgressAction,
    /// The egress addresses, for the action Translate. The controller makes an IPClaim in kube-system for each.
    /// Each pod uses one of these addresses per IP family.
    #[serde(default)]
    #[schemars(length(max = 16))]
    pub addresses: Vec<AddressRequest>,
    /// The nodes that may be gateways, for the action Translate. The default is any node where the address is valid.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "selector")]
    pub gateway_selector: Option<Selector>,
}

fn default_priority() -> i32 {
    100
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EgressSource {
    /// Selects namespaces by their labels. The default is every namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "selector")]
    pub namespace_selector: Option<Selector>,
    /// Selects pods in those namespaces by their labels. The default is every pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "selector")]
    pub pod_selector: Option<Selector>,
}

/// Which source address matching traffic gets.
/// Translate uses one of the policy's addresses, Masquerade uses the node's address, and KeepSource keeps the pod's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EgressAction {
    Translate,
    Masquerade,
    KeepSource,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    rule("!has(self.address) || !self.address.contains('/')", "must be one address, and not a CIDR"),
]))]
pub struct AddressRequest {
    /// The IPClass that the address comes from. The class must give single addresses, not prefixes.
    #[schemars(length(min = 1, max = 253))]
    pub class_name: String,
    /// A particular address to ask for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<Address>,
    /// Values for the scope keys that the class and its pools need, such as `example.com/rack: a`.
    #[serde(default)]
    #[schemars(schema_with = "values::scope")]
    pub scope: Scope,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EgressPolicyStatus {
    /// The policy's egress addresses that have been allocated.
    pub addresses: Vec<AddressInUse>,
    /// The latest generation of the spec that every Ready node has programmed into its kernel.
    pub observed_generation: i64,
    #[schemars(schema_with = "values::conditions")]
    pub conditions: Conditions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AddressInUse {
    #[schemars(with = "String")]
    pub address: IpAddr,
    /// The gateway: the node that sends traffic from this address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The name of this address's IPClaim, in kube-system.
    pub claim: String,
    /// The number that identifies this egress address in the tunnel. It is unique in the cluster.
    #[schemars(range(min = 1, max = 255))]
    pub number: u8,
}

/// A label selector that the API server checks.
fn selector(_: &mut SchemaGenerator) -> Schema {
    let value = json!({"type": "string", "maxLength": 63});
    let has_values = "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)";
    json_schema!({"type": "object", "properties": {
        "matchLabels": {"type": "object", "maxProperties": 32, "additionalProperties": value},
        "matchExpressions": {"type": "array", "maxItems": 32, "items": {
            "type": "object",
            "required": ["key", "operator"],
            "properties": {
                "key": {"type": "string", "minLength": 1, "maxLength": 317},
                "operator": {"type": "string", "enum": ["In", "NotIn", "Exists", "DoesNotExist"]},
                "values": {"type": "array", "maxItems": 256, "items": value},
            },
            "x-kubernetes-validations": [rule(has_values, "In and NotIn need values, and the other operators take none")],
        }},
    }})
}

fn read_selector(selector: Option<&Selector>) -> network::Selector {
    use network::Test;
    let labels =
        selector.iter().flat_map(|it| &it.match_labels).map(|(key, it)| (key.clone(), Test::In(vec![it.clone()])));
    let tests = selector.iter().flat_map(|it| &it.match_expressions).map(|Requirement { key, operator, values }| {
        let test = match operator.as_str() {
            "NotIn" => Test::NotIn(values.clone()),
            "Exists" => Test::Exists,
            "DoesNotExist" => Test::DoesNotExist,
            _ => Test::In(values.clone()),
        };
        (key.clone(), test)
    });
    network::Selector(labels.chain(tests).collect())
}

impl EgressPolicy {
    pub fn generation(&self) -> i64 {
        self.metadata.generation.unwrap_or_default()
    }

    pub fn addresses_in_use(&self) -> impl Iterator<Item = (&AddressInUse, EgressAddress)> {
        let all = self.status.iter().flat_map(|status| &status.addresses);
        all.map(|it| (it, EgressAddress::new(self.metadata.uid(), it.address, it.number)))
    }

    /// Each entry of `addresses` with the name of its claim. A name outlasts edits of the other entries, and the policy
    /// itself, so that a retained address comes back.
    pub fn claims(&self) -> Vec<(String, &AddressRequest)> {
        let mut seen = BTreeMap::<String, u8>::new();
        let mut name = |AddressRequest { class_name, address, scope }: &AddressRequest| {
            let address = address.map(String::from).unwrap_or_default();
            let entry = format!("{} {class_name} {address} {}", self.metadata.name(), scope::show(scope));
            let twins = seen.entry(entry.clone()).and_modify(|count| *count += 1).or_default();
            let mark = hex(&digest::<4>(&[entry.as_bytes(), &[*twins]]));
            fit(format!("{EGRESS_CLAIM_PREFIX}{}.{mark}", self.metadata.name()))
        };
        self.spec.addresses.iter().map(|request| (name(request), request)).collect()
    }

    /// The policy as a node enforces it.
    pub fn read(&self) -> egress::Policy {
        let EgressPolicySpec { priority, sources, destinations, except, action, .. } = &self.spec;
        let nets = |all: &Vec<Address>| all.iter().map(|it| it.0.trunc()).collect::<Vec<_>>();
        let source = |it: &EgressSource| egress::Source {
            namespaces: read_selector(it.namespace_selector.as_ref()),
            pods: read_selector(it.pod_selector.as_ref()),
        };
        egress::Policy {
            priority: *priority,
            sources: sources.iter().map(source).collect(),
            destinations: egress::Destinations::new(destinations.as_ref().map(nets), nets(except)).into(),
            action: match action {
                EgressAction::Masquerade => egress::Action::Masquerade,
                EgressAction::KeepSource => egress::Action::KeepSource,
                EgressAction::Translate => egress::Action::Translate(self.addresses_in_use().map(|it| it.1).collect()),
            },
        }
    }
}
