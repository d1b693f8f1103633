//! The rtnetlink connection that the other files of this folder add their requests to.

use std::time::{Duration, Instant};

use berth_proto::{kernel::DEFAULT_PROTOCOL, net::Family};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use nix::errno::Errno;
use rtnetlink::{
    packet_core::{NLM_F_CREATE, NetlinkMessage, NetlinkPayload},
    sys::protocols::NETLINK_ROUTE,
};

use crate::socket::{Message, Result, Socket, serialize};

/// How long the kernel's workers may take to start a link or an address.
const SETTLE: Duration = Duration::from_secs(2);

/// A connection to one network namespace.
pub struct Netlink {
    pub(super) socket: Socket,
    /// Marks the routes, rules and entries that are berth's.
    pub(super) protocol: u8,
    /// Where a veth's claimed addresses are listed for a routing daemon.
    pub(super) export_table: Option<u32>,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        Ok(Self { socket: Socket::open(NETLINK_ROUTE)?, protocol: DEFAULT_PROTOCOL, export_table: None })
    }

    pub fn with_protocol(self, protocol: u8) -> Self {
        Self { protocol, ..self }
    }

    pub fn with_export_table(self, export_table: Option<u32>) -> Self {
        Self { export_table, ..self }
    }

    /// Succeeds if the same thing is there already.
    pub(super) fn create(&mut self, message: RouteNetlinkMessage, flags: u16) -> Result<()> {
        match self.change(message, NLM_F_CREATE | flags) {
            Err(error) if error.errno == Errno::EEXIST => Ok(()),
            result => result,
        }
    }

    pub(super) fn change(&mut self, message: RouteNetlinkMessage, flags: u16) -> Result<()> {
        self.socket.request(message.message_type(), flags, &serialize(&message), |_| Some(())).map(drop)
    }

    pub(crate) fn get<T>(
        &mut self,
        message: RouteNetlinkMessage,
        read: impl FnMut(Message) -> Option<T>,
    ) -> Result<Option<T>> {
        self.socket.request(message.message_type(), 0, &serialize(&message), read)
    }

    pub(super) fn dump<T>(
        &mut self,
        message: RouteNetlinkMessage,
        read: impl FnMut(Message) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.socket.dump(message.message_type(), &serialize(&message), read)
    }
}

pub(super) fn parse(message: Message) -> Option<RouteNetlinkMessage> {
    match NetlinkMessage::deserialize(message.0).ok()?.payload {
        NetlinkPayload::InnerMessage(inner) => Some(inner),
        _ => None,
    }
}

pub(super) fn address_family(family: Family) -> AddressFamily {
    family.pick(AddressFamily::Inet, AddressFamily::Inet6)
}

/// Polls until `is_done`, and returns whether that came in time.
pub(super) fn settle(mut is_done: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<bool> {
    let deadline = Instant::now() + SETTLE;
    let mut pause = Duration::from_micros(50);
    // The workers are queued on this CPU, and letting them run now spares a sleep and a second reading.
    std::thread::yield_now();
    while !is_done()? {
        if Instant::now() > deadline {
            return Ok(false);
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(20));
    }
    Ok(true)
}
