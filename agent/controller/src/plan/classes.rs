//! A class's status: whether a pool backs it, and how full its fullest scope is.

use std::collections::BTreeMap;

use berth_api::objects::MetadataExt;
use berth_ipam::scope::Scope;
use berth_proto::{
    condition::{READY, State},
    list,
    reason::Reason,
};

use super::{blocks, pool_state::PoolState, snapshot::Snapshot};
use crate::{kind::Kind, write::PlannedWrite};

pub fn plan(snapshot: &Snapshot, writes: &mut Vec<PlannedWrite>) {
    for class in snapshot.objects.classes.all() {
        let name = class.metadata.name();
        if snapshot.objects.classes.is_unreadable(name) {
            continue;
        }
        let open: Vec<_> = open_pools(snapshot, name).collect();
        let mut status = class.status.clone().unwrap_or_default();
        let (scope, used, capacity) = fullest(&open);
        status.pools = open.len().try_into().unwrap_or(u32::MAX);
        (status.fullest_scope, status.used, status.capacity) = (scope, used.to_string(), capacity.to_string());
        let state = blocks::class_fault(snapshot, class).unwrap_or_else(|| readiness(snapshot, name));
        status.conditions.set(READY, &state, snapshot.now);
        if class.status.as_ref() != Some(&status) {
            writes.push(PlannedWrite::status(Kind::Class, &class.metadata, status));
        }
    }
}

fn open_pools<'a>(snapshot: &'a Snapshot, class: &'a str) -> impl Iterator<Item = &'a PoolState<'a>> {
    snapshot.pools.iter().filter(move |pool| pool.state.holds && pool.serves(class))
}

fn readiness(snapshot: &Snapshot, class: &str) -> State {
    match snapshot.shape(class).map(|shape| shape.parent) {
        Err(fault) => fault,
        Ok(_) if open_pools(snapshot, class).next().is_some() => State::yes(Reason::PoolAvailable, ""),
        Ok(Some(parent)) if readiness(snapshot, &parent).holds => {
            State::yes(Reason::CarvedOnDemand, format!("its pools are carved from the class {parent}"))
        }
        Ok(Some(parent)) => State::no(Reason::NoPool, format!("no pool serves the parent class {parent}")),
        Ok(None) => State::no(Reason::NoPool, format!("no pool serves this class{}", closed_pools(snapshot, class))),
    }
}

/// The end of a message: the pools that name `class` but cannot serve it, with the reasons.
pub fn closed_pools(snapshot: &Snapshot, class: &str) -> String {
    let naming = snapshot.pools.iter().filter(|pool| pool.object.spec.class_names.iter().any(|name| name == class));
    let closed = naming.filter(|pool| !(pool.state.holds && pool.serves(class)));
    let reason = |pool: &PoolState| if pool.state.holds { Reason::ClassMismatch } else { pool.state.reason };
    let text = list(closed.take(8).map(|pool| format!("{} ({})", pool.name(), reason(pool))));
    if text.is_empty() { text } else { format!("; pools that name the class but cannot serve it: {text}") }
}

/// The scope with the largest share in use, its use and its capacity.
fn fullest(pools: &[&PoolState]) -> (Scope, u128, u128) {
    let (mut capacities, mut uses) = (BTreeMap::<_, u128>::new(), BTreeMap::<_, u128>::new());
    let anywhere = Scope::new();
    for pool in pools {
        let scope = &pool.object.spec.scope;
        let capacity = capacities.entry(scope).or_default();
        *capacity = capacity.saturating_add(pool.capacity());
        uses.entry((scope, &anywhere)).or_default();
        for (space, units) in &pool.usage.taken {
            *uses.entry((scope, space)).or_default() += units.count() as u128;
        }
    }
    let share = |(scope, used): (&Scope, u128)| used as f64 / capacities[scope].max(1) as f64;
    let most = uses.into_iter().max_by(|a, b| share((a.0.0, a.1)).total_cmp(&share((b.0.0, b.1))));
    let joined = |scope: &Scope, space: &Scope| scope.clone().into_iter().chain(space.clone()).collect();
    most.map(|((scope, space), used)| (joined(scope, space), used, capacities[scope])).unwrap_or_default()
}
