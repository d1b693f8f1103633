//! Brings unbound claims to their addresses: an allocation first, then a compare-and-swap on the claim.
//!
//! An allocation that names an unbound claim is always used and never deleted, since another controller may be
//! binding it at that moment.

use std::collections::BTreeSet;

use berth_api::{
    crd::{IPAllocation, IPClaim},
    names::RECLAIM_POLICY,
    objects::MetadataExt,
};
use berth_ipam::scope::Scope;
use berth_proto::{
    condition::{ALLOCATED, PROGRAMMED, State},
    reason::Reason,
};
use serde_json::json;

use super::{
    allocator::{Allocator, Obstacle},
    claims, generated, ipam_claims,
    reclaim::Reclaim,
    resolve::{belongs, class_of, node_selector, reference},
    snapshot::Snapshot,
    topology::Topology,
};
use crate::{
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

/// The most new allocations in one plan, so that the first of many claims is bound before the last is looked at.
const MAX_NEW: usize = 32;

enum Progress<'a> {
    Allocated(&'a IPAllocation),
    /// This write gets it an allocation.
    Allocating(Box<PlannedWrite>),
}

pub fn plan<'a>(snapshot: &'a Snapshot<'a>, writes: &mut Vec<PlannedWrite>) {
    let mut unbound: Vec<_> =
        snapshot.index.unbound_claims.iter().filter_map(|name| snapshot.objects.claims.at(name)).collect();
    // Those that ask for an address go first, so that it is not given away by chance.
    unbound.sort_by_key(|claim| (claim.spec.address.is_none(), &claim.metadata.creation_timestamp));
    let (mut seen, mut allocator, mut topology) = (BTreeSet::new(), Allocator::new(snapshot), Topology::new(snapshot));
    for claim in unbound {
        let has_turn = allocator.count() < MAX_NEW || !snapshot.allocations_of(claim).is_empty();
        if has_turn
            && !seen.contains(claim.metadata.uid())
            && let Some(group) = group(snapshot, claim)
        {
            seen.extend(group.iter().map(|claim| claim.metadata.uid()));
            advance(snapshot, &mut allocator, &mut topology, &group, writes);
        }
    }
}

fn is_waiting(claim: &IPClaim) -> bool {
    claim.address().is_none() && !claim.metadata.is_deleting()
}

/// The unbound claims that get their addresses together or not at all. None while they are not all there.
fn group<'a>(snapshot: &Snapshot<'a>, claim: &'a IPClaim) -> Option<Vec<&'a IPClaim>> {
    if !generated::is_generated(claim) {
        return Some(vec![claim]);
    }
    let (namespace, name) = (claim.metadata.namespace(), claim.metadata.name());
    let names = snapshot.users_of(claim).iter().find_map(|user| {
        let names: Vec<_> = match user.pod.wants.ipam_claim.as_ref().filter(|_| user.is_indirect) {
            Some(ipam) => {
                let backing = ipam_claims::backing(snapshot, snapshot.objects.ipam_claims.get(namespace, ipam)?);
                backing.into_iter().map(|(name, _)| name).collect()
            }
            None => user.pod.wants.classes.iter().map(|class| user.pod.identity.claim_for(class)).collect(),
        };
        names.iter().any(|it| it == name).then_some(names)
    })?;
    let present = |name: &String| snapshot.objects.claims.get(namespace, name).filter(|it| !it.metadata.is_deleting());
    let members: Vec<_> = names.iter().map(present).collect::<Option<_>>()?;
    Some(members.into_iter().filter(|claim| is_waiting(claim)).collect())
}

fn advance<'a>(
    snapshot: &'a Snapshot<'a>,
    allocator: &mut Allocator<'a>,
    topology: &mut Topology<'a>,
    group: &[&'a IPClaim],
    writes: &mut Vec<PlannedWrite>,
) {
    let before = allocator.count();
    let outcomes: Vec<_> = group.iter().map(|claim| progress(snapshot, allocator, topology, claim)).collect();
    let refusal = group.iter().zip(&outcomes).find_map(|(claim, outcome)| match outcome {
        Err(Obstacle::Refused(state)) => Some(format!(
            "the same pod also needs the claim {}, which failed: {}",
            claim.metadata.name(),
            state.message
        )),
        _ => None,
    });
    if let Some(why) = refusal {
        allocator.roll_back(before);
        for (claim, outcome) in group.iter().zip(outcomes) {
            writes.extend(match outcome {
                Err(Obstacle::Refused(state)) => refuse(snapshot, claim, &state),
                // Only the claim's end makes it safe to free its allocation. It is generated again.
                Ok(Progress::Allocated(it)) if it.spec.retained.is_none() => {
                    Some(PlannedWrite::delete(Kind::Claim, &claim.metadata))
                }
                _ => refuse(snapshot, claim, &State::no(Reason::SiblingRefused, &why)),
            });
        }
        return;
    }
    let is_placed = outcomes.iter().all(Result::is_ok);
    let is_allocated = outcomes.iter().all(|outcome| matches!(outcome, Ok(Progress::Allocated(_))));
    for (claim, outcome) in group.iter().zip(outcomes) {
        let is_protected = claim.metadata.has_finalizer();
        writes.extend(
            (is_placed && !is_protected).then(|| PlannedWrite::set_finalizer(Kind::Claim, &claim.metadata, true)),
        );
        writes.extend(match outcome {
            Ok(Progress::Allocated(allocation)) if is_allocated && is_protected => {
                Some(bind(snapshot, claim, allocation))
            }
            Ok(Progress::Allocating(write)) if is_placed => Some(*write),
            Err(Obstacle::Wait(write)) => write.map(|write| *write),
            _ => None,
        });
    }
}

fn progress<'a>(
    snapshot: &'a Snapshot<'a>,
    allocator: &mut Allocator<'a>,
    topology: &mut Topology<'a>,
    claim: &'a IPClaim,
) -> Result<Progress<'a>, Obstacle> {
    let allocations = snapshot.allocations_of(claim);
    if let Some(own) = allocations.iter().filter(|it| belongs(it, claim)).min_by_key(|it| it.spec.retained.is_none()) {
        return Ok(Progress::Allocated(own));
    }
    // An earlier claim's allocation is about to be collected, or to turn out retained.
    if allocations.iter().any(|it| it.spec.retained.is_none()) {
        return Err(Obstacle::Wait(None));
    }
    let class = class_of(snapshot, claim)?.metadata.name();
    let known = known_scope(snapshot, allocator, topology, claim, class)?;
    let fits = |allocation: &&&IPAllocation| {
        let spec = &allocation.spec;
        spec.class_name.as_deref() == Some(class)
            && !claim.is_block()
            && spec.retained.is_some_and(|it| it.until.is_none_or(|until| until > snapshot.now))
            && claim.spec.address.is_none_or(|wanted| wanted == spec.address)
            && spec.scope.iter().all(|(role, value)| known.get(role).is_none_or(|it| it == value))
    };
    let write = match allocations.iter().filter(fits).max_by_key(|it| it.spec.retained.map(|it| it.since)) {
        Some(kept) => {
            PlannedWrite::patch(Kind::Allocation, &kept.metadata, json!({"spec": {"claim": reference(claim)}}))
                .only_if(Kind::Claim.key_of(&claim.metadata), Precondition::Live(claim.metadata.uid().into()))
        }
        None => {
            let mut spec = allocator.allocate(class, &known, claim.spec.address)?;
            spec.claim = Some(reference(claim));
            let mut allocation = IPAllocation::new(&spec.lock_name(), spec);
            // `Retain` is recorded after the binding, since an address that no claim ever had is not worth keeping.
            if Reclaim::of(snapshot, claim, Some(class), None) == Some(Reclaim::DELETE) {
                allocation.metadata.annotations = Some([(RECLAIM_POLICY.into(), "Delete".into())].into());
            }
            PlannedWrite::create(Kind::Allocation, &allocation)
        }
    };
    Ok(Progress::Allocating(Box::new(write)))
}

/// The claim's scope, over the labels of the node that it is a block of, or that its pod is on.
/// A gated pod is on none, so a topology domain is chosen for it.
fn known_scope<'a>(
    snapshot: &'a Snapshot<'a>,
    allocator: &mut Allocator<'a>,
    topology: &mut Topology<'a>,
    claim: &IPClaim,
    class: &'a str,
) -> Result<Scope, Obstacle> {
    let node = match claim.block_of() {
        Some(uid) => Some(snapshot.node_with_uid(uid).ok_or(Obstacle::Wait(None))?),
        None => snapshot.users_of(claim).iter().find_map(|user| snapshot.objects.node(user.pod.node.as_ref()?)),
    };
    let gated = snapshot.users_of(claim).into_iter().find(|user| user.pod.gate.is_some() && !user.pod.is_deleting);
    let domain = match (node, gated) {
        (Some(node), _) => node.labels.clone(),
        _ if !topology.matters(class, claim) => Scope::new(),
        (None, Some(user)) => topology.choose(allocator, user.pod)?,
        (None, None) if generated::is_generated(claim) => return Err(Obstacle::Wait(None)),
        (None, None) => Scope::new(),
    };
    Ok(domain.into_iter().chain(claim.spec.scope.clone()).collect())
}

fn bind(
    snapshot: &Snapshot,
    claim: &IPClaim,
    allocation @ IPAllocation { metadata, spec }: &IPAllocation,
) -> PlannedWrite {
    let mut status = claim.status.clone().unwrap_or_default();
    status.address = Some(spec.address);
    status.allocation = metadata.name.clone();
    status.class_name = spec.class_name.clone();
    status.pool = Some(spec.pool.clone());
    status.pool_prefix_length = snapshot.objects.pools.named(&spec.pool).map(|pool| pool.spec.cidr.0.prefix_len());
    status.scope = spec.scope.clone();
    status.node_selector = node_selector(snapshot, claim, allocation);
    status.shared = !spec.unique_within.is_empty() || claim.is_block();
    claims::follow_class(snapshot, &mut status);
    status.conditions.set(
        ALLOCATED,
        &State::yes(Reason::Bound, format!("{} from the pool {}", spec.address, spec.pool)),
        snapshot.now,
    );
    status.conditions.set(PROGRAMMED, &State::no(Reason::NoHolder, "no pod uses it"), snapshot.now);
    PlannedWrite::status(Kind::Claim, &claim.metadata, status)
}

fn refuse(snapshot: &Snapshot, claim: &IPClaim, state: &State) -> Option<PlannedWrite> {
    let (metadata, mut status) = (&claim.metadata, claim.status.clone().unwrap_or_default());
    if !status.conditions.set(ALLOCATED, state, snapshot.now) {
        return None;
    }
    let mut write = PlannedWrite::status(Kind::Claim, metadata, status);
    write = write.warn(Kind::Claim.key_of(metadata), metadata.uid(), state.reason, &state.message);
    let message = format!("the claim {} has no address: {}", metadata.name(), state.message);
    for user in snapshot.users_of(claim).iter().take(8).filter(|_| state.reason != Reason::SiblingRefused) {
        let pod = Kind::Pod.key(metadata.namespace(), &user.pod.identity.name);
        write = write.warn(pod, &user.pod.uid, Reason::ErrorAllocatingPod, &message);
    }
    Some(write)
}
