//! What the node has that is not berth's.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{
    alias,
    attachment::is_host_interface,
    kernel::{ForeignRule, PROBE_DEVICE, PROBE_INLET, Route, TUNNEL},
};
use ipnet::IpNet;
use nix::errno::Errno;

use super::{
    connection::Netlink,
    foreign_routes::{ForeignRoutes, Interest},
    link::{Link, Setting},
};
use crate::{socket::Result, sysctl};

const DEFAULT_MTU: u32 = 1500;

#[derive(Debug, Default)]
pub struct Survey {
    pub links: BTreeMap<u32, Link>,
    /// The node's own, by device.
    pub addresses: Vec<(u32, IpAddr)>,
    /// Those of the main table that matter, one for each next hop.
    pub routes: Vec<Route>,
    pub rules: Vec<ForeignRule>,
    /// The running devices whose reverse-path filter is strict.
    pub strict: BTreeSet<u32>,
    /// Ethernet devices that lead to networks.
    pub uplinks: BTreeSet<u32>,
    /// Addresses within the blocks that the node or another plugin's pods use, with their users.
    pub held: BTreeMap<IpAddr, String>,
}

impl Survey {
    /// The devices, and the routes that need no other node's address to be of interest.
    pub fn take(host: &mut Netlink, blocks: &[IpNet]) -> Result<Self> {
        let mut survey = Self::of_devices(host, blocks)?;
        survey.add_routes(&ForeignRoutes::read(host, &Interest { blocks: blocks.into(), ..Interest::default() })?);
        Ok(survey)
    }

    /// All but what follows from the routes, which are dear to read where there are many.
    pub fn of_devices(host: &mut Netlink, blocks: &[IpNet]) -> Result<Self> {
        // The alias gives away a veth that was renamed.
        let is_foreign = |link: &Link| {
            !is_host_interface(&link.name)
                && ![TUNNEL, PROBE_DEVICE, PROBE_INLET].contains(&link.name.as_str())
                && alias::decode(&link.alias, link.mtu).is_none()
        };
        let links = host.links()?.into_iter().filter(is_foreign).map(|link| (link.index, link)).collect();
        let mut survey = Self { links, addresses: host.addresses(None)?, rules: host.rules()?.1, ..Self::default() };
        survey.addresses.retain(|(device, _)| survey.links.contains_key(device));
        survey.strict = survey.strict_devices();
        let in_blocks = |address: &IpAddr| blocks.iter().any(|block| block.contains(address));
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

    pub fn add_routes(&mut self, routes: &ForeignRoutes) {
        self.routes.clone_from(&routes.main);
        for (link, leads_to_a_network) in routes.devices.iter().filter_map(|(at, it)| Some((self.links.get(at)?, *it)))
        {
            // A veth that leads to single addresses alone is another plugin's pod.
            if link.ethernet
                && link.mtu >= berth_ebpf_types::ALWAYS_FITS.into()
                && (leads_to_a_network || link.kind != "veth")
            {
                self.uplinks.insert(link.index);
            }
        }
        for (address, devices) in &routes.host_routes {
            if let Some(link) = devices.iter().find_map(|device| self.links.get(device)) {
                self.held
                    .entry(*address)
                    .or_insert_with(|| format!("another plugin's pod, routed through {}", link.name));
            }
        }
    }

    pub fn device_of(&self, address: IpAddr) -> Option<&Link> {
        self.links.get(&self.addresses.iter().find(|(_, own)| *own == address)?.0)
    }

    /// The higher of a device's setting and the node's counts.
    fn strict_devices(&self) -> BTreeSet<u32> {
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
