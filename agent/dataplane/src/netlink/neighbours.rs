//! Neighbour, forwarding and proxy entries.

use std::net::IpAddr;

use berth_proto::{
    egress::vni_of,
    kernel::{Item, Neighbour},
    net::{Family, Mac, from_bytes},
};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Rtm,
    neighbour::{
        NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourHeader, NeighbourMessage, NeighbourState,
    },
    neighbour_table::{NeighbourTableAttribute, NeighbourTableMessage, NeighbourTableParameter as Parameter},
    route::RouteProtocol,
};
use nix::errno::Errno;
use rtnetlink::packet_core::{Emitable, NLM_F_CREATE, NLM_F_REPLACE};

use super::connection::{Netlink, address_family};
use crate::socket::{Message, Result, found, typed_with};

const NDA_PROTOCOL: u16 = 12;
const WEEK_MS: u64 = 7 * 24 * 3600 * 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tenure {
    Permanent,
    /// It has a MAC, which ARP or NDP may change.
    Dynamic,
    Unresolved,
}

/// An entry's header, and its attributes of these kinds.
fn parse(message: Message, kinds: &[u16]) -> Option<(NeighbourHeader, impl Iterator<Item = NeighbourAttribute>)> {
    let header = NeighbourHeader::parse(message.payload()).ok()?;
    let attributes = typed_with(message.attributes(header.buffer_len()), kinds, header.family);
    Some((header, attributes))
}

/// A neighbour or forwarding entry.
pub(super) fn read(message: Message) -> Option<(Item, Tenure)> {
    let (header, attributes) = parse(message, &[libc::NDA_DST, libc::NDA_LLADDR])?;
    let (mut address, mut mac) = (None, None);
    for attribute in attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(it)) => address = Some(it.into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(it)) => address = Some(it.into()),
            // A forwarding entry's family is the bridge's, so the crate cannot tell that of its address.
            NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => address = from_bytes(&bytes),
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok(),
            _ => {}
        }
    }
    let neighbour = Neighbour { device: header.ifindex, address: address?, mac: Mac(mac.unwrap_or_default()) };
    // A forwarding entry can be in several states at once.
    let tenure = match u16::from(header.state) {
        states if states & libc::NUD_PERMANENT != 0 => Tenure::Permanent,
        _ if mac.is_some() => Tenure::Dynamic,
        _ => Tenure::Unresolved,
    };
    let is_remote = header.family == AddressFamily::Bridge;
    Some((if is_remote { Item::Remote(neighbour) } else { Item::Neighbour(neighbour) }, tenure))
}

fn query(device: u32, address: IpAddr) -> NeighbourMessage {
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

pub(super) fn permanent(neighbour: &Neighbour) -> NeighbourMessage {
    let mut message = query(neighbour.device, neighbour.address);
    message.header.state = NeighbourState::Permanent;
    message.attributes.push(NeighbourAttribute::LinkLayerAddress(neighbour.mac.0.into()));
    message
}

pub(super) fn remote(neighbour: &Neighbour) -> NeighbourMessage {
    let mut message = permanent(neighbour);
    (message.header.family, message.header.flags) = (AddressFamily::Bridge, NeighbourFlags::Own);
    message.attributes.extend(vni_of(neighbour.mac).map(NeighbourAttribute::Vni));
    message
}

/// The protocol tells berth's entries from an operator's.
pub(super) fn proxy(device: u32, address: IpAddr, protocol: u8) -> NeighbourMessage {
    let mut message = query(device, address);
    message.header.flags = NeighbourFlags::Proxy;
    message.attributes.push(NeighbourAttribute::Protocol(RouteProtocol::from(protocol)));
    message
}

impl Netlink {
    /// Makes an entry that follows a pod's MAC by ARP or NDP, and keeps the last one for a while if no answer comes.
    ///
    /// The node gets no event when a pod changes its MAC, so a permanent entry would cut that pod off.
    pub(super) fn follow_neighbour(&mut self, neighbour: &Neighbour) -> Result<()> {
        let family = Family::of(neighbour.address);
        let mut table = NeighbourTableMessage::default();
        table.header.family = address_family(family);
        table.attributes = vec![
            NeighbourTableAttribute::Name(family.pick("arp_cache", "ndisc_cache").into()),
            NeighbourTableAttribute::Parms(vec![
                Parameter::Ifindex(neighbour.device),
                Parameter::BaseReachableTime(5000),
                Parameter::DelayProbeTime(100),
                Parameter::GcStaletime(WEEK_MS),
                // Only a broadcast reaches a new MAC. The entry stays in use while the probes go on, and cannot be
                // evicted, so they must end: a pod can make the node keep entries for addresses of its own choosing.
                Parameter::UcastProbes(0),
                Parameter::McastReprobes(30),
            ]),
        ];
        self.change(Rtm::SetNeighbourTable(table), 0)?;
        let mut entry = permanent(neighbour);
        entry.header.state = NeighbourState::Stale;
        match self.change(Rtm::NewNeighbour(entry), NLM_F_CREATE | NLM_F_REPLACE) {
            // The kernel's table is full. It makes the entry by itself when a packet needs one.
            Err(error) if error.errno == Errno::ENOBUFS => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) fn tenure(&mut self, device: u32, address: IpAddr) -> Result<Tenure> {
        Ok(found(self.get(Rtm::GetNeighbour(query(device, address)), read))?
            .flatten()
            .map_or(Tenure::Unresolved, |(_, tenure)| tenure))
    }

    /// berth's proxy entries.
    pub(super) fn proxies(&mut self) -> Result<Vec<Item>> {
        let (mut request, protocol) = (NeighbourMessage::default(), self.protocol);
        (request.header.state, request.header.flags) = (NeighbourState::None, NeighbourFlags::Proxy);
        self.dump(Rtm::GetNeighbour(request), |message| {
            parse(message, &[NDA_PROTOCOL])?.1.find(|it| *it == NeighbourAttribute::Protocol(protocol.into()))?;
            let (Item::Neighbour(entry), _) = read(message)? else { return None };
            Some(Item::Proxy(entry.device, entry.address))
        })
    }

    /// A device's permanent neighbour and forwarding entries.
    pub(super) fn permanent_entries(&mut self, device: u32) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
            let mut request = NeighbourMessage::default();
            (request.header.family, request.header.state) = (family, NeighbourState::None);
            match family {
                AddressFamily::Bridge => request.header.ifindex = device,
                _ => request.attributes.push(NeighbourAttribute::IfIndex(device)),
            }
            let keep = |message: Message| read(message).filter(|it| it.1 == Tenure::Permanent).map(|it| it.0);
            items.extend(self.dump(Rtm::GetNeighbour(request), keep)?);
        }
        Ok(items)
    }
}
