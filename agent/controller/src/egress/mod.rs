//! EgressPolicies: their claims, their gateways and their status. Pure.
//!
//! [`Gateways`] keeps what probes have shown of each address, and [`plan`] turns that and the cache into writes.

mod candidates;
mod claims;
mod gateways;
mod holds;
mod status;
#[cfg(test)]
mod tests;

use std::time::Instant;

use berth_api::{
    crd::IPClaim,
    names::{EGRESS_CLAIM_PREFIX, NAMESPACE},
};
pub use gateways::{Answers, Gateways, Probe, ROUND};
use jiff::Timestamp;

use crate::{cache::Objects, write::PlannedWrite};

/// The most urgent first.
pub fn plan(objects: &Objects, gateways: &Gateways, now: Instant, time: Timestamp) -> Vec<PlannedWrite> {
    [
        holds::plan(objects, gateways, now, time),
        claims::plan(objects, gateways, now),
        status::plan(objects, gateways, time),
    ]
    .concat()
}

/// Whether there is nothing to probe or to plan.
pub fn is_idle(objects: &Objects, gateways: &Gateways) -> bool {
    objects.egress_policies.all().next().is_none() && all_claims(objects).next().is_none() && gateways.is_empty()
}

fn all_claims(objects: &Objects) -> impl Iterator<Item = &IPClaim> {
    objects.claims.starting_with(NAMESPACE, EGRESS_CLAIM_PREFIX).filter(|claim| claim.egress_policy().is_some())
}
