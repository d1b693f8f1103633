//! The pod's end of its veth. ADD sets it up once, and after that berth only reads it, when someone asks.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use berth_policy::explain::facts::{Inside, WayOut};
use berth_proto::{
    attachment::Attachment,
    kernel::{BERTH_ID, Item, Neighbour, Route},
    net::Family,
};
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    route::RouteType,
    rule::{RuleAction, RuleAttribute, RuleMessage},
};
use nix::errno::Errno;
use rtnetlink::LinkUnspec;

use super::{
    addresses::Role,
    connection::{Netlink, address_family, settle},
    link::{Link, no_link_local},
    namespace::Namespace,
};
use crate::sysctl;

pub(super) struct PodEnd<'a> {
    pub namespace: Namespace,
    pub index: u32,
    pub attachment: &'a Attachment,
}

impl PodEnd<'_> {
    /// Returns the gateways of the default routes that this attachment carries. It can be repeated.
    pub fn set_up(&mut self) -> Result<Vec<IpAddr>> {
        let Attachment { key, addresses, .. } = self.attachment;
        let link = || LinkUnspec::new_with_index(self.index);
        // On its own, because one message would raise the link first.
        self.namespace.netlink.set_link(link().append_extra_attribute(no_link_local()).build())?;
        self.namespace.netlink.set_link(link().up().build()).context("cannot start the pod's interface")?;
        let mut gateways = Vec::new();
        // IPv6 first: a kernel worker finishes its address, and can do so while IPv4 is set up.
        for family in [Family::V6, Family::V4] {
            let own: Vec<IpAddr> = addresses.iter().copied().filter(|address| family.has(*address)).collect();
            if own.is_empty() {
                continue;
            }
            // The node then hears of a new MAC at once.
            let notify = sysctl::of_device(family, &key.ifname, family.pick("arp_notify", "ndisc_notify"));
            self.namespace.enter(|| sysctl::write(&notify, "1"))??;
            for (at, address) in own.iter().enumerate() {
                let role = if at == 0 { Role::Primary } else { Role::Secondary };
                self.add_address(*address, role).with_context(|| format!("cannot set the pod's address {address}"))?;
            }
            let is_default =
                self.route(family, &own).with_context(|| format!("cannot set the pod's {family} routes"))?;
            gateways.splice(..0, is_default.then(|| family.gateway()));
        }
        Ok(gateways)
    }

    fn add_address(&mut self, address: IpAddr, role: Role) -> Result<()> {
        match self.namespace.netlink.add_address(self.index, address, role) {
            // Some runtimes start a namespace with IPv6 off.
            Err(error) if error.errno == Errno::EACCES && address.is_ipv6() => {
                let path = sysctl::of_device(Family::V6, &self.attachment.key.ifname, "disable_ipv6");
                self.namespace.enter(|| sysctl::write(&path, "0"))??;
                Ok(self.namespace.netlink.add_address(self.index, address, role)?)
            }
            result => Ok(result?),
        }
    }

    /// Returns whether the pod's default route is this attachment's.
    fn route(&mut self, family: Family, addresses: &[IpAddr]) -> Result<bool> {
        let (pod, device, gateway) = (&mut self.namespace.netlink, Some(self.index), family.gateway());
        // The entry spares the first packet a wait. Without it, the node answers ARP and NDP.
        let mac = self.attachment.key.host_mac();
        pod.put(&Item::Neighbour(Neighbour { device: self.index, address: gateway, mac }))?;
        pod.append_route(&Route { device, ..Route::new(gateway.into(), 0) })?;
        let default = Route { device, via: Some(gateway), ..Route::new(family.everything(), 0) };
        // One lookup, since a list of the pod's routes may be of any length.
        let Some(other) = pod.route_to(family.far_away())?.filter(|found| found.route.device != device) else {
            pod.append_route(&default)?;
            return Ok(true);
        };
        // The node drops a source that arrives on another veth, so these addresses need a default route of their own.
        let table = BERTH_ID + self.index;
        pod.append_route(&Route { table, ..default }).with_context(|| format!("beside {}", other.route.to))?;
        for address in addresses {
            let mut rule = RuleMessage::default();
            (rule.header.family, rule.header.src_len) = (address_family(family), family.pick(32, 128));
            rule.header.action = RuleAction::ToTable;
            rule.attributes =
                vec![RuleAttribute::Source(*address), RuleAttribute::Table(table), RuleAttribute::Priority(32_000)];
            pod.create(Rtm::NewRule(rule), rtnetlink::packet_core::NLM_F_EXCL)?;
        }
        Ok(false)
    }

    /// Waits for the kernel's workers, which start the link and an IPv6 address.
    pub fn confirm(&mut self) -> Result<()> {
        let pod = &mut self.namespace.netlink;
        let is_ready = settle(|| {
            for address in &self.attachment.addresses {
                if !pod.route_to(*address)?.is_some_and(|found| found.kind == RouteType::Local) {
                    return Ok(false);
                }
            }
            Ok(pod.link_at(self.index)?.context("the pod's interface vanished")?.running)
        })?;
        ensure!(is_ready, "the pod's interface or address did not take effect; another program may be overriding it");
        Ok(())
    }
}

/// Reads the other end of the host's veth `link`. To ask which way the pod sends to `destination`, it needs
/// the namespace's path. Must run on a thread that no async runtime shares.
pub fn look_inside(host: &mut Netlink, link: &Link, path: &str, destination: IpAddr) -> Result<Option<Inside>> {
    let Some(peer) = host.peer_of(link)? else { return Ok(None) };
    let addresses = host.addresses_of(peer.index, link.peer_namespace)?;
    let mut inside = Inside { name: peer.name, up: peer.up, addresses, way_out: WayOut::Unknown };
    // The path may be out of this container's sight, or belong to another namespace by now.
    if let Ok(mut namespace) = Namespace::open(path, None)
        && namespace.id(host)? == link.peer_namespace
    {
        let device = namespace.netlink.route_to(destination)?.and_then(|found| found.devices().next());
        let device = device.map(|index| namespace.netlink.link_at(index)).transpose()?.flatten();
        inside.way_out = match device {
            None => WayOut::NoRoute,
            Some(device) if device.index == peer.index => WayOut::Veth,
            Some(device) => WayOut::Other(device.name),
        };
    }
    Ok(Some(inside))
}
