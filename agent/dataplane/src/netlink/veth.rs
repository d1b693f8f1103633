//! The node's end of a pod's veth: the same steps build it, read it back and repair it.

use std::{net::IpAddr, os::fd::AsRawFd};

use anyhow::{Context, Result, bail};
use berth_proto::{
    alias,
    attachment::{Attachment, Key},
    kernel::{Item, MAIN_TABLE, Neighbour, POD_METRIC, Route},
    net::{Family, Mac, interface_address, is_host},
    status::Drift,
    wire::Attached,
};
use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    link::{InfoData, InfoVeth, LinkAttribute},
};
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec, LinkVeth,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
};

use super::{
    addresses::Role,
    connection::{Netlink, settle},
    link::{Link, Setting, no_link_local},
    namespace::Namespace,
    neighbours::Tenure,
    pod_end::PodEnd,
};
use crate::{socket::found, sysctl};

/// The kernel goes by the higher of a device's `arp_ignore` and the node's, and answers for any value above 8.
const ALWAYS_ANSWER: u32 = 9;

#[derive(Clone, Copy)]
enum SetupStep {
    Sysctl(Setting, u32),
    Link,
    Gateway(Family),
    Neighbour(IpAddr),
    Route(IpAddr),
    PrefixRoute(IpNet),
    Export(Route),
}

impl SetupStep {
    fn drift(self) -> Drift {
        let (kind, what) = match self {
            Self::Sysctl(setting, _) => ("sysctl", format!("the host veth's {}", setting.name)),
            Self::Link => ("link", "the host veth's state, MAC, MTU or alias".into()),
            Self::Gateway(family) => ("address", format!("the gateway address {}", family.gateway())),
            Self::Neighbour(address) => ("neighbour", format!("the neighbour entry for {address}")),
            Self::Route(address) => ("route", format!("the route to {address}")),
            Self::PrefixRoute(prefix) => ("route", format!("the route to {prefix}")),
            Self::Export(route) => ("route", Item::Route(route).to_string()),
        };
        Drift { kind, what }
    }
}

pub struct Veth<'a> {
    host: &'a mut Netlink,
    attachment: &'a Attachment,
    pub link: Link,
    /// Known during ADD. Later the pod may have another.
    pod_mac: Option<Mac>,
    /// Whether a missing neighbour entry is drift. It is not when the kernel has evicted it.
    pub entries_were_deleted: bool,
}

/// Whether the attachment's veth exists. If it was renamed at `index`, it gets its name back,
/// by which the rules know it, and is left down for a repair.
pub fn reclaim(host: &mut Netlink, key: &Key, index: Option<u32>) -> Result<bool> {
    let name = key.host_interface();
    if host.link(&name)?.is_some() {
        return Ok(true);
    }
    let Some(link) = index.map(|index| host.link_at(index)).transpose()?.flatten() else { return Ok(false) };
    for change in [LinkUnspec::new_with_index(link.index).down(), LinkUnspec::new_with_index(link.index).name(name)] {
        found(host.set_link(change.build())).with_context(|| format!("cannot take back the name of {}", link.name))?;
    }
    Ok(true)
}

/// Deletes the attachment's veth, which was last seen at `index`.
pub fn delete(host: &mut Netlink, key: &Key, index: Option<u32>, addresses: &[IpAddr]) -> Result<()> {
    reclaim(host, key, index)?;
    // Left to the link's deletion, an IPv4 route makes the kernel walk all the node's routes.
    for (address, device) in addresses.iter().filter(|address| address.is_ipv4()).filter_map(|it| Some(*it).zip(index))
    {
        // This only saves time: a route that stays goes with the link.
        _ = host.remove(&route_to_pod(device, address));
        if let Some(table) = host.export_table {
            _ = host.remove(&Item::Route(Route::exported(table, address.into(), Some(device))));
        }
    }
    Ok(host.delete_link(&key.host_interface())?)
}

impl<'a> Veth<'a> {
    /// Builds the veth and reads it back. After an error the caller must delete it.
    pub fn create(
        host: &'a mut Netlink,
        namespace: Namespace,
        attachment: &'a Attachment,
        clsact: bool,
    ) -> Result<(Attached, Link)> {
        let key = &attachment.key;
        let name = key.host_interface();
        let peer = end(LinkUnspec::new_with_name(&key.ifname), key.pod_mac(), attachment.mtu)
            .setns_by_fd(namespace.file.as_raw_fd());
        let pair = end(LinkVeth::new(&name, &key.ifname), key.host_mac(), attachment.mtu)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer.build())));
        host.change(Rtm::NewLink(pair.build()), NLM_F_CREATE | NLM_F_EXCL).context("cannot create the veth")?;
        let mut veth = Self::open(host, attachment)?.context("the veth vanished")?;
        // Now, because a device that is up drops packets while it gets the qdisc.
        if clsact && attachment.sandbox.barred().is_none() {
            veth.host.add_clsact(veth.link.index).context("cannot add a clsact qdisc")?;
        }
        Ok((veth.build(namespace)?, veth.link))
    }

    /// Sets up both ends and reads them back. It can be repeated until the runtime has had its answer.
    pub fn build(&mut self, namespace: Namespace) -> Result<Attached> {
        let index = self.link.peer.context("the veth has no peer")?;
        self.pod_mac = Some(self.attachment.key.pod_mac());
        for step in self.steps() {
            // The link shows its sysctls at no cost, and some are right by inheritance.
            if !matches!(step, SetupStep::Sysctl(..)) || !self.is_done(step)? {
                self.apply(step)?;
            }
        }
        let mut pod = PodEnd { namespace, index, attachment: self.attachment };
        let gateways = pod.set_up()?;
        pod.confirm()?;
        // Only now can the pod take the traffic that these draw.
        for step in self.exports() {
            self.wait_until_running()?;
            self.apply(step)?;
        }
        self.confirm()?;
        Ok(self.describe(gateways))
    }

    /// None if the veth has gone, which ends the attachment.
    pub fn open(host: &'a mut Netlink, attachment: &'a Attachment) -> Result<Option<Self>> {
        Ok(host.link(&attachment.key.host_interface())?.map(|link| Self {
            host,
            attachment,
            link,
            pod_mac: None,
            entries_were_deleted: false,
        }))
    }

    /// Brings the last agent's veth up to date, which is no repair. That agent may have exported nothing, and the first
    /// release made permanent neighbour entries.
    pub fn upgrade(&mut self) -> Result<()> {
        for step in self.exports() {
            if !self.is_done(step)? {
                self.apply(step)?;
            }
        }
        for address in &self.attachment.addresses {
            if self.host.tenure(self.link.index, *address)? == Tenure::Permanent {
                return self.repair().map(drop);
            }
        }
        Ok(())
    }

    /// Puts back missing neighbour entries, for a pod that answers neither ARP nor NDP.
    pub fn renew_entries(&mut self) -> Result<()> {
        for address in &self.attachment.addresses {
            if self.host.tenure(self.link.index, *address)? == Tenure::Unresolved {
                self.apply(SetupStep::Neighbour(*address))?;
            }
        }
        Ok(())
    }

    /// The first thing that is not as it should be.
    pub fn drift(&mut self) -> Result<Option<Drift>> {
        for step in [self.steps(), self.exports()].concat() {
            if !self.is_done(step)? {
                return Ok(Some(step.drift()));
            }
        }
        Ok(None)
    }

    /// Returns what it put right.
    pub fn repair(&mut self) -> Result<Vec<Drift>> {
        let mut repaired = Vec::new();
        for step in [self.steps(), self.exports()].concat() {
            if !self.is_done(step)? {
                self.apply(step)?;
                self.read()?;
                repaired.push(step.drift());
            }
        }
        self.renew_entries()?;
        self.confirm()?;
        Ok(repaired)
    }

    pub fn describe(&self, gateways: Vec<IpAddr>) -> Attached {
        Attached {
            addresses: self.attachment.addresses.clone(),
            host_interface: self.link.name.clone(),
            host_mac: self.link.mac.to_string(),
            pod_mac: self.attachment.key.pod_mac().to_string(),
            mtu: self.attachment.mtu,
            gateways,
        }
    }

    fn steps(&self) -> Vec<SetupStep> {
        let of = |family: Family| self.attachment.addresses.iter().copied().filter(move |address| family.has(*address));
        // IPv6 first: a kernel worker finishes its address, and can do so while IPv4 is set up.
        let families = [Family::V6, Family::V4].into_iter().filter(|family| of(*family).next().is_some());
        // Also for a pod without IPv6, which could otherwise advertise itself as the node's router.
        let mut steps = vec![SetupStep::Sysctl(Setting::ACCEPT_RA, 0), SetupStep::Link];
        for family in families {
            let settings: &[_] = family.pick(
                &[(Setting::FORWARDING, 1), (Setting::ARP_IGNORE, ALWAYS_ANSWER), (Setting::ARP_EVICT_NOCARRIER, 0)],
                &[(Setting::DISABLE_IPV6, 0), (Setting::NDISC_EVICT_NOCARRIER, 0)],
            );
            steps.extend(settings.iter().map(|(setting, value)| SetupStep::Sysctl(*setting, *value)));
            steps.push(SetupStep::Gateway(family));
            steps.extend(of(family).flat_map(|address| [SetupStep::Neighbour(address), SetupStep::Route(address)]));
        }
        steps.extend(self.attachment.claimed.iter().filter(|net| !is_host(net)).copied().map(SetupStep::PrefixRoute));
        steps
    }

    fn exports(&self) -> Vec<SetupStep> {
        let route = |net: &IpNet| Some(Route::exported(self.host.export_table?, *net, Some(self.link.index)));
        self.attachment.claimed.iter().filter_map(route).map(SetupStep::Export).collect()
    }

    fn read(&mut self) -> Result<()> {
        self.link = self.host.link_at(self.link.index)?.context("the veth vanished")?;
        Ok(())
    }

    /// A worker of the kernel starts the link.
    fn wait_until_running(&mut self) -> Result<()> {
        settle(|| self.read().map(|()| self.link.running || !self.link.has_carrier))?;
        Ok(())
    }

    /// Reads everything back.
    fn confirm(&mut self) -> Result<()> {
        self.wait_until_running()?;
        match self.drift()? {
            Some(drift) => bail!("{} did not take effect; another program may be overriding it", drift.what),
            None => Ok(()),
        }
    }

    fn is_routed_here(&mut self, address: IpAddr) -> Result<bool> {
        Ok(match self.host.route_to(address)? {
            // Policy routing may decide for the node's own packets, which says nothing of ours.
            Some(found) => found.route.table != MAIN_TABLE || found.route.device == Some(self.link.index),
            // A lookup then skips the route whenever the pod has its end down.
            None if self.ignores_routes_without_carrier(Family::of(address)) => {
                let routes = self.host.routes_through(self.link.index)?;
                routes.iter().any(|found| found.route.to.contains(&address) && !found.route.is_exported())
            }
            None => false,
        })
    }

    fn ignores_routes_without_carrier(&self, family: Family) -> bool {
        let path = |device| sysctl::of_device(family, device, "ignore_routes_with_linkdown");
        ["all", &self.link.name].into_iter().any(|device| sysctl::read(&path(device)).is_ok_and(|value| value != "0"))
    }

    fn is_done(&mut self, step: SetupStep) -> Result<bool> {
        let Attachment { key, mtu, .. } = self.attachment;
        Ok(match step {
            // The kernel may lack the setting, or IPv6.
            SetupStep::Sysctl(setting, value) => self.link.sysctl(setting).is_none_or(|now| now == value),
            SetupStep::Link => {
                let recorded = alias::decode(&self.link.alias, *mtu);
                let is_recorded =
                    recorded.is_some_and(|it| it.key == *key && it.addresses == self.attachment.addresses);
                self.link.up && self.link.mac == key.host_mac() && self.link.mtu == *mtu && is_recorded
            }
            SetupStep::Gateway(family) => self.host.has_address(self.link.index, family.gateway())?,
            SetupStep::Neighbour(address) => match self.host.tenure(self.link.index, address)? {
                Tenure::Unresolved => !self.entries_were_deleted,
                tenure => tenure == Tenure::Dynamic,
            },
            SetupStep::Route(address) => self.is_routed_here(address)?,
            SetupStep::PrefixRoute(prefix) => self.is_routed_here(prefix.network())?,
            SetupStep::Export(route) => self.host.has_route(&route)?,
        })
    }

    fn apply(&mut self, step: SetupStep) -> Result<()> {
        self.try_apply(step).with_context(|| format!("cannot set {}", step.drift().what))
    }

    fn try_apply(&mut self, step: SetupStep) -> Result<()> {
        let Attachment { key, mtu, .. } = self.attachment;
        let device = self.link.index;
        match step {
            SetupStep::Sysctl(Setting { family, name, .. }, value) => {
                sysctl::write(&sysctl::of_device(family, &self.link.name, name), &value.to_string())?;
            }
            SetupStep::Link => {
                let mut link = LinkUnspec::new_with_index(device).alias(alias::encode(self.attachment));
                // Setting even the same MAC would flush the neighbours.
                if self.link.mac != key.host_mac() {
                    link = link.address(key.host_mac().0.into());
                }
                self.host.set_link(link.mtu(*mtu).append_extra_attribute(no_link_local()).build())?;
                // Last, since every change to a link that is up makes IPv6 walk all the node's routes.
                self.host.set_link(LinkUnspec::new_with_index(device).up().build())?;
            }
            SetupStep::Gateway(family) => self.host.add_address(device, family.gateway(), Role::Gateway)?,
            SetupStep::Neighbour(address) => {
                let mac = match self.pod_mac {
                    Some(mac) => mac,
                    None => self.host.peer_of(&self.link)?.map_or(key.pod_mac(), |peer| peer.mac),
                };
                self.host.follow_neighbour(&Neighbour { device, address, mac })?;
            }
            SetupStep::Route(address) => self.host.put(&route_to_pod(device, address))?,
            SetupStep::PrefixRoute(prefix) => {
                let (device, via) = (Some(device), Some(interface_address(&prefix)));
                self.host.put(&Item::Route(Route { device, via, ..Route::new(prefix, POD_METRIC) }))?;
            }
            SetupStep::Export(route) => self.host.put(&Item::Route(route))?,
        }
        Ok(())
    }
}

fn route_to_pod(device: u32, address: IpAddr) -> Item {
    Item::Route(Route { device: Some(device), ..Route::new(address.into(), POD_METRIC) })
}

/// A MAC given at creation is one that udev leaves alone. One queue spares the kernel one per CPU.
pub(super) fn end<T>(link: LinkMessageBuilder<T>, mac: Mac, mtu: u32) -> LinkMessageBuilder<T> {
    link.address(mac.0.into())
        .mtu(mtu)
        .append_extra_attribute(LinkAttribute::NumTxQueues(1))
        .append_extra_attribute(LinkAttribute::NumRxQueues(1))
}
