//! What a node checks before it takes a claim for a pod, and what it writes there. Pure.

use berth_api::{
    crd::{Holder, IPClaim},
    objects::{MetadataExt, Node},
};
use berth_proto::{
    condition::{ALLOCATED, Conditions, PROGRAMMED, State},
    reason::Reason,
    wire::{Code, Failure},
};
use jiff::Timestamp;

use crate::claims::messages::{ClaimFacts, ClaimName, ClaimWrite};

/// Why a pod cannot have its claims.
pub enum Obstacle {
    /// It may pass, and a change of the named claim is a sign that it has.
    Passing(Option<ClaimName>, Failure),
    Final(Failure),
}

impl Obstacle {
    pub fn invalid(why: String) -> Self {
        Self::Final(Code::INVALID_CONFIG.because(why))
    }
}

/// The controller's word on why there is no address.
pub fn cause(conditions: Option<&Conditions>, kind: &str) -> String {
    let message = conditions.and_then(|all| all.get(kind)).filter(|it| !it.holds()).map(|it| it.message.clone());
    message.unwrap_or_else(|| "check that berth-controller is running".into())
}

/// Whether `holder`, a pod on `node`, may have the claim.
pub fn check(claim: &IPClaim, holder: &Holder, node: &Node) -> Result<(), Obstacle> {
    let name = ClaimName { namespace: claim.metadata.namespace().into(), name: claim.metadata.name().into() };
    if claim.is_block() {
        return Err(Obstacle::invalid(format!(
            "claim {name} is a node's block, which no pod can hold; name another claim"
        )));
    }
    if claim.egress_policy().is_some() {
        return Err(Obstacle::invalid(format!(
            "claim {name} belongs to an EgressPolicy, so no pod can hold it; name another claim"
        )));
    }
    let later =
        |code: Code, why: String| Obstacle::Passing(Some(name.clone()), code.because(format!("claim {name} {why}")));
    let Some((status, facts)) = claim.status.as_ref().zip(ClaimFacts::of(claim)) else {
        let conditions = claim.status.as_ref().map(|status| &status.conditions);
        return Err(later(Code::TRY_LATER, format!("has no address yet: {}", cause(conditions, ALLOCATED))));
    };
    if let Some(Holder { pod_name, node_name, .. }) = status.holder.as_ref().filter(|other| *other != holder) {
        let why = format!(
            "({}) is held by pod {pod_name} on node {node_name}; if that node is off for good, delete its Node, \
             taint it out-of-service or run `berth release`",
            facts.net
        );
        return Err(later(Code::TAKEN, why));
    }
    if claim.metadata.is_deleting() {
        return Err(later(Code::TRY_LATER, "is being deleted".into()));
    }
    match status.node_selector.iter().find(|(key, value)| node.metadata.label(key) != Some(value)) {
        Some((key, value)) => Err(Obstacle::invalid(format!("claim {name} needs a node with the label {key}={value}"))),
        None => Ok(()),
    }
}

pub fn take(claim: &mut IPClaim, holder: &Holder, now: Timestamp) {
    let status = claim.status.get_or_insert_default();
    status.holder = Some(holder.clone());
    // The time makes every take a new version, which voids any release that is still on its way.
    let state = State::no(Reason::Programming, format!("node {} took this claim at {now}", holder.node_name));
    status.conditions.set(PROGRAMMED, &state, now);
}

pub fn write(claim: &mut IPClaim, what: &ClaimWrite, now: Timestamp) {
    let Some(status) = &mut claim.status else { return };
    match (what, &status.holder) {
        (ClaimWrite::Release, Some(Holder { pod_name, node_name, .. })) => {
            status.clear_holder(
                Reason::NoHolder,
                format!("pod {pod_name} on node {node_name} released this claim"),
                now,
            );
        }
        (ClaimWrite::Show(state, _), Some(_)) => _ = status.conditions.set(PROGRAMMED, state, now),
        (_, None) => {}
    }
}
