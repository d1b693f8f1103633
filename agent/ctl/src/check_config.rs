//! `berth check-config`: validates a masquerade config offline and prints the policy that it gives.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_policy::masquerade::{self, Options, Parsed, Policy, duration};
use berth_proto::config_files::{self, MAX_FILE_BYTES};
use clap::ArgAction;
use ipnet::IpNet;
use serde::Serialize;

use crate::{ip_masq_agent::GoSwitch, terminal::Output};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A masquerade config file, a ConfigMap manifest, a directory of ip-masq* files, or - for standard input.
    file: PathBuf,

    /// Say whether traffic to this address is masqueraded. Repeatable.
    #[arg(long, value_name = "IP")]
    destination: Vec<IpAddr>,

    /// Pass =false to check the config for an agent that runs with --masquerade-only and without --enable-ipv6.
    #[arg(long, default_value = "true", action = ArgAction::Set, go_switch())]
    enable_ipv6: bool,

    /// Check the config for an agent that runs with --nomasq-all-reserved-ranges.
    #[arg(long, default_value = "false", action = ArgAction::Set, go_switch())]
    nomasq_all_reserved_ranges: bool,

    #[arg(short, long, value_enum, default_value = "table")]
    output: Output,
}

/// The effective policy under the config's own key names, and what follows from it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Effective<'a> {
    #[serde(rename = "nonMasqueradeCIDRs")]
    non_masquerade: &'a [IpNet],
    #[serde(rename = "masqueradeCIDRs")]
    masquerade: &'a [IpNet],
    masq_link_local: bool,
    #[serde(rename = "masqLinkLocalIPv6")]
    masq_link_local_ipv6: bool,
    snat_addresses: &'a [IpAddr],
    resync_interval: String,
    /// Every exempt prefix, link-local ones included.
    exempt: Vec<IpNet>,
    warnings: &'a [String],
    verdicts: Vec<Answer>,
}

#[derive(Serialize)]
struct Answer {
    destination: IpAddr,
    masquerade: bool,
    rule: String,
}

pub fn run(args: Args) -> Result<()> {
    let options = Options { all_reserved: args.nomasq_all_reserved_ranges, ipv6: args.enable_ipv6 };
    let Parsed { policy, warnings } = masquerade::parse(&read(&args.file)?, &options)?;
    let link_local = policy.exempt_link_local().filter(|net| options.ipv6 || net.addr().is_ipv4());
    let effective = Effective {
        non_masquerade: &policy.non_masquerade,
        masquerade: &policy.masquerade,
        masq_link_local: policy.masq_link_local,
        masq_link_local_ipv6: policy.masq_link_local_ipv6,
        snat_addresses: &policy.snat,
        resync_interval: duration::format(policy.resync_interval),
        exempt: policy.non_masquerade.iter().copied().chain(link_local).collect(),
        warnings: &warnings,
        verdicts: args.destination.iter().map(|&destination| answer(&policy, &options, destination)).collect(),
    };
    let text = match args.output {
        Output::Json => serde_json::to_string_pretty(&effective)? + "\n",
        Output::Table => {
            warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
            table(&effective)
        }
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the policy"),
    }
}

fn read(path: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    if path.is_dir() {
        let files = config_files::read(path)?;
        ensure!(!files.is_empty(), "{} holds no ip-masq* file; name the config itself", path.display());
        return Ok(files);
    }
    let (name, source): (_, io::Result<Box<dyn Read>>) = match path.to_str() {
        Some("-") => ("standard input".to_owned(), Ok(Box::new(io::stdin()))),
        _ => (path.display().to_string(), File::open(path).map(|file| Box::new(file) as _)),
    };
    let mut bytes = Vec::new();
    // One byte more than the limit is enough to be refused.
    let read = source.and_then(|source| source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {name}"))?;
    Ok(masquerade::files_in_manifest(&name, &bytes)?.unwrap_or_else(|| vec![(name, bytes)]))
}

fn answer(policy: &Policy, options: &Options, destination: IpAddr) -> Answer {
    let destination = destination.to_canonical();
    if destination.is_ipv6() && !options.ipv6 {
        return Answer { destination, masquerade: false, rule: "IPv6 is not enabled".to_owned() };
    }
    let verdict = policy.verdict(destination);
    Answer { destination, masquerade: verdict.masquerade, rule: verdict.rule.to_string() }
}

fn table(policy: &Effective<'_>) -> String {
    let action = |masquerade| if masquerade { "masquerade" } else { "exempt" };
    let mut rows = vec![("DESTINATION".to_owned(), "ACTION", "WHY")];
    let mut footer = String::new();
    if policy.verdicts.is_empty() {
        let (listed, link_local) = policy.exempt.split_at(policy.non_masquerade.len());
        for (nets, masquerade, why) in [
            (listed, false, "nonMasqueradeCIDRs"),
            (link_local, false, "link-local"),
            (policy.masquerade, true, "masqueradeCIDRs"),
        ] {
            rows.extend(nets.iter().map(|net| (net.to_string(), action(masquerade), why)));
        }
        rows.push(("any other".to_owned(), action(true), "in no listed range"));
        let sources: Vec<_> = policy.snat_addresses.iter().map(IpAddr::to_string).collect();
        let source = if sources.is_empty() { "the outgoing interface's".to_owned() } else { sources.join(", ") };
        footer = format!("\nSource address:  {source}\nResync interval: {}\n", policy.resync_interval);
    }
    rows.extend(policy.verdicts.iter().map(|v| (v.destination.to_string(), action(v.masquerade), v.rule.as_str())));
    let width = rows.iter().map(|(destination, ..)| destination.len()).max().unwrap_or_default();
    let lines = rows.iter().map(|(destination, action, why)| format!("{destination:width$}  {action:10}  {why}\n"));
    lines.chain([footer]).collect()
}
