//! What the network policy machine is told, and what it asks for.

use std::{
    collections::{BTreeMap, HashSet},
    hash::BuildHasher,
    net::IpAddr,
    sync::Arc,
};

use berth_api::{
    objects::{MetadataExt, Pod},
    watch::Name,
};
use berth_dataplane::denied::DeniedPacket;
use berth_policy::network::{Coverage, KnownNode, KnownPod, Labels, Policy};
use berth_proto::{
    attachment::{Key, PodRef},
    condition::State,
    network_policy::{DeniedFlow, Isolation},
};

use crate::{health::update::Update, rules::PolicyUpdate};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Audit,
    Off,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub mode: Mode,
    pub logs_denied: bool,
}

/// What the machine draws from the API. Messages show the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Kind {
    NetworkPolicies,
    ClusterNetworkPolicies,
    #[strum(to_string = "this node's Pods")]
    OwnPods,
    Namespaces,
    #[strum(to_string = "the cluster's Pods")]
    Pods,
    Nodes,
}

/// One run of a watch, so that late word from an earlier run is known. It is 0 for the watches that never stop.
pub type Run = u64;

#[derive(Debug)]
pub enum Object {
    Policy(Box<Policy>),
    Namespace(Labels),
    Pod(KnownPod),
    OwnPod(OwnPod),
    Node(KnownNode),
}

/// A Pod that is bound to this node.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnPod {
    pub uid: String,
    /// The UID by which the runtime knows it, which differs for a static pod.
    pub runtime_uid: String,
    /// As other nodes see it. None for a pod on the host's network.
    pub shown: Option<KnownPod>,
    pub has_ended: bool,
    /// Whether it has the condition that lists its addresses.
    pub has_condition: bool,
}

impl OwnPod {
    pub fn of(pod: &Pod) -> Self {
        Self {
            uid: pod.metadata.uid().into(),
            runtime_uid: pod.identity().uid,
            shown: pod.for_policy(),
            has_ended: pod.has_ended(),
            has_condition: pod.addresses_condition().is_some(),
        }
    }
}

/// It keeps only their hashes, since the names of a large cluster's Pods take megabytes.
#[derive(Debug, Default)]
pub struct Names(HashSet<u64>);

impl Names {
    pub fn insert(&mut self, Name { namespace, name }: &Name) {
        self.0.insert(self.0.hasher().hash_one((namespace, name)));
    }

    pub fn contains(&self, namespace: &str, name: &str) -> bool {
        self.0.contains(&self.0.hasher().hash_one((namespace, name)))
    }
}

impl<'a> FromIterator<&'a Name> for Names {
    fn from_iter<I: IntoIterator<Item = &'a Name>>(all: I) -> Self {
        let mut names = Self::default();
        all.into_iter().for_each(|name| names.insert(name));
        names
    }
}

#[derive(Debug)]
pub enum Seen {
    /// None if it has gone. A list's objects come one by one, so that they never add up.
    Object(Name, Option<Object>),
    /// A list has ended, and these are all that there are.
    Listed(Names),
    /// Whether the API server refuses the agent this watch.
    Forbidden(bool),
}

/// From the node's state.
#[derive(Debug)]
pub enum PodEvent {
    /// With `waits`, the veth is not built until [`PolicyEvent::Protected`] has come.
    Attached { key: Key, serial: u64, pod: PodRef, addresses: Vec<IpAddr>, waits: bool },
    /// With `cools`, each address stays unused until its [`PolicyEvent::Cooled`] has come.
    Detached { key: Key, had_veth: bool, cools: bool },
}

/// To the node's state.
#[derive(Debug, PartialEq)]
pub enum PolicyEvent {
    Coverage(Arc<Coverage>),
    /// The kernel has the attachment's rules.
    Protected {
        key: Key,
        serial: u64,
        protection: Protection,
    },
    Cooled(Key, IpAddr),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Protection {
    /// No policy selects the pod.
    Open,
    Selected {
        isolation: Isolation,
        audits: bool,
    },
    /// A policy could select it, and its labels are unknown.
    Closed,
}

/// What a Pod's status should say of its addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressWrite {
    pub uid: String,
    /// Empty once it has none.
    pub addresses: Vec<IpAddr>,
    pub serial: u64,
}

/// All that the machine wants of the API just now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Requests {
    /// The watches that run only on demand.
    pub watches: BTreeMap<Kind, Run>,
    pub writes: BTreeMap<Name, AddressWrite>,
}

#[derive(Debug)]
pub enum Input {
    Pod(PodEvent),
    Seen(Kind, Run, Seen),
    /// The API has taken the [`AddressWrite`] with this serial number.
    AddressesWritten(u64),
    /// The kernel has the update with this ticket, and all before it.
    Written(u64),
    /// Whether berth's table is as it should be.
    Rules(State),
    /// Whether kube-proxy runs in IPVS mode.
    Ipvs(bool),
    Denied(Vec<DeniedPacket>),
}

#[derive(Debug)]
pub enum Effect {
    Rules(u64, PolicyUpdate),
    Node(PolicyEvent),
    Api(Requests),
    Status(Update),
    Log(DeniedFlow),
}
