//! Devices and their tc filters.

use berth_proto::net::{Family, Mac};
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkExtentMask, LinkMessage},
    tc::{TcAttribute, TcMessage},
};
use nix::errno::Errno;
use rtnetlink::{LinkMessageBuilder, LinkUnspec, packet_core::NLM_F_CREATE};

use super::connection::Netlink;
use crate::socket::{Message, Result, attribute, attributes, found, text, word};

/// One of a device's sysctls, and its place in the list of them that the kernel sends with the link.
#[derive(Clone, Copy)]
pub(super) struct Setting {
    pub family: Family,
    pub name: &'static str,
    place: usize,
}

impl Setting {
    pub const FORWARDING: Self = Self { family: Family::V4, name: "forwarding", place: 0 };
    pub const RP_FILTER: Self = Self { family: Family::V4, name: "rp_filter", place: 7 };
    pub const ARP_IGNORE: Self = Self { family: Family::V4, name: "arp_ignore", place: 18 };
    pub const ARP_EVICT_NOCARRIER: Self = Self { family: Family::V4, name: "arp_evict_nocarrier", place: 32 };
    pub const ACCEPT_RA: Self = Self { family: Family::V6, name: "accept_ra", place: 3 };
    pub const DISABLE_IPV6: Self = Self { family: Family::V6, name: "disable_ipv6", place: 26 };
    pub const NDISC_EVICT_NOCARRIER: Self = Self { family: Family::V6, name: "ndisc_evict_nocarrier", place: 56 };
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    /// `veth`, `vxlan` and so on; empty for hardware.
    pub kind: String,
    /// The kind's own attributes, unparsed.
    pub(super) settings: Vec<u8>,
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
    /// Its IPv4 and its IPv6 sysctls, unparsed.
    sysctls: [Vec<u8>; 2],
    /// A veth's other end: its index, and the id here of its namespace.
    pub peer: Option<u32>,
    pub peer_namespace: Option<i32>,
}

impl Link {
    /// Picks out a few attributes. A full parse would cost ten times as much, on every notification,
    /// and would lose the link over any attribute of a newer kernel that it misread.
    pub(super) fn read(message: Message) -> Option<Self> {
        let header = message.payload();
        let flags = word(header, 8)?;
        let mut link = Self {
            index: word(header, 4)?,
            ethernet: header[2..4] == libc::ARPHRD_ETHER.to_ne_bytes(),
            up: flags & libc::IFF_UP as u32 != 0,
            running: flags & libc::IFF_RUNNING as u32 != 0,
            has_carrier: flags & libc::IFF_LOWER_UP as u32 != 0,
            has_arp: flags & (libc::IFF_NOARP | libc::IFF_POINTOPOINT) as u32 == 0,
            ..Self::default()
        };
        for (kind, value) in attributes(message.attributes(16)) {
            match kind {
                libc::IFLA_IFNAME => link.name = text(value),
                libc::IFLA_IFALIAS => link.alias = text(value),
                libc::IFLA_QDISC => link.qdisc = text(value),
                libc::IFLA_ADDRESS => link.mac = Mac(value.try_into().unwrap_or_default()),
                libc::IFLA_MTU => link.mtu = word(value, 0)?,
                libc::IFLA_GROUP => link.group = word(value, 0)?,
                libc::IFLA_LINK => link.peer = word(value, 0),
                libc::IFLA_LINK_NETNSID => link.peer_namespace = word(value, 0).map(|id| id as i32),
                libc::IFLA_AF_SPEC => {
                    const INET_CONF: u16 = 1;
                    const INET6_CONF: u16 = 2;
                    link.sysctls = [(libc::AF_INET, INET_CONF), (libc::AF_INET6, INET6_CONF)].map(|(family, list)| {
                        attribute(value, family as u16).and_then(|it| attribute(it, list)).unwrap_or_default().into()
                    });
                }
                libc::IFLA_LINKINFO => {
                    link.kind = attribute(value, libc::IFLA_INFO_KIND).map(text).unwrap_or_default();
                    if link.kind == "vxlan" {
                        link.settings = attribute(value, libc::IFLA_INFO_DATA).unwrap_or_default().into();
                    }
                }
                _ => {}
            }
        }
        Some(link)
    }

    /// None if the kernel lacks the setting, or the device its family.
    pub(super) fn sysctl(&self, setting: Setting) -> Option<u32> {
        word(&self.sysctls[setting.family.pick(0, 1)], setting.place * 4)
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
    (qdisc.header.parent, qdisc.header.handle) = (0xffff_fff1_u32.into(), handle.into());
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
        request.header.parent = if ingress { 0xffff_fff2_u32 } else { 0xffff_fff3 }.into();
        self.dump(Rtm::GetTrafficFilter(request), |message| {
            let header = message.payload();
            Some(Filter { priority: (word(header, 16)? >> 16) as u16, has_handle: word(header, 8)? != 0 })
        })
    }
}
