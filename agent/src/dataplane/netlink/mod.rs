//! Links, addresses, routes and neighbours, through rtnetlink.

mod items;
mod link;
pub mod monitor;
mod namespace;
pub mod survey;
pub mod tunnel;
pub mod veth;

pub use items::FoundRoute;
pub use link::{Filter, Link};
pub use namespace::Namespace;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rtnetlink::{
    packet_core::{NetlinkMessage, NetlinkPayload, NetlinkSerializable},
    sys::protocols::NETLINK_ROUTE,
};

use super::socket::{Message, Result, Socket};
use crate::model::net::Family;

/// Marks berth's routes and rules.
pub(super) const PROTOCOL: u8 = 190;

/// A connection to one network namespace.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> Result<Self> {
        Socket::open(NETLINK_ROUTE).map(Self)
    }

    fn change(&mut self, message: RouteNetlinkMessage, flags: u16) -> Result<()> {
        self.0.request(message.message_type(), flags, &body(&message), |_| Some(())).map(drop)
    }

    fn get<T>(&mut self, message: RouteNetlinkMessage, read: impl FnMut(Message) -> Option<T>) -> Result<Option<T>> {
        self.0.request(message.message_type(), 0, &body(&message), read)
    }

    fn dump<T>(&mut self, message: RouteNetlinkMessage, read: impl FnMut(Message) -> Option<T>) -> Result<Vec<T>> {
        self.0.dump(message.message_type(), &body(&message), read)
    }
}

fn body(message: &RouteNetlinkMessage) -> Vec<u8> {
    let mut body = vec![0; message.buffer_len()];
    message.serialize(&mut body);
    body
}

fn parse(message: Message) -> Option<RouteNetlinkMessage> {
    match NetlinkMessage::deserialize(message.0).ok()?.payload {
        NetlinkPayload::InnerMessage(inner) => Some(inner),
        _ => None,
    }
}

fn address_family(family: Family) -> AddressFamily {
    family.pick(AddressFamily::Inet, AddressFamily::Inet6)
}
