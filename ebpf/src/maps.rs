//! Maps, and the settings that the agent fixes when it loads the programs.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    macros::map,
    maps::{Array, LruHashMap, PerCpuArray, PerCpuHashMap},
};
use berth_ebpf_types::{Arrivals, Bucket, Notes, Traffic, V4, V6, Wrapper, Wrapping};

// Mappable arrays start on a page, which keeps each IPv4 lease in one cache line.
#[map]
pub static LEASES4: Array<Bucket<V4>> = Array::with_max_entries(16384, BPF_F_MMAPABLE);
#[map]
pub static LEASES6: Array<Bucket<V6>> = Array::with_max_entries(16384, BPF_F_MMAPABLE);
#[map]
pub static NOTES4: PerCpuArray<Notes<V4>> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static NOTES6: PerCpuArray<Notes<V6>> = PerCpuArray::with_max_entries(1, 0);
#[map]
static EPOCH: Array<u64> = Array::with_max_entries(1, 0);
#[map]
static RESETS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
static DROPS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
#[map]
static TRAFFIC: PerCpuHashMap<u32, Traffic> = PerCpuHashMap::with_max_entries(16384, BPF_F_NO_PREALLOC);

// The tunnel's maps are not pinned, since one packet through the stack fills them again.
#[map]
pub static WRAPPING4: PerCpuArray<Wrapping<V4>> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static WRAPPING6: PerCpuArray<Wrapping<V6>> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static ARRIVALS4: PerCpuArray<Arrivals<V4>> = PerCpuArray::with_max_entries(1, 0);
#[map]
pub static ARRIVALS6: PerCpuArray<Arrivals<V6>> = PerCpuArray::with_max_entries(1, 0);
#[map]
static WRAPPERS: LruHashMap<u64, Wrapper> = LruHashMap::with_max_entries(berth_ebpf_types::WRAPPERS, 0);
#[map]
static IDS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[unsafe(no_mangle)]
static MARK: u32 = 0x1000;
#[unsafe(no_mangle)]
static BUCKET_MASK: u32 = 16383;
/// More bits of that mask, for IPv4 alone.
#[unsafe(no_mangle)]
static BUCKET_MASK4: u32 = 0;

/// The mark bit by which nftables allows a lease.
#[inline(always)]
pub fn mark() -> u32 {
    // SAFETY: a static is readable. Volatile, because the loader replaces the value.
    unsafe { (&raw const MARK).read_volatile() }
}

#[inline(always)]
pub fn bucket_mask<const N: usize>() -> u32 {
    // SAFETY: as in `mark`.
    unsafe {
        (&raw const BUCKET_MASK).read_volatile() | if N == V4 { (&raw const BUCKET_MASK4).read_volatile() } else { 0 }
    }
}

#[inline(always)]
pub fn epoch() -> Option<u64> {
    // SAFETY: the pointer is to a map value. Volatile, because the agent writes it at any time.
    EPOCH.get_ptr(0).map(|epoch| unsafe { epoch.read_volatile() })
}

/// A private copy. The kernel may reuse an entry while it is read, which the digest shows.
#[inline(always)]
pub fn wrapper(digest: u64) -> Option<Wrapper> {
    // SAFETY: the pointer is to a map value, and any bytes make one.
    let wrapper = unsafe { WRAPPERS.get_ptr(digest)?.read_volatile() };
    (wrapper.digest() == digest).then_some(wrapper)
}

/// Returns its digest.
#[inline(always)]
pub fn keep_wrapper(wrapper: &Wrapper) -> Option<u64> {
    let digest = wrapper.digest();
    (WRAPPERS.get_ptr(digest).is_some() || WRAPPERS.insert(digest, wrapper, 0).is_ok()).then_some(digest)
}

/// The first of a run of IPv4 IDs, one for each segment. Routers may fragment the tunnel's packets.
#[inline(always)]
pub fn take_ids(segments: u32) -> u16 {
    IDS.get_ptr_mut(0).map_or(0, |next| {
        // SAFETY: the value belongs to this CPU.
        unsafe { next.replace(*next + u64::from(segments.max(1))) as u16 }
    })
}

/// Tells the agent that there are conntrack entries to shorten.
#[inline(always)]
pub fn count_reset() {
    increment(&RESETS);
}

#[inline(always)]
pub fn count_drop() {
    increment(&DROPS);
}

#[inline(always)]
fn increment(counter: &PerCpuArray<u64>) {
    if let Some(count) = counter.get_ptr_mut(0) {
        // SAFETY: the value belongs to this CPU.
        unsafe { *count += 1 };
    }
}

#[inline(always)]
pub fn count<const DIRECTION: usize, const PATH: usize>(ifindex: u32, len: u32) {
    if let Some(traffic) = TRAFFIC.get_ptr_mut(ifindex) {
        // SAFETY: the value belongs to this CPU.
        let [packets, bytes] = unsafe { &mut (*traffic)[DIRECTION][PATH] };
        *packets += 1;
        *bytes += u64::from(len);
    }
}
