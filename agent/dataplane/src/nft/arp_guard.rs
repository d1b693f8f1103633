//! The table `arp berth`, which lets the kernel answer ARP for an egress address only under a grant.
//!
//! No chain of `inet berth` sees ARP, and tables share no sets. So this table keeps its own copy of the grants.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use berth_policy::network::{Region, SetShape};
use berth_proto::net::Family;
use netlink_packet_netfilter::NetfilterProtoFamily;
use nftables::{expr::MetaKey::Iifname, types::NfHook};

use super::{
    features::gateway::{any_device, declare_grants, grants, obey},
    model::{Members, Table},
    policy_part::PolicyPart,
    read::read_family,
    syntax::{discard, field, filter_chain, is, is_not, meta, named_set, rule},
    transaction::{Change, Transaction},
    write::Writer,
};

const ADDRESSES: &str = "egress_addresses4";

fn model(addresses: &BTreeSet<IpAddr>) -> Table {
    let mut table = Table { is_for_arp: true, ..Table::default() };
    let regions: Vec<_> = addresses.iter().map(|it| Region { first: *it, last: *it, ports: None }).collect();
    table.add_region_set(
        ADDRESSES.into(),
        SetShape { family: Family::V4, has_ranges: false, has_ports: false },
        &regions,
    );
    declare_grants(&mut table, Family::V4);

    let (input, target) = (filter_chain("input", NfHook::Input, 0), field("arp", "daddr ip"));
    let is_order = |order| vec![is(meta(Iifname), any_device()), is(field("arp", "operation"), order)];
    table.append(input, obey(Family::V4, &target, is_order));
    let lacks_grant =
        [is(target.clone(), named_set(ADDRESSES)), is_not(target, named_set(&grants(Family::V4))), discard()];
    table.append(input, [rule("answered only under a grant", lacks_grant)]);
    table
}

pub fn exists() -> Result<bool> {
    Ok(read_family(libc::NFPROTO_ARP, &PolicyPart::default())?.is_some())
}

/// Makes the table guard these IPv4 addresses, or deletes it if there are none.
pub fn keep(addresses: &BTreeSet<IpAddr>) -> Result<()> {
    let wanted = model(addresses).compile(&Members::new())?;
    let transaction = match read_family(libc::NFPROTO_ARP, &PolicyPart::default())? {
        Some(_) if addresses.is_empty() => Transaction(vec![Change::DeleteTable]),
        None if addresses.is_empty() => Transaction::default(),
        Some(present) => Transaction::difference(&present, &wanted),
        None => Transaction::replace(&wanted),
    };
    if transaction.is_empty() { Ok(()) } else { Writer::for_family(NetfilterProtoFamily::ARP)?.commit(&transaction) }
}
