//! The VXLAN devices: the tunnel's, and one on the same port for each egress address.

use std::net::IpAddr;

use anyhow::{Context, Result};
use berth_proto::{
    egress::{DEVICE_PREFIX, EgressAddress},
    kernel::{BERTH_ID, TUNNEL, TunnelCounts, tunnel_mac},
    net::{Family, IPV6_MIN_MTU, Mac},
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
    addresses::Role,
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

/// What tells one device from another.
struct Identity {
    name: String,
    vni: u32,
    mac: Mac,
}

impl From<EgressAddress> for Identity {
    fn from(address: EgressAddress) -> Self {
        Self { name: address.device(), vni: address.id(), mac: address.mac() }
    }
}

impl Link {
    /// Whether it is the device of some egress address.
    pub fn is_for_egress(&self) -> bool {
        self.kind == "vxlan" && self.name.starts_with(DEVICE_PREFIX)
    }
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
    fn has_fixed_settings(&self, link: &Link, vni: u32) -> bool {
        link.vxlan.contains(&InfoVxlan::Id(vni))
            && link.vxlan.contains(&InfoVxlan::Port(self.port))
            && local_address(link) == Some(self.endpoint)
    }

    /// The endpoint of the device that is there now.
    pub fn endpoint_of(host: &mut Netlink) -> Result<Option<IpAddr>> {
        Ok(host.link(TUNNEL)?.as_ref().and_then(local_address))
    }

    fn identity(&self) -> Identity {
        Identity { name: TUNNEL.into(), vni: BERTH_ID, mac: tunnel_mac(self.endpoint) }
    }

    fn is_right(&self, link: &Link, Identity { name, vni, mac }: &Identity) -> bool {
        link.name == *name
            && self.has_fixed_settings(link, *vni)
            && link.up
            && link.mtu == self.mtu()
            && link.mac == *mac
    }

    /// The device's index, if it is as it should be.
    pub fn find(&self, host: &mut Netlink) -> Result<Option<u32>> {
        Ok(host.link(TUNNEL)?.filter(|link| self.is_right(link, &self.identity())).map(|link| link.index))
    }

    pub fn make(&self, host: &mut Netlink) -> Result<u32> {
        self.make_device(host, &self.identity())
    }

    pub fn is_device_for(&self, address: EgressAddress, link: &Link) -> bool {
        link.mac == address.mac() && self.is_right(link, &address.into())
    }

    pub fn make_device_for(&self, host: &mut Netlink, address: EgressAddress) -> Result<()> {
        let index = self.make_device(host, &address.into())?;
        // The kernel filters sources strictly on a device with no IPv4 address.
        if !host.has_address(index, Family::V4.gateway())? {
            host.add_address(index, Family::V4.gateway(), Role::Gateway)?;
        }
        Ok(())
    }

    fn make_device(&self, host: &mut Netlink, Identity { name, vni, mac }: &Identity) -> Result<u32> {
        if !host.link(name)?.is_some_and(|link| self.has_fixed_settings(&link, *vni)) {
            host.delete_link(name)?;
            let device = LinkVxlan::new(name, *vni).port(self.port).learning(false);
            // With a checksum, the receiving NIC can vouch for the inner packet and GRO applies.
            let device = match self.endpoint {
                IpAddr::V4(local) => device.local(local).udp_csum(true),
                IpAddr::V6(local) => device.local6(local),
            };
            let device = device.address(mac.0.into());
            host.change(Rtm::NewLink(device.build()), NLM_F_CREATE | NLM_F_EXCL).context("cannot create the tunnel")?;
        }
        let link = host.link(name)?.context("the tunnel vanished")?;
        let mut settings = LinkUnspec::new_with_index(link.index).mtu(self.mtu());
        if link.mac != *mac {
            settings = settings.address(mac.0.into());
        }
        host.set_link(settings.append_extra_attribute(no_link_local()).build())?;
        host.set_link(LinkUnspec::new_with_index(link.index).up().build()).with_context(|| {
            format!("cannot start the tunnel on UDP port {}; choose another with --vxlan-port", self.port)
        })?;
        Ok(link.index)
    }

    /// What the device of an egress address needs of `/proc/sys`. The controller's echo has the tunnel's own family, and
    /// this node's address as its source.
    pub fn sysctls_for(&self, address: EgressAddress) -> Vec<(String, &'static str)> {
        let (device, has) =
            (address.device(), |family: Family| family.has(self.endpoint) || family.has(address.address));
        let mut wanted: Vec<_> =
            Family::BOTH.into_iter().filter(|it| has(*it)).flat_map(|it| sysctls(it, &device)).collect();
        wanted.extend(self.endpoint.is_ipv4().then(|| (sysctl::of_device(Family::V4, &device, "accept_local"), "1")));
        wanted
    }

    /// What the device needs of `/proc/sys`, for pods of `family`.
    pub fn sysctls(family: Family) -> Vec<(String, &'static str)> {
        sysctls(family, TUNNEL)
    }
}

fn sysctls(family: Family, device: &str) -> Vec<(String, &'static str)> {
    // Loose reverse-path checks: a node's own address arrives here as well as on the uplink.
    let settings: &[_] = family.pick(&[("forwarding", "1"), ("rp_filter", "2")], &[("disable_ipv6", "0")]);
    settings.iter().map(|(name, value)| (sysctl::of_device(family, device, name), *value)).collect()
}

fn local_address(link: &Link) -> Option<IpAddr> {
    link.vxlan.iter().find_map(|setting| match *setting {
        InfoVxlan::Local(address) => Some(address.into()),
        InfoVxlan::Local6(address) => Some(address.into()),
        _ => None,
    })
}
