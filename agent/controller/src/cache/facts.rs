//! The little that the controller keeps of Kubernetes' own objects.

use std::ops::Range;

use berth_api::{
    crd::{Address, IPClaim},
    demands::{Demands, Taint},
    names::{self, FULL_TAINT, GENERATED_FOR, RESERVE_FIRST, WAITING_FOR},
    node_network::NodeNetwork,
    objects::{MetadataExt, Node, NodeTaint, ObjectCondition, Pod, SchedulingGate},
    watch::Name,
};
use berth_ipam::scope::Scope;
use berth_proto::{
    annotations::{PodIdentity, Wants},
    condition::{ALLOCATED, EGRESS_POLICY, PROGRAMMED},
    egress::NodeReport,
    net::Family,
    reason::Reason,
};
use ipnet::IpNet;
use k8s_openapi::{
    api::networking::v1::{IPAddress, ServiceCIDR},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::api::ObjectMeta;
use serde::Deserialize;

/// The Pod, StatefulSet or IPAMClaim that a claim was generated for.
pub fn generated_for(claim: &IPClaim) -> Option<&OwnerReference> {
    let kind = claim.metadata.label(GENERATED_FOR)?;
    claim.metadata.owner_references.iter().flatten().find(|owner| owner.kind == kind)
}

/// The claims that may back an IPAMClaim, one for each family.
pub fn backing_claims(namespace: &str, ipam_claim: &str) -> [Name; 2] {
    Family::BOTH.map(|family| Name { namespace: namespace.into(), name: names::backing_claim(ipam_claim, family) })
}

#[derive(Debug, PartialEq)]
pub struct CachedNode {
    pub facts: NodeFacts,
    pub capacity: NodeCapacity,
    pub is_ready: bool,
    /// Whether its agent last said that it was Allocated and Programmed. None if no agent has reported.
    pub agent_was_well: Option<bool>,
    pub is_cordoned: bool,
    /// What its agent says of the EgressPolicies, or why it does not enforce them. None if it has not said.
    pub egress: Option<Result<NodeReport, String>>,
}

/// What the plan of the addresses reads of a Node.
#[derive(Debug, PartialEq)]
pub struct NodeFacts {
    pub uid: String,
    pub labels: Scope,
    /// Its podCIDRs that may be in use.
    pub pod_cidrs: Vec<IpNet>,
    pub addresses: Vec<IpNet>,
    pub network: NodeNetwork,
    pub is_out_of_service: bool,
    /// Those that keep pods away, without the one for a full node, which bars no claim.
    pub taints: Vec<Taint>,
}

/// What only the plan of the taints reads of a Node.
#[derive(Debug, PartialEq)]
pub struct NodeCapacity {
    /// Of `berth.dev/ip`. None where no agent gives out addresses.
    pub addresses: Option<u64>,
    /// Whether its agent says that it has no free address.
    pub is_exhausted: bool,
    /// All of them, since a write replaces the list.
    pub taints: Vec<NodeTaint>,
}

impl NodeCapacity {
    /// One of the controller's own.
    pub fn taint(&self, key: &str) -> Option<&NodeTaint> {
        self.taints.iter().find(|taint| is_own(taint, key))
    }
}

pub fn is_own(taint: &NodeTaint, key: &str) -> bool {
    taint.key == key && taint.effect == "NoSchedule"
}

impl From<Node> for CachedNode {
    fn from(mut node: Node) -> Self {
        let says_full = |it: &ObjectCondition| {
            it.kind == "berth.dev/Allocated" && it.status == "False" && it.reason == Reason::BlockFull
        };
        let facts = NodeFacts {
            uid: node.metadata.uid().into(),
            labels: node.metadata.labels.take().unwrap_or_default(),
            pod_cidrs: node.pod_cidrs(),
            addresses: node.addresses().map(IpNet::from).collect(),
            network: node.network(),
            is_out_of_service: node.is_out_of_service(),
            taints: node.taints().iter().filter(|it| it.key != FULL_TAINT).filter_map(NodeTaint::repelling).collect(),
        };
        let is_exhausted = node.conditions().iter().any(says_full);
        let holds = |kind| node.berths_condition(kind).map(|it| it.status == "True");
        Self {
            facts,
            is_ready: node.is_ready(),
            is_cordoned: node.is_cordoned(),
            egress: node.berths_condition(EGRESS_POLICY).and_then(|it| match it.status.as_str() {
                "True" => it.message.parse().ok().map(Ok),
                _ => Some(Err(it.message.clone())),
            }),
            agent_was_well: holds(PROGRAMMED).map(|is_programmed| is_programmed && holds(ALLOCATED) == Some(true)),
            capacity: NodeCapacity { addresses: node.capacity(), is_exhausted, taints: node.taints().into() },
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct CachedPod {
    /// Only for a pod that asks for claims or has berth's gate. Boxed, since most pods do neither.
    pub facts: Option<Box<PodFacts>>,
    /// Only for a pod that is bound and has not ended: its node, and what it adds there.
    pub load: Option<(String, Load)>,
}

/// Counts of pods on one node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// Those that have, or will ask for, an address of the node's blocks.
    pub pods: usize,
    /// Those that request `berth.dev/ip`. The node's capacity already leaves out what the others hold.
    pub requests: usize,
}

impl CachedPod {
    /// None for a pod that matters to no plan.
    pub fn read(pod: &Pod) -> Option<Self> {
        let load = Load { pods: pod.uses_block().into(), requests: (pod.request() > 0).into() };
        let node = pod.node_name().filter(|_| !pod.has_ended() && load != Load::default());
        let (facts, load) = (PodFacts::read(pod).map(Box::new), node.map(|node| (node.into(), load)));
        (facts.is_some() || load.is_some()).then_some(Self { facts, load })
    }
}

#[derive(Debug, PartialEq)]
pub struct PodFacts {
    pub namespace: String,
    pub uid: String,
    pub identity: PodIdentity,
    pub wants: Wants,
    pub node: Option<String>,
    pub set: Option<OwnerReference>,
    pub is_deleting: bool,
    pub has_ended: bool,
    pub gate: Option<Gate>,
}

/// What is needed of a pod that has berth's scheduling gate.
#[derive(Debug, PartialEq)]
pub struct Gate {
    pub other_gates: Vec<SchedulingGate>,
    pub demands: Demands,
    /// What is wrong with its annotations. For a pod without the gate, the agent reports that.
    pub fault: Option<String>,
    /// Its annotation `berth.dev/waiting-for`.
    pub waiting_for: Option<String>,
}

impl PodFacts {
    fn read(pod: &Pod) -> Option<Self> {
        let (metadata, wants, gates) = (&pod.metadata, pod.wants(), pod.scheduling_gates());
        let gate = gates.iter().any(|gate| gate.name == RESERVE_FIRST).then(|| Gate {
            other_gates: gates.iter().filter(|gate| gate.name != RESERVE_FIRST).cloned().collect(),
            demands: pod.demands(),
            fault: wants.as_ref().err().cloned(),
            waiting_for: metadata.annotation(WAITING_FOR).map(String::from),
        });
        let wants = wants.unwrap_or_default();
        (!wants.is_empty() || gate.is_some()).then(|| Self {
            namespace: metadata.namespace().into(),
            uid: metadata.uid().into(),
            identity: pod.identity(),
            wants,
            node: pod.node_name().map(String::from),
            set: metadata.owner_references.iter().flatten().find(|owner| owner.kind == "StatefulSet").cloned(),
            is_deleting: metadata.is_deleting(),
            has_ended: pod.has_ended(),
            gate,
        })
    }

    /// The claims that it names or would have generated, each with whether it backs the pod's IPAMClaim.
    pub fn claims(&self) -> impl Iterator<Item = (Name, bool)> {
        let direct = self.wants.claim_names(&self.identity).into_iter();
        let backing = self.wants.ipam_claim.iter().flat_map(|name| backing_claims(&self.namespace, name));
        direct.map(|name| (Name { namespace: self.namespace.clone(), name }, false)).chain(backing.map(|it| (it, true)))
    }
}

#[derive(Debug, PartialEq)]
pub struct NamespaceFacts {
    pub labels: Scope,
}

#[derive(Debug, PartialEq)]
pub struct ServiceRanges(pub Vec<IpNet>);

impl From<ServiceCIDR> for ServiceRanges {
    fn from(object: ServiceCIDR) -> Self {
        let texts = object.spec.and_then(|spec| spec.cidrs).unwrap_or_default();
        Self(texts.iter().filter_map(|text| Some(text.parse::<Address>().ok()?.0.trunc())).collect())
    }
}

/// A StatefulSet without its templates.
#[derive(Deserialize)]
pub struct StatefulSet {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: SetSpec,
}

berth_api::slim_resource!(StatefulSet, k8s_openapi::api::apps::v1::StatefulSet);

#[derive(Default, Deserialize)]
#[serde(default)]
struct SetSpec {
    replicas: Option<u32>,
    ordinals: Ordinals,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

#[derive(Debug, PartialEq)]
pub struct SetFacts {
    pub uid: String,
    pub generation: i64,
    /// The ordinals of its pods.
    pub slots: Range<u64>,
}

impl SetFacts {
    pub fn read(StatefulSet { metadata, spec }: StatefulSet) -> Option<Self> {
        let start = u64::from(spec.ordinals.start);
        let slots = start..start + u64::from(spec.replicas.unwrap_or(1));
        Some(Self { uid: metadata.uid?, generation: metadata.generation?, slots })
    }
}

/// An IPAddress of berth's.
#[derive(Debug, PartialEq)]
pub struct Mirror {
    pub uid: String,
    /// The claim or pool that it points to.
    pub parent: Name,
}

impl From<IPAddress> for Mirror {
    fn from(address: IPAddress) -> Self {
        let parent = address.spec.map(|spec| spec.parent_ref).unwrap_or_default();
        let parent = Name { namespace: parent.namespace.unwrap_or_default(), name: parent.name };
        Self { uid: address.metadata.uid.unwrap_or_default(), parent }
    }
}
