//! The claims that berth makes for pods, StatefulSets' slots and IPAMClaims, and when they end.

use berth_api::crd::{FINALIZER, IPClaim, IPClaimSpec, ReclaimPolicy};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use serde_json::json;

use super::view::View;
use crate::{
    facts::PodFacts,
    step::{Expect, Kind, Meta, Step},
};

const MADE: &str = "berth.dev/made-for";
const SLOT: &str = "berth.dev/slot";

fn label<'a>(claim: &'a IPClaim, key: &str) -> Option<&'a String> {
    claim.metadata.labels.as_ref()?.get(key)
}

pub fn is_made(claim: &IPClaim) -> bool {
    label(claim, MADE).is_some()
}

pub fn owner(claim: &IPClaim) -> Option<&OwnerReference> {
    let kind = label(claim, MADE)?;
    claim.metadata.owner_references.iter().flatten().find(|owner| owner.kind == *kind)
}

/// The metadata of a claim made for the object of `kind` with this name and UID.
pub fn metadata(namespace: &str, claim: &str, kind: Kind, name: &str, uid: &str) -> ObjectMeta {
    let resource = kind.resource();
    let (api_version, name, uid) = (resource.api_version, name.into(), uid.into());
    ObjectMeta {
        name: Some(claim.into()),
        namespace: Some(namespace.into()),
        labels: Some([(MADE.into(), resource.kind.clone())].into()),
        owner_references: Some(vec![OwnerReference {
            api_version,
            kind: resource.kind,
            name,
            uid,
            ..Default::default()
        }]),
        finalizers: Some(vec![FINALIZER.into()]),
        ..ObjectMeta::default()
    }
}

pub fn plan(view: &View, steps: &mut Vec<Step>) {
    for pod in view.world.pods.all().filter(|pod| !pod.is_deleting && !pod.is_finished) {
        steps.extend(pod.wants.classes.iter().filter_map(|class| make(view, pod, class)));
    }
    steps.extend(view.world.claims.all().filter(|it| !it.metadata.is_deleting()).filter_map(|claim| end(view, claim)));
}

fn make(view: &View, pod: &PodFacts, class: &str) -> Option<Step> {
    let name = pod.identity.claim_for(class);
    let for_slot = |set: &OwnerReference| {
        let mut metadata = metadata(&pod.namespace, &name, Kind::StatefulSet, &set.name, &set.uid);
        let ordinal = pod.identity.name.rsplit('-').next().unwrap_or_default();
        metadata.labels.get_or_insert_default().insert(SLOT.into(), ordinal.into());
        metadata
    };
    if let Some(claim) = view.world.claims.get(&pod.namespace, &name) {
        // A StatefulSet that adopts orphaned pods adopts their claims too.
        let is_orphan = is_made(claim) && owner(claim).is_none_or(|owner| owner.kind == "Pod");
        let ObjectMeta { labels, owner_references, .. } = for_slot(pod.set.as_ref().filter(|_| is_orphan)?);
        let patch = json!({"metadata": {"labels": labels, "ownerReferences": owner_references}});
        let set = pod.set.as_ref()?;
        let step = Step::patch(Kind::Claim, &claim.metadata, patch);
        return Some(step.only_if(Kind::StatefulSet.key(&pod.namespace, &set.name), Expect::Live(set.uid.clone())));
    }
    // No later claim can have the name of one made for a single pod, so there is nothing to retain it for.
    let reclaim_policy = (!pod.identity.is_slot).then_some(ReclaimPolicy::Delete);
    let spec = IPClaimSpec { class_name: Some(class.into()), reclaim_policy, ..IPClaimSpec::default() };
    let for_pod = || metadata(&pod.namespace, &name, Kind::Pod, &pod.identity.name, &pod.uid);
    Some(Step::create(Kind::Claim, &pod.set.as_ref().map_or_else(for_pod, for_slot), spec))
}

fn end(view: &View, claim: &IPClaim) -> Option<Step> {
    let (owner, namespace, world) = (owner(claim)?, claim.metadata.namespace(), view.world);
    let delete = || Step::delete(Kind::Claim, &claim.metadata);
    let once_gone = |kind: Kind| delete().only_if(kind.key(namespace, &owner.name), Expect::Gone(owner.uid.clone()));
    match owner.kind.as_str() {
        "IPAMClaim" => {
            match world.ipam_claims.get(namespace, &owner.name).filter(|it| it.metadata.uid() == owner.uid) {
                Some(ipam) => ipam.metadata.is_deleting().then(delete),
                None => Some(once_gone(Kind::IpamClaim)),
            }
        }
        _ if !view.users_of(claim).is_empty() => None,
        "Pod" => match world.pods.get(namespace, &owner.name).filter(|pod| pod.uid == owner.uid) {
            Some(pod) => pod.is_finished.then(delete),
            None => Some(once_gone(Kind::Pod)),
        },
        "StatefulSet" => match world.sets.get(namespace, &owner.name).filter(|set| set.uid == owner.uid) {
            Some(set) => (!set.slots.contains(&label(claim, SLOT)?.parse().ok()?)).then(|| {
                delete().only_if(Kind::StatefulSet.key(namespace, &owner.name), Expect::Generation(set.generation))
            }),
            None => Some(once_gone(Kind::StatefulSet)),
        },
        _ => None,
    }
}
