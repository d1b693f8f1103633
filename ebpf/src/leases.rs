//! The table of leases: a two-way array that CPUs share without locks.

use aya_ebpf::helpers::bpf_ktime_get_coarse_ns;
use berth_ebpf_types::{Bucket, Lease, Tuple};

use crate::{family::Family, maps};

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}

/// The two places where a flow's lease may be.
pub struct Ways<const N: usize>(*mut Bucket<N>);

impl<const N: usize> Ways<N> {
    #[inline(always)]
    pub fn of<F: Family<N>>(key: &Tuple<N>, epoch: u64) -> Option<Self> {
        F::leases().get_ptr_mut(key.bucket(epoch) & maps::bucket_mask()).map(Self)
    }

    /// Other CPUs write these at any time. What is read here only picks a way: nothing is done
    /// to a packet except on a private copy whose seal holds.
    #[inline(always)]
    fn both(&mut self) -> &mut Bucket<N> {
        // SAFETY: an array's values are never freed, and any bytes make a valid lease.
        unsafe { &mut *self.0 }
    }

    /// A copy of the live lease for `key`.
    #[inline(always)]
    pub fn find(&mut self, key: &Tuple<N>, epoch: u64, now: u64) -> Option<Lease<N>> {
        let [first, second] = self.both();
        let way = if holds(first, key) { first } else { second };
        if !holds(way, key) {
            return None;
        }
        // SAFETY: `way` is a reference. Volatile, so that no field is read again after the check.
        let lease = unsafe { (&raw const *way).read_volatile() };
        (holds(&lease, key) && now < lease.expires && lease.seal == lease.sealed(epoch)).then_some(lease)
    }

    /// Replaces the flow's own lease, or else the one that ends first.
    #[inline(always)]
    pub fn store(&mut self, lease: &Lease<N>) {
        let [first, second] = self.both();
        let use_first = holds(first, &lease.key) || (!holds(second, &lease.key) && first.expires <= second.expires);
        *(if use_first { first } else { second }) = *lease;
    }

    /// Ends the flow's leases on every device.
    #[inline(always)]
    pub fn revoke(&mut self, key: &Tuple<N>) {
        for way in self.both() {
            if way.key.same_flow(key) {
                way.expires = 0;
            }
        }
    }
}

#[inline(always)]
fn holds<const N: usize>(lease: &Lease<N>, key: &Tuple<N>) -> bool {
    lease.key.device == key.device && lease.key.same_flow(key)
}
