//! Next-hop objects, for which netlink-packet-route has no types.

use berth_proto::{
    kernel::{Item, NextHop, NextHopGroup},
    net::{from_bytes, octets},
};
use rtnetlink::packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_REPLACE};

use super::connection::Netlink;
use crate::{
    netfilter::nest,
    socket::{Message, Result, attribute, word},
};

pub(super) const NEW: u16 = 104;
pub(super) const DELETE: u16 = 105;
const GET: u16 = 106;
const HEADER: usize = 8;

const ID: u16 = 1;
const GROUP: u16 = 2;
const GROUP_TYPE: u16 = 3;
const DEVICE: u16 = 5;
const GATEWAY: u16 = 6;
const RESILIENCE: u16 = 12;

/// One of berth's, which its ID shows. Its protocol cannot change, so it may be from another `--route-protocol`.
pub(super) fn read(message: Message) -> Option<Item> {
    let value = |kind| attribute(message.attributes(HEADER), kind);
    let id = word(value(ID)?, 0)?;
    let Some(members) = value(GROUP) else {
        let hop = NextHop { id, device: word(value(DEVICE)?, 0)?, via: value(GATEWAY).and_then(from_bytes) };
        return hop.is_berths().then_some(Item::NextHop(hop));
    };
    let group = NextHopGroup::of(members.chunks(8).filter_map(|member| word(member, 0)));
    (group.id == id && value(RESILIENCE).is_some()).then_some(Item::Group(group))
}

fn body(family: i32, protocol: u8, flags: u32, attributes: &[(u16, &[u8])]) -> Vec<u8> {
    [[family as u8, 0, protocol, 0].as_slice(), &flags.to_ne_bytes(), &nest(attributes)].concat()
}

impl Netlink {
    pub(super) fn put_next_hop(&mut self, NextHop { id, device, via }: &NextHop) -> Result<()> {
        const ONLINK: u32 = 4;
        let (id, device, via) = (id.to_ne_bytes(), device.to_ne_bytes(), via.map(octets));
        let mut attributes = vec![(ID, id.as_slice()), (DEVICE, &device)];
        attributes.extend(via.as_deref().map(|via| (GATEWAY, via)));
        let body = body(libc::AF_INET, self.protocol, if via.is_some() { ONLINK } else { 0 }, &attributes);
        self.socket.request(NEW, NLM_F_CREATE | NLM_F_REPLACE, &body, |_| Some(())).map(drop)
    }

    /// The group is a resilient one with a single bucket, which goes to its heaviest member and so gives it every packet.
    pub(super) fn put_group(&mut self, group: &NextHopGroup) -> Result<()> {
        const RESILIENT: u16 = 1;
        const BUCKETS: u16 = 1;
        const IDLE_TIMER: u16 = 2;
        let weights = std::iter::once(u8::MAX).chain(std::iter::repeat(0));
        let members = group.members().zip(weights).flat_map(|(id, weight)| [id.to_ne_bytes(), [weight, 0, 0, 0]]);
        // With no idle time, the bucket returns to the first member as soon as that is back.
        let resilience = nest(&[(BUCKETS, &1_u16.to_ne_bytes()), (IDLE_TIMER, &0_u32.to_ne_bytes())]);
        let attributes: [(u16, &[u8]); 4] = [
            (ID, &group.id.to_ne_bytes()),
            (GROUP, &members.flatten().collect::<Vec<u8>>()),
            (GROUP_TYPE, &RESILIENT.to_ne_bytes()),
            (RESILIENCE | NLA_F_NESTED, &resilience),
        ];
        let body = body(libc::AF_UNSPEC, self.protocol, 0, &attributes);
        self.socket.request(NEW, NLM_F_CREATE | NLM_F_REPLACE, &body, |_| Some(())).map(drop)
    }

    pub(super) fn remove_next_hop(&mut self, id: u32) -> Result<()> {
        self.socket.request(DELETE, 0, &body(libc::AF_UNSPEC, 0, 0, &[(ID, &id.to_ne_bytes())]), |_| Some(())).map(drop)
    }

    /// berth's next hops and groups.
    pub(super) fn next_hops(&mut self) -> Result<Vec<Item>> {
        self.socket.dump(GET, &body(libc::AF_UNSPEC, 0, 0, &[]), read)
    }
}
