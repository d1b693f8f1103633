//! A pool's life: its finalizer, its reservations and its status.

use berth_api::{
    crd::{IPAllocation, IPAllocationSpec},
    objects::MetadataExt,
};
use berth_ipam::pool::Layout;
use berth_proto::{
    condition::{Condition, NEARLY_FULL, READY, State},
    reason::Reason,
};

use super::{pool_state::PoolState, snapshot::Snapshot};
use crate::{
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

/// In percent. A pool is nearly full from the first share, and until it is below the second.
const NEARLY_FULL_SHARE: [u128; 2] = [80, 75];
const MAX_REMAINING: usize = 32;

pub fn plan(snapshot: &Snapshot, writes: &mut Vec<PlannedWrite>) {
    for pool in &snapshot.pools {
        writes.extend(lifecycle(snapshot, pool).or_else(|| status(snapshot, pool)));
        reservations(snapshot, pool, writes);
    }
}

pub fn create_allocation(spec: &IPAllocationSpec) -> PlannedWrite {
    PlannedWrite::create(Kind::Allocation, &IPAllocation::new(&spec.lock_name(), spec.clone()))
}

fn lifecycle(snapshot: &Snapshot, pool: &PoolState) -> Option<PlannedWrite> {
    let (metadata, objects) = (&pool.object.metadata, snapshot.objects);
    if metadata.is_deleting() {
        let usage = pool.usage;
        let is_empty = usage.allocations.is_empty()
            && usage.reservations.is_empty()
            && usage.taken.is_empty()
            && usage.unreadable.is_empty();
        let carve =
            pool.carve().and_then(|it| objects.allocations.named(&it.name).filter(|own| own.metadata.uid() == it.uid));
        return (is_empty && metadata.has_finalizer()).then(|| match carve {
            Some(carve) => PlannedWrite::delete(Kind::Allocation, &carve.metadata),
            None => PlannedWrite::set_finalizer(Kind::Pool, metadata, false),
        });
    }
    if !metadata.has_finalizer() {
        return Some(PlannedWrite::set_finalizer(Kind::Pool, metadata, true));
    }
    // A carved pool goes with its allocation, its parent pool or its class.
    let (carve, delete) = (pool.carve()?, PlannedWrite::delete(Kind::Pool, metadata));
    if pool.state.reason == Reason::CarveLost {
        return Some(delete.only_if(Kind::Allocation.key("", &carve.name), Precondition::Gone(carve.uid.clone())));
    }
    let parent = objects.allocations.named(&carve.name).and_then(|it| objects.pools.named(&it.spec.pool));
    if parent.is_some_and(|parent| parent.metadata.is_deleting()) {
        return Some(delete);
    }
    let class = pool.object.spec.class_names.first().filter(|name| objects.classes.named(name).is_none())?;
    Some(delete.only_if(Kind::Class.key("", class), Precondition::Absent))
}

fn reservations(snapshot: &Snapshot, pool: &PoolState, writes: &mut Vec<PlannedWrite>) {
    let is_ending = pool.object.metadata.is_deleting() && pool.usage.allocations.is_empty();
    let is_stale = |name| is_ending || pool.reservations.as_ref().is_some_and(|wanted| !wanted.contains_key(name));
    let present = pool.usage.reservations.iter().filter_map(|name| snapshot.objects.allocations.named(name));
    let stale = present.filter(|allocation| is_stale(allocation.metadata.name()));
    writes.extend(stale.map(|allocation| PlannedWrite::delete(Kind::Allocation, &allocation.metadata)));
    let wanted = pool.reservations.iter().flatten().filter(|_| pool.is_accepted());
    let missing = wanted.filter(|(name, _)| snapshot.objects.allocations.named(name).is_none());
    writes.extend(missing.map(|(_, spec)| create_allocation(spec)));
}

fn status(snapshot: &Snapshot, pool: &PoolState) -> Option<PlannedWrite> {
    let (object, state) = (pool.object, &pool.state);
    let old = object.status.clone().unwrap_or_default();
    let mut status = old.clone();
    if state.reason == Reason::Preparing {
        status.allocation_length = pool.usage.layout.as_ref().map(Layout::length);
        status.unique_within = pool.usage.unique_within.clone();
    }
    status.used = pool.usage.used().to_string();
    status.capacity = pool.capacity().to_string();
    let shown = if object.spec.drain || object.metadata.is_deleting() { MAX_REMAINING } else { 0 };
    status.remaining = pool
        .allocations(snapshot.objects)
        .take(shown)
        .map(|it| format!("{} {}", it.spec.address, it.spec.owner()))
        .collect();
    status.conditions.set(READY, state, snapshot.now);
    let fullness = fullness(snapshot, pool, old.conditions.get(NEARLY_FULL));
    status.conditions.set(NEARLY_FULL, &fullness, snapshot.now);
    if status == old {
        return None;
    }
    // Two controllers may remember differently, so this alone is never a reason to write.
    status.resting = snapshot.releases.of(object).to_vec();
    let mut write = PlannedWrite::status(Kind::Pool, &object.metadata, status);
    let is_passing = [Reason::Preparing, Reason::Draining, Reason::Deleting].contains(&state.reason);
    let is_fault = (!state.holds && !is_passing) || state.reason == Reason::AddressInUse;
    for (kind, state, is_bad) in [(READY, state, is_fault), (NEARLY_FULL, &fullness, fullness.holds)] {
        if is_bad && old.conditions.get(kind).is_none_or(|old| old.reason != state.reason) {
            write =
                write.warn(Kind::Pool.key_of(&object.metadata), object.metadata.uid(), state.reason, &state.message);
        }
    }
    Some(write)
}

/// Its `NearlyFull` condition. A pool that gives out nothing cannot fill.
fn fullness(snapshot: &Snapshot, pool: &PoolState, old: Option<&Condition>) -> State {
    let share = NEARLY_FULL_SHARE[usize::from(old.is_some_and(|it| it.reason == Reason::MostlyUsed))];
    let cure = format!("add an IPPool for the class {}", pool.object.spec.class_names.join(" or "));
    if !pool.state.holds {
        State::no(Reason::HasRoom, "")
    } else if pool.usage.used() as u128 * 100 >= pool.capacity().saturating_mul(share) {
        State::yes(
            Reason::MostlyUsed,
            format!("the pool has reached {}% of its capacity; {cure}", NEARLY_FULL_SHARE[0]),
        )
    } else if snapshot.observed.running_out.contains(pool.name()) {
        State::yes(
            Reason::RunningOut,
            format!("at the rate of the last few hours, the pool will be full within a day; {cure}"),
        )
    } else {
        State::no(Reason::HasRoom, "")
    }
}
