//! `kubectl berth connectivity`: starts short-lived pods, and tests the paths between them.

mod paths;
mod pods;

use std::{io::Write, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use berth_api::objects::Node;
use berth_proto::list;
use paths::{Origin, Path};
use pods::Fixture;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    objects::Agent,
    tool::{Kubectl, for_each},
};
use crate::{
    cluster::{Target, block_on},
    echo::Outcome,
    rest::Rest,
    terminal::{Output, say},
};

/// Without `--node`. Each is tested against each.
const MAX_NODES: usize = 8;
/// kube-proxy takes a moment to learn of a new Service, so a path that fails gets more tries.
const TRIES: usize = 3;

#[derive(Debug, clap::Args)]
#[command(about = "Start short-lived pods, and test the paths between them")]
#[command(after_help = "The pods run the agents' image, in the agents' namespace unless -n names another.

Examples:
  kubectl berth connectivity
  kubectl berth connectivity --node worker-1 --node worker-2 --external example.com:443")]
pub struct Args {
    /// Test this node. Repeatable. The default is up to eight Ready nodes, picked from across the list of nodes.
    #[arg(long, value_name = "NODE")]
    node: Vec<String>,
    /// Also connect from each pod to this server outside the cluster.
    #[arg(long, value_name = "HOST:PORT")]
    external: Vec<String>,
    /// How long the pods may take to start.
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..=300))]
    timeout: u64,
    /// The output format. JSON is a list of the tested paths, and a path that failed has an `error`.
    #[arg(short, long, default_value = "table")]
    output: Output,
}

pub fn run(kubectl: &Kubectl, args: &Args, target: &Target) -> Result<()> {
    let nodes = choose(kubectl.nodes()?, &args.node)?;
    let agents = kubectl.agents(&nodes)?;
    let model = agents.iter().find_map(|agent| agent.pod.as_ref()).context("none of those nodes has a berth pod")?;
    let namespace = kubectl.namespace.as_deref().unwrap_or(kubectl.agent_namespace());
    let paths = block_on(async {
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let fixture = Fixture::new(Rest(target.connect().await?.0), namespace);
        say(&format!("Starting pods in {namespace} on {}", list(nodes.iter().map(Node::name))));
        let test = async {
            let started = fixture.start(model, &nodes, Duration::from_secs(args.timeout)).await?;
            let mut origins = paths::plan(&started, &nodes, agents.clone(), &args.external);
            for _ in 0..TRIES {
                origins = for_each(&origins, |origin| try_paths(kubectl, origin.clone()));
                tokio::task::yield_now().await;
            }
            Ok(origins.into_iter().flat_map(|origin| origin.paths).collect::<Vec<_>>())
        };
        let outcome = tokio::select! {
            outcome = test => outcome,
            _ = interrupt.recv() => Err(anyhow::anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow::anyhow!("interrupted")),
        };
        let removal = fixture.remove().await;
        outcome.and_then(|paths| removal.map(|()| paths))
    })?;
    let text = match args.output {
        Output::Json => serde_json::to_string_pretty(&paths)? + "\n",
        Output::Table => paths::render(&paths),
    };
    let printed = std::io::stdout().write_all(text.as_bytes());
    let failed = paths.iter().filter(|path| path.outcome.error.is_some()).count();
    ensure!(failed == 0, "{failed} of {} paths failed; `kubectl berth doctor` looks for the cause", paths.len());
    Ok(printed?)
}

fn choose(mut nodes: Vec<Node>, named: &[String]) -> Result<Vec<Node>> {
    if let Some(unknown) = named.iter().find(|name| nodes.iter().all(|node| node.name() != *name)) {
        bail!("there is no Linux node {unknown:?}; see `kubectl get nodes`");
    }
    nodes.retain(|node| if named.is_empty() { node.is_ready() } else { named.iter().any(|name| name == node.name()) });
    ensure!(!nodes.is_empty(), "no node is Ready; `kubectl berth doctor` looks for the cause");
    let step = if named.is_empty() { nodes.len().div_ceil(MAX_NODES) } else { 1 };
    Ok(nodes.into_iter().step_by(step).collect())
}

/// Tests those of its paths that have not passed yet.
fn try_paths(kubectl: &Kubectl, mut origin: Origin) -> Origin {
    let mut open: Vec<&mut Path> = origin.paths.iter_mut().filter(|path| path.outcome.error.is_some()).collect();
    let Some(pod) = origin.pod.as_ref().filter(|_| !open.is_empty()) else { return origin };
    open.sort_by_key(|path| !path.echoes);
    let flags = open.iter().map(|path| format!("--{}={}", if path.echoes { "echo" } else { "connect" }, path.address));
    let arguments: Vec<String> = ["echo".into()].into_iter().chain(flags).collect();
    let runner = Agent { node: origin.node.clone(), pod: Some(pod.clone()) };
    match kubectl.ask(&runner, &arguments).and_then(|answer| Ok(serde_json::from_slice::<Vec<Outcome>>(&answer)?)) {
        Ok(outcomes) => open.into_iter().zip(outcomes).for_each(|(path, outcome)| path.record(outcome)),
        Err(error) => open.into_iter().for_each(|path| path.outcome.error = Some(format!("not tested: {error:#}"))),
    }
    origin
}
