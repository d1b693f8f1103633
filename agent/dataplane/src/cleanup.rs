//! Finds and removes what berth made in the kernel. It needs no store: each thing bears berth's mark.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use berth_proto::{
    alias,
    attachment::{Attachment, is_host_interface},
    kernel::{Item, PROBE_DEVICE, TUNNEL},
};
use ipnet::IpNet;

use crate::{
    conntrack, fastpath, host_firewall,
    netlink::{Link, Netlink},
    nft::{TABLE, arp_guard},
};

pub enum Thing {
    /// The attachment is missing if the agent died while it made the veth.
    Veth(Link, Option<Box<Attachment>>),
    Table,
    ArpGuard,
    /// The programs on a device that stays, where they hang on filters and not on pins.
    Filters(Link),
    Qdisc(Link),
    /// With the protocol that it bears.
    Item(Item, u8),
    Tunnel,
    EgressDevice(String),
    ProbeDevice,
    /// The conntrack entries of these pod addresses, which would swallow the traffic of their next users.
    Flows(Vec<IpNet>),
    Pins(PathBuf),
}

pub struct Cleaner {
    host: Netlink,
    pins: PathBuf,
}

impl Cleaner {
    pub fn new(bpffs: &Path) -> Result<Self> {
        Ok(Self { host: Netlink::open().context("cannot open a netlink socket")?, pins: fastpath::pins(bpffs) })
    }

    /// In an order for removal: no pod outlasts the rules that masquerade it, and no rule marks packets for
    /// programs that have gone. A part that cannot be read is an error in the list.
    pub fn survey(&mut self) -> Vec<Result<Thing>> {
        let links = self.host.links().context("cannot list the links");
        let (veths, others): (Vec<_>, Vec<_>) = links.iter().flatten().cloned().partition(is_pods_veth);
        let attachment = |link: &Link| alias::decode(&link.alias, link.mtu).map(Box::new);
        let addresses = veths
            .iter()
            .filter_map(attachment)
            .flat_map(|attachment| attachment.addresses.into_iter().map(IpNet::from).chain(attachment.claimed));
        let addresses: Vec<IpNet> = addresses.collect();

        let mut things: Vec<_> = links.err().map(Err).into_iter().collect();
        things.extend(veths.iter().map(|link| Ok(Thing::Veth(link.clone(), attachment(link)))));
        things.extend(host_firewall::own_families().map(|table| table.map(|_| Thing::Table)).transpose());
        for link in &others {
            match self.filters(link) {
                Ok((own, foreign)) => {
                    let is_added = fastpath::qdisc_note(&self.pins, link.index).exists();
                    things.extend((own > 0).then(|| Ok(Thing::Filters(link.clone()))));
                    things.extend((is_added && foreign == 0).then(|| Ok(Thing::Qdisc(link.clone()))));
                }
                Err(error) => things.push(Err(error)),
            }
        }
        let goes_with_a_veth = |device| veths.iter().any(|veth| Some(veth.index) == device);
        match self.host.items_of_any_protocol().context("cannot list the routes and routing rules") {
            Ok(mut items) => {
                items.retain(|(item, _)| !matches!(item, Item::Route(route) if goes_with_a_veth(route.device)));
                items.sort();
                things.extend(items.into_iter().rev().map(|(item, protocol)| Ok(Thing::Item(item, protocol))));
            }
            Err(error) => things.push(Err(error)),
        }
        let has_tunnel = others.iter().any(|link| link.name == TUNNEL && link.kind == "vxlan");
        things.extend(has_tunnel.then_some(Ok(Thing::Tunnel)));
        let egress = others.iter().filter(|link| link.is_for_egress());
        things.extend(egress.map(|link| Ok(Thing::EgressDevice(link.name.clone()))));
        // After the proxy entries that it guards. A kernel that cannot have such a table has none.
        things.extend(arp_guard::exists().unwrap_or(false).then_some(Ok(Thing::ArpGuard)));
        let has_probes = others.iter().any(|link| link.name == PROBE_DEVICE && link.kind == "veth");
        things.extend(has_probes.then_some(Ok(Thing::ProbeDevice)));
        things.extend((!addresses.is_empty()).then_some(Ok(Thing::Flows(addresses))));
        things.extend(self.pins.is_dir().then(|| Ok(Thing::Pins(self.pins.clone()))));
        things
    }

    /// How many of a device's tc filters are berth's, and how many are not.
    fn filters(&mut self, link: &Link) -> Result<(usize, usize)> {
        let mut all = Vec::new();
        for ingress in [true, false] {
            let filters = self.host.filters(link.index, ingress);
            all.extend(filters.with_context(|| format!("cannot list the tc filters of {}", link.name))?);
        }
        let own = all.iter().filter(|filter| fastpath::is_own_filter(filter)).count();
        Ok((own, all.len() - own))
    }

    pub fn remove(&mut self, thing: &Thing) -> Result<()> {
        match thing {
            Thing::Veth(link, _) => self.host.delete_link(&link.name)?,
            Thing::Table => host_firewall::delete_own_table()?,
            Thing::Filters(link) => fastpath::unhook(&mut self.host, &self.pins, link.index)?,
            // Someone may have added a filter while the question was open.
            Thing::Qdisc(link) if self.filters(link)?.1 > 0 => {}
            Thing::Qdisc(link) => self.host.delete_clsact(link.index)?,
            Thing::Item(item, protocol) => Netlink::open()?.with_protocol(*protocol).remove(item)?,
            Thing::Tunnel => self.host.delete_link(TUNNEL)?,
            Thing::EgressDevice(name) => self.host.delete_link(name)?,
            Thing::ArpGuard => arp_guard::keep(&[].into())?,
            Thing::ProbeDevice => self.host.delete_link(PROBE_DEVICE)?,
            Thing::Flows(nets) => _ = conntrack::delete_addresses(nets, |_| false)?,
            Thing::Pins(folder) => fs::remove_dir_all(folder)?,
        }
        Ok(())
    }
}

/// The alias gives away one that was renamed.
fn is_pods_veth(link: &Link) -> bool {
    link.kind == "veth" && (is_host_interface(&link.name) || alias::decode(&link.alias, link.mtu).is_some())
}

impl fmt::Display for Thing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Veth(link, attachment) => match attachment.as_ref().and_then(|it| it.sandbox.pod.as_ref()) {
                Some(pod) => write!(formatter, "the veth {} of the pod {pod}", link.name),
                None => write!(formatter, "the veth {} of a pod", link.name),
            },
            Self::Table => write!(formatter, "the nftables table inet {TABLE}"),
            Self::Filters(link) => write!(formatter, "berth's tc filters on {}", link.name),
            Self::Qdisc(link) => write!(formatter, "the clsact qdisc that berth added to {}", link.name),
            Self::Item(item, _) => item.fmt(formatter),
            Self::Tunnel => write!(formatter, "the tunnel {TUNNEL}"),
            Self::EgressDevice(name) => write!(formatter, "the device {name} of an egress address"),
            Self::ArpGuard => write!(formatter, "the nftables table arp {TABLE}"),
            Self::ProbeDevice => write!(formatter, "the veth {PROBE_DEVICE}, which probes use"),
            Self::Flows(_) => write!(formatter, "the conntrack entries of those pods"),
            Self::Pins(folder) => write!(formatter, "the eBPF programs and maps pinned in {}", folder.display()),
        }
    }
}
