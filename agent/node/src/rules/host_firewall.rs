//! Other programs' rules, and what they leave behind.

use std::net::IpAddr;

use berth_dataplane::{
    conntrack,
    host_firewall::{self, Chains},
    netlink::Netlink,
};
use berth_proto::{
    condition::State,
    net::{Family, number},
    notice::{Notice, Part, Topic},
    reason::Reason,
};
use ipnet::IpNet;

use crate::health::StatusRegistry;

/// Shows an old masquerade chain, and forward chains that drop pods' traffic.
pub fn report(status: &StatusRegistry, old_chain: &str, exempt: impl FnOnce() -> Vec<(IpAddr, IpAddr)>) {
    let notices = |texts: Vec<String>| texts.into_iter().map(Notice::new).collect();
    let dropping = dropping_chains(&status.blocks()).unwrap_or_else(|error| vec![Notice::new(format!("{error:#}"))]);
    status.set_notices(Topic::HostFirewall, dropping);
    let old_chains = match host_firewall::old_chains(old_chain) {
        Ok(chains) => {
            let exempt = if chains.is_empty() { Vec::new() } else { exempt() };
            let conflict = chains.iter().find_map(|chain| {
                let address = chain.disagrees(&exempt)?;
                Some(State::no(Reason::OldChain, format!("{address} is exempt but is still masqueraded: {chain}")))
            });
            status.set_part(Part::OldChain, conflict.unwrap_or_else(State::in_sync));
            chains.iter().map(ToString::to_string).collect()
        }
        Err(error) => vec![format!("{error:#}")],
    };
    status.set_notices(Topic::OldChain, notices(old_chains));
}

/// The chains that surely stop pods are faults, as they are for the doctor. Without blocks, the pods are another
/// plugin's, and a chain that drops by default is only a warning.
fn dropping_chains(blocks: &[IpNet]) -> anyhow::Result<Vec<Notice>> {
    let mut faults = Vec::new();
    for family in Family::BOTH {
        let Some(block) = blocks.iter().find(|block| family.has(block.addr())) else { continue };
        let mut host = Netlink::open()?;
        let device = host.route_to(family.far_away())?.and_then(|found| found.devices().next());
        let uplink = device.map(|index| host.link_at(index)).transpose()?.flatten().unwrap_or_default().name;
        for obstacle in Chains::read(family)?.dropping_pods(family.address(number(block.network()) + 1), &uplink)? {
            let (cause, is_fault) = obstacle.harm();
            let notice = Notice::with_cure(cause, obstacle.cure).fault();
            faults.extend((is_fault && !faults.contains(&notice)).then_some(notice));
        }
    }
    Ok(if faults.is_empty() {
        host_firewall::dropping_chains()?.into_iter().map(Notice::new).collect()
    } else {
        faults
    })
}

/// A flow that began while the rules were away is tracked as untranslated, and would stay so for
/// as long as it kept trying. Those that were answered are working, and are left alone.
pub fn restart_untranslated_flows(status: &StatusRegistry, exempt: &[(IpAddr, IpAddr)]) {
    let own = Netlink::open().and_then(|mut host| host.addresses(None)).unwrap_or_default();
    let is_own = |address: IpAddr| own.iter().any(|(_, own)| *own == address);
    let is_exempt = |address| exempt.get(exempt.partition_point(|it| it.1 < address)).is_some_and(|it| it.0 <= address);
    let deleted = conntrack::delete_where(|entry| {
        let ([source, _], [destination, _]) = (entry.original, entry.reply);
        !entry.answered
            && !entry.source_translated
            && !is_exempt(destination)
            && !is_own(source)
            && !is_own(destination)
    });
    if let Err(error) = deleted {
        status.warn(
            None,
            Reason::FlushFailed,
            &format!("cannot delete the conntrack entries of untranslated flows: {error}"),
        );
    }
}
