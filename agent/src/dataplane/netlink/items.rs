//! Reads, adds and removes [`Item`]s.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Rtm,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState},
    route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteProtocol, RouteScope, RouteType, RouteVia},
    rule::{RuleAction, RuleAttribute, RuleMessage},
};
use nix::errno::Errno;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};

use super::{Netlink, PROTOCOL, address_family, parse};
use crate::{
    dataplane::socket::{Message, Result, attribute, found, word},
    model::{
        kernel::{BERTH_ID, Item, Neighbour, Route},
        net::{Family, Mac, from_bytes},
    },
};

/// Just ahead of the main table.
const RULE_PRIORITY: u32 = 32700;

/// A route as the kernel has it.
#[derive(Clone, Debug)]
pub struct FoundRoute {
    pub route: Route,
    pub ours: bool,
    /// Every next hop's device.
    pub devices: Vec<u32>,
    pub(super) kind: RouteType,
}

impl FoundRoute {
    pub(super) fn read(message: Message) -> Option<Self> {
        let (Rtm::NewRoute(message) | Rtm::DelRoute(message)) = parse(message)? else { return None };
        let header = &message.header;
        let family = Family::BOTH.into_iter().find(|family| address_family(*family) == header.address_family)?;
        let address = |address: &RouteAddress| match address {
            RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
            RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
            _ => None,
        };
        let mut route = Route { table: header.table.into(), ..Route::new(family.everything(), 0) };
        let mut devices = Vec::new();
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(to) => {
                    route.to = IpNet::new(address(to)?, header.destination_prefix_length).ok()?;
                }
                RouteAttribute::Table(table) => route.table = *table,
                RouteAttribute::Priority(metric) => route.metric = *metric,
                RouteAttribute::Gateway(via) => route.via = address(via),
                RouteAttribute::Via(RouteVia::Inet6(via)) => route.via = Some((*via).into()),
                RouteAttribute::PrefSource(source) => route.source = address(source),
                // IPv6 names the loopback in routes that forward nothing.
                RouteAttribute::Oif(device) if header.kind == RouteType::Unicast => route.device = Some(*device),
                RouteAttribute::MultiPath(hops) => devices.extend(hops.iter().map(|hop| hop.interface_index)),
                _ => {}
            }
        }
        devices.extend(route.device);
        Some(Self { route, ours: u8::from(header.protocol) == PROTOCOL, devices, kind: header.kind })
    }
}

/// A neighbour or forwarding entry, and whether it is permanent.
pub(super) fn read_neighbour(message: Message) -> Option<(Item, bool)> {
    let header = message.payload();
    let value = |kind| attribute(message.attributes(12), kind);
    let neighbour = Neighbour {
        device: word(header, 4)?,
        address: from_bytes(value(libc::NDA_DST)?)?,
        mac: Mac(value(libc::NDA_LLADDR).and_then(|mac| mac.try_into().ok()).unwrap_or_default()),
    };
    let permanent = u16::from_ne_bytes(*header.get(8..)?.first_chunk()?) & libc::NUD_PERMANENT != 0;
    let is_remote = i32::from(header[0]) == libc::AF_BRIDGE;
    Some((if is_remote { Item::Remote(neighbour) } else { Item::Neighbour(neighbour) }, permanent))
}

/// One of berth's rules.
pub(super) fn read_rule(message: Message) -> Option<Item> {
    let (Rtm::NewRule(rule) | Rtm::DelRule(rule)) = parse(message)? else { return None };
    let source = rule.attributes.iter().find_map(|attribute| match attribute {
        RuleAttribute::Source(source) => IpNet::new(*source, rule.header.src_len).ok(),
        _ => None,
    });
    source.filter(|_| rule.attributes.contains(&RuleAttribute::Table(BERTH_ID))).map(Item::Rule)
}

fn route_message(route: &Route) -> RouteMessage {
    let mut message = route_query(route.to.addr());
    let header = &mut message.header;
    header.destination_prefix_length = route.to.prefix_len();
    header.protocol = RouteProtocol::from(PROTOCOL);
    header.kind = if route.device.is_some() { RouteType::Unicast } else { RouteType::Unreachable };
    match (route.device, route.via) {
        // The gateway needs no route of its own, which lets it be an address that nobody holds.
        (_, Some(IpAddr::V4(_))) => header.flags = RouteFlags::Onlink,
        (Some(_), None) => header.scope = RouteScope::Link,
        _ => {}
    }
    message.attributes.extend([RouteAttribute::Table(route.table), RouteAttribute::Priority(route.metric)]);
    message.attributes.extend(route.device.map(RouteAttribute::Oif));
    message.attributes.extend(route.via.map(|via| RouteAttribute::Gateway(via.into())));
    message.attributes.extend(route.source.map(|source| RouteAttribute::PrefSource(source.into())));
    message
}

fn route_query(to: IpAddr) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = address_family(Family::of(to));
    message.header.destination_prefix_length = IpNet::from(to).prefix_len();
    message.header.table = 0;
    message.header.protocol = RouteProtocol::Unspec;
    message.header.kind = RouteType::Unspec;
    message.attributes.push(RouteAttribute::Destination(to.into()));
    message
}

fn neighbour_query(device: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = address_family(Family::of(address));
    message.header.ifindex = device;
    message.header.state = NeighbourState::None;
    message.attributes.push(NeighbourAttribute::Destination(match address {
        IpAddr::V4(address) => NeighbourAddress::Inet(address),
        IpAddr::V6(address) => NeighbourAddress::Inet6(address),
    }));
    message
}

fn neighbour_message(neighbour: &Neighbour, remote: bool) -> NeighbourMessage {
    let mut message = neighbour_query(neighbour.device, neighbour.address);
    message.header.state = NeighbourState::Permanent;
    message.attributes.push(NeighbourAttribute::LinkLayerAddress(neighbour.mac.0.into()));
    if remote {
        message.header.family = AddressFamily::Bridge;
        message.header.flags = NeighbourFlags::Own;
    }
    message
}

/// The protocol tells berth's entries from an operator's.
fn proxy_message(device: u32, address: IpAddr) -> NeighbourMessage {
    let mut message = neighbour_query(device, address);
    message.header.flags = NeighbourFlags::Proxy;
    message.attributes.push(NeighbourAttribute::Protocol(RouteProtocol::from(PROTOCOL)));
    message
}

fn read_proxy(message: Message) -> Option<Item> {
    const NDA_PROTOCOL: u16 = 12;
    attribute(message.attributes(12), NDA_PROTOCOL).filter(|protocol| *protocol == [PROTOCOL])?;
    let (Item::Neighbour(entry), _) = read_neighbour(message)? else { return None };
    Some(Item::Proxy(entry.device, entry.address))
}

fn rule_message(block: &IpNet) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = address_family(Family::of(block.addr()));
    message.header.src_len = block.prefix_len();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![
        RuleAttribute::Source(block.addr()),
        RuleAttribute::Table(BERTH_ID),
        RuleAttribute::Priority(RULE_PRIORITY),
        RuleAttribute::Protocol(PROTOCOL.into()),
    ];
    message
}

impl Netlink {
    /// Adds the item, or replaces the one in its slot.
    pub fn put(&mut self, item: &Item) -> Result<()> {
        let message = match item {
            Item::Route(route) => Rtm::NewRoute(route_message(route)),
            Item::Neighbour(neighbour) => Rtm::NewNeighbour(neighbour_message(neighbour, false)),
            Item::Remote(remote) => Rtm::NewNeighbour(neighbour_message(remote, true)),
            Item::Proxy(device, address) => Rtm::NewNeighbour(proxy_message(*device, *address)),
            Item::Rule(block) => {
                return match self.change(Rtm::NewRule(rule_message(block)), NLM_F_CREATE | NLM_F_EXCL) {
                    Err(error) if error.errno == Errno::EEXIST => Ok(()),
                    result => result,
                };
            }
        };
        self.change(message, NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Succeeds if the item is not there.
    pub fn remove(&mut self, item: &Item) -> Result<()> {
        let message = match item {
            Item::Route(route) => Rtm::DelRoute(route_message(route)),
            Item::Neighbour(neighbour) => Rtm::DelNeighbour(neighbour_message(neighbour, false)),
            Item::Remote(remote) => Rtm::DelNeighbour(neighbour_message(remote, true)),
            Item::Proxy(device, address) => Rtm::DelNeighbour(proxy_message(*device, *address)),
            Item::Rule(block) => Rtm::DelRule(rule_message(block)),
        };
        found(self.change(message, 0)).map(drop)
    }

    /// The route that the kernel would use for `to`. None if it would refuse the packet.
    pub fn route_to(&mut self, to: IpAddr) -> Result<Option<FoundRoute>> {
        let mut query = route_query(to);
        query.header.flags = RouteFlags::FibMatch;
        match self.get(Rtm::GetRoute(query), FoundRoute::read) {
            Err(error)
                if [Errno::ENETUNREACH, Errno::EHOSTUNREACH, Errno::EINVAL, Errno::EACCES].contains(&error.errno) =>
            {
                Ok(None)
            }
            result => result,
        }
    }

    /// The routes of every table that `keep` accepts, but for the kernel's local and multicast ones.
    pub fn routes(&mut self, keep: impl Fn(&FoundRoute) -> bool) -> Result<Vec<FoundRoute>> {
        let mut request = RouteMessage::default();
        (request.header.table, request.header.protocol, request.header.kind) =
            (0, RouteProtocol::Unspec, RouteType::Unspec);
        self.dump(Rtm::GetRoute(request), |message| {
            let in_local_table = *message.payload().get(4)? == libc::RT_TABLE_LOCAL;
            (!in_local_table).then(|| FoundRoute::read(message))?.filter(&keep)
        })
    }

    pub(super) fn has_neighbour(&mut self, wanted: &Neighbour) -> Result<bool> {
        let query = Rtm::GetNeighbour(neighbour_query(wanted.device, wanted.address));
        Ok(found(self.get(query, read_neighbour))?.flatten() == Some((Item::Neighbour(*wanted), true)))
    }

    /// berth's rules and proxy entries, and the tunnel's permanent neighbour and forwarding entries.
    pub fn rules_and_entries(&mut self, tunnel: Option<u32>) -> Result<Vec<Item>> {
        let mut request = RuleMessage::default();
        request.header.action = RuleAction::Unspec;
        let mut items = self.dump(Rtm::GetRule(request), read_rule)?;
        let mut request = NeighbourMessage::default();
        (request.header.state, request.header.flags) = (NeighbourState::None, NeighbourFlags::Proxy);
        items.extend(self.dump(Rtm::GetNeighbour(request), read_proxy)?);
        let Some(device) = tunnel else { return Ok(items) };
        for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
            let mut request = NeighbourMessage::default();
            (request.header.family, request.header.state) = (family, NeighbourState::None);
            match family {
                AddressFamily::Bridge => request.header.ifindex = device,
                _ => request.attributes.push(NeighbourAttribute::IfIndex(device)),
            }
            let permanent = |message: Message| read_neighbour(message).and_then(|(item, keep)| keep.then_some(item));
            items.extend(self.dump(Rtm::GetNeighbour(request), permanent)?);
        }
        Ok(items)
    }
}
