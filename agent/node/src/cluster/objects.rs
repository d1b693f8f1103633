//! The few fields of Nodes and Pods that berth reads. The rest is skipped unparsed.

use std::{collections::BTreeMap, net::IpAddr};

use berth_api::names::{DRAIN_POD_CIDRS, MIRROR, RETIRED_POD_CIDRS, has_ended, pod_identity};
use berth_ipam::{PodName, PodNeed};
use berth_proto::{
    annotations::{ANNOTATIONS, Annotations},
    list,
    net::parse_block,
};
use ipnet::IpNet;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope, api::core::v1::ConfigMap};
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};

use super::amounts::{Amounts, PodSpec};
use crate::{blocks::model::OwnNode, routing::peers::NodeFacts};

macro_rules! resource {
    ($kind:ident, $plural:literal, $scope:ty) => {
        impl k8s_openapi::Resource for $kind {
            const API_VERSION: &'static str = "v1";
            const GROUP: &'static str = "";
            const KIND: &'static str = stringify!($kind);
            const VERSION: &'static str = "v1";
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = $scope;
        }

        impl k8s_openapi::Metadata for $kind {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

resource!(Node, "nodes", ClusterResourceScope);
resource!(Pod, "pods", NamespaceResourceScope);

fn slim_metadata<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        annotations: Option<BTreeMap<String, String>>,
    }
    let Slim { name, namespace, uid, resource_version, mut annotations } = Slim::deserialize(input)?;
    let is_read =
        |key: &str| [MIRROR, DRAIN_POD_CIDRS, RETIRED_POD_CIDRS].iter().chain(&ANNOTATIONS).any(|it| *it == key);
    annotations.iter_mut().for_each(|all| all.retain(|key, _| is_read(key)));
    let annotations = annotations.filter(|all| !all.is_empty());
    Ok(ObjectMeta { name, namespace, uid, resource_version, annotations, ..ObjectMeta::default() })
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Node {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: NodeSpec,
    #[serde(default)]
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    addresses: Vec<NodeAddress>,
    capacity: Amounts,
    allocatable: Amounts,
    pub conditions: Vec<ObjectCondition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

impl Node {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn facts(&self) -> NodeFacts {
        let of_kind = |kind| -> Vec<IpAddr> {
            self.status.addresses.iter().filter(|it| it.kind == kind).filter_map(|it| it.address.parse().ok()).collect()
        };
        // A cloud translates external addresses, so they count only where there is nothing else.
        let addresses =
            Some(of_kind("InternalIP")).filter(|it| !it.is_empty()).unwrap_or_else(|| of_kind("ExternalIP"));
        let retired = self.retired();
        let blocks = self.spec.pod_cidrs.iter().filter_map(|text| aligned(text)).filter(|it| !retired.contains(it));
        NodeFacts { addresses, blocks: blocks.collect() }
    }

    pub fn own(&self) -> OwnNode {
        OwnNode {
            uid: self.metadata.uid.clone().unwrap_or_default(),
            drains: self.annotation(DRAIN_POD_CIDRS) == "true",
            retired: self.retired(),
            capacity: self.status.capacity.ip(),
            allocatable: self.status.allocatable.ip(),
        }
    }

    fn annotation(&self, key: &str) -> &str {
        self.metadata.annotations.as_ref().and_then(|all| all.get(key)).map_or("", String::as_str)
    }

    fn retired(&self) -> Vec<IpNet> {
        self.annotation(RETIRED_POD_CIDRS).split(',').filter_map(aligned).collect()
    }
}

/// The API server takes a block with host bits.
fn aligned(text: &str) -> Option<IpNet> {
    parse_block(&text.trim().parse::<IpNet>().ok()?.trunc().to_string()).ok()
}

#[derive(Clone, Debug, Deserialize)]
pub struct Pod {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    pub status: PodStatus,
}

impl Pod {
    pub fn full_name(&self) -> PodName {
        (self.metadata.namespace.clone().unwrap_or_default(), self.metadata.name.clone().unwrap_or_default())
    }

    /// None once it has finished, when the scheduler stops counting it.
    pub fn need(&self) -> Option<PodNeed> {
        let annotations = self.metadata.annotations.as_ref().map(Annotations::read).unwrap_or_default();
        (!has_ended(&self.status.phase)).then(|| PodNeed {
            uid: pod_identity(&self.metadata).uid,
            request: self.spec.request(),
            address: self.status.pod_ip.parse().ok(),
            uses_block: !self.spec.host_network && !annotations.names_claims,
            annotations,
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    phase: String,
    pub conditions: Vec<ObjectCondition>,
}

/// The config's files, and a warning if the ConfigMap has keys but none of those.
pub fn config_files(map: &ConfigMap) -> (Vec<(String, Vec<u8>)>, Option<String>) {
    let text = map.data.iter().flatten().map(|(key, text)| (key, text.as_bytes()));
    let all: Vec<_> =
        text.chain(map.binary_data.iter().flatten().map(|(key, bytes)| (key, bytes.0.as_slice()))).collect();
    let wanted = all.iter().filter(|(key, _)| *key == "config" || key.starts_with("ip-masq"));
    let files: Vec<_> = wanted.map(|(key, bytes)| (format!("ConfigMap key {key}"), bytes.to_vec())).collect();
    let misnamed = (files.is_empty() && !all.is_empty()).then(|| {
        format!(
            "the ConfigMap has no key named config, only {}, so the defaults apply",
            list(all.iter().take(5).map(|it| it.0))
        )
    });
    (files, misnamed)
}
