//! Holds a gated pod back until its claims are bound, and then confines it to the nodes that can carry them.

use berth_api::{
    crd::{IPClaim, IPClaimStatus},
    names::WAITING_FOR,
    objects::MetadataExt,
};
use berth_ipam::scope::Scope;
use berth_proto::{clip, condition::ALLOCATED, reason::Reason};
use serde_json::json;

use super::{
    ipam_claims::{self, IPS_ALLOCATED},
    snapshot::Snapshot,
};
use crate::{
    cache::facts::{Gate, PodFacts, generated_for},
    kind::Kind,
    write::PlannedWrite,
};

/// Why a pod waits. None if what it lacks is on its way.
type Wait = Option<String>;

pub fn plan(snapshot: &Snapshot, pod: &PodFacts) -> Option<PlannedWrite> {
    let gate = pod.gate.as_ref().filter(|_| !pod.is_deleting && !pod.has_ended)?;
    let metadata = snapshot.objects.pods.metadata(&pod.namespace, &pod.identity.name)?;
    match confinement(snapshot, pod, gate) {
        Ok(labels) => {
            // One write, so the scheduler never sees the pod free of the gate and not yet confined.
            let mut patch = json!({"spec": {"schedulingGates": gate.other_gates}});
            if !labels.is_empty() {
                patch["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                    json!({"nodeSelectorTerms": gate.demands.narrowed(&labels)});
            }
            if gate.waiting_for.is_some() {
                patch["metadata"]["annotations"] = json!({WAITING_FOR: null});
            }
            Some(PlannedWrite::patch(Kind::Pod, &metadata, patch))
        }
        Err(why) => {
            let why = Some(clip(why.as_ref()?, 1024)).filter(|why| gate.waiting_for.as_deref() != Some(why))?;
            let write =
                PlannedWrite::patch(Kind::Pod, &metadata, json!({"metadata": {"annotations": {WAITING_FOR: why}}}));
            Some(write.warn(Kind::Pod.key_of(&metadata), &pod.uid, Reason::WaitingForAddress, why))
        }
    }
}

/// The labels that a node needs to carry all of the pod's addresses.
fn confinement(snapshot: &Snapshot, pod: &PodFacts, gate: &Gate) -> Result<Scope, Wait> {
    if gate.fault.is_some() {
        return Err(gate.fault.clone());
    }
    let claims = claims_of(snapshot, pod)?;
    if claims.iter().any(|claim| claim.address().is_none()) {
        return Err(claims.into_iter().find_map(refusal));
    }
    let mut labels = Scope::new();
    for (name, status) in claims.iter().filter_map(|claim| Some((claim.metadata.name(), claim.status.as_ref()?))) {
        for (key, value) in valid_on(snapshot, status) {
            let fault = match labels.insert(key.clone(), value.clone()).filter(|other| *other != value) {
                Some(other) => format!("but another of its claims needs {key}={other}"),
                None if is_label_value(&value) => continue,
                None => "which is not a valid label value".into(),
            };
            return Err(Some(format!(
                "no node can hold the pod's claims: the claim {name} needs {key}={value}, {fault}"
            )));
        }
    }
    Ok(labels)
}

/// A claim may have been bound before any node had the label.
pub fn valid_on(snapshot: &Snapshot, status: &IPClaimStatus) -> Scope {
    snapshot.node_roles(&status.scope).into_iter().chain(status.node_selector.clone()).collect()
}

fn is_label_value(text: &str) -> bool {
    let is_inner = |it: char| matches!(it, '-' | '_' | '.');
    text.len() <= 63
        && text.trim_matches(is_inner) == text
        && text.chars().all(|it| it.is_ascii_alphanumeric() || is_inner(it))
}

fn refusal(claim: &IPClaim) -> Option<String> {
    let state = claim
        .status
        .as_ref()?
        .conditions
        .get(ALLOCATED)
        .filter(|it| !it.holds() && it.reason != Reason::SiblingRefused)?;
    Some(format!("the claim {} has no address: {}", claim.metadata.name(), state.message))
}

/// All of a pod's claims, once they are all there.
pub fn claims_of<'a>(snapshot: &Snapshot<'a>, pod: &PodFacts) -> Result<Vec<&'a IPClaim>, Wait> {
    let (objects, namespace) = (snapshot.objects, &pod.namespace);
    let find = |name: &String| match objects.claims.get(namespace, name) {
        Some(claim) if claim.metadata.is_deleting() => Err(Some(format!("the claim {name} is being deleted"))),
        Some(claim) => Ok(claim),
        None => Err(pod.wants.claims.contains(name).then(|| format!("there is no IPClaim named {name}; create it"))),
    };
    let mut claims = pod.wants.claim_names(&pod.identity).iter().map(find).collect::<Result<Vec<_>, _>>()?;
    let Some(name) = &pod.wants.ipam_claim else { return Ok(claims) };
    let ipam = objects
        .ipam_claims
        .get(namespace, name)
        .ok_or_else(|| format!("there is no IPAMClaim named {name}; create it"))?;
    if ipam.metadata.is_deleting() {
        return Err(Some(format!("the IPAMClaim {name} is being deleted")));
    }
    let backing = ipam_claims::backing(snapshot, ipam);
    if backing.is_empty() {
        let state = ipam.status.as_ref().and_then(|status| status.conditions.get(IPS_ALLOCATED));
        return Err(state.map(|state| format!("the IPAMClaim {name} has no address: {}", state.message)));
    }
    for (name, _) in &backing {
        let claim = find(name)?;
        // One that an earlier IPAMClaim of this name left is about to go.
        generated_for(claim).filter(|owner| owner.uid == ipam.metadata.uid()).ok_or(None)?;
        claims.push(claim);
    }
    Ok(claims)
}
