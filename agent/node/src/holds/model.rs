//! What a node knows of claims, and what it asks of the API about them.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::{
    attachment::{Attachment, Key, PodRef},
    condition::State,
    net::{Family, number},
    wire::Failure,
};
use ipnet::IpNet;

use crate::blocks::model::{Errand, Offer};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for ClaimName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// A Node. One that is deleted and registers again has another UID, and a missing one has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeId {
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    pub node: NodeId,
    pub key: Key,
}

impl Hold {
    /// A block's hold is for no attachment.
    pub fn is_of_a_block(&self) -> bool {
        self.key.container_id.is_empty()
    }
}

/// A bound claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimFacts {
    /// Rises with every write of the claim.
    pub version: u64,
    pub net: IpNet,
    pub hold: Option<Hold>,
    pub programmed: bool,
    pub masquerade: bool,
    pub announce: bool,
}

/// The first and the last address of an allocation.
pub type Span = (IpAddr, IpAddr);

#[derive(Clone, Debug)]
pub enum News {
    ThisNode(NodeId),
    /// Every bound claim. Until this has come, no hold is known to be lost.
    Claims(BTreeMap<ClaimName, ClaimFacts>),
    Claim(ClaimName, Option<ClaimFacts>),
    Allocations(BTreeMap<String, Span>),
    Allocation(String, Option<Span>),
    /// Answers [`Order::Take`] with the claims in the pod's order, each with the version that took it.
    Taken {
        ticket: u64,
        outcome: Result<Vec<(ClaimName, u64)>, Failure>,
    },
}

#[derive(Clone, Debug)]
pub enum Order {
    /// Take the holds of all the claims that the pod names.
    Take { ticket: u64, key: Key, pod: PodRef },
    /// Write to a claim that this node holds, unless it has changed since `version`.
    Write { claim: ClaimName, version: u64, what: Write },
    /// Keep the Node saying this.
    Offer(Offer),
    /// All that is to be done about the node's blocks, in place of the last such order.
    Errands(Vec<Errand>),
}

#[derive(Clone, Debug)]
pub enum Write {
    Release,
    /// Set Programmed, and give the pod this `network-status` first.
    Show(State, serde_json::Value),
}

/// The first `limit` addresses of `span`.
pub fn first_addresses((first, last): Span, limit: usize) -> impl Iterator<Item = IpAddr> {
    (number(first)..=number(last)).take(limit).map(move |value| Family::of(first).address(value))
}

/// The value of the annotation `k8s.v1.cni.cncf.io/network-status`.
pub fn network_status(Attachment { key, addresses, .. }: &Attachment) -> serde_json::Value {
    let (interface, mac) = (&key.ifname, key.pod_mac().to_string());
    serde_json::json!([{"name": "berth", "interface": interface, "ips": addresses, "mac": mac, "default": true}])
}
