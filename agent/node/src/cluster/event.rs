//! What the node learns from the API server.

use super::listed::Listed;
use crate::{blocks::messages::BlockEvent, claims::messages::ClaimEvent, routing::peers::NodeFacts};

#[derive(Clone, Debug)]
pub enum ClusterEvent {
    /// This node. It has no blocks if its Node is missing.
    Local(NodeFacts),
    /// Every other node. Until this has come, none is known to be gone.
    Peers(Listed<String, NodeFacts>),
    Peer(String, Option<NodeFacts>),
    Claims(ClaimEvent),
    Blocks(BlockEvent),
}
