//! The claims that berth generates for pods, StatefulSets' slots and IPAMClaims, and when they end.

use berth_api::{
    crd::{FINALIZER, IPClaim, IPClaimSpec, ReclaimPolicy},
    names::GENERATED_FOR,
    objects::MetadataExt,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use serde_json::json;

use super::snapshot::Snapshot;
use crate::{
    cache::facts::{PodFacts, generated_for},
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

/// A label on the claim of a StatefulSet's pod, with the pod's ordinal.
const SLOT: &str = "berth.dev/slot";

pub fn is_generated(claim: &IPClaim) -> bool {
    claim.metadata.label(GENERATED_FOR).is_some()
}

/// The metadata of a claim generated for the object of `kind` with this name and UID.
pub fn metadata(namespace: &str, claim: &str, kind: Kind, name: &str, uid: &str) -> ObjectMeta {
    let resource = kind.resource();
    let (api_version, name, uid) = (resource.api_version, name.into(), uid.into());
    ObjectMeta {
        name: Some(claim.into()),
        namespace: Some(namespace.into()),
        labels: Some([(GENERATED_FOR.into(), resource.kind.clone())].into()),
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

/// Creates the claims that a pod's classes call for.
pub fn claims_for(snapshot: &Snapshot, pod: &PodFacts) -> impl Iterator<Item = PlannedWrite> {
    let classes = pod.wants.classes.iter().filter(|_| !pod.is_deleting && !pod.has_ended);
    classes.filter_map(|class| generate(snapshot, pod, class))
}

fn generate(snapshot: &Snapshot, pod: &PodFacts, class: &str) -> Option<PlannedWrite> {
    let name = pod.identity.claim_for(class);
    let for_slot = |set: &OwnerReference| {
        let mut metadata = metadata(&pod.namespace, &name, Kind::StatefulSet, &set.name, &set.uid);
        let ordinal = pod.identity.name.rsplit('-').next().unwrap_or_default();
        metadata.labels.get_or_insert_default().insert(SLOT.into(), ordinal.into());
        metadata
    };
    if let Some(claim) = snapshot.objects.claims.get(&pod.namespace, &name) {
        // A StatefulSet that adopts orphaned pods adopts their claims too.
        let is_orphan = is_generated(claim) && generated_for(claim).is_none_or(|owner| owner.kind == "Pod");
        let ObjectMeta { labels, owner_references, .. } = for_slot(pod.set.as_ref().filter(|_| is_orphan)?);
        let patch = json!({"metadata": {"labels": labels, "ownerReferences": owner_references}});
        let set = pod.set.as_ref()?;
        let write = PlannedWrite::patch(Kind::Claim, &claim.metadata, patch);
        return Some(
            write.only_if(Kind::StatefulSet.key(&pod.namespace, &set.name), Precondition::Live(set.uid.clone())),
        );
    }
    // No later claim can have the name of one generated for a single pod, so there is nothing to retain it for.
    let reclaim_policy = (!pod.identity.is_slot).then_some(ReclaimPolicy::Delete);
    let spec = IPClaimSpec { class_name: Some(class.into()), reclaim_policy, ..IPClaimSpec::default() };
    let for_pod = || metadata(&pod.namespace, &name, Kind::Pod, &pod.identity.name, &pod.uid);
    let metadata = pod.set.as_ref().map_or_else(for_pod, for_slot);
    Some(PlannedWrite::create(Kind::Claim, &IPClaim { metadata, spec, status: None }))
}

/// Deletes a generated claim whose owner no longer needs it.
pub fn end(snapshot: &Snapshot, claim: &IPClaim) -> Option<PlannedWrite> {
    let (owner, namespace, objects) =
        (generated_for(claim).filter(|_| !claim.metadata.is_deleting())?, claim.metadata.namespace(), snapshot.objects);
    let delete = || PlannedWrite::delete(Kind::Claim, &claim.metadata);
    let once_gone =
        |kind: Kind| delete().only_if(kind.key(namespace, &owner.name), Precondition::Gone(owner.uid.clone()));
    match owner.kind.as_str() {
        "IPAMClaim" => {
            match objects.ipam_claims.get(namespace, &owner.name).filter(|it| it.metadata.uid() == owner.uid) {
                Some(ipam) => ipam.metadata.is_deleting().then(delete),
                None => Some(once_gone(Kind::IpamClaim)),
            }
        }
        _ if !snapshot.users_of(claim).is_empty() => None,
        "Pod" => match objects.pod(namespace, &owner.name).filter(|pod| pod.uid == owner.uid) {
            Some(pod) => pod.has_ended.then(delete),
            None => Some(once_gone(Kind::Pod)),
        },
        "StatefulSet" => match objects.sets.get(namespace, &owner.name).filter(|set| set.uid == owner.uid) {
            Some(set) => (!set.slots.contains(&claim.metadata.label(SLOT)?.parse().ok()?)).then(|| {
                delete()
                    .only_if(Kind::StatefulSet.key(namespace, &owner.name), Precondition::Generation(set.generation))
            }),
            None => Some(once_gone(Kind::StatefulSet)),
        },
        _ => None,
    }
}
