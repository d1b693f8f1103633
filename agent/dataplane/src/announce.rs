//! Tells a link's hosts that an address is at this node now, so that they drop the MAC that they knew.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use berth_proto::net::Family;
use nix::{
    ifaddrs::getifaddrs,
    sys::socket::{
        AddressFamily, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn6, sendto, setsockopt, socket,
        sockopt::Ipv6MulticastHops,
    },
};

use crate::{netlink::Link, sysctl};

/// What the kernel needs in order to answer for proxy entries on `device`, and at once.
pub fn sysctls(family: Family, device: &str) -> Vec<(String, &'static str)> {
    let mut wanted = vec![(format!("{}/neigh/{device}/proxy_delay", family.pick("ipv4", "ipv6")), "0")];
    // A host that checks on a neighbour asks by unicast, and the kernel answers that only with `all`.
    wanted.push(family.pick(
        (sysctl::of_device(family, device, "forwarding"), "1"),
        (sysctl::of_device(family, "all", "proxy_ndp"), "1"),
    ));
    wanted
}

pub fn announce(link: &Link, addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
    let mut own = getifaddrs()?.filter_map(|it| it.address?.as_link_addr().copied());
    let device = own.find(|it| it.ifindex() == link.index as usize).context("the device has gone")?;
    addresses.into_iter().try_for_each(|address| match address {
        IpAddr::V4(address) => gratuitous_arp(link, &device, address),
        IpAddr::V6(address) => advertise(link, address),
    })
}

fn gratuitous_arp(link: &Link, device: &LinkAddr, address: Ipv4Addr) -> Result<()> {
    const ETHERNET_IPV4_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
    let (mac, address) = (link.mac.0, address.octets());
    let header = [[0xff; 6].as_slice(), &mac, &(libc::ETH_P_ARP as u16).to_be_bytes()].concat();
    let frame = [header.as_slice(), &ETHERNET_IPV4_REQUEST, &mac, &address, &[0; 6], &address].concat();
    let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)?;
    Ok(sendto(socket.as_raw_fd(), &frame, device, MsgFlags::MSG_DONTWAIT).map(drop)?)
}

/// The kernel fills in the checksum.
fn advertise(link: &Link, address: Ipv6Addr) -> Result<()> {
    const ADVERTISEMENT_WITH_OVERRIDE: [u8; 8] = [136, 0, 0, 0, 0x20, 0, 0, 0];
    const TARGET_MAC: [u8; 2] = [2, 1];
    let message = [ADVERTISEMENT_WITH_OVERRIDE.as_slice(), &address.octets(), &TARGET_MAC, &link.mac.0].concat();
    let socket = socket(AddressFamily::Inet6, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::IcmpV6)?;
    setsockopt(&socket, Ipv6MulticastHops, &255)?;
    let all_nodes = SockaddrIn6::from(SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, link.index));
    Ok(sendto(socket.as_raw_fd(), &message, &all_nodes, MsgFlags::MSG_DONTWAIT).map(drop)?)
}
