//! nftables requests over netlink, for where `nft` cannot serve: it loads far more of a ruleset
//! than it lists or changes, and hides iptables' targets.

use std::io;

use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST},
    sys::{Socket, protocols::NETLINK_NETFILTER},
};

use crate::{
    netfilter,
    socket::{self, BUFFER, HEADER, Message},
};

/// A name as the value of an attribute.
pub fn terminated(name: &str) -> Vec<u8> {
    [name.as_bytes(), &[0]].concat()
}

/// The attributes of a message, or those nested in one.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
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
}

pub struct Request {
    kind: u16,
    flags: u16,
    body: Vec<u8>,
}

impl Request {
    pub fn new(verb: i32, family: i32, attributes: &[(u16, &[u8])]) -> Self {
        Self {
            kind: netfilter::kind(libc::NFNL_SUBSYS_NFTABLES, verb),
            flags: 0,
            body: netfilter::body(family as u8, attributes),
        }
    }

    pub fn creating(self) -> Self {
        Self { flags: NLM_F_CREATE, ..self }
    }

    /// Lists objects, keeping what `pick` makes of each one's family and attributes.
    pub fn dump<T>(&self, mut pick: impl FnMut(i32, Attributes<'_>) -> Option<T>) -> io::Result<Vec<T>> {
        let read = |message: Message<'_>| pick(netfilter::family(message).into(), Attributes(message.attributes(4)));
        let listed = netfilter::open().and_then(|mut socket| socket.dump(self.kind, &self.body, read));
        Ok(socket::found(listed).map_err(io::Error::other)?.unwrap_or_default())
    }

    fn framed(&self, flags: u16) -> Vec<u8> {
        let length = (HEADER + self.body.len()) as u32;
        let flags = NLM_F_REQUEST | self.flags | flags;
        [&length.to_ne_bytes()[..], &self.kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &self.body].concat()
    }
}

/// Makes all the changes or none.
pub fn commit(changes: &[Request]) -> io::Result<()> {
    let Some((last, others)) = changes.split_last() else { return Ok(()) };
    let bracket =
        |kind| Request { kind: kind as u16, flags: 0, body: vec![0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8] }.framed(0);
    let mut batch = bracket(libc::NFNL_MSG_BATCH_BEGIN);
    batch.extend(others.iter().flat_map(|change| change.framed(0)));
    // Errors come in order, after the commit, so the first answer tells the outcome.
    batch.extend(last.framed(NLM_F_ACK));
    batch.extend(bracket(libc::NFNL_MSG_BATCH_END));

    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&batch, 0)?;
    let mut answer = Vec::with_capacity(BUFFER);
    socket.recv(&mut answer, 0)?;
    match socket::word(&answer, HEADER).ok_or(io::ErrorKind::InvalidData)?.cast_signed() {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(-code)),
    }
}
