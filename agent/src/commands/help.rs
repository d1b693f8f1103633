//! The examples that end the help of the commands that have none beside their flags.

pub const TOP: &str = "\
Examples:
  berth status                            # this node at a glance
  berth doctor                            # its faults, each with its fix
  berth explain shop/web-0 192.0.2.7:443  # what happens to that traffic
  berth check-config ip-masq-agent.yaml   # before you apply it

Run the node's commands in its agent's pod, or install this program as kubectl-berth.
`berth help COMMAND` has more examples.";

pub const AGENT: &str = "\
Examples:
  berth agent --node-name node1 --cni-bin-dir /opt/cni/bin --cni-conf-dir /etc/cni/net.d
  berth agent --pod-cidr 10.244.1.0/24          # without Kubernetes
  berth agent --masquerade-only --enable-ipv6   # in ip-masq-agent's place
  berth agent --metrics-listen 192.0.2.11:9743  # for Prometheus";

pub const RETIRE_CHAIN: &str = "\
Examples:
  berth retire-chain              # once berth runs on this node
  berth retire-chain --roll-back  # once ip-masq-agent runs here again";

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use crate::commands::Command;

    /// The calls of berth in the indented lines of a command's help.
    fn examples(command: &clap::Command) -> Vec<String> {
        let texts = [command.get_after_help(), command.get_after_long_help()].into_iter().flatten();
        let text: String = texts.map(|text| format!("{text}\n")).collect::<String>().replace("\\\n", " ");
        let commands = text
            .lines()
            .filter(|line| line.starts_with("  "))
            .flat_map(|line| line.split(" #").next().unwrap().split(" > ").next().unwrap().split(" | ").map(str::trim));
        commands.filter(|command| command.starts_with("berth ")).map(String::from).collect()
    }

    #[test]
    fn the_manual_has_every_flag() {
        let pages = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap();
        let manual: String = pages.filter_map(|page| std::fs::read_to_string(page.unwrap().path()).ok()).collect();
        let words: Vec<_> = manual.split(|it: char| !it.is_alphanumeric() && it != '-').collect();
        let mut missing = Vec::new();
        for command in Command::command().get_subcommands() {
            for flag in command.get_arguments().filter(|it| !it.is_hide_set()) {
                let Some(long) = flag.get_long() else { continue };
                let names = [Some(format!("--{long}")), flag.get_short().map(|short| format!("-{short}"))];
                if !names.iter().flatten().any(|name| words.contains(&name.as_str())) {
                    missing.push(format!("{command} --{long}"));
                }
            }
        }
        assert_eq!(missing, [""; 0]);
    }

    #[test]
    fn every_command_has_examples_and_each_parses() {
        let top = Command::command();
        for command in top.get_subcommands().chain([&top]) {
            assert!(!examples(command).is_empty(), "the help of {command} has no example");
            for example in examples(command) {
                if let Err(error) = Command::try_parse_from(shlex::split(&example).unwrap()) {
                    panic!("`{example}` does not parse: {error}");
                }
            }
        }
    }
}
