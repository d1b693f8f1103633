//! Follows the connections whose source the node translates.

use std::{net::SocketAddr, os::fd::AsRawFd};

use nix::{
    errno::Errno,
    sys::socket::{setsockopt, sockopt::RcvBufForce},
};
use rtnetlink::sys::{self, protocols::NETLINK_NETFILTER};

use super::{CTA_ID, CTA_STATUS, CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, HEADER, Status, ends};
use crate::{
    netfilter,
    socket::{self, Error, Message, Result, Socket, attribute},
    sysctl,
};

const NEW: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 0);
const GET: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 1);
const CTA_TUPLE_PROTO: u16 = 2;
/// The kernel doubles it, which is room for about 13,000 events. It takes memory only while they wait.
const QUEUE_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Connection {
    /// conntrack's own, which tells apart the connections of a protocol that has no ports.
    pub id: u32,
    pub protocol: u8,
    pub source: SocketAddr,
    /// The source and the destination as the other side sees them.
    pub translated: SocketAddr,
    pub destination: SocketAddr,
}

impl Connection {
    fn read(message: Message) -> Option<Self> {
        if netfilter::number(message, CTA_STATUS)? & Status::SrcNat.bits() == 0 {
            return None;
        }
        let (protocol, [source, _]) = tuple(message, CTA_TUPLE_ORIG)?;
        let (_, [destination, translated]) = tuple(message, CTA_TUPLE_REPLY)?;
        Some(Self { id: netfilter::number(message, CTA_ID)?, protocol, source, translated, destination })
    }
}

/// One direction's protocol, source and destination. It runs on every event, so it allocates nothing.
fn tuple(message: Message, direction: u16) -> Option<(u8, [SocketAddr; 2])> {
    let fields = attribute(netfilter::value(message, direction)?, CTA_TUPLE_PROTO)?;
    let port = |kind| attribute(fields, kind).and_then(<[u8]>::first_chunk).map_or(0, |it| u16::from_be_bytes(*it));
    let [source, destination] = ends(message, direction)?;
    Some((*attribute(fields, 1)?.first()?, [(source, port(2)).into(), (destination, port(3)).into()]))
}

/// Walks the whole table.
pub fn each_open(mut visit: impl FnMut(Connection)) -> Result<()> {
    netfilter::open()?
        .dump_once(GET, &netfilter::body(0, &[]), |it| Connection::read(it).into_iter().for_each(&mut visit))
}

/// Whether the kernel sends events at all.
pub fn has_events() -> bool {
    sysctl::read("netfilter/nf_conntrack_events").is_ok_and(|value| value != "0")
}

pub enum Event {
    Started(Connection),
    Ended(Connection),
    /// The queue overflowed.
    Lost,
}

/// Unless `nf_conntrack_events` is 1, a connection that began while nobody listened sends no event when it ends.
pub struct Events {
    socket: sys::Socket,
    buffer: Vec<u8>,
}

impl Events {
    pub fn open() -> Result<Self> {
        let groups = [libc::NFNLGRP_CONNTRACK_NEW, libc::NFNLGRP_CONNTRACK_DESTROY].map(i32::cast_unsigned);
        let socket = Socket::subscribe(NETLINK_NETFILTER, &groups)?;
        // Where this is not allowed, an overflow only comes sooner.
        _ = setsockopt(&socket, RcvBufForce, &QUEUE_BYTES);
        keep_only_translated(&socket)?;
        Ok(Self { socket, buffer: Vec::with_capacity(4096) })
    }

    /// None once the queue is empty.
    pub fn take(&mut self) -> Result<Option<Event>> {
        loop {
            self.buffer.clear();
            match self.socket.recv(&mut self.buffer, libc::MSG_DONTWAIT).map_err(Error::from) {
                Err(Error { errno: Errno::EAGAIN, .. }) => return Ok(None),
                Err(Error { errno: Errno::ENOBUFS, .. }) => return Ok(Some(Event::Lost)),
                received => received?,
            };
            if let Some(message) = Message::all(&self.buffer).next()
                && let Some(connection) = Connection::read(message)
            {
                let event = if message.kind() == NEW { Event::Started } else { Event::Ended };
                return Ok(Some(event(connection)));
            }
        }
    }
}

/// Has the kernel drop the other events, so that connections which are not logged cannot fill the queue.
fn keep_only_translated(socket: &sys::Socket) -> Result<()> {
    use libc::{BPF_ABS, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_MISC, BPF_RET};
    const BPF_TAX: u32 = 0;
    let jump = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let step = |code, k| jump(code, k, 0, 0);
    let mut steps = [
        // Find the attribute of the status, and test its bit.
        step(BPF_LD | BPF_IMM, (socket::HEADER + HEADER) as u32),
        step(BPF_LDX | BPF_IMM, CTA_STATUS.into()),
        step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR).cast_unsigned()),
        jump(BPF_JMP | BPF_JEQ, 0, 4, 0),
        step(BPF_MISC | BPF_TAX, 0),
        step(BPF_LD | BPF_IND, 4),
        jump(BPF_JMP | BPF_JSET, Status::SrcNat.bits(), 0, 1),
        step(BPF_RET, u32::MAX),
        step(BPF_RET, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (value, len) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    // SAFETY: the kernel copies the program during the call, and both it and its steps live until then.
    let outcome = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, value, len) };
    Ok(Errno::result(outcome).map(drop)?)
}
