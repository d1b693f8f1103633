//! Makes a claim for each address that a policy asks for, and deletes those that none does.
//!
//! They have no owner, because the garbage collector would free an address that a gateway still serves.

use std::time::Instant;

use berth_api::{
    crd::{FINALIZER, IPClaim, IPClaimSpec},
    names::{EGRESS_POLICY, NAMESPACE},
    objects::MetadataExt,
};
use kube::api::ObjectMeta;

use super::{all_claims, gateways::Gateways};
use crate::{
    cache::Objects,
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

pub fn plan(objects: &Objects, gateways: &Gateways, now: Instant) -> Vec<PlannedWrite> {
    let mut writes = Vec::new();
    for policy in objects.egress_policies.all() {
        for (name, request) in
            policy.claims().into_iter().filter(|(name, _)| objects.claims.get(NAMESPACE, name).is_none())
        {
            let metadata = ObjectMeta {
                name: Some(name),
                namespace: Some(NAMESPACE.into()),
                annotations: Some([(EGRESS_POLICY.into(), policy.metadata.name().into())].into()),
                finalizers: Some(vec![FINALIZER.into()]),
                ..ObjectMeta::default()
            };
            let (class_name, address, scope) =
                (Some(request.class_name.clone()), request.address, request.scope.clone());
            let spec = IPClaimSpec { class_name, address, scope, ..IPClaimSpec::default() };
            writes.push(PlannedWrite::create(Kind::Claim, &IPClaim { metadata, spec, status: None }));
        }
    }
    for claim in all_claims(objects).filter(|claim| !claim.metadata.is_deleting() && is_unwanted(objects, claim)) {
        let is_free = claim.holder().is_none() && claim.address().is_none_or(|it| gateways.is_free(it.0.addr(), now));
        writes.extend(
            is_free.then(|| if_policy_is_as_known(objects, claim, PlannedWrite::delete(Kind::Claim, &claim.metadata))),
        );
    }
    writes
}

pub fn is_unwanted(objects: &Objects, claim: &IPClaim) -> bool {
    let (policies, name) = (&objects.egress_policies, claim.egress_policy().unwrap_or_default());
    let is_asked_for =
        policies.named(name).is_some_and(|it| it.claims().iter().any(|(own, _)| own == claim.metadata.name()));
    claim.metadata.is_deleting() || !(is_asked_for || policies.is_unreadable(name))
}

/// The cache may lack a policy that exists, as when the first list has failed.
pub fn if_policy_is_as_known(objects: &Objects, claim: &IPClaim, write: PlannedWrite) -> PlannedWrite {
    let name = claim.egress_policy().unwrap_or_default();
    let known = objects
        .egress_policies
        .named(name)
        .map_or(Precondition::Absent, |it| Precondition::Generation(it.generation()));
    write.only_if(Kind::EgressPolicy.key("", name), known)
}
