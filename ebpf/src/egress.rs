//! Learns a lease from a packet that the stack has forwarded and nftables has marked.

use berth_ebpf_types::{
    ALWAYS_FITS, INTO_POD, LEASE_NS, Lease, RECEIVED, SLOTS, STACK, TAG_DONE, TAG_NOTED, TAG_WRAPPING, Tuple, UDP, V4,
    V6,
};

use crate::{
    NET, POD, Side, TUNNEL,
    family::{Family, Ipv4, Ipv6},
    leases::{Ways, reverse},
    maps,
    packet::{Packet, Skb},
    tunnel,
};

#[inline(always)]
pub fn run<const SIDE: Side>(skb: Skb) {
    if SIDE == POD {
        maps::count::<RECEIVED, STACK>(skb.ifindex(), skb.len());
    }
    let marked = skb.mark() & maps::mark() != 0;
    if marked {
        skb.set_mark(skb.mark() & !maps::mark());
    } else if skb.tc_index() == TAG_DONE {
        // Redirected, or seen already on a device stacked above this one.
        return;
    }
    let tag = match skb.protocol() {
        Ipv4::ETHER_TYPE => handle::<V4, Ipv4, SIDE>(skb, marked),
        Ipv6::ETHER_TYPE => handle::<V6, Ipv6, SIDE>(skb, marked),
        _ => None,
    };
    skb.set_tc_index(tag.unwrap_or(if SIDE == POD { 0 } else { TAG_DONE }));
}

/// Returns the packet's `tc_index`, if the uplink has more to learn from it.
#[inline(always)]
fn handle<const N: usize, F: Family<N>, const SIDE: Side>(skb: Skb, marked: bool) -> Option<u32> {
    if SIDE == NET && !marked && skb.tc_index() & (TAG_WRAPPING | TAG_NOTED) == TAG_WRAPPING {
        tunnel::learn_wrapping::<N, F>(skb);
        return None;
    }
    let packet = Packet::<N>::parse::<F>(skb)?;
    if marked && packet.is_plain() {
        return learn::<N, F, SIDE>(skb, &packet);
    }
    // A new or closing flow. Its tuple may be one that another pod's leases still use.
    let (reply, epoch) = (reverse::<N, F>(&packet.key, packet.key.device), maps::epoch()?);
    Ways::of::<F>(&reply, epoch)?.revoke_answers::<F>(&reply, epoch);
    None
}

#[inline(always)]
fn learn<const N: usize, F: Family<N>, const SIDE: Side>(skb: Skb, packet: &Packet<N>) -> Option<u32> {
    let tag = skb.tc_index();
    // SAFETY: the value belongs to this CPU.
    let slot = unsafe { &mut (*F::notes().get_ptr_mut(0)?).slots[tag as usize % SLOTS] };
    // Headers alone cannot tell two datagrams apart, and the kernel reuses a packet's address.
    let may_be_noted =
        tag != 0 && slot.tag == tag && slot.key.device == skb.ingress_ifindex() | (packet.key.device & UDP);
    // IPv6 copies a packet to make room for a tunnel's header. Without NAT, the tuple names the flow.
    if !may_be_noted || (slot.skb != skb.address() && !slot.key.same_flow(&packet.key)) {
        return None;
    }
    slot.tag = 0;
    // A rule that marks the packet or rewrites more than NAT does must go on seeing the flow.
    let only_forwarded = slot.fixed == packet.fixed
        && slot.class >> 8 == u16::from(packet.ttl) + 1
        && skb.mark() == 0
        && skb.vlan_present() == 0;
    if !only_forwarded {
        return None;
    }
    let mut lease = Lease {
        key: slot.key,
        to: Tuple { device: skb.ifindex() | if SIDE == POD { INTO_POD } else { 0 }, ..packet.key },
        macs: skb.macs()?,
        max_len: slot.wire_len.max(ALWAYS_FITS),
        class: slot.class,
        expires: slot.arrived + LEASE_NS,
        priority: skb.priority(),
        seal: 0,
    };
    lease.seal = lease.sealed(slot.epoch);
    Ways::store::<F>(&lease, slot.epoch)?;
    if SIDE == TUNNEL { tunnel::note_departure::<N, F>(&lease, slot, tag) } else { None }
}
