//! The `berth` command. On a system other than Linux, it has only the commands for a workstation.

#[cfg(target_os = "linux")]
mod agent;
#[cfg(target_os = "linux")]
mod agent_args;
#[cfg(target_os = "linux")]
mod cleanup;
#[cfg(target_os = "linux")]
mod controller;
#[cfg(target_os = "linux")]
mod controller_http;
#[cfg(target_os = "linux")]
mod doctor;
#[cfg(target_os = "linux")]
mod explain;
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "it has the examples of the node's commands too"))]
mod help;
#[cfg(target_os = "linux")]
mod history;
#[cfg(target_os = "linux")]
pub mod retire;

use std::{io::Write, process::ExitCode};

use berth_ctl::{
    check_config, cluster::Target, command::Shared, crds, echo, inventory, ip_masq_agent, kubectl, move_claims, plan,
    release, uninstall::command as uninstall,
};
use clap::{CommandFactory, Parser};

#[cfg(not(target_os = "linux"))]
const LINUX_ONLY: &str = "this command runs only on a Linux node; \
    from here, `kubectl berth` runs status, explain, doctor and history on any node";

/// Pod addresses, masquerade and eBPF forwarding for Kubernetes nodes.
#[derive(Debug, Parser)]
#[command(name = "berth", bin_name = "berth", version, propagate_version = true, after_help = help::TOP)]
enum Command {
    /// Run the node agent.
    #[command(after_help = help::AGENT)]
    #[cfg(target_os = "linux")]
    Agent(Box<agent_args::Args>),
    /// Run the controller, which gives addresses to claims.
    #[cfg(target_os = "linux")]
    Controller(controller::Args),
    #[command(flatten)]
    Shared(Box<Shared>),
    /// Remove everything that berth made on this node.
    #[cfg(target_os = "linux")]
    Cleanup(cleanup::Args),
    /// Remove ip-masq-agent's iptables chain once berth's table is in force, or roll back.
    #[command(after_help = help::RETIRE_CHAIN)]
    #[cfg(target_os = "linux")]
    RetireChain(retire::Args),
    /// Runs in the pods of `kubectl berth connectivity`.
    #[command(
        hide = true,
        after_help = "Examples:\n  berth echo\n  berth echo --echo 10.244.2.17:8080 --connect example.com:443"
    )]
    Echo(echo::Args),
    /// Stands in for the commands that need Linux, so that they fail with the reason.
    #[cfg(not(target_os = "linux"))]
    #[command(name = "agent", aliases = ["controller", "cleanup", "retire-chain"], hide = true, disable_help_flag = true)]
    LinuxOnly {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<std::ffi::OsString>,
    },
}

pub fn main() -> ExitCode {
    report(if kubectl::is_plugin() { kubectl::run() } else { run() })
}

fn run() -> anyhow::Result<()> {
    let subcommands: Vec<String> = Command::command().get_subcommands().map(|it| it.get_name().into()).collect();
    match Command::parse_from(ip_masq_agent::normalise(std::env::args_os().collect(), &subcommands)) {
        #[cfg(target_os = "linux")]
        Command::Agent(args) => agent::run(*args),
        #[cfg(target_os = "linux")]
        Command::Controller(args) => controller::run(&args),
        #[cfg(target_os = "linux")]
        Command::Cleanup(args) => cleanup::run(&args),
        #[cfg(target_os = "linux")]
        Command::RetireChain(args) => retire::run(args),
        #[cfg(not(target_os = "linux"))]
        Command::LinuxOnly { .. } => anyhow::bail!(LINUX_ONLY),
        Command::Echo(args) => echo::run(&args),
        Command::Shared(command) => run_shared(*command),
    }
}

fn run_shared(command: Shared) -> anyhow::Result<()> {
    match command {
        Shared::Inventory(args) => inventory::run(&args, &Target::default()),
        Shared::Release(args) => release::run(&args, &Target::default()),
        Shared::MoveClaims(args) => move_claims::run(&args, &Target::default()),
        Shared::Crds => crds::run(),
        #[cfg(target_os = "linux")]
        Shared::Status(args) => berth_ctl::status::run(&args),
        #[cfg(target_os = "linux")]
        Shared::Explain(args) => explain::run(&args),
        #[cfg(target_os = "linux")]
        Shared::Doctor(args) => doctor::run(&args),
        #[cfg(target_os = "linux")]
        Shared::History(args) => history::run(&args),
        #[cfg(not(target_os = "linux"))]
        Shared::Status(_) | Shared::Explain(_) | Shared::Doctor(_) | Shared::History(_) => anyhow::bail!(LINUX_ONLY),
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
