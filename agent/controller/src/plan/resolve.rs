//! From a claim to its class and its allocations.

use berth_api::{
    crd::{ClaimRef, IPAllocation, IPClaim, IPClass},
    objects::MetadataExt,
};
use berth_ipam::scope::Scope;
use berth_proto::{condition::State, net::Family, reason::Reason};

use super::{
    blocks,
    snapshot::{Snapshot, no_default_class},
};
use crate::cache::unreadable_class;

pub fn reference(claim: &IPClaim) -> ClaimRef {
    let metadata = &claim.metadata;
    ClaimRef { namespace: metadata.namespace().into(), name: metadata.name().into(), uid: metadata.uid().into() }
}

/// Whether the allocation is for this very claim, and not for an earlier one of its name.
pub fn belongs(allocation: &IPAllocation, claim: &IPClaim) -> bool {
    allocation.spec.claim.as_ref().is_some_and(|owner| owner.uid == claim.metadata.uid())
}

/// The class that an unbound claim draws on, if it may.
pub fn class_of<'a>(snapshot: &Snapshot<'a>, claim: &IPClaim) -> Result<&'a IPClass, State> {
    let family = Family::from(claim.spec.ip_family.unwrap_or_default());
    let class = match &claim.spec.class_name {
        Some(name) if snapshot.objects.classes.is_unreadable(name) => Err(unreadable_class(name)),
        Some(name) => snapshot
            .objects
            .classes
            .named(name)
            .ok_or_else(|| State::no(Reason::ClassNotFound, format!("there is no IPClass named {name}"))),
        None => snapshot.default_class(family).ok_or_else(|| no_default_class(&family.to_string())),
    }?;
    let (name, namespace) = (class.metadata.name(), claim.metadata.namespace());
    if claim.spec.ip_family.is_some_and(|family| family != class.spec.ip_family) {
        return Err(State::no(Reason::FamilyMismatch, format!("the class {name} is not of the family {family}")));
    }
    if let Some(refusal) = claim.is_block().then(|| blocks::refusal(snapshot, class)).flatten() {
        return Err(refusal);
    }
    let known = snapshot.objects.namespaces.named(namespace);
    match class.spec.namespace_selector.as_ref().is_none_or(|it| known.is_some_and(|known| it.matches(&known.labels))) {
        true => Ok(class),
        false => Err(State::no(
            Reason::NamespaceNotAllowed,
            format!("the namespaceSelector of the class {name} does not match the namespace {namespace}"),
        )),
    }
}

/// The labels that a node needs to carry the allocation. A role that the claim does not name came from a node, even
/// if this cache has no such node. A retained allocation may have it from the earlier claim instead.
pub fn node_selector(snapshot: &Snapshot, claim: &IPClaim, IPAllocation { spec, .. }: &IPAllocation) -> Scope {
    let mut selector = spec.scope.clone();
    selector.retain(|role, _| spec.retained.is_none() && !claim.spec.scope.contains_key(role));
    selector.into_iter().chain(snapshot.node_roles(&spec.scope)).collect()
}
