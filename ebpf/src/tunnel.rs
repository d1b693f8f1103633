//! Learns the outer headers from packets that the stack has just sent into the tunnel, or accepted from it.
//!
//! So the host's routes, its firewall and the tunnel's guard judge the outer packet once in every lease.

use berth_ebpf_types::{
    ALWAYS_FITS, ARRIVALS, LEASE_NS, Lease, Slot, TAG_NOTED, TAG_WRAPPING, UNWRAPS, V4, V6, WRAPS, Wrapper, Wrapping,
};

use crate::{
    family::{Family, Ipv4, Ipv6},
    leases::Ways,
    maps,
    packet::{Packet, Skb},
    vxlan::{self, Header},
};

/// At the tunnel's device, for a packet that has earned `lease`. Returns its new `tc_index`.
#[inline(always)]
pub fn note_departure<const N: usize, F: Family<N>>(lease: &Lease<N>, slot: &Slot<N>, tag: u32) -> Option<u32> {
    let tag = (tag % TAG_NOTED) | TAG_WRAPPING;
    let noted = Wrapping { lease: *lease, epoch: slot.epoch, tag, wire_len: slot.wire_len.into() };
    // SAFETY: the value belongs to this CPU.
    unsafe { *F::wrapping().get_ptr_mut(0)? = noted };
    Some(tag)
}

/// At an uplink, for what the tunnel's device has made of a noted packet.
#[inline(always)]
pub fn learn_wrapping<const M: usize, O: Family<M>>(skb: Skb) -> Option<()> {
    let outer = Packet::<M>::parse::<O>(skb)?;
    let header = vxlan::header::<M, O>(skb, &outer)?;
    // A rule that marks the outer packet must go on seeing the flow.
    if skb.mark() != 0 || skb.vlan_present() != 0 {
        return None;
    }
    let wrapper = Wrapper {
        ip: O::outer_template(skb)?,
        macs: skb.macs()?,
        device: skb.ifindex(),
        inner_macs: header.macs,
        vni: header.vni,
    };
    let inner = skb.skip(vxlan::overhead::<M, O>());
    match header.ether_type {
        Ipv4::ETHER_TYPE => add_wrapper::<V4, Ipv4>(inner, &wrapper, outer.key.ports, outer.tos),
        Ipv6::ETHER_TYPE => add_wrapper::<V6, Ipv6>(inner, &wrapper, outer.key.ports, outer.tos),
        _ => None,
    }
}

#[inline(always)]
fn add_wrapper<const N: usize, F: Family<N>>(inner: Skb, wrapper: &Wrapper, ports: u32, tos: u8) -> Option<()> {
    let packet = Packet::<N>::parse::<F>(inner)?;
    // SAFETY: the value belongs to this CPU.
    let Wrapping { lease, epoch, tag, wire_len } = unsafe { &mut *F::wrapping().get_ptr_mut(0)? };
    let is_noted = *tag == inner.tc_index()
        && lease.to.ports == packet.key.ports
        && lease.to.same_addresses(&packet.key)
        && *wire_len == packet.wire_len;
    if !is_noted || inner.priority() != lease.priority || tos & 3 != vxlan::outer_ecn(packet.tos) {
        return None;
    }
    *tag = 0;
    lease.set_wrapper(maps::keep_wrapper(wrapper)?, ports);
    lease.class |= WRAPS;
    lease.max_len = (*wire_len as u16).max(ALWAYS_FITS - vxlan::overhead::<V6, Ipv6>() as u16);
    lease.seal = lease.sealed(*epoch);
    Ways::store::<F>(lease, *epoch)
}

/// At an uplink, for a packet that `slot` notes on its way into the stack.
#[inline(always)]
pub fn note_arrival<const M: usize, O: Family<M>>(skb: Skb, outer: &Packet<M>, slot: &Slot<M>) -> Option<()> {
    let Header { vni, .. } = vxlan::header::<M, O>(skb, outer)?;
    // SAFETY: the value belongs to this CPU.
    let arrivals = unsafe { &mut *O::arrivals().get_ptr_mut(0)? };
    arrivals[slot.tag as usize % ARRIVALS] = Slot { fixed: vni.into(), ..*slot };
    Some(())
}

/// At the tunnel's device, for what the stack has unwrapped.
#[inline(always)]
pub fn learn_unwrapping<const M: usize, O: Family<M>>(skb: Skb) -> Option<()> {
    let tag = skb.tc_index();
    // SAFETY: the value belongs to this CPU.
    let slot = unsafe { &mut (*O::arrivals().get_ptr_mut(0)?)[tag as usize % ARRIVALS] };
    if tag == 0 || slot.tag != tag || slot.skb != skb.address() {
        return None;
    }
    slot.tag = 0;
    let mut lease = Lease {
        key: slot.key,
        to: slot.key,
        macs: skb.macs()?,
        max_len: u16::MAX,
        class: slot.class | UNWRAPS,
        expires: slot.arrived + LEASE_NS,
        priority: slot.fixed as u32,
        seal: 0,
    };
    lease.to.device = skb.ifindex();
    lease.seal = lease.sealed(slot.epoch);
    Ways::store::<O>(&lease, slot.epoch)
}
