//! The work of a node for egress addresses that must be repeated.

use std::{
    collections::BTreeSet,
    net::{IpAddr, UdpSocket},
};

use anyhow::Result;
use berth_proto::egress::{EgressAddress, probe::Order};

use crate::{
    netlink::tunnel::Tunnel,
    nft::{self, arp_guard},
};

/// Keeps its socket, so that conntrack needs one entry for each gateway.
#[derive(Default)]
pub struct Renewer(Option<(IpAddr, UdpSocket)>);

impl Renewer {
    /// Never waits.
    pub fn renew(&mut self, tunnel: Tunnel, gateway: IpAddr, address: EgressAddress) -> Result<()> {
        let socket = match &mut self.0 {
            Some((own, socket)) if *own == tunnel.endpoint => socket,
            slot => {
                let socket = UdpSocket::bind((tunnel.endpoint, 0))?;
                socket.set_nonblocking(true)?;
                &mut slot.insert((tunnel.endpoint, socket)).1
            }
        };
        Order::Renew.datagrams(address).try_for_each(|it| Ok(_ = socket.send_to(&it, (gateway, tunnel.port))?))
    }
}

/// Keeps the [`arp_guard`], and reads it only after some transaction.
#[derive(Default)]
pub struct ArpGuard(Option<(u32, BTreeSet<IpAddr>)>);

impl ArpGuard {
    pub fn keep(&mut self, addresses: BTreeSet<IpAddr>) -> Result<()> {
        let state = (nft::generation()?, addresses);
        if self.0.as_ref() != Some(&state) {
            arp_guard::keep(&state.1)?;
            self.0 = Some(state);
        }
        Ok(())
    }
}
