//! Turns config files into one policy.

use std::{collections::HashSet, net::IpAddr};

use super::{
    document,
    policy::{MAX_RANGES, Options, Policy},
    report::{ConfigError, Report},
    settings::{self, Settings},
};

/// A valid policy, and what its author should look at all the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parsed {
    pub policy: Policy,
    pub warnings: Vec<String>,
}

/// Reads files, given by name and content.
///
/// One file starts from the defaults, as in ip-masq-agent. Several start from nothing, as in Azure's
/// ip-masq-agent-v2: lists are joined, and a switch is on if any file turns it on.
pub fn parse(files: &[(String, Vec<u8>)], options: &Options) -> Result<Parsed, ConfigError> {
    let mut report = Report::default();
    let mut policy = Policy::defaults(options);
    let mut unlisted = Vec::new();
    match files.len() {
        0 => {}
        1 => unlisted = std::mem::take(&mut policy.non_masquerade),
        _ => policy.non_masquerade.clear(),
    }
    let mut shortest_resync = None;
    let mut any_list = false;
    for (name, bytes) in files {
        report.enter(name);
        let mut settings = read_file(bytes, options, &mut report);
        any_list |= settings.non_masquerade.is_some();
        settings.non_masquerade.get_or_insert_with(|| unlisted.clone());
        shortest_resync = shortest_resync.into_iter().chain(settings.resync_interval).min();
        add(&mut policy, settings, &mut report);
        let count = policy.non_masquerade.len() + policy.masquerade.len();
        if count > MAX_RANGES {
            report.error(0, format!("{count} ranges in all are over the limit of {MAX_RANGES}; merge or remove some"));
            break;
        }
    }
    if files.len() > 1 && !any_list {
        report
            .warn(0, "none of the merged files has nonMasqueradeCIDRs, so private ranges are masqueraded too; add it");
    }
    policy.resync_interval = shortest_resync.unwrap_or(policy.resync_interval);
    report.finish().map(|warnings| Parsed { policy, warnings })
}

fn read_file(bytes: &[u8], options: &Options, report: &mut Report) -> Settings {
    match document::first(bytes) {
        Ok(first) => {
            if let Some(line) = first.ignored_from {
                let remedy = "remove any \"---\" above, and indent all keys alike";
                report.warn(line, format!("only the first YAML document counts, so the rest is ignored; {remedy}"));
            }
            settings::read(&first.root, options, report)
        }
        Err(problem) => {
            report.error(problem.line, problem.message);
            Settings::default()
        }
    }
}

fn add(policy: &mut Policy, settings: Settings, report: &mut Report) {
    let exempt = settings.non_masquerade.unwrap_or_default();
    if let Some((line, limit)) = settings.cidr_limit.filter(|&(_, limit)| exempt.len() as i64 > limit) {
        let count = exempt.len();
        report.error(line, format!("cidrLimit is {limit}, but nonMasqueradeCIDRs has {count}; raise or remove it"));
    }
    let mut exempted: HashSet<_> = policy.non_masquerade.iter().copied().collect();
    policy.non_masquerade.extend(exempt.into_iter().filter(|&net| exempted.insert(net)));

    let mut holes: HashSet<_> = policy.masquerade.iter().copied().collect();
    for (line, net) in settings.masquerade.into_iter().filter(|&(_, net)| holes.insert(net)) {
        if exempted.contains(&net) {
            report.warn(line, format_args!("{net} is in both lists and is masqueraded; keep it in one"));
        }
        policy.masquerade.push(net);
    }

    for (line, address) in settings.snat {
        match policy.snat.iter().find(|other| other.is_ipv4() == address.is_ipv4()) {
            None => policy.snat.push(address),
            Some(&other) if other == address => {}
            Some(other) => {
                report.error(line, format_args!("snatAddresses has both {other} and {address}; keep one per family"));
            }
        }
    }
    policy.snat.sort_by_key(IpAddr::is_ipv6);
    policy.masq_link_local |= settings.masq_link_local;
    policy.masq_link_local_ipv6 |= settings.masq_link_local_ipv6;
}
