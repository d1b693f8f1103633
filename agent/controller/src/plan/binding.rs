//! Brings unbound claims to their addresses: an allocation first, then a compare-and-swap on the claim.
//!
//! An allocation that names an unbound claim is always used and never deleted, since another controller may be
//! binding it at that moment.

use std::collections::BTreeSet;

use berth_api::crd::{ClaimRef, IPAllocation, IPClaim, IPClass};
use berth_ipam::scope::Scope;
use berth_proto::{
    condition::{ALLOCATED, PROGRAMMED, State},
    net::Family,
    reason::Reason,
};
use serde_json::json;

use super::{
    blocks, claims, ipam_claims, made,
    places::Places,
    placing::{Miss, Placer},
    pools::create_allocation,
    view::{View, no_default_class},
};
use crate::step::{Expect, Kind, Meta, Step};

/// The most new allocations in one plan, so that the first of many claims is bound before the last is looked at.
const MAX_NEW: usize = 32;

enum Progress<'a> {
    Allocated(&'a IPAllocation),
    /// This step gets it an allocation.
    Allocating(Box<Step>),
}

pub fn plan<'a>(view: &'a View<'a>, placer: &mut Placer<'a>, steps: &mut Vec<Step>) {
    let mut unbound: Vec<_> = view.world.claims.all().filter(|claim| is_waiting(claim)).collect();
    // Those that ask for an address go first, so that it is not given away by chance.
    unbound.sort_by_key(|claim| (claim.spec.address.is_none(), &claim.metadata.creation_timestamp));
    let (mut seen, mut places) = (BTreeSet::new(), Places::new(view));
    for claim in unbound {
        let has_turn = placer.count() < MAX_NEW || !view.allocations_of(claim).is_empty();
        if has_turn
            && !seen.contains(claim.metadata.uid())
            && let Some(group) = group(view, claim)
        {
            seen.extend(group.iter().map(|claim| claim.metadata.uid()));
            advance(view, placer, &mut places, &group, steps);
        }
    }
}

fn is_waiting(claim: &IPClaim) -> bool {
    claim.address().is_none() && !claim.metadata.is_deleting()
}

/// The unbound claims that get their addresses together or not at all. None while they are not all there.
fn group<'a>(view: &View<'a>, claim: &'a IPClaim) -> Option<Vec<&'a IPClaim>> {
    if !made::is_made(claim) {
        return Some(vec![claim]);
    }
    let (namespace, name) = (claim.metadata.namespace(), claim.metadata.name());
    let names = view.users_of(claim).iter().find_map(|user| {
        let names: Vec<_> = match user.pod.wants.ipam_claim.as_ref().filter(|_| user.is_indirect) {
            Some(ipam) => {
                let backing = ipam_claims::backing(view, view.world.ipam_claims.get(namespace, ipam)?);
                backing.into_iter().map(|(name, _)| name).collect()
            }
            None => user.pod.wants.classes.iter().map(|class| user.pod.identity.claim_for(class)).collect(),
        };
        names.iter().any(|it| it == name).then_some(names)
    })?;
    let present = |name: &String| view.world.claims.get(namespace, name).filter(|it| !it.metadata.is_deleting());
    let members: Vec<_> = names.iter().map(present).collect::<Option<_>>()?;
    Some(members.into_iter().filter(|claim| is_waiting(claim)).collect())
}

fn advance<'a>(
    view: &'a View<'a>,
    placer: &mut Placer<'a>,
    places: &mut Places<'a>,
    group: &[&'a IPClaim],
    steps: &mut Vec<Step>,
) {
    let before = placer.count();
    let outcomes: Vec<_> = group.iter().map(|claim| progress(view, placer, places, claim)).collect();
    let refusal = group.iter().zip(&outcomes).find_map(|(claim, outcome)| match outcome {
        Err(Miss::Refused(state)) => {
            Some(format!("{} is needed with it, and failed: {}", claim.metadata.name(), state.message))
        }
        _ => None,
    });
    if let Some(why) = refusal {
        placer.roll_back(before);
        for (claim, outcome) in group.iter().zip(outcomes) {
            steps.extend(match outcome {
                Err(Miss::Refused(state)) => refuse(view, claim, &state),
                // Only the claim's end makes it safe to free its allocation. It is made again.
                Ok(Progress::Allocated(it)) if it.spec.retained.is_none() => {
                    Some(Step::delete(Kind::Claim, &claim.metadata))
                }
                _ => refuse(view, claim, &State::no(Reason::SiblingRefused, &why)),
            });
        }
        return;
    }
    let is_placed = outcomes.iter().all(Result::is_ok);
    let is_allocated = outcomes.iter().all(|outcome| matches!(outcome, Ok(Progress::Allocated(_))));
    for (claim, outcome) in group.iter().zip(outcomes) {
        let is_protected = claim.metadata.is_protected();
        steps.extend((is_placed && !is_protected).then(|| Step::protect(Kind::Claim, &claim.metadata, true)));
        steps.extend(match outcome {
            Ok(Progress::Allocated(allocation)) if is_allocated && is_protected => Some(bind(view, claim, allocation)),
            Ok(Progress::Allocating(step)) if is_placed => Some(*step),
            Err(Miss::Wait(step)) => step.map(|step| *step),
            _ => None,
        });
    }
}

pub fn reference(claim: &IPClaim) -> ClaimRef {
    let metadata = &claim.metadata;
    ClaimRef { namespace: metadata.namespace().into(), name: metadata.name().into(), uid: metadata.uid().into() }
}

pub fn belongs(allocation: &IPAllocation, claim: &IPClaim) -> bool {
    allocation.spec.claim.as_ref().is_some_and(|owner| owner.uid == claim.metadata.uid())
}

fn progress<'a>(
    view: &'a View<'a>,
    placer: &mut Placer<'a>,
    places: &mut Places<'a>,
    claim: &'a IPClaim,
) -> Result<Progress<'a>, Miss> {
    let allocations = view.allocations_of(claim);
    if let Some(own) = allocations.iter().filter(|it| belongs(it, claim)).min_by_key(|it| it.spec.retained.is_none()) {
        return Ok(Progress::Allocated(own));
    }
    // An earlier claim's allocation is about to be collected, or to turn out retained.
    if allocations.iter().any(|it| it.spec.retained.is_none()) {
        return Err(Miss::Wait(None));
    }
    let class = class_of(view, claim)?.metadata.name();
    let known = known_scope(view, placer, places, claim, class)?;
    let fits = |allocation: &&&IPAllocation| {
        let spec = &allocation.spec;
        spec.class_name.as_deref() == Some(class)
            && !blocks::is_block(claim)
            && spec.retained.is_some_and(|it| it.until.is_none_or(|until| until > view.now))
            && claim.spec.address.is_none_or(|wanted| wanted == spec.address)
            && spec.scope.iter().all(|(role, value)| known.get(role).is_none_or(|it| it == value))
    };
    let step = match allocations.iter().filter(fits).max_by_key(|it| it.spec.retained.map(|it| it.since)) {
        Some(kept) => Step::patch(Kind::Allocation, &kept.metadata, json!({"spec": {"claim": reference(claim)}}))
            .only_if(Kind::Claim.key_of(&claim.metadata), Expect::Live(claim.metadata.uid().into())),
        None => {
            let mut spec = placer.place(class, &known, claim.spec.address)?;
            spec.claim = Some(reference(claim));
            create_allocation(&spec)
        }
    };
    Ok(Progress::Allocating(Box::new(step)))
}

pub fn class_of<'a>(view: &View<'a>, claim: &IPClaim) -> Result<&'a IPClass, State> {
    let family = Family::from(claim.spec.ip_family.unwrap_or_default());
    let class = match &claim.spec.class_name {
        Some(name) => view
            .world
            .classes
            .named(name)
            .ok_or_else(|| State::no(Reason::ClassNotFound, format!("there is no IPClass named {name}"))),
        None => view.default_class(family).ok_or_else(|| no_default_class(&family.to_string())),
    }?;
    let (name, namespace) = (class.metadata.name(), claim.metadata.namespace());
    if claim.spec.ip_family.is_some_and(|family| family != class.spec.ip_family) {
        return Err(State::no(Reason::FamilyMismatch, format!("the class {name} is not of the family {family}")));
    }
    if let Some(refusal) = blocks::is_block(claim).then(|| blocks::refusal(view, class)).flatten() {
        return Err(refusal);
    }
    let labels = view.world.namespaces.named(namespace);
    match class.spec.namespace_selector.as_ref().is_none_or(|it| labels.is_some_and(|labels| it.matches(labels))) {
        true => Ok(class),
        false => Err(State::no(
            Reason::NamespaceNotAllowed,
            format!("the namespaceSelector of the class {name} does not match the namespace {namespace}"),
        )),
    }
}

/// The claim's scope, over the labels of the node that it is a block of, or that its pod is on.
/// A gated pod is on none, so a place is chosen for it.
fn known_scope<'a>(
    view: &'a View<'a>,
    placer: &mut Placer<'a>,
    places: &mut Places<'a>,
    claim: &IPClaim,
    class: &'a str,
) -> Result<Scope, Miss> {
    let node = match claim.block_of() {
        Some(uid) => Some(view.node_with_uid(uid).ok_or(Miss::Wait(None))?),
        None => view.users_of(claim).iter().find_map(|user| view.world.nodes.named(user.pod.node.as_ref()?)),
    };
    let gated = view.users_of(claim).iter().find(|user| user.pod.gate.is_some() && !user.pod.is_deleting);
    let place = match (node, gated) {
        (Some(node), _) => node.labels.clone(),
        _ if !places.matters(class, claim) => Scope::new(),
        (None, Some(user)) => places.choose(placer, user.pod)?,
        (None, None) if made::is_made(claim) => return Err(Miss::Wait(None)),
        (None, None) => Scope::new(),
    };
    Ok(place.into_iter().chain(claim.spec.scope.clone()).collect())
}

/// The labels that a node needs to carry the allocation. A role that the claim does not name came from a node, even
/// if this view has no such node. A retained allocation may have it from the earlier claim instead.
pub fn node_selector(view: &View, claim: &IPClaim, IPAllocation { spec, .. }: &IPAllocation) -> Scope {
    let mut selector = spec.scope.clone();
    selector.retain(|role, _| spec.retained.is_none() && !claim.spec.scope.contains_key(role));
    selector.into_iter().chain(view.of_nodes(&spec.scope)).collect()
}

fn bind(view: &View, claim: &IPClaim, allocation @ IPAllocation { metadata, spec }: &IPAllocation) -> Step {
    let mut status = claim.status.clone().unwrap_or_default();
    status.address = Some(spec.address);
    status.allocation = metadata.name.clone();
    status.class_name = spec.class_name.clone();
    status.pool = Some(spec.pool.clone());
    status.pool_prefix_length = view.world.pools.named(&spec.pool).map(|pool| pool.spec.cidr.0.prefix_len());
    status.scope = spec.scope.clone();
    status.node_selector = node_selector(view, claim, allocation);
    status.shared = !spec.unique_within.is_empty() || blocks::is_block(claim);
    claims::follow_class(view, &mut status);
    status.conditions.set(
        ALLOCATED,
        &State::yes(Reason::Bound, format!("{} from the pool {}", spec.address, spec.pool)),
        view.now,
    );
    status.conditions.set(PROGRAMMED, &State::no(Reason::NoHolder, "no pod uses it"), view.now);
    Step::status(Kind::Claim, &claim.metadata, status)
}

fn refuse(view: &View, claim: &IPClaim, state: &State) -> Option<Step> {
    let (metadata, mut status) = (&claim.metadata, claim.status.clone().unwrap_or_default());
    if !status.conditions.set(ALLOCATED, state, view.now) {
        return None;
    }
    let mut step = Step::status(Kind::Claim, metadata, status);
    step = step.warn(Kind::Claim.key_of(metadata), metadata.uid(), state.reason, &state.message);
    let message = format!("the claim {} has no address: {}", metadata.name(), state.message);
    for user in view.users_of(claim).iter().take(8).filter(|_| state.reason != Reason::SiblingRefused) {
        let pod = Kind::Pod.key(metadata.namespace(), &user.pod.identity.name);
        step = step.warn(pod, &user.pod.uid, Reason::ErrorAllocatingPod, &message);
    }
    Some(step)
}
