//! The `berth` command.

mod agent;
mod agent_args;
mod cleanup;
mod controller;
mod doctor;
mod explain;
mod help;
pub mod retire;

use std::{io::Write, process::ExitCode};

use berth_ctl::{
    check_config, cluster::Target, command::Shared, crds, inventory, ip_masq_agent, kubectl, plan, release, status,
    uninstall::command as uninstall,
};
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
    #[command(flatten)]
    Shared(Box<Shared>),
    /// Remove all that berth made on this node.
    Cleanup(cleanup::Args),
    /// Remove ip-masq-agent's iptables chain once berth's table is in force, or roll back.
    #[command(after_help = help::RETIRE_CHAIN)]
    RetireChain(retire::Args),
}

pub fn main() -> ExitCode {
    report(if kubectl::is_plugin() { kubectl::run() } else { run() })
}

fn run() -> anyhow::Result<()> {
    let subcommands: Vec<String> = Command::command().get_subcommands().map(|it| it.get_name().into()).collect();
    match Command::parse_from(ip_masq_agent::normalise(std::env::args_os().collect(), &subcommands)) {
        Command::Agent(args) => agent::run(*args),
        Command::Controller(args) => controller::run(&args),
        Command::Cleanup(args) => cleanup::run(&args),
        Command::RetireChain(args) => retire::run(args),
        Command::Shared(command) => run_shared(*command),
    }
}

fn run_shared(command: Shared) -> anyhow::Result<()> {
    match command {
        Shared::Inventory(args) => inventory::run(&args, &Target::default()),
        Shared::Release(args) => release::run(&args, &Target::default()),
        Shared::Crds => crds::run(),
        Shared::Status(args) => status::run(&args),
        Shared::Explain(args) => explain::run(&args),
        Shared::Doctor(args) => doctor::run(&args),
        Shared::Plan(args) => plan::run(&args),
        Shared::Uninstall(args) => uninstall::run(&args, &Target::default()),
        Shared::CheckConfig(args) => check_config::run(args),
        Shared::Completions { shell } => {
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
