//! What a node knows that bears on how many blocks it needs, and what it asks of the API about them.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{
    crd::{IPClaim, IPClass},
    objects::{MetadataExt, Node},
};
use berth_ipam::{PodName, PodNeed, Pods};
use berth_proto::{
    condition::{ALLOCATED, PROGRAMMED},
    net::Family,
};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::cluster::listed::Listed;

/// This node's own Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwnNode {
    /// Empty if it is missing.
    pub uid: String,
    pub drains: bool,
    pub retired: Vec<IpNet>,
    /// Its `berth.dev/ip`. The kubelet copies the capacity to `allocatable`, which the scheduler reads.
    pub capacity: Option<u64>,
    pub allocatable: Option<u64>,
}

impl OwnNode {
    pub fn of(node: &Node) -> Self {
        Self {
            uid: node.metadata.uid().into(),
            drains: node.drains_pod_cidrs(),
            retired: node.retired_pod_cidrs(),
            capacity: node.capacity(),
            allocatable: node.allocatable(),
        }
    }

    /// The most that the scheduler may count on.
    pub fn advertised(&self) -> Option<u64> {
        self.capacity.max(self.allocatable)
    }
}

/// The class that a family's new blocks come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockClass {
    pub name: String,
    /// Of one block, in addresses.
    pub size: u64,
}

impl BlockClass {
    /// None unless the class gives blocks.
    pub fn of(class: &IPClass) -> Option<(Family, Self)> {
        let family = Family::from(class.spec.ip_family);
        let bits = family.pick(32_u8, 128).checked_sub(class.spec.prefix_length?)?;
        let size = 1_u64.checked_shl(bits.into()).unwrap_or(u64::MAX);
        let is_open = class.is_for_node_blocks() && !class.metadata.is_deleting();
        is_open.then(|| (family, Self { name: class.metadata.name().into(), size }))
    }
}

pub type Classes = BTreeMap<Family, BlockClass>;

/// What must outlast a restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SavedBlocks {
    pub classes: Classes,
    /// The families in which every pod gets an address.
    pub families: BTreeSet<Family>,
    /// The UID of the Node whose podCIDRs `retired` lists.
    pub node: String,
    pub retired: BTreeSet<IpNet>,
    /// The UIDs of claims that are never to be used again, since a write that gives them up may be on its way.
    pub returning: BTreeSet<String>,
    /// Whether the blocks are from before a reboot, and the API has not confirmed them since.
    #[serde(rename = "isDoubted")]
    pub is_unconfirmed: bool,
}

/// A claim for a block, made under this node's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockClaim {
    pub uid: String,
    pub version: u64,
    pub class: String,
    /// The UID of the Node that it is for, and of the one that holds it.
    pub node: String,
    pub holder: Option<String>,
    /// None until it is bound.
    pub net: Option<IpNet>,
    /// Why it cannot be bound.
    pub refusal: Option<String>,
    pub programmed: bool,
    pub is_deleting: bool,
}

impl BlockClaim {
    /// None unless the claim is for a block of a Node with this name.
    pub fn of(claim: &IPClaim, node_name: &str) -> Option<Self> {
        let node = claim.block_of().filter(|_| claim.is_block_of(node_name))?;
        let condition = |kind| claim.status.as_ref().and_then(|status| status.conditions.get(kind));
        Some(Self {
            uid: claim.metadata.uid().into(),
            version: claim.metadata.version(),
            class: claim.spec.class_name.clone().unwrap_or_default(),
            node: node.into(),
            holder: claim.holder().map(|holder| holder.node_uid.clone()),
            net: claim.address().map(|address| address.0),
            refusal: condition(ALLOCATED).filter(|it| !it.holds()).map(|it| it.message.clone()),
            programmed: condition(PROGRAMMED).is_some_and(|it| it.holds()),
            is_deleting: claim.metadata.is_deleting(),
        })
    }
}

#[derive(Clone, Debug)]
pub enum BlockEvent {
    Node(OwnNode),
    Classes(Classes),
    /// All of them, by name. Until this has come, no block is known to be lost.
    Claims(BTreeMap<String, BlockClaim>),
    Pods(Listed<PodName, PodNeed>),
    Pod(PodName, Option<PodNeed>),
    /// Answers [`BlockRequest::Recount`].
    Recounted {
        ticket: u64,
        node: OwnNode,
        pods: Pods,
    },
}

/// What the Node should say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub node_uid: String,
    pub capacity: u64,
    pub retired: Vec<IpNet>,
}

/// Each may be run any number of times, and late.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlockRequest {
    Ask {
        name: String,
        class: String,
        node_uid: String,
    },
    /// Take the hold, unless the claim has changed since `version`.
    Take {
        name: String,
        version: u64,
        node_uid: String,
    },
    /// Set Programmed, unless the claim has changed since `version`.
    Show {
        name: String,
        version: u64,
    },
    /// End the hold and delete the claim.
    Return {
        name: String,
        uid: String,
    },
    /// Read the Node and its Pods afresh, since a watch can lag without saying so.
    Recount {
        ticket: u64,
    },
}
