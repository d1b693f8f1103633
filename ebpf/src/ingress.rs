//! Repeats a lease, or notes the packet for the egress program.

use aya_ebpf::{
    bindings::{BPF_F_PSEUDO_HDR, TC_ACT_SHOT},
    helpers::{bpf_redirect, bpf_redirect_peer},
};
use berth_ebpf_types::{
    FAST, INTO_POD, Lease, RECEIVED, SENT, SLOTS, STACK, Slot, TAG_DONE, TAG_NOTED, UDP, UNWRAPS, V4, V6, WRAPS,
    Wrapper, class,
};

use crate::{
    NET, NEXT, POD, Side, TUNNEL,
    checksum::difference,
    family::{Family, Ipv4, Ipv6},
    leases::{self, Ways},
    maps,
    packet::{Packet, Skb},
    tunnel, vxlan,
};

const PACKET_HOST: u32 = 0;

/// When a packet is judged.
#[derive(Clone, Copy)]
struct Moment {
    epoch: u64,
    now: u64,
}

/// Its two steps are functions apart, since kernel 6.1 allows a chain of calls only 512 bytes of stack.
#[inline(always)]
pub fn run_on_tunnel(skb: Skb) -> i32 {
    #[inline(never)]
    fn repeat_or_note(skb: Skb) -> i32 {
        run::<TUNNEL>(skb)
    }
    if is_eligible(skb) {
        tunnel::learn_unwrapping::<V4, Ipv4>(skb);
        tunnel::learn_unwrapping::<V6, Ipv6>(skb);
    }
    repeat_or_note(skb)
}

/// A tagged frame belongs to a VLAN device, and a marked packet to someone's policy.
#[inline(always)]
fn is_eligible(skb: Skb) -> bool {
    skb.pkt_type() == PACKET_HOST && skb.vlan_present() == 0 && skb.mark() == 0
}

#[inline(always)]
pub fn run<const SIDE: Side>(skb: Skb) -> i32 {
    let len = skb.len();
    let is_eligible = is_eligible(skb);
    skb.set_tc_index(0);
    let verdict = match skb.protocol() {
        Ipv4::ETHER_TYPE if is_eligible => handle::<V4, Ipv4, SIDE>(skb),
        Ipv6::ETHER_TYPE if is_eligible => handle::<V6, Ipv6, SIDE>(skb),
        _ => None,
    };
    match verdict {
        Some(_) if SIDE == POD => maps::count::<SENT, FAST>(skb.ifindex(), len),
        None if SIDE == POD => maps::count::<SENT, STACK>(skb.ifindex(), len),
        _ => {}
    }
    verdict.unwrap_or(NEXT)
}

/// None leaves the packet, unchanged, to the stack.
#[inline(always)]
fn handle<const N: usize, F: Family<N>, const SIDE: Side>(skb: Skb) -> Option<i32> {
    let packet = Packet::<N>::parse::<F>(skb)?;
    let epoch = maps::epoch()?;
    if !packet.is_plain() {
        Ways::of::<F>(&packet.key, epoch)?.revoke(&packet.key);
        if packet.is_reset() {
            maps::count_reset();
        }
        return None;
    }
    let moment = Moment { epoch, now: leases::now() };
    if let Some(lease) = lease_for::<N, F>(&packet, moment) {
        if lease.class & (WRAPS | UNWRAPS) == 0 {
            return Some(or_drop(repeat::<N, F>(skb, &lease)));
        }
        if lease.class & UNWRAPS != 0 {
            // Its inner packet may lack a lease, but the outer one needs no note.
            return if SIDE == NET { repeat_unwrapping::<N, F>(skb, &packet, &lease, moment) } else { None };
        }
        // No lease leads from the tunnel back into it.
        if SIDE != TUNNEL
            && let Some(wrapper) = maps::wrapper(lease.wrapper())
        {
            return Some(or_drop(repeat_wrapping::<N, F>(skb, &packet, &lease, &wrapper)));
        }
    }
    note::<N, F, SIDE>(skb, &packet, moment);
    None
}

#[inline(always)]
fn lease_for<const N: usize, F: Family<N>>(packet: &Packet<N>, Moment { epoch, now }: Moment) -> Option<Lease<N>> {
    let lease = Ways::of::<F>(&packet.key, epoch)?.find(&packet.key, epoch, now)?;
    // The stack has just forwarded this size and TTL, so neither needs a check of its own.
    let is_alike = lease.class & !(WRAPS | UNWRAPS) == class(packet.ttl, packet.tos);
    (is_alike && packet.wire_len <= lease.max_len.into()).then_some(lease)
}

#[inline(always)]
fn note<const N: usize, F: Family<N>, const SIDE: Side>(skb: Skb, packet: &Packet<N>, moment: Moment) -> Option<()> {
    let (wire_len, class) = (u16::try_from(packet.wire_len).ok()?, class(packet.ttl, packet.tos));
    // SAFETY: the value belongs to this CPU.
    let notes = unsafe { &mut *F::notes().get_ptr_mut(0)? };
    notes.serial += 1;
    let (tag, Moment { epoch, now: arrived }) = (TAG_NOTED | (notes.serial as u32 % TAG_NOTED), moment);
    let slot = &mut notes.slots[tag as usize % SLOTS];
    *slot = Slot { key: packet.key, skb: skb.address(), epoch, arrived, fixed: packet.fixed, tag, wire_len, class };
    skb.set_tc_index(tag);
    if SIDE == NET { tunnel::note_arrival::<N, F>(skb, packet, slot) } else { None }
}

/// For a packet that was left half rewritten.
#[inline(always)]
fn or_drop(verdict: Option<i32>) -> i32 {
    verdict.unwrap_or_else(|| {
        maps::count_drop();
        TC_ACT_SHOT
    })
}

#[inline(always)]
fn repeat<const N: usize, F: Family<N>>(skb: Skb, lease: &Lease<N>) -> Option<i32> {
    forward::<N, F>(skb, lease)?;
    skb.set_ethernet(&lease.macs, F::ETHER_TYPE)?;
    if lease.to.device & INTO_POD == 0 {
        return Some(send(skb, lease.to.device, lease.priority));
    }
    let ifindex = lease.to.device & !INTO_POD;
    maps::count::<RECEIVED, FAST>(ifindex, skb.len());
    // SAFETY: the helper takes any index; a device that has gone drops the packet.
    Some(unsafe { bpf_redirect_peer(ifindex, 0) } as i32)
}

#[inline(always)]
fn repeat_wrapping<const N: usize, F: Family<N>>(
    skb: Skb,
    packet: &Packet<N>,
    lease: &Lease<N>,
    wrapper: &Wrapper,
) -> Option<i32> {
    forward::<N, F>(skb, lease)?;
    if vxlan::wrap::<N, F>(skb, packet, lease, wrapper)? {
        return Some(send(skb, wrapper.device, lease.priority));
    }
    skb.set_ethernet(&wrapper.inner_macs, F::ETHER_TYPE)?;
    Some(send(skb, lease.to.device, lease.priority))
}

/// None leaves the packet, unchanged, to the stack.
#[inline(always)]
fn repeat_unwrapping<const M: usize, O: Family<M>>(
    skb: Skb,
    outer: &Packet<M>,
    lease: &Lease<M>,
    moment: Moment,
) -> Option<i32> {
    // A NIC may leave all but the outer headers in pages. This is enough for IPv6 and TCP.
    skb.pull(vxlan::overhead::<M, O>() + Ipv6::TRANSPORT + 20);
    let header = vxlan::header::<M, O>(skb, outer)?;
    let [a, b, c] = header.macs;
    let differs = (header.vni ^ lease.vni()) | (a ^ lease.macs[0]) | (b ^ lease.macs[1]) | (c ^ lease.macs[2]);
    if differs != 0 || !O::is_header_intact(skb) {
        return None;
    }
    match header.ether_type {
        Ipv4::ETHER_TYPE => repeat_inner::<M, O, V4, Ipv4>(skb, lease.to.device, outer.tos, moment),
        Ipv6::ETHER_TYPE => repeat_inner::<M, O, V6, Ipv6>(skb, lease.to.device, outer.tos, moment),
        _ => None,
    }
}

#[inline(always)]
fn repeat_inner<const M: usize, O: Family<M>, const N: usize, F: Family<N>>(
    skb: Skb,
    tunnel: u32,
    outer_tos: u8,
    moment: Moment,
) -> Option<i32> {
    let mut packet = Packet::<N>::parse::<F>(skb.skip(vxlan::overhead::<M, O>())).filter(Packet::is_plain)?;
    packet.key.device = tunnel | packet.key.device & UDP;
    let lease = lease_for::<N, F>(&packet, moment).filter(|lease| lease.class & (WRAPS | UNWRAPS) == 0)?;
    let ecn = vxlan::inner_ecn(outer_tos, packet.tos)?;
    vxlan::unwrap::<M, O, N, F>(skb, &packet)?;
    let is_marked = ecn == packet.tos & 3 || F::set_ecn(skb, ecn).is_some();
    Some(or_drop(if is_marked { repeat::<N, F>(skb, &lease) } else { None }))
}

/// Translates the packet and lowers its TTL.
#[inline(always)]
fn forward<const N: usize, F: Family<N>>(skb: Skb, Lease { key: from, to, .. }: &Lease<N>) -> Option<()> {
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
    F::forward(skb, to, change)
}

#[inline(always)]
fn send(skb: Skb, ifindex: u32, priority: u32) -> i32 {
    skb.set_priority(priority);
    skb.set_tc_index(TAG_DONE);
    // SAFETY: the helper takes any index; a device that has gone drops the packet.
    unsafe { bpf_redirect(ifindex, 0) as i32 }
}
