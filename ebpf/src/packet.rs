//! Safe access to a packet, and its parsing.

use core::{arch::asm, mem::offset_of};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_CSUM_LEVEL_DEC, BPF_F_MARK_MANGLED_0, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC},
    helpers::{bpf_csum_level, bpf_csum_update, bpf_l4_csum_replace, bpf_skb_adjust_room, bpf_skb_pull_data},
    programs::TcContext,
};
use berth_ebpf_types::{Tuple, UDP};

use crate::family::Family;

pub const ETHERNET: usize = 14;
const PROTO_TCP: u8 = 6;
pub const PROTO_UDP: u8 = 17;
const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// The program's context, and where in its packet the frame of interest starts.
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff, usize);

// In assembly, since the verifier allows only `context + constant`, and LLVM may compute that sum ahead of time.
macro_rules! field {
    ($skb:expr, $name:ident) => {{
        let value: usize;
        // SAFETY: the context outlives the program.
        unsafe {
            asm!(
                "{} = *(u32 *)({} + {})", lateout(reg) value, in(reg) $skb.0, const offset_of!(__sk_buff, $name),
                options(nostack, readonly),
            )
        };
        value
    }};
}

macro_rules! fields {
    ($($name:ident $(/ $setter:ident)?),*) => {$(
        #[inline(always)]
        pub fn $name(self) -> u32 {
            field!(self, $name) as u32
        }
        $(#[inline(always)]
        pub fn $setter(self, value: u32) {
            // SAFETY: as for reading; tc programs may write this field.
            unsafe {
                asm!(
                    "*(u32 *)({} + {}) = {}", in(reg) self.0, const offset_of!(__sk_buff, $name), in(reg) value as usize,
                    options(nostack),
                )
            }
        })?
    )*};
}

impl Skb {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb, 0)
    }

    /// A view whose frame starts later. `bytes` must be a constant, for the verifier's sake.
    #[inline(always)]
    pub fn skip(self, bytes: usize) -> Self {
        Self(self.0, self.1 + bytes)
    }

    fields!(len, pkt_type, protocol, vlan_present, ifindex, ingress_ifindex, gso_size, gso_segs);
    fields!(mark / set_mark, priority / set_priority, tc_index / set_tc_index);

    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0 as u64
    }

    /// The first `LEN` bytes of the frame. This is the one bounds check.
    #[inline(always)]
    pub fn frame<const LEN: usize>(self) -> Option<Frame<LEN>> {
        let start = field!(self, data);
        (start + self.1 + LEN <= field!(self, data_end)).then_some(Frame((start + self.1) as *mut u8))
    }

    /// The destination MAC, then the source.
    #[inline(always)]
    pub fn macs(self) -> Option<[u32; 3]> {
        self.frame::<ETHERNET>().map(|frame| [frame.get(0), frame.get(4), frame.get(8)])
    }

    #[inline(always)]
    pub fn set_ethernet(self, macs: &[u32; 3], ether_type: u32) -> Option<()> {
        let frame = self.frame::<ETHERNET>()?;
        frame.set(0, macs[0]);
        frame.set(4, macs[1]);
        frame.set(8, macs[2]);
        frame.set(12, ether_type as u16);
        Some(())
    }

    /// Makes the packet's first `len` bytes, or all that it has, readable. Frames taken earlier go stale.
    #[inline(always)]
    pub fn pull(self, len: usize) {
        if self.skip(len).frame::<0>().is_none() {
            // SAFETY: the helper checks its arguments.
            unsafe { bpf_skb_pull_data(self.0, self.len().min(len as u32)) };
        }
    }

    /// Adds or removes bytes after the Ethernet header, or changes nothing. Frames taken earlier go stale.
    #[inline(always)]
    pub fn adjust_room(self, bytes: i32, flags: u64) -> bool {
        // SAFETY: the helper checks its arguments.
        unsafe { bpf_skb_adjust_room(self.0, bytes, BPF_ADJ_ROOM_MAC, flags) == 0 }
    }

    /// Keeps a NIC's word on a checksum that has been removed from passing for one on the next.
    #[inline(always)]
    pub fn forget_outer_checksum(self) {
        // SAFETY: the helper takes any packet.
        unsafe { bpf_csum_level(self.0, BPF_CSUM_LEVEL_DEC.into()) };
    }

    /// Updates a TCP or UDP checksum, minding offloads and UDP's zero. Frames taken earlier go stale.
    #[inline(always)]
    pub fn replace_checksum(self, offset: usize, from: u32, to: u32, flags: u32, udp: bool) -> bool {
        let flags = if udp { flags | BPF_F_MARK_MANGLED_0 } else { flags };
        // SAFETY: the helper checks its arguments.
        unsafe { bpf_l4_csum_replace(self.0, offset as u32, from.into(), to.into(), flags.into()) == 0 }
    }

    /// Adds to the sum that the NIC made of the whole packet, if it made one.
    #[inline(always)]
    pub fn add_to_received_sum(self, sum: u32) {
        // SAFETY: the helper takes any value.
        unsafe { bpf_csum_update(self.0, sum) };
    }
}

/// `LEN` bytes that are known to be there.
#[derive(Clone, Copy)]
pub struct Frame<const LEN: usize>(*mut u8);

impl<const LEN: usize> Frame<LEN> {
    /// `T` is an integer, and `offset` a constant for which the assertion compiles away.
    #[inline(always)]
    pub fn get<T: Copy>(self, offset: usize) -> T {
        assert!(offset + size_of::<T>() <= LEN);
        // SAFETY: in bounds. BPF allows unaligned packet access on amd64 and arm64, and a
        // volatile access stays one instruction.
        unsafe { self.0.add(offset).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn set<T: Copy>(self, offset: usize, value: T) {
        assert!(offset + size_of::<T>() <= LEN);
        // SAFETY: as in `get`.
        unsafe { self.0.add(offset).cast::<T>().write_volatile(value) }
    }
}

/// An unfragmented TCP or UDP packet with a plain IP header.
pub struct Packet<const N: usize> {
    pub key: Tuple<N>,
    pub ttl: u8,
    pub tos: u8,
    /// The IP header's fields that forwarding leaves alone.
    pub fixed: u64,
    /// The size of each segment that this packet becomes, from the IP header on.
    pub wire_len: u32,
    /// As the IP header has it.
    len: u32,
    /// `ACK` for UDP.
    flags: u8,
}

impl<const N: usize> Packet<N> {
    #[inline(always)]
    pub fn parse<F: Family<N>>(skb: Skb) -> Option<Self> {
        let ip = F::header(skb)?;
        let (udp, flags, transport_len) = match ip.protocol {
            PROTO_UDP => (UDP, ACK, 8),
            PROTO_TCP => {
                let [offset, flags] = F::tcp_offset_and_flags(skb)?;
                if offset < 5 << 4 {
                    return None;
                }
                (0, flags, u32::from(offset >> 4) * 4)
            }
            _ => return None,
        };
        let headers = (F::TRANSPORT - ETHERNET) as u32 + transport_len;
        if ip.len < headers || ip.len + (skb.1 + ETHERNET) as u32 > skb.len() {
            return None;
        }
        let wire_len = match skb.gso_size() {
            0 => ip.len,
            segment => headers + segment,
        };
        let key = Tuple { addresses: ip.addresses, ports: ip.ports, device: skb.ifindex() | udp };
        Some(Self { key, ttl: ip.ttl, tos: ip.tos, fixed: ip.fixed, wire_len, len: ip.len, flags })
    }

    /// Whether the packet ends where its headers say, so that its checksum covers all of it.
    #[inline(always)]
    pub fn is_whole<F: Family<N>>(&self, skb: Skb) -> bool {
        let udp_len = || skb.skip(F::TRANSPORT).frame::<8>().map(|udp| u32::from(u16::from_be(udp.get(4))));
        self.len + ETHERNET as u32 == skb.len()
            && (self.key.device & UDP == 0 || udp_len() == Some(skb.len() - F::TRANSPORT as u32))
    }

    /// False for what changes a connection's state, which conntrack must see.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.flags & (SYN | FIN | RST | ACK) == ACK
    }

    #[inline(always)]
    pub fn is_reset(&self) -> bool {
        self.flags & RST != 0
    }
}
