//! What a node knows of claims, and what it asks of the API about them.

use std::net::IpAddr;

use berth_api::{crd::IPClaim, names::GATEWAY, objects::MetadataExt};
use berth_proto::{
    attachment::{Attachment, Key},
    condition::{PROGRAMMED, State},
    net::{Family, check_block, number},
    wire::Failure,
};
use ipnet::IpNet;

use crate::cluster::listed::Listed;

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
    /// The API stores a block's hold with an empty key.
    pub fn holder(&self) -> Holder<'_> {
        match self.key.container_id.as_str() {
            "" => Holder::NodeBlock,
            GATEWAY => Holder::Gateway,
            _ => Holder::Pod(&self.key),
        }
    }
}

/// What carries a claim's address on the node that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder<'a> {
    Pod(&'a Key),
    NodeBlock,
    /// The node translates to it for an EgressPolicy. The controller gives and ends such a hold.
    Gateway,
}

impl<'a> Holder<'a> {
    pub fn attachment(self) -> Option<&'a Key> {
        if let Self::Pod(key) = self { Some(key) } else { None }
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

impl ClaimFacts {
    /// None until the claim is bound.
    pub fn of(claim: &IPClaim) -> Option<Self> {
        let status = claim.status.as_ref()?;
        let hold = status.holder.clone().map(|holder| Hold {
            node: NodeId { name: holder.node_name, uid: holder.node_uid },
            key: Key { container_id: holder.container_id, ifname: holder.ifname },
        });
        Some(Self {
            version: claim.metadata.version(),
            net: Some(status.address?.0).filter(|net| check_block(net).is_ok())?,
            hold,
            programmed: status.conditions.get(PROGRAMMED).is_some_and(|condition| condition.holds()),
            masquerade: status.masquerades(),
            announce: status.announce,
        })
    }
}

/// The first and the last address of an allocation.
pub type Span = (IpAddr, IpAddr);

#[derive(Clone, Debug)]
pub enum ClaimEvent {
    ThisNode(NodeId),
    /// Every bound claim. Until this has come, no hold is known to be lost.
    Claims(Listed<ClaimName, ClaimFacts>),
    Claim(ClaimName, Option<ClaimFacts>),
    Allocations(Listed<String, Span>),
    Allocation(String, Option<Span>),
    /// Answers `ApiCommand::Take` with the claims in the pod's order, each with the version that took it.
    Taken {
        ticket: u64,
        outcome: Result<Vec<(ClaimName, u64)>, Failure>,
    },
}

#[derive(Clone, Debug)]
pub enum ClaimWrite {
    Release,
    /// Set Programmed, and give the pod, if there is one, this `network-status` first.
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
