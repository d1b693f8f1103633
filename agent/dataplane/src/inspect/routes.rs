//! Asks the kernel which way it would send a packet, and under which address.

use std::net::IpAddr;

use berth_policy::explain::facts::{Hop, Matched, Way};
use berth_proto::{
    kernel::{PROBE_DEVICE, Route},
    net::{Family, number},
};
use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Rtm,
    address::{AddressHeaderFlags as Flags, AddressScope},
    route::{
        RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteLwEnCapType, RouteMessage, RouteProtocol,
        RouteScope, RouteType, RouteVia,
    },
};
use nix::errno::Errno;
use rtnetlink::packet_core::Emitable;

use crate::{
    netlink::Netlink,
    socket::{Message, Result, typed_with},
};

/// How the kernel says that it would not send a packet.
const REFUSALS: [Errno; 5] = [Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::EINVAL, Errno::EACCES, Errno::EXDEV];

/// One of the node's own addresses.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub device: u32,
    pub net: IpNet,
    /// Global, and neither secondary nor deprecated.
    is_preferred: bool,
}

/// The kernel's answer to a route lookup.
struct Answer {
    kind: RouteType,
    device: Option<u32>,
    via: Option<IpAddr>,
    source: Option<IpAddr>,
    route: Matched,
}

pub struct Routes {
    host: Netlink,
}

fn matched(route: &Route, protocol: u8) -> Matched {
    Matched { to: route.to, table: route.table, metric: route.metric, ours: route.has_berths_shape(protocol) }
}

impl Routes {
    pub fn open() -> Result<Self> {
        Ok(Self { host: Netlink::open()? })
    }

    /// Where a packet to `to` would go. Without `from` the node sends it. With `from` it has that source and arrives on
    /// that device.
    pub fn way(&mut self, to: IpAddr, from: Option<(IpAddr, Option<u32>)>) -> Result<Way> {
        // An address that only probes use is as free as the rest of its block.
        let probes = self.host.link(PROBE_DEVICE)?.map(|link| link.index);
        let is_real = |device: Option<u32>| probes.is_none() || device != probes;
        match self.look_up(to, from, RouteFlags::empty())?.filter(|answer| is_real(answer.device)) {
            Some(Answer { kind: RouteType::Local | RouteType::Broadcast | RouteType::Anycast, .. }) => Ok(Way::Here),
            Some(Answer { kind: RouteType::Unicast, device: Some(index), via, .. }) => {
                let device = self.host.link_at(index)?.map(|link| link.name).unwrap_or_default();
                let route = self.look_up(to, from, RouteFlags::FibMatch)?.map(|answer| answer.route);
                Ok(Way::Out(Hop { device, index, via, route }))
            }
            // The kernel does not say which route refused. Only the few that cover the address are kept in memory.
            _ => {
                let covers = |route: &Route| route.to.contains(&to) && is_real(route.device) && !route.is_exported();
                let covering = self.host.routes(|found| covers(&found.route))?;
                let best = covering.iter().min_by_key(|it| (u8::MAX - it.route.to.prefix_len(), it.route.metric));
                Ok(Way::Refused(
                    best.filter(|found| found.hops.is_empty()).map(|found| matched(&found.route, found.protocol)),
                ))
            }
        }
    }

    fn look_up(
        &mut self,
        to: IpAddr,
        from: Option<(IpAddr, Option<u32>)>,
        flags: RouteFlags,
    ) -> Result<Option<Answer>> {
        let family = Family::of(to);
        let length = family.pick(32, 128);
        let mut request = RouteMessage::default();
        let RouteMessage { header, attributes, .. } = &mut request;
        *header = RouteHeader {
            address_family: family.pick(AddressFamily::Inet, AddressFamily::Inet6),
            destination_prefix_length: length,
            source_prefix_length: from.map_or(0, |_| length),
            flags,
            table: 0,
            protocol: RouteProtocol::Unspec,
            scope: RouteScope::Universe,
            kind: RouteType::Unspec,
            tos: 0,
        };
        attributes.push(RouteAttribute::Destination(to.into()));
        if let Some((source, device)) = from {
            attributes.push(RouteAttribute::Source(source.into()));
            attributes.extend(device.map(RouteAttribute::Iif));
        }
        match self.host.get(Rtm::GetRoute(request), |message| read_answer(message, family)) {
            Err(error) if REFUSALS.contains(&error.errno) => Ok(None),
            answer => answer,
        }
    }

    pub fn addresses(&mut self, family: Family) -> Result<Vec<Address>> {
        let passed_over = family.pick(Flags::Secondary, Flags::Deprecated | Flags::Tentative);
        let addresses = self.host.dump_addresses(family, 0, None)?.into_iter().filter_map(|(header, address)| {
            Some(Address {
                device: header.index,
                net: IpNet::new(address, header.prefix_len).ok()?,
                is_preferred: header.scope == AddressScope::Universe && !header.flags.intersects(passed_over),
            })
        });
        Ok(addresses.collect())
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
            let is_pinned = self.look_up(to, None, RouteFlags::FibMatch)?.is_some_and(|it| it.source.is_some());
            let usual =
                self.look_up(to, None, RouteFlags::empty())?.filter(|it| !is_pinned && it.device == Some(hop.index));
            let nearest = own.iter().map(IpNet::addr).min_by_key(|it| number(*it) ^ number(to));
            usual.and_then(|it| it.source).or(nearest)
        };
        Ok(chosen.or(all.first().map(|address| address.net.addr())))
    }
}

fn read_answer(message: Message, family: Family) -> Option<Answer> {
    const RTA_VIA: u16 = 18;
    const RTA_NH_ID: u16 = 30;
    use libc::{RTA_DST, RTA_GATEWAY, RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_TABLE};
    const USED: [u16; 8] = [RTA_DST, RTA_TABLE, RTA_PRIORITY, RTA_OIF, RTA_NH_ID, RTA_GATEWAY, RTA_VIA, RTA_PREFSRC];
    let ip = |address| match address {
        RouteAddress::Inet(address) => Some(IpAddr::V4(address)),
        RouteAddress::Inet6(address) => Some(IpAddr::V6(address)),
        _ => None,
    };
    let header = RouteHeader::parse(message.payload()).ok()?;
    let mut route = Route { table: header.table.into(), ..Route::new(family.everything(), 0) };
    let (mut via, mut source) = (None, None);
    let context = (header.address_family, header.kind, RouteLwEnCapType::None);
    for attribute in typed_with(message.attributes(header.buffer_len()), &USED, context) {
        match attribute {
            RouteAttribute::Destination(to) => route.to = IpNet::new(ip(to)?, header.destination_prefix_length).ok()?,
            RouteAttribute::Table(table) => route.table = table,
            RouteAttribute::Priority(metric) => route.metric = metric,
            RouteAttribute::Oif(device) => route.device = Some(device),
            RouteAttribute::NhId(group) => route.group = Some(group),
            RouteAttribute::Gateway(gateway) => via = ip(gateway),
            RouteAttribute::Via(RouteVia::Inet(gateway)) => via = Some(gateway.into()),
            RouteAttribute::Via(RouteVia::Inet6(gateway)) => via = Some(gateway.into()),
            RouteAttribute::PrefSource(address) => source = ip(address),
            _ => {}
        }
    }
    Some(Answer {
        kind: header.kind,
        device: route.device,
        via,
        source,
        route: matched(&route, header.protocol.into()),
    })
}
