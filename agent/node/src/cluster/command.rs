//! What the node asks of the API server.

use berth_proto::attachment::{Key, PodRef};

use crate::{
    blocks::messages::{BlockRequest, Offer},
    claims::messages::{ClaimName, ClaimWrite},
};

#[derive(Clone, Debug)]
pub enum ApiCommand {
    /// Take the holds of all the claims that the pod names.
    Take { ticket: u64, key: Key, pod: PodRef },
    /// Write to a claim that this node holds, unless it has changed since `version`.
    Write { claim: ClaimName, version: u64, what: ClaimWrite },
    /// Keep the Node saying this.
    Offer(Offer),
    /// All that is to be done about the node's blocks, in place of the last such command.
    Blocks(Vec<BlockRequest>),
}
