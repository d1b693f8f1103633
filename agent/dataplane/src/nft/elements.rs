//! Adds and removes single elements at a cost that does not grow with their sets.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, bail, ensure};
use berth_proto::{
    kernel::{Element, Member},
    net::{Family, number, octets},
};
use rtnetlink::packet_core::NLA_F_NESTED;

use super::{TABLE, rules::has_intervals, syntax::set_name};
use crate::{
    netfilter::nest,
    nfnetlink::{Request, commit, terminated},
    nft_attributes as nfta,
};

/// A transaction must fit the socket's send buffer.
const MAX_CHANGES: usize = 500;

/// One transaction. True adds, and false removes. After an error, write the whole table.
pub fn write_elements(changes: &BTreeMap<Member, bool>) -> Result<()> {
    ensure!(changes.len() <= MAX_CHANGES, "too many changes for one batch");
    // Removals first, as a new range may overlap an old one.
    let in_order = [false, true].into_iter().flat_map(|wanted| changes.iter().filter(move |(_, add)| **add == wanted));
    Ok(commit(&in_order.map(|(member, add)| request(member, *add)).collect::<Result<Vec<_>>>()?)?)
}

fn request((set, element): &Member, add: bool) -> Result<Request> {
    let Element::Range(first, last) = element else { bail!("only addresses change one at a time") };
    let family = Family::of(*first);
    let mut entries = entry(*first, 0);
    // The kernel keeps a range as its first address and the one after its last.
    if has_intervals(*set) {
        let end = number(*last).checked_add(1).map(|end| family.address(end)).filter(|end| end > last);
        entries.extend(entry(end.context("the range has no address after it")?, libc::NFT_SET_ELEM_INTERVAL_END));
    }
    let [table, set] = [TABLE, &set_name(*set, family)].map(terminated);
    let attributes =
        [(nfta::TABLE, table.as_slice()), (nfta::SET_NAME, &set), (nfta::SET_ELEMENTS | NLA_F_NESTED, &entries)];
    Ok(match add {
        true => Request::new(libc::NFT_MSG_NEWSETELEM, libc::NFPROTO_INET, &attributes).creating(),
        false => Request::new(libc::NFT_MSG_DELSETELEM, libc::NFPROTO_INET, &attributes),
    })
}

fn entry(address: IpAddr, flags: i32) -> Vec<u8> {
    let key = nest(&[(nfta::DATA_VALUE, &octets(address))]);
    let element = nest(&[(nfta::ELEMENT_KEY | NLA_F_NESTED, &key), (nfta::ELEMENT_FLAGS, &flags.to_be_bytes())]);
    nest(&[(nfta::LIST_ELEMENT | NLA_F_NESTED, &element)])
}
