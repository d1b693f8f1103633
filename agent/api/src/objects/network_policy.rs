//! The two kinds of network policy, and the CustomResourceDefinition that brings the second.

use std::borrow::Cow;

use berth_policy::network::spec::{ClusterNetworkPolicySpec, NetworkPolicySpec};
use k8s_openapi::{ClusterResourceScope, apiextensions_apiserver::pkg::apis::apiextensions};
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

use super::common::ObjectCondition;

pub const CLUSTER_POLICY_DEFINITION: &str = "clusternetworkpolicies.policy.networking.k8s.io";
const CLUSTER_POLICY_VERSION: &str = "v1alpha2";

#[derive(Clone, Debug, Deserialize)]
pub struct NetworkPolicy {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: NetworkPolicySpec,
}

crate::slim_resource!(NetworkPolicy, k8s_openapi::api::networking::v1::NetworkPolicy);

#[derive(Clone, Debug, Deserialize)]
pub struct ClusterNetworkPolicy {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: ClusterNetworkPolicySpec,
}

impl Resource for ClusterNetworkPolicy {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "ClusterNetworkPolicy".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "policy.networking.k8s.io".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        CLUSTER_POLICY_VERSION.into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "clusternetworkpolicies".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Definition {
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: DefinitionSpec,
    #[serde(default)]
    status: DefinitionStatus,
}

crate::slim_resource!(Definition, apiextensions::v1::CustomResourceDefinition);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct DefinitionSpec {
    versions: Vec<Version>,
}

#[derive(Clone, Debug, Deserialize)]
struct Version {
    name: String,
    served: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct DefinitionStatus {
    conditions: Option<Vec<ObjectCondition>>,
}

impl Definition {
    /// Whether it is established, with the version of ClusterNetworkPolicy that berth reads.
    pub fn serves_cluster_policies(&self) -> bool {
        self.status.conditions.iter().flatten().any(|it| it.kind == "Established" && it.status == "True")
            && self.spec.versions.iter().any(|it| it.served && it.name == CLUSTER_POLICY_VERSION)
    }
}
