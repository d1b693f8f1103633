//! Writes back the allocations that a restore of etcd has lost.

use berth_api::{
    crd::{IPAllocation, Purpose, Retention},
    objects::MetadataExt,
};
use berth_proto::reason::Reason;
use jiff::SignedDuration;

use super::{reclaim::Reclaim, snapshot::Snapshot};
use crate::{kind::Kind, write::PlannedWrite};

/// How long an address of the policy `Delete` waits for its claim to be applied again, and for its old pod to end.
const GRACE: SignedDuration = SignedDuration::from_mins(10);

/// Its claim is lost too, or is unbound again, so it comes back as retained for a claim of that name.
pub fn write_back(snapshot: &Snapshot, lost: &IPAllocation) -> PlannedWrite {
    let (mut allocation, since) = (IPAllocation::new(lost.metadata.name(), lost.spec.clone()), snapshot.now);
    allocation.metadata.annotations.clone_from(&lost.metadata.annotations);
    if lost.spec.purpose == Purpose::Claim {
        let shortest = since.checked_add(GRACE).ok();
        let by_policy = lost.spec.retained.or_else(|| Reclaim::recorded(lost)?.retention(since));
        let until = by_policy.map_or(shortest, |it| it.until.and(it.until.max(shortest)));
        allocation.spec.retained = Some(Retention { since, until });
    }
    let (spec, pool) = (&lost.spec, snapshot.objects.pools.named(&lost.spec.pool));
    let message = format!(
        "a restore of etcd lost the allocation of {}, so berth recreates it for the {}",
        spec.address,
        spec.owner()
    );
    let uid = pool.map(|pool| pool.metadata.uid()).unwrap_or_default();
    PlannedWrite::create(Kind::Allocation, &allocation).warn(
        Kind::Pool.key("", &spec.pool),
        uid,
        Reason::Restored,
        &message,
    )
}
