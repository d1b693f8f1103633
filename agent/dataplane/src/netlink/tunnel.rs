//! The VXLAN device.

use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_proto::{
    kernel::{BERTH_ID, TUNNEL, TunnelCounts, tunnel_mac},
    net::{Family, IPV6_MIN_MTU},
};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Rtm,
    link::{InfoVxlan, LinkAttribute, LinkHeader},
};
use rtnetlink::{
    LinkUnspec, LinkVxlan,
    packet_core::{Emitable, NLM_F_CREATE, NLM_F_EXCL},
};

use super::{
    connection::Netlink,
    link::{Link, no_link_local},
};
use crate::{
    socket::{found, typed_with},
    sysctl,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub endpoint: IpAddr,
    pub port: u16,
    /// The MTU of the device that carries the tunnel.
    pub underlay_mtu: u32,
}

impl Tunnel {
    /// The largest packet that crosses in one piece.
    pub fn payload_mtu(&self) -> u32 {
        self.underlay_mtu.saturating_sub(Family::of(self.endpoint).pick(50, 70))
    }

    /// The device's MTU. IPv4 underneath can split a packet, and so make up the size that IPv6 needs.
    pub fn mtu(&self) -> u32 {
        self.payload_mtu().max(Family::of(self.endpoint).pick(IPV6_MIN_MTU, 0))
    }

    /// What keeps a packet of IPv6's minimum MTU from crossing in one piece, and the remedy.
    pub fn shortfall(&self) -> Option<String> {
        let (has, room) = (self.underlay_mtu, self.payload_mtu());
        let needed = has + IPV6_MIN_MTU.checked_sub(room).filter(|lacking| *lacking > 0)?;
        Some(format!(
            "the MTU of the device with {} is {has}, which leaves {room} in the tunnel, and IPv6 needs {IPV6_MIN_MTU}; \
             raise that device's MTU to {needed}",
            self.endpoint
        ))
    }

    /// None if the device is missing.
    pub fn counts(host: &mut Netlink) -> Result<Option<TunnelCounts>> {
        let counts = host.get(Rtm::GetLink(LinkUnspec::new_with_name(TUNNEL).build()), |message| {
            let attributes = message.attributes(LinkHeader::default().buffer_len());
            let stats = typed_with(attributes, &[libc::IFLA_STATS64], AddressFamily::Unspec).next()?;
            let LinkAttribute::Stats64(stats) = stats else { return None };
            Some(TunnelCounts {
                received: stats.rx_packets,
                sent: stats.tx_packets,
                misaddressed: stats.rx_otherhost_dropped,
            })
        });
        Ok(found(counts)?.flatten())
    }

    /// Whether `link` has the settings that can only be changed by recreating the device.
    fn has_fixed_settings(&self, link: &Link) -> bool {
        link.vxlan.contains(&InfoVxlan::Id(BERTH_ID))
            && link.vxlan.contains(&InfoVxlan::Port(self.port))
            && local_address(link) == Some(self.endpoint)
    }

    /// The endpoint of the device that is there now.
    pub fn endpoint_of(host: &mut Netlink) -> Result<Option<IpAddr>> {
        Ok(host.link(TUNNEL)?.as_ref().and_then(local_address))
    }

    /// The device's index, if it is as it should be.
    pub fn find(&self, host: &mut Netlink) -> Result<Option<u32>> {
        let is_right = |link: &Link| {
            self.has_fixed_settings(link) && link.up && link.mtu == self.mtu() && link.mac == tunnel_mac(self.endpoint)
        };
        Ok(host.link(TUNNEL)?.filter(is_right).map(|link| link.index))
    }

    pub fn make(&self, host: &mut Netlink) -> Result<u32> {
        if !host.link(TUNNEL)?.is_some_and(|link| self.has_fixed_settings(&link)) {
            host.delete_link(TUNNEL)?;
            let device = LinkVxlan::new(TUNNEL, BERTH_ID).port(self.port).learning(false);
            // With a checksum, the receiving NIC can vouch for the inner packet and GRO applies.
            let device = match self.endpoint {
                IpAddr::V4(local) => device.local(local).udp_csum(true),
                IpAddr::V6(local) => device.local6(local),
            };
            let device = device.address(tunnel_mac(self.endpoint).0.into());
            host.change(Rtm::NewLink(device.build()), NLM_F_CREATE | NLM_F_EXCL).context("cannot create the tunnel")?;
        }
        let link = host.link(TUNNEL)?.context("the tunnel vanished")?;
        let mut settings = LinkUnspec::new_with_index(link.index).mtu(self.mtu());
        if link.mac != tunnel_mac(self.endpoint) {
            settings = settings.address(tunnel_mac(self.endpoint).0.into());
        }
        host.set_link(settings.append_extra_attribute(no_link_local()).build())?;
        host.set_link(LinkUnspec::new_with_index(link.index).up().build()).with_context(|| {
            format!("cannot start the tunnel on UDP port {}; choose another with --vxlan-port", self.port)
        })?;
        Ok(link.index)
    }

    /// What the device needs of `/proc/sys`, for pods of `family`.
    pub fn sysctls(family: Family) -> Vec<(String, &'static str)> {
        // Loose reverse-path checks: a node's own address arrives here as well as on the uplink.
        let settings: &[_] = family.pick(&[("forwarding", "1"), ("rp_filter", "2")], &[("disable_ipv6", "0")]);
        settings.iter().map(|(name, value)| (sysctl::of_device(family, TUNNEL, name), *value)).collect()
    }
}

fn local_address(link: &Link) -> Option<IpAddr> {
    link.vxlan.iter().find_map(|setting| match *setting {
        InfoVxlan::Local(address) => Some(address.into()),
        InfoVxlan::Local6(address) => Some(address.into()),
        _ => None,
    })
}
