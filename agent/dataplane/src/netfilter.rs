//! Framing that the nftables and conntrack netlink families share.

use rtnetlink::{
    packet_core::{DefaultNla, Emitable},
    sys::protocols::NETLINK_NETFILTER,
};

use crate::socket::{Message, Result, Socket, attribute, word};

const HEADER: usize = 4;

pub fn open() -> Result<Socket> {
    Socket::open(NETLINK_NETFILTER)
}

/// A message's type.
pub const fn kind(subsystem: i32, message: i32) -> u16 {
    (subsystem << 8 | message) as u16
}

pub fn body(family: u8, attributes: &[(u16, &[u8])]) -> Vec<u8> {
    [[family, 0, 0, 0].as_slice(), &nest(attributes)].concat()
}

pub fn nest(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let attributes: Vec<DefaultNla> =
        attributes.iter().map(|(kind, value)| DefaultNla::new(*kind, value.to_vec())).collect();
    let mut bytes = vec![0; attributes.as_slice().buffer_len()];
    attributes.as_slice().emit(&mut bytes);
    bytes
}

pub fn family(message: Message) -> u8 {
    message.payload().first().copied().unwrap_or(0)
}

pub fn value<'a>(message: Message<'a>, kind: u16) -> Option<&'a [u8]> {
    attribute(message.attributes(HEADER), kind)
}

/// netfilter's numbers are big-endian.
pub fn number(message: Message, kind: u16) -> Option<u32> {
    word(value(message, kind)?, 0).map(u32::from_be)
}
