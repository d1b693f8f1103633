//! The plugin's command line. It is made from `berth`'s, so that the two cannot drift apart.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Args, Command, Subcommand, parser::ValueSource};

use super::{connectivity, tool::Kubectl};
use crate::{command::Shared, history};

pub const NAME: &str = "kubectl-berth";
pub const NODE: &str = "on_node";
pub const POD: &str = "on_pod";
pub const CONNECTIVITY: &str = "connectivity";
/// The commands that need no node.
const LOCAL: [&str; 8] =
    ["inventory", "release", "move-claims", "plan", "check-config", "uninstall", "crds", "completions"];

const TOP: &str = "With no command, it sums up the cluster. Examples:
  kubectl berth
  kubectl berth doctor
  kubectl berth explain shop/web-0 203.0.113.7
  kubectl berth --context staging status --node worker-1";
const STATUS: &str = "Examples:
  kubectl berth status                         # nodes, conditions, address use and claims
  kubectl berth status --node worker-1 --watch
  kubectl berth status -n shop --pod web-0     # the pod, on whichever node it runs";
const EXPLAIN: &str = "Examples:
  kubectl berth explain shop/web-0 203.0.113.7
  kubectl berth explain -n shop web-0 db-0     # to a pod on any node
  kubectl berth explain --node worker-1 10.244.1.17 10.96.0.10:53";
const DOCTOR: &str = "Examples:
  kubectl berth doctor                         # the cluster and every node
  kubectl berth doctor --pod shop/web-0        # also why that pod is stuck
  kubectl berth doctor --node worker-1 --bundle worker-1.tar.gz";

fn original(name: &str) -> Command {
    Shared::augment_subcommands(Command::new("berth")).find_subcommand(name).cloned().unwrap_or_default()
}

pub fn build() -> Command {
    let node = Arg::new(NODE).long("node").value_name("NODE").help("Run on this node");
    let pod =
        Arg::new(POD).long("pod").value_name("[NAMESPACE/]POD").conflicts_with(NODE).help("Run on this pod's node");
    let on_nodes = [
        original("status")
            .about("Show a summary of the cluster, or the status of one node")
            .args([&node, &pod])
            .after_help(STATUS),
        original("explain")
            .arg(node.clone().help("The node to ask, when the sender is given as an address"))
            .after_help(EXPLAIN),
        original("history")
            .arg(node.clone().help("Ask only this node"))
            .after_help(history::EXAMPLES.replace(" berth ", " kubectl berth ")),
        original("doctor")
            .about("Check the cluster and its nodes, and say how to fix each fault")
            .args([node, pod])
            .after_help(DOCTOR),
        connectivity::Args::augment_args(Command::new(CONNECTIVITY)),
    ];
    let local = LOCAL.map(original).map(|command| {
        let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        command.after_help(
            examples
                .replace(" berth ", " kubectl berth ")
                .replace("/berth", "/kubectl-berth")
                .replace("_berth", "_kubectl-berth"),
        )
    });
    let commands = on_nodes.into_iter().chain(local).enumerate().map(|(place, it)| it.display_order(place));
    Kubectl::augment_args(Command::new(NAME))
        .bin_name("kubectl berth")
        .version(env!("CARGO_PKG_VERSION"))
        .about("Inspect berth on any node of a cluster")
        .after_help(TOP)
        .subcommands(commands)
}

/// The command's name and those of its own arguments that were typed, for `berth` to take.
pub fn forwarded(name: &str, matches: &ArgMatches, except: &[&str]) -> Vec<OsString> {
    let (mut flags, mut operands) = (vec![OsString::from(name)], Vec::new());
    for arg in original(name).get_arguments() {
        let id = arg.get_id().as_str();
        if except.contains(&id) || matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        let values = matches.get_raw(id).into_iter().flatten();
        match arg.get_long() {
            None => operands.extend(values.map(OsString::from)),
            Some(long) if !arg.get_action().takes_values() => flags.push(format!("--{long}").into()),
            Some(long) => flags.extend(values.map(|value| OsString::from_iter([format!("--{long}=").as_ref(), value]))),
        }
    }
    flags.extend((!operands.is_empty()).then(|| "--".into()));
    [flags, operands].concat()
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;

    fn forward(line: &[&str]) -> Vec<OsString> {
        let matches = build().try_get_matches_from([&[NAME], line].concat()).unwrap();
        let (name, matches) = matches.subcommand().unwrap();
        forwarded(name, matches, &[])
    }

    #[test]
    fn every_example_parses_and_every_flag_can_be_forwarded() {
        build().debug_assert();
        for example in [TOP, STATUS, EXPLAIN, DOCTOR].iter().flat_map(|text| text.lines().skip(1)) {
            let words = example.split('#').next().unwrap().split_whitespace().skip(1);
            build().try_get_matches_from(words).unwrap();
        }
        for arg in build().get_subcommands().flat_map(Command::get_arguments) {
            assert!(arg.is_positional() || arg.get_long().is_some(), "{arg:?}");
        }
    }

    #[test]
    fn arguments_stay_arguments_and_the_plugins_own_stay_behind() {
        let typed = ["-n", "shop", "status", "--context=c", "--node", "n", "-w", "-ojson", "--", "-x; $(y)"];
        assert_eq!(forward(&typed), ["status", "--namespace=shop", "--watch", "--output=json", "--", "-x; $(y)"]);
    }

    #[test]
    fn a_command_that_runs_here_gets_the_flags_that_were_typed_before_it() {
        for (line, fields) in [
            ("--context c --agent-namespace a uninstall -y", ["context: Some(\"c\")", "agent_namespace: Some(\"a\")"]),
            ("-n shop inventory --node n", ["namespace: Some(\"shop\")", "node: Some(\"n\")"]),
            ("-n shop release web", ["namespace: Some(\"shop\")", "target: Some(\"web\")"]),
        ] {
            let matches = build().try_get_matches_from([NAME].into_iter().chain(line.split(' '))).unwrap();
            let command = format!("{:?}", Shared::from_arg_matches(&matches).unwrap());
            assert!(fields.iter().all(|field| command.contains(field)), "{line}: {command}");
        }
    }
}
