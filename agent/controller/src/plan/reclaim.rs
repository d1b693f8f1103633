//! What becomes of an address when its claim goes. Its allocation records that, since the class may be gone by then.

use std::time::Duration;

use berth_api::{
    crd::{IPAllocation, IPClaim, ReclaimPolicy, Retention},
    names::RECLAIM_POLICY,
    objects::MetadataExt,
};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::snapshot::Snapshot;
use crate::{kind::Kind, write::PlannedWrite};

/// On an allocation: its class's `retentionLease`.
const LEASE: &str = "berth.dev/retention-lease";
/// On an allocation: the UID of the claim whose deletion began its retention.
const RETAINED_FROM: &str = "berth.dev/retained-from";

#[derive(Clone, Copy, PartialEq)]
pub struct Reclaim<'a> {
    pub policy: ReclaimPolicy,
    lease: Option<&'a str>,
}

impl<'a> Reclaim<'a> {
    pub const DELETE: Self = Self { policy: ReclaimPolicy::Delete, lease: None };

    /// None for an allocation of the first release, or one that was to be retained and is not yet bound.
    pub fn recorded(allocation: &'a IPAllocation) -> Option<Self> {
        let lease = allocation.metadata.annotation(LEASE);
        match allocation.metadata.annotation(RECLAIM_POLICY)? {
            "Delete" => Some(Self::DELETE),
            _ => Some(Self { policy: ReclaimPolicy::Retain, lease }),
        }
    }

    /// The claim's own policy, else its class's, else the recorded one. None if there is no telling.
    pub fn of(snapshot: &Snapshot<'a>, claim: &IPClaim, class: Option<&str>, recorded: Option<Self>) -> Option<Self> {
        let class = class.and_then(|name| snapshot.objects.classes.named(name)).map(|class| &class.spec);
        let inherited =
            class.map(|it| Self { policy: it.reclaim_policy, lease: it.retention_lease.as_deref() }).or(recorded);
        match claim.spec.reclaim_policy.or(inherited.map(|it| it.policy)) {
            _ if claim.is_block() => Some(Self::DELETE),
            Some(ReclaimPolicy::Delete) => Some(Self::DELETE),
            policy => Some(Self { policy: policy?, lease: inherited.and_then(|it| it.lease) }),
        }
    }

    /// For an address whose policy is unknown. An operator can release it, but could not get it back.
    pub fn cautious() -> Self {
        Self { policy: ReclaimPolicy::Retain, lease: None }
    }

    /// None unless the address is to be retained.
    pub fn retention(self, since: Timestamp) -> Option<Retention> {
        let lease = self.lease.and_then(|lease| lease.parse::<kube::core::Duration>().ok());
        let until = lease.and_then(|lease| since.checked_add(Duration::from(lease)).ok());
        (self.policy == ReclaimPolicy::Retain).then_some(Retention { since, until })
    }

    /// Records it, together with the retention that the deletion of a claim with this UID begins, if any.
    pub fn write(self, allocation: &IPAllocation, retention: Option<(Retention, &str)>) -> PlannedWrite {
        // A merge patch needs the null to drop an earlier end.
        let retained = retention.map_or(Value::Null, |(it, _)| json!({"since": it.since, "until": it.until}));
        let annotations =
            json!({RECLAIM_POLICY: self.policy, LEASE: self.lease, RETAINED_FROM: retention.map(|it| it.1)});
        let patch = json!({"metadata": {"annotations": annotations}, "spec": {"retained": retained}});
        PlannedWrite::patch(Kind::Allocation, &allocation.metadata, patch)
    }
}

pub fn is_retained_from(allocation: &IPAllocation, claim: &IPClaim) -> bool {
    allocation.metadata.annotation(RETAINED_FROM) == Some(claim.metadata.uid())
}
