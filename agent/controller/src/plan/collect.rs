//! Deletes allocations that nothing can come to use, and mirrors the rest as IPAddress objects.

use std::collections::BTreeMap;

use berth_api::{
    crd::{IPAllocation, Purpose},
    names::MIRROR_LABEL,
};
use kube::api::ObjectMeta;
use serde_json::json;

use super::{binding::belongs, view::View};
use crate::step::{Expect, Kind, Meta, Step};

pub fn allocations(view: &View, steps: &mut Vec<Step>) {
    steps.extend(view.world.allocations.all().filter_map(|allocation| collect(view, allocation)));
}

fn collect(view: &View, allocation: &IPAllocation) -> Option<Step> {
    let (IPAllocation { metadata, spec }, world) = (allocation, view.world);
    let delete = || Step::delete(Kind::Allocation, metadata);
    let without_pool = |pool: &str| delete().only_if(Kind::Pool.key("", pool), Expect::Absent);
    match spec.purpose {
        Purpose::Reservation => world.pools.named(&spec.pool).is_none().then(|| without_pool(&spec.pool)),
        Purpose::PoolCarve => {
            let name = spec.carved_pool.as_ref()?;
            match view.stock(name) {
                // Another controller may be making the pool, so the prefix waits for it while its own pool lasts.
                None => {
                    world.pools.named(&spec.pool).is_none_or(|it| it.metadata.is_deleting()).then(|| without_pool(name))
                }
                Some(stock) if stock.carve().is_some_and(|carve| carve.uid == metadata.uid()) => None,
                Some(stock) => {
                    let winner = Expect::Exists(stock.pool.metadata.uid().into());
                    Some(delete().only_if(Kind::Pool.key("", name), winner))
                }
            }
        }
        Purpose::Claim => {
            let owner = spec.claim.as_ref()?;
            if spec.retained.is_some_and(|it| it.until.is_none_or(|until| until > view.now)) {
                return None;
            }
            // Neither a claim's binding nor its end can be undone, so these views cannot be too old.
            match world.claims.get(&owner.namespace, &owner.name).filter(|claim| belongs(allocation, claim)) {
                Some(claim) => (claim.status.as_ref()?.allocation.as_ref()? != metadata.name()).then(delete),
                None => Some(
                    delete().only_if(Kind::Claim.key(&owner.namespace, &owner.name), Expect::Gone(owner.uid.clone())),
                ),
            }
        }
    }
}

/// An address that several scopes have is mirrored for the first of them.
pub fn mirrors(view: &View, steps: &mut Vec<Step>) {
    let mut wanted = BTreeMap::new();
    for IPAllocation { spec, .. } in view.world.allocations.all() {
        let parent = match &spec.claim {
            Some(claim) => ("ipclaims", [claim.namespace.as_str(), &claim.name]),
            None => ("ippools", ["", spec.pool.as_str()]),
        };
        if let Some(address) = spec.address.single() {
            wanted.entry(address).or_insert(parent);
        }
    }
    for (name, mirror) in view.world.mirrors.entries() {
        let parent = name.parse().ok().and_then(|address| wanted.remove(&address));
        if parent.is_none_or(|(_, parent)| mirror.parent != parent) {
            steps.push(Step::delete(Kind::Mirror, &mirror.metadata));
        }
    }
    // They come last in a plan, so more than this would only be built and dropped.
    for (address, (resource, [namespace, name])) in wanted.into_iter().take(256) {
        let labels = Some([MIRROR_LABEL.map(String::from).into()].into());
        let metadata = ObjectMeta { name: Some(address.to_string()), labels, ..ObjectMeta::default() };
        let parent = json!({"group": "berth.dev", "resource": resource, "namespace": namespace, "name": name});
        steps.push(Step::create(Kind::Mirror, &metadata, json!({"parentRef": parent})));
    }
}
