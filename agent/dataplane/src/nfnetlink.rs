//! nftables' requests and batches over netlink.

use std::io;

use nix::{
    errno::Errno,
    sys::socket::{setsockopt, sockopt},
};
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_REQUEST, NetlinkBuffer},
    sys::{self, protocols::NETLINK_NETFILTER},
};

use crate::{
    netfilter,
    socket::{self, HEADER, Message},
};

/// A name as the value of an attribute.
pub fn terminated(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

/// The attributes of a message, or those nested in one.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    fn of(message: Message<'a>) -> Self {
        Self(message.attributes(4))
    }

    pub fn each(self) -> impl Iterator<Item = Self> {
        socket::attributes(self.0).map(|(_, value)| Self(value))
    }

    /// The attribute of this kind; an empty one if there is none.
    pub fn get(self, kind: u16) -> Self {
        Self(socket::attribute(self.0, kind).unwrap_or_default())
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn text(self) -> String {
        socket::text(self.0)
    }

    pub fn int(self) -> Option<i32> {
        self.0.try_into().ok().map(i32::from_be_bytes)
    }

    pub fn long(self) -> Option<u64> {
        self.0.try_into().ok().map(u64::from_be_bytes)
    }
}

pub struct Request {
    kind: u16,
    body: Vec<u8>,
}

impl Request {
    pub fn new(verb: i32, family: i32, attributes: &[(u16, &[u8])]) -> Self {
        Self {
            kind: netfilter::kind(libc::NFNL_SUBSYS_NFTABLES, verb),
            body: netfilter::body(family as u8, attributes),
        }
    }

    /// Asks for one object.
    pub fn get<T>(&self, mut pick: impl FnMut(Attributes<'_>) -> Option<T>) -> socket::Result<Option<T>> {
        netfilter::open()?.request(self.kind, 0, &self.body, |message| pick(Attributes::of(message)))
    }

    /// Lists one table's objects. Unlike [`Self::dump`], it does not start again when there is a transaction, since
    /// a busy neighbour would then keep a long list from ever ending.
    pub fn for_each(&self, mut each: impl FnMut(Attributes<'_>)) -> socket::Result<()> {
        let listed = netfilter::open()?.dump_once(self.kind, &self.body, |message| each(Attributes::of(message)));
        socket::found(listed).map(drop)
    }

    /// Lists objects, keeping what `pick` makes of each one's family and attributes.
    pub fn dump<T>(&self, mut pick: impl FnMut(i32, Attributes<'_>) -> Option<T>) -> io::Result<Vec<T>> {
        let read = |message: Message<'_>| pick(netfilter::family(message).into(), Attributes::of(message));
        let listed = netfilter::open().and_then(|mut socket| socket.dump(self.kind, &self.body, read));
        Ok(socket::found(listed).map_err(io::Error::other)?.unwrap_or_default())
    }
}

/// Messages that the kernel is to apply as one transaction. Each has its position as its sequence number.
pub struct Batch {
    bytes: Vec<u8>,
    count: u32,
    /// Where the last message starts.
    last: usize,
}

impl Default for Batch {
    fn default() -> Self {
        let mut batch = Self { bytes: Vec::new(), count: 0, last: 0 };
        batch.bracket(libc::NFNL_MSG_BATCH_BEGIN);
        batch
    }
}

impl Batch {
    /// Adds a message, and returns the room for its body.
    pub fn push(&mut self, kind: u16, flags: u16, len: usize) -> &mut [u8] {
        self.last = self.bytes.len();
        self.bytes.resize(self.last + HEADER + len, 0);
        let mut header = NetlinkBuffer::new(&mut self.bytes[self.last..]);
        header.set_length((HEADER + len) as u32);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags);
        header.set_sequence_number(self.count);
        self.count += 1;
        &mut self.bytes[self.last + HEADER..]
    }

    fn bracket(&mut self, kind: i32) {
        self.push(kind as u16, 0, 4).copy_from_slice(&[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
    }
}

pub struct Refusal {
    pub errno: Errno,
    /// The position of the first message that was refused, unless the fault is the whole batch's.
    pub message: Option<usize>,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self { errno: socket::Error::from(error).errno, message: None }
    }
}

pub struct BatchSocket {
    socket: sys::Socket,
    port: u32,
}

impl BatchSocket {
    pub fn open() -> io::Result<Self> {
        let mut socket = sys::Socket::new(NETLINK_NETFILTER)?;
        let port = socket.bind_auto()?.port_number();
        socket.set_cap_ack(true)?;
        // If too many messages are refused, the later errors are lost, and only the first is wanted.
        socket.set_no_enobufs(true)?;
        // A batch is one datagram, so the limit must exceed the largest. It reserves no memory.
        let limit = 1 << 28;
        setsockopt(&socket, sockopt::SndBufForce, &limit).or_else(|_| setsockopt(&socket, sockopt::SndBuf, &limit))?;
        Ok(Self { socket, port })
    }

    pub fn port(&self) -> u32 {
        self.port
    }

    /// Makes all the changes or none.
    pub fn commit(&self, batch: Batch) -> Result<(), Refusal> {
        self.send(batch, true)
    }

    /// Makes no change. The kernel checks a batch that has no end, and then undoes it.
    pub fn check(&self, batch: Batch) -> Result<(), Refusal> {
        self.send(batch, false)
    }

    fn send(&self, mut batch: Batch, has_end: bool) -> Result<(), Refusal> {
        if batch.last == 0 {
            return Ok(());
        }
        let mut last = NetlinkBuffer::new(&mut batch.bytes[batch.last..]);
        last.set_flags(last.flags() | NLM_F_ACK);
        if has_end {
            batch.bracket(libc::NFNL_MSG_BATCH_END);
        }
        self.socket.send(&batch.bytes, 0)?;

        // The kernel has done the work within `send`. Its answers come in order, so the first tells the outcome.
        let mut answer = [0; HEADER + 4];
        self.socket.recv(&mut &mut answer[..], libc::MSG_DONTWAIT)?;
        while self.socket.recv(&mut &mut [0][..], libc::MSG_DONTWAIT).is_ok() {}
        let message = (NetlinkBuffer::new(&answer).sequence_number() as usize).checked_sub(1);
        match socket::word(&answer, HEADER).unwrap_or(0).cast_signed() {
            0 => Ok(()),
            code => Err(Refusal { errno: Errno::from_raw(-code), message }),
        }
    }
}

/// Makes all the changes or none.
pub fn commit(changes: &[Request]) -> io::Result<()> {
    let mut batch = Batch::default();
    for Request { kind, body } in changes {
        batch.push(*kind, 0, body.len()).copy_from_slice(body);
    }
    BatchSocket::open()?.commit(batch).map_err(|refusal| refusal.errno.into())
}
