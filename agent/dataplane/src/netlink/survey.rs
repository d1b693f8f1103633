//! What the node has that is not berth's.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{
    attachment::is_host_interface,
    kernel::{ForeignRule, MAIN_TABLE, Route, TUNNEL},
    net::is_host,
};
use ipnet::IpNet;
use nix::errno::Errno;

use super::{
    connection::Netlink,
    link::{Link, Setting},
};
use crate::{socket::Result, sysctl};

const DEFAULT_MTU: u32 = 1500;

#[derive(Debug, Default)]
pub struct Survey {
    pub links: BTreeMap<u32, Link>,
    /// The node's own, by device.
    pub addresses: Vec<(u32, IpAddr)>,
    /// Of the main table, one for each next hop.
    pub routes: Vec<Route>,
    pub rules: Vec<ForeignRule>,
    /// Ethernet devices that lead to networks.
    pub uplinks: BTreeSet<u32>,
    /// Addresses within the blocks that the node or another plugin's pods use, with their users.
    pub held: BTreeMap<IpAddr, String>,
}

impl Survey {
    pub fn take(host: &mut Netlink, blocks: &[IpNet]) -> Result<Self> {
        let is_foreign = |link: &Link| !is_host_interface(&link.name) && link.name != TUNNEL;
        let links = host.links()?.into_iter().filter(is_foreign).map(|link| (link.index, link)).collect();
        let mut survey = Self { links, addresses: host.addresses(None)?, rules: host.rules()?.1, ..Self::default() };
        survey.addresses.retain(|(device, _)| survey.links.contains_key(device));
        let in_blocks = |address: &IpAddr| blocks.iter().any(|block| block.contains(address));

        for found in host.routes(|found| !found.ours)? {
            let Route { to, via, table, .. } = found.route;
            if matches!(to, IpNet::V6(to) if to.addr().is_unicast_link_local() || to.addr().is_multicast()) {
                continue;
            }
            for link in found.devices().filter_map(|device| survey.links.get(&device)) {
                if is_host(&to) && in_blocks(&to.addr()) {
                    survey.held.insert(to.addr(), format!("another plugin's pod, routed through {}", link.name));
                }
                // A veth that leads to one address is another plugin's pod.
                let leads_to_a_pod = link.kind == "veth" && is_host(&to) && via.is_none();
                if link.ethernet && link.mtu >= berth_ebpf_types::ALWAYS_FITS.into() && !leads_to_a_pod {
                    survey.uplinks.insert(link.index);
                }
            }
            if table == MAIN_TABLE {
                let hops = found.hops.iter().map(|&(device, via)| Route { device: Some(device), via, ..found.route });
                survey.routes.extend(hops.chain(found.hops.is_empty().then_some(found.route)));
            }
        }
        // A bridge's pods have no routes here, so look inside their namespaces.
        for link in survey.links.values().filter(|link| link.kind == "veth" && link.peer_namespace.is_some()) {
            let inside = match host.addresses(link.peer_namespace) {
                // The namespace has just gone.
                Err(error) if error.errno == Errno::EINVAL => continue,
                inside => inside?,
            };
            for (_, address) in
                inside.into_iter().filter(|(device, address)| Some(*device) == link.peer && in_blocks(address))
            {
                survey.held.insert(address, format!("another plugin's pod, behind {}", link.name));
            }
        }
        for (device, address) in survey.addresses.iter().filter(|(_, address)| in_blocks(address)) {
            let name = survey.links.get(device).map_or("a device", |link| &link.name);
            survey.held.insert(*address, format!("the node itself, on {name}"));
        }
        Ok(survey)
    }

    pub fn device_of(&self, address: IpAddr) -> Option<&Link> {
        self.links.get(&self.addresses.iter().find(|(_, own)| *own == address)?.0)
    }

    /// The running devices whose reverse-path filter is strict. The higher of two settings counts.
    pub fn strict_devices(&self) -> BTreeSet<u32> {
        let all = sysctl::read("ipv4/conf/all/rp_filter").ok().and_then(|value| value.parse().ok());
        let is_strict =
            |link: &&Link| link.running && link.name != "lo" && link.sysctl(Setting::RP_FILTER).max(all) == Some(1);
        self.links.values().filter(is_strict).map(|link| link.index).collect()
    }

    /// The MTU of the device with the node's address; else of the default routes'; else the uplinks' least.
    pub fn mtu(&self, node_address: Option<IpAddr>) -> u32 {
        let least = |devices: Vec<u32>| devices.iter().filter_map(|device| Some(self.links.get(device)?.mtu)).min();
        let defaults = self.routes.iter().filter(|route| route.to.prefix_len() == 0).filter_map(|route| route.device);
        let own = node_address.and_then(|address| self.device_of(address)).filter(|link| link.name != "lo");
        own.map(|link| link.mtu)
            .or_else(|| least(defaults.collect()))
            .or_else(|| least(self.uplinks.iter().copied().collect()))
            .unwrap_or(DEFAULT_MTU)
            .min(u16::MAX.into())
    }
}
