//! Turns the node's rtnetlink notifications into batches of changes. It hears nothing from inside pods.

use std::{collections::HashSet, net::IpAddr, os::fd::AsRawFd, time::Duration};

use berth_proto::{
    attachment::is_host_interface,
    kernel::{Item, Route},
};
use nix::{
    errno::Errno,
    sys::socket::{MsgFlags, recv},
};
use rtnetlink::sys;

use super::{
    foreign_routes::{is_of_no_network, is_to_a_subnet},
    link::Link,
    neighbours::{self, Tenure},
    nexthops,
    routes::FoundRoute,
    rules::{self, FoundRule},
};
use crate::socket::{BUFFER, Message, Result, Socket, attribute, word};

/// One operation sends several notifications. Waiting for them keeps this thread out of an ADD's way.
const GATHER: Duration = Duration::from_millis(10);
const MAX_READS: usize = 20_000;
/// In one batch. A routing daemon may load a million, and they must not pile up in memory.
const MAX_FOREIGN_ROUTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Link {
        index: u32,
        is_pod: bool,
    },
    /// The host end of a pod's veth has left the node.
    VethGone(u32),
    Address {
        index: u32,
        present: bool,
    },
    /// A device's qdiscs or filters.
    Shaping(u32),
    /// A device's sysctls, or with a negative index the node's.
    Sysctl(i32),
    /// One of berth's routes, rules or next hops, or anybody's neighbour entry.
    Item {
        item: Item,
        present: bool,
    },
    /// One of a device's dynamic neighbour entries has a new state or MAC.
    Resolved(u32),
    /// A program has deleted one of a device's neighbour entries.
    EntryDeleted(u32, IpAddr),
    ForeignRoute(Route),
    /// The route to one of the node's own subnets has come or gone.
    SubnetRoute,
    /// More foreign routes have changed than are worth listing.
    ManyForeignRoutes,
    ForeignRule,
    /// Notifications were lost.
    Overflow,
}

pub struct Monitor {
    socket: sys::Socket,
    buffer: Vec<u8>,
    protocol: u8,
    /// How many the present batch has had.
    foreign_routes: usize,
}

impl Monitor {
    pub fn open(protocol: u8) -> Result<Self> {
        use libc::*;
        let groups = [
            [RTNLGRP_LINK, RTNLGRP_NEIGH, RTNLGRP_TC, RTNLGRP_NEXTHOP].as_slice(),
            &[RTNLGRP_IPV4_IFADDR, RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV4_NETCONF],
            &[RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE, RTNLGRP_IPV6_NETCONF],
        ];
        let socket = Socket::subscribe(sys::protocols::NETLINK_ROUTE, &groups.concat())?;
        Ok(Self { socket, buffer: vec![0; BUFFER], protocol, foreign_routes: 0 })
    }

    /// Blocks until there is a change.
    pub fn wait(&mut self) -> Result<HashSet<Change>> {
        let mut changes = HashSet::new();
        self.foreign_routes = 0;
        while changes.is_empty() {
            self.read(MsgFlags::empty(), &mut changes)?;
        }
        // A DEL may be waiting for this one.
        if !changes.iter().any(|change| matches!(change, Change::VethGone(_))) {
            std::thread::sleep(GATHER);
        }
        for _ in 0..MAX_READS {
            if !self.read(MsgFlags::MSG_DONTWAIT, &mut changes)? {
                break;
            }
        }
        Ok(changes)
    }

    /// Returns false when there was nothing to read.
    fn read(&mut self, flags: MsgFlags, changes: &mut HashSet<Change>) -> Result<bool> {
        let len = match recv(self.socket.as_raw_fd(), &mut self.buffer, flags) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(false),
            Err(Errno::ENOBUFS) => {
                changes.insert(Change::Overflow);
                return Ok(true);
            }
            received => received?,
        };
        for change in Message::all(&self.buffer[..len]).filter_map(|message| change(message, self.protocol)) {
            let is_foreign_route = matches!(change, Change::ForeignRoute(_));
            self.foreign_routes += usize::from(is_foreign_route);
            let is_too_many = is_foreign_route && self.foreign_routes > MAX_FOREIGN_ROUTES;
            changes.insert(if is_too_many { Change::ManyForeignRoutes } else { change });
        }
        Ok(true)
    }
}

fn change(message: Message, protocol: u8) -> Option<Change> {
    use libc::*;
    const NETCONFA_IFINDEX: u16 = 1;
    let kind = message.kind();
    let index = word(message.payload(), 4);
    Some(match kind {
        RTM_NEWLINK | RTM_DELLINK => {
            let link = Link::read(message)?;
            // A bridge announces the loss of a port in the same way, under its own family.
            let is_gone = kind == RTM_DELLINK && message.payload().first() == Some(&(AF_UNSPEC as u8));
            match is_host_interface(&link.name) {
                true if is_gone => Change::VethGone(link.index),
                is_pod => Change::Link { index: link.index, is_pod },
            }
        }
        RTM_NEWADDR | RTM_DELADDR => Change::Address { index: index?, present: kind == RTM_NEWADDR },
        RTM_NEWQDISC | RTM_DELQDISC | RTM_NEWTFILTER | RTM_DELTFILTER => Change::Shaping(index?),
        RTM_NEWNETCONF => Change::Sysctl(word(attribute(message.attributes(4), NETCONFA_IFINDEX)?, 0)? as i32),
        RTM_NEWROUTE | RTM_DELROUTE => match FoundRoute::read(message, protocol)? {
            found if found.ours => Change::Item { item: Item::Route(found.route), present: kind == RTM_NEWROUTE },
            found if found.route.table == u32::from(RT_TABLE_LOCAL) || is_of_no_network(&found) => return None,
            found if is_to_a_subnet(&found) => Change::SubnetRoute,
            found => Change::ForeignRoute(found.route),
        },
        RTM_NEWNEIGH | RTM_DELNEIGH => match neighbours::read(message)? {
            (Item::Neighbour(entry), Tenure::Dynamic) if kind == RTM_NEWNEIGH => Change::Resolved(entry.device),
            // The kernel names the program that asked, and nobody for its own changes.
            (Item::Neighbour(entry), Tenure::Unresolved) if message.sender() != 0 => {
                Change::EntryDeleted(entry.device, entry.address)
            }
            (item, tenure) => Change::Item { item, present: tenure == Tenure::Permanent && kind == RTM_NEWNEIGH },
        },
        RTM_NEWRULE | RTM_DELRULE => match rules::read(message, protocol)? {
            FoundRule::Own(item) => Change::Item { item, present: kind == RTM_NEWRULE },
            FoundRule::Foreign(_) => Change::ForeignRule,
        },
        nexthops::NEW | nexthops::DELETE => {
            Change::Item { item: nexthops::read(message)?, present: kind == nexthops::NEW }
        }
        _ => return None,
    })
}
