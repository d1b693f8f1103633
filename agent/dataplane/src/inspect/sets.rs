//! Reads nftables sets over netlink, so that it takes neither `nft` nor a listing of the whole table.

use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_proto::{
    kernel::Set,
    net::{Family, from_bytes, number, octets},
};
use ipnet::IpNet;
use rtnetlink::packet_core::NLA_F_NESTED;

use crate::{
    netfilter::{self, nest},
    nfnetlink::{Request, terminated},
    nft::{TABLE, set_name},
    nft_attributes as nfta,
    socket::found,
};

fn own_name(set: Set, family: Family) -> Vec<u8> {
    terminated(&set_name(set, family))
}

/// False also if the table or the set is missing.
fn has_key(family: i32, table: &[u8], set: &[u8], key: &[u8]) -> Result<bool> {
    let element = nest(&[(nfta::ELEMENT_KEY | NLA_F_NESTED, &nest(&[(nfta::DATA_VALUE, key)]))]);
    let elements = nest(&[(nfta::LIST_ELEMENT | NLA_F_NESTED, &element)]);
    let body = netfilter::body(
        family as u8,
        &[(nfta::TABLE, table), (nfta::SET_NAME, set), (nfta::SET_ELEMENTS | NLA_F_NESTED, &elements)],
    );
    let kind = netfilter::kind(libc::NFNL_SUBSYS_NFTABLES, libc::NFT_MSG_GETSETELEM);
    let answer = found(netfilter::open()?.request(kind, 0, &body, |_| Some(())));
    Ok(answer.context("cannot look into an nftables set")?.is_some())
}

pub fn holds(set: Set, address: IpAddr) -> Result<bool> {
    has_key(libc::NFPROTO_INET, &terminated(TABLE), &own_name(set, Family::of(address)), &octets(address))
}

/// Whether the device has the fast path's programs, by the table's account.
pub fn is_uplink(device: &str) -> Result<bool> {
    let key: Vec<u8> = device.bytes().chain([0; libc::IFNAMSIZ]).take(libc::IFNAMSIZ).collect();
    has_key(libc::NFPROTO_INET, &terminated(TABLE), &own_name(Set::Uplinks, Family::V4), &key)
}

/// Whether kube-proxy, in its nftables mode, serves the address.
pub fn is_cluster_ip(address: IpAddr) -> Result<bool> {
    let family = Family::of(address).pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6);
    has_key(family, b"kube-proxy\0", b"cluster-ips\0", &octets(address))
}

/// Whether the table is a full agent's, and not one that only masquerades.
pub fn serves_pods() -> Result<bool> {
    let request = Request::new(libc::NFT_MSG_GETSET, libc::NFPROTO_INET, &[(nfta::TABLE, &terminated(TABLE))]);
    let wanted = own_name(Set::Local, Family::V4);
    Ok(!request.dump(|_, set| (set.get(nfta::SET_NAME).bytes() == wanted).then_some(()))?.is_empty())
}

/// The inclusive ranges of one of the table's interval sets, in order.
pub fn ranges(set: Set) -> Result<Vec<(IpAddr, IpAddr)>> {
    let mut ranges = Vec::new();
    for family in Family::BOTH {
        let name = own_name(set, family);
        let request = Request::new(
            libc::NFT_MSG_GETSETELEM,
            libc::NFPROTO_INET,
            &[(nfta::TABLE, &terminated(TABLE)), (nfta::SET_NAME, &name)],
        );
        let pages = request.dump(|_, page| {
            let edges = page.get(nfta::SET_ELEMENTS).each().filter_map(|element| {
                let starts = element.get(nfta::ELEMENT_FLAGS).int().unwrap_or(0) & libc::NFT_SET_ELEM_INTERVAL_END == 0;
                Some((from_bytes(element.get(nfta::ELEMENT_KEY).get(nfta::DATA_VALUE).bytes())?, starts))
            });
            Some(edges.collect::<Vec<_>>())
        });
        let mut edges = pages.context("cannot list an nftables set")?.concat();
        edges.sort_unstable();
        // A range is kept as its first address and the one after its last, if there is one.
        let last_before = |(end, _): &(IpAddr, bool)| family.address(number(*end).saturating_sub(1));
        let top = IpNet::broadcast(&family.everything());
        let starts = edges.iter().enumerate().filter(|(_, (_, starts))| *starts);
        ranges.extend(starts.map(|(at, (first, _))| (*first, edges.get(at + 1).map_or(top, last_before))));
    }
    Ok(ranges)
}
