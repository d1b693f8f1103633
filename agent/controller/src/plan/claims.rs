//! A claim after binding: its holder's node, its class's settings, and its end.

use berth_api::{
    crd::{IPAllocation, IPAllocationSpec, IPClaim, IPClaimStatus, IPClass},
    objects::MetadataExt,
};
use berth_ipam::scope;
use berth_proto::reason::Reason;

use super::{
    blocks,
    pools::create_allocation,
    reclaim::{Reclaim, is_retained_from},
    resolve::{belongs, reference},
    snapshot::Snapshot,
};
use crate::{
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

pub fn plan(snapshot: &Snapshot, claim: &IPClaim) -> Option<PlannedWrite> {
    if let Some(end) = blocks::end(snapshot, claim) {
        return Some(end);
    }
    let (metadata, objects) = (&claim.metadata, snapshot.objects);
    let Some(status) = claim.status.as_ref().filter(|status| status.address.is_some()) else {
        let is_over = metadata.is_deleting() && metadata.has_finalizer();
        return is_over.then(|| PlannedWrite::set_finalizer(Kind::Claim, metadata, false));
    };
    // Without its class and its allocation there is no telling whether the address must be retained.
    let must_wait = status.class_name.as_ref().is_some_and(|name| objects.classes.is_unreadable(name))
        || status.allocation.as_ref().is_some_and(|name| objects.allocations.is_unreadable(name));
    let allocation = status.allocation.as_ref().and_then(|name| objects.allocations.named(name));
    evict(snapshot, claim, status).or_else(|| match allocation {
        _ if must_wait => None,
        None => restore(snapshot, claim, status),
        Some(allocation) if metadata.is_deleting() => end(snapshot, claim, status, allocation),
        Some(allocation) => keep(snapshot, claim, status, allocation),
    })
}

fn class_of<'a>(snapshot: &Snapshot<'a>, status: &IPClaimStatus) -> Option<&'a IPClass> {
    snapshot.objects.classes.named(status.class_name.as_ref()?)
}

/// Copies what agents need of the class, so that they need not watch classes.
pub fn follow_class(snapshot: &Snapshot, status: &mut IPClaimStatus) {
    if let Some(class) = class_of(snapshot, status) {
        (status.masquerade, status.announce) = settings(class);
    }
}

fn settings(class: &IPClass) -> (Option<bool>, bool) {
    (Some(class.spec.masquerade != Some(false)), class.spec.announce)
}

/// Ends the hold of a node that an operator has declared off. One that is merely unreachable may still carry it.
fn evict(snapshot: &Snapshot, claim: &IPClaim, status: &IPClaimStatus) -> Option<PlannedWrite> {
    let holder = status.holder.as_ref()?;
    let (reason, how, precondition) =
        match snapshot.objects.node(&holder.node_name).filter(|it| it.uid == holder.node_uid) {
            None => (Reason::NodeGone, "was deleted", Precondition::Gone(holder.node_uid.clone())),
            Some(node) if node.is_out_of_service && !claim.is_block() => {
                (Reason::NodeOutOfService, "is out of service", Precondition::OutOfService)
            }
            Some(_) => return None,
        };
    let who = match claim.is_block() {
        true => "the block".into(),
        false if holder.is_gateway() => "the gateway".into(),
        false => format!("the pod {}", holder.pod_name),
    };
    let message = format!("{who} lost its hold, since the node {} {how}", holder.node_name);
    let (metadata, mut status) = (&claim.metadata, status.clone());
    status.clear_holder(reason, &message, snapshot.now);
    let write = PlannedWrite::status(Kind::Claim, metadata, status)
        .only_if(Kind::Node.key("", &holder.node_name), precondition);
    // Blocks go with every node that is scaled away, which is no cause for a warning.
    Some(if claim.is_block() {
        write
    } else {
        write.warn(Kind::Claim.key_of(metadata), metadata.uid(), reason, &message)
    })
}

/// Writes again an allocation that someone deleted.
fn restore(snapshot: &Snapshot, claim: &IPClaim, status: &IPClaimStatus) -> Option<PlannedWrite> {
    let pool = status.pool.clone()?;
    let unique_within = match snapshot.pool(&pool) {
        Some(pool) => pool.usage.unique_within.clone(),
        None => {
            snapshot.shape(status.class_name.as_ref()?).map(|it| Vec::from_iter(it.unique_within)).unwrap_or_default()
        }
    };
    let spec = IPAllocationSpec {
        address: status.address?,
        pool,
        class_name: status.class_name.clone(),
        scope: status.scope.clone(),
        claim: Some(reference(claim)),
        unique_within,
        ..IPAllocationSpec::default()
    };
    let metadata = &claim.metadata;
    let is_same =
        scope::project(&spec.scope, &spec.unique_within).is_ok() && Some(spec.lock_name()) == status.allocation;
    if is_same {
        return Some(
            create_allocation(&spec).only_if(Kind::Claim.key_of(metadata), Precondition::Exists(metadata.uid().into())),
        );
    }
    is_free_to_go(claim).then(|| PlannedWrite::set_finalizer(Kind::Claim, metadata, false))
}

fn keep(
    snapshot: &Snapshot,
    claim: &IPClaim,
    status: &IPClaimStatus,
    allocation: &IPAllocation,
) -> Option<PlannedWrite> {
    let metadata = &claim.metadata;
    if !metadata.has_finalizer() {
        return Some(PlannedWrite::set_finalizer(Kind::Claim, metadata, true));
    }
    // A stale view of the claim must not undo what `end` has written.
    if belongs(allocation, claim) && !is_retained_from(allocation, claim) {
        let recorded = Reclaim::recorded(allocation);
        let reclaim = Reclaim::of(snapshot, claim, status.class_name.as_deref(), recorded);
        if allocation.spec.retained.is_some() || (reclaim != recorded && !claim.is_block()) {
            return Some(reclaim.unwrap_or_else(Reclaim::cautious).write(allocation, None));
        }
    }
    class_of(snapshot, status).filter(|class| settings(class) != (status.masquerade, status.announce))?;
    let mut status = status.clone();
    follow_class(snapshot, &mut status);
    Some(PlannedWrite::status(Kind::Claim, metadata, status))
}

fn is_free_to_go(claim: &IPClaim) -> bool {
    claim.metadata.is_deleting() && claim.metadata.has_finalizer() && claim.holder().is_none()
}

/// Records on the allocation whether it is retained, and only then lets the claim go.
fn end(
    snapshot: &Snapshot,
    claim: &IPClaim,
    status: &IPClaimStatus,
    allocation: &IPAllocation,
) -> Option<PlannedWrite> {
    let metadata = &claim.metadata;
    if !is_free_to_go(claim) {
        return None;
    }
    let release = PlannedWrite::set_finalizer(Kind::Claim, metadata, false);
    if !belongs(allocation, claim) {
        // Under the same name, this is a view of the allocation from before the claim took it over.
        let is_stale = allocation
            .spec
            .claim
            .as_ref()
            .is_some_and(|it| (&*it.namespace, &*it.name) == (metadata.namespace(), metadata.name()));
        return (!is_stale).then_some(release);
    }
    let recorded = Reclaim::recorded(allocation);
    let reclaim =
        Reclaim::of(snapshot, claim, status.class_name.as_deref(), recorded).unwrap_or_else(Reclaim::cautious);
    Some(match (reclaim.retention(snapshot.now), allocation.spec.retained) {
        (None, None) if recorded.is_none_or(|it| it == reclaim) => release,
        (None, _) => reclaim.write(allocation, None),
        (Some(_), Some(_)) if is_retained_from(allocation, claim) => release,
        (Some(retention), _) => reclaim.write(allocation, Some((retention, metadata.uid()))),
    })
}
