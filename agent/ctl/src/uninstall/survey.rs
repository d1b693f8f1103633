//! What an uninstall would do, and what is in its way. It changes nothing.

use anyhow::Result;
use serde_json::Value;

use super::{
    agents::AGENTS,
    nodes,
    pods::{self, Fate},
    uninstaller::Uninstall,
};
use crate::rest::{CLAIMS, DAEMON_SETS, DEPLOYMENTS, JOBS, full_name, is_controlled, name};

/// Each kind, its collection, and where its pod template is.
const WORKLOADS: [(&str, &str, &str); 6] = [
    ("Deployment", DEPLOYMENTS, "/spec/template/spec"),
    ("ReplicaSet", "/apis/apps/v1/replicasets", "/spec/template/spec"),
    ("StatefulSet", "/apis/apps/v1/statefulsets", "/spec/template/spec"),
    ("DaemonSet", DAEMON_SETS, "/spec/template/spec"),
    ("CronJob", "/apis/batch/v1/cronjobs", "/spec/jobTemplate/spec/template/spec"),
    ("Job", JOBS, "/spec/template/spec"),
];

/// What an uninstall would do.
pub struct Survey {
    pub server: String,
    pub nodes: usize,
    pub replaced: usize,
    pub recreated: usize,
    pub claims: usize,
    /// Whether berth only stands in for ip-masq-agent.
    pub is_masquerade_only: bool,
    /// What it would strand or leave, each with its cure.
    pub obstacles: Vec<String>,
    /// The namespace and name of the Helm release, if Helm installed berth.
    pub release: Option<(String, String)>,
}

impl Uninstall {
    pub async fn survey(&self) -> Result<Survey> {
        let (agents, namespace) = (self.agents().await?, self.namespace().await?);
        let (mut nodes, mut obstacles) = (0, Vec::new());
        for node in self.nodes().await? {
            let name = node.name();
            match (agents.of(&node), nodes::is_reachable(&node)) {
                (Some(_), true) => nodes += 1,
                (Some(_), false) => obstacles
                    .push(format!("the node {name} is out of reach; wait for it, or run `berth cleanup` there later")),
                (None, _) if nodes::is_marked(&node) => obstacles.push(format!(
                    "the node {name} ran berth, but the DaemonSet has gone from {namespace}; \
                    install it again, give --agent-namespace, or run `berth cleanup` there"
                )),
                (None, _) => {}
            }
        }
        for (kind, collection, template) in WORKLOADS {
            // A Job's template cannot be edited.
            let cure = if kind == "Job" { "let it finish, or delete it" } else { "remove that from its pod template" };
            let dependence = |workload: &Value| pods::dependence(workload.pointer(template)?);
            for workload in self.rest.list(collection, "", |it| is_live(kind, it) && dependence(it).is_some()).await? {
                let (name, what) = (full_name(&workload), dependence(&workload).unwrap_or_default());
                obstacles.push(format!("the {kind} {name} has {what}; {cure}"));
            }
        }
        let pods = self.pods().await?;
        let meeting = |wanted| pods.iter().filter(move |(fate, _)| *fate == wanted).map(|(_, pod)| full_name(pod));
        obstacles.extend(meeting(Fate::Stranded).map(|pod| {
            format!("the pod {pod} needs berth, and no controller would replace it; delete it, and recreate it later")
        }));
        let release = agents.sets.first().and_then(|set| {
            let annotation = |key| set["metadata"]["annotations"][format!("meta.helm.sh/release-{key}")].as_str();
            Some((annotation("namespace")?.into(), annotation("name")?.into()))
        });
        Ok(Survey {
            server: self.server.clone(),
            nodes,
            replaced: meeting(Fate::Replace).count(),
            recreated: meeting(Fate::Recreate).count(),
            claims: self.rest.list(CLAIMS, "", |_| true).await?.len(),
            is_masquerade_only: agents.sets.first().is_some_and(|set| name(set) == AGENTS[1]),
            obstacles,
            release,
        })
    }
}

/// Whether the workload's own template may yet make pods. A Deployment answers for its ReplicaSets.
fn is_live(kind: &str, workload: &Value) -> bool {
    match kind {
        "ReplicaSet" => !is_controlled(workload),
        "Job" => !nodes::job_is_over(workload),
        _ => true,
    }
}
