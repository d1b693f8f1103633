//! `kubectl berth`: the node commands from a workstation, by way of `kubectl exec`.

mod autoscalers;
mod checks;
mod command;
mod doctor;
mod explain;
mod gather;
mod objects;
mod summary;
mod tool;

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::Write,
    os::{fd::AsRawFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgMatches, FromArgMatches};
use command::forwarded;
use nix::sys::memfd::{MFdFlags, memfd_create};
use tool::Kubectl;

use crate::terminal::Output;

/// Whether this program was started under the plugin's name.
pub fn is_plugin() -> bool {
    env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(command::NAME))
}

pub fn run() -> Result<()> {
    let matches = command::build().get_matches();
    let kubectl = Kubectl::from_arg_matches(&matches)?;
    match matches.subcommand() {
        None => summary::run(&kubectl, Output::Table, false),
        Some(("status", matches)) => status(&kubectl, matches),
        Some(("explain", matches)) => explain::run(&kubectl, matches),
        Some(("doctor", matches)) => doctor::run(&kubectl, matches),
        Some(("completions", matches)) => {
            let shell: clap_complete::Shell = *matches.get_one("shell").context("name a shell")?;
            // The generator's script for bash does not work for a name with a hyphen.
            let (mut script, stand_in) = (Vec::new(), command::NAME.replace('-', ""));
            clap_complete::generate(shell, &mut command::build(), &stand_in, &mut script);
            Ok(std::io::stdout().write_all(String::from_utf8(script)?.replace(&stand_in, command::NAME).as_bytes())?)
        }
        Some((name, matches)) => run_here(&kubectl, forwarded(name, matches, &[])),
    }
}

/// The node that `--node` or `--pod` names, and that pod.
fn place(kubectl: &Kubectl, matches: &ArgMatches) -> Result<Option<(String, Option<String>)>> {
    if let Some(name) = matches.get_one::<String>(command::POD) {
        let pod = kubectl.pod(name)?;
        return Ok(Some((pod.node()?.into(), Some(pod.name()))));
    }
    Ok(matches.get_one::<String>(command::NODE).map(|node| (node.clone(), None)))
}

fn output(matches: &ArgMatches) -> Output {
    matches.get_one("output").copied().unwrap_or(Output::Table)
}

fn status(kubectl: &Kubectl, matches: &ArgMatches) -> Result<()> {
    let Some((node, pod)) = place(kubectl, matches)? else {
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

/// Runs a command that needs no node as `berth` would, in the chosen cluster.
fn run_here(kubectl: &Kubectl, arguments: Vec<OsString>) -> Result<()> {
    let usual = || env::var_os("HOME").map(|home| Path::new(&home).join(".kube/config").into_os_string());
    let mut files: Vec<PathBuf> = match &kubectl.kubeconfig {
        Some(file) => vec![file.clone()],
        None => env::var_os("KUBECONFIG")
            .filter(|it| !it.is_empty())
            .or_else(usual)
            .iter()
            .flat_map(env::split_paths)
            .collect(),
    };
    // Of several kubeconfigs, the first that names a current context decides.
    let mut choice = File::from(memfd_create("context", MFdFlags::empty())?);
    if let Some(context) = &kubectl.context {
        if !kubectl.text(&["config", "get-contexts", "--output=name"])?.lines().any(|known| known == context) {
            bail!("the kubeconfig has no context {context:?}; `kubectl config get-contexts` lists them");
        }
        write!(choice, "{}", serde_json::json!({"apiVersion": "v1", "kind": "Config", "current-context": context}))?;
        files.retain(|file| file.exists());
        files.insert(0, format!("/proc/self/fd/{}", choice.as_raw_fd()).into());
    }
    let mut berth = Command::new(env::current_exe()?);
    if kubectl.kubeconfig.is_some() || kubectl.context.is_some() {
        berth.env("KUBECONFIG", env::join_paths(files).context("a kubeconfig's path cannot hold a colon")?);
    }
    Err(berth.arg0("berth").args(arguments).exec()).context("cannot run berth")
}
