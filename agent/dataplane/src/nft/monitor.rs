//! Follows the namespace's nftables transactions. It keeps nothing of a notification but its kind and its table.

use std::io::ErrorKind;

use rtnetlink::sys::{self, protocols::NETLINK_NETFILTER};

use super::model::TABLE;
use crate::{
    netfilter, nft_attributes as nfta,
    socket::{BUFFER, Message, Result, Socket},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Commit {
    /// None when notifications were lost, and anything may have changed.
    pub generation: Option<u32>,
    pub touched_ours: bool,
    /// It changed a chain of another table, or iptables' nat table.
    pub touched_host_firewall: bool,
}

pub struct Monitor {
    socket: sys::Socket,
    buffer: Vec<u8>,
    own_port: Option<u32>,
    current: Commit,
}

impl Monitor {
    pub fn open() -> Result<Self> {
        let socket = Socket::subscribe(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        Ok(Self { socket, buffer: Vec::with_capacity(BUFFER), own_port: None, current: Commit::default() })
    }

    /// Transactions from this netlink port are berth's own, and do not count as touching its table.
    pub fn trusting(self, port: u32) -> Self {
        Self { own_port: Some(port), ..self }
    }

    /// Blocks for the next notifications, and returns the transactions that they complete.
    pub fn wait(&mut self) -> Result<Vec<Commit>> {
        self.buffer.clear();
        match self.socket.recv(&mut self.buffer, 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                // The kernel drops all notifications, and reports no more losses, until the queue is empty.
                while self.socket.recv(&mut &mut [0][..], libc::MSG_DONTWAIT).is_ok() {}
                self.current = Commit::default();
                return Ok(vec![Commit { generation: None, touched_ours: true, touched_host_firewall: true }]);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(Vec::new()),
            received => received?,
        };
        let mut commits = Vec::new();
        for message in Message::all(&self.buffer) {
            let kind = i32::from(message.kind() & 0xff);
            if kind == libc::NFT_MSG_NEWGEN {
                let generation = netfilter::number(message, nfta::GENERATION_ID);
                commits.push(Commit { generation, ..std::mem::take(&mut self.current) });
                continue;
            }
            let table = netfilter::value(message, nfta::TABLE).and_then(|name| name.strip_suffix(&[0]));
            if table == Some(TABLE.as_bytes()) && i32::from(netfilter::family(message)) == libc::NFPROTO_INET {
                self.current.touched_ours |= Some(message.sender()) != self.own_port;
            } else {
                let is_chain = matches!(kind, libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_DELCHAIN | libc::NFT_MSG_DELTABLE);
                self.current.touched_host_firewall |= is_chain || table == Some(b"nat");
            }
        }
        Ok(commits)
    }
}
