//! All that differs between IPv4 and IPv6.

use aya_ebpf::maps::{Array, PerCpuArray};
use berth_ebpf_types::{Bucket, Notes, Tuple, V4, V6};

use crate::{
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
    /// None for options and fragments. Extension headers show as another protocol.
    fn header(skb: Skb) -> Option<Header<N>>;
    fn tcp_offset_and_flags(skb: Skb) -> Option<[u8; 2]>;
    fn swap(addresses: &[u64; N]) -> [u64; N];
    /// Whether two tuples have the same source address and port.
    fn same_source(a: &Tuple<N>, b: &Tuple<N>) -> bool;
    /// Writes the addresses and ports, and lowers the TTL. `change` is the addresses' checksum difference.
    fn forward(skb: Skb, to: &Tuple<N>, change: u32) -> Option<()>;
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
}

/// What replacing `old` with `new` adds to a ones' complement sum. It fits 16 bits.
#[inline(always)]
pub fn difference<const N: usize>(old: &[u64; N], new: &[u64; N]) -> u32 {
    let halves = |word: u64| (word >> 32) + (word & 0xffff_ffff);
    fold(old.iter().zip(new).map(|(old, new)| halves(!old) + halves(*new)).sum()).into()
}

/// Reduces a ones' complement sum of under 48 bits.
#[inline(always)]
fn fold(sum: u64) -> u16 {
    let sum = (sum & 0xffff) + (sum >> 16 & 0xffff) + (sum >> 32);
    let sum = (sum & 0xffff) + (sum >> 16);
    (sum + (sum >> 16)) as u16
}
