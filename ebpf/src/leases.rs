//! The table of leases: a two-way array that CPUs share without locks.
//!
//! Once conntrack has forgotten a flow, it can give that flow's translated source to another. The lease must end
//! then, or its answers would reach the other flow's pod. The new flow's first packet finds it through the entry for
//! the answers, so a lease that translates its source lives only as long as that entry is in the table.

use aya_ebpf::helpers::bpf_ktime_get_coarse_ns;
use berth_ebpf_types::{Bucket, LEASE_NS, Lease, Tuple, UDP};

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
        F::leases().get_ptr_mut(key.bucket(epoch) & maps::bucket_mask::<N>()).map(Self)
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

    /// The flow's own entry, or else one that has ended.
    ///
    /// No flow loses a live lease. The busier a flow, the sooner it renews its own or takes one that has ended, so a full
    /// table goes to the flows that gain most.
    #[inline(always)]
    fn vacate<F: Family<N>>(&mut self, key: &Tuple<N>, to: &Tuple<N>, epoch: u64, now: u64) -> Option<&mut Lease<N>> {
        let is_own = |way: &Lease<N>| way.key.same_flow(key) && (way.key.device == key.device || is_placeholder(way));
        let [first, second] = self.both();
        let way = if is_own(first) || (!is_own(second) && first.expires <= second.expires) { first } else { second };
        if !is_own(way) && now < way.expires && way.seal == way.sealed(epoch) {
            return None;
        }
        if !leads(way, key, to) {
            revoke_requests::<N, F>(way, epoch);
        }
        Some(way)
    }

    /// None if there is no room.
    #[inline(never)]
    pub fn store<F: Family<N>>(lease: &Lease<N>, epoch: u64) -> Option<()> {
        let (mut own, now) = (Self::of::<F>(&lease.key, epoch)?, lease.expires - LEASE_NS);
        let stored = own.vacate::<F>(&lease.key, &lease.to, epoch, now)?;
        *stored = *lease;
        if !F::same_source(&lease.key, &lease.to) && Self::hold_answers::<F>(lease, epoch, now).is_none() {
            stored.expires = 0;
            return None;
        }
        Some(())
    }

    /// Makes sure that the table has an entry for the answers to a lease that translates its source.
    #[inline(always)]
    fn hold_answers<F: Family<N>>(lease: &Lease<N>, epoch: u64, now: u64) -> Option<()> {
        let (key, to) = (reverse::<N, F>(&lease.to, lease.key.device & UDP), reverse::<N, F>(&lease.key, 0));
        let mut ways = Self::of::<F>(&key, epoch)?;
        let [first, second] = ways.both();
        let is_leased = |way: &Lease<N>| leads(way, &key, &to) && !is_placeholder(way);
        if !is_leased(first) && !is_leased(second) {
            let way = ways.vacate::<F>(&key, &to, epoch, now)?;
            (way.key, way.to, way.expires) = (key, to, lease.expires);
            way.seal = way.sealed(epoch);
        }
        Some(())
    }

    /// Ends the leases of the answers with this tuple, and of any requests that were translated to earn them.
    #[inline(always)]
    pub fn revoke_answers<F: Family<N>>(&mut self, key: &Tuple<N>, epoch: u64) {
        for way in self.both() {
            if way.key.same_flow(key) {
                way.expires = 0;
                revoke_requests::<N, F>(way, epoch);
            }
        }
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

/// An entry that stands in for the answers' lease. No packet arrives on device 0, so none is repeated by it.
#[inline(always)]
fn is_placeholder<const N: usize>(way: &Lease<N>) -> bool {
    way.key.device & !UDP == 0
}

/// Whether the entry turns `key` into `to`, on whichever devices.
#[inline(always)]
fn leads<const N: usize>(way: &Lease<N>, key: &Tuple<N>, to: &Tuple<N>) -> bool {
    way.key.same_flow(key) && way.to.ports == to.ports && way.to.same_addresses(to)
}

/// The other direction of a flow.
#[inline(always)]
pub fn reverse<const N: usize, F: Family<N>>(tuple: &Tuple<N>, device: u32) -> Tuple<N> {
    Tuple { addresses: F::swap(&tuple.addresses), ports: tuple.ports.rotate_left(16), device }
}

/// Ends the lease whose source `answers` translates back, if it does.
#[inline(never)]
fn revoke_requests<const N: usize, F: Family<N>>(answers: &Lease<N>, epoch: u64) {
    let key = reverse::<N, F>(&answers.to, answers.key.device & UDP);
    if !F::same_source(&key, &reverse::<N, F>(&answers.key, 0))
        && let Some(mut ways) = Ways::of::<F>(&key, epoch)
    {
        ways.revoke(&key);
    }
}
