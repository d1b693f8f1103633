//! What the egress machine is told.

use std::{collections::BTreeSet, net::SocketAddr};

use berth_api::{
    crd::EgressPolicy,
    objects::{MetadataExt, Pod},
    watch::Name,
};
use berth_policy::{egress::Policy, network::Labels};
use berth_proto::egress::EgressAddress;

use crate::cluster::listed::Listed;

#[derive(Clone, Debug, PartialEq)]
pub struct KnownPolicy {
    pub uid: String,
    pub generation: i64,
    pub policy: Policy,
}

impl KnownPolicy {
    pub fn of(object: &EgressPolicy) -> Self {
        Self { uid: object.metadata.uid().into(), generation: object.generation(), policy: object.read() }
    }
}

/// A Pod that is bound to this node.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelledPod {
    /// As the runtime knows it.
    pub uid: String,
    pub labels: Labels,
}

impl LabelledPod {
    pub fn of(pod: &Pod) -> Self {
        Self { uid: pod.identity().uid, labels: Labels::new(pod.metadata.labels.as_ref()) }
    }
}

/// From the API server. None stands for an object that has gone.
#[derive(Clone, Debug)]
pub enum EgressEvent {
    Policies(Listed<String, KnownPolicy>),
    Policy(String, Option<KnownPolicy>),
    /// Whether the agent is refused the watch of the policies.
    Forbidden(bool),
    /// None once their watch has stopped.
    Namespaces(Option<Listed<String, Labels>>),
    Namespace(String, Option<Labels>),
    Pods(Listed<Name, LabelledPod>),
    Pod(Name, Option<LabelledPod>),
}

/// From routing: the kernel has the devices and routes of these addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Routed {
    pub addresses: BTreeSet<EgressAddress>,
    /// This node's end of the tunnel, or why it can take no part in translation.
    pub tunnel: Result<SocketAddr, String>,
}
