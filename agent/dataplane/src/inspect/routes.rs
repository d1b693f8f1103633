//! Asks the kernel which way it would send a packet, and under which address.

use std::net::IpAddr;

use berth_policy::explain::facts::{Hop, Matched, Way};
use berth_proto::{
    kernel::Route,
    net::{Family, from_bytes, number, octets},
};
use ipnet::IpNet;
use nix::errno::Errno;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use crate::{
    netfilter::nest,
    netlink::Netlink,
    socket::{Message, Result, Socket, attribute, word},
};

const ROUTE_HEADER: usize = 12;
const ADDRESS_HEADER: usize = 8;
const REFUSALS: [Errno; 5] = [Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::EINVAL, Errno::EACCES, Errno::EXDEV];

/// One of the node's own addresses.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub device: u32,
    pub net: IpNet,
    /// Global, and neither secondary nor deprecated.
    is_preferred: bool,
}

struct Answer {
    kind: u8,
    device: Option<u32>,
    via: Option<IpAddr>,
    source: Option<IpAddr>,
    route: Matched,
}

pub struct Routes {
    socket: Socket,
    host: Netlink,
}

fn family_number(family: Family) -> u8 {
    family.pick(libc::AF_INET, libc::AF_INET6) as u8
}

fn matched(route: &Route, protocol: u8) -> Matched {
    Matched { to: route.to, table: route.table, metric: route.metric, ours: route.has_berths_shape(protocol) }
}

impl Routes {
    pub fn open() -> Result<Self> {
        Ok(Self { socket: Socket::open(NETLINK_ROUTE)?, host: Netlink::open()? })
    }

    /// The way of a packet that the node sends, or with `from`, that has this source and arrives on this device.
    pub fn way(&mut self, to: IpAddr, from: Option<(IpAddr, Option<u32>)>) -> Result<Way> {
        match self.ask(to, from, 0)? {
            Some(Answer { kind: libc::RTN_LOCAL | libc::RTN_BROADCAST | libc::RTN_ANYCAST, .. }) => Ok(Way::Here),
            Some(Answer { kind: libc::RTN_UNICAST, device: Some(index), via, .. }) => {
                let device = self.host.link_at(index)?.map(|link| link.name).unwrap_or_default();
                let route = self.ask(to, from, libc::RTM_F_FIB_MATCH)?.map(|answer| answer.route);
                Ok(Way::Out(Hop { device, index, via, route }))
            }
            // The kernel does not say which route refused.
            _ => {
                let covering = self.host.routes(|found| found.route.to.contains(&to))?;
                let best = covering.iter().min_by_key(|it| (u8::MAX - it.route.to.prefix_len(), it.route.metric));
                Ok(Way::Refused(
                    best.filter(|found| found.hops.is_empty()).map(|found| matched(&found.route, found.protocol)),
                ))
            }
        }
    }

    fn ask(&mut self, to: IpAddr, from: Option<(IpAddr, Option<u32>)>, flags: u32) -> Result<Option<Answer>> {
        let family = Family::of(to);
        let length = family.pick(32, 128);
        let mut body = vec![family_number(family), length, from.map_or(0, |_| length), 0, 0, 0, 0, 0];
        body.extend(flags.to_ne_bytes());
        body.extend(nest(&[(libc::RTA_DST, &octets(to))]));
        if let Some((source, device)) = from {
            body.extend(nest(&[(libc::RTA_SRC, &octets(source))]));
            body.extend(device.iter().flat_map(|index| nest(&[(libc::RTA_IIF, &index.to_ne_bytes())])));
        }
        match self.socket.request(libc::RTM_GETROUTE, 0, &body, |message| read_answer(message, family)) {
            Err(error) if REFUSALS.contains(&error.errno) => Ok(None),
            answer => answer,
        }
    }

    pub fn addresses(&mut self, family: Family) -> Result<Vec<Address>> {
        let mut request = [0; ADDRESS_HEADER];
        request[0] = family_number(family);
        self.socket.dump(libc::RTM_GETADDR, &request, |message| {
            let &[_, length, flags, scope] = message.payload().first_chunk()?;
            let value = |kind| attribute(message.attributes(ADDRESS_HEADER), kind);
            let address =
                from_bytes(value(libc::IFA_LOCAL).or(value(libc::IFA_ADDRESS))?).filter(|it| family.has(*it))?;
            let passed_over = family.pick(libc::IFA_F_SECONDARY, libc::IFA_F_DEPRECATED | libc::IFA_F_TENTATIVE);
            Some(Address {
                device: word(message.payload(), 4)?,
                net: IpNet::new(address, length).ok()?,
                is_preferred: scope == libc::RT_SCOPE_UNIVERSE && u32::from(flags) & passed_over == 0,
            })
        })
    }

    /// The address that masquerading picks. It goes by the device, and ignores a route's `src`.
    pub fn masquerade_address(&mut self, hop: &Hop, to: IpAddr) -> Result<Option<IpAddr>> {
        let mut all = self.addresses(Family::of(to))?;
        all.retain(|address| address.is_preferred);
        let own: Vec<IpNet> = all.iter().filter(|it| it.device == hop.index).map(|it| it.net).collect();
        let chosen = if to.is_ipv4() {
            own.iter().find(|net| net.contains(&hop.via.unwrap_or(to))).or(own.first()).map(IpNet::addr)
        } else {
            // The node's own packets show the kernel's choice, unless the route overrides it.
            let is_pinned = self.ask(to, None, libc::RTM_F_FIB_MATCH)?.is_some_and(|it| it.source.is_some());
            let usual = self.ask(to, None, 0)?.filter(|it| !is_pinned && it.device == Some(hop.index));
            let nearest = own.iter().map(IpNet::addr).min_by_key(|it| number(*it) ^ number(to));
            usual.and_then(|it| it.source).or(nearest)
        };
        Ok(chosen.or(all.first().map(|address| address.net.addr())))
    }
}

fn read_answer(message: Message, family: Family) -> Option<Answer> {
    const VIA: u16 = 18;
    let &[_, length, _, _, table, protocol, _, kind] = message.payload().first_chunk()?;
    let value = |kind| attribute(message.attributes(ROUTE_HEADER), kind);
    let (address, int) = (|kind| from_bytes(value(kind)?), |kind| word(value(kind)?, 0));
    const NEXT_HOP: u16 = 30;
    let to = IpNet::new(address(libc::RTA_DST).unwrap_or(family.address(0)), length).ok()?;
    let route = Route {
        table: int(libc::RTA_TABLE).unwrap_or(table.into()),
        device: int(libc::RTA_OIF),
        group: int(NEXT_HOP),
        ..Route::new(to, int(libc::RTA_PRIORITY).unwrap_or(0))
    };
    let route = matched(&route, protocol);
    let via = address(libc::RTA_GATEWAY).or_else(|| from_bytes(value(VIA)?.get(2..)?));
    Some(Answer { kind, device: int(libc::RTA_OIF), via, source: address(libc::RTA_PREFSRC), route })
}
