//! Hears of the packets that network policy denies.

use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_policy::network::{Delta, Protocol};
use berth_proto::network_policy::Direction;
use etherparse::LaxIpSlice;

use crate::{
    nflog::{LoggedPacket, PacketLog},
    nft::{DENIED_LOG_GROUP, Listing, PolicyPart, PolicyRules, Transaction, Writer},
};

/// Enough for the ports behind a few extension headers.
const HEADERS: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeniedPacket {
    pub direction: Direction,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// The destination's.
    pub port: Option<u16>,
}

impl DeniedPacket {
    fn read(packet: &LoggedPacket) -> Option<Self> {
        let direction = Direction::BOTH.into_iter().find(|it| packet.prefix == <&str>::from(it))?;
        let (ip, _) = LaxIpSlice::from_slice(packet.bytes).ok()?;
        let protocol = ip.payload_ip_number().0;
        // TCP, UDP and SCTP have their ports in the same place.
        let port = Protocol::numbered(protocol).and_then(|_| ip.payload().payload.get(2..4)?.try_into().ok());
        let (source, destination) = (ip.source_addr(), ip.destination_addr());
        Some(Self { direction, source, destination, protocol, port: port.map(u16::from_be_bytes) })
    }
}

pub struct DeniedLog(PacketLog);

impl DeniedLog {
    /// Also fails if the kernel lacks what the logging rules need. It would then refuse berth's whole table.
    pub fn open() -> Result<Self> {
        let rules = PolicyPart::new(PolicyRules { audits: false, logs: true, probes: false }, &Delta::default())?;
        Writer::open()?.check(&Transaction::replace(&rules.join(Listing::default())))?;
        let log = PacketLog::open(DENIED_LOG_GROUP as u16, HEADERS);
        log.map(Self).with_context(|| format!("cannot listen to the netfilter log group {DENIED_LOG_GROUP}"))
    }

    pub fn wait(&mut self) -> Result<Vec<DeniedPacket>> {
        Ok(self.0.wait()?.filter_map(|packet| DeniedPacket::read(&packet)).collect())
    }
}
