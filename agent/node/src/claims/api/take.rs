//! From a pod to its claims, and to their holds.

use std::{collections::BTreeMap, time::Duration};

use berth_api::{
    backoff::Backoff,
    crd::{Holder, IPAMClaim, IPClaim, OUT_OF_SERVICE},
    lenient::Api,
    objects::{MetadataExt, Node, Pod},
};
use berth_proto::{
    attachment::{Key, PodRef},
    names::is_name,
    wire::{Code, Failure},
};
use jiff::Timestamp;
use kube::api::PostParams;
use tokio::time::{Instant, timeout};

use super::{
    ClaimApi,
    holds::{self, Obstacle, cause},
};
use crate::{
    claims::messages::{ClaimEvent, ClaimName},
    cluster::{event::ClusterEvent, listener::Listener},
};

/// For a claim to be made, bound or given back. The kubelet would take longer to try again, and the whole ADD
/// may take ten seconds.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(6);
const API_TIMEOUT: Duration = Duration::from_secs(9);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));

type Taken = Vec<(ClaimName, u64)>;

impl From<kube::Error> for Obstacle {
    fn from(error: kube::Error) -> Self {
        let error = if let kube::Error::Api(status) = &error { status.message.clone() } else { error.to_string() };
        Self::Passing(None, Code::TRY_LATER.because(format!("cannot take the pod's claims through the API: {error}")))
    }
}

impl ClaimApi {
    /// After a failure some holds may have been taken. The node gives those back when the watch shows them.
    pub async fn take(&self, ticket: u64, key: &Key, pod: &PodRef, listener: &impl Listener) {
        let silent = |_| Err(Code::TRY_LATER.because("the API server does not answer, and the pod's claims need it"));
        let outcome = timeout(API_TIMEOUT, self.keep_trying(key, pod)).await.unwrap_or_else(silent);
        listener.see(ClusterEvent::Claims(ClaimEvent::Taken { ticket, outcome }));
    }

    async fn keep_trying(&self, key: &Key, pod: &PodRef) -> Result<Taken, Failure> {
        let (deadline, mut backoff, mut changed) = (Instant::now() + CLAIM_TIMEOUT, BACKOFF, self.changed.subscribe());
        loop {
            match self.try_take(key, pod).await {
                Ok(taken) => return Ok(taken),
                Err(Obstacle::Passing(claim, _)) if Instant::now() < deadline => {
                    let sign = async { while changed.recv().await.is_ok_and(|it| Some(it) != claim) {} };
                    _ = timeout(backoff.pause(), sign).await;
                }
                Err(Obstacle::Passing(_, failure) | Obstacle::Final(failure)) => return Err(failure),
            }
        }
    }

    async fn try_take(&self, key: &Key, pod: &PodRef) -> Result<Taken, Obstacle> {
        let nodes = Api::<Node>::all(self.client.clone());
        let (asked, node) = tokio::join!(self.claims_of(pod), nodes.get(&self.node_name));
        let ((names, pod_uid), node) = (asked?, node?);
        if node.is_out_of_service() {
            let why = format!("node {} is tainted {OUT_OF_SERVICE}, so it takes no claims", self.node_name);
            return Err(Obstacle::invalid(why));
        }
        let holder = Holder {
            node_name: self.node_name.clone(),
            node_uid: node.metadata.uid().into(),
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
            holds::check(&claim, &holder, &node)?;
            let net = claim.address().unwrap_or_default().0;
            let later =
                |why| Obstacle::Passing(None, Code::TRY_LATER.because(format!("claim {name} must wait: {why}")));
            self.restore.borrow().check(net, Instant::now().into_std()).map_err(later)?;
            claims.insert(name, claim);
        }
        // In sorted order, so that of two pods with claims in common one gets them all.
        for (name, claim) in &mut claims {
            holds::take(claim, &holder, Timestamp::now());
            *claim = api.replace_status(&name.name, &PostParams::default(), claim).await?;
        }
        Ok(names.iter().map(|name| (name.clone(), claims[name].metadata.version())).collect())
    }

    /// The pod's claims in its own order, and its UID in the API.
    async fn claims_of(&self, pod: &PodRef) -> Result<(Vec<ClaimName>, String), Obstacle> {
        if !is_name(&pod.namespace) || !is_name(&pod.name) {
            return Err(Obstacle::invalid(format!("{:?} is not the name of a pod", pod.to_string())));
        }
        let object = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).get(&pod.name).await?;
        let (identity, uid) = (object.identity(), object.metadata.uid().to_owned());
        if !["", &identity.uid, &uid].contains(&pod.uid.as_str()) {
            return Err(Obstacle::invalid(format!("pod {pod} has been replaced by another of the same name")));
        }
        let wants = object.wants().map_err(Obstacle::invalid)?;
        let mut names = wants.claim_names(&identity);
        if let Some(name) = &wants.ipam_claim {
            let backing = self.behind_ipam_claim(&pod.namespace, name).await?;
            names.retain(|name| !backing.contains(name));
            names.extend(backing);
        }
        if names.is_empty() {
            return Err(Obstacle::invalid(format!("the annotations of pod {pod} name no claim or class")));
        }
        Ok((names.into_iter().map(|name| ClaimName { namespace: pod.namespace.clone(), name }).collect(), uid))
    }

    async fn behind_ipam_claim(&self, namespace: &str, name: &str) -> Result<Vec<String>, Obstacle> {
        let later =
            |why| Obstacle::Passing(None, Code::TRY_LATER.because(format!("IPAMClaim {namespace}/{name} {why}")));
        let claim = Api::<IPAMClaim>::namespaced(self.client.clone(), namespace).get_opt(name).await?;
        let claim = claim.ok_or_else(|| later("does not exist".into()))?;
        let conditions = claim.status.as_ref().map(|status| &status.conditions);
        let backing = Some(claim.backing_claims()).filter(|backing| !backing.is_empty());
        backing.ok_or_else(|| later(format!("has no address yet: {}", cause(conditions, "IPsAllocated"))))
    }
}
