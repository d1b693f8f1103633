//! Node blocks: claims that agents make for their own Nodes, and that last no longer than those.
//!
//! An agent serves a block from its store, with no word from the API. So nothing but the agent, a cleanup of its node
//! or the end of its Node takes a block away: a node that was only out of service may come back and use it.

use berth_api::{
    crd::{IPClaim, IPClass},
    names::IS_NODE_BLOCK_CLASS,
    objects::MetadataExt,
};
use berth_proto::{condition::State, reason::Reason};

use super::snapshot::Snapshot;
use crate::{
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

/// Why a class that is marked for node blocks cannot give any.
pub fn class_fault(snapshot: &Snapshot, class: &IPClass) -> Option<State> {
    let shape = snapshot.shape(class.metadata.name()).ok().filter(|_| class.is_for_node_blocks())?;
    let why = if shape.length == shape.family.pick(32, 128) {
        format!("needs a prefixLength below {}, such as {}", shape.length, shape.length - 3)
    } else if !shape.unique_within.is_empty() {
        "must have no uniqueWithin, nor inherit one, since two nodes would get the same block".into()
    } else {
        return None;
    };
    let message = format!("the node-block class {} {why}; delete it and create it again", class.metadata.name());
    Some(State::no(Reason::InvalidNodeBlockClass, message))
}

/// Why a node cannot have a block of this class.
pub fn refusal(snapshot: &Snapshot, class: &IPClass) -> Option<State> {
    if class.is_for_node_blocks() {
        return class_fault(snapshot, class);
    }
    let why = format!("the class {} lacks the annotation {IS_NODE_BLOCK_CLASS}: \"true\"", class.metadata.name());
    Some(State::no(Reason::NotNodeBlockClass, why))
}

/// Deletes the claim of a Node that has gone. Its hold ends after that, as any other does.
pub fn end(snapshot: &Snapshot, claim: &IPClaim) -> Option<PlannedWrite> {
    let uid = claim.block_of().filter(|uid| !claim.metadata.is_deleting() && snapshot.node_with_uid(uid).is_none())?;
    let owner = claim.metadata.owner_references.iter().flatten().find(|owner| owner.uid == uid);
    let delete = PlannedWrite::delete(Kind::Claim, &claim.metadata);
    // An orphan that no node holds has no name to confirm, and no user to harm.
    Some(match owner.map(|owner| &owner.name).or(claim.holder().map(|holder| &holder.node_name)) {
        Some(node) => delete.only_if(Kind::Node.key("", node), Precondition::Gone(uid.into())),
        None => delete,
    })
}
