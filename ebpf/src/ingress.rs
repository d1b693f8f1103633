//! Repeats a lease, or notes the packet for the egress program.

use aya_ebpf::{
    bindings::{BPF_F_PSEUDO_HDR, TC_ACT_SHOT},
    helpers::{bpf_redirect, bpf_redirect_peer},
};
use berth_ebpf_types::{
    FAST, INTO_POD, Lease, RECEIVED, SENT, SLOTS, STACK, Slot, TAG_DONE, TAG_NOTED, UDP, V4, V6, class,
};

use crate::{
    NEXT,
    family::{Family, Ipv4, Ipv6, difference},
    leases::{self, Ways},
    maps,
    packet::{ETHERNET, Packet, Skb},
};

const PACKET_HOST: u32 = 0;

#[inline(always)]
pub fn run<const POD: bool>(skb: Skb) -> i32 {
    skb.set_tc_index(0);
    // A tagged frame belongs to a VLAN device, and a marked packet to someone's policy.
    let verdict = if skb.pkt_type() != PACKET_HOST || skb.vlan_present() != 0 || skb.mark() != 0 {
        None
    } else {
        match skb.protocol() {
            Ipv4::ETHER_TYPE => handle::<V4, Ipv4>(skb),
            Ipv6::ETHER_TYPE => handle::<V6, Ipv6>(skb),
            _ => None,
        }
    };
    match verdict {
        Some(_) if POD => maps::count::<SENT, FAST>(skb.ifindex(), skb.len()),
        None if POD => maps::count::<SENT, STACK>(skb.ifindex(), skb.len()),
        _ => {}
    }
    verdict.unwrap_or(NEXT)
}

/// None leaves the packet, unchanged, to the stack.
#[inline(always)]
fn handle<const N: usize, F: Family<N>>(skb: Skb) -> Option<i32> {
    let packet = Packet::<N>::parse::<F>(skb)?;
    let epoch = maps::epoch()?;
    let mut ways = Ways::of::<F>(&packet.key, epoch)?;
    if !packet.is_plain() {
        ways.revoke(&packet.key);
        if packet.is_reset() {
            maps::count_reset();
        }
        return None;
    }
    let now = leases::now();
    let wire_len = u16::try_from(packet.wire_len).ok()?;
    let class = class(packet.ttl, packet.tos);
    // The stack has just forwarded this size and TTL, so neither needs a check of its own.
    if let Some(lease) = ways.find(&packet.key, epoch, now)
        && wire_len <= lease.max_len
        && class == lease.class
    {
        return repeat::<N, F>(skb, &lease).or_else(|| {
            maps::count_drop();
            Some(TC_ACT_SHOT)
        });
    }

    // SAFETY: the value belongs to this CPU.
    let notes = unsafe { &mut *F::notes().get_ptr_mut(0)? };
    notes.serial += 1;
    let tag = TAG_NOTED | (notes.serial as u32 % TAG_NOTED);
    notes.slots[tag as usize % SLOTS] =
        Slot { key: packet.key, skb: skb.address(), epoch, arrived: now, fixed: packet.fixed, tag, wire_len, class };
    skb.set_tc_index(tag);
    None
}

/// None if the packet was left half rewritten.
#[inline(always)]
fn repeat<const N: usize, F: Family<N>>(skb: Skb, lease: &Lease<N>) -> Option<i32> {
    let (from, to) = (&lease.key, &lease.to);
    let udp = from.device & UDP != 0;
    let checksum = F::TRANSPORT + if udp { 6 } else { 16 };
    let mut change = 0;
    if !from.same_addresses(to) {
        change = difference(&from.addresses, &to.addresses);
        skb.replace_checksum(checksum, 0, change, BPF_F_PSEUDO_HDR, udp).then_some(())?;
    }
    if from.ports != to.ports {
        skb.replace_checksum(checksum, from.ports, to.ports, size_of::<u32>() as u32, udp).then_some(())?;
    }
    F::forward(skb, to, change)?;
    let frame = skb.frame::<ETHERNET>()?;
    frame.set(0, lease.macs[0]);
    frame.set(4, lease.macs[1]);
    frame.set(8, lease.macs[2]);

    let ifindex = to.device & !INTO_POD;
    let verdict = if to.device & INTO_POD != 0 {
        maps::count::<RECEIVED, FAST>(ifindex, skb.len());
        // SAFETY: the helper takes any index; a device that has gone drops the packet.
        unsafe { bpf_redirect_peer(ifindex, 0) }
    } else {
        skb.set_priority(lease.priority);
        skb.set_tc_index(TAG_DONE);
        // SAFETY: as above.
        unsafe { bpf_redirect(ifindex, 0) }
    };
    Some(verdict as i32)
}
