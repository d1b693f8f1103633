//! Takes berth out of a cluster.
//!
//! Each step reads the cluster afresh and can be repeated, so an interrupted uninstall is finished by another.

mod agents;
pub mod command;
mod namespaces;
mod nodes;
mod one_node;
mod pods;
mod rest;
mod steps;

use std::time::Duration;

use agents::{AGENTS, APP, Agents};
use anyhow::Result;
use berth_api::{client, names::has_ended};
pub use one_node::NodeSurvey;
use pods::Fate;
use rest::{Rest, full_name, name, text};
use serde_json::Value;
use tokio::sync::OnceCell;

const NODES: &str = "/api/v1/nodes";
const PODS: &str = "/api/v1/pods";
const CLAIMS: &str = "/apis/berth.dev/v1alpha1/ipclaims";
const DAEMON_SETS: &str = "/apis/apps/v1/daemonsets";
const DEPLOYMENTS: &str = "/apis/apps/v1/deployments";
const JOBS: &str = "/apis/batch/v1/jobs";
/// Each kind, its collection, and where its pod template is.
const WORKLOADS: [(&str, &str, &str); 6] = [
    ("Deployment", DEPLOYMENTS, "/spec/template/spec"),
    ("ReplicaSet", "/apis/apps/v1/replicasets", "/spec/template/spec"),
    ("StatefulSet", "/apis/apps/v1/statefulsets", "/spec/template/spec"),
    ("DaemonSet", DAEMON_SETS, "/spec/template/spec"),
    ("CronJob", "/apis/batch/v1/cronjobs", "/spec/jobTemplate/spec/template/spec"),
    ("Job", JOBS, "/spec/template/spec"),
];

pub struct Uninstall {
    rest: Rest,
    server: String,
    named_namespace: Option<String>,
    namespace: OnceCell<String>,
    patience: Duration,
    /// Whether to go on after a wait that ran out. None where that is not on offer.
    force: Option<bool>,
    say: fn(&str),
}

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
    /// Reads the client's settings. It sends nothing yet.
    pub async fn new(context: Option<String>, patience: Duration, force: Option<bool>, say: fn(&str)) -> Result<Self> {
        let (client, server) = client::new(client::Options { context, retries: true, cure: "set KUBECONFIG" }).await?;
        Ok(Self { rest: Rest(client), server, named_namespace: None, namespace: OnceCell::new(), patience, force, say })
    }

    pub async fn survey(&self) -> Result<Survey> {
        let (agents, namespace) = (self.agents().await?, self.namespace().await?);
        let (mut nodes, mut obstacles) = (0, Vec::new());
        for node in self.rest.list(NODES, "", |_| true).await? {
            let name = name(&node);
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
            let cure = if kind == "Job" { "let it finish, or delete it" } else { "take that out of its template" };
            let dependence = |workload: &Value| pods::dependence(workload.pointer(template)?);
            for workload in self.rest.list(collection, "", |it| is_live(kind, it) && dependence(it).is_some()).await? {
                let (name, what) = (full_name(&workload), dependence(&workload).unwrap_or_default());
                obstacles.push(format!("the {kind} {name} has {what}; {cure}"));
            }
        }
        let pods = self.pods().await?;
        let meeting = |wanted| pods.iter().filter(move |(fate, _)| *fate == wanted).map(|(_, pod)| full_name(pod));
        obstacles.extend(meeting(Fate::Stranded).map(|pod| {
            format!("the pod {pod} needs berth, and no controller would replace it; delete it, and make it again later")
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

    async fn agents(&self) -> Result<Agents> {
        let mut sets = Vec::new();
        for name in AGENTS {
            sets.extend(self.get_own(DAEMON_SETS, name).await?);
        }
        let labels = format!("{APP} in ({})", AGENTS.join(","));
        let pods = self.list_own(PODS, &labels, |pod| !has_ended(text(&pod["status"]["phase"]))).await?;
        Ok(Agents { sets, pods })
    }

    /// The pods that depend on berth.
    async fn pods(&self) -> Result<Vec<(Fate, Value)>> {
        let pods = self.rest.list(PODS, "", |pod| pods::fate(pod).is_some()).await?;
        Ok(pods.into_iter().filter_map(|pod| Some((pods::fate(&pod)?, pod))).collect())
    }
}

/// Whether the workload's own template may yet make pods. A Deployment answers for its ReplicaSets.
fn is_live(kind: &str, workload: &Value) -> bool {
    match kind {
        "ReplicaSet" => !pods::is_controlled(workload),
        "Job" => !nodes::job_is_over(workload),
        _ => true,
    }
}
