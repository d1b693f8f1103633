//! Moves one claim at a time.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kube::{
    api::{Patch, PostParams, Preconditions},
    core::Request,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::survey::{Action, has_room, is_ready, made_for};
use crate::{
    allocations::{Entry, release_retained},
    cluster::send,
    rest::{CLAIMS, PODS, POOLS, Rest, full_name, home, name, text},
    terminal::say,
};

/// On the pool: the claim that is being made again, so that an interruption cannot lose it.
const MOVING: &str = "berth.dev/moving-claim";
const POLL: Duration = Duration::from_millis(250);

pub struct Mover<'a> {
    pub rest: &'a Rest,
    pub pool: &'a str,
    pub timeout: Duration,
}

impl Mover<'_> {
    /// Waits until the pool gives out no more, and makes the claim again that an earlier run has deleted.
    pub async fn resume(&self, pool: &Value) -> Result<()> {
        self.until("the pool to drain; is berth-controller running?", async || {
            Ok(!self.rest.get(POOLS, self.pool).await?.is_some_and(|pool| is_ready(&pool)))
        })
        .await?;
        let Ok(copy) = serde_json::from_str::<Value>(text(&pool["metadata"]["annotations"][MOVING])) else {
            return Ok(());
        };
        self.rest.create(&home(CLAIMS, &copy), &copy, false).await?;
        // While the old claim is still in this pool, the note is needed, and its move will come round again.
        if self.current(&copy).await?["status"]["pool"] != self.pool {
            self.note(Value::Null).await?;
        }
        Ok(())
    }

    pub async fn carry_out(&self, entry: &Entry, action: &Action<'_>) -> Result<()> {
        match action {
            Action::Leave(_) => Ok(()),
            Action::Release => release_retained(&self.rest.0, entry).await,
            Action::ReturnBlock(claim) => self.delete(claim).await,
            Action::Move { claim, pod } => self.move_claim(entry, claim, *pod).await,
        }
    }

    async fn move_claim(&self, entry: &Entry, claim: &Value, pod: Option<&Value>) -> Result<()> {
        let class = text(&claim["status"]["className"]);
        let open = self.rest.list(POOLS, "", |pool| has_room(pool, class, entry)).await?;
        ensure!(!open.is_empty(), "the other pools of the class {class} are full; add an IPPool");
        let holder = self.current(claim).await?["status"]["holder"].take();
        ensure!(holder.is_null() || holder == claim["status"]["holder"], "another pod has taken it; run this again");
        // A claim that is being deleted serves no new pod, so its pod must be free to go first.
        self.evict(pod, true).await?;
        let copy = self.copy_of(claim).await?;
        if let Some(copy) = &copy {
            self.note(copy.to_string().into()).await?;
        }
        let unretained = json!({"metadata": {"uid": claim["metadata"]["uid"]}, "spec": {"reclaimPolicy": "Delete"}});
        self.rest.patch(&home(CLAIMS, claim), name(claim), Patch::Merge(unretained)).await?;
        self.delete(claim).await?;
        self.evict(pod, false).await?;
        let is_gone = async || Ok(self.current(claim).await?["metadata"]["uid"] != claim["metadata"]["uid"]);
        self.until("its pod to end", is_gone).await?;
        if let Some(copy) = &copy {
            self.rest.create(&home(CLAIMS, copy), copy, false).await?;
            self.note(Value::Null).await?;
        }
        // The claim made for a single pod ends with it, and one for a StatefulSet's slot comes back with its pod.
        if copy.is_some() || (pod.is_some() && made_for(claim) == Some("StatefulSet")) {
            let sign = if pod.is_some() { "holder" } else { "address" };
            let is_back = async || Ok(!self.current(claim).await?["status"][sign].is_null());
            self.until(&format!("its new {sign}; `kubectl describe ipclaim` says why"), is_back).await?;
            let address = self.current(claim).await?["status"]["address"].take();
            say(&format!("{}: {} is now {}", full_name(claim), entry.spec.address, text(&address)));
        }
        Ok(())
    }

    /// The claim as its author wrote it. None if the controller will make it again.
    async fn copy_of(&self, claim: &Value) -> Result<Option<Value>> {
        let pool = self.rest.get(POOLS, self.pool).await?.unwrap_or_default();
        // An interrupted run may have changed its reclaimPolicy already.
        let noted = serde_json::from_str(text(&pool["metadata"]["annotations"][MOVING])).ok();
        let mut copy = json!({"apiVersion": claim["apiVersion"], "kind": "IPClaim", "spec": claim["spec"]});
        for field in ["name", "namespace", "labels", "annotations", "ownerReferences"] {
            copy["metadata"][field] = claim["metadata"][field].clone();
        }
        match noted {
            Some(noted) if full_name(&noted) == full_name(claim) => Ok(Some(noted)),
            _ => Ok(made_for(claim).is_none().then_some(copy)),
        }
    }

    async fn current(&self, claim: &Value) -> Result<Value> {
        Ok(self.rest.get(&home(CLAIMS, claim), name(claim)).await?.unwrap_or_default())
    }

    async fn note(&self, copy: Value) -> Result<()> {
        self.rest.patch(POOLS, self.pool, Patch::Merge(json!({"metadata": {"annotations": {MOVING: copy}}}))).await
    }

    async fn delete(&self, claim: &Value) -> Result<()> {
        let same = Preconditions { uid: Some(text(&claim["metadata"]["uid"]).into()), resource_version: None };
        self.rest.delete_if(&home(CLAIMS, claim), name(claim), same).await.map(drop)
    }

    /// Tries for as long as a PodDisruptionBudget forbids it.
    async fn evict(&self, pod: Option<&Value>, dry_run: bool) -> Result<()> {
        let Some(pod) = pod else { return Ok(()) };
        let options = json!({"preconditions": {"uid": pod["metadata"]["uid"]}, "dryRun": dry_run.then_some(["All"])});
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}, "deleteOptions": options});
        let evict = async || {
            let body = serde_json::to_vec(&eviction)?;
            let request = Request::new(home(PODS, pod)).create_subresource(
                "eviction",
                name(pod),
                &PostParams::default(),
                body,
            )?;
            let call = async {
                match self.rest.0.request_text(request).await {
                    Err(kube::Error::Api(status)) if status.code == 429 => Ok(false),
                    answer => answer.map(|_| true),
                }
            };
            Ok(send(format!("evict the pod {}", full_name(pod)), call).await?.unwrap_or(true))
        };
        self.until(&format!("a PodDisruptionBudget to let {} go", full_name(pod)), evict).await
    }

    async fn until(&self, what: &str, is_done: impl AsyncFn() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        while !is_done().await? {
            if Instant::now() >= deadline {
                bail!("waited {:?} for {what}", self.timeout);
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}
