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
mod inventory;
mod kubectl;
mod location;
mod plan;
mod release;
pub mod retire;
mod status;
pub mod table;
mod uninstall;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Pod addresses, masquerade and eBPF forwarding for Kubernetes nodes.
#[derive(Debug, Parser)]
#[command(name = "berth", bin_name = "berth", version, propagate_version = true)]
enum Command {
    /// Run the node agent.
    Agent(Box<agent_args::Args>),
    /// Run the controller, which gives addresses to claims.
    Controller(controller::Args),
    /// List the cluster's allocations.
    Inventory(inventory::Args),
    /// End the hold of a node that is off, or free a retained address.
    Release(release::Args),
    /// Print berth's CustomResourceDefinitions.
    Crds,
    /// Show this node's conditions, blocks and attachments.
    Status(status::Args),
    /// Say what happens to a pod's traffic to a destination, and why.
    Explain(explain::Args),
    /// Check this node for faults, and give the cure for each.
    Doctor(doctor::Args),
    /// Size a cluster's ranges offline.
    Plan(Box<plan::Args>),
    /// Remove all that berth made on this node.
    Cleanup(cleanup::Args),
    /// Remove berth from the cluster, in an order that strands no pod.
    Uninstall(uninstall::Args),
    /// Validate a masquerade config offline, and print the effective policy.
    CheckConfig(check_config::Args),
    /// Remove ip-masq-agent's iptables chain once berth's table is in force, or roll back.
    RetireChain(retire::Args),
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
