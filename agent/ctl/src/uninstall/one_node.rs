//! Takes one node out of berth, and leaves the rest of the cluster as it is.

use anyhow::{Context, Result, ensure};
use berth_api::{
    crd::IPClaim,
    objects::{MetadataExt, Node},
};
use berth_proto::{clip, names::is_name};
use kube::api::{Patch, Preconditions};
use serde_json::Value;

use super::{
    agents::{Agents, is_scheduled},
    nodes,
    uninstaller::Uninstall,
};
use crate::{
    allocations::clear_holder,
    cluster::send,
    rest::{CLAIMS, NODES, full_name, name, within},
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
        let blocks = claims.iter().filter(|claim| claim.is_block_of(node)).count();
        Ok(NodeSurvey { server: self.server.clone(), blocks, holds: claims.len() - blocks, obstacles })
    }

    /// Nothing is freed until the node has shown that it no longer carries it.
    pub async fn run_on_node(&self, node: &str) -> Result<()> {
        (self.say)("1/3 Running `berth cleanup` on the node");
        let set = self.ensure_no_obstacle(node).await?;
        self.clean_nodes(&[(node.into(), &set)], Some(node)).await?;
        self.ensure_no_obstacle(node).await?;

        (self.say)("2/3 Removing berth's conditions, resource and taint from the Node");
        self.rest.patch_status(NODES, node, Patch::Strategic(nodes::without_reports())).await?;
        self.until("the taint to be removed", async || self.remove_taints(|it| name(it) == node).await).await?;

        (self.say)("3/3 Ending its holds, and deleting its block claims");
        self.until("these claims to be released", async || self.release_claims(node).await).await
    }

    /// Returns the DaemonSet to copy. Time has passed since the survey, and an agent may have come back.
    async fn ensure_no_obstacle(&self, node: &str) -> Result<Value> {
        let agents = self.agents().await?;
        let obstacles = self.obstacles_on(node, &agents).await?;
        ensure!(obstacles.is_empty(), "stopped, because {}", obstacles[0]);
        agents.sets.into_iter().next().context("the DaemonSet has gone")
    }

    async fn obstacles_on(&self, wanted: &str, agents: &Agents) -> Result<Vec<String>> {
        let all = kube::Api::<Node>::all(self.rest.0.clone());
        let node = if is_name(wanted) { send(format!("read the Node {wanted}"), all.get(wanted)).await? } else { None };
        let node =
            node.with_context(|| format!("there is no Node {:?}; see `kubectl get nodes`", clip(wanted, 300)))?;
        let mut obstacles = Vec::new();
        if agents.sets.is_empty() {
            obstacles.push("the DaemonSet has gone, and the cleanup needs its image; install berth again".into());
        }
        if let Some(set) = agents.sets.iter().find(|set| is_scheduled(set, &node)) {
            let cure = "exclude the node with the DaemonSet's nodeSelector or affinity";
            obstacles.push(format!("the DaemonSet {} would run an agent there; {cure}", full_name(set)));
        }
        if let Some(pod) = agents.pod_on(&node) {
            let cure = "once the DaemonSet excludes the node, wait for the pod to terminate, or delete it";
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

    /// The claims that the node holds, and those for its blocks that are not yet deleted.
    async fn claims_of(&self, node: &str) -> Result<Vec<IPClaim>> {
        let mut claims: Vec<IPClaim> = self.all().await?;
        claims.retain(|claim| is_live_block(claim, node) || claim.holder().is_some_and(|it| it.node_name == node));
        Ok(claims)
    }

    /// Makes one write to each of the node's claims, and names them.
    async fn release_claims(&self, node: &str) -> Result<Vec<String>> {
        let mut left = Vec::new();
        for claim in self.claims_of(node).await? {
            let (namespace, name) = (claim.metadata.namespace(), claim.metadata.name());
            left.push(format!("{namespace}/{name}"));
            // A block is deleted first, since its hold may be all that shows whose it is.
            if is_live_block(&claim, node) {
                let same = Preconditions { uid: claim.metadata.uid.clone(), resource_version: None };
                self.rest.delete_if(&within(CLAIMS, namespace), name, same).await?;
            } else {
                clear_holder(&self.rest.0, claim, &format!("the node {node} was taken out of berth")).await?;
            }
        }
        Ok(left)
    }
}

fn is_live_block(claim: &IPClaim, node: &str) -> bool {
    claim.is_block_of(node) && !claim.metadata.is_deleting()
}
