//! ip-masq-agent's command line, so that its DaemonSet works with only the image changed.

use std::{ffi::OsString, path::Path, time::Duration};

use berth_policy::masquerade::{DEFAULT_CHAIN, MIN_RESYNC, PortRanges, duration};
use clap::{ArgAction, builder::BoolishValueParser};

/// The longest chain name that iptables takes.
const MAX_CHAIN_BYTES: usize = 28;

/// ip-masq-agent's flags. As in Go, the last of a repeated flag counts.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "ip-masq-agent's flags")]
pub struct MasqArgs {
    /// The iptables chain that ip-masq-agent used. berth reports the chain while it is still in force.
    #[arg(long, env = "BERTH_MASQ_CHAIN", overrides_with = "masq_chain", value_name = "NAME")]
    #[arg(default_value = DEFAULT_CHAIN, value_parser = chain_name)]
    pub masq_chain: String,

    /// With --masquerade-only, masquerade IPv6 too.
    #[arg(long, env = "BERTH_ENABLE_IPV6", overrides_with = "enable_ipv6", default_value = "false")]
    #[arg(action = ArgAction::Set, go_switch())]
    pub enable_ipv6: bool,

    /// Pick every masqueraded source port at random. With =false, a connection keeps its port if that port is free.
    #[arg(long, env = "BERTH_RANDOM_FULLY", overrides_with = "random_fully", default_value = "true")]
    #[arg(action = ArgAction::Set, go_switch())]
    pub random_fully: bool,

    /// Exempt every reserved IPv4 range from masquerade, not only the private ones. This has no effect if the config
    /// lists nonMasqueradeCIDRs.
    #[arg(long, env = "BERTH_NOMASQ_ALL_RESERVED_RANGES", overrides_with = "nomasq_all_reserved_ranges")]
    #[arg(default_value = "false")]
    #[arg(action = ArgAction::Set, go_switch())]
    pub nomasq_all_reserved_ranges: bool,

    /// Source ports for masqueraded TCP, UDP and SCTP, such as 1024-29999,32768-65535.
    #[arg(long, env = "BERTH_TO_PORTS", overrides_with = "to_ports", value_name = "RANGES")]
    #[arg(default_value = "", hide_default_value = true)]
    pub to_ports: PortRanges,

    /// Seconds between full checks of the rules. Overrides the config's resyncInterval.
    #[arg(long, env = "BERTH_RESYNC_INTERVAL", overrides_with = "resync_interval", value_name = "SECONDS")]
    #[arg(value_parser = resync_interval)]
    pub resync_interval: Option<Duration>,
}

/// Makes a flag a boolean as Go has them: `--flag` or `--flag=false`, but never `--flag false`.
pub trait GoSwitch {
    fn go_switch(self) -> Self;
}

impl GoSwitch for clap::Arg {
    fn go_switch(self) -> Self {
        let optional_value = self.num_args(0..=1).require_equals(true).default_missing_value("true");
        optional_value.value_parser(BoolishValueParser::new()).value_name("BOOL").hide_possible_values(true)
    }
}

pub fn chain_name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > MAX_CHAIN_BYTES || text.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(format!("a chain's name has 1 to {MAX_CHAIN_BYTES} bytes and no spaces"));
    }
    Ok(text.to_owned())
}

fn resync_interval(text: &str) -> Result<Duration, String> {
    let with_unit = if text.parse::<i64>().is_ok() { &format!("{text}s") } else { text };
    let interval = duration::parse(with_unit).ok_or("write a number of seconds, or a duration like 1m30s")?;
    Ok(interval.max(MIN_RESYNC))
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Switch,
    Valued,
    LogSwitch,
    LogValued,
    Version,
}

/// One of the flags that ip-masq-agent or Azure's v2 takes, with one dash or two.
struct GoFlag<'a> {
    kind: Kind,
    name: &'a str,
    value: Option<&'a str>,
}

impl<'a> GoFlag<'a> {
    fn read(word: &'a OsString) -> Option<Self> {
        let word = word.to_str()?.strip_prefix('-')?;
        let word = word.strip_prefix('-').unwrap_or(word);
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let kind = match name.replace('_', "-").as_str() {
            "enable-ipv6" | "random-fully" | "nomasq-all-reserved-ranges" => Kind::Switch,
            "masq-chain" | "to-ports" | "resync-interval" => Kind::Valued,
            "add-dir-header"
            | "alsologtostderr"
            | "legacy-stderr-threshold-behavior"
            | "logtostderr"
            | "one-output"
            | "skip-headers"
            | "skip-log-headers" => Kind::LogSwitch,
            "alsologtostderrthreshold"
            | "log-backtrace-at"
            | "log-dir"
            | "log-file"
            | "log-file-max-size"
            | "log-flush-frequency"
            | "stderrthreshold"
            | "v"
            | "vmodule" => Kind::LogValued,
            "version" => Kind::Version,
            _ => return None,
        };
        Some(Self { kind, name, value })
    }
}

/// Rewrites a command line that was written for ip-masq-agent into one that clap reads. Others are left alone.
pub fn normalise(argv: Vec<OsString>, subcommands: &[String]) -> Vec<OsString> {
    let Some((program, words)) = argv.split_first() else { return argv };
    let is_subcommand = |word: &OsString| word == "help" || subcommands.iter().any(|name| word == name.as_str());
    let old_name =
        Path::new(program).file_name().is_some_and(|name| name.to_string_lossy().starts_with("ip-masq-agent"));
    let (stands_in, words) = match words.split_first() {
        Some((first, rest)) if first == "agent" => (false, rest),
        Some((first, _)) if is_subcommand(first) => return argv,
        _ if old_name || words.first().and_then(GoFlag::read).is_some() => (true, words),
        _ => return argv,
    };

    let mut rewritten = vec![program.clone(), "agent".into()];
    if stands_in && !words.iter().any(|word| word == "--masquerade-only") {
        rewritten.push("--masquerade-only".into());
    }
    let mut words = words.iter();
    let mut may_be_a_value = false;
    while let Some(word) = words.next() {
        let Some(GoFlag { kind, name, value }) = GoFlag::read(word) else {
            let text = word.to_string_lossy();
            let is_flag = text.starts_with('-') && !matches!(&*text, "-" | "--");
            if stands_in && !is_flag && !may_be_a_value && !is_subcommand(word) {
                // Go stops at the first word that is no flag, so `--enable-ipv6 false` has always meant true.
                eprintln!("warning: {word:?} and all after it are ignored, as by ip-masq-agent; write --flag=value");
                break;
            }
            may_be_a_value = is_flag && !text.contains('=');
            rewritten.push(if text == "-help" { "--help".into() } else { word.clone() });
            continue;
        };
        may_be_a_value = false;
        let takes_next = value.is_none() && matches!(kind, Kind::Valued | Kind::LogValued);
        let value = if takes_next { words.next().cloned() } else { value.map(OsString::from) };
        match kind {
            Kind::Version if value.as_ref().is_none_or(|value| value != "false") => {
                return vec![program.clone(), "--version".into()];
            }
            Kind::Switch | Kind::Valued => {
                let mut flag = OsString::from(format!("--{name}"));
                flag.extend(value.into_iter().flat_map(|value| ["=".into(), value]));
                rewritten.push(flag);
            }
            Kind::Version | Kind::LogSwitch | Kind::LogValued => {}
        }
    }
    rewritten
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    enum Command {
        Agent {
            #[arg(long)]
            masquerade_only: bool,
            #[command(flatten)]
            masq: MasqArgs,
        },
    }

    fn rewrite(line: &str) -> String {
        let argv = normalise(line.split(' ').map(OsString::from).collect(), &["agent".into(), "status".into()]);
        argv[1..].join(" ".as_ref()).into_string().unwrap()
    }

    fn flags(line: &str) -> Result<MasqArgs, clap::Error> {
        let Command::Agent { masq, .. } = Command::try_parse_from(format!("berth {}", rewrite(line)).split(' '))?;
        Ok(masq)
    }

    #[test]
    fn the_old_name_or_the_old_flags_start_masquerade_only_mode() {
        for line in ["/ip-masq-agent", "ip-masq-agent-v2 --v=2", "berth -v 2 --logtostderr", "berth --version=false"] {
            assert_eq!(rewrite(line), "agent --masquerade-only", "{line}");
        }
        assert_eq!(rewrite("ip-masq-agent --listen [::1]:1 -log_file x"), "agent --masquerade-only --listen [::1]:1");
        assert_eq!(rewrite("ip-masq-agent --masquerade-only"), "agent --masquerade-only");
    }

    #[test]
    fn other_command_lines_are_left_alone() {
        for words in ["status -v", "--help", "-V", "stauts", "help agent", "agent --mtu 1400 stray"] {
            assert_eq!(rewrite(&format!("berth {words}")), words);
        }
        assert_eq!(rewrite("berth"), "");
        assert_eq!(rewrite("/ip-masq-agent status -o json"), "status -o json");
    }

    #[test]
    fn version_and_help_are_asked_for_in_go_spellings() {
        for line in ["berth --version", "ip-masq-agent -v=2 -version", "berth agent --version=raw"] {
            assert_eq!(rewrite(line), "--version");
        }
        assert_eq!(rewrite("ip-masq-agent -help"), "agent --masquerade-only --help");
    }

    #[test]
    fn the_defaults_are_ip_masq_agents() {
        let args = flags("ip-masq-agent --to-ports=").unwrap();
        assert_eq!((args.enable_ipv6, args.random_fully, args.nomasq_all_reserved_ranges), (false, true, false));
        assert_eq!((&*args.masq_chain, args.to_ports.0, args.resync_interval), ("IP-MASQ-AGENT", vec![], None));
    }

    #[test]
    fn go_spellings_work_with_or_without_the_subcommand_and_the_last_one_counts() {
        let words = "-masq-chain A --masq-chain=B -enable-ipv6 --random-fully -random-fully=F \
                     --nomasq-all-reserved-ranges=1 -to-ports 5-9,11 --resync-interval=30";
        for program in ["berth", "berth agent"] {
            let args = flags(&format!("{program} {words}")).unwrap();
            assert_eq!((args.enable_ipv6, args.random_fully, args.nomasq_all_reserved_ranges), (true, false, true));
            assert_eq!((&*args.masq_chain, args.to_ports.0), ("B", vec![(5, 9), (11, 11)]));
            assert_eq!(args.resync_interval, Some(Duration::from_secs(30)));
        }
    }

    #[test]
    fn words_after_a_stray_one_are_ignored_as_in_go() {
        let args = flags("ip-masq-agent --enable-ipv6 false --random-fully=false").unwrap();
        assert!(args.enable_ipv6 && args.random_fully);
        assert!(flags("berth -v=2 status").is_err(), "a misplaced subcommand must not start an agent");
    }

    #[test]
    fn bad_values_and_unknown_flags_are_refused() {
        for words in
            ["--to-ports=9-1", "--to-ports", "--masq-chain=", "-enable-ipv6=maybe", "--resync-interval=x", "--x"]
        {
            assert!(flags(&format!("ip-masq-agent {words}")).is_err(), "{words}");
        }
    }
}
