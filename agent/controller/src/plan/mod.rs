//! Every decision of the controller, as a pure function from the cache to the writes that are due.
//!
//! A plan looks at the objects in the work queue, and leaves there those that need a write. Code that reads one
//! object to decide on another must have its counterpart in [`WorkQueue::push_change`].

mod allocator;
mod binding;
mod blocks;
mod claims;
mod classes;
mod collect;
mod gates;
mod generated;
mod ipam_claims;
mod pool_state;
mod pools;
mod reclaim;
mod resolve;
mod restore;
mod snapshot;
mod taints;
mod topology;

use std::{collections::BTreeSet, ops::Bound};

use jiff::Timestamp;
pub use pool_state::{PoolState, of_all as pool_states};
use snapshot::Snapshot;
pub use taints::plan as taints;

use crate::{
    cache::{Contents, WorkQueue},
    write::{Plan, PlannedWrite},
};

pub type Planner = fn(Contents, &mut WorkQueue, Timestamp) -> Plan;

/// Mirrors come last in a plan, so more than this would only be built and dropped.
const MAX_MIRRORS: usize = 256;

/// Everything but the taints.
pub fn addresses(contents: Contents, queue: &mut WorkQueue, now: Timestamp) -> Plan {
    let (snapshot, Contents { objects, index, .. }) = (&Snapshot::new(contents, now), contents);
    // Until those are back, their addresses look free.
    if !contents.lost.is_empty() {
        return Plan {
            writes: contents.lost.values().map(|it| restore::write_back(snapshot, it)).collect(),
            wake: None,
        };
    }
    queue.allocations.extend(index.allocations_by_expiry.range(..=now).map(|(_, name)| name.clone()));
    let mut writes = Vec::new();
    pools::plan(snapshot, &mut writes);
    classes::plan(snapshot, &mut writes);
    work_through(&mut queue.claims, &mut writes, |name, writes| {
        let Some(claim) = objects.claims.at(name) else { return };
        writes.extend(claims::plan(snapshot, claim).into_iter().chain(generated::end(snapshot, claim)));
    });
    work_through(&mut queue.ipam_claims, &mut writes, |name, writes| {
        objects.ipam_claims.at(name).into_iter().for_each(|ipam| ipam_claims::plan(snapshot, ipam, writes));
    });
    // A pod's new claims wait behind the claims that can be bound already.
    let mut new_claims = Vec::new();
    queue.pods.retain(|name| {
        let Some(pod) = objects.pod(&name.namespace, &name.name) else { return false };
        let before = writes.len() + new_claims.len();
        writes.extend(gates::plan(snapshot, pod));
        new_claims.extend(generated::claims_for(snapshot, pod));
        writes.len() + new_claims.len() > before
    });
    binding::plan(snapshot, &mut writes);
    writes.append(&mut new_claims);
    work_through(&mut queue.allocations, &mut writes, |name, writes| {
        writes.extend(objects.allocations.named(name).and_then(|it| collect::allocation(snapshot, it)));
    });
    let limit = writes.len() + MAX_MIRRORS;
    queue
        .mirrors
        .retain(|name| writes.len() >= limit || collect::mirror(snapshot, name).map(|it| writes.push(it)).is_some());
    let mut later = index.allocations_by_expiry.range((Bound::Excluded(now), Bound::Unbounded));
    Plan { writes, wake: later.next().map(|(until, _)| *until) }
}

/// Plans each name in `queue`, and drops those that need no write.
fn work_through<N: Ord>(
    queue: &mut BTreeSet<N>,
    writes: &mut Vec<PlannedWrite>,
    plan: impl Fn(&N, &mut Vec<PlannedWrite>),
) {
    queue.retain(|name| {
        let before = writes.len();
        plan(name, writes);
        writes.len() > before
    });
}
