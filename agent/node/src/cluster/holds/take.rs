//! From a pod to its claims, and to their holds.

use std::{collections::BTreeMap, time::Duration};

use berth_api::{
    crd::{Holder, IPAMClaim, IPClaim, OUT_OF_SERVICE},
    names::pod_identity,
};
use berth_proto::{
    annotations::Wants,
    attachment::{Key, PodRef},
    condition::{ALLOCATED, Conditions, PROGRAMMED, State},
    names::is_name,
    reason::Reason,
    wire::{Code, Failure},
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::PostParams};
use tokio::time::{Instant, timeout};

use super::{FIRST_PAUSE, Holds, facts_of, name_of, version_of};
use crate::holds::model::ClaimName;

/// For a claim to be made, bound or given back. The kubelet would take longer to try again,
/// and the owner waits ten seconds for the whole ADD.
const PATIENCE: Duration = Duration::from_secs(6);
const API_PATIENCE: Duration = Duration::from_secs(9);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

type Taken = Vec<(ClaimName, u64)>;

enum Obstacle {
    /// It may pass, and a change of the named claim is a sign that it has.
    Passing(Option<ClaimName>, Failure),
    Final(Failure),
}

impl From<kube::Error> for Obstacle {
    fn from(error: kube::Error) -> Self {
        let error = if let kube::Error::Api(status) = &error { status.message.clone() } else { error.to_string() };
        Self::Passing(None, Code::TRY_LATER.because(format!("cannot take the pod's claims through the API: {error}")))
    }
}

fn refuse(why: String) -> Obstacle {
    Obstacle::Final(Code::INVALID_CONFIG.because(why))
}

/// The controller's word on why there is no address.
fn cause(conditions: Option<&Conditions>, kind: &str) -> String {
    let message = conditions.and_then(|all| all.get(kind)).filter(|it| !it.holds()).map(|it| it.message.clone());
    message.unwrap_or_else(|| "check that berth-controller is running".into())
}

impl Holds {
    /// After a failure some holds may have been taken. The owner gives those back.
    pub(super) async fn take(&self, key: &Key, pod: &PodRef) -> Result<Taken, Failure> {
        let (deadline, mut pause) = (Instant::now() + PATIENCE, FIRST_PAUSE);
        let mut changed = self.changed.subscribe();
        let tries = async {
            loop {
                match self.try_take(key, pod).await {
                    Ok(taken) => return Ok(taken),
                    Err(Obstacle::Passing(claim, _)) if Instant::now() < deadline => {
                        let sign = async { while changed.recv().await.is_ok_and(|it| Some(it) != claim) {} };
                        _ = timeout(pause, sign).await;
                        pause = (pause * 2).min(LONGEST_PAUSE);
                    }
                    Err(Obstacle::Passing(_, failure) | Obstacle::Final(failure)) => return Err(failure),
                }
            }
        };
        let silent = |_| Code::TRY_LATER.because("the API server does not answer, and the pod's claims need it");
        timeout(API_PATIENCE, tries).await.map_err(silent)?
    }

    async fn try_take(&self, key: &Key, pod: &PodRef) -> Result<Taken, Obstacle> {
        let nodes = Api::<Node>::all(self.client.clone());
        let (asked, node) = tokio::join!(self.claims_of(pod), nodes.get(&self.node_name));
        let ((names, pod_uid), node) = (asked?, node?);
        if node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(|taint| taint.key == OUT_OF_SERVICE) {
            return Err(refuse(format!("node {} is tainted {OUT_OF_SERVICE}, so it takes no claims", self.node_name)));
        }
        let holder = Holder {
            node_name: self.node_name.clone(),
            node_uid: node.uid().unwrap_or_default(),
            container_id: key.container_id.clone(),
            ifname: key.ifname.clone(),
            pod_name: pod.name.clone(),
            pod_uid,
        };
        // All are checked before any is taken, so that a pod that must wait holds nothing meanwhile.
        let api = Api::<IPClaim>::namespaced(self.client.clone(), &pod.namespace);
        let mut claims = BTreeMap::new();
        for name in &names {
            let missing = || {
                let why = format!("claim {name} does not exist; create it, or check that berth-controller is running");
                Obstacle::Passing(Some(name.clone()), Code::TRY_LATER.because(why))
            };
            let claim = api.get_opt(&name.name).await?.ok_or_else(missing)?;
            check(&claim, &holder, &node)?;
            claims.insert(name, claim);
        }
        // In sorted order, so that of two pods with claims in common one gets them all.
        for (name, claim) in &mut claims {
            let (status, now) = (claim.status.get_or_insert_default(), Timestamp::now());
            status.holder = Some(holder.clone());
            // The time makes every take a new version, which voids any release that is still on its way.
            let state = State::no(Reason::Programming, format!("node {} took it at {now}", self.node_name));
            status.conditions.set(PROGRAMMED, &state, now);
            *claim = api.replace_status(&name.name, &PostParams::default(), claim).await?;
        }
        Ok(names.iter().map(|name| (name.clone(), version_of(&claims[name]))).collect())
    }

    /// The pod's claims in its own order, and its UID in the API.
    async fn claims_of(&self, pod: &PodRef) -> Result<(Vec<ClaimName>, String), Obstacle> {
        if !is_name(&pod.namespace) || !is_name(&pod.name) {
            return Err(refuse(format!("{:?} is not the name of a pod", pod.to_string())));
        }
        let metadata =
            Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).get_metadata(&pod.name).await?.metadata;
        let (identity, uid) = (pod_identity(&metadata), metadata.uid.unwrap_or_default());
        if !["", &identity.uid, &uid].contains(&pod.uid.as_str()) {
            return Err(refuse(format!("pod {pod} has been replaced by another of the same name")));
        }
        let wants = Wants::read(&metadata.annotations.unwrap_or_default()).map_err(refuse)?;
        let mut names = wants.claim_names(&identity);
        if let Some(name) = &wants.ipam_claim {
            let later = |why| {
                Obstacle::Passing(None, Code::TRY_LATER.because(format!("IPAMClaim {}/{name} {why}", pod.namespace)))
            };
            let claim = Api::<IPAMClaim>::namespaced(self.client.clone(), &pod.namespace).get_opt(name).await?;
            let claim = claim.ok_or_else(|| later("does not exist".into()))?;
            let backing = claim.backing_claims();
            if backing.is_empty() {
                let conditions = claim.status.as_ref().map(|status| &status.conditions);
                return Err(later(format!("has no address yet: {}", cause(conditions, "IPsAllocated"))));
            }
            names.retain(|name| !backing.contains(name));
            names.extend(backing);
        }
        if names.is_empty() {
            return Err(refuse(format!("the annotations of pod {pod} name no claim or class")));
        }
        Ok((names.into_iter().map(|name| ClaimName { namespace: pod.namespace.clone(), name }).collect(), uid))
    }
}

/// Whether `holder` may have the claim.
fn check(claim: &IPClaim, holder: &Holder, node: &Node) -> Result<(), Obstacle> {
    let name = name_of(claim);
    if claim.block_of().is_some() {
        return Err(refuse(format!("claim {name} is a node's block, which no pod can hold; name another claim")));
    }
    let later =
        |code: Code, why: String| Obstacle::Passing(Some(name.clone()), code.because(format!("claim {name} {why}")));
    let Some((status, facts)) = claim.status.as_ref().zip(facts_of(claim)) else {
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
    if claim.metadata.deletion_timestamp.is_some() {
        return Err(later(Code::TRY_LATER, "is being deleted".into()));
    }
    match status.node_selector.iter().find(|(key, value)| node.labels().get(*key) != Some(value)) {
        Some((key, value)) => Err(refuse(format!("claim {name} needs a node with the label {key}={value}"))),
        None => Ok(()),
    }
}
