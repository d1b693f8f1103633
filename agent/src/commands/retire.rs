//! `berth retire-chain`: hands masquerading over from ip-masq-agent's chain to berth's table, or back.
//!
//! Each direction removes one set of rules only while the other is in force, so no connection falls between them.

use anyhow::{Result, bail, ensure};
use berth_ctl::ip_masq_agent::chain_name;
use berth_dataplane::host_firewall::{self, OldChain};
use berth_policy::masquerade::DEFAULT_CHAIN;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// ip-masq-agent's iptables chain.
    #[arg(long, env = "BERTH_MASQ_CHAIN", value_name = "NAME", default_value = DEFAULT_CHAIN, value_parser = chain_name)]
    masq_chain: String,

    /// Delete berth's nftables table instead of the chain. Use this once ip-masq-agent runs on the node again.
    #[arg(long)]
    roll_back: bool,
}

pub fn run(args: Args) -> Result<()> {
    let chains = host_firewall::every_old_chain(&args.masq_chain)?;
    if args.roll_back { roll_back(&args.masq_chain, &chains) } else { retire(&args.masq_chain, &chains) }
}

fn retire(name: &str, chains: &[OldChain]) -> Result<()> {
    let covered = host_firewall::own_families()?.unwrap_or_default();
    ensure!(!covered.is_empty(), "berth's table is not in force on this node, so {name} stays; start berth first");
    if let Some(chain) = chains.iter().find(|chain| chain.masquerades() && !covered.contains(&chain.family)) {
        bail!(
            "berth does not masquerade {}, as {} does; start it with --enable-ipv6 first",
            chain.family,
            chain.label()
        );
    }
    for chain in chains {
        chain.remove()?;
        println!("Retired {}.", chain.label());
    }
    if chains.is_empty() {
        println!("Nothing to do: POSTROUTING does not jump to {name}.");
    }
    Ok(())
}

fn roll_back(name: &str, chains: &[OldChain]) -> Result<()> {
    let Some(covered) = host_firewall::own_families()? else {
        println!("Nothing to do: berth has no table on this node.");
        return Ok(());
    };
    for family in covered {
        ensure!(
            chains.iter().any(|chain| chain.family == family && chain.masquerades()),
            "{name} does not masquerade {family} on this node, so berth's table stays; start ip-masq-agent first{}",
            family.pick("", ", with --enable-ipv6"),
        );
    }
    host_firewall::delete_own_table()?;
    println!("Deleted berth's table. Only {name} masquerades now.");
    Ok(())
}
