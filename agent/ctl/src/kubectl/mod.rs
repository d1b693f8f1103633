//! `kubectl berth`: the node commands from a workstation, by way of `kubectl exec`.

mod autoscalers;
mod checks;
mod command;
mod connectivity;
mod doctor;
mod egress;
mod explain;
mod gather;
mod history;
mod kube_proxy;
mod lookup;
mod objects;
mod stuck;
mod summary;
mod tool;

use std::{env, io::Write, os::unix::process::CommandExt, path::Path};

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, FromArgMatches};
use command::forwarded;
use tool::Kubectl;

use crate::{
    check_config, cluster::Target, command::Shared, crds, inventory, move_claims, plan, release, terminal::Output,
    uninstall,
};

/// Whether this program was started under the plugin's name.
pub fn is_plugin() -> bool {
    env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(command::NAME))
}

pub fn run() -> Result<()> {
    let matches = command::build().get_matches();
    let kubectl = Kubectl::from_arg_matches(&matches)?;
    let Some((name, own_matches)) = matches.subcommand() else { return summary::run(&kubectl, Output::Table, false) };
    let target = Target { kubeconfig: kubectl.kubeconfig.clone(), context: kubectl.context.clone() };
    if name == command::CONNECTIVITY {
        return connectivity::run(&kubectl, &connectivity::Args::from_arg_matches(own_matches)?, &target);
    }
    match Shared::from_arg_matches(&matches)? {
        Shared::Status(_) => status(&kubectl, own_matches),
        Shared::Explain(args) => explain::run(&kubectl, &args, own_matches),
        Shared::Doctor(args) => doctor::run(&kubectl, &args, own_matches),
        Shared::History(args) => history::run(&kubectl, &args, own_matches),
        Shared::Inventory(args) => inventory::run(&args, &target),
        Shared::Release(args) => release::run(&args, &target),
        Shared::MoveClaims(args) => move_claims::run(&args, &target),
        Shared::Uninstall(args) => uninstall::command::run(&args, &target),
        Shared::Plan(args) => plan::run(&args),
        Shared::CheckConfig(args) => check_config::run(args),
        Shared::Crds => crds::run(),
        Shared::Completions { shell } => {
            // The generator's script for bash does not work for a name with a hyphen.
            let (mut script, stand_in) = (Vec::new(), command::NAME.replace('-', ""));
            clap_complete::generate(shell, &mut command::build(), &stand_in, &mut script);
            Ok(std::io::stdout().write_all(String::from_utf8(script)?.replace(&stand_in, command::NAME).as_bytes())?)
        }
    }
}

fn output(matches: &ArgMatches) -> Output {
    matches.get_one("output").copied().unwrap_or(Output::Table)
}

fn status(kubectl: &Kubectl, matches: &ArgMatches) -> Result<()> {
    let Some((node, pod)) = kubectl.chosen_node(matches)? else {
        let for_a_node = forwarded("status", matches, &["output", "all", "namespace"]);
        ensure!(for_a_node.len() == 1, "filters and --watch apply to one node; add --node or --pod");
        return summary::run(kubectl, output(matches), matches.get_flag("all"));
    };
    let mut arguments = forwarded("status", matches, &[]);
    if let Some(pod) = pod.filter(|_| !arguments.iter().any(|it| it == "--")) {
        arguments.extend(["--".into(), pod.into()]);
    }
    let agent = kubectl.agent_on(&node)?;
    Err(kubectl.attached(&agent, &arguments)?.exec()).context(tool::MISSING)
}
