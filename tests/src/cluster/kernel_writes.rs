//! Counts changes to a namespace's network, as the kernel announces them.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::sockopt::RcvBufForce;
use nix::sys::socket::{
    AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, setsockopt, socket,
};

use crate::lab::Netns;

const HEADER: usize = size_of::<libc::nlmsghdr>();

/// Listens for links, addresses, routes, rules, permanent neighbours and nftables objects.
/// The kernel announces a change before the call that made it returns, so counts need no waiting.
pub struct KernelWrites([OwnedFd; 2]);

impl KernelWrites {
    pub fn watch(netns: &Netns) -> Self {
        let routing = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        let listen = |protocol, groups: &[u32]| {
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let socket = netns.enter(|| socket(AddressFamily::Netlink, SockType::Raw, flags, protocol))?;
            setsockopt(&socket, RcvBufForce, &(64 << 20))?;
            bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()))?;
            nix::Result::Ok(socket)
        };
        let sockets = [
            listen(SockProtocol::NetlinkRoute, &routing),
            listen(SockProtocol::NetlinkNetFilter, &[libc::NFNLGRP_NFTABLES.cast_unsigned()]),
        ];
        Self(sockets.map(|socket| socket.expect("root can listen to netlink")))
    }

    /// The number of changes since the last call.
    pub fn take(&self) -> usize {
        let (mut count, mut buffer) = (0, vec![0; 1 << 16]);
        for socket in &self.0 {
            loop {
                match recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
                    Ok(length) => count += changes(&buffer[..length]),
                    Err(Errno::EAGAIN) => break,
                    Err(error) => panic!("cannot read the kernel's announcements: {error}"),
                }
            }
        }
        count
    }
}

fn changes(mut messages: &[u8]) -> usize {
    let mut count = 0;
    while let Some(&[a, b, c, d, kind_a, kind_b, ..]) = messages.first_chunk::<HEADER>() {
        // The kernel learns and forgets neighbours by itself. `ndm_state` tells those from the ones that are set.
        let neighbour = matches!(u16::from_ne_bytes([kind_a, kind_b]), libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH);
        let learnt =
            neighbour && u16::from_ne_bytes([messages[HEADER + 8], messages[HEADER + 9]]) & libc::NUD_PERMANENT == 0;
        count += usize::from(!learnt);
        messages = messages.get((u32::from_ne_bytes([a, b, c, d]) as usize).next_multiple_of(4)..).unwrap_or_default();
    }
    count
}
