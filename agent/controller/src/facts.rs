//! The little that the controller keeps of Kubernetes' own objects.

use std::ops::Range;

use berth_api::{
    crd::{Address, OUT_OF_SERVICE},
    demands::{Demands, Taint},
    names::{FULL_TAINT, RESERVE_FIRST, RETIRED_POD_CIDRS, WAITING_FOR, has_ended, pod_identity},
};
use berth_ipam::scope::Scope;
use berth_proto::annotations::{PodIdentity, Wants};
use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DynamicObject, ObjectMeta};
use serde_json::Value;

use crate::step::Meta;

pub fn elements(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Those that are addresses or CIDRs.
pub fn nets<'a>(texts: impl Iterator<Item = &'a Value>) -> Vec<IpNet> {
    texts.filter_map(|text| Some(text.as_str()?.parse::<Address>().ok()?.0.trunc())).collect()
}

/// A Node's podCIDRs, without those that its agent has given up.
fn pod_cidrs(metadata: &ObjectMeta, node: &Value) -> Vec<IpNet> {
    let listed = metadata.annotations.as_ref().and_then(|all| all.get(RETIRED_POD_CIDRS)).map_or("", String::as_str);
    let is_retired = |net: &IpNet| listed.split(',').any(|text| text.trim().parse() == Ok(*net));
    nets(elements(&node["spec"]["podCIDRs"])).into_iter().filter(|net| !is_retired(net)).collect()
}

pub fn service_ranges(object: &DynamicObject) -> Option<Vec<IpNet>> {
    Some(nets(elements(&object.data["spec"]["cidrs"])))
}

#[derive(Debug, PartialEq)]
pub struct NodeFacts {
    pub uid: String,
    pub labels: Scope,
    /// Its podCIDRs that may be in use.
    pub blocks: Vec<IpNet>,
    pub addresses: Vec<IpNet>,
    pub is_out_of_service: bool,
    /// Those that keep pods away, without berth's own, which comes and goes.
    pub taints: Vec<Taint>,
}

impl NodeFacts {
    pub fn read(DynamicObject { metadata, data, .. }: &DynamicObject) -> Option<Self> {
        Some(Self {
            blocks: pod_cidrs(metadata, data),
            uid: metadata.uid.clone()?,
            labels: metadata.labels.clone().unwrap_or_default(),
            addresses: nets(elements(&data["status"]["addresses"]).map(|entry| &entry["address"])),
            is_out_of_service: Self::is_tainted(data),
            taints: elements(&data["spec"]["taints"])
                .filter(|it| it["key"] != FULL_TAINT)
                .filter_map(Taint::read)
                .collect(),
        })
    }

    pub fn is_tainted(node: &Value) -> bool {
        elements(&node["spec"]["taints"]).any(|taint| taint["key"] == OUT_OF_SERVICE)
    }
}

pub fn is_finished(pod: &Value) -> bool {
    pod["status"]["phase"].as_str().is_some_and(has_ended)
}

/// The claims that a pod uses. One on the host's network uses none, whatever it names.
pub fn wants(DynamicObject { metadata, data, .. }: &DynamicObject) -> Result<Wants, String> {
    let annotations = metadata.annotations.as_ref().filter(|_| data["spec"]["hostNetwork"] != true);
    annotations.map_or_else(|| Ok(Wants::default()), Wants::read)
}

/// What is needed of a pod that has berth's scheduling gate.
#[derive(Debug, PartialEq)]
pub struct Gate {
    /// Its other gates.
    pub others: Vec<Value>,
    pub demands: Demands,
    /// What is wrong with its annotations.
    pub fault: Option<String>,
    /// Why it was last told that it waits.
    pub told: Option<String>,
}

impl Gate {
    fn read(DynamicObject { metadata, data, .. }: &DynamicObject, fault: Option<&String>) -> Option<Self> {
        let (own, others): (Vec<_>, _) =
            elements(&data["spec"]["schedulingGates"]).cloned().partition(|gate| gate["name"] == RESERVE_FIRST);
        (!own.is_empty()).then(|| Self {
            others,
            demands: Demands::read(&data["spec"]),
            fault: fault.cloned(),
            told: metadata.annotations.as_ref().and_then(|all| all.get(WAITING_FOR)).cloned(),
        })
    }
}

/// Only pods that ask for claims, or have the gate, are kept. Without the gate, the agent reports a bad annotation.
#[derive(Debug, PartialEq)]
pub struct PodFacts {
    pub namespace: String,
    pub uid: String,
    pub identity: PodIdentity,
    pub wants: Wants,
    pub node: Option<String>,
    pub set: Option<OwnerReference>,
    pub is_deleting: bool,
    pub is_finished: bool,
    pub gate: Option<Gate>,
}

impl PodFacts {
    pub fn read(pod @ DynamicObject { metadata, data, .. }: &DynamicObject) -> Option<Self> {
        let wants = wants(pod);
        let gate = Gate::read(pod, wants.as_ref().err());
        let wants = wants.unwrap_or_default();
        (!wants.is_empty() || gate.is_some()).then(|| Self {
            namespace: metadata.namespace().into(),
            uid: metadata.uid().into(),
            identity: pod_identity(metadata),
            wants,
            node: data["spec"]["nodeName"].as_str().map(String::from),
            set: metadata.owner_references.iter().flatten().find(|owner| owner.kind == "StatefulSet").cloned(),
            is_deleting: metadata.is_deleting(),
            is_finished: is_finished(data),
            gate,
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct SetFacts {
    pub uid: String,
    pub generation: i64,
    pub slots: Range<u64>,
}

impl SetFacts {
    pub fn read(DynamicObject { metadata, data, .. }: &DynamicObject) -> Option<Self> {
        let start = data["spec"]["ordinals"]["start"].as_u64().unwrap_or(0);
        let slots = start..start + data["spec"]["replicas"].as_u64().unwrap_or(1);
        Some(Self { uid: metadata.uid.clone()?, generation: metadata.generation?, slots })
    }
}

/// An IPAddress of berth's.
#[derive(Debug, PartialEq)]
pub struct Mirror {
    pub metadata: ObjectMeta,
    /// The namespace and name of its parent.
    pub parent: [String; 2],
}

impl Mirror {
    pub fn read(DynamicObject { metadata, data, .. }: &DynamicObject) -> Option<Self> {
        let parent = ["namespace", "name"].map(|key| data["spec"]["parentRef"][key].as_str().unwrap_or("").into());
        Some(Self { metadata: metadata.clone(), parent })
    }
}
