//! What the node's state and the store's thread say to each other.

use std::{collections::BTreeMap, sync::Arc};

use berth_ipam::Journal;
use berth_policy::{egress, masquerade::Policy, network::Coverage};

use crate::{
    blocks::messages::SavedBlocks,
    claims::messages::Span,
    routing::{fallback::Fallback, peers::NodeFacts},
};

/// Later batches have higher numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BatchId(pub u64);

/// Changes that are written together or not at all. After a failure, the store keeps them for the next batch.
#[derive(Debug, Default)]
pub struct Batch {
    pub id: BatchId,
    pub journal: Journal,
    pub notes: Vec<Note>,
    /// Whether it must outlast a power cut, and not only a crash of the agent.
    pub sync: bool,
}

/// What the agent last learnt, for a start while the API server is away.
#[derive(Clone, Debug)]
pub enum Note {
    Node(NodeFacts),
    Blocks(SavedBlocks),
    /// The IPAllocations within this node's podCIDRs.
    Allocations(BTreeMap<String, Span>),
    Policy(Arc<Policy>),
    Fallback(Fallback),
    /// None until the policies have been listed.
    Coverage(Option<Arc<Coverage>>),
    EgressCoverage(Option<Arc<egress::Coverage>>),
}

/// The notes as they are read at the start.
#[derive(Clone, Debug, Default)]
pub struct Notes {
    pub node: Option<NodeFacts>,
    pub blocks: SavedBlocks,
    pub allocations: BTreeMap<String, Span>,
}

/// Each speaks for all batches up to the one that it names.
#[derive(Debug)]
pub enum StoreEvent {
    Written(BatchId, Result<(), String>),
    Synced(BatchId, Result<(), String>),
}
