//! `berth uninstall`.

use std::time::Duration;

use anyhow::{Result, ensure};
use berth_api::names::parse_namespace;

use super::{one_node::NodeSurvey, survey::Survey, uninstaller::Uninstall};
use crate::{
    cluster::{Target, block_on},
    terminal::{confirm, say},
};

/// The most obstacles that are named.
const SHOWN: usize = 30;

#[derive(Debug, clap::Args)]
#[command(after_help = "It needs an administrator's kubeconfig, and can be run again after an interruption.

Examples:
  berth uninstall --dry-run
  berth uninstall --context staging --yes
  berth uninstall --node worker-3")]
pub struct Args {
    /// Remove berth from this node only, and free the node's blocks. First drain the node, and exclude it from the
    /// agents' DaemonSet.
    #[arg(long, value_name = "NAME", conflicts_with = "force")]
    node: Option<String>,
    /// Do not ask for confirmation.
    #[arg(short, long)]
    yes: bool,
    /// Show what would be done, and change nothing.
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Continue even if some pods will be left stuck, or some nodes cannot be cleaned.
    #[arg(long)]
    force: bool,
    /// The kubeconfig's context. The default is its current one.
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The namespace of berth's pods. The default is the one in the ClusterRoleBinding `berth`, or else kube-system.
    #[arg(long, env = "BERTH_AGENT_NAMESPACE", value_name = "NAME", value_parser = parse_namespace)]
    agent_namespace: Option<String>,
    /// How long each step may wait for pods and nodes.
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
}

pub fn run(args: &Args, target: &Target) -> Result<()> {
    let target = Target { context: args.context.clone().or(target.context.clone()), ..target.clone() };
    block_on(async {
        let force = args.node.is_none().then_some(args.force);
        let uninstall = Uninstall::connect(&target, Duration::from_secs(args.timeout), force, say).await?;
        let uninstall = uninstall.with_agent_namespace(args.agent_namespace.clone());
        if let Some(node) = &args.node {
            return take_out(&uninstall, node, args).await;
        }
        let survey = uninstall.survey().await?;
        show(&survey);
        if args.dry_run {
            return Ok(());
        }
        ensure!(
            survey.obstacles.is_empty() || args.force,
            "nothing was changed; resolve what is in the way (listed above), or give --force to leave it behind"
        );
        confirm(args.yes, "Go on?")?;
        uninstall.run().await?;
        say("berth has gone.");
        if let Some((namespace, name)) = &survey.release {
            say(&format!("Helm still lists the release: run `helm uninstall {name} --namespace {namespace}`."));
        }
        Ok(())
    })
}

async fn take_out(uninstall: &Uninstall, node: &str, args: &Args) -> Result<()> {
    let NodeSurvey { server, blocks, holds, obstacles } = uninstall.survey_node(node).await?;
    say(&format!("This removes berth from the node {node} of the cluster at {server}."));
    say(&format!("  Block claims to delete: {blocks}"));
    say(&format!("  Holds on other claims to end: {holds}"));
    show_obstacles(&obstacles);
    if args.dry_run {
        return Ok(());
    }
    ensure!(obstacles.is_empty(), "nothing was changed; resolve what is in the way (listed above)");
    confirm(args.yes, "Go on?")?;
    uninstall.run_on_node(node).await?;
    say(&format!("berth has gone from {node}."));
    Ok(())
}

fn show(Survey { server, nodes, replaced, recreated, claims, is_masquerade_only, obstacles, .. }: &Survey) {
    say(&format!("This removes berth from the cluster at {server}."));
    say(&format!("  Nodes to clean: {nodes}"));
    say(&format!("  Pods to delete, so that their controllers replace them: {replaced}"));
    say(&format!("  Unscheduled pods to create again without berth's request: {recreated}"));
    say(&format!("  Claims to delete, with every class and pool: {claims}"));
    say(match is_masquerade_only {
        true => "Afterwards pods' traffic is masqueraded only if something else, such as ip-masq-agent, does it.",
        false => "Afterwards pods have no network until the nodes have another plugin.",
    });
    show_obstacles(obstacles);
}

fn show_obstacles(obstacles: &[String]) {
    if !obstacles.is_empty() {
        say("In the way:");
    }
    obstacles.iter().take(SHOWN).for_each(|obstacle| say(&format!("  {obstacle}")));
    if obstacles.len() > SHOWN {
        say(&format!("  and {} more", obstacles.len() - SHOWN));
    }
}
