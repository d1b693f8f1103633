//! The datagrams that keep a gateway serving, and that show whether it does.
//!
//! A node translates to an egress address, and answers ARP and NDP for it, only while its kernel has a grant for that
//! address. A grant runs out unless these datagrams renew it. Each is a VXLAN packet for the address's device, sent from
//! an ordinary UDP socket. Its frame is a broadcast, which no pod's packet can be.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use etherparse::{ArpHardwareId, ArpOperation, ArpPacket, EtherType, PacketBuilder};

use super::EgressAddress;
use crate::kernel::BERTH_ID;

/// How long a grant lasts.
pub const GRANT: Duration = Duration::from_secs(2);
const BROADCAST: [u8; 6] = [0xff; 6];
const HOP_LIMIT: u8 = 64;

/// It travels as both UDP ports, and as the operation of an ARP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Order {
    /// Starts or renews a grant. Only the controller sends it.
    Grant = BERTH_ID as u16,
    /// Renews a grant that has not run out. So a node with a stale view cannot bring a former gateway back.
    Renew,
    Revoke,
}

impl Order {
    /// The kernel keeps ARP's rules in a table of their own, so an IPv4 address takes a second datagram.
    pub fn datagrams(self, to: EgressAddress) -> impl Iterator<Item = Vec<u8>> {
        let end = SocketAddr::new(to.address, self as u16);
        let arp = if let IpAddr::V4(address) = to.address { self.arp(to, address.octets()) } else { None };
        arp.into_iter().chain(udp(to, end, end, &[]))
    }

    fn arp(self, to: EgressAddress, address: [u8; 4]) -> Option<Vec<u8>> {
        let (mac, operation) = (to.mac().0, ArpOperation(self as u16));
        let packet =
            ArpPacket::new(ArpHardwareId::ETHERNET, EtherType::IPV4, operation, &mac, &address, &mac, &address);
        let mut datagram = header(to);
        PacketBuilder::ethernet2(sender(to), BROADCAST).arp(packet.ok()?).write(&mut datagram).ok()?;
        Some(datagram)
    }
}

/// A datagram that the node at `gateway` forwards back to `own`, with [`echoed`] as its payload. That takes the
/// address's device, berth's rules and the node's forward chains. To a firewall on the way it is an ordinary reply.
pub fn echo(to: EgressAddress, gateway: SocketAddr, own: SocketAddr) -> Option<Vec<u8>> {
    udp(to, gateway, own, &echoed(to))
}

pub fn echoed(to: EgressAddress) -> [u8; 6] {
    to.mac().0
}

fn header(to: EgressAddress) -> Vec<u8> {
    const HAS_VNI: [u8; 4] = [0x08, 0, 0, 0];
    [HAS_VNI, (to.id() << 8).to_be_bytes()].concat()
}

/// A VXLAN device drops a frame that has its own MAC as the source.
fn sender(to: EgressAddress) -> [u8; 6] {
    [0x02, 0xbe, 0x47, 0, 1, to.number]
}

fn udp(to: EgressAddress, source: SocketAddr, destination: SocketAddr, payload: &[u8]) -> Option<Vec<u8>> {
    let (link, mut datagram) = (PacketBuilder::ethernet2(sender(to), BROADCAST), header(to));
    let network = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), HOP_LIMIT),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), HOP_LIMIT),
        _ => return None,
    };
    network.udp(source.port(), destination.port()).write(&mut datagram, payload).ok()?;
    Some(datagram)
}
