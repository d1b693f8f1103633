//! Blocking nftables requests over netlink.
//!
//! `nft` cannot serve here: it loads far more of a ruleset than it lists, and hides iptables' targets.

use std::io;

use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NlasIterator,
};
use rtnetlink::sys::{Socket, protocols::NETLINK_NETFILTER};

use super::rule::c_text;

/// The netlink header and netfilter's own.
const HEADERS: usize = 20;
/// Dumps that are tried while the ruleset keeps changing under them.
const ATTEMPTS: usize = 4;

/// The attributes of a message, or those nested in one.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    pub fn each(self) -> impl Iterator<Item = (u16, Self)> {
        NlasIterator::new(self.0).map_while(Result::ok).map(|nla| {
            let (kind, length) = (nla.kind(), usize::from(nla.length()));
            (kind, Self(&nla.into_inner()[4..length]))
        })
    }

    /// The attribute of this kind; an empty one if there is none.
    pub fn get(self, kind: u16) -> Self {
        self.each().find(|&(found, _)| found == kind).map_or_else(Self::default, |(_, value)| value)
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn text(self) -> String {
        c_text(self.0)
    }

    pub fn int(self) -> Option<i32> {
        self.0.try_into().ok().map(i32::from_be_bytes)
    }
}

pub struct Request {
    pub verb: i32,
    pub family: i32,
    pub attributes: Vec<DefaultNla>,
}

pub fn text_attribute(kind: u16, text: &str) -> DefaultNla {
    DefaultNla::new(kind, [text.as_bytes(), &[0]].concat())
}

impl Request {
    fn encode(&self, flags: u16) -> Vec<u8> {
        message(libc::NFNL_SUBSYS_NFTABLES << 8 | self.verb, flags, self.family, &self.attributes)
    }

    /// Lists objects, keeping what `pick` makes of each one's family and attributes.
    pub fn dump<T>(&self, mut pick: impl FnMut(i32, Attributes<'_>) -> Option<T>) -> io::Result<Vec<T>> {
        let mut picked = Vec::new();
        for _ in 0..ATTEMPTS {
            picked.clear();
            match exchange(&self.encode(NLM_F_DUMP), |family, attributes| picked.extend(pick(family, attributes))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                Err(error) => return Err(error),
                Ok(Dump::Whole) => break,
                Ok(Dump::Interrupted) => {}
            }
        }
        Ok(picked)
    }
}

/// Makes all the changes or none.
pub fn commit(changes: &[Request]) -> io::Result<()> {
    let mut batch = message(libc::NFNL_MSG_BATCH_BEGIN, 0, 0, &[]);
    for (index, change) in changes.iter().enumerate() {
        // Errors come in order, after the commit, so the first answer tells the outcome.
        batch.extend(change.encode(if index + 1 == changes.len() { NLM_F_ACK } else { 0 }));
    }
    batch.extend(message(libc::NFNL_MSG_BATCH_END, 0, 0, &[]));
    exchange(&batch, |_, _| {}).map(drop)
}

fn message(kind: i32, flags: u16, family: i32, attributes: &[DefaultNla]) -> Vec<u8> {
    let length = HEADERS + attributes.buffer_len();
    let mut bytes = vec![0; length];
    let mut buffer = NetlinkBuffer::new(&mut bytes);
    buffer.set_length(length as u32);
    buffer.set_message_type(kind as u16);
    buffer.set_flags(NLM_F_REQUEST | flags);
    // The subsystem matters to a batch's two ends, and the others ignore it.
    bytes[HEADERS - 4..HEADERS].copy_from_slice(&[family as u8, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
    attributes.emit(&mut bytes[HEADERS..]);
    bytes
}

enum Dump {
    Whole,
    Interrupted,
}

fn exchange(request: &[u8], mut each: impl FnMut(i32, Attributes<'_>)) -> io::Result<Dump> {
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(request, 0)?;
    let mut outcome = Dump::Whole;
    // The kernel fills at most 32 KiB at a time.
    let mut datagram = Vec::with_capacity(1 << 16);
    loop {
        datagram.clear();
        socket.recv(&mut datagram, 0)?;
        let mut rest = datagram.as_slice();
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            let (head, attributes) = message.payload().split_first_chunk::<4>().ok_or(io::ErrorKind::InvalidData)?;
            if message.flags() & NLM_F_DUMP_INTR != 0 {
                outcome = Dump::Interrupted;
            }
            match (message.message_type(), i32::from_ne_bytes(*head)) {
                (NLMSG_DONE | NLMSG_ERROR, 0..) => return Ok(outcome),
                (NLMSG_DONE | NLMSG_ERROR, code) => return Err(io::Error::from_raw_os_error(-code)),
                _ => each(head[0].into(), Attributes(attributes)),
            }
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
