//! Building frames by hand, with every checksum computed in full.

use std::net::{IpAddr, SocketAddr};

use super::{Family, Protocol};

pub type Mac = [u8; 6];

/// A TCP segment or UDP datagram in an Ethernet frame.
#[derive(Clone, Debug)]
pub struct Crafted {
    /// The destination, then the source.
    pub macs: [Mac; 2],
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub ttl: u8,
    pub tos: u8,
    pub tcp_flags: u8,
    pub tcp_sequence: u32,
    pub payload: Vec<u8>,
}

impl Crafted {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
    /// The offset of the IP header in a frame.
    pub const IP: usize = 14;

    pub fn new(protocol: Protocol, source: SocketAddr, destination: SocketAddr, payload: &[u8]) -> Self {
        let (macs, payload) = (Default::default(), payload.to_vec());
        Self { macs, protocol, source, destination, ttl: 64, tos: 0, tcp_flags: Self::ACK, tcp_sequence: 1, payload }
    }

    pub fn family(&self) -> Family {
        Family::of(self.source.ip())
    }

    /// The offset of the TCP or UDP header in the frame.
    pub fn transport_at(&self) -> usize {
        Self::IP + self.family().pick(20, 40)
    }

    /// The offset of the TCP or UDP checksum in the frame.
    pub fn checksum_at(&self) -> usize {
        self.transport_at() + if self.protocol == Protocol::Tcp { 16 } else { 6 }
    }

    pub fn frame(&self) -> Vec<u8> {
        let addresses = self.address_bytes();
        let number = if self.protocol == Protocol::Tcp { 6 } else { 17 };
        let transport = self.transport();
        let length = u16::try_from(transport.len()).expect("the payload fits a packet");
        let mut frame = self.macs.concat();
        match self.family() {
            Family::V4 => {
                let [high, low] = (length + 20).to_be_bytes();
                let mut header =
                    [&[0x45, self.tos, high, low, 0, 0, 0x40, 0, self.ttl, number, 0, 0], &addresses[..]].concat();
                let sum = checksum(&header);
                header[10..12].copy_from_slice(&sum.to_be_bytes());
                frame.extend([0x08, 0x00].iter().chain(&header));
            }
            Family::V6 => {
                let [high, low] = length.to_be_bytes();
                frame.extend([0x86, 0xdd, 0x60 | self.tos >> 4, self.tos << 4, 0, 0, high, low, number, self.ttl]);
                frame.extend(&addresses);
            }
        }
        frame.extend(&transport);
        let sum = match checksum(&[&addresses[..], &[0, number], &length.to_be_bytes(), &transport].concat()) {
            // To UDP, zero means that there is no checksum.
            0 if self.protocol == Protocol::Udp => 0xffff,
            sum => sum,
        };
        frame[self.checksum_at()..][..2].copy_from_slice(&sum.to_be_bytes());
        frame
    }

    fn transport(&self) -> Vec<u8> {
        let mut bytes = [self.source.port().to_be_bytes(), self.destination.port().to_be_bytes()].concat();
        match self.protocol {
            Protocol::Tcp => {
                bytes.extend(self.tcp_sequence.to_be_bytes());
                bytes.extend([0, 0, 0, 0, 5 << 4, self.tcp_flags, 0xff, 0xff, 0, 0, 0, 0]);
            }
            Protocol::Udp => bytes.extend((self.payload.len() as u16 + 8).to_be_bytes().into_iter().chain([0, 0])),
        }
        bytes.extend(&self.payload);
        bytes
    }

    /// The bytes of the source address, then those of the destination.
    pub fn address_bytes(&self) -> Vec<u8> {
        [octets(self.source.ip()), octets(self.destination.ip())].concat()
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The Internet checksum of RFC 1071.
fn checksum(bytes: &[u8]) -> u16 {
    let mut sum: u64 =
        bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0))).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}
