//! berth's one nftables table: writes it in single transactions, and reads it back.

mod elements;
mod listing;
pub mod monitor;
mod offload;
mod rules;
mod script;
mod syntax;
mod transport;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Write,
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, anyhow};
use berth_proto::{
    clip,
    kernel::{Element, Set},
};
pub use elements::write_elements;
pub use listing::Listing;
use nftables::helper::{DEFAULT_ARGS, DEFAULT_NFT, NftablesError, apply_ruleset_raw, get_current_ruleset_raw};
use nix::sys::memfd::{MFdFlags, memfd_create};
pub use offload::RESET_MARK;
pub use rules::{Rules, Scope, drop_cause};
pub use syntax::set_name;
pub use transport::TunnelRules;

use crate::{
    netfilter,
    nfnetlink::terminated,
    nft_attributes as nfta,
    socket::{self, found},
};

/// In the `inet` family.
pub(super) const TABLE: &str = "berth";

/// The contents of the table's sets.
pub type Members = BTreeMap<Set, BTreeSet<Element>>;

/// Rises with every transaction in the namespace, whoever makes it.
pub fn generation() -> socket::Result<u32> {
    let kind = netfilter::kind(libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETGEN);
    let answer = netfilter::open()?.request(kind, 0, &netfilter::body(0, &[]), monitor::read_generation)?;
    Ok(answer.unwrap_or(0))
}

/// None if there is no table.
pub fn read() -> Result<Option<Listing>> {
    // Asked directly, because older versions of nft leave the flags, such as `dormant`, out of their JSON.
    let kind = netfilter::kind(libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETTABLE);
    let body = netfilter::body(libc::NFPROTO_INET as u8, &[(nfta::TABLE, &terminated(TABLE))]);
    let flags = netfilter::open()?.request(kind, 0, &body, |message| netfilter::number(message, nfta::TABLE_FLAGS));
    let Some(flags) = found(flags).context("cannot read nftables; berth needs NET_ADMIN")? else { return Ok(None) };
    let text = get_current_ruleset_raw(DEFAULT_NFT, ["list", "table", "inet", TABLE]).map_err(explain)?;
    Listing::parse(&text, flags.unwrap_or(0) != 0).map(Some)
}

/// Makes the table as described, keeping what `present` shows to be right.
pub fn write(rules: &Rules, members: &Members, present: Option<&Listing>) -> Result<()> {
    match present.filter(|listing| !listing.is_odd) {
        Some(listing) => {
            run(&script::whole(rules, members, Some(listing))).or_else(|_| run(&script::whole(rules, members, None)))
        }
        None => run(&script::whole(rules, members, None)),
    }
}

fn run(script: &str) -> Result<()> {
    let Err(error) = apply_ruleset_raw(script, DEFAULT_NFT, DEFAULT_ARGS) else { return Ok(()) };
    // The crate keeps nft's complaint only when it lists, so a dry run goes that way to fetch it.
    let mut file = File::from(memfd_create("rules", MFdFlags::empty())?);
    file.write_all(script.as_bytes())?;
    let dry_run =
        get_current_ruleset_raw(DEFAULT_NFT, ["--check", "-f", &format!("/proc/self/fd/{}", file.as_raw_fd())]);
    Err(explain(dry_run.err().unwrap_or(error)))
}

fn explain(error: NftablesError) -> anyhow::Error {
    match error {
        NftablesError::NftExecution { inner, .. } => anyhow!("cannot run nft: {inner}; it must be on PATH"),
        NftablesError::NftFailed { stderr, .. } => {
            anyhow!("nft failed: {}", clip(stderr.lines().next().unwrap_or("it gave no reason"), 300))
        }
        other => other.into(),
    }
}
