//! What a node knows that bears on how many blocks it needs, and what it asks of the API about them.

use std::collections::BTreeMap;

use berth_ipam::{PodName, PodNeed, Pods};
use berth_proto::net::Family;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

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

pub type Classes = BTreeMap<Family, BlockClass>;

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

#[derive(Clone, Debug)]
pub enum News {
    Node(OwnNode),
    Classes(Classes),
    /// All of them, by name. Until this has come, no block is known to be lost.
    Claims(BTreeMap<String, BlockClaim>),
    Pods(Pods),
    Pod(PodName, Option<PodNeed>),
    /// Answers [`Errand::Recount`].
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
pub enum Errand {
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
