//! Deletes allocations that nothing can come to use, and mirrors the rest as IPAddress objects.

use std::net::IpAddr;

use berth_api::{
    crd::{IPAllocation, IPAllocationSpec, Purpose},
    names::MIRROR_LABEL,
    objects::MetadataExt,
    watch::Name,
};
use k8s_openapi::api::networking::v1::{IPAddress, IPAddressSpec, ParentReference};
use kube::api::ObjectMeta;

use super::{reclaim::Reclaim, resolve::belongs, snapshot::Snapshot};
use crate::{
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

pub fn allocation(snapshot: &Snapshot, allocation: &IPAllocation) -> Option<PlannedWrite> {
    let (IPAllocation { metadata, spec }, objects) = (allocation, snapshot.objects);
    let delete = || PlannedWrite::delete(Kind::Allocation, metadata);
    let without_pool = |pool: &str| delete().only_if(Kind::Pool.key("", pool), Precondition::Absent);
    match spec.purpose {
        Purpose::Reservation => objects.pools.named(&spec.pool).is_none().then(|| without_pool(&spec.pool)),
        Purpose::PoolCarve => {
            let name = spec.carved_pool.as_ref()?;
            match snapshot.pool(name) {
                // Another controller may be making the pool, so the prefix waits for it while its own pool lasts.
                None => objects
                    .pools
                    .named(&spec.pool)
                    .is_none_or(|it| it.metadata.is_deleting())
                    .then(|| without_pool(name)),
                Some(pool) if pool.carve().is_some_and(|carve| carve.uid == metadata.uid()) => None,
                Some(pool) => {
                    let winner = Precondition::Exists(pool.object.metadata.uid().into());
                    Some(delete().only_if(Kind::Pool.key("", name), winner))
                }
            }
        }
        Purpose::Claim => {
            let owner = spec.claim.as_ref()?;
            if spec.retained.is_some_and(|it| it.until.is_none_or(|until| until > snapshot.now)) {
                return None;
            }
            // Neither a claim's binding nor its end can be undone, so these views cannot be too old.
            match objects.claims.get(&owner.namespace, &owner.name).filter(|claim| belongs(allocation, claim)) {
                Some(claim) => (claim.status.as_ref()?.allocation.as_ref()? != metadata.name()).then(delete),
                None => {
                    // Someone may have removed the claim's finalizer.
                    let reclaim = Reclaim::recorded(allocation).filter(|_| spec.retained.is_none());
                    let retain = reclaim
                        .and_then(|it| Some(it.write(allocation, Some((it.retention(snapshot.now)?, &owner.uid)))));
                    let claim = Kind::Claim.key(&owner.namespace, &owner.name);
                    Some(retain.unwrap_or_else(delete).only_if(claim, Precondition::Gone(owner.uid.clone())))
                }
            }
        }
    }
}

/// An address that several scopes have is mirrored for the first of them.
pub fn mirror(snapshot: &Snapshot, name: &str) -> Option<PlannedWrite> {
    let (objects, address) = (snapshot.objects, name.parse::<IpAddr>().ok());
    let mut unreadable =
        objects.allocations.unreadable.iter().filter_map(|it| IPAllocationSpec::address_of(&it.name)?.single());
    if unreadable.any(|it| Some(it) == address) {
        return None;
    }
    let first = address.and_then(|address| snapshot.index.allocations_by_address.get(&address).first());
    let wanted =
        first.and_then(|name| objects.allocations.named(name)).map(|IPAllocation { spec, .. }| match &spec.claim {
            Some(claim) => ("ipclaims", Name::new(&claim.namespace, &claim.name)),
            None => ("ippools", Name::new("", &spec.pool)),
        });
    if let Some(mirror) = objects.mirrors.named(name) {
        let is_wrong = wanted.is_none_or(|(_, parent)| parent != mirror.parent);
        let metadata = ObjectMeta { uid: Some(mirror.uid.clone()), ..objects.mirrors.metadata("", name)? };
        return is_wrong.then(|| PlannedWrite::delete(Kind::Mirror, &metadata));
    }
    let (resource, parent) = wanted?;
    let parent_ref = ParentReference {
        group: Some("berth.dev".into()),
        resource: resource.into(),
        namespace: Some(parent.namespace),
        name: parent.name,
    };
    let labels = Some([MIRROR_LABEL.map(String::from).into()].into());
    let metadata = ObjectMeta { name: Some(name.into()), labels, ..ObjectMeta::default() };
    Some(PlannedWrite::create(Kind::Mirror, &IPAddress { metadata, spec: Some(IPAddressSpec { parent_ref }) }))
}
