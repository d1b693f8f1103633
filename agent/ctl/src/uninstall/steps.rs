//! The steps of an uninstall, in their order.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use berth_api::{
    backoff::Backoff,
    crd::{self, FINALIZER},
    names::{ADDRESS_POLICY, APP, CONTROLLER, MIRROR_LABEL, RESERVE_FIRST, TAINTS, WAITING_FOR, has_ended},
};
use berth_proto::{clip, list};
use kube::api::{Patch, Preconditions};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    agents::{AGENTS, Agents, set_of},
    nodes::{self, CLEANUP, PARKED},
    pods::{self, Fate},
    uninstaller::Uninstall,
};
use crate::rest::{
    BINDINGS, CLAIMS, DAEMON_SETS, DEPLOYMENTS, JOBS, NODES, PODS, POOLS, full_name, home, items, name, text,
};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const MIRRORS: &str = "/apis/networking.k8s.io/v1/ipaddresses";
const PROTECTED: [&str; 3] = [CLAIMS, POOLS, "/apis/k8s.cni.cncf.io/v1alpha1/ipamclaims"];
/// The collections in which each of berth's two service accounts has an object of its own name. They are deleted in
/// this order, so that an account loses its rights before it loses the policy that confines them.
const ACCOUNT: [&str; 5] = [
    "/apis/rbac.authorization.k8s.io/v1/clusterroles",
    "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/rolebindings",
    "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/roles",
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings",
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies",
];
const POLL: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));

impl Uninstall {
    pub async fn run(&self) -> Result<()> {
        (self.say)("1/7 Deleting the admission policy that makes pods request an address");
        for version in ["v1", "v1beta1"] {
            for kind in ["mutatingadmissionpolicybindings", "mutatingadmissionpolicies"] {
                self.rest.delete(&format!("{ADMISSION}/{version}/{kind}"), ADDRESS_POLICY).await?;
            }
        }
        (self.say)("2/7 Stopping the controller, then removing its finalizers and taints");
        self.delete_own(DEPLOYMENTS, CONTROLLER).await?;
        self.wait_stopped(CONTROLLER).await?;
        self.until("finalizers and taints to be removed", async || self.remove_finalizers_and_taints().await).await?;

        (self.say)("3/7 Stopping the agents");
        let agents = self.agents().await?;
        self.note_agents(&agents).await?;
        for set in &agents.sets {
            let parked = json!({"spec": {"template": {"spec": {"nodeSelector": {PARKED: "true"}}}}});
            self.rest.patch(&home(DAEMON_SETS, set), name(set), Patch::Merge(parked)).await?;
            self.wait_stopped(name(set)).await?;
        }
        // Pods must end while berth's conflist is still there, so that the plugins chained in it undo their work too.
        (self.say)("4/7 Removing the extended resource and the gates, and replacing pods");
        self.patch_nodes(nodes::without_capacity()).await?;
        self.until("these pods to end", async || self.free_pods().await).await?;

        (self.say)("5/7 Running `berth cleanup` on each node");
        let reachable = self.nodes().await?.into_iter().filter(nodes::is_reachable);
        let used: Vec<_> = reachable.filter_map(|node| Some((node.name().into(), agents.of(&node)?))).collect();
        self.clean_nodes(&used, None).await?;
        self.patch_nodes(nodes::without_marks()).await?;

        (self.say)("6/7 Deleting the CRDs, with their objects");
        for mirror in self.rest.list(MIRRORS, &MIRROR_LABEL.join("="), |_| true).await? {
            self.rest.delete(MIRRORS, name(&mirror)).await?;
        }
        self.until("these CRDs to be deleted", async || self.delete_crds().await).await?;

        (self.say)("7/7 Deleting the accounts, the policies that confine them, and the DaemonSet");
        for account in [AGENTS[0], CONTROLLER] {
            self.delete_own("/api/v1/serviceaccounts", account).await?;
            for collection in ACCOUNT {
                self.rest.delete(collection, account).await?;
            }
        }
        self.rest.delete("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases", CONTROLLER).await?;
        for set in AGENTS {
            self.delete_own(DAEMON_SETS, set).await?;
        }
        // The agents' binding tells a later run their namespace, so it goes last. Without its role it grants nothing.
        self.rest.delete(BINDINGS, CONTROLLER).await?;
        self.rest.delete(BINDINGS, AGENTS[0]).await
    }

    /// Repeats `work` until it names nothing that is left to wait for.
    pub(super) async fn until(&self, what: &str, work: impl AsyncFn() -> Result<Vec<String>>) -> Result<()> {
        let (deadline, mut backoff) = (Instant::now() + self.timeout, POLL);
        loop {
            let left = work().await?;
            if left.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return self.give_up(format!("waited {:?} for {what}", self.timeout), &left);
            }
            sleep(backoff.pause()).await;
        }
    }

    fn give_up(&self, what: String, left: &[String]) -> Result<()> {
        let trouble = format!("{what}: {}", clip(&list(left), 2000));
        let or_force = if self.force.is_some() { ", with --force to leave them behind" } else { "" };
        ensure!(self.force == Some(true), "{trouble}; run the command again to continue{or_force}");
        (self.say)(&format!("Left behind, as --force allows; {trouble}"));
        Ok(())
    }

    /// A pod on any other node never ends, so nothing waits for it.
    async fn reachable_nodes(&self) -> Result<BTreeSet<String>> {
        Ok(self.nodes().await?.into_iter().filter(nodes::is_reachable).map(|node| node.name().into()).collect())
    }

    /// Annotates the Nodes whose agents never reported. Once those pods have gone, a later run has no other sign.
    async fn note_agents(&self, agents: &Agents) -> Result<()> {
        for node in self.nodes().await?.iter().filter(|node| !nodes::is_marked(node)) {
            if let Some(pod) = agents.pod_on(node) {
                let note = json!({"metadata": {"annotations": {PARKED: set_of(pod)}}});
                self.rest.patch(NODES, node.name(), Patch::Merge(note)).await?;
            }
        }
        Ok(())
    }

    async fn wait_stopped(&self, app: &str) -> Result<()> {
        let (labels, reachable) = (format!("{APP}={app}"), self.reachable_nodes().await?);
        let may_run = |pod: &Value| {
            reachable.contains(text(&pod["spec"]["nodeName"])) && !has_ended(text(&pod["status"]["phase"]))
        };
        self.until("these pods to stop", async || {
            let pods = self.list_own(PODS, &labels, may_run).await?;
            Ok(pods.iter().map(full_name).collect())
        })
        .await
    }

    async fn remove_finalizers_and_taints(&self) -> Result<Vec<String>> {
        let mut left = Vec::new();
        for collection in PROTECTED {
            left.extend(self.strip(collection, ["metadata", "finalizers"], |it| it == FINALIZER, |_| true).await?);
        }
        left.extend(self.remove_taints(|_| true).await?);
        Ok(left)
    }

    pub(super) async fn remove_taints(&self, is_selected: impl Fn(&Value) -> bool) -> Result<Vec<String>> {
        self.strip(NODES, ["spec", "taints"], |taint| TAINTS.contains(&text(&taint["key"])), is_selected).await
    }

    /// Removes berth's items from the list `part.field` in each selected object, and names the objects that had any.
    async fn strip(
        &self,
        collection: &str,
        [part, field]: [&str; 2],
        is_ours: fn(&Value) -> bool,
        is_selected: impl Fn(&Value) -> bool,
    ) -> Result<Vec<String>> {
        let has_any = |object: &Value| is_selected(object) && items(&object[part][field]).iter().any(is_ours);
        let objects = self.rest.list(collection, "", has_any).await?;
        for object in &objects {
            // The whole list is written, so it must not have changed.
            let mut patch = json!({"metadata": {"resourceVersion": object["metadata"]["resourceVersion"]}});
            patch[part][field] = items(&object[part][field]).iter().filter(|it| !is_ours(it)).cloned().collect();
            self.rest.patch(&home(collection, object), name(object), Patch::Merge(patch)).await?;
        }
        Ok(objects.iter().map(|object| name(object).into()).collect())
    }

    async fn patch_nodes(&self, patch: Value) -> Result<()> {
        for node in self.nodes().await? {
            self.rest.patch_status(NODES, node.name(), Patch::Strategic(patch.clone())).await?;
        }
        Ok(())
    }

    /// Names the pods that are not done with yet.
    async fn free_pods(&self) -> Result<Vec<String>> {
        let (reachable, mut left) = (self.reachable_nodes().await?, Vec::new());
        for (fate, pod) in self.pods().await? {
            let (home, uid) = (home(PODS, &pod), Some(text(&pod["metadata"]["uid"]).into()));
            match fate {
                Fate::Stranded => continue,
                Fate::Leaving if !reachable.contains(text(&pod["spec"]["nodeName"])) => continue,
                Fate::Leaving => {}
                Fate::Replace => {
                    self.rest.delete_if(&home, name(&pod), Preconditions { uid, resource_version: None }).await?;
                }
                Fate::Recreate => match self.recreate(&home, &pod).await {
                    Err(error) if self.force == Some(true) => {
                        (self.say)(&format!("Left behind, as --force allows; {error:#}"));
                        continue;
                    }
                    outcome => outcome?,
                },
                Fate::Ungate => {
                    let patch = json!({
                        "metadata": {"annotations": {WAITING_FOR: null}},
                        "spec": {"schedulingGates": [{"name": RESERVE_FIRST, "$patch": "delete"}]},
                    });
                    self.rest.patch(&home, name(&pod), Patch::Strategic(patch)).await?;
                }
            }
            left.push(full_name(&pod));
        }
        Ok(left)
    }

    /// Does nothing if the pod has changed, or if the policy's deletion has not taken hold yet.
    async fn recreate(&self, home: &str, pod: &Value) -> Result<()> {
        let cannot = || format!("cannot recreate the pod {} without berth's request; delete it", full_name(pod));
        let copy = pods::copy_without_berth(pod);
        let mut trial = copy.clone();
        (trial["metadata"]["name"], trial["metadata"]["generateName"]) = (Value::Null, "trial-".into());
        let admitted = self.rest.create(home, &trial, true).await.with_context(cannot)?;
        let [uid, resource_version] = ["uid", "resourceVersion"].map(|key| Some(text(&pod["metadata"][key]).into()));
        if admitted.is_none_or(|admitted| pods::requests_address(&admitted["spec"]))
            || !self.rest.delete_if(home, name(pod), Preconditions { uid, resource_version }).await?
        {
            return Ok(());
        }
        match self.rest.create(home, &copy, false).await {
            Err(error) => {
                bail!("deleted the pod {}, but {error:#}; apply this manifest to recreate it: {copy}", full_name(pod))
            }
            Ok(_) => Ok(()),
        }
    }

    /// Runs a cleanup Job on each node, made from the DaemonSet that is given with it.
    /// With `only`, other nodes' Jobs are left alone.
    pub(super) async fn clean_nodes(&self, used: &[(String, &Value)], only: Option<&str>) -> Result<()> {
        let labels = format!("{APP}={CLEANUP}");
        let is_selected = |job: &Value| only.is_none_or(|node| nodes::job_node(job) == node);
        let delete_jobs = async || {
            let jobs = self.list_own(JOBS, &labels, is_selected).await?;
            for job in &jobs {
                self.rest.delete(&home(JOBS, job), name(job)).await?;
            }
            Ok(jobs.iter().map(|job| name(job).into()).collect())
        };
        self.until("an earlier uninstall's Jobs to be deleted", &delete_jobs).await?;
        for (node, set) in used {
            self.rest.create(&home(JOBS, set), &nodes::cleanup_job(set, node), false).await?;
        }
        // A Job that someone has deleted proves nothing.
        let nodes_without = async |is_wanted: fn(&Value) -> bool| -> Result<Vec<String>> {
            let jobs = self.list_own(JOBS, &labels, is_selected).await?;
            let jobs: BTreeMap<_, _> = jobs.iter().map(|job| (nodes::job_node(job), job)).collect();
            let trouble = |node: &str| match jobs.get(node) {
                Some(job) => (!is_wanted(job)).then(|| nodes::job_trouble(job)),
                None => Some(format!("{node} (its Job has gone)")),
            };
            Ok(used.iter().filter_map(|(node, _)| trouble(node)).collect())
        };
        self.until("the cleanup of these nodes", async || nodes_without(nodes::job_is_over).await).await?;
        let failed = nodes_without(|job| !nodes::job_is(job, "Failed")).await?;
        if !failed.is_empty() {
            self.give_up("the cleanup failed on these nodes".into(), &failed)?;
        }
        // A Job left pending could run after berth has been installed again, and wipe that node.
        delete_jobs().await.map(drop)
    }

    async fn delete_crds(&self) -> Result<Vec<String>> {
        let mut left = Vec::new();
        for name in crd::crds().into_iter().filter_map(|crd| crd.metadata.name) {
            if self.rest.delete_if(CRDS, &name, Preconditions::default()).await? {
                left.push(name);
            }
        }
        Ok(left)
    }
}
