//! What a node writes to its Node and to the claims behind its blocks. Pure.

use berth_api::{
    crd::{Holder, IPClaim, IPClaimSpec},
    names::{IP_RESOURCE, NODE_BLOCK, RETIRED_POD_CIDRS},
    objects::MetadataExt,
};
use berth_proto::{
    condition::{PROGRAMMED, State},
    reason::Reason,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::{Value, json};

use crate::blocks::messages::{BlockRequest, Offer, OwnNode};

pub fn new_claim(name: &str, class: &str, node_name: &str, node_uid: &str) -> IPClaim {
    let mut claim = IPClaim::new(name, IPClaimSpec { class_name: Some(class.into()), ..IPClaimSpec::default() });
    claim.metadata.labels = Some([(NODE_BLOCK.into(), node_uid.into())].into());
    claim.metadata.owner_references = Some(vec![OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: node_name.into(),
        uid: node_uid.into(),
        ..OwnerReference::default()
    }]);
    claim
}

/// Returns whether the status is to be written. It is not if the request was for another version or claim.
pub fn change_status(claim: &mut IPClaim, request: &BlockRequest, node_name: &str, now: Timestamp) -> bool {
    let (metadata, status) = (&claim.metadata, claim.status.get_or_insert_default());
    let is_held = status.holder.as_ref().is_some_and(|holder| holder.node_name == node_name);
    match request {
        BlockRequest::Take { version, node_uid, .. } if metadata.version() == *version => {
            status.holder = Some(Holder::node_block(node_name, node_uid));
            status.conditions.set(
                PROGRAMMED,
                &State::no(Reason::Programming, format!("node {node_name} took this block")),
                now,
            );
        }
        BlockRequest::Show { version, .. } if metadata.version() == *version => {
            let state = State::yes(Reason::InSync, format!("it is a block of node {node_name}"));
            status.conditions.set(PROGRAMMED, &state, now);
        }
        BlockRequest::Return { uid, .. } if metadata.uid() == uid && is_held => {
            status.clear_holder(Reason::NoHolder, format!("node {node_name} returned this block"), now);
        }
        _ => return false,
    }
    true
}

/// A merge patch. None if the Node is right already, or is not the one that the offer is for.
pub fn node_patch(offer: &Offer, seen: &OwnNode) -> Option<Value> {
    let is_listed = offer.retired.iter().all(|cidr| seen.retired.contains(cidr));
    if offer.node_uid != seen.uid || (is_listed && [seen.capacity, seen.allocatable] == [Some(offer.capacity); 2]) {
        return None;
    }
    // The kubelet would take up to ten seconds to copy the capacity to where the scheduler looks.
    let amount = json!({IP_RESOURCE: offer.capacity.to_string()});
    let mut patch = json!({"metadata": {"uid": seen.uid}, "status": {"capacity": amount, "allocatable": amount}});
    if !is_listed {
        let retired: Vec<_> = offer.retired.iter().map(ToString::to_string).collect();
        patch["metadata"]["annotations"] = json!({RETIRED_POD_CIDRS: retired.join(",")});
    }
    Some(patch)
}

/// Whether the offer is a rise that pods may be waiting for. Where no pod requests the resource, none is, unless the
/// node had no room at all.
pub fn may_outrun_kubelet(offer: &Offer, seen: &OwnNode, requested: u64) -> bool {
    offer.node_uid == seen.uid
        && seen.allocatable.is_some_and(|old| old < offer.capacity && (requested > 0 || old == 0))
}

/// A merge patch that takes the resource off the Node.
pub fn withdrawal(seen: &OwnNode) -> Value {
    let nothing = json!({IP_RESOURCE: null});
    json!({"metadata": {"uid": seen.uid}, "status": {"capacity": nothing, "allocatable": nothing}})
}
