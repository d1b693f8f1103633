//! A claim after binding: its holder's node, its class's settings, and its end.

use berth_api::crd::{IPAllocation, IPAllocationSpec, IPClaim, IPClaimStatus, IPClass, ReclaimPolicy, Retention};
use berth_ipam::scope;
use berth_policy::masquerade::duration;
use berth_proto::reason::Reason;
use serde_json::json;

use super::{
    binding::{belongs, reference},
    blocks,
    pools::create_allocation,
    view::View,
};
use crate::step::{Expect, Kind, Meta, Step};

/// On an allocation: the UID of the claim whose deletion began its retention.
const RETAINED_FROM: &str = "berth.dev/retained-from";

pub fn plan(view: &View, steps: &mut Vec<Step>) {
    for claim in view.world.claims.all() {
        if let Some(end) = blocks::end(view, claim) {
            steps.push(end);
            continue;
        }
        let metadata = &claim.metadata;
        let Some(status) = claim.status.as_ref().filter(|status| status.address.is_some()) else {
            let is_over = metadata.is_deleting() && metadata.is_protected();
            steps.extend(is_over.then(|| Step::protect(Kind::Claim, metadata, false)));
            continue;
        };
        let allocation = status.allocation.as_ref().and_then(|name| view.world.allocations.named(name));
        steps.extend(evict(view, claim, status).or_else(|| match allocation {
            None => restore(view, claim, status),
            Some(allocation) if metadata.is_deleting() => end(view, claim, status, allocation),
            Some(allocation) => keep(view, claim, status, allocation),
        }));
    }
}

fn class_of<'a>(view: &View<'a>, status: &IPClaimStatus) -> Option<&'a IPClass> {
    view.world.classes.named(status.class_name.as_ref()?)
}

/// Copies what agents need of the class, so that they need not watch classes.
pub fn follow_class(view: &View, status: &mut IPClaimStatus) {
    if let Some(class) = class_of(view, status) {
        (status.masquerade, status.announce) = settings(class);
    }
}

fn settings(class: &IPClass) -> (Option<bool>, bool) {
    (Some(class.spec.masquerade != Some(false)), class.spec.announce)
}

/// Ends the hold of a node that an operator has declared off. One that is merely unreachable may still carry it.
fn evict(view: &View, claim: &IPClaim, status: &IPClaimStatus) -> Option<Step> {
    let holder = status.holder.as_ref()?;
    let (reason, how, expect) = match view.world.nodes.named(&holder.node_name).filter(|it| it.uid == holder.node_uid) {
        None => (Reason::NodeGone, "was deleted", Expect::Gone(holder.node_uid.clone())),
        Some(node) if node.is_out_of_service && !blocks::is_block(claim) => {
            (Reason::NodeOutOfService, "is out of service", Expect::OutOfService)
        }
        Some(_) => return None,
    };
    let who = if blocks::is_block(claim) { "the block".into() } else { format!("the pod {}", holder.pod_name) };
    let message = format!("{who} lost its hold, since the node {} {how}", holder.node_name);
    let (metadata, mut status) = (&claim.metadata, status.clone());
    status.clear_holder(reason, &message, view.now);
    let step = Step::status(Kind::Claim, metadata, status).only_if(Kind::Node.key("", &holder.node_name), expect);
    // Blocks go with every node that is scaled away, which is no cause for a warning.
    Some(if blocks::is_block(claim) {
        step
    } else {
        step.warn(Kind::Claim.key_of(metadata), metadata.uid(), reason, &message)
    })
}

/// Writes again an allocation that someone deleted.
fn restore(view: &View, claim: &IPClaim, status: &IPClaimStatus) -> Option<Step> {
    let pool = status.pool.clone()?;
    let unique_within = match view.stock(&pool) {
        Some(stock) => stock.unique_within.clone(),
        None => view.shape(status.class_name.as_ref()?).map(|it| Vec::from_iter(it.unique_within)).unwrap_or_default(),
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
            create_allocation(&spec).only_if(Kind::Claim.key_of(metadata), Expect::Exists(metadata.uid().into())),
        );
    }
    is_free_to_go(claim).then(|| Step::protect(Kind::Claim, metadata, false))
}

fn keep(view: &View, claim: &IPClaim, status: &IPClaimStatus, allocation: &IPAllocation) -> Option<Step> {
    let metadata = &claim.metadata;
    if !metadata.is_protected() {
        return Some(Step::protect(Kind::Claim, metadata, true));
    }
    // A stale view of the claim must not undo what `end` has written.
    if belongs(allocation, claim) && allocation.spec.retained.is_some() && !is_retained_from(allocation, claim) {
        return Some(retain(allocation, claim, None));
    }
    class_of(view, status).filter(|class| settings(class) != (status.masquerade, status.announce))?;
    let mut status = status.clone();
    follow_class(view, &mut status);
    Some(Step::status(Kind::Claim, metadata, status))
}

fn is_free_to_go(claim: &IPClaim) -> bool {
    claim.metadata.is_deleting() && claim.metadata.is_protected() && claim.holder().is_none()
}

fn is_retained_from(allocation: &IPAllocation, claim: &IPClaim) -> bool {
    allocation.metadata.annotations.as_ref().and_then(|all| all.get(RETAINED_FROM)) == claim.metadata.uid.as_ref()
}

fn retain(allocation: &IPAllocation, claim: &IPClaim, retention: Option<Retention>) -> Step {
    // A merge patch needs the null to drop an earlier end.
    let retained = retention.map(|it| json!({"since": it.since, "until": it.until}));
    let annotations = json!({RETAINED_FROM: retention.map(|_| claim.metadata.uid())});
    let patch = json!({"metadata": {"annotations": annotations}, "spec": {"retained": retained}});
    Step::patch(Kind::Allocation, &allocation.metadata, patch)
}

/// Records on the allocation whether it is retained, and only then lets the claim go.
fn end(view: &View, claim: &IPClaim, status: &IPClaimStatus, allocation: &IPAllocation) -> Option<Step> {
    let (metadata, class) = (&claim.metadata, class_of(view, status).map(|class| &class.spec));
    if !is_free_to_go(claim) {
        return None;
    }
    let policy = claim.spec.reclaim_policy.or(class.map(|class| class.reclaim_policy));
    let policy = policy.filter(|_| !blocks::is_block(claim)).unwrap_or(ReclaimPolicy::Delete);
    let release = Step::protect(Kind::Claim, metadata, false);
    if !belongs(allocation, claim) {
        // Under the same name, this is a view of the allocation from before the claim took it over.
        let is_stale = allocation
            .spec
            .claim
            .as_ref()
            .is_some_and(|it| (&*it.namespace, &*it.name) == (metadata.namespace(), metadata.name()));
        return (!is_stale).then_some(release);
    }
    Some(match (policy, allocation.spec.retained) {
        (ReclaimPolicy::Delete, None) => release,
        (ReclaimPolicy::Delete, Some(_)) => retain(allocation, claim, None),
        (ReclaimPolicy::Retain, Some(_)) if is_retained_from(allocation, claim) => release,
        (ReclaimPolicy::Retain, _) => {
            let lease = class.and_then(|class| duration::parse(class.retention_lease.as_ref()?));
            let until = lease.and_then(|lease| view.now.checked_add(lease).ok());
            retain(allocation, claim, Some(Retention { since: view.now, until }))
        }
    })
}
