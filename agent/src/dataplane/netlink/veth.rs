//! A pod's veth: the same steps build it, read it back and repair it.

use std::{
    net::IpAddr,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    link::{InfoData, InfoVeth, LinkAttribute},
    route::RouteType,
};
use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec, LinkVeth,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
};

use super::{Link, Namespace, Netlink, link::no_link_local};
use crate::{
    dataplane::{socket::found, sysctl},
    model::{
        alias,
        attachment::{Attachment, Key},
        holds::interface_address,
        kernel::{Item, MAIN_TABLE, Neighbour, POD_METRIC, Route},
        net::{Family, Mac, is_host},
        status::Drift,
        wire::Attached,
    },
};

const SETTLE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
enum Step {
    HostLink,
    PodLink,
    Sysctl(Family),
    PodAddress(IpAddr),
    PodNeighbour(Family),
    PodRoute(Family),
    HostNeighbour(IpAddr),
    HostRoute(IpAddr),
    PrefixRoute(IpNet),
}

impl Step {
    fn drift(self) -> Drift {
        let (kind, what) = match self {
            Self::HostLink => ("link", "the host veth's state, MAC, MTU or alias".into()),
            Self::PodLink => ("link", "the state of the pod's interface".into()),
            Self::Sysctl(family) => ("sysctl", format!("the host veth's {}", host_sysctl(family).0)),
            Self::PodAddress(address) => ("address", format!("the pod's address {address}")),
            Self::PodNeighbour(family) => ("neighbour", format!("the pod's entry for its {family} gateway")),
            Self::PodRoute(family) => ("route", format!("the pod's {family} default route")),
            Self::HostNeighbour(address) => ("neighbour", format!("the neighbour entry for {address}")),
            Self::HostRoute(address) => ("route", format!("the route to {address}")),
            Self::PrefixRoute(prefix) => ("route", format!("the route to {prefix}")),
        };
        Drift { kind, what }
    }
}

fn host_sysctl(family: Family) -> (&'static str, &'static str) {
    family.pick(("forwarding", "1"), ("disable_ipv6", "0"))
}

struct Inside {
    namespace: Namespace,
    link: Link,
    addresses: Vec<IpAddr>,
    /// The main table's default routes.
    defaults: Vec<Route>,
}

pub struct Veth<'a> {
    host: &'a mut Netlink,
    attachment: &'a Attachment,
    pub link: Link,
    /// None when the pod's end is out of reach, or the pod has renamed it and so taken it over.
    inside: Option<Inside>,
}

impl Namespace {
    pub fn has_link(&mut self, name: &str) -> Result<bool> {
        Ok(self.netlink.link(name)?.is_some())
    }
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

impl<'a> Veth<'a> {
    /// Builds the veth and reads it back. After an error the caller must delete it.
    pub fn create(
        host: &'a mut Netlink,
        mut namespace: Namespace,
        attachment: &'a Attachment,
        clsact: bool,
    ) -> Result<Self> {
        let key = &attachment.key;
        let name = key.host_interface();
        let peer = end(LinkUnspec::new_with_name(&key.ifname), key.pod_mac(), attachment.mtu)
            .setns_by_fd(namespace.file.as_raw_fd());
        let pair = end(LinkVeth::new(&name, &key.ifname), key.host_mac(), attachment.mtu)
            .set_info_data(InfoData::Veth(InfoVeth::Peer(peer.build())));
        host.change(Rtm::NewLink(pair.build()), NLM_F_CREATE | NLM_F_EXCL).context("cannot create the veth")?;
        let link = host.link(&name)?.context("the veth vanished")?;
        // Now, because a device that is up drops packets while it gets the qdisc.
        if clsact && attachment.sandbox.barred().is_none() {
            host.add_clsact(link.index).context("cannot add a clsact qdisc")?;
        }
        let pod_link =
            Link { index: link.peer.context("the veth has no peer")?, mac: key.pod_mac(), ..Link::default() };
        // On its own, because one message would raise the link first.
        let quiet = LinkUnspec::new_with_index(pod_link.index).append_extra_attribute(no_link_local());
        namespace.netlink.set_link(quiet.build())?;

        let mut inside = Inside { namespace, link: pod_link, addresses: Vec::new(), defaults: Vec::new() };
        inside.read_defaults()?;
        let mut veth = Self { host, attachment, link, inside: Some(inside) };
        for step in veth.steps() {
            // These are mostly right already: the sysctls by inheritance, a route from the pod's first attachment.
            if !matches!(step, Step::Sysctl(_) | Step::PodRoute(_)) || !veth.is_done(step)? {
                veth.apply(step)?;
            }
        }
        veth.confirm()?;
        Ok(veth)
    }

    /// None if the veth has gone, which ends the attachment.
    pub fn open(host: &'a mut Netlink, attachment: &'a Attachment) -> Result<Option<Self>> {
        let Some(link) = host.link(&attachment.key.host_interface())? else { return Ok(None) };
        let mut inside = None;
        // The path may have been unmounted, or given to another namespace since.
        if let Ok(mut namespace) = Namespace::open(&attachment.sandbox.netns)
            && namespace.id(host)? == link.peer_namespace
            && let Some(link) = namespace.netlink.link_at(link.peer.unwrap_or(0))?
            && link.name == attachment.key.ifname
        {
            inside.insert(Inside { namespace, link, addresses: Vec::new(), defaults: Vec::new() }).read()?;
        }
        Ok(Some(Self { host, attachment, link, inside }))
    }

    /// The first thing that is not as it should be.
    pub fn drift(&mut self) -> Result<Option<Drift>> {
        for step in self.steps() {
            if !self.is_done(step)? {
                return Ok(Some(step.drift()));
            }
        }
        Ok(None)
    }

    /// Returns what it put right.
    pub fn repair(&mut self) -> Result<Vec<Drift>> {
        let mut repaired = Vec::new();
        for step in self.steps() {
            if !self.is_done(step)? {
                self.apply(step)?;
                self.read()?;
                repaired.push(step.drift());
            }
        }
        self.confirm()?;
        Ok(repaired)
    }

    pub fn describe(&self) -> Attached {
        let defaults = self.inside.iter().flat_map(|pod| {
            pod.defaults.iter().filter(|route| route.device == Some(pod.link.index)).filter_map(|route| route.via)
        });
        Attached {
            addresses: self.attachment.addresses.clone(),
            host_interface: self.link.name.clone(),
            host_mac: self.link.mac.to_string(),
            pod_mac: self.pod_mac().to_string(),
            mtu: self.attachment.mtu,
            gateways: defaults.collect(),
        }
    }

    fn steps(&self) -> Vec<Step> {
        let mut steps = vec![Step::HostLink, Step::PodLink];
        // IPv6 first: a kernel worker finishes its address, and can do so while IPv4 is set up.
        let of = |family: Family| self.attachment.addresses.iter().filter(move |address| family.has(**address));
        for &address in of(Family::V6).chain(of(Family::V4)) {
            let family = Family::of(address);
            steps.extend([Step::Sysctl(family), Step::PodAddress(address), Step::PodNeighbour(family)]);
            steps.extend([Step::PodRoute(family), Step::HostNeighbour(address), Step::HostRoute(address)]);
        }
        steps.extend(self.attachment.claimed.iter().filter(|net| !is_host(net)).copied().map(Step::PrefixRoute));
        steps
    }

    fn read(&mut self) -> Result<()> {
        self.link = self.host.link_at(self.link.index)?.context("the veth vanished")?;
        if let Some(pod) = &mut self.inside {
            pod.link = pod.namespace.netlink.link_at(pod.link.index)?.context("the pod's interface vanished")?;
            pod.read()?;
        }
        Ok(())
    }

    /// Waits for the kernel's workers, which start the link and an IPv6 address, and reads everything back.
    fn confirm(&mut self) -> Result<()> {
        let deadline = Instant::now() + SETTLE;
        let mut pause = Duration::from_micros(50);
        // The workers are queued on this CPU, and letting them run now spares a sleep and a second reading.
        std::thread::yield_now();
        loop {
            self.read()?;
            if self.is_settled()? || Instant::now() > deadline {
                break;
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(20));
        }
        match self.drift()? {
            Some(drift) => bail!("{} did not take effect; another program may be overriding it", drift.what),
            None => Ok(()),
        }
    }

    fn is_settled(&mut self) -> Result<bool> {
        let Some(pod) = self.inside.as_mut().filter(|pod| pod.link.up && self.link.up) else { return Ok(true) };
        for address in
            pod.addresses.iter().filter(|address| address.is_ipv6() && self.attachment.addresses.contains(address))
        {
            if !pod.namespace.netlink.route_to(*address)?.is_some_and(|found| found.kind == RouteType::Local) {
                return Ok(false);
            }
        }
        Ok(self.link.running && pod.link.running)
    }

    /// A chained plugin may give the pod another MAC, and the host then follows.
    fn pod_mac(&self) -> Mac {
        self.inside.as_ref().map_or_else(|| self.attachment.key.pod_mac(), |pod| pod.link.mac)
    }

    fn host_neighbour(&self, address: IpAddr) -> Neighbour {
        Neighbour { device: self.link.index, address, mac: self.pod_mac() }
    }

    fn is_routed_here(&mut self, address: IpAddr) -> Result<bool> {
        // Policy routing may decide for the node's own packets, which says nothing of ours.
        let found = self.host.route_to(address)?;
        Ok(found.is_some_and(|found| found.route.table != MAIN_TABLE || found.route.device == Some(self.link.index)))
    }

    fn is_done(&mut self, step: Step) -> Result<bool> {
        let Attachment { key, mtu, .. } = self.attachment;
        Ok(match (step, &mut self.inside) {
            (Step::HostLink, _) => {
                let recorded = alias::decode(&self.link.alias, *mtu);
                let is_recorded =
                    recorded.is_some_and(|it| it.key == *key && it.addresses == self.attachment.addresses);
                self.link.up && self.link.mac == key.host_mac() && self.link.mtu == *mtu && is_recorded
            }
            (Step::Sysctl(family), _) => family.pick(self.link.forwards_ipv4, self.link.has_ipv6),
            (Step::HostNeighbour(address), _) => self.host.has_neighbour(&self.host_neighbour(address))?,
            (Step::HostRoute(address), _) => self.is_routed_here(address)?,
            (Step::PrefixRoute(prefix), _) => self.is_routed_here(prefix.network())?,
            (_, None) => true,
            (Step::PodLink, Some(pod)) => pod.link.up,
            (Step::PodAddress(address), Some(pod)) => pod.addresses.contains(&address),
            (Step::PodNeighbour(family), Some(pod)) => {
                pod.namespace.netlink.has_neighbour(&pod.gateway(family, key.host_mac()))?
            }
            // Any default route will do: a VPN in the pod may have its own.
            (Step::PodRoute(family), Some(pod)) => pod.defaults.iter().any(|route| family.has(route.to.addr())),
        })
    }

    fn apply(&mut self, step: Step) -> Result<()> {
        self.try_apply(step).with_context(|| format!("cannot set {}", step.drift().what))
    }

    fn try_apply(&mut self, step: Step) -> Result<()> {
        let Attachment { key, mtu, .. } = self.attachment;
        match (step, &mut self.inside) {
            (Step::HostLink, _) => {
                let mut link = LinkUnspec::new_with_index(self.link.index).alias(alias::encode(self.attachment));
                // Setting even the same MAC would flush the neighbours.
                if self.link.mac != key.host_mac() {
                    link = link.address(key.host_mac().0.into());
                }
                self.host.set_link(link.mtu(*mtu).append_extra_attribute(no_link_local()).build())?;
                // Last, since every change to a link that is up makes IPv6 walk all the node's routes.
                self.host.set_link(LinkUnspec::new_with_index(self.link.index).up().build())?;
            }
            (Step::Sysctl(family), _) => {
                let (name, value) = host_sysctl(family);
                sysctl::write(&sysctl::of_device(family, &self.link.name, name), value)?;
            }
            (Step::HostNeighbour(address), _) => self.host.put(&Item::Neighbour(self.host_neighbour(address)))?,
            (Step::HostRoute(address), _) => {
                let route = Route { device: Some(self.link.index), ..Route::new(address.into(), POD_METRIC) };
                self.host.put(&Item::Route(route))?;
            }
            (Step::PrefixRoute(prefix), _) => {
                let (device, via) = (Some(self.link.index), Some(interface_address(&prefix)));
                self.host.put(&Item::Route(Route { device, via, ..Route::new(prefix, POD_METRIC) }))?;
            }
            (_, None) => {}
            (Step::PodLink, Some(pod)) => {
                pod.namespace.netlink.set_link(LinkUnspec::new_with_index(pod.link.index).up().build())?;
            }
            (Step::PodAddress(address), Some(pod)) => {
                let first = self.attachment.addresses.iter().find(|other| Family::of(address).has(**other));
                pod.add_address(&key.ifname, address, first == Some(&address))?;
            }
            (Step::PodNeighbour(family), Some(pod)) => {
                pod.namespace.netlink.put(&Item::Neighbour(pod.gateway(family, key.host_mac())))?;
            }
            (Step::PodRoute(family), Some(pod)) => {
                let (device, via) = (Some(pod.link.index), Some(family.gateway()));
                pod.namespace.netlink.put(&Item::Route(Route { device, via, ..Route::new(family.everything(), 0) }))?;
            }
        }
        Ok(())
    }
}

impl Inside {
    fn read(&mut self) -> Result<()> {
        let all = self.namespace.netlink.addresses(None)?;
        self.addresses = all.into_iter().filter(|(index, _)| *index == self.link.index).map(|(_, it)| it).collect();
        self.read_defaults()
    }

    fn read_defaults(&mut self) -> Result<()> {
        let is_default = |route: &Route| route.to.prefix_len() == 0 && route.table == MAIN_TABLE;
        let found = self.namespace.netlink.routes(|found| is_default(&found.route))?;
        self.defaults = found.into_iter().map(|found| found.route).collect();
        Ok(())
    }

    fn gateway(&self, family: Family, mac: Mac) -> Neighbour {
        Neighbour { device: self.link.index, address: family.gateway(), mac }
    }

    fn add_address(&mut self, ifname: &str, address: IpAddr, primary: bool) -> Result<()> {
        match self.namespace.netlink.add_address(self.link.index, address, primary) {
            // Some runtimes start a namespace with IPv6 off.
            Err(error) if error.errno == Errno::EACCES && address.is_ipv6() => {
                self.namespace
                    .enter(|| sysctl::write(&sysctl::of_device(Family::V6, ifname, "disable_ipv6"), "0"))??;
                Ok(self.namespace.netlink.add_address(self.link.index, address, primary)?)
            }
            result => Ok(result?),
        }
    }
}

/// A MAC given at creation is one that udev leaves alone. One queue spares the kernel one per CPU.
fn end<T>(link: LinkMessageBuilder<T>, mac: Mac, mtu: u32) -> LinkMessageBuilder<T> {
    link.address(mac.0.into())
        .mtu(mtu)
        .append_extra_attribute(LinkAttribute::NumTxQueues(1))
        .append_extra_attribute(LinkAttribute::NumRxQueues(1))
}
