//! Looks into single nftables sets, without listing the whole table.

use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_proto::{
    kernel::{Element, Set},
    net::{Family, octets},
};
use rtnetlink::packet_core::NLA_F_NESTED;

use crate::{
    netfilter::{self, nest},
    nfnetlink::{Request, terminated},
    nft::{self, TABLE, set_name},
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
    let family = Family::of(address);
    let hashed = nft::prefix_sets(set, family)?.into_iter().map(|it| (it.name(), it.around(address).network()));
    for (name, key) in hashed.chain([(set_name(set, family), address)]) {
        if has_key(libc::NFPROTO_INET, &terminated(TABLE), &terminated(&name), &octets(key))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether this node has lately sent or forwarded a new connection to or from the claimed address.
pub fn has_contacted(address: IpAddr) -> Result<bool> {
    let set = terminated(&nft::contacts_name(Family::of(address)));
    has_key(libc::NFPROTO_INET, &terminated(TABLE), &set, &octets(address))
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
        let elements = nft::elements(set, family).context("cannot list an nftables set")?;
        ranges.extend(elements.into_iter().filter_map(|element| match element {
            Element::Range(first, last) => Some((first, last)),
            Element::Name(_) => None,
        }));
    }
    Ok(ranges)
}
