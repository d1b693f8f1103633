//! Map layouts that the eBPF programs share with the agent and the tests.
//!
//! Addresses, ports and MACs keep their bytes in network order inside native words, so the
//! programs copy and compare them without swapping. `N` is the number of 64-bit words that a
//! source and a destination address fill together: [`V4`] or [`V6`].
#![no_std]

/// Changes with the layout of any pinned map. It is part of the pin path, as nothing else checks a pinned map.
pub const LAYOUT: u32 = 1;

/// Words in a pair of IPv4 addresses.
pub const V4: usize = 1;
/// Words in a pair of IPv6 addresses.
pub const V6: usize = 4;

/// Under half a second even when the coarse clock lags by a tick.
pub const LEASE_NS: u64 = 480_000_000;

/// Every lease covers packets of this size, so that a request and its reply need no lease of their
/// own after an acknowledgement's. It is the least path MTU that Linux accepts.
pub const ALWAYS_FITS: u16 = 552;

/// Set in a key's `device` for UDP, clear for TCP. Interface indexes leave the bit free.
pub const UDP: u32 = 1 << 31;
/// Set in a translation's `device` when it is a pod's veth.
pub const INTO_POD: u32 = 1 << 31;

/// The `tc_index` of a packet that an egress program must leave alone.
pub const TAG_DONE: u32 = 0xffff;
/// Set in the `tc_index` of a noted packet, above its serial number.
pub const TAG_NOTED: u32 = 0x4000;
/// Set in place of [`TAG_NOTED`] once such a packet has earned a lease that ends at the tunnel's device.
pub const TAG_WRAPPING: u32 = 0x8000;
/// Batched receive notes several packets before the stack forwards the first.
pub const SLOTS: usize = 16;
/// The tunnel's device queues a whole batch before it passes on the first.
pub const ARRIVALS: usize = 64;

/// Set in the `class` of a lease that also writes the tunnel's headers: see [`Lease::wrapper`].
///
/// This and [`UNWRAPS`] take the bits that no packet's class has, so the first release's programs pass such leases over.
pub const WRAPS: u16 = 1;
/// Set in the `class` of a lease for the tunnel's outer packets. Their inner frames count as arriving on `to.device`, if
/// they have its `macs` and its [`Lease::vni`].
pub const UNWRAPS: u16 = 2;
/// How many different outer headers are kept.
pub const WRAPPERS: u32 = 4096;

/// One direction of a flow at one device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Tuple<const N: usize> {
    /// The source address, then the destination.
    pub addresses: [u64; N],
    /// The source port, then the destination.
    pub ports: u32,
    /// An interface index, with [`UDP`] in a key or [`INTO_POD`] in a translation.
    pub device: u32,
}

impl<const N: usize> Tuple<N> {
    /// Where the flow's leases live, before masking. The interface has no part in it, so a
    /// lease can be revoked wherever it was learnt.
    #[inline(always)]
    pub fn bucket(&self, epoch: u64) -> u32 {
        let rest = u64::from(self.ports) | u64::from(self.device & UDP) << 32;
        fold(mix_all(&self.addresses, epoch, 0).wrapping_add(mix(rest, epoch, 4)))
    }

    /// Whether two keys have the same addresses, ports and protocol.
    #[inline(always)]
    pub fn same_flow(&self, other: &Self) -> bool {
        self.ports == other.ports && (self.device ^ other.device) & UDP == 0 && self.same_addresses(other)
    }

    /// Compares word by word: BPF has no `memcmp`.
    #[inline(always)]
    pub fn same_addresses(&self, other: &Self) -> bool {
        self.addresses.iter().zip(&other.addresses).fold(0, |differs, (a, b)| differs | (a ^ b)) == 0
    }

    #[inline(always)]
    fn digest(&self, epoch: u64, place: u64) -> u64 {
        let rest = u64::from(self.ports) | u64::from(self.device) << 32;
        mix_all(&self.addresses, epoch, place).wrapping_add(mix(rest, epoch, place + 4))
    }
}

/// What the stack did to one packet, to be repeated until `expires`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Lease<const N: usize> {
    pub key: Tuple<N>,
    pub to: Tuple<N>,
    /// The outgoing frame's destination and source MACs.
    pub macs: [u32; 3],
    /// The size on the wire, from the IP header on, that the stack was seen to forward, or [`ALWAYS_FITS`].
    pub max_len: u16,
    /// See [`class`].
    pub class: u16,
    /// On the coarse monotonic clock. Zero when revoked.
    pub expires: u64,
    pub priority: u32,
    /// See [`Lease::sealed`].
    pub seal: u32,
}

impl<const N: usize> Lease<N> {
    /// A digest of the other fields and the epoch.
    ///
    /// Leases are written without a lock. A reader copies one and checks the seal, so it never
    /// acts on half of two leases; and a new epoch revokes every lease at once.
    #[inline(always)]
    pub fn sealed(&self, epoch: u64) -> u32 {
        let [a, b, c] = self.macs.map(u64::from);
        let limits = u64::from(self.max_len) << 32 | u64::from(self.class) << 48;
        let rest = mix_all(&[a | b << 32, c | limits, self.expires, u64::from(self.priority)], epoch, 10);
        fold(self.key.digest(epoch, 0).wrapping_add(self.to.digest(epoch, 5)).wrapping_add(rest))
    }

    /// With [`WRAPS`], `macs` holds the digest of a [`Wrapper`], and then the outer ports.
    #[inline(always)]
    pub fn wrapper(&self) -> u64 {
        u64::from(self.macs[0]) | u64::from(self.macs[1]) << 32
    }

    #[inline(always)]
    pub fn outer_ports(&self) -> u32 {
        self.macs[2]
    }

    #[inline(always)]
    pub fn set_wrapper(&mut self, digest: u64, outer_ports: u32) {
        self.macs = [digest as u32, (digest >> 32) as u32, outer_ports];
    }

    /// With [`UNWRAPS`], `priority` holds the second half of the VXLAN header.
    #[inline(always)]
    pub fn vni(&self) -> u32 {
        self.priority
    }
}

/// The outer headers that flows to one node share. It is the value of the hash `WRAPPERS`, keyed by its digest.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Wrapper {
    /// The IP header of either family, with zeros for its length, ECN, ID and checksum.
    pub ip: [u64; 5],
    pub macs: [u32; 3],
    /// The uplink.
    pub device: u32,
    pub inner_macs: [u32; 3],
    /// The second half of the VXLAN header.
    pub vni: u32,
}

impl Wrapper {
    #[inline(always)]
    pub fn digest(&self) -> u64 {
        let ([a, b, c], [d, e, f]) = (self.macs.map(u64::from), self.inner_macs.map(u64::from));
        let rest = [a | b << 32, c | u64::from(self.device) << 32, d | e << 32, f | u64::from(self.vni) << 32];
        mix_all(&self.ip, 0, 0).wrapping_add(mix_all(&rest, 0, 5))
    }
}

/// A packet between the tunnel's device and the uplink. It is the value of the per-CPU arrays `WRAPPING4` and `WRAPPING6`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Wrapping<const N: usize> {
    pub lease: Lease<N>,
    pub epoch: u64,
    /// The packet's `tc_index`, or zero once used.
    pub tag: u32,
    pub wire_len: u32,
}

/// Packets between the uplink and the tunnel's device, each with its VNI in `fixed`. It is the value of the per-CPU
/// arrays `ARRIVALS4` and `ARRIVALS6`.
pub type Arrivals<const N: usize> = [Slot<N>; ARRIVALS];

/// The value of the arrays `LEASES4` and `LEASES6`.
pub type Bucket<const N: usize> = [Lease<N>; 2];

/// What a packet must share with the one that earned its lease: the arriving TTL and DSCP.
#[inline(always)]
pub fn class(ttl: u8, tos: u8) -> u16 {
    u16::from(ttl) << 8 | u16::from(tos & 0xfc)
}

/// A packet on its way through the stack.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Slot<const N: usize> {
    pub key: Tuple<N>,
    /// The kernel's address of the packet.
    pub skb: u64,
    /// The epoch and time of arrival: a lease must not outlive a change made while the packet travelled.
    pub epoch: u64,
    pub arrived: u64,
    /// The IP header's fields that forwarding leaves alone.
    pub fixed: u64,
    /// The packet's `tc_index`, or zero once used.
    pub tag: u32,
    pub wire_len: u16,
    pub class: u16,
}

/// The value of the per-CPU arrays `NOTES4` and `NOTES6`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Notes<const N: usize> {
    pub serial: u64,
    pub slots: [Slot<N>; SLOTS],
}

/// Packets and bytes.
pub type Count = [u64; 2];

/// The value of the per-CPU hash `TRAFFIC`, keyed by a pod's host-side interface index. It is
/// indexed by [`SENT`] or [`RECEIVED`], then by [`FAST`] or [`STACK`].
pub type Traffic = [[Count; 2]; 2];

pub const SENT: usize = 0;
pub const RECEIVED: usize = 1;
pub const FAST: usize = 0;
pub const STACK: usize = 1;

/// Words are mixed apart from each other, so the processor overlaps the multiplications.
#[inline(always)]
fn mix(word: u64, epoch: u64, place: u64) -> u64 {
    let product = (word ^ epoch).wrapping_mul(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(2 * place + 1));
    product ^ product >> 29
}

#[inline(always)]
fn mix_all<const N: usize>(words: &[u64; N], epoch: u64, first_place: u64) -> u64 {
    words.iter().zip(first_place..).fold(0, |sum, (word, place)| sum.wrapping_add(mix(*word, epoch, place)))
}

#[inline(always)]
fn fold(sum: u64) -> u32 {
    (sum.wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32) as u32
}
