//! Writes and removes VXLAN's headers, as the tunnel's device would. `O` is the outer family and `F` the inner.

use berth_ebpf_types::{Lease, UDP, V4, V6, Wrapper};

use crate::{
    checksum::fold,
    family::{Family, Ipv4, Ipv6},
    maps,
    packet::{ETHERNET, PROTO_UDP, Packet, Skb},
};

/// The first half of the VXLAN header, with only the flag that says that there is a VNI.
const FLAGS: u32 = 0x0800_0000_u32.to_be();
/// The UDP, VXLAN and inner Ethernet headers.
const TAIL: usize = 8 + 8 + ETHERNET;

const NOT_ECT: u8 = 0;
const ECT_1: u8 = 1;
const ECT_0: u8 = 2;
const CE: u8 = 3;

// Flags of `bpf_skb_adjust_room`. aya's bindings lack the newer ones.
const FIXED_GSO: u64 = 1 << 0;
const ENCAP_L3: [u64; 2] = [1 << 1, 1 << 2];
const ENCAP_L4_UDP: u64 = 1 << 4;
const NO_CSUM_RESET: u64 = 1 << 5;
const ENCAP_L2_ETH: u64 = 1 << 6 | (ETHERNET as u64) << 56;
const DECAP_L3: [u64; 2] = [1 << 7, 1 << 8];
const DECAP_L4_UDP: u64 = 1 << 10;

/// What follows the outer UDP header.
#[derive(Clone, Copy)]
pub struct Header {
    pub vni: u32,
    pub macs: [u32; 3],
    pub ether_type: u32,
}

/// How many bytes the tunnel adds.
#[inline(always)]
pub const fn overhead<const M: usize, O: Family<M>>() -> usize {
    O::TRANSPORT - ETHERNET + TAIL
}

/// None unless `outer` is a whole VXLAN datagram with no extension.
#[inline(always)]
pub fn header<const M: usize, O: Family<M>>(skb: Skb, outer: &Packet<M>) -> Option<Header> {
    let frame = skb.skip(O::TRANSPORT).frame::<TAIL>()?;
    let is_vxlan = outer.key.device & UDP != 0 && frame.get::<u32>(8) == FLAGS && outer.is_whole::<O>(skb);
    is_vxlan.then(|| Header {
        vni: frame.get(12),
        macs: [frame.get(16), frame.get(20), frame.get(24)],
        ether_type: frame.get::<u16>(28).into(),
    })
}

/// The outer header's ECN field for an inner one's (RFC 6040).
#[inline(always)]
pub fn outer_ecn(inner_tos: u8) -> u8 {
    if inner_tos & CE == CE { ECT_0 } else { inner_tos & CE }
}

/// What becomes of the inner ECN field. None if the packet must be dropped.
#[inline(always)]
pub fn inner_ecn(outer_tos: u8, inner_tos: u8) -> Option<u8> {
    match (outer_tos & CE, inner_tos & CE) {
        (CE, NOT_ECT) => None,
        (CE, _) => Some(CE),
        (ECT_1, ECT_0) => Some(ECT_1),
        (_, inner) => Some(inner),
    }
}

/// Wraps a packet that has been forwarded. False leaves it as it is, for the tunnel's device, and None half rewritten.
#[inline(always)]
pub fn wrap<const N: usize, F: Family<N>>(
    skb: Skb,
    packet: &Packet<N>,
    lease: &Lease<N>,
    wrapper: &Wrapper,
) -> Option<bool> {
    let is_gso = skb.gso_size() != 0;
    if !packet.is_whole::<F>(skb) || packet.key.device & UDP != 0 && (is_gso || !has_checksum::<N, F>(skb)) {
        return Some(false);
    }
    let inner = Inner { tos: packet.tos, ether_type: F::ETHER_TYPE as u16, sum: F::implied_sum(skb)? };
    if wrapper.ip[0].to_ne_bytes()[0] >> 4 == 4 {
        wrap_in::<V4, Ipv4>(skb, inner, lease.outer_ports(), wrapper)
    } else if is_gso {
        // The kernel would give the segments no outer checksum, which IPv6 demands.
        Some(false)
    } else {
        wrap_in::<V6, Ipv6>(skb, inner, lease.outer_ports(), wrapper)
    }
}

/// What the outer headers take from the inner packet.
#[derive(Clone, Copy)]
struct Inner {
    tos: u8,
    ether_type: u16,
    sum: u64,
}

#[inline(always)]
fn wrap_in<const M: usize, O: Family<M>>(skb: Skb, inner: Inner, ports: u32, wrapper: &Wrapper) -> Option<bool> {
    let Ok(len) = u16::try_from(skb.len() as usize - ETHERNET + overhead::<M, O>()) else { return Some(false) };
    let (is_gso, id) = (skb.gso_size() != 0, maps::take_ids(skb.gso_segs()).wrapping_add(ports as u16));
    let flags = FIXED_GSO | ENCAP_L3[usize::from(M == V6)] | ENCAP_L4_UDP | ENCAP_L2_ETH;
    if !skb.adjust_room(overhead::<M, O>() as i32, flags) {
        return Some(false);
    }
    skb.set_ethernet(&wrapper.macs, O::ETHER_TYPE)?;
    let [header_sum, address_sum] = O::write_outer(skb, &wrapper.ip, len, outer_ecn(inner.tos), id)?;

    let udp_len = len.wrapping_sub((O::TRANSPORT - ETHERNET) as u16).to_be();
    let [a, b, c] = wrapper.inner_macs;
    let words = [ports, udp_len.into(), FLAGS, wrapper.vni, a, b, c, inner.ether_type.into()];
    let tail_sum: u64 = words.into_iter().map(u64::from).sum();
    let pseudo_header = address_sum + u64::from(u16::from(PROTO_UDP).to_be()) + u64::from(udp_len);
    let checksum = match !fold(pseudo_header + tail_sum + inner.sum) {
        _ if is_gso => 0,
        0 => u16::MAX,
        checksum => checksum,
    };
    let frame = skb.skip(O::TRANSPORT).frame::<TAIL>()?;
    frame.set(0, ports);
    frame.set(4, udp_len);
    frame.set(6, checksum);
    frame.set(8, FLAGS);
    frame.set(12, wrapper.vni);
    skb.skip(overhead::<M, O>()).set_ethernet(&wrapper.inner_macs, inner.ether_type.into())?;
    skb.add_to_received_sum(fold(header_sum + tail_sum + u64::from(checksum)).into());
    Some(true)
}

/// Removes the outer headers, and leaves the MACs to the caller. None leaves the packet as it is, for the stack.
///
/// The outer UDP checksum goes unchecked. The receiver checks the inner one, and all else has been compared with a lease.
#[inline(always)]
pub fn unwrap<const M: usize, O: Family<M>, const N: usize, F: Family<N>>(skb: Skb, inner: &Packet<N>) -> Option<()> {
    let is_gso = skb.gso_size() != 0;
    if inner.key.device & UDP != 0 && (is_gso || !has_checksum::<N, F>(skb.skip(overhead::<M, O>()))) {
        return None;
    }
    let len = -(overhead::<M, O>() as i32);
    let flags = FIXED_GSO | NO_CSUM_RESET | if M == N { 0 } else { DECAP_L3[usize::from(N == V6)] };
    // A kernel that refuses the last flag would go on segmenting the packet as a tunnel's.
    (skb.adjust_room(len, flags | DECAP_L4_UDP) || !is_gso && skb.adjust_room(len, flags)).then_some(())?;
    skb.forget_outer_checksum();
    Some(())
}

#[inline(always)]
fn has_checksum<const N: usize, F: Family<N>>(udp: Skb) -> bool {
    udp.skip(F::TRANSPORT).frame::<8>().is_some_and(|header| header.get::<u16>(6) != 0)
}
