//! All that differs between IPv4 and IPv6.

use aya_ebpf::maps::{Array, PerCpuArray};
use berth_ebpf_types::{Arrivals, Bucket, Notes, Tuple, V4, V6, Wrapping};

use crate::{
    checksum::{fold, halves},
    maps,
    packet::{ETHERNET, Skb},
};

/// An IP header, and the ports behind it.
pub struct Header<const N: usize> {
    pub addresses: [u64; N],
    pub ports: u32,
    pub protocol: u8,
    pub ttl: u8,
    pub tos: u8,
    /// The packet's length from this header on.
    pub len: u32,
    pub fixed: u64,
}

pub trait Family<const N: usize> {
    /// In network order.
    const ETHER_TYPE: u32;
    /// The offset of the TCP or UDP header in the frame.
    const TRANSPORT: usize;

    fn leases() -> &'static Array<Bucket<N>>;
    fn notes() -> &'static PerCpuArray<Notes<N>>;
    fn wrapping() -> &'static PerCpuArray<Wrapping<N>>;
    fn arrivals() -> &'static PerCpuArray<Arrivals<N>>;
    /// None for options and fragments. Extension headers show as another protocol.
    fn header(skb: Skb) -> Option<Header<N>>;
    fn tcp_offset_and_flags(skb: Skb) -> Option<[u8; 2]>;
    fn swap(addresses: &[u64; N]) -> [u64; N];
    /// Whether two tuples have the same source address and port.
    fn same_source(a: &Tuple<N>, b: &Tuple<N>) -> bool;
    /// Writes the addresses and ports, and lowers the TTL. `change` is the addresses' checksum difference.
    fn forward(skb: Skb, to: &Tuple<N>, change: u32) -> Option<()>;
    fn set_ecn(skb: Skb, ecn: u8) -> Option<()>;
    fn is_header_intact(skb: Skb) -> bool;
    /// The sum of the whole packet once its checksums are right. The header alone gives it.
    fn implied_sum(skb: Skb) -> Option<u64>;
    /// The IP header, as a [`Wrapper`](berth_ebpf_types::Wrapper) keeps it.
    fn outer_template(skb: Skb) -> Option<[u64; 5]>;
    /// `len` counts this header. Returns the sums of the header and of its addresses.
    fn write_outer(skb: Skb, template: &[u64; 5], len: u16, ecn: u8, id: u16) -> Option<[u64; 2]>;
}

const IP: usize = ETHERNET;
const SOURCE_PORT: u32 = 0xffff_0000_u32.to_be();

pub struct Ipv4;

impl Family<V4> for Ipv4 {
    const ETHER_TYPE: u32 = 0x0800_u16.to_be() as u32;
    const TRANSPORT: usize = IP + 20;

    #[inline(always)]
    fn leases() -> &'static Array<Bucket<V4>> {
        &maps::LEASES4
    }

    #[inline(always)]
    fn notes() -> &'static PerCpuArray<Notes<V4>> {
        &maps::NOTES4
    }

    #[inline(always)]
    fn wrapping() -> &'static PerCpuArray<Wrapping<V4>> {
        &maps::WRAPPING4
    }

    #[inline(always)]
    fn arrivals() -> &'static PerCpuArray<Arrivals<V4>> {
        &maps::ARRIVALS4
    }

    #[inline(always)]
    fn header(skb: Skb) -> Option<Header<V4>> {
        const FRAGMENT: u16 = 0x3fff_u16.to_be();
        let frame = skb.frame::<{ Self::TRANSPORT + 8 }>()?;
        if frame.get::<u8>(IP) != 0x45 || frame.get::<u16>(IP + 6) & FRAGMENT != 0 {
            return None;
        }
        Some(Header {
            addresses: [frame.get(IP + 12)],
            ports: frame.get(Self::TRANSPORT),
            protocol: frame.get(IP + 9),
            ttl: frame.get(IP + 8),
            tos: frame.get(IP + 1),
            len: u16::from_be(frame.get(IP + 2)).into(),
            fixed: frame.get(IP),
        })
    }

    #[inline(always)]
    fn tcp_offset_and_flags(skb: Skb) -> Option<[u8; 2]> {
        Some(skb.frame::<{ Self::TRANSPORT + 20 }>()?.get::<u16>(Self::TRANSPORT + 12).to_ne_bytes())
    }

    #[inline(always)]
    fn swap(addresses: &[u64; V4]) -> [u64; V4] {
        [addresses[0].rotate_left(32)]
    }

    #[inline(always)]
    fn same_source(a: &Tuple<V4>, b: &Tuple<V4>) -> bool {
        const SOURCE: u64 = 0xffff_ffff_0000_0000_u64.to_be();
        (a.addresses[0] ^ b.addresses[0]) & SOURCE | u64::from((a.ports ^ b.ports) & SOURCE_PORT) == 0
    }

    #[inline(always)]
    fn forward(skb: Skb, to: &Tuple<V4>, change: u32) -> Option<()> {
        let frame = skb.frame::<{ Self::TRANSPORT + 8 }>()?;
        frame.set(IP + 8, frame.get::<u8>(IP + 8).wrapping_sub(1));
        frame.set(IP + 12, to.addresses[0]);
        frame.set(Self::TRANSPORT, to.ports);
        // RFC 1624: the complement of the sum of the old complement and the differences.
        let sum = u64::from(!frame.get::<u16>(IP + 10)) + u64::from(change) + u64::from(!0x0100_u16.to_be());
        frame.set(IP + 10, !fold(sum));
        Some(())
    }

    #[inline(always)]
    fn set_ecn(skb: Skb, ecn: u8) -> Option<()> {
        let frame = skb.frame::<{ Self::TRANSPORT }>()?;
        let old = frame.get::<u16>(IP);
        let new = old & !3_u16.to_be() | u16::from(ecn).to_be();
        frame.set(IP, new);
        frame.set(IP + 10, !fold(u64::from(!frame.get::<u16>(IP + 10)) + u64::from(!old) + u64::from(new)));
        Some(())
    }

    #[inline(always)]
    fn is_header_intact(skb: Skb) -> bool {
        skb.frame::<{ Self::TRANSPORT }>().is_some_and(|frame| {
            fold(halves(frame.get(IP)) + halves(frame.get(IP + 8)) + u64::from(frame.get::<u32>(IP + 16))) == u16::MAX
        })
    }

    #[inline(always)]
    fn implied_sum(skb: Skb) -> Option<u64> {
        let frame = skb.frame::<{ Self::TRANSPORT }>()?;
        let (protocol, len) = (u16::from(frame.get::<u8>(IP + 9)), u16::from_be(frame.get(IP + 2)).wrapping_sub(20));
        // The header sums to zero, and the rest to the complement of the pseudo-header.
        Some(halves(!frame.get::<u64>(IP + 12)) + u64::from(!protocol.to_be()) + u64::from(!len.to_be()))
    }

    #[inline(always)]
    fn outer_template(skb: Skb) -> Option<[u64; 5]> {
        let frame = skb.frame::<{ Self::TRANSPORT }>()?;
        let first = frame.get::<u64>(IP) & 0xfffc_0000_0000_ffff_u64.to_be();
        Some([first, frame.get::<u16>(IP + 8).into(), frame.get(IP + 12), 0, 0])
    }

    #[inline(always)]
    fn write_outer(skb: Skb, template: &[u64; 5], len: u16, ecn: u8, id: u16) -> Option<[u64; 2]> {
        let (frame, &[first, ttl_and_protocol, addresses, ..]) = (skb.frame::<{ Self::TRANSPORT }>()?, template);
        let first = first | (u64::from(ecn) << 48 | u64::from(len) << 32 | u64::from(id) << 16).to_be();
        frame.set(IP, first);
        frame.set(IP + 8, ttl_and_protocol as u16);
        frame.set(IP + 10, !fold(halves(first) + ttl_and_protocol + halves(addresses)));
        frame.set(IP + 12, addresses);
        Some([0, halves(addresses)])
    }
}

pub struct Ipv6;

impl Family<V6> for Ipv6 {
    const ETHER_TYPE: u32 = 0x86dd_u16.to_be() as u32;
    const TRANSPORT: usize = IP + 40;

    #[inline(always)]
    fn leases() -> &'static Array<Bucket<V6>> {
        &maps::LEASES6
    }

    #[inline(always)]
    fn notes() -> &'static PerCpuArray<Notes<V6>> {
        &maps::NOTES6
    }

    #[inline(always)]
    fn wrapping() -> &'static PerCpuArray<Wrapping<V6>> {
        &maps::WRAPPING6
    }

    #[inline(always)]
    fn arrivals() -> &'static PerCpuArray<Arrivals<V6>> {
        &maps::ARRIVALS6
    }

    #[inline(always)]
    fn header(skb: Skb) -> Option<Header<V6>> {
        const HOP_LIMIT: u64 = 0xff_u64.to_be();
        let frame = skb.frame::<{ Self::TRANSPORT + 8 }>()?;
        let first = u16::from_be(frame.get(IP));
        if first >> 12 != 6 {
            return None;
        }
        Some(Header {
            addresses: [frame.get(IP + 8), frame.get(IP + 16), frame.get(IP + 24), frame.get(IP + 32)],
            ports: frame.get(Self::TRANSPORT),
            protocol: frame.get(IP + 6),
            ttl: frame.get(IP + 7),
            tos: (first >> 4) as u8,
            len: u32::from(u16::from_be(frame.get(IP + 4))) + 40,
            fixed: frame.get::<u64>(IP) & !HOP_LIMIT,
        })
    }

    #[inline(always)]
    fn tcp_offset_and_flags(skb: Skb) -> Option<[u8; 2]> {
        Some(skb.frame::<{ Self::TRANSPORT + 20 }>()?.get::<u16>(Self::TRANSPORT + 12).to_ne_bytes())
    }

    #[inline(always)]
    fn swap(addresses: &[u64; V6]) -> [u64; V6] {
        [addresses[2], addresses[3], addresses[0], addresses[1]]
    }

    #[inline(always)]
    fn same_source(a: &Tuple<V6>, b: &Tuple<V6>) -> bool {
        let port = u64::from((a.ports ^ b.ports) & SOURCE_PORT);
        (a.addresses[0] ^ b.addresses[0]) | (a.addresses[1] ^ b.addresses[1]) | port == 0
    }

    #[inline(always)]
    fn forward(skb: Skb, to: &Tuple<V6>, change: u32) -> Option<()> {
        let frame = skb.frame::<{ Self::TRANSPORT + 8 }>()?;
        frame.set(IP + 7, frame.get::<u8>(IP + 7).wrapping_sub(1));
        frame.set(IP + 8, to.addresses[0]);
        frame.set(IP + 16, to.addresses[1]);
        frame.set(IP + 24, to.addresses[2]);
        frame.set(IP + 32, to.addresses[3]);
        frame.set(Self::TRANSPORT, to.ports);
        // No header checksum cancels these changes in a NIC's sum of the packet, as it does in IPv4.
        skb.add_to_received_sum(change + u32::from(!1_u16.to_be()));
        Some(())
    }

    #[inline(always)]
    fn set_ecn(skb: Skb, ecn: u8) -> Option<()> {
        let frame = skb.frame::<{ Self::TRANSPORT }>()?;
        let old = frame.get::<u16>(IP);
        let new = old & !0x30_u16.to_be() | (u16::from(ecn) << 4).to_be();
        frame.set(IP, new);
        skb.add_to_received_sum(u32::from(!old) + u32::from(new));
        Some(())
    }

    #[inline(always)]
    fn is_header_intact(_: Skb) -> bool {
        true
    }

    #[inline(always)]
    fn implied_sum(skb: Skb) -> Option<u64> {
        let frame = skb.frame::<{ Self::TRANSPORT }>()?;
        // The pseudo-header cancels the addresses, the length and the protocol.
        Some(
            u64::from(frame.get::<u32>(IP))
                + u64::from(frame.get::<u16>(IP + 6))
                + u64::from(!u16::from(frame.get::<u8>(IP + 6)).to_be()),
        )
    }

    #[inline(always)]
    fn outer_template(skb: Skb) -> Option<[u64; 5]> {
        let frame = skb.frame::<{ Self::TRANSPORT }>()?;
        let first = frame.get::<u64>(IP) & 0xffcf_ffff_0000_ffff_u64.to_be();
        Some([first, frame.get(IP + 8), frame.get(IP + 16), frame.get(IP + 24), frame.get(IP + 32)])
    }

    #[inline(always)]
    fn write_outer(skb: Skb, template: &[u64; 5], len: u16, ecn: u8, _: u16) -> Option<[u64; 2]> {
        let (frame, &[first, a, b, c, d]) = (skb.frame::<{ Self::TRANSPORT }>()?, template);
        let first = first | (u64::from(ecn) << 52 | u64::from(len.wrapping_sub(40)) << 16).to_be();
        frame.set(IP, first);
        frame.set(IP + 8, a);
        frame.set(IP + 16, b);
        frame.set(IP + 24, c);
        frame.set(IP + 32, d);
        let addresses = halves(a) + halves(b) + halves(c) + halves(d);
        Some([halves(first) + addresses, addresses])
    }
}
