//! Restarts the connections that an EgressPolicy has left with the wrong source.
//!
//! conntrack keeps the source that a connection began with, and berth's rules drop its packets once that is wrong. Each
//! dropped packet would keep the entry alive, so the rules log it, and this deletes that one entry.

use anyhow::{Context, Result};
use berth_policy::network::Protocol;
use berth_proto::net::{Family, octets};
use etherparse::{IpNumber, LaxIpSlice};

use crate::{
    netfilter::{self, nest},
    nflog::PacketLog,
    nft::WRONG_SOURCE_LOG_GROUP,
    socket::Socket,
};

const HEADERS: u32 = 128;
const DELETE: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 2);
const CTA_TUPLE_REPLY: u16 = 2;

pub struct Restarter {
    log: PacketLog,
    conntrack: Socket,
}

impl Restarter {
    pub fn open() -> Result<Self> {
        let log = PacketLog::open(WRONG_SOURCE_LOG_GROUP as u16, HEADERS);
        let log = log.with_context(|| format!("cannot listen to the netfilter log group {WRONG_SOURCE_LOG_GROUP}"))?;
        Ok(Self { log, conntrack: netfilter::open()? })
    }

    /// Blocks for the next packets.
    pub fn restart_next(&mut self) -> Result<()> {
        for body in self.log.wait()?.filter_map(|packet| deletion(packet.bytes)) {
            // The entry may have gone, or never have been confirmed.
            _ = self.conntrack.request(DELETE, 0, &body, |_| Some(()));
        }
        Ok(())
    }
}

/// The packet has been through NAT, so its connection's reply tuple is its own, reversed.
fn deletion(packet: &[u8]) -> Option<Vec<u8>> {
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    let (family, protocol) = (Family::of(ip.source_addr()), ip.payload_ip_number());
    let header: &[u8; 6] = ip.payload().payload.first_chunk()?;
    // The numbers are those of CTA_PROTO_*: the ports, or an echo's identifier, type and code.
    let ends = match (protocol, header[0]) {
        (IpNumber::ICMP, 8) => nest(&[(4, &header[4..]), (5, &[0]), (6, &[0])]),
        (IpNumber::IPV6_ICMP, 128) => nest(&[(7, &header[4..]), (8, &[129]), (9, &[0])]),
        _ if Protocol::numbered(protocol.0).is_some() => nest(&[(2, &header[2..4]), (3, &header[..2])]),
        _ => Vec::new(),
    };
    let [source, destination] = family.pick([1, 2], [3, 4]);
    let addresses = nest(&[(source, &octets(ip.destination_addr())), (destination, &octets(ip.source_addr()))]);
    let tuple = nest(&[(1, &addresses), (2, &[nest(&[(1, &[protocol.0])]), ends].concat())]);
    Some(netfilter::body(family.pick(libc::AF_INET, libc::AF_INET6) as u8, &[(CTA_TUPLE_REPLY, &tuple)]))
}
