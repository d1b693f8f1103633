//! Routes.

use std::net::IpAddr;

use berth_proto::{kernel::Route, net::Family};
use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType, RouteVia},
};
use nix::errno::Errno;
use rtnetlink::packet_core::NLM_F_APPEND;

use super::connection::{Netlink, address_family, parse};
use crate::socket::{Message, Result};

/// A route as the kernel has it.
#[derive(Clone, Debug)]
pub struct FoundRoute {
    pub route: Route,
    pub protocol: u8,
    /// Whether it has the protocol of the connection that read it.
    pub ours: bool,
    /// Every next hop's device and gateway.
    pub hops: Vec<(u32, Option<IpAddr>)>,
    pub(super) kind: RouteType,
}

fn address(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
        _ => None,
    }
}

fn gateway(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(via) => address(via),
        RouteAttribute::Via(RouteVia::Inet6(via)) => Some((*via).into()),
        _ => None,
    })
}

impl FoundRoute {
    pub(super) fn read(message: Message, own_protocol: u8) -> Option<Self> {
        let (Rtm::NewRoute(message) | Rtm::DelRoute(message)) = parse(message)? else { return None };
        let header = &message.header;
        let family = Family::BOTH.into_iter().find(|family| address_family(*family) == header.address_family)?;
        let via = gateway(&message.attributes);
        let mut route = Route { table: header.table.into(), via, ..Route::new(family.everything(), 0) };
        let mut hops = Vec::new();
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(to) => {
                    route.to = IpNet::new(address(to)?, header.destination_prefix_length).ok()?;
                }
                RouteAttribute::Table(table) => route.table = *table,
                RouteAttribute::Priority(metric) => route.metric = *metric,
                RouteAttribute::PrefSource(source) => route.source = address(source),
                RouteAttribute::NhId(group) => route.group = Some(*group),
                // IPv6 names the loopback in routes that forward nothing.
                RouteAttribute::Oif(device) if header.kind == RouteType::Unicast => route.device = Some(*device),
                RouteAttribute::MultiPath(all) => {
                    hops.extend(all.iter().map(|hop| (hop.interface_index, gateway(&hop.attributes))));
                }
                _ => {}
            }
        }
        hops.extend(route.device.map(|device| (device, via)));
        let protocol = header.protocol.into();
        Some(Self { route, protocol, ours: protocol == own_protocol, hops, kind: header.kind })
    }

    pub fn devices(&self) -> impl Iterator<Item = u32> {
        self.hops.iter().map(|(device, _)| *device)
    }
}

pub(super) fn message(route: &Route, protocol: u8) -> RouteMessage {
    let mut message = query(route.to.addr());
    let RouteMessage { header, attributes, .. } = &mut message;
    header.destination_prefix_length = route.to.prefix_len();
    header.protocol = RouteProtocol::from(protocol);
    header.kind = if route.device.or(route.group).is_some() { RouteType::Unicast } else { RouteType::Unreachable };
    attributes.extend([RouteAttribute::Table(route.table), RouteAttribute::Priority(route.metric)]);
    attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    if let Some(group) = route.group {
        attributes.push(RouteAttribute::NhId(group));
        return message;
    }
    match (route.device, route.via) {
        // The gateway needs no route of its own, which lets it be an address that nobody holds.
        (_, Some(IpAddr::V4(_))) => header.flags = RouteFlags::Onlink,
        (Some(_), None) => header.scope = RouteScope::Link,
        _ => {}
    }
    attributes.extend(route.device.map(RouteAttribute::Oif));
    attributes.extend(route.via.map(|via| RouteAttribute::Gateway(via.into())));
    message
}

fn query(to: IpAddr) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = address_family(Family::of(to));
    message.header.destination_prefix_length = IpNet::from(to).prefix_len();
    message.header.table = 0;
    message.header.protocol = RouteProtocol::Unspec;
    message.header.kind = RouteType::Unspec;
    message.attributes.push(RouteAttribute::Destination(to.into()));
    message
}

impl Netlink {
    /// Adds a route behind any others to the same destination. Its gateway must have a route already.
    pub(super) fn append_route(&mut self, route: &Route) -> Result<()> {
        let mut message = message(route, self.protocol);
        message.header.flags = RouteFlags::empty();
        self.create(Rtm::NewRoute(message), NLM_F_APPEND)
    }

    /// The route that the kernel would use for `to`. None if it would refuse the packet.
    pub fn route_to(&mut self, to: IpAddr) -> Result<Option<FoundRoute>> {
        let (mut query, protocol) = (query(to), self.protocol);
        query.header.flags = RouteFlags::FibMatch;
        match self.get(Rtm::GetRoute(query), |message| FoundRoute::read(message, protocol)) {
            Err(error)
                if [Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::EINVAL, Errno::EACCES].contains(&error.errno) =>
            {
                Ok(None)
            }
            result => result,
        }
    }

    /// The routes of every table that `keep` accepts, but for the kernel's local and multicast ones.
    pub fn routes(&mut self, keep: impl FnMut(&FoundRoute) -> bool) -> Result<Vec<FoundRoute>> {
        self.list_routes(RouteProtocol::Unspec, None, keep)
    }

    /// berth's routes that `keep` accepts. The kernel picks them out, so other programs' routes cost little.
    pub fn own_routes(&mut self, keep: impl Fn(&Route) -> bool) -> Result<Vec<Route>> {
        let found = self.list_routes(self.protocol.into(), None, |found| found.ours && keep(&found.route))?;
        Ok(found.into_iter().map(|found| found.route).collect())
    }

    /// berth's routes through one device.
    pub(super) fn routes_through(&mut self, device: u32) -> Result<Vec<FoundRoute>> {
        self.list_routes(self.protocol.into(), Some(RouteAttribute::Oif(device)), |found| found.ours)
    }

    /// Whether berth has this route. The kernel reads only the route's own table.
    pub(super) fn has_route(&mut self, route: &Route) -> Result<bool> {
        let table = Some(RouteAttribute::Table(route.table));
        Ok(!self.list_routes(self.protocol.into(), table, |found| found.ours && found.route == *route)?.is_empty())
    }

    fn list_routes(
        &mut self,
        protocol: RouteProtocol,
        filter: Option<RouteAttribute>,
        mut keep: impl FnMut(&FoundRoute) -> bool,
    ) -> Result<Vec<FoundRoute>> {
        let (mut request, own_protocol) = (RouteMessage::default(), self.protocol);
        request.attributes.extend(filter);
        (request.header.table, request.header.protocol, request.header.kind) = (0, protocol, RouteType::Unspec);
        self.dump(Rtm::GetRoute(request), |message| {
            let found = FoundRoute::read(message, own_protocol)?;
            (found.route.table != u32::from(libc::RT_TABLE_LOCAL) && keep(&found)).then_some(found)
        })
    }
}
