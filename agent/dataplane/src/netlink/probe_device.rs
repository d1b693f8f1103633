//! The veth pair by which probes enter the node. Both of its ends stay in the node's namespace.

use anyhow::{Context, Result};
use berth_proto::{
    kernel::{PROBE_DEVICE, PROBE_INLET},
    net::{Family, Mac},
};
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    link::{InfoData, InfoVeth},
};
use rtnetlink::{
    LinkUnspec, LinkVeth,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
};

use super::{addresses::Role, connection::Netlink, link::no_link_local, veth::end};
use crate::sysctl;

/// Any probe fits.
const MTU: u32 = 65_535;

/// The indexes of its two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeDevice {
    pub index: u32,
    pub inlet: u32,
}

impl ProbeDevice {
    pub(crate) const MAC: Mac = Mac([0x02, 0xbe, 0x47, 0, 0, 1]);
    pub(crate) const INLET_MAC: Mac = Mac([0x02, 0xbe, 0x47, 0, 0, 2]);

    /// Puts right a device that is there. A missing one is made only if it `is_needed`.
    pub fn keep(host: &mut Netlink, is_needed: bool) -> Result<Option<Self>> {
        if host.link(PROBE_DEVICE)?.is_none() {
            if !is_needed {
                return Ok(None);
            }
            host.delete_link(PROBE_INLET)?;
            let inlet = end(LinkUnspec::new_with_name(PROBE_INLET), Self::INLET_MAC, MTU).build();
            let pair = end(LinkVeth::new(PROBE_DEVICE, PROBE_INLET), Self::MAC, MTU)
                .set_info_data(InfoData::Veth(InfoVeth::Peer(inlet)));
            host.change(Rtm::NewLink(pair.build()), NLM_F_CREATE | NLM_F_EXCL)
                .with_context(|| format!("cannot create {PROBE_DEVICE}"))?;
        }
        let (index, inlet) = (start(host, PROBE_DEVICE, Self::MAC)?, start(host, PROBE_INLET, Self::INLET_MAC)?);
        // The kernel filters sources strictly on a device with no IPv4 address.
        if !host.has_address(index, Family::V4.gateway())? {
            host.add_address(index, Family::V4.gateway(), Role::Gateway)?;
        }
        Ok(Some(Self { index, inlet }))
    }

    /// What the device needs of `/proc/sys`, for probes of `family`.
    pub fn sysctls(family: Family) -> Vec<(String, &'static str)> {
        // Loose reverse-path checks: a pod may have the address that a probe borrows.
        let settings: &[_] = family.pick(&[("forwarding", "1"), ("rp_filter", "2")], &[("disable_ipv6", "0")]);
        settings.iter().map(|(name, value)| (sysctl::of_device(family, PROBE_DEVICE, name), *value)).collect()
    }
}

fn start(host: &mut Netlink, name: &str, mac: Mac) -> Result<u32> {
    let link = host.link(name)?.with_context(|| format!("{name} is missing; run `ip link del {PROBE_DEVICE}`"))?;
    if !link.up || link.has_arp || link.mtu != MTU || link.mac != mac {
        let settings = LinkUnspec::new_with_index(link.index).address(mac.0.into()).mtu(MTU).arp(false);
        host.set_link(settings.append_extra_attribute(no_link_local()).build())?;
        host.set_link(LinkUnspec::new_with_index(link.index).up().build())?;
    }
    Ok(link.index)
}
