//! Devices and their tc filters.

use berth_proto::net::{Family, Mac};
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    link::{
        AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, Inet6DevConf, InetDevConf, InfoVxlan, LinkAttribute,
        LinkExtentMask, LinkFlags, LinkHeader, LinkLayerType, LinkMessage,
    },
    tc::{TcAttribute, TcHandle, TcHeader, TcMessage},
};
use nix::errno::Errno;
use rtnetlink::{
    LinkMessageBuilder, LinkUnspec,
    packet_core::{Emitable, NLM_F_CREATE, Parseable, ParseableParametrized},
};

use super::connection::Netlink;
use crate::socket::{Message, Result, attribute, buffers, found, text, typed};

/// One of a device's sysctls, which the kernel sends with the link.
#[derive(Clone, Copy)]
pub struct Setting {
    pub family: Family,
    pub name: &'static str,
    read: fn(&Link) -> Option<i32>,
}

/// The crate names each field as its sysctl.
macro_rules! setting {
    ($family:ident, $sysctls:ident.$name:ident) => {
        Self { family: Family::$family, name: stringify!($name), read: |link| Some(link.$sysctls.as_ref()?.$name) }
    };
}

impl Setting {
    pub const FORWARDING: Self = setting!(V4, ipv4.forwarding);
    pub const RP_FILTER: Self = setting!(V4, ipv4.rp_filter);
    pub const ARP_IGNORE: Self = setting!(V4, ipv4.arp_ignore);
    pub const ARP_EVICT_NOCARRIER: Self = setting!(V4, ipv4.arp_evict_nocarrier);
    pub const ACCEPT_RA: Self = setting!(V6, ipv6.accept_ra);
    pub const DISABLE_IPV6: Self = setting!(V6, ipv6.disable_ipv6);
    pub const NDISC_EVICT_NOCARRIER: Self = setting!(V6, ipv6.ndisc_evict_nocarrier);
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    /// `veth`, `vxlan` and so on; empty for hardware.
    pub kind: String,
    /// A VXLAN device's id, port and local address.
    pub(super) vxlan: Vec<InfoVxlan>,
    /// The root qdisc.
    pub qdisc: String,
    pub mac: Mac,
    pub mtu: u32,
    pub group: u32,
    pub ethernet: bool,
    pub up: bool,
    /// Up, with a carrier that the kernel has acted on.
    pub running: bool,
    /// For a veth, whether both ends are up.
    pub has_carrier: bool,
    /// Whether it finds its neighbours by ARP and NDP.
    pub has_arp: bool,
    /// Its sysctls, if it has the family.
    ipv4: Option<InetDevConf>,
    ipv6: Option<Inet6DevConf>,
    /// A veth's other end: its index, and the id here of its namespace.
    pub peer: Option<u32>,
    pub peer_namespace: Option<i32>,
}

impl Link {
    /// Parses only the attributes that berth uses, each alone. Parsing the whole message would cost ten times as much,
    /// on every notification, and would lose the link over any attribute of a newer kernel that the crate misread.
    pub(super) fn read(message: Message) -> Option<Self> {
        const PARSED: [u16; 5] =
            [libc::IFLA_ADDRESS, libc::IFLA_MTU, libc::IFLA_GROUP, libc::IFLA_LINK, libc::IFLA_LINK_NETNSID];
        let header = LinkHeader::parse(message.payload()).ok()?;
        let mut link = Self {
            index: header.index,
            ethernet: header.link_layer_type == LinkLayerType::Ether,
            up: header.flags.contains(LinkFlags::Up),
            running: header.flags.contains(LinkFlags::Running),
            has_carrier: header.flags.contains(LinkFlags::LowerUp),
            has_arp: !header.flags.intersects(LinkFlags::Noarp | LinkFlags::Pointopoint),
            ..Self::default()
        };
        for nla in buffers(message.attributes(header.buffer_len())) {
            match nla.kind() {
                // The crate refuses text that is not UTF-8, which the kernel allows.
                libc::IFLA_IFNAME => link.name = text(nla.value()),
                libc::IFLA_IFALIAS => link.alias = text(nla.value()),
                libc::IFLA_QDISC => link.qdisc = text(nla.value()),
                libc::IFLA_AF_SPEC => link.read_sysctls(nla.value()),
                libc::IFLA_LINKINFO => link.read_kind(nla.value()),
                kind if PARSED.contains(&kind) => {
                    match LinkAttribute::parse_with_param(&nla, header.interface_family) {
                        Ok(LinkAttribute::Address(mac)) => link.mac = Mac(mac.try_into().unwrap_or_default()),
                        Ok(LinkAttribute::Mtu(mtu)) => link.mtu = mtu,
                        Ok(LinkAttribute::Group(group)) => link.group = group,
                        Ok(LinkAttribute::Link(peer)) => link.peer = Some(peer),
                        Ok(LinkAttribute::LinkNetNsId(id)) => link.peer_namespace = Some(id),
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        Some(link)
    }

    fn read_sysctls(&mut self, families: &[u8]) {
        const IFLA_INET_CONF: u16 = 1;
        const IFLA_INET6_CONF: u16 = 2;
        let of = |family: i32| attribute(families, family as u16).unwrap_or_default();
        if let Some(AfSpecInet::DevConf(sysctls)) = typed(of(libc::AF_INET), &[IFLA_INET_CONF]).next() {
            self.ipv4 = Some(sysctls);
        }
        if let Some(AfSpecInet6::DevConf(sysctls)) = typed(of(libc::AF_INET6), &[IFLA_INET6_CONF]).next() {
            self.ipv6 = Some(sysctls);
        }
    }

    fn read_kind(&mut self, info: &[u8]) {
        self.kind = attribute(info, libc::IFLA_INFO_KIND).map(text).unwrap_or_default();
        if self.kind == "vxlan" {
            let settings = buffers(attribute(info, libc::IFLA_INFO_DATA).unwrap_or_default());
            let is_used = |it: &InfoVxlan| {
                matches!(it, InfoVxlan::Id(_) | InfoVxlan::Port(_) | InfoVxlan::Local(_) | InfoVxlan::Local6(_))
            };
            self.vxlan = settings.filter_map(|nla| InfoVxlan::parse(&nla).ok()).filter(is_used).collect();
        }
    }

    /// None if the device lacks the family. A setting that the kernel is too old for reads as 0.
    pub fn sysctl(&self, setting: Setting) -> Option<u32> {
        (setting.read)(self).map(i32::cast_unsigned)
    }
}

/// A tc filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub priority: u16,
    /// False for the entry that stands for a whole priority.
    pub has_handle: bool,
}

/// Stops IPv6 from making a link-local address, and so from DAD and router solicitations.
pub(super) fn no_link_local() -> LinkAttribute {
    LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)])])
}

fn query(link: LinkMessageBuilder<LinkUnspec>) -> Rtm {
    Rtm::GetLink(link.append_extra_attribute(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats])).build())
}

fn clsact(index: u32, handle: u32) -> TcMessage {
    let mut qdisc = TcMessage::with_index(index as i32);
    (qdisc.header.parent, qdisc.header.handle) = (TcHandle::CLSACT, handle.into());
    qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
    qdisc
}

impl Netlink {
    pub fn link(&mut self, name: &str) -> Result<Option<Link>> {
        Ok(found(self.get(query(LinkUnspec::new_with_name(name)), Link::read))?.flatten())
    }

    pub fn link_at(&mut self, index: u32) -> Result<Option<Link>> {
        Ok(found(self.get(query(LinkUnspec::new_with_index(index)), Link::read))?.flatten())
    }

    /// A veth's other end, in whichever namespace that is.
    pub(super) fn peer_of(&mut self, veth: &Link) -> Result<Option<Link>> {
        let (Some(index), Some(namespace)) = (veth.peer, veth.peer_namespace) else { return Ok(None) };
        let peer = LinkUnspec::new_with_index(index).append_extra_attribute(LinkAttribute::IfNetnsId(namespace));
        match found(self.get(query(peer), Link::read)) {
            // The namespace has just gone.
            Err(error) if error.errno == Errno::EINVAL => Ok(None),
            peer => Ok(peer?.flatten()),
        }
    }

    pub fn links(&mut self) -> Result<Vec<Link>> {
        self.dump(query(LinkMessageBuilder::<LinkUnspec>::new()), Link::read)
    }

    /// Succeeds if there is no such link. Takes tens of milliseconds, spent waiting for RCU.
    pub fn delete_link(&mut self, name: &str) -> Result<()> {
        found(self.change(Rtm::DelLink(LinkUnspec::new_with_name(name).build()), 0)).map(drop)
    }

    pub fn set_group(&mut self, index: u32, group: u32) -> Result<()> {
        self.set_link(LinkUnspec::new_with_index(index).link_group(group).build())
    }

    pub(super) fn set_link(&mut self, mut link: LinkMessage) -> Result<()> {
        match self.change(Rtm::SetLink(link.clone()), 0) {
            // The kernel, or a link with a tiny MTU, has no IPv6 to configure.
            Err(error) if error.errno == Errno::EAFNOSUPPORT => {
                link.attributes.retain(|attribute| *attribute != no_link_local());
                self.change(Rtm::SetLink(link), 0)
            }
            result => result,
        }
    }

    pub(super) fn add_clsact(&mut self, index: u32) -> Result<()> {
        self.change(Rtm::NewQueueDiscipline(clsact(index, 0xffff_0000)), NLM_F_CREATE)
    }

    /// Succeeds if the device has no such qdisc.
    pub fn delete_clsact(&mut self, index: u32) -> Result<()> {
        match found(self.change(Rtm::DelQueueDiscipline(clsact(index, 0)), 0)) {
            // The kernel's answer where the qdisc has gone, or has been replaced by one of another kind.
            Err(error) if error.errno == Errno::EINVAL => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The filters of a device's clsact or ingress qdisc. The latter shows its one list for both directions.
    pub fn filters(&mut self, index: u32, ingress: bool) -> Result<Vec<Filter>> {
        let mut request = TcMessage::with_index(index as i32);
        let minor = if ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
        request.header.parent = TcHandle { minor, ..TcHandle::CLSACT };
        self.dump(Rtm::GetTrafficFilter(request), |message| {
            let header = TcHeader::parse(message.payload()).ok()?;
            Some(Filter { priority: (header.info >> 16) as u16, has_handle: header.handle != TcHandle::UNSPEC })
        })
    }
}

#[cfg(test)]
mod tests {
    use rtnetlink::{LinkVxlan, packet_core::DefaultNla};

    use super::*;
    use crate::socket::frame;

    #[test]
    fn an_unknown_or_misread_attribute_costs_only_itself() {
        let raw = |kind, value: &[u8]| LinkAttribute::Other(DefaultNla::new(kind, value.into()));
        let mut sysctls = InetDevConf::default();
        sysctls.rp_filter = 2;
        let mut message = LinkVxlan::new("", 7).port(4789).mtu(1450).up().build();
        message.attributes.insert(0, raw(libc::IFLA_GROUP, &[1; 8]));
        message.attributes.insert(0, raw(libc::IFLA_OPERSTATE, &[1; 8]));
        message.attributes.extend([
            raw(999, b"from a newer kernel"),
            raw(libc::IFLA_IFNAME, b"caf\xe9\0"),
            LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet(vec![AfSpecInet::DevConf(sysctls)])]),
        ]);
        let link = Link::read(Message(&frame(&Rtm::NewLink(message)))).unwrap();
        assert_eq!((&*link.name, &*link.kind, link.mtu, link.group, link.up), ("caf\u{fffd}", "vxlan", 1450, 0, true));
        assert_eq!(link.vxlan, [InfoVxlan::Id(7), InfoVxlan::Port(4789)]);
        assert_eq!([Setting::RP_FILTER, Setting::ACCEPT_RA].map(|it| link.sysctl(it)), [Some(2), None]);
    }
}
