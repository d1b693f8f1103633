//! The properties of a packet that rules can test or set. To support another, add a row to [`KEYS`].

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use berth_proto::net::{Family, from_bytes, octets};
use nftables::expr::Expression;

use super::instruction::{Instruction, VALUE};
use crate::{nft_attributes as nfta, socket::text};

#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    /// As `nft` writes it.
    pub name: &'static str,
    pub source: Source,
    pub data: DataType,
    /// The key means nothing in a packet of another family.
    pub family: Option<Family>,
    /// The same, for the transport protocol.
    pub protocol: Option<u8>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Meta(i32),
    Conntrack(i32),
    ConntrackReply(i32),
    Route(i32),
    Fib { result: u32, flags: u32 },
    Payload { base: i32, offset: u32 },
    TcpOption { kind: u8, offset: u32 },
    Random { below: u32 },
}

type Names = &'static [(&'static str, u32)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DataType {
    Address(Family),
    Interface,
    /// An address, a protocol and a port, each padded to four bytes.
    Endpoint(Family),
    /// A number of so many bytes in network order, with names for some values.
    Network(usize, Names),
    /// A number of four bytes in the host's order.
    Host(Names),
    /// Milliseconds in the host's order. Rules give seconds.
    Time,
}

const TRUTH: Names = &[("missing", 0), ("exists", 1)];
const BOOLEAN: DataType = DataType::Network(1, TRUTH);
pub(super) const NUMBER: DataType = DataType::Host(&[]);
pub(super) const PORT: DataType = DataType::Network(2, &[]);
const IPV4: DataType = DataType::Address(Family::V4);
const IPV6: DataType = DataType::Address(Family::V6);
const ADDRESS_TYPE: DataType = DataType::Host(&[("local", libc::RTN_LOCAL as u32)]);
const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;
const SCTP: u8 = libc::IPPROTO_SCTP as u8;
const ICMPV6: u8 = libc::IPPROTO_ICMPV6 as u8;

pub(super) const FAMILY: Key =
    key("meta nfproto", Source::Meta(libc::NFT_META_NFPROTO), DataType::Network(1, &[("ipv4", 2), ("ipv6", 10)]));
pub(super) const PROTOCOL: Key = key(
    "meta l4proto",
    Source::Meta(libc::NFT_META_L4PROTO),
    DataType::Network(1, &[("icmp", 1), ("tcp", 6), ("udp", 17), ("ipv6-icmp", 58), ("sctp", 132)]),
);

pub(super) const KEYS: &[Key] = &[
    FAMILY,
    PROTOCOL,
    key("meta mark", Source::Meta(libc::NFT_META_MARK), NUMBER),
    key("meta iif", Source::Meta(libc::NFT_META_IIF), NUMBER),
    key("meta iifname", Source::Meta(libc::NFT_META_IIFNAME), DataType::Interface),
    key("meta oifname", Source::Meta(libc::NFT_META_OIFNAME), DataType::Interface),
    key("meta iifgroup", Source::Meta(libc::NFT_META_IIFGROUP), NUMBER),
    key("meta oifgroup", Source::Meta(libc::NFT_META_OIFGROUP), NUMBER),
    key("meta pkttype", Source::Meta(libc::NFT_META_PKTTYPE), DataType::Network(1, &[("host", 0), ("broadcast", 1)])),
    key("meta secpath", Source::Meta(nfta::META_SECPATH), BOOLEAN),
    key(
        "ct state",
        Source::Conntrack(libc::NFT_CT_STATE),
        DataType::Host(&[("invalid", 1), ("established", 2), ("related", 4), ("new", 8)]),
    ),
    key("ct status", Source::Conntrack(libc::NFT_CT_STATUS), DataType::Host(&[("snat", 0x10), ("dnat", 0x20)])),
    key(
        "ct direction",
        Source::Conntrack(libc::NFT_CT_DIRECTION),
        DataType::Network(1, &[("original", 0), ("reply", 1)]),
    ),
    key("ct mark", Source::Conntrack(libc::NFT_CT_MARK), NUMBER),
    key("ct expiration", Source::Conntrack(libc::NFT_CT_EXPIRATION), DataType::Time),
    key("ct reply ip saddr", Source::ConntrackReply(nfta::CT_SOURCE_IPV4), IPV4),
    key("ct reply ip daddr", Source::ConntrackReply(nfta::CT_DESTINATION_IPV4), IPV4),
    key("ct reply ip6 daddr", Source::ConntrackReply(nfta::CT_DESTINATION_IPV6), IPV6),
    key("rt ip nexthop", Source::Route(nfta::RT_NEXTHOP4), IPV4),
    key("rt ip6 nexthop", Source::Route(nfta::RT_NEXTHOP6), IPV6),
    key("rt ipsec", Source::Route(nfta::RT_XFRM), BOOLEAN),
    key("fib saddr type", Source::Fib { result: nfta::FIB_ADDRESS_TYPE, flags: nfta::FIB_SADDR }, ADDRESS_TYPE),
    key("fib daddr type", Source::Fib { result: nfta::FIB_ADDRESS_TYPE, flags: nfta::FIB_DADDR }, ADDRESS_TYPE),
    key(
        "fib saddr . iif oif",
        Source::Fib { result: nfta::FIB_OIF, flags: nfta::FIB_SADDR | nfta::FIB_IIF | nfta::FIB_PRESENT },
        DataType::Host(TRUTH),
    ),
    address("ip saddr", Family::V4, 12),
    address("ip daddr", Family::V4, 16),
    address("ip6 saddr", Family::V6, 8),
    address("ip6 daddr", Family::V6, 24),
    key("arp operation", Source::Payload { base: libc::NFT_PAYLOAD_NETWORK_HEADER, offset: 6 }, PORT),
    key("arp daddr ip", Source::Payload { base: libc::NFT_PAYLOAD_NETWORK_HEADER, offset: 24 }, IPV4),
    transport("tcp flags", TCP, 13, DataType::Network(1, &[])),
    transport("tcp sport", TCP, 0, PORT),
    transport("tcp dport", TCP, 2, PORT),
    transport("tcp sequence", TCP, 4, DataType::Network(4, &[])),
    transport("tcp ackseq", TCP, 8, DataType::Network(4, &[])),
    transport("udp sport", UDP, 0, PORT),
    transport("udp dport", UDP, 2, PORT),
    transport("sctp sport", SCTP, 0, PORT),
    transport("sctp dport", SCTP, 2, PORT),
    key("th sport", Source::Payload { base: libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset: 0 }, PORT),
    key("th dport", Source::Payload { base: libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset: 2 }, PORT),
    Key {
        family: Some(Family::V6),
        ..transport(
            "icmpv6 type",
            ICMPV6,
            0,
            DataType::Network(1, &[("nd-neighbor-solicit", 135), ("nd-neighbor-advert", 136)]),
        )
    },
    key("tcp option maxseg size", Source::TcpOption { kind: 2, offset: 2 }, PORT),
];

pub(super) const fn key(name: &'static str, source: Source, data: DataType) -> Key {
    Key { name, source, data, family: None, protocol: None }
}

const fn address(name: &'static str, family: Family, offset: u32) -> Key {
    let source = Source::Payload { base: libc::NFT_PAYLOAD_NETWORK_HEADER, offset };
    Key { family: Some(family), ..key(name, source, DataType::Address(family)) }
}

const fn transport(name: &'static str, protocol: u8, offset: u32, data: DataType) -> Key {
    let source = Source::Payload { base: libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset };
    Key { protocol: Some(protocol), ..key(name, source, data) }
}

impl Key {
    pub fn load(&self, register: u32) -> Instruction {
        let len = self.data.len() as u32;
        let by_key =
            |name, key: i32| Instruction::new(name, &[(nfta::DREG, register), (nfta::KEY, key.cast_unsigned())]);
        match self.source {
            Source::Meta(key) => by_key("meta", key),
            Source::Conntrack(key) => by_key("ct", key),
            Source::ConntrackReply(key) => by_key("ct", key).with(nfta::CT_DIRECTION, &[1]),
            Source::Route(key) => by_key("rt", key),
            Source::Fib { result, flags } => {
                Instruction::new("fib", &[(nfta::DREG, register), (nfta::FIB_RESULT, result), (nfta::FIB_FLAGS, flags)])
            }
            Source::Payload { base, offset } => Instruction::new(
                "payload",
                &[
                    (nfta::DREG, register),
                    (nfta::PAYLOAD_BASE, base.cast_unsigned()),
                    (nfta::PAYLOAD_OFFSET, offset),
                    (nfta::PAYLOAD_LEN, len),
                ],
            ),
            Source::TcpOption { kind, offset } => tcp_option(nfta::DREG, kind, offset, len),
            Source::Random { below } => Instruction::new(
                "numgen",
                &[
                    (nfta::DREG, register),
                    (nfta::NUMGEN_MODULUS, below),
                    (nfta::NUMGEN_TYPE, libc::NFT_NG_RANDOM as u32),
                ],
            ),
        }
    }

    /// Sets the key from [`VALUE`]. None if berth cannot set it.
    pub fn store(&self) -> Option<Instruction> {
        let by_key = |name, sreg, key: i32| Instruction::new(name, &[(sreg, VALUE), (nfta::KEY, key.cast_unsigned())]);
        match self.source {
            Source::Meta(key @ (libc::NFT_META_MARK | libc::NFT_META_PKTTYPE)) => {
                Some(by_key("meta", nfta::META_SREG, key))
            }
            Source::Conntrack(key @ libc::NFT_CT_MARK) => Some(by_key("ct", nfta::CT_SREG, key)),
            Source::TcpOption { kind, offset } => {
                Some(tcp_option(nfta::EXTHDR_SREG, kind, offset, self.data.len() as u32))
            }
            _ => None,
        }
    }
}

fn tcp_option(register: u16, kind: u8, offset: u32, len: u32) -> Instruction {
    let numbers = [
        (register, VALUE),
        (nfta::EXTHDR_OFFSET, offset),
        (nfta::EXTHDR_LEN, len),
        (nfta::EXTHDR_OP, nfta::EXTHDR_TCP),
    ];
    Instruction::new("exthdr", &numbers).with(nfta::EXTHDR_TYPE, &[kind])
}

impl DataType {
    pub fn len(self) -> usize {
        match self {
            Self::Address(family) => family.pick(4, 16),
            Self::Interface => libc::IFNAMSIZ,
            Self::Endpoint(family) => family.pick(12, 24),
            Self::Network(len, _) => len,
            Self::Host(_) | Self::Time => 4,
        }
    }

    pub fn is_in_host_order(self) -> bool {
        matches!(self, Self::Host(_) | Self::Time)
    }

    /// The value as a register holds it.
    pub fn encode(self, value: &Expression) -> Result<Vec<u8>> {
        let number = match (self, value) {
            (Self::Address(family), Expression::String(text)) => {
                let address = text.parse::<IpAddr>().ok().filter(|address| family.has(*address));
                return address.map(octets).with_context(|| format!("{text} is no {family} address"));
            }
            (Self::Interface, Expression::String(name)) => {
                ensure!(name.len() < libc::IFNAMSIZ && name != "*", "{name} is no interface name");
                // A comparison of fewer bytes than the register holds matches a prefix.
                let padded = || name.bytes().chain([0; libc::IFNAMSIZ]).take(libc::IFNAMSIZ).collect();
                return Ok(name.strip_suffix('*').map_or_else(padded, Into::into));
            }
            (Self::Network(_, names) | Self::Host(names), Expression::String(name)) => {
                names.iter().find(|(known, _)| known == name).with_context(|| format!("the value {name} is unknown"))?.1
            }
            (Self::Network(..) | Self::Host(_), Expression::Number(number)) => *number,
            (Self::Network(_, TRUTH) | Self::Host(TRUTH), Expression::Boolean(truth)) => u32::from(*truth),
            (Self::Time, Expression::Number(seconds)) => seconds.checked_mul(1000).context("the time is too long")?,
            _ => bail!("the value {} does not suit its key", serde_json::to_string(value)?),
        };
        if self.is_in_host_order() {
            return Ok(number.to_ne_bytes().into());
        }
        let bytes = u128::from(number).to_be_bytes();
        let (excess, bytes) = bytes.split_at(bytes.len().saturating_sub(self.len()));
        ensure!(excess.iter().all(|byte| *byte == 0), "{number} does not fit {} bits", 8 * self.len());
        Ok(bytes.into())
    }

    /// The reverse of [`Self::encode`], as text. None if the bytes are not of this type.
    pub fn show(self, bytes: &[u8]) -> Option<String> {
        let named = |names: Names, number: u32| {
            names
                .iter()
                .find(|(_, known)| *known == number)
                .map_or_else(|| number.to_string(), |(name, _)| (*name).into())
        };
        let host = || bytes.try_into().ok().map(u32::from_ne_bytes);
        match self {
            Self::Interface => Some(format!("\"{}{}\"", text(bytes), if bytes.contains(&0) { "" } else { "*" })),
            _ if bytes.len() != self.len() => None,
            Self::Address(_) => from_bytes(bytes).map(|address| address.to_string()),
            Self::Endpoint(_) => None,
            Self::Network(len, names) => {
                (len <= 4).then(|| named(names, bytes.iter().fold(0, |sum, byte| sum << 8 | u32::from(*byte))))
            }
            Self::Host(names) => Some(named(names, host()?)),
            Self::Time => Some(format!("{}ms", host()?)),
        }
    }
}
