//! The `berth` command.

mod agent;
mod agent_args;
pub mod check_config;
mod cleanup;
pub mod compat;
mod controller;
mod crds;
mod doctor;
mod explain;
mod help;
mod inventory;
mod kubectl;
pub mod location;
mod plan;
mod release;
pub mod retire;
mod status;
pub mod table;
mod uninstall;

use std::{io::Write, process::ExitCode};

use clap::{CommandFactory, Parser};

/// Pod addresses, masquerade and eBPF forwarding for Kubernetes nodes.
#[derive(Debug, Parser)]
#[command(name = "berth", bin_name = "berth", version, propagate_version = true, after_help = help::TOP)]
enum Command {
    /// Run the node agent.
    #[command(after_help = help::AGENT)]
    Agent(Box<agent_args::Args>),
    /// Run the controller, which gives addresses to claims.
    Controller(controller::Args),
    /// List the cluster's allocations.
    #[command(after_help = help::INVENTORY)]
    Inventory(inventory::Args),
    /// End the hold of a node that is off, or free a retained address.
    Release(release::Args),
    /// Print berth's CustomResourceDefinitions.
    #[command(after_help = help::CRDS)]
    Crds,
    /// Show this node's faults, conditions, blocks and pods on one screen.
    #[command(after_help = help::STATUS)]
    Status(status::Args),
    /// Say what happens to a pod's traffic to a destination, and why.
    Explain(explain::Args),
    /// Check this node for faults, and give the cure for each.
    Doctor(doctor::Args),
    /// Size a cluster's ranges offline.
    Plan(Box<plan::Args>),
    /// Remove all that berth made on this node.
    Cleanup(cleanup::Args),
    /// Remove berth from the cluster or from one node, in an order that strands no pod.
    Uninstall(uninstall::Args),
    /// Validate a masquerade config offline, and print the effective policy.
    #[command(after_help = help::CHECK_CONFIG)]
    CheckConfig(check_config::Args),
    /// Remove ip-masq-agent's iptables chain once berth's table is in force, or roll back.
    #[command(after_help = help::RETIRE_CHAIN)]
    RetireChain(retire::Args),
    /// Print a shell's completion script.
    #[command(after_help = help::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Output {
    Table,
    Json,
}

pub fn main() -> ExitCode {
    report(if kubectl::is_plugin() { kubectl::run() } else { run() })
}

fn run() -> anyhow::Result<()> {
    let subcommands: Vec<String> = Command::command().get_subcommands().map(|it| it.get_name().into()).collect();
    match Command::parse_from(compat::normalise(std::env::args_os().collect(), &subcommands)) {
        Command::Agent(args) => agent::run(*args),
        Command::Controller(args) => controller::run(&args),
        Command::Inventory(args) => inventory::run(&args),
        Command::Release(args) => release::run(&args),
        Command::Crds => crds::run(),
        Command::Status(args) => status::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Cleanup(args) => cleanup::run(&args),
        Command::Uninstall(args) => uninstall::run(&args),
        Command::CheckConfig(args) => check_config::run(args),
        Command::RetireChain(args) => retire::run(args),
        Command::Completions { shell } => {
            // The generator panics on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "berth", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}

fn report(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as with `| head`.
        Err(error)
            if error.downcast_ref().is_some_and(|it: &std::io::Error| it.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
