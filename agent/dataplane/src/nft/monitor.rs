//! Follows the namespace's nftables transactions.

use std::io::ErrorKind;

use rtnetlink::sys::{self, protocols::NETLINK_NETFILTER};

use super::TABLE;
use crate::{
    netfilter,
    socket::{BUFFER, Message, Result, Socket, text},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Commit {
    /// None when notifications were lost, and anything may have changed.
    pub generation: Option<u32>,
    pub touched_ours: bool,
    /// It changed a chain of another table, or a rule of iptables' nat table.
    pub touched_rivals: bool,
}

pub struct Monitor {
    socket: sys::Socket,
    buffer: Vec<u8>,
    current: Commit,
}

pub(super) fn read_generation(message: Message) -> Option<u32> {
    netfilter::number(message, 1)
}

impl Monitor {
    pub fn open() -> Result<Self> {
        let socket = Socket::subscribe(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        Ok(Self { socket, buffer: Vec::with_capacity(BUFFER), current: Commit::default() })
    }

    /// Blocks for the next notifications, and returns the transactions that they complete.
    pub fn wait(&mut self) -> Result<Vec<Commit>> {
        self.buffer.clear();
        match self.socket.recv(&mut self.buffer, 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                return Ok(vec![Commit { generation: None, touched_ours: true, touched_rivals: true }]);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(Vec::new()),
            received => received?,
        };
        let mut commits = Vec::new();
        for message in Message::all(&self.buffer) {
            let kind = i32::from(message.kind() & 0xff);
            if kind == libc::NFT_MSG_NEWGEN {
                commits.push(Commit { generation: read_generation(message), ..std::mem::take(&mut self.current) });
                continue;
            }
            // Every object's first attribute names its table.
            let table = netfilter::value(message, 1).map(text).unwrap_or_default();
            if table == TABLE && i32::from(netfilter::family(message)) == libc::NFPROTO_INET {
                self.current.touched_ours = true;
            } else {
                let is_chain = matches!(kind, libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_DELCHAIN | libc::NFT_MSG_DELTABLE);
                self.current.touched_rivals |= is_chain || table == "nat";
            }
        }
        Ok(commits)
    }
}
