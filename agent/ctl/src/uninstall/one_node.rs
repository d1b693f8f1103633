//! Takes one node out of berth, and leaves the rest of the cluster as it is.

use anyhow::{Context, Result, ensure};
use berth_api::crd::IPClaim;
use berth_proto::{clip, names::is_name, reason::Reason};
use jiff::Timestamp;
use kube::api::{Patch, Preconditions};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    CLAIMS, NODES, Uninstall,
    agents::{Agents, is_scheduled},
    nodes,
    rest::{full_name, home, name},
};

/// What taking a node out would do.
pub struct NodeSurvey {
    pub server: String,
    pub blocks: usize,
    /// Of claims other than its blocks'.
    pub holds: usize,
    /// Each with its cure.
    pub obstacles: Vec<String>,
}

impl Uninstall {
    pub async fn survey_node(&self, node: &str) -> Result<NodeSurvey> {
        let obstacles = self.obstacles_on(node, &self.agents().await?).await?;
        let claims = self.claims_of(node).await?;
        let blocks = claims.iter().filter(|(_, claim)| claim.is_block_of(node)).count();
        Ok(NodeSurvey { server: self.server.clone(), blocks, holds: claims.len() - blocks, obstacles })
    }

    /// Nothing is freed until the node has shown that it no longer carries it.
    pub async fn run_on_node(&self, node: &str) -> Result<()> {
        (self.say)("1/3 Running `berth cleanup` on the node");
        let set = self.check_way(node).await?;
        self.clean_nodes(&[(node.into(), &set)], Some(node)).await?;
        self.check_way(node).await?;

        (self.say)("2/3 Removing berth's conditions, resource and taint from the Node");
        self.rest.patch_status(NODES, node, Patch::Strategic(nodes::without_reports())).await?;
        self.until("the taint to go", async || self.remove_taints(|it| name(it) == node).await).await?;

        (self.say)("3/3 Ending its holds, and deleting its block claims");
        self.until("these claims to be let go", async || self.let_go(node).await).await
    }

    /// Returns the DaemonSet to copy. Time has passed since the survey, and an agent may have come back.
    async fn check_way(&self, node: &str) -> Result<Value> {
        let agents = self.agents().await?;
        let obstacles = self.obstacles_on(node, &agents).await?;
        ensure!(obstacles.is_empty(), "stopped, because {}", obstacles[0]);
        agents.sets.into_iter().next().context("the DaemonSet has gone")
    }

    async fn obstacles_on(&self, wanted: &str, agents: &Agents) -> Result<Vec<String>> {
        let node = if is_name(wanted) { self.rest.get(NODES, wanted).await? } else { None };
        let node =
            node.with_context(|| format!("there is no Node {:?}; see `kubectl get nodes`", clip(wanted, 300)))?;
        let mut obstacles = Vec::new();
        if agents.sets.is_empty() {
            obstacles.push("the DaemonSet has gone, and the cleanup needs its image; install berth again".into());
        }
        if let Some(set) = agents.sets.iter().find(|set| is_scheduled(set, &node)) {
            let cure = "leave the node out by the DaemonSet's nodeSelector or affinity";
            obstacles.push(format!("the DaemonSet {} would run an agent there; {cure}", full_name(set)));
        }
        if let Some(pod) = agents.pod_on(&node) {
            let cure = "once the DaemonSet leaves the node out, wait for the pod to go, or delete it";
            obstacles.push(format!("the agent {} is still there; {cure}", full_name(pod)));
        }
        if !nodes::is_reachable(&node) {
            obstacles.push("the node is out of reach; wait for it, or delete its Node if it is off for good".into());
        }
        // Of the pods that depend on berth, those that are bound are on its network.
        for (_, pod) in self.pods().await?.iter().filter(|(_, pod)| pod["spec"]["nodeName"] == wanted) {
            let pod = full_name(pod);
            obstacles.push(format!("the pod {pod} still has berth's address; drain the node, or delete the pod"));
        }
        Ok(obstacles)
    }

    /// Those that it holds, and those for its blocks that are not yet deleted.
    async fn claims_of(&self, node: &str) -> Result<Vec<(Value, IPClaim)>> {
        let read = |object: Value| -> Result<_> {
            let claim = IPClaim::deserialize(&object);
            let claim = claim.with_context(|| format!("cannot read the claim {}", full_name(&object)))?;
            let is_block = claim.is_block_of(node) && claim.metadata.deletion_timestamp.is_none();
            let is_held = claim.holder().is_some_and(|holder| holder.node_name == node);
            Ok((is_block || is_held).then_some((object, claim)))
        };
        self.rest.list(CLAIMS, "", |_| true).await?.into_iter().filter_map(|it| read(it).transpose()).collect()
    }

    /// Makes one write to each of the node's claims, and names them.
    async fn let_go(&self, node: &str) -> Result<Vec<String>> {
        let mut left = Vec::new();
        for (object, claim) in self.claims_of(node).await? {
            let home = home(CLAIMS, &object);
            // A block is deleted first, since its hold may be all that shows whose it is.
            if claim.is_block_of(node) && claim.metadata.deletion_timestamp.is_none() {
                let same = Preconditions { uid: claim.metadata.uid, resource_version: None };
                self.rest.delete_if(&home, name(&object), same).await?;
            } else if let Some(mut status) = claim.status {
                status.clear_holder(
                    Reason::Released,
                    format!("the node {node} was taken out of berth"),
                    Timestamp::now(),
                );
                let patch = json!({
                    "metadata": {"resourceVersion": claim.metadata.resource_version},
                    "status": {"holder": null, "conditions": status.conditions},
                });
                self.rest.patch_status(&home, name(&object), Patch::Merge(patch)).await?;
            }
            left.push(full_name(&object));
        }
        Ok(left)
    }
}
