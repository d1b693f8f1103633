//! A pool's life: its finalizer, its reservations and its status.

use berth_api::crd::{IPAllocationSpec, Purpose};
use berth_ipam::pool::Layout;
use berth_proto::reason::Reason;
use kube::api::ObjectMeta;

use super::{stock::Stock, view::View};
use crate::step::{Expect, Kind, Meta, Step};

pub const READY: &str = "Ready";
const MAX_REMAINING: usize = 32;

pub fn plan(view: &View, steps: &mut Vec<Step>) {
    for stock in &view.stocks {
        steps.extend(life(view, stock).or_else(|| status(view, stock)));
        reservations(view, stock, steps);
    }
}

pub fn create_allocation(spec: &IPAllocationSpec) -> Step {
    Step::create(Kind::Allocation, &ObjectMeta { name: Some(spec.lock_name()), ..ObjectMeta::default() }, spec)
}

fn life(view: &View, stock: &Stock) -> Option<Step> {
    let (metadata, world) = (&stock.pool.metadata, view.world);
    if metadata.is_deleting() {
        let is_empty = stock.allocations.is_empty() && stock.taken.is_empty();
        let carve =
            stock.carve().and_then(|it| world.allocations.named(&it.name).filter(|own| own.metadata.uid() == it.uid));
        return (is_empty && metadata.is_protected()).then(|| match carve {
            Some(carve) => Step::delete(Kind::Allocation, &carve.metadata),
            None => Step::protect(Kind::Pool, metadata, false),
        });
    }
    if !metadata.is_protected() {
        return Some(Step::protect(Kind::Pool, metadata, true));
    }
    // A carved pool goes with its allocation, its parent pool or its class.
    let (carve, delete) = (stock.carve()?, Step::delete(Kind::Pool, metadata));
    if stock.state.reason == Reason::CarveLost {
        return Some(delete.only_if(Kind::Allocation.key("", &carve.name), Expect::Gone(carve.uid.clone())));
    }
    let parent = world.allocations.named(&carve.name).and_then(|it| world.pools.named(&it.spec.pool));
    if parent.is_some_and(|parent| parent.metadata.is_deleting()) {
        return Some(delete);
    }
    let class = stock.pool.spec.class_names.first().filter(|name| world.classes.named(name).is_none())?;
    Some(delete.only_if(Kind::Class.key("", class), Expect::Absent))
}

fn reservations(view: &View, stock: &Stock, steps: &mut Vec<Step>) {
    let is_ending = stock.pool.metadata.is_deleting() && stock.tenants().next().is_none();
    let is_stale = |name| is_ending || stock.reservations.as_ref().is_some_and(|wanted| !wanted.contains_key(name));
    let present = stock.allocations.iter().filter(|allocation| allocation.spec.purpose == Purpose::Reservation);
    let stale = present.filter(|allocation| is_stale(allocation.metadata.name()));
    steps.extend(stale.map(|allocation| Step::delete(Kind::Allocation, &allocation.metadata)));
    let wanted = stock.reservations.iter().flatten().filter(|_| stock.is_accepted());
    let missing = wanted.filter(|(name, _)| view.world.allocations.named(name).is_none());
    steps.extend(missing.map(|(_, spec)| create_allocation(spec)));
}

fn status(view: &View, stock: &Stock) -> Option<Step> {
    let (pool, state) = (stock.pool, &stock.state);
    let old = pool.status.clone().unwrap_or_default();
    let mut status = old.clone();
    if state.reason == Reason::Preparing {
        status.allocation_length = stock.layout.as_ref().map(Layout::length);
        status.unique_within = stock.unique_within.clone();
    }
    status.used = stock.taken.values().map(|units| units.len()).max().unwrap_or(0).to_string();
    status.capacity = stock.capacity().to_string();
    let shown = if pool.spec.drain || pool.metadata.is_deleting() { MAX_REMAINING } else { 0 };
    status.remaining =
        stock.tenants().take(shown).map(|it| format!("{} {}", it.spec.address, it.spec.owner())).collect();
    status.conditions.set(READY, state, view.now);
    if status == old {
        return None;
    }
    // Two controllers may remember differently, so this alone is never a reason to write.
    status.resting = view.world.released(pool).to_vec();
    let step = Step::status(Kind::Pool, &pool.metadata, status);
    let is_fault = !state.holds && ![Reason::Preparing, Reason::Draining, Reason::Deleting].contains(&state.reason);
    Some(match is_fault && old.conditions.get(READY).is_none_or(|old| old.reason != state.reason) {
        true => step.warn(Kind::Pool.key_of(&pool.metadata), pool.metadata.uid(), state.reason, &state.message),
        false => step,
    })
}
