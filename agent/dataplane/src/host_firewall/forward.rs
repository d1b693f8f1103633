//! Forward chains that drop by default, as Docker's does. An accept in berth's table cannot overrule them.

use anyhow::{Context, Result};
use berth_proto::{attachment::VETH_PREFIX, net::Family};

use super::{
    backend::Backend,
    chains::{admit_in_iptables, admit_in_nftables},
    legacy, nft,
    rule::{Action, Rule, Test},
};
use crate::nft::TABLE as OWN_TABLE;

/// One message, with the remedy, for each chain that drops by default and has no rules that let pods through.
pub fn dropping_chains() -> Result<Vec<String>> {
    let mut messages = in_nftables().context("cannot read nftables' forward chains")?;
    for family in Family::BOTH {
        let table = legacy::read_if_visible(family, "filter")
            .with_context(|| format!("cannot read the filter table of {}", Backend::Legacy.program(family)))?;
        if let Some((rules, Action::Drop)) = table.map(|table| table.built_in(libc::NF_INET_FORWARD))
            && !admits_pods(&rules)
        {
            messages.push(iptables_message(Backend::Legacy, family));
        }
    }
    Ok(messages)
}

fn in_nftables() -> std::io::Result<Vec<String>> {
    let mut messages = Vec::new();
    for nft::BaseChain { table, name, drops } in nft::base_chains(libc::NF_INET_FORWARD)? {
        if !drops || table.name == OWN_TABLE || table.is_awake()? != Some(true) || admits_pods(&table.rules(&name)?) {
            continue;
        }
        messages.push(match table.ip_family() {
            Some(family) if table.name == "filter" && name == "FORWARD" => iptables_message(Backend::Nft, family),
            _ => {
                let chain = format!("{} {}", table.label(), name.escape_debug());
                format!("the nftables chain {chain} drops forwarded packets by default; {}", admit_in_nftables(&chain))
            }
        });
    }
    Ok(messages)
}

fn iptables_message(backend: Backend, family: Family) -> String {
    let program = backend.program(family);
    format!("the chain FORWARD of {program} has the policy DROP; {}", admit_in_iptables(&program))
}

/// Whether the chain accepts everything from and to pods' veths, as the remedy says.
fn admits_pods(rules: &[Rule]) -> bool {
    let accepts = |test: Test| rules.iter().any(|rule| rule.action == Action::Accept && rule.tests == [test.clone()]);
    accepts(Test::In(VETH_PREFIX.into())) && accepts(Test::Out(VETH_PREFIX.into()))
}
