//! berth's own table as another process sees it, for the hand-over from ip-masq-agent and back.

use std::io;

use anyhow::{Context, Result};
use berth_proto::net::Family;

use super::{
    nft,
    rule::{Action, Test},
};
use crate::nft::TABLE as OWN_TABLE;

fn table() -> nft::Table {
    nft::Table { family: libc::NFPROTO_INET, name: OWN_TABLE.to_owned() }
}

/// The families that berth's table masquerades now; none if there is no table.
pub fn own_families() -> Result<Option<Vec<Family>>> {
    let read = || -> io::Result<_> {
        let table = table();
        let Some(awake) = table.is_awake()? else { return Ok(None) };
        let mut families = Vec::new();
        for chain in nft::base_chains(libc::NF_INET_POST_ROUTING)?.iter().filter(|chain| awake && chain.table == table)
        {
            for family in Family::BOTH {
                families.extend(translates(&table, &chain.name, family)?.then_some(family));
            }
        }
        Ok(Some(families))
    };
    read().context("cannot read berth's nftables table")
}

/// Whether some packet of this family reaches a rule that translates it. The kernel allows no loops.
fn translates(table: &nft::Table, chain: &str, family: Family) -> io::Result<bool> {
    let is_other_family = |test: &Test| matches!(test, Test::Family(only) if *only != family);
    for rule in table.rules(chain)?.iter().filter(|rule| !rule.tests.iter().any(is_other_family)) {
        match &rule.action {
            Action::Masquerade | Action::Snat => return Ok(true),
            Action::Jump(next) if translates(table, next, family)? => return Ok(true),
            Action::Accept | Action::Return if rule.tests.iter().all(|test| *test == Test::Family(family)) => break,
            _ => {}
        }
    }
    Ok(false)
}

pub fn delete_own_table() -> Result<()> {
    table().delete().context("cannot delete berth's nftables table")
}
